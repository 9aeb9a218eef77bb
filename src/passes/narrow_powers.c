// An integer to a fractional power is worked out in float64. On a device that has none, this takes float32 instead.
#include "passes/pass.h"

// The float32 form of a float64 operand that is a constant or a widened tensor; otherwise NULL.
static Node *narrow_form(Node *x) {
  if (x->is_constant || x->prim == PRIM_LITERAL) return g_cast(x, DT_F32);
  if (node_is_map(x, MAP_CAST)) return x->inputs[0]->type == DT_F64 ? NULL : g_cast(x->inputs[0], DT_F32);
  Node *source = x->prim == PRIM_VIEW && x->input_count == 1 ? narrow_form(x->inputs[0]) : NULL;
  return source ? g_rebuild(x, &source) : NULL;
}

static Node *narrow(void *context, const Node *old, Node *node) {
  (void)context, (void)old;
  if (!node_is_map(node, MAP_CAST) || dtype_is_float(node->type) || node->is_constant) return node;
  const Node *wide = node->inputs[0];
  if (!node_is_map(wide, MAP_POW) || wide->type != DT_F64) return node;
  Node *base = narrow_form(wide->inputs[0]), *exponent = narrow_form(wide->inputs[1]);
  if (!base || !exponent) return node;
  // A root that is whole must not come out a little short, and be cut down to the integer below.
  Node *power = g_binary(MAP_POW, base, exponent), *nearest = g_unary(MAP_ROUND, power);
  Node *gap = g_unary(MAP_ABS, g_sub(power, nearest)),
       *noise = g_with_number(MAP_MUL, g_unary(MAP_ABS, power), 0x1p-21);
  return g_cast(g_select(g_binary(MAP_LT, gap, noise), nearest, power), node->type);
}

void narrow_integer_powers(Graph *graph) { graph_rewrite(graph, narrow, NULL); }
