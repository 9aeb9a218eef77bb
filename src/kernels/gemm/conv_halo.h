// The patch loop, for convs of stride 1 on mma.sync. A group keeps a patch of the image in shared memory, a few
// channels at a time, and reads every position of the window from there. So it fetches each pixel about once, where
// the other loops fetch it once for each position.
#ifndef TERCEL_KERNELS_GEMM_CONV_HALO_H
#define TERCEL_KERNELS_GEMM_CONV_HALO_H

#include "kernels/gemm/gemm.h"

enum { HALO_STEP_BYTES = 32 };

// A fragment is 16 pixels of one line. Those of a tile lie one above the other, or side by side if the window is flat.
// A stage has a line of 16-byte pieces for each of the patch's pixels, and then for each tap of each column.
typedef struct Halo {
  bool is_flat;
  int tile_height, tile_width, height, width, taps;
  int pieces, weights_byte, stage_bytes;
  Dim tiles[4], chunks; // image, down, across and columns; the stages that all channels take
} Halo;

Halo halo_of(const GemmProblem *problem, const TileConfig *config);
void patch_add_tilings(const GemmProblem *problem, TileCandidates *candidates);
void generate_patch(const GemmProblem *problem);

#endif
