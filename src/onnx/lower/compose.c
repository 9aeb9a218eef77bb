// Small shape, indexing and statistics helpers on top of the builders.
#include "onnx/lower/compose.h"

#include <math.h>

#include "onnx/lower/functions.h"

Node *dim_as(Graph *graph, Dim value, DType type) {
  if (dim_is_const(value) && dtype_is_float(type)) return g_number(graph, type, (double)value.constant);
  return g_cast(g_dim(graph, value), type);
}

Node *along_axis(Node *vector, int axis, int rank) {
  Shape shape = {0};
  for (int i = 0; i < rank; i++) shape_push(&shape, i == axis ? shape_count(&vector->shape) : dim_const(1));
  return g_reshape(vector, shape);
}

Node *positions(Graph *graph, Dim count, int axis, int rank) {
  return along_axis(g_iota(graph, SHAPE(count), graph_axis(graph, 0)), axis, rank);
}

Shape shape_spliced(const Shape *shape, int first, int end, Shape middle) {
  Shape result = shape_of(first, shape->dims);
  for (int i = 0; i < middle.rank; i++) shape_push(&result, middle.dims[i]);
  for (int i = end; i < shape->rank; i++) shape_push(&result, shape->dims[i]);
  return result;
}

Node *insert_axis(Node *x, int axis) { return g_reshape(x, shape_spliced(&x->shape, axis, axis, SHAPE(dim_const(1)))); }

Node *drop_axes(Node *x, unsigned axes) {
  Shape shape = {0};
  for (int i = 0; i < x->shape.rank; i++)
    if (!(axes >> i & 1U)) shape_push(&shape, x->shape.dims[i]);
  return g_reshape(x, shape);
}

Node *flattened(Node *x) { return g_reshape(x, SHAPE(shape_count(&x->shape))); }

Node *with_trailing_axes(Node *x, int rank) {
  Shape shape = x->shape;
  while (shape.rank < rank) shape_push(&shape, dim_const(1));
  return g_reshape(x, shape);
}

unsigned axis_set(Ints axes, int rank) {
  unsigned set = 0;
  for (int i = 0; i < axes.count; i++) set |= 1U << checked_axis(axes.at[i], rank);
  return set;
}

Node *clamped_index(Node *index, Dim size) {
  return g_binary(MAP_MAX, g_binary(MAP_MIN, index, dim_as(index->graph, dim_plus(size, -1), index->type)),
                  number_like(index, 0));
}

Node *take(Node *x, int axis, Node *indices) {
  Shape shape = shape_spliced(&x->shape, axis, axis + 1, indices->shape), at = {.rank = x->shape.rank};
  for (int i = 0; i < at.rank; i++)
    if (i != axis) at.dims[i] = graph_axis(x->graph, i < axis ? i : i + shape.rank - at.rank);
  Node *by_axis[MAX_RANK] = {0};
  by_axis[axis] = with_trailing_axes(indices, shape.rank - axis);
  return g_gather(x, shape, at, by_axis);
}

void require_indices_within(const Node *x, int axis, const Node *indices) {
  bool fits = indices->shape.rank == x->shape.rank;
  for (int i = 0; fits && i < x->shape.rank; i++)
    fits = i == axis || dim_decide_le(node_dim(indices, i), node_dim(x, i));
  REQUIRE(fits, "the indices %s do not fit the data %s", shape_string(x->graph->arena, &indices->shape),
          shape_string(x->graph->arena, &x->shape));
}

Node *take_along(Node *x, int axis, Node *indices) {
  require_indices_within(x, axis, indices);
  Node *by_axis[MAX_RANK] = {0};
  by_axis[axis] = indices;
  return g_gather(x, indices->shape, graph_axes(x->graph, x->shape.rank), by_axis);
}

Node *is_extreme(Node *x, Node *extreme) {
  Node *is_equal = g_binary(MAP_EQ, x, extreme);
  return dtype_is_float(x->type) ? g_binary(MAP_OR, is_equal, is_nan(x)) : is_equal;
}

