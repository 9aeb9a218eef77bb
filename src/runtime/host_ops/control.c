// If, Loop, Scan and SequenceMap: the operators that run a subgraph. Carried values stay where they are computed.
#include <string.h>

#include "runtime/host_ops/host.h"

// A value that outlives the slot from which it came.
typedef struct CarriedValue {
  Value *value;
  const char *symbols[MAX_RANK];
} CarriedValue;

typedef LIST(Value *) ValueList;

// A subgraph whose outputs are `skipped` ones that the operator reads itself, then carried ones, then collected ones.
typedef struct Subgraph {
  HostCall *call;
  const OnnxGraph *graph;
  int skipped, carried_count, collected_count;
  CarriedValue *carried;
  ValueList *collected; // a copy in host memory from each pass
  int outer_live_count;
} Subgraph;

static void release_carried(void *context) {
  const Subgraph *body = context;
  for (int i = 0; i < body->carried_count; i++) value_release(body->carried[i].value);
}

static Subgraph *subgraph_open(HostCall *call, const char *name, int input_count, int skipped, int carried_count) {
  const OnnxAttribute *attribute = host_attribute(call, name);
  HOST_REQUIRE(attribute && attribute->graph, "attribute %s must be a graph", name);
  const OnnxGraph *graph = attribute->graph;
  HOST_REQUIRE(graph->input_count == input_count, "%s must have %d inputs, but has %d", name, input_count,
               graph->input_count);
  int needed = skipped + MAX(carried_count, call->node->output_count);
  HOST_REQUIRE(graph->output_count >= needed, "%s must have %d outputs, but has %d", name, needed, graph->output_count);
  Subgraph *body = NEW(call->scratch, Subgraph, 1);
  *body = (Subgraph){call, graph, skipped, carried_count, graph->output_count - skipped - carried_count, NULL, NULL, 0};
  body->carried = NEW(call->scratch, CarriedValue, carried_count);
  body->collected = NEW(call->scratch, ValueList, body->collected_count);
  body->outer_live_count = call->context->slots.live.count;
  arena_defer(call->scratch, release_carried, body);
  return body;
}

static void hold(Context *context, CarriedValue *held, int number) {
  value_assign(&held->value, slot_value(context, number));
  memcpy(held->symbols, context->slots.items[number].symbols, sizeof held->symbols);
}

static void carry_inputs(const Subgraph *body, int first) {
  for (int i = 0; i < body->carried_count; i++) {
    host_input(body->call, first + i);
    hold(body->call->context, &body->carried[i], body->call->node->inputs[first + i]);
  }
}

static void give(const Subgraph *body, int input, Value *value) {
  slot_set(body->call->context, body->graph->inputs[input], value, NULL);
}

static void give_scalar(const Subgraph *body, int input, DType element, int64_t number) {
  Context *context = body->call->context;
  int slot = body->graph->inputs[input];
  const OnnxType *declared = context->session->model->values.items[slot].type;
  TensorType type = {element, declared && declared->rank == 1, {1}};
  Value *scalar = slot_result(context, slot, false, &type);
  scalar_store(element, scalar->data, 0, (Scalar){.integer = number});
  give(body, input, scalar);
}

// The carried values become the inputs from `first_carried` on. The outputs stay in their slots until subgraph_leave.
static void subgraph_run(const Subgraph *body, int first_carried) {
  Context *context = body->call->context;
  const OnnxGraph *graph = body->graph;
  progress_report(run_progress(context), "loop", 0, 0);
  for (int i = 0; i < body->carried_count && first_carried + i < graph->input_count; i++)
    slot_set(context, graph->inputs[first_carried + i], body->carried[i].value, body->carried[i].symbols);
  run_nodes(context, graph);
  const int *outputs = graph->outputs + body->skipped;
  for (int i = 0; i < body->carried_count; i++) hold(context, &body->carried[i], outputs[i]);
  for (int i = 0; i < body->collected_count; i++) {
    Value *tensor = host_slot_tensor(body->call, outputs[body->carried_count + i]);
    Value *copy = tensor_zeros(body->call->scratch, tensor->type);
    value_copy_elements(copy, 0, tensor, 0, tensor->count);
    LIST_PUSH(body->call->scratch, &body->collected[i], copy);
  }
}

static void subgraph_leave(const Subgraph *body) { slots_unwind(body->call->context, body->outer_live_count); }

static void set_carried_outputs(const Subgraph *body) {
  const OnnxNode *node = body->call->node;
  for (int i = 0; i < MIN(body->carried_count, node->output_count); i++)
    if (node->outputs[i] >= 0)
      slot_set(body->call->context, node->outputs[i], body->carried[i].value, body->carried[i].symbols);
}

