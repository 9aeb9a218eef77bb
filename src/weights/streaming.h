// Gives a plan's weights their addresses, and copies those that stream into their window while a recording replays.
#ifndef TERCEL_WEIGHTS_STREAMING_H
#define TERCEL_WEIGHTS_STREAMING_H

#include "weights/phases.h"
#include "weights/residency.h"

// Where one user finds a plan's weights, until the residency's version changes.
typedef struct WeightLayout {
  const Plan *plan;
  WeightHome *homes; // by buffer
  bool has_host_weights;
  Phases phases; // empty until weight_layout_divide
} WeightLayout;

// It holds the weights' memory for as long as the arena lives.
WeightLayout *weight_layout_create(Arena *arena, const PlanWeights *weights);
// False, with nothing done, if the weights that stream need a larger window.
bool weight_layout_divide(Arena *arena, WeightLayout *layout, const PlanWeights *weights, WindowSize size);
// Sets the entries of `buffers` that belong to weights.
void weight_layout_bind(const WeightLayout *layout, Memory window, Memory *buffers);

typedef struct WeightStream {
  Pauses pauses; // for the binding of each recording
  const WeightLayout *layout;
  const StreamingOps *ops;
  Queue *kernels, *copies;
  Memory window; // the caller keeps this up to date
} WeightStream;

// The layout has phases. After a replay that failed, `copies` may still hold work.
WeightStream *weight_stream_create(Arena *arena, const WeightLayout *layout, const Device *device, Queue *kernels,
                                   Queue *copies);

#endif
