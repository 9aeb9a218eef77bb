// If. A condition that follows from sizes or inputs picks the branch at compile time. One from data makes each branch a
// conditional region where the device has those, and otherwise ends the segment.
#include "onnx/ops/branch.h"

#include <string.h>

#include "onnx/lower/compose.h"

// A GPU copies about this much in the time that ending a segment costs.
enum { MOST_CARRIED_BYTES = 32 << 20 };

bool is_fixed(Op *op, Node *value) {
  Dims dims;
  return value->is_constant || peek_dims(op, value, &dims);
}

Node *plain_node(Op *op, Tensor tensor) {
  if (tensor.type != tensor.node->type) run_on_host(op);
  return tensor.node;
}

bool have_same_form(const Node *a, const Node *b) {
  bool is_same = a->type == b->type && a->shape.rank == b->shape.rank;
  for (int axis = 0; is_same && axis < a->shape.rank; axis++)
    is_same = dim_decide_eq(node_dim(a, axis), node_dim(b, axis));
  return is_same;
}

typedef struct Subgraph {
  Lowering *lowering;
  const OnnxGraph *graph;
} Subgraph;

static void inline_subgraph(void *context) {
  const Subgraph *subgraph = context;
  lowering_inline(subgraph->lowering, subgraph->graph);
}

// Whether a node of the branch may report a bad index, or never end. Suppression makes its own indices.
static bool may_fail(const OnnxGraph *branch, const Node *node) {
  if (node->prim != PRIM_GATHER)
    return node->prim == PRIM_SCATTER || node->prim == PRIM_BOX_POOL || node->prim == PRIM_LOOP;
  for (int n = 0; n < branch->node_count; n++)
    if (branch->nodes[n].name == node->origin) return strcmp(branch->nodes[n].op, "NonMaxSuppression") != 0;
  return true;
}

// Leaves the choice to the host if a node that the branch added from `first_id` on may fail where the branch is not
// taken. Only those in `skipped`, which may be NULL, do not run then.
static void require_harmless(Op *op, const OnnxGraph *branch, int first_id, int earlier_rules,
                             const LoopRegion *skipped) {
  if (op->lowering->padding.rules.count > earlier_rules) run_on_host(op);
  Node **outputs = NEW(op->arena, Node *, branch->output_count);
  for (int i = 0; i < branch->output_count; i++) outputs[i] = lowering_tensor(op->lowering, branch->outputs[i]).node;
  NodeList nodes = graph_reachable(op->arena, outputs, branch->output_count);
  for (int i = 0; i < nodes.count; i++) {
    const Node *node = nodes.items[i];
    bool always_runs = !skipped || !region_contains(skipped, node->region);
    if (node->id >= first_id && always_runs && may_fail(branch, node)) run_on_host(op);
  }
}

void inline_body(Op *op, const OnnxGraph *graph, LoopBuilder *loop, bool may_be_skipped) {
  Lowering *lowering = op->lowering;
  int count = may_be_skipped ? graph->capture_count : 0;
  Tensor *outside = NEW(op->arena, Tensor, count);
  double bytes = 0;
  for (int i = 0; i < count; i++) {
    outside[i] = lowering_tensor(lowering, graph->captures[i]);
    if (!is_fixed(op, outside[i].node))
      bytes += (double)dim_hint(shape_count(&outside[i].node->shape)) * dtype_size(outside[i].node->type);
  }
  if (bytes > MOST_CARRIED_BYTES) run_on_host(op);
  for (int i = 0; i < count; i++) {
    Tensor inside = outside[i];
    if (!is_fixed(op, inside.node)) {
      int slot = loop_carry(loop, inside.node);
      inside.node = loop_value(loop, slot);
    }
    lowering_redefine(lowering, graph->captures[i], inside);
  }
  const LoopRegion *outer = lowering->region;
  int first_id = op->graph->node_count, earlier_rules = op->lowering->padding.rules.count;
  lowering->region = loop->region;
  Error error; // the segment may end here, and its outputs must then be the tensors outside
  bool is_whole = try_call(inline_subgraph, &(Subgraph){lowering, graph}, &error);
  lowering->region = outer;
  op->graph->origin = op->node->name;
  for (int i = 0; i < count; i++) lowering_redefine(lowering, graph->captures[i], outside[i]);
  if (!is_whole) rethrow(&error);
  // What follows from constants and sizes alone stays outside the region.
  if (may_be_skipped) require_harmless(op, graph, first_id, earlier_rules, loop->region);
}

static const OnnxGraph *branch_of(Op *op, bool holds) {
  const char *name = holds ? "then_branch" : "else_branch";
  const OnnxAttribute *attribute = attr_any(op, name);
  REQUIRE(attribute && attribute->graph, "attribute '%s' is missing", name);
  const OnnxGraph *branch = attribute->graph;
  REQUIRE(branch->output_count == op->node->output_count, "the %s has %d outputs, but the node has %d", name,
          branch->output_count, op->node->output_count);
  return branch;
}

