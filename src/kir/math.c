// Mathematical functions built from kernel operations. The two fitted polynomials are weighted minimax fits; all
// others are Taylor series.
#include "kir/math.h"

#include <math.h>

#include "kir/ops.h"

#define LOG2_E 1.4426950408889634
#define HALF_PI 1.5707963267948966
#define TWO_OVER_ROOT_PI 1.1283791670955126

enum { MAX_TERMS = 14 };

typedef struct Format {
  KirType real, integer;
  int fraction_bits, bias;
  double ln2_high, ln2_low; // any exponent times the first is exact
  double half_pi[3];
  double large_angle; // from here on, three parts of pi / 2 do not suffice
  int log_terms, sine_terms;
} Format;

static const Format SINGLE = {.real = KIR_F32,
                              .integer = KIR_I32,
                              .fraction_bits = 23,
                              .bias = 127,
                              .ln2_high = 0x1.62e4p-1,
                              .ln2_low = 0x1.7f7d1cf79abcap-20,
                              .half_pi = {0x1.921fb6p+0, -0x1.777a5cp-25, -0x1.ee59dap-50},
                              .large_angle = 0x1p16,
                              .log_terms = 5,
                              .sine_terms = 5};
static const Format DOUBLE = {.real = KIR_F64,
                              .integer = KIR_I64,
                              .fraction_bits = 52,
                              .bias = 1023,
                              .ln2_high = 0x1.62e42fefa2p-1,
                              .ln2_low = 0x1.9ef35793c7673p-41,
                              .half_pi = {HALF_PI, 0x1.1a62633145c07p-54, -0x1.f1976b7ed8fbcp-110},
                              .large_angle = 0x1p40,
                              .log_terms = 11,
                              .sine_terms = 9};

// A double-word number: the sum of a rounded part and a much smaller correction.
typedef struct DoubleWord {
  Val high, low;
} DoubleWord;

static const Format *format_of(const KirBuilder *k, Val x) {
  CHECK(kir_is_float(k_type(k, x)));
  return k_type(k, x) == KIR_F32 ? &SINGLE : &DOUBLE;
}

static Val like(KirBuilder *k, Val x, double value) { return k_real(k, k_type(k, x), value); }
static Val with(KirBuilder *k, KirOp op, Val x, double value) { return k_binary(k, op, x, like(k, x, value)); }
static Val negate(KirBuilder *k, Val x) { return k_unary(k, KIR_NEG, x); }
static Val magnitude(KirBuilder *k, Val x) { return k_unary(k, KIR_ABS, x); }
static Val either(KirBuilder *k, Val a, Val b) { return k_binary(k, KIR_OR, a, b); }
static Val bits_of(KirBuilder *k, Val x) { return k_convert(k, KIR_BITCAST, format_of(k, x)->integer, x); }
static Val is_finite(KirBuilder *k, Val x) { return with(k, KIR_LT, magnitude(k, x), INFINITY); }
static Val has_bit(KirBuilder *k, Val x, int bit) { return k_with(k, KIR_NE, k_with(k, KIR_AND, x, bit), 0); }
static Val add_multiple(KirBuilder *k, Val sum, Val x, double factor) { return k_fma(k, x, like(k, x, factor), sum); }
static Val negate_if(KirBuilder *k, Val condition, Val x) { return k_select(k, condition, negate(k, x), x); }

// `size` must not be negative.
static Val with_sign_of(KirBuilder *k, Val size, Val x) {
  Val sign = k_binary(k, KIR_AND, bits_of(k, x), bits_of(k, like(k, x, -0.0)));
  return k_convert(k, KIR_BITCAST, k_type(k, x), k_binary(k, KIR_OR, bits_of(k, size), sign));
}

static Val power_of_two(KirBuilder *k, const Format *format, Val biased_exponent) {
  Val wide = k_convert(k, KIR_CONVERT, format->integer, biased_exponent);
  return k_convert(k, KIR_BITCAST, format->real, k_with(k, KIR_SHL, wide, format->fraction_bits));
}

// The coefficients start with the constant term.
static Val polynomial(KirBuilder *k, Val x, const double *coefficients, int count) {
  Val sum = like(k, x, coefficients[count - 1]);
  for (int i = count - 2; i >= 0; i--) sum = k_fma(k, sum, x, like(k, x, coefficients[i]));
  return sum;
}

