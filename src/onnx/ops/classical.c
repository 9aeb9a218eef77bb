// Operators of ai.onnx.ml: feature preparation and tree ensembles.
#include <math.h>

#include "onnx/ops/integers.h"
#include "onnx/ops/parts.h"

static void lower_array_feature_extractor(Op *op) {
  Node *x = in(op, 0)->shape.rank == 1 ? insert_axis(in(op, 0), 0) : in(op, 0);
  out(op, 0, take(x, checked_axis(-1, x->shape.rank), flattened(in(op, 1))));
}

static void lower_binarizer(Op *op) {
  Node *x = in(op, 0);
  double threshold = attr_float(op, "threshold", 0);
  Node *is_above =
      dtype_is_float(x->type) ? g_binary(MAP_LT, number_like(x, threshold), x) : integer_is_above(x, threshold);
  out(op, 0, g_cast(is_above, x->type));
}

static Node *attribute_vector(const Op *op, const char *name, double fallback) {
  Reals values = attr_floats(op, name);
  if (!values.count) return g_number(op->graph, DT_F32, fallback);
  return constant_of_reals(op->graph, DT_F32, SHAPE(dim_const(values.count)), values.at);
}

static void lower_scaler(Op *op) {
  Node *x = g_cast(in(op, 0), DT_F32), *centered = g_sub(x, attribute_vector(op, "offset", 0));
  out(op, 0, g_mul(centered, attribute_vector(op, "scale", 1)));
}

static void lower_normalizer(Op *op) {
  Node *x = g_cast(in(op, 0), DT_F32);
  int order = attr_choice(op, "norm");
  unsigned axes = 1U << checked_axis(-1, x->shape.rank);
  Node *norm = order ? p_norm(x, axes, order) : g_reduce(MAP_MAX, x, axes), *scaled = g_div(x, norm);
  out(op, 0, g_select(g_with_number(MAP_EQ, norm, 0), x, scaled));
}

typedef enum Test { TEST_LE, TEST_LT, TEST_GE, TEST_GT, TEST_EQ, TEST_NE, TEST_MEMBER, TEST_COUNT } Test;
typedef enum Aggregate { AGGREGATE_MEAN, AGGREGATE_SUM, AGGREGATE_MIN, AGGREGATE_MAX, AGGREGATE_COUNT } Aggregate;
// How a feature relates to a split. A place in a tree has a successor for each.
typedef enum Relation { BELOW, EQUAL, ABOVE, MISSING, RELATION_COUNT } Relation;

// Places are the inner nodes, then the leaves, which lead to themselves, then one for each further member of a set.
typedef struct Forest {
  int node_count, leaf_count;
  LIST(double) features, splits, successors;
} Forest;

static Reals numbers_of(const Op *op, const char *name) {
  const OnnxAttribute *attribute = attr_any(op, name);
  const OnnxTensor *tensor = attribute ? attribute->tensor : NULL;
  if (!tensor) return attr_floats(op, name);
  REQUIRE((dtype_is_float(tensor->type) || tensor->type == DT_U8) && tensor->count <= INT32_MAX,
          "attribute '%s' cannot be this tensor of %s", name, dtype_name(tensor->type));
  double *values = NEW(op->arena, double, tensor->count);
  for (int64_t i = 0; i < tensor->count; i++) {
    Scalar value = scalar_load(tensor->type, tensor->data.data, i);
    values[i] = map_op_apply(MAP_CAST, DT_F64, tensor->type, &value).real;
  }
  return (Reals){(int)tensor->count, values};
}

