// FlashAttention-3 on Hopper: a persistent, warp-specialised kernel. One producer thread loads Q, K, V and a bias by
// TMA into rings of shared memory that mbarriers guard, and each of 1 to 3 consumer warpgroups takes 64 queries of the
// tile.
//
// Two overlaps keep the tensor cores busy during the softmax. Within a warpgroup, Q K' of block j is issued together
// with P V of block j - 1, and the softmax of j runs while the latter is in flight. Between warpgroups, named barriers
// make them issue their products in turn (ping-pong):
//
//   warpgroup 0   | QK(j) PV(j-1) | softmax(j)    | QK(j+1) PV(j) | softmax(j+1)  |
//   warpgroup 1   | softmax(j-1)  | QK(j) PV(j-1) | softmax(j)    | QK(j+1) PV(j) |
//
// On longer sequences in half precision the softmax is optimistic. It waits for P V, and packs P for the maxima of the
// earlier blocks, so it needs no reduction before its exponentials. Only if P then nears the limit of a half does the
// warp take the full softmax, for which it still has S.
//
// Where the tiles would fill the last wave badly, several thread blocks split the keys of each tile in it. Where
// all tiles make only one wave, the warpgroups of a thread block may do so instead, and merge in shared memory. With
// more waves, stream-K may deal out the key blocks evenly.
//
// Short sequences spend much of their time at the start and end of each tile, and fill tiles of several warpgroups
// badly. Two or three thread blocks of one warpgroup may then share an SM instead.
//
// Float32 is split into two float16 parts (float32.c), and each product takes three passes. Tensor cores truncate their
// sums, so the small pairs go first, and each block's P V is added to O outside them. tf32 takes the high parts alone.
#include "kernels/attention/wgmma/wgmma.h"

#include <math.h>

#include "kernels/primitives/split_float.h"
#include "target/attention_limits.h"

// Small problems finish sooner on mma.sync, whose tiles can be smaller than 64 queries. Float32 is slow to start,
// so it needs more tiles unless each has much work.
static bool has_enough_tiles(const AttentionKernel *a) {
  enum { MUCH_WORK = 192 * BOX_COLUMNS };
  bool needs_many = a->value.type == DT_F32 && dim_hint(a->desc->keys) * MAX(a->head_dim, BOX_COLUMNS) < MUCH_WORK;
  return dim_hint(a->desc->queries) > WGMMA_M / 2 &&
         attention_tile_count(a, WGMMA_M) >= a->gen->target->sm_count / (needs_many ? 2 : 5);
}

static bool accepts(const AttentionKernel *a) {
  const ElementFunction *const *functions = a->desc->functions;
  if (!target_has_tma_wgmma(a->gen->target) || functions[ATTENTION_INPUT_KEY_ROWS] || !has_enough_tiles(a))
    return false;
  if (a->key.type != a->value.type) return false;
  if (a->value.type == DT_F32 && MAX(a->head_dim, a->value_dim) > MAX_HEAD_DIM_SPLIT) return false;
  // Blocks that end at a key from data would leave the vectors of a bias unaligned.
  if (functions[ATTENTION_INPUT_KEY_END] && functions[ATTENTION_INPUT_BIAS]) return false;
  HeadStrides strides;
  return attention_head_strides(a, &a->desc->q, &strides) && attention_head_strides(a, &a->desc->k, &strides) &&
         attention_head_strides(a, &a->desc->v, &strides);
}

// ---- The consumers

// Warpgroup i may issue its products once the warpgroup before it has arrived at named barrier 1 + i.
static void ping_pong_wait(const WgmmaAttention *w) {
  if (w->consumers > 1) k_named_barrier_sync(w->k, k_plus(w->k, w->consumer, 1), 2 * WARPGROUP_THREADS);
}

static void ping_pong_signal(const WgmmaAttention *w) {
  KirBuilder *k = w->k;
  Val next = k_select(k, k_with(k, KIR_EQ, w->consumer, w->consumers - 1), k_int(k, 1), k_plus(k, w->consumer, 2));
  if (w->consumers > 1) k_named_barrier_arrive(k, next, 2 * WARPGROUP_THREADS);
}

// The parts of A and of B that one pass multiplies.
typedef struct PartPair {
  int a, b;
} PartPair;

// Smallest first. The passes take the last of them.
static const PartPair PART_PAIRS[] = {{1, 0}, {0, 1}, {0, 0}};

