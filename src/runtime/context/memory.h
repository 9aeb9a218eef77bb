// The memory that a context holds: one workspace for the temporaries of all its segments, and tensors that are reused
// from run to run. The option memory_limit bounds their sum.
#ifndef TERCEL_RUNTIME_CONTEXT_MEMORY_H
#define TERCEL_RUNTIME_CONTEXT_MEMORY_H

#include "runtime/session.h"

typedef struct ContextMemory {
  void *workspace;
  size_t workspace_bytes;
  int64_t version; // changes when the workspace moves; never 0
} ContextMemory;

void memory_reset_workspace(Context *context); // frees it, if there is one; the queue must be idle
void memory_grow_workspace(Context *context, size_t bytes);
// Returns *kept with this type, replacing it if it is too small or if anyone else holds it.
Value *memory_reuse_tensor(Context *context, Value **kept, bool on_device, const TensorType *type);
size_t memory_held_bytes(const Context *context);               // of the device's memory
bool memory_may_take(const Context *context, size_t bytes);     // that many more are within the limit
void memory_require_room(const Context *context, size_t bytes); // fails unless they are

#endif
