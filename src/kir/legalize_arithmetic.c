// Arithmetic that shading languages lack, or leave undefined at the edges, in terms of what they all have.
#include <float.h>
#include <math.h>

#include "kir/math.h"
#include "kir/rewrite.h"

static Val single(KirBuilder *k, double value) { return k_real(k, KIR_F32, value); }
static Val bits_of(KirBuilder *k, Val x) { return k_convert(k, KIR_BITCAST, KIR_I32, x); }
static Val either(KirBuilder *k, Val a, Val b) { return k_binary(k, KIR_OR, a, b); }

static Val nan_extreme(KirBuilder *k, bool is_max, Val a, Val b) {
  Val b_wins = is_max ? k_binary(k, KIR_LT, a, b) : k_binary(k, KIR_LT, b, a);
  return k_select(k, either(k, b_wins, k_binary(k, KIR_NE, b, b)), b, a);
}

static Val magnitude(KirBuilder *k, Val x) { return k_unary(k, KIR_ABS, x); }

// One Newton step. The estimate stays if the step is not finite, or if the least of the numbers involved is so small
// that a device may flush parts of the residual to zero.
static Val refine(KirBuilder *k, Val estimate, Val residual, Val slope, Val least) {
  Val better = k_fma(k, residual, slope, estimate);
  Val is_finite = k_binary(k, KIR_LE, magnitude(k, better), single(k, FLT_MAX));
  return k_select(k, k_both(k, is_finite, k_binary(k, KIR_LT, single(k, 0x1p-90), least)), better, estimate);
}

static Val exact_quotient(KirBuilder *k, Val a, Val b) {
  Val quotient = k_binary(k, KIR_DIV, a, b), residual = k_residual(k, k_unary(k, KIR_NEG, b), quotient, a);
  Val least = k_binary(k, KIR_MIN, k_binary(k, KIR_MIN, magnitude(k, a), magnitude(k, b)), magnitude(k, quotient));
  return refine(k, quotient, residual, k_unary(k, KIR_FAST_RCP, b), least);
}

static Val exact_root(KirBuilder *k, Val x) {
  Val root = k_unary(k, KIR_SQRT, x), slope = k_mul(k, k_unary(k, KIR_FAST_RSQRT, x), single(k, 0.5));
  return refine(k, root, k_residual(k, k_unary(k, KIR_NEG, root), root, x), slope, x);
}

static Val saturate(KirBuilder *k, KirOp op, KirType type, Val x) {
  bool is_signed = op == KIR_CONVERT;
  KirType real = k_type(k, x);
  double limit = ldexp(1, kir_type_bits(type) - is_signed);
  Val top = k_real(k, real, limit), bottom = k_real(k, real, is_signed ? -limit : 0);
  Val inside = k_select(k, k_binary(k, KIR_LT, x, top), k_binary(k, KIR_MAX, x, bottom), k_real(k, real, 0));
  Val largest = k_integer(k, type, (int64_t)(kir_truncate(type, UINT64_MAX) >> is_signed));
  return k_select(k, k_binary(k, KIR_LE, top, x), largest, k_convert(k, op, type, inside));
}

// Drops the low bits, rounding to the nearest and ties to even.
static Val round_off(KirBuilder *k, Val bits, int dropped) {
  Val is_odd = k_with(k, KIR_AND, k_with(k, KIR_USHR, bits, dropped), 1);
  return k_with(k, KIR_USHR, k_add(k, k_plus(k, bits, (1 << (dropped - 1)) - 1), is_odd), dropped);
}

static Val narrow_to_bf16(KirBuilder *k, Val x) {
  return k_select(k, k_binary(k, KIR_NE, x, x), k_int(k, 0x7fc0), round_off(k, bits_of(k, x), 16));
}