static int first_pass(const WgmmaAttention *w) { return COUNT_OF(PART_PAIRS) - wgmma_attention_passes(w); }

static DType operand_type(const WgmmaAttention *w) { return w->is_float32 ? DT_F16 : w->a.value.type; }

// Where a column of a part lies within a stage. The parts of float32 take turns by panels.
static int column_byte(const WgmmaAttention *w, const TmaPipeline *pipeline, int part, int column) {
  int panel = column / BOX_COLUMNS * (w->is_float32 ? 2 : 1) + part;
  return panel * pipeline->rows * PANEL_ROW_BYTES + column % BOX_COLUMNS * 2;
}

// S = Q K', with both operands in shared memory.
static void issue_qk(const WgmmaAttention *w, const WorkTile *work, Val load) {
  KirBuilder *k = w->k;
  Val warpgroup_offset = k_times(k, w->consumer, w->key_shares > 1 ? 0 : WGMMA_M * PANEL_ROW_BYTES);
  Val queries = k_add(k, stage_byte(k, &w->q, work->q_load), warpgroup_offset), keys = stage_byte(k, &w->keys, load);
  k_do(k, KIR_WGMMA_FENCE);
  for (int pass = first_pass(w); pass < COUNT_OF(PART_PAIRS); pass++) {
    for (int column = 0; column < w->a.head_dim; column += MMA_K) {
      k_wgmma(k, (Wgmma){.accumulators = w->tile.s,
                         .type = operand_type(w),
                         .n = w->a.block_n,
                         .a_tile = k_plus(k, queries, column_byte(w, &w->q, PART_PAIRS[pass].a, column)),
                         .b_tile = k_plus(k, keys, column_byte(w, &w->keys, PART_PAIRS[pass].b, column)),
                         .overwrites = column == 0 && pass == first_pass(w)});
    }
  }
  k_do(k, KIR_WGMMA_COMMIT);
}

// O += P V, with P in registers and V transposed by the instruction. finish_pv must follow.
static void issue_pv(const WgmmaAttention *w, Val load) {
  KirBuilder *k = w->k;
  Val words[2 * MAX_SCORE_COLUMNS] = {0};
  if (!w->is_float32) mbarrier_wait(&w->values.full, load);
  for (int i = 0; i < w->parts * w->a.block_n / QUAD; i++) words[i] = k_get(k, w->p + i);
  k_do(k, KIR_WGMMA_FENCE);
  for (int pass = first_pass(w); pass < COUNT_OF(PART_PAIRS); pass++) {
    for (int key = 0; key < w->a.block_n; key += MMA_K) {
      int offset = column_byte(w, &w->values, PART_PAIRS[pass].b, 0) + key * PANEL_ROW_BYTES;
      k_wgmma(k, (Wgmma){.accumulators = w->pv,
                         .type = operand_type(w),
                         .n = w->a.value_dim,
                         .a_registers = &words[(PART_PAIRS[pass].a * w->a.block_n + key) / QUAD],
                         .b_tile = k_plus(k, stage_byte(k, &w->values, load), offset),
                         .b_is_transposed = true,
                         .b_leading_bytes = column_byte(w, &w->values, 0, BOX_COLUMNS),
                         .overwrites = w->pv != w->tile.o && key == 0 && pass == first_pass(w)});
    }
  }
  k_do(k, KIR_WGMMA_COMMIT);
}

static void finish_pv(const WgmmaAttention *w, Val load) {
  k_wgmma_wait(w->k, 0);
  mbarrier_release(&w->values.empty, load, 0);
  if (!w->is_float32) return;
  Val units[2];
  for (int row = 0; row < 2; row++) units[row] = k_get(w->k, w->pv_units + row);
  k_if(w->k, k_unary(w->k, KIR_NOT, k_get(w->k, w->took_fma)));
  split_add_scaled_partial(w->k, w->tile.o, w->pv, w->a.value_dim / 2, units);
  k_end(w->k);
}

static void pack_p(const WgmmaAttention *w) {
  for (int k_step = 0; k_step < w->a.block_n / MMA_K; k_step++) {
    Val words[4];
    warp_tile_pack_p(&w->tile, 0, k_step, words);
    for (int i = 0; i < 4; i++) k_set(w->k, w->p + 4 * k_step + i, words[i]);
  }
}

