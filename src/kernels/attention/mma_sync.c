// FlashAttention-2 on mma.sync, with split-KV (Flash-Decoding) where the queries are too few to fill the card.
//
// The warps of a thread block form a warps_m x warps_n grid over the tile's queries and the keys of a block. K and V
// are double-buffered in shared memory, by cp.async where the card has it:
//
//   shared memory   | stage 0: K, V | stage 1: K, V | Q |     if Q stays in registers, it passes through stage 1
//   iteration i     wait for block i; start to copy block i + 1; S = Q K'; softmax; rescale O; O += P V
//
// Warps that split the keys each run a softmax of their own, and merge through shared memory at the end. Thread blocks
// that split the keys take every kv_splits-th key block, and the last to finish merges them through global memory.
#include "kernels/attention/warp_tile.h"
#include "kernels/cost/attention.h"
#include "kernels/primitives/fragments.h"

enum { MMA_M = 16, MMA_K = 16, MMA_K_BYTES = 32, VECTOR_HALVES = 8, MAX_HELD_COPIES = 16 };

typedef struct MmaAttention {
  AttentionKernel a;
  AttentionConfig config;
  KirBuilder *k;
  WarpTile tile;
  int threads;
  AsyncCopies copies;
  Val lane, warp_m, warp_n;
  Val split, active_splits; // only one split is active while the keys are too few to pay for a merge
  Val q_fragments[MAX_REGISTER_HEAD_DIM / MMA_K][MAX_SCORE_ROWS / 2]; // if Q stays in registers
} MmaAttention;

// ---- Global to shared memory

static Val smem_byte(KirBuilder *k, Val row, int columns, Val vector) {
  return k_add(k, k_times(k, row, attention_pitch(columns)), k_times(k, vector, VECTOR_BYTES));
}

// Rows past the operand's last become zeros, and so do the columns that round it up to whole MMAs.
static void copy_rows(MmaAttention *m, const AttentionOperand *operand, Val first, int rows, Val to) {
  KirBuilder *k = m->k;
  Gen *gen = m->a.gen;
  int padded = (int)round_up(operand->columns, MMA_K), vectors = padded / VECTOR_HALVES;
  HeadMatrix head = attention_head_matrix(&m->a, operand);
  for (int done = 0; done < rows * vectors; done += m->threads) {
    Val item = k_plus(k, k_thread(k), done % vectors), vector = k_modulo(k, item, vectors);
    Val row = k_plus(k, k_over(k, item, vectors), done / vectors), source_row = k_add(k, first, row);
    bool is_partial = done + m->threads > rows * vectors;
    if (is_partial && !gen->target->has_cp_async) async_copies_commit(&m->copies);
    if (is_partial) k_if(k, k_with(k, KIR_LT, row, rows));
    KirAddress from = head_matrix_element(&head, source_row, k_times(k, vector, VECTOR_HALVES));
    Val inside = gen_below(gen, source_row, operand->rows, m->a.may_pass_last_key ? 0 : rows);
    if (operand->columns < padded)
      inside = k_both(k, inside, k_with(k, KIR_LT, vector, operand->columns / VECTOR_HALVES));
    async_copy(&m->copies, k_add(k, to, smem_byte(k, row, padded, vector)), from, inside);
    if (!gen->target->has_cp_async && (is_partial || m->copies.held.count >= MAX_HELD_COPIES))
      async_copies_commit(&m->copies);
    if (is_partial) k_end(k);
  }
}

static Val stage_byte(const MmaAttention *m, Val iteration) {
  return k_times(m->k, k_modulo(m->k, iteration, m->config.stages), m->config.stage_bytes);
}

// Where V starts within a stage.
static int v_offset(const MmaAttention *m) { return m->a.block_n * attention_pitch(m->a.head_dim); }

static Val block_start(const MmaAttention *m, Val iteration) {
  return attention_block_start(&m->a, k_add(m->k, k_mul(m->k, iteration, m->active_splits), m->split));
}

static void copy_key_block(MmaAttention *m, Val iteration) {
  Val first = block_start(m, iteration), stage = stage_byte(m, iteration);
  copy_rows(m, &m->a.key, first, m->a.block_n, stage);
  copy_rows(m, &m->a.value, first, m->a.block_n, k_plus(m->k, stage, v_offset(m)));
}

