// FlashAttention-2 by float32 FMAs, for any GPU: it needs no subgroup operation and no matrix instruction.
//
// Eight consecutive threads share a few rows of the tile. They divide the 32 keys of a block for S = Q K', and the
// columns of O for O += P V. Operands are widened to float32 on their way into shared memory, where K and V use one
// buffer in turn; each is fetched into registers while the other is multiplied:
//
//   shared memory   | Q | K or V | P | exchange, for reductions over the eight threads |
//   a key block     fetch V; S = Q K'; softmax, P to shared; stage V; fetch the next K; O += P V; stage K
//
// Addresses in shared memory count vectors of four floats.
#include "kernels/attention/split_kv.h"
#include "target/attention_limits.h"

enum { ROW_THREADS = 8, THREAD_KEYS = FLOAT4, MAX_ROWS = FLOAT4, MAX_FETCHED_VECTORS = 16, UNROLL = 4 };

typedef struct FmaAttention {
  AttentionKernel a;
  SplitKv split; // its merge deals the rows out to the threads in its own way
  int threads;
  int rows, output_vectors;                     // that a thread holds: rows, and vectors in each row of O
  int smem_kv, smem_p, smem_exchange, smem_end; // Q starts at 0
  Val first_row, row_lane;                      // the thread's first row, and its place among the threads that share it
  Var s, o, row_max, row_sum;
  KeyRange limits[MAX_ROWS];
} FmaAttention;

// A tile of an operand between global and shared memory.
typedef struct Fetched {
  int count;
  Val words[MAX_FETCHED_VECTORS], destinations[MAX_FETCHED_VECTORS];
} Fetched;

static bool accepts(const AttentionKernel *a) {
  return attention_uses_fma(a->gen->target, a->gen->plan->precision, a->value.type);
}

// One vector of padding keeps the threads that share a row off each other's banks.
static int k_pitch(const FmaAttention *f) { return f->a.head_dim / FLOAT4 + 1; }

// Returns whether the tiling fits in shared memory.
static bool try_tiling(FmaAttention *f, int threads, int rows) {
  AttentionKernel *a = &f->a;
  f->threads = threads;
  f->rows = rows;
  a->block_m = threads / ROW_THREADS * rows;
  a->block_n = ROW_THREADS * THREAD_KEYS;
  f->smem_kv = a->block_m * a->head_dim / FLOAT4;
  f->smem_p = f->smem_kv + a->block_n * MAX(k_pitch(f), a->value_dim / FLOAT4);
  f->smem_exchange = f->smem_p + a->block_m * a->block_n / FLOAT4;
  f->smem_end = f->smem_exchange + threads;
  return f->smem_end * VECTOR_BYTES <= a->gen->target->group_shared_bytes;
}

// Larger tiles read less for each FMA, so this takes the largest of which there are enough to fill the GPU.
static void choose_tiling(FmaAttention *f) {
  static const struct { int threads, rows; } TILINGS[] = {{128, 4}, {128, 2}, {64, 2}};
  bool may_split_kv = dim_hint(f->a.desc->keys) > LONG_KEYS;
  int64_t wanted_tiles = (int64_t)(may_split_kv ? 2 : 6) * f->a.gen->target->sm_count;
  for (int i = 0; i < COUNT_OF(TILINGS); i++) {
    if (!try_tiling(f, TILINGS[i].threads, TILINGS[i].rows)) continue;
    if (attention_tile_count(&f->a, f->a.block_m) >= wanted_tiles || i + 1 == COUNT_OF(TILINGS)) return;
  }
  CHECK(false);
}

// ---- Shared memory

static KirAddress smem(Val vector) { return (KirAddress){KIR_SHARED, vector, VECTOR_BYTES, 0}; }

static void load_vector(KirBuilder *k, Val vector, Val *values) {
  Val words = k_load(k, smem(vector), VECTOR_BYTES, 0);
  for (int i = 0; i < FLOAT4; i++) values[i] = element_unpack(k, DT_F32, words, i);
}

// A thread holds four adjacent keys. K's rows are permuted so that neighbouring threads read neighbouring rows.
static Val permuted_key(KirBuilder *k, Val key) {
  return k_add(k, k_times(k, k_modulo(k, key, THREAD_KEYS), ROW_THREADS), k_over(k, key, THREAD_KEYS));
}