// Reads the thread's part of the bias in shared memory. The swizzle permutes the 16-byte vectors of a panel's row by
// the low three bits of the row's number, which a thread's two rows share.
static void read_staged_bias(const WgmmaAttention *w, Val load, Val *values) {
  KirBuilder *k = w->k;
  const WarpTile *tile = &w->tile;
  DType type = w->bias.buffer->type;
  int size = dtype_size(type);
  Val thread_row = k_sub(k, tile->thread_query, w->a.first_query);
  Val row_byte = k_add(k, stage_byte(k, &w->biases, load), k_times(k, thread_row, PANEL_ROW_BYTES));
  Val swizzle = k_times(k, k_modulo(k, thread_row, 8), VECTOR_BYTES);
  Val own = k_binary(k, KIR_XOR, k_times(k, tile->quad_lane, (int64_t)PAIR * size), swizzle);
  mbarrier_wait(&w->biases.full, load);
  for (int i = 0; i < tile->rows * w->a.block_n / 8; i++) {
    int row = i % tile->rows, fragment = i / tile->rows, byte = fragment * 8 * size;
    int offset = (byte / PANEL_ROW_BYTES * w->biases.rows + row * 8) * PANEL_ROW_BYTES;
    Val at = k_plus(k, k_add(k, row_byte, k_with(k, KIR_XOR, own, byte % PANEL_ROW_BYTES)), offset);
    Val words = elements_load(k, type, k_shared_at(at), PAIR, 0);
    for (int element = 0; element < PAIR; element++)
      values[row * w->a.block_n / QUAD + fragment * PAIR + element] = element_unpack(k, type, words, element);
  }
  mbarrier_release_accessed(&w->biases.empty, load);
}

// Packs P for the maxima that the rows have so far, and leaves S as it is. Returns whether P is too large for halves.
static Val try_optimistic_softmax(const WgmmaAttention *w) {
  enum { LARGEST_SUM = 1 << 15 };
  KirBuilder *k = w->k;
  const WarpTile *tile = &w->tile;
  Val maxima[2], sums[2] = {0};
  for (int row = 0; row < 2; row++) maxima[row] = k_get(k, tile->row_max + row);
  for (int word = 0; word < w->a.block_n / QUAD; word++) {
    int row = word % 2;
    Val powers[PAIR];
    for (int i = 0; i < PAIR; i++) {
      powers[i] = softmax_exp(&w->a, k_get(k, warp_tile_s(tile, row, word / 2 * PAIR + i)), maxima[row]);
      sums[row] = sums[row] ? k_add(k, sums[row], powers[i]) : powers[i];
    }
    k_set(k, w->p + word, k_pack_halves(k, w->a.value.type, powers[0], powers[1]));
  }
  Val fails = k_any(k, k_binary(k, KIR_LT, k_real(k, KIR_F32, LARGEST_SUM), k_binary(k, KIR_MAX, sums[0], sums[1])));
  for (int row = 0; row < 2; row++) {
    Val sum = k_get(k, tile->row_sum + row);
    k_set(k, tile->row_sum + row, k_select(k, fails, sum, k_add(k, sum, sums[row])));
  }
  return fails;
}

// A row without a key so far has no maximum to rely on, and scores that keep rising, as under ALiBi, would fail each
// try.
static void choose_next_softmax(const WgmmaAttention *w, const Val *rescales) {
  KirBuilder *k = w->k;
  Val lowest = k_get(k, w->tile.row_max);
  lowest = k_binary(k, KIR_MIN, lowest, k_get(k, w->tile.row_max + 1));
  Val is_unsettled = k_binary(k, KIR_EQ, lowest, k_real(k, KIR_F32, -INFINITY));
  if (rescales) {
    Val has_risen = k_binary(k, KIR_LT, k_binary(k, KIR_MIN, rescales[0], rescales[1]), k_real(k, KIR_F32, 0x1p-10));
    is_unsettled = k_binary(k, KIR_OR, is_unsettled, has_risen);
  }
  k_set(k, w->takes_full_softmax, k_any(k, is_unsettled));
}

