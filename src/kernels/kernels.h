// Turns the steps of a plan into kernels and the launches that run them, one after another.
#ifndef TERCEL_KERNELS_KERNELS_H
#define TERCEL_KERNELS_KERNELS_H

#include "kir/kir.h"
#include "plan/plan.h"

// Memory that the device provides. In Launch.buffers these stand in place of the id of a plan's buffer.
enum {
  LAUNCH_STATUS = -1,   // one word, zero at first; a kernel that meets a bad index stores its launch's number plus 1
  LAUNCH_SCRATCH = -2,  // scratch_bytes, in any state; nothing in it outlives a step
  LAUNCH_COUNTERS = -3, // counter_bytes, zero at first; every launch leaves them zero
  LAUNCH_CLOCKS = -4,   // a word for each launch, from word 1 on: KIR_CLOCK when its inputs were ready
  LAUNCH_SIZES = -5,    // KernelSet.sizes as 64-bit integers, written before the first launch
};

// The part of a TMA tensor map that depends on sizes, and is encoded when they are bound.
typedef struct LaunchMap {
  int buffer;
  Dim offset_bytes;
  Dim sizes[KIR_MAX_MAP_RANK];
  Dim stride_bytes[KIR_MAX_MAP_RANK]; // the first is unused
  // Of an im2col map, from x on: as cuTensorMapEncodeIm2col takes them.
  Dim lower_corner[KIR_MAX_IM2COL_AXES], upper_corner[KIR_MAX_IM2COL_AXES];
  int traversal_stride[KIR_MAX_IM2COL_AXES];
} LaunchMap;

// One launch. Its maps, buffers and params match those of its kernel, in order.
typedef struct Launch {
  int step;
  int kernel; // in KernelSet.kernels; launches with the same code share one
  Dim grid[3];
  bool has_fallback; // the step gets another kernel if Plan.spills counts this one
  LIST(LaunchMap) maps;
  LIST(int) buffers;
  LIST(Dim) params;
  // Other launches that do the same work, each of which is faster for some sizes, and the time that this one takes.
  const struct Launch *alternative;
  Dim nanoseconds;
} Launch;

// The fastest of a launch and its alternatives. It follows from the sizes alone, so equal sizes give equal bits.
static inline const Launch *launch_for_sizes(const Launch *launch, const int64_t *sizes) {
  const Launch *fastest = launch;
  for (int64_t least = INT64_MAX; launch; launch = launch->alternative) {
    int64_t nanoseconds = dim_evaluate(launch->nanoseconds, sizes);
    if (nanoseconds < least) least = nanoseconds, fastest = launch;
  }
  return fastest;
}

// An entry of the size block, LAUNCH_SIZES.
typedef struct SharedSize {
  Dim dim;
  KirType type;
} SharedSize;

typedef struct KernelSet {
  LIST(KirKernel *) kernels; // verified
  LIST(Launch) launches;
  Dim scratch_bytes, counter_bytes;
  // Where sizes change with each run, kernels read them from one block, so that launches need no update.
  bool shares_sizes;
  LIST(SharedSize) sizes;
} KernelSet;

// The result lives in the plan's arena. Generators may add guards to the plan's sizes, so those are final only
// afterwards.
KernelSet *kernels_generate(Plan *plan);

// The tile configurations that can run a step, ranked by a cost model with the fastest first.
typedef struct TileRanking {
  int count;
  const void *search; // the generator's own record of the problem and the candidates
  // Text that tells a configuration from the step's others, whatever their ranks are.
  const char *(*key)(Arena *arena, const void *search, int rank);
  // Runs the cost model again, with the parameters that the plan's target points to now.
  double (*nanoseconds)(const void *search, int rank);
} TileRanking;

// The result lives in the plan's arena. It is empty if the step's kernel has no tile configurations.
TileRanking kernels_rank_tiles(Plan *plan, int step);

#endif
