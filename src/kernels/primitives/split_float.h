// float32 products on tensor cores, which multiply at most 11 bits of each operand (Ootomo and Yokota, arXiv
// 2203.03341). Each operand is split into a tf32 high part and the remainder, and
//
//     a * b  =  high(a) * high(b)  +  low(a) * high(b) + high(a) * low(b)
//
// but for a term of 2^-22. All parts have float32's exponent range, so nothing is scaled. A word is split on its own
// and its parts keep its place, so tiles and fragments keep the layout that they have for tf32.
//
// Tensor cores truncate their sums. The corrections therefore go in first, and a partial sum must be added to its total
// outside the tensor core after a few steps.
#ifndef TERCEL_KERNELS_PRIMITIVES_SPLIT_FLOAT_H
#define TERCEL_KERNELS_PRIMITIVES_SPLIT_FLOAT_H

#include "kernels/core/gen.h"

typedef enum SplitScheme {
  SPLIT_3XTF32, // the correction is the low part, and each of the three terms is a tf32 MMA
  // The correction holds both parts as bfloat16, in opposite orders for A and B. One bfloat16 MMA then gives both
  // correction terms, and a product takes two thirds of the time. Its error is about 2^-21 of each product.
  SPLIT_TF32_BF16,
} SplitScheme;

// float32's own rounding errors grow with the length of a sum. From this length on, they hide those of bfloat16.
enum { SPLIT_BF16_MIN_K = 256 };

static inline SplitScheme split_scheme_for(int64_t k) { return k < SPLIT_BF16_MIN_K ? SPLIT_3XTF32 : SPLIT_TF32_BF16; }
static inline int split_passes(SplitScheme scheme) { return scheme == SPLIT_3XTF32 ? 3 : 2; }
// The type in which an MMA reads the corrections.
static inline DType split_correction_type(SplitScheme scheme) { return scheme == SPLIT_3XTF32 ? DT_F32 : DT_BF16; }

typedef enum SplitSide { SPLIT_A, SPLIT_B } SplitSide;

typedef struct SplitFloat {
  Val high, correction; // words
} SplitFloat;

// `value` is a KIR_F32, or a word that holds one. Infinities and NaN give the products that they give in float32.
SplitFloat split_float(KirBuilder *k, SplitScheme scheme, SplitSide side, Val value);

// As warp_mma for tf32 fragments, four registers of A and two of B. The sum is rounded to the nearest.
void warp_mma_split(KirBuilder *k, Var accumulators, SplitScheme scheme, const SplitFloat *a, const SplitFloat *b);
// Adds the accumulators of a few MMAs to their totals.
void split_add_partial(KirBuilder *k, Var totals, Var partial, int count);

#endif
