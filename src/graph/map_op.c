// The meaning of each element-wise operation.
#include "graph/map_op.h"

#include <math.h>
#include <string.h>

#include "base/error.h"

static const char *const names[MAP_OP_COUNT] = {
    "none", "cast", "bitcast", "neg", "abs",     "not", "floor", "ceil", "round", "sqrt",  "exp", "log",
    "sin",  "cos",  "tanh",    "erf", "sigmoid", "add", "sub",   "mul",  "div",   "rem",   "pow", "min",
    "max",  "and",  "or",      "xor", "shl",     "shr", "eq",    "lt",   "le",    "select"};

const char *map_op_name(MapOp op) { return names[op]; }
int map_op_arity(MapOp op) { return op == MAP_NONE ? 0 : op < MAP_ADD ? 1 : op < MAP_SELECT ? 2 : 3; }

static Scalar real(double value) { return (Scalar){.real = value}; }
static Scalar integer(int64_t value) { return (Scalar){.integer = value}; }

static Scalar reinterpret(DType to, DType from, Scalar value) {
  uint64_t element = 0;
  scalar_store(from, &element, 0, value);
  return scalar_load(to, &element, 0);
}

Scalar scalar_fit(DType type, Scalar value) {
  if (type == DT_BOOL) return integer(value.integer != 0);
  if (dtype_is_float(type)) return type == DT_F64 ? value : real((float)value.real);
  return reinterpret(type, type, value);
}

// Rounds to odd, so that rounding again to a half type gives what one rounding would.
static float narrow_stickily(double value) {
  float nearest = (float)value;
  uint32_t bits;
  memcpy(&bits, &nearest, sizeof bits);
  if (!isfinite(nearest) || nearest == value || (bits & 1)) return nearest;
  return nextafterf(nearest, value > nearest ? INFINITY : -INFINITY);
}

static int64_t truncate_real(DType type, double value) {
  if (isnan(value)) return 0;
  if (type == DT_U64) return value >= 0x1p64 ? -1 : value <= 0 ? 0 : (int64_t)(uint64_t)value;
  if (type == DT_I64) return value >= 0x1p63 ? INT64_MAX : value <= -0x1p63 ? INT64_MIN : (int64_t)value;
  if (type == DT_U32) return (int64_t)fmin(fmax(value, 0), UINT32_MAX);
  return (int64_t)fmin(fmax(value, INT32_MIN), INT32_MAX);
}

static Scalar cast(DType to, DType from, Scalar value) {
  if (dtype_is_coded(from)) return real(code_to_float(from, (int)value.integer));
  if (dtype_is_coded(to)) return integer(float8_from_float(to, (float)value.real));
  if (!dtype_is_float(to)) {
    if (!dtype_is_float(from)) return value;
    return integer(to == DT_BOOL ? value.real != 0 : truncate_real(to, value.real));
  }
  if (from == DT_U64)
    value = real(to == DT_F32 ? (float)(uint64_t)value.integer : (double)(uint64_t)value.integer);
  else if (!dtype_is_float(from))
    value = real(to == DT_F32 ? (float)value.integer : (double)value.integer);
  return dtype_is_half(to) ? reinterpret(to, to, real(narrow_stickily(value.real))) : value;
}

static double apply_to_reals(MapOp op, double a, double b) {
  switch (op) {
  case MAP_NEG: return -a;
  case MAP_ABS: return fabs(a);
  case MAP_FLOOR: return floor(a);
  case MAP_CEIL: return ceil(a);
  case MAP_ROUND: return nearbyint(a);
  case MAP_SQRT: return sqrt(a);
  case MAP_EXP: return exp(a);
  case MAP_LOG: return log(a);
  case MAP_SIN: return sin(a);
  case MAP_COS: return cos(a);
  case MAP_TANH: return tanh(a);
  case MAP_ERF: return erf(a);
  case MAP_SIGMOID: return 1 / (1 + exp(-a));
  case MAP_ADD: return a + b;
  case MAP_SUB: return a - b;
  case MAP_MUL: return a * b;
  case MAP_DIV: return a / b;
  case MAP_REM: return fmod(a, b);
  case MAP_POW: return pow(a, b);
  case MAP_MIN: return isnan(a) || a < b ? a : b;
  case MAP_MAX: return isnan(a) || a > b ? a : b;
  default: fail(ERROR_INTERNAL, "internal error: %s is not defined on floats", names[op]);
  }
}

