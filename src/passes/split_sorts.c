// Turns a long sort into a multi-way merge sort. The GPU's sort kernel ranks each element against every sorted run of
// its row, so its cost grows with the number of runs.
#include <math.h>

#include "passes/pass.h"

enum { LONGEST_UNSPLIT = 1024, FIRST_RUN = 128, RUNS_MERGED = 32 };

// A stable sort leaves padding of this value at the end.
static Node *last_in_order(const Node *x, bool descending) {
  Scalar value = map_op_identity(descending ? MAP_MAX : MAP_MIN, x->type);
  if (dtype_is_float(x->type) && !descending) value.real = NAN;
  return g_literal(x->graph, x->type, (Shape){0}, value);
}

static Node *permuted(Node *x, Node *order) {
  return g_gather(g_reshape(x, order->shape), order->shape, graph_axes(x->graph, 2), (Node *[MAX_RANK]){NULL, order});
}

static Node *split(void *context, const Node *old, Node *node) {
  (void)context;
  if (old->prim != PRIM_SORT || node->prim != PRIM_SORT || node->is_constant) return node;
  Dim length = node_dim(node, -1), rows = shape_product(&node->shape, 0, node->shape.rank - 1);
  if (dim_decide_le(length, dim_const(LONGEST_UNSPLIT))) return node;

  int64_t last_run = FIRST_RUN;
  while (dim_hint(length) / last_run > 2 * RUNS_MERGED) last_run *= RUNS_MERGED;
  Dim runs = dim_ceil_div(length, dim_const(last_run)), padded = dim_times(runs, last_run);
  Node *values = g_reshape(node->inputs[0], SHAPE(rows, length));
  values = g_pad(values, 1, dim_const(0), dim_sub(padded, length), last_in_order(values, node->sort.descending));
  Node *positions = g_iota(node->graph, values->shape, graph_axis(node->graph, 1));

  SortRule rule = node->sort;
  for (int64_t row_length = FIRST_RUN; row_length <= last_run; row_length *= RUNS_MERGED) {
    Shape lines = SHAPE(dim_times(dim_mul(rows, runs), last_run / row_length), dim_const(row_length));
    Node *order = g_sort_runs(g_reshape(values, lines), rule);
    values = permuted(values, order);
    positions = permuted(positions, order);
    rule.run = (int)row_length;
  }
  positions = permuted(positions, g_sort_runs(g_reshape(values, SHAPE(rows, padded)), rule));
  return g_reshape(g_slice(positions, 1, dim_const(0), length, 1), node->shape);
}

void split_long_sorts(Graph *graph) { graph_rewrite(graph, split, NULL); }
