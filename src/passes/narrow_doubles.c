// For a device without float64. Constant float64 work folds on the CPU, and values that are only moved before a cast
// are cast first, which gives the same bits. Any other float64 work is refused.
#include "passes/pass.h"

enum { MAX_VISITS = 256 };

// The float64 tensor cast to `type`, computed without float64 on the device; or NULL.
static Node *cast_first(Node *x, DType type, int *visits_left) {
  if (x->is_constant || x->prim == PRIM_LITERAL) return g_cast(x, type);
  if (node_is_map(x, MAP_CAST))
    return dtype_is_float(type) || dtype_is_float(x->inputs[0]->type) ? g_cast(x->inputs[0], type) : NULL;
  bool only_moves =
      x->prim == PRIM_VIEW || x->prim == PRIM_GATHER || x->prim == PRIM_CONCAT || node_is_map(x, MAP_SELECT);
  if (!only_moves || --*visits_left < 0) return NULL;
  Node **inputs = NEW(x->graph->arena, Node *, x->input_count);
  for (int i = 0; i < x->input_count; i++) {
    inputs[i] = x->inputs[i]->type == DT_F64 ? cast_first(x->inputs[i], type, visits_left) : x->inputs[i];
    if (!inputs[i]) return NULL;
  }
  return g_rebuild(x, inputs);
}

static Node *narrow(void *context, const Node *old, Node *node) {
  (void)context, (void)old;
  if (!node_is_map(node, MAP_CAST) || node->is_constant || node->inputs[0]->type != DT_F64) return node;
  Node *wide = node->inputs[0];
  // The lowering of Pow, not the model, chose float64 for an integer to a fractional power.
  bool is_integer_power = node_is_map(wide, MAP_POW) && !dtype_is_float(node->type) && wide->origin == node->origin;
  Node *narrowed = is_integer_power ? integer_power_in_fixed_point(wide, node->type)
                                    : cast_first(wide, node->type, &(int){MAX_VISITS});
  return narrowed ? narrowed : node;
}

static void refuse_the_rest(Arena *scratch, void *context) {
  const Graph *graph = context;
  NodeList nodes = graph_reachable(scratch, graph->outputs.items, graph->outputs.count);
  for (int i = 0; i < nodes.count; i++) {
    const Node *node = nodes.items[i];
    for (int j = 0; j < node->input_count && !node->is_constant && node->origin; j++)
      if (node->inputs[j]->type == DT_F64)
        fail(ERROR_UNSUPPORTED, "node '%s' computes in float64, which the device lacks", node->origin);
  }
}

void avoid_float64(Graph *graph) {
  graph_rewrite(graph, narrow, NULL);
  with_scratch_arena(refuse_the_rest, graph);
}
