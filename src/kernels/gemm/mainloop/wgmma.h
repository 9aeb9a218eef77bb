// The pipeline of Hopper's warp-specialised main loops, which wgmma.c, wgmma_quant.c and wgmma_fp32.c share. Iteration
// i of a CTA, counted over all its tiles, uses stage i % stages.
#ifndef TERCEL_KERNELS_GEMM_MAINLOOP_WGMMA_H
#define TERCEL_KERNELS_GEMM_MAINLOOP_WGMMA_H

#include "kernels/gemm/epilogue/accumulators.h"
#include "kernels/gemm/loader/tma.h"
#include "kernels/gemm/loader/tma_quant.h"

enum { STAGGERED_K_TILES = 64 }; // from this K on, CTAs of a small M start at different k-tiles

typedef struct WgmmaPipeline {
  const GemmProblem *problem;
  const TileConfig *config;
  KirBuilder *k;
  TmaLoader tma;
  QuantTmaLoader *quant; // or NULL
  Accumulators acc;
  int consumers, stage_bytes; // consumers are warpgroups
  MbarrierRing full, empty;
  MbarrierRing mma_turn;       // of ping-pong: passes the tensor cores from one consumer to the other
  MbarrierRing partials_ready; // of split-K: counts the bytes that arrive at partials_byte in shared memory
  int partials_byte;
  MbarrierRing b_is_split; // of float32: counts the warps that have split their share of a stage's B
  Dim k_tiles;             // that this CTA walks for each tile; weight tiles if B is quantised
  bool wraps;              // stages are used more than once
  bool transposes_quads;   // see accumulators_transpose_quads
  Val first_tile, tile_step;
  Val split, first_k_tile;     // this CTA's share of K
  Val first_row, first_column; // of the warpgroup in the tile
} WgmmaPipeline;

Val pipeline_stage(const WgmmaPipeline *p, Val iteration); // its shared byte
Val pipeline_iterations(const WgmmaPipeline *p);           // of this CTA, over all its tiles
Val pipeline_warp_row(const WgmmaPipeline *p);             // in a block of 64 rows
int pipeline_k_steps(const WgmmaPipeline *p); // the wgmma along a k-tile, which are fewer where K is shorter than one
// Sets `tile`, and returns its index among this CTA's. If the CTA is persistent, this opens a loop that the caller
// closes.
Val pipeline_begin_tiles(const WgmmaPipeline *p, Val first, int step, TileOrigin *tile);
// The place along the whole of K of one of this CTA's k-tiles.
Val pipeline_global_k_tile(const WgmmaPipeline *p, Val k_tile);
// Waits for a consumer's last wgmma of a tile, and releases the stage of iteration `end` - 1.
void pipeline_drain(const WgmmaPipeline *p, Val end);
// With multicast, a CTA must not exit until its peer has released every stage.
void pipeline_await_peer(const WgmmaPipeline *p);

void wgmma_generate(const GemmProblem *problem);

// The producers and the consumer's main loop where B is quantised. `column` places the warp in the tile.
void wgmma_quant_produce(const WgmmaPipeline *p);
void wgmma_quant_multiply_tile(const WgmmaPipeline *p, Val tile_index, Val column);
// Whether an SM has the registers for two such CTAs.
static inline bool wgmma_quant_fits_twice(const TileConfig *config) {
  return config->tile_n <= 2 * WGMMA_M && config->tile_m * config->tile_n <= 32 * WARPGROUP_THREADS;
}

// The consumer's main loop on mma.sync.
void tma_sync_multiply_tile(const WgmmaPipeline *p, Val tile_index);

// The splitting warps and the consumer's main loop for float32.
void wgmma_fp32_split_b(const WgmmaPipeline *p);
void wgmma_fp32_multiply_tile(const WgmmaPipeline *p, Val tile_index);
// The registers of a thread's totals and partial sums: the most that fit, and the most that need no setmaxnreg.
enum { MAX_SPLIT_SUMS = 144, FEW_SPLIT_SUMS = 32 };
static inline int wgmma_fp32_sums(const TileConfig *config) {
  return (config->tile_m / config->warps_m / WGMMA_M + 1) * config->tile_n / 2;
}

#endif
