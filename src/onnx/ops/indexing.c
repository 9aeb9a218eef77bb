// Operators that move elements to or from places that data decides.
#include <math.h>

#include "onnx/lower/compose.h"
#include "onnx/lower/narrow.h"

static int axis_of(const Op *op, const Node *x) { return checked_axis(attr_int(op, "axis", 0), x->shape.rank); }

static void lower_gather(Op *op) {
  Tensor data = in_tensor(op, 0);
  Node *x = tensor_codes(data);
  out_tensor(op, 0, tensor_from_codes(take(x, axis_of(op, x), in(op, 1)), data.type));
}

static void lower_gather_elements(Op *op) { out(op, 0, take_along(in(op, 0), axis_of(op, in(op, 0)), in(op, 1))); }

// The slices of a tensor that rows of coordinates name.
typedef struct IndexedSlices {
  Shape shape, at;
  Node *indices[MAX_RANK];
} IndexedSlices;

static IndexedSlices named_slices(Node *x, Node *indices, int64_t batch_rank) {
  int last = indices->shape.rank - 1;
  REQUIRE(batch_rank >= 0 && batch_rank <= last, "the indices must have more than %lld axes", (long long)batch_rank);
  int64_t depth = dim_specialize(node_dim(indices, last));
  bool fits = batch_rank + depth <= x->shape.rank;
  for (int i = 0; fits && i < batch_rank; i++) fits = dim_decide_eq(node_dim(x, i), node_dim(indices, i));
  REQUIRE(fits, "the indices %s do not fit the data %s", shape_string(x->graph->arena, &indices->shape),
          shape_string(x->graph->arena, &x->shape));
  int end = (int)(batch_rank + depth);
  IndexedSlices slices = {.shape = shape_spliced(&x->shape, 0, end, shape_of(last, indices->shape.dims)),
                          .at = graph_axes(x->graph, x->shape.rank)};
  for (int axis = end; axis < x->shape.rank; axis++) slices.at.dims[axis] = graph_axis(x->graph, axis - end + last);
  for (int i = 0; i < depth; i++) {
    Node *coordinates = drop_axes(g_slice(indices, last, dim_const(i), dim_const(1), 1), 1U << last);
    slices.indices[batch_rank + i] = with_trailing_axes(coordinates, slices.shape.rank);
  }
  return slices;
}

static void lower_gather_nd(Op *op) {
  IndexedSlices slices = named_slices(in(op, 0), in(op, 1), attr_int(op, "batch_dims", 0));
  out(op, 0, g_gather(in(op, 0), slices.shape, slices.at, slices.indices));
}

static Node *scatter_add(Node *x, Node *updates, const IndexedSlices *slices) {
  return g_scatter(x, updates, slices->at, slices->indices, MAP_ADD);
}

// Sums the values after each has been divided by the count of its group (MAP_DIV), or their remainders (MAP_REM).
static Node *scatter_shares(MapOp op, Node *x, Node *updates, const IndexedSlices *slices, Node *counts) {
  Node *own = g_binary(op, x, counts), *update_counts = g_gather(counts, slices->shape, slices->at, slices->indices);
  return scatter_add(own, g_binary(op, updates, update_counts), slices);
}

// The mean of each element and its updates, even where their sum overflows. Integers round down.
static Node *scatter_mean(Node *x, Node *updates, const IndexedSlices *slices) {
  REQUIRE(x->type != DT_BOOL, "booleans have no mean");
  DType type = dtype_is_float(x->type) || x->type == DT_U64 ? widened(x)->type : DT_I64;
  Node *one = g_number(x->graph, DT_I32, 1), *ones = g_broadcast(one, x->shape);
  Node *counts = g_cast(scatter_add(ones, g_broadcast(one, updates->shape), slices), type);
  x = g_cast(x, type);
  updates = g_cast(updates, type);
  Node *shares = scatter_shares(MAP_DIV, x, updates, slices, counts);
  if (dtype_is_float(type)) {
    Node *sums = scatter_add(x, updates, slices), *is_finite = g_with_number(MAP_LT, g_unary(MAP_ABS, sums), INFINITY);
    return g_select(is_finite, g_div(sums, counts), shares);
  }
  Node *rest = scatter_shares(MAP_REM, x, updates, slices, counts);
  Node *borrow = g_cast(g_with_number(MAP_LT, g_binary(MAP_REM, rest, counts), 0), type);
  return g_sub(g_add(shares, g_div(rest, counts)), borrow);
}

static void out_scattered(Op *op, const IndexedSlices *slices) {
  static const MapOp REDUCTIONS[] = {MAP_NONE, MAP_ADD, MAP_MUL, MAP_MAX, MAP_MIN};
  Node *updates = in_ranked(op, 2, slices->shape.rank);
  for (int i = 0; i < slices->shape.rank; i++)
    REQUIRE(dim_decide_eq(node_dim(updates, i), slices->shape.dims[i]), "the updates must have the shape %s, not %s",
            shape_string(op->arena, &slices->shape), shape_string(op->arena, &updates->shape));
  Node *x = in(op, 0);
  int reduction = attr_choice(op, "reduction");
  if (reduction < COUNT_OF(REDUCTIONS))
    out(op, 0, g_scatter(x, updates, slices->at, slices->indices, REDUCTIONS[reduction]));
  else
    out(op, 0, g_cast(scatter_mean(x, updates, slices), x->type));
}

static void lower_scatter_nd(Op *op) {
  IndexedSlices slices = named_slices(in(op, 0), in(op, 1), 0);
  out_scattered(op, &slices);
}

