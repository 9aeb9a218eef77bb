// FlashAttention-2 on mma.sync, with split-KV (Flash-Decoding) where the queries are too few to fill the card.
//
// The warps of a thread block form a warps_m x warps_n grid over the tile's queries and the keys of a block. K and V
// pass through two or three stages in shared memory, by cp.async where the card has it, or by TMA (tma_loader.h):
//
//   shared memory   | stage 0: K, V | stage 1: K, V | Q |     if Q stays in registers, it passes through stage 1
//   iteration i     wait for block i; start to copy block i + 1; S = Q K'; softmax; rescale O; O += P V
//
// Without cp.async the next block waits in registers, so where two stages do not fit, one and a second barrier serve.
//
// Over many blocks a warp first tries the optimistic softmax of warp_tile.h, which needs no rescaling. A bias that lies
// in memory as a matrix comes with K and V: each thread copies its own values, and reads them back.
//
// A pipelined loop gives the tensor cores work during that softmax: P V of the block before. A stage then holds the K
// of one block and the V of the one before it.
//
// Float32 operands are multiplied as tf32, in three passes (3xTF32) unless the precision allows one.
//
// Warps that split the keys each run a softmax of their own, and merge through shared memory at the end. Thread blocks
// that split the keys take every kv_splits-th key block, and the last to finish merges them through global memory.
#include "kernels/attention/tma_loader.h"
#include "kernels/attention/warp_tile.h"
#include "kernels/cost/attention.h"
#include "kernels/gemm/epilogue/accumulators.h"
#include "kernels/primitives/fragments.h"
#include "kernels/primitives/split_float.h"

enum { MMA_M = 16, MMA_K = 16, MMA_N = 8, TF32_MMA_K = 8, MMA_K_BYTES = 32, PV_FRAGMENTS = 2 };

typedef struct MmaAttention {
  AttentionKernel a;
  AttentionConfig config;
  KirBuilder *k;
  WarpTile tile;
  int threads;
  AsyncCopies copies;
  KvLoader loader; // if config.uses_tma
  Val lane, warp_m, warp_n;
  Matrix bias;              // if a.staged_bias
  Var p;                    // in halves, as operands of the second product
  Val split, active_splits; // only one split is active while the keys are too few to pay for a merge
  Val q_fragments[MAX_REGISTER_HEAD_DIM / MMA_K][MAX_SCORE_ROWS / 2]; // if Q stays in registers
} MmaAttention;

// ---- Global to shared memory

static Val smem_byte(KirBuilder *k, Val row, const AttentionOperand *operand, Val vector) {
  return k_add(k, k_times(k, row, attention_pitch(operand)), k_times(k, vector, VECTOR_BYTES));
}

// The key of a block that lies in row `first + offset` of its stage.
static Val key_of_row(const MmaAttention *m, Val first, int offset) {
  int block = offset / (QUAD * m->tile.run) * QUAD * m->tile.run;
  return k_plus(m->k, permuted_column(m->k, k_plus(m->k, first, offset - block), m->tile.run), block);
}

// Rows past the operand's last become zeros, and so do the columns that round it up to whole MMAs.
static void copy_rows(MmaAttention *m, const AttentionOperand *operand, Val first, int rows, Val to, Val is_wanted) {
  KirBuilder *k = m->k;
  int padded = (int)round_up(operand->columns, HEAD_DIM_MULTIPLE),
      per_vector = VECTOR_BYTES / dtype_size(operand->type);
  int vectors = padded / per_vector;
  bool may_pass_last = !dim_proves_multiple(operand->rows, rows) || (m->a.may_pass_last_key && operand != &m->a.query);
  HeadMatrix head = attention_head_matrix(&m->a, operand);
  for (int done = 0; done < rows * vectors; done += m->threads) {
    Val item = k_plus(k, k_thread(k), done % vectors), vector = k_modulo(k, item, vectors);
    Val row = k_plus(k, k_over(k, item, vectors), done / vectors),
        source_row =
            k_add(k, first, operand == &m->a.query ? row : key_of_row(m, k_over(k, item, vectors), done / vectors));
    bool is_partial = done + m->threads > rows * vectors;
    KirAddress from = head_matrix_element(&head, source_row, k_times(k, vector, per_vector));
    Val inside = may_pass_last ? k_binary(k, KIR_LT, source_row, attention_row_count(&m->a, operand)) : 0;
    if (operand->columns < padded) inside = k_both(k, inside, k_with(k, KIR_LT, vector, operand->columns / per_vector));
    async_copy_if(&m->copies, is_partial ? k_with(k, KIR_LT, row, rows) : 0,
                  k_add(k, to, smem_byte(k, row, operand, vector)), from, k_both(k, inside, is_wanted));
    if (m->copies.held.count >= MAX_HELD_COPIES) async_copies_commit(&m->copies);
  }
}

