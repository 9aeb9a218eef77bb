// Converts between narrow elements and the types that graphs have, with element-wise primitives.
#include "onnx/lower/narrow.h"

#include <math.h>

#include "graph/dequantized.h"
#include "narrow_float.h"
#include "onnx/lower/compose.h"

enum { F32_MANTISSA = 23, F32_BIAS = 127 };

static Node *equals(Node *x, double value) { return g_with_number(MAP_EQ, x, value); }
static Node *above(Node *x, double value) { return g_binary(MAP_LT, number_like(x, value), x); }
static Node *replaced(Node *x, Node *where, double value) { return g_select(where, number_like(x, value), x); }

Shape storage_shape(DType type, Shape shape) {
  if (!dtype_is_packed(type)) return shape;
  int bits = dtype_bits(type);
  Dim count = shape_count(&shape);
  return SHAPE(8 % bits ? dim_ceil_div(dim_times(count, bits), dim_const(8))
                        : dim_ceil_div(count, dim_const(8 / bits)));
}

Node *regroup_bits(Node *fields, int from, int to, Dim count) {
  Graph *graph = fields->graph;
  DType type = MAX(from, to) <= 32 ? DT_U32 : DT_U64;
  int last = fields->shape.rank - 1, latest_start = 0;
  for (int i = 1; i < from; i++) latest_start = MAX(latest_start, i * to % from);
  Shape shape = shape_spliced(&fields->shape, last, last + 1, SHAPE(count)), at = graph_axes(graph, shape.rank);
  Dim start = dim_times(at.dims[last], to), first = dim_div(start, dim_const(from));
  Node *skipped = g_cast(g_iota(graph, shape, dim_mod(start, dim_const(from))), type), *result = NULL;
  for (int i = 0; i * from < latest_start + to; i++) {
    at.dims[last] = dim_plus(first, i);
    Node *field = g_cast(g_padded_view(fields, shape, at, NULL), type);
    result = i ? g_binary(MAP_OR, result, g_binary(MAP_SHL, field, g_sub(number_like(field, i * from), skipped)))
               : g_binary(MAP_SHR, field, skipped);
  }
  return g_binary(MAP_AND, result, g_literal(graph, type, (Shape){0}, (Scalar){.integer = INT64_MAX >> (63 - to)}));
}

// The codes that tensor_from_codes has packed into this tensor, or NULL. Quantised activations thus skip the packing.
static Node *codes_before_packing(Tensor tensor) {
  enum { MOST_STEPS = 8 };
  Node *node = tensor.node;
  for (int i = 0; i < MOST_STEPS && node->input_count; i++) {
    node = node->inputs[0];
    if (node->type == DT_U8 && node->prim == PRIM_MAP &&
        dim_same(shape_count(&node->shape), shape_count(&tensor.shape)))
      return tensor_from_codes(node, tensor.type).node == tensor.node ? g_reshape(node, tensor.shape) : NULL;
  }
  return NULL;
}

Node *tensor_codes(Tensor tensor) {
  if (!dtype_is_packed(tensor.type)) return tensor.node;
  Node *known = tensor.type == DT_F4E2M1 ? codes_before_packing(tensor) : NULL;
  if (known) return known;
  Graph *graph = tensor.node->graph;
  int bits = dtype_bits(tensor.type);
  if (8 % bits)
    return g_reshape(g_cast(regroup_bits(tensor.node, 8, bits, shape_count(&tensor.shape)), DT_U8), tensor.shape);
  Node *shifts = g_cast(g_iota(graph, SHAPE(dim_const(8 / bits)), dim_times(graph_axis(graph, 0), bits)), DT_U8);
  Node *codes = g_with_number(MAP_AND, g_binary(MAP_SHR, insert_axis(tensor.node, 1), shifts), (1 << bits) - 1);
  return g_reshape(g_slice(flattened(codes), 0, dim_const(0), shape_count(&tensor.shape), 1), tensor.shape);
}

Tensor tensor_from_codes(Node *codes, DType type) {
  if (!dtype_is_packed(type)) return (Tensor){codes, type, codes->shape};
  Node *bytes =
      g_cast(regroup_bits(flattened(codes), dtype_bits(type), 8, storage_shape(type, codes->shape).dims[0]), DT_U8);
  return (Tensor){bytes, type, codes->shape};
}

static Node *decode_float(Node *codes, NarrowFloat format) {
  Node *magnitude = g_with_number(MAP_AND, codes, format.sign - 1);
  Node *rebiased = g_with_number(MAP_ADD, magnitude, (F32_BIAS - format.bias) << format.mantissa);
  Node *normal = g_bitcast(g_with_number(MAP_SHL, rebiased, F32_MANTISSA - format.mantissa), DT_F32);
  Node *subnormal = g_with_number(MAP_MUL, g_cast(magnitude, DT_F32), ldexp(1, 1 - format.bias - format.mantissa));
  Node *value = g_select(g_with_number(MAP_LT, magnitude, 1 << format.mantissa), subnormal, normal);
  if (format.largest_code < format.sign - 1) value = replaced(value, above(magnitude, format.largest_code), NAN);
  if (format.infinity_code != NO_CODE) value = replaced(value, equals(magnitude, format.infinity_code), INFINITY);
  value = g_select(g_with_number(MAP_LT, codes, format.sign), value, g_unary(MAP_NEG, value));
  return format.nan_code == format.sign ? replaced(value, equals(codes, format.sign), NAN) : value;
}

