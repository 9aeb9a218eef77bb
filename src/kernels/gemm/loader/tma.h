// The TMA loader: one thread loads each k-tile of an operand as a box of a tensor map, with the 128-byte swizzle. The A
// of a convolution comes through an im2col map. What lies outside an operand arrives as zeros.
#ifndef TERCEL_KERNELS_GEMM_LOADER_TMA_H
#define TERCEL_KERNELS_GEMM_LOADER_TMA_H

#include "kernels/gemm/gemm.h"

typedef struct TmaLoader {
  const GemmProblem *problem;
  int a, b;               // tensor maps; a quantised B has its own in QuantTmaLoader
  int a_bytes, b_bytes;   // that one k-tile brings
  int run;                // the order that the map gives to the columns of B: see permuted_column
  int a_scales, b_scales; // the maps of a block-scaled matmul
} TmaLoader;

// Whether the target has wgmma for the type, and tensor maps can describe both operands. It may leave guards.
bool tma_can_load_operands(const GemmProblem *problem);
bool tma_fits_operands(const GemmProblem *problem); // whether tensor maps can describe them, on any target
int tma_used_bytes(const GemmProblem *problem, const TileConfig *config); // of a k-tile's rows, which wgmma reads
int tma_box_k(const GemmProblem *problem, const TileConfig *config);      // the elements of them that TMA brings
// A convolution's channels are shared out evenly among the k-tiles of a tap, in whole wgmma steps: so many to each.
int tma_tile_channels(const GemmProblem *problem);
// The first input channel of the tile's group.
Val tma_group_channel(const GemmProblem *problem, const TileOrigin *tile);
TmaLoader tma_loader_create(const GemmProblem *problem);
// Each loads one k-tile to the shared byte `to`, and counts its bytes on the mbarrier.
void tma_loader_issue_a(const TmaLoader *tma, const TileOrigin *tile, Val k_tile, Val to, Val barrier);
void tma_loader_issue_b(const TmaLoader *tma, const TileOrigin *tile, Val k_tile, Val to, Val barrier);

enum { TMA_MAX_BOX = 256 };
int tma_image_sides(const Image *image); // the spatial axes of its map
// A halo's patch of one row may be too long for one box, and then takes several of this width.
static inline int tma_patch_box_width(const TileConfig *config) {
  return config->wgmma_halo.patch_width / (int)ceil_div(config->wgmma_halo.patch_width, TMA_MAX_BOX);
}

#endif
