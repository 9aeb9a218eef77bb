// Packed weights in Hopper's main loop.
//
// wgmma takes only its left operand from registers, so the operands swap sides: a warpgroup unpacks 64 columns of
// weights there, and multiplies them with all the tile's rows. The weights have a ring of their own, whose stages each
// hold a stretch: 128 bytes of every column, with their scales.
#ifndef TERCEL_KERNELS_GEMM_WGMMA_QUANT_PIPELINE_H
#define TERCEL_KERNELS_GEMM_WGMMA_QUANT_PIPELINE_H

#include "kernels/gemm/gemm.h"
#include "kernels/primitives/dequant.h"

enum { MAX_COLUMN_BLOCKS = 2, MAX_STRETCH_STEPS = 32 };

typedef struct PackedRing {
  const GemmProblem *problem;
  const Quantization *quant;
  int words, scales, zeros; // tensor maps
  int first, stage_bytes;
  MbarrierRing full, empty;
} PackedRing;

// A thread's view of one stretch. A step is the depth of one wgmma, and a block is 64 columns.
typedef struct Stretch {
  const PackedRing *ring;
  Val stage, column; // the latter is the subgroup's first in block 0
  int blocks, fetched_steps;
  Val words[K_TILE_VECTORS / 2][MAX_COLUMN_BLOCKS]; // the first of four
  BlockScale scales[MAX_STRETCH_STEPS][MAX_COLUMN_BLOCKS];
} Stretch;

static inline int weight_tile_k(const GemmProblem *problem) { return K_TILE_BYTES * 8 / gemm_quant_bits(problem); }
static inline int weight_tile_k_tiles(const GemmProblem *problem) { return weight_tile_k(problem) / problem->tile_k; }
int weight_stage_bytes(const GemmProblem *problem, int columns);
// Whether a unit has registers for two such groups.
static inline bool wgmma_quant_fits_twice(const TileConfig *t) {
  return t->tile_n <= 2 * WGMMA_M && t->tile_m * t->tile_n <= 32 * WARPGROUP_THREADS;
}

PackedRing packed_ring_create(const GemmProblem *problem); // leaves its barriers undeclared
void packed_ring_load(const PackedRing *ring, const TileOrigin *tile, Val stretch, Val turn);

// Waits for the turn's stage. `column` places the subgroup in the tile.
Stretch *stretch_await(const PackedRing *ring, Val turn, Val column, int blocks);
void stretch_fetch(Stretch *stretch, int steps); // reads that many steps from the start, unless it already has
void stretch_unpack(const Stretch *stretch, int step, int block, Var fragment); // sets four variables

#endif