Node *tensor_decode(Tensor tensor) {
  Node *codes = tensor_codes(tensor);
  NarrowFloat format = narrow_float_format(tensor.type);
  if (dtype_is_coded(tensor.type)) return g_cast(g_bitcast(codes, tensor.type), DT_F32);
  if (tensor.type == DT_F4E2M1) return float4_values(codes);
  if (dtype_is_narrow(tensor.type) && format.sign) return decode_float(g_cast(codes, DT_I32), format);
  if (tensor.type != DT_I4 && tensor.type != DT_I2) return codes;
  int sign = 1 << (dtype_bits(tensor.type) - 1);
  return g_with_number(MAP_SUB, g_cast(g_with_number(MAP_XOR, codes, sign), DT_I8), sign);
}

static Node *magnitude_bits(Node *x) { return g_with_number(MAP_AND, g_bitcast(x, DT_U32), INT32_MAX); }

// The code of the nearest magnitude, were the format's exponent unbounded.
static Node *rounded_code(Node *x, NarrowFloat format) {
  int dropped = F32_MANTISSA - format.mantissa;
  Node *bits = magnitude_bits(x), *magnitude = g_unary(MAP_ABS, x);
  Node *is_odd = g_with_number(MAP_AND, g_with_number(MAP_SHR, bits, dropped), 1);
  Node *rounded =
      g_with_number(MAP_SHR, g_add(g_with_number(MAP_ADD, bits, (1 << (dropped - 1)) - 1), is_odd), dropped);
  Node *normal = g_with_number(MAP_SUB, rounded, (F32_BIAS - format.bias) << format.mantissa);
  Node *steps = g_with_number(MAP_MUL, magnitude, ldexp(1, format.bias - 1 + format.mantissa));
  Node *is_subnormal = g_with_number(MAP_LT, magnitude, ldexp(1, 1 - format.bias));
  return g_select(is_subnormal, g_cast(g_unary(MAP_ROUND, steps), DT_U32), normal);
}

static Node *encode_float(Node *x, NarrowFloat format, bool saturate) {
  Node *code = rounded_code(x, format);
  int overflow = format.infinity_code != NO_CODE ? format.infinity_code : format.nan_code;
  if (saturate || overflow == NO_CODE) overflow = format.largest_code;
  code = replaced(code, above(code, format.largest_code), overflow);
  code = replaced(code, is_nan(x), format.nan_code != NO_CODE ? format.nan_code : format.sign);
  Node *is_negative = g_with_number(MAP_LT, g_bitcast(x, DT_I32), 0);
  if (format.nan_code == format.sign) is_negative = g_binary(MAP_AND, is_negative, above(code, 0));
  return g_select(is_negative, g_with_number(MAP_OR, code, format.sign), code);
}

Tensor tensor_encode_exponent(Node *values, ExponentRounding rounding, bool saturate) {
  static const int CARRY[] = {[ROUND_UP] = (1 << F32_MANTISSA) - 1, [ROUND_NEAREST] = 1 << (F32_MANTISSA - 1)};
  Node *x = g_cast(values, DT_F32), *bits = magnitude_bits(x);
  Node *code = g_with_number(MAP_SHR, g_with_number(MAP_ADD, bits, CARRY[rounding]), F32_MANTISSA);
  // The smallest value is a subnormal float32.
  int smallest = 1 << (F32_MANTISSA - 1);
  code = replaced(code, g_with_number(MAP_LE, bits, smallest), 0);
  code = saturate ? g_with_number(MAP_MIN, code, 254) : replaced(code, g_with_number(MAP_LT, bits, smallest), 255);
  return tensor_from_codes(g_cast(replaced(code, is_nan(x), 255), DT_U8), DT_F8E8M0);
}

Tensor tensor_encode(Node *values, DType type, bool saturate) {
  if (!dtype_is_narrow(type)) return tensor_of(g_cast(values, type));
  if (type == DT_F8E8M0) return tensor_encode_exponent(values, ROUND_UP, saturate);
  if (dtype_is_float8(type) && saturate) return tensor_from_codes(g_bitcast(g_cast(values, type), DT_U8), type);
  NarrowFloat format = narrow_float_format(type);
  Node *codes = format.sign ? encode_float(g_cast(values, DT_F32), format, saturate)
                            : g_with_number(MAP_AND, g_cast(values, DT_I32), (1 << dtype_bits(type)) - 1);
  return tensor_from_codes(g_cast(codes, DT_U8), type);
}
