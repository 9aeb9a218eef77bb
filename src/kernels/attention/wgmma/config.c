// Chooses the key block, the warpgroups and thread blocks on an SM, and the KV splits of attention on wgmma.
#include <stdlib.h>

#include "kernels/attention/wgmma/wgmma.h"
#include "kernels/cost/choice.h"
#include "target/attention_limits.h"

enum { MOST_SPLITS = 4, MOST_RESIDENTS = 3, MOST_DEALT_WAVES = 16 };

// The most keys in a block that leave the accumulators, P and a bias room in the registers and in shared memory.
static int max_block_n(const WgmmaAttention *w, int consumers, bool reads_bias) {
  int width = MAX(w->a.head_dim, w->a.value_dim);
  if (w->is_float32) return width <= BOX_COLUMNS ? 96 : reads_bias && w->bias.buffer ? 32 : 64;
  if (consumers == MOST_CONSUMERS && width > BOX_COLUMNS) return width <= 96 ? 96 : 64;
  return width <= (reads_bias ? BOX_COLUMNS : 2 * BOX_COLUMNS) ? 128 : 64;
}

// The block that wastes least on the keys past the last, where each block also costs as much as a few more keys. An
// open number of keys is often small, so the shorter block then wins a tie.
static int choose_block_n(const AttentionKernel *a, int most, int key_shares) {
  enum { BLOCK_OVERHEAD_KEYS = 32 };
  int64_t keys = ceil_div(typical_size(a->desc->keys), key_shares);
  int best = most;
  if (attention_is_triangular(a) && keys > most) return best;
  for (int n = most - MMA_K; n >= most / 2; n -= MMA_K)
    if (ceil_div(keys, n) * (n + BLOCK_OVERHEAD_KEYS) <
        ceil_div(keys, best) * (best + BLOCK_OVERHEAD_KEYS) + !dim_is_const(a->desc->keys))
      best = n;
  return best;
}

typedef struct WgmmaCandidate {
  int consumers, kv_splits, key_shares, block_n;
  int residents; // or 0 if a thread block has the SM to itself
  bool is_stream_k;
  double microseconds;
} WgmmaCandidate;

// Microseconds on an H100 for 128 keys. More warpgroups hide more of the softmax.
static double block_time(const WgmmaAttention *w, int consumers) {
  // Where the softmax bounds the time: a part that is fixed, and one for each 64 columns of a head.
  static const double SOFTMAX_BOUND[][2] = {[1] = {0.39, 0.33}, [2] = {0.6, 0.4}, [3] = {0.47, 0.82}};
  static const double PRODUCTS = 0.35, LONE_SOFTMAX = 0.37, FLOAT32[] = {[1] = 2.9, [2] = 3.6, [3] = 5};
  double width = MAX(w->a.head_dim + w->a.value_dim, 112) / 128.0;
  if (w->is_float32) return FLOAT32[consumers] * width;
  double products = PRODUCTS * consumers * width + (consumers == 1 ? LONE_SOFTMAX : 0);
  return MAX(SOFTMAX_BOUND[consumers][0] + SOFTMAX_BOUND[consumers][1] * width, products);
}

// For tiles that all see every key. More warpgroups make fewer tiles, which fill the last wave less well.
static double estimate_time(const WgmmaAttention *w, WgmmaCandidate c) {
  static const double TILE = 1, MERGE = 4.3, SHARED_MERGE = 1.7, HANDOVER = 2.6;
  static const double OUT_OF_STEP = 1.05; // thread blocks no longer read the same keys at the same time
  const AttentionKernel *a = &w->a;
  double block = block_time(w, c.consumers) * c.block_n / 128, around = TILE + (c.key_shares > 1 ? SHARED_MERGE : 0);
  int64_t blocks = ceil_div(ceil_div(typical_size(a->desc->keys), c.block_n), c.key_shares);
  int64_t tiles = attention_tile_count(a, c.consumers / c.key_shares * WGMMA_M), sms = a->gen->target->sm_count;
  if (c.is_stream_k) {
    int64_t idle = tiles * c.consumers - attention_tile_count(a, WGMMA_M);
    double waves = ((double)tiles - (double)idle * idle_warpgroup_discount(c.consumers) / TILE_WEIGHT) / (double)sms;
    return OUT_OF_STEP * MAX(waves, 1) * ((double)blocks * block + around) + HANDOVER + block / 2;
  }
  double merge = c.kv_splits > 1 ? MERGE * MAX(a->value_dim, BOX_COLUMNS) / BOX_COLUMNS : 0;
  int64_t whole_waves = tiles / sms, split_waves = ceil_div(tiles % sms * c.kv_splits, sms);
  return (double)whole_waves * ((double)blocks * block + around) +
         (double)split_waves * ((double)ceil_div(blocks, c.kv_splits) * block + around + merge);
}

