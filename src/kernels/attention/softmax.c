// The online softmax (Milakov and Gimelshein), with the division left to the end, as in FlashAttention-2:
//
//   for each key block:  max' = max(max, scores)          p    = exp(scores - max')
//                        rescale = exp(max - max')        sum' = sum * rescale + sum(p)
//   at the end:          O / sum
//
// A thread's `sum` covers only its own columns until the end, when the threads that share the row add theirs up.
#include <math.h>

#include "kernels/attention/attention.h"

static Val real(const AttentionKernel *a, double value) { return k_real(a->k, KIR_F32, value); }

RowStats softmax_initial(const AttentionKernel *a) { return (RowStats){real(a, -INFINITY), real(a, 0)}; }

// Powers are taken as exp2(score * factor - max * factor).
typedef struct Exponent {
  Val max, factor;
} Exponent;

// On tensor cores, the softmax mostly bounds the speed, so one FMA does both steps. The rounding error of
// max * factor then scales all powers of a row alike, and cancels in the division.
static bool uses_one_fma(const AttentionKernel *a) {
  return (!a->gen->target->is_portable || a->gen->target->has_fragments) &&
         (attention_is_half(a) || a->is_bound_by_softmax);
}

// What turns a score into a power of two.
static double log2_factor(const AttentionKernel *a) {
  return attention_has_score_function(a) ? LOG2_E : a->desc->rule.scale * LOG2_E;
}

static Exponent exponent_for(const AttentionKernel *a, Val max) {
  KirBuilder *k = a->k;
  double factor = log2_factor(a);
  Exponent e = {k_select(k, k_binary(k, KIR_EQ, max, real(a, -INFINITY)), real(a, 0), max), real(a, factor)};
  if (!uses_one_fma(a)) return e;
  // Beyond 2^26 that error could overflow P. A power of two then serves as the factor, since its products are exact.
  // Scores that large are many units apart unless they are equal, so the factor no longer matters.
  Val is_huge = k_binary(k, KIR_LT, real(a, 0x1p26 / factor), k_unary(k, KIR_ABS, e.max));
  e.factor = k_select(k, is_huge, real(a, MIN(exp2(round(log2(factor))), 1)), e.factor);
  return e;
}

Val softmax_exp(const AttentionKernel *a, Val score, Val max) {
  KirBuilder *k = a->k;
  Exponent e = exponent_for(a, max);
  if (!uses_one_fma(a)) return k_unary(k, KIR_FAST_EXP2, k_mul(k, k_sub(k, score, e.max), e.factor));
  return k_unary(k, KIR_FAST_EXP2, k_fma(k, score, e.factor, k_unary(k, KIR_NEG, k_mul(k, e.max, e.factor))));
}

Val softmax_optimistic_exp(const AttentionKernel *a, Val value, double factor, Val max) {
  Val offset = k_unary(a->k, KIR_NEG, k_mul(a->k, max, real(a, log2_factor(a))));
  return k_unary(a->k, KIR_FAST_EXP2, k_fma(a->k, value, real(a, factor * LOG2_E), offset));
}

// The two round the exponent differently, which below this size is far less than P loses in a half.
Val softmax_is_moderate(const AttentionKernel *a, Val max) {
  return k_binary(a->k, KIR_LT, k_unary(a->k, KIR_ABS, max), real(a, 0x1p10 / log2_factor(a)));
}

// The old maximum's product is rounded as it was when its powers were taken.
Val softmax_rescale(const AttentionKernel *a, Val old_max, Val max) {
  KirBuilder *k = a->k;
  if (!uses_one_fma(a)) return softmax_exp(a, old_max, max);
  Exponent e = exponent_for(a, max);
  return k_unary(k, KIR_FAST_EXP2, k_sub(k, k_mul(k, old_max, e.factor), k_mul(k, e.max, e.factor)));
}