// ---- The two products. Each ldmatrix.x4 reads 16 rows of 16 elements, and a lane addresses 8 elements of one row.

static Val load_q_fragment(const MmaAttention *m, int k_step, int m_step) {
  KirBuilder *k = m->k;
  LdmatrixLane lane = ldmatrix_lane(k, LDMATRIX_A, m->a.type, m->lane);
  Val row = k_add(k, k_times(k, m->warp_m, (int64_t)m->tile.rows * 8), lane.row);
  Val byte = smem_byte(k, row, m->a.head_dim, lane.vector);
  int offset = m->config.q_offset + m_step * MMA_M * attention_pitch(m->a.head_dim) + k_step * MMA_K_BYTES;
  return ldmatrix_x4(k, k_plus(k, byte, offset), false);
}

// S = Q K'. One ldmatrix of K yields the B operands of two MMAs.
static void multiply_qk(const MmaAttention *m, Val stage) {
  KirBuilder *k = m->k;
  const WarpTile *tile = &m->tile;
  int head_dim = m->a.head_dim;
  for (int i = 0; i < tile->rows * tile->keys / QUAD; i++) k_set(k, tile->s + i, k_real(k, KIR_F32, 0));
  LdmatrixLane lane = ldmatrix_lane(k, LDMATRIX_B_PAIR, m->a.type, m->lane);
  Val row = k_add(k, k_times(k, m->warp_n, tile->keys), lane.row);
  Val byte = k_add(k, stage, smem_byte(k, row, head_dim, lane.vector));
  for (int k_step = 0; k_step < head_dim / MMA_K; k_step++) {
    Val queries[MAX_SCORE_ROWS / 2];
    for (int i = 0; i < tile->rows / 2; i++)
      queries[i] = m->config.q_in_registers ? m->q_fragments[k_step][i] : load_q_fragment(m, k_step, i);
    for (int pair = 0; pair < tile->keys / 16; pair++) {
      Val keys = ldmatrix_x4(k, k_plus(k, byte, pair * 16 * attention_pitch(head_dim) + k_step * MMA_K_BYTES), false);
      for (int mma = 0; mma < tile->rows; mma++) {
        int m_step = mma / 2, half = mma % 2;
        Val q = queries[m_step], b = keys + half * 2;
        warp_mma(k, warp_tile_s(tile, 2 * m_step, (2 * pair + half) * PAIR), m->a.type, (Val[]){q, q + 1, q + 2, q + 3},
                 (Val[]){b, b + 1});
      }
    }
  }
}

// O += P V. V lies with its keys as rows, so ldmatrix transposes it.
static void multiply_pv(const MmaAttention *m, Val stage) {
  KirBuilder *k = m->k;
  const WarpTile *tile = &m->tile;
  int value_dim = m->a.value_dim;
  LdmatrixLane lane = ldmatrix_lane(k, LDMATRIX_B_PAIR_TRANSPOSED, m->a.type, m->lane);
  Val row = k_add(k, k_times(k, m->warp_n, tile->keys), lane.row);
  Val byte = k_plus(k, k_add(k, stage, smem_byte(k, row, value_dim, lane.vector)), v_offset(m));
  for (int k_step = 0; k_step < tile->keys / MMA_K; k_step++) {
    Val p[MAX_SCORE_ROWS / 2][4];
    for (int i = 0; i < tile->rows / 2; i++) warp_tile_pack_p(tile, i, k_step, p[i]);
    for (int pair = 0; pair < value_dim / 16; pair++) {
      Val values = ldmatrix_x4(k, k_plus(k, byte, k_step * MMA_K * attention_pitch(value_dim) + pair * 32), true);
      for (int mma = 0; mma < tile->rows; mma++) {
        int m_step = mma / 2, half = mma % 2;
        Val b = values + half * 2;
        warp_mma(k, warp_tile_o(tile, 2 * m_step, (2 * pair + half) * PAIR), m->a.type, p[m_step], (Val[]){b, b + 1});
      }
    }
  }
}

