// A bound variant's view of its weights, with the window of the workspace through which those on the host stream.
#ifndef TERCEL_RUNTIME_CONTEXT_WEIGHTS_H
#define TERCEL_RUNTIME_CONTEXT_WEIGHTS_H

#include "runtime/session.h"
#include "weights/streaming.h"

typedef struct BoundWeights {
  Arena *arena;
  WeightLayout *layout; // NULL until it has room
  WeightStream *stream; // NULL unless weights are copied
  uint64_t window_bytes;
} BoundWeights;

struct BoundVariant;

bool context_weights_are_current(const Context *context);
// Unbinds every variant if weights have been evicted, so that their memory comes free.
void context_follow_evictions(Context *context);
// Makes the workspace hold the variant's memory plan and its window, evicting weights if it must.
void bound_weights_make_room(Context *context, struct BoundVariant *bound);
void bound_weights_bind(const Context *context, const BoundWeights *weights, Memory *buffers);

#endif