static Val stage_byte(const MmaAttention *m, Val iteration) {
  return k_times(m->k, k_modulo(m->k, iteration, m->config.stages - m->config.shares_stage), m->config.stage_bytes);
}

// Where V starts within a stage.
static int v_offset(const MmaAttention *m) { return m->a.block_n * attention_pitch(&m->a.key); }

static Val block_of(const MmaAttention *m, Val iteration) {
  return k_add(m->k, k_mul(m->k, iteration, m->active_splits), m->split);
}

static Val block_start(const MmaAttention *m, Val iteration) {
  return attention_block_start(&m->a, block_of(m, iteration));
}

// Where a thread's value of the bias lies. Each thread has a vector in each line, after K and V.
static Val bias_byte(const MmaAttention *m, Val stage, int value) {
  int line = value * dtype_size(m->bias.buffer->type) / VECTOR_BYTES;
  int first = m->config.stage_bytes - m->config.bias_bytes + line * m->threads * VECTOR_BYTES;
  return k_plus(m->k, k_add(m->k, stage, k_times(m->k, k_thread(m->k), VECTOR_BYTES)), first);
}

static void copy_bias(MmaAttention *m, Val block, Val stage) {
  KirBuilder *k = m->k;
  const WarpTile *tile = &m->tile;
  int columns = tile->keys / QUAD, per_vector = VECTOR_BYTES / dtype_size(m->bias.buffer->type);
  Val first_key = k_add(k, block, k_times(k, m->warp_n, tile->keys)),
      start = attention_head_offset(&m->a, m->bias.offset);
  for (int value = 0; value < tile->rows * columns; value += per_vector) {
    Val query = k_plus(k, tile->thread_query, (int64_t)value / columns * 8),
        key = warp_tile_key(tile, first_key, value % columns);
    Val inside = k_both(k, gen_below(m->a.gen, query, m->a.query.rows, m->a.block_m),
                        gen_below(m->a.gen, key, m->a.desc->keys, m->a.may_pass_last_key ? 0 : m->a.block_n));
    Val index = k_add(k, k_add(k, start, k_mul(k, query, gen_size(m->a.gen, m->bias.row_stride))), key);
    async_copy(&m->copies, bias_byte(m, stage, value), gen_element(m->a.gen, m->bias.buffer, index), inside);
  }
}

// The thread's values of a staged bias, row after row, or NULL.
static const Val *read_bias(const MmaAttention *m, Val stage) {
  if (!m->a.staged_bias) return NULL;
  DType type = m->bias.buffer->type;
  int count = m->tile.rows * m->tile.keys / QUAD, per_vector = VECTOR_BYTES / dtype_size(type);
  Val *values = NEW(m->a.gen->arena, Val, count);
  for (int first = 0; first < count; first += per_vector) {
    Val words = elements_load(m->k, type, k_shared_at(bias_byte(m, stage, first)), per_vector, 0);
    for (int i = 0; i < per_vector; i++) values[first + i] = element_unpack(m->k, type, words, i);
  }
  return values;
}

