// Elementary functions, good to a few units in the last place, and half-precision conversions, on vectors.
// The polynomials are minimax fits over the ranges named beside them.
#ifndef TERCEL_DEVICE_CPU_SIMD_MATH_H
#define TERCEL_DEVICE_CPU_SIMD_MATH_H

#include <math.h>

#include "device/cpu/simd/vector.h"

// The first part has so few bits that its product with an exponent is exact.
static const float LN2_HIGH = 0x1.62ep-1F, LN2_LOW = 0x1.0bfbe8p-15F;
static const float LOG2_E = 1.44269504F;

VECTOR_LOOP Floats polynomial(Floats x, const float *highest_first, int count) {
  Floats sum = splat(highest_first[0]);
  UNROLL for (int i = 1; i < count; i++) sum = fused(sum, x, splat(highest_first[i]));
  return sum;
}

VECTOR Floats at_most(Floats x, float limit) { return if_less(splat(limit), x); } // keeps NaN

VECTOR Floats nearest_integer(Floats x) {
#ifdef NEAREST_INTEGER
  return NEAREST_INTEGER(x);
#else
  Floats size = magnitude(x);
  return choose(size < 0x1p23F, with_sign_of(x, size + 0x1p23F - 0x1p23F), x);
#endif
}

VECTOR Floats integer_below(Floats x) {
  Floats nearest = nearest_integer(x);
  return choose(nearest > x, nearest - 1.0F, nearest);
}

// For a whole n from -150 to 129.
VECTOR Floats times_power_of_two(Floats x, Floats n) {
#ifdef TIMES_POWER_OF_TWO
  return TIMES_POWER_OF_TWO(x, n);
#else
  // Two factors reach both the subnormal numbers and infinity.
  Bits biased = (Bits)(n + (ROUNDER + 2 * 127)), half = biased >> 1;
  return x * (Floats)(half << 23) * (Floats)((biased - half) << 23);
#endif
}

// x = n ln(2) + r, with a whole n and |r| <= ln(2) / 2.
typedef struct Reduced {
  Floats n, r;
  Bits exponent; // n, in the place of a float's exponent
} Reduced;

VECTOR Reduced reduce_by_ln2(Floats x) {
  Floats rounded = fused(x, splat(LOG2_E), splat(ROUNDER)), n = rounded - ROUNDER;
  return (Reduced){n, fused(n, splat(-LN2_LOW), fused(n, splat(-LN2_HIGH), x)), (Bits)rounded << 23};
}

// exp(r) for |r| <= ln(2) / 2
static const float EXP_SERIES[] = {0.00138145592F, 0.0083687352F, 0.041668389F, 0.166665211F, 0.49999994F, 1, 1};

// For x from -104 to 89, or NaN.
VECTOR Floats bounded_exponential(Floats x) {
  Reduced parts = reduce_by_ln2(x);
  return times_power_of_two(polynomial(parts.r, EXP_SERIES, COUNT_OF(EXP_SERIES)), parts.n);
}

// For x from -104 to 60, or NaN, where one power of two is enough: it is 2^32 too large, and the series makes up for
// it.
VECTOR Floats moderate_exponential(Floats x) {
  Reduced parts = reduce_by_ln2(x);
  Floats sum = splat(EXP_SERIES[0] * 0x1p-32F);
  UNROLL for (int i = 1; i < COUNT_OF(EXP_SERIES); i++) sum = fused(sum, parts.r, splat(EXP_SERIES[i] * 0x1p-32F));
  return sum * (Floats)(parts.exponent + (Bits)splat(0x1p32F));
}

// For |x| up to 80, or NaN.
VECTOR Floats exponential_minus_one(Floats x) {
  // (exp(r) - 1 - r) / r^2
  static const float SERIES[] = {0.0013882526F, 0.00836654101F, 0.0416672006F, 0.166665435F, 0.49999997F};
  Reduced parts = reduce_by_ln2(x);
  Floats power = (Floats)(parts.exponent + (Bits)splat(1)), r = parts.r;
  return fused(power, fused(r * r, polynomial(r, SERIES, COUNT_OF(SERIES)), r), power - 1.0F);
}

// Masked attention scores vanish, and are kept out of the multiplication because underflow is slow on many processors.
VECTOR Floats exponential(Floats x) {
  Ints counts = ~(x < -104.0F);
  return (Floats)(counts & (Ints)bounded_exponential((Floats)(counts & (Ints)at_most(x, 89))));
}

// For x from -127, which gives 0, to 128, which gives infinity; or NaN.
VECTOR Floats power_of_two(Floats x) {
  static const float SERIES[] = {0.0013264739F, 0.00967151672F, 0.0555073358F, 0.240222424F, 0.693147004F, 1};
  Floats rounded = x + (ROUNDER + 127);
  return polynomial(x - (rounded - (ROUNDER + 127)), SERIES, COUNT_OF(SERIES)) * (Floats)((Bits)rounded << 23);
}

VECTOR Floats logarithm(Floats x) {
  static const float SERIES[] = {2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3};
  Ints subnormal = x < 0x1p-126F;
  Bits bits = (Bits)choose(subnormal, x * 0x1p23F, x);
  Ints exponent = (Ints)(bits - (Bits)splat(0.70710678F)) >> 23;
  Floats f = (Floats)(bits - ((Bits)exponent << 23)) - 1.0F;
  Floats n = __builtin_convertvector(exponent - (subnormal & 23), Floats);
  // log(1 + f) = 2 atanh(s), and 2 s = f - s f
  Floats s = f / (f + 2.0F), square = s * s;
  Floats fraction = fused(s, fused(square, polynomial(square, SERIES, COUNT_OF(SERIES)), -f), f);
  Floats result = fused(n, splat(LN2_HIGH), fused(n, splat(LN2_LOW), fraction));
  result = choose(x < INFINITY, result, x);
  return choose(x < 0.0F, splat(NAN), choose(x == 0.0F, splat(-INFINITY), result));
}

