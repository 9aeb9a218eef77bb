#include "onnx/ops/integers.h"

#include <math.h>

static Node *as_word(Node *x) { return dtype_bits(x->type) < 32 ? g_cast(x, DT_I32) : x; }
static double lowest(DType type) { return dtype_is_signed(type) ? -ldexp(1, dtype_bits(type) - 1) : 0; }
static double past_highest(DType type) { return lowest(type) + ldexp(1, dtype_bits(type)); }

static Node *everywhere(const Node *x, bool truth) {
  return g_literal(x->graph, DT_BOOL, x->shape, (Scalar){.integer = truth});
}

// Numbers beyond the type's range saturate, which serves on one side.
Node *integer_is_above(Node *x, double bound) {
  x = as_word(x);
  if (isnan(bound) || bound < lowest(x->type)) return everywhere(x, !isnan(bound));
  return g_binary(MAP_LT, number_like(x, floor(bound)), x);
}

Node *integer_is_below(Node *x, double bound) {
  x = as_word(x);
  if (isnan(bound) || ceil(bound) >= past_highest(x->type)) return everywhere(x, !isnan(bound));
  return g_binary(MAP_LT, x, number_like(x, ceil(bound)));
}

// The step may exceed a signed type. It then wraps, and so does the sum, back into range.
static Node *plus_whole(Node *x, double whole) {
  Node *end = number_like(x, copysign(INFINITY, whole));
  if (fabs(whole) >= ldexp(1, dtype_bits(x->type))) return g_broadcast(end, x->shape);
  uint64_t distance = (uint64_t)fabs(whole);
  Node *step =
      g_literal(x->graph, x->type, (Shape){0}, (Scalar){.integer = (int64_t)(whole < 0 ? -distance : distance)});
  return whole ? g_add(g_binary(whole < 0 ? MAP_MAX : MAP_MIN, x, g_sub(end, step)), step) : x;
}

Node *integer_plus_real(Node *x, double addend) {
  Node *word = as_word(x), *sum = plus_whole(word, floor(addend));
  if (addend != floor(addend)) sum = g_select(integer_is_below(word, -addend), plus_whole(word, ceil(addend)), sum);
  return g_cast(sum, x->type);
}