// Q and the first key block are already on their way. With one stage there is one block, and no loop.
static void main_loop(MmaAttention *m) {
  KirBuilder *k = m->k;
  const WarpTile *tile = &m->tile;
  bool has_loop = m->config.stages > 1;
  // Every split runs at least one iteration, if need be on keys that are all masked.
  Val later_blocks = k_sub(k, k_plus(k, attention_block_count(&m->a), -1), m->split);
  Val iterations = k_plus(k, k_binary(k, KIR_UDIV, k_with(k, KIR_MAX, later_blocks, 0), m->active_splits), 1);
  if (m->config.q_in_registers) {
    async_copies_wait(&m->copies, 0);
    for (int k_step = 0; k_step < m->a.head_dim / MMA_K; k_step++)
      for (int i = 0; i < tile->rows / 2; i++) m->q_fragments[k_step][i] = load_q_fragment(m, k_step, i);
  }
  Val iteration = has_loop ? k_for(k, k_int(k, 0), iterations, k_int(k, 1)) : k_int(k, 0);
  Val first_key = k_add(k, block_start(m, iteration), k_times(k, m->warp_n, tile->keys));
  warp_tile_preload_bias(tile, first_key);
  async_copies_wait(&m->copies, 0);
  if (has_loop) {
    k_if(k, k_binary(k, KIR_LT, k_plus(k, iteration, 1), iterations));
    copy_key_block(m, k_plus(k, iteration, 1));
    async_copies_commit(&m->copies);
    k_end(k);
  }
  Val rescales[MAX_SCORE_ROWS];
  multiply_qk(m, stage_byte(m, iteration));
  warp_tile_softmax(tile, first_key, rescales);
  if (has_loop) warp_tile_rescale(tile, rescales);
  multiply_pv(m, stage_byte(m, iteration));
  if (has_loop) k_end(k);
}

// ---- Merging KV splits, two of a thread's rows at a time

// The splits' partial results, in shared or global memory, as vectors of four floats. Each thread of a split has one
// vector for each fragment of O, and after those one of statistics: two maxima and two sums.
typedef struct Partials {
  KirAddress address;                        // of this thread's first vector
  int splits, split_stride, fragment_stride; // strides count vectors
} Partials;

static KirAddress partial_address(const MmaAttention *m, const Partials *partials, Val split, Val fragment) {
  KirBuilder *k = m->k;
  KirAddress address = partials->address;
  Val offset = k_add(k, k_times(k, split, partials->split_stride), k_times(k, fragment, partials->fragment_stride));
  address.index = k_add(k, address.index, offset);
  address.scale = VECTOR_BYTES;
  return address;
}

static ValVector load_partial(const MmaAttention *m, const Partials *partials, int split, Val fragment) {
  KirAddress address = partial_address(m, partials, k_int(m->k, split), fragment);
  Val words = (address.buffer == KIR_SHARED ? k_load : k_load_coherent)(m->k, address, VECTOR_BYTES, 0);
  ValVector partial = {{0}};
  for (int i = 0; i < 4; i++) partial.at[i] = element_unpack(m->k, DT_F32, words, i);
  return partial;
}

// The warps_n warps of a query divide the fragments of O among them. The merged result becomes this thread block's
// split in `onward`, or, where that is NULL, is normalised and stored.
static void merge(const MmaAttention *m, int first_row, const Partials *from, const Partials *onward) {
  KirBuilder *k = m->k;
  int fragments = m->a.value_dim / 8, warps_n = m->config.warps_n;
  RowStats splits[2][MAX_KV_SPLITS], stats[2];
  Val rescales[2][MAX_KV_SPLITS];
  for (int split = 0; split < from->splits; split++) {
    ValVector partial = load_partial(m, from, split, k_int(k, fragments));
    for (int row = 0; row < 2; row++) splits[row][split] = (RowStats){partial.at[row], partial.at[2 + row]};
  }
  for (int row = 0; row < 2; row++) stats[row] = softmax_merge(&m->a, splits[row], from->splits, rescales[row]);
  if (onward)
    elements_store(k, DT_F32, partial_address(m, onward, m->split, k_int(k, fragments)), 4,
                   (Val[]){stats[0].max, stats[1].max, stats[0].sum, stats[1].sum}, k_with(k, KIR_EQ, m->warp_n, 0));

  for (int first = 0; first < fragments; first += warps_n) {
    Val fragment = k_plus(k, m->warp_n, first), zero = k_real(k, KIR_F32, 0), outputs[] = {zero, zero, zero, zero};
    int mark = evaluator_mark(m->tile.epilogue);
    bool is_partial = first + warps_n > fragments;
    if (is_partial) k_if(k, k_with(k, KIR_LT, fragment, fragments));
    for (int split = 0; split < from->splits; split++) {
      ValVector partial = load_partial(m, from, split, fragment);
      for (int i = 0; i < 4; i++) outputs[i] = k_fma(k, partial.at[i], rescales[i / PAIR][split], outputs[i]);
    }
    if (onward) elements_store(k, DT_F32, partial_address(m, onward, m->split, fragment), 4, outputs, 0);
    for (int row = 0; row < 2 && !onward; row++)
      warp_tile_store_pair(&m->tile, first_row + row, fragment, row ? outputs + PAIR : outputs, stats[row].sum);
    if (is_partial) k_end(k);
    evaluator_forget(m->tile.epilogue, mark);
  }
}

