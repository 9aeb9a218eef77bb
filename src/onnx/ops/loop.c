// Scan and Loop, as regions of the plan. A loop is left to a host step if its body cannot join the segment whole, if a
// carried value changes its shape other than by appending, or if its condition comes from data and the device has no
// conditional regions.
#include <math.h>
#include <string.h>

#include "onnx/lower/compose.h"
#include "onnx/ops/branch.h"
#include "onnx/ops/parts.h"
#include "onnx/ops/sequence.h"

static const OnnxGraph *body_of(const Op *op, int input_count, int output_count) {
  const OnnxAttribute *attribute = attr_any(op, "body");
  REQUIRE(attribute && attribute->graph, "attribute body must be a graph");
  const OnnxGraph *body = attribute->graph;
  REQUIRE(body->input_count == input_count, "body must have %d inputs, but has %d", input_count, body->input_count);
  REQUIRE(body->output_count >= output_count, "body must have %d outputs, but has %d", output_count,
          body->output_count);
  return body;
}

static Node *body_output(Op *op, const OnnxGraph *body, int index) {
  return plain_node(op, lowering_tensor(op->lowering, body->outputs[index]));
}

static const OnnxValue *value_info(const Op *op, int value) {
  return &op->lowering->request->model->values.items[value];
}

// Exporters carry sizes and weights through a loop unchanged. The body should see them as the constants that they are.
static bool is_passed_through(const Op *op, const OnnxGraph *body, int input, int output) {
  while (output != input) {
    const OnnxValue *info = value_info(op, output);
    if (info->graph != body || info->initializer || info->producer < 0) return false;
    const OnnxNode *producer = &body->nodes[info->producer];
    if (strcmp(producer->op, "Identity") != 0 || *producer->domain || producer->input_count != 1) return false;
    output = producer->inputs[0];
    if (output < 0) return false;
  }
  return true;
}

static int count_among(const int *values, int count, int value) {
  int found = 0;
  for (int i = 0; i < count; i++) found += values[i] == value;
  return found;
}

static int use_count(const OnnxGraph *body, int value) {
  int count = count_among(body->outputs, body->output_count, value);
  for (const OnnxNode *node = body->nodes; node < body->nodes + body->node_count; node++) {
    count += count_among(node->inputs, node->input_count, value);
    for (const OnnxAttribute *attribute = node->attributes; attribute < node->attributes + node->attribute_count;
         attribute++)
      if (attribute->graph) count += count_among(attribute->graph->captures, attribute->graph->capture_count, value);
  }
  return count;
}

// The axis along which the body only appends to a carried tensor of this rank, and never reads it; or -1.
static int appended_axis(const Op *op, const OnnxGraph *body, int input, int output, int rank) {
  const OnnxValue *info = value_info(op, output);
  if (info->graph != body || info->initializer || info->producer < 0 || rank == MAX_RANK) return -1;
  const OnnxNode *concat = &body->nodes[info->producer];
  const OnnxAttribute *axis = onnx_attribute(concat, "axis");
  if (strcmp(concat->op, "Concat") != 0 || *concat->domain || !concat->input_count || concat->inputs[0] != input)
    return -1;
  if (!axis || !axis->ints || !axis->count || axis->ints[0] < -rank || axis->ints[0] >= rank) return -1;
  return use_count(body, input) == 1 && use_count(body, output) == 1 ? checked_axis(axis->ints[0], rank) : -1;
}

// A carried value to which each trip only appends is a scan output in disguise. The body starts it empty.
typedef struct Appending {
  const Sequence *start; // of a sequence
  int axis;              // of a tensor, or -1
} Appending;

static bool is_appending(Appending appending) { return appending.start || appending.axis >= 0; }

typedef struct LoopBody {
  const OnnxGraph *graph;
  int carried_count;
  int first_input;     // of the carried values, in both the node and the body
  int first_output;    // of the carried values, in the body
  bool may_be_skipped; // the first condition comes from data
  LoopBuilder *loop;
  int *slots;            // by the node's output; -1 for a value that is passed through
  Appending *appendings; // by carried value
} LoopBody;

