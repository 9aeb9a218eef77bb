// Windows and Linux's amdgpu reset a GPU whose submission takes 2 seconds. Vulkan and WebGPU therefore cut a replay
// into submissions, and a long launch into dispatches, by an estimate of their work.
#ifndef TERCEL_DEVICE_COMMON_WATCHDOG_H
#define TERCEL_DEVICE_COMMON_WATCHDOG_H

#include "device/common/launch.h"

// The LimitRule for the work of one submission, in millions of operations.
#define SUBMISSION_LIMIT                                                                                               \
  { "submission", 1, INT32_MAX }

// Unless the limit is set, what a slow GPU of the kind does in half a second.
static inline double submission_work(int limit, bool is_integrated) {
  return limit ? 1e6 * limit : is_integrated ? 25e9 : 500e9;
}

typedef struct LaunchShare {
  double group_work;   // of one step along the grid's first axis
  int64_t most_groups; // in one dispatch
} LaunchShare;

LaunchShare launch_share(const BoundLaunch *launch, const Plan *plan, const int64_t *sizes, double most_work);

// Adds work to a submission. Returns whether that was too full, so that the work starts the next one.
static inline bool submission_overflows(double *filled, double work, double most_work) {
  bool overflows = *filled > 0 && *filled + work > most_work;
  *filled = overflows ? work : *filled + work;
  return overflows;
}

#endif