// Rows past the last repeat it, and threads that are left over fetch the last vector again.
static Fetched fetch(const FmaAttention *f, const AttentionOperand *operand, Val first_row) {
  const AttentionKernel *a = &f->a;
  KirBuilder *k = a->k;
  bool is_query = operand == &a->query, is_key = operand == &a->key;
  int elements = VECTOR_BYTES / dtype_size(operand->type), row_loads = operand->columns / elements;
  int count = (is_query ? a->block_m : a->block_n) * row_loads, pitch = is_key ? k_pitch(f) : operand->columns / FLOAT4;
  Fetched fetched = {0};
  for (int done = 0; done < count; done += f->threads, fetched.count++) {
    Val number = k_plus(k, k_thread(k), done);
    if (done + f->threads > count) number = k_with(k, KIR_MIN, number, count - 1);
    Val row = k_over(k, number, row_loads), column = k_times(k, k_modulo(k, number, row_loads), elements);
    Val source_row = attention_clamp_row(a, operand, k_add(k, first_row, row));
    HeadMatrix head = attention_head_matrix(a, operand);
    CHECK(fetched.count < MAX_FETCHED_VECTORS);
    fetched.words[fetched.count] = k_load(k, head_matrix_element(&head, source_row, column), VECTOR_BYTES, 0);
    Val vector = k_add(k, k_times(k, is_key ? permuted_key(k, row) : row, pitch), k_over(k, column, FLOAT4));
    fetched.destinations[fetched.count] = k_plus(k, vector, is_query ? 0 : f->smem_kv);
  }
  return fetched;
}

static void stage(const FmaAttention *f, const Fetched *fetched) {
  KirBuilder *k = f->a.k;
  for (int load = 0; load < fetched->count; load++) {
    for (int first = 0; first < VECTOR_BYTES / dtype_size(f->a.value.type); first += FLOAT4) {
      Val values[FLOAT4];
      for (int i = 0; i < FLOAT4; i++) values[i] = element_unpack(k, f->a.value.type, fetched->words[load], first + i);
      elements_store(k, DT_F32, smem(k_plus(k, fetched->destinations[load], first / FLOAT4)), FLOAT4, values, 0);
    }
  }
}

// ---- The two products

static Var score_at(const FmaAttention *f, int row, int column) { return f->s + row * THREAD_KEYS + column; }
static Var output_at(const FmaAttention *f, int row, int i) { return f->o + (row * f->output_vectors + i) * FLOAT4; }
// Which vector of a row of O is the thread's i-th.
static Val output_vector(const FmaAttention *f, int i) { return k_plus(f->a.k, f->row_lane, (int64_t)i * ROW_THREADS); }

static void add_dot(KirBuilder *k, Var accumulator, const Val *left, const Val *right) {
  Val value = k_get(k, accumulator);
  for (int i = 0; i < FLOAT4; i++) value = k_fma(k, left[i], right[i], value);
  k_set(k, accumulator, value);
}

// One vector from each of the thread's rows of Q or P. `first` is that vector's place in row 0 of the tile.
static void load_rows(const FmaAttention *f, Val first, int pitch, Val values[][FLOAT4]) {
  KirBuilder *k = f->a.k;
  for (int row = 0; row < f->rows; row++)
    load_vector(k, k_plus(k, k_add(k, k_times(k, f->first_row, pitch), first), (int64_t)row * pitch), values[row]);
}

static void multiply_qk(const FmaAttention *f) {
  KirBuilder *k = f->a.k;
  int vectors = f->a.head_dim / FLOAT4;
  for (int i = 0; i < f->rows * THREAD_KEYS; i++) k_set(k, f->s + i, k_real(k, KIR_F32, 0));
  Val first = k_for(k, k_int(k, 0), k_int(k, vectors), k_int(k, UNROLL));
  for (int step = 0; step < UNROLL; step++) {
    Val queries[MAX_ROWS][FLOAT4], key[FLOAT4], vector = k_plus(k, first, step);
    load_rows(f, vector, vectors, queries);
    for (int column = 0; column < THREAD_KEYS; column++) {
      Val own = k_add(k, k_times(k, f->row_lane, k_pitch(f)), vector);
      load_vector(k, k_plus(k, own, f->smem_kv + (int64_t)column * ROW_THREADS * k_pitch(f)), key);
      for (int row = 0; row < f->rows; row++) add_dot(k, score_at(f, row, column), queries[row], key);
    }
  }
  k_end(k);
}

// Threads for which no vector of O is left repeat the last.
static void multiply_pv(const FmaAttention *f) {
  KirBuilder *k = f->a.k;
  int v_pitch = f->a.value_dim / FLOAT4, p_pitch = f->a.block_n / FLOAT4;
  Val first = k_for(k, k_int(k, 0), k_int(k, p_pitch), k_int(k, UNROLL));
  for (int step = 0; step < UNROLL; step++) {
    Val p[MAX_ROWS][FLOAT4], key_vector = k_plus(k, first, step);
    load_rows(f, k_plus(k, key_vector, f->smem_p), p_pitch, p);
    for (int i = 0; i < f->output_vectors; i++) {
      Val v[FLOAT4][FLOAT4], vector = k_with(k, KIR_UMIN, output_vector(f, i), v_pitch - 1);
      Val own = k_add(k, k_times(k, key_vector, (int64_t)FLOAT4 * v_pitch), vector);
      for (int key = 0; key < FLOAT4; key++) load_vector(k, k_plus(k, own, f->smem_kv + key * v_pitch), v[key]);
      for (int row = 0; row < f->rows; row++)
        for (int c = 0; c < FLOAT4; c++)
          add_dot(k, output_at(f, row, i) + c, p[row], (Val[]){v[0][c], v[1][c], v[2][c], v[3][c]});
    }
  }
  k_end(k);
}