static Val narrow_to_f16(KirBuilder *k, Val x) {
  enum { INFINITE = 0x7c00, NOT_A_NUMBER = 0x7e00, SIGN = 0x8000, BIAS_GAP = (127 - 15) << 23 };
  Val size = magnitude(k, x);
  Val normal = k_with(k, KIR_UMIN, round_off(k, k_plus(k, bits_of(k, size), -BIAS_GAP), 13), INFINITE);
  // Just above 0.5, float32 has the spacing of the subnormal halves, so the addition does the rounding.
  Val subnormal = k_sub(k, bits_of(k, k_add(k, size, single(k, 0.5))), bits_of(k, single(k, 0.5)));
  Val half = k_select(k, k_binary(k, KIR_LT, size, single(k, 0x1p-14)), subnormal, normal);
  half = k_select(k, k_binary(k, KIR_NE, x, x), k_int(k, NOT_A_NUMBER), half);
  return either(k, half, k_with(k, KIR_AND, k_with(k, KIR_USHR, bits_of(k, x), 16), SIGN));
}

// A cast to a narrower float stays in a wide register, so it is a narrowing followed by a widening. Drivers cancel such
// a pair even when it is marked NoContraction (NVIDIA's does), so there the rounding is hidden from them.
// If the old instruction ends such a round trip, this returns the new value that was rounded, and otherwise no value.
static Val round_trip_source(const KirRewrite *rewrite, const KirInstruction *widening) {
  if (widening->op != KIR_UNPACK_HALF && (widening->op != KIR_CONVERT || widening->type != KIR_F64)) return 0;
  const KirInstruction *narrowing = rewrite->sources[widening->operands[0]];
  const Val *x = narrowing->operands;
  bool is_pair =
      widening->op == KIR_CONVERT
          ? narrowing->op == KIR_CONVERT && narrowing->type == KIR_F32 && rewrite->old->values.items[x[0]] == KIR_F64
          : narrowing->op == KIR_PACK_HALVES && x[0] == x[1] && narrowing->attributes.packed.type == DT_F16 &&
                widening->attributes.packed.type == DT_F16;
  return is_pair ? rewrite->values[x[0]] : 0;
}

// Adding 2^29 times a number's leading bit leaves it the 24 bits of a float32, rounded to the nearest.
static Val round_to_single(KirBuilder *k, Val x) {
  Val bits = k_convert(k, KIR_BITCAST, KIR_I64, x), overflow = k_real(k, KIR_F64, 0x1p128);
  Val leading = k_convert(k, KIR_BITCAST, KIR_F64, k_with(k, KIR_AND, bits, INT64_C(0x7ff) << 52));
  leading = k_binary(k, KIR_MIN, k_binary(k, KIR_MAX, leading, k_real(k, KIR_F64, FLT_MIN)), overflow);
  Val addend = k_mul(k, leading, k_real(k, KIR_F64, 0x1p29));
  Val size = k_sub(k, k_add(k, magnitude(k, x), addend), addend);
  size = k_select(k, k_binary(k, KIR_LE, overflow, size), k_real(k, KIR_F64, INFINITY), size);
  return k_convert(k, KIR_BITCAST, KIR_F64,
                   either(k, k_convert(k, KIR_BITCAST, KIR_I64, size), k_with(k, KIR_AND, bits, INT64_MIN)));
}

static Val round_to_half(const KirRewrite *rewrite, Val x) {
  KirBuilder *k = rewrite->k;
  if (kir_target(k)->lacks_float16 || !rewrite->hidden_zero) return k_unpack_half(k, DT_F16, narrow_to_f16(k, x), 0);
  return k_unpack_half(k, DT_F16, k_binary(k, KIR_XOR, k_pack_halves(k, DT_F16, x, x), rewrite->hidden_zero), 0);
}

// Rounding twice equals rounding once, so a cast that is only stored takes the one hardware conversion of the store.
static Val unrounded_operand(const KirRewrite *rewrite, int operand) {
  Val source = round_trip_source(rewrite, rewrite->sources[rewrite->instruction->operands[operand]]);
  return source ? source : rewrite->operands[operand];
}

static Val pack_halves(const KirRewrite *rewrite) {
  KirBuilder *k = rewrite->k;
  bool is_f16 = rewrite->instruction->attributes.packed.type == DT_F16;
  Val low = is_f16 ? unrounded_operand(rewrite, 0) : rewrite->operands[0];
  Val high = is_f16 ? unrounded_operand(rewrite, 1) : rewrite->operands[1];
  if (is_f16 && !kir_target(k)->lacks_float16) return k_pack_halves(k, DT_F16, low, high);
  Val (*narrow)(KirBuilder *, Val) = is_f16 ? narrow_to_f16 : narrow_to_bf16;
  return either(k, narrow(k, low), k_with(k, KIR_SHL, narrow(k, high), 16));
}

