// A variant as one context runs it: with a memory plan, and a recording for each of its recent shapes.
#ifndef TERCEL_RUNTIME_CONTEXT_LAUNCH_H
#define TERCEL_RUNTIME_CONTEXT_LAUNCH_H

#include "compiler/variant_cache.h"
#include "plan/memory_plan.h"
#include "runtime/context/weights.h"

enum { MAX_INSTANCES = 8 }; // of one variant; after that the least recently used is rebound

// A variant at certain sizes.
typedef struct ShapeInstance {
  int64_t *sizes;
  Memory *buffers;
  Recording *recording;
  int64_t workspace_version; // of the workspace that holds its temporaries; 0 if they have not been placed
  bool is_bound;             // the recording agrees with `sizes` and `buffers`
  int64_t last_use;
  int runs_until_hot; // when this reaches 0, the shape gets a specialised variant
} ShapeInstance;

typedef struct BoundVariant {
  Variant *variant;
  Arena *arena; // NULL until it first runs
  MemoryPlan *memory_plan;
  BoundWeights weights;
  int instance_count;
  ShapeInstance *instances, *latest;
  int64_t clock;                 // counts launches, for `last_use`
  int64_t traversal, calls;      // the last traversal that ran it, and how often that did
  double *microseconds, *sample; // for each kernel: the sum over that traversal, and the last call's
} BoundVariant;

struct DispatchEntry;

// Binds the variant to the slots' values and to the sizes that dispatch_choose left, and enqueues it.
void launch_segment(Context *context, struct DispatchEntry *entry, BoundVariant *bound);
void bound_variant_count_call(const Context *context, BoundVariant *bound);
void bound_variant_unbind(const Context *context,
                          BoundVariant *bound); // frees its recordings and lets go of its weights
void bound_variant_clear(const Context *context, BoundVariant *bound); // frees all but the variant

// Returns true for the run that makes the shape hot.
static inline bool shape_instance_count_run(ShapeInstance *instance) {
  return instance->runs_until_hot && !--instance->runs_until_hot;
}

#endif