// An SM works on its tiles several at a time. Each loads K and V for itself, so that costs more than in one thread
// block.
static double estimate_resident_time(const WgmmaAttention *w, WgmmaCandidate c) {
  // By is_float32, and by how many are busy. Float32 has few warps for splitting then, so one is as slow as two.
  static const struct {
    double block_factor, tile;
  } COSTS[][MOST_RESIDENTS + 1] = {{{0, 0}, {1, 1}, {1.06, 1}, {1.24, 1.2}}, {{0, 0}, {1.76, 2}, {1.42, 2}}};
  int64_t keys = round_up(typical_size(w->a.desc->keys), c.block_n);
  int64_t tiles = ceil_div(attention_tile_count(&w->a, WGMMA_M), w->a.gen->target->sm_count);
  double turns[MOST_RESIDENTS + 1] = {0};
  for (int busy = 1; busy <= c.residents; busy++)
    turns[busy] = (double)keys / 128 * block_time(w, busy) * COSTS[w->is_float32][busy].block_factor +
                  COSTS[w->is_float32][busy].tile;
  int64_t whole_turns = tiles / c.residents;
  return (double)whole_turns * turns[c.residents] + turns[tiles % c.residents];
}

static const char *candidate_key(Arena *arena, const void *context, int rank) {
  const WgmmaCandidate *candidate = (const WgmmaCandidate *)context + rank;
  if (candidate->residents) return arena_printf(arena, "wgmma r%d", candidate->residents);
  return arena_printf(arena, "wgmma w%d k%d s%d%s", candidate->consumers, candidate->kv_splits, candidate->key_shares,
                      candidate->is_stream_k ? " streamk" : "");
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

// Whether the sequences of a batch may be padded to different lengths.
static bool pads_differently(const AttentionKernel *a) {
  return attention_keys_depend_on_data(a) && dim_hint(a->desc->batch) > 1;
}

// A third warpgroup leaves no registers for a bias. In halves, heads beyond a panel then need shorter key blocks, which
// pay only where all are plain.
static int most_consumers(const WgmmaAttention *w, bool reads_bias, bool is_uneven) {
  const AttentionKernel *a = &w->a;
  if (w->bias.buffer) return a->head_dim > MAX_HEAD_DIM ? 1 : 2; // for shared memory
  bool is_plain = !w->is_float32 && !is_uneven && !a->desc->functions[ATTENTION_INPUT_BIAS];
  return !reads_bias && MAX(a->head_dim, a->value_dim) <= (is_plain ? 2 : 1) * BOX_COLUMNS ? MOST_CONSUMERS : 2;
}

typedef struct WgmmaRanking {
  WgmmaCandidate *items;
  int count;
} WgmmaRanking;

static void add_candidate(WgmmaRanking *ranked, WgmmaCandidate candidate, double microseconds) {
  int place = ranked->count++;
  candidate.microseconds = microseconds;
  for (; place && ranked->items[place - 1].microseconds > microseconds; place--)
    ranked->items[place] = ranked->items[place - 1];
  ranked->items[place] = candidate;
}

// Stream-K needs registers that float32 lacks, and key shares the shared memory that only narrow heads of halves leave.
static void add_even_candidates(const WgmmaAttention *w, WgmmaRanking *ranked, int consumers, int longest,
                                bool may_share) {
  const AttentionKernel *a = &w->a;
  int64_t sms = a->gen->target->sm_count;
  WgmmaCandidate c = {.consumers = consumers, .key_shares = 1, .block_n = choose_block_n(a, longest, 1)};
  for (c.kv_splits = 1; c.kv_splits <= MOST_SPLITS; c.kv_splits++) add_candidate(ranked, c, estimate_time(w, c));
  if (consumers == 1) return;
  c.kv_splits = 1;
  c.is_stream_k = attention_tile_count(a, consumers * WGMMA_M) > sms && !pads_differently(a) && !w->is_float32;
  if (c.is_stream_k) add_candidate(ranked, c, estimate_time(w, c));
  Dim smallest_tiles =
      dim_mul(dim_mul(a->desc->batch, a->desc->heads), dim_ceil_div(a->desc->queries, dim_const(WGMMA_M)));
  if (!may_share || w->is_float32 || MAX(a->head_dim, a->value_dim) > BOX_COLUMNS || dim_high(smallest_tiles) > sms)
    return;
  c = (WgmmaCandidate){.consumers = consumers,
                       .kv_splits = 1,
                       .key_shares = consumers,
                       .block_n = choose_block_n(a, longest, consumers)};
  add_candidate(ranked, c, estimate_time(w, c));
}

// Small tiles follow a diagonal more closely, which counts while they have few key blocks. Returns 1 for none.
static int residents_for_uneven_tiles(const AttentionKernel *a) {
  int64_t keys = typical_size(a->desc->keys), sms = a->gen->target->sm_count;
  if (keys > 1024) return 1;
  return keys > 128 && attention_tile_count(a, WGMMA_M) > 2 * sms ? MOST_RESIDENTS : 2;
}

// Whether a bias in shared memory leaves small tiles their gain. Wider heads keep it only within one wave.
static bool has_light_bias(const WgmmaAttention *w, bool is_uneven) {
  const AttentionKernel *a = &w->a;
  if (!w->bias.buffer || is_uneven || dim_hint(a->desc->queries) <= WGMMA_M || typical_size(a->desc->keys) > 256)
    return false;
  return MAX(a->head_dim, a->value_dim) <= BOX_COLUMNS / 2 ||
         attention_tile_count(a, WGMMA_M) <= MOST_RESIDENTS * (int64_t)a->gen->target->sm_count;
}

// Several thread blocks have room only for heads of one panel. With most biases, in float32, or with rows that end
// within a sector, they load so much that they pay only where the queries could not fill a second warpgroup.
static void add_resident_candidates(const WgmmaAttention *w, WgmmaRanking *ranked, bool reads_bias, bool is_uneven) {
  enum { SHORT_BLOCK = 64, SECTOR_HALVES = 16 };
  const AttentionKernel *a = &w->a;
  bool is_light = !w->is_float32 && (!reads_bias || has_light_bias(w, is_uneven)) &&
                  (a->key.columns | a->value.columns) % SECTOR_HALVES == 0;
  bool has_few_queries = dim_hint(a->desc->queries) <= WGMMA_M;
  if (MAX(a->head_dim, a->value_dim) > BOX_COLUMNS || !(is_light || has_few_queries)) return;
  double alone = ranked->items[0].microseconds;
  for (int residents = 2; residents <= (is_light ? MOST_RESIDENTS : 2); residents++) {
    if (attention_tile_count(a, WGMMA_M) <= (residents - 1) * (int64_t)a->gen->target->sm_count) return;
    int longest =
        is_light && residents == 2 && !a->desc->functions[ATTENTION_INPUT_BIAS] ? 2 * SHORT_BLOCK : SHORT_BLOCK;
    WgmmaCandidate c = {1, 1, 1, choose_block_n(a, longest, 1), .residents = residents};
    double microseconds = estimate_resident_time(w, c);
    if (is_light && longest == SHORT_BLOCK && pads_differently(a)) microseconds *= 0.9; // they leave out more padding
    if (is_uneven && !has_few_queries) microseconds = alone * (residents == residents_for_uneven_tiles(a) ? 0.93 : 1.1);
    add_candidate(ranked, c, microseconds);
  }
}

static WgmmaCandidate choose_candidate(const WgmmaAttention *w, bool reads_bias) {
  const AttentionKernel *a = &w->a;
  bool is_uneven = attention_is_triangular(a) || a->desc->rule.has_window || a->ends_blocks_at_end;
  int most = most_consumers(w, reads_bias, is_uneven);
  WgmmaRanking ranked = {NEW(a->gen->arena, WgmmaCandidate, MOST_CONSUMERS * (MOST_SPLITS + 2) + MOST_RESIDENTS), 0};
  for (int consumers = 1; consumers <= most; consumers++) {
    int longest = max_block_n(w, consumers, reads_bias);
    if (!is_uneven) {
      add_even_candidates(w, &ranked, consumers, longest, most == MOST_CONSUMERS);
      continue;
    }
    WgmmaCandidate c = {.consumers = 2, .kv_splits = 1, .key_shares = 1, .block_n = choose_block_n(a, longest, 1)};
    double microseconds = estimate_time(w, c) * (1 + abs(consumers - consumers_for_uneven_tiles(a, most)) / 8.0);
    c.consumers = consumers;
    add_candidate(&ranked, c, microseconds);
  }
  add_resident_candidates(w, &ranked, reads_bias, is_uneven);
  return ranked.items[choose_tile(a->gen, (TileRanking){ranked.count, ranked.items, candidate_key, candidate_cost})];
}

static void choose_schedule(WgmmaAttention *w, bool is_stream_k) {
  const AttentionKernel *a = &w->a;
  const Target *target = a->gen->target;
  int64_t sms = target->sm_count, heads = dim_hint(a->desc->batch) * dim_hint(a->desc->heads);
  int64_t head_bytes = typical_size(a->desc->keys) * (a->head_dim + a->value_dim) * dtype_size(a->value.type);
  w->whole_tiles = w->kv_splits > 1 ? dim_times(dim_div(attention_tiles(a), dim_const(sms)), sms) : attention_tiles(a);
  w->thread_blocks = scheduler_thread_blocks(w);
  w->cached_heads = (int)MIN(MAX(target->l2_bytes / 3 / head_bytes, 1), 4 * sms);
  // The more waves are dealt out, the more heads are read at the same time.
  if (is_stream_k && dim_decide_le(attention_tiles(a), dim_const(INT32_MAX / 2 / TILE_WEIGHT)))
    w->dealt_waves = MIN(heads, sms) * head_bytes <= target->l2_bytes / 2 ? MOST_DEALT_WAVES : 1;
  w->draws_tickets = (attention_is_triangular(a) || pads_differently(a)) && w->kv_splits == 1 &&
                     dim_high(attention_tiles(a)) > wgmma_attention_wave(w);
}

void wgmma_attention_configure(WgmmaAttention *w) {
  AttentionKernel *a = &w->a;
  const AttentionDesc *desc = a->desc;
  // With ranges, most key blocks read none.
  bool reads_bias = desc->functions[ATTENTION_INPUT_BIAS] && !desc->functions[ATTENTION_INPUT_BIAS_RANGES];
  if (desc->functions[ATTENTION_INPUT_BIAS]) a->staged_bias = attention_bias_matrix(a, &w->bias);
  a->ends_blocks_at_end = desc->functions[ATTENTION_INPUT_KEY_END];
  WgmmaCandidate chosen = choose_candidate(w, reads_bias);
  w->consumers = chosen.consumers;
  w->residents = MAX(chosen.residents, 1);
  w->kv_splits = chosen.kv_splits;
  w->key_shares = chosen.key_shares;
  a->block_m = w->consumers / w->key_shares * WGMMA_M;
  a->block_n = chosen.block_n;
  w->is_serial = w->is_float32 && (a->value_dim > BOX_COLUMNS || w->consumers == MOST_CONSUMERS ||
                                   (desc->functions[ATTENTION_INPUT_BIAS] && a->block_n > 64));
  w->is_serial |= reads_bias && w->residents == MOST_RESIDENTS;
  a->may_be_lazy = typical_size(desc->keys) > 4 * (int64_t)a->block_n * w->key_shares;
  // A lone warpgroup has nothing else with which to overlap a long P V.
  w->is_optimistic = !w->is_float32 && !w->is_serial &&
                     typical_size(desc->keys) > 2 * (int64_t)a->block_n * w->key_shares &&
                     (w->consumers > 1 || a->value_dim <= BOX_COLUMNS);
  a->may_pass_last_key |= w->kv_splits > 1 || w->key_shares > 1;
  choose_schedule(w, chosen.is_stream_k);
}