static Val widen_bf16(KirBuilder *k, Val word, bool is_high) {
  Val bits = is_high ? k_with(k, KIR_AND, word, -0x10000) : k_with(k, KIR_SHL, word, 16);
  return k_convert(k, KIR_BITCAST, KIR_F32, bits);
}

static Val high_product_by_halves(KirBuilder *k, Val a, Val b) {
  Val a_low = k_with(k, KIR_AND, a, UINT32_MAX), a_high = k_with(k, KIR_USHR, a, 32);
  Val b_low = k_with(k, KIR_AND, b, UINT32_MAX), b_high = k_with(k, KIR_USHR, b, 32);
  Val middle = k_add(k, k_mul(k, a_high, b_low), k_with(k, KIR_USHR, k_mul(k, a_low, b_low), 32));
  Val other = k_add(k, k_mul(k, a_low, b_high), k_with(k, KIR_AND, middle, UINT32_MAX));
  return k_add(k, k_add(k, k_mul(k, a_high, b_high), k_with(k, KIR_USHR, middle, 32)), k_with(k, KIR_USHR, other, 32));
}

static Val permute_bytes(KirBuilder *k, const Val *words, int selector) {
  Val result = k_int(k, 0);
  for (int i = 0; i < 4; i++) {
    int from = selector >> 4 * i & 7,
        bytes = i % 2 == 0 && from % 2 == 0 && (selector >> (4 * i + 4) & 7) == from + 1 ? 2 : 1;
    Val field = k_with(k, KIR_AND, k_with(k, KIR_USHR, words[from / 4], (int64_t)from % 4 * 8), (1 << 8 * bytes) - 1);
    result = either(k, result, k_with(k, KIR_SHL, field, (int64_t)8 * i));
    i += bytes - 1;
  }
  return result;
}

Val legalize_arithmetic(const KirRewrite *rewrite) {
  KirBuilder *k = rewrite->k;
  const KirInstruction *instruction = rewrite->instruction;
  const Val *x = rewrite->operands;
  KirOp op = instruction->op;
  KirType type = instruction->type;
  bool is_rough = type == KIR_F32 && kir_target(k)->divides_roughly;
  Val rounded = round_trip_source(rewrite, instruction);
  if (rounded) return type == KIR_F64 ? round_to_single(k, rounded) : round_to_half(rewrite, rounded);
  switch (op) {
  case KIR_NAN_MIN:
  case KIR_NAN_MAX: return nan_extreme(k, op == KIR_NAN_MAX, x[0], x[1]);
  case KIR_DIV: return is_rough ? exact_quotient(k, x[0], x[1]) : 0;
  case KIR_SQRT: return is_rough ? exact_root(k, x[0]) : 0;
  case KIR_REM: return k_sub(k, x[0], k_mul(k, k_binary(k, KIR_DIV, x[0], x[1]), x[1]));
  case KIR_UMULHI: return type == KIR_I64 ? high_product_by_halves(k, x[0], x[1]) : 0;
  case KIR_FMA: return kir_is_integer(type) ? k_add(k, k_mul(k, x[0], x[1]), x[2]) : 0;
  case KIR_CONVERT:
  case KIR_UCONVERT: return kir_is_integer(type) && kir_is_float(k_type(k, x[0])) ? saturate(k, op, type, x[0]) : 0;
  case KIR_AND_OR: return either(k, k_binary(k, KIR_AND, x[0], x[1]), x[2]);
  case KIR_PERMUTE_BYTES: return permute_bytes(k, x, instruction->attributes.selector);
  case KIR_PACK_HALVES: return pack_halves(rewrite);
  case KIR_UNPACK_HALF:
    return instruction->attributes.packed.type == DT_BF16 ? widen_bf16(k, x[0], instruction->attributes.packed.half)
                                                          : 0;
  default: return 0;
  }
}
