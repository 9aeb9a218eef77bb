// Finds and runs a node's host step, and gives it the node's inputs, attributes and outputs.
#include "runtime/host_ops/host.h"

#include <string.h>

static const HostOperator *const FAMILIES[] = {control_steps, sequence_steps,  string_steps,
                                               text_steps,    selection_steps, stand_in_steps,
                                               draw_steps,    classical_steps, tokenizer_steps};

static const HostOperator *find_step(const OnnxNode *node) {
  for (int i = 0; i < COUNT_OF(FAMILIES); i++)
    for (const HostOperator *row = FAMILIES[i]; row->name; row++)
      if (!strcmp(row->name, node->op) && !strcmp(row->domain, node->domain)) return row;
  return NULL;
}

static _Noreturn void refuse_inputs(const HostCall *call) {
  for (int i = 0; i < call->node->input_count; i++) {
    const Value *input = host_has_input(call, i) ? host_input(call, i) : NULL;
    if (input && (input->kind != TERCEL_TENSOR || input->type.element == DT_STRING))
      fail(ERROR_UNSUPPORTED, "input %d is %s, which this operator cannot take", i, value_text(input).chars);
  }
  fail(ERROR_UNSUPPORTED, "this form of the operator is not supported");
}

typedef struct HostMemo {
  const HostOperator *row;
  const UserOperator *user;
  Account *account;
  bool is_accounted_for;
  Arena *arena; // of `prepared`
  void *prepared;
} HostMemo;

static void release_memo(void *memo) { arena_destroy(((HostMemo *)memo)->arena); }

static HostMemo *create_memo(const Context *context, const OnnxNode *node) {
  HostMemo *memo = NEW(context->arena, HostMemo, 1);
  memo->row = find_step(node);
  memo->user = session_user_operator(context->session, node);
  // An operator that also has a lowering answers to its signature there.
  const Operator *declared = operator_find(node);
  memo->account = account_open(context->arena, declared && !declared->lower ? declared : NULL, node);
  arena_defer(context->arena, release_memo, memo);
  return memo;
}

static void run_step(Arena *scratch, void *context) {
  HostCall *call = context;
  HostMemo *memo = call->memo;
  call->scratch = scratch;
  if (memo->row)
    memo->row->run(call);
  else if (memo->user)
    host_run_user_operator(call, memo->user);
  else
    refuse_inputs(call);
  if (!memo->is_accounted_for) account_close(call->account);
  memo->is_accounted_for = true;
}

void host_step_run(Context *context, const OnnxNode *node, const OnnxGraph *alone, HostMemo **memo) {
  if (!*memo) *memo = create_memo(context, node);
  Error error;
  if (!try_with_scratch_arena(run_step, &(HostCall){context, node, alone, NULL, (*memo)->account, *memo}, &error))
    fail(error.code, "node '%s' (%s): %s", node->name, node->op, error.message);
}

const void *host_prepared(const HostCall *call, void *(*prepare)(const HostCall *call)) {
  HostMemo *memo = call->memo;
  if (memo->prepared) return memo->prepared;
  HostCall lasting = *call;
  lasting.scratch = arena_create();
  arena_destroy(memo->arena); // left by a failure
  memo->arena = lasting.scratch;
  return memo->prepared = prepare(&lasting);
}

bool host_has_input(const HostCall *call, int index) { return account_has_input(call->account, index); }

Value *host_input(const HostCall *call, int index) {
  return slot_value(call->context, account_read_input(call->account, index));
}

Value *host_sequence(const HostCall *call, int index) {
  Value *value = host_input(call, index);
  HOST_REQUIRE(value->kind == TERCEL_SEQUENCE, "input %d must be a sequence, but is %s", index,
               value_text(value).chars);
  if (value->count && value_items(value)[0]->kind == TERCEL_MAP)
    fail(ERROR_UNSUPPORTED, "input %d is a sequence of maps", index);
  return value;
}

Value *host_slot_tensor(const HostCall *call, int number) {
  Value *value = slot_on_host(call->context, number);
  HOST_REQUIRE(value->kind == TERCEL_TENSOR, "'%s' must be a tensor, but is %s",
               call->context->session->model->values.items[number].name, value_text(value).chars);
  return value;
}

