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

Val softmax_exp(const AttentionKernel *a, Val score, Val max) {
  KirBuilder *k = a->k;
  max = k_select(k, k_binary(k, KIR_EQ, max, real(a, -INFINITY)), real(a, 0), max);
  bool is_scaled = attention_has_score_function(a);
  double factor = is_scaled ? LOG2_E : a->desc->rule.scale * LOG2_E;
  // One FMA leaves the rounding error of max * factor in the exponent. Only tensor-core kernels accept that for speed.
  if (is_scaled || target_lacks_coopmat(a->gen->target, a->type))
    return k_unary(k, KIR_FAST_EXP2, k_mul(k, k_sub(k, score, max), real(a, factor)));
  return k_unary(k, KIR_FAST_EXP2, k_fma(k, score, real(a, factor), k_mul(k, max, real(a, -factor))));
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
  Val rescale = softmax_exp(a, stats->max, new_max);
  for (int i = 0; i < count; i++) scores[i] = softmax_exp(a, scores[i], new_max);
  stats->max = new_max;
  stats->sum = softmax_reduce(a->k, KIR_ADD, k_mul(a->k, stats->sum, rescale), scores, count, chains);
  return rescale;
}

RowStats softmax_merge(const AttentionKernel *a, const RowStats *splits, int count, Val *rescales) {
  RowStats merged = softmax_initial(a);
  for (int i = 0; i < count; i++) merged.max = k_binary(a->k, KIR_MAX, merged.max, splits[i].max);
  for (int i = 0; i < count; i++) {
    rescales[i] = softmax_exp(a, splits[i].max, merged.max);
    merged.sum = k_fma(a->k, splits[i].sum, rescales[i], merged.sum);
  }
  return merged;
}

Val softmax_normalizer(const AttentionKernel *a, Val sum) {
  KirBuilder *k = a->k;
  Val if_all_masked = real(a, a->desc->rule.empty_row_is_nan ? NAN : 0);
  return k_select(k, k_binary(k, KIR_EQ, sum, real(a, 0)), if_all_masked, k_unary(k, KIR_FAST_RCP, sum));
}

void attention_store(const AttentionKernel *a, Evaluator *epilogue, Point point, const Val *outputs, int count,
                     Val sum) {
  const Body *body = &a->gen->step->body;
  Val normalizer = softmax_normalizer(a, sum);
  for (int i = 0; i < count; i++) point.result.at[i] = k_mul(a->k, outputs[i], normalizer);
  for (int i = 0; i < body->stores.count; i++) evaluator_store(epilogue, &point, &body->stores.items[i], 0);
}
