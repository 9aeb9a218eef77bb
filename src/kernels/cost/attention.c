// Lists the tile configurations of attention on mma.sync that fit a card, and ranks them by its cost model.
//
// The warps on one scheduler take turns, so an iteration over a key block lasts as long as all their work, unless the
// tensor cores or the wait for the next block take longer. The kernel takes that for each key block, and a fixed time
// around the loop, in each wave.
#include "kernels/cost/attention.h"

#include "base/text.h"
#include "kernels/attention/tma_loader.h"
#include "kernels/attention/warp_tile.h"
#include "kernels/cost/choice.h"
#include "kernels/cost/model.h"

enum { MAX_WARPS_M = 8, MAX_WARPS_N = 4, MAX_WARPS = 20, MIN_WARP_KEYS = 16, MAX_WARP_KEYS = 64 };
enum { MAX_PIPELINED_VALUE_DIM = 96 }; // in wider heads the softmax is too small a part to be worth the registers
enum { MIN_OPTIMISTIC_BLOCKS = 4 };    // the first block takes the full softmax, and often the last
enum {
  OTHER_REGISTERS = 40, // of a thread, beside its scores, outputs and Q
  REGISTER_SLACK = 5,   // by which the estimate may exceed the limit
  REGISTER_MARGIN = 16, // by which the estimate may fall short
};

typedef struct AttentionCandidate {
  AttentionConfig config;
  double nanoseconds;
} AttentionCandidate;

typedef struct AttentionSearch {
  const AttentionKernel *kernel; // a copy, as the ranking outlives the generator's call
  Gen *gen;
  const Target *target;
  int head_dim, value_dim;
  int key_halves, value_halves; // the size of a row, in units of 16 bits
  bool is_causal, can_use_tma;
  int bias_size;                       // of an element of a bias that cp.async can stage, or 0
  int64_t heads, queries, keys;        // that the kernel is tuned for; the heads of the whole batch
  int64_t max_keys;                    // that it must serve
  LIST(AttentionCandidate) candidates; // fastest first
} AttentionSearch;

static int block_m(const AttentionConfig *t) { return t->warps_m * t->thread_rows * 8; }
static int block_n(const AttentionConfig *t) { return t->warps_n * t->warp_keys; }
static int warps(const AttentionConfig *t) { return t->warps_m * t->warps_n; }

static int all_shared_bytes(const AttentionConfig *t) {
  return t->shared_bytes + (t->uses_tma ? t->stages * MBARRIER_BYTES : 0);
}

static int64_t tile_count(const AttentionSearch *s, const AttentionConfig *t) {
  return s->heads * ceil_div(s->queries, block_m(t));
}

// Split products hold their small terms apart, and P in two parts.
static int thread_registers(const AttentionSearch *s, const AttentionConfig *t) {
  int scores = attention_splits(s->kernel, &s->kernel->value) ? 2 * t->warp_keys + 48 : t->warp_keys;
  if (t->is_pipelined) scores += t->warp_keys / 2; // P of the block before
  int held = s->target->has_cp_async ? 0 : t->stage_bytes / 4 / WARP_SIZE / warps(t);
  return held + t->thread_rows * (scores + s->value_dim + (t->q_in_registers ? s->key_halves / 2 : 0)) / 4 +
         OTHER_REGISTERS;
}

// ---- The cost model ----

static double warp_block_mmas(const AttentionSearch *s, const AttentionConfig *t) {
  const AttentionKernel *a = s->kernel;
  int mma_columns = s->key_halves * (attention_splits(a, &a->key) ? 3 : 1) +
                    s->value_halves * (attention_splits(a, &a->value) ? 3 : 1);
  return t->thread_rows * t->warp_keys * mma_columns / 256.0;
}

// What one warp spends on one key block beside its MMAs.
static double warp_block_time(const AttentionSearch *s, const AttentionConfig *t, double iterations) {
  const AttentionCosts *c = &cost_parameters(s->gen)->attention;
  double kv_columns = s->key_halves + s->value_halves;
  double copies = t->uses_tma ? 0 : block_n(t) * kv_columns / (8.0 * WARP_SIZE * warps(t));
  double reads = (t->warp_keys * kv_columns + (t->q_in_registers ? 0 : t->thread_rows * 8 * s->key_halves)) / 64;
  double full = t->is_optimistic ? MIN((1 + (s->is_causal || s->keys % block_n(t))) / iterations, 1)
                                 : 1; // the share of full softmaxes
  double key_share = t->is_pipelined ? c->pipelined_key_share : c->optimistic_key_share;
  double softmax = c->softmax_key_ns * t->warp_keys * (full + (1 - full) * key_share) +
                   c->softmax_row_ns * (full + (1 - full) * c->optimistic_row_share);
  if (s->bias_size) softmax += (t->bias_bytes ? c->staged_bias_key_ns : c->bias_key_ns) * t->warp_keys;
  return t->thread_rows * softmax + c->copy_ns * copies + c->shared_read_ns * reads;
}

