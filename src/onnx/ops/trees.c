// The tree ensembles of ai.onnx.ml. Every row walks every tree at once, a level at a time, by gathers from tables.
#include <math.h>
#include <string.h>

#include "base/table.h"
#include "onnx/ops/classical.h"

typedef enum Test { TEST_LE, TEST_LT, TEST_GE, TEST_GT, TEST_EQ, TEST_NE, TEST_MEMBER, TEST_COUNT } Test;
typedef enum Aggregate { AGGREGATE_MEAN, AGGREGATE_SUM, AGGREGATE_MIN, AGGREGATE_MAX, AGGREGATE_COUNT } Aggregate;
// How a feature relates to a split. A place in a tree has a successor for each.
typedef enum Relation { BELOW, EQUAL, ABOVE, MISSING, RELATION_COUNT } Relation;

// Each adds a weight to a target when a row reaches a leaf.
typedef struct Votes {
  int count;
  const double *leaves; // NULL: vote i is that of leaf i. Negative for a branch, which never votes.
  const double *targets, *weights;
} Votes;

// Places are the inner nodes, then the leaves, which lead to themselves, then one for each further member of a set.
typedef struct Forest {
  int node_count, leaf_count;
  LIST(double) features, splits, successors;
  Reals roots;
  Votes votes;
} Forest;

// Each is a whole number below `end`, unless that is 0.
static const double *column_of(const Op *op, const char *name, int count, double end) {
  Reals values = attr_numbers(op, name);
  REQUIRE(values.count == count, "attribute '%s' must have %d elements, but has %d", name, count, values.count);
  for (int i = 0; end && i < count; i++)
    REQUIRE(values.at[i] >= 0 && values.at[i] < end, "attribute '%s' cannot hold %g", name, values.at[i]);
  return values.at;
}

static const double *branches_of(const Op *op, const Forest *forest, const char *ids_name, const char *leaves_name) {
  const double *ids = column_of(op, ids_name, forest->node_count, INT32_MAX);
  const double *is_leaf = column_of(op, leaves_name, forest->node_count, 2);
  double *places = NEW(op->arena, double, forest->node_count);
  for (int i = 0; i < forest->node_count; i++) {
    REQUIRE(ids[i] < (is_leaf[i] ? forest->leaf_count : forest->node_count), "attribute '%s' cannot hold %g", ids_name,
            ids[i]);
    places[i] = ids[i] + (is_leaf[i] ? forest->node_count : 0);
  }
  return places;
}

static void add_place(Arena *arena, Forest *forest, double feature, double split, const double *successors) {
  LIST_PUSH(arena, &forest->features, feature);
  LIST_PUSH(arena, &forest->splits, split);
  for (int i = 0; i < RELATION_COUNT; i++) LIST_PUSH(arena, &forest->successors, successors[i]);
}

// Turns each test of membership into a chain of tests of equality. NaN ends each set.
static void chain_members(const Op *op, Forest *forest, const double *tests) {
  Reals members = attr_numbers(op, "membership_values");
  for (int node = 0, next = 0; node < forest->node_count; node++) {
    if (tests[node] != TEST_MEMBER) continue;
    double *own = &forest->successors.items[(ptrdiff_t)node * RELATION_COUNT], yes = own[EQUAL], rest = own[BELOW];
    for (; next < members.count && !isnan(members.at[next]); next++) {
      add_place(op->arena, forest, forest->features.items[node], members.at[next], (double[]){rest, yes, rest, rest});
      rest = forest->features.count - 1;
    }
    next++;
    for (int i = BELOW; i <= ABOVE; i++) forest->successors.items[node * RELATION_COUNT + i] = rest;
  }
}

typedef struct Branch {
  Test test;
  double feature, split, yes, no;
  bool missing_passes;
} Branch;

static void add_branch(Arena *arena, Forest *forest, Branch branch) {
  static const bool PASSES[TEST_COUNT][MISSING] = {{1, 1, 0}, {1, 0, 0}, {0, 1, 1}, {0, 0, 1},
                                                   {0, 1, 0}, {1, 0, 1}, {0, 1, 0}};
  double successors[RELATION_COUNT];
  for (int r = BELOW; r <= ABOVE; r++) successors[r] = PASSES[branch.test][r] ? branch.yes : branch.no;
  successors[MISSING] = branch.test == TEST_NE || branch.missing_passes ? branch.yes : branch.no;
  add_place(arena, forest, branch.feature, branch.split, successors);
}

static void add_leaves(Arena *arena, Forest *forest) {
  for (int i = 0; i < forest->leaf_count; i++) {
    double self = forest->node_count + i;
    add_place(arena, forest, 0, 0, (double[]){self, self, self, self});
  }
}

