// Brings a run's results to where the caller wants them.
#include "runtime/context/context.h"

void outputs_create(Context *context) {
  context->outputs.values = NEW(context->arena, Value *, context->session->outputs.count);
  context->outputs.copies = NEW(context->arena, Value *, context->session->outputs.count);
}

void outputs_set_encoded(Context *context, bool are_encoded) { context->outputs.are_encoded = are_encoded; }
void outputs_set_ready(Context *context, bool are_ready) { context->outputs.are_ready = are_ready; }

Value *outputs_destination(Context *context, int value, const TensorType *type) {
  const Session *session = context->session;
  int port = context->slots.items[value].output - 1;
  Value *bound = port >= 0 && !context->outputs.are_encoded ? bindings_output(context, port, type) : NULL;
  if (!bound) return NULL;
  bindings_check_output(context, port, &(Value){.type = *type});
  if (bound->growth.capacity || !context_can_use_in_place(context, bound)) return NULL;
  for (int i = 0; i < session->inputs.count; i++)
    if (values_overlap(bound, context->bindings.inputs[i])) return NULL;
  for (int i = 0; i < session->outputs.count; i++)
    if (i != port && values_overlap(bound, context->bindings.outputs[i])) return NULL;
  return bound;
}

bool outputs_go_to_host(const Context *context, int value) {
  const ValueSlot *slot = &context->slots.items[value];
  if (!slot->output || !slot->value->device || slot->value->growth.capacity) return false;
  const Value *bound = context->bindings.outputs[slot->output - 1];
  return bound ? !bound->device : !context->outputs_on_device;
}

typedef struct SequenceDelivery {
  Context *context;
  Value *sequence, **place;
} SequenceDelivery;

static void deliver_sequence(Arena *scratch, void *argument) {
  const SequenceDelivery *delivery = argument;
  Context *context = delivery->context;
  Value *sequence = context_fetch(context, scratch, delivery->sequence);
  for (Value **item = value_items(sequence); item < value_items(sequence) + sequence->count; item++) {
    if ((*item)->is_private) continue;
    Value *copy = value_create(scratch, NULL, &(*item)->type, 0);
    context->counters.allocations++;
    run_queue_copy(context, copy, *item);
    run_queue_wait(context);
    value_assign(item, copy);
  }
  value_assign(delivery->place, sequence);
}

static Value *copy_to_host(Context *context, int port, const Value *tensor) {
  Value *copy = memory_reuse_tensor(context, &context->outputs.copies[port], false, &tensor->type);
  run_queue_copy(context, copy, tensor);
  return copy;
}

// Takes as the output the result itself, or a copy where it is an input that a bound output will overwrite.
static void collect_output(Context *context, int port) {
  const Port *declared = &context->session->outputs.items[port];
  const ValueSlot *slot = &context->slots.items[declared->value];
  bool is_in_place = slot->value && slot->value == context->growth.views[port];
  Value *result = is_in_place ? slot->value : slot_value(context, declared->value);
  Value *bound =
      result->kind == TERCEL_TENSOR ? bindings_output(context, port, &result->type) : context->bindings.outputs[port];
  if (bound) {
    bindings_check_output(context, port, result);
    growth_note_output(context, port, result);
  }
  if (is_in_place)
    result = bound;
  else if (slot->value && slot->is_fetched && result->device && (bound ? !bound->device : !context->outputs_on_device))
    result = slot->fetched;
  if (result->kind != TERCEL_TENSOR) trace_invalidate(context);
  bool holds_maps = result->kind == TERCEL_SEQUENCE && result->count && value_items(result)[0]->kind == TERCEL_MAP;
  if (result->kind == TERCEL_SEQUENCE && !holds_maps) { // maps are on the host, and nobody can change them
    with_scratch_arena(deliver_sequence, &(SequenceDelivery){context, result, &context->outputs.values[port]});
    return;
  }
  if (result->kind == TERCEL_TENSOR && !bound &&
      ((result->device && !context->outputs_on_device) || !result->is_private)) {
    result = copy_to_host(context, port, result);
  } else if (bound && bound != result && !result->is_private && bindings_overlap_output(context, result)) {
    result = copy_to_host(context, port, result);
    trace_invalidate(context);
    run_queue_wait(context);
  }
  value_assign(&context->outputs.values[port], result);
}

void outputs_deliver(Context *context) {
  int count = context->session->outputs.count;
  for (int port = 0; port < count; port++) collect_output(context, port);
  for (int port = 0; port < count; port++) {
    Value *bound = context->bindings.outputs[port];
    if (!bound || bound == context->outputs.values[port]) continue;
    run_queue_copy(context, bound, context->outputs.values[port]);
    value_assign(&context->outputs.values[port], bound);
  }
}

void outputs_clear(Context *context) {
  context->outputs.are_ready = false;
  values_release(context->outputs.values, context->session->outputs.count);
}

void outputs_trim(Context *context) { values_release(context->outputs.copies, context->session->outputs.count); }

const Value *outputs_get(const Context *context, size_t port) {
  return context->outputs.are_ready && port < (size_t)context->session->outputs.count ? context->outputs.values[port]
                                                                                      : NULL;
}

Value *outputs_take(Context *context, size_t port) {
  if (!outputs_get(context, port)) return NULL;
  Value *output = context->outputs.values[port];
  if (output == context->bindings.outputs[port]) return value_retain(output);
  trace_invalidate(context); // the next run must find other memory
  output->is_private = false;
  return value_retain(output);
}
