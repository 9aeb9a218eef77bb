// Turns a long sort into a multi-way merge sort, and a long partial sort into a selection. The GPU's sort kernel ranks
// each element against every sorted run of its row, so its cost grows with the number of runs.
#include <math.h>

#include "passes/pass.h"

enum { LONGEST_UNSPLIT = 1024, FIRST_RUN = 128, RUNS_MERGED = 32, SHORTEST_CHUNK = 4, FEW_ELEMENTS = 1 << 16 };

static Node *last_in_order(const Node *x, bool descending) {
  return g_literal(x->graph, x->type, (Shape){0}, sort_last_value(x->type, descending));
}

static Node *picked(Node *rows, Node *order) {
  return g_gather(rows, order->shape, graph_axes(rows->graph, 2), (Node *[MAX_RANK]){NULL, order});
}

static Node *merge_sort(Node *values, SortRule rule, Dim count) {
  Dim rows = node_dim(values, 0), length = node_dim(values, 1);
  int64_t last_run = FIRST_RUN;
  while (dim_hint(length) / last_run > 2 * RUNS_MERGED) last_run *= RUNS_MERGED;
  Dim runs = dim_ceil_div(length, dim_const(last_run)), padded = dim_times(runs, last_run);
  values = g_pad(values, 1, dim_const(0), dim_sub(padded, length), last_in_order(values, rule.descending));
  Node *positions = g_iota(values->graph, values->shape, graph_axis(values->graph, 1));

  for (int64_t row_length = FIRST_RUN; row_length <= last_run; row_length *= RUNS_MERGED) {
    Shape lines = SHAPE(dim_times(dim_mul(rows, runs), last_run / row_length), dim_const(row_length));
    Node *order = g_sort_runs(g_reshape(values, lines), rule);
    values = picked(g_reshape(values, lines), order);
    positions = picked(g_reshape(positions, lines), order);
    rule.run = (int)row_length;
  }
  Shape whole = SHAPE(rows, padded);
  return picked(g_reshape(positions, whole), g_partial_sort(g_reshape(values, whole), rule, count));
}

// Of each chunk, the element that comes first. NaN is the largest value.
static Node *best_of_chunks(Node *chunks, bool descending) {
  if (descending || !dtype_is_float(chunks->type)) return g_reduce(descending ? MAP_MAX : MAP_MIN, chunks, 1U << 2);
  Node *is_number = g_binary(MAP_EQ, chunks, chunks);
  Node *least =
      g_reduce(MAP_MIN, g_select(is_number, chunks, g_number(chunks->graph, chunks->type, INFINITY)), 1U << 2);
  Node *has_number = g_cast(g_reduce(MAP_MAX, g_cast(is_number, DT_I32), 1U << 2), DT_BOOL);
  return g_select(has_number, least, last_in_order(chunks, false));
}

static Node *first_positions(Node *values, SortRule rule, Dim count);

// The first k elements lie in the k chunks whose best elements come first. That leaves two far shorter selections.
static Node *select_by_chunks(Node *values, SortRule rule, Dim count, int chunk) {
  Graph *graph = values->graph;
  Dim rows = node_dim(values, 0);
  Node *chunks = in_chunks(values, 1, chunk, last_in_order(values, rule.descending));
  Node *best = g_reshape(best_of_chunks(chunks, rule.descending), SHAPE(rows, node_dim(chunks, 1)));
  Node *chosen = g_cast(first_positions(best, rule, count), DT_I32);
  // Back in their own order, so that ties still go to the earlier element.
  chosen = picked(chosen, first_positions(chosen, (SortRule){false, 1}, count));
  Node *indices[MAX_RANK] = {NULL, g_reshape(chosen, SHAPE(rows, count, dim_const(1)))};
  Node *candidates = g_gather(chunks, SHAPE(rows, count, dim_const(chunk)), graph_axes(graph, 3), indices);
  Node *places =
      g_cast(first_positions(g_reshape(candidates, SHAPE(rows, dim_times(count, chunk))), rule, count), DT_I32);
  Node *starts = g_with_number(MAP_MUL, picked(chosen, g_with_number(MAP_DIV, places, chunk)), chunk);
  return g_cast(g_add(starts, g_with_number(MAP_REM, places, chunk)), DT_I64);
}

// The kernel sorts whole rows, which for a few results of many elements takes longer than a selection's launches.
static bool stays_whole(const Node *x, Dim count) {
  enum { ELEMENTS_FOR_A_RESULT = 64 };
  bool keeps_few = dim_hint(shape_count(&x->shape)) > FEW_ELEMENTS && dim_is_const(count) &&
                   count.constant * ELEMENTS_FOR_A_RESULT <= dim_hint(node_dim(x, -1));
  return !keeps_few && dim_decide_le(node_dim(x, -1), dim_const(LONGEST_UNSPLIT));
}

// Of [rows, length].
static Node *first_positions(Node *values, SortRule rule, Dim count) {
  Dim length = node_dim(values, 1);
  if (stays_whole(values, count)) return g_partial_sort(values, rule, count);
  // A selection takes more launches than a merge of one level, which only many elements repay.
  bool is_brief = dim_hint(shape_count(&values->shape)) <= FEW_ELEMENTS &&
                  dim_decide_le(length, dim_const(2 * RUNS_MERGED * FIRST_RUN));
  if (is_brief || dim_decide_lt(length, dim_times(count, SHORTEST_CHUNK * SHORTEST_CHUNK)))
    return merge_sort(values, rule, count);
  // About the root of length / count, which makes both selections equally long.
  int chunk = SHORTEST_CHUNK;
  while ((int64_t)4 * chunk * chunk * dim_hint(count) <= dim_hint(length) && chunk < LONGEST_UNSPLIT) chunk *= 2;
  dim_decide_le(dim_times(count, (int64_t)SHORTEST_CHUNK * chunk), length);
  return select_by_chunks(values, rule, count, chunk);
}

static Node *split(void *context, const Node *old, Node *node) {
  (void)context;
  if (old->prim != PRIM_SORT || node->prim != PRIM_SORT || node->is_constant) return node;
  Node *x = node->inputs[0];
  if (stays_whole(x, node_dim(node, -1))) return node;
  Node *values = g_reshape(x, SHAPE(shape_product(&x->shape, 0, x->shape.rank - 1), node_dim(x, -1)));
  return g_reshape(first_positions(values, node->sort, node_dim(node, -1)), node->shape);
}

void split_long_sorts(Graph *graph) { graph_rewrite(graph, split, NULL); }