static void optimistic_softmax(const WgmmaAttention *w, const WorkTile *work, Val block) {
  KirBuilder *k = w->k;
  Val rescales[MAX_SCORE_ROWS];
  warp_tile_mask(&w->tile, attention_block_start(&w->a, block));
  if (w->dealt_waves) { // a tile that could not be resumed takes the same steps as one that was
    Val would_resume = k_binary(k, KIR_EQ, k_add(k, block, work->skipped), work->resumes_at);
    k_set(k, w->takes_full_softmax, k_binary(k, KIR_OR, k_get(k, w->takes_full_softmax), would_resume));
  }
  k_if(k, k_unary(k, KIR_NOT, k_get(k, w->takes_full_softmax)));
  k_set(k, w->takes_full_softmax, try_optimistic_softmax(w));
  k_end(k);
  k_if(k, k_get(k, w->takes_full_softmax));
  warp_tile_masked_softmax(&w->tile, rescales);
  warp_tile_rescale(&w->tile, rescales);
  pack_p(w);
  choose_next_softmax(w, rescales);
  k_end(k);
}

// After the first key block that a warp takes of a tile. The maxima can have risen only if it resumed that tile.
static void choose_second_softmax(const WgmmaAttention *w, const WorkTile *work, Val *rescales) {
  KirBuilder *k = w->k;
  for (int row = 0; row < 2 && w->dealt_waves; row++)
    rescales[row] = k_select(k, k_with(k, KIR_EQ, work->skipped, 0), k_real(k, KIR_F32, 1), rescales[row]);
  choose_next_softmax(w, w->dealt_waves ? rescales : NULL);
}

static void apply_score_function(const WgmmaAttention *w, Val first_key) {
  if (!w->bias.buffer) {
    warp_tile_score(&w->tile, first_key, NULL);
    return;
  }
  Val staged[2 * MAX_SCORE_COLUMNS];
  read_staged_bias(w, wgmma_attention_begin_bias(w, first_key), staged);
  warp_tile_set_scores(&w->tile, first_key, true, staged);
  if (!w->a.unbiased.start) return;
  k_else(w->k);
  warp_tile_set_scores(&w->tile, first_key, false, NULL);
  k_end(w->k);
}

// Leaves the block's P packed for the next issue_pv. For any block but the first, also adds P V of the one before.
static void consume_block(const WgmmaAttention *w, const WorkTile *work, Val block, bool is_first) {
  const AttentionKernel *a = &w->a;
  KirBuilder *k = w->k;
  Val first_key = attention_block_start(a, block), rescales[MAX_SCORE_ROWS];
  Val load = k_add(k, work->first_kv_load, block), previous = k_plus(k, load, -w->key_shares);
  int mark = a->bias ? evaluator_mark(a->bias) : 0;
  warp_tile_preload_bias(&w->tile, first_key);
  if (is_first) mbarrier_wait(&w->q.full, work->q_load);
  bool overlaps = !is_first && !w->is_serial;
  if (!is_first && w->is_serial) {
    issue_pv(w, previous);
    finish_pv(w, previous);
  }
  mbarrier_wait(&w->keys.full, load);
  ping_pong_wait(w);
  issue_qk(w, work, load);
  if (overlaps) issue_pv(w, previous);
  ping_pong_signal(w);
  k_wgmma_wait(k, overlaps);
  if (w->is_float32)
    float32_finish_scores(w, work, load, first_key);
  else
    mbarrier_release(&w->keys.empty, load, 0);
  apply_score_function(w, first_key);
  if (w->is_optimistic && !is_first) {
    finish_pv(w, previous);
    optimistic_softmax(w, work, block);
  } else {
    warp_tile_softmax(&w->tile, first_key, rescales);
    if (overlaps) {
      k_do(k, KIR_SCHEDULE_FENCE); // keeps the softmax ahead of the wait, where it overlaps P V
      finish_pv(w, previous);
    }
    if (!is_first || w->dealt_waves) warp_tile_rescale(&w->tile, rescales);
    if (w->is_float32)
      float32_pack_p(w, load, first_key);
    else
      pack_p(w);
    if (w->is_optimistic) choose_second_softmax(w, work, rescales);
  }
  if (a->bias) evaluator_forget(a->bias, mark);
}

static void merge_key_shares(const WgmmaAttention *w) {
  enum { MERGE_BARRIER = 4 }; // the first after those of the ping-pong
  KirBuilder *k = w->k;
  int threads = w->key_shares * WARPGROUP_THREADS;
  KirAddress first = {KIR_SHARED, k_modulo(k, k_thread(k), WARPGROUP_THREADS), VECTOR_BYTES, w->partials_byte};
  Partials partials = {first, w->key_shares, WARPGROUP_THREADS, threads, w->consumer};
  warp_merge_write(&w->tile, 0, &partials);
  k_named_barrier_sync(k, k_int(k, MERGE_BARRIER), threads);
  warp_merge(&w->tile, 0, w->consumer, w->key_shares, &partials, NULL);
  k_named_barrier_sync(k, k_int(k, MERGE_BARRIER), threads);
}

