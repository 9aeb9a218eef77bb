// Splits a depthwise conv whose result is cut into two halves, as for a gate, into one conv for each half. The gate
// then joins the second one's epilogue, and needs no pass over the whole result.
#include "passes/pass.h"

enum { WHOLE_VECTOR = 8 };

static Node *half_of(Node *x, int axis, int which) {
  Dim half = dim_div(node_dim(x, axis), dim_const(2));
  return g_slice(x, axis, dim_times(half, which), half, 1);
}

// That half of the channels along `axis` of an old node, as a conv of its own with its bias and transposes; or NULL.
static Node *convolved_half(const GraphUses *uses, const Node *old, int axis, int which) {
  Node *node = uses->rewritten[old->id];
  if (node->prim != old->prim) return NULL;
  if (node->prim == PRIM_CONV) {
    ConvWindow window = node->conv;
    if (axis <= window.rank || !conv_is_depthwise(node) || !dim_is(node_dim(node, axis), window.groups) ||
        window.groups % (2 * WHOLE_VECTOR) || !has_constant_weights(node) || is_integer_gemm(node))
      return NULL;
    window.groups /= 2;
    return g_conv(half_of(node->inputs[0], axis, which), half_of(node->inputs[1], 0, which), window,
                  &node->shape.dims[1]);
  }
  bool is_transpose = node_is_view(old, VIEW_TRANSPOSE);
  if ((!is_transpose && !node_is_map(old, MAP_ADD)) || user_count(uses, old->inputs[0]) != 1) return NULL;
  if (!is_transpose && node_is_map(old->inputs[0], MAP_ADD)) return NULL;
  Node *half = convolved_half(uses, old->inputs[0], is_transpose ? old->view.order[axis] : axis, which);
  if (!half) return NULL;
  return is_transpose ? g_transpose(half, old->view.order)
                      : g_add(half, half_of(uses->rewritten[old->inputs[1]->id], axis, which));
}

static Node *split(GraphUses *uses, const Node *old, Node *node) {
  const NodeList *users = &uses->users[old->id];
  if (users->count != 2 || !users->items[0] || !users->items[1] || !node_is_view(users->items[0], VIEW_INDEX) ||
      users->items[0]->shape.rank != old->shape.rank)
    return node;
  int axis = 0;
  while (axis < old->shape.rank && dim_same(node_dim(users->items[0], axis), node_dim(old, axis))) axis++;
  uses->rewritten[old->id] = node;
  Node *halves[2];
  for (int which = 0; which < 2; which++) {
    halves[which] = axis < old->shape.rank ? convolved_half(uses, old, axis, which) : NULL;
    const Node *slice = halves[which] ? half_of((Node *)old, axis, which) : NULL;
    if (slice != users->items[0] && slice != users->items[1]) return node;
  }
  return g_concat(halves, 2, axis);
}

void split_gated_depthwise_convs(Graph *graph) { rewrite_with_uses(graph, split, NULL); }
