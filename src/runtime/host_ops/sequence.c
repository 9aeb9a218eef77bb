// Sequences and optionals. Items are shared and stay where they are, unless they must be cut or joined.
#include "runtime/host_ops/host.h"

static void run_identity(HostCall *call) {
  Value *value = host_input(call, 0);
  if (call->node->output_count && call->node->outputs[0] >= 0)
    slot_set(call->context, call->node->outputs[0], value, call->context->slots.items[call->node->inputs[0]].symbols);
}

static void run_optional(HostCall *call) {
  if (host_has_input(call, 0))
    run_identity(call);
  else
    host_set(call, 0, call->context->absent);
}

static void run_has_element(HostCall *call) {
  bool is_present = host_has_input(call, 0) && host_input(call, 0)->kind != TERCEL_ABSENT;
  *(uint8_t *)host_result(call, 0, (TensorType){.element = DT_BOOL}, 0)->data = is_present;
}

static void run_get_element(HostCall *call) {
  if (host_input(call, 0)->kind == TERCEL_ABSENT) fail(ERROR_ARGUMENT, "the optional is absent");
  run_identity(call);
}

static Value *new_output(const HostCall *call, DType element, int64_t count) {
  Value *sequence = value_create_sequence(call->scratch, element, count);
  host_set(call, 0, sequence);
  return sequence;
}

static void run_empty(HostCall *call) {
  int64_t element = host_attribute_int(call, "dtype", DT_F32);
  HOST_REQUIRE(element > DT_NONE && element < DT_COUNT, "%lld is not an element type", (long long)element);
  new_output(call, (DType)element, 0);
}

static void run_construct(HostCall *call) {
  Value *sequence = new_output(call, host_input(call, 0)->type.element, call->node->input_count);
  for (int i = 0; i < call->node->input_count; i++) value_set_item(sequence, i, host_input(call, i));
}

static void run_length(HostCall *call) {
  int64_t length = host_sequence(call, 0)->count;
  *(int64_t *)host_result(call, 0, (TensorType){.element = DT_I64}, 0)->data = length;
}

// `last` is the highest position allowed, and the default.
static int64_t position_in(const HostCall *call, int input, const Value *sequence, int64_t last) {
  int64_t given = host_integer(call, input, last), position = given < 0 ? given + sequence->count : given;
  if (position < 0 || position > last)
    fail(ERROR_ARGUMENT, "position %lld is out of range for a sequence of %lld", (long long)given,
         (long long)sequence->count);
  return position;
}

static void run_at(HostCall *call) {
  const Value *sequence = host_sequence(call, 0);
  host_input(call, 1);
  host_set(call, 0, value_items(sequence)[position_in(call, 1, sequence, sequence->count - 1)]);
}

static void run_insert(HostCall *call) {
  const Value *sequence = host_sequence(call, 0);
  Value *item = host_input(call, 1);
  int64_t position = position_in(call, 2, sequence, sequence->count);
  // Exporters leave the type of an empty sequence at its default.
  Value *result = new_output(call, (sequence->count ? sequence : item)->type.element, sequence->count + 1);
  for (int64_t i = 0; i < sequence->count; i++) value_set_item(result, i + (i >= position), value_items(sequence)[i]);
  value_set_item(result, position, item);
}

static void run_erase(HostCall *call) {
  const Value *sequence = host_sequence(call, 0);
  int64_t position = position_in(call, 1, sequence, sequence->count - 1);
  Value *result = new_output(call, sequence->type.element, sequence->count - 1);
  for (int64_t i = 0; i < result->count; i++) value_set_item(result, i, value_items(sequence)[i + (i >= position)]);
}

static void run_concat(HostCall *call) {
  const Value *sequence = context_fetch(call->context, call->scratch, host_sequence(call, 0));
  if (!sequence->count) fail(ERROR_ARGUMENT, "the sequence is empty");
  HOST_REQUIRE(host_ints(call, "axis"), "attribute axis is missing");
  bool is_stack = host_attribute_int(call, "new_axis", 0);
  int axis = host_axis(host_attribute_int(call, "axis", 0), value_items(sequence)[0]->type.rank + is_stack);
  host_set(call, 0,
           (is_stack ? tensor_stack : tensor_concatenate)(call->scratch, value_items(sequence), sequence->count, axis));
}

static void split_by_lengths(const HostCall *call, const Value *tensor, int axis, const Value *lengths) {
  DType type = lengths->type.element;
  HOST_REQUIRE(dtype_is_signed(type) && lengths->type.rank == 1, "the lengths must be a list of integers, not %s",
               value_text(lengths).chars);
  Value *parts = new_output(call, tensor->type.element, lengths->count);
  int64_t start = 0, size = tensor->type.sizes[axis];
  for (int64_t i = 0; i < lengths->count; i++) {
    int64_t length = scalar_load(type, lengths->data, i).integer;
    HOST_REQUIRE(length >= 0 && length <= size - start, "the lengths must add up to %lld", (long long)size);
    value_set_item(parts, i, tensor_slice(call->scratch, tensor, axis, start, length));
    start += length;
  }
  HOST_REQUIRE(start == size, "the lengths must add up to %lld, not %lld", (long long)size, (long long)start);
}

static void run_split(HostCall *call) {
  const Value *tensor = host_tensor(call, 0);
  int axis = host_axis(host_attribute_int(call, "axis", 0), tensor->type.rank);
  if (host_has_input(call, 1) && host_tensor(call, 1)->type.rank) {
    split_by_lengths(call, tensor, axis, host_tensor(call, 1));
    return;
  }
  int64_t size = tensor->type.sizes[axis], length = host_integer(call, 1, 1);
  HOST_REQUIRE(length > 0, "the length of a part must be positive, not %lld", (long long)length);
  // The standard ignores keepdims beside a length, but PyTorch exports unbind with both, and ONNX Runtime heeds it.
  bool keeps_axis = length > 1 || host_attribute_int(call, "keepdims", 1);
  Value *parts = new_output(call, tensor->type.element, size / length + (size % length != 0));
  for (int64_t i = 0; i < parts->count; i++)
    value_set_item(parts, i,
                   keeps_axis ? tensor_slice(call->scratch, tensor, axis, i * length, MIN(length, size - i * length))
                              : tensor_pick(call->scratch, tensor, axis, i));
}

const HostOperator sequence_steps[] = {
    {"Identity", "", run_identity},
    {"Optional", "", run_optional},
    {"OptionalHasElement", "", run_has_element},
    {"OptionalGetElement", "", run_get_element},
    {"SequenceEmpty", "", run_empty},
    {"SequenceConstruct", "", run_construct},
    {"SequenceLength", "", run_length},
    {"SequenceAt", "", run_at},
    {"SequenceInsert", "", run_insert},
    {"SequenceErase", "", run_erase},
    {"ConcatFromSequence", "", run_concat},
    {"SplitToSequence", "", run_split},
    {0},
};
