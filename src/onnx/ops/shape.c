// Operators that measure tensors, reshape them, or make them from sizes.
#include <math.h>

#include "onnx/lower/compose.h"
#include "onnx/lower/lowering.h"
#include "onnx/lower/narrow.h"

static void lower_identity(Op *op) { out_value(op, 0, account_read_input(op->account, 0)); }

static int clamped_axis(int64_t axis, int rank) { return (int)MIN(MAX(axis < 0 ? axis + rank : axis, 0), rank); }

static void lower_shape(Op *op) {
  Shape shape = in_tensor(op, 0).shape, one = SHAPE(dim_const(1));
  int end = clamped_axis(attr_int(op, "end", shape.rank), shape.rank), count = 0;
  Node *sizes[MAX_RANK];
  for (int axis = clamped_axis(attr_int(op, "start", 0), shape.rank); axis < end; axis++)
    sizes[count++] = g_iota(op->graph, one, shape.dims[axis]);
  out(op, 0, count ? g_concat(sizes, count, 0) : g_iota(op->graph, SHAPE(dim_const(0)), dim_const(0)));
}

static void lower_size(Op *op) {
  Shape shape = in_tensor(op, 0).shape;
  out(op, 0, g_dim(op->graph, shape_count(&shape)));
}

static void out_reshaped(Op *op, Tensor x, Shape shape) {
  Node *codes = g_reshape(tensor_codes(x), shape);
  out_tensor(op, 0, (Tensor){dtype_is_packed(x.type) ? x.node : codes, x.type, shape});
}

// Whether a wanted size is 0, and so copies the input's. For a size from data that matters only if the copy is not 0
// too, and another size could keep the result empty. The count is then read back.
static bool copies_axis(Op *op, const Dims *wanted, const Shape *from, int axis) {
  Dim size = wanted->at[axis];
  if (!dim_has_data(size)) return dim_decide_eq(size, dim_const(0));
  Dim copy = axis < from->rank ? from->dims[axis] : dim_const(1);
  if (dim_same(dim_mul(dim_div(copy, size), size), copy)) return false;
  for (int other = 0; axis < from->rank && other < wanted->count; other++)
    if (other != axis && dim_decide_le_or(wanted->at[other], dim_const(0), true))
      return dim_decide_eq(size, dim_const(0));
  require_some(op, size, copy, "a size of 0 copies an axis that the empty input lacks, or that is not empty");
  return false;
}

static void lower_reshape(Op *op) {
  Tensor x = in_tensor(op, 0);
  Dims wanted = dims_setting(op, 1, "shape");
  Shape shape = {0};
  int inferred = -1;
  for (int axis = 0; axis < wanted.count; axis++) {
    Dim size = wanted.at[axis];
    if (dim_decide_eq(size, dim_const(-1))) {
      REQUIRE(inferred < 0, "the shape has more than one -1");
      inferred = axis;
      size = dim_const(1);
    } else if (!attr_int(op, "allowzero", 0) && copies_axis(op, &wanted, &x.shape, axis)) {
      REQUIRE(axis < x.shape.rank, "the shape copies axis %d, which %s lacks", axis, shape_string(op->arena, &x.shape));
      size = x.shape.dims[axis];
    }
    shape_push(&shape, size);
  }
  if (inferred >= 0) {
    Dim others = shape_count(&shape);
    REQUIRE(dim_decide_le_or(dim_const(1), others, true), "a size of -1 cannot be worked out beside %s",
            shape_string(op->arena, &shape));
    require_some(op, others, dim_const(1), "a size of -1 cannot be worked out beside a size of 0");
    shape.dims[inferred] = dim_div(shape_count(&x.shape), others);
  }
  out_reshaped(op, x, shape);
}

static void lower_flatten(Op *op) {
  Tensor x = in_tensor(op, 0);
  int64_t given = attr_int(op, "axis", 1);
  int rank = x.shape.rank, axis = given == rank ? rank : checked_axis(given, rank);
  Dim rows = shape_product(&x.shape, 0, axis);
  out_reshaped(op, x, SHAPE(rows, shape_product(&x.shape, axis, rank)));
}

static void lower_squeeze(Op *op) {
  Tensor x = in_tensor(op, 0);
  unsigned named = axis_set(ints_setting(op, 1, "axes"), x.shape.rank);
  Shape shape = {0};
  for (int axis = 0; axis < x.shape.rank; axis++) {
    bool is_named = named >> axis & 1U;
    if ((is_named || !named) && dim_decide_eq(x.shape.dims[axis], dim_const(1))) continue;
    REQUIRE(!is_named, "axis %d of %s does not have size 1", axis, shape_string(op->arena, &x.shape));
    shape_push(&shape, x.shape.dims[axis]);
  }
  out_reshaped(op, x, shape);
}

static void lower_unsqueeze(Op *op) {
  Tensor x = in_tensor(op, 0);
  Ints axes = ints_setting(op, 1, "axes");
  Shape shape = x.shape;
  for (int i = 0; i < axes.count; i++) shape_push(&shape, dim_const(1));
  unsigned added = axis_set(axes, shape.rank);
  for (int axis = 0, next = 0; axis < shape.rank; axis++) {
    REQUIRE(added >> axis & 1U || next < x.shape.rank, "an axis is named twice");
    shape.dims[axis] = added >> axis & 1U ? dim_const(1) : x.shape.dims[next++];
  }
  out_reshaped(op, x, shape);
}

