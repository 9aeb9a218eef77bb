// Builds the primitive of a tree ensemble, and its decomposition, in which every row walks every tree at once, a level
// at a time, by gathers from tables.
#include "graph/forest/forest.h"

#include "graph/node.h"

int forest_find_depth(Arena *scratch, const Forest *forest) {
  int count = MAX(forest->branch_count, forest->tree_count), width = 0, depth = 0;
  int *level = NEW(scratch, int, count), *next = NEW(scratch, int, count), *reached_at = NEW(scratch, int, count);
  for (int i = 0; i < forest->tree_count; i++)
    if (forest->roots[i] >= 0) level[width++] = forest->roots[i];
  for (; width; depth++) {
    if (depth >= forest->branch_count) fail(ERROR_MODEL, "a tree has a cycle");
    int next_width = 0;
    for (int i = 0; i < 2 * width; i++) {
      int place = forest->places[level[i / 2]].next[i % 2];
      if (place < 0 || reached_at[place] > depth) continue;
      reached_at[place] = depth + 1;
      next[next_width++] = place;
    }
    for (width = 0; width < next_width; width++) level[width] = next[width];
  }
  return depth;
}

Node *g_forest(Node *x, const Forest *forest) {
  uint32_t features = 0;
  for (int i = 0; i < forest->branch_count; i++) features = MAX(features, place_feature(&forest->places[i]) + 1);
  if (!dim_decide_le(dim_const(features), node_dim(x, 1)))
    fail(ERROR_MODEL, "the trees test feature %u, but the input is %s", features - 1, node_shape_string(x));
  if (x->is_constant || node_is_empty(x)) return forest_decompose(x, forest);
  return node_intern(&(Node){.graph = x->graph,
                             .prim = PRIM_FOREST,
                             .type = x->type,
                             .shape = SHAPE(node_dim(x, 0), dim_const(forest->target_count)),
                             .input_count = 1,
                             .inputs = &x,
                             .forest = forest});
}

// The elements of a table at these indices. With a `width`, they are rows, which become a last axis.
static Node *look_up(Node *indices, DType type, int64_t count, int64_t width, const void *data) {
  Graph *graph = indices->graph;
  Shape shape = indices->shape, own = SHAPE(dim_const(count)), at = SHAPE(dim_const(0));
  if (width) {
    shape_push(&own, dim_const(width));
    shape_push(&at, graph_axis(graph, shape.rank));
    shape_push(&shape, dim_const(1));
    indices = g_reshape(indices, shape);
    shape.dims[shape.rank - 1] = dim_const(width);
  }
  return g_gather(g_constant_copy(graph, type, own, data), shape, at, (Node *[MAX_RANK]){indices});
}

// The number of the leaf that each row reaches in each tree: [rows, trees].
static Node *find_leaves(Node *x, const Forest *forest) {
  Graph *graph = x->graph;
  int leaves = forest->leaf_count, count = leaves + forest->branch_count; // the tables hold the leaves first
  if (count > INT32_MAX / RELATION_COUNT) fail(ERROR_UNSUPPORTED, "%d nodes of trees are too many", count);
  int32_t *features = NEW(graph->arena, int32_t, count), *roots = NEW(graph->arena, int32_t, forest->tree_count);
  int32_t *successors = NEW(graph->arena, int32_t, (size_t)count * RELATION_COUNT);
  float *narrow_splits = NEW(graph->arena, float, count);
  for (int i = 0; i < count; i++) {
    const ForestPlace *place = &forest->places[i - leaves];
    features[i] = (int32_t)place_feature(place);
    narrow_splits[i] = place->split;
    for (unsigned r = 0; r < RELATION_COUNT; r++) successors[i * RELATION_COUNT + r] = place_after(place, r) + leaves;
  }
  for (int i = 0; i < forest->tree_count; i++) roots[i] = forest->roots[i] + leaves;
  const void *splits = forest->wide_splits ? (const void *)(forest->wide_splits - leaves) : narrow_splits;
  Dim trees = dim_const(forest->tree_count);
  Node *places = g_broadcast(g_constant_copy(graph, DT_I32, SHAPE(trees), roots), SHAPE(node_dim(x, 0), trees));
  for (int steps = forest->depth; steps; steps--) {
    Node *feature = look_up(places, DT_I32, count, 0, features), *split = look_up(places, x->type, count, 0, splits);
    Node *value = g_gather(x, places->shape, graph_axes(graph, 2), (Node *[MAX_RANK]){NULL, feature});
    Node *relation = g_add(g_cast(g_binary(MAP_LE, value, split), DT_I32),
                           g_with_number(MAP_MUL, g_cast(g_binary(MAP_LE, split, value), DT_I32), 2));
    Node *edge = g_add(g_with_number(MAP_MUL, places, RELATION_COUNT), relation);
    places = look_up(edge, DT_I32, (int64_t)count * RELATION_COUNT, 0, successors);
  }
  return g_sub(g_number(graph, DT_I32, leaves - 1), places);
}