static void copy_values(MmaAttention *m, Val first, Val stage, Val is_wanted) {
  copy_rows(m, &m->a.value, first, m->a.block_n, k_plus(m->k, stage, v_offset(m)), is_wanted);
}

static void copy_key_block(MmaAttention *m, Val iteration, Val is_wanted) {
  Val first = block_start(m, iteration), stage = stage_byte(m, iteration);
  if (m->config.uses_tma) {
    kv_loader_start(&m->loader, iteration, block_of(m, iteration), stage);
    return;
  }
  copy_rows(m, &m->a.key, first, m->a.block_n, stage, is_wanted);
  if (!m->config.is_pipelined) copy_values(m, first, stage, is_wanted);
  if (m->a.staged_bias) copy_bias(m, first, stage);
}

// Fills the stage of a later iteration. A group of cp.async is closed even if it is empty, since the waits count them.
static void copy_ahead(MmaAttention *m, Val iteration, Val iterations) {
  KirBuilder *k = m->k;
  bool counts_groups = m->config.stages > 2 || m->config.is_pipelined;
  k_if(k, k_binary(k, KIR_LT, iteration, iterations));
  copy_key_block(m, iteration, 0);
  if (!counts_groups && !m->config.uses_tma) async_copies_commit(&m->copies);
  k_end(k);
  if (m->config.is_pipelined) {
    k_if(k, k_binary(k, KIR_LE, iteration, iterations));
    copy_values(m, block_start(m, k_plus(k, iteration, -1)), stage_byte(m, iteration), 0);
    k_end(k);
  }
  if (counts_groups) async_copies_commit(&m->copies);
}

// ---- The two products. Each ldmatrix.x4 reads 16 rows of 32 bytes, and a lane addresses 16 bytes of one row.

// The registers of a fragment. Where the product is split, `low` has what tf32 loses of `high`.
typedef struct Fragment {
  Val high[4], low[4];
} Fragment;

static Fragment fragment_of(const MmaAttention *m, const AttentionOperand *operand, const Val *words, int count) {
  KirBuilder *k = m->k;
  Fragment fragment = {0};
  for (int i = 0; i < count; i++) {
    SplitFloat parts = {.high = round_for_tf32(k, operand->type, words[i])};
    if (attention_splits(&m->a, operand)) parts = split_float(k, words[i]);
    fragment.high[i] = parts.high;
    fragment.low[i] = parts.correction;
  }
  return fragment;
}

// Tensor cores truncate each sum, so the small terms of a split product have accumulators of their own.
static void multiply(const MmaAttention *m, DType type, Var sums, Var small_sums, const Fragment *a, const Fragment *b,
                     int first) {
  if (a->low[0]) warp_mma(m->k, small_sums, type, a->low, b->high + first);
  warp_mma(m->k, sums, type, a->high, b->high + first);
  if (a->low[0]) warp_mma(m->k, small_sums, type, a->high, b->low + first);
}

static Var zeroed_variables(KirBuilder *k, int count) {
  Var first = k_variables(k, KIR_F32, count);
  for (int i = 0; i < count; i++) k_set(k, first + i, k_real(k, KIR_F32, 0));
  return first;
}

static int qk_steps(const MmaAttention *m) { return m->a.head_dim * dtype_size(m->a.key.type) / MMA_K_BYTES; }

static Val load_q_fragment(const MmaAttention *m, int k_step, int m_step) {
  KirBuilder *k = m->k;
  Val byte = k_times(k, m->warp_m, (int64_t)m->tile.rows * 8 * attention_pitch(&m->a.query));
  int offset = m->config.q_offset + m_step * MMA_M * attention_pitch(&m->a.query) + k_step * MMA_K_BYTES;
  return ldmatrix_tile(k, LDMATRIX_A, m->a.query.type, k_plus(k, byte, offset), attention_pitch(&m->a.query));
}

