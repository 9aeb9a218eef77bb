// Rounding and elementary functions of float64, good to a few units in the last place. The series are Taylor's.
#ifndef TERCEL_DEVICE_CPU_SIMD_DOUBLES_H
#define TERCEL_DEVICE_CPU_SIMD_DOUBLES_H

#include "device/cpu/simd/gemm.h"
#include "device/cpu/simd/map.h"

typedef uint64_t LongBits __attribute__((vector_size(4 * LANES)));

// The first part has so few bits that its product with an exponent is exact.
static const double DOUBLE_LN2[] = {0x1.62e42feep-1, 0x1.a39ef35793c76p-33};
// Adding this rounds a small number to an integer, which then fills the low bits.
static const double DOUBLE_ROUNDER = 0x1.8p52;

VECTOR Doubles same_doubles(double x) { return x - (Doubles){0}; }
#define CHOOSE_DOUBLES(mask, a, b) ((Doubles)(((LongBits)(mask) & (LongBits)(a)) | (~(LongBits)(mask) & (LongBits)(b))))
VECTOR Doubles double_magnitude(Doubles x) { return (Doubles)((LongBits)x << 1 >> 1); }
VECTOR Doubles signed_as(Doubles sign, Doubles x) { return (Doubles)((LongBits)sign >> 63 << 63 | (LongBits)x); }
VECTOR Doubles double_at_most(Doubles x, double limit) { return CHOOSE_DOUBLES(x > limit, same_doubles(limit), x); }

VECTOR_LOOP Doubles double_polynomial(Doubles x, const double *highest_first, int count) {
  Doubles sum = same_doubles(highest_first[0]);
  UNROLL for (int i = 1; i < count; i++) sum = fused_doubles(sum, x, same_doubles(highest_first[i]));
  return sum;
}

VECTOR Doubles double_nearest(Doubles x) {
  Doubles size = double_magnitude(x);
  return CHOOSE_DOUBLES(size < 0x1p52, signed_as(x, size + 0x1p52 - 0x1p52), x);
}

VECTOR Doubles double_below(Doubles x) {
  Doubles nearest = double_nearest(x);
  return CHOOSE_DOUBLES(nearest > x, nearest - 1, nearest);
}

VECTOR Doubles double_root(Doubles x) {
#ifdef ROOT_OF_DOUBLES
  return (Doubles)ROOT_OF_DOUBLES(x);
#else
  UNROLL for (int i = 0; i < LANES / 2; i++) x[i] = sqrt(x[i]);
  return x;
#endif
}

// exp(x) = 2^n (1 + excess). `biased` is n plus twice the bias of an exponent.
typedef struct DoubleExponential {
  LongBits biased;
  Doubles excess;
} DoubleExponential;

VECTOR DoubleExponential split_exponential(Doubles x) {
  static const double SERIES[] = {1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800,
                                  1.0 / 362880,     1.0 / 40320,     1.0 / 5040,     1.0 / 720,
                                  1.0 / 120,        1.0 / 24,        1.0 / 6,        1.0 / 2};
  Doubles rounded = x * 1.4426950408889634 + (DOUBLE_ROUNDER + 2 * 1023), n = rounded - (DOUBLE_ROUNDER + 2 * 1023);
  Doubles r = x - n * DOUBLE_LN2[0] - n * DOUBLE_LN2[1];
  return (DoubleExponential){(LongBits)rounded,
                             fused_doubles(r * r, double_polynomial(r, SERIES, COUNT_OF(SERIES)), r)};
}

// Two factors reach both the subnormal numbers and infinity. Underflow is slow, so masked scores are kept out.
VECTOR Doubles double_exponential(Doubles x) {
  LongBits counts = ~(LongBits)(x < -746);
  DoubleExponential parts = split_exponential((Doubles)(counts & (LongBits)double_at_most(x, 710)));
  LongBits half = parts.biased >> 1;
  Doubles result = (parts.excess + 1) * (Doubles)(half << 52) * (Doubles)((parts.biased - half) << 52);
  return (Doubles)(counts & (LongBits)result);
}

VECTOR Doubles double_hyperbolic_tangent(Doubles x) {
  DoubleExponential parts = split_exponential(2 * double_at_most(double_magnitude(x), 20));
  Doubles power = (Doubles)((parts.biased - 1023) << 52), excess = fused_doubles(power, parts.excess, power - 1);
  return signed_as(x, excess / (excess + 2));
}

