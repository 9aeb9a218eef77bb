// The values of a run, and their copies on the other side of the bus.
#include "runtime/context.h"

void context_wait(Context *context) {
  if (!context->is_busy) return;
  context->is_busy = false;
  const Step *faulty = context->device->ops->wait(context->queue);
  if (faulty) fail(ERROR_ARGUMENT, "node '%s': an index is out of range", faulty->origin ? faulty->origin : "?");
}

void context_transfer(Context *context, Transfer transfer) {
  if (!transfer.bytes) return;
  if (transfer.kind == TRANSFER_ON_HOST && session_is_on_host(context->session))
    transfer.kind = TRANSFER_ON_DEVICE; // so that it keeps its place in the queue
  if (context->tape.is_valid) LIST_PUSH(context->arena, &context->tape.transfers, transfer);
  context->is_busy = true;
  transfer_enqueue(context->device, context->queue, &transfer);
}

static void take_transfer(void *context, Transfer transfer) { context_transfer(context, transfer); }

void context_copy(Context *context, Value *to, const Value *from) {
  if (from->type.element != DT_STRING) {
    transfers_between(to, from, take_transfer, context);
    return;
  }
  context->tape.is_valid = false;
  value_copy_elements(to, 0, from, 0, from->count);
}

static bool is_unshared(const Value *value) {
  return atomic_load_explicit(&value->references, memory_order_acquire) == 1;
}

#define KEPT_TENSORS(slot)                                                                                             \
  { &(slot)->results[0], &(slot)->results[1], &(slot)->staged, &(slot)->fetched, &(slot)->packed }

size_t context_held_bytes(const Context *context) {
  size_t bytes = context->block_bytes;
  for (int i = 0; i < context->session->model->values.count; i++) {
    Value **kept[] = KEPT_TENSORS(&context->slots[i]);
    for (int k = 0; k < COUNT_OF(kept); k++)
      if (*kept[k] && ((*kept[k])->device || session_is_on_host(context->session))) bytes += (*kept[k])->capacity;
  }
  return bytes;
}

// Outputs that the allocator has given for this run count against the limit too.
static size_t counted_bytes(const Context *context) {
  size_t bytes = context_held_bytes(context);
  for (int port = 0; port < context->session->outputs.count; port++) {
    const Value *given = context->answers[port] == ANSWER_THIS_RUN ? context->bound_outputs[port] : NULL;
    if (given && (given->device || session_is_on_host(context->session))) bytes += given->bytes;
  }
  return bytes;
}

bool context_may_take(const Context *context, size_t bytes) {
  uint64_t limit = context->settings.memory_limit;
  return !limit || (uint64_t)counted_bytes(context) + bytes <= limit;
}

void context_require_room(const Context *context, size_t bytes) {
  if (!context_may_take(context, bytes))
    fail(ERROR_MEMORY, "out of memory: the context holds %zu bytes and needs %zu more, but its memory_limit is %llu",
         counted_bytes(context), bytes, (unsigned long long)context->settings.memory_limit);
}

typedef struct Replacement {
  Value **kept;
  Session *device;
  const TensorType *type;
  size_t capacity;
} Replacement;

static void replace(Arena *scratch, void *context) {
  const Replacement *replacement = context;
  value_assign(replacement->kept, value_create(scratch, replacement->device, replacement->type, replacement->capacity));
}

Value *context_reuse(Context *context, Value **kept, bool on_device, const TensorType *type) {
  Value *old = *kept;
  size_t bytes = tensor_bytes(type);
  bool is_apart = on_device && !session_is_on_host(context->session);
  bool is_reusable = old && is_unshared(old) && !old->device == !is_apart && type->element != DT_STRING &&
                     old->type.element != DT_STRING;
  if (is_reusable && bytes <= old->capacity) {
    value_retype(old, type);
    old->is_private = true;
    return old;
  }
  if (is_reusable) context_wait(context); // work in the queue may use the memory that is about to be freed
  Replacement replacement = {kept, on_device ? context->session : NULL, type, 0};
  if (is_reusable) replacement.capacity = old->capacity + old->capacity / 2; // what has grown tends to grow again
  value_assign(kept, NULL);
  if (!context_may_take(context, replacement.capacity)) replacement.capacity = 0;
  if (on_device || session_is_on_host(context->session)) context_require_room(context, bytes);
  with_scratch_arena(replace, &replacement);
  context->counters.allocations++;
  (*kept)->is_private = true;
  return *kept;
}

static bool is_aligned(const Value *tensor, size_t alignment) { return (uintptr_t)tensor->data % alignment == 0; }

