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
// all tiles make only one wave, the warpgroups of a thread block may do so instead, and merge in shared memory.
//
// Float32 comes as bfloat16 parts (AttentionRule.split_parts), and P is split likewise. Each product then takes a pass
// for every pair of parts that matters: six for three parts. Tensor cores truncate their sums, so the small pairs go
// first, and each block's P V is added to O outside them.
#include "kernels/attention/wgmma.h"

#include <math.h>

#include "kernels/primitives/split_float.h"

// Small problems finish sooner on mma.sync, whose tiles can be smaller than 64 queries.
static bool accepts(const AttentionKernel *a) {
  enum { MANY_KEYS = 384 };
  if (!target_has_tma_wgmma(a->gen->target) || a->desc->functions[ATTENTION_INPUT_KEY_ROWS]) return false;
  if (a->desc->rule.split_parts) return true;
  const ElementFunction *const *functions = a->desc->functions;
  // Blocks that end at a key from data would leave the vectors of a bias unaligned.
  if (a->value.type == DT_F32 || (functions[ATTENTION_INPUT_KEY_END] && functions[ATTENTION_INPUT_BIAS])) return false;
  int sms_per_tile = dim_hint(a->desc->keys) >= MANY_KEYS ? 3 : 2;
  if (attention_tile_count(a, WGMMA_M) < a->gen->target->sm_count / sms_per_tile) return false;
  if (dim_hint(a->desc->queries) <= WGMMA_M / 2) return false;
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
static const PartPair PART_PAIRS[] = {{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}};

static int first_pass(const WgmmaAttention *w) { return COUNT_OF(PART_PAIRS) - wgmma_attention_passes(w); }

// S = Q K', with both operands in shared memory.
static void issue_qk(const WgmmaAttention *w, const WorkTile *work, Val load) {
  KirBuilder *k = w->k;
  Val warpgroup_offset = k_times(k, w->consumer, w->key_shares > 1 ? 0 : WGMMA_M * PANEL_ROW_BYTES);
  Val queries = k_add(k, stage_byte(k, &w->q, work->q_load), warpgroup_offset), keys = stage_byte(k, &w->keys, load);
  k_do(k, KIR_WGMMA_FENCE);
  for (int pass = first_pass(w); pass < COUNT_OF(PART_PAIRS); pass++) {
    int q_part = PART_PAIRS[pass].a * part_bytes(&w->q), k_part = PART_PAIRS[pass].b * part_bytes(&w->keys);
    for (int column = 0; column < w->a.head_dim; column += MMA_K) {
      int panel = column / BOX_COLUMNS * PANEL_ROW_BYTES, in_panel = column % BOX_COLUMNS * 2;
      k_wgmma(k, (Wgmma){.accumulators = w->tile.s,
                         .type = w->a.key.type,
                         .n = w->a.block_n,
                         .a_tile = k_plus(k, queries, q_part + panel * w->q.rows + in_panel),
                         .b_tile = k_plus(k, keys, k_part + panel * w->keys.rows + in_panel),
                         .overwrites = column == 0 && pass == first_pass(w)});
    }
  }
  k_do(k, KIR_WGMMA_COMMIT);
}

// O += P V, with P in registers and V transposed by the instruction. finish_pv must follow.
static void issue_pv(const WgmmaAttention *w, Val load) {
  KirBuilder *k = w->k;
  Val words[MAX_SPLIT_PARTS * MAX_SCORE_COLUMNS] = {0};
  mbarrier_wait(&w->values.full, load);
  for (int i = 0; i < w->parts * w->a.block_n / QUAD; i++) words[i] = k_get(k, w->p + i);
  k_do(k, KIR_WGMMA_FENCE);
  for (int pass = first_pass(w); pass < COUNT_OF(PART_PAIRS); pass++) {
    for (int key = 0; key < w->a.block_n; key += MMA_K) {
      int offset = PART_PAIRS[pass].b * part_bytes(&w->values) + key * PANEL_ROW_BYTES;
      k_wgmma(k, (Wgmma){.accumulators = w->pv,
                         .type = w->a.value.type,
                         .n = w->a.value_dim,
                         .a_registers = &words[(PART_PAIRS[pass].a * w->a.block_n + key) / QUAD],
                         .b_tile = k_plus(k, stage_byte(k, &w->values, load), offset),
                         .b_is_transposed = true,
                         .b_leading_bytes = w->values.rows * PANEL_ROW_BYTES,
                         .overwrites = w->pv != w->tile.o && key == 0 && pass == first_pass(w)});
    }
  }
  k_do(k, KIR_WGMMA_COMMIT);
}

static void finish_pv(const WgmmaAttention *w, Val load) {
  k_wgmma_wait(w->k, 0);
  mbarrier_release(&w->values.empty, load, 0);
  if (w->pv != w->tile.o) split_add_partial(w->k, w->tile.o, w->pv, w->a.value_dim / 2);
}

static void pack_p(const WgmmaAttention *w) {
  int k_steps = w->a.block_n / MMA_K;
  for (int k_step = 0; k_step < k_steps; k_step++) {
    for (int part = 0; part < w->parts; part++) {
      Val words[4];
      warp_tile_pack_p(&w->tile, 0, k_step, words);
      for (int i = 0; i < 4; i++) k_set(w->k, w->p + 4 * (part * k_steps + k_step) + i, words[i]);
      if (part + 1 < w->parts) warp_tile_subtract_p(&w->tile, 0, k_step, words);
    }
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

static void optimistic_softmax(const WgmmaAttention *w, Val first_key) {
  KirBuilder *k = w->k;
  Val rescales[MAX_SCORE_ROWS];
  warp_tile_mask(&w->tile, first_key);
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

// Leaves the block's P packed for the next issue_pv. For any block but the first, also adds P V of the one before.
static void consume_block(const WgmmaAttention *w, const WorkTile *work, Val block, Val load, bool is_first) {
  const AttentionKernel *a = &w->a;
  KirBuilder *k = w->k;
  Val first_key = attention_block_start(a, block), rescales[MAX_SCORE_ROWS], staged[2 * MAX_SCORE_COLUMNS];
  Val previous = k_plus(k, load, -w->key_shares);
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
  mbarrier_release(&w->keys.empty, load, 0);
  if (a->staged_bias) read_staged_bias(w, load, staged);
  warp_tile_score(&w->tile, first_key, a->staged_bias ? staged : NULL);
  if (w->is_optimistic && !is_first) {
    finish_pv(w, previous);
    optimistic_softmax(w, first_key);
  } else {
    warp_tile_softmax(&w->tile, first_key, rescales);
    if (overlaps) {
      k_do(k, KIR_SCHEDULE_FENCE); // keeps the softmax ahead of the wait, where it overlaps P V
      finish_pv(w, previous);
    }
    if (!is_first) warp_tile_rescale(&w->tile, rescales);
    pack_p(w);
    if (w->is_optimistic) choose_next_softmax(w, NULL);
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

// The last warpgroup starts the ping-pong, and the first takes the signal that is left over at the end.
static void consumer(WgmmaAttention *w) {
  const AttentionKernel *a = &w->a;
  KirBuilder *k = w->k;
  k_if(k, k_with(k, KIR_EQ, w->consumer, w->consumers - 1));
  ping_pong_signal(w);
  k_end(k);
  gen_await_inputs(a->gen);
  gen_report_clock(a->gen);

  WorkTile work = wgmma_attention_begin_tiles(w);
  Val first_load = k_get(k, w->kv_loads), warp = k_over(k, k_thread(k), WARP_SIZE), first_block = k_int(k, 0);
  if (w->key_shares > 1) {
    first_block = w->consumer;
    warp = k_modulo(k, warp, WARPGROUP_THREADS / WARP_SIZE);
  }
  Val last_load = k_plus(k, k_add(k, k_add(k, first_load, first_block), work.blocks), -w->key_shares);
  warp_tile_start(&w->tile, k_add(k, a->first_query, k_times(k, warp, WARP_ROWS)));
  consume_block(w, &work, first_block, k_add(k, first_load, first_block), true);
  if (dim_high(a->desc->keys) > (int64_t)w->key_shares * a->block_n) {
    Val block = k_for(k, k_plus(k, first_block, w->key_shares), work.blocks, k_int(k, w->key_shares));
    consume_block(w, &work, block, k_add(k, first_load, block), false);
    k_end(k);
  }
  mbarrier_release(&w->q.empty, work.q_load, 0);
  issue_pv(w, last_load);
  finish_pv(w, last_load);
  store_tile(w, &work);
  wgmma_attention_end_tiles(w, &work, first_load);

  k_if(k, k_with(k, KIR_EQ, w->consumer, 0));
  ping_pong_wait(w);
  k_end(k);
}

static void generate(const AttentionKernel *kernel) {
  Gen *gen = kernel->gen;
  // With several consumers, the producer is a whole warpgroup, so that setmaxnreg can give them its registers.
  static const int CONSUMER_REGISTERS[] = {[2] = 240, [3] = 160};
  WgmmaAttention w = {.a = *kernel, .parts = attention_parts(&kernel->desc->rule)};
  wgmma_attention_configure(&w);
  int registers = CONSUMER_REGISTERS[w.consumers];
  const char *name =
      arena_printf(gen->arena, "attention_wgmma%s_%dx%d%s", w.parts > 1 ? "_fp32" : "", w.a.block_m, w.a.block_n,
                   w.kv_splits > 1    ? arena_printf(gen->arena, "_split%d", w.kv_splits)
                   : w.key_shares > 1 ? arena_printf(gen->arena, "_shares%d", w.key_shares)
                                      : "");
  KirBuilder *k = w.k =
      attention_begin(&w.a, name, w.consumers * WARPGROUP_THREADS + (registers ? WARPGROUP_THREADS : WARP_SIZE), PAIR);
  gen_grid(gen, w.thread_blocks, dim_const(1), dim_const(1));
  w.tile = warp_tile_declare(&w.a, 2, w.a.block_n);
  w.kv_loads = k_variables(k, KIR_I32, 1);
  w.p = k_variables(k, KIR_I32, w.parts * w.a.block_n / QUAD);
  w.pv = w.parts == MAX_SPLIT_PARTS ? k_variables(k, KIR_F32, w.a.value_dim / 2) : w.tile.o;
  w.takes_full_softmax = k_variables(k, KIR_BOOL, 1);
  wgmma_attention_create_pipelines(&w);
  w.consumer = roles_begin_producer(k, w.consumers, registers);
  wgmma_attention_produce(&w);
  roles_begin_consumers(k, registers);
  consumer(&w);
  k_end(k);
}

const AttentionGenerator ATTENTION_WGMMA = {.accepts = accepts, .generate = generate};
