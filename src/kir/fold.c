// Constant folding: the result of each pure instruction on known bits. The interpreter computes with it too.
#include <float.h>
#include <math.h>
#include <string.h>

#include "kir/ops.h"

uint64_t kir_truncate(KirType type, uint64_t bits) { return bits & UINT64_MAX >> (64 - kir_type_bits(type)); }

int64_t kir_signed(KirType type, uint64_t bits) { return type == KIR_I32 ? (int32_t)(uint32_t)bits : (int64_t)bits; }

static float single_of(uint64_t bits) {
  uint32_t word = (uint32_t)bits;
  float value;
  memcpy(&value, &word, sizeof value);
  return value;
}

static uint64_t single_bits(float value) {
  uint32_t word;
  memcpy(&word, &value, sizeof word);
  return word;
}

double kir_real(KirType type, uint64_t bits) {
  if (type == KIR_F32) return single_of(bits);
  double value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

uint64_t kir_real_bits(KirType type, double value) {
  if (type == KIR_F32) return single_bits((float)value);
  uint64_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static uint64_t high_product(uint64_t a, uint64_t b) {
  uint64_t a_low = (uint32_t)a, a_high = a >> 32, b_low = (uint32_t)b, b_high = b >> 32;
  uint64_t middle = a_high * b_low + (a_low * b_low >> 32);
  return a_high * b_high + (middle >> 32) + ((a_low * b_high + (uint32_t)middle) >> 32);
}

static uint64_t fold_integer_unary(KirOp op, KirType type, uint64_t a) {
  if (op == KIR_NOT) return ~a;
  return op == KIR_NEG || kir_signed(type, a) < 0 ? 0 - a : a;
}

static uint64_t fold_integer(KirOp op, KirType type, const uint64_t *operands) {
  if (op == KIR_NEG || op == KIR_ABS || op == KIR_NOT) return fold_integer_unary(op, type, operands[0]);
  uint64_t a = operands[0], b = operands[1];
  int64_t x = kir_signed(type, a), y = kir_signed(type, b);
  unsigned count = (unsigned)b & (type == KIR_I64 ? 63 : 31);
  switch (op) {
  case KIR_ADD: return a + b;
  case KIR_SUB: return a - b;
  case KIR_MUL: return a * b;
  case KIR_FMA: return a * b + operands[2];
  case KIR_DIV: return !y ? UINT64_MAX : y == -1 ? 0 - a : (uint64_t)(x / y);
  case KIR_REM: return !y ? UINT64_MAX : y == -1 ? 0 : (uint64_t)(x % y);
  case KIR_UDIV: return b ? a / b : UINT64_MAX;
  case KIR_UREM: return b ? a % b : UINT64_MAX;
  case KIR_UMULHI: return type == KIR_I32 ? a * b >> 32 : high_product(a, b);
  case KIR_MIN: return x < y ? a : b;
  case KIR_MAX: return x > y ? a : b;
  case KIR_UMIN: return MIN(a, b);
  case KIR_UMAX: return MAX(a, b);
  case KIR_AND: return a & b;
  case KIR_OR: return a | b;
  case KIR_XOR: return a ^ b;
  case KIR_SHL: return a << count;
  case KIR_SHR: return x < 0 ? ~(~(uint64_t)x >> count) : a >> count;
  case KIR_USHR: return a >> count;
  case KIR_EQ: return a == b;
  case KIR_NE: return a != b;
  case KIR_LT: return x < y;
  case KIR_LE: return x <= y;
  case KIR_ULT: return a < b;
  default: fail(ERROR_INTERNAL, "internal error: %s does not take %s", kir_op_info(op)->name, kir_type_name(type));
  }
}

static double flush(double value) { return fabs(value) < FLT_MIN ? copysign(0, value) : value; }

// Minus zero counts as less than zero.
static double lesser(double a, double b) { return isnan(a) || b < a || (a == b && signbit(b)) ? b : a; }

// A double has more than twice the digits of a float, so rounding its sum, product, quotient or root again is exact.
static double real_result(KirOp op, KirType type, const uint64_t *operands) {
  double a = kir_real(type, operands[0]);
  switch (op) {
  case KIR_FLOOR: return floor(a);
  case KIR_CEIL: return ceil(a);
  case KIR_ROUND: return nearbyint(a);
  case KIR_TRUNC: return trunc(a);
  case KIR_SQRT: return sqrt(a);
  case KIR_FAST_EXP2: return flush(exp2(a));
  case KIR_FAST_RCP: return flush(1 / flush(a));
  case KIR_FAST_RSQRT: return 1 / sqrt(flush(a));
  case KIR_FAST_SIN: return sin(a);
  case KIR_FAST_COS: return cos(a);
  case KIR_FAST_TANH: return tanh(a);
  default: break;
  }
  double b = kir_real(type, operands[1]);
  switch (op) {
  case KIR_ADD: return a + b;
  case KIR_SUB: return a - b;
  case KIR_MUL: return a * b;
  case KIR_DIV: return a / b;
  case KIR_FMA:
    return type == KIR_F32 ? fmaf((float)a, (float)b, single_of(operands[2])) : fma(a, b, kir_real(type, operands[2]));
  case KIR_MIN: return lesser(a, b);
  case KIR_MAX: return -lesser(-a, -b);
  case KIR_CLAMP_ABS: return copysign(lesser(fabs(a), b), a);
  case KIR_NAN_MIN: return isnan(a) || isnan(b) ? NAN : lesser(a, b);
  case KIR_NAN_MAX: return isnan(a) || isnan(b) ? NAN : -lesser(-a, -b);
  default: fail(ERROR_INTERNAL, "internal error: %s does not take %s", kir_op_info(op)->name, kir_type_name(type));
  }
}

static uint64_t fold_real(KirOp op, KirType type, const uint64_t *operands) {
  uint64_t sign = (uint64_t)1 << (kir_type_bits(type) - 1);
  switch (op) {
  case KIR_NEG: return operands[0] ^ sign;
  case KIR_ABS: return operands[0] & ~sign;
  case KIR_EQ: return kir_real(type, operands[0]) == kir_real(type, operands[1]);
  case KIR_NE: return kir_real(type, operands[0]) != kir_real(type, operands[1]);
  case KIR_LT: return kir_real(type, operands[0]) < kir_real(type, operands[1]);
  case KIR_LE: return kir_real(type, operands[0]) <= kir_real(type, operands[1]);
  default: return kir_real_bits(type, real_result(op, type, operands));
  }
}

static uint64_t saturate(double value, KirType type, bool is_signed) {
  int bits = kir_type_bits(type) - is_signed;
  double limit = ldexp(1, bits);
  uint64_t largest = kir_truncate(type, UINT64_MAX) >> is_signed;
  if (isnan(value)) return 0;
  if (value >= limit) return largest;
  if (!is_signed) return value > 0 ? (uint64_t)value : 0;
  return value <= -limit ? ~largest : (uint64_t)(int64_t)value;
}

static uint64_t convert(KirType to, KirType from, bool is_signed, uint64_t bits) {
  if (kir_is_float(from))
    return kir_is_float(to) ? kir_real_bits(to, kir_real(from, bits)) : saturate(kir_real(from, bits), to, is_signed);
  int64_t value = kir_signed(from, bits);
  if (to == KIR_F32) return single_bits(is_signed ? (float)value : (float)bits);
  if (to == KIR_F64) return kir_real_bits(to, is_signed ? (double)value : (double)bits);
  return is_signed ? (uint64_t)value : bits;
}

static uint64_t narrow_half(int64_t type, uint64_t bits) {
  return type == DT_F16 ? f16_from_float(single_of(bits)) : bf16_from_float(single_of(bits));
}

// Rounds once: the double's sum is brought to the spacing of float16 before it is narrowed.
static uint64_t fma_half(int64_t type, const uint64_t *operands, int shift) {
  double x[3];
  for (int i = 0; i < 3; i++) x[i] = (type == DT_F16 ? f16_to_float : bf16_to_float)((uint16_t)(operands[i] >> shift));
  double sum = x[0] * x[1] + x[2];
  int exponent = 0;
  if (isfinite(sum)) frexp(sum, &exponent);
  int spacing = type == DT_F16 ? MAX(exponent - 11, -24) : MAX(exponent - 8, -133);
  return narrow_half(type, single_bits((float)ldexp(nearbyint(ldexp(sum, -spacing)), spacing))) << shift;
}

static uint64_t finite_half(uint64_t bits) {
  enum { MAGNITUDE = 0x7fff, INFINITE = 0x7c00 };
  uint64_t half = narrow_half(DT_F16, bits);
  return half - ((half & MAGNITUDE) == INFINITE);
}

static uint64_t narrow_byte(int64_t type, uint64_t bits) {
  if (dtype_is_float8((DType)type)) return float8_from_float((DType)type, single_of(bits));
  double low = type == DT_I8 ? INT8_MIN : 0, value = nearbyintf(single_of(bits));
  return isnan(value) ? 0 : (uint8_t)(int)fmin(fmax(value, low), low + UINT8_MAX);
}

static uint64_t permute_bytes(uint64_t bytes, int64_t choices) {
  uint64_t word = 0;
  for (int i = 0; i < 4; i++) word |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}

static uint64_t fold(const KirInstruction *instruction, KirType from, const uint64_t *operands) {
  KirOp op = instruction->op;
  const KirAttributes *attributes = &instruction->attributes;
  switch (op) {
  case KIR_SELECT: return operands[0] ? operands[1] : operands[2];
  case KIR_CONVERT:
  case KIR_UCONVERT: return convert(instruction->type, from, op == KIR_CONVERT, operands[0]);
  case KIR_BITCAST: return operands[0];
  case KIR_PACK_HALVES:
    return narrow_half(attributes->packed.type, operands[0]) | narrow_half(attributes->packed.type, operands[1]) << 16;
  case KIR_PACK_FINITE: return finite_half(operands[0]) | finite_half(operands[1]) << 16;
  case KIR_UNPACK_HALF: {
    uint16_t half = (uint16_t)(operands[0] >> 16 * attributes->packed.half);
    return single_bits(attributes->packed.type == DT_F16 ? f16_to_float(half) : bf16_to_float(half));
  }
  case KIR_PACK_BYTES:
    return narrow_byte(attributes->packed.type, operands[0]) | narrow_byte(attributes->packed.type, operands[1]) << 8 |
           operands[2] << 16;
  case KIR_FMA_HALVES:
    return fma_half(attributes->packed.type, operands, 0) | fma_half(attributes->packed.type, operands, 16);
  case KIR_AND_OR: return (operands[0] & operands[1]) | operands[2];
  case KIR_PERMUTE_BYTES: return permute_bytes(operands[0] | operands[1] << 32, attributes->selector);
  case KIR_JOIN_WORDS: return operands[0] | operands[1] << 32;
  default: return kir_is_float(from) ? fold_real(op, from, operands) : fold_integer(op, from, operands);
  }
}

uint64_t kir_fold(const KirInstruction *instruction, KirType operand_type, const uint64_t *operands) {
  return kir_truncate(instruction->type, fold(instruction, operand_type, operands));
}