static bool has_leaf_of_many_targets(const Forest *forest) {
  for (int leaf = 0; leaf < forest->leaf_count; leaf++)
    for (int i = forest->first_vote[leaf] + 1; i < forest->first_vote[leaf + 1]; i++)
      if (forest->votes[i].target != forest->votes[i - 1].target) return true;
  return false;
}

// What each tree gives each target: [rows, targets, trees]. A boosted tree has one vote in a leaf, and a random forest
// one for every class, so only the second gets a dense table.
static Node *votes_of(Node *leaves, const Forest *forest, DType type) {
  Graph *graph = leaves->graph;
  bool is_dense = has_leaf_of_many_targets(forest);
  int count = forest->leaf_count, width = is_dense ? forest->target_count : 1;
  if (width > INT32_MAX / count) fail(ERROR_UNSUPPORTED, "%d leaves of %d targets are too many", count, width);
  Scalar nothing = map_op_identity(forest->combine, type);
  void *weights = arena_allocate(graph->arena, (uint64_t)count * (uint64_t)width, (size_t)dtype_size(type));
  int64_t *targets = NEW(graph->arena, int64_t, count);
  for (int i = 0; i < count * width; i++) scalar_store(type, weights, i, nothing);
  for (int leaf = 0; leaf < count; leaf++) {
    for (int i = forest->first_vote[leaf]; i < forest->first_vote[leaf + 1]; i++) {
      const Vote *vote = &forest->votes[i];
      int at = leaf * width + (is_dense ? vote->target : 0);
      double weight = forest_combine(forest->combine, scalar_load(type, weights, at).real, vote->weight);
      scalar_store(type, weights, at, (Scalar){.real = weight});
      targets[leaf] = vote->target;
    }
  }
  if (is_dense) return g_move_axis(look_up(leaves, type, count, width, weights), 2, 1);
  leaves = g_reshape(leaves, SHAPE(node_dim(leaves, 0), dim_const(1), node_dim(leaves, 1)));
  Node *own = g_iota(graph, SHAPE(dim_const(forest->target_count), dim_const(1)), graph_axis(graph, 0));
  return g_select(g_binary(MAP_EQ, look_up(leaves, DT_I64, count, 0, targets), own),
                  look_up(leaves, type, count, 0, weights), g_literal(graph, type, (Shape){0}, nothing));
}

// A float sum depends on which trees gave the votes, and would break the ties that a random forest often has. One in
// fixed point does not. A share is at most 1, and one bit is spare.
static Node *sum_shares(Node *votes) {
  const double one = 1 << 30;
  Node *sums = g_reduce(MAP_ADD, g_cast(g_with_number(MAP_MUL, votes, one), DT_I32), 1U << 2);
  return g_with_number(MAP_MUL, g_cast(sums, votes->type), 1 / one);
}

Node *forest_decompose(Node *x, const Forest *forest) {
  Node *votes = votes_of(find_leaves(x, forest), forest, x->type);
  Node *scores = forest->sums_shares ? sum_shares(votes) : g_reduce(forest->combine, votes, 1U << 2);
  return g_reshape(scores, SHAPE(node_dim(x, 0), dim_const(forest->target_count)));
}
