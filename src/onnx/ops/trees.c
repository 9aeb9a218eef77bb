// Reads the tree ensembles of ai.onnx.ml, in their two forms, into the primitive of graph/forest/forest.h.
#include <math.h>
#include <string.h>

#include "base/table.h"
#include "graph/forest/forest.h"
#include "onnx/ops/classical.h"

typedef enum Test { TEST_LE, TEST_LT, TEST_GE, TEST_GT, TEST_EQ, TEST_NE, TEST_MEMBER, TEST_COUNT } Test;
typedef enum Aggregate { AGGREGATE_MEAN, AGGREGATE_SUM, AGGREGATE_MIN, AGGREGATE_MAX, AGGREGATE_COUNT } Aggregate;

// Each adds a weight to a target when a row reaches a leaf.
typedef struct Votes {
  int count;
  const double *leaves; // NULL: vote i is that of leaf i. Negative for a branch, which never votes.
  const double *targets, *weights;
} Votes;

typedef struct Branch {
  Test test;
  double feature, split, yes, no; // the last two are places, as graph/forest/forest.h numbers them
  bool missing_passes;
} Branch;

// An ensemble as the attributes give it, in an arena that lasts only while it is read.
typedef struct Ensemble {
  int leaf_count;
  LIST(Branch) branches;
  Reals roots;
  Votes votes;
} Ensemble;

// Each is a whole number below `end`, unless that is 0.
static const double *column_of(const Op *op, const char *name, int count, double end) {
  Reals values = attr_numbers(op, name);
  REQUIRE(values.count == count, "attribute '%s' must have %d elements, but has %d", name, count, values.count);
  for (int i = 0; end && i < count; i++)
    REQUIRE(values.at[i] >= 0 && values.at[i] < end, "attribute '%s' cannot hold %g", name, values.at[i]);
  return values.at;
}

static const double *successors_of(const Op *op, int count, int leaf_count, const char *ids_name,
                                   const char *leaves_name) {
  const double *ids = column_of(op, ids_name, count, INT32_MAX), *is_leaf = column_of(op, leaves_name, count, 2);
  double *places = NEW(op->arena, double, count);
  for (int i = 0; i < count; i++) {
    REQUIRE(ids[i] < (is_leaf[i] ? leaf_count : count), "attribute '%s' cannot hold %g", ids_name, ids[i]);
    places[i] = is_leaf[i] ? ~(int)ids[i] : ids[i];
  }
  return places;
}

// Leads each test of membership into a chain of tests of equality. NaN ends each set.
static void chain_members(const Op *op, Ensemble *ensemble) {
  Reals members = attr_numbers(op, "membership_values");
  for (int node = 0, next = 0, count = ensemble->branches.count; node < count; node++) {
    Branch own = ensemble->branches.items[node];
    if (own.test != TEST_MEMBER) continue;
    double rest = own.no;
    for (; next < members.count && !isnan(members.at[next]); next++) {
      LIST_PUSH(op->arena, &ensemble->branches, (Branch){TEST_EQ, own.feature, members.at[next], own.yes, rest, false});
      rest = ensemble->branches.count - 1;
    }
    next++;
    ensemble->branches.items[node] =
        (Branch){TEST_MEMBER, own.feature, 0, rest, own.missing_passes ? own.yes : own.no, false};
  }
}

