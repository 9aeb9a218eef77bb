// Builds reductions, scans, sorts, softmax, and the primitives of detectors.
#include <math.h>

#include "graph/node.h"

static bool can_reduce(MapOp op) { return op == MAP_ADD || op == MAP_MUL || op == MAP_MIN || op == MAP_MAX; }

Node *g_reduce(MapOp op, Node *x, unsigned axes) {
  CHECK(can_reduce(op));
  Shape shape = x->shape;
  for (int i = 0; i < 32; i++) {
    if (!(axes >> i & 1)) continue;
    require_axis(x, i);
    if (dim_is(shape.dims[i], 1)) axes &= ~(1u << i);
    shape.dims[i] = dim_const(1);
  }
  if (!axes) return x;
  if (node_is_empty(x)) return g_literal(x->graph, x->type, shape, map_op_identity(op, x->type));
  if (x->prim == PRIM_LITERAL && (op == MAP_MIN || op == MAP_MAX || node_is_number(x, 0)))
    return g_literal(x->graph, x->type, shape, x->literal);
  return node_intern(&(Node){.graph = x->graph,
                             .prim = PRIM_REDUCE,
                             .type = x->type,
                             .shape = shape,
                             .input_count = 1,
                             .inputs = &x,
                             .reduce = {op, axes}});
}

static bool has_trivial_lines(const Node *x) {
  require_axis(x, MAX(x->shape.rank - 1, 0));
  return node_is_empty(x) || dim_is(x->shape.dims[x->shape.rank - 1], 1);
}

Node *g_scan_by(ScanRule rule, Node *x) {
  CHECK(can_reduce(rule.op));
  require_axis(x, rule.axis);
  if (node_is_empty(x) || (dim_is(node_dim(x, rule.axis), 1) && !rule.is_exclusive)) return x;
  return node_intern(&(Node){.graph = x->graph,
                             .prim = PRIM_SCAN,
                             .type = x->type,
                             .shape = x->shape,
                             .input_count = 1,
                             .inputs = &x,
                             .scan = rule});
}

Node *g_scan(MapOp op, Node *x) { return g_scan_by((ScanRule){op, .axis = MAX(x->shape.rank - 1, 0)}, x); }

Node *g_partial_sort(Node *x, SortRule rule, Dim count) {
  bool is_trivial = has_trivial_lines(x);
  Shape shape = x->shape;
  shape.dims[shape.rank - 1] = count;
  if (is_trivial || is_empty_shape(x->graph, &shape)) return zeros(x->graph, DT_I64, shape);
  return node_intern(&(Node){.graph = x->graph,
                             .prim = PRIM_SORT,
                             .type = DT_I64,
                             .shape = shape,
                             .input_count = 1,
                             .inputs = &x,
                             .sort = rule});
}

Scalar sort_last_value(DType type, bool descending) {
  return dtype_is_float(type) && !descending ? (Scalar){.real = NAN}
                                             : map_op_identity(descending ? MAP_MAX : MAP_MIN, type);
}

Node *g_suppress(SuppressRule rule, Node *const inputs[SUPPRESS_INPUTS], Dim most) {
  const Node *scores = inputs[SUPPRESS_SCORES];
  return node_intern(&(Node){.graph = scores->graph,
                             .prim = PRIM_SUPPRESS,
                             .type = DT_I32,
                             .shape = SHAPE(node_dim(scores, 0), node_dim(scores, 1), dim_plus(most, 1)),
                             .input_count = SUPPRESS_INPUTS,
                             .inputs = (Node **)inputs,
                             .suppress = rule});
}

Node *g_box_pool(MapOp op, Node *images, Node *boxes, Dim height, Dim width) {
  return node_intern(&(Node){.graph = images->graph,
                             .prim = PRIM_BOX_POOL,
                             .type = DT_F32,
                             .shape = SHAPE(node_dim(boxes, 0), height, width, node_dim(images, 3)),
                             .input_count = 2,
                             .inputs = (Node *[]){images, boxes},
                             .op = op});
}

Node *g_softmax(Node *x, int axis) {
  require_axis(x, axis);
  Node *weights = g_unary(MAP_EXP, g_sub(x, g_reduce(MAP_MAX, x, 1u << axis)));
  return g_div(weights, g_reduce(MAP_ADD, weights, 1u << axis));
}
