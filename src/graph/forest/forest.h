// Ensembles of decision trees: the primitive that the CPU walks, and its decomposition into gathers for GPUs.
#ifndef TERCEL_GRAPH_FOREST_H
#define TERCEL_GRAPH_FOREST_H

#include "graph/graph.h"

// How a feature relates to a split: (feature <= split) + 2 * (feature >= split).
typedef enum Relation { RELATION_MISSING, RELATION_BELOW, RELATION_ABOVE, RELATION_EQUAL, RELATION_COUNT } Relation;

enum { MAX_FEATURES = 1 << 27 };

// A place is a branch's number, or ~n for leaf n. A leaf leads to itself.
typedef struct ForestPlace {
  float split;
  uint32_t test;   // the feature's number << RELATION_COUNT, and a bit for each relation that passes
  int32_t next[2]; // where a row goes that fails, and one that passes
} ForestPlace;

static inline uint32_t place_feature(const ForestPlace *place) { return place->test >> RELATION_COUNT; }
static inline int32_t place_after(const ForestPlace *place, unsigned relation) {
  return place->next[place->test >> relation & 1];
}

typedef struct Vote {
  double weight;
  int target;
} Vote;

typedef struct Forest {
  int branch_count, leaf_count, tree_count, target_count;
  int depth;                 // the most steps from a root to a leaf
  const ForestPlace *places; // from -leaf_count on
  const double *wide_splits; // for float64 features, likewise; otherwise NULL
  const int32_t *roots;
  const Vote *votes;
  const int *first_vote; // for each leaf, and then the number of votes
  MapOp combine;         // MAP_ADD, MAP_MIN or MAP_MAX
  bool sums_shares;      // the scores are probabilities, so equal votes must tie and tiny ones do not matter
} Forest;

// From x[rows, features] to [rows, targets], in float32 or float64: the combined votes of the leaves that each row
// reaches, or the identity of `combine`. The forest must lie in the graph's arena.
Node *g_forest(Node *x, const Forest *forest);
Node *forest_decompose(Node *x, const Forest *forest);
int forest_find_depth(Arena *scratch, const Forest *forest); // fails on a cycle

static inline double forest_combine(MapOp op, double a, double b) {
  return op == MAP_ADD ? a + b : (op == MAP_MIN ? b < a : b > a) ? b : a;
}

#endif