// Returns whether the carried value is a sequence or is only appended to, and has then defined it for the body.
static bool define_appended(Op *op, const LoopBody *body, int index) {
  int input = body->graph->inputs[body->first_input + index], output = body->graph->outputs[body->first_output + index];
  const Sequence *initial = lowering_sequence(op->lowering, account_read_input(op->account, body->first_input + index));
  Appending *appending = &body->appendings[index];
  *appending = (Appending){NULL, -1};
  if (initial) {
    if (!is_passed_through(op, body->graph, input, output)) initial = appending->start = sequence_start(op, true);
    lowering_define_sequence(op->lowering, input, initial);
    return true;
  }
  Node *value = plain_node(op, in_tensor(op, body->first_input + index));
  Shape empty = value->shape;
  appending->axis = appended_axis(op, body->graph, input, output, empty.rank);
  if (appending->axis < 0) return false;
  empty.dims[appending->axis] = dim_const(0);
  lowering_define(op->lowering, input, tensor_of(g_literal(op->graph, value->type, empty, (Scalar){0})));
  return true;
}

// The body's other inputs must be defined already.
static void lower_body(Op *op, LoopBody *body) {
  const OnnxGraph *graph = body->graph;
  body->slots = NEW(op->arena, int, graph->output_count);
  body->appendings = NEW(op->arena, Appending, body->carried_count);
  for (int i = 0; i < body->carried_count; i++) {
    body->slots[i] = -1;
    if (define_appended(op, body, i)) continue;
    int input = graph->inputs[body->first_input + i];
    Node *value = plain_node(op, in_tensor(op, body->first_input + i));
    bool is_invariant = is_passed_through(op, graph, input, graph->outputs[body->first_output + i]) &&
                        (!body->may_be_skipped || is_fixed(op, value));
    body->slots[i] = is_invariant ? -1 : loop_carry(body->loop, value);
    lowering_define(op->lowering, input, tensor_of(is_invariant ? value : loop_value(body->loop, body->slots[i])));
  }
  inline_body(op, graph, body->loop, body->may_be_skipped);
  for (int i = 0; i < body->carried_count; i++) {
    if (body->slots[i] < 0) continue;
    Node *value = loop_value(body->loop, body->slots[i]), *next = body_output(op, graph, body->first_output + i);
    if (!have_same_form(next, value)) run_on_host(op);
    loop_update(body->loop, body->slots[i], next);
  }
}

static int64_t listed(Ints list, const char *name, int index) {
  REQUIRE(!list.count || index < list.count, "attribute %s is too short", name);
  return list.count ? list.at[index] : 0;
}

// The scan outputs of a loop that data ends have room for the most trips, and are cut to a size from data.
static Node *cut_to_trips_taken(Op *op, LoopBuilder *loop, Node *stacked) {
  if (!loop->condition.value) return stacked;
  return g_slice(stacked, 0, dim_const(0), data_size(op, loop_trips_taken(loop), loop->trips), 1);
}

static void require_room_to_stack(Op *op, const LoopBuilder *loop, const Node *value) {
  enum { MOST_STACKED_ELEMENTS = 1 << 22 };
  if (!loop->condition.value) return;
  if (!may_size_by_data(op) || !dim_decide_le(loop->trips, dim_const(MOST_STACKED_ELEMENTS)) ||
      !dim_decide_le(dim_mul(loop->trips, shape_count(&value->shape)), dim_const(MOST_STACKED_ELEMENTS)))
    run_on_host(op);
}

