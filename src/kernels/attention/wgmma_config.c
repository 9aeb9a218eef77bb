// Chooses the key block, the number of warpgroups and the KV splits of attention on wgmma.
#include <stdlib.h>

#include "kernels/attention/wgmma.h"
#include "kernels/cost/choice.h"
#include "target/attention_limits.h"

enum { MOST_CONSUMERS = 3, MOST_SPLITS = 4 };

// The most keys in a block that leave the accumulators, P and a bias room in the registers and in shared memory.
static int max_block_n(const WgmmaAttention *w, int consumers, bool reads_bias) {
  int width = MAX(w->a.head_dim, w->a.value_dim);
  if (consumers == MOST_CONSUMERS && width > BOX_COLUMNS) return width <= 96 ? 96 : 64;
  if (w->parts == MAX_SPLIT_PARTS) return (width <= BOX_COLUMNS ? 96 : 64) - (reads_bias ? 32 : 0);
  int widest = w->parts > 1 || reads_bias ? BOX_COLUMNS : 2 * BOX_COLUMNS;
  return width <= widest && !(w->parts > 1 && reads_bias) ? 128 : 64;
}

// The block that wastes least on the keys past the last, where each block also costs as much as a few more keys.
static int choose_block_n(const AttentionKernel *a, int most, int key_shares) {
  enum { BLOCK_OVERHEAD_KEYS = 32 };
  int64_t keys = ceil_div(typical_size(a->desc->keys), key_shares);
  int best = most;
  if (attention_is_triangular(a) && keys > most) return best;
  for (int n = most - MMA_K; n >= most / 2; n -= MMA_K)
    if (ceil_div(keys, n) * (n + BLOCK_OVERHEAD_KEYS) < ceil_div(keys, best) * (best + BLOCK_OVERHEAD_KEYS)) best = n;
  return best;
}

typedef struct WgmmaCandidate {
  int consumers, kv_splits, key_shares, block_n;
  double microseconds;
} WgmmaCandidate;

// Microseconds on an H100, for tiles that all see every key. More warpgroups hide more of the softmax, but make fewer
// tiles, which fill the last wave less well.
static double estimate_time(const WgmmaAttention *w, WgmmaCandidate c) {
  int consumers = c.consumers, kv_splits = c.kv_splits;
  // For 128 keys, where the softmax bounds the time: a part that is fixed, and one for each 64 columns of a head.
  static const double SOFTMAX_BOUND[][2] = {[1] = {0.39, 0.33}, [2] = {0.6, 0.4}, [3] = {0.47, 0.82}};
  static const double PRODUCTS = 0.35, LONE_SOFTMAX = 0.37, TILE = 1, MERGE = 4.3, SHARED_MERGE = 1.7;
  const AttentionKernel *a = &w->a;
  double width = MAX(a->head_dim + a->value_dim, 112) / 128.0;
  double products =
      PRODUCTS * wgmma_attention_passes(w) * consumers * width + (consumers == 1 ? LONE_SOFTMAX * w->parts : 0);
  double block = MAX(SOFTMAX_BOUND[consumers][0] + SOFTMAX_BOUND[consumers][1] * width, products) * c.block_n / 128;
  // TMA is slow on rows that end within a 32-byte sector, as those of heads of 40 and 72 do.
  if (w->parts == 1 && a->key.columns % MMA_K)
    block = MAX(block, (0.95 + 0.56 * width) * c.key_shares * c.block_n / 128);
  double merge = kv_splits > 1 ? MERGE * MAX(a->value_dim, BOX_COLUMNS) / BOX_COLUMNS : 0;
  int64_t blocks = ceil_div(ceil_div(typical_size(a->desc->keys), c.block_n), c.key_shares);
  int64_t tiles = attention_tile_count(a, consumers / c.key_shares * WGMMA_M), sms = a->gen->target->sm_count;
  int64_t whole_waves = tiles / sms, split_waves = ceil_div(tiles % sms * kv_splits, sms);
  double around = TILE + (c.key_shares > 1 ? SHARED_MERGE : 0);
  return (double)whole_waves * ((double)blocks * block + around) +
         (double)split_waves * ((double)ceil_div(blocks, kv_splits) * block + around + merge);
}

