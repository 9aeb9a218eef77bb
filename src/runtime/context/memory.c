// Allocates a context's workspace and reusable tensors, within its limit.
#include "runtime/context/context.h"

size_t memory_held_bytes(const Context *context) { return context->memory.workspace_bytes + slots_held_bytes(context); }

// Outputs that the allocator has given for this run count against the limit too.
static size_t counted_bytes(const Context *context) {
  size_t bytes = memory_held_bytes(context);
  for (int port = 0; port < context->session->outputs.count; port++) {
    const Value *given =
        context->bindings.sources[port] == OUTPUT_ALLOCATED_NOW ? context->bindings.outputs[port] : NULL;
    if (given && (given->device || session_is_on_host(context->session))) bytes += given->bytes;
  }
  return bytes;
}

bool memory_may_take(const Context *context, size_t bytes) {
  uint64_t limit = context->settings.memory_limit;
  return !limit || (uint64_t)counted_bytes(context) + bytes <= limit;
}

void memory_require_room(const Context *context, size_t bytes) {
  if (!memory_may_take(context, bytes))
    fail(ERROR_MEMORY, "out of memory: the context holds %zu bytes and needs %zu more, but its memory_limit is %llu",
         counted_bytes(context), bytes, (unsigned long long)context->settings.memory_limit);
}

void memory_reset_workspace(Context *context) {
  Device *device = context->session->device;
  if (context->memory.workspace) device->ops->release(device, context->memory.workspace);
  context->memory = (ContextMemory){.version = context->memory.version + 1};
}

void memory_grow_workspace(Context *context, size_t bytes) {
  Device *device = context->session->device;
  run_queue_wait(context);
  memory_reset_workspace(context);
  memory_require_room(context, bytes);
  context->memory.workspace = device->ops->allocate(device, bytes);
  context->memory.workspace_bytes = bytes;
  context->counters.allocations++;
}

typedef struct TensorReplacement {
  Value **kept;
  Session *device;
  const TensorType *type;
  size_t capacity;
} TensorReplacement;

static void replace(Arena *scratch, void *context) {
  const TensorReplacement *replacement = context;
  value_assign(replacement->kept, value_create(scratch, replacement->device, replacement->type, replacement->capacity));
}

Value *memory_reuse_tensor(Context *context, Value **kept, bool on_device, const TensorType *type) {
  Value *old = *kept;
  size_t bytes = tensor_bytes(type);
  bool is_apart = on_device && !session_is_on_host(context->session);
  bool is_reusable = old && value_is_unshared(old) && !old->device == !is_apart && type->element != DT_STRING &&
                     old->type.element != DT_STRING;
  if (is_reusable && bytes <= old->capacity) {
    value_retype(old, type);
    old->is_private = true;
    return old;
  }
  if (is_reusable) run_queue_wait(context); // work in the queue may use the memory that is about to be freed
  TensorReplacement replacement = {kept, on_device ? context->session : NULL, type, 0};
  if (is_reusable) replacement.capacity = old->capacity + old->capacity / 2; // what has grown tends to grow again
  value_assign(kept, NULL);
  if (!memory_may_take(context, replacement.capacity)) replacement.capacity = 0;
  if (on_device || session_is_on_host(context->session)) memory_require_room(context, bytes);
  with_scratch_arena(replace, &replacement);
  context->counters.allocations++;
  (*kept)->is_private = true;
  return *kept;
}
