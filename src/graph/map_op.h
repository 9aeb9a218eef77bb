// Element-wise operations. map_op_apply defines their results for every provider.
#ifndef TERCEL_GRAPH_MAP_OP_H
#define TERCEL_GRAPH_MAP_OP_H

#include "base/dtype.h"

typedef enum MapOp {
  MAP_NONE,
  // Floats become integers toward zero, saturating at the 32 or 64-bit range and then wrapping; NaN becomes 0.
  // That range is signed, except for uint32 and uint64. Float32 becomes float8 as in float8_from_float.
  MAP_CAST,
  MAP_BITCAST, // between types of one size
  MAP_NEG,
  MAP_ABS,
  MAP_NOT, // logical on booleans, bitwise on integers; so are AND, OR and XOR
  // Floats only.
  MAP_FLOOR,
  MAP_CEIL,
  MAP_ROUND, // ties to even
  MAP_SQRT,
  MAP_EXP,
  MAP_LOG,
  MAP_SIN,
  MAP_COS,
  MAP_TANH,
  MAP_ERF,
  MAP_SIGMOID,
  // Two operands of one type. Integers wrap.
  MAP_ADD,
  MAP_SUB,
  MAP_MUL,
  MAP_DIV, // integers: toward zero, and x / 0 is 0
  MAP_REM, // with the sign of the dividend; for integers x % 0 is 0
  MAP_POW, // floats, and on the CPU int64 as in long_power
  MAP_MIN, // NaN wins in MIN and MAX
  MAP_MAX,
  MAP_AND,
  MAP_OR,
  MAP_XOR,
  MAP_SHL, // a count of the type's width or more shifts every bit out
  MAP_SHR, // arithmetic on signed types
  MAP_EQ,
  MAP_LT,
  MAP_LE,
  MAP_SELECT, // (condition, if true, if false)
  MAP_OP_COUNT,
} MapOp;

const char *map_op_name(MapOp op);
int map_op_arity(MapOp op);
// `operand_type` is the type of the last operand.
Scalar map_op_apply(MapOp op, DType type, DType operand_type, const Scalar *operands);
// It wraps. An exponent beyond 63 counts as 62 or 63 by its parity, and a fraction is cut to 0.
uint64_t long_power(int64_t base, int64_t exponent);
// The nearest value that the type holds. Integers wrap; half types keep the precision of float32.
Scalar scalar_fit(DType type, Scalar value);
// The result of reducing nothing with MAP_ADD, MAP_MUL, MAP_MIN or MAP_MAX.
Scalar map_op_identity(MapOp op, DType type);

#endif
