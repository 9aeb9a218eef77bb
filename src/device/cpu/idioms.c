// Recognises activation functions, and the quantisation of floats, of a GEMM's sums and of functions of bytes.
#include "device/cpu/idioms.h"

#include <math.h>

static bool is_map(const Expr *expr, MapOp op, DType type) {
  return expr->kind == EXPR_MAP && expr->op == op && expr->type == type;
}

// Steps past an operation with a number, if the expression is one. Otherwise `number` keeps its value.
static bool take_number(const Expr **expr, MapOp op, float *number) {
  if (!is_map(*expr, op, DT_F32)) return false;
  for (int side = 1; side >= (op == MAP_MUL || op == MAP_ADD ? 0 : 1); side--) {
    const Expr *literal = (*expr)->operands[side];
    if (literal->kind != EXPR_LITERAL || isnan(literal->literal.real)) continue;
    *number = (float)literal->literal.real;
    *expr = (*expr)->operands[1 - side];
    return true;
  }
  return false;
}

// The other operand of an operation with just this number, or NULL.
static const Expr *without(const Expr *expr, MapOp op, float wanted) {
  float number;
  return expr && take_number(&expr, op, &number) && number == wanted ? expr : NULL;
}

static const Expr *new_expr(Arena *arena, Expr expr) {
  expr.id = NEW_EXPR;
  return arena_copy(arena, &expr, sizeof expr);
}

static const Expr *new_float(Arena *arena, double number) {
  return new_expr(arena, (Expr){.kind = EXPR_LITERAL, .type = DT_F32, .literal.real = number});
}

static bool is_gelu_gate(const Expr *gate, const Expr *x) {
  gate = without(gate, MAP_ADD, 1);
  if (!gate || !is_map(gate, MAP_ERF, DT_F32)) return false;
  return without(gate->operands[0], MAP_DIV, sqrtf(2)) == x || without(gate->operands[0], MAP_MUL, sqrtf(0.5F)) == x;
}

static bool is_hard_gate(const Expr *gate, const Expr *x) {
  const Expr *line = without(without(gate, MAP_MIN, 1), MAP_MAX, 0);
  return without(without(line, MAP_ADD, 0.5F), MAP_MUL, 1.0F / 6) == x;
}

// Exporters put GELU's factor of one half on the product, on x or on the gate.
static Idiom match_activation(Arena *arena, const Simd *simd, const Expr *product) {
  const Expr *unhalved = without(product, MAP_MUL, 0.5F);
  if (unhalved && is_map(unhalved, MAP_MUL, DT_F32)) product = unhalved;
  bool is_halved = product == unhalved;
  for (int side = 0; side < 2; side++) {
    const Expr *x = product->operands[side], *gate = product->operands[1 - side], *whole = without(x, MAP_MUL, 0.5F);
    MapKernel kernel = NULL;
    if (is_gelu_gate(is_halved ? gate : without(gate, MAP_MUL, 0.5F), x))
      kernel = simd->idioms[IDIOM_GELU];
    else if (is_halved)
      continue;
    else if (whole && is_gelu_gate(gate, whole))
      kernel = simd->idioms[IDIOM_GELU], x = whole;
    else if (is_map(gate, MAP_SIGMOID, DT_F32) && gate->operands[0] == x)
      kernel = simd->idioms[IDIOM_SWISH];
    else if (is_hard_gate(gate, x))
      kernel = simd->idioms[IDIOM_HARD_SWISH];
    if (!kernel) continue;
    if (!is_map(x, MAP_ADD, DT_F32)) return (Idiom){kernel, 2, {x, new_float(arena, -0.0)}, {0}};
    return (Idiom){kernel, 2, {x->operands[0], x->operands[1]}, {0}};
  }
  return (Idiom){0};
}

// LeakyRelu and PRelu.
static Idiom match_leak(const Simd *simd, const Expr *select) {
  const Expr *test = select->operands[0], *leak = select->operands[1], *x = select->operands[2];
  if (!is_map(test, MAP_LT, DT_BOOL) || test->operands[0] != x || test->operands[1]->kind != EXPR_LITERAL ||
      test->operands[1]->literal.real != 0 || !is_map(leak, MAP_MUL, DT_F32) || leak->operands[0] != x)
    return (Idiom){0};
  return (Idiom){simd->idioms[IDIOM_LEAKY_RELU], 2, {x, leak->operands[1]}, {0}};
}

static bool is_level(float zero) { return zero >= 0 && zero <= UINT8_MAX && zero == floorf(zero); }

