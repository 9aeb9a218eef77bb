// Chooses the key block, the number of warpgroups and the KV splits of attention on wgmma.
#include <stdlib.h>

#include "kernels/attention/wgmma.h"
#include "kernels/cost/choice.h"
#include "target/attention_limits.h"

// The most keys in a block that leave the accumulators, P and a bias room in the registers and in shared memory.
static int max_block_n(const WgmmaAttention *w, bool reads_bias) {
  int width = MAX(w->a.head_dim, w->a.value_dim);
  if (w->parts == MAX_SPLIT_PARTS) return (width <= BOX_COLUMNS ? 96 : 64) - (reads_bias ? 32 : 0);
  int widest = w->parts > 1 || reads_bias ? BOX_COLUMNS : 2 * BOX_COLUMNS;
  return width <= widest && !(w->parts > 1 && reads_bias) ? 128 : 64;
}

// The block that wastes least on the keys past the last, where each block also costs as much as a few more keys.
static int choose_block_n(const AttentionKernel *a, int most) {
  enum { BLOCK_OVERHEAD_KEYS = 32 };
  int64_t keys = typical_size(a->desc->keys);
  int best = most;
  if (attention_is_triangular(a) && keys > most) return best;
  for (int n = most - MMA_K; n >= most / 2; n -= MMA_K)
    if (ceil_div(keys, n) * (n + BLOCK_OVERHEAD_KEYS) < ceil_div(keys, best) * (best + BLOCK_OVERHEAD_KEYS)) best = n;
  return best;
}

// Microseconds on an H200, for tiles that all see every key. More warpgroups hide more of the softmax, but make fewer
// tiles, which fill the last wave less well.
static double estimate_time(const WgmmaAttention *w, int consumers, int kv_splits) {
  static const double SOFTMAX_BOUND[] = {[1] = 0.85, [2] = 1.25, [3] = 1.5}; // for 128 keys
  static const double PRODUCTS = 0.41, LONE_SOFTMAX = 0.45, TILE = 1, MERGE = 4.3;
  const AttentionKernel *a = &w->a;
  int passes = wgmma_attention_passes(w);
  double products = PRODUCTS * passes * consumers * (a->head_dim + a->value_dim) / 128;
  double block =
      MAX(SOFTMAX_BOUND[consumers], products + (consumers == 1 ? LONE_SOFTMAX * w->parts : 0)) * a->block_n / 128;
  int64_t blocks = ceil_div(ceil_div(typical_size(a->desc->keys), a->block_n), kv_splits);
  int64_t waves = ceil_div(attention_tile_count(a, consumers * WGMMA_M) * kv_splits, a->gen->target->sm_count);
  return (double)waves * ((double)blocks * block + TILE + (kv_splits > 1 ? MERGE : 0));
}

typedef struct WgmmaCandidate {
  int consumers, kv_splits;
  double microseconds;
} WgmmaCandidate;

static const char *candidate_key(Arena *arena, const void *context, int rank) {
  const WgmmaCandidate *candidate = (const WgmmaCandidate *)context + rank;
  return arena_printf(arena, "wgmma w%d k%d", candidate->consumers, candidate->kv_splits);
}

static double candidate_cost(const void *context, int rank) {
  return 1000 * ((const WgmmaCandidate *)context)[rank].microseconds;
}

// Where tiles see different numbers of keys, many waves even out, and splitting would not help.
static int consumers_for_uneven_tiles(const AttentionKernel *a, int most) {
  int64_t sms = a->gen->target->sm_count, queries = dim_hint(a->desc->queries);
  if (queries <= WGMMA_M || attention_tile_count(a, WGMMA_M) <= sms) return 1;
  bool is_plentiful = queries >= 1024 && attention_tile_count(a, 3 * WGMMA_M) >= 4 * sms;
  return is_plentiful && !a->desc->rule.has_window && !a->desc->functions[ATTENTION_INPUT_BIAS] ? most : MIN(most, 2);
}

// Only narrow heads in half precision have the registers for a third warpgroup.
static void choose_consumers_and_splits(WgmmaAttention *w, bool reads_bias) {
  enum { MOST_CONSUMERS = 3, MOST_SPLITS = 4, MOST_SPLIT_WAVES = 4 };
  const AttentionKernel *a = &w->a;
  int most = MAX(a->head_dim, a->value_dim) <= BOX_COLUMNS && w->parts == 1 && !reads_bias ? MOST_CONSUMERS : 2;
  if (a->head_dim > MAX_HEAD_DIM && w->bias.buffer) most = 1; // for shared memory
  bool is_uneven = attention_is_triangular(a) || a->desc->rule.has_window || a->ends_blocks_at_end;
  WgmmaCandidate *ranked = NEW(a->gen->arena, WgmmaCandidate, MOST_CONSUMERS * MOST_SPLITS);
  int count = 0;
  for (int consumers = 1; consumers <= most; consumers++) {
    bool may_split = !is_uneven && attention_tile_count(a, consumers * WGMMA_M) <=
                                       MOST_SPLIT_WAVES * (int64_t)a->gen->target->sm_count;
    for (int splits = 1; splits <= (may_split ? MOST_SPLITS : 1); splits++) {
      double time = estimate_time(w, consumers, splits);
      if (is_uneven) time = estimate_time(w, 2, 1) * (1 + abs(consumers - consumers_for_uneven_tiles(a, most)) / 8.0);
      int place = count++;
      for (; place && ranked[place - 1].microseconds > time; place--) ranked[place] = ranked[place - 1];
      ranked[place] = (WgmmaCandidate){consumers, splits, time};
    }
  }
  const WgmmaCandidate *chosen =
      ranked + choose_tile(a->gen, (TileRanking){count, ranked, candidate_key, candidate_cost});
  w->consumers = chosen->consumers;
  w->kv_splits = chosen->kv_splits;
}

void wgmma_attention_configure(WgmmaAttention *w) {
  AttentionKernel *a = &w->a;
  const AttentionDesc *desc = a->desc;
  int64_t sms = a->gen->target->sm_count;
  bool reads_bias = desc->functions[ATTENTION_INPUT_BIAS] && !desc->functions[ATTENTION_INPUT_BIAS_RANGES];
  if (reads_bias) a->staged_bias = attention_bias_matrix(a, &w->bias);
  w->is_serial = w->parts == MAX_SPLIT_PARTS && a->value_dim > BOX_COLUMNS;
  a->block_n = choose_block_n(a, max_block_n(w, reads_bias));
  a->ends_blocks_at_end = desc->functions[ATTENTION_INPUT_KEY_END];
  choose_consumers_and_splits(w, reads_bias);
  a->block_m = w->consumers * WGMMA_M;
  a->may_be_lazy = typical_size(desc->keys) > 4 * (int64_t)a->block_n;
  a->may_pass_last_key |= w->kv_splits > 1;
  Dim tiles = dim_times(attention_tiles(a), w->kv_splits);
  w->tiles_in_a_row = attention_is_triangular(a) && dim_hint(tiles) > sms ? 2 : 1;
  w->thread_blocks = dim_min(dim_ceil_div(tiles, dim_const(w->tiles_in_a_row)), dim_const(sms));
}