static Ensemble read_ensemble(const Op *op, int64_t targets) {
  int count = attr_numbers(op, "nodes_modes").count, leaves = attr_numbers(op, "leaf_weights").count;
  Ensemble ensemble = {.leaf_count = leaves};
  const double *tests = column_of(op, "nodes_modes", count, TEST_COUNT),
               *splits = column_of(op, "nodes_splits", count, 0);
  const double *features = column_of(op, "nodes_featureids", count, MAX_FEATURES);
  const double *yes = successors_of(op, count, leaves, "nodes_truenodeids", "nodes_trueleafs");
  const double *no = successors_of(op, count, leaves, "nodes_falsenodeids", "nodes_falseleafs");
  Ints missing_passes = attr_ints(op, "nodes_missing_value_tracks_true");
  for (int i = 0; i < count; i++)
    LIST_PUSH(op->arena, &ensemble.branches,
              (Branch){(Test)tests[i], features[i], splits[i], yes[i], no[i],
                       i < missing_passes.count && missing_passes.at[i]});
  chain_members(op, &ensemble);
  ensemble.roots = attr_floats(op, "tree_roots");
  REQUIRE(ensemble.roots.count && ensemble.roots.count <= count, "attribute 'tree_roots' does not fit the nodes");
  column_of(op, "tree_roots", ensemble.roots.count, count);
  ensemble.votes = (Votes){leaves, NULL, column_of(op, "leaf_targetids", leaves, (double)targets),
                           attr_numbers(op, "leaf_weights").at};
  return ensemble;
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
static Votes read_listed_votes(const Op *op, const Table *places, const char *prefix, int64_t targets) {
  Reals weights = precise_numbers(op, arena_printf(op->arena, "%s_weights", prefix));
  int count = weights.count;
  const double *trees = column_of(op, arena_printf(op->arena, "%s_treeids", prefix), count, 0);
  const double *nodes = column_of(op, arena_printf(op->arena, "%s_nodeids", prefix), count, 0);
  double *leaves = NEW(op->arena, double, count);
  for (int i = 0; i < count; i++) leaves[i] = ~(int)place_of(places, trees[i], nodes[i]);
  return (Votes){count, leaves, column_of(op, arena_printf(op->arena, "%s_ids", prefix), count, (double)targets),
                 weights.at};
}

// TreeEnsembleClassifier and TreeEnsembleRegressor list branches and leaves together, by tree and node number.
static Ensemble read_listed_ensemble(const Op *op, const char *prefix, int64_t targets) {
  const OnnxAttribute *modes = attr_any(op, "nodes_modes");
  REQUIRE(modes && modes->strings, "attribute 'nodes_modes' must hold strings");
  int count = modes->count, branches = 0;
  const double *trees = column_of(op, "nodes_treeids", count, 0), *nodes = column_of(op, "nodes_nodeids", count, 0);
  const double *yes = column_of(op, "nodes_truenodeids", count, 0), *no = column_of(op, "nodes_falsenodeids", count, 0);
  const double *features = column_of(op, "nodes_featureids", count, 0);
  Reals splits = precise_numbers(op, "nodes_values"), missing = attr_floats(op, "nodes_missing_value_tracks_true");
  REQUIRE(splits.count == count, "attribute 'nodes_values' must have %d elements, but has %d", count, splits.count);
  Ensemble ensemble = {0};
  Table places = {0}, seen_trees = {0};
  LIST(double) roots = {0};
  double *own = NEW(op->arena, double, count);
  for (int i = 0; i < count; i++) {
    own[i] = !strcmp((const char *)modes->strings[i].data, "LEAF") ? ~ensemble.leaf_count++ : branches++;
    table_put(op->arena, &places, (double[]){trees[i], nodes[i]}, 2 * sizeof(double), &own[i]);
    if ((i && trees[i] == trees[i - 1]) || table_get(&seen_trees, &trees[i], sizeof(double))) continue;
    table_put(op->arena, &seen_trees, &trees[i], sizeof(double), &own[i]);
    LIST_PUSH(op->arena, &roots, own[i]);
  }
  for (int i = 0; i < count; i++) {
    if (own[i] < 0) continue;
    REQUIRE(features[i] >= 0 && features[i] < MAX_FEATURES, "attribute 'nodes_featureids' cannot hold %g", features[i]);
    LIST_PUSH(op->arena, &ensemble.branches,
              (Branch){test_named((const char *)modes->strings[i].data), features[i], splits.at[i],
                       place_of(&places, trees[i], yes[i]), place_of(&places, trees[i], no[i]),
                       i < missing.count && missing.at[i]});
  }
  ensemble.roots = (Reals){roots.count, roots.items};
  ensemble.votes = read_listed_votes(op, &places, prefix, targets);
  return ensemble;
}

static void pack_places(Arena *arena, Forest *forest, const Ensemble *ensemble, DType type) {
  enum { BELOW = 1 << RELATION_BELOW, EQUAL = 1 << RELATION_EQUAL, ABOVE = 1 << RELATION_ABOVE };
  enum { MISSING = 1 << RELATION_MISSING };
  // A test of membership only parts the missing values from those that go on to its chain.
  static const uint32_t PASSES[TEST_COUNT] = {
      BELOW | EQUAL, BELOW, ABOVE | EQUAL, ABOVE, EQUAL, BELOW | ABOVE | MISSING, BELOW | EQUAL | ABOVE};
  int leaves = forest->leaf_count;
  ForestPlace *places = NEW(arena, ForestPlace, (int64_t)leaves + forest->branch_count) + leaves;
  double *wide_splits = type == DT_F64 ? NEW(arena, double, (int64_t)leaves + forest->branch_count) + leaves : NULL;
  for (int i = -leaves; i < 0; i++) places[i].next[0] = places[i].next[1] = i;
  for (int i = 0; i < forest->branch_count; i++) {
    const Branch *branch = &ensemble->branches.items[i];
    uint32_t passes = PASSES[branch->test] | (branch->missing_passes ? MISSING : 0);
    places[i] = (ForestPlace){(float)branch->split,
                              (uint32_t)branch->feature << RELATION_COUNT | passes,
                              {(int32_t)branch->no, (int32_t)branch->yes}};
    if (wide_splits) wide_splits[i] = branch->split;
  }
  forest->places = places;
  forest->wide_splits = wide_splits;
}

// Sorts the votes by leaf. A sum leaves out the zeros, of which a random forest has one for most classes.
static void pack_votes(Arena *arena, Forest *forest, const Votes *given) {
  int *ends = NEW(arena, int, forest->leaf_count + 2);
  Vote *votes = NULL;
  for (int pass = 0; pass < 2; pass++) {
    for (int i = 0; i < given->count; i++) {
      int leaf = given->leaves ? (int)given->leaves[i] : i;
      if (leaf < 0 || (forest->combine == MAP_ADD && given->weights[i] == 0)) continue;
      if (votes)
        votes[ends[leaf + 1]++] = (Vote){given->weights[i], (int)given->targets[i]};
      else
        ends[leaf + 2]++;
    }
    if (votes) break;
    for (int leaf = 0; leaf < forest->leaf_count; leaf++) ends[leaf + 2] += ends[leaf + 1];
    votes = NEW(arena, Vote, ends[forest->leaf_count + 1]);
  }
  forest->votes = votes;
  forest->first_vote = ends;
}

typedef struct ForestReading {
  const Op *op;
  const char *prefix; // "class" or "target" in the listed form, and otherwise NULL
  int64_t targets;
  Aggregate aggregate;
  DType type;
  bool may_give_shares;
  // The results:
  Forest *forest;
  int sole_target; // the one that all votes go to, or -1
  bool has_negative_weight;
} ForestReading;

// Whether each tree has an equal share of a probability to give, as in a random forest.
static bool gives_shares(const Forest *forest) {
  const double most = 1.001 / forest->tree_count;
  for (int leaf = 0; leaf < forest->leaf_count; leaf++) {
    double share = 0;
    for (int i = forest->first_vote[leaf]; i < forest->first_vote[leaf + 1]; i++) share += forest->votes[i].weight;
    if (share > most) return false;
  }
  return forest->tree_count > 2;
}

static void read_forest(Arena *scratch, void *context) {
  static const MapOp COMBINE[AGGREGATE_COUNT] = {MAP_ADD, MAP_ADD, MAP_MIN, MAP_MAX};
  ForestReading *reading = context;
  Op op = *reading->op;
  op.arena = scratch;
  Ensemble ensemble = reading->prefix ? read_listed_ensemble(&op, reading->prefix, reading->targets)
                                      : read_ensemble(&op, reading->targets);
  Arena *arena = op.graph->arena;
  int32_t *roots = NEW(arena, int32_t, ensemble.roots.count);
  for (int i = 0; i < ensemble.roots.count; i++) roots[i] = (int32_t)ensemble.roots.at[i];
  Forest *forest = reading->forest = NEW(arena, Forest, 1);
  *forest = (Forest){.branch_count = ensemble.branches.count,
                     .leaf_count = ensemble.leaf_count,
                     .tree_count = ensemble.roots.count,
                     .target_count = (int)reading->targets,
                     .roots = roots,
                     .combine = COMBINE[reading->aggregate]};
  REQUIRE(forest->tree_count, "there are no trees");
  pack_places(arena, forest, &ensemble, reading->type);
  pack_votes(arena, forest, &ensemble.votes);
  forest->depth = forest_find_depth(scratch, forest);
  const Votes *votes = &ensemble.votes;
  reading->sole_target = votes->count ? (int)votes->targets[0] : -1;
  for (int i = 0; i < votes->count; i++) {
    if (votes->targets[i] != votes->targets[0]) reading->sole_target = -1;
    reading->has_negative_weight |= !(votes->weights[i] >= 0);
  }
  forest->sums_shares = reading->may_give_shares && !reading->has_negative_weight && gives_shares(forest);
}

// A target without a vote scores 0.
static Node *forest_scores(ForestReading *reading, Node *x) {
  REQUIRE(reading->targets > 0 && reading->targets < INT32_MAX, "there cannot be %lld targets",
          (long long)reading->targets);
  reading->type = x->type;
  with_scratch_arena(read_forest, reading);
  const Forest *forest = reading->forest;
  Node *scores = g_forest(x, forest);
  if (reading->aggregate == AGGREGATE_MEAN) return g_with_number(MAP_DIV, scores, forest->tree_count);
  if (reading->aggregate == AGGREGATE_SUM) return scores;
  Node *nothing = g_literal(x->graph, x->type, (Shape){0}, map_op_identity(forest->combine, x->type));
  return g_select(g_binary(MAP_EQ, scores, nothing), number_like(x, 0), scores);
}

void lower_tree_ensemble(Op *op) {
  ForestReading reading = {.op = op,
                           .targets = attr_required_int(op, "n_targets"),
                           .aggregate = (Aggregate)attr_int(op, "aggregate_function", AGGREGATE_SUM)};
  Node *scores = forest_scores(&reading, widened(in_ranked(op, 0, 2)));
  out(op, 0, g_cast(post_transform((PostTransform)attr_int(op, "post_transform", POST_NONE), scores), in(op, 0)->type));
}

static Node *listed_forest_input(Op *op) { return feature_rows(op, in(op, 0)->type == DT_F64 ? DT_F64 : DT_F32); }

static Node *plus_base_values(const Op *op, Node *scores) {
  Reals base = precise_numbers(op, "base_values");
  return base.count ? g_add(scores, table_of(op->graph, scores->type, base.count, base.at)) : scores;
}

void lower_tree_regressor(Op *op) {
  static const Aggregate BY_CHOICE[] = {AGGREGATE_SUM, AGGREGATE_MEAN, AGGREGATE_MIN, AGGREGATE_MAX};
  ForestReading reading = {.op = op,
                           .prefix = "target",
                           .targets = attr_int(op, "n_targets", 1),
                           .aggregate = BY_CHOICE[attr_choice(op, "aggregate_function")]};
  Node *scores = forest_scores(&reading, listed_forest_input(op));
  out(op, 0,
      g_cast(post_transform((PostTransform)attr_choice(op, "post_transform"), plus_base_values(op, scores)), DT_F32));
}

// Exporters write a classifier of two classes with votes for one only, which score the second class. The score is a
// probability if no weight is negative and it needs no transform, and otherwise a margin.
void lower_tree_classifier(Op *op) {
  int classes = class_count(op, "classlabels_int64s");
  PostTransform transform = (PostTransform)attr_choice(op, "post_transform");
  ForestReading reading = {.op = op, .prefix = "class", .targets = classes, .aggregate = AGGREGATE_SUM};
  reading.may_give_shares = transform == POST_NONE && in(op, 0)->type != DT_F64;
  Node *scores = plus_base_values(op, forest_scores(&reading, listed_forest_input(op)));
  bool has_one_score = classes == 2 && reading.sole_target >= 0;
  bool is_probability = transform == POST_NONE && !reading.has_negative_weight;
  if (has_one_score) scores = g_slice(scores, 1, dim_const(reading.sole_target), dim_const(1), 1);
  Node *chosen = has_one_score ? g_binary(MAP_LT, number_like(scores, is_probability ? 0.5 : 0), scores)
                               : arg_extreme(op, MAP_MAX, scores, 1, false);
  out_labels(op, "classlabels_int64s", chosen);
  out(op, 1,
      g_cast(has_one_score ? two_class_scores(transform, scores, is_probability) : post_transform(transform, scores),
             DT_F32));
}
