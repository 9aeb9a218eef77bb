// Estimates the work of evaluating a recipe, and holds the sum to a bound that grows with the model's weights.
#include "weights/folding_budget.h"

// Work is counted in operations on one element.
static const double FREE_WORK = 0x1p33;
enum { WORK_PER_SOURCE_BYTE = 1024, WORK_PER_NODE = 1 << 14, WORK_PER_SORTED = 32, MULTIPLY_ADDS_PER_WORK = 64 };

static double count_of(const Node *node) { return (double)dim_hint(shape_count(&node->shape)); }
static double size_of(const Node *node, int axis) { return (double)MAX(dim_hint(node_dim(node, axis)), 1); }

static double multiply_adds_of(const Node *node) {
  Node *const *in = node->inputs;
  if (node->prim == PRIM_MATMUL) return count_of(node) * size_of(in[0], -1);
  if (node->prim == PRIM_CONV) return count_of(node) * count_of(in[1]) / size_of(in[1], 0);
  return (count_of(in[0]) + count_of(node)) * size_of(in[1], -2);
}

static double work_of(const Node *node) {
  switch (node->prim) {
  case PRIM_MATMUL:
  case PRIM_CONV:
  case PRIM_ATTENTION: return count_of(node) + multiply_adds_of(node) / MULTIPLY_ADDS_PER_WORK;
  case PRIM_REDUCE: return count_of(node->inputs[0]);
  case PRIM_SCATTER: return count_of(node) + count_of(node->inputs[1]);
  case PRIM_SORT: return count_of(node->inputs[0]) * WORK_PER_SORTED;
  default: return node->input_count && node->prim != PRIM_VIEW ? count_of(node) : 0;
  }
}

typedef struct FoldingCharge {
  FoldingBudget *budget;
  Node *recipe;
} FoldingCharge;

static void add_up(Arena *scratch, void *context) {
  FoldingCharge *charge = context;
  FoldingBudget *budget = charge->budget;
  NodeList nodes = graph_reachable(scratch, &charge->recipe, 1);
  const Node *costliest = charge->recipe;
  for (int i = 0; i < nodes.count; i++) {
    const Node *node = nodes.items[i];
    budget->work += WORK_PER_NODE + work_of(node);
    if (work_of(node) > work_of(costliest)) costliest = node;
    if (node->prim != PRIM_CONSTANT || table_get(&budget->sources, &node->data, sizeof node->data)) continue;
    table_put(budget->arena, &budget->sources, &node->data, sizeof node->data, budget);
    budget->source_bytes += (double)constant_bytes(node);
  }
  if (budget->work > FREE_WORK + WORK_PER_SOURCE_BYTE * budget->source_bytes)
    fail(ERROR_UNSUPPORTED,
         "node '%s': folding the model's constants takes more than 2^33 operations, and %d for each byte of weights",
         costliest->origin ? costliest->origin : "?", WORK_PER_SOURCE_BYTE);
}

void folding_budget_charge(FoldingBudget *budget, Node *recipe) {
  with_scratch_arena(add_up, &(FoldingCharge){budget, recipe});
}
