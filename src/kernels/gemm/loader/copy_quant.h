// Weight-only quantisation for mma.sync, as in Marlin: interleaved weights pass through shared memory as they are, and
// each warp dequantises its B fragments in registers. After A, a stage holds
//
//     the weights as [16-byte vector of K, column] | the scales as [block, column] | any zero points, likewise
#ifndef TERCEL_KERNELS_GEMM_LOADER_COPY_QUANT_H
#define TERCEL_KERNELS_GEMM_LOADER_COPY_QUANT_H

#include "kernels/gemm/epilogue/accumulators.h"
#include "kernels/primitives/dequant.h"
#include "kernels/primitives/fragments.h"

enum { MAX_FRAGMENTS = 8 }; // of one warp, along M or N

// A warp's reader of the weights of one k-tile.
typedef struct QuantKTile {
  const Accumulators *acc;
  Val start, column; // the weights' shared byte, and the warp's first column in the tile
  Val vector, block; // those that `words` and `scales` hold
  Val words[MAX_FRAGMENTS];
  BlockScale scales[MAX_FRAGMENTS];
} QuantKTile;

int quant_k_tile_bytes(const GemmProblem *problem, int columns);
// Issues the copies of one k-tile to the shared byte `to`. `run` orders the columns, as permuted_column does.
void quant_k_tile_copy(const GemmProblem *problem, AsyncCopies *copies, const TileOrigin *tile, int run, Val k_tile,
                       bool may_overrun, Val to);
// Writes two words for each of the warp's B fragments in this MMA step.
void quant_k_tile_dequantize(QuantKTile *k_tile, Val step, Val *operands);

#endif