// The bytes of (bytes - zero) * scale, or NULL.
static const Expr *match_dequantized(const Expr *expr, Requantization *numbers, int side) {
  float zero = 0;
  numbers->scales[side] = 1;
  take_number(&expr, MAP_MUL, &numbers->scales[side]);
  take_number(&expr, MAP_SUB, &zero);
  if (!is_map(expr, MAP_CAST, DT_F32) || expr->operands[0]->type != DT_U8 || !is_level(zero)) return NULL;
  numbers->zeros[side] = (int32_t)zero;
  return expr->operands[0];
}

static bool is_real_sums(const Expr *expr) {
  return is_map(expr, MAP_CAST, DT_F32) && expr->operands[0]->type == DT_I32;
}

// Of a GEMM: real(sums - offset) * scale + bias, where any of the three may be missing.
static bool match_scaled_sums(Arena *arena, const Expr *x, const Expr **operands) {
  operands[2] = new_float(arena, 1), operands[3] = new_float(arena, 0);
  if (is_map(x, MAP_ADD, DT_F32)) operands[3] = x->operands[1], x = x->operands[0];
  if (is_map(x, MAP_MUL, DT_F32)) operands[2] = x->operands[1], x = x->operands[0];
  if (!is_real_sums(x)) return false;
  Expr *sums = x->operands[0], *added = NULL;
  if (is_map(sums, MAP_ADD, DT_I32)) added = sums->operands[1], sums = sums->operands[0];
  Expr *taken = is_map(sums, MAP_SUB, DT_I32) ? sums->operands[1] : NULL;
  operands[0] = taken ? sums->operands[0] : sums;
  if (operands[0]->kind != EXPR_ACCUMULATOR) return false;
  Expr offset = {
      .kind = EXPR_MAP, .type = DT_I32, .op = taken ? MAP_SUB : MAP_NEG, .operands = {taken ? taken : added, added}};
  operands[1] = added ? new_expr(arena, offset) : taken ? taken : new_expr(arena, (Expr){.type = DT_I32});
  return true;
}

// Narrows the bounds to those of a Relu or Clip, and steps past it.
static const Expr *take_clamp(const Expr *x, Requantization *numbers) {
  float low = -INFINITY, high = INFINITY, least = numbers->low, most = numbers->high;
  take_number(&x, MAP_MIN, &high);
  take_number(&x, MAP_MAX, &low);
  numbers->low = MIN(MAX(low, least), most);
  numbers->high = MIN(MAX(high, least), most);
  return x;
}

static Idiom match_requantization(Arena *arena, const Simd *simd, const Expr *cast) {
  const Expr *x = without(without(cast->operands[0], MAP_MIN, UINT8_MAX), MAP_MAX, 0);
  float zero = 0, scale = 1;
  if (!x) return (Idiom){0};
  take_number(&x, MAP_ADD, &zero);
  if (!is_map(x, MAP_ROUND, DT_F32) || !is_level(zero)) return (Idiom){0};
  x = x->operands[0];
  take_number(&x, MAP_DIV, &scale);
  if (scale < 0x1p-60F || scale > 0x1p60F) return (Idiom){0};
  Requantization plain = {.low = -zero * scale,
                          .high = (UINT8_MAX - zero) * scale,
                          .scale = scale,
                          .inverse = 1 / scale,
                          .rounder = ROUNDER + (zero - fmodf(zero, 2)),
                          .odd = (int32_t)zero % 2};
  plain.inverse_rest = (float)(1 / (double)scale - plain.inverse);
  Requantization *numbers = arena_copy(arena, &plain, sizeof plain);
  const Expr *unclamped = take_clamp(x, numbers);
  Idiom idiom = {simd->idioms[IDIOM_REQUANTIZE], 4, .constants = {(const uint8_t *)numbers, sizeof *numbers}};
  if (match_scaled_sums(arena, unclamped, idiom.operands)) return idiom;
  bool adds = is_map(unclamped, MAP_ADD, DT_F32);
  if (adds || is_map(unclamped, MAP_MUL, DT_F32)) {
    for (int side = 0; side < 2; side++)
      idiom.operands[side] = match_dequantized(unclamped->operands[side], numbers, side);
    idiom.kernel = simd->idioms[adds ? IDIOM_ADD_LEVELS : IDIOM_MULTIPLY_LEVELS];
    idiom.operand_count = 2;
    if (idiom.operands[0] && idiom.operands[1]) return idiom;
  }
  *numbers = plain;
  return (Idiom){simd->idioms[IDIOM_QUANTIZE], 1, {x}, idiom.constants};
}

