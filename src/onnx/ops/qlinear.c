// The com.microsoft operators that dequantise their inputs, apply a plain operator and quantise its result.
#include "onnx/lower/window.h"
#include "onnx/ops/quantized.h"

// The tensor at this input, which its scale and zero point follow.
static Node *in_dequantized(Op *op, int index) {
  Quantized q = in_quantized(op, index, index + 1, index + 2);
  return dequantize(q.value, q.scale, q.zero_point);
}

static void out_unary(Op *op, Node *y) { out_quantized(op, y, 3, in(op, 0)->type); }

static void lower_binary(Op *op) {
  Node *a = in_dequantized(op, 0);
  out_quantized(op, g_binary((MapOp)op->variant, a, in_dequantized(op, 3)), 6, in(op, 0)->type);
}

static void lower_sigmoid(Op *op) { out_unary(op, g_unary(MAP_SIGMOID, in_dequantized(op, 0))); }

static void lower_leaky_relu(Op *op) {
  out_unary(op, activate("LeakyRelu", in_dequantized(op, 0), attr_floats(op, "alpha")));
}

static void lower_softmax(Op *op) {
  Node *x = in_dequantized(op, 0);
  Shape shape = x->shape;
  int axis = checked_axis(attr_int(op, "axis", -1), shape.rank);
  if (attr_required_int(op, "opset") < 13)
    x = g_reshape(x, shape_spliced(&shape, axis, shape.rank, SHAPE(shape_product(&shape, axis, shape.rank))));
  out_unary(op, g_reshape(g_softmax(x, axis), shape));
}

// The variant says whether the window is the whole image. With count_include_pad, ONNX Runtime divides by the whole
// window here, unlike in its AveragePool.
static void lower_average_pool(Op *op) {
  Node *x = in_dequantized(op, 0);
  int rank = x->shape.rank, channel_axis = attr_int(op, "channels_last", 0) ? rank - 1 : 1;
  x = g_move_axis(x, channel_axis, 1);
  Node *y = op->variant ? mean(x, axes_from(2, rank)) : average_pool(op, x, attr_int(op, "count_include_pad", 0));
  out_unary(op, g_move_axis(y, 1, channel_axis));
}

static void lower_concat(Op *op) {
  int count = (op->node->input_count - 2) / 3;
  REQUIRE(count > 0 && op->node->input_count == 2 + 3 * count, "each part needs a scale and a zero point");
  Node **parts = NEW(op->arena, Node *, count);
  for (int i = 0; i < count; i++) parts[i] = in_dequantized(op, 2 + 3 * i);
  int axis = checked_axis(attr_required_int(op, "axis"), parts[0]->shape.rank);
  out_quantized(op, g_concat(parts, count, axis), 0, in(op, 2)->type);
}

static void lower_where(Op *op) {
  Node *condition = in(op, 0), *if_true = in_dequantized(op, 1);
  out_quantized(op, g_select(condition, if_true, in_dequantized(op, 4)), 7, in(op, 1)->type);
}

const Operator qlinear_operators[] = {
    {"QLinearAdd", MICROSOFT_DOMAIN, 1, 1, lower_binary, MAP_ADD,
     "A A_scale A_zero_point B B_scale B_zero_point C_scale C_zero_point -> C"},
    {"QLinearAveragePool", MICROSOFT_DOMAIN, 1, 1, lower_average_pool, false,
     "X x_scale x_zero_point y_scale y_zero_point -> Y : ceil_mode channels_last count_include_pad " WINDOW_ATTRIBUTES},
    {"QLinearConcat", MICROSOFT_DOMAIN, 1, 1, lower_concat, 0, "Y_scale Y_zero_point inputs* -> Y : axis"},
    {"QLinearGlobalAveragePool", MICROSOFT_DOMAIN, 1, 1, lower_average_pool, true,
     "X x_scale x_zero_point y_scale y_zero_point -> Y : channels_last"},
    {"QLinearLeakyRelu", MICROSOFT_DOMAIN, 1, 1, lower_leaky_relu, 0,
     "X X_scale X_zero_point Y_scale Y_zero_point -> Y : alpha"},
    {"QLinearMul", MICROSOFT_DOMAIN, 1, 1, lower_binary, MAP_MUL,
     "A A_scale A_zero_point B B_scale B_zero_point C_scale C_zero_point -> C"},
    {"QLinearSigmoid", MICROSOFT_DOMAIN, 1, 1, lower_sigmoid, 0, "X X_scale X_zero_point Y_scale Y_zero_point -> Y"},
    {"QLinearSoftmax", MICROSOFT_DOMAIN, 1, 1, lower_softmax, 0,
     "X X_scale x_zero_point y_scale y_zero_point -> Y : axis opset"},
    {"QLinearWhere", MICROSOFT_DOMAIN, 1, 1, lower_where, 0,
     "condition X x_scale x_zero_point Y y_scale y_zero_point z_scale z_zero_point -> Z"},
    {0},
};
