// The results of a run, where the caller wants them: in bound values, on the host or on the device.
#ifndef TERCEL_RUNTIME_CONTEXT_OUTPUTS_H
#define TERCEL_RUNTIME_CONTEXT_OUTPUTS_H

#include "runtime/session.h"

typedef struct RunOutputs {
  Value **values;   // by port
  Value **copies;   // by port: host tensors that are reused from run to run
  bool are_ready;   // the run has ended, and the caller may read them
  bool are_encoded; // the present segment computes numbers that stand for strings, which no caller may see
} RunOutputs;

void outputs_create(Context *context);
void outputs_set_encoded(Context *context, bool are_encoded);
// Returns the bound tensor in which a segment may compute this value of the model directly, or NULL.
Value *outputs_destination(Context *context, int value, const TensorType *type);
bool outputs_go_to_host(const Context *context, int value); // whether it is an output that the host gets a copy of
void outputs_deliver(Context *context); // at the end of a traversal; the data has arrived after run_queue_wait
void outputs_set_ready(Context *context, bool are_ready);
const Value *outputs_get(const Context *context, size_t port); // NULL unless there is such an output and it is ready
Value *outputs_take(Context *context, size_t port); // likewise; the caller gets a reference and may write to it
void outputs_clear(Context *context);
void outputs_trim(Context *context); // frees the copies

#endif