// One reduction over keys with the value in the high bits and the position in the low ones. It pays for a GPU's long
// rows.
static Node *arg_extreme_by_keys(MapOp op, Node *x, int axis, bool prefer_last) {
  Node *magnitude = g_bitcast(g_unary(MAP_ABS, x), DT_I32), *negated = g_unary(MAP_NEG, magnitude);
  Node *is_negative = g_with_number(MAP_LT, x, 0);
  Node *rank = op == MAP_MAX ? g_select(is_negative, negated, magnitude) : g_select(is_negative, magnitude, negated);
  rank = g_cast(g_select(is_nan(x), number_like(rank, INT32_MAX), rank), DT_I64);
  double flip = prefer_last ? 0 : UINT32_MAX;
  Node *place = g_with_number(MAP_XOR, positions(x->graph, node_dim(x, axis), axis, x->shape.rank), flip);
  Node *best = g_reduce(MAP_MAX, g_binary(MAP_OR, g_with_number(MAP_SHL, rank, 32), place), 1U << axis);
  return g_with_number(MAP_XOR, g_with_number(MAP_AND, best, UINT32_MAX), flip);
}

Node *arg_extreme(const Op *owner, MapOp op, Node *x, int axis, bool prefer_last) {
  enum { LONG_ROW = 16384 };
  Graph *graph = x->graph;
  x = widened(x);
  Dim size = node_dim(x, axis);
  if (x->type == DT_F32 && dim_hint(size) > LONG_ROW && !is_for_cpu(owner))
    return arg_extreme_by_keys(op, x, axis, prefer_last);
  Node *least_preferred = dim_as(graph, prefer_last ? dim_const(0) : dim_plus(size, -1), DT_I32);
  Node *candidates = g_select(is_extreme(x, g_reduce(op, x, 1U << axis)),
                              g_cast(positions(graph, size, axis, x->shape.rank), DT_I32), least_preferred);
  return g_cast(g_reduce(prefer_last ? MAP_MAX : MAP_MIN, candidates, 1U << axis), DT_I64);
}

// A sum of 64-bit integers may not fit, so their halves are summed apart, and divided as two digits.
static Node *integer_mean(Node *x, unsigned axes, Dim count) {
  Node *wide = x->type == DT_U64 ? x : g_cast(x, DT_I64), *divisor = dim_as(x->graph, count, wide->type);
  if (dtype_bits(x->type) < 64) return g_cast(g_div(g_reduce(MAP_ADD, wide, axes), divisor), x->type);
  if (!dim_decide_le_or(count, dim_const(INT32_MAX), true))
    fail(ERROR_UNSUPPORTED, "a mean of over %d integers of 64 bits is not supported", INT32_MAX);
  Node *low = g_reduce(MAP_ADD, g_with_number(MAP_AND, x, UINT32_MAX), axes);
  Node *high = g_add(g_reduce(MAP_ADD, g_with_number(MAP_SHR, x, 32), axes), g_with_number(MAP_SHR, low, 32));
  Node *rest =
      g_add(g_with_number(MAP_SHL, g_binary(MAP_REM, high, divisor), 32), g_with_number(MAP_AND, low, UINT32_MAX));
  Node *whole = g_add(g_with_number(MAP_SHL, g_div(high, divisor), 32), g_div(rest, divisor));
  if (x->type == DT_U64) return whole;
  Node *fraction_sign = clamp(g_binary(MAP_REM, rest, divisor), -1, 1);
  Node *overshoots = g_with_number(MAP_LT, g_mul(clamp(whole, -1, 1), fraction_sign), 0);
  return g_select(overshoots, g_add(whole, fraction_sign), whole);
}

Node *mean(Node *x, unsigned axes) {
  Dim count = dim_const(1);
  for (int i = 0; i < x->shape.rank; i++)
    if (axes >> i & 1U) count = dim_mul(count, node_dim(x, i));
  if (!dtype_is_float(x->type)) return integer_mean(x, axes, count);
  // A cast would round a symbolic count to a half.
  Node *wide = dim_is_const(count) ? x : widened(x);
  return g_cast(g_div(g_reduce(MAP_ADD, wide, axes), dim_as(x->graph, count, wide->type)), x->type);
}

// The greatest magnitude where its power would come near the ends of float32's range, and 1 elsewhere.
static Node *norm_unit(Node *magnitudes, unsigned axes, double order) {
  Node *peak = g_reduce(MAP_MAX, magnitudes, axes);
  double bound = exp2(64 / order);
  Node *is_ordinary = g_binary(MAP_EQ, clamp(peak, 1 / bound, bound), peak);
  Node *is_usable =
      g_binary(MAP_AND, g_binary(MAP_LT, number_like(peak, 0), peak), g_with_number(MAP_LT, peak, INFINITY));
  return g_select(g_binary(MAP_AND, is_usable, logical_not(is_ordinary)), peak, number_like(peak, 1));
}

