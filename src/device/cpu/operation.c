// Loops over the C library's functions, and the choice among all element-wise kernels.
#include "device/cpu/operation.h"

#include <math.h>
#include <string.h>

#define SCALAR_KERNEL(name, arity, From, To, expression)                                                               \
  static void name(const CpuTile *result, const TileOperand *operands) {                                               \
    CpuTile to = *result;                                                                                              \
    TileOperand first = operands[0], last = operands[(arity)-1];                                                       \
    for (int row = 0; row < to.rows; row++) {                                                                          \
      for (size_t column = 0; column < (size_t)to.columns; column++) {                                                 \
        From a, b;                                                                                                     \
        memcpy(&a, element(first, row, column, sizeof a), sizeof a);                                                   \
        memcpy(&b, element(last, row, column, sizeof b), sizeof b);                                                    \
        To value = (To)(expression);                                                                                   \
        memcpy(to.data + row * to.pitch + column * sizeof value, &value, sizeof value);                                \
      }                                                                                                                \
    }                                                                                                                  \
  }

static const char *element(TileOperand value, int row, size_t column, size_t size) {
  return value.data + row * value.pitch + (value.wide ? column * size : 0);
}

// The quotient of two floats is rounded in float64 too finely to pass a whole number below 2^24, and the rest is exact.
static float float_remainder(float a, float b) {
  double quotient = (double)a / b;
  if (!(fabs(quotient) < 0x1p24) || isinf(b)) return fmodf(a, b);
  return copysignf((float)(a - (double)(int32_t)quotient * b), a);
}

SCALAR_KERNEL(any_float_pow, 2, float, float, powf(a, b))
SCALAR_KERNEL(small_float_pow, 2, float, float, (double)a *a *(b == 2 ? 1 : a))
SCALAR_KERNEL(float_rem, 2, float, float, float_remainder(a, b))
SCALAR_KERNEL(double_erf, 1, double, double, erf(a))
SCALAR_KERNEL(double_rem, 2, double, double, fmod(a, b))
SCALAR_KERNEL(any_double_pow, 2, double, double, pow(a, b))
SCALAR_KERNEL(small_double_pow, 2, double, double, (a * a) * (b == 2 ? 1 : a))

// A square or a cube is multiplied out, as it is with a constant exponent.
static bool is_small_power(DType type, TileOperand exponent) {
  double value = exponent.wide || exponent.pitch ? 0 : scalar_load(type, exponent.data, 0).real;
  return value == 2 || value == 3;
}

static void float_pow(const CpuTile *result, const TileOperand *operands) {
  (is_small_power(DT_F32, operands[1]) ? small_float_pow : any_float_pow)(result, operands);
}

static void double_pow(const CpuTile *result, const TileOperand *operands) {
  (is_small_power(DT_F64, operands[1]) ? small_double_pow : any_double_pow)(result, operands);
}

SCALAR_KERNEL(any_long_pow, 2, int64_t, uint64_t, long_power(a, b))
SCALAR_KERNEL(small_long_pow, 2, uint64_t, uint64_t, a *(b > 1 ? a : 1) * (b > 2 ? a : 1))

static void long_pow(const CpuTile *result, const TileOperand *operands) {
  int64_t exponent = operands[1].wide || operands[1].pitch ? 0 : scalar_load(DT_I64, operands[1].data, 0).integer;
  (exponent >= 1 && exponent <= 3 ? small_long_pow : any_long_pow)(result, operands);
}

SCALAR_KERNEL(u32_div, 2, uint32_t, uint32_t, b ? a / b : 0)
SCALAR_KERNEL(u32_rem, 2, uint32_t, uint32_t, b ? a % b : 0)
SCALAR_KERNEL(u64_div, 2, uint64_t, uint64_t, b ? a / b : 0)
SCALAR_KERNEL(u64_rem, 2, uint64_t, uint64_t, b ? a % b : 0)
SCALAR_KERNEL(u64_shr, 2, uint64_t, uint64_t, b < 64 ? a >> b : 0)
SCALAR_KERNEL(u64_to_float, 1, uint64_t, float, a)
SCALAR_KERNEL(u64_to_double, 1, uint64_t, double, a)

