// Merges matmuls that multiply one input by different weights, such as the Q, K and V projections, into one wider GEMM.
#include "graph/dequantized.h"
#include "passes/pass.h"

// Slices that start at a multiple of this many columns can be GEMM operands on a GPU without a copy.
enum { GPU_COLUMN_MULTIPLE = 8, MAX_SIBLINGS = 64, MAX_EPILOGUE = 48 };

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
  if (!node || node->prim != PRIM_MATMUL || !has_constant_weights(node) || node->inputs[0] != operand) return false;
  return dim_same(padded_columns(uses, node), node_dim(node, -1)) ||
         (dtype_is_float(node->type) && !dequantized_match(node->inputs[1], &(Dequantized){0}));
}

// After a merge, an epilogue needs a kernel of its own. That pays only if it serves two siblings, as in a gated MLP.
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
  for (int i = 0; i < count; i++) {
    if (!gains_by_merging(siblings, count, i)) continue;
    Dim spare = dim_sub(padded_columns(uses, siblings[i].matmul), node_dim(siblings[i].matmul, -1));
    weights[merged_count] = g_pad(siblings[i].matmul->inputs[1], axis, dim_const(0), spare, NULL);
    biases[merged_count] = g_pad(siblings[i].bias, 0, dim_const(0), spare, NULL);
    results[merged_count++] = siblings[i].result;
  }
  if (merged_count < 2) return;
  Node *merged =
      g_add(g_batched_matmul(operand, g_concat(weights, merged_count, axis)), g_concat(biases, merged_count, 0));
  Dim start = dim_const(0);
  for (int i = 0; i < merged_count; i++) {
    uses->rewritten[results[i]->id] = g_slice(merged, axis, start, node_dim(results[i], axis), 1);
    start = dim_add(start, padded_columns(uses, results[i]));
  }
}

static Node *merge_users(GraphUses *uses, const Node *old, Node *rebuilt) {
  const NodeList *users = &uses->users[old->id];
  const char *origin = old->graph->origin;
  for (int next = 0; users->count > 1 && next < users->count;) {
    Sibling siblings[MAX_SIBLINGS];
    int count = 0;
    for (; next < users->count && count < MAX_SIBLINGS; next++)
      if (can_merge(uses, users->items[next], old)) siblings[count++] = describe_sibling(uses, users->items[next]);
    if (count < 2) continue;
    old->graph->origin = siblings[0].matmul->origin;
    merge(uses, g_reshape(rebuilt, old->shape), siblings, count);
  }
  old->graph->origin = origin;
  return rebuilt;
}

void merge_sibling_matmuls(Graph *graph, const Target *target) { rewrite_with_uses(graph, merge_users, target); }
