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

// What sets apart the operators of NVIDIA's Model Optimizer that are otherwise ONNX's.
enum { TO_FLOAT8 = 1, HAS_EXPONENT_BYTES };

// A scale or zero point for the whole tensor, for each position along an axis or for each block along it.
static Node *in_spread_parameter(Op *op, int index, const Shape *shape) {
  enum { ZERO_POINT = 2 };
  if (!has_input(op, index)) return NULL;
  Tensor given = in_tensor(op, index);
  if (op->variant == HAS_EXPONENT_BYTES) {
    REQUIRE(given.type == DT_U8 || given.type == DT_F8E8M0, "the scales must be exponents, and not of type %s",
            dtype_name(given.type));
    given.type = DT_F8E8M0;
  }
  if (index == ZERO_POINT) given.node = literal_if_uniform(given.node);
  Node *parameter = scalar_if_single(g_cast(tensor_decode(given), DT_F32));
  // Packed elements are unpacked by their position, so no literal comes of a literal.
  if (dtype_is_packed(given.type) && node_is_number(given.node, 0))
    parameter = g_literal(op->graph, DT_F32, parameter->shape, (Scalar){0});
  if (!parameter->shape.rank) return parameter;
  int axis = checked_axis(attr_int(op, "axis", op->variant == HAS_EXPONENT_BYTES ? -1 : 1), shape->rank);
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
  DType usual = op->variant == TO_FLOAT8 ? DT_F8E4M3FN : DT_U8;
  DType type = zero_point ? in_tensor(op, 2).type : attr_type(op, "output_dtype", usual);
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

// The MXFP8 or NVFP4 of an activation, with a scale for each block that takes its largest magnitude to the top of the
// elements' range. MXFP8 rounds that up to a power of two. NVFP4 divides it by input 1, and rounds it to float8.
static void lower_block_quantize(Op *op) {
  Node *x = in(op, 0);
  REQUIRE(dtype_is_float(x->type), "the input cannot be of type %s", dtype_name(x->type));
  x = g_cast(x, DT_F32);
  bool is_mx = op->variant != DT_F4E2M1;
  DType type = (DType)op->variant;
  int axis = checked_axis(attr_int(op, "axis", -1), x->shape.rank);
  int64_t block = attr_required_int(op, "block_size");
  REQUIRE(block > 0 && block <= INT16_MAX, "block_size cannot be %lld", (long long)block);
  Dim length = node_dim(x, axis), blocks = dim_ceil_div(length, dim_const(block));
  Node *whole = with_length(x, axis, dim_times(blocks, block));
  Node *grouped = g_reshape(whole, shape_spliced(&x->shape, axis, axis + 1, SHAPE(blocks, dim_const(block))));
  Node *largest = drop_axes(g_reduce(MAP_MAX, g_unary(MAP_ABS, grouped), 2U << axis), 2U << axis);
  Node *step = g_with_number(MAP_DIV, largest, is_mx ? 448 : 6);
  Node *overall = is_mx ? NULL : g_cast(scalar_if_single(in(op, 1)), DT_F32);
  REQUIRE(!overall || !overall->shape.rank, "the scale must be one number");
  Tensor scales = is_mx ? tensor_encode(step, DT_F8E8M0, true) : tensor_encode(g_div(step, overall), DT_F8E4M3FN, true);
  step = scale_and_shift(tensor_decode(scales), overall, NULL);
  step = g_select(g_with_number(MAP_EQ, step, 0), number_like(step, 1), step);
  Node *values = g_reshape(g_div(grouped, insert_axis(step, axis + 1)), whole->shape);
  out_tensor(op, 0, tensor_encode(with_length(values, axis, length), type, true));
  out_tensor(op, 1, is_mx ? tensor_of(scales.node) : scales);
}

#define QUANTIZE "x y_scale y_zero_point -> y : ~axis ~block_size ~output_dtype precision ~saturate"
#define DEQUANTIZE "x x_scale x_zero_point -> y : ~axis ~block_size output_dtype"

const Operator quantize_operators[] = {
    {"DequantizeLinear", "", 10, 28, lower_dequantize, 0, DEQUANTIZE},
    {"DynamicQuantizeLinear", "", 11, 11, lower_dynamic_quantize, 0, "x -> y y_scale y_zero_point"},
    {"QuantizeLinear", "", 10, 28, lower_quantize, 0, QUANTIZE},
    {"DequantizeLinear", MICROSOFT_DOMAIN, 1, 1, lower_dequantize, 0, DEQUANTIZE},
    {"QuantizeLinear", MICROSOFT_DOMAIN, 1, 1, lower_quantize, 0, QUANTIZE},
    {"DequantizeLinear", TRT_DOMAIN, 1, 1, lower_dequantize, 0, DEQUANTIZE},
    {"QuantizeLinear", TRT_DOMAIN, 1, 1, lower_quantize, 0, QUANTIZE},
    {"TRT_FP4DynamicQuantize", TRT_DOMAIN, 1, 1, lower_block_quantize, DT_F4E2M1,
     "x scale -> y y_scale : axis block_size scale_type=17"},
    {"TRT_FP8DequantizeLinear", TRT_DOMAIN, 1, 1, lower_dequantize, 0, DEQUANTIZE},
    {"TRT_FP8QuantizeLinear", TRT_DOMAIN, 1, 1, lower_quantize, TO_FLOAT8, QUANTIZE},
    {"TRT_MXFP8DequantizeLinear", TRT_DOMAIN, 1, 1, lower_dequantize, HAS_EXPONENT_BYTES,
     "x x_scale !x_zero_point -> y : ~axis ~block_size output_dtype"},
    {"TRT_MXFP8DynamicQuantize", TRT_DOMAIN, 1, 1, lower_block_quantize, DT_F8E4M3FN,
     "x -> y y_scale : axis block_size output_dtype=17"},
    {0},
};