// The sum of x^i / (first + i * step)! over i.
static Val factorial_series(KirBuilder *k, Val x, int first, int step, int count) {
  double coefficients[MAX_TERMS], factorial = 1;
  for (int i = 0, n = 1; i < count; i++) {
    for (; n <= first + i * step; n++) factorial *= n;
    coefficients[i] = 1 / factorial;
  }
  return polynomial(k, x, coefficients, count);
}

// The leading half of the significand, as in Dekker's product: products of these halves and their remainders are exact.
static Val high_half(KirBuilder *k, Val x) {
  int64_t mask = -((int64_t)1 << (format_of(k, x)->fraction_bits / 2 + 1));
  return k_convert(k, KIR_BITCAST, k_type(k, x), k_with(k, KIR_AND, bits_of(k, x), mask));
}

Val k_residual(KirBuilder *k, Val a, Val b, Val c) {
  if (!kir_target(k)->is_portable) return k_fma(k, a, b, c);
  Val a_high = high_half(k, a), a_low = k_sub(k, a, a_high), b_high = high_half(k, b), b_low = k_sub(k, b, b_high);
  return k_fma(k, a_low, b_low, k_fma(k, a_low, b_high, k_fma(k, a_high, b_low, k_fma(k, a_high, b_high, c))));
}

// x log2(e) + whole, which nearly cancel. The portable form has exact products, and is shorter than a residual.
static Val binary_fraction(KirBuilder *k, Val x, Val whole) {
  const double log2_e_high = (float)LOG2_E;
  if (!kir_target(k)->is_portable)
    return add_multiple(k, add_multiple(k, whole, x, log2_e_high), x, LOG2_E - log2_e_high);
  return with(k, KIR_MUL, add_multiple(k, add_multiple(k, x, whole, SINGLE.ln2_high), whole, SINGLE.ln2_low), LOG2_E);
}

static Val exp_single(KirBuilder *k, Val x) {
  // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
  const double rounder = 0x1.8p23 + 127;
  Val rounded = with(k, KIR_ADD, with(k, KIR_MIN, with(k, KIR_MAX, with(k, KIR_MUL, x, LOG2_E), -126), 127), rounder);
  Val rest = binary_fraction(k, x, k_sub(k, like(k, x, rounder), rounded));
  return k_mul(k, k_unary(k, KIR_FAST_EXP2, rest), power_of_two(k, &SINGLE, bits_of(k, rounded)));
}

static Val exp_double(KirBuilder *k, Val x) {
  x = with(k, KIR_NAN_MIN, with(k, KIR_NAN_MAX, x, -750), 710);
  Val whole = k_unary(k, KIR_ROUND, with(k, KIR_MUL, x, LOG2_E));
  Val rest = add_multiple(k, add_multiple(k, x, whole, -DOUBLE.ln2_high), whole, -DOUBLE.ln2_low);
  // The scale itself may be out of range, so it is applied in halves.
  Val exponent = k_convert(k, KIR_CONVERT, KIR_I32, whole), half = k_with(k, KIR_SHR, exponent, 1);
  Val result = k_mul(k, factorial_series(k, rest, 0, 1, 14), power_of_two(k, &DOUBLE, k_plus(k, half, DOUBLE.bias)));
  return k_mul(k, result, power_of_two(k, &DOUBLE, k_plus(k, k_sub(k, exponent, half), DOUBLE.bias)));
}

Val k_exp(KirBuilder *k, Val x) { return format_of(k, x) == &SINGLE ? exp_single(k, x) : exp_double(k, x); }

Val k_sigmoid(KirBuilder *k, Val x) {
  Val sum = with(k, KIR_ADD, k_exp(k, negate(k, x)), 1);
  return format_of(k, x) == &SINGLE ? k_unary(k, KIR_FAST_RCP, sum) : k_binary(k, KIR_DIV, like(k, x, 1), sum);
}