VECTOR Floats error_function(Floats x) {
  // -log(erfc(x)) / x - 1, up to 4
  static const float SERIES[] = {-9.25576569e-06F, 0.000117636613F, -0.000632819429F, 0.00166699383F, -0.00016036017F,
                                 -0.0191530846F,   0.102777839F,    0.636619389F,     0.128379166F};
  Floats size = at_most(magnitude(x), 4);
  return with_sign_of(x, exponential_minus_one(fused(-size, polynomial(size, SERIES, COUNT_OF(SERIES)), -size)));
}

VECTOR Floats hyperbolic_tangent(Floats x) {
  Floats size = at_most(magnitude(x), 10), excess = exponential_minus_one(size + size);
  return with_sign_of(x, excess / (excess + 2.0F));
}

VECTOR Floats sigmoid(Floats x) {
  Floats odds = moderate_exponential(if_greater(splat(-104), at_most(x, 20)));
  return odds / (odds + 1.0F);
}

static TARGET __attribute__((noinline, cold)) void sine_of_far_lanes(Floats *result, const Floats *x, float limit,
                                                                     bool is_cosine) {
  for (int i = 0; i < LANES; i++)
    if (fabsf((*x)[i]) > limit) (*result)[i] = is_cosine ? cosf((*x)[i]) : sinf((*x)[i]);
}

// Quarter turns are taken off in float64, which keeps all bits of the rest even beside a zero of the function.
VECTOR_LOOP Floats sine_or_cosine(Floats x, bool is_cosine) {
  typedef double Exact __attribute__((vector_size(8 * LANES)));
  static const float SINE[] = {1.0F / 362880, -1.0F / 5040, 1.0F / 120, -1.0F / 6, 1}, LIMIT = 0x1p19F;
  static const float COSINE[] = {-1.0F / 3628800, 1.0F / 40320, -1.0F / 720, 1.0F / 24, -0.5F, 1};
  Floats rounded = fused(x, splat(0.636619772F), splat(ROUNDER));
  Exact turns = __builtin_convertvector(rounded - ROUNDER, Exact);
  Exact rest = __builtin_convertvector(x, Exact) - turns * 0x1.921fb544p0 - turns * 0x1.0b4611a626331p-34;
  Floats r = __builtin_convertvector(rest, Floats), square = r * r;
  Bits quadrant = (Bits)rounded + (unsigned)is_cosine;
  Floats result = choose((Ints)(quadrant << 31) >> 31, polynomial(square, COSINE, COUNT_OF(COSINE)),
                         r * polynomial(square, SINE, COUNT_OF(SINE)));
  result = (Floats)((Bits)result ^ (quadrant >> 1 << 31));
  if (!any_lane(magnitude(x) > LIMIT)) return result;
  Floats far = x, mended = result;
  sine_of_far_lanes(&mended, &far, LIMIT, is_cosine);
  return mended;
}

// The next three do what their namesakes in base/dtype.h do. A half lies in the low bits of its lane.
VECTOR Floats floats_from_f16(Bits half) {
#ifdef FLOATS_FROM_F16
  return FLOATS_FROM_F16(__builtin_convertvector(half, Shorts));
#else
  Ints size = (Ints)(half & 0x7fffU);
  Ints normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
  Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-24F;
  return with_sign_of((Floats)(half << 16), choose(size < 0x400, subnormal, (Floats)normal));
#endif
}

VECTOR_LOOP Floats load_halves(const void *from, DType type) {
#ifdef FLOATS_FROM_F16
  Shorts halves;
  if (type == DT_F16) return memcpy(&halves, from, sizeof halves), FLOATS_FROM_F16(halves);
#endif
  Bits bits = (Bits)load_sized(from, 2);
  return type == DT_BF16 ? (Floats)(bits << 16) : floats_from_f16(bits);
}

VECTOR Bits f16_from_floats(Floats x) {
#ifdef F16_FROM_FLOATS
  return (Bits)F16_FROM_FLOATS(choose(is_nan(x), with_sign_of(x, splat(NAN)), x));
#else
  Floats size = at_most(magnitude(x), 65536);
  Bits normal = (((Bits)size + 0xfffU + ((Bits)size >> 13 & 1U)) >> 13) - (112U << 10);
  Floats result = choose(size < 0x1p-14F, (Floats)((Bits)(size + 0.5F) & 0x7ffU), (Floats)normal);
  return (Bits)choose(is_nan(x), (Floats)((Bits){0} + 0x7e00U), result) | ((Bits)x >> 16 & 0x8000U);
#endif
}

VECTOR Bits bf16_from_floats(Floats x) {
  Bits bits = (Bits)x, rounded = bits + 0x7fffU + (bits >> 16 & 1U);
  return (Bits)choose(is_nan(x), (Floats)(bits | 0x400000U), (Floats)rounded) >> 16;
}

VECTOR Ints saturated_integers(Floats x) {
  Ints inside = __builtin_convertvector(choose(magnitude(x) < 0x1p31F, x, splat(0)), Ints);
  return inside | ((x >= 0x1p31F) & INT32_MAX) | ((x <= -0x1p31F) & INT32_MIN);
}

#endif