static void lower_constant_of_shape(Op *op) {
  const OnnxAttribute *value = attr_any(op, "value");
  REQUIRE(!value || (value->tensor && value->tensor->count == 1 && value->tensor->type != DT_STRING),
          "attribute 'value' must be a tensor of one number");
  Tensor fill = value ? tensor_of_initializer(op->graph, value->tensor) : tensor_of(g_number(op->graph, DT_F32, 0));
  Node *code = g_reshape(tensor_codes(fill), (Shape){0});
  out_tensor(op, 0, tensor_from_codes(g_broadcast(code, in_shape(op, 0)), fill.type));
}

static Dim at_least_zero(Dim count) { return dim_decide_max(count, dim_const(0)); }

static Node *integer_range(Op *op) {
  Dim start = in_dim(op, 0), distance = dim_sub(in_dim(op, 1), start);
  int64_t step = in_int(op, 2, 1);
  REQUIRE(step && step != INT64_MIN, "the step cannot be %lld", (long long)step);
  Dim count = at_least_zero(dim_ceil_div(dim_times(distance, step < 0 ? -1 : 1), dim_const(step < 0 ? -step : step)));
  return g_iota(op->graph, SHAPE(count), dim_add(start, dim_times(graph_axis(op->graph, 0), step)));
}

static Dim float_range_count(Op *op, Node *start, Node *step) {
  Dims known;
  Node *distance = g_sub(g_cast(g_reshape(in(op, 1), (Shape){0}), start->type), start);
  // A length that follows a symbolic size stays symbolic.
  if (!distance->is_constant && peek_dims(op, g_cast(g_unary(MAP_CEIL, g_div(distance, step)), DT_I64), &known))
    return known.at[0];
  double first = in_real(op, 0, 0), limit = in_real(op, 1, 0), count = ceil((limit - first) / in_real(op, 2, 1));
  REQUIRE(count < 0x1p48, "the range has no end");
  return dim_const((int64_t)MAX(count, 0));
}

static Node *float_range(Op *op) {
  DType type = dtype_is_half(in(op, 0)->type) ? attr_type(op, "stash_type", DT_F32) : in(op, 0)->type;
  REQUIRE(dtype_is_float(type), "attribute 'stash_type' cannot be %s", dtype_name(type));
  Node *start = g_cast(g_reshape(in(op, 0), (Shape){0}), type), *step = g_cast(g_reshape(in(op, 2), (Shape){0}), type);
  Node *steps = positions(op->graph, at_least_zero(float_range_count(op, start, step)), 0, 1);
  return g_add(start, g_mul(g_cast(steps, start->type), step));
}

static void lower_range(Op *op) {
  DType type = in(op, 0)->type;
  out(op, 0, g_cast(dtype_is_float(type) ? float_range(op) : integer_range(op), type));
}

// Column minus row, over the last two axes.
static Node *diagonal_numbers(const Node *x) {
  Graph *graph = x->graph;
  REQUIRE(x->shape.rank >= 2, "the input must have at least two axes");
  return g_iota(graph, SHAPE(node_dim(x, -2), node_dim(x, -1)), dim_sub(graph_axis(graph, 1), graph_axis(graph, 0)));
}

static void lower_eye_like(Op *op) {
  Node *x = in_ranked(op, 0, 2), *diagonal = g_dim(op->graph, dim_const(attr_int(op, "k", 0)));
  DType type = attr_type(op, "dtype", x->type);
  REQUIRE(type != DT_STRING, "the result cannot hold strings");
  out_tensor(op, 0, tensor_encode(g_binary(MAP_EQ, diagonal_numbers(x), diagonal), type, true));
}

static void lower_trilu(Op *op) {
  Node *x = in(op, 0), *numbers = diagonal_numbers(x);
  Node *edge = has_input(op, 1) ? g_reshape(in(op, 1), (Shape){0}) : number_like(numbers, 0);
  Node *is_kept = attr_int(op, "upper", 1) ? g_binary(MAP_LE, edge, numbers) : g_binary(MAP_LE, numbers, edge);
  out(op, 0, g_select(is_kept, x, number_like(x, 0)));
}

const Operator shape_operators[] = {
    {"ConstantOfShape", "", 9, 25, lower_constant_of_shape, 0, "input -> output : value"},
    {"EyeLike", "", 9, 22, lower_eye_like, 0, "input -> output : dtype k"},
    {"Flatten", "", 1, 25, lower_flatten, 0, "input -> output : axis"},
    {"Identity", "", 1, 25, lower_identity, 0, "input -> output"},
    {"MemcpyFromHost", "", 1, 1, lower_identity, 0, "X -> Y"},
    {"MemcpyToHost", "", 1, 1, lower_identity, 0, "X -> Y"},
    {"Range", "", 11, 27, lower_range, 0, "start limit delta -> output : ~stash_type"},
    {"Reshape", "", 1, 25, lower_reshape, 0, "data shape -> reshaped : ~allowzero shape"},
    {"Shape", "", 1, 25, lower_shape, 0, "data -> shape : end start"},
    {"Size", "", 1, 25, lower_size, 0, "data -> size"},
    {"Squeeze", "", 1, 25, lower_squeeze, 0, "data axes -> squeezed : axes"},
    {"Trilu", "", 14, 14, lower_trilu, 0, "input k -> output : upper"},
    {"Unsqueeze", "", 1, 25, lower_unsqueeze, 0, "data axes -> expanded : axes"},
    {0},
};