// Writes a positive finite x as 2^*exponent times the result, which is between the roots of 1/2 and 2.
static Val split_exponent(KirBuilder *k, Val x, Val *exponent) {
  const Format *format = format_of(k, x);
  Val is_tiny = with(k, KIR_LT, x, ldexp(1, 1 - format->bias));
  Val bits = bits_of(k, k_select(k, is_tiny, with(k, KIR_MUL, x, 0x1p64), x));
  Val whole = k_with(k, KIR_SHR, k_sub(k, bits, bits_of(k, like(k, x, sqrt(0.5)))), format->fraction_bits);
  *exponent = k_convert(k, KIR_CONVERT, format->real, whole);
  *exponent = k_select(k, is_tiny, with(k, KIR_SUB, *exponent, 64), *exponent);
  return k_convert(k, KIR_BITCAST, format->real, k_sub(k, bits, k_with(k, KIR_SHL, whole, format->fraction_bits)));
}

// `large` is zero or no smaller than `small`.
static DoubleWord exact_sum(KirBuilder *k, Val large, Val small) {
  Val sum = k_add(k, large, small);
  return (DoubleWord){sum, k_sub(k, small, k_sub(k, sum, large))};
}

// log(m) = 2 atanh(s), where s = (m - 1) / (m + 1). The high part has the special cases.
static DoubleWord log_pair(KirBuilder *k, Val x) {
  const Format *format = format_of(k, x);
  Val exponent, m = split_exponent(k, x, &exponent);
  Val above = with(k, KIR_SUB, m, 1), inverse = k_binary(k, KIR_DIV, like(k, x, 1), with(k, KIR_ADD, m, 1));
  Val s = k_mul(k, above, inverse), square = k_mul(k, s, s);
  Val s_error = k_mul(k, k_residual(k, negate(k, s), above, add_multiple(k, above, s, -2)), inverse);
  double coefficients[MAX_TERMS];
  for (int i = 0; i < format->log_terms; i++) coefficients[i] = 2.0 / (2 * i + 3);
  Val tail = with(k, KIR_MUL, k_fma(k, s_error, square, s_error), 2);
  tail = k_fma(k, k_mul(k, s, square), polynomial(k, square, coefficients, format->log_terms), tail);
  DoubleWord head = exact_sum(k, with(k, KIR_MUL, exponent, format->ln2_high), k_add(k, s, s));
  DoubleWord sum = exact_sum(k, head.high, k_add(k, add_multiple(k, head.low, exponent, format->ln2_low), tail));
  Val is_positive = k_binary(k, KIR_LT, like(k, x, 0), x);
  Val special = k_select(k, with(k, KIR_EQ, x, 0), like(k, x, -INFINITY), like(k, x, NAN));
  return (DoubleWord){k_select(k, is_positive, k_select(k, is_finite(k, x), sum.high, x), special), sum.low};
}

Val k_log(KirBuilder *k, Val x) { return log_pair(k, x).high; }

static Val pow_by_products(KirBuilder *k, Val x, Val y) {
  int64_t bits;
  if (!k_is_const(k, y, &bits)) return 0;
  double count = kir_real(k_type(k, y), (uint64_t)bits);
  if (count == -1) return k_binary(k, KIR_DIV, like(k, x, 1), x);
  if (count < 0 || count > 4 || count != floor(count)) return 0;
  Val product = like(k, x, 1);
  for (int i = 0; i < (int)count; i++) product = k_mul(k, product, x);
  return product;
}

static Val is_whole(KirBuilder *k, Val x) { return k_binary(k, KIR_EQ, k_unary(k, KIR_TRUNC, x), x); }

static Val pow_of_magnitude(KirBuilder *k, Val x, Val y) {
  const Format *format = format_of(k, x);
  DoubleWord logarithm = log_pair(k, magnitude(k, x));
  // Lowered a little, so that its rounding alone cannot cause an overflow.
  Val product = k_fma(k, y, logarithm.high, like(k, x, -ldexp(format->bias + 1, -format->fraction_bits)));
  Val error = k_fma(k, y, logarithm.low, k_residual(k, y, logarithm.high, negate(k, product)));
  Val result = k_exp(k, product);
  Val is_ordinary = k_both(k, is_finite(k, result), with(k, KIR_NE, result, 0));
  return k_select(k, is_ordinary, k_fma(k, result, error, result), result);
}

