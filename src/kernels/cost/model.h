// What the cost models have in common.
//
// A cost model predicts the nanoseconds of a kernel from its problem, its tile configuration, the target's resources
// and the parameters of its card family (target/cost_parameters.h), and from nothing else: the refitting tool calls it
// again and again with other parameters. Only differences between the configurations of one problem matter.
//
// A model follows the busiest SM. Its occupancy is the number of groups that could be resident on it at once.
#ifndef TERCEL_KERNELS_COST_MODEL_H
#define TERCEL_KERNELS_COST_MODEL_H

#include <math.h>

#include "kernels/core/gen.h"

enum { WARP_SCHEDULERS = 4 }; // of an SM

static inline const CostParameters *cost_parameters(const Gen *gen) { return target_costs(gen->target); }

// The time of three kinds of work that overlap, though never fully: a smooth maximum.
static inline double overlapped(double a, double b, double c) { return cbrt(a * a * a + b * b * b + c * c * c); }

// The occupancy of groups that each use this much shared memory and this many registers. It is at least 1.
static inline double occupancy_of(const Target *target, int shared_bytes, double registers) {
  int by_memory = target->sm_shared_bytes / (shared_bytes + target->reserved_shared_bytes);
  return MAX(1, MIN(by_memory, floor(target->sm_registers / registers)));
}

// Each scheduler has a quarter of the register file, and this is what one lane of it has.
static inline int lane_registers(const Target *target) { return target->sm_registers / WARP_SCHEDULERS / WARP_SIZE; }

// The groups of this size that an SM has room for. Where a target is forced, the card in hand decides that.
static inline int groups_by_shared_memory(const Target *target, int shared_bytes) {
  return MAX(target->sm_shared_bytes, target->host_shared_bytes) / (shared_bytes + target->reserved_shared_bytes);
}

// The SMs that clusters of this size can use. A cluster must lie within one GPC, so large ones leave some SMs idle.
static inline double sms_for_clusters(const Target *target, int cluster_size, double usable_share) {
  if (cluster_size <= 2) return target->sm_count;
  // The share is that of clusters of 4. Other sizes divide the GPCs worse, and one cluster fewer fits.
  return target->sm_count * MIN(usable_share, 1) - (cluster_size == 4 ? 0 : cluster_size);
}

#endif
