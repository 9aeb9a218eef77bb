// Conversions between real and linearly quantised tensors.
#include <math.h>
#include <string.h>

#include "onnx/lower/narrow.h"
#include "onnx/ops/quantized.h"

static bool is_narrow_integer(DType type) { return type == DT_U4 || type == DT_I4 || type == DT_U2 || type == DT_I2; }

Tensor saturated(Node *whole_numbers, DType type) {
  int bits = dtype_bits(type);
  if (bits >= 32) return tensor_of(g_cast(whole_numbers, type));
  double low = dtype_is_signed(type) || type == DT_I4 || type == DT_I2 ? -ldexp(1, bits - 1) : 0;
  Node *bounded = clamp(whole_numbers, low, low + ldexp(1, bits) - 1);
  return tensor_encode(dtype_is_narrow(type) ? g_cast(bounded, DT_I8) : bounded, type, true);
}

Node *dequantize(Node *x, Node *scale, Node *zero_point) {
  x = g_cast(x, DT_F32);
  if (zero_point) x = g_sub(x, g_cast(zero_point, DT_F32));
  return scale_and_shift(x, scale, NULL);
}

Tensor round_to_quantized(Node *x, Node *zero_point, DType type) {
  REQUIRE(!dtype_is_float(type) && type != DT_BOOL && type != DT_STRING, "%s is not a quantised type",
          dtype_name(type));
  if (dtype_is_narrow(type) && !is_narrow_integer(type)) return tensor_encode(plus_optional(x, zero_point), type, true);
  return saturated(plus_optional(g_unary(MAP_ROUND, x), zero_point), type);
}

Quantized quantize_by_range(Node *x) {
  x = g_cast(x, DT_F32);
  unsigned axes = axes_from(0, x->shape.rank);
  Node *low = g_with_number(MAP_MIN, drop_axes(g_reduce(MAP_MIN, x, axes), axes), 0);
  Node *high = g_with_number(MAP_MAX, drop_axes(g_reduce(MAP_MAX, x, axes), axes), 0);
  Node *step = g_with_number(MAP_DIV, g_sub(high, low), UINT8_MAX), *one = number_like(x, 1);
  Node *scale = g_select(g_with_number(MAP_EQ, step, 0), one, step);
  Node *zero_point = round_to_quantized(g_div(g_unary(MAP_NEG, low), scale), NULL, DT_U8).node;
  return (Quantized){round_to_quantized(g_div(x, scale), zero_point, DT_U8).node, scale, zero_point};
}

static Node *scalar_if_single(Node *x) {
  return x && dim_decide_eq(shape_count(&x->shape), dim_const(1)) ? g_reshape(x, (Shape){0}) : x;
}

// Zero points are often given for each channel although they are all the same, and one number is far cheaper.
static Node *literal_if_uniform(Node *x) {
  if (!x || x->prim != PRIM_CONSTANT || !dtype_is_byte(x->type)) return x;
  size_t count = (size_t)shape_count(&x->shape).constant;
  const char *values = constant_inspect(x);
  if (memcmp(values, values + 1, count - 1) != 0) return x;
  return g_literal(x->graph, x->type, x->shape, scalar_load(x->type, values, 0));
}

static Node *in_parameter(Op *op, int index) {
  return index < 0 ? NULL : scalar_if_single(literal_if_uniform(in_optional(op, index)));
}

Quantized in_quantized(Op *op, int value, int scale, int zero_point) {
  Quantized quantized = {.value = in(op, value)};
  if (scale >= 0) quantized.scale = g_cast(scalar_if_single(in(op, scale)), DT_F32);
  quantized.zero_point = in_parameter(op, zero_point);
  return quantized;
}

void out_quantized(Op *op, Node *real, int scale, DType type) {
  Node *zero_point = in_parameter(op, scale + 1);
  Node *values = g_div(real, g_cast(scalar_if_single(in(op, scale)), DT_F32));
  out_tensor(op, 0, round_to_quantized(values, zero_point, zero_point ? zero_point->type : type));
}