static void lower_scatter_elements(Op *op) {
  Node *x = in(op, 0), *indices = in(op, 1);
  int axis = axis_of(op, x);
  require_indices_within(x, axis, indices);
  IndexedSlices slices = {.shape = indices->shape, .at = graph_axes(op->graph, x->shape.rank)};
  slices.indices[axis] = indices;
  out_scattered(op, &slices);
}

static void lower_one_hot(Op *op) {
  Node *indices = g_cast(in(op, 0), DT_I64), *values = flattened(in(op, 2));
  REQUIRE(dim_decide_eq(node_dim(values, 0), dim_const(2)), "input 2 must have two elements");
  Dim depth = in_dim(op, 1);
  int rank = indices->shape.rank + 1, axis = checked_axis(attr_int(op, "axis", -1), rank);
  Node *from_end = g_add(indices, g_dim(op->graph, depth));
  indices = insert_axis(g_select(g_with_number(MAP_LT, indices, 0), from_end, indices), axis);
  Node *off = g_slice(values, 0, dim_const(0), dim_const(1), 1),
       *on = g_slice(values, 0, dim_const(1), dim_const(1), 1);
  out(op, 0, g_select(g_binary(MAP_EQ, indices, positions(op->graph, depth, axis, rank)), on, off));
}

static void lower_reverse_sequence(Op *op) {
  Node *x = in(op, 0);
  int rank = x->shape.rank, time = checked_axis(attr_int(op, "time_axis", 0), rank);
  Node *lengths = along_axis(in(op, 1), checked_axis(attr_int(op, "batch_axis", 1), rank), rank);
  Node *steps = positions(op->graph, node_dim(x, time), time, rank);
  Node *mirrored = g_sub(g_with_number(MAP_SUB, lengths, 1), steps);
  out(op, 0, take_along(x, time, g_broadcast(g_select(g_binary(MAP_LT, steps, lengths), mirrored, steps), x->shape)));
}

static Node *flags_of(Node *x) { return g_cast(flattened(x), DT_BOOL); }

static void lower_count_non_zero(Op *op) { out(op, 0, g_reduce(MAP_ADD, g_cast(flags_of(in(op, 0)), DT_I64), 1)); }

// The flat positions of the `count` elements that are not zero. The others go behind them, so that no two writes
// collide.
static Node *non_zero_positions(Node *x, Dim count) {
  Graph *graph = x->graph;
  Node *flags = flags_of(x), *own = positions(graph, node_dim(flags, 0), 0, 1);
  Node *seen = g_scan(MAP_ADD, g_cast(flags, DT_I64));
  Node *in_front = g_with_number(MAP_SUB, seen, 1), *behind = g_sub(g_add(own, g_dim(graph, count)), seen);
  Node *places = g_select(flags, in_front, behind), *blank = g_literal(graph, DT_I64, own->shape, (Scalar){0});
  return g_slice(g_scatter(blank, own, graph_axes(graph, 1), &places, MAP_NONE), 0, dim_const(0), count, 1);
}

// The reader adds the count as the last input of NonZero and Compress.
static void lower_non_zero(Op *op) {
  Node *x = in(op, 0), *rows[MAX_RANK + 1];
  Dim count = in_count(op, 1, shape_count(&x->shape));
  Node *rest = insert_axis(non_zero_positions(x, count), 0);
  rows[0] = g_literal(op->graph, DT_I64, SHAPE(dim_const(0), count), (Scalar){0});
  for (int axis = x->shape.rank - 1; axis >= 0; axis--) {
    Node *size = g_dim(op->graph, node_dim(x, axis));
    rows[axis + 1] = axis ? g_binary(MAP_REM, rest, size) : rest;
    rest = g_div(rest, size);
  }
  out(op, 0, g_concat(rows, x->shape.rank + 1, 0));
}

static void lower_compress(Op *op) {
  Node *x = has_attribute(op, "axis") ? in(op, 0) : flattened(in(op, 0));
  out(op, 0, take(x, axis_of(op, x), non_zero_positions(in(op, 1), in_count(op, 2, shape_count(&in(op, 1)->shape)))));
}

const Operator indexing_operators[] = {
    {"Compress", "", 9, 28, lower_compress, 0, "input condition -> output : axis"},
    {"CountNonZero", INTERNAL_DOMAIN, 1, 1, lower_count_non_zero, 0, "X -> count : ~axis"},
    {"Gather", "", 1, 13, lower_gather, 0, "data indices -> output : axis"},
    {"GatherElements", "", 11, 13, lower_gather_elements, 0, "data indices -> output : axis"},
    {"GatherND", "", 11, 29, lower_gather_nd, 0, "data indices -> output : batch_dims"},
    {"NonZero", "", 9, 13, lower_non_zero, 0, "X -> Y"},
    {"OneHot", "", 9, 28, lower_one_hot, 0, "indices depth values -> output : axis"},
    {"ReverseSequence", "", 10, 28, lower_reverse_sequence, 0, "input sequence_lens -> Y : batch_axis time_axis"},
    {"Scatter", "", 9, 11, lower_scatter_elements, 0,
     "data indices updates -> output : axis reduction=none|add|mul|max|min"},
    {"ScatterElements", "", 11, 29, lower_scatter_elements, 0,
     "data indices updates -> output : axis reduction=none|add|mul|max|min|mean"},
    {"ScatterND", "", 11, 29, lower_scatter_nd, 0,
     "data indices updates -> output : reduction=none|add|mul|max|min|mean"},
    {0},
};
