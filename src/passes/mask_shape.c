// Abstract interpretation of a mask: evaluates it at a symbolic row and column, for as long as it takes at most two
// values that one linear inequality separates. Constants are searched for such a boundary.
#include "passes/mask_shape.h"

#include <string.h>

enum { MAX_NODES_VISITED = 96 };

// The value is `inside` where margin >= 0, and `outside` elsewhere. A uniform value has the constant margin 0.
typedef struct TwoValues {
  Dim margin;
  Scalar inside, outside;
} TwoValues;

typedef struct MaskSearch {
  Dim column;
  int visits_left;
} MaskSearch;

static TwoValues uniform(Scalar value) { return (TwoValues){dim_const(0), value, value}; }

// Normalises the margin so that it falls as the column grows, which makes equal boundaries compare equal.
static TwoValues two_values(const MaskSearch *search, Dim margin, Scalar inside, Scalar outside) {
  if (inside.integer == outside.integer || dim_low(margin) >= 0) return uniform(inside);
  if (dim_high(margin) < 0) return uniform(outside);
  Dim stride, rest;
  if (dim_split_linear(margin, search->column, &stride, &rest) && dim_is(stride, 1))
    return (TwoValues){dim_sub(dim_const(-1), margin), outside, inside};
  return (TwoValues){margin, inside, outside};
}

// Diagonals count from the bottom left corner of the matrix.
static Scalar value_on_diagonal(const Node *matrix, int64_t diagonal) {
  int64_t above = diagonal - (node_dim(matrix, -2).constant - 1);
  return scalar_load(matrix->type, matrix->data, above >= 0 ? above : -above * node_dim(matrix, -1).constant);
}

// A constant must be uniform, or one Toeplitz matrix whose diagonals change their value once.
static bool evaluate_constant(const MaskSearch *search, const Node *node, const Shape *at, TwoValues *result) {
  const uint8_t *bytes = constant_inspect(node);
  size_t size = (size_t)dtype_size(node->type), count = (size_t)shape_count(&node->shape).constant;
  *result = uniform(scalar_load(node->type, bytes, 0));
  if (!memcmp(bytes, bytes + size, (count - 1) * size)) return true;

  int rank = node->shape.rank;
  if (rank < 2 || !dim_is(shape_product(&node->shape, 0, rank - 2), 1)) return false;
  int64_t rows = node_dim(node, -2).constant, columns = node_dim(node, -1).constant;
  size_t row_bytes = (size_t)columns * size;
  for (size_t row = 1; row < (size_t)rows; row++)
    if (memcmp(bytes + (row - 1) * row_bytes, bytes + row * row_bytes + size, row_bytes - size) != 0) return false;

  int64_t diagonals = rows + columns - 1, lower_count = 0;
  Scalar lower = value_on_diagonal(node, 0), upper = value_on_diagonal(node, diagonals - 1);
  while (lower_count < diagonals && value_on_diagonal(node, lower_count).integer == lower.integer) lower_count++;
  for (int64_t i = lower_count; i < diagonals; i++)
    if (value_on_diagonal(node, i).integer != upper.integer) return false;
  Dim margin = dim_plus(dim_sub(at->dims[rank - 2], at->dims[rank - 1]), lower_count - rows);
  *result = two_values(search, margin, lower, upper);
  return true;
}

// Gives an integer node as an expression of the coordinates, if it is one.
static bool evaluate_position(const Node *node, const Shape *at, Dim *position) {
  if (node->prim == PRIM_IOTA)
    *position = graph_dim_at(node->graph, node->iota, at);
  else if (node->prim == PRIM_LITERAL && dtype_is_signed(node->type))
    *position = dim_const(node->literal.integer);
  else
    return false;
  return position->constant > INT32_MIN && position->constant < INT32_MAX;
}

static bool evaluate(MaskSearch *search, const Node *node, const Shape *at, TwoValues *result);

static bool evaluate_map(MaskSearch *search, const Node *node, const Shape *at, TwoValues *result) {
  Dim a, b, margin = dim_const(0);
  if ((node->op == MAP_LE || node->op == MAP_LT) && evaluate_position(node->inputs[0], at, &a) &&
      evaluate_position(node->inputs[1], at, &b)) {
    margin = dim_plus(dim_sub(b, a), node->op == MAP_LT ? -1 : 0);
    *result = two_values(search, margin, (Scalar){.integer = 1}, (Scalar){.integer = 0});
    return true;
  }
  Scalar inside[3], outside[3];
  for (int i = 0; i < node->input_count; i++) {
    TwoValues operand;
    if (!evaluate(search, node->inputs[i], at, &operand)) return false;
    if (dim_is_const(margin)) margin = operand.margin;
    if (!dim_is_const(operand.margin) && !dim_same(margin, operand.margin)) return false;
    inside[i] = operand.inside;
    outside[i] = operand.outside;
  }
  DType operand_type = node->inputs[node->input_count - 1]->type;
  *result = two_values(search, margin, map_op_apply(node->op, node->type, operand_type, inside),
                       map_op_apply(node->op, node->type, operand_type, outside));
  return true;
}

static bool evaluate(MaskSearch *search, const Node *node, const Shape *at, TwoValues *result) {
  if (search->visits_left-- <= 0) return false;
  if (node->prim == PRIM_CONSTANT) return evaluate_constant(search, node, at, result);
  if (node->prim == PRIM_MAP) return evaluate_map(search, node, at, result);
  if (node->prim == PRIM_VIEW && node->view.kind != VIEW_PAD) {
    Shape source_at = view_source_at(node, at);
    return evaluate(search, node->inputs[0], &source_at, result);
  }
  *result = uniform(node->literal);
  return node->prim == PRIM_LITERAL;
}

MaskShape mask_shape(const Node *mask) {
  Shape at = mask->shape;
  for (int i = 0; i < at.rank; i++) at.dims[i] = dim_index(mask->graph->dims, at.dims[i]);
  Dim row = at.dims[at.rank - 2], column = at.dims[at.rank - 1];
  TwoValues values;
  if (!evaluate(&(MaskSearch){column, MAX_NODES_VISITED}, mask, &at, &values)) return (MaskShape){.kind = MASK_UNKNOWN};
  if (dim_is_const(values.margin)) return (MaskShape){MASK_UNIFORM, dim_const(0), values.inside, values.outside};
  Dim offset = dim_sub(dim_add(values.margin, column), row);
  return (MaskShape){dim_has_index(offset) ? MASK_UNKNOWN : MASK_TRIANGLE, offset, values.inside, values.outside};
}