bool softmax_is_lazy(const AttentionKernel *a) { return uses_one_fma(a) && a->may_be_lazy; }

Val softmax_lazy_max(const AttentionKernel *a, Val old_max, Val new_max) {
  enum { SLACK_BITS = 8 }; // by which P may exceed 1
  KirBuilder *k = a->k;
  if (!softmax_is_lazy(a)) return new_max;
  Val is_near = k_binary(k, KIR_LE, k_sub(k, new_max, old_max), real(a, SLACK_BITS / log2_factor(a)));
  return k_select(k, is_near, old_max, new_max);
}

Val softmax_reduce(KirBuilder *k, KirOp op, Val start, const Val *values, int count, int chains) {
  Val partials[] = {start, values[0]};
  for (int i = chains - 1; i < count; i++) {
    Val *partial = &partials[(i + 1) % chains];
    *partial = k_binary(k, op, *partial, values[i]);
  }
  return chains == 1 ? partials[0] : k_binary(k, op, partials[0], partials[1]);
}

Val softmax_step(const AttentionKernel *a, RowStats *stats, Val new_max, Val *scores, int count, int chains) {
  Val rescale = softmax_rescale(a, stats->max, new_max);
  for (int i = 0; i < count; i++) scores[i] = softmax_exp(a, scores[i], new_max);
  stats->max = new_max;
  stats->sum = softmax_reduce(a->k, KIR_ADD, k_mul(a->k, stats->sum, rescale), scores, count, chains);
  return rescale;
}

RowStats softmax_merge(const AttentionKernel *a, const RowStats *splits, int count, Val *rescales) {
  RowStats merged = softmax_initial(a);
  for (int i = 0; i < count; i++) merged.max = k_binary(a->k, KIR_MAX, merged.max, splits[i].max);
  for (int i = 0; i < count; i++) {
    rescales[i] = softmax_rescale(a, splits[i].max, merged.max);
    merged.sum = k_fma(a->k, splits[i].sum, rescales[i], merged.sum);
  }
  return merged;
}

Val softmax_denominator(const AttentionKernel *a, Val query, RowStats stats) {
  KirBuilder *k = a->k;
  Val sink = attention_input_at(a, ATTENTION_INPUT_SINK, query, 0);
  if (!sink) return stats.sum;
  if (!attention_has_score_function(a)) sink = k_mul(k, sink, real(a, 1 / a->desc->rule.scale));
  Val total = k_add(k, stats.sum, softmax_exp(a, sink, stats.max));
  return k_select(k, k_binary(k, KIR_EQ, stats.sum, real(a, 0)), stats.sum, total);
}

Val softmax_normalize(const AttentionKernel *a, Val output, Val denominator) {
  KirBuilder *k = a->k;
  Val is_empty = k_binary(k, KIR_EQ, denominator, real(a, 0)), inverse = k_unary(k, KIR_FAST_RCP, denominator);
  Val if_empty = real(a, a->desc->rule.empty_row_is_nan ? NAN : 0);
  if (a->desc->rule.nan_row_is_zero) is_empty = k_unary(k, KIR_NOT, k_binary(k, KIR_LT, real(a, 0), denominator));
  // The output may then be NaN. So may that of a tile without readable keys, which multiplied an unused row.
  if (a->desc->rule.nan_row_is_zero || a->readable_keys)
    return k_select(k, is_empty, if_empty, k_mul(k, output, inverse));
  return k_mul(k, output, k_select(k, is_empty, if_empty, inverse));
}

void attention_store(const AttentionKernel *a, Evaluator *epilogue, Point point, const Val *outputs, int count,
                     Val denominator) {
  const Body *body = &a->gen->step->body;
  for (int i = 0; i < count; i++) point.result.at[i] = softmax_normalize(a, outputs[i], denominator);
  for (int i = 0; i < body->stores.count; i++) evaluator_store(epilogue, &point, &body->stores.items[i], 0);
}
