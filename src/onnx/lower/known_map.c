// Arithmetic on sizes, also where a model takes them through floats and back.
#include "onnx/lower/known_map.h"

#include <math.h>

// Float32 holds integers exactly up to here, with a bit to spare so that no quotient rounds onto an integer.
#define EXACT_IN_FLOAT ((int64_t)1 << 23)
enum { MAX_DIVISOR = 1024 };

static bool is_number(Known element) { return dim_is_const(element.size); }

Known known_of_dim(Dim dim) {
  return dim_is_const(dim) ? (Known){.number.integer = dim.constant} : (Known){.size = dim, .divisor = 1};
}

Scalar known_number(Known element, DType type) {
  if (is_number(element)) return element.number;
  int64_t size = dim_specialize(element.size);
  if (!dtype_is_float(type)) return (Scalar){.integer = size};
  return map_op_apply(MAP_DIV, type, type, (Scalar[]){{.real = (double)size}, {.real = (double)element.divisor}});
}

Dim known_dim(Known element, DType type) {
  if (!is_number(element) && element.divisor == 1) return element.size;
  Scalar number = known_number(element, type);
  return dim_const(map_op_apply(MAP_CAST, DT_I64, type, &number).integer);
}

static bool lies_within(Dim dim, int64_t low, int64_t high) {
  return dim_decide_le_or(dim_const(low), dim, false) && dim_decide_le_or(dim, dim_const(high), false);
}

// Brings the element into the form size / divisor, even if it is a plain number.
static bool as_ratio(Known *element, DType type) {
  if (!is_number(*element)) return true;
  if (!dtype_is_float(type)) {
    *element = (Known){.size = dim_const(element->number.integer), .divisor = 1};
    return element->size.constant >= INT32_MIN && element->size.constant <= INT32_MAX;
  }
  for (int64_t divisor = 1; divisor <= MAX_DIVISOR; divisor *= 2) {
    double scaled = element->number.real * (double)divisor;
    if (scaled != floor(scaled) || fabs(scaled) > EXACT_IN_FLOAT) continue;
    *element = (Known){.size = dim_const((int64_t)scaled), .divisor = divisor};
    return true;
  }
  return false;
}

static bool set_ratio(Known *result, DType type, Dim size, int64_t divisor) {
  if (dtype_is_float(type)) {
    if (dtype_is_half(type) || divisor > MAX_DIVISOR || !lies_within(size, -EXACT_IN_FLOAT, EXACT_IN_FLOAT))
      return false;
    *result = (Known){.number.real = (double)size.constant / (double)divisor, .size = size, .divisor = divisor};
    return true;
  }
  if (type != DT_I64 && !(type == DT_I32 && lies_within(size, INT32_MIN, INT32_MAX))) return false;
  *result = known_of_dim(size);
  return true;
}

// False if the answer depends on a size from data.
static bool compare(bool (*decide)(Dim a, Dim b, bool otherwise), Dim a, Dim b, bool negates, Known *result) {
  bool truth = decide(a, b, false);
  *result = (Known){.number.integer = truth != negates};
  return truth == decide(a, b, true);
}

static Dim toward_zero(Dim a, Dim positive) {
  return dim_decide_le(dim_const(0), a) ? dim_div(a, positive) : dim_ceil_div(a, positive);
}

static bool apply_unary(MapOp op, DType type, Known x, Known *result) {
  Dim divisor = dim_const(x.divisor);
  switch (op) {
  case MAP_CAST:
    if (type == DT_BOOL) return compare(dim_decide_eq_or, x.size, dim_const(0), true, result);
    if (dtype_is_float(type) || x.divisor == 1) return set_ratio(result, type, x.size, x.divisor);
    return set_ratio(result, type, toward_zero(x.size, divisor), 1);
  case MAP_NEG: return set_ratio(result, type, dim_times(x.size, -1), x.divisor);
  case MAP_ABS:
    return set_ratio(result, type, dim_times(x.size, dim_decide_le(dim_const(0), x.size) ? 1 : -1), x.divisor);
  case MAP_FLOOR: return set_ratio(result, type, dim_div(x.size, divisor), 1);
  case MAP_CEIL: return set_ratio(result, type, dim_ceil_div(x.size, divisor), 1);
  default: return false;
  }
}

static bool apply_division(MapOp op, DType type, Dim a, Dim b, Known *result) {
  if (dtype_is_float(type))
    return op == MAP_DIV && dim_is_const(b) && b.constant > 0 && set_ratio(result, type, a, b.constant);
  if (!dim_decide_le_or(dim_const(1), b, false)) return false;
  Dim quotient = toward_zero(a, b);
  return set_ratio(result, type, op == MAP_DIV ? quotient : dim_sub(a, dim_mul(quotient, b)), 1);
}

static bool apply_binary(MapOp op, DType type, Known x, Known y, Narrowing allowed, Known *result) {
  // Any other quotient has been rounded, so that only rounding it to an integer is still exact.
  if (x.divisor & (x.divisor - 1) || y.divisor & (y.divisor - 1)) return false;
  int64_t divisor = MAX(x.divisor, y.divisor);
  Dim a = dim_times(x.size, divisor / x.divisor), b = dim_times(y.size, divisor / y.divisor);
  switch (op) {
  case MAP_ADD: return set_ratio(result, type, dim_add(a, b), divisor);
  case MAP_SUB: return set_ratio(result, type, dim_sub(a, b), divisor);
  case MAP_MUL: return set_ratio(result, type, dim_mul(x.size, y.size), x.divisor * y.divisor);
  case MAP_DIV:
  case MAP_REM: return apply_division(op, type, a, b, result);
  default: break;
  }
  if (allowed == NARROW_NOTHING) return false;
  switch (op) {
  case MAP_MIN: return set_ratio(result, type, dim_decide_min(a, b), divisor);
  case MAP_MAX: return set_ratio(result, type, dim_decide_max(a, b), divisor);
  case MAP_EQ: return compare(dim_decide_eq_or, a, b, false, result);
  case MAP_LT: return compare(dim_decide_le_or, b, a, true, result);
  case MAP_LE: return compare(dim_decide_le_or, a, b, false, result);
  default: return false;
  }
}

static bool apply_to_sizes(MapOp op, DType type, DType operand_type, const Known *operands, Narrowing allowed,
                           Known *result) {
  Known x = operands[0];
  if (map_op_arity(op) == 1) return apply_unary(op, type, x, result);
  Known y = operands[1];
  return as_ratio(&x, operand_type) && as_ratio(&y, operand_type) && apply_binary(op, type, x, y, allowed, result);
}

bool known_map(MapOp op, DType type, DType operand_type, const Known *operands, Narrowing allowed, Known *result) {
  if (op == MAP_SELECT) {
    *result = operands[operands[0].number.integer ? 1 : 2];
    return true;
  }
  int arity = map_op_arity(op);
  if (!is_number(operands[0]) || !is_number(operands[arity - 1])) {
    if (apply_to_sizes(op, type, operand_type, operands, allowed, result)) return true;
    if (allowed != NARROW_BY_FIXING || dim_has_data(operands[0].size) || dim_has_data(operands[arity - 1].size))
      return false;
  }
  Scalar numbers[2];
  for (int i = 0; i < arity; i++) numbers[i] = known_number(operands[i], operand_type);
  *result = (Known){.number = map_op_apply(op, type, operand_type, numbers)};
  return true;
}
