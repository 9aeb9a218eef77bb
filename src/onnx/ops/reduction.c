// Reductions, running totals and selections along an axis.
#include <math.h>

#include "onnx/lower/compose.h"
#include "onnx/lower/functions.h"

typedef enum ReduceOperator {
  SUM,
  PRODUCT,
  LEAST,
  GREATEST,
  MEAN,
  L1,
  SUM_SQUARE,
  L2,
  LOG_SUM,
  LOG_SUM_EXP
} ReduceOperator;

static Node *log_sum_exp(Node *x, unsigned axes) {
  Node *greatest = g_reduce(MAP_MAX, x, axes), *zero = number_like(x, 0);
  Node *shift = g_select(g_with_number(MAP_LT, g_unary(MAP_ABS, greatest), INFINITY), greatest, zero);
  return g_add(g_unary(MAP_LOG, g_reduce(MAP_ADD, g_unary(MAP_EXP, g_sub(x, shift)), axes)), shift);
}

static Node *reduced(const Op *op, Node *x, unsigned axes) {
  switch ((ReduceOperator)op->variant) {
  case PRODUCT: return g_reduce(MAP_MUL, x, axes);
  case LEAST: return g_reduce(MAP_MIN, x, axes);
  case GREATEST: return g_reduce(MAP_MAX, x, axes);
  case MEAN: return mean(x, axes);
  case L1: return g_reduce(MAP_ADD, g_unary(MAP_ABS, x), axes);
  case SUM_SQUARE: return g_reduce(MAP_ADD, g_mul(x, x), axes);
  case L2: return p_norm(op, x, axes, 2);
  case LOG_SUM: return g_unary(MAP_LOG, g_reduce(MAP_ADD, widened(x), axes));
  case LOG_SUM_EXP: return log_sum_exp(widened(x), axes);
  default: return g_reduce(MAP_ADD, x, axes);
  }
}

static void out_reduced(Op *op, Node *result, unsigned axes) {
  out(op, 0, attr_int(op, "keepdims", 1) ? result : drop_axes(result, axes));
}

static void lower_reduce(Op *op) {
  Node *x = in(op, 0);
  unsigned axes = axis_set(ints_setting(op, 1, "axes"), x->shape.rank);
  if (!axes && !attr_int(op, "noop_with_empty_axes", 0)) axes = axes_from(0, x->shape.rank);
  bool needs_floats = op->variant == L2 || op->variant == LOG_SUM || op->variant == LOG_SUM_EXP;
  Node *operand = needs_floats && !dtype_is_float(x->type) ? g_cast(x, DT_F64) : x;
  out_reduced(op, g_cast(reduced(op, operand, axes), x->type), axes);
}

static void lower_arg_extreme(Op *op) {
  Node *x = in(op, 0);
  int axis = checked_axis(attr_int(op, "axis", 0), x->shape.rank);
  REQUIRE(!dim_decide_eq(node_dim(x, axis), dim_const(0)), "axis %d is empty", axis);
  out_reduced(op, arg_extreme(op, (MapOp)op->variant, x, axis, attr_int(op, "select_last_index", 0)), 1U << axis);
}

static Node *reversed_if(bool reverse, Node *x) {
  Dim size = node_dim(x, -1);
  return reverse ? g_slice(x, x->shape.rank - 1, dim_plus(size, -1), size, -1) : x;
}

static void lower_cumulative(Op *op) {
  Node *x = in(op, 0);
  int last = x->shape.rank - 1, axis = checked_axis(in_int(op, 1, 0), x->shape.rank);
  bool reverse = attr_int(op, "reverse", 0), exclusive = attr_int(op, "exclusive", 0);
  if (is_for_cpu(op)) {
    out(op, 0, g_cast(g_scan_by((ScanRule){(MapOp)op->variant, axis, reverse, exclusive}, widened(x)), x->type));
    return;
  }
  x = reversed_if(reverse, g_move_axis(x, axis, last));
  if (exclusive) x = g_pad(x, last, dim_const(1), dim_const(-1), number_like(x, op->variant == MAP_MUL));
  out(op, 0, g_move_axis(reversed_if(reverse, g_scan((MapOp)op->variant, x)), last, axis));
}

static Node *log_add_exp(Node *a, Node *b) {
  Node *greater = g_binary(MAP_MAX, a, b), *zero = number_like(a, 0);
  // Equal infinities have no difference.
  Node *gap = g_select(g_binary(MAP_EQ, a, b), zero, g_sub(g_binary(MAP_MIN, a, b), greater));
  return g_add(greater, log_one_plus(g_unary(MAP_EXP, gap)));
}

