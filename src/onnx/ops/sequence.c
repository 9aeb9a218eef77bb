// The operators on sequences, as far as they need no host step. Whatever is at fault goes to that step, which says why.
#include "onnx/ops/sequence.h"

#include "onnx/ops/branch.h"
#include "onnx/ops/parts.h"

const Sequence *sequence_start(Op *op, bool is_unknown) {
  return arena_copy(op->arena, &(Sequence){.is_unknown = is_unknown}, sizeof(Sequence));
}

const Sequence *sequence_extended(Op *op, const Sequence *earlier, Node *items) {
  if (earlier->items && earlier->items->type != items->type) run_on_host(op);
  return arena_copy(op->arena, &(Sequence){earlier, items, false}, sizeof(Sequence));
}

// The runs of items in their order. With `start` NULL they are all, and must be known.
static NodeList runs_since(Op *op, const Sequence *sequence, const Sequence *start) {
  NodeList runs = {0};
  for (; sequence != start && sequence->earlier; sequence = sequence->earlier)
    LIST_PUSH(op->arena, &runs, sequence->items);
  if (start ? sequence != start : sequence->is_unknown) run_on_host(op);
  for (int i = 0; i < runs.count / 2; i++) {
    Node *first = runs.items[i];
    runs.items[i] = runs.items[runs.count - 1 - i];
    runs.items[runs.count - 1 - i] = first;
  }
  return runs;
}

static bool can_join(NodeList parts, int axis) {
  bool can = parts.count > 0;
  for (int i = 1; can && i < parts.count; i++) {
    const Shape *a = &parts.items[0]->shape, *b = &parts.items[i]->shape;
    can = a->rank == b->rank;
    for (int other = 0; can && other < a->rank; other++)
      can = other == axis || dim_decide_eq(a->dims[other], b->dims[other]);
  }
  return can;
}

static Node *joined(Op *op, NodeList parts, int axis) {
  if (!can_join(parts, axis)) run_on_host(op);
  return g_concat(parts.items, parts.count, axis);
}

Node *sequence_items_since(Op *op, const Sequence *sequence, const Sequence *start) {
  return joined(op, runs_since(op, sequence, start), 0);
}

static const Sequence *in_sequence(Op *op) {
  const Sequence *sequence = lowering_sequence(op->lowering, account_read_input(op->account, 0));
  if (!sequence) run_on_host(op);
  return sequence;
}

static void out_sequence(Op *op, const Sequence *sequence) {
  if (has_output(op, 0)) lowering_define_sequence(op->lowering, op->node->outputs[0], sequence);
}

static Node *in_item(Op *op, int index) {
  Node *x = plain_node(op, in_tensor(op, index));
  if (x->shape.rank == MAX_RANK) run_on_host(op);
  return x;
}

static Dim length_of(NodeList runs) {
  Dim length = dim_const(0);
  for (int i = 0; i < runs.count; i++) length = dim_add(length, node_dim(runs.items[i], 0));
  return length;
}

static void lower_empty(Op *op) { out_sequence(op, sequence_start(op, false)); }

static void lower_construct(Op *op) {
  const Sequence *sequence = sequence_start(op, false);
  for (int i = 0; i < op->node->input_count; i++)
    sequence = sequence_extended(op, sequence, insert_axis(in_item(op, i), 0));
  if (!sequence->items) run_on_host(op);
  out_sequence(op, sequence);
}

static void lower_insert(Op *op) {
  if (has_input(op, 2)) run_on_host(op);
  out_sequence(op, sequence_extended(op, in_sequence(op), insert_axis(in_item(op, 1), 0)));
}

static void lower_length(Op *op) { out(op, 0, g_dim(op->graph, length_of(runs_since(op, in_sequence(op), NULL)))); }

static void lower_at(Op *op) {
  NodeList runs = runs_since(op, in_sequence(op), NULL);
  Node *given = plain_node(op, in_tensor(op, 1));
  if (!dtype_is_signed(given->type) || !dim_is(shape_count(&given->shape), 1)) run_on_host(op);
  if (is_from_data(op, 1) && can_join(runs, 0)) {
    out(op, 0, take(joined(op, runs, 0), 0, g_reshape(given, (Shape){0})));
    return;
  }
  Dim position = in_dim(op, 1);
  if (dim_decide_lt(position, dim_const(0))) position = dim_add(position, length_of(runs));
  for (int i = 0; i < runs.count && dim_decide_le(dim_const(0), position); i++) {
    if (dim_decide_lt(position, node_dim(runs.items[i], 0))) {
      out(op, 0, drop_axes(g_slice(runs.items[i], 0, position, dim_const(1), 1), 1));
      return;
    }
    position = dim_sub(position, node_dim(runs.items[i], 0));
  }
  run_on_host(op);
}

