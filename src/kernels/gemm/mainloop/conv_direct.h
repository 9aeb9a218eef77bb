// How a direct convolution is divided among threads, for its generator and its cost model.
#ifndef TERCEL_KERNELS_GEMM_MAINLOOP_CONV_DIRECT_H
#define TERCEL_KERNELS_GEMM_MAINLOOP_CONV_DIRECT_H

#include "kernels/gemm/gemm.h"

enum { DIRECT_THREADS = 128 };

// A thread computes a block of output pixels for tile_n channels, and takes the window one piece at a time.
typedef struct DirectBlock {
  int outputs[CONV_AXES], piece[CONV_AXES]; // along each axis: the block's pixels, and the taps of a piece
  Dim counts[CONV_AXES];                    // of the blocks that cover one image
  Dim threads;                              // of the whole kernel
  bool is_fenced;                           // a piece has more loads than registers, so they are issued a row at a time
  int occupancy;                            // the workgroups for which an SM has registers
} DirectBlock;

DirectBlock direct_block(const GemmProblem *problem, const TileConfig *config);
// The input channels that each output reads.
static inline int64_t direct_group_channels(const GemmProblem *problem) {
  return problem->k.constant / image_taps(&problem->step->gemm.image);
}
int direct_loaded_channels(const GemmProblem *problem, const TileConfig *config); // of a pixel, in one load
// The input pixels along an axis that so many outputs read through so many taps.
int direct_inputs(const ConvAxis *axis, int outputs, int taps);

#endif
