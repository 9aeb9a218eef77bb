// Arithmetic, comparisons, logic and elementary functions.
#include <math.h>

#include "onnx/lower/compose.h"
#include "onnx/lower/functions.h"
#include "onnx/lower/narrow.h"

static void lower_unary(Op *op) { out(op, 0, g_unary((MapOp)op->variant, in(op, 0))); }

static void lower_erf(Op *op) {
  Node *x = in(op, 0);
  out(op, 0, g_cast(g_unary(MAP_ERF, dtype_is_float(x->type) ? x : g_cast(x, DT_F32)), x->type));
}

enum { TAN, ASIN, ACOS, ATAN, SINH, COSH, ASINH, ACOSH, ATANH, EXPM1, LOG1P };

static void lower_function(Op *op) {
  static Node *(*const FUNCTIONS[])(Node *) = {
      [TAN] = tangent,          [ASIN] = arc_sine,          [ACOS] = arc_cosine,   [ATAN] = arc_tangent,
      [SINH] = hyperbolic_sine, [COSH] = hyperbolic_cosine, [ASINH] = arc_sinh,    [ACOSH] = arc_cosh,
      [ATANH] = arc_tanh,       [EXPM1] = exp_minus_one,    [LOG1P] = log_one_plus};
  Node *x = in(op, 0);
  out(op, 0, g_cast(FUNCTIONS[op->variant](widened(x)), x->type));
}

// What x sums the exponentials of, if its greatest element has been subtracted from it. Otherwise NULL.
static Node *shifted_exponents(const Node *x) {
  if (x->prim != PRIM_REDUCE || x->reduce.op != MAP_ADD || !node_is_map(x->inputs[0], MAP_EXP)) return NULL;
  Node *exponents = x->inputs[0]->inputs[0];
  if (!node_is_map(exponents, MAP_SUB)) return NULL;
  Node *scores = exponents->inputs[0];
  return exponents == g_sub(scores, g_reduce(MAP_MAX, scores, x->reduce.axes)) ? exponents : NULL;
}

// A log-softmax that is written out step by step gets the accuracy of the operator.
static void lower_log(Op *op) {
  Node *x = in(op, 0), *exponents = shifted_exponents(x);
  out(op, 0, exponents ? log_sum_exp_of_shifted(exponents, x->reduce.axes) : g_unary(MAP_LOG, x));
}

static void lower_reciprocal(Op *op) { out(op, 0, reciprocal(in(op, 0))); }

static Node *is_negative(Node *x) { return g_with_number(MAP_LT, x, 0); }
static Node *is_positive(Node *x) { return g_binary(MAP_LT, number_like(x, 0), x); }

static void lower_sign(Op *op) {
  Node *x = in(op, 0);
  if (dtype_is_float(x->type))
    out(op, 0, g_select(is_positive(x), number_like(x, 1), g_select(is_negative(x), number_like(x, -1), x)));
  else
    out(op, 0, dtype_is_signed(x->type) ? clamp(x, -1, 1) : g_with_number(MAP_MIN, x, 1));
}

static void lower_is_nan(Op *op) { out(op, 0, is_nan(tensor_decode(in_tensor(op, 0)))); }

static void lower_is_inf(Op *op) {
  Node *x = tensor_decode(in_tensor(op, 0));
  Node *found = g_literal(op->graph, DT_BOOL, x->shape, (Scalar){0});
  if (attr_int(op, "detect_positive", 1)) found = g_with_number(MAP_EQ, x, INFINITY);
  if (attr_int(op, "detect_negative", 1)) found = g_binary(MAP_OR, found, g_with_number(MAP_EQ, x, -INFINITY));
  out(op, 0, found);
}

// Before opset 7, `axis` says where the axes of the second operand begin.
static Node *second_operand(Op *op) {
  Node *b = in(op, 1);
  if (op->opset >= 7 || !attr_int(op, "broadcast", 0) || !has_attribute(op, "axis")) return b;
  int rank = in(op, 0)->shape.rank;
  return with_trailing_axes(b, rank - checked_axis(attr_int(op, "axis", 0), rank));
}

static void lower_binary(Op *op) { out(op, 0, g_binary((MapOp)op->variant, in(op, 0), second_operand(op))); }
static void lower_mirrored(Op *op) { out(op, 0, g_binary((MapOp)op->variant, second_operand(op), in(op, 0))); }

static void lower_bit_shift(Op *op) {
  out(op, 0, g_binary(attr_choice(op, "direction") ? MAP_SHR : MAP_SHL, in(op, 0), in(op, 1)));
}

