// FlashAttention-2 on the subgroup matrices of VK_KHR_cooperative_matrix. Their layout is opaque, so the softmax cannot
// run on the accumulators. S goes through shared memory to the threads that share each row, and comes back as P, with
// a matrix that repeats each row's rescale factor:
//
//   S = Q K'  ->  shared S  ->  softmax in threads  ->  shared P and rescales  ->  O = O * rescales + P V
//
//   shared memory   | V | K, then P and rescales | Q, then S |      O takes it all over at the end
//
// Q stays in registers, and the next K and V wait there while a block is in hand. Where the driver says that this
// spills, key blocks shrink, and Q stays in shared memory if there is room.
#include "kernels/attention/split_kv.h"
#include "kernels/primitives/coopmat.h"
#include "kernels/primitives/fragments.h"

enum { VECTOR_HALVES = 8, MAX_BLOCK_N = 128 };

// A row-major matrix in shared memory. Both numbers count 16-byte vectors.
typedef struct SmemMatrix {
  int first, pitch;
} SmemMatrix;

typedef struct KhrAttention {
  AttentionKernel a;
  SplitKv split;
  CoopmatShape mma;
  int threads;
  bool rereads_q;  // from shared memory, which saves the registers of all but one step
  int subgroups_n; // that share a row of matrices, and take its columns in turn
  struct {
    SmemMatrix q, k, v, s, p, rescales, o;
    int end;
  } smem;
  Val subgroup_row, subgroup_n; // the subgroup's first row of the tile, and its place among those subgroups
  int q, p, b, scratch, o;      // cooperative matrices: the first of each kind; `scratch` holds S, then rescales
  Var row_max, row_sum;
  KeyRange limits; // of the thread's row
  Val is_split;    // when decoding: whether the keys are now many enough to split; otherwise no value
} KhrAttention;

// Padding keeps rows off each other's banks: one vector for halves, and two for floats.
static SmemMatrix smem_matrix(int first, int columns, DType type) {
  return (SmemMatrix){first, columns * dtype_size(type) / VECTOR_BYTES + (dtype_is_half(type) ? 1 : 2)};
}

static int smem_end(SmemMatrix matrix, int rows) { return matrix.first + rows * matrix.pitch; }

static void lay_out_smem(KhrAttention *c) {
  const AttentionKernel *a = &c->a;
  int m = a->block_m, n = a->block_n;
  c->smem.v = smem_matrix(0, a->value_dim, a->query.type);
  c->smem.k = smem_matrix(smem_end(c->smem.v, n), a->head_dim, a->query.type);
  c->smem.p = smem_matrix(c->smem.k.first, n, a->query.type);
  c->smem.rescales = smem_matrix(smem_end(c->smem.p, m), c->mma.n, DT_F32);
  c->smem.q = smem_matrix(MAX(smem_end(c->smem.k, n), smem_end(c->smem.rescales, m)), a->head_dim, a->query.type);
  c->smem.s = smem_matrix(c->rereads_q ? smem_end(c->smem.q, m) : c->smem.q.first, n, DT_F32);
  c->smem.o = smem_matrix(0, a->value_dim, DT_F32);
  c->smem.end = MAX(MAX(smem_end(c->smem.q, m), smem_end(c->smem.s, m)), smem_end(c->smem.o, m));
}

// Returns whether the tiling fits the target.
static bool try_tiling(KhrAttention *c, int block_m, int block_n) {
  AttentionKernel *a = &c->a;
  const Target *target = a->gen->target;
  a->block_m = block_m;
  a->block_n = block_n;
  bool is_alone_on_sm = attention_tile_count(a, block_m) <= target->sm_count && block_m < 64;
  c->threads = MIN(gen_limit_threads(a->gen, is_alone_on_sm ? 256 : 128), block_m * block_n / FLOAT4);
  c->subgroups_n = c->threads / target->subgroup_size / (block_m / c->mma.m);
  lay_out_smem(c);
  // A shuffle that reaches beyond the subgroup is emulated through shared memory.
  int shuffle_bytes = target->subgroup_size < c->threads / block_m ? 4 * c->threads : 0;
  return c->subgroups_n && c->smem.end * VECTOR_BYTES + shuffle_bytes <= target->group_shared_bytes &&
         block_m * a->value_dim <= MAX_THREAD_OUTPUTS * c->threads;
}

