// Brings a run's results to where the caller wants them.
#include "runtime/context.h"

void output_check(const Context *context, int port, const Value *result) {
  const char *name = context->session->outputs.items[port].name;
  const Value *bound = context->bound_outputs[port];
  AppendLayout growth = bound->growth;
  TensorType type = bound->type;
  if (growth.capacity) type.sizes[growth.axis] = result->type.sizes[growth.axis];
  if (result->kind != TERCEL_TENSOR || !tensor_type_same(&type, &result->type))
    fail(ERROR_ARGUMENT, "output '%s' is %s, but the value bound to it is %s", name, value_text(result).chars,
         value_text(bound).chars);
  if (growth.capacity && type.sizes[growth.axis] > growth.capacity)
    fail(ERROR_ARGUMENT, "output '%s' is %s, but the value bound to it has a capacity of %lld on axis %d", name,
         value_text(result).chars, (long long)growth.capacity, growth.axis);
}

// The value that the caller has bound, or that the caller's allocator gives for this run.
static Value *bound_output(Context *context, int port, const TensorType *type) {
  Value **bound = &context->bound_outputs[port];
  Answer *answer = &context->answers[port];
  if (!context->allocate || *answer == ANSWER_THIS_RUN || (*bound && *answer == ANSWER_NONE)) return *bound;
  if (session_is_on_host(context->session)) context_require_room(context, tensor_bytes(type));
  Value *given =
      context->allocate(context->allocator_state, (size_t)port, (tercel_type)type->element, type->rank, type->sizes);
  if (given != *bound) context_bind_output(context, port, given);
  *answer = ANSWER_THIS_RUN;
  if (given && given->device) context_require_room(context, 0);
  return given;
}

void outputs_renew(Context *context, bool has_same_shapes) {
  for (int port = 0; port < context->session->outputs.count; port++)
    if (context->answers[port] == ANSWER_THIS_RUN) context->answers[port] = ANSWER_EARLIER_RUN;
  for (int port = 0; has_same_shapes && port < context->session->outputs.count; port++)
    bound_output(context, port, &context->outputs[port]->type);
}

void outputs_drop_earlier(Context *context) {
  for (int port = 0; port < context->session->outputs.count; port++)
    if (context->answers[port] == ANSWER_EARLIER_RUN) context_bind_output(context, port, NULL);
}

Value *context_direct_output(Context *context, int value, const TensorType *type) {
  const Session *session = context->session;
  int port = context->slots[value].output - 1;
  Value *bound = port >= 0 && !context->has_stand_ins ? bound_output(context, port, type) : NULL;
  if (!bound) return NULL;
  output_check(context, port, &(Value){.type = *type});
  if (bound->growth.capacity || !context_can_use_in_place(context, bound)) return NULL;
  for (int i = 0; i < session->inputs.count; i++)
    if (values_overlap(bound, context->bound_inputs[i])) return NULL;
  for (int i = 0; i < session->outputs.count; i++)
    if (i != port && values_overlap(bound, context->bound_outputs[i])) return NULL;
  return bound;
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
    context_copy(context, copy, *item);
    context_wait(context);
    value_assign(item, copy);
  }
  value_assign(delivery->place, sequence);
}

static Value *copy_to_host(Context *context, int port, const Value *tensor) {
  Value *copy = context_reuse(context, &context->output_copies[port], false, &tensor->type);
  context_copy(context, copy, tensor);
  return copy;
}

bool overlaps_an_output(const Context *context, const Value *value) {
  for (int i = 0; i < context->session->outputs.count; i++)
    if (context->bound_outputs[i] && values_overlap(context->bound_outputs[i], value)) return true;
  return false;
}

// Leaves in context->outputs the result itself, or a copy where it is an input that a bound output will overwrite.
static void collect_output(Context *context, int port) {
  const Port *declared = &context->session->outputs.items[port];
  const Slot *slot = &context->slots[declared->value];
  bool is_in_place = slot->value && slot->value == slot->extended && slot->output == port + 1;
  Value *result = is_in_place ? slot->value : slot_value(context, declared->value);
  Value *bound =
      result->kind == TERCEL_TENSOR ? bound_output(context, port, &result->type) : context->bound_outputs[port];
  if (bound) {
    output_check(context, port, result);
    context->lengths[port] = result->type.sizes[bound->growth.axis];
    context->has_growth |= bound->growth.capacity != 0;
  }
  if (is_in_place) result = bound;
  if (result->kind != TERCEL_TENSOR) context->tape.is_valid = false;
  if (result->kind == TERCEL_SEQUENCE) {
    with_scratch_arena(deliver_sequence, &(SequenceDelivery){context, result, &context->outputs[port]});
    return;
  }
  if (result->kind == TERCEL_TENSOR && !bound &&
      ((result->device && !context->outputs_on_device) || !result->is_private)) {
    result = copy_to_host(context, port, result);
  } else if (bound && bound != result && !result->is_private && overlaps_an_output(context, result)) {
    result = copy_to_host(context, port, result);
    context->tape.is_valid = false;
    context_wait(context);
  }
  value_assign(&context->outputs[port], result);
}

void outputs_deliver(Context *context) {
  int count = context->session->outputs.count;
  for (int port = 0; port < count; port++) collect_output(context, port);
  for (int port = 0; port < count; port++) {
    Value *bound = context->bound_outputs[port];
    if (!bound || bound == context->outputs[port]) continue;
    context_copy(context, bound, context->outputs[port]);
    value_assign(&context->outputs[port], bound);
  }
}

void outputs_clear(Context *context) {
  context->has_outputs = false;
  for (int i = 0; context->outputs && i < context->session->outputs.count; i++)
    value_assign(&context->outputs[i], NULL);
}
