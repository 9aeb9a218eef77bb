// The element-wise operations as kernel instructions. map_op_apply defines their results.
#include "kernels/core/element.h"
#include "kir/math.h"

static Val real(KirBuilder *k, double value) { return k_real(k, KIR_F32, value); }

// Brings a KIR_I32 back into the range of a narrow type.
static Val wrap(KirBuilder *k, DType type, Val value) {
  return dtype_size(type) < 4 ? element_unpack(k, type, value, 0) : value;
}

static Val cast(KirBuilder *k, DType to, DType from, Val x) {
  if (dtype_is_coded(from)) return code_decode(k, from, x);
  if (dtype_is_coded(to)) return float8_encode(k, to, x);
  KirType type = register_type(to);
  if (from == DT_BOOL) {
    Val one = dtype_is_float(to) ? k_real(k, type, 1) : k_integer(k, type, 1);
    return k_select(k, x, one, element_literal(k, to, (Scalar){0}));
  }
  if (to == DT_BOOL) return k_binary(k, KIR_NE, x, element_literal(k, from, (Scalar){0}));
  DType integer = dtype_is_float(from) ? to : from;
  bool is_unsigned = integer == DT_U32 || integer == DT_U64;
  if (type != k_type(k, x)) x = k_convert(k, is_unsigned ? KIR_UCONVERT : KIR_CONVERT, type, x);
  if (dtype_is_half(to)) return k_unpack_half(k, to, k_pack_halves(k, to, x, x), 0);
  return wrap(k, to, x);
}

static Val bitcast(KirBuilder *k, DType to, DType from, Val x) {
  if (dtype_size(to) >= 4)
    return register_type(to) == k_type(k, x) ? x : k_convert(k, KIR_BITCAST, register_type(to), x);
  if (from == DT_BOOL) x = cast(k, DT_U8, from, x);
  return element_unpack(k, to, dtype_is_half(from) ? k_pack_halves(k, from, x, x) : x, 0);
}

// NVIDIA's Vulkan driver spends four more instructions on the range of a reciprocal, and none on that of its root.
static Val reciprocal_of_one_plus(KirBuilder *k, Val x) {
  x = k_add(k, x, real(k, 1));
  if (!kir_target(k)->has_fragments) return k_unary(k, KIR_FAST_RCP, x);
  return k_mul(k, k_unary(k, KIR_FAST_RSQRT, x), k_unary(k, KIR_FAST_RSQRT, x));
}

static Val relaxed_tanh(KirBuilder *k, Val x) {
  if (kir_target(k)->mma_k) return k_unary(k, KIR_FAST_TANH, x);
  Val growth = k_unary(k, KIR_FAST_EXP2, k_mul(k, x, real(k, 2 * LOG2_E)));
  return k_fma(k, reciprocal_of_one_plus(k, growth), real(k, -2), real(k, 1));
}

// erf(x) is tanh of an odd polynomial to 4e-5, and has reached 1 where the polynomial would turn back.
Val element_relaxed_erf(KirBuilder *k, Val x, double scale) {
  double cube = scale * scale * scale;
  Val square = k_binary(k, KIR_MIN, k_mul(k, x, x), real(k, 16 / (scale * scale)));
  Val slope = k_fma(k, square, real(k, -0.00178619 * cube * scale * scale), real(k, 0.10408205 * cube));
  slope = k_fma(k, slope, square, real(k, 1.12814313 * scale));
  return relaxed_tanh(k, k_mul(k, x, slope));
}

// Takes whole turns off the angle, in two parts so that large angles stay accurate. Adding 1.5 * 2^23 rounds.
static Val relaxed_wave(KirBuilder *k, KirOp op, Val x) {
  Val turns = k_sub(k, k_fma(k, x, real(k, 0.15915494309189535), real(k, 0x1.8p23)), real(k, 0x1.8p23));
  x = k_fma(k, turns, real(k, -6.2831854820251465), x);
  return k_unary(k, op, k_fma(k, turns, real(k, 1.7484555314695172e-7), x));
}

static Val relaxed_operation(KirBuilder *k, MapOp op, const Val *x) {
  switch (op) {
  case MAP_DIV:
    if (k_is_const(k, x[1], &(int64_t){0})) return k_mul(k, x[0], k_binary(k, KIR_DIV, real(k, 1), x[1]));
    return k_mul(k, x[0], k_unary(k, KIR_FAST_RCP, x[1]));
  case MAP_EXP: return k_unary(k, KIR_FAST_EXP2, k_mul(k, x[0], real(k, LOG2_E)));
  case MAP_SIGMOID: return reciprocal_of_one_plus(k, k_unary(k, KIR_FAST_EXP2, k_mul(k, x[0], real(k, -LOG2_E))));
  case MAP_TANH: return relaxed_tanh(k, x[0]);
  case MAP_SIN:
  case MAP_COS:
    return kir_target(k)->mma_k || kir_target(k)->has_fragments
               ? relaxed_wave(k, op == MAP_SIN ? KIR_FAST_SIN : KIR_FAST_COS, x[0])
               : 0;
  case MAP_ERF: return element_relaxed_erf(k, x[0], 1);
  default: return 0;
  }
}

