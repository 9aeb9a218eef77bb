// Merges contracts that multiply one operand by different weights, such as Q, K and V, into one wider contract.
#include "passes/pass.h"

// Slices that start at a multiple of this many columns can feed a GPU's products without a copy.
enum { GPU_COLUMN_MULTIPLE = 8, MAX_SIBLINGS = 64, MAX_EPILOGUE = 48 };

typedef struct Sibling {
  const Node *contract;
  const Node *result;   // the contract, or the add of its bias
  Node *bias;           // zeros if it has none
  const Node *epilogue; // the last node of the work that its kernel could do as well, or NULL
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
static const Node *find_epilogue(const Survey *survey, const Node *result) {
  const Node *frontier[MAX_EPILOGUE] = {result}, *end = NULL;
  for (int count = 1, step = 0; step < MAX_EPILOGUE; step++) {
    const Node *node = frontier[--count];
    const NodeList *users = &survey->users[node->id];
    if (!count && ((node != result && node->prim == PRIM_MAP) || (!end && !users->items[0]))) end = node;
    for (int i = 0; i < users->count; i++)
      if (!add_to_frontier(frontier, &count, users->items[i])) return end;
  }
  return end;
}

static Sibling describe_sibling(const Survey *survey, const Node *contract) {
  Sibling sibling = {.contract = contract, .result = contract};
  const Node *user = survey->users[contract->id].items[0];
  if (user_count(survey, contract) == 1 && user && node_is_map(user, MAP_ADD))
    sibling.bias = constant_along(user->inputs[user->inputs[0] == contract], contract->shape.rank - 1);
  if (sibling.bias)
    sibling.result = user;
  else
    sibling.bias = g_literal(contract->graph, contract->type, SHAPE(node_dim(contract, -1)), (Scalar){0});
  sibling.epilogue = find_epilogue(survey, sibling.result);
  return sibling;
}

static bool can_merge(const Survey *survey, const Node *node, const Node *operand) {
  const Target *target = survey->context;
  return node && node->prim == PRIM_MATMUL && has_constant_weights(node) && node->inputs[0] == operand &&
         (target->is_cpu || dim_proves_multiple(node_dim(node, -1), GPU_COLUMN_MULTIPLE));
}

// After a merge an epilogue needs a kernel of its own. That pays only if it serves two siblings.
static bool gains_by_merging(const Sibling *siblings, int count, int which) {
  for (int i = 0; i < count; i++)
    if (i != which && siblings[i].epilogue == siblings[which].epilogue) return true;
  return !siblings[which].epilogue;
}

// Settles what each sibling's result is rewritten to.
static void merge(Survey *survey, Node *operand, const Sibling *siblings, int count) {
  Node *weights[MAX_SIBLINGS], *biases[MAX_SIBLINGS];
  const Node *results[MAX_SIBLINGS];
  int merged_count = 0, axis = operand->shape.rank - 1;
  for (int i = 0; i < count; i++) {
    if (!gains_by_merging(siblings, count, i)) continue;
    weights[merged_count] = siblings[i].contract->inputs[1];
    biases[merged_count] = siblings[i].bias;
    results[merged_count++] = siblings[i].result;
  }
  if (merged_count < 2) return;
  Node *merged =
      g_add(g_batched_matmul(operand, g_concat(weights, merged_count, axis)), g_concat(biases, merged_count, 0));
  Dim start = dim_const(0);
  for (int i = 0; i < merged_count; i++) {
    survey->rewritten[results[i]->id] = g_slice(merged, axis, start, node_dim(results[i], axis), 1);
    start = dim_add(start, node_dim(results[i], axis));
  }
}

static Node *merge_users(Survey *survey, const Node *old, Node *twin) {
  const NodeList *users = &survey->users[old->id];
  const char *origin = old->graph->origin;
  for (int next = 0; users->count > 1 && next < users->count;) {
    Sibling siblings[MAX_SIBLINGS];
    int count = 0;
    for (; next < users->count && count < MAX_SIBLINGS; next++)
      if (can_merge(survey, users->items[next], old)) siblings[count++] = describe_sibling(survey, users->items[next]);
    if (count < 2) continue;
    old->graph->origin = siblings[0].contract->origin;
    merge(survey, g_reshape(twin, old->shape), siblings, count);
  }
  old->graph->origin = origin;
  return twin;
}

void merge_sibling_contracts(Graph *graph, const Target *target) { rewrite_with_survey(graph, merge_users, target); }
