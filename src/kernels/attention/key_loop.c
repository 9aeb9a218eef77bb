// Which keys a query sees, and from that, the key blocks that a tile visits and the mask within them.
//
//              key blocks
//            0    1    2    3
//   tile 0 [ \ ]                 [###] every key is visible
//   tile 1 [###][ \ ]            [ \ ] a diagonal, a start or an end crosses the block, so it is masked
//   tile 2 [ \ ][###][ \ ]       the other blocks are skipped
//   tile 3      [ \ ][###][ \ ]
#include <math.h>

#include "kernels/attention/attention.h"

enum { FIRST_KEY_MULTIPLE = 16 }; // keeps the vectors of a bias aligned

static bool has(const AttentionKernel *a, AttentionInput input) { return a->desc->functions[input] != NULL; }

// No value stands for no bound.
static Val tighter(KirBuilder *k, KirOp op, Val a, Val b) { return a && b ? k_binary(k, op, a, b) : a ? a : b; }

bool attention_keys_depend_on_data(const AttentionKernel *a) {
  return has(a, ATTENTION_INPUT_KEY_START) || has(a, ATTENTION_INPUT_KEY_END) || has(a, ATTENTION_INPUT_BIAS_RANGES);
}

KeyRange attention_key_limits(const AttentionKernel *a, Val query) {
  KeyRange limits = {.start = attention_input_at(a, ATTENTION_INPUT_KEY_START, query, 0)};
  limits.end = attention_input_at(a, ATTENTION_INPUT_KEY_END, query, 0);
  return limits;
}

// The keys that the query sees. Neither bound falls from one query to the next, and both may be negative.
static KeyRange visible_keys(const AttentionKernel *a, Val query, KeyRange limits) {
  KirBuilder *k = a->k;
  const AttentionRule *rule = &a->desc->rule;
  Val window = rule->has_window ? k_add(k, query, gen_size(a->gen, rule->window_offset)) : 0;
  Val causal = rule->causal ? k_add(k, query, gen_size(a->gen, dim_plus(rule->causal_offset, 1))) : 0;
  Val start = tighter(k, KIR_MAX, tighter(k, KIR_MAX, window, limits.start), a->ends_blocks_at_end ? k_int(k, 0) : 0);
  return (KeyRange){start,
                    tighter(k, KIR_MIN, tighter(k, KIR_MIN, gen_size(a->gen, a->desc->keys), causal), limits.end)};
}

// Combines one column of the bias's ranges over the tile's queries.
static Val tile_bias_bound(const AttentionKernel *a, int column, KirOp op) {
  Val bound = 0;
  bool is_aligned = a->block_m % BIAS_RANGE_QUERIES == 0 || BIAS_RANGE_QUERIES % a->block_m == 0;
  for (int row = 0; row < a->block_m + (is_aligned ? 0 : BIAS_RANGE_QUERIES - 1); row += BIAS_RANGE_QUERIES) {
    Val query = k_plus(a->k, a->first_query, MIN(row, a->block_m - 1));
    Val own = attention_input_at(a, ATTENTION_INPUT_BIAS_RANGES, query, column);
    bound = tighter(a->k, op, bound, own);
  }
  return bound;
}

void attention_find_keys(AttentionKernel *a) {
  KirBuilder *k = a->k;
  Val last_query = k_plus(k, a->first_query, a->block_m - 1);
  KeyRange limits = {.start = attention_input_at(a, ATTENTION_INPUT_KEY_START, a->first_query, 0)};
  limits.end = attention_input_at(a, ATTENTION_INPUT_KEY_END, last_query, 0);
  a->readable_keys = limits.end;
  // WGSL allows barriers only in loops whose bounds it can prove uniform, which those from memory are not.
  if (a->gen->target->lacks_fences) limits = (KeyRange){0};
  Val start = visible_keys(a, a->first_query, limits).start, end = visible_keys(a, last_query, limits).end;
  if (has(a, ATTENTION_INPUT_BIAS_RANGES)) {
    start = tighter(k, KIR_MAX, start, tile_bias_bound(a, BIAS_WEIGHTED_START, KIR_MIN));
    end = tighter(k, KIR_MIN, end, tile_bias_bound(a, BIAS_WEIGHTED_END, KIR_MAX));
    a->unbiased.start = tile_bias_bound(a, BIAS_ZERO_START, KIR_MAX);
    a->unbiased.end = tile_bias_bound(a, BIAS_ZERO_END, KIR_MIN);
  }
  start = start ? k_with(k, KIR_MAX, start, 0) : k_int(k, 0);
  if (!a->ends_blocks_at_end) start = k_times(k, k_over(k, start, FIRST_KEY_MULTIPLE), FIRST_KEY_MULTIPLE);
  a->key_blocks = k_over(k, k_plus(k, k_with(k, KIR_MAX, k_sub(k, end, start), 1), a->block_n - 1), a->block_n);
  a->first_key = a->ends_blocks_at_end ? k_sub(k, end, k_times(k, a->key_blocks, a->block_n)) : start;
}

Val attention_block_start(const AttentionKernel *a, Val block) {
  return k_add(a->k, a->first_key, k_times(a->k, block, a->block_n));
}

Val attention_any_biased(const AttentionKernel *a, Val first_key, int keys) {
  KirBuilder *k = a->k;
  if (!a->unbiased.start) return 0;
  Val end = k_binary(k, KIR_MIN, k_plus(k, first_key, keys), gen_size(a->gen, a->desc->keys));
  return k_binary(k, KIR_OR, k_binary(k, KIR_LT, first_key, a->unbiased.start),
                  k_binary(k, KIR_LT, a->unbiased.end, end));
}

bool attention_needs_mask(const AttentionKernel *a) {
  return a->desc->rule.causal || !dim_proves_multiple(a->desc->keys, a->block_n) || a->may_pass_last_key;
}

Val attention_any_masked(const AttentionKernel *a, Val first_query, int queries, KeyRange limits, Val first_key,
                         int keys) {
  KirBuilder *k = a->k;
  Val start = visible_keys(a, k_plus(k, first_query, queries - 1), limits).start;
  Val passes_end = k_binary(k, KIR_LT, visible_keys(a, first_query, limits).end, k_plus(k, first_key, keys));
  return start ? k_binary(k, KIR_OR, passes_end, k_binary(k, KIR_LT, first_key, start)) : passes_end;
}

Val attention_mask_score(const AttentionKernel *a, Val score, Val query, KeyRange limits, Val base, int offset) {
  KirBuilder *k = a->k;
  if (!attention_needs_mask(a)) return score;
  KeyRange visible = visible_keys(a, query, limits);
  Val is_masked = k_with(k, KIR_LE, k_sub(k, visible.end, base), offset);
  if (visible.start)
    is_masked = k_binary(k, KIR_OR, is_masked, k_binary(k, KIR_LT, k_int(k, offset), k_sub(k, visible.start, base)));
  return k_select(k, is_masked, k_real(k, KIR_F32, -INFINITY), score);
}