// ---- The softmax

static Point row_point(const FmaAttention *f, int row) {
  return attention_row_point(&f->a, k_plus(f->a.k, f->first_row, row));
}

static ScoreRow thread_scores(const FmaAttention *f, Val first_key, int row) {
  KirBuilder *k = f->a.k;
  ScoreRow scores = score_row(&f->a, row_point(f, row), THREAD_KEYS);
  scores.limits = f->limits[row];
  for (int column = 0; column < THREAD_KEYS; column++) {
    scores.keys[column] = k_plus(k, k_add(k, first_key, k_times(k, f->row_lane, THREAD_KEYS)), column);
    scores.key_vectors[column] = k_over(k, scores.keys[column], f->a.bias_width);
  }
  return scores;
}

// Reduces one value for each of the thread's rows over the threads that share them. It contains a barrier.
static void reduce_rows(const FmaAttention *f, KirOp op, Val *values) {
  KirBuilder *k = f->a.k;
  Val vector[FLOAT4];
  for (int i = 0; i < FLOAT4; i++) vector[i] = values[MIN(i, f->rows - 1)];
  elements_store(k, DT_F32, smem(k_plus(k, k_thread(k), f->smem_exchange)), FLOAT4, vector, 0);
  k_do(k, KIR_BARRIER);
  for (int lane = 0; lane < ROW_THREADS; lane++) {
    load_vector(k, k_plus(k, k_with(k, KIR_AND, k_thread(k), -ROW_THREADS), f->smem_exchange + lane), vector);
    for (int row = 0; row < f->rows; row++)
      values[row] = lane ? k_binary(k, op, values[row], vector[row]) : vector[row];
  }
}

// Writes the row's P to shared memory, and rescales its outputs.
static void softmax_row(const FmaAttention *f, int row, Val new_max, Val *scores) {
  KirBuilder *k = f->a.k;
  RowStats stats = {.max = k_get(k, f->row_max + row)};
  stats.sum = k_get(k, f->row_sum + row);
  Val rescale = softmax_step(&f->a, &stats, new_max, scores, THREAD_KEYS, 1);
  k_set(k, f->row_max + row, stats.max);
  k_set(k, f->row_sum + row, stats.sum);
  Val p_row = k_plus(k, k_times(k, k_plus(k, f->first_row, row), f->a.block_n / FLOAT4), f->smem_p);
  elements_store(k, DT_F32, smem(k_add(k, p_row, f->row_lane)), FLOAT4, scores, 0);
  for (Var output = output_at(f, row, 0); output < output_at(f, row + 1, 0); output++)
    k_set(k, output, k_mul(k, k_get(k, output), rescale));
}

static void softmax(const FmaAttention *f, ScoreRow *rows) {
  KirBuilder *k = f->a.k;
  Val scores[MAX_ROWS][THREAD_KEYS] = {{0}}, maxima[MAX_ROWS] = {0};
  for (int row = 0; row < f->rows; row++) {
    Val old_max = k_get(k, f->row_max + row);
    for (int column = 0; column < THREAD_KEYS; column++)
      scores[row][column] = score_row_masked(&f->a, &rows[row], column, k_get(k, score_at(f, row, column)));
    maxima[row] = softmax_reduce(k, KIR_MAX, old_max, scores[row], THREAD_KEYS, 1);
  }
  reduce_rows(f, KIR_MAX, maxima);
  for (int row = 0; row < f->rows; row++) softmax_row(f, row, maxima[row], scores[row]);
}

static void main_loop(const FmaAttention *f) {
  const AttentionKernel *a = &f->a;
  KirBuilder *k = a->k;
  Val split = split_kv_index(&f->split);
  Fetched queries = fetch(f, &a->query, a->first_query);
  Fetched keys = fetch(f, &a->key, attention_block_start(a, split));
  stage(f, &queries);
  stage(f, &keys);
  Val first_key = attention_block_start(a, k_for(k, split, a->key_blocks, k_int(k, f->split.splits)));
  Fetched values = fetch(f, &a->value, first_key);
  ScoreRow rows[MAX_ROWS];
  for (int row = 0; row < f->rows; row++) {
    rows[row] = thread_scores(f, first_key, row);
    score_row_preload(a, &rows[row]);
  }
  k_do(k, KIR_BARRIER);
  multiply_qk(f);
  softmax(f, rows);
  stage(f, &values);
  keys = fetch(f, &a->key, k_plus(k, first_key, (int64_t)f->split.splits * a->block_n));
  k_do(k, KIR_BARRIER);
  multiply_pv(f);
  k_do(k, KIR_BARRIER);
  stage(f, &keys);
  k_end(k);
}

