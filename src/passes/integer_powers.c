// An integer to a fractional power is worked out in float64. On a device that has none, this takes 64-bit fixed point
// instead, with the shift-and-add logarithm and exponential: multiplying by 1 + 2^-k needs only a shift and a sum.
#include "passes/pass.h"

// Logarithms and exponents have 57 bits after the point, which leaves room for the logarithm of any int64. What remains
// after the last step is so small that its square does not count.
enum { POINT = 57, STEPS = 28, NOISY_BITS = 14 };

static Node *word(const Node *like, uint64_t value) {
  return g_literal(like->graph, DT_U64, (Shape){0}, (Scalar){.integer = (int64_t)value});
}

static Node *with(MapOp op, Node *x, uint64_t value) { return g_binary(op, x, word(x, value)); }
static Node *add_if(Node *condition, Node *sum, Node *term) { return g_select(condition, g_add(sum, term), sum); }

// The logarithm of 2^count, for a count up to 64 that is itself a power of two.
static uint64_t log_of_shift(unsigned count) { return UINT64_C(0xb17217f7d1cf79ab) / ((1U << (64 - POINT)) / count); }

// The logarithm of 1 + 2^-k, by its series.
static uint64_t log_of_step(int k) {
  uint64_t sum = 0;
  for (int n = 1; n * k < 64; n++) {
    uint64_t term = (UINT64_C(1) << (64 - n * k)) / (uint64_t)n;
    sum += n % 2 ? term : -term;
  }
  return ((sum >> (63 - POINT)) + 1) / 2;
}

// Multiplies x up to 2^64 with factors whose logarithms are known.
static Node *fixed_log(Node *x) {
  const uint64_t one = UINT64_C(1) << 63;
  Node *log = word(x, log_of_shift(64));
  for (unsigned count = 32; count; count /= 2) {
    Node *fits = with(MAP_LT, x, UINT64_C(1) << (64 - count));
    x = g_select(fits, with(MAP_SHL, x, count), x);
    log = add_if(fits, log, word(x, -log_of_shift(count)));
  }
  x = with(MAP_SHR, x, 1);
  for (int k = 1; k <= STEPS; k++) {
    Node *grown = g_add(x, with(MAP_SHR, x, (uint64_t)k)), *fits = with(MAP_LE, grown, one);
    x = g_select(fits, grown, x);
    log = add_if(fits, log, word(x, -log_of_step(k)));
  }
  return g_sub(log, with(MAP_SHR, g_sub(word(x, one), x), 63 - POINT));
}

static Node *fixed_product(Node *a, Node *b) {
  Node *a_high = with(MAP_SHR, a, 32), *a_low = with(MAP_AND, a, UINT32_MAX);
  Node *b_high = with(MAP_SHR, b, 32), *b_low = with(MAP_AND, b, UINT32_MAX);
  Node *middle = g_add(g_add(g_mul(a_high, b_low), g_mul(a_low, b_high)), with(MAP_SHR, g_mul(a_low, b_low), 32));
  return g_add(with(MAP_SHL, g_mul(a_high, b_high), 64 - POINT), with(MAP_SHR, middle, POINT - 32));
}

// Takes `part` off *x where it fits, and returns where that is.
static Node *take(Node **x, uint64_t part) {
  Node *fits = g_binary(MAP_LE, word(*x, part), *x);
  *x = add_if(fits, *x, word(*x, -part));
  return fits;
}

// The whole part of e^x, or at least 2^63 if it is that large.
static Node *fixed_exp(Node *x) {
  Node *scale = word(x, 0), *power = word(x, UINT64_C(1) << 62);
  for (unsigned count = 32; count; count /= 2) scale = add_if(take(&x, log_of_shift(count)), scale, word(x, count));
  for (int k = 1; k <= STEPS; k++) power = add_if(take(&x, log_of_step(k)), power, with(MAP_SHR, power, (uint64_t)k));
  power = g_add(power, with(MAP_SHR, g_mul(with(MAP_SHR, power, 30), x), POINT - 30));
  // A root that is whole must not come out a little short, and be cut down to the integer below.
  power = with(MAP_AND, with(MAP_ADD, power, 1U << (NOISY_BITS - 1)), UINT64_MAX << NOISY_BITS);
  return g_select(with(MAP_LT, scale, 63), g_binary(MAP_SHR, power, g_sub(word(x, 62), scale)), word(x, UINT64_MAX));
}

// Float32 settles the cases that need no precision: a base below 2, a NaN, and a result far out of range.
static Node *integer_power(Node *base, Node *exponent, DType type) {
  Node *estimate = g_binary(MAP_POW, g_cast(base, DT_F32), g_cast(exponent, DT_F32));
  Node *is_ordinary = g_binary(MAP_AND, g_binary(MAP_LT, g_number(base->graph, base->type, 1), base),
                               g_with_number(MAP_LT, estimate, 0x1.8p63));
  Node *fixed_exponent = g_cast(g_with_number(MAP_MUL, exponent, (double)(UINT64_C(1) << POINT)), DT_U64);
  Node *power = fixed_exp(fixed_product(fixed_log(g_cast(base, DT_U64)), fixed_exponent));
  power = with(MAP_MIN, power, type == DT_I32 ? INT32_MAX : INT64_MAX);
  power = g_select(g_with_number(MAP_LT, exponent, 0), word(power, 0), power);
  return g_select(is_ordinary, g_cast(power, type), g_cast(estimate, type));
}

// What a float64 operand was widened from, or NULL.
static Node *before_widening(Node *x) {
  if (node_is_map(x, MAP_CAST)) return x->inputs[0]->type == DT_F64 ? NULL : x->inputs[0];
  Node *source = x->prim == PRIM_VIEW && x->input_count == 1 ? before_widening(x->inputs[0]) : NULL;
  return source ? g_rebuild(x, &source) : NULL;
}

// The host works out what depends on constants alone, so those stay in float64.
static Node *narrow_exponent(Node *x) {
  if (x->is_constant || x->prim == PRIM_LITERAL) return x;
  Node *source = before_widening(x);
  return source ? g_cast(source, DT_F32) : NULL;
}

Node *integer_power_in_fixed_point(const Node *wide, DType type) {
  Node *base = wide->inputs[0];
  base = base->is_constant || base->prim == PRIM_LITERAL ? g_cast(base, DT_I64) : before_widening(base);
  Node *exponent = narrow_exponent(wide->inputs[1]);
  return base && exponent && (type == DT_I32 || type == DT_I64) ? integer_power(base, exponent, type) : NULL;
}
