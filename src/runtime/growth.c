// Growing values in a run: which inputs are extended where they lie, and the lengths that outputs take.
#include "runtime/context.h"

// Appending must change nothing else that is bound.
static bool is_bound_only_at(const Context *context, const Value *value, int output) {
  const Session *session = context->session;
  for (int i = 0; i < session->inputs.count; i++)
    if (context->bound_inputs[i] != value && values_overlap(value, context->bound_inputs[i])) return false;
  for (int i = 0; i < session->outputs.count; i++)
    if (i != output && values_overlap(value, context->bound_outputs[i])) return false;
  return true;
}

static int paired_output(const Context *context, const Value *value) {
  const Ports *outputs = &context->session->outputs;
  for (int i = 0; value && value->growth.capacity && i < outputs->count; i++) {
    int number = outputs->items[i].value;
    if (context->bound_outputs[i] == value && context->slots[number].output == i + 1 &&
        is_bound_only_at(context, value, i))
      return number;
  }
  return -1;
}

void growth_pair_bindings(Context *context) {
  const Ports *inputs = &context->session->inputs;
  for (int i = 0; !context->is_paired && i < inputs->count; i++)
    context->slots[inputs->items[i].value].grows_into = paired_output(context, context->bound_inputs[i]) + 1;
  context->is_paired = true;
}

SlotGrowth slot_growth(const Context *context, int number) {
  const Slot *slot = &context->slots[number];
  if (!slot->value || !slot->value->growth.capacity || !context_can_use_in_place(context, slot->value))
    return (SlotGrowth){{0}, 0};
  return (SlotGrowth){slot->value->growth, slot->grows_into};
}

Value *growth_extend(Context *context, int number, const TensorType *type) {
  Slot *slot = &context->slots[number];
  const Value *bound = context->bound_outputs[slot->output - 1];
  output_check(context, slot->output - 1, &(Value){.type = *type});
  if (!slot->extended) slot->extended = value_wrap(context->arena, NULL, type, NULL);
  Value *view = slot->extended;
  if (bound->device && !view->device) view->device = session_retain(context->session);
  view->type = *type;
  view->data = bound->data;
  view->bytes = bound->bytes;
  view->growth = bound->growth;
  value_set_length(view, type->sizes[bound->growth.axis]);
  return view;
}

void growth_commit(Context *context) {
  for (int port = 0; context->has_growth && port < context->session->outputs.count; port++) {
    Value *output = context->outputs[port];
    if (output->growth.capacity) value_set_length(output, context->lengths[port]);
  }
}