// What one trip adds to an output, or NULL if that is an ordinary carried value.
static Node *part_of_trip(Op *op, const LoopBody *body, int index) {
  if (index < body->carried_count && !is_appending(body->appendings[index])) return NULL;
  if (index >= body->carried_count || !body->appendings[index].start)
    return body_output(op, body->graph, body->first_output + index);
  const Sequence *sequence = lowering_sequence(op->lowering, body->graph->outputs[body->first_output + index]);
  if (!sequence) run_on_host(op);
  Node *items = sequence_items_since(op, sequence, body->appendings[index].start);
  if (items->shape.rank == MAX_RANK) run_on_host(op);
  return items;
}

static void out_appended(Op *op, const LoopBody *body, int index, Node *parts) {
  Appending appending = body->appendings[index];
  int input = body->first_input + index;
  if (appending.start)
    lowering_define_sequence(
        op->lowering, op->node->outputs[index],
        sequence_extended(op, lowering_sequence(op->lowering, op->node->inputs[input]), laid_end_to_end(parts, 0)));
  else
    out(op, index, g_concat((Node *[]){in(op, input), laid_end_to_end(parts, appending.axis)}, 2, appending.axis));
}

static void out_results(Op *op, const LoopBody *body, Ints axes, Ints directions) {
  for (int i = 0; i < op->node->output_count; i++) {
    Node *part = has_output(op, i) ? part_of_trip(op, body, i) : NULL;
    if (!part) continue;
    require_room_to_stack(op, body->loop, part);
    int scanned = i - body->carried_count;
    body->slots[i] =
        loop_stack(body->loop, part, scanned >= 0 && listed(directions, "scan_output_directions", scanned));
  }
  for (int i = 0; i < op->node->output_count; i++) {
    if (!has_output(op, i)) continue;
    if (body->slots[i] < 0) {
      out_value(op, i, op->node->inputs[body->first_input + i]);
      continue;
    }
    Node *result = loop_result(body->loop, body->slots[i]);
    if (i >= body->carried_count) {
      int64_t axis = listed(axes, "scan_output_axes", i - body->carried_count);
      out(op, i, g_move_axis(cut_to_trips_taken(op, body->loop, result), 0, checked_axis(axis, result->shape.rank)));
    } else if (is_appending(body->appendings[i])) {
      out_appended(op, body, i, cut_to_trips_taken(op, body->loop, result));
    } else {
      out(op, i, result);
    }
  }
}

static void lower_scan(Op *op) {
  if (op->opset < 9) run_on_host(op);
  int inputs = op->node->input_count;
  int64_t scanned = attr_int(op, "num_scan_inputs", 0);
  REQUIRE(scanned >= 1 && scanned <= inputs, "num_scan_inputs must be from 1 to %d", inputs);
  LoopBody body = {.carried_count = inputs - (int)scanned};
  body.graph = body_of(op, inputs, MAX(body.carried_count, op->node->output_count));
  Ints axes = attr_ints(op, "scan_input_axes"), directions = attr_ints(op, "scan_input_directions");
  for (int i = 0; i < scanned; i++) {
    Node *x = plain_node(op, in_tensor(op, body.carried_count + i));
    int axis = checked_axis(listed(axes, "scan_input_axes", i), x->shape.rank);
    if (!i) body.loop = loop_begin(op->graph, op->lowering->region, node_dim(x, axis));
    REQUIRE(dim_decide_eq(node_dim(x, axis), body.loop->trips), "the scanned inputs %s and %s differ in length",
            shape_string(op->arena, &in(op, body.carried_count)->shape), shape_string(op->arena, &x->shape));
    Node *slice = loop_slice(body.loop, x, axis, listed(directions, "scan_input_directions", i));
    lowering_define(op->lowering, body.graph->inputs[body.carried_count + i], tensor_of(slice));
  }
  lower_body(op, &body);
  out_results(op, &body, attr_ints(op, "scan_output_axes"), attr_ints(op, "scan_output_directions"));
}

// An integer that is `start + stride * trip`.
typedef struct Induction {
  Dim start;
  int64_t stride;
} Induction;

static bool is_index_type(const Node *x) { return x->type == DT_I32 || x->type == DT_I64; }

