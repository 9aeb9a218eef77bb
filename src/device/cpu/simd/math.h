// Elementary functions, good to a few units in the last place, and half-precision conversions, on vectors.
// The polynomials are minimax fits over the ranges named beside them.
#ifndef TERCEL_DEVICE_CPU_SIMD_MATH_H
#define TERCEL_DEVICE_CPU_SIMD_MATH_H

#include <math.h>

#include "device/cpu/simd/vector.h"

// The first part has so few bits that its product with an exponent is exact.
static const float LN2_HIGH = 0x1.62ep-1F, LN2_LOW = 0x1.0bfbe8p-15F;
// Adding this rounds a small number to an integer, which then fills the low bits.
static const float ROUNDER = 0x1.8p23F;

VECTOR_LOOP Floats polynomial(Floats x, const float *highest_first, int count) {
  Floats sum = splat(highest_first[0]);
  UNROLL for (int i = 1; i < count; i++) sum = fused(sum, x, splat(highest_first[i]));
  return sum;
}

VECTOR Floats at_most(Floats x, float limit) { return if_less(splat(limit), x); } // keeps NaN

VECTOR Floats nearest_integer(Floats x) {
  Floats size = magnitude(x);
  return choose(size < 0x1p23F, with_sign_of(x, size + 0x1p23F - 0x1p23F), x);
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

// For x from -104 to 89, or NaN.
VECTOR Floats bounded_exponential(Floats x) {
  // exp(r) for |r| <= ln(2) / 2
  static const float SERIES[] = {0.00138145592F, 0.0083687352F, 0.041668389F, 0.166665211F, 0.49999994F, 1, 1};
  Floats n = fused(x, splat(1.44269504F), splat(ROUNDER)) - ROUNDER;
  Floats r = fused(n, splat(-LN2_LOW), fused(n, splat(-LN2_HIGH), x));
  return times_power_of_two(polynomial(r, SERIES, COUNT_OF(SERIES)), n);
}

// Masked attention scores vanish, and are kept out of the multiplication because underflow is slow on many processors.
VECTOR Floats exponential(Floats x) {
  Ints counts = ~(x < -104.0F);
  return (Floats)(counts & (Ints)bounded_exponential((Floats)(counts & (Ints)at_most(x, 89))));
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
  // erf(x) / x - 1 in x^2, up to 1
  static const float NEAR[] = {7.88912294e-05F, -0.000802084222F, 0.00518953567F, -0.0268544443F,
                               0.112836003F,    -0.37612626F,     0.128379166F};
  // log(erfc(x)) in x - 1, from 1 to 4
  static const float FAR[] = {0.00018557407F, -0.0018261635F, 0.00989089254F, -0.0415006876F,
                              -0.84311831F,   -2.6389668F,    -1.84960556F};
  Floats size = at_most(magnitude(x), 4);
  Floats inner = fused(size, polynomial(size * size, NEAR, COUNT_OF(NEAR)), size);
  Floats outer = 1.0F - bounded_exponential(polynomial(size - 1.0F, FAR, COUNT_OF(FAR)));
  return with_sign_of(x, choose(size < 1.0F, inner, outer));
}

VECTOR Floats hyperbolic_tangent(Floats x) {
  // (tanh(x) - x) / x^3 in x^2, up to 0.625
  static const float SERIES[] = {-0.0057170447F, 0.0206505861F, -0.0537434965F, 0.133314908F, -0.333332837F};
  Floats size = at_most(magnitude(x), 10), square = size * size;
  Floats inner = fused(size * square, polynomial(square, SERIES, COUNT_OF(SERIES)), size);
  Floats outer = 1.0F - 2.0F / (bounded_exponential(size + size) + 1.0F);
  return with_sign_of(x, choose(size < 0.625F, inner, outer));
}

VECTOR Floats sigmoid(Floats x) {
  Floats decay = exponential(-magnitude(x));
  return choose(x < 0.0F, decay, splat(1)) / (decay + 1.0F);
}

// The next three do what their namesakes in base/dtype.h do. A half lies in the low bits of its lane.
VECTOR Floats floats_from_f16(Bits half) {
  Ints size = (Ints)(half & 0x7fffU);
  Ints normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
  Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-24F;
  return with_sign_of((Floats)(half << 16), choose(size < 0x400, subnormal, (Floats)normal));
}

VECTOR Bits f16_from_floats(Floats x) {
  Floats size = at_most(magnitude(x), 65536);
  Bits normal = (((Bits)size + 0xfffU + ((Bits)size >> 13 & 1U)) >> 13) - (112U << 10);
  Floats result = choose(size < 0x1p-14F, (Floats)((Bits)(size + 0.5F) & 0x7ffU), (Floats)normal);
  return (Bits)choose(is_nan(x), (Floats)((Bits){0} + 0x7e00U), result) | ((Bits)x >> 16 & 0x8000U);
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