// S = Q K'. One ldmatrix of K yields the B operands of two MMAs.
static void multiply_qk(const MmaAttention *m, Val stage) {
  KirBuilder *k = m->k;
  const WarpTile *tile = &m->tile;
  const AttentionOperand *key = &m->a.key;
  int scores = tile->rows * tile->keys / QUAD;
  for (int i = 0; i < scores; i++) k_set(k, tile->s + i, k_real(k, KIR_F32, 0));
  Var small = attention_splits(&m->a, key) ? zeroed_variables(k, scores) : 0;
  int pitch = attention_pitch(key);
  Val byte = k_add(k, stage, k_times(k, m->warp_n, (int64_t)tile->keys * pitch));
  // With Q in registers, 16 keys are finished at a time, so that their powers are taken beside the MMAs of the next.
  int pairs = tile->keys / 16, together = m->config.q_in_registers && m->config.is_optimistic ? 1 : pairs;
  for (int step = 0; step < qk_steps(m) * pairs / together; step++) {
    int k_step = step % qk_steps(m), first = step / qk_steps(m) * together;
    Fragment queries[MAX_SCORE_ROWS / 2];
    for (int i = 0; i < tile->rows / 2; i++) {
      Val q = m->config.q_in_registers ? m->q_fragments[k_step][i] : load_q_fragment(m, k_step, i);
      queries[i] = fragment_of(m, key, (Val[]){q, q + 1, q + 2, q + 3}, 4);
    }
    for (int pair = first; pair < first + together; pair++) {
      Val b = ldmatrix_tile(k, LDMATRIX_B_PAIR, key->type, k_plus(k, byte, pair * 16 * pitch + k_step * MMA_K_BYTES),
                            pitch);
      Fragment keys = fragment_of(m, key, (Val[]){b, b + 1, b + 2, b + 3}, 4);
      for (int mma = 0; mma < tile->rows; mma++) {
        int m_step = mma / 2, half = mma % 2;
        Var sums = warp_tile_s(tile, 2 * m_step, (2 * pair + half) * PAIR);
        multiply(m, key->type, sums, small + sums - tile->s, &queries[m_step], &keys, half * 2);
      }
    }
  }
  if (attention_splits(&m->a, key)) split_add_partial(k, tile->s, small, scores);
}

// P for 16 queries and 8 keys. The MMA's k = q and q + 4 stand for the keys 2q and 2q + 1 that lane q of a quad holds.
static Fragment tf32_p_fragment(const MmaAttention *m, int m_step, int k_step) {
  Val words[4];
  for (int i = 0; i < 4; i++) {
    Val p = k_get(m->k, warp_tile_s(&m->tile, 2 * m_step + i % 2, k_step * PAIR + i / 2));
    words[i] = k_convert(m->k, KIR_BITCAST, KIR_I32, p);
  }
  return fragment_of(m, &m->a.value, words, 4);
}

// V for those 8 keys and 8 columns. ldmatrix cannot transpose words, but the padded pitch spreads them over the banks.
static Fragment tf32_v_fragment(const MmaAttention *m, Val stage, int k_step, int fragment) {
  KirBuilder *k = m->k;
  int pitch = attention_pitch(&m->a.value);
  Val row = k_add(k, k_times(k, m->warp_n, m->tile.keys), k_times(k, m->tile.quad_lane, PAIR)), words[PAIR];
  Val byte = k_add(k, stage, k_add(k, k_times(k, row, pitch), k_times(k, k_over(k, m->lane, QUAD), 4)));
  for (int i = 0; i < PAIR; i++) {
    int offset = v_offset(m) + (k_step * TF32_MMA_K + i) * pitch + fragment * MMA_N * 4;
    words[i] = k_load(k, k_shared_at(k_plus(k, byte, offset)), 4, 0);
  }
  return fragment_of(m, &m->a.value, words, PAIR);
}

