// Changes of element type.
#include "onnx/lower/narrow.h"

static DType target_type(Op *op) {
  attr_required_int(op, "to");
  DType type = attr_type(op, "to", DT_NONE);
  REQUIRE(type != DT_NONE, "attribute 'to' names no type");
  return type;
}

static void cast_to(Op *op, DType type) {
  if (type == DT_STRING) run_on_host(op);
  Tensor x = in_tensor(op, 0);
  bool saturate = attr_int(op, "saturate", 1);
  ExponentRounding rounding = (ExponentRounding)attr_choice(op, "round_mode");
  if (type == x.type)
    out_tensor(op, 0, x);
  else if (type == DT_F8E8M0)
    out_tensor(op, 0, tensor_encode_exponent(tensor_decode(x), rounding, saturate));
  else
    out_tensor(op, 0, tensor_encode(tensor_decode(x), type, saturate));
}

static void lower_cast(Op *op) { cast_to(op, target_type(op)); }
static void lower_cast_like(Op *op) { cast_to(op, in_tensor(op, 1).type); }

static void lower_bit_cast(Op *op) {
  Tensor x = in_tensor(op, 0);
  DType type = target_type(op);
  REQUIRE(dtype_bits(type) == dtype_bits(x.type), "the bits of %s cannot be read as %s", dtype_name(x.type),
          dtype_name(type));
  out_tensor(op, 0, (Tensor){g_bitcast(x.node, dtype_is_narrow(type) ? DT_U8 : type), type, x.shape});
}

const Operator cast_operators[] = {
    {"BitCast", "", 26, 26, lower_bit_cast, 0, "input -> output : to"},
    {"Cast", "", 6, 28, lower_cast, 0, "input -> output : round_mode=up|down|nearest saturate to"},
    {"CastLike", "", 15, 25, lower_cast_like, 0, "input target_type -> output : round_mode=up|down|nearest saturate"},
    {0},
};