// The branch's outputs, which are zeros where it is not taken.
static Node **conditional_outputs(Op *op, const OnnxGraph *branch, Node *is_taken) {
  LoopBuilder *loop = loop_begin_branch(op->lowering->region, is_taken);
  inline_body(op, branch, loop, true);
  Node **outputs = NEW(op->arena, Node *, branch->output_count);
  int *slots = NEW(op->arena, int, branch->output_count);
  for (int i = 0; i < branch->output_count; i++) {
    Node *value = outputs[i] = plain_node(op, lowering_tensor(op->lowering, branch->outputs[i]));
    slots[i] = -1;
    if (value->region != loop->region) continue;
    slots[i] = loop_carry(loop, g_literal(op->graph, value->type, value->shape, (Scalar){0}));
    loop_update(loop, slots[i], value);
  }
  for (int i = 0; i < branch->output_count; i++)
    if (slots[i] >= 0) outputs[i] = loop_result(loop, slots[i]);
  return outputs;
}

static Node **inlined_outputs(Op *op, const OnnxGraph *branch) {
  lowering_inline(op->lowering, branch);
  op->graph->origin = op->node->name;
  Node **outputs = NEW(op->arena, Node *, branch->output_count);
  for (int i = 0; i < branch->output_count; i++)
    outputs[i] = plain_node(op, lowering_tensor(op->lowering, branch->outputs[i]));
  return outputs;
}

static bool gives_only_empty_constants(Op *op, const OnnxGraph *branch) {
  if (branch->capture_count) return false;
  Node **outputs = inlined_outputs(op, branch);
  for (int i = 0; i < branch->output_count; i++)
    if (!dim_is(shape_count(&outputs[i]->shape), 0)) return false;
  return true;
}

// Detectors skip their suppression when no box is left, and give empty tensors instead. The branch that does the work
// then always runs, and its outputs are cut to nothing where it is not taken.
static void lower_unless_empty(Op *op, const OnnxGraph *branch, Node *is_taken, const OnnxGraph *empty_branch) {
  int first_id = op->graph->node_count, earlier_rules = op->lowering->padding.rules.count;
  Node **outputs = inlined_outputs(op, branch), **empty = inlined_outputs(op, empty_branch);
  require_harmless(op, branch, first_id, earlier_rules, NULL);
  for (int i = 0; i < branch->output_count; i++) {
    for (int axis = 0; axis < MIN(outputs[i]->shape.rank, empty[i]->shape.rank); axis++) {
      if (!dim_is(node_dim(empty[i], axis), 0)) continue;
      Dim size = node_dim(outputs[i], axis);
      Node *count = g_select(is_taken, dim_as(op->graph, size, DT_I64), g_number(op->graph, DT_I64, 0));
      Dim kept = data_size(op, count, size);
      outputs[i] = g_slice(outputs[i], axis, dim_const(0), kept, 1);
      Shape shape = empty[i]->shape;
      shape.dims[axis] = kept;
      empty[i] = g_literal(op->graph, empty[i]->type, shape, (Scalar){0});
    }
    if (!have_same_form(outputs[i], empty[i])) run_on_host(op);
  }
  for (int i = 0; i < branch->output_count; i++) out(op, i, outputs[i]);
}

static void lower_both_branches(Op *op) {
  Node *holds = g_reshape(g_cast(in(op, 0), DT_BOOL), (Shape){0});
  for (int side = 0; side < 2 && may_size_by_data(op); side++) {
    if (!gives_only_empty_constants(op, branch_of(op, !side))) continue;
    lower_unless_empty(op, branch_of(op, side), side ? holds : logical_not(holds), branch_of(op, !side));
    return;
  }
  Node **chosen = conditional_outputs(op, branch_of(op, true), holds);
  Node **other = conditional_outputs(op, branch_of(op, false), logical_not(holds));
  for (int i = 0; i < op->node->output_count; i++)
    if (!have_same_form(chosen[i], other[i])) run_on_host(op);
  for (int i = 0; i < op->node->output_count; i++) out(op, i, g_select(holds, chosen[i], other[i]));
}

// The branch that a known condition picks joins the segment. If it cannot do so whole, the If is a host step.
static void lower_if(Op *op) {
  if (has_device_control(op) && is_from_data(op, 0)) {
    lowering_attempt(op, 0, lower_both_branches);
    return;
  }
  const OnnxGraph *branch = branch_of(op, in_int(op, 0, 0));
  lowering_inline(op->lowering, branch);
  for (int i = 0; i < branch->output_count; i++) out_value(op, i, branch->outputs[i]);
}

const Operator branch_operators[] = {
    {"If", "", 1, 25, lower_if, 0, "cond -> outputs* : ~else_branch ~then_branch"},
    {0},
};