// A Hillis-Steele scan. One shift for a whole line, and a plain scan of exponentials, would lose its small prefixes.
static void lower_log_cum_sum_exp(Op *op) {
  Node *y = widened(in(op, 0));
  int axis = checked_axis(attr_int(op, "axis", 0), y->shape.rank);
  for (int64_t step = 1; dim_decide_lt(dim_const(step), node_dim(y, axis)); step *= 2)
    y = log_add_exp(y, g_pad(y, axis, dim_const(step), dim_const(-step), number_like(y, -INFINITY)));
  out(op, 0, g_cast(y, in(op, 0)->type));
}

// As in a sort, NaN is the largest value. ArgMin would choose it.
static Node *first_in_order(const Op *op, Node *x, int axis, bool descending) {
  if (descending || !dtype_is_float(x->type)) return arg_extreme(op, descending ? MAP_MAX : MAP_MIN, x, axis, false);
  Node *least = g_reduce(MAP_MIN, g_select(is_nan(x), number_like(x, INFINITY), x), 1U << axis);
  Node *none = dim_as(x->graph, node_dim(x, axis), DT_I32);
  Node *places = g_cast(positions(x->graph, node_dim(x, axis), axis, x->shape.rank), DT_I32);
  Node *first = g_reduce(MAP_MIN, g_select(g_binary(MAP_EQ, x, least), places, none), 1U << axis);
  return g_cast(g_select(g_binary(MAP_EQ, first, none), number_like(first, 0), first), DT_I64);
}

static void lower_top_k(Op *op) {
  Node *x = in(op, 0), *indices;
  int last = x->shape.rank - 1, axis = checked_axis(attr_int(op, "axis", -1), x->shape.rank);
  Dim count = op->opset < 10 ? dim_const(attr_required_int(op, "k")) : in_dim(op, 1);
  REQUIRE(dim_decide_le(count, node_dim(x, axis)), "k is %lld, but axis %d of %s is shorter",
          (long long)dim_hint(count), axis, shape_string(op->arena, &x->shape));
  bool largest = attr_int(op, "largest", 1);
  // The CPU widens a vector at a time, but would read narrow keys one by one.
  Node *keys = is_for_cpu(op) && dtype_size(x->type) < 4 ? g_cast(x, DT_F32) : x;
  if (dim_is(count, 1))
    indices = first_in_order(op, x, axis, largest);
  else
    indices = g_move_axis(g_partial_sort(g_move_axis(keys, axis, last), (SortRule){largest, 1}, count), last, axis);
  out(op, 0, take_along(x, axis, indices));
  out(op, 1, indices);
}

#define REDUCE "data axes -> reduced : axes keepdims ~noop_with_empty_axes"

const Operator reduction_operators[] = {
    {"ArgMax", "", 1, 13, lower_arg_extreme, MAP_MAX, "data -> reduced : axis keepdims select_last_index"},
    {"ArgMin", "", 1, 13, lower_arg_extreme, MAP_MIN, "data -> reduced : axis keepdims select_last_index"},
    {"CumProd", "", 26, 26, lower_cumulative, MAP_MUL, "x axis -> y : exclusive reverse"},
    {"CumSum", "", 11, 14, lower_cumulative, MAP_ADD, "x axis -> y : exclusive reverse"},
    {"LogCumSumExp", "", 29, 29, lower_log_cum_sum_exp, 0, "X -> Y : axis"},
    {"ReduceL1", "", 1, 18, lower_reduce, L1, REDUCE},
    {"ReduceL2", "", 1, 18, lower_reduce, L2, REDUCE},
    {"ReduceLogSum", "", 1, 28, lower_reduce, LOG_SUM, REDUCE},
    {"ReduceLogSumExp", "", 1, 28, lower_reduce, LOG_SUM_EXP, REDUCE},
    {"ReduceMax", "", 1, 20, lower_reduce, GREATEST, REDUCE},
    {"ReduceMean", "", 1, 18, lower_reduce, MEAN, REDUCE},
    {"ReduceMin", "", 1, 20, lower_reduce, LEAST, REDUCE},
    {"ReduceProd", "", 1, 18, lower_reduce, PRODUCT, REDUCE},
    {"ReduceSum", "", 1, 13, lower_reduce, SUM, REDUCE},
    {"ReduceSumSquare", "", 1, 18, lower_reduce, SUM_SQUARE, REDUCE},
    {"TopK", "", 1, 24, lower_top_k, 0, "X K@10.. -> Values Indices : axis k@..9 largest ~sorted"},
    {0},
};
