// Finds the inputs that share a tensor with an output, and keeps the lengths that growing values take.
#include "runtime/context/context.h"

// Writing to it in place must change nothing else that is bound.
static bool is_bound_only_at(const Context *context, const Value *value, int input, int output) {
  const Session *session = context->session;
  for (int i = 0; i < session->inputs.count; i++)
    if (i != input && values_overlap(value, context->bindings.inputs[i])) return false;
  for (int i = 0; i < session->outputs.count; i++)
    if (i != output && values_overlap(value, context->bindings.outputs[i])) return false;
  return true;
}

// Two dense values may wrap one pointer. A growing one also holds a length, so it must be the very same.
static bool is_same_tensor(const Value *a, const Value *b) {
  if (!b || a->growth.capacity || b->growth.capacity) return a == b;
  return a->data == b->data && values_overlap(a, b) && tensor_type_same(&a->type, &b->type);
}

static int paired_output(const Context *context, int input) {
  const Ports *outputs = &context->session->outputs;
  const Value *value = context->bindings.inputs[input];
  if (!value || value->kind != TERCEL_TENSOR || value->type.element == DT_STRING) return -1;
  for (int i = 0; i < outputs->count; i++) {
    int number = outputs->items[i].value;
    if (is_same_tensor(value, context->bindings.outputs[i]) && context->slots.items[number].output == i + 1 &&
        is_bound_only_at(context, value, input, i))
      return number;
  }
  return -1;
}

void growth_create(Context *context) {
  const Session *session = context->session;
  context->growth.grows_into = NEW(context->arena, int, session->model->values.count);
  context->growth.views = NEW(context->arena, Value *, session->outputs.count);
  context->growth.lengths = NEW(context->arena, int64_t, session->outputs.count);
}

void growth_unpair(Context *context) { context->growth.is_paired = false; }

void growth_note_value(Context *context, const Value *value) {
  context->growth.is_present |= value->growth.capacity != 0;
}

void growth_note_output(Context *context, int port, const Value *result) {
  const Value *bound = context->bindings.outputs[port];
  context->growth.lengths[port] = result->type.sizes[bound->growth.axis];
  growth_note_value(context, bound);
}

void growth_begin(Context *context) {
  context->growth.is_present = false;
  const Ports *inputs = &context->session->inputs;
  for (int i = 0; !context->growth.is_paired && i < inputs->count; i++)
    context->growth.grows_into[inputs->items[i].value] = paired_output(context, i) + 1;
  context->growth.is_paired = true;
}

SlotGrowth slot_growth(const Context *context, int number) {
  const ValueSlot *slot = &context->slots.items[number];
  int into = context->growth.grows_into[number];
  if (!slot->value || (!slot->value->growth.capacity && !into) || !context_can_use_in_place(context, slot->value))
    return (SlotGrowth){{0}, 0};
  return (SlotGrowth){slot->value->growth, into};
}

Value *growth_extend(Context *context, int number, const TensorType *type) {
  int port = context->slots.items[number].output - 1;
  Value *bound = context->bindings.outputs[port];
  bindings_check_output(context, port, &(Value){.type = *type});
  if (!bound->growth.capacity) return bound;
  if (!context->growth.views[port]) context->growth.views[port] = value_wrap(context->arena, NULL, type, NULL);
  Value *view = context->growth.views[port];
  if (bound->device && !view->device) view->device = session_retain(context->session);
  view->type = *type;
  view->data = bound->data;
  view->bytes = bound->bytes;
  view->growth = bound->growth;
  value_set_length(view, type->sizes[bound->growth.axis]);
  return view;
}

void growth_commit(Context *context) {
  for (int port = 0; context->growth.is_present && port < context->session->outputs.count; port++) {
    Value *output = context->outputs.values[port];
    if (output->growth.capacity) value_set_length(output, context->growth.lengths[port]);
  }
}