// Blue's algorithm, which reads float32 data once: it also sums the squares at two other scales, for a plain sum that
// overflows or is too near the subnormals.
static Node *euclidean_norm(Node *x, unsigned axes) {
  Node *plain = g_reduce(MAP_ADD, g_mul(x, x), axes), *sum = plain, *scale = number_like(x, 1);
  Node *misfits[] = {g_with_number(MAP_EQ, plain, INFINITY), g_with_number(MAP_LT, plain, 0x1p-64)};
  for (int i = 0; i < COUNT_OF(misfits); i++) {
    Node *factor = number_like(x, i ? 0x1p90 : 0x1p-80), *scaled = g_mul(x, factor);
    sum = g_select(misfits[i], g_reduce(MAP_ADD, g_mul(scaled, scaled), axes), sum);
    scale = g_select(misfits[i], factor, scale);
  }
  return g_div(g_unary(MAP_SQRT, sum), scale);
}

Node *p_norm(const Op *owner, Node *x, unsigned axes, double order) {
  // On a CPU a second pass over a tile is cheap, and products that underflow are slow.
  if (order == 2 && x->type != DT_F16 && dtype_widened(x->type) == DT_F32 && !is_for_cpu(owner))
    return euclidean_norm(widened(x), axes);
  Node *magnitudes = g_unary(MAP_ABS, widened(x));
  bool stays_in_range = order <= (x->type == DT_F16 ? 4 : 1);
  Node *unit = stays_in_range ? number_like(magnitudes, 1) : norm_unit(magnitudes, axes, order);
  if (order == 2 && !stays_in_range) {
    // Within these bounds the unit's reciprocal is a normal number, and multiplying by it is quicker than dividing.
    double bound = unit->type == DT_F64 ? 0x1p1000 : 0x1p100;
    Node *scale = reciprocal(clamp(unit, 1 / bound, bound)), *scaled = g_mul(widened(x), scale);
    return g_div(g_unary(MAP_SQRT, g_reduce(MAP_ADD, g_mul(scaled, scaled), axes)), scale);
  }
  Node *sum = g_reduce(MAP_ADD, g_with_number(MAP_POW, g_div(magnitudes, unit), order), axes);
  return g_mul(g_with_number(MAP_POW, sum, 1 / order), unit);
}

Node *log_sum_exp_of_shifted(Node *x, unsigned axes) {
  Node *wide = widened(x), *is_greatest = g_with_number(MAP_EQ, wide, 0), *terms = g_unary(MAP_EXP, wide);
  Node *others = g_reduce(MAP_ADD, g_select(is_greatest, number_like(wide, 0), terms), axes);
  // Each of the greatest adds 1 to the plain sum.
  Node *ties = g_with_number(MAP_SUB, g_unary(MAP_ROUND, g_sub(g_reduce(MAP_ADD, terms, axes), others)), 1);
  return g_cast(log_one_plus(g_add(others, ties)), x->type);
}

Node *log_softmax(Node *x, int axis) {
  Node *wide = widened(x), *shifted = g_sub(wide, g_reduce(MAP_MAX, wide, 1U << axis));
  return g_cast(g_sub(shifted, log_sum_exp_of_shifted(shifted, 1U << axis)), x->type);
}

Normalized normalize(Node *x, unsigned axes, double epsilon, bool centered) {
  Node *wide = widened(x), *average = centered ? mean(wide, axes) : NULL;
  Node *deviation = centered ? g_sub(wide, average) : wide;
  Node *variance = mean(g_mul(deviation, deviation), axes);
  Node *inverse = reciprocal(g_unary(MAP_SQRT, g_with_number(MAP_ADD, variance, epsilon)));
  return (Normalized){g_cast(g_mul(deviation, inverse), x->type), average, inverse};
}

Node *scale_and_shift(Node *x, Node *scale, Node *shift) {
  if (scale) x = g_mul(x, g_cast(scale, x->type));
  return shift ? g_add(x, g_cast(shift, x->type)) : x;
}