enum { LEVELS = UINT8_MAX + 1, MOST_TABULATED = 64 };

// The maps that lead from one byte and from literals to a result. Each comes after its operands.
typedef struct ByteFunction {
  const Expr *byte, *exprs[MOST_TABULATED];
  int count;
} ByteFunction;

static int place_in_function(const ByteFunction *function, const Expr *expr) {
  int place = 0;
  while (place < function->count && function->exprs[place] != expr) place++;
  return place;
}

// Goes back as far as it can: the function's byte is one that is not itself a function of a byte.
static bool collect(ByteFunction *function, const Expr *expr, int *budget) {
  if (place_in_function(function, expr) < function->count) return true;
  if (--*budget < 0) return false;
  int count = function->count;
  const Expr *byte = function->byte;
  bool is_known = expr->kind == EXPR_LITERAL || (expr->kind == EXPR_MAP && !dtype_is_half(expr->type));
  for (int i = 0; is_known && expr->kind == EXPR_MAP && i < map_op_arity(expr->op); i++)
    is_known = collect(function, expr->operands[i], budget);
  if (!is_known) {
    function->count = count, function->byte = byte;
    if (function->byte || expr->type != DT_U8) return false;
    function->byte = expr;
  }
  function->exprs[function->count++] = expr;
  return true;
}

static Idiom match_table(Arena *arena, const Simd *simd, const Expr *cast) {
  ByteFunction function = {0};
  if (!collect(&function, cast, &(int){MOST_TABULATED}) || !function.byte || function.byte == cast) return (Idiom){0};
  int places[MOST_TABULATED][3], arities[MOST_TABULATED];
  for (int i = 0; i < function.count; i++) {
    const Expr *expr = function.exprs[i];
    arities[i] = expr == function.byte || expr->kind == EXPR_LITERAL ? 0 : map_op_arity(expr->op);
    for (int j = 0; j < arities[i]; j++) places[i][j] = place_in_function(&function, expr->operands[j]);
  }
  uint8_t *table = NEW(arena, uint8_t, LEVELS);
  for (int level = 0; level < LEVELS; level++) {
    Scalar values[MOST_TABULATED], operands[3];
    for (int i = 0; i < function.count; i++) {
      const Expr *expr = function.exprs[i];
      for (int j = 0; j < arities[i]; j++) operands[j] = values[places[i][j]];
      if (arities[i])
        values[i] = map_op_apply(expr->op, expr->type, expr->operands[arities[i] - 1]->type, operands);
      else
        values[i] = expr == function.byte ? (Scalar){.integer = level} : expr->literal;
      table[level] = (uint8_t)values[i].integer; // the last is the result
    }
  }
  return (Idiom){simd->idioms[IDIOM_LOOK_UP], 1, {function.byte}, {table, LEVELS}};
}

// ArgMax and its kin choose positions where an element equals its row's extreme, or is NaN.
static Idiom match_extreme(const Simd *simd, const Expr *select) {
  const Expr *either = select->operands[0];
  for (int side = 0; is_map(either, MAP_OR, DT_BOOL) && side < 2; side++) {
    const Expr *equal = either->operands[side], *nan = either->operands[1 - side];
    if (!is_map(equal, MAP_EQ, DT_BOOL) || !is_map(nan, MAP_NOT, DT_BOOL) || !is_map(nan->operands[0], MAP_EQ, DT_BOOL))
      continue;
    const Expr *x = equal->operands[0];
    if (x->type == DT_F32 && nan->operands[0]->operands[0] == x && nan->operands[0]->operands[1] == x)
      return (Idiom){
          simd->idioms[IDIOM_WHERE_EXTREME], 4, {x, equal->operands[1], select->operands[1], select->operands[2]}, {0}};
  }
  return (Idiom){0};
}

Idiom idiom_match(Arena *arena, const Simd *simd, const Expr *map) {
  if (is_map(map, MAP_MUL, DT_F32)) return match_activation(arena, simd, map);
  if (is_map(map, MAP_SELECT, DT_F32)) return match_leak(simd, map);
  if (is_map(map, MAP_SELECT, DT_I32)) return match_extreme(simd, map);
  if (!is_map(map, MAP_CAST, DT_U8) || map->operands[0]->type != DT_F32) return (Idiom){0};
  Idiom table = match_table(arena, simd, map);
  return table.kernel ? table : match_requantization(arena, simd, map);
}