static Forest read_forest(const Op *op, int64_t targets) {
  Forest forest = {.node_count = attr_numbers(op, "nodes_modes").count,
                   .leaf_count = attr_numbers(op, "leaf_weights").count};
  int count = forest.node_count;
  const double *tests = column_of(op, "nodes_modes", count, TEST_COUNT),
               *splits = column_of(op, "nodes_splits", count, 0);
  const double *features = column_of(op, "nodes_featureids", count, INT32_MAX);
  const double *yes = branches_of(op, &forest, "nodes_truenodeids", "nodes_trueleafs");
  const double *no = branches_of(op, &forest, "nodes_falsenodeids", "nodes_falseleafs");
  Ints missing_passes = attr_ints(op, "nodes_missing_value_tracks_true");
  for (int i = 0; i < count; i++)
    add_branch(op->arena, &forest,
               (Branch){(Test)tests[i], features[i], splits[i], yes[i], no[i],
                        i < missing_passes.count && missing_passes.at[i]});
  add_leaves(op->arena, &forest);
  chain_members(op, &forest, tests);
  forest.roots = attr_floats(op, "tree_roots");
  REQUIRE(forest.roots.count && forest.roots.count <= count, "attribute 'tree_roots' does not fit the nodes");
  column_of(op, "tree_roots", forest.roots.count, count);
  int leaves = forest.leaf_count;
  forest.votes = (Votes){leaves, NULL, column_of(op, "leaf_targetids", leaves, (double)targets),
                         attr_numbers(op, "leaf_weights").at};
  return forest;
}

// Opset 3 may hold a list of floats as a tensor, to give it more precision.
static Reals precise_numbers(const Op *op, const char *name) {
  Reals list = attr_numbers(op, name), tensor = attr_numbers(op, arena_printf(op->arena, "%s_as_tensor", name));
  return tensor.count ? tensor : list;
}

static Test test_named(const char *name) {
  static const char *const NAMES[] = {"BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"};
  for (int i = 0; i < COUNT_OF(NAMES); i++)
    if (!strcmp(name, NAMES[i])) return (Test)i;
  fail(ERROR_MODEL, "attribute 'nodes_modes' cannot hold '%.100s'", name);
}

static double place_of(const Table *places, double tree, double node) {
  const double *place = table_get(places, (double[]){tree, node}, 2 * sizeof(double));
  REQUIRE(place, "tree %.0f has no node %.0f", tree, node);
  return *place;
}

// `prefix` is "class" or "target".
static Votes read_listed_votes(const Op *op, const Forest *forest, const Table *places, const char *prefix,
                               int64_t targets) {
  Reals weights = precise_numbers(op, arena_printf(op->arena, "%s_weights", prefix));
  int count = weights.count;
  const double *trees = column_of(op, arena_printf(op->arena, "%s_treeids", prefix), count, 0);
  const double *nodes = column_of(op, arena_printf(op->arena, "%s_nodeids", prefix), count, 0);
  double *leaves = NEW(op->arena, double, count);
  for (int i = 0; i < count; i++) leaves[i] = place_of(places, trees[i], nodes[i]) - forest->node_count;
  return (Votes){count, leaves, column_of(op, arena_printf(op->arena, "%s_ids", prefix), count, (double)targets),
                 weights.at};
}

// TreeEnsembleClassifier and TreeEnsembleRegressor list branches and leaves together, by tree and node number.
static Forest read_listed_forest(const Op *op, const char *prefix, int64_t targets) {
  const OnnxAttribute *modes = attr_any(op, "nodes_modes");
  REQUIRE(modes && modes->strings, "attribute 'nodes_modes' must hold strings");
  int count = modes->count, branches = 0, leaves = 0;
  const double *trees = column_of(op, "nodes_treeids", count, 0), *nodes = column_of(op, "nodes_nodeids", count, 0);
  const double *yes = column_of(op, "nodes_truenodeids", count, 0), *no = column_of(op, "nodes_falsenodeids", count, 0);
  const double *features = column_of(op, "nodes_featureids", count, 0);
  Reals splits = precise_numbers(op, "nodes_values"), missing = attr_floats(op, "nodes_missing_value_tracks_true");
  REQUIRE(splits.count == count, "attribute 'nodes_values' must have %d elements, but has %d", count, splits.count);
  Forest forest = {0};
  bool *is_leaf = NEW(op->arena, bool, count);
  for (int i = 0; i < count; i++)
    forest.leaf_count += is_leaf[i] = !strcmp((const char *)modes->strings[i].data, "LEAF");
  forest.node_count = count - forest.leaf_count;
  Table places = {0}, seen_trees = {0};
  LIST(double) roots = {0};
  double *own = NEW(op->arena, double, count);
  for (int i = 0; i < count; i++) {
    own[i] = is_leaf[i] ? forest.node_count + leaves++ : branches++;
    table_put(op->arena, &places, (double[]){trees[i], nodes[i]}, 2 * sizeof(double), &own[i]);
    if (table_get(&seen_trees, &trees[i], sizeof(double))) continue;
    table_put(op->arena, &seen_trees, &trees[i], sizeof(double), &own[i]);
    LIST_PUSH(op->arena, &roots, own[i]);
  }
  for (int i = 0; i < count; i++) {
    if (is_leaf[i]) continue;
    REQUIRE(features[i] >= 0 && features[i] < INT32_MAX, "attribute 'nodes_featureids' cannot hold %g", features[i]);
    add_branch(op->arena, &forest,
               (Branch){test_named((const char *)modes->strings[i].data), features[i], splits.at[i],
                        place_of(&places, trees[i], yes[i]), place_of(&places, trees[i], no[i]),
                        i < missing.count && missing.at[i]});
  }
  add_leaves(op->arena, &forest);
  forest.roots = (Reals){roots.count, roots.items};
  forest.votes = read_listed_votes(op, &forest, &places, prefix, targets);
  return forest;
}

