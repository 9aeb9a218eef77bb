// Decides which blocks of prepared weights are resident in the device's memory, and which lie in the host's and stream.
// A block that has been evicted stays on the host. Any thread may make these calls.
#ifndef TERCEL_WEIGHTS_RESIDENCY_H
#define TERCEL_WEIGHTS_RESIDENCY_H

#include "device/device.h"

typedef struct WeightLimits {
  uint64_t memory_budget; // of weights and temporaries together; 0 for none
  uint64_t weight_budget; // of resident weights; 0 for none
  int streamed_percent;   // of the weights, at least
  bool forbids_streaming;
} WeightLimits;

typedef struct Residency Residency;
typedef struct WeightBlock WeightBlock;

typedef struct WeightPlace {
  WeightBlock *block; // NULL until it is added, and for what the CPU reads in the model's own memory
  Memory memory;      // in the block, of which only the offset counts; or the model's own
} WeightPlace;

// A plan's weights.
typedef struct PlanWeights {
  Residency *residency;
  const Plan *plan;
  WeightPlace **places; // by buffer; NULL for those that are no weights
  bool *is_sparse;      // by buffer, from weights_read_sparsely
} PlanWeights;

static inline bool weights_may_stream(const Device *device, WeightLimits limits) {
  return device->ops->streaming && !limits.forbids_streaming;
}

Residency *residency_create(Arena *arena, Device *device, WeightLimits limits);

// Gives memory to the places that are fresh, by buffer: on the device as far as they fit beside the older weights and
// these temporaries. Fails, saying what is needed, if the plan cannot run, or if it `must_fit` and does not.
void residency_add(const PlanWeights *weights, const bool *is_fresh, uint64_t temporaries, bool must_fit);
void residency_publish(const WeightPlace *place); // its block has been filled, and may be evicted from now on
void residency_remove(WeightPlace place);

// Where a weight lies now.
typedef struct WeightHome {
  Memory memory; // as kernels and copies address it
  bool is_on_host;
  char *mapped; // as the host does; NULL on the device, and where the provider holds no data
} WeightHome;

// The memory lasts as long as `holder`, even if the weight is evicted meanwhile.
WeightHome residency_hold(Arena *holder, const WeightPlace *place);
// Changes with each eviction, whose memory comes free once every holder has let go.
unsigned residency_version(const Residency *residency);

// In these two, `held` is the workspace that the caller has already, and would give up.
bool residency_has_room(Residency *residency, uint64_t workspace, uint64_t held);

typedef struct WindowSize {
  uint64_t most_bytes, phase_bytes;
} WindowSize;

// Evicts until the plan can run with these temporaries, and returns the room that is left for its window. Fails, saying
// what is needed, if no eviction would help. `queue` must be idle.
WindowSize residency_make_room(const PlanWeights *weights, Queue *queue, uint64_t temporaries, uint64_t held);
// Keeps this much of the budget for other tensors, such as caches, for as long as the arena lives.
void residency_set_aside(Residency *residency, Arena *arena, uint64_t bytes);

#endif