static void choose_tiling(KhrAttention *c) {
  const AttentionKernel *a = &c->a;
  const Target *target = a->gen->target;
  int64_t keys = typical_size(a->desc->keys);
  int m = 64, most_n = target->is_software ? 32 : MAX_BLOCK_N; // a software driver compiles matrices slowly
  while (m > 16 && (2 * attention_tile_count(a, m) < target->sm_count || dim_hint(a->desc->queries) <= m / 2)) m /= 2;
  if (m == 64 && keys > LONG_KEYS) most_n = 32; // for occupancy
  while (most_n > 16 && keys <= most_n / 2) most_n /= 2;
  for (; m >= 16; m /= 2)
    for (int n = most_n; n >= MIN(m > 16 ? 32 : 16, most_n); n /= 2)
      if (try_tiling(c, m, n)) return;
  CHECK(false);
}

// Each spill, or each step of the option tile_rank, takes one more of these measures if the result fits.
static void save_registers(KhrAttention *c) {
  enum { RANKS = 7 };
  Gen *gen = c->a.gen;
  int rank = (gen->plan->kernel_options.tile_rank % RANKS + RANKS) % RANKS;
  gen->launch.has_fallback = !rank;
  for (int spill = 0; spill < rank + gen_spills(gen); spill++) {
    KhrAttention smaller = *c;
    int m = c->a.block_m, n = c->a.block_n;
    smaller.rereads_q |= spill % 3 == 1;
    if (try_tiling(&smaller, spill % 3 == 2 ? MAX(m / 2, 16) : m, spill % 3 == 0 ? MAX(n / 2, 16) : n)) *c = smaller;
  }
}

// ---- Shared memory

static Val smem_vector(const KhrAttention *c, SmemMatrix matrix, Val row, Val vector) {
  KirBuilder *k = c->a.k;
  return k_plus(k, k_add(k, k_times(k, row, matrix.pitch), vector), matrix.first);
}

// Of a vector in the row that this thread has in the softmax.
static KirAddress own_row_address(const KhrAttention *c, SmemMatrix matrix, Val vector) {
  return (KirAddress){KIR_SHARED, smem_vector(c, matrix, c->split.row, vector), VECTOR_BYTES, 0};
}

// Rows past the last repeat it, and threads that are left over copy the last vector again.
static void copy_rows(const KhrAttention *c, AsyncCopies *copies, const AttentionOperand *from, SmemMatrix to,
                      Val first, int rows) {
  KirBuilder *k = c->a.k;
  int vectors = from->columns / VECTOR_HALVES, count = rows * vectors;
  HeadMatrix head = attention_head_matrix(&c->a, from);
  for (int done = 0; done < count; done += c->threads) {
    Val number = k_plus(k, k_thread(k), done);
    if (done + c->threads > count) number = k_with(k, KIR_MIN, number, count - 1);
    Val row = k_over(k, number, vectors), vector = k_modulo(k, number, vectors), source_row = k_add(k, first, row);
    if (!dim_proves_multiple(from->rows, rows) || c->a.may_pass_last_key)
      source_row = attention_clamp_row(&c->a, from, source_row);
    KirAddress source = head_matrix_element(&head, source_row, k_times(k, vector, VECTOR_HALVES));
    async_copy(copies, k_times(k, smem_vector(c, to, row, vector), VECTOR_BYTES), source, 0);
  }
}

static void copy_key_block(const KhrAttention *c, AsyncCopies *copies, Val block) {
  const AttentionKernel *a = &c->a;
  Val first_key = attention_block_start(a, block);
  copy_rows(c, copies, &a->key, c->smem.k, first_key, a->block_n);
  copy_rows(c, copies, &a->value, c->smem.v, first_key, a->block_n);
}

// ---- The two products

// The matrices that a subgroup has along a row of so many columns.
static int n_steps(const KhrAttention *c, int columns) { return (int)ceil_div(columns / c->mma.n, c->subgroups_n); }

static bool has_idle_subgroups(const KhrAttention *c, int columns) { return columns / c->mma.n % c->subgroups_n; }