static int occupancy(const AttentionSearch *s, const AttentionConfig *t, int registers) {
  const Target *target = s->target;
  int scheduler_warps = lane_registers(target) / MIN(registers, target->max_thread_registers);
  int by_memory = groups_by_shared_memory(target, all_shared_bytes(t));
  return MAX(MIN(scheduler_warps * WARP_SCHEDULERS / warps(t), by_memory), 1);
}

// Of so many groups that share an SM.
static double wave_time(const AttentionSearch *s, const AttentionConfig *t, double iterations, int64_t groups) {
  const CostParameters *all = cost_parameters(s->gen);
  const AttentionCosts *c = &all->attention;
  if (!groups) return 0;
  double scheduler_warps = (double)ceil_div(warps(t) * groups, WARP_SCHEDULERS);
  double slowdown = groups == 1                       ? c->lone_group_factor
                    : 2 * warps(t) <= WARP_SCHEDULERS ? c->small_groups_factor
                    : warps(t) > WARP_SCHEDULERS      ? c->large_groups_factor
                                                      : 1;
  double mmas = warp_block_mmas(s, t), others = warp_block_time(s, t, iterations);
  double stalls = t->is_pipelined ? c->pipelined_stall_share : c->stall_share;
  double issuing =
      (c->mma_ns * mmas + others) * (scheduler_warps * slowdown + stalls) + c->barrier_ns * (1 + t->shares_stage);
  // The tensor cores idle during a warp's other work, unless another warp of its scheduler is multiplying.
  double multiplying = all->mma_sync.peak_mma_ns * mmas * scheduler_warps + (scheduler_warps == 1 ? others : 0);
  double loading = (double)groups * t->stage_bytes / c->bytes_per_ns;
  if (t->stages > 1) loading += c->load_latency_ns / (t->stages - 1);
  double iteration = overlapped(issuing, multiplying, loading);
  // Under a mask with ranges, a block that has a bias waits for it. Half of the blocks are taken to have one.
  if (s->kernel->desc->functions[ATTENTION_INPUT_BIAS_RANGES]) iteration += all->gemm.load_latency_ns / 2;
  double around_loop = c->wave_ns + c->output_element_ns * (double)groups * block_m(t) * s->value_dim;
  if (t->is_pipelined) around_loop += c->pipeline_ns;
  if (t->warps_n > 1) around_loop += c->warp_merge_ns * t->thread_rows * (1 + scheduler_warps * s->value_dim / 64);
  return iterations * iteration + around_loop;
}

static double kernel_time(const AttentionSearch *s, const AttentionConfig *t, int registers) {
  const AttentionCosts *c = &cost_parameters(s->gen)->attention;
  int64_t blocks = ceil_div(s->keys, block_n(t)), splits = blocks >= MIN_SPLIT_KV_BLOCKS ? t->kv_splits : 1;
  int64_t groups = MAX(ceil_div(tile_count(s, t) * splits, s->target->sm_count), 1); // of the busiest SM
  int64_t resident = MIN(occupancy(s, t, registers), groups), whole_waves = groups / resident;
  double waves = (double)groups / (double)resident, iterations = (double)ceil_div(blocks, splits);
  if (s->is_causal) {
    // Over many waves the mean tile counts, and over few the longest one.
    double mean_keys = MAX((double)s->keys - (double)(s->queries - block_m(t) - block_n(t)) / 2, 1);
    iterations =
        MIN(iterations, MAX(mean_keys / block_n(t) / (double)splits, c->causal_tail_share * iterations / waves));
  }
  // Tiles of unequal length leave no partial wave.
  double wave = wave_time(s, t, iterations, resident);
  double time =
      s->is_causal ? waves * wave : (double)whole_waves * wave + wave_time(s, t, iterations, groups % resident);
  return time + (splits > 1 ? c->split_kv_ns : 0);
}