static bool is_less(DType type, int64_t a, int64_t b) { return type == DT_U64 ? (uint64_t)a < (uint64_t)b : a < b; }

static uint64_t shift_right(DType type, int64_t value, uint64_t count) {
  uint64_t sign = dtype_is_signed(type) && value < 0 ? UINT64_MAX : 0;
  return count >= (uint64_t)dtype_bits(type) ? sign : (((uint64_t)value ^ sign) >> count) ^ sign;
}

uint64_t long_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t power = 1, square = (uint64_t)base, bits = (uint64_t)exponent;
  if (bits > 63) bits = 62 + (bits & 1);
  for (; bits; bits >>= 1, square *= square) power *= bits & 1 ? square : 1;
  return power;
}

static uint64_t apply_to_integers(MapOp op, DType type, int64_t a, int64_t b) {
  uint64_t x = (uint64_t)a, y = (uint64_t)b;
  bool is_signed = dtype_is_signed(type);
  switch (op) {
  case MAP_NEG: return 0 - x;
  case MAP_ABS: return is_signed && a < 0 ? 0 - x : x;
  case MAP_NOT: return type == DT_BOOL ? !x : ~x;
  case MAP_ADD: return x + y;
  case MAP_SUB: return x - y;
  case MAP_MUL: return x * y;
  case MAP_DIV: return !b ? 0 : !is_signed ? x / y : b == -1 ? 0 - x : (uint64_t)(a / b);
  case MAP_REM: return !b ? 0 : !is_signed ? x % y : b == -1 ? 0 : (uint64_t)(a % b);
  case MAP_POW: return long_power(a, b);
  case MAP_MIN: return is_less(type, a, b) ? x : y;
  case MAP_MAX: return is_less(type, a, b) ? y : x;
  case MAP_AND: return x & y;
  case MAP_OR: return x | y;
  case MAP_XOR: return x ^ y;
  case MAP_SHL: return y >= (uint64_t)dtype_bits(type) ? 0 : x << y;
  case MAP_SHR: return shift_right(type, a, y);
  default: fail(ERROR_INTERNAL, "internal error: %s is not defined on integers", names[op]);
  }
}

static bool compare(MapOp op, DType type, Scalar a, Scalar b) {
  bool is_float = dtype_is_float(type);
  bool equal = is_float ? a.real == b.real : a.integer == b.integer;
  bool less = is_float ? a.real < b.real : is_less(type, a.integer, b.integer);
  return op == MAP_EQ ? equal : op == MAP_LT ? less : less || equal;
}

Scalar map_op_apply(MapOp op, DType type, DType operand_type, const Scalar *operands) {
  Scalar a = operands[0], b = operands[map_op_arity(op) > 1];
  switch (op) {
  case MAP_CAST: return scalar_fit(type, cast(type, operand_type, a));
  case MAP_BITCAST: return reinterpret(type, operand_type, a);
  case MAP_SELECT: return operands[a.integer ? 1 : 2];
  case MAP_EQ:
  case MAP_LT:
  case MAP_LE: return integer(compare(op, operand_type, a, b));
  default:
    if (dtype_is_float(type)) return scalar_fit(type, real(apply_to_reals(op, a.real, b.real)));
    return scalar_fit(type, integer((int64_t)apply_to_integers(op, type, a.integer, b.integer)));
  }
}

Scalar map_op_identity(MapOp op, DType type) {
  if (op == MAP_ADD || op == MAP_MUL) return dtype_is_float(type) ? real(op == MAP_MUL) : integer(op == MAP_MUL);
  if (dtype_is_float(type)) return real(op == MAP_MIN ? INFINITY : -INFINITY);
  if (!dtype_is_signed(type)) return scalar_fit(type, integer(op == MAP_MIN ? -1 : 0));
  int64_t largest = INT64_MAX >> (64 - dtype_bits(type));
  return integer(op == MAP_MIN ? largest : -largest - 1);
}