static Node *without_conversions(Node *x) {
  while (node_is_view(x, VIEW_RESHAPE) || (node_is_map(x, MAP_CAST) && is_index_type(x) && is_index_type(x->inputs[0])))
    x = x->inputs[0];
  return x;
}

// Large numbers are left to the host, so that no induction variable can overflow unnoticed.
static bool known_integer(Op *op, Node *x, Dim *value) {
  Dims dims;
  if (!peek_dims(op, x, &dims) || dims.count != 1) return false;
  *value = dims.at[0];
  return dim_decide_le(dim_const(-INT32_MAX / 2), *value) && dim_decide_le(*value, dim_const(INT32_MAX));
}

static bool find_stride(Op *op, const LoopBuilder *loop, const Node *carried, int64_t *stride) {
  *stride = 1;
  if (carried == loop->counter) return true;
  Node *next = without_conversions(loop->slots.items[carried->slot].next);
  Dim step;
  if (!node_is_map(next, MAP_ADD) && !node_is_map(next, MAP_SUB)) return false;
  int other = node_is_map(next, MAP_SUB) || without_conversions(next->inputs[0]) == carried;
  if (without_conversions(next->inputs[!other]) != carried || !known_integer(op, next->inputs[other], &step))
    return false;
  *stride = node_is_map(next, MAP_SUB) ? -step.constant : step.constant;
  return dim_is_const(step);
}

enum { MAX_CONDITION_DEPTH = 6, EXACT_IN_FLOAT32 = 1 << 24 };

static bool find_induction(Op *op, const LoopBuilder *loop, Node *x, int depth, Induction *found) {
  x = without_conversions(x);
  *found = (Induction){0};
  if (!is_index_type(x) || depth > MAX_CONDITION_DEPTH) return false;
  if (x->region != loop->region) return known_integer(op, x, &found->start);
  if (x->prim == PRIM_CARRIED)
    return known_integer(op, x->inputs[0], &found->start) && find_stride(op, loop, x, &found->stride);
  Induction a, b;
  if ((!node_is_map(x, MAP_ADD) && !node_is_map(x, MAP_SUB)) ||
      !find_induction(op, loop, x->inputs[0], depth + 1, &a) || !find_induction(op, loop, x->inputs[1], depth + 1, &b))
    return false;
  int sign = node_is_map(x, MAP_ADD) ? 1 : -1;
  *found = (Induction){dim_add(a.start, dim_times(b.start, sign)), a.stride + sign * b.stride};
  return true;
}

// TensorFlow's exporter compares integers as float32, which is exact while they are small.
static bool find_compared(Op *op, const LoopBuilder *loop, Node *x, int depth, Induction *found) {
  x = without_conversions(x);
  if (x->type != DT_F32) return find_induction(op, loop, x, depth, found);
  *found = (Induction){0};
  if (x->prim == PRIM_LITERAL && fabs(x->literal.real) <= EXACT_IN_FLOAT32 && x->literal.real == floor(x->literal.real))
    found->start = dim_const((int64_t)x->literal.real);
  else if (!node_is_map(x, MAP_CAST) || !find_induction(op, loop, x->inputs[0], depth, found))
    return false;
  return true;
}

static bool stays_exact(Induction x, Dim trips) {
  Dim ends[] = {x.start, dim_add(x.start, dim_times(trips, x.stride))};
  for (int i = 0; i < COUNT_OF(ends); i++)
    if (!dim_decide_le(dim_const(-EXACT_IN_FLOAT32), ends[i]) || !dim_decide_le(ends[i], dim_const(EXACT_IN_FLOAT32)))
      return false;
  return true;
}

