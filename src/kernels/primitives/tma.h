// A product's operands as tensor maps, which Hopper's copy engine loads a slab at a time.
#ifndef TERCEL_KERNELS_PRIMITIVES_TMA_H
#define TERCEL_KERNELS_PRIMITIVES_TMA_H

#include "kernels/gemm/gemm.h"

typedef struct TmaOperands {
  const GemmProblem *problem;
  int a, b;
  int a_bytes, b_bytes; // that one slab brings
  int run;              // as in Sums
} TmaOperands;

TmaOperands tma_operands_create(const GemmProblem *problem);
void tma_load_a(const TmaOperands *maps, const TileOrigin *tile, Val k_tile, Val to, Val barrier);
void tma_load_b(const TmaOperands *maps, const TileOrigin *tile, Val k_tile, Val to, Val barrier);

#endif