static void merge_kv_splits(const WgmmaAttention *w, const WorkTile *work) {
  KirBuilder *k = w->k;
  int warps = w->a.block_m / WARP_ROWS;
  Val slot = k_add(k, k_times(k, work->number, warps), k_over(k, k_thread(k), WARP_SIZE));
  Dim tiles = dim_min(attention_tiles(&w->a), dim_const(w->a.gen->target->sm_count));
  warp_merge_across_blocks(&w->tile, dim_times(tiles, warps), slot, work->split, w->kv_splits);
}

static void store_tile(const WgmmaAttention *w, const WorkTile *work) {
  if (w->key_shares > 1) {
    merge_key_shares(w);
  } else if (w->dealt_waves) {
    k_if(w->k, work->suspends);
    stream_save_state(w);
    k_else(w->k);
    warp_tile_store(&w->tile);
    k_end(w->k);
  } else if (w->kv_splits == 1) {
    warp_tile_store(&w->tile);
  } else if (dim_is(w->whole_tiles, 0)) {
    merge_kv_splits(w, work);
  } else {
    int mark = evaluator_mark(w->tile.epilogue);
    k_if(w->k, work->is_split);
    merge_kv_splits(w, work);
    k_else(w->k);
    evaluator_forget(w->tile.epilogue, mark);
    warp_tile_store(&w->tile);
    k_end(w->k);
  }
}

static void consume_tile(WgmmaAttention *w, const WorkTile *work) {
  const AttentionKernel *a = &w->a;
  KirBuilder *k = w->k;
  Val first_load = work->first_kv_load, warp = k_over(k, k_thread(k), WARP_SIZE), first_block = k_int(k, 0);
  if (w->key_shares > 1) {
    first_block = w->consumer;
    warp = k_modulo(k, warp, WARPGROUP_THREADS / WARP_SIZE);
  }
  Val last_load = k_plus(k, k_add(k, k_add(k, first_load, first_block), work->blocks), -w->key_shares);
  warp_tile_start(&w->tile, k_add(k, a->first_query, k_times(k, warp, WARP_ROWS)));
  if (w->dealt_waves) stream_restore_state(w, work);
  consume_block(w, work, first_block, true);
  if (dim_high(a->desc->keys) > (int64_t)w->key_shares * a->block_n) {
    Val block = k_for(k, k_plus(k, first_block, w->key_shares), work->blocks, k_int(k, w->key_shares));
    consume_block(w, work, block, false);
    k_end(k);
  }
  mbarrier_release(&w->q.empty, work->q_load, 0);
  issue_pv(w, last_load);
  finish_pv(w, last_load);
  store_tile(w, work);
}

static void pass_stage(const TmaPipeline *pipeline, Val load) {
  mbarrier_wait(&pipeline->full, load);
  mbarrier_release(&pipeline->empty, load, 0);
}

// A warpgroup without queries only passes on the stages and its turns, which leaves the others more of the SM.
static void sit_out_tile(const WgmmaAttention *w, const WorkTile *work) {
  KirBuilder *k = w->k;
  pass_stage(&w->q, work->q_load);
  Val block = k_for(k, k_int(k, 0), work->blocks, k_int(k, 1)), load = k_add(k, work->first_kv_load, block);
  ping_pong_wait(w);
  ping_pong_signal(w);
  pass_stage(&w->keys, load);
  if (w->bias.buffer) {
    pass_stage(&w->biases, wgmma_attention_begin_bias(w, attention_block_start(&w->a, block)));
    if (w->a.unbiased.start) k_end(k);
  }
  pass_stage(&w->values, load);
  k_end(k);
}