static void store_warp_partials(const MmaAttention *m, int first_row, const Partials *to) {
  KirBuilder *k = m->k;
  const WarpTile *tile = &m->tile;
  int fragments = m->a.value_dim / 8;
  for (int fragment = 0; fragment <= fragments; fragment++) {
    Val values[4];
    for (int i = 0; i < 4; i++) {
      if (fragment < fragments)
        values[i] = k_get(k, warp_tile_o(tile, first_row + i / PAIR, PAIR * fragment + i % PAIR));
      else
        values[i] = i < 2 ? k_get(k, tile->row_max + first_row + i) : warp_tile_row_sum(tile, first_row + i - 2);
    }
    elements_store(k, DT_F32, partial_address(m, to, m->warp_n, k_int(k, fragment)), 4, values, 0);
  }
}

// Merges the warps of this thread block, and then, if several are active, the thread blocks of the tile.
static void merge_and_store(const MmaAttention *m, int first_row) {
  KirBuilder *k = m->k;
  Gen *gen = m->a.gen;
  int kv_splits = m->config.kv_splits, split_threads = m->config.warps_m * WARP_SIZE;
  Val thread = k_add(k, k_times(k, m->warp_m, WARP_SIZE), m->lane); // among the threads of one split
  Partials of_warps = {{KIR_SHARED, thread, 0, VECTOR_BYTES}, m->config.warps_n, split_threads, m->threads};
  k_do(k, KIR_BARRIER);
  store_warp_partials(m, first_row, &of_warps);
  k_do(k, KIR_BARRIER);

  bool decides_at_run_time = !k_is_const(k, m->active_splits, NULL);
  if (decides_at_run_time) k_if(k, k_with(k, KIR_EQ, m->active_splits, 1));
  if (decides_at_run_time || kv_splits == 1) merge(m, first_row, &of_warps, NULL);
  if (kv_splits == 1) return;

  if (decides_at_run_time) k_else(k);
  int tile_vectors = (m->a.value_dim / 8 + 1) * kv_splits * split_threads;
  gen_reserve_split_reduction(gen, attention_tiles(&m->a), (int64_t)tile_vectors * VECTOR_BYTES);
  KirAddress scratch = gen_launch_word(gen, LAUNCH_SCRATCH, k_add(k, k_times(k, k_group(k, 0), tile_vectors), thread));
  Partials of_blocks = {scratch, kv_splits, split_threads, kv_splits * split_threads};
  merge(m, first_row, &of_warps, &of_blocks);
  k_if(k, gen_arrives_last(gen, k_group(k, 0), kv_splits));
  merge(m, first_row, &of_blocks, NULL);
  k_end(k);
  if (decides_at_run_time) k_end(k);
}

// ---- The grid

// The number of heads whose tiles are interleaved: as many as keep their K and V in half of the L2 cache.
static int64_t interleaved_heads(const AttentionKernel *a) {
  Dim heads = a->desc->heads;
  if (!a->desc->rule.causal || !dim_is_const(heads)) return 1;
  int64_t head_bytes = MAX(dim_hint(a->desc->keys), 1) * (a->head_dim + a->value_dim) * 2;
  int64_t count = MAX(MIN(dim_hint(heads), a->gen->target->l2_bytes / 2 / head_bytes), 1);
  while (dim_hint(heads) % count) count--;
  return count;
}

