// Requantises floats to 8-bit integers in a few instructions.
#ifndef TERCEL_KERNELS_PRIMITIVES_REQUANTIZE_H
#define TERCEL_KERNELS_PRIMITIVES_REQUANTIZE_H

#include "kernels/core/gen.h"

// cast(clamp(round(source) + zero)), where the clamp is to the whole range of an 8-bit type.
typedef struct Requantization {
  const Expr *source;
  int zero, low, high;
} Requantization;

bool requantization_match(const Expr *expr, Requantization *found);
// x / scale, in two instructions on CUDA. It is exact wherever the quotient is a float, so ties stay ties.
Val quotient_by_scale(KirBuilder *k, Val x, double scale);
// round(x) + zero. It is exact wherever it lies within the range.
Val requantize_unclamped(KirBuilder *k, const Requantization *rule, Val x);
// Rounds and clamps 1, 2, 4, 8 or 16 floats, and stores them as adjacent elements. Needs tensor cores.
void store_saturated(KirBuilder *k, DType type, KirAddress address, int count, const Val *values, Val mask);

#endif