// The assembler often takes a few registers more than estimated, and the SM may then have room for a group fewer.
static double attention_cost(const AttentionSearch *s, const AttentionConfig *t) {
  const AttentionCosts *c = &cost_parameters(s->gen)->attention;
  int registers = thread_registers(s, t);
  double risk = MIN(c->excess_share, 1);
  double time = kernel_time(s, t, registers);
  return time + risk * MAX(kernel_time(s, t, registers + REGISTER_MARGIN) - time, 0);
}

// ---- The candidates ----

static void lay_out_shared_memory(const AttentionSearch *s, AttentionConfig *t) {
  t->stage_bytes = block_n(t) * (attention_pitch(&s->kernel->key) + attention_pitch(&s->kernel->value));
  bool stages_bias =
      t->stages > 1 && !t->uses_tma && MIN(t->warp_keys / QUAD, MAX_VECTOR_WIDTH) * s->bias_size >= VECTOR_BYTES;
  t->bias_bytes = stages_bias ? block_m(t) * block_n(t) * s->bias_size : 0;
  t->stage_bytes += t->bias_bytes;
  int places = t->stages - t->shares_stage;
  t->q_offset = (places - t->q_in_registers) * t->stage_bytes;
  int merge_bytes = t->warps_n > 1 ? (warps(t) * WARP_SIZE * (s->value_dim / 8 + 1) + 1) * VECTOR_BYTES : 0;
  int q_end = t->q_offset + block_m(t) * attention_pitch(&s->kernel->key);
  t->shared_bytes = MAX(MAX(places * t->stage_bytes, q_end), merge_bytes);
}

static bool fits(const AttentionSearch *s, const AttentionConfig *t) {
  const Target *target = s->target;
  int scheduler_warps = (int)ceil_div(warps(t), WARP_SCHEDULERS);
  int max_registers = MIN(lane_registers(target) / scheduler_warps, target->max_thread_registers);
  // Under PDL the next kernel starts early only if it finds room, so wide key blocks get half the shared memory.
  bool must_leave_room = target->has_dependent_launch && t->warp_keys > 32;
  return warps(t) <= MAX_WARPS && all_shared_bytes(t) <= target->group_shared_bytes / (must_leave_room ? 2 : 1) &&
         thread_registers(s, t) <= max_registers + REGISTER_SLACK;
}

// Completes the configuration, and inserts it in the ranking unless it would waste warps or does not fit.
static void consider(AttentionSearch *s, AttentionConfig t) {
  int64_t max_blocks = ceil_div(s->max_keys, block_n(&t));
  // A third stage pays where an iteration is short.
  bool is_short = t.warps_n == 1 && t.thread_rows * t.warp_keys <= 2 * MAX_WARP_KEYS && t.warp_keys < MAX_WARP_KEYS;
  if (t.stages > 2 && (max_blocks <= 2 || !is_short || t.is_pipelined)) return;
  if (t.thread_rows == MAX_SCORE_ROWS && (t.warp_keys == MAX_WARP_KEYS || t.is_pipelined)) return;
  if (max_blocks <= 1) t.stages = 1;
  t.uses_tma = s->can_use_tma && t.stages > 1;
  if (t.q_in_registers && (t.stages == 1 || s->key_halves > MAX_REGISTER_HEAD_DIM)) return;
  // Vulkan's driver runs these far slower than the costs say.
  if (s->target->is_portable && t.thread_rows > 2 && t.warp_keys == MIN_WARP_KEYS) return;
  bool is_half_empty = s->keys <= block_n(&t) / 2 && block_n(&t) > MIN_WARP_KEYS;
  if (is_half_empty || (int64_t)(t.warps_m - 1) * t.thread_rows * 8 >= MAX(s->queries, 1)) return;
  int64_t sms_per_tile = s->target->sm_count / MAX(tile_count(s, &t), 1);
  bool may_split = t.warps_n > 1 && t.thread_rows == 2 && max_blocks >= MIN_SPLIT_KV_BLOCKS;
  t.kv_splits = may_split ? (int)MAX(MIN(MIN(sms_per_tile, max_blocks), MAX_KV_SPLITS), 1) : 1;
  t.is_optimistic = !s->target->is_portable && attention_is_half(s->kernel) &&
                    s->keys >= (int64_t)MIN_OPTIMISTIC_BLOCKS * block_n(&t) * t.kv_splits;
  bool can_pipeline = t.is_optimistic && t.q_in_registers && s->value_dim <= MAX_PIPELINED_VALUE_DIM;
  if (t.is_pipelined && (!can_pipeline || t.warp_keys == MIN_WARP_KEYS)) return;
  lay_out_shared_memory(s, &t);
  t.shares_stage =
      t.stages > 1 && t.shared_bytes > s->target->group_shared_bytes && attention_holds_block(s->target, &t);
  if (t.shares_stage) lay_out_shared_memory(s, &t);
  if (s->candidates.count && !fits(s, &t)) return; // the first is the smallest, and serves in any case

  AttentionCandidate candidate = {t, attention_cost(s, &t)};
  LIST_PUSH(s->gen->arena, &s->candidates, candidate);
  AttentionCandidate *place = &s->candidates.items[s->candidates.count - 1];
  for (; place > s->candidates.items && place[-1].nanoseconds > candidate.nanoseconds; place--) *place = place[-1];
  *place = candidate;
}

