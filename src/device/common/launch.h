// Evaluates a kernel launch's symbolic grid, parameters and TMA tensor maps for concrete sizes and buffers.
#ifndef TERCEL_DEVICE_COMMON_LAUNCH_H
#define TERCEL_DEVICE_COMMON_LAUNCH_H

#include "device/common/schedule.h"
#include "kernels/kernels.h"

// The memory behind the buffers that the driver provides and the plan does not: LAUNCH_STATUS, LAUNCH_SCRATCH and so
// on.
typedef struct LaunchMemory {
  Memory status, scratch, counters, clocks, sizes;
} LaunchMemory;

typedef struct BoundMap {
  Memory memory;                                                   // with the map's offset added
  int64_t sizes[KIR_MAX_MAP_RANK], stride_bytes[KIR_MAX_MAP_RANK]; // the first stride is 0
  int64_t lower_corner[KIR_MAX_IM2COL_AXES], upper_corner[KIR_MAX_IM2COL_AXES],
      traversal_stride[KIR_MAX_IM2COL_AXES]; // of an im2col map
} BoundMap;

typedef struct BoundLaunch {
  const KernelSet *set;
  const Launch *listed, *launch; // the second is the alternative that the sizes take
  const KirKernel *kernel;
  bool follows_sizes; // its grid, parameters or tensor maps depend on symbolic sizes
  int64_t grid[3];
  BoundMap *maps; // these three have room for the launch's lists
  Memory *buffers;
  int64_t *params;
} BoundLaunch;

// Describes launch `index`, whose kernel has this code.
KernelInfo launch_info(const KernelSet *set, int index, const char *code);

// One for each of set->launches, not yet bound.
BoundLaunch *launches_create(Arena *arena, const KernelSet *set);
// The basic blocks of the launches, with room for the sizes that launch_schedule_bind copies.
Schedule launch_schedule_create(Arena *arena, const Plan *plan, const KernelSet *set, const Pauses *pauses);
void launch_schedule_bind(Schedule *schedule, const Plan *plan, Binding binding);
// Returns whether anything differs from the last binding. Fails if the grid or a param does not fit.
bool launch_bind(BoundLaunch *bound, Binding binding, const LaunchMemory *own);
// Updates the contents of LAUNCH_SIZES, and returns whether they differ. Fails if one does not fit.
bool launch_sizes_bind(const KernelSet *set, const int64_t *sizes, int64_t *shared);

#endif