VECTOR Doubles double_logarithm(Doubles x) {
  static const double SERIES[] = {2.0 / 21, 2.0 / 19, 2.0 / 17, 2.0 / 15, 2.0 / 13,
                                  2.0 / 11, 2.0 / 9,  2.0 / 7,  2.0 / 5,  2.0 / 3};
  LongBits subnormal = (LongBits)(x < 0x1p-1022), bits = (LongBits)CHOOSE_DOUBLES(subnormal, x * 0x1p52, x);
  LongBits biased = (bits + ((LongBits)same_doubles(1) - (LongBits)same_doubles(0.7071067811865476))) >> 52;
  Doubles f = (Doubles)(bits - ((biased - 1023) << 52)) - 1;
  Doubles n = (Doubles)(biased - (subnormal & 52) + (LongBits)same_doubles(DOUBLE_ROUNDER)) - (DOUBLE_ROUNDER + 1023);
  // log(1 + f) = 2 atanh(s), and 2 s = f - s f
  Doubles s = f / (f + 2), square = s * s;
  Doubles fraction = fused_doubles(s, square * double_polynomial(square, SERIES, COUNT_OF(SERIES)) - f, f);
  Doubles result = CHOOSE_DOUBLES(x < INFINITY, n * DOUBLE_LN2[0] + (n * DOUBLE_LN2[1] + fraction), x);
  return CHOOSE_DOUBLES(x < 0, same_doubles(NAN), CHOOSE_DOUBLES(x == 0, same_doubles(-INFINITY), result));
}

static TARGET __attribute__((noinline, cold)) void double_sine_of_lanes(Doubles *result, const Doubles *x,
                                                                        const LongBits *which, bool is_cosine) {
  for (int i = 0; i < LANES / 2; i++)
    if ((*which)[i]) (*result)[i] = is_cosine ? cos((*x)[i]) : sin((*x)[i]);
}

// The C library takes the large angles, and those so near a quarter turn that three parts of it would be too few.
VECTOR_LOOP Doubles double_sine(Doubles x, bool is_cosine) {
  static const double SINE[] = {1.0 / 355687428096000, -1.0 / 1307674368000, 1.0 / 6227020800, -1.0 / 39916800,
                                1.0 / 362880,          -1.0 / 5040,          1.0 / 120,        -1.0 / 6};
  static const double COSINE[] = {1.0 / 20922789888000,
                                  -1.0 / 87178291200,
                                  1.0 / 479001600,
                                  -1.0 / 3628800,
                                  1.0 / 40320,
                                  -1.0 / 720,
                                  1.0 / 24,
                                  -1.0 / 2,
                                  1};
  Doubles rounded = x * 0.6366197723675814 + DOUBLE_ROUNDER, turns = rounded - DOUBLE_ROUNDER;
  Doubles r = x - turns * 0x1.921fb544p0 - turns * 0x1.0b4611a6p-34 - turns * 0x1.3198a2e037073p-69, square = r * r;
  LongBits quadrant = (LongBits)rounded + (unsigned)is_cosine;
  Doubles result = CHOOSE_DOUBLES(-(quadrant & 1), double_polynomial(square, COSINE, COUNT_OF(COSINE)),
                                  r * (square * double_polynomial(square, SINE, COUNT_OF(SINE)) + 1));
  result = (Doubles)((LongBits)result ^ (quadrant >> 1 << 63));
  LongBits hard = (LongBits)(double_magnitude(x) > 0x1p20) | (LongBits)((square < 0x1p-60) & (turns != 0));
  if (!any_lane((Ints)hard)) return result;
  Doubles angles = x, mended = result;
  double_sine_of_lanes(&mended, &angles, &hard, is_cosine);
  return mended;
}

// A row of doubles is one of twice as many words.
#define DOUBLE_KERNEL(name, expression)                                                                                \
  SIZED_KERNEL(name##_words, 1, 4, 4, 1, Doubles, expression)                                                          \
  static void name(const CpuTile *result, const TileOperand *operands) {                                               \
    name##_words(&(CpuTile){result->data, result->pitch, result->rows, 2 * result->columns},                           \
                 &(TileOperand){operands->data, operands->pitch, true});                                               \
  }

DOUBLE_KERNEL(double_floor, double_below(x[0]))
DOUBLE_KERNEL(double_ceil, -double_below(-x[0]))
DOUBLE_KERNEL(double_round, double_nearest(x[0]))
DOUBLE_KERNEL(double_sqrt, double_root(x[0]))
DOUBLE_KERNEL(double_exp, double_exponential(x[0]))
DOUBLE_KERNEL(double_log, double_logarithm(x[0]))
DOUBLE_KERNEL(double_tanh, double_hyperbolic_tangent(x[0]))
DOUBLE_KERNEL(double_sigmoid, 1 / (1 + double_exponential(-x[0])))
DOUBLE_KERNEL(double_sin, double_sine(x[0], false))
DOUBLE_KERNEL(double_cos, double_sine(x[0], true))

#endif