// Lowers `trips` to the number after which the condition first fails. Returns false unless it only compares induction
// variables, as the while loops of Keras and TensorFlow do.
static bool limit_by_condition(Op *op, const LoopBuilder *loop, Node *condition, int depth, Dim *trips) {
  condition = without_conversions(condition);
  Dim holds;
  if (condition->type != DT_BOOL || depth > MAX_CONDITION_DEPTH) return false;
  if (known_integer(op, condition, &holds)) {
    if (dim_decide_eq(holds, dim_const(0))) *trips = dim_const(1);
    return true;
  }
  if (node_is_map(condition, MAP_AND))
    return limit_by_condition(op, loop, condition->inputs[0], depth + 1, trips) &&
           limit_by_condition(op, loop, condition->inputs[1], depth + 1, trips);
  Induction low, high;
  if ((!node_is_map(condition, MAP_LT) && !node_is_map(condition, MAP_LE)) ||
      !find_compared(op, loop, condition->inputs[0], depth, &low) ||
      !find_compared(op, loop, condition->inputs[1], depth, &high) || low.stride <= high.stride)
    return false;
  Dim gap = dim_plus(dim_sub(high.start, low.start), node_is_map(condition, MAP_LE));
  Dim last = dim_max(dim_ceil_div(gap, dim_const(low.stride - high.stride)), dim_const(0));
  if (dim_decide_lt(last, *trips)) *trips = dim_plus(last, 1);
  return condition->inputs[0]->type != DT_F32 || (stays_exact(low, *trips) && stays_exact(high, *trips));
}

static void define_scalar(Op *op, int value, Node *scalar) {
  const OnnxType *declared = value_info(op, value)->type;
  lowering_define(op->lowering, value, tensor_of(declared && declared->rank == 1 ? flattened(scalar) : scalar));
}

static void lower_loop_from(Op *op, Node *first_condition) {
  LoopBody body = {.carried_count = MAX(op->node->input_count - 2, 0),
                   .first_input = 2,
                   .first_output = 1,
                   .may_be_skipped = first_condition};
  body.graph = body_of(op, 2 + body.carried_count, 1 + MAX(body.carried_count, op->node->output_count));
  Dim endless = dim_const(ENDLESS_TRIPS), trips = has_input(op, 0) ? in_dim(op, 0) : endless;
  // A body that never runs need not be valid for these inputs.
  if ((!first_condition && !in_int(op, 1, true)) || dim_decide_le(trips, dim_const(first_condition != NULL)))
    run_on_host(op);
  if (dim_decide_le(endless, trips)) trips = endless;
  body.loop = loop_begin(op->graph, op->lowering->region, trips);
  Node *holds = g_number(op->graph, DT_BOOL, 1);
  define_scalar(op, body.graph->inputs[0], g_cast(body.loop->counter, DT_I64));
  define_scalar(op, body.graph->inputs[1], holds);
  lower_body(op, &body);
  bool heeds_condition = (has_input(op, 1) || !has_input(op, 0)) && body.loop->region != op->lowering->region;
  Node *next_condition = heeds_condition ? body_output(op, body.graph, 0) : holds;
  if (!first_condition && limit_by_condition(op, body.loop, next_condition, 0, &trips) && !dim_same(trips, endless))
    loop_shorten(body.loop, trips);
  else if (has_device_control(op) && dim_is(shape_count(&next_condition->shape), 1))
    loop_set_condition(body.loop, first_condition ? first_condition : holds, next_condition);
  else
    run_on_host(op);
  out_results(op, &body, (Ints){0}, (Ints){0});
}

static void lower_skippable_loop(Op *op) { lower_loop_from(op, in(op, 1)); }

static void lower_loop(Op *op) {
  if (has_input(op, 1) && has_device_control(op) && is_from_data(op, 1))
    lowering_attempt(op, 1, lower_skippable_loop);
  else
    lower_loop_from(op, NULL);
}

const Operator loop_operators[] = {
    {"Loop", "", 1, 25, lower_loop, 0, "M cond v_initial* -> v_final_and_scan_outputs* : body"},
    {"Scan", "", 8, 25, lower_scan, 0,
     "~inputs* -> outputs* : body num_scan_inputs ~directions@..8 scan_input_axes@9.. "
     "scan_input_directions@9.. ~scan_output_axes@9.. ~scan_output_directions@9.."},
    {0},
};