// Returns the first column of one of those matrices. Up to end_n_step, a subgroup that has none there is idle.
static Val begin_n_step(const KhrAttention *c, int step, int columns) {
  KirBuilder *k = c->a.k;
  Val column = k_times(k, k_plus(k, c->subgroup_n, (int64_t)step * c->subgroups_n), c->mma.n);
  if (has_idle_subgroups(c, columns)) k_if(k, k_with(k, KIR_LT, column, columns));
  return column;
}

static void end_n_step(const KhrAttention *c, int columns) {
  if (has_idle_subgroups(c, columns)) k_end(c->a.k);
}

static void load_matrix(const KhrAttention *c, int to, SmemMatrix from, Val row, Val vector, bool is_transposed) {
  coopmat_move(c->a.k, KIR_COOPMAT_LOAD, to, smem_vector(c, from, row, vector), from.pitch, is_transposed);
}

static void store_accumulator(const KhrAttention *c, int from, SmemMatrix to, Val column) {
  KirBuilder *k = c->a.k;
  coopmat_move(k, KIR_COOPMAT_STORE, from, smem_vector(c, to, c->subgroup_row, k_over(k, column, FLOAT4)), to.pitch,
               false);
}

// Loads the subgroup's rows of Q or P as A operands.
static void load_a_operands(const KhrAttention *c, int first, SmemMatrix from, int columns) {
  for (int i = 0; i < columns / c->mma.k; i++)
    load_matrix(c, first + i, from, c->subgroup_row, k_int(c->a.k, i * c->mma.k / VECTOR_HALVES), false);
}

static void multiply_qk(const KhrAttention *c) {
  const AttentionKernel *a = &c->a;
  KirBuilder *k = a->k;
  for (int step = 0; step < n_steps(c, a->block_n); step++) {
    Val key = begin_n_step(c, step, a->block_n);
    coopmat_fill(k, c->scratch, 0);
    for (int i = 0; i < a->head_dim / c->mma.k; i++) {
      load_matrix(c, c->b, c->smem.k, key, k_int(k, i * c->mma.k / VECTOR_HALVES), true);
      if (c->rereads_q) load_matrix(c, c->q, c->smem.q, c->subgroup_row, k_int(k, i * c->mma.k / VECTOR_HALVES), false);
      coopmat_multiply(k, c->scratch, c->rereads_q ? c->q : c->q + i, c->b);
    }
    store_accumulator(c, c->scratch, c->smem.s, key);
    end_n_step(c, a->block_n);
  }
}

static void rescale_and_multiply_pv(const KhrAttention *c) {
  const AttentionKernel *a = &c->a;
  KirBuilder *k = a->k;
  load_a_operands(c, c->p, c->smem.p, a->block_n);
  load_matrix(c, c->scratch, c->smem.rescales, c->subgroup_row, k_int(k, 0), false);
  for (int step = 0; step < n_steps(c, a->value_dim); step++) {
    Val vector = k_over(k, begin_n_step(c, step, a->value_dim), VECTOR_HALVES);
    coopmat_scale(k, c->o + step, c->scratch);
    for (int i = 0; i < a->block_n / c->mma.k; i++) {
      load_matrix(c, c->b, c->smem.v, k_int(k, (int64_t)i * c->mma.k), vector, false);
      coopmat_multiply(k, c->o + step, c->p + i, c->b);
    }
    end_n_step(c, a->value_dim);
  }
}

// ---- The softmax

static Val reduce_row(const KhrAttention *c, KirOp op, Val value) {
  return k_reduce_lanes(c->a.k, op, value, 1, c->split.row_threads);
}

static ScoreRow thread_scores(const KhrAttention *c, Val first_key) {
  const AttentionKernel *a = &c->a;
  KirBuilder *k = a->k;
  ScoreRow scores = score_row(a, c->split.query, a->block_n / c->split.row_threads);
  scores.limits = c->limits;
  for (int column = 0; column < scores.count; column++) {
    Val base = k_add(k, first_key, k_times(k, split_kv_vector(&c->split, column / FLOAT4), FLOAT4));
    scores.keys[column] = k_plus(k, base, column % FLOAT4);
    scores.key_vectors[column] = k_plus(k, k_over(k, base, a->bias_width), column % FLOAT4 / a->bias_width);
  }
  return scores;
}

