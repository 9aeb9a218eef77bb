// The geometry of the halo convolution, which its generator and its cost model share.
#ifndef TERCEL_KERNELS_GEMM_MAINLOOP_CONV_HALO_H
#define TERCEL_KERNELS_GEMM_MAINLOOP_CONV_HALO_H

#include "kernels/gemm/gemm.h"

enum { HALO_STEP_BYTES = 32 }; // the K of one mma

// An A fragment is 16 adjacent pixels of one image row. A tile's fragments lie one above the other, or side by side if
// the filter is flat. A stage has a line of channels for each pixel of the patch, and then for each tap of each column.
typedef struct Halo {
  bool is_flat;                // the filter has one row
  int tile_height, tile_width; // of the output, in pixels
  int height, width;           // of the patch: the tile with its halo
  int taps;                    // in one plane
  int vectors;                 // in a line
  int weights_byte, stage_bytes;
  Dim tiles[5];      // along the images, z, y, x and N
  Dim channel_tiles; // the iterations of the main loop
} Halo;

Halo halo_of(const GemmProblem *problem, const TileConfig *config);

#endif