// The last warpgroup starts the ping-pong, and the first takes the signal that is left over at the end.
static void consumer(WgmmaAttention *w) {
  const AttentionKernel *a = &w->a;
  KirBuilder *k = w->k;
  k_if(k, k_with(k, KIR_EQ, w->consumer, w->consumers - 1));
  ping_pong_signal(w);
  k_end(k);
  gen_await_inputs(a->gen);
  gen_report_clock(a->gen);

  WorkTile work = scheduler_begin(w);
  if (w->dealt_waves) stream_learn_start(w, &work);
  bool may_sit_out = !dim_proves_multiple(dim_ceil_div(a->desc->queries, dim_const(WGMMA_M)), a->block_m / WGMMA_M);
  if (may_sit_out) {
    Val first_query = k_add(k, a->first_query, k_times(k, w->consumer, WGMMA_M));
    k_if(k, k_binary(k, KIR_LE, gen_size(a->gen, a->desc->queries), first_query));
    sit_out_tile(w, &work);
    k_else(k);
  }
  consume_tile(w, &work);
  if (may_sit_out) k_end(k);
  if (w->dealt_waves) {
    k_do(k, KIR_SUBGROUP_BARRIER);
    mbarrier_release(&w->suspended, k_int(k, 0), work.suspends);
  }
  scheduler_end(w, &work, false);

  k_if(k, k_with(k, KIR_EQ, w->consumer, 0));
  ping_pong_wait(w);
  k_end(k);
}

// With several consumers, the producer is a whole warpgroup, so that setmaxnreg can give them its registers. Float32
// takes another for splitting, if the registers allow.
static int producer_warps(const WgmmaAttention *w) {
  if (w->is_float32) return w->consumers == MOST_CONSUMERS || w->residents > 1 ? 4 : 8;
  return w->consumers > 1 ? 4 : 1;
}

static const char *kernel_name(const WgmmaAttention *w) {
  Arena *arena = w->a.gen->arena;
  const char *type = w->parts > 1    ? "_fp32"
                     : w->is_float32 ? "_tf32"
                                     : "",
             *schedule = w->dealt_waves ? "_streamk" : "";
  if (w->kv_splits > 1) schedule = arena_printf(arena, "_split%d", w->kv_splits);
  if (w->residents > 1) schedule = arena_printf(arena, "_resident%d", w->residents);
  if (w->key_shares > 1) schedule = arena_printf(arena, "_shares%d", w->key_shares);
  return arena_printf(arena, "attention_wgmma%s_%dx%d%s", type, w->a.block_m, w->a.block_n, schedule);
}

static void generate(const AttentionKernel *kernel) {
  static const int CONSUMER_REGISTERS[][MOST_CONSUMERS + 1] = {{0, 0, 240, 160}, {0, 232, 200, 152}}; // by is_float32
  Gen *gen = kernel->gen;
  WgmmaAttention w = {.a = *kernel, .is_float32 = kernel->value.type == DT_F32};
  w.parts = w.is_float32 && gen->plan->precision == PRECISION_FP32 ? 2 : 1;
  w.a.value_dim = w.a.value.columns; // wgmma takes any multiple of 8
  w.a.is_bound_by_softmax = true;
  wgmma_attention_configure(&w);
  w.splitting_warps = producer_warps(&w) - 1;
  int registers = CONSUMER_REGISTERS[w.is_float32][w.is_float32 ? w.consumers * w.residents : w.consumers];
  KirBuilder *k = w.k =
      attention_begin(&w.a, kernel_name(&w), w.consumers * WARPGROUP_THREADS + producer_warps(&w) * WARP_SIZE, PAIR);
  if (w.residents > 1) kir_kernel(k)->groups_per_sm = w.residents;
  gen_grid(gen, w.thread_blocks, dim_const(1), dim_const(1));
  w.tile = warp_tile_declare(&w.a, 2, w.a.block_n);
  w.p = k_variables(k, KIR_I32, w.parts * w.a.block_n / QUAD);
  w.pv = w.is_float32 ? k_variables(k, KIR_F32, w.a.value_dim / 2) : w.tile.o;
  w.pv_units = k_variables(k, KIR_F32, 2);
  w.takes_full_softmax = k_variables(k, KIR_BOOL, 1);
  if (w.is_float32) w.took_fma = k_variables(k, KIR_BOOL, 1);
  wgmma_attention_create_pipelines(&w);
  w.consumer = roles_begin_producer(k, w.consumers, registers);
  wgmma_attention_produce(&w);
  roles_begin_consumers(k, registers);
  consumer(&w);
  k_end(k);
}

const AttentionGenerator ATTENTION_WGMMA = {.accepts = accepts, .generate = generate};