static bool is_readable_on_host(const Value *tensor) {
  return !tensor->device && is_aligned(tensor, MIN(MAX(element_size(tensor->type.element), 1), sizeof(double)));
}

bool context_can_use_in_place(const Context *context, const Value *tensor) {
  if (session_is_on_host(context->session)) return is_readable_on_host(tensor);
  return tensor->device && is_aligned(tensor, VECTOR_BYTES);
}

static Value *fetch_tensor(Context *context, Arena *owner, Value *tensor) {
  if (is_readable_on_host(tensor)) return value_keep(owner, tensor);
  Value *copy = value_create(owner, NULL, &tensor->type, 0);
  copy->is_private = true;
  context->counters.allocations++;
  context_copy(context, copy, tensor);
  context_wait(context); // at once, since a failure frees the copy
  return copy;
}

Value *context_fetch(Context *context, Arena *owner, Value *value) {
  context_wait(context);
  if (value->kind != TERCEL_SEQUENCE) return value->kind == TERCEL_TENSOR ? fetch_tensor(context, owner, value) : value;
  Value *sequence = value_create_sequence(owner, value->type.element, value->count);
  for (int64_t i = 0; i < value->count; i++)
    value_items(sequence)[i] = value_retain(fetch_tensor(context, owner, value_items(value)[i]));
  return sequence;
}

void slot_set(Context *context, int number, Value *value, const char *const *symbols) {
  Slot *slot = &context->slots[number];
  if (!slot->value) LIST_PUSH(context->arena, &context->live, number);
  value_assign(&slot->value, value);
  slot->is_staged = slot->is_fetched = slot->is_packed = false;
  context->has_growth |= value->growth.capacity != 0;
  for (int axis = 0; axis < value->type.rank; axis++) slot->symbols[axis] = symbols ? symbols[axis] : NULL;
}

void slots_unwind(Context *context, int live_count) {
  while (context->live.count > live_count)
    value_assign(&context->slots[context->live.items[--context->live.count]].value, NULL);
}

void slots_trim(Context *context) {
  for (int i = 0; context->slots && i < context->session->model->values.count; i++) {
    Value **kept[] = KEPT_TENSORS(&context->slots[i]);
    for (int k = 0; k < COUNT_OF(kept); k++) value_assign(kept[k], NULL);
  }
}

static Value *pack(Context *context, Slot *slot) {
  const Value *growing = slot->value;
  if (!slot->is_packed)
    context_copy(context, context_reuse(context, &slot->packed, growing->device, &growing->type), growing);
  slot->is_packed = true;
  return slot->packed;
}

Value *slot_value(Context *context, int number) {
  Slot *slot = &context->slots[number];
  if (slot->value) return slot->value->growth.capacity ? pack(context, slot) : slot->value;
  unsigned replacements = atomic_load_explicit(&context->session->replacements, memory_order_relaxed);
  if (slot->initializer && slot->replacements == replacements) return slot->initializer;
  const OnnxValue *value = &context->session->model->values.items[number];
  if (!value->initializer) fail(ERROR_MODEL, "nothing computes the value '%s'", value->name);
  slot->initializer = value_from_onnx(context->arena, value->initializer, true);
  slot->replacements = replacements;
  slot->is_staged = slot->is_fetched = false;
  return slot->initializer;
}

Value *slot_on_host(Context *context, int number) {
  Slot *slot = &context->slots[number];
  Value *value = slot_value(context, number);
  context->tape.is_valid = false;
  if (value->kind != TERCEL_TENSOR) return value;
  if (is_readable_on_host(value)) {
    if (session_is_on_host(context->session)) context_wait(context);
    return value;
  }
  if (!slot->is_fetched) {
    context_copy(context, context_reuse(context, &slot->fetched, false, &value->type), value);
    context_wait(context);
    slot->is_fetched = true;
  }
  return slot->fetched;
}

Value *slot_on_device(Context *context, int number) {
  Slot *slot = &context->slots[number];
  Value *value = slot_value(context, number);
  if (context_can_use_in_place(context, value)) return value;
  if (!slot->is_staged) {
    context_copy(context, context_reuse(context, &slot->staged, true, &value->type), value);
    slot->is_staged = true;
  }
  return slot->staged;
}

Value *slot_result(Context *context, int number, bool on_device, const TensorType *type) {
  Value **results = context->slots[number].results;
  bool first_is_held = results[0] && !is_unshared(results[0]);
  return context_reuse(context, &results[first_is_held], on_device, type);
}