// O = O * rescale + P V in float32. Each block is summed from zero and added outside the tensor cores, where the sum is
// rounded, so that their truncation does not grow with the number of keys.
static void multiply_pv_tf32(const MmaAttention *m, Val stage, const Val *rescales) {
  KirBuilder *k = m->k;
  const WarpTile *tile = &m->tile;
  int m_steps = tile->rows / 2, k_steps = tile->keys / TF32_MMA_K, count = PV_FRAGMENTS * m_steps * 4;
  Fragment p[MAX_SCORE_COLUMNS / PAIR][MAX_SCORE_ROWS / 2];
  for (int i = 0; i < k_steps * m_steps; i++)
    p[i / m_steps][i % m_steps] = tf32_p_fragment(m, i % m_steps, i / m_steps);
  for (int first = 0; first < m->a.value_dim / MMA_N; first += PV_FRAGMENTS) {
    Var sums = zeroed_variables(k, 2 * count), small = sums + count;
    for (int i = 0; i < k_steps * PV_FRAGMENTS; i++) {
      int k_step = i / PV_FRAGMENTS, fragment = i % PV_FRAGMENTS;
      Fragment v = tf32_v_fragment(m, stage, k_step, first + fragment);
      for (int m_step = 0, at = fragment * m_steps * 4; m_step < m_steps; m_step++, at += 4)
        multiply(m, DT_F32, sums + at, small + at, &p[k_step][m_step], &v, 0);
    }
    for (int i = 0; i < count; i++) {
      int row = i / PAIR % tile->rows;
      Var output = warp_tile_o(tile, row, (first + i / (m_steps * 4)) * PAIR + i % PAIR);
      Val sum = k_get(k, sums + i);
      if (attention_splits(&m->a, &m->a.value)) sum = k_add(k, sum, k_get(k, small + i));
      k_set(k, output, k_fma(k, k_get(k, output), rescales[row], sum));
    }
  }
}

static Var p_words(const MmaAttention *m, int k_step, int m_step) {
  return m->p + (k_step * m->tile.rows / 2 + m_step) * 4;
}

static void pack_p(const MmaAttention *m) {
  for (int k_step = 0; k_step < m->tile.keys / MMA_K; k_step++) {
    for (int m_step = 0; m_step < m->tile.rows / 2; m_step++) {
      Val words[4];
      warp_tile_pack_p(&m->tile, m_step, k_step, words);
      for (int i = 0; i < 4; i++) k_set(m->k, p_words(m, k_step, m_step) + i, words[i]);
    }
  }
}

// O += P V in halves. V lies with its keys as rows, so ldmatrix transposes it.
static void multiply_pv(const MmaAttention *m, Val stage) {
  KirBuilder *k = m->k;
  const WarpTile *tile = &m->tile;
  int value_dim = m->a.value_dim, pitch = attention_pitch(&m->a.value);
  Val byte = k_plus(k, k_add(k, stage, k_times(k, m->warp_n, (int64_t)tile->keys * pitch)), v_offset(m));
  for (int k_step = 0; k_step < tile->keys / MMA_K; k_step++) {
    Val p[MAX_SCORE_ROWS / 2][4];
    for (int i = 0; i < 2 * tile->rows; i++) p[i / 4][i % 4] = k_get(k, p_words(m, k_step, i / 4) + i % 4);
    for (int pair = 0; pair < value_dim / 16; pair++) {
      Val values = ldmatrix_tile(k, LDMATRIX_B_PAIR_TRANSPOSED, m->a.value.type,
                                 k_plus(k, byte, k_step * MMA_K * pitch + pair * 32), pitch);
      for (int mma = 0; mma < tile->rows; mma++) {
        int m_step = mma / 2, half = mma % 2;
        Val b = values + half * 2;
        warp_mma(k, warp_tile_o(tile, 2 * m_step, (2 * pair + half) * PAIR), m->a.value.type, p[m_step],
                 (Val[]){b, b + 1});
      }
    }
  }
}