// ---- The outputs

static Val has_output(const FmaAttention *f, int i) {
  return gen_below(f->a.gen, output_vector(f, i), dim_const(f->a.value_dim / FLOAT4), ROW_THREADS);
}

static ValVector get_outputs(const FmaAttention *f, int row, int i) {
  ValVector outputs = {{0}};
  for (int c = 0; c < FLOAT4; c++) outputs.at[c] = k_get(f->a.k, output_at(f, row, i) + c);
  return outputs;
}

static void store_row(const FmaAttention *f, Evaluator *epilogue, int row, Val sum) {
  Point point = row_point(f, row);
  RowStats stats = {k_get(f->a.k, f->row_max + row), sum};
  Val denominator = softmax_denominator(&f->a, point.at[ATTENTION_AXIS_QUERY], stats);
  for (int i = 0; i < f->output_vectors; i++) {
    point.at[ATTENTION_AXIS_VALUE] = output_vector(f, i);
    point.inside[ATTENTION_AXIS_VALUE] = has_output(f, i);
    ValVector outputs = get_outputs(f, row, i);
    attention_store(&f->a, epilogue, point, outputs.at, FLOAT4, denominator);
  }
}

static void write_partial_row(const FmaAttention *f, int row, Val sum) {
  KirBuilder *k = f->a.k;
  Val tile_row = k_plus(k, f->first_row, row), stats[] = {k_get(k, f->row_max + row), sum};
  for (int i = 0; i < f->output_vectors; i++) {
    ValVector outputs = get_outputs(f, row, i);
    KirAddress to = split_kv_address(&f->split, tile_row, k_times(k, output_vector(f, i), FLOAT4));
    elements_store(k, DT_F32, to, FLOAT4, outputs.at, has_output(f, i));
  }
  KirAddress to = split_kv_address(&f->split, tile_row, k_int(k, f->a.value_dim));
  elements_store(k, DT_F32, to, 2, stats, k_with(k, KIR_EQ, f->row_lane, 0));
}

static void finish(const FmaAttention *f) {
  Val sums[MAX_ROWS] = {0};
  for (int row = 0; row < f->rows; row++) sums[row] = k_get(f->a.k, f->row_sum + row);
  reduce_rows(f, KIR_ADD, sums);
  if (f->split.splits > 1) {
    for (int row = 0; row < f->rows; row++) write_partial_row(f, row, sums[row]);
    split_kv_merge(&f->split);
    return;
  }
  Evaluator *epilogue = evaluator_create(f->a.gen, &f->a.gen->step->body, FLOAT4);
  for (int row = 0; row < f->rows; row++) store_row(f, epilogue, row, sums[row]);
}

static Var variables_set_to(KirBuilder *k, int count, Val value) {
  Var first = k_variables(k, KIR_F32, count);
  for (int i = 0; i < count; i++) k_set(k, first + i, value);
  return first;
}

static void generate(const AttentionKernel *kernel) {
  Gen *gen = kernel->gen;
  FmaAttention f = {.a = *kernel};
  f.output_vectors = (int)ceil_div(f.a.value_dim / FLOAT4, ROW_THREADS);
  choose_tiling(&f);
  KirBuilder *k = attention_begin_tiled(&f.a, "fma", f.threads, THREAD_KEYS);
  f.split = split_kv_create(&f.a);
  k_shared(k, f.smem_end * VECTOR_BYTES, VECTOR_BYTES);
  f.first_row = k_times(k, k_over(k, k_thread(k), ROW_THREADS), f.rows);
  f.row_lane = k_modulo(k, k_thread(k), ROW_THREADS);
  RowStats initial = softmax_initial(&f.a);
  f.s = k_variables(k, KIR_F32, f.rows * THREAD_KEYS);
  f.o = variables_set_to(k, f.rows * f.output_vectors * FLOAT4, k_real(k, KIR_F32, 0));
  f.row_max = variables_set_to(k, f.rows, initial.max);
  f.row_sum = variables_set_to(k, f.rows, initial.sum);
  gen_await_inputs(gen);
  attention_find_keys(&f.a);
  for (int row = 0; row < f.rows; row++)
    f.limits[row] = attention_key_limits(&f.a, row_point(&f, row).at[ATTENTION_AXIS_QUERY]);
  main_loop(&f);
  finish(&f);
}

const AttentionGenerator ATTENTION_FMA = {.accepts = accepts, .generate = generate};