static void lower_concat(Op *op) {
  NodeList runs = runs_since(op, in_sequence(op), NULL);
  if (!dim_decide_le_or(dim_const(1), length_of(runs), true) || !has_attribute(op, "axis")) run_on_host(op);
  require_some(op, length_of(runs), dim_const(1), "the sequence is empty");
  bool stacks = attr_int(op, "new_axis", 0);
  int rank = runs.items[0]->shape.rank, axis = checked_axis(attr_int(op, "axis", 0), rank - !stacks);
  for (int i = 0; i < runs.count; i++) {
    if (runs.items[i]->shape.rank != rank) run_on_host(op);
    runs.items[i] = stacks ? g_move_axis(runs.items[i], 0, axis) : laid_end_to_end(runs.items[i], axis);
  }
  out(op, 0, joined(op, runs, axis));
}

// `count` items of this length from `start` on.
static Node *cut_into_items(Node *x, int axis, Dim start, Dim count, Dim length) {
  x = g_slice(x, axis, start, dim_mul(count, length), 1);
  return g_move_axis(g_reshape(x, shape_spliced(&x->shape, axis, axis + 1, SHAPE(count, length))), axis, 0);
}

static const Sequence *split_by_lengths(Op *op, Node *x, int axis) {
  const Sequence *parts = sequence_start(op, false);
  Dims lengths = in_dims(op, 1);
  Dim start = dim_const(0);
  for (int i = 0; i < lengths.count; i++) {
    Dim end = dim_add(start, lengths.at[i]);
    if (!dim_decide_le(start, end) || !dim_decide_le(end, node_dim(x, axis))) run_on_host(op);
    parts = sequence_extended(op, parts, cut_into_items(x, axis, start, dim_const(1), lengths.at[i]));
    start = end;
  }
  if (!dim_decide_eq(start, node_dim(x, axis))) run_on_host(op);
  return parts;
}

static void lower_split(Op *op) {
  Node *x = in_item(op, 0), *given = has_input(op, 1) ? plain_node(op, in_tensor(op, 1)) : NULL;
  int axis = checked_axis(attr_int(op, "axis", 0), x->shape.rank);
  if (given && (!dtype_is_signed(given->type) || given->shape.rank > 1)) run_on_host(op);
  if (given && given->shape.rank) {
    out_sequence(op, split_by_lengths(op, x, axis));
    return;
  }
  Dim size = node_dim(x, axis), length = given ? in_dim(op, 1) : dim_const(1);
  if (!dim_decide_le(dim_const(1), length)) run_on_host(op);
  Dim count = dim_div(size, length);
  if (!dim_is_const(length)) count = dim_const(dim_specialize(count));
  Dim whole = dim_mul(count, length);
  Node *items = cut_into_items(x, axis, dim_const(0), count, length);
  if (!attr_int(op, "keepdims", 1) && dim_decide_eq(length, dim_const(1))) items = drop_axes(items, 2U << axis);
  const Sequence *parts = sequence_start(op, false);
  if (!dim_decide_eq_or(count, dim_const(0), false)) parts = sequence_extended(op, parts, items);
  if (!dim_decide_eq(whole, size))
    parts = sequence_extended(op, parts, cut_into_items(x, axis, whole, dim_const(1), dim_sub(size, whole)));
  out_sequence(op, parts);
}

const Operator sequence_operators[] = {
    {"ConcatFromSequence", "", 11, 11, lower_concat, 0, "input_sequence -> concat_result : axis new_axis"},
    {"SequenceAt", "", 11, 11, lower_at, 0, "input_sequence position -> tensor"},
    {"SequenceConstruct", "", 11, 11, lower_construct, 0, "inputs* -> output_sequence"},
    {"SequenceEmpty", "", 11, 11, lower_empty, 0, "-> output : ~dtype"},
    {"SequenceInsert", "", 11, 11, lower_insert, 0, "input_sequence tensor position -> output_sequence"},
    {"SequenceLength", "", 11, 11, lower_length, 0, "input_sequence -> length"},
    {"SplitToSequence", "", 11, 24, lower_split, 0, "input split -> output_sequence : axis ~keepdims"},
    {0},
};