// Opens a branch for the full softmax, which a warp skips if the optimistic one has given it P.
static void try_optimistic_softmax(const MmaAttention *m, Var needs_full, Val first_key, Val iteration) {
  KirBuilder *k = m->k;
  Val stage = stage_byte(m, iteration);
  Val is_unsettled = k_get(k, needs_full), is_special = warp_tile_needs_full_softmax(&m->tile, first_key);
  if (is_special) k_set(k, needs_full, k_binary(k, KIR_OR, is_unsettled, is_special));
  k_if(k, k_unary(k, KIR_NOT, k_get(k, needs_full)));
  multiply_qk(m, stage);
  if (m->config.is_pipelined) multiply_pv(m, stage);
  k_set(k, needs_full, warp_tile_try_softmax(&m->tile, first_key, read_bias(m, stage)));
  pack_p(m);
  if (m->config.is_pipelined) {
    k_else(k);
    k_if(k, k_with(k, KIR_NE, iteration, 0));
    multiply_pv(m, stage);
    k_end(k);
  }
  k_end(k);
  k_if(k, k_get(k, needs_full));
}

static bool has_q_in_only_stage(const MmaAttention *m) { return m->config.shares_stage && m->config.q_in_registers; }

// Q and the first key block are already on their way. With one stage there is one block, and no loop.
static void main_loop(MmaAttention *m) {
  KirBuilder *k = m->k;
  const WarpTile *tile = &m->tile;
  bool has_loop = m->config.stages > 1, uses_tma = m->config.uses_tma;
  // Every split runs at least one iteration, if need be on keys that are all masked.
  Val later_blocks = k_sub(k, k_plus(k, m->a.key_blocks, -1), m->split);
  Val iterations = k_plus(k, k_binary(k, KIR_UDIV, k_with(k, KIR_MAX, later_blocks, 0), m->active_splits), 1);
  int ahead = MAX(m->config.stages - 1, 1);
  for (int i = 1; i < ahead; i++) copy_ahead(m, k_int(k, i), iterations);
  if (m->config.q_in_registers) {
    async_copies_wait(&m->copies, ahead - 1);
    for (int k_step = 0; k_step < qk_steps(m); k_step++)
      for (int i = 0; i < tile->rows / 2; i++) m->q_fragments[k_step][i] = load_q_fragment(m, k_step, i);
  }
  if (has_q_in_only_stage(m)) {
    k_do(k, KIR_BARRIER);
    async_copies_commit(&m->copies);
  }
  Var needs_full = k_variables(k, KIR_BOOL, 1);
  k_set(k, needs_full, k_integer(k, KIR_BOOL, true));
  m->p = k_variables(k, KIR_I32, tile->rows * tile->keys / QUAD / PAIR);
  Val iteration = has_loop ? k_for(k, k_int(k, 0), iterations, k_int(k, 1)) : k_int(k, 0);
  Val first_key = k_add(k, block_start(m, iteration), k_times(k, m->warp_n, tile->keys));
  if (uses_tma) k_do(k, KIR_ASYNC_FENCE); // TMA is about to overwrite Q, or the block before
  warp_tile_preload_bias(tile, first_key);
  async_copies_wait(&m->copies, ahead - 1);
  // Copies through registers are stored after the products, which hide their latency. The last is never used.
  bool holds_copies = has_loop && attention_holds_block(m->a.gen->target, &m->config);
  if (holds_copies) {
    copy_key_block(m, k_plus(k, iteration, 1), k_binary(k, KIR_LT, k_plus(k, iteration, 1), iterations));
  } else if (has_loop) {
    copy_ahead(m, k_plus(k, iteration, ahead), iterations);
  }
  if (uses_tma) mbarrier_wait(&m->loader.full, iteration);
  Val rescales[MAX_SCORE_ROWS];
  if (m->config.is_optimistic) try_optimistic_softmax(m, needs_full, first_key, iteration);
  multiply_qk(m, stage_byte(m, iteration));
  warp_tile_score(tile, first_key, read_bias(m, stage_byte(m, iteration)));
  warp_tile_softmax(tile, first_key, rescales);
  if (m->a.value.type == DT_F32) {
    multiply_pv_tf32(m, stage_byte(m, iteration), rescales);
  } else {
    if (has_loop) warp_tile_rescale(tile, rescales);
    pack_p(m);
    if (m->config.is_optimistic) k_set(k, needs_full, warp_tile_is_unsettled(tile, rescales));
    if (m->config.is_optimistic) k_end(k);
    if (!m->config.is_pipelined) multiply_pv(m, stage_byte(m, iteration));
  }
  if (m->config.shares_stage) k_do(k, KIR_BARRIER);
  if (holds_copies) async_copies_commit(&m->copies);
  if (has_loop) k_end(k);
  if (!m->config.is_pipelined) return;
  async_copies_wait(&m->copies, 0);
  multiply_pv(m, stage_byte(m, iterations));
}

