// Plain loops for 64-bit types and library functions, and the choice among all element-wise kernels.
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

SCALAR_KERNEL(float_sin, 1, float, float, sinf(a))
SCALAR_KERNEL(float_cos, 1, float, float, cosf(a))
SCALAR_KERNEL(float_pow, 2, float, float, powf(a, b))
SCALAR_KERNEL(double_add, 2, double, double, a + b)
SCALAR_KERNEL(double_sub, 2, double, double, a - b)
SCALAR_KERNEL(double_mul, 2, double, double, (a * b))
SCALAR_KERNEL(double_div, 2, double, double, a / b)
SCALAR_KERNEL(long_add, 2, uint64_t, uint64_t, a + b)
SCALAR_KERNEL(long_sub, 2, uint64_t, uint64_t, a - b)
SCALAR_KERNEL(long_mul, 2, uint64_t, uint64_t, (a * b))
SCALAR_KERNEL(long_min, 2, int64_t, int64_t, a < b ? a : b)
SCALAR_KERNEL(long_max, 2, int64_t, int64_t, a > b ? a : b)
SCALAR_KERNEL(long_eq, 2, int64_t, int32_t, a == b)
SCALAR_KERNEL(long_lt, 2, int64_t, int32_t, a < b)
SCALAR_KERNEL(long_le, 2, int64_t, int32_t, a <= b)
SCALAR_KERNEL(long_and, 2, uint64_t, uint64_t, (a & b))
SCALAR_KERNEL(long_or, 2, uint64_t, uint64_t, a | b)
SCALAR_KERNEL(long_xor, 2, uint64_t, uint64_t, a ^ b)
SCALAR_KERNEL(long_shl, 2, uint64_t, uint64_t, b < 64 ? a << b : 0)
SCALAR_KERNEL(unsigned_shr, 2, uint32_t, uint32_t, b < 32 ? a >> b : 0)
SCALAR_KERNEL(unsigned_to_float, 1, uint32_t, float, a)
SCALAR_KERNEL(same_bits, 1, uint32_t, uint32_t, a)
SCALAR_KERNEL(long_to_float, 1, int64_t, float, a)
SCALAR_KERNEL(long_to_integer, 1, uint64_t, uint32_t, a)
SCALAR_KERNEL(integer_to_long, 1, int32_t, int64_t, a)
SCALAR_KERNEL(float_to_double, 1, float, double, a)
SCALAR_KERNEL(double_to_float, 1, double, float, a)

static void long_select(const CpuTile *result, const TileOperand *operands) {
  for (int row = 0; row < result->rows; row++) {
    for (size_t column = 0; column < (size_t)result->columns; column++) {
      int32_t condition;
      memcpy(&condition, element(operands[0], row, column, sizeof condition), sizeof condition);
      memcpy(result->data + row * result->pitch + column * 8, element(operands[condition ? 1 : 2], row, column, 8), 8);
    }
  }
}

static const MapKernel FLOATS[MAP_OP_COUNT] = {[MAP_SIN] = float_sin, [MAP_COS] = float_cos, [MAP_POW] = float_pow};
static const MapKernel DOUBLES[MAP_OP_COUNT] = {[MAP_ADD] = double_add,
                                                [MAP_SUB] = double_sub,
                                                [MAP_MUL] = double_mul,
                                                [MAP_DIV] = double_div,
                                                [MAP_SELECT] = long_select};
static const MapKernel LONGS[MAP_OP_COUNT] = {
    [MAP_ADD] = long_add, [MAP_SUB] = long_sub, [MAP_MUL] = long_mul, [MAP_MIN] = long_min,       [MAP_MAX] = long_max,
    [MAP_EQ] = long_eq,   [MAP_LT] = long_lt,   [MAP_LE] = long_le,   [MAP_SELECT] = long_select, [MAP_AND] = long_and,
    [MAP_OR] = long_or,   [MAP_XOR] = long_xor, [MAP_SHL] = long_shl};

// Hashes, as in random operators, are made of these. Most give the same bits as they do on int32.
static MapKernel unsigned_kernel(const Simd *simd, MapOp op) {
  switch (op) {
  case MAP_ADD:
  case MAP_SUB:
  case MAP_MUL:
  case MAP_AND:
  case MAP_OR:
  case MAP_XOR: return simd->integers[op];
  case MAP_SHR: return unsigned_shr;
  default: return NULL;
  }
}

static MapKernel cast_kernel(const Simd *simd, DType type, DType from) {
  DType to = held_type(type);
  if (dtype_is_half(type)) return NULL; // by way of float32 it would round twice
  if (from == DT_F32 && to == DT_I32) return simd->float_to_integer;
  if (from == DT_F32 && to == DT_F64) return float_to_double;
  if (from == DT_F64 && to == DT_F32) return double_to_float;
  if (from == DT_I32 && to == DT_F32) return simd->integer_to_float;
  if (from == DT_U32 && to == DT_F32) return unsigned_to_float;
  if (from == DT_I32 && to == DT_I64) return integer_to_long;
  if (from == DT_I64 && to == DT_F32) return long_to_float;
  if (from == DT_I64 && to == DT_I32) return long_to_integer;
  return NULL;
}

Operation operation_choose(const Simd *simd, MapOp op, DType type, DType operand_type) {
  Operation operation = {op, type, operand_type, NULL};
  DType held = held_type(operand_type);
  if (op == MAP_CAST) {
    operation.kernel = cast_kernel(simd, type, held);
    return operation;
  }
  if (op == MAP_BITCAST && dtype_size(type) == 4) {
    operation.kernel = same_bits;
    return operation;
  }
  if (held == DT_U32) operation.kernel = unsigned_kernel(simd, op);
  if (held == DT_F32) {
    operation.type = dtype_is_half(type) ? DT_F32 : type;
    operation.operand_type = DT_F32;
    operation.kernel = simd->floats[op] ? simd->floats[op] : FLOATS[op];
  }
  if (held == DT_I32) operation.kernel = simd->integers[op];
  if (held == DT_F64) operation.kernel = DOUBLES[op];
  if (held == DT_I64) operation.kernel = LONGS[op];
  return operation;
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