static void lower_mod(Op *op) {
  Node *divisor = in(op, 1), *remainder = g_binary(MAP_REM, in(op, 0), divisor);
  if (!attr_int(op, "fmod", 0)) {
    Node *too_low = is_negative(remainder), *too_high = is_positive(remainder);
    too_low = g_binary(MAP_AND, too_low, is_positive(divisor));
    too_high = g_binary(MAP_AND, too_high, is_negative(divisor));
    Node *has_wrong_sign = g_binary(MAP_OR, too_low, too_high);
    remainder = g_select(has_wrong_sign, g_add(remainder, divisor), remainder);
    if (dtype_is_float(divisor->type)) {
      Node *magnitude = g_unary(MAP_ABS, remainder); // a zero has the divisor's sign too
      remainder = g_select(is_negative(divisor), g_unary(MAP_NEG, magnitude), magnitude);
    }
  }
  out(op, 0, remainder);
}

// Exact, by squaring. Past an exponent of 63 only the bases 0, 1 and -1 stay in range, and they need just its parity.
static Node *integer_power(Node *base, Node *exponent) {
  enum { EXPONENT_BITS = 6, LARGEST_EVEN = 62 };
  Node *magnitude = g_unary(MAP_ABS, exponent), *square = base, *power = number_like(base, 1);
  Node *cap = g_with_number(MAP_ADD, g_with_number(MAP_AND, magnitude, 1), LARGEST_EVEN);
  magnitude = g_binary(MAP_MIN, magnitude, cap);
  for (int bit = 0; bit < EXPONENT_BITS; bit++) {
    Node *is_set = g_cast(g_with_number(MAP_AND, magnitude, 1 << bit), DT_BOOL);
    power = g_select(is_set, g_mul(power, square), power);
    square = g_mul(square, square);
  }
  Node *is_fraction = is_negative(exponent);
  is_fraction = g_binary(MAP_AND, is_fraction, logical_not(g_with_number(MAP_EQ, g_unary(MAP_ABS, base), 1)));
  return g_select(is_fraction, number_like(base, 0), power);
}

static Node *power_in(DType type, Node *base, Node *exponent) {
  Node *wide = g_cast(base, type);
  return g_cast(g_binary(MAP_POW, wide, g_cast(exponent, type)), base->type);
}

static Node *power(Node *base, Node *exponent) {
  if (dtype_is_float(base->type)) {
    if (exponent->prim == PRIM_LITERAL && dtype_is_float(exponent->type))
      exponent = g_literal(base->graph, base->type, exponent->shape, exponent->literal);
    return power_in(exponent->type != base->type && dtype_is_half(base->type) ? DT_F32 : base->type, base, exponent);
  }
  Node *exact = integer_power(base, g_cast(exponent, DT_I64));
  if (!dtype_is_float(exponent->type)) return exact;
  Node *is_whole = g_binary(MAP_EQ, exponent, g_unary(MAP_FLOOR, exponent));
  return g_select(is_whole, exact, power_in(DT_F64, base, exponent));
}

// The CPU has a loop that stops at an exponent's last bit, which pays where all elements share the exponent.
static void lower_pow(Op *op) {
  Node *base = in(op, 0), *exponent = second_operand(op);
  bool loops = is_for_cpu(op) && base->type == DT_I64 && dtype_is_signed(exponent->type) &&
               !dtype_is_float(exponent->type) && exponent->prim != PRIM_LITERAL &&
               dim_is(shape_count(&exponent->shape), 1);
  out(op, 0, loops ? power_in(DT_I64, base, exponent) : power(base, exponent));
}

static Node *combined_inputs(Op *op) {
  Node *result = in(op, 0);
  for (int i = 1; i < op->node->input_count; i++) result = g_binary((MapOp)op->variant, result, in(op, i));
  return result;
}

static void lower_variadic(Op *op) { out(op, 0, combined_inputs(op)); }
static void lower_mean(Op *op) { out(op, 0, g_with_number(MAP_DIV, combined_inputs(op), op->node->input_count)); }
static void lower_where(Op *op) { out(op, 0, g_select(in(op, 0), in(op, 1), in(op, 2))); }

static Node *bounded(Op *op, Node *x, MapOp limit, int input, const char *attribute) {
  if (has_input(op, input)) return g_binary(limit, x, g_reshape(in(op, input), (Shape){0}));
  return has_attribute(op, attribute) ? g_with_number(limit, x, attr_float(op, attribute, 0)) : x;
}

static void lower_clip(Op *op) {
  out(op, 0, bounded(op, bounded(op, in(op, 0), MAP_MAX, 1, "min"), MAP_MIN, 2, "max"));
}

#define OLD_BROADCAST "A B -> C : ~broadcast ~axis@..6"

