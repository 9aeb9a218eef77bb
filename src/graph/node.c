// Checks and coordinate arithmetic that the builders share.
#include "graph/node.h"

bool is_empty_shape(const Graph *graph, const Shape *shape) {
  bool is_empty = false;
  for (int i = 0; i < shape->rank; i++) {
    if (dim_has_data(shape->dims[i]) && dim_decide_le(dim_const(0), shape->dims[i])) continue;
    if (dim_hint(shape->dims[i]) > 0 && dim_decide_le(dim_const(1), shape->dims[i])) continue;
    if (!dim_decide_eq(shape->dims[i], dim_const(0)))
      fail(ERROR_MODEL, "the shape %s has a negative size", shape_string(graph->arena, shape));
    is_empty = true;
  }
  return is_empty || dim_is(shape_count(shape), 0);
}

void require_axis(const Node *node, int axis) {
  if (axis < 0 || axis >= node->shape.rank)
    fail(ERROR_MODEL, "the shape %s has no axis %d", node_shape_string(node), axis);
}

void require_same_type(const char *what, const Node *a, const Node *b) {
  if (a->type != b->type)
    fail(ERROR_MODEL, "%s needs operands of one type, not %s and %s", what, dtype_name(a->type), dtype_name(b->type));
}

// Each choice needs a narrower guard than the one before it.
static bool broadcast_dims(Dim a, Dim b, Dim *result) {
  Dim one = dim_const(1);
  if (dim_same(a, b) || dim_is(b, 1))
    *result = a;
  else if (dim_is(a, 1))
    *result = b;
  else if (dim_hint(a) == dim_hint(b) && dim_decide_eq(a, b))
    *result = dim_is_const(b) ? b : a;
  else if (dim_hint(b) == 1 && dim_decide_eq(b, one))
    *result = a;
  else if (dim_hint(a) == 1 && dim_decide_eq(a, one))
    *result = b;
  else
    return false;
  return true;
}

Shape broadcast_shapes(const Graph *graph, const Shape *a, const Shape *b) {
  Shape result = a->rank >= b->rank ? *a : *b;
  for (int i = 1; i <= MIN(a->rank, b->rank); i++)
    if (!broadcast_dims(a->dims[a->rank - i], b->dims[b->rank - i], &result.dims[result.rank - i]))
      fail(ERROR_MODEL, "the shapes %s and %s do not broadcast", shape_string(graph->arena, a),
           shape_string(graph->arena, b));
  return result;
}

Shape own_coordinates(const Graph *graph, const Shape *shape) {
  Shape coordinates = {.rank = shape->rank};
  for (int i = 0; i < shape->rank; i++)
    if (!dim_is(shape->dims[i], 1)) coordinates.dims[i] = graph_axis(graph, i);
  return coordinates;
}

Shape coordinates_at(const Graph *graph, const Shape *at, const Shape *coordinates) {
  Shape result = {.rank = at->rank};
  for (int i = 0; i < at->rank; i++) result.dims[i] = graph_dim_at(graph, at->dims[i], coordinates);
  return result;
}

bool find_extremes(const Graph *graph, Dim at, const Shape *shape, Dim *lowest, Dim *highest) {
  Dim below = dim_const(0), above = dim_const(0);
  for (int i = 0; i < shape->rank && dim_has_index(at); i++) {
    Dim axis = graph_axis(graph, i), stride, rest;
    if (!dim_uses(at, axis)) continue;
    if (!dim_split_linear(at, axis, &stride, &rest) || dim_has_index(stride)) return false;
    Dim reach = dim_mul(stride, dim_plus(shape->dims[i], -1));
    if (dim_low(stride) >= 0)
      above = dim_add(above, reach);
    else if (dim_high(stride) <= 0)
      below = dim_add(below, reach);
    else
      return false;
    at = rest;
  }
  *lowest = dim_add(at, below);
  *highest = dim_add(at, above);
  return true;
}
