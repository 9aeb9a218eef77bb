// Experimental operators of ONNX's first opsets, which old models still use. They mean what ONNX Runtime makes of them.
#include "onnx/ops/parts.h"

static void lower_scale(Op *op) { out(op, 0, g_with_number(MAP_MUL, in(op, 0), attr_float(op, "scale", 1))); }

static void lower_image_scaler(Op *op) {
  Node *x = in_ranked(op, 0, 4), *y = g_with_number(MAP_MUL, x, attr_float(op, "scale", 1));
  Reals bias = attr_floats(op, "bias");
  if (bias.count) {
    REQUIRE(dim_decide_eq(node_dim(x, 1), dim_const(bias.count)), "attribute 'bias' has %d elements for the input %s",
            bias.count, shape_string(op->arena, &x->shape));
    y = g_add(y, along_axis(constant_of_reals(op->graph, x->type, SHAPE(dim_const(bias.count)), bias.at), 1, 4));
  }
  out(op, 0, y);
}

static void lower_parametric_softplus(Op *op) {
  Node *curve = softplus(g_with_number(MAP_MUL, in(op, 0), attr_float(op, "beta", 1)));
  out(op, 0, g_with_number(MAP_MUL, curve, attr_float(op, "alpha", 1)));
}

// The borders are left, top, right and bottom. Where 'scale' gives a height and a width, the last two do not count.
static void lower_crop(Op *op) {
  Node *x = in_ranked(op, 0, 4), *y = x;
  Ints border = attr_ints(op, "border"), sizes = attr_ints(op, "scale");
  REQUIRE(border.count == 4 && (!sizes.count || sizes.count == 2), "'border' needs 4 elements, and 'scale' 2 or none");
  for (int i = 0; i < 2; i++) {
    Dim start = dim_const(border.at[1 - i]), room = dim_sub(node_dim(x, 2 + i), start);
    Dim size = sizes.count ? dim_const(sizes.at[i]) : dim_sub(room, dim_const(border.at[3 - i]));
    REQUIRE(start.constant >= 0 && dim_decide_le(dim_const(0), size) && dim_decide_le(size, room),
            "the crop does not lie within the input %s", shape_string(op->arena, &x->shape));
    y = g_slice(y, 2 + i, start, size, 1);
  }
  out(op, 0, y);
}

const Operator experimental_operators[] = {
    {"Crop", "", 1, 10, lower_crop, 0, "input -> output : border scale"},
    {"ImageScaler", "", 1, 10, lower_image_scaler, 0, "input -> output : bias scale"},
    {"ParametricSoftplus", "", 1, 10, lower_parametric_softplus, 0, "X -> Y : alpha beta"},
    {"Scale", "", 1, 10, lower_scale, 0, "input -> output : scale"},
    {0},
};