Val k_pow(KirBuilder *k, Val x, Val y) {
  Val result = pow_by_products(k, x, y);
  if (result) return result;
  result = pow_of_magnitude(k, x, y);
  // Models turn powers of whole numbers into integers, where 7.9999995 would become 7.
  Val is_integer = k_both(k, k_both(k, is_whole(k, x), is_whole(k, y)), k_binary(k, KIR_LT, like(k, y, 0), y));
  if (format_of(k, x) == &DOUBLE) { // and whole roots, which are at most two ulp off
    Val gap = magnitude(k, k_sub(k, result, k_unary(k, KIR_ROUND, result)));
    is_integer =
        either(k, is_integer, k_both(k, is_whole(k, x), k_binary(k, KIR_LT, gap, with(k, KIR_MUL, result, 0x1p-51))));
  }
  result = k_select(k, is_integer, k_unary(k, KIR_ROUND, result), result);
  Val one = like(k, x, 1), is_fraction = k_unary(k, KIR_NOT, is_whole(k, y));
  Val is_unit = k_both(k, with(k, KIR_EQ, magnitude(k, x), 1), is_whole(k, y));
  result = k_select(k, either(k, is_unit, either(k, with(k, KIR_EQ, x, 1), with(k, KIR_EQ, y, 0))), one, result);
  Val is_odd = k_both(k, is_whole(k, y), k_unary(k, KIR_NOT, is_whole(k, with(k, KIR_MUL, y, 0.5))));
  result = k_select(k, is_odd, with_sign_of(k, result, x), result);
  Val is_complex = k_both(k, k_both(k, with(k, KIR_LT, x, 0), is_finite(k, x)), is_fraction);
  return k_select(k, is_complex, like(k, x, NAN), result);
}

// Writes |x| as the result, a KIR_I64, times 2^(*exponent - bias - fraction_bits).
static Val integer_significand(KirBuilder *k, Val x, Val *exponent) {
  int fraction_bits = format_of(k, x)->fraction_bits;
  Val bits = k_convert(k, KIR_UCONVERT, KIR_I64, bits_of(k, magnitude(k, x)));
  Val field = k_with(k, KIR_UMAX, k_with(k, KIR_USHR, bits, fraction_bits), 1);
  *exponent = k_convert(k, KIR_CONVERT, KIR_I32, field);
  return k_sub(k, bits, k_with(k, KIR_SHL, k_plus(k, field, -1), fraction_bits));
}

Val k_fmod(KirBuilder *k, Val x, Val y) {
  const Format *format = format_of(k, x);
  Val x_exponent, dividend = integer_significand(k, x, &x_exponent);
  Val y_exponent, divisor = k_with(k, KIR_UMAX, integer_significand(k, y, &y_exponent), 1);
  Val gap = k_sub(k, x_exponent, y_exponent), step = k_int(k, 63 - format->fraction_bits);
  Var rest = k_variables(k, KIR_I64, 1);
  k_set(k, rest, dividend);
  // The last round shifts by whatever is left, which may be nothing.
  Val done = k_for(k, k_int(k, 0), k_plus(k, gap, 1), step);
  Val before = k_get(k, rest);
  Val shifted = k_binary(k, KIR_SHL, before, k_binary(k, KIR_MIN, k_sub(k, gap, done), step));
  k_set(k, rest, k_binary(k, KIR_UREM, shifted, divisor));
  k_end(k);
  Val size = k_convert(k, KIR_UCONVERT, format->real, k_get(k, rest));
  size = k_mul(k, with(k, KIR_MUL, size, ldexp(1, -format->fraction_bits)), power_of_two(k, format, y_exponent));
  Val result = k_select(k, k_binary(k, KIR_LT, magnitude(k, x), magnitude(k, y)), x, with_sign_of(k, size, x));
  Val is_defined = k_both(k, is_finite(k, x), k_binary(k, KIR_LT, like(k, y, 0), magnitude(k, y)));
  return k_select(k, is_defined, result, like(k, x, NAN));
}

// 128 bits of 2 / pi, starting with the one that is worth 2 in its product with the last bit of a significand.
static void two_over_pi_window(KirBuilder *k, const Format *format, Val exponent, Val window[2]) {
  static const uint64_t BITS[] = {
      0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
      0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484, 0xe99c7026b45f7e41,
      0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7,
      0x4f463f669e5fea2d, 0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08,
  };
  int to_position = 62 - format->bias - format->fraction_bits;
  Val position = k_plus(k, exponent, to_position), words[3];
  for (int i = 0; i < 3; i++) {
    words[i] = k_integer(k, KIR_I64, (int64_t)BITS[i]);
    for (int word = 1; word <= (2 * format->bias + to_position) / 64; word++)
      words[i] = k_select(k, k_with(k, KIR_LT, position, 64 * (int64_t)word), words[i],
                          k_integer(k, KIR_I64, (int64_t)BITS[word + i]));
  }
  Val shift = k_with(k, KIR_AND, position, 63);
  for (int i = 0; i < 2; i++) {
    Val following = k_binary(k, KIR_USHR, k_with(k, KIR_USHR, words[i + 1], 1), k_with(k, KIR_XOR, shift, 63));
    window[i] = either(k, k_binary(k, KIR_SHL, words[i], shift), following);
  }
}