// The most steps from a root to a leaf, found level by level.
static int forest_depth(Arena *arena, const Forest *forest) {
  Reals roots = forest->roots;
  int count = forest->features.count, *level = NEW(arena, int, count), *next = NEW(arena, int, count);
  int *reached_at = NEW(arena, int, count), width = MIN(roots.count, count), depth = 0;
  for (int i = 0; i < width; i++) level[i] = (int)roots.at[i];
  for (; width; depth++) {
    REQUIRE(depth < count, "a tree has a cycle");
    int next_width = 0;
    for (int i = 0; i < width * RELATION_COUNT; i++) {
      int place = (int)forest->successors.items[level[i / RELATION_COUNT] * RELATION_COUNT + i % RELATION_COUNT];
      bool is_leaf = place >= forest->node_count && place < forest->node_count + forest->leaf_count;
      if (is_leaf || reached_at[place] > depth) continue;
      reached_at[place] = depth + 1;
      next[next_width++] = place;
    }
    for (width = 0; width < next_width; width++) level[width] = next[width];
  }
  return depth;
}

// Walks all trees for all rows at once, and returns the leaves reached: [rows, trees].
static Node *find_leaves(const Op *op, const Forest *forest, Node *x) {
  Graph *graph = op->graph;
  Reals roots = forest->roots;
  Node *places = table_of(graph, DT_I32, roots.count, roots.at);
  places = g_broadcast(places, SHAPE(node_dim(x, 0), dim_const(roots.count)));
  Node *features = table_of(graph, DT_I32, forest->features.count, forest->features.items);
  Node *splits = table_of(graph, x->type, forest->splits.count, forest->splits.items);
  Node *successors = table_of(graph, DT_I32, forest->successors.count, forest->successors.items);
  for (int steps = forest_depth(op->arena, forest); steps; steps--) {
    Node *value = take_along(x, 1, take(features, 0, places)), *split = take(splits, 0, places);
    Node *relation = g_cast(g_binary(MAP_LE, split, value), DT_I32), *missing = number_like(places, MISSING);
    relation = g_add(relation, g_cast(g_binary(MAP_LT, split, value), DT_I32));
    relation = g_select(is_nan(value), missing, relation);
    places = take(successors, 0, g_add(g_with_number(MAP_MUL, places, RELATION_COUNT), relation));
  }
  return g_with_number(MAP_SUB, places, forest->node_count);
}

static const MapOp COMBINE[AGGREGATE_COUNT] = {MAP_ADD, MAP_ADD, MAP_MIN, MAP_MAX};

static double combined(MapOp op, double a, double b) {
  return op == MAP_ADD ? a + b : op == MAP_MIN ? fmin(a, b) : fmax(a, b);
}

// What each tree gives each target: [rows, targets, trees]. A boosted tree has one vote in a leaf, and a random forest
// one for every class, so only the second gets a dense table.
static Node *votes_of(const Op *op, const Forest *forest, Node *leaves, int64_t targets, MapOp combine, Node *nothing) {
  const Votes *votes = &forest->votes;
  double *ids = NEW(op->arena, double, forest->leaf_count);
  for (int leaf = 0; leaf < forest->leaf_count; leaf++) ids[leaf] = -1;
  bool is_dense = false;
  for (int i = 0; i < votes->count; i++) {
    int leaf = votes->leaves ? (int)votes->leaves[i] : i;
    if (leaf < 0) continue;
    is_dense |= ids[leaf] >= 0 && ids[leaf] != votes->targets[i];
    ids[leaf] = votes->targets[i];
  }
  int64_t width = is_dense ? targets : 1;
  REQUIRE(width <= INT32_MAX / MAX(forest->leaf_count, 1), "%d leaves of %lld targets are too many", forest->leaf_count,
          (long long)targets);
  int count = (int)width * forest->leaf_count;
  double *weights = NEW(op->arena, double, count);
  for (int i = 0; i < count; i++) weights[i] = map_op_identity(combine, DT_F64).real;
  for (int i = 0; i < votes->count; i++) {
    int leaf = votes->leaves ? (int)votes->leaves[i] : i;
    if (leaf < 0) continue;
    double *weight = &weights[leaf * width + (is_dense ? (int)votes->targets[i] : 0)];
    *weight = combined(combine, *weight, votes->weights[i]);
  }
  Node *table = table_of(op->graph, nothing->type, count, weights);
  if (is_dense)
    return g_move_axis(take(g_reshape(table, SHAPE(dim_const(forest->leaf_count), dim_const(width))), 0, leaves), 2, 1);
  leaves = insert_axis(leaves, 1);
  Node *target = take(table_of(op->graph, DT_I64, forest->leaf_count, ids), 0, leaves);
  return g_select(g_binary(MAP_EQ, target, positions(op->graph, dim_const(targets), 1, 3)), take(table, 0, leaves),
                  nothing);
}

