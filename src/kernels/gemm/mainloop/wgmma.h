// The pipeline of Hopper's warp-specialised main loops, which all the wgmma files here share. Iteration
// i of a CTA, counted over all its tiles, uses stage i % stages.
#ifndef TERCEL_KERNELS_GEMM_MAINLOOP_WGMMA_H
#define TERCEL_KERNELS_GEMM_MAINLOOP_WGMMA_H

#include "kernels/gemm/epilogue/accumulators.h"
#include "kernels/gemm/loader/tma.h"
#include "kernels/gemm/loader/tma_quant.h"

enum { STAGGERED_K_TILES = 64 }; // from this K on, CTAs of a small M start at different k-tiles

typedef struct WgmmaPipeline WgmmaPipeline;

// How a k-tile of dense operands gets into the stage of an iteration, and from there into the accumulators.
typedef struct WgmmaStages {
  // The first announces the stage's bytes, and loads B unless that is there already.
  void (*start)(const WgmmaPipeline *p, const TileOrigin *tile, Val k_tile, Val iteration, bool loads_b);
  void (*load_a)(const WgmmaPipeline *p, const TileOrigin *tile, Val k_tile, Val iteration);
  void (*multiply)(const WgmmaPipeline *p, Val k_tile, Val iteration, int steps);
} WgmmaStages;

struct WgmmaPipeline {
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
  MbarrierRing is_split; // of float32: counts the warps that have split their share of a stage
  int units_byte;        // of a float32 halo: the ScaledRow.unit of each stage's pixels
  Dim k_tiles;           // that this CTA walks for each tile; weight tiles if B is quantised
  bool wraps;            // stages are used more than once
  bool transposes_quads; // see accumulators_transpose_quads
  Val first_tile, tile_step;
  Val consumer;
  Val split, first_k_tile;     // this CTA's share of K
  Val first_row, first_column; // of the warpgroup in the tile
  const WgmmaStages *stages;
  Val patch_slot; // only in the view of a StageCursor
};

// Walks the stages in a loop over k-tiles without dividing by their count, which would take longer than a small tile's
// wgmma. It counts as if the rings had a power of two of stages, and skips those that are missing.
typedef struct StageCursor {
  WgmmaPipeline view; // which takes that count in place of the iteration
  Var count, patch_slot;
} StageCursor;

StageCursor cursor_create(const WgmmaPipeline *p, Val iteration); // before the loop
Val cursor_take(StageCursor *cursor, Val k_tile);                 // in it: returns the count, and moves on

// What a CTA does of one tile.
typedef struct TileWork {
  Val number;      // of the tile, among all
  Val first, end;  // its k-tiles
  Val iteration_0; // k-tile i takes this iteration plus i
} TileWork;

Val pipeline_slot(const WgmmaPipeline *p, Val iteration);   // among config_stage_slots
Val pipeline_stage(const WgmmaPipeline *p, Val iteration);  // that slot's shared byte
Val pipeline_b_tile(const WgmmaPipeline *p, Val iteration); // in that stage, after A
Val pipeline_iterations(const WgmmaPipeline *p);            // of this CTA, over all its tiles
Val pipeline_warp_row(const WgmmaPipeline *p);              // in a block of 64 rows
int pipeline_k_steps(const WgmmaPipeline *p); // the wgmma along a k-tile, which are fewer where K is shorter than one
TileOrigin pipeline_tile_origin(const WgmmaPipeline *p, Val number);
// Sets `tile`, and returns its index among this CTA's. If the CTA is persistent, this opens a loop that the caller
// closes.
Val pipeline_begin_tiles(const WgmmaPipeline *p, Val first, int step, TileOrigin *tile);
TileWork pipeline_work(const WgmmaPipeline *p, Val tile_index);
// The place along the whole of K of one of this CTA's k-tiles.
Val pipeline_global_k_tile(const WgmmaPipeline *p, Val k_tile);
// Waits for a consumer's last wgmma of a tile, and releases the stage of iteration `end` - 1.
void pipeline_drain(const WgmmaPipeline *p, Val end);
// The row of a stage that holds this row of the tile, and Wgmma.a_stride_bytes. Only a patch with a halo at its sides
// has gaps.
Val pipeline_a_row(const WgmmaPipeline *p, Val row);
int pipeline_a_stride(const WgmmaPipeline *p);
// Issues the warpgroup's wgmma for the first steps of the k-tiles of A and B that start at these shared bytes.
void pipeline_multiply(const WgmmaPipeline *p, Val a_tile, Val b_tile, int steps);
// With multicast, a CTA must not exit until its peer has released every stage.
void pipeline_await_peer(const WgmmaPipeline *p);

