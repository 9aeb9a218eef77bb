// Holds the values of a traversal, and copies them between host and device on demand.
#include "runtime/context/context.h"

#define KEPT_TENSORS(slot)                                                                                             \
  {                                                                                                                    \
    &(slot)->results[0], &(slot)->results[1], &(slot)->staged, &(slot)->fetched, &(slot)->packed, &(slot)->counts[0],  \
        &(slot)->counts[1]                                                                                             \
  }

void slots_create(Context *context) {
  const Session *session = context->session;
  context->slots.items = NEW(context->arena, ValueSlot, session->model->values.count);
  for (int i = session->outputs.count; i--;) context->slots.items[session->outputs.items[i].value].output = i + 1;
}

size_t slots_held_bytes(const Context *context) {
  size_t bytes = 0;
  for (int i = 0; i < context->session->model->values.count; i++) {
    Value **kept[] = KEPT_TENSORS(&context->slots.items[i]);
    for (int k = 0; k < COUNT_OF(kept); k++)
      if (*kept[k] && ((*kept[k])->device || session_is_on_host(context->session))) bytes += (*kept[k])->capacity;
  }
  return bytes;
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
  run_queue_copy(context, copy, tensor);
  run_queue_wait(context); // at once, since a failure frees the copy
  return copy;
}

Value *context_fetch(Context *context, Arena *owner, Value *value) {
  run_queue_wait(context);
  if (value->kind != TERCEL_SEQUENCE) return value->kind == TERCEL_TENSOR ? fetch_tensor(context, owner, value) : value;
  Value *sequence = value_create_sequence(owner, value->type.element, value->count);
  for (int64_t i = 0; i < value->count; i++)
    value_items(sequence)[i] = value_retain(fetch_tensor(context, owner, value_items(value)[i]));
  return sequence;
}

void slot_set(Context *context, int number, Value *value, const char *const *symbols) {
  ValueSlot *slot = &context->slots.items[number];
  if (!slot->value) LIST_PUSH(context->arena, &context->slots.live, number);
  value_assign(&slot->value, value);
  slot->is_staged = slot->is_fetched = slot->is_packed = false;
  growth_note_value(context, value);
  for (int axis = 0; axis < value->type.rank; axis++) slot->symbols[axis] = symbols ? symbols[axis] : NULL;
}

void slots_unwind(Context *context, int live_count) {
  while (context->slots.live.count > live_count)
    value_assign(&context->slots.items[context->slots.live.items[--context->slots.live.count]].value, NULL);
}

void slots_trim(Context *context) {
  for (int i = 0; context->slots.items && i < context->session->model->values.count; i++) {
    Value **kept[] = KEPT_TENSORS(&context->slots.items[i]);
    for (int k = 0; k < COUNT_OF(kept); k++) value_assign(kept[k], NULL);
  }
}

static Value *pack(Context *context, ValueSlot *slot) {
  const Value *growing = slot->value;
  if (!slot->is_packed)
    run_queue_copy(context, memory_reuse_tensor(context, &slot->packed, growing->device, &growing->type), growing);
  slot->is_packed = true;
  return slot->packed;
}

Value *slot_value(Context *context, int number) {
  ValueSlot *slot = &context->slots.items[number];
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

void slot_prefetch(Context *context, int number) {
  ValueSlot *slot = &context->slots.items[number];
  const Value *value = slot_value(context, number);
  run_queue_copy(context, memory_reuse_tensor(context, &slot->fetched, false, &value->type), value);
  slot->is_fetched = true;
}

void slot_shrink(Context *context, int number, const TensorType *type) {
  ValueSlot *slot = &context->slots.items[number];
  value_retype(slot->value, type);
  if (slot->is_fetched) value_retype(slot->fetched, type);
}

Value *slot_counts(Context *context, int number, bool on_device, int count) {
  Value **kept = &context->slots.items[number].counts[!on_device];
  return memory_reuse_tensor(context, kept, on_device, &(TensorType){DT_I64, 1, {count}});
}

Value *slot_on_host(Context *context, int number) {
  ValueSlot *slot = &context->slots.items[number];
  Value *value = slot_value(context, number);
  trace_invalidate(context);
  if (value->kind != TERCEL_TENSOR) return value;
  if (is_readable_on_host(value)) {
    if (session_is_on_host(context->session)) run_queue_wait(context);
    return value;
  }
  if (!slot->is_fetched) {
    slot_prefetch(context, number);
    run_queue_wait(context);
  }
  return slot->fetched;
}

Value *slot_on_device(Context *context, int number) {
  ValueSlot *slot = &context->slots.items[number];
  Value *value = slot_value(context, number);
  if (context_can_use_in_place(context, value)) return value;
  if (!slot->is_staged) {
    run_queue_copy(context, memory_reuse_tensor(context, &slot->staged, true, &value->type), value);
    slot->is_staged = true;
  }
  return slot->staged;
}

Value *slot_result(Context *context, int number, bool on_device, const TensorType *type) {
  Value **results = context->slots.items[number].results;
  bool first_is_held = results[0] && !value_is_unshared(results[0]);
  return memory_reuse_tensor(context, &results[first_is_held], on_device, type);
}