// Payne-Hanek reduction: multiplies by 2 / pi in fixed point, modulo 4.
static void reduce_large_angle(KirBuilder *k, Val x, Var rest, Var quadrant) {
  const Format *format = format_of(k, x);
  Val exponent, significand = integer_significand(k, x, &exponent), window[2];
  two_over_pi_window(k, format, exponent, window);
  Val quarters = k_add(k, k_mul(k, significand, window[0]), k_binary(k, KIR_UMULHI, significand, window[1]));
  quarters = negate_if(k, with(k, KIR_LT, x, 0), quarters);
  Val nearest = k_with(k, KIR_USHR, k_plus(k, quarters, (int64_t)1 << 61), 62);
  Val fraction = k_convert(k, KIR_CONVERT, format->real, k_with(k, KIR_SHL, quarters, 2));
  k_set(k, quadrant, k_convert(k, KIR_CONVERT, KIR_I32, nearest));
  k_set(k, rest, with(k, KIR_MUL, fraction, HALF_PI * 0x1p-64));
}

// Writes x as *quadrant * pi / 2 plus the result.
static Val reduce_angle(KirBuilder *k, Val x, Val *quadrant) {
  const Format *format = format_of(k, x);
  Var rest = k_variables(k, format->real, 1), count = k_variables(k, KIR_I32, 1);
  Val whole = k_unary(k, KIR_ROUND, with(k, KIR_MUL, x, 1 / HALF_PI)), reduced = x;
  for (int i = 0; i < 2; i++) reduced = k_residual(k, whole, like(k, x, -format->half_pi[i]), reduced);
  reduced = add_multiple(k, reduced, whole, -format->half_pi[2]);
  k_set(k, rest, reduced);
  k_set(k, count, k_convert(k, KIR_CONVERT, KIR_I32, k_convert(k, KIR_CONVERT, format->integer, whole)));
  k_if(k, k_both(k, k_binary(k, KIR_LE, like(k, x, format->large_angle), magnitude(k, x)), is_finite(k, x)));
  reduce_large_angle(k, x, rest, count);
  k_end(k);
  *quadrant = k_get(k, count);
  return k_get(k, rest);
}

static Val shifted_sine(KirBuilder *k, Val x, int quarter_turns) {
  int terms = format_of(k, x)->sine_terms;
  Val quadrant, rest = reduce_angle(k, x, &quadrant), minus_square = k_mul(k, negate(k, rest), rest);
  Val sine = k_fma(k, k_mul(k, rest, minus_square), factorial_series(k, minus_square, 3, 2, terms - 1), rest);
  Val cosine = factorial_series(k, minus_square, 0, 2, terms + 1);
  quadrant = k_plus(k, quadrant, quarter_turns);
  return negate_if(k, has_bit(k, quadrant, 2), k_select(k, has_bit(k, quadrant, 1), cosine, sine));
}

Val k_sin(KirBuilder *k, Val x) {
  Val sine = shifted_sine(k, x, 0);
  return k_select(k, with(k, KIR_EQ, x, 0), x, sine);
}

Val k_cos(KirBuilder *k, Val x) { return shifted_sine(k, x, 1); }

static Val tanh_single(KirBuilder *k, Val size) {
  // (tanh(x) / x - 1) / x^2 in terms of x^2, up to x = 0.6.
  static const double NEAR[] = {-0.333332993, 0.133319582, -0.0537866834, 0.0208053842, -0.00590586795};
  Val square = k_mul(k, size, size);
  Val inner = k_fma(k, k_mul(k, polynomial(k, square, NEAR, COUNT_OF(NEAR)), square), size, size);
  Val growth = k_unary(k, KIR_FAST_EXP2, with(k, KIR_MUL, size, 2 * LOG2_E));
  Val outer = add_multiple(k, like(k, size, 1), k_unary(k, KIR_FAST_RCP, with(k, KIR_ADD, growth, 1)), -2);
  return k_select(k, with(k, KIR_LT, size, 0.6), inner, outer);
}