static const KirOp PLAIN[MAP_OP_COUNT] = {
    [MAP_NEG] = KIR_NEG,   [MAP_ABS] = KIR_ABS,     [MAP_NOT] = KIR_NOT,     [MAP_FLOOR] = KIR_FLOOR,
    [MAP_CEIL] = KIR_CEIL, [MAP_ROUND] = KIR_ROUND, [MAP_SQRT] = KIR_SQRT,   [MAP_ADD] = KIR_ADD,
    [MAP_SUB] = KIR_SUB,   [MAP_MUL] = KIR_MUL,     [MAP_DIV] = KIR_DIV,     [MAP_AND] = KIR_AND,
    [MAP_OR] = KIR_OR,     [MAP_XOR] = KIR_XOR,     [MAP_EQ] = KIR_EQ,       [MAP_LT] = KIR_LT,
    [MAP_LE] = KIR_LE,     [MAP_MIN] = KIR_NAN_MIN, [MAP_MAX] = KIR_NAN_MAX,
};

static Val plain(KirBuilder *k, MapOp op, const Val *x) {
  return map_op_arity(op) == 1 ? k_unary(k, PLAIN[op], x[0]) : k_binary(k, PLAIN[op], x[0], x[1]);
}

static Val float_operation(KirBuilder *k, MapOp op, const Val *x) {
  switch (op) {
  case MAP_EXP: return k_exp(k, x[0]);
  case MAP_LOG: return k_log(k, x[0]);
  case MAP_SIN: return k_sin(k, x[0]);
  case MAP_COS: return k_cos(k, x[0]);
  case MAP_TANH: return k_tanh(k, x[0]);
  case MAP_ERF: return k_erf(k, x[0]);
  case MAP_SIGMOID: return k_sigmoid(k, x[0]);
  case MAP_REM: return k_fmod(k, x[0], x[1]);
  case MAP_POW: return k_pow(k, x[0], x[1]);
  default: return plain(k, op, x);
  }
}

static Val shift(KirBuilder *k, MapOp op, DType type, const Val *x) {
  int bits = dtype_bits(type);
  Val is_short = k_with(k, KIR_ULT, x[1], bits);
  Val count = k_select(k, is_short, bits == 64 ? k_convert(k, KIR_CONVERT, KIR_I32, x[1]) : x[1], k_int(k, bits - 1));
  if (op == MAP_SHR && dtype_is_signed(type)) return k_binary(k, KIR_SHR, x[0], count);
  Val shifted = k_binary(k, op == MAP_SHL ? KIR_SHL : KIR_USHR, x[0], count);
  return wrap(k, type, k_select(k, is_short, shifted, element_literal(k, type, (Scalar){0})));
}

static Val integer_operation(KirBuilder *k, MapOp op, DType type, const Val *x) {
  bool is_signed = dtype_is_signed(type);
  switch (op) {
  case MAP_ABS: return is_signed ? wrap(k, type, plain(k, op, x)) : x[0];
  case MAP_DIV:
  case MAP_REM: {
    KirOp divide = op == MAP_DIV ? (is_signed ? KIR_DIV : KIR_UDIV) : (is_signed ? KIR_REM : KIR_UREM);
    Val zero = element_literal(k, type, (Scalar){0});
    return wrap(k, type, k_select(k, k_binary(k, KIR_EQ, x[1], zero), zero, k_binary(k, divide, x[0], x[1])));
  }
  case MAP_MIN: return k_binary(k, is_signed ? KIR_MIN : KIR_UMIN, x[0], x[1]);
  case MAP_MAX: return k_binary(k, is_signed ? KIR_MAX : KIR_UMAX, x[0], x[1]);
  case MAP_SHL:
  case MAP_SHR: return shift(k, op, type, x);
  case MAP_EQ: return plain(k, op, x);
  case MAP_LT: return k_binary(k, is_signed ? KIR_LT : KIR_ULT, x[0], x[1]);
  case MAP_LE: return is_signed ? plain(k, op, x) : k_unary(k, KIR_NOT, k_binary(k, KIR_ULT, x[1], x[0]));
  default: return wrap(k, type, plain(k, op, x));
  }
}

static Val boolean_operation(KirBuilder *k, MapOp op, DType type, const Val *x) {
  if (op == MAP_NOT || op == MAP_AND || op == MAP_OR || op == MAP_XOR) return plain(k, op, x);
  Val bytes[2] = {0};
  for (int i = 0; i < map_op_arity(op); i++) bytes[i] = cast(k, DT_U8, DT_BOOL, x[i]);
  Val result = integer_operation(k, op, DT_U8, bytes);
  return k_type(k, result) == KIR_BOOL ? result : cast(k, type, DT_U8, result);
}

Val element_apply(KirBuilder *k, MapOp op, DType type, DType operand_type, const Val *operands, bool relaxed) {
  if (op == MAP_SELECT) return k_select(k, operands[0], operands[1], operands[2]);
  if (op == MAP_CAST) return cast(k, type, operand_type, operands[0]);
  if (op == MAP_BITCAST) return bitcast(k, type, operand_type, operands[0]);
  if (operand_type == DT_BOOL) return boolean_operation(k, op, type, operands);
  if (!dtype_is_float(operand_type)) return integer_operation(k, op, operand_type, operands);
  Val quick = relaxed && operand_type != DT_F64 ? relaxed_operation(k, op, operands) : 0;
  return quick ? quick : float_operation(k, op, operands);
}

Val element_combine(KirBuilder *k, MapOp op, DType type, Val a, Val b) {
  return element_apply(k, op, type, type, (Val[3]){a, b}, false);
}
