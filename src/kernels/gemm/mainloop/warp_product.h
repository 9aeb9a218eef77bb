// What the main loops on mma.sync share: a warp reads fragments from swizzled k-tiles, and adds up their products.
#ifndef TERCEL_KERNELS_GEMM_MAINLOOP_WARP_PRODUCT_H
#define TERCEL_KERNELS_GEMM_MAINLOOP_WARP_PRODUCT_H

#include "kernels/gemm/epilogue/accumulators.h"

typedef struct WarpProduct {
  const Accumulators *acc;
  Val lane, row, column; // the warp's place in the tile
  Var half_sums;         // with gemm_sums_halves: two words for each fragment, in place of the accumulators
} WarpProduct;

// These two go before and after the main loop of each tile.
WarpProduct warp_product_start(const Accumulators *acc, Val row, Val column);
void warp_product_finish(const WarpProduct *w);
// Each returns the first of four words, from the k-tile at this shared byte. A step is 32 bytes of K.
Val warp_product_load_a(const WarpProduct *w, Val tile, Val step, int fragment);
Val warp_product_load_b_pair(const WarpProduct *w, Val tile, Val step, int pair); // two fragments, adjacent along N
void warp_product_add(const WarpProduct *w, int m, int n, const Val *a, const Val *b);

#endif