static const char *candidate_key(Arena *arena, const void *context, int rank) {
  const WgmmaCandidate *candidate = (const WgmmaCandidate *)context + rank;
  return arena_printf(arena, "wgmma w%d k%d s%d", candidate->consumers, candidate->kv_splits, candidate->key_shares);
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

static void insert_candidate(WgmmaCandidate *ranked, int place, WgmmaCandidate candidate) {
  for (; place && ranked[place - 1].microseconds > candidate.microseconds; place--) ranked[place] = ranked[place - 1];
  ranked[place] = candidate;
}

// Only halves leave the registers for a third warpgroup. Heads beyond a panel then need shorter key blocks, which pay
// only where all are plain, and they leave no shared memory for key shares.
static void choose_consumers_and_splits(WgmmaAttention *w, bool reads_bias) {
  AttentionKernel *a = &w->a;
  bool is_uneven = attention_is_triangular(a) || a->desc->rule.has_window || a->ends_blocks_at_end;
  int width = MAX(a->head_dim, a->value_dim),
      widest = is_uneven || a->desc->functions[ATTENTION_INPUT_BIAS] ? BOX_COLUMNS : 2 * BOX_COLUMNS;
  int most = width <= widest && w->parts == 1 && !reads_bias ? MOST_CONSUMERS : 2;
  if (a->head_dim > MAX_HEAD_DIM && w->bias.buffer) most = 1; // for shared memory
  Dim smallest_tiles =
      dim_mul(dim_mul(a->desc->batch, a->desc->heads), dim_ceil_div(a->desc->queries, dim_const(WGMMA_M)));
  bool is_one_wave = dim_high(smallest_tiles) <= a->gen->target->sm_count;
  WgmmaCandidate *ranked = NEW(a->gen->arena, WgmmaCandidate, MOST_CONSUMERS * (MOST_SPLITS + 1));
  int count = 0;
  for (int consumers = 1; consumers <= most; consumers++) {
    int longest = max_block_n(w, consumers, reads_bias);
    for (int splits = 1; splits <= (is_uneven ? 1 : MOST_SPLITS); splits++) {
      WgmmaCandidate candidate = {consumers, splits, 1, choose_block_n(a, longest, 1), 0};
      candidate.microseconds =
          estimate_time(w, is_uneven ? (WgmmaCandidate){2, 1, 1, candidate.block_n, 0} : candidate);
      if (is_uneven) candidate.microseconds *= 1 + abs(consumers - consumers_for_uneven_tiles(a, most)) / 8.0;
      insert_candidate(ranked, count++, candidate);
    }
    if (is_uneven || consumers == 1 || most < MOST_CONSUMERS || width > BOX_COLUMNS || !is_one_wave) continue;
    WgmmaCandidate sharing = {consumers, 1, consumers, choose_block_n(a, longest, consumers), 0};
    sharing.microseconds = estimate_time(w, sharing);
    insert_candidate(ranked, count++, sharing);
  }
  const WgmmaCandidate *chosen =
      ranked + choose_tile(a->gen, (TileRanking){count, ranked, candidate_key, candidate_cost});
  w->consumers = chosen->consumers;
  w->kv_splits = chosen->kv_splits;
  w->key_shares = chosen->key_shares;
  a->block_n = chosen->block_n;
}

void wgmma_attention_configure(WgmmaAttention *w) {
  AttentionKernel *a = &w->a;
  const AttentionDesc *desc = a->desc;
  int64_t sms = a->gen->target->sm_count;
  bool reads_bias = desc->functions[ATTENTION_INPUT_BIAS] && !desc->functions[ATTENTION_INPUT_BIAS_RANGES];
  if (reads_bias) a->staged_bias = attention_bias_matrix(a, &w->bias);
  w->is_serial = w->parts == MAX_SPLIT_PARTS && a->value_dim > BOX_COLUMNS;
  a->ends_blocks_at_end = desc->functions[ATTENTION_INPUT_KEY_END];
  choose_consumers_and_splits(w, reads_bias);
  a->block_m = w->consumers / w->key_shares * WGMMA_M;
  a->may_be_lazy = typical_size(desc->keys) > 4 * (int64_t)a->block_n * w->key_shares;
  // A lone warpgroup has nothing else with which to overlap a long P V.
  w->is_optimistic = w->parts == 1 && typical_size(desc->keys) > 2 * (int64_t)a->block_n * w->key_shares &&
                     (w->consumers > 1 || a->value_dim <= BOX_COLUMNS);
  a->may_pass_last_key |= w->kv_splits > 1 || w->key_shares > 1;
  w->whole_tiles = w->kv_splits > 1 ? dim_times(dim_div(attention_tiles(a), dim_const(sms)), sms) : attention_tiles(a);
  Dim tiles = wgmma_attention_turns(w);
  w->tiles_in_a_row = attention_is_triangular(a) && dim_hint(tiles) > sms ? 2 : 1;
  w->thread_blocks = dim_min(dim_ceil_div(tiles, dim_const(w->tiles_in_a_row)), dim_const(sms));
}