static Val tanh_double(KirBuilder *k, Val size) {
  Val twice = with(k, KIR_NAN_MIN, k_add(k, size, size), 50);
  Val gain = k_select(k, with(k, KIR_LT, twice, 0.35), k_mul(k, twice, factorial_series(k, twice, 1, 1, 13)),
                      with(k, KIR_SUB, exp_double(k, twice), 1));
  return k_binary(k, KIR_DIV, gain, with(k, KIR_ADD, gain, 2));
}

Val k_tanh(KirBuilder *k, Val x) {
  Val size = magnitude(k, x);
  return with_sign_of(k, format_of(k, x) == &SINGLE ? tanh_single(k, size) : tanh_double(k, size), x);
}

static Val erf_single(KirBuilder *k, Val size) {
  // erf(x) / x - 1 in terms of x^2 up to x = 0.875, and from there log2(1 - erf(x)) / x up to x = 4.
  static const double NEAR[] = {0.128379159, -0.376125572, 0.112825242, -0.0267939549, 0.00503587219, -0.000622242282};
  static const double FAR[] = {-1.62811378, -0.917108629, -0.15191145, 0.033055309, -0.00464807208, 0.000309898044};
  Val inner = k_fma(k, polynomial(k, k_mul(k, size, size), NEAR, COUNT_OF(NEAR)), size, size);
  Val exponent = k_mul(k, polynomial(k, with(k, KIR_MIN, size, 4), FAR, COUNT_OF(FAR)), size);
  Val outer = k_sub(k, like(k, size, 1), k_unary(k, KIR_FAST_EXP2, exponent));
  return k_select(k, with(k, KIR_LT, size, 0.875), inner, outer);
}

// exp(-x^2) times the sum of x (2 x^2)^n / (2n + 1)!!, in which nothing cancels. Past 6 the result rounds to 1.
static Val erf_double(KirBuilder *k, Val size) {
  const int terms = 112;
  Val square = k_mul(k, size, size), twice = k_add(k, square, square), one = like(k, size, 1);
  Var sum = k_variables(k, KIR_F64, 1);
  k_set(k, sum, one);
  Val minus_odd = k_for(k, k_int(k, -2 * terms - 1), k_int(k, -1), k_int(k, 2));
  Val inner = k_get(k, sum);
  k_set(k, sum,
        k_fma(k, inner, k_binary(k, KIR_DIV, twice, k_convert(k, KIR_CONVERT, KIR_F64, negate(k, minus_odd))), one));
  k_end(k);
  Val series = k_get(k, sum);
  Val result = k_mul(k, k_mul(k, series, exp_double(k, negate(k, square))), with(k, KIR_MUL, size, TWO_OVER_ROOT_PI));
  return k_select(k, k_binary(k, KIR_LT, like(k, size, 6), size), one, with(k, KIR_NAN_MIN, result, 1));
}

// Beside 1, only the absolute error of erf counts, so one polynomial serves all sizes.
Val k_one_plus_erf(KirBuilder *k, Val x, double scale) {
  // log2(1 - erf(x)) / x up to x = 4.
  double terms[] = {-1.62790859,     -0.918416396,   -0.1484816,     0.0282536406,
                    -0.000774573452, -0.00148948269, 0.000445522605, -4.53607284e-05};
  double power = 1;
  for (int i = 0; i < COUNT_OF(terms); i++) terms[i] *= power *= scale;
  Val size = magnitude(k, x);
  Val exponent = k_mul(k, polynomial(k, with(k, KIR_MIN, size, 4 / scale), terms, COUNT_OF(terms)), size);
  return with(k, KIR_ADD, with_sign_of(k, k_sub(k, like(k, x, 1), k_unary(k, KIR_FAST_EXP2, exponent)), x), 1);
}

Val k_erf(KirBuilder *k, Val x) {
  Val size = magnitude(k, x);
  Val result = format_of(k, x) == &SINGLE ? erf_single(k, size) : erf_double(k, size);
  return with_sign_of(k, result, x);
}