static Node *forest_scores(const Op *op, const Forest *forest, Node *x, int64_t targets, Aggregate aggregate) {
  REQUIRE(targets > 0 && targets < INT32_MAX, "there cannot be %lld targets", (long long)targets);
  MapOp combine = COMBINE[aggregate];
  Node *nothing = g_literal(op->graph, x->type, (Shape){0}, map_op_identity(combine, x->type));
  Node *votes = votes_of(op, forest, find_leaves(op, forest, x), targets, combine, nothing);
  Node *scores = drop_axes(g_reduce(combine, votes, 1U << 2), 1U << 2);
  if (aggregate == AGGREGATE_MEAN) scores = g_with_number(MAP_DIV, scores, forest->roots.count);
  return g_select(g_binary(MAP_EQ, scores, nothing), number_like(x, 0), scores);
}

void lower_tree_ensemble(Op *op) {
  int64_t targets = attr_required_int(op, "n_targets");
  Aggregate aggregate = (Aggregate)attr_int(op, "aggregate_function", AGGREGATE_SUM);
  Forest forest = read_forest(op, targets);
  Node *scores = forest_scores(op, &forest, widened(in_ranked(op, 0, 2)), targets, aggregate);
  out(op, 0, g_cast(post_transform((PostTransform)attr_int(op, "post_transform", POST_NONE), scores), in(op, 0)->type));
}

static Node *listed_forest_input(Op *op) { return feature_rows(op, in(op, 0)->type == DT_F64 ? DT_F64 : DT_F32); }

static Node *plus_base_values(const Op *op, Node *scores) {
  Reals base = precise_numbers(op, "base_values");
  return base.count ? g_add(scores, table_of(op->graph, scores->type, base.count, base.at)) : scores;
}

void lower_tree_regressor(Op *op) {
  static const Aggregate BY_CHOICE[] = {AGGREGATE_SUM, AGGREGATE_MEAN, AGGREGATE_MIN, AGGREGATE_MAX};
  int64_t targets = attr_int(op, "n_targets", 1);
  Forest forest = read_listed_forest(op, "target", targets);
  Node *scores =
      forest_scores(op, &forest, listed_forest_input(op), targets, BY_CHOICE[attr_choice(op, "aggregate_function")]);
  out(op, 0,
      g_cast(post_transform((PostTransform)attr_choice(op, "post_transform"), plus_base_values(op, scores)), DT_F32));
}

// Exporters write a classifier of two classes with votes for one only, which score the second class. The score is a
// probability if no weight is negative and it needs no transform, and otherwise a margin.
void lower_tree_classifier(Op *op) {
  int classes = class_count(op, "classlabels_int64s");
  PostTransform transform = (PostTransform)attr_choice(op, "post_transform");
  Forest forest = read_listed_forest(op, "class", classes);
  bool has_one_score = classes == 2 && forest.votes.count, is_probability = transform == POST_NONE;
  for (int i = 0; i < forest.votes.count; i++) {
    has_one_score &= forest.votes.targets[i] == forest.votes.targets[0];
    is_probability &= forest.votes.weights[i] >= 0;
  }
  Node *scores = plus_base_values(op, forest_scores(op, &forest, listed_forest_input(op), classes, AGGREGATE_SUM));
  if (has_one_score) scores = g_slice(scores, 1, dim_const((int64_t)forest.votes.targets[0]), dim_const(1), 1);
  Node *chosen = has_one_score ? g_binary(MAP_LT, number_like(scores, is_probability ? 0.5 : 0), scores)
                               : arg_extreme(MAP_MAX, scores, 1, false);
  out_labels(op, "classlabels_int64s", chosen);
  out(op, 1,
      g_cast(has_one_score ? two_class_scores(transform, scores, is_probability) : post_transform(transform, scores),
             DT_F32));
}