// The type of one pass's value. If no pass ran, only what the model declares can tell.
static TensorType collected_type(const Subgraph *body, int index) {
  if (body->collected[index].count) return body->collected[index].items[0]->type;
  const OnnxValue *values = body->call->context->session->model->values.items;
  const OnnxNode *node = body->call->node;
  int output = body->carried_count + index;
  const OnnxType *inner = values[body->graph->outputs[body->skipped + output]].type;
  const OnnxType *outer =
      output < node->output_count && node->outputs[output] >= 0 ? values[node->outputs[output]].type : NULL;
  TensorType type = {inner && inner->element   ? inner->element
                     : outer && outer->element ? outer->element
                                               : DT_F32,
                     0,
                     {0}};
  for (; inner && type.rank < inner->rank; type.rank++) type.sizes[type.rank] = MAX(inner->sizes[type.rank], 0);
  return tensor_type(type.element, type.rank, type.sizes);
}

static Value *stack_collected(const Subgraph *body, int index, int64_t axis) {
  const ValueList *parts = &body->collected[index];
  TensorType type = collected_type(body, index);
  int place = host_axis(axis, type.rank + 1);
  return parts->count ? tensor_stack(body->call->scratch, parts->items, parts->count, place)
                      : tensor_zeros(body->call->scratch, type_with_axis(type, place, 0));
}

static void run_if(HostCall *call) {
  const char *branch = host_sole_integer(host_tensor(call, 0)) ? "then_branch" : "else_branch";
  Subgraph *body = subgraph_open(call, branch, 0, 0, call->node->output_count);
  subgraph_run(body, 0);
  subgraph_leave(body);
  set_carried_outputs(body);
}

static void run_loop(HostCall *call) {
  int carried_count = MAX(call->node->input_count - 2, 0);
  Subgraph *body = subgraph_open(call, "body", 2 + carried_count, 1, carried_count);
  carry_inputs(body, 2);
  int64_t trips = host_integer(call, 0, INT64_MAX);
  bool goes_on = host_integer(call, 1, true);
  bool is_counted = host_has_input(call, 0) && !host_has_input(call, 1); // the body's condition is then ignored
  for (int64_t trip = 0; trip < trips && goes_on; trip++) {
    give_scalar(body, 0, DT_I64, trip);
    give_scalar(body, 1, DT_BOOL, true);
    subgraph_run(body, 2);
    goes_on = is_counted || host_sole_integer(host_slot_tensor(call, body->graph->outputs[0]));
    subgraph_leave(body);
  }
  set_carried_outputs(body);
  for (int i = 0; i < body->collected_count; i++) host_set(call, carried_count + i, stack_collected(body, i, 0));
}

static int64_t listed(const HostCall *call, const char *name, int index) {
  const OnnxAttribute *list = host_ints(call, name);
  HOST_REQUIRE(!list || index < list->count, "attribute %s is too short", name);
  return list ? list->ints[index] : 0;
}

typedef struct Scanned {
  const Value *tensor;
  int axis;
  bool is_reversed;
} Scanned;

static void scan_passes(const Subgraph *body, const Scanned *inputs, int64_t length) {
  int count = body->graph->input_count - body->carried_count;
  for (int64_t pass = 0; pass < length; pass++) {
    for (int i = 0; i < count; i++) {
      int64_t position = inputs[i].is_reversed ? length - 1 - pass : pass;
      give(body, body->carried_count + i, tensor_pick(body->call->scratch, inputs[i].tensor, inputs[i].axis, position));
    }
    subgraph_run(body, 0);
    subgraph_leave(body);
  }
}

static int64_t scan_length(const Scanned *inputs, int count) {
  int64_t length = inputs[0].tensor->type.sizes[inputs[0].axis];
  for (int i = 1; i < count; i++)
    HOST_REQUIRE(inputs[i].tensor->type.sizes[inputs[i].axis] == length,
                 "the scanned inputs %s and %s differ in length", value_text(inputs[0].tensor).chars,
                 value_text(inputs[i].tensor).chars);
  return length;
}

static void reverse(const ValueList *list) {
  for (int low = 0, high = list->count - 1; low < high; low++, high--) {
    Value *kept = list->items[low];
    list->items[low] = list->items[high];
    list->items[high] = kept;
  }
}

static void scan_unbatched(HostCall *call, Subgraph *body, Scanned *inputs, int count) {
  carry_inputs(body, 0);
  for (int i = 0; i < count; i++) {
    const Value *tensor = host_tensor(call, body->carried_count + i);
    inputs[i] = (Scanned){tensor, host_axis(listed(call, "scan_input_axes", i), tensor->type.rank),
                          listed(call, "scan_input_directions", i) != 0};
  }
  scan_passes(body, inputs, scan_length(inputs, count));
  set_carried_outputs(body);
  for (int i = 0; i < body->collected_count; i++) {
    if (listed(call, "scan_output_directions", i)) reverse(&body->collected[i]);
    host_set(call, body->carried_count + i, stack_collected(body, i, listed(call, "scan_output_axes", i)));
  }
}

static Value *batch_entry(const HostCall *call, int input, int64_t batch, int64_t entry) {
  const Value *tensor = host_tensor(call, input);
  HOST_REQUIRE(tensor->type.rank && tensor->type.sizes[0] == batch, "input %d must have a batch of %lld, but is %s",
               input, (long long)batch, value_text(tensor).chars);
  return tensor_pick(call->scratch, tensor, 0, entry);
}

