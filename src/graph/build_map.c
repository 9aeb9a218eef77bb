// Builds element-wise nodes.
#include <math.h>

#include "graph/node.h"

static bool is_comparison(MapOp op) { return op == MAP_EQ || op == MAP_LT || op == MAP_LE; }

static void require_defined(MapOp op, DType type) {
  bool needs_float = (op >= MAP_FLOOR && op <= MAP_SIGMOID) || (op == MAP_POW && type != DT_I64);
  bool needs_integer = op == MAP_NOT || (op >= MAP_AND && op <= MAP_SHR);
  if (dtype_is_float(type) ? needs_integer : needs_float)
    fail(ERROR_MODEL, "%s is not defined on %s", map_op_name(op), dtype_name(type));
}

static Node *small_power(Node *x, double exponent) {
  if (exponent == 0) return g_literal(x->graph, x->type, x->shape, (Scalar){.real = 1});
  if (exponent < 0) {
    Node *inverse = small_power(x, -exponent);
    return inverse ? g_div(g_number(x->graph, x->type, 1), inverse) : NULL;
  }
  // Unlike a root, a power of minus zero or of minus infinity is positive.
  if (exponent == 0.5) {
    Node *base = g_select(g_with_number(MAP_EQ, x, -INFINITY), g_number(x->graph, x->type, INFINITY), x);
    return g_unary(MAP_ABS, g_unary(MAP_SQRT, base));
  }
  if (exponent == 1) return x;
  if (exponent != 2 && exponent != 3 && exponent != 4) return NULL;
  Node *square = g_mul(x, x);
  return exponent == 2 ? square : g_mul(square, exponent == 3 ? x : square);
}

// Simplifies `x op other` where the value of `other` alone decides the result.
static Node *apply_identity(MapOp op, Node *x, Node *other) {
  bool is_zero = node_is_number(other, 0), is_one = node_is_number(other, 1), is_bool = x->type == DT_BOOL;
  switch (op) {
  case MAP_ADD:
  case MAP_SUB:
  case MAP_XOR:
  case MAP_SHL:
  case MAP_SHR: return is_zero ? x : NULL;
  case MAP_MUL: return is_one ? x : is_zero && !dtype_is_float(x->type) ? other : NULL;
  case MAP_DIV: return is_one ? x : NULL;
  case MAP_AND: return is_zero ? other : is_one && is_bool ? x : NULL;
  case MAP_OR: return is_zero ? x : is_one && is_bool ? other : NULL;
  case MAP_MIN:
  case MAP_MAX:
    return other->prim == PRIM_LITERAL && other->literal.integer == map_op_identity(op, x->type).integer ? x : NULL;
  case MAP_POW:
    return other->prim == PRIM_LITERAL && dtype_is_float(x->type) ? small_power(x, other->literal.real) : NULL;
  default: return NULL;
  }
}

// Large values stay out of iotas, whose arithmetic does not wrap.
static bool as_small_dim(const Node *node, Dim *value) {
  if (node->type != DT_I64 || (node->prim != PRIM_IOTA && node->prim != PRIM_LITERAL)) return false;
  *value = node->prim == PRIM_IOTA ? node->iota : dim_const(node->literal.integer);
  for (int i = 0; value->sum && i < value->sum->count; i++)
    if (value->sum->terms[i].factor < INT32_MIN || value->sum->terms[i].factor > INT32_MAX) return false;
  return value->constant >= INT32_MIN && value->constant <= INT32_MAX;
}

// Exporters build masks from comparisons of positions, some of which always hold.
static Node *settled_comparison(MapOp op, const Node *a, Dim x, Dim y) {
  Dim margin = dim_plus(dim_sub(y, x), op == MAP_LT ? -1 : 0), far = dim_const(INT32_MAX);
  bool always = stays_within(a->graph, margin, &a->shape, dim_const(0), dim_times(far, 4));
  bool never = stays_within(a->graph, margin, &a->shape, dim_times(far, -4), dim_const(0));
  return always || never ? g_literal(a->graph, DT_BOOL, a->shape, (Scalar){.integer = always}) : NULL;
}

static Node *simplify_binary(MapOp op, Node *a, Node *b) {
  Node *result = apply_identity(op, a, b);
  bool commutes = op == MAP_ADD || op == MAP_MUL || (op >= MAP_MIN && op <= MAP_XOR);
  if (!result && commutes) result = apply_identity(op, b, a);
  Dim x, y;
  if (!result && (op == MAP_ADD || op == MAP_SUB) && as_small_dim(a, &x) && as_small_dim(b, &y))
    result = g_iota(a->graph, a->shape, op == MAP_ADD ? dim_add(x, y) : dim_sub(x, y));
  if ((op == MAP_LT || op == MAP_LE) && as_small_dim(a, &x) && as_small_dim(b, &y))
    result = settled_comparison(op, a, x, y);
  return result;
}

