// The ring of stages in Hopper's main loop, as its producers and consumers walk it.
#ifndef TERCEL_KERNELS_GEMM_WGMMA_PIPELINE_H
#define TERCEL_KERNELS_GEMM_WGMMA_PIPELINE_H

#include "kernels/gemm/wgmma_quant_pipeline.h"
#include "kernels/primitives/tma.h"

enum { STAGGERED_K_TILES = 64 };

typedef struct Ring {
  const GemmProblem *problem;
  const TileConfig *config;
  KirBuilder *k;
  TmaOperands maps;
  PackedRing *packed; // or NULL
  Sums sums;
  int consumers, stage_bytes;
  MbarrierRing full, empty, multiplied, delivered;
  int inbox;      // shared byte
  Dim k_tiles;    // of one tile, for this group; with packed weights, stretches
  bool wraps;     // stages are used more than once
  bool exchanges; // sums, before they are finished
  Val first_tile, tile_step, part, first_k_tile;
  Val first_row, first_column; // of the warpgroup in the tile
} Ring;

Val ring_stage(const Ring *r, Val turn); // its shared byte
// Opens the loop over a persistent group's tiles, and returns how many came before.
Val ring_begin_tiles(const Ring *r, Val first, int step, TileOrigin *tile);
Val ring_k_tile_in_depth(const Ring *r, Val k_tile);
// Ends a consumer's tile, whose last turn comes before `end`.
void ring_drain(const Ring *r, Val end);
// A paired group must stay until its partner has released every stage.
void ring_await_partner(const Ring *r);

// The two roles where weights are packed. `column` places the subgroup in the tile.
void produce_packed(const Ring *r);
void multiply_packed_tile(const Ring *r, Val round, Val column);

#endif