// [batch, longest, ...] from the passes of all entries, with zeros after the end of each.
static Value *pad_collected(const Subgraph *body, int index, const int64_t *lengths, int64_t batch, int64_t longest) {
  const Value *passes = stack_collected(body, index, 0);
  TensorType type = collected_type(body, index);
  Value *padded = tensor_zeros(body->call->scratch, type_with_axis(type_with_axis(type, 0, longest), 0, batch));
  int64_t inner = sizes_product(type.sizes, 0, type.rank);
  for (int64_t entry = 0, done = 0; entry < batch; done += lengths[entry++])
    value_copy_elements(padded, entry * longest * inner, passes, done * inner, lengths[entry] * inner);
  return padded;
}

// Opset 8: the first input gives each entry's length, and every other has a batch axis in front.
static void scan_batched(HostCall *call, Subgraph *body, Scanned *inputs, int count) {
  const TensorType *first = &host_tensor(call, 1 + body->carried_count)->type;
  HOST_REQUIRE(first->rank >= 2, "a scanned input needs a batch and a length, but is %s",
               tensor_type_text(first).chars);
  int64_t batch = first->sizes[0], longest = first->sizes[1], *lengths = NEW(call->scratch, int64_t, batch);
  const Value *given = host_has_input(call, 0) ? host_typed(call, 0, DT_I64) : NULL;
  HOST_REQUIRE(!given || given->count == batch, "there must be one length for each of %lld entries", (long long)batch);
  ValueList *finals = NEW(call->scratch, ValueList, body->carried_count);
  for (int64_t entry = 0; entry < batch; entry++) {
    for (int i = 0; i < body->carried_count; i++)
      value_assign(&body->carried[i].value, batch_entry(call, 1 + i, batch, entry));
    for (int i = 0; i < count; i++) {
      const Value *tensor = batch_entry(call, 1 + body->carried_count + i, batch, entry);
      inputs[i] = (Scanned){tensor, host_axis(0, tensor->type.rank), listed(call, "directions", i) != 0};
    }
    lengths[entry] = given ? ((const int64_t *)given->data)[entry] : longest;
    HOST_REQUIRE(lengths[entry] >= 0 && lengths[entry] <= scan_length(inputs, count), "the length %lld is out of range",
                 (long long)lengths[entry]);
    scan_passes(body, inputs, lengths[entry]);
    for (int i = 0; i < body->carried_count; i++) {
      HOST_REQUIRE(body->carried[i].value->kind == TERCEL_TENSOR, "state %d must be a tensor", i);
      Value *state = context_fetch(call->context, call->scratch, body->carried[i].value);
      LIST_PUSH(call->scratch, &finals[i], state);
    }
  }
  for (int i = 0; i < body->carried_count; i++)
    host_set(call, i, batch ? tensor_stack(call->scratch, finals[i].items, batch, 0) : host_input(call, 1 + i));
  for (int i = 0; i < body->collected_count; i++)
    host_set(call, body->carried_count + i, pad_collected(body, i, lengths, batch, longest));
}

static void run_scan(HostCall *call) {
  bool is_batched = call->node->opset < 9;
  int input_count = call->node->input_count - is_batched;
  int64_t count = host_attribute_int(call, "num_scan_inputs", 0);
  HOST_REQUIRE(count >= 1 && count <= input_count, "num_scan_inputs must be from 1 to %d", input_count);
  Subgraph *body = subgraph_open(call, "body", input_count, 0, input_count - (int)count);
  (is_batched ? scan_batched : scan_unbatched)(call, body, NEW(call->scratch, Scanned, count), (int)count);
}

static void run_sequence_map(HostCall *call) {
  int64_t length = host_sequence(call, 0)->count;
  Subgraph *body = subgraph_open(call, "body", call->node->input_count, 0, 0);
  for (int64_t position = 0; position < length; position++) {
    for (int i = 0; i < call->node->input_count; i++) {
      Value *input = host_input(call, i);
      bool is_sequence = input->kind == TERCEL_SEQUENCE;
      HOST_REQUIRE(!is_sequence || input->count == length, "input %d has %lld items, but the first has %lld", i,
                   (long long)input->count, (long long)length);
      give(body, i, is_sequence ? value_items(input)[position] : input);
    }
    subgraph_run(body, 0);
    subgraph_leave(body);
  }
  for (int i = 0; i < body->collected_count; i++) {
    Value *sequence = value_create_sequence(call->scratch, collected_type(body, i).element, length);
    for (int64_t k = 0; k < length; k++) value_set_item(sequence, k, body->collected[i].items[k]);
    host_set(call, i, sequence);
  }
}

const HostOperator control_steps[] = {
    {"If", "", run_if}, {"Loop", "", run_loop}, {"Scan", "", run_scan}, {"SequenceMap", "", run_sequence_map}, {0},
};