static const char *candidate_key(Arena *arena, const void *context, int rank) {
  const AttentionSearch *s = context;
  const AttentionConfig *t = &s->candidates.items[rank].config;
  return arena_printf(arena, "mma %dx%d w%dx%d s%d k%d q%d%s", block_m(t), block_n(t), t->warps_m, t->warps_n,
                      t->stages - t->shares_stage, t->kv_splits, t->q_in_registers, t->is_pipelined ? "p" : "");
}

static double candidate_cost(const void *context, int rank) {
  const AttentionSearch *s = context;
  return attention_cost(s, &s->candidates.items[rank].config);
}

// Where the mask has ranges, most blocks need no bias.
static int staged_bias_size(const AttentionKernel *a) {
  const AttentionDesc *desc = a->desc;
  Matrix bias;
  if (!desc->functions[ATTENTION_INPUT_BIAS] || desc->functions[ATTENTION_INPUT_BIAS_RANGES] ||
      !a->gen->target->has_cp_async)
    return 0;
  return attention_bias_matrix(a, &bias) ? dtype_size(bias.buffer->type) : 0;
}

// Deeper and pipelined loops, and warps of 48 queries, are for the cards that have cp.async and nothing better.
static void consider_loops(AttentionSearch *s, AttentionConfig t) {
  int forms = target_is_multistage(s->target) ? 2 : 1;
  for (t.stages = 2; t.stages < 2 + forms; t.stages++)
    for (int in_registers = 0; in_registers < 2; in_registers++)
      for (int is_pipelined = 0; is_pipelined < forms; is_pipelined++) {
        t.q_in_registers = in_registers;
        t.is_pipelined = is_pipelined;
        consider(s, t);
      }
}

AttentionConfig attention_config_choose(const AttentionKernel *kernel) {
  Gen *gen = kernel->gen;
  const Axis *axes = gen->step->body.axes;
  AttentionSearch *s = NEW(gen->arena, AttentionSearch, 1);
  AttentionKernel *copy = NEW(gen->arena, AttentionKernel, 1);
  *copy = *kernel;
  *s = (AttentionSearch){.kernel = copy,
                         .gen = gen,
                         .target = gen->target,
                         .head_dim = kernel->head_dim,
                         .value_dim = kernel->value_dim,
                         .key_halves = kernel->head_dim * dtype_size(kernel->key.type) / 2,
                         .value_halves = kernel->value_dim * dtype_size(kernel->value.type) / 2,
                         .is_causal = kernel->desc->rule.causal,
                         .bias_size = staged_bias_size(kernel),
                         .can_use_tma = kv_loader_accepts(kernel),
                         .heads = dim_hint(axes[0].extent) * dim_hint(axes[1].extent),
                         .queries = dim_hint(axes[2].extent),
                         .keys = typical_size(kernel->desc->keys),
                         .max_keys = MIN(dim_high(kernel->desc->keys), INT32_MAX)};
  AttentionConfig t = {0};
  int most_rows = target_is_multistage(s->target) && attention_is_half(kernel) ? MAX_SCORE_ROWS : 4;
  for (t.thread_rows = 2; t.thread_rows <= most_rows; t.thread_rows += 2)
    for (t.warps_m = 1; t.warps_m <= MAX_WARPS_M; t.warps_m++)
      for (t.warps_n = 1; t.warps_n <= MAX_WARPS_N; t.warps_n *= 2)
        for (t.warp_keys = MIN_WARP_KEYS; t.warp_keys <= MAX_WARP_KEYS; t.warp_keys *= 2) consider_loops(s, t);
  return s->candidates.items[choose_tile(gen, (TileRanking){s->candidates.count, s, candidate_key, candidate_cost})]
      .config;
}
