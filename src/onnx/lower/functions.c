// Series near zero, where the textbook formulas cancel, and those formulas elsewhere.
#include "onnx/lower/functions.h"

#include "onnx/lower/compose.h"

#define HALF_PI 1.57079632679489661923
#define LOG_TWO 0.69314718055994530942
#define SQUARE_SWAMPS_ONE 1e9

static Node *plus(Node *x, double value) { return g_with_number(MAP_ADD, x, value); }
static Node *times(Node *x, double value) { return g_with_number(MAP_MUL, x, value); }
static Node *below(Node *x, double value) { return g_with_number(MAP_LT, x, value); }
static Node *one_minus(Node *x) { return g_sub(number_like(x, 1), x); }
static Node *root(Node *x) { return g_unary(MAP_SQRT, x); }
static Node *signed_as(Node *magnitude, Node *x) {
  return g_select(below(x, 0), g_unary(MAP_NEG, magnitude), magnitude);
}
static int term_count(const Node *x) { return x->type == DT_F64 ? 12 : 6; }

// 1 + s x^2/3 + x^4/5 + s x^6/7 ... for |x| <= 0.2: atan(x) / x if s is -1, and atanh(x) / x if it is 1.
static Node *even_series(Node *x, double sign) {
  Node *step = times(g_mul(x, x), sign), *sum = number_like(x, 1.0 / (2 * term_count(x) - 1));
  for (int k = term_count(x) - 2; k >= 0; k--) sum = plus(g_mul(sum, step), 1.0 / (2 * k + 1));
  return sum;
}

Node *log_one_plus(Node *x) {
  // Twice atanh(x / (x + 2)), in an order that keeps the smallest x from underflowing.
  Node *ratio = g_div(x, plus(times(x, 0.5), 1)), *near_zero = g_mul(ratio, even_series(times(ratio, 0.5), 1));
  return g_select(below(g_unary(MAP_ABS, x), 1.0 / 3), near_zero, g_unary(MAP_LOG, plus(x, 1)));
}

// The result for a half is in float32, but only a little more accurate than a half. That makes it short enough for an
// epilogue.
Node *exp_minus_one(Node *x) {
  int terms = dtype_is_half(x->type) ? 2 : term_count(x) + 1;
  double bound = dtype_is_half(x->type) ? 0x1p-7 : 0.25, factorial = 1;
  for (int k = 2; k <= terms; k++) factorial *= k;
  x = widened(x);
  Node *sum = number_like(x, 1 / factorial);
  for (int k = terms; k >= 2; k--) sum = plus(g_mul(sum, x), 1 / (factorial /= k));
  Node *near_zero = g_mul(x, sum), *far = plus(g_unary(MAP_EXP, x), -1);
  // NaN takes the series, since WGSL's exp need not keep it.
  return g_select(g_binary(MAP_LT, number_like(x, bound), g_unary(MAP_ABS, x)), far, near_zero);
}

Node *tangent(Node *x) {
  Node *sine = g_unary(MAP_SIN, x);
  return g_div(sine, g_unary(MAP_COS, x));
}

// x / (1 + sqrt(1 + x^2)): the tangent of half the angle.
static Node *halved_angle(Node *x) { return g_div(x, plus(root(plus(g_mul(x, x), 1)), 1)); }

Node *arc_tangent(Node *x) {
  Node *magnitude = g_unary(MAP_ABS, x), *is_shallow = below(magnitude, 1);
  Node *slope = g_select(is_shallow, magnitude, reciprocal(magnitude));
  Node *quarter = halved_angle(halved_angle(slope)), *angle = times(g_mul(quarter, even_series(quarter, -1)), 4);
  return signed_as(g_select(is_shallow, angle, plus(g_unary(MAP_NEG, angle), HALF_PI)), x);
}

Node *arc_sine(Node *x) {
  Node *gap = one_minus(x);
  return arc_tangent(g_div(x, root(g_mul(gap, plus(x, 1)))));
}

Node *arc_cosine(Node *x) {
  Node *gap = one_minus(x);
  return times(arc_tangent(root(g_div(gap, plus(x, 1)))), 2);
}

// (e^|x| + sign e^-|x|) / 2, which overflows only where the result does.
static Node *mean_of_exponentials(Node *x, double sign) {
  Node *root_of_power = g_unary(MAP_EXP, times(g_unary(MAP_ABS, x), 0.5));
  Node *half_power = g_mul(times(root_of_power, 0.5), root_of_power);
  return g_add(half_power, g_div(number_like(x, sign / 4), half_power));
}

Node *hyperbolic_sine(Node *x) {
  Node *square = g_mul(x, x), *sum = number_like(x, 1);
  for (int k = term_count(x) - 1; k >= 1; k--) sum = plus(times(g_mul(sum, square), 1.0 / (2 * k * (2 * k + 1))), 1);
  Node *near_zero = g_mul(x, sum), *far = signed_as(mean_of_exponentials(x, -1), x);
  return g_select(below(square, 1), near_zero, far);
}

Node *hyperbolic_cosine(Node *x) { return mean_of_exponentials(x, 1); }

// log(1 + excess), where 1 + excess tends to 2x and may overflow before x does.
static Node *area(Node *x, Node *excess) {
  Node *near = log_one_plus(excess), *far = plus(g_unary(MAP_LOG, x), LOG_TWO);
  return g_select(below(x, SQUARE_SWAMPS_ONE), near, far);
}

Node *arc_sinh(Node *x) {
  Node *magnitude = g_unary(MAP_ABS, x);
  return signed_as(area(magnitude, g_mul(magnitude, plus(halved_angle(magnitude), 1))), x);
}

Node *arc_cosh(Node *x) {
  Node *excess = plus(x, -1), *lower_root = root(excess);
  return area(x, g_add(excess, g_mul(lower_root, root(plus(x, 1)))));
}

Node *arc_tanh(Node *x) {
  Node *magnitude = g_unary(MAP_ABS, x);
  return signed_as(times(log_one_plus(times(g_div(magnitude, one_minus(magnitude)), 2)), 0.5), x);
}
