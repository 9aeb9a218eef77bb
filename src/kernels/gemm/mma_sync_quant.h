// Interleaved weights in the staged main loop: they pass through shared memory packed, and are unpacked in registers.
//
// A stage holds [piece, column] of their 16-byte pieces, then [block, column] of the scales and of any zeros.
#ifndef TERCEL_KERNELS_GEMM_MMA_SYNC_QUANT_H
#define TERCEL_KERNELS_GEMM_MMA_SYNC_QUANT_H

#include "kernels/gemm/gemm.h"
#include "kernels/primitives/dequant.h"
#include "kernels/primitives/fragments.h"

enum { MAX_FRAGMENTS = 8 };

// A subgroup's reader of one slab.
typedef struct PackedSlab {
  const Sums *sums;
  Val start, column; // the weights' shared byte, and the subgroup's place in the tile
  Val piece, block;  // that it read last
  Val words[MAX_FRAGMENTS];
  BlockScale scales[MAX_FRAGMENTS];
} PackedSlab;

int packed_k_tile_bytes(const GemmProblem *problem, int columns);
// `run` is as in Sums, and `to` a shared byte.
void packed_k_tile_copy(const GemmProblem *problem, AsyncCopies *copies, const TileOrigin *tile, int run, Val k_tile,
                        bool may_overrun, Val to);
// Writes two words for each of the subgroup's fragments.
void packed_k_tile_unpack(PackedSlab *k_tile, Val step, Val *operands);

#endif