// Each is a whole number below `end`, unless that is 0.
static const double *column_of(const Op *op, const char *name, int count, double end) {
  Reals values = numbers_of(op, name);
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
  Reals members = numbers_of(op, "membership_values");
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

static Forest read_forest(const Op *op) {
  static const bool PASSES[TEST_COUNT][MISSING] = {{1, 1, 0}, {1, 0, 0}, {0, 1, 1}, {0, 0, 1},
                                                   {0, 1, 0}, {1, 0, 1}, {0, 1, 0}};
  Forest forest = {.node_count = numbers_of(op, "nodes_modes").count,
                   .leaf_count = numbers_of(op, "leaf_weights").count};
  int count = forest.node_count;
  const double *tests = column_of(op, "nodes_modes", count, TEST_COUNT),
               *splits = column_of(op, "nodes_splits", count, 0);
  const double *features = column_of(op, "nodes_featureids", count, INT32_MAX);
  const double *yes = branches_of(op, &forest, "nodes_truenodeids", "nodes_trueleafs");
  const double *no = branches_of(op, &forest, "nodes_falsenodeids", "nodes_falseleafs");
  Ints missing_passes = attr_ints(op, "nodes_missing_value_tracks_true");
  for (int i = 0; i < count; i++) {
    double successors[RELATION_COUNT];
    for (int r = BELOW; r <= ABOVE; r++) successors[r] = PASSES[(int)tests[i]][r] ? yes[i] : no[i];
    successors[MISSING] = tests[i] == TEST_NE || (i < missing_passes.count && missing_passes.at[i]) ? yes[i] : no[i];
    add_place(op->arena, &forest, features[i], splits[i], successors);
  }
  for (int i = 0; i < forest.leaf_count; i++) {
    double self = count + i;
    add_place(op->arena, &forest, 0, 0, (double[]){self, self, self, self});
  }
  chain_members(op, &forest, tests);
  return forest;
}

// The most steps from a root to a leaf, found level by level.
static int forest_depth(Arena *arena, const Forest *forest, Reals roots) {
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

static Node *table_of(Graph *graph, DType type, int count, const double *values) {
  return constant_of_reals(graph, type, SHAPE(dim_const(count)), values);
}

// Walks all trees for all rows at once, and returns the leaves reached: [rows, trees].
static Node *find_leaves(const Op *op, const Forest *forest, Node *x) {
  Graph *graph = op->graph;
  Reals roots = attr_floats(op, "tree_roots");
  REQUIRE(roots.count && roots.count <= forest->node_count, "attribute 'tree_roots' does not fit the nodes");
  Node *places = table_of(graph, DT_I32, roots.count, column_of(op, "tree_roots", roots.count, forest->node_count));
  places = g_broadcast(places, SHAPE(node_dim(x, 0), dim_const(roots.count)));
  Node *features = table_of(graph, DT_I32, forest->features.count, forest->features.items);
  Node *splits = table_of(graph, x->type, forest->splits.count, forest->splits.items);
  Node *successors = table_of(graph, DT_I32, forest->successors.count, forest->successors.items);
  for (int steps = forest_depth(op->arena, forest, roots); steps; steps--) {
    Node *value = take_along(x, 1, take(features, 0, places)), *split = take(splits, 0, places);
    Node *relation = g_cast(g_binary(MAP_LE, split, value), DT_I32), *missing = number_like(places, MISSING);
    relation = g_add(relation, g_cast(g_binary(MAP_LT, split, value), DT_I32));
    relation = g_select(is_nan(value), missing, relation);
    places = take(successors, 0, g_add(g_with_number(MAP_MUL, places, RELATION_COUNT), relation));
  }
  return g_with_number(MAP_SUB, places, forest->node_count);
}

static Node *transformed_scores(const Op *op, Node *scores) {
  enum { NONE, SOFTMAX, LOGISTIC };
  int64_t transform = attr_int(op, "post_transform", NONE);
  return transform == SOFTMAX ? g_softmax(scores, 1) : transform == LOGISTIC ? g_unary(MAP_SIGMOID, scores) : scores;
}

static void lower_tree_ensemble(Op *op) {
  static const MapOp COMBINE[AGGREGATE_COUNT] = {MAP_ADD, MAP_ADD, MAP_MIN, MAP_MAX};
  Node *x = widened(in_ranked(op, 0, 2));
  int64_t targets = attr_required_int(op, "n_targets"), aggregate = attr_int(op, "aggregate_function", AGGREGATE_SUM);
  REQUIRE(aggregate >= 0 && aggregate < AGGREGATE_COUNT, "attribute 'aggregate_function' cannot be %lld",
          (long long)aggregate);
  Forest forest = read_forest(op);
  Node *leaves = insert_axis(find_leaves(op, &forest, x), 1);
  Node *ids = table_of(op->graph, DT_I64, forest.leaf_count,
                       column_of(op, "leaf_targetids", forest.leaf_count, (double)targets));
  Node *weights = take(table_of(op->graph, x->type, forest.leaf_count, numbers_of(op, "leaf_weights").at), 0, leaves);
  ids = take(ids, 0, leaves);
  Node *is_target = g_binary(MAP_EQ, ids, positions(op->graph, dim_const(targets), 1, 3));
  Node *nothing = g_literal(op->graph, x->type, (Shape){0}, map_op_identity(COMBINE[aggregate], x->type));
  Node *scores = drop_axes(g_reduce(COMBINE[aggregate], g_select(is_target, weights, nothing), 1U << 2), 1U << 2);
  if (aggregate == AGGREGATE_MEAN) scores = g_div(scores, dim_as(op->graph, node_dim(leaves, 2), x->type));
  Node *zero = number_like(x, 0);
  scores = g_select(g_binary(MAP_EQ, scores, nothing), zero, scores);
  out(op, 0, g_cast(transformed_scores(op, scores), in(op, 0)->type));
}

const Operator classical_operators[] = {
    {"ArrayFeatureExtractor", ML_DOMAIN, 1, 1, lower_array_feature_extractor, 0, "X Y -> Z"},
    {"Binarizer", ML_DOMAIN, 1, 1, lower_binarizer, 0, "X -> Y : threshold"},
    {"Normalizer", ML_DOMAIN, 1, 1, lower_normalizer, 0, "X -> Y : norm=MAX|L1|L2"},
    {"Scaler", ML_DOMAIN, 1, 1, lower_scaler, 0, "X -> Y : offset scale"},
    {"TreeEnsemble", ML_DOMAIN, 5, 5, lower_tree_ensemble, 0,
     "X -> Y : aggregate_function=0|1|2|3 leaf_targetids leaf_weights membership_values n_targets "
     "nodes_falseleafs nodes_falsenodeids nodes_featureids ~nodes_hitrates nodes_missing_value_tracks_true "
     "nodes_modes nodes_splits nodes_trueleafs nodes_truenodeids post_transform=0|1|2 tree_roots"},
    {0},
};