// A scale or zero point for the whole tensor, for each position along an axis or for each block along it.
static Node *in_spread_parameter(Op *op, int index, const Shape *shape) {
  enum { ZERO_POINT = 2 };
  if (!has_input(op, index)) return NULL;
  Tensor given = in_tensor(op, index);
  if (index == ZERO_POINT) given.node = literal_if_uniform(given.node);
  Node *parameter = scalar_if_single(g_cast(tensor_decode(given), DT_F32));
  // Packed elements are unpacked by their position, so no literal comes of a literal.
  if (dtype_is_packed(given.type) && node_is_number(given.node, 0))
    parameter = g_literal(op->graph, DT_F32, parameter->shape, (Scalar){0});
  if (!parameter->shape.rank) return parameter;
  int axis = checked_axis(attr_int(op, "axis", 1), shape->rank);
  int64_t block = attr_int(op, "block_size", 0);
  REQUIRE(parameter->shape.rank == (block ? shape->rank : 1), "input %d has the shape %s, which does not fit %s", index,
          shape_string(op->arena, &parameter->shape), shape_string(op->arena, shape));
  parameter =
      block ? repeat_elements(parameter, axis, block, shape->dims[axis]) : along_axis(parameter, axis, shape->rank);
  return g_broadcast(parameter, *shape);
}

static void lower_quantize(Op *op) {
  Node *x = in(op, 0), *scale = in_spread_parameter(op, 1, &x->shape);
  Node *zero_point = in_spread_parameter(op, 2, &x->shape);
  DType type = zero_point ? in_tensor(op, 2).type : attr_type(op, "output_dtype", DT_U8);
  DType precision = attr_type(op, "precision", in_tensor(op, 1).type);
  if (!dtype_is_half(precision)) precision = DT_F32;
  x = widened(g_cast(x, precision));
  Node *values = widened(g_cast(g_div(x, widened(g_cast(scale, precision))), precision));
  bool may_overflow = dtype_is_narrow(type) && !dtype_is_packed(type) && !attr_int(op, "saturate", 1);
  out_tensor(op, 0,
             may_overflow ? tensor_encode(plus_optional(values, zero_point), type, false)
                          : round_to_quantized(values, zero_point, type));
}

static void lower_dequantize(Op *op) {
  Node *x = tensor_decode(in_tensor(op, 0)), *scale = in_spread_parameter(op, 1, &x->shape);
  DType scale_type = in_tensor(op, 1).type;
  DType type = attr_type(op, "output_dtype", dtype_is_float(scale_type) ? scale_type : DT_F32);
  REQUIRE(dtype_is_float(type), "the output cannot be of type %s", dtype_name(type));
  out(op, 0, g_cast(dequantize(x, scale, in_spread_parameter(op, 2, &x->shape)), type));
}

static void lower_dynamic_quantize(Op *op) {
  Quantized y = quantize_by_range(in(op, 0));
  out(op, 0, y.value);
  out(op, 1, y.scale);
  out(op, 2, y.zero_point);
}

#define QUANTIZE "x y_scale y_zero_point -> y : ~axis ~block_size ~output_dtype precision ~saturate"
#define DEQUANTIZE "x x_scale x_zero_point -> y : ~axis ~block_size output_dtype"

const Operator quantize_operators[] = {
    {"DequantizeLinear", "", 10, 28, lower_dequantize, 0, DEQUANTIZE},
    {"DynamicQuantizeLinear", "", 11, 11, lower_dynamic_quantize, 0, "x -> y y_scale y_zero_point"},
    {"QuantizeLinear", "", 10, 28, lower_quantize, 0, QUANTIZE},
    {"DequantizeLinear", MICROSOFT_DOMAIN, 1, 1, lower_dequantize, 0, DEQUANTIZE},
    {"QuantizeLinear", MICROSOFT_DOMAIN, 1, 1, lower_quantize, 0, QUANTIZE},
    {0},
};
