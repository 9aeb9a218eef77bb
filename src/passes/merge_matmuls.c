// Merges matmuls or convs that multiply one input by different weights, such as the Q, K and V projections, into one
// wider GEMM.
#include <string.h>

#include "graph/dequantized.h"
#include "passes/pass.h"

// Slices that start at a multiple of this many columns can be GEMM operands on a GPU without a copy.
enum { GPU_COLUMN_MULTIPLE = 8, MAX_SIBLINGS = 64, MAX_EPILOGUE = 48 };
// A GEMM of fewer multiplications and results than these does not fill a GPU for long. One with at most so many rows is
// a GEMV.
static const double SMALL_GEMM = 2e9, SMALL_RESULT = 4e6;
enum { MAX_GEMV_ROWS = 16 };

typedef struct Sibling {
  const Node *matmul;
  const Node *result;   // the matmul, or the add of its bias
  Node *bias;           // zeros if it has none
  const Node *epilogue; // the last node that could be fused into its epilogue, or NULL
} Sibling;

static bool add_to_frontier(const Node **frontier, int *count, const Node *node) {
  if (!node || (node->prim != PRIM_MAP && !is_rearrangement(node)) || *count == MAX_EPILOGUE) return false;
  for (int i = 0; i < *count; i++)
    if (frontier[i] == node) return true;
  int place = (*count)++;
  for (; place > 0 && frontier[place - 1]->id < node->id; place--) frontier[place] = frontier[place - 1];
  frontier[place] = node;
  return true;
}

// Follows element-wise users, in order of id, to the last map or graph output through which all of the result flows.
static const Node *find_epilogue(const GraphUses *uses, const Node *result) {
  const Node *frontier[MAX_EPILOGUE] = {result}, *end = NULL;
  for (int count = 1, step = 0; step < MAX_EPILOGUE; step++) {
    const Node *node = frontier[--count];
    const NodeList *users = &uses->users[node->id];
    bool computes = node != result && node->prim == PRIM_MAP && !node_widens_half(node); // readers widen for free
    if (!count && (computes || (!end && !users->items[0]))) end = node;
    for (int i = 0; i < users->count; i++)
      if (!add_to_frontier(frontier, &count, users->items[i])) return end;
  }
  return end;
}

static Sibling describe_sibling(const GraphUses *uses, const Node *matmul) {
  Sibling sibling = {.matmul = matmul, .result = matmul};
  const Node *user = uses->users[matmul->id].items[0];
  if (user_count(uses, matmul) == 1 && user && node_is_map(user, MAP_ADD))
    sibling.bias = constant_along(user->inputs[user->inputs[0] == matmul], matmul->shape.rank - 1);
  if (sibling.bias)
    sibling.result = user;
  else
    sibling.bias = g_literal(matmul->graph, matmul->type, SHAPE(node_dim(matmul, -1)), (Scalar){0});
  sibling.epilogue = find_epilogue(uses, sibling.result);
  return sibling;
}

// The columns that a sibling takes in the merged GEMM.
static Dim padded_columns(const GraphUses *uses, const Node *matmul) {
  const Target *target = uses->context;
  return target->is_cpu ? node_dim(matmul, -1) : dim_round_up(node_dim(matmul, -1), GPU_COLUMN_MULTIPLE);
}

// Padding would hide the form of quantised weights from the planner.
static bool can_merge(const GraphUses *uses, const Node *node, const Node *operand) {
  if (!node || !has_constant_weights(node) || node->inputs[0] != operand) return false;
  const Target *target = uses->context;
  if (node->prim == PRIM_CONV && (target->is_cpu || node->conv.groups > 1 || !dtype_is_float(node->type))) return false;
  return dim_same(padded_columns(uses, node), node_dim(node, -1)) ||
         (dtype_is_float(node->type) && !dequantized_match(node->inputs[1], &(Dequantized){0}));
}

static bool have_same_windows(const Node *a, const Node *b) {
  if (a->prim != PRIM_CONV || b->prim != PRIM_CONV) return a->prim == b->prim;
  for (int i = 1; i <= a->conv.rank; i++)
    if (!dim_same(node_dim(a, i), node_dim(b, i)) || !dim_same(node_dim(a->inputs[1], i), node_dim(b->inputs[1], i)))
      return false;
  return !memcmp(&a->conv, &b->conv, sizeof a->conv);
}