static void store_p_and_rescale(const KhrAttention *c, const Val *p, int count, Val rescale) {
  KirBuilder *k = c->a.k;
  const SplitKv *split = &c->split;
  Val p_row = k_times(k, smem_vector(c, c->smem.p, split->row, k_int(k, 0)), 2); // in units of four halves
  for (int i = 0; i < count; i += FLOAT4) {
    KirAddress to = {KIR_SHARED, k_add(k, p_row, split_kv_vector(split, i / FLOAT4)), 2 * FLOAT4, 0};
    elements_store(k, c->a.query.type, to, FLOAT4, p + i, 0);
  }
  for (int i = 0; i * split->row_threads < c->mma.n / FLOAT4; i++) {
    Val vector = split_kv_vector(split, i);
    elements_store(k, DT_F32, own_row_address(c, c->smem.rescales, vector), FLOAT4,
                   (Val[]){rescale, rescale, rescale, rescale}, k_with(k, KIR_LT, vector, c->mma.n / FLOAT4));
  }
}

static void softmax(const KhrAttention *c, ScoreRow *row) {
  const AttentionKernel *a = &c->a;
  KirBuilder *k = a->k;
  RowStats stats = {.max = k_get(k, c->row_max)};
  Val *scores = NEW(a->gen->arena, Val, row->count);
  for (int first = 0; first < row->count; first += FLOAT4) {
    Val words = k_load(k, own_row_address(c, c->smem.s, split_kv_vector(&c->split, first / FLOAT4)), VECTOR_BYTES, 0);
    for (int i = 0; i < FLOAT4; i++)
      scores[first + i] = score_row_masked(a, row, first + i, element_unpack(k, DT_F32, words, i));
  }
  Val new_max = reduce_row(c, KIR_MAX, softmax_reduce(k, KIR_MAX, stats.max, scores, row->count, 1));
  k_set(k, c->row_max, new_max);
  stats.sum = k_get(k, c->row_sum);
  Val rescale = softmax_step(a, &stats, new_max, scores, row->count, 1);
  k_set(k, c->row_sum, stats.sum);
  store_p_and_rescale(c, scores, row->count, rescale);
}

// Blocks that are prefetched past the tile's last are clamped to it.
static void main_loop(const KhrAttention *c, Val split, Val splits) {
  const AttentionKernel *a = &c->a;
  KirBuilder *k = a->k;
  AsyncCopies copies = {.gen = a->gen};
  bool has_one_block = dim_high(a->desc->keys) <= a->block_n;
  Val blocks = has_one_block ? k_int(k, 1) : a->key_blocks, last = k_plus(k, blocks, -1);
  copy_rows(c, &copies, &a->query, c->smem.q, a->first_query, a->block_m);
  copy_key_block(c, &copies, c->split.splits > 1 ? k_binary(k, KIR_MIN, split, last) : split);
  async_copies_commit(&copies);
  k_do(k, KIR_BARRIER);
  if (!c->rereads_q) load_a_operands(c, c->q, c->smem.q, a->head_dim);
  Val block = k_for(k, split, blocks, splits);
  ScoreRow scores = thread_scores(c, attention_block_start(a, block));
  score_row_preload(a, &scores);
  if (!has_one_block) copy_key_block(c, &copies, k_binary(k, KIR_MIN, k_add(k, block, splits), last));
  k_do(k, KIR_BARRIER);
  multiply_qk(c);
  k_do(k, KIR_BARRIER);
  softmax(c, &scores);
  k_do(k, KIR_BARRIER);
  rescale_and_multiply_pv(c);
  k_do(k, KIR_BARRIER);
  async_copies_commit(&copies);
  k_end(k);
}

