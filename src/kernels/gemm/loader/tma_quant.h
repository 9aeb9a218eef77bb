// The TMA loader of quantised weights, with a pipeline of its own. Its stages each hold a weight tile, which is 128
// bytes of every column and thus several k-tiles deep:
//
//     the weights as [column, 128 swizzled bytes] | the scales as [panel, block, column] | any zero points, likewise
#ifndef TERCEL_KERNELS_GEMM_LOADER_TMA_QUANT_H
#define TERCEL_KERNELS_GEMM_LOADER_TMA_QUANT_H

#include "kernels/gemm/gemm.h"
#include "kernels/primitives/dequant.h"
#include "kernels/primitives/mbarrier.h"

enum { MAX_COLUMN_BLOCKS = 2, MAX_WEIGHT_TILE_STEPS = 32 };

typedef struct QuantTmaLoader {
  const GemmProblem *problem;
  const Quantization *quant;
  int words, scales, zeros; // tensor maps
  int first, stage_bytes;   // `first` is the shared byte of stage 0
  MbarrierRing full, empty;
} QuantTmaLoader;

// A thread's view of one weight tile. A step is the K of one wgmma, and a block is 64 columns.
typedef struct WeightTile {
  const QuantTmaLoader *loader;
  Val stage, column; // the latter is the warp's first in block 0
  int blocks, fetched_steps;
  Val words[K_TILE_VECTORS / 2][MAX_COLUMN_BLOCKS]; // the first of four
  BlockScale scales[MAX_WEIGHT_TILE_STEPS][MAX_COLUMN_BLOCKS];
} WeightTile;

static inline int weight_tile_k(const GemmProblem *problem) { return K_TILE_BYTES * 8 / gemm_quant_bits(problem); }
static inline int weight_tile_k_tiles(const GemmProblem *problem) { return weight_tile_k(problem) / problem->tile_k; }
// The weight tiles that one CTA walks for each output tile, at the hint of K.
static inline int64_t weight_tile_count(const GemmProblem *problem, const TileConfig *config) {
  return ceil_div(ceil_div(dim_hint(problem->k), weight_tile_k(problem)), config->split_k);
}
int weight_stage_bytes(const GemmProblem *problem, int columns);

// Declares a tensor map of scales or zero points, whose box is [panel, block, GPU_SCALE_PANEL columns].
int block_table_map(const GemmProblem *problem, const Buffer *table, int blocks, int columns);

QuantTmaLoader quant_tma_loader_create(const GemmProblem *problem); // the caller declares its mbarriers
void quant_tma_loader_issue(const QuantTmaLoader *loader, const TileOrigin *tile, Val weight_tile, Val iteration);

// Waits for the stage of this iteration. `column` places the warp in the tile.
WeightTile *weight_tile_await(const QuantTmaLoader *loader, Val iteration, Val column, int blocks);
// Reads the first `steps` steps into registers, but for those that it has read before.
void weight_tile_fetch(WeightTile *weight_tile, int steps);
// Sets the four variables of a wgmma A fragment from a step that has been fetched.
void weight_tile_dequantize(const WeightTile *weight_tile, int step, int block, Var fragment);

#endif