static const MapKernel UNSIGNED[2][MAP_OP_COUNT] = {{[MAP_DIV] = u32_div, [MAP_REM] = u32_rem},
                                                    {[MAP_DIV] = u64_div, [MAP_REM] = u64_rem, [MAP_SHR] = u64_shr}};
static const MapKernel FLOATS[MAP_OP_COUNT] = {[MAP_POW] = float_pow, [MAP_REM] = float_rem};
static const MapKernel DOUBLES[MAP_OP_COUNT] = {[MAP_ERF] = double_erf, [MAP_POW] = double_pow, [MAP_REM] = double_rem};

// Most operations give the same bits on unsigned integers as on signed ones.
static bool ignores_sign(MapOp op) {
  return op == MAP_NEG || op == MAP_NOT || (op >= MAP_ADD && op <= MAP_MUL) || (op >= MAP_AND && op <= MAP_SHL) ||
         op == MAP_EQ || op == MAP_SELECT;
}

// A code is held as an integer, but is not cast as one.
static DType cast_type(DType type) { return dtype_is_coded(type) ? type : held_type(type); }

static MapKernel cast_kernel(const Simd *simd, DType type, DType from) {
  if (dtype_is_half(type)) return from == DT_F64 ? simd->round_to_odd : NULL;
  if (from == DT_U64) return type == DT_F32 ? u64_to_float : type == DT_F64 ? u64_to_double : NULL;
  const CastKernel *cast = simd->casts;
  while (cast->kernel && (cast->from != cast_type(from) || cast->to != cast_type(type))) cast++;
  return cast->kernel;
}

Operation operation_choose(const Simd *simd, MapOp op, DType type, DType operand_type) {
  Operation operation = {op, type, operand_type, NULL};
  DType held = held_type(operand_type);
  if (op == MAP_CAST) {
    operation.kernel = cast_kernel(simd, type, operand_type);
    return operation;
  }
  if (held == DT_F32) {
    operation.type = dtype_is_half(type) ? DT_F32 : type;
    operation.operand_type = DT_F32;
    operation.kernel = simd->floats[op] ? simd->floats[op] : FLOATS[op];
  }
  if (held == DT_F64) operation.kernel = simd->doubles[op] ? simd->doubles[op] : DOUBLES[op];
  if (held == DT_I32 || (held == DT_U32 && ignores_sign(op))) operation.kernel = simd->integers[op];
  if (held == DT_U32 || held == DT_U64)
    operation.kernel = operation.kernel ? operation.kernel : UNSIGNED[held == DT_U64][op];
  if (held == DT_U32 && op == MAP_SHR) operation.kernel = simd->unsigned_shr;
  if (held == DT_I64 || (held == DT_U64 && ignores_sign(op)))
    operation.kernel = op == MAP_POW ? long_pow : simd->longs[op];
  return operation;
}

MapKernel byte_kernel(const Simd *simd, MapOp op, DType type) {
  if (!dtype_is_byte(type) && type != DT_BOOL) return NULL;
  return type == DT_I8 && simd->signed_bytes[op] ? simd->signed_bytes[op] : simd->bytes[op];
}

void operation_apply_slowly(const Operation *operation, const CpuTile *result, const TileOperand *operands) {
  int arity = map_op_arity(operation->op);
  DType to = held_type(operation->type), from = held_type(operation->operand_type);
  DType first = operation->op == MAP_SELECT ? DT_I32 : from;
  for (int row = 0; row < result->rows; row++) {
    for (int column = 0; column < result->columns; column++) {
      Scalar scalars[3];
      for (int i = 0; i < arity; i++)
        scalars[i] =
            scalar_load(i ? from : first, operands[i].data + row * operands[i].pitch, operands[i].wide ? column : 0);
      Scalar value = map_op_apply(operation->op, operation->type, operation->operand_type, scalars);
      scalar_store(to, result->data + row * result->pitch, column, value);
    }
  }
}