Value *host_tensor(const HostCall *call, int index) {
  host_input(call, index);
  return host_slot_tensor(call, call->node->inputs[index]);
}

Value *host_typed(const HostCall *call, int index, DType type) {
  Value *value = host_tensor(call, index);
  HOST_REQUIRE(value->type.element == type, "input %d must have the type %s, but is %s", index, dtype_name(type),
               value_text(value).chars);
  return value;
}

int64_t host_sole_integer(const Value *tensor) {
  DType type = tensor->type.element;
  HOST_REQUIRE(tensor->count == 1 && (dtype_is_signed(type) || type == DT_BOOL),
               "expected one integer or boolean, not %s", value_text(tensor).chars);
  return scalar_load(type, tensor->data, 0).integer;
}

int64_t host_integer(const HostCall *call, int index, int64_t fallback) {
  return host_has_input(call, index) ? host_sole_integer(host_tensor(call, index)) : fallback;
}

double host_real(const HostCall *call, int index, double fallback) {
  if (!host_has_input(call, index)) return fallback;
  const Value *tensor = host_tensor(call, index);
  HOST_REQUIRE(tensor->count == 1 && dtype_is_float(tensor->type.element), "input %d must be one float, but is %s",
               index, value_text(tensor).chars);
  return scalar_load(tensor->type.element, tensor->data, 0).real;
}

const OnnxAttribute *host_attribute(const HostCall *call, const char *name) {
  return account_read_attribute(call->account, name);
}

static const OnnxAttribute *filled_attribute(const HostCall *call, const char *name) {
  const OnnxAttribute *attribute = host_attribute(call, name);
  return attribute && attribute->count ? attribute : NULL;
}

const OnnxAttribute *host_ints(const HostCall *call, const char *name) {
  const OnnxAttribute *attribute = filled_attribute(call, name);
  HOST_REQUIRE(!attribute || attribute->ints, "attribute %s must hold integers", name);
  return attribute;
}

const OnnxAttribute *host_floats(const HostCall *call, const char *name) {
  const OnnxAttribute *attribute = filled_attribute(call, name);
  HOST_REQUIRE(!attribute || attribute->floats, "attribute %s must hold floats", name);
  return attribute;
}

const OnnxAttribute *host_strings(const HostCall *call, const char *name) {
  const OnnxAttribute *attribute = filled_attribute(call, name);
  HOST_REQUIRE(!attribute || attribute->strings, "attribute %s must hold strings", name);
  return attribute;
}

int64_t host_attribute_int(const HostCall *call, const char *name, int64_t fallback) {
  const OnnxAttribute *attribute = host_ints(call, name);
  return attribute ? attribute->ints[0] : fallback;
}

Bytes host_attribute_string(const HostCall *call, const char *name, const char *fallback) {
  const OnnxAttribute *attribute = host_strings(call, name);
  return attribute ? attribute->strings[0] : (Bytes){(const uint8_t *)fallback, strlen(fallback)};
}

Value *host_attribute_value(const HostCall *call, const OnnxAttribute *attribute) {
  if (attribute->graph || attribute->type) return NULL;
  if (attribute->tensor) return value_from_onnx(call->scratch, attribute->tensor, true);
  OnnxTensor list = {.rank = 1, .sizes = {attribute->count}, .strings = attribute->strings};
  list.type = attribute->strings ? DT_STRING : attribute->floats ? DT_F32 : DT_I64;
  list.data.data = attribute->floats ? (const uint8_t *)attribute->floats : (const uint8_t *)attribute->ints;
  return value_from_onnx(call->scratch, &list, true);
}

static int output_number(const HostCall *call, int index) {
  return index < call->node->output_count ? call->node->outputs[index] : -1;
}

void host_set(const HostCall *call, int index, Value *value) {
  if (output_number(call, index) >= 0) slot_set(call->context, output_number(call, index), value, NULL);
}

Value *host_result(const HostCall *call, int index, TensorType type, unsigned open_axes) {
  int number = output_number(call, index);
  if (number < 0) return value_create(call->scratch, NULL, &type, 0);
  const char *symbols[MAX_RANK];
  for (int axis = 0; axis < type.rank; axis++) symbols[axis] = open_axes >> axis & 1 ? "" : NULL;
  Value *result = slot_result(call->context, number, false, &type);
  slot_set(call->context, number, result, symbols);
  return result;
}