// Moves O through shared memory to the threads that hold each row's statistics.
static PartialRow read_outputs(const KhrAttention *c) {
  const AttentionKernel *a = &c->a;
  KirBuilder *k = a->k;
  PartialRow row = {.stats.max = k_get(k, c->row_max)};
  row.stats.sum = reduce_row(c, KIR_ADD, k_get(k, c->row_sum));
  k_do(k, KIR_BARRIER);
  for (int step = 0; step < n_steps(c, a->value_dim); step++) {
    store_accumulator(c, c->o + step, c->smem.o, begin_n_step(c, step, a->value_dim));
    end_n_step(c, a->value_dim);
  }
  k_do(k, KIR_BARRIER);
  for (int v = 0; v < split_kv_output_vectors(&c->split); v++) {
    KirAddress from = own_row_address(c, c->smem.o, split_kv_vector(&c->split, v));
    Val words = k_load(k, from, VECTOR_BYTES, split_kv_has_output(&c->split, v));
    for (int i = 0; i < FLOAT4; i++) row.outputs[v * FLOAT4 + i] = element_unpack(k, DT_F32, words, i);
  }
  return row;
}

// While a KV cache is short, split 0 takes all keys and stores the result itself.
static void run_split(const KhrAttention *c) {
  KirBuilder *k = c->a.k;
  Val split = split_kv_index(&c->split), splits = k_int(k, c->split.splits);
  if (c->is_split) {
    splits = k_select(k, c->is_split, splits, k_int(k, 1));
    k_if(k, k_binary(k, KIR_LT, split, splits));
  }
  main_loop(c, split, splits);
  PartialRow row = read_outputs(c);
  if (c->is_split) k_if(k, c->is_split);
  if (c->split.splits > 1) {
    split_kv_write_partial(&c->split, &row);
    split_kv_merge(&c->split);
  }
  if (c->is_split) k_else(k);
  if (c->is_split || c->split.splits == 1) split_kv_store_row(&c->split, &row);
  if (!c->is_split) return;
  k_end(k);
  k_end(k);
}

static void declare_registers(KhrAttention *c) {
  const AttentionKernel *a = &c->a;
  KirBuilder *k = a->k;
  CoopmatShape mma = c->mma;
  KirCoopmat a_operand = {a->query.type, mma.m, mma.k, KIR_COOPMAT_A, false};
  KirCoopmat b_operand = {a->query.type, mma.k, mma.n, KIR_COOPMAT_B, false};
  KirCoopmat accumulator = {DT_F32, mma.m, mma.n, KIR_COOPMAT_ACCUMULATOR, false};
  c->q = coopmat_declare(a->gen, a_operand, c->rereads_q ? 1 : a->head_dim / mma.k);
  c->p = coopmat_declare(a->gen, a_operand, a->block_n / mma.k);
  c->b = coopmat_declare(a->gen, b_operand, 1);
  c->scratch = coopmat_declare(a->gen, accumulator, 1);
  c->o = coopmat_declare(a->gen, accumulator, n_steps(c, a->value_dim));
  for (int step = 0; step < n_steps(c, a->value_dim); step++) coopmat_fill(k, c->o + step, 0);
  RowStats initial = softmax_initial(a);
  c->row_max = k_variables(k, KIR_F32, 1);
  c->row_sum = k_variables(k, KIR_F32, 1);
  k_set(k, c->row_max, initial.max);
  k_set(k, c->row_sum, initial.sum);
}

static void generate(const AttentionKernel *kernel) {
  Gen *gen = kernel->gen;
  KhrAttention c = {.a = *kernel, .mma = target_coopmat(gen->target, kernel->query.type)};
  choose_tiling(&c);
  save_registers(&c);
  KirBuilder *k = attention_begin_tiled(&c.a, "khr", c.threads, FLOAT4);
  c.split = split_kv_create(&c.a);
  if (c.split.splits > 1 && attention_is_decoding(&c.a))
    c.is_split = k_binary(k, KIR_LT, k_int(k, LONG_KEYS), gen_size(gen, c.a.desc->keys));
  k_shared(k, c.smem.end * VECTOR_BYTES, VECTOR_BYTES);
  Val subgroup = k_over(k, k_thread(k), gen->target->subgroup_size);
  c.subgroup_row = k_times(k, k_over(k, subgroup, c.subgroups_n), c.mma.m);
  c.subgroup_n = k_modulo(k, subgroup, c.subgroups_n);
  declare_registers(&c);
  gen_await_inputs(gen);
  attention_find_keys(&c.a);
  c.limits = attention_key_limits(&c.a, c.split.query.at[ATTENTION_AXIS_QUERY]);
  run_split(&c);
}

const AttentionGenerator ATTENTION_COOPMAT_KHR = {.generate = generate};
