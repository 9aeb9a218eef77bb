// Which keys a query sees, and from that, the key blocks that a tile visits and the mask within them.
//
//              key blocks
//            0    1    2    3
//   tile 0 [ \ ]                 [###] every key is visible
//   tile 1 [###][ \ ]            [ \ ] the causal diagonal or the last key crosses the block, so it is masked
//   tile 2 [###][###][ \ ]       blocks beyond that are skipped
#include <math.h>

#include "kernels/attention/attention.h"

// One past the last key that the query sees. It never falls from one query to the next, and may be negative.
static Val key_end(const AttentionKernel *a, Val query) {
  const AttentionRule *rule = &a->desc->rule;
  Val keys = gen_size(a->gen, a->desc->keys);
  if (!rule->causal) return keys;
  return k_binary(a->k, KIR_MIN, keys, k_add(a->k, query, gen_size(a->gen, dim_plus(rule->causal_offset, 1))));
}

Val attention_block_count(const AttentionKernel *a) {
  KirBuilder *k = a->k;
  Val end = k_with(k, KIR_MAX, key_end(a, k_plus(k, a->first_query, a->block_m - 1)), 1);
  return k_over(k, k_plus(k, end, a->block_n - 1), a->block_n);
}

Val attention_block_start(const AttentionKernel *a, Val block) { return k_times(a->k, block, a->block_n); }

bool attention_needs_mask(const AttentionKernel *a) {
  return a->desc->rule.causal || !dim_proves_multiple(a->desc->keys, a->block_n) || a->may_pass_last_key;
}

Val attention_any_masked(const AttentionKernel *a, Val first_query, Val first_key, int keys) {
  return k_binary(a->k, KIR_LT, key_end(a, first_query), k_plus(a->k, first_key, keys));
}

Val attention_mask_score(const AttentionKernel *a, Val score, Val query, Val key) {
  KirBuilder *k = a->k;
  if (!attention_needs_mask(a)) return score;
  return k_select(k, k_binary(k, KIR_LT, key, key_end(a, query)), score, k_real(k, KIR_F32, -INFINITY));
}

Val attention_mask_score_at(const AttentionKernel *a, Val score, Val query, Val base, int offset) {
  KirBuilder *k = a->k;
  Val is_masked = k_with(k, KIR_LE, k_sub(k, key_end(a, query), base), offset);
  return k_select(k, is_masked, k_real(k, KIR_F32, -INFINITY), score);
}
