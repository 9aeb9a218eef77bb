// float32 products on tensor cores, which multiply at most 11 bits of each operand (Ootomo and Yokota, arXiv
// 2203.03341). Each operand is split into a high part and the remainder, and
//
//     a * b  =  low(a) * high(b) + high(a) * low(b)  +  high(a) * high(b)
//
// but for a term of 2^-22. The parts are tf32, which has float32's range, or else float16, which is twice as fast but
// needs scales. Of GEMMs, only those whose weights were split ahead of time (Matrix.split_exponent) take float16.
//
// Tensor cores truncate their sums. The corrections therefore go in first, and a partial sum must be added to its total
// outside the tensor core after a few steps.
#ifndef TERCEL_KERNELS_PRIMITIVES_SPLIT_FLOAT_H
#define TERCEL_KERNELS_PRIMITIVES_SPLIT_FLOAT_H

#include "kernels/core/gen.h"

typedef struct SplitFloat {
  Val high, correction; // words
} SplitFloat;

// ---- Parts in tf32. They keep the word's place, so tiles and fragments keep their layout. ----

// `value` is a KIR_F32, or a word that holds one. Infinities and NaN give the products that they give in float32.
SplitFloat split_float(KirBuilder *k, Val value);
// Adds the accumulators of a few MMAs to their totals.
void split_add_partial(KirBuilder *k, Var totals, Var partial, int count);

// ---- Parts in float16 ----

enum { MAX_SPLIT_WORDS = 16 }; // of A, that a thread holds of 16 rows of a k-tile
enum { MAX_SPAN = 2 };         // the k-tiles that may share a scale

// Each row's few elements get a power of two of their own, which brings the largest to the top of float16's range.
typedef struct ScaledRow {
  Val scale;
  Val unit; // what 1 in the row's partial sums stands for, with the weights' scale
} ScaledRow;

#define SPLIT_LEAST_SIZE 0x1p-112 // whose scale float32 still holds

// For a row whose largest size is this, and at least SPLIT_LEAST_SIZE. The unit is that of 2^SPLIT_TOP_EXPONENT.
ScaledRow split_scale_for(KirBuilder *k, Val largest);
// So many neighbouring lanes hold the row, each in `count` words that lie `step` apart. `exponent` holds the weights'
// Matrix.split_exponent.
ScaledRow split_scale_row(KirBuilder *k, const Val *words, int count, int step, int lanes, Val exponent);
SplitFloat split_into_halves(KirBuilder *k, Val scale, Val first, Val second); // each word holds the parts of both
SplitFloat split_pair(KirBuilder *k, int parts, Val scale, const Val pair[2]); // the same, or only the high part

typedef struct SplitFragments {
  SplitFloat words[MAX_SPAN * MAX_SPLIT_WORDS / 2];
  Val units[2]; // of the thread's two rows
} SplitFragments;

// Turns pairs of tf32 fragments of A into float16 fragments, in the order of k that split weights have.
SplitFragments split_fragments(KirBuilder *k, const Val *words, int count, Val exponent);
// Adds whole accumulator fragments to their totals.
void split_add_scaled_partial(KirBuilder *k, Var totals, Var partial, int count, const Val units[2]);

// ---- Three parts in bfloat16, for Vulkan, which has no tf32. Their products take six passes. ----

typedef struct SplitThirds {
  Val parts[3]; // the largest first; each word holds the part of two values
} SplitThirds;

SplitThirds split_into_thirds(KirBuilder *k, Val first, Val second);

// The three passes over some steps of mma.sync, each with four words of A and two of B. Returns the partial sums.
// On a GeForce, the corrections of float16 parts are summed in float16, which halves the time of their two passes.
Var warp_mma_split(KirBuilder *k, DType type, int steps, const SplitFloat *a, const SplitFloat *b);

#endif
