// Mathematical functions built from kernel operations, with C's special cases. KIR_F32 results are within a few ulp,
// and KIR_F64 results within about 1e-13. Some build loops or branches, so call each in a statement of its own.
#ifndef TERCEL_KIR_MATH_H
#define TERCEL_KIR_MATH_H

#include "kir/builder.h"

// a * b + c with the whole product, for a c that cancels most of it. A portable target's KIR_FMA may round the product.
// The operands must be finite.
Val k_residual(KirBuilder *k, Val a, Val b, Val c);

Val k_exp(KirBuilder *k, Val x);
Val k_log(KirBuilder *k, Val x);
Val k_sin(KirBuilder *k, Val x);
Val k_cos(KirBuilder *k, Val x);
Val k_tanh(KirBuilder *k, Val x);
Val k_erf(KirBuilder *k, Val x);
Val k_one_plus_erf(KirBuilder *k, Val x, double scale); // of scale * x, in float32; the scale is from 2^-8 to 1
Val k_sigmoid(KirBuilder *k, Val x);
Val k_pow(KirBuilder *k, Val x, Val y);
Val k_fmod(KirBuilder *k, Val x, Val y); // exact

#endif
