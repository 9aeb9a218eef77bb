// Integer GEMMs and convolutions: 8-bit tensors less their zero points, multiplied in int32.
#include "onnx/lower/window.h"
#include "onnx/ops/quantized.h"

static Node *centered(Quantized q) {
  REQUIRE(dtype_is_byte(q.value->type), "an integer product takes int8 or uint8, not %s", dtype_name(q.value->type));
  REQUIRE(!q.zero_point || q.zero_point->type == q.value->type, "a zero point must have its tensor's type, %s",
          dtype_name(q.value->type));
  Node *values = g_cast(q.value, DT_I32);
  return q.zero_point ? g_broadcast(g_sub(values, g_cast(q.zero_point, DT_I32)), q.value->shape) : values;
}

static Node *per_row(Node *parameter) {
  return parameter && parameter->shape.rank == 1 ? insert_axis(parameter, 1) : parameter;
}

static Node *integer_matmul(Quantized a, Quantized b) {
  a.zero_point = per_row(a.zero_point);
  Node *left = centered(a);
  return g_matmul(left, centered(b));
}

Node *quantized_matmul(Quantized a, Quantized b, Node *bias) {
  Node *sums = g_cast(plus_optional(integer_matmul(a, b), bias), DT_F32);
  return g_mul(sums, g_mul(per_row(a.scale), b.scale));
}

static Node *integer_conv(Op *op, Quantized x, Quantized w) {
  if (w.zero_point) w.zero_point = with_trailing_axes(w.zero_point, w.value->shape.rank);
  Node *image = centered(x);
  return convolve(op, image, centered(w), NULL);
}

static void lower_mat_mul_integer(Op *op) {
  Quantized a = in_quantized(op, 0, -1, 2);
  out(op, 0, integer_matmul(a, in_quantized(op, 1, -1, 3)));
}

static void lower_conv_integer(Op *op) {
  Quantized x = in_quantized(op, 0, -1, 2);
  out(op, 0, integer_conv(op, x, in_quantized(op, 1, -1, 3)));
}

static void lower_qlinear_mat_mul(Op *op) {
  Quantized a = in_quantized(op, 0, 1, 2);
  out_quantized(op, quantized_matmul(a, in_quantized(op, 3, 4, 5), NULL), 6, a.value->type);
}

static void lower_qlinear_conv(Op *op) {
  Quantized x = in_quantized(op, 0, 1, 2), w = in_quantized(op, 3, 4, 5);
  Node *sums = integer_conv(op, x, w);
  if (has_input(op, 8)) sums = g_add(sums, along_axis(in(op, 8), 1, sums->shape.rank));
  Node *scale = along_axis(g_mul(x.scale, w.scale), 1, sums->shape.rank);
  out_quantized(op, dequantize(sums, scale, NULL), 6, x.value->type);
}

static void lower_qgemm(Op *op) {
  Quantized a = in_quantized(op, 0, 1, 2), b = in_quantized(op, 3, 4, 5);
  if (attr_int(op, "transA", 0)) a.value = swap_last_axes(a.value);
  if (attr_int(op, "transB", 0)) b.value = swap_last_axes(b.value);
  a.scale = g_with_number(MAP_MUL, a.scale, attr_float(op, "alpha", 1));
  Node *y = quantized_matmul(a, b, in_optional(op, 6));
  if (has_input(op, 7))
    out_quantized(op, y, 7, a.value->type);
  else
    out(op, 0, y);
}

static void lower_dynamic_quantize_mat_mul(Op *op) {
  Quantized a = quantize_by_range(in(op, 0));
  Node *y = quantized_matmul(a, in_quantized(op, 1, 2, 3), NULL);
  out(op, 0, plus_optional(y, in_optional(op, 4)));
}

// The scales broadcast over the result as in the Mul that was fused, which may have had them in either order. So a
// vector is always for the columns.
static void lower_mat_mul_integer_to_float(Op *op) {
  Quantized a = in_quantized(op, 0, 2, 4), b = in_quantized(op, 1, 3, 5);
  Node *y = dequantize(integer_matmul(a, b), g_mul(a.scale, b.scale), NULL);
  out(op, 0, g_cast(plus_optional(y, in_optional(op, 6)), in(op, 2)->type));
}

const Operator integer_gemm_operators[] = {
    {"ConvInteger", "", 10, 10, lower_conv_integer, 0,
     "x w x_zero_point w_zero_point -> y : ceil_mode=0 group " WINDOW_ATTRIBUTES},
    {"MatMulInteger", "", 10, 10, lower_mat_mul_integer, 0, "A B a_zero_point b_zero_point -> Y"},
    {"QLinearConv", "", 10, 10, lower_qlinear_conv, 0,
     "x x_scale x_zero_point w w_scale w_zero_point y_scale y_zero_point B -> y : ceil_mode=0 "
     "group " WINDOW_ATTRIBUTES},
    {"QLinearMatMul", "", 10, 21, lower_qlinear_mat_mul, 0,
     "a a_scale a_zero_point b b_scale b_zero_point y_scale y_zero_point -> y"},
    {"DynamicQuantizeMatMul", MICROSOFT_DOMAIN, 1, 1, lower_dynamic_quantize_mat_mul, 0,
     "A B b_scale b_zero_point bias -> Y"},
    {"MatMulIntegerToFloat", MICROSOFT_DOMAIN, 1, 1, lower_mat_mul_integer_to_float, 0,
     "A B a_scale b_scale a_zero_point b_zero_point bias -> Y"},
    {"QGemm", MICROSOFT_DOMAIN, 1, 1, lower_qgemm, 0,
     "A a_scale a_zero_point B b_scale b_zero_point C y_scale y_zero_point -> Y : alpha transA transB"},
    {0},
};
