// What users and the autotuner may tell the kernel generators. A plan carries these options to them.
#ifndef TERCEL_PLAN_KERNEL_OPTIONS_H
#define TERCEL_PLAN_KERNEL_OPTIONS_H

#include <stdbool.h>

// Whether kernels read open sizes from a block of device memory instead of from their arguments. With `auto` they do
// in plans whose sizes change with each run.
typedef enum SizeBlock { SIZE_BLOCK_AUTO, SIZE_BLOCK_ON, SIZE_BLOCK_OFF } SizeBlock;

// Cleared options are the defaults.
typedef struct KernelOptions {
  // Every step takes the tile configuration of this rank in its cost model, modulo the number of candidates: 0 is the
  // best and -1 the worst.
  int tile_rank;
  bool avoids_gemv;        // dense weights take a tiled GEMM kernel however few the rows are
  bool keeps_activations;  // in float32, whatever a model's accuracy_level allows
  bool expects_many_sizes; // so a GEMM with an open M gets alternatives
  SizeBlock size_block;
} KernelOptions;

// GEMV has no tile configurations, so it gives way to the tiled kernels when any rank but the best is asked for, unless
// its step has a prologue.
static inline bool allows_dense_gemv(KernelOptions options) { return !options.avoids_gemv && !options.tile_rank; }

// Fills in what is left at its default from TERCEL_TILING_RANK and TERCEL_SIZE_BLOCK.
KernelOptions kernel_options_with_environment(KernelOptions options);

#endif