void wgmma_generate(const GemmProblem *problem);

// The schedule of stream-K.
Val stream_k_tile_count(const WgmmaPipeline *p);
Val stream_k_iterations(const WgmmaPipeline *p);
TileWork stream_k_work(const WgmmaPipeline *p, Val tile_index);
// After the main loop: returns whether this warp now holds the whole sums, and so runs the epilogue.
Val stream_k_meet(const WgmmaPipeline *p, const TileWork *work);

// For tiles that are rectangles of an image. `warp_row` places the warp in the tile.
extern const WgmmaStages WGMMA_HALO_STAGES;
Val wgmma_halo_weights(const WgmmaPipeline *p, Val k_tile, Val iteration); // the shared byte of the first tap's B
Val wgmma_halo_starts_patch(const WgmmaPipeline *p, Val k_tile);           // a condition; an iteration serves too
Val wgmma_halo_tap_pixel(const WgmmaPipeline *p, Val k_tile, Val tap);     // in the patch, that the tile's row 0 reads
const AccumulatorRow *wgmma_halo_rows(const WgmmaPipeline *p, const TileOrigin *tile, Val warp_row);

// The producers and the consumer's main loop where B is quantised. `column` places the warp in the tile.
void wgmma_quant_produce(const WgmmaPipeline *p);
void wgmma_quant_multiply_tile(const WgmmaPipeline *p, Val tile_index, Val column);
// Whether an SM has the registers for two such CTAs.
static inline bool wgmma_quant_fits_twice(const TileConfig *config) {
  return config->tile_n <= 2 * WGMMA_M && config->tile_m * config->tile_n <= 32 * WARPGROUP_THREADS;
}

// The consumer's main loop on mma.sync.
void tma_sync_multiply_tile(const WgmmaPipeline *p, Val tile_index);

// The splitting warps and the consumer's main loops for float32.
enum { SPLITTERS = SPARE_WARPS * WARP_SIZE };
static inline bool config_splits_in_stages(const TileConfig *config) {
  return config->wgmma.splits_b || (config->wgmma_halo.width && config_splits_float32(config));
}
void wgmma_fp32_split_stages(const WgmmaPipeline *p);
// Loads a block of 64 rows as tf32 fragments.
void wgmma_fp32_load_block(const WgmmaPipeline *p, Val iteration, int block, Val *words);
void wgmma_fp32_multiply_tile(const WgmmaPipeline *p, Val tile_index);
void wgmma_halves_split_patch(const WgmmaPipeline *p, Val thread, Val iteration);
void wgmma_halves_multiply_tile(const WgmmaPipeline *p, Val tile_index);
// The registers of a thread's totals and partial sums: the most that fit, and the most that need no setmaxnreg.
enum { MAX_SPLIT_SUMS = 144, MAX_HALVES_SUMS = 192, FEW_SPLIT_SUMS = 32, MAX_PARTIAL_COLUMNS = 160 };
// A wider tile takes its partial sums in pieces, one after the other.
static inline int wgmma_fp32_partial_columns(const TileConfig *config) {
  int pieces = config->tile_n <= MAX_PARTIAL_COLUMNS ? 1 : config->tile_n <= MAX_HALVES_SUMS ? 2 : 4;
  return config->tile_n / pieces;
}
static inline int wgmma_fp32_sums(const TileConfig *config) {
  return (config->tile_m / config->warps_m / WGMMA_M * config->tile_n + wgmma_fp32_partial_columns(config)) / 2;
}
// The k-tiles that a consumer takes at once, if there are stages and registers for them.
static inline int wgmma_halves_span(const TileConfig *config) {
  bool has_registers = wgmma_fp32_sums(config) <= (config->warps_m == 3 ? 96 : 160);
  return has_registers && !config->wgmma_halo.width && config->stages >= 2 * MAX_SPAN ? MAX_SPAN : 1;
}
// Whether the consumers of a halo need no registers from the spare warps, which can then split faster.
static inline bool wgmma_halves_has_spare_registers(const TileConfig *config) {
  return config->wgmma_halo.width && wgmma_fp32_sums(config) <= 2 * WGMMA_M;
}

#endif