const Operator elementwise_operators[] = {
    {"Abs", "", 1, 13, lower_unary, MAP_ABS, "X -> Y"},
    {"Acos", "", 7, 22, lower_function, ACOS, "input -> output"},
    {"Acosh", "", 9, 22, lower_function, ACOSH, "input -> output"},
    {"Add", "", 1, 14, lower_binary, MAP_ADD, OLD_BROADCAST},
    {"And", "", 1, 7, lower_binary, MAP_AND, OLD_BROADCAST},
    {"Asin", "", 7, 22, lower_function, ASIN, "input -> output"},
    {"Asinh", "", 9, 22, lower_function, ASINH, "input -> output"},
    {"Atan", "", 7, 22, lower_function, ATAN, "input -> output"},
    {"Atanh", "", 9, 22, lower_function, ATANH, "input -> output"},
    {"BitShift", "", 11, 28, lower_bit_shift, 0, "X Y -> Z : direction=LEFT|RIGHT"},
    {"BitwiseAnd", "", 18, 18, lower_binary, MAP_AND, "A B -> C"},
    {"BitwiseNot", "", 18, 18, lower_unary, MAP_NOT, "X -> Y"},
    {"BitwiseOr", "", 18, 18, lower_binary, MAP_OR, "A B -> C"},
    {"BitwiseXor", "", 18, 18, lower_binary, MAP_XOR, "A B -> C"},
    {"Ceil", "", 1, 13, lower_unary, MAP_CEIL, "X -> Y"},
    {"Clip", "", 1, 13, lower_clip, 0, "input min max -> output : max min"},
    {"Cos", "", 7, 22, lower_unary, MAP_COS, "input -> output"},
    {"Cosh", "", 9, 22, lower_function, COSH, "input -> output"},
    {"Div", "", 1, 14, lower_binary, MAP_DIV, OLD_BROADCAST},
    {"Equal", "", 1, 19, lower_binary, MAP_EQ, OLD_BROADCAST},
    {"Erf", "", 9, 13, lower_erf, 0, "input -> output"},
    {"Exp", "", 1, 13, lower_unary, MAP_EXP, "input -> output"},
    {"Expm1", "", 29, 29, lower_function, EXPM1, "input -> output"},
    {"Floor", "", 1, 13, lower_unary, MAP_FLOOR, "X -> Y"},
    {"Greater", "", 1, 13, lower_mirrored, MAP_LT, OLD_BROADCAST},
    {"GreaterOrEqual", "", 12, 16, lower_mirrored, MAP_LE, "A B -> C"},
    {"IsInf", "", 10, 20, lower_is_inf, 0, "X -> Y : detect_negative detect_positive"},
    {"IsNaN", "", 9, 20, lower_is_nan, 0, "X -> Y"},
    {"Less", "", 1, 13, lower_binary, MAP_LT, OLD_BROADCAST},
    {"LessOrEqual", "", 12, 16, lower_binary, MAP_LE, "A B -> C"},
    {"Log", "", 1, 13, lower_log, 0, "input -> output"},
    {"Log1p", "", 29, 29, lower_function, LOG1P, "input -> output"},
    {"Max", "", 1, 13, lower_variadic, MAP_MAX, "data_0* -> max"},
    {"Mean", "", 1, 13, lower_mean, MAP_ADD, "data_0* -> mean"},
    {"Min", "", 1, 13, lower_variadic, MAP_MIN, "data_0* -> min"},
    {"Mod", "", 10, 28, lower_mod, 0, "A B -> C : fmod"},
    {"Mul", "", 1, 14, lower_binary, MAP_MUL, OLD_BROADCAST},
    {"Neg", "", 1, 13, lower_unary, MAP_NEG, "X -> Y"},
    {"Not", "", 1, 1, lower_unary, MAP_NOT, "X -> Y"},
    {"Or", "", 1, 7, lower_binary, MAP_OR, OLD_BROADCAST},
    {"Pow", "", 1, 15, lower_pow, 0, OLD_BROADCAST},
    {"Reciprocal", "", 1, 13, lower_reciprocal, 0, "X -> Y"},
    {"Round", "", 11, 22, lower_unary, MAP_ROUND, "X -> Y"},
    {"Sign", "", 9, 13, lower_sign, 0, "input -> output"},
    {"Sin", "", 7, 22, lower_unary, MAP_SIN, "input -> output"},
    {"Sinh", "", 9, 22, lower_function, SINH, "input -> output"},
    {"Sqrt", "", 1, 13, lower_unary, MAP_SQRT, "X -> Y"},
    {"Sub", "", 1, 14, lower_binary, MAP_SUB, OLD_BROADCAST},
    {"Sum", "", 1, 13, lower_variadic, MAP_ADD, "data_0* -> sum"},
    {"Tan", "", 7, 22, lower_function, TAN, "input -> output"},
    {"Where", "", 9, 16, lower_where, 0, "condition X Y -> output"},
    {"Xor", "", 1, 7, lower_binary, MAP_XOR, OLD_BROADCAST},
    {0},
};