// Under a causal mask the last queries see most keys, so their tiles start first (longest processing time first).
static void find_tile(AttentionKernel *a) {
  KirBuilder *k = a->k;
  int64_t interleaved = interleaved_heads(a);
  Dim tiles_per_head = attention_tiles_per_head(a);
  Dim extents[] = {a->desc->batch, dim_ceil_div(a->desc->heads, dim_const(interleaved)), tiles_per_head,
                   dim_const(interleaved)};
  Val at[4];
  gen_unflatten(a->gen, k_group(k, 0), 4, extents, at);
  a->batch = at[0];
  a->head = k_add(k, k_times(k, at[1], interleaved), at[3]);
  a->first_query = k_times(k, k_sub(k, gen_size(a->gen, dim_plus(tiles_per_head, -1)), at[2]), a->block_m);
}

static void begin_kernel(MmaAttention *m) {
  AttentionKernel *a = &m->a;
  const AttentionConfig *t = &m->config;
  int warps = t->warps_m * t->warps_n;
  a->block_m = t->warps_m * t->thread_rows * 8;
  a->block_n = t->warps_n * t->warp_keys;
  a->may_pass_last_key = t->kv_splits > 1 && dim_low(a->desc->keys) < (int64_t)t->kv_splits * a->block_n;
  m->threads = warps * WARP_SIZE;
  const char *name = arena_printf(a->gen->arena, "attention_mma_%dx%d_w%d", a->block_m, a->block_n, warps);
  m->k = attention_begin(a, name, m->threads, PAIR);
  k_shared(m->k, t->shared_bytes, VECTOR_BYTES);
  m->tile = warp_tile_declare(a, t->thread_rows, t->warp_keys);
  gen_grid(a->gen, attention_tiles(a), dim_const(t->kv_splits), dim_const(1));
}

static void find_split(MmaAttention *m) {
  KirBuilder *k = m->k;
  int kv_splits = m->config.kv_splits;
  Val keys = gen_size(m->a.gen, m->a.desc->keys);
  Val is_long = k_binary(k, KIR_LT, k_int(k, (int64_t)(MIN_SPLIT_KV_BLOCKS - 1) * m->a.block_n), keys);
  m->split = kv_splits > 1 ? k_group(k, 1) : k_int(k, 0);
  m->active_splits = kv_splits > 1 ? k_select(k, is_long, k_int(k, kv_splits), k_int(k, 1)) : k_int(k, 1);
}

static void generate(const AttentionKernel *kernel) {
  Gen *gen = kernel->gen;
  MmaAttention m = {.a = *kernel, .copies = {.gen = gen}};
  m.config = attention_config_choose(&m.a);
  begin_kernel(&m);
  KirBuilder *k = m.k;
  find_split(&m);
  find_tile(&m.a);
  Val warp = k_over(k, k_thread(k), WARP_SIZE);
  m.lane = k_modulo(k, k_thread(k), WARP_SIZE);
  m.warp_m = k_over(k, warp, m.config.warps_n);
  m.warp_n = k_modulo(k, warp, m.config.warps_n);
  warp_tile_start(&m.tile, k_add(k, m.a.first_query, k_times(k, m.warp_m, (int64_t)m.tile.rows * 8)));

  bool may_be_inactive = !k_is_const(k, m.active_splits, NULL);
  if (may_be_inactive) k_if(k, k_binary(k, KIR_LT, m.split, m.active_splits));
  gen_await_inputs(gen);
  copy_key_block(&m, k_int(k, 0));
  copy_rows(&m, &m.a.query, m.a.first_query, m.a.block_m, k_int(k, m.config.q_offset));
  async_copies_commit(&m.copies);
  main_loop(&m);
  if (m.config.warps_n == 1)
    warp_tile_store(&m.tile);
  else
    for (int row = 0; row < m.tile.rows; row += 2) merge_and_store(&m, row);
  if (!may_be_inactive) return;
  gen_report_clock(gen);
  k_end(k);
}

const AttentionGenerator ATTENTION_MMA_SYNC = {.generate = generate};