static Node *simplify(MapOp op, DType type, Node *const *operands) {
  Node *x = operands[0];
  if (map_op_arity(op) == 2) return simplify_binary(op, x, operands[1]);
  if (op == MAP_SELECT && x->prim == PRIM_LITERAL) return operands[x->literal.integer ? 1 : 2];
  if (op == MAP_SELECT && operands[1] == operands[2]) return operands[1];
  if ((op == MAP_NOT || op == MAP_NEG) && node_is_map(x, op)) return x->inputs[0];
  if (op == MAP_BITCAST && node_is_map(x, op) && (dtype_is_coded(type) || dtype_is_coded(x->type)))
    return g_bitcast(x->inputs[0], type);
  if (op == MAP_CAST && node_is_map(x, op) && x->inputs[0]->type == DT_BOOL) return g_cast(x->inputs[0], type);
  return NULL;
}

static Node *fold_literals(MapOp op, DType type, Node *const *operands) {
  Scalar values[3] = {{0}};
  int count = map_op_arity(op);
  for (int i = 0; i < count; i++) {
    if (operands[i]->prim != PRIM_LITERAL) return NULL;
    values[i] = operands[i]->literal;
  }
  Scalar value = map_op_apply(op, type, operands[count - 1]->type, values);
  return g_literal(operands[0]->graph, type, operands[0]->shape, value);
}

static Node *build_map(MapOp op, DType type, Node **operands) {
  Graph *graph = operands[0]->graph;
  int count = map_op_arity(op);
  Shape shape = operands[0]->shape;
  for (int i = 1; i < count; i++) shape = broadcast_shapes(graph, &shape, &operands[i]->shape);
  if (is_empty_shape(graph, &shape)) return zeros(graph, type, shape);

  unsigned varying = 0;
  for (int i = 0; i < count; i++) {
    operands[i] = g_broadcast(operands[i], shape);
    varying |= node_varying_axes(operands[i]);
  }
  for (int i = 0; i < count; i++) operands[i] = g_narrow(operands[i], varying);

  Node *result = fold_literals(op, type, operands);
  if (!result) result = simplify(op, type, operands);
  if (!result)
    result = node_intern(&(Node){.graph = graph,
                                 .prim = PRIM_MAP,
                                 .type = type,
                                 .shape = operands[0]->shape,
                                 .input_count = count,
                                 .inputs = operands,
                                 .op = op});
  return g_broadcast(result, shape);
}

Node *g_unary(MapOp op, Node *x) {
  CHECK(map_op_arity(op) == 1 && op != MAP_CAST && op != MAP_BITCAST);
  require_defined(op, x->type);
  return build_map(op, x->type, (Node *[3]){x});
}

Node *g_binary(MapOp op, Node *a, Node *b) {
  CHECK(map_op_arity(op) == 2);
  require_same_type(map_op_name(op), a, b);
  require_defined(op, a->type);
  return build_map(op, is_comparison(op) ? DT_BOOL : a->type, (Node *[3]){a, b});
}

Node *g_with_number(MapOp op, Node *a, double b) { return g_binary(op, a, g_number(a->graph, a->type, b)); }

Node *g_select(Node *condition, Node *if_true, Node *if_false) {
  if (condition->type != DT_BOOL) fail(ERROR_MODEL, "a condition must be bool, not %s", dtype_name(condition->type));
  require_same_type("select", if_true, if_false);
  return build_map(MAP_SELECT, if_true->type, (Node *[3]){condition, if_true, if_false});
}

Node *g_cast(Node *x, DType type) {
  if (x->type == type) return x;
  if ((dtype_is_coded(x->type) && type != DT_F32) || dtype_is_coded(type)) x = g_cast(x, DT_F32);
  return build_map(MAP_CAST, type, (Node *[3]){x});
}

Node *g_bitcast(Node *x, DType type) {
  if (dtype_bits(type) != dtype_bits(x->type))
    fail(ERROR_MODEL, "the bits of %s cannot be read as %s", dtype_name(x->type), dtype_name(type));
  return x->type == type ? x : build_map(MAP_BITCAST, type, (Node *[3]){x});
}