// ---- Merging KV splits, two of a thread's rows at a time

// A diagonal can leave so few key blocks that this is known while compiling, although the keys are many.
static bool may_have_idle_splits(const MmaAttention *m) {
  int64_t active = 0;
  return !k_is_const(m->k, m->active_splits, &active) || active < m->config.kv_splits;
}

// Merges the warps of this thread block, and then, if several are active, the thread blocks of the tile.
static void merge_and_store(const MmaAttention *m, int first_row) {
  KirBuilder *k = m->k;
  Gen *gen = m->a.gen;
  int kv_splits = m->config.kv_splits, split_threads = m->config.warps_m * WARP_SIZE;
  Val thread = k_add(k, k_times(k, m->warp_m, WARP_SIZE), m->lane); // among the threads of one split
  Partials of_warps = {{KIR_SHARED, thread, 0, VECTOR_BYTES}, m->config.warps_n, split_threads, m->threads, m->warp_n};
  k_do(k, KIR_BARRIER);
  warp_merge_write(&m->tile, first_row, &of_warps);
  k_do(k, KIR_BARRIER);

  bool decides_at_run_time = may_have_idle_splits(m);
  if (decides_at_run_time) k_if(k, k_with(k, KIR_EQ, m->active_splits, 1));
  if (decides_at_run_time || kv_splits == 1)
    warp_merge(&m->tile, first_row, m->warp_n, m->config.warps_n, &of_warps, NULL);
  if (kv_splits == 1) return;

  if (decides_at_run_time) k_else(k);
  int tile_vectors = partial_vectors(&m->tile) * kv_splits * split_threads;
  gen_reserve_split_reduction(gen, attention_tiles(&m->a), (int64_t)tile_vectors * VECTOR_BYTES);
  KirAddress scratch = gen_launch_word(gen, LAUNCH_SCRATCH, k_add(k, k_times(k, k_group(k, 0), tile_vectors), thread));
  Partials of_blocks = {scratch, kv_splits, split_threads, kv_splits * split_threads, m->split};
  warp_merge(&m->tile, first_row, m->warp_n, m->config.warps_n, &of_warps, &of_blocks);
  k_if(k, gen_arrives_last(gen, k_group(k, 0), kv_splits));
  warp_merge(&m->tile, first_row, m->warp_n, m->config.warps_n, &of_blocks, NULL);
  k_end(k);
  if (decides_at_run_time) k_end(k);
}

// ---- The grid