// Whether the siblings take longer to launch than to run. A GPU then applies each one's epilogue to its range of
// columns. Sizes that may change between variants are left out of the choice, so that variants share their weights.
static bool are_small(const Target *target, const Sibling *siblings, int count) {
  const Node *first = siblings[0].matmul;
  Dim rows = shape_product(&first->shape, 0, first->shape.rank - 1);
  double weights = 0, results = 0;
  for (int i = 0; i < count; i++) {
    weights += (double)dim_hint(shape_count(&siblings[i].matmul->inputs[1]->shape));
    results += (double)dim_hint(shape_count(&siblings[i].matmul->shape));
  }
  return !target->is_cpu && dtype_is_float(first->type) && dim_is_const(rows) && rows.constant > MAX_GEMV_ROWS &&
         (double)rows.constant * weights < SMALL_GEMM && results < SMALL_RESULT;
}

// A merged GEMM computes every epilogue for all of its columns, or leaves it to a kernel of its own. For a large one
// that pays only if the epilogue serves two siblings, as in a gated MLP.
static bool gains_by_merging(const Sibling *siblings, int count, int which) {
  for (int i = 0; i < count; i++)
    if (i != which && siblings[i].epilogue == siblings[which].epilogue) return true;
  return !siblings[which].epilogue;
}

// Replaces each sibling's result by a slice of the merged GEMM's.
static void merge(GraphUses *uses, Node *operand, const Sibling *siblings, int count) {
  Node *weights[MAX_SIBLINGS], *biases[MAX_SIBLINGS];
  const Node *results[MAX_SIBLINGS];
  int merged_count = 0, axis = operand->shape.rank - 1;
  const Node *first = siblings[0].matmul;
  int weight_axis = first->prim == PRIM_CONV ? 0 : axis;
  bool is_small = are_small(uses->context, siblings, count);
  for (int i = 0; i < count; i++) {
    if (!is_small && !gains_by_merging(siblings, count, i)) continue;
    Dim spare = dim_sub(padded_columns(uses, siblings[i].matmul), node_dim(siblings[i].matmul, -1));
    weights[merged_count] = g_pad(siblings[i].matmul->inputs[1], weight_axis, dim_const(0), spare, NULL);
    biases[merged_count] = g_pad(siblings[i].bias, 0, dim_const(0), spare, NULL);
    results[merged_count++] = siblings[i].result;
  }
  if (merged_count < 2) return;
  Node *merged = g_add(g_rebuild(first, (Node *[]){operand, g_concat(weights, merged_count, weight_axis)}),
                       g_concat(biases, merged_count, 0));
  Dim start = dim_const(0);
  for (int i = 0; i < merged_count; i++) {
    uses->rewritten[results[i]->id] = g_slice(merged, axis, start, node_dim(results[i], axis), 1);
    start = dim_add(start, padded_columns(uses, results[i]));
  }
}

static Node *merge_users(GraphUses *uses, const Node *old, Node *rebuilt) {
  const NodeList *users = &uses->users[old->id];
  const char *origin = old->graph->origin;
  bool *is_taken = users->count > 1 ? NEW(uses->scratch, bool, users->count) : NULL;
  for (int first = 0; is_taken && first < users->count; first++) {
    if (is_taken[first] || !can_merge(uses, users->items[first], old)) continue;
    Sibling siblings[MAX_SIBLINGS];
    int count = 0;
    for (int i = first; i < users->count && count < MAX_SIBLINGS; i++) {
      if (is_taken[i] || !can_merge(uses, users->items[i], old) ||
          !have_same_windows(users->items[first], users->items[i]))
        continue;
      is_taken[i] = true;
      siblings[count++] = describe_sibling(uses, users->items[i]);
    }
    if (count < 2) continue;
    old->graph->origin = siblings[0].matmul->origin;
    merge(uses, g_reshape(rebuilt, old->shape), siblings, count);
  }
  old->graph->origin = origin;
  return rebuilt;
}

void merge_sibling_matmuls(Graph *graph, const Target *target) { rewrite_with_uses(graph, merge_users, target); }
