// Evaluates small constants at compile time, for rewrites that are valid only for some values.
#include "passes/pass.h"

enum { MAX_ELEMENTS = 1 << 18, MAX_VISITS = 64 };

static int64_t source_position(const Node *view, int64_t position) {
  if (view->view.kind == VIEW_RESHAPE) return position;
  Shape at = shape_unflatten(&view->shape, dim_const(position)), source_at = view_source_at(view, &at);
  return shape_flatten(&view->inputs[0]->shape, &source_at).constant;
}

static int64_t iota_at(const Node *iota, int64_t position) {
  Shape at = shape_unflatten(&iota->shape, dim_const(position));
  return graph_dim_at(iota->graph, iota->iota, &at).constant;
}

static const Scalar *evaluate(Arena *arena, const Node *node, int *visits_left) {
  int64_t count = shape_count(&node->shape).constant;
  bool is_leaf = node->prim == PRIM_CONSTANT || node->prim == PRIM_LITERAL || node->prim == PRIM_IOTA;
  bool has_rule = is_leaf || node->prim == PRIM_MAP || (node->prim == PRIM_VIEW && node->view.kind != VIEW_PAD);
  if (!has_rule || !node->is_constant || count > MAX_ELEMENTS || --*visits_left < 0) return NULL;
  const Scalar *inputs[3] = {0};
  for (int i = 0; i < node->input_count; i++) {
    inputs[i] = evaluate(arena, node->inputs[i], visits_left);
    if (!inputs[i]) return NULL;
  }
  const void *data = node->prim == PRIM_CONSTANT ? constant_inspect(node) : NULL;
  Scalar *elements = NEW(arena, Scalar, count), operands[3] = {{0}};
  for (int64_t at = 0; at < count; at++) {
    int64_t from = node->prim == PRIM_VIEW ? source_position(node, at) : at;
    for (int i = 0; i < node->input_count; i++) operands[i] = inputs[i][from];
    if (node->prim == PRIM_IOTA)
      elements[at].integer = iota_at(node, at);
    else if (is_leaf)
      elements[at] = data ? scalar_load(node->type, data, at) : node->literal;
    else if (node->prim == PRIM_MAP)
      elements[at] = map_op_apply(node->op, node->type, node->inputs[node->input_count - 1]->type, operands);
    else
      elements[at] = operands[0];
  }
  return elements;
}

const Scalar *constant_elements(Arena *arena, const Node *node) { return evaluate(arena, node, &(int){MAX_VISITS}); }