// The number of heads whose tiles are interleaved: as many as keep their K and V in half of the L2 cache.
static int64_t interleaved_heads(const AttentionKernel *a) {
  Dim heads = a->desc->heads;
  if (!attention_is_triangular(a) || !dim_is_const(heads)) return 1;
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
  a->may_pass_last_key |= t->kv_splits > 1 && dim_low(a->desc->keys) < (int64_t)t->kv_splits * a->block_n;
  // Where rescaling outweighs its branch.
  a->may_be_lazy = t->stages > 1 && !t->is_optimistic && a->value_dim >= 8 * t->warp_keys;
  a->has_ragged_bias = true;
  if (t->bias_bytes) a->staged_bias = attention_bias_matrix(a, &m->bias);
  a->ends_blocks_at_end = t->uses_tma && a->desc->functions[ATTENTION_INPUT_KEY_END];
  m->threads = warps * WARP_SIZE;
  const char *name = arena_printf(a->gen->arena, "attention_%smma_%dx%d_w%d%s%s", t->uses_tma ? "tma_" : "", a->block_m,
                                  a->block_n, warps, t->stages > 2 ? "_s3" : "", t->is_pipelined ? "_pipelined" : "");
  // A thread reads its bias in longer runs where the copies can reorder the keys.
  m->k = attention_begin(a, name, m->threads, t->uses_tma ? PAIR : MIN(t->warp_keys / QUAD, MAX_VECTOR_WIDTH));
  k_shared(m->k, t->shared_bytes, VECTOR_BYTES);
  if (t->uses_tma) m->loader = kv_loader_create(a, t->stages);
  m->tile = warp_tile_declare(a, t->thread_rows, t->warp_keys);
  m->tile.run = MAX(a->bias_width, PAIR);
  gen_grid(a->gen, attention_tiles(a), dim_const(t->kv_splits), dim_const(1));
}

static void find_split(MmaAttention *m) {
  KirBuilder *k = m->k;
  int kv_splits = m->config.kv_splits;
  Val is_long = k_binary(k, KIR_LE, k_int(k, MIN_SPLIT_KV_BLOCKS), m->a.key_blocks);
  m->split = kv_splits > 1 ? k_group(k, 1) : k_int(k, 0);
  m->active_splits = kv_splits > 1 ? k_select(k, is_long, k_int(k, kv_splits), k_int(k, 1)) : k_int(k, 1);
}

static void generate(const AttentionKernel *kernel) {
  Gen *gen = kernel->gen;
  MmaAttention m = {.a = *kernel, .copies = {.gen = gen}};
  m.config = attention_config_choose(&m.a);
  begin_kernel(&m);
  KirBuilder *k = m.k;
  find_tile(&m.a);
  bool awaits_first = attention_keys_depend_on_data(&m.a);
  if (awaits_first) gen_await_inputs(gen);
  attention_find_keys(&m.a);
  find_split(&m);
  Val warp = k_over(k, k_thread(k), WARP_SIZE);
  m.lane = k_modulo(k, k_thread(k), WARP_SIZE);
  m.warp_m = k_over(k, warp, m.config.warps_n);
  m.warp_n = k_modulo(k, warp, m.config.warps_n);
  warp_tile_start(&m.tile, k_add(k, m.a.first_query, k_times(k, m.warp_m, (int64_t)m.tile.rows * 8)));

  bool may_be_inactive = may_have_idle_splits(&m);
  if (may_be_inactive) k_if(k, k_binary(k, KIR_LT, m.split, m.active_splits));
  if (!awaits_first) gen_await_inputs(gen);
  copy_key_block(&m, k_int(k, 0), 0);
  AsyncCopies first_block = m.copies;
  if (has_q_in_only_stage(&m)) m.copies = (AsyncCopies){.gen = gen};
  copy_rows(&m, &m.a.query, m.a.first_query, m.a.block_m, k_int(k, m.config.q_offset), 0);
  async_copies_commit(&m.copies);
  if (has_q_in_only_stage(&m)) m.copies = first_block;
  main_loop(&m);
  if (m.config.warps_n == 1)
    warp_tile_store(&m.tile);
  else
    for (int row = 0; row < m.tile.rows; row += 2) merge_and_store(&m, row);
  if (!may_be_inactive) return;
  gen_report_clock(gen);
  k_end(k);
}

static bool accepts(const AttentionKernel *a) {
  const Target *target = a->gen->target;
  return !target->is_portable || (target->has_fragments && a->key.type == DT_F16 && a->value.type == DT_F16);
}

const AttentionGenerator ATTENTION_MMA_SYNC = {.accepts = accepts, .generate = generate};
