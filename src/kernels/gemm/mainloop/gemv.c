// GEMV and skinny GEMM (M up to 16) on weights, which is bound by reading the weights once. As in Marlin and ggml's
// mmvq, the weights go straight from global memory into registers and never pass through shared memory.
//
// A workgroup owns 16 columns of the output, and its warps share out K. On tensor cores the operands swap sides: the
// weights are the A operand of mma, and the rows of the input are its B. In one step along K, a warp loads
//
//                      16-byte vector of K:    0       1       2       3
//     columns 0 and 1                        lane 0  lane 1  lane 2  lane 3
//     columns 2 and 3                        lane 4  lane 5  lane 6  lane 7
//     ...
//
// The order of K within a step is free, as long as the input is read in the same order. Each warp keeps up to four
// steps in flight in a software pipeline of registers. The warps' partial sums are added in shared memory, in a fixed
// order.
#include "kernels/gemm/epilogue/epilogue.h"
#include "kernels/primitives/dequant.h"
#include "kernels/primitives/fragments.h"

enum {
  TILE_N = 16,
  QUAD = 4,
  VECTOR_WORDS = 4,
  MAX_STAGES = 4,
  MAX_FMA_ROWS = 4,
  MAX_DENSE_ROWS = 8,
  MAX_ROWS = 16,
  MAX_WARPS = 16,
  BUSY_WARPS = 12,  // the warps that keep one SM busy
  SM_THREADS = 768, // should fit on an SM, so that the next kernel can load its weights beside this one
  PREFETCH_BYTES = 1 << 15,
};

// One stage of the software pipeline: the registers that receive the weights of one step.
typedef struct GemvStage {
  Var words, scales, zeros;
} GemvStage;

typedef struct Gemv {
  const GemmProblem *problem;
  Gen *gen;
  KirBuilder *k;
  const Matrix *a, *b;
  const Quantization *quant; // or NULL
  bool uses_mma;
  int rows, warps;
  int vector_k, scale_count, scale_words; // of one 16-byte vector of weights
  int stage_count;
  int64_t iterations; // in each, a warp consumes every stage once
  GemvStage stages[MAX_STAGES];
  TileOrigin tile;
  Val warp, quad_lane, column_pair; // lane % 4 and lane / 4, as drawn above
  Val first_k;
  Var acc;
} Gemv;

static int iteration_k(const Gemv *g) { return g->stage_count * g->warps * QUAD * g->vector_k; }

// A warp's stages are adjacent along K, so that they share cache lines, which limit how many loads can be in flight.
static Val k_index_of(const Gemv *g, Val iteration, int stage) {
  Val start = k_add(g->k, g->first_k, k_times(g->k, iteration, iteration_k(g)));
  return k_plus(g->k, start, (int64_t)stage * QUAD * g->vector_k);
}

// The mask for the end of K, or no value where the whole step lies within K.
static Val within_k(const Gemv *g, Val iteration, int stage, Val k_index) {
  int64_t number = g->iterations - 1;
  k_is_const(g->k, iteration, &number);
  int64_t end = (number + 1) * iteration_k(g) - (int64_t)(g->stage_count - 1 - stage) * QUAD * g->vector_k;
  return end <= g->problem->k.constant ? 0 : gen_below(g->gen, k_index, g->problem->k, 0);
}

// The start of a row of A or a column of B. Those past the last are clamped to it: they reach only accumulators that
// are never stored.
static Val line_start(const Gemv *g, const Matrix *matrix, Val line, Dim count, int granule, Dim stride) {
  KirBuilder *k = g->k;
  if (!dim_proves_multiple(count, granule)) line = k_binary(k, KIR_MIN, line, gen_size(g->gen, dim_plus(count, -1)));
  if (dim_is(count, 1)) line = k_int(k, 0);
  return k_add(k, gemm_batch_offset(g->problem, &g->tile, matrix->offset), k_mul(k, line, gen_size(g->gen, stride)));
}

static KirAddress weights_at(const Gemv *g, Val column, Val k_index) {
  Val start = line_start(g, g->b, column, g->problem->n, TILE_N, g->b->column_stride);
  Val along = g->quant ? k_over(g->k, k_index, 32 / g->quant->bits) : k_index;
  return gen_element(g->gen, g->b->buffer, k_add(g->k, start, along));
}

static void set_words(KirBuilder *k, Var first, Val words, int count) {
  for (int i = 0; i < count; i++) k_set(k, first + i, words + i);
}

static void load_stage(const Gemv *g, Val iteration, int number) {
  KirBuilder *k = g->k;
  const GemvStage *stage = &g->stages[number];
  Val k_index = k_index_of(g, iteration, number), mask = within_k(g, iteration, number, k_index);
  Val column = k_add(k, g->tile.column, k_times(k, g->column_pair, 2));
  bool is_streamed = !g->quant && g->iterations > 1;
  for (int side = 0; side < 2; side++) {
    Val words = (is_streamed ? k_load_streaming : k_load)(k, weights_at(g, k_plus(k, column, side), k_index),
                                                          VECTOR_BYTES, mask);
    set_words(k, stage->words + side * VECTOR_WORDS, words, VECTOR_WORDS);
  }
  for (int i = 0; i < g->scale_count; i++) {
    BlockScale scale =
        block_scale_load(g->gen, g->quant, column, 2, k_plus(k, k_index, i * g->quant->block_size), mask);
    set_words(k, stage->scales + i * g->scale_words, scale.scales, g->scale_words);
    if (scale.zeros) set_words(k, stage->zeros + i * g->scale_words, scale.zeros, g->scale_words);
  }
}

// Writes four operand words with the weights of one column, from the vector's element `first` on, dequantised if need
// be.
static void take_weights(const Gemv *g, const GemvStage *stage, int side, int first, Val *words) {
  KirBuilder *k = g->k;
  Var vector = stage->words + side * VECTOR_WORDS;
  if (!g->quant) {
    for (int i = 0; i < VECTOR_WORDS; i++) words[i] = k_get(k, vector + i);
    return;
  }
  int bits = g->quant->bits, vector_length = g->problem->vector_length, count = MIN(vector_length, 32 / bits);
  int place = first * g->scale_count / g->vector_k * g->scale_words + side * (g->scale_words - 1);
  BlockScale scale = {.scales = k_get(k, stage->scales + place), .position = g->scale_words == 1 ? side : 0};
  if (g->quant->zero_points) scale.zeros = k_get(k, stage->zeros + place);
  if (g->quant->interleave) {
    for (int i = 0; i < VECTOR_WORDS; i++)
      words[i] = dequantize_operand(k, g->quant, k_get(k, vector + i), scale, first / vector_length);
    return;
  }
  for (int i = first; i < first + vector_length; i += count) {
    Val word = k_get(k, vector + i * bits / 32);
    word = k_with(k, KIR_USHR, word, quant_shift(bits, i % (32 / bits)));
    dequantize_word(k, g->quant, word, scale, count, words + (i - first) * VECTOR_WORDS / vector_length);
  }
}

static Val load_row(const Gemv *g, Val row, Val k_index, Val mask) {
  Val start =
      line_start(g, g->a, row, g->problem->m, g->uses_mma ? (int)round_up(g->rows, 8) : g->rows, g->a->row_stride);
  return k_load(g->k, gen_element(g->gen, g->a->buffer, k_add(g->k, start, k_index)), VECTOR_BYTES, mask);
}

static void multiply_with_mma(const Gemv *g, const Val *left, const Val *right, Val k_index, Val mask) {
  for (int row = 0; row < g->rows; row += FRAGMENT_COLUMNS) {
    Val x = load_row(g, k_plus(g->k, g->column_pair, row), k_index, mask);
    for (int i = 0; i < VECTOR_WORDS; i += 2)
      warp_mma(g->k, g->acc + row / 2, g->problem->type, (Val[]){left[i], right[i], left[i + 1], right[i + 1]},
               (Val[]){x + i, x + i + 1});
  }
}

static void multiply_with_fma(const Gemv *g, const Val *left, const Val *right, Val k_index, Val mask) {
  KirBuilder *k = g->k;
  int per_word = g->problem->vector_length / VECTOR_WORDS;
  for (int row = 0; row < g->rows; row++) {
    Val x = load_row(g, k_int(k, row), k_index, mask);
    for (int side = 0; side < 2; side++) {
      Val sum = k_get(k, g->acc + 2 * row + side);
      for (int i = 0; i < g->problem->vector_length; i++) {
        Val weight = element_unpack(k, g->problem->type, (side ? right : left)[i / per_word], i % per_word);
        sum = k_fma(k, weight, element_unpack(k, g->problem->type, x, i), sum);
      }
      k_set(k, g->acc + 2 * row + side, sum);
    }
  }
}

static void multiply_stage(const Gemv *g, Val iteration, int number) {
  for (int first = 0; first < g->vector_k; first += g->problem->vector_length) {
    Val left[VECTOR_WORDS], right[VECTOR_WORDS], k_index = k_plus(g->k, k_index_of(g, iteration, number), first);
    take_weights(g, &g->stages[number], 0, first, left);
    take_weights(g, &g->stages[number], 1, first, right);
    (g->uses_mma ? multiply_with_mma : multiply_with_fma)(g, left, right, k_index,
                                                          within_k(g, iteration, number, k_index));
  }
}

// Prefetches into L2 what follows the first iteration, so that memory stays busy while the previous kernel ends.
static void prefetch_weights(const Gemv *g) {
  KirBuilder *k = g->k;
  int cache_line_k = g->vector_k * CACHE_LINE_BYTES / VECTOR_BYTES;
  int64_t lines =
      MIN((g->problem->k.constant - iteration_k(g)) / cache_line_k, PREFETCH_BYTES / CACHE_LINE_BYTES / TILE_N);
  if (lines <= 0 || !g->gen->target->has_dependent_launch) return;
  Val line = k_for(k, k_thread(k), k_int(k, lines * TILE_N), k_int(k, (int64_t)g->warps * WARP_SIZE));
  Val k_index = k_plus(k, k_times(k, k_modulo(k, line, lines), cache_line_k), iteration_k(g));
  k_prefetch(k, weights_at(g, k_add(k, g->tile.column, k_over(k, line, lines)), k_index), 0);
  k_end(k);
}

static void run_main_loop(const Gemv *g) {
  KirBuilder *k = g->k;
  if (g->iterations > 1) {
    Val iteration = k_for(k, k_int(k, 0), k_int(k, g->iterations - 1), k_int(k, 1));
    for (int stage = 0; stage < g->stage_count; stage++) {
      multiply_stage(g, iteration, stage);
      load_stage(g, k_plus(k, iteration, 1), stage);
    }
    k_end(k);
  }
  for (int stage = 0; stage < g->stage_count; stage++) multiply_stage(g, k_int(k, g->iterations - 1), stage);
}

// Shared memory holds the partial sums as [warp, row, column].
static void share_pair(const Gemv *g, Val row, const Val *pair, Val mask) {
  KirBuilder *k = g->k;
  Val line = k_add(k, k_times(k, g->warp, g->rows), row);
  Val byte = k_times(k, k_add(k, k_times(k, line, TILE_N), k_times(k, g->column_pair, 2)), 4);
  elements_store(k, DT_F32, k_shared_at(byte), 2, pair, mask);
}

static void share_accumulators(const Gemv *g) {
  KirBuilder *k = g->k;
  for (int i = 0; i < (g->uses_mma ? MIN(g->rows, 2 * (int)ceil_div(g->rows, FRAGMENT_COLUMNS)) : g->rows); i++) {
    Val pair[2];
    for (int side = 0; side < 2; side++) {
      pair[side] = k_get(k, g->acc + (g->uses_mma ? i / 2 * 4 + i % 2 + 2 * side : 2 * i + side));
      for (int lanes = 1; lanes < QUAD && !g->uses_mma; lanes *= 2)
        pair[side] = k_add(k, pair[side], k_shuffle_xor(k, pair[side], lanes));
    }
    Val row = g->uses_mma ? k_plus(k, k_times(k, g->quad_lane, 2), i / 2 * FRAGMENT_COLUMNS + i % 2) : k_int(k, i);
    share_pair(g, row, pair, g->uses_mma ? k_with(k, KIR_LT, row, g->rows) : k_with(k, KIR_EQ, g->quad_lane, 0));
  }
  k_do(k, KIR_BARRIER);
}

// The output element of this thread, in the pass that starts at element `first` of the tile.
static Point output_point(const Gemv *g, int first) {
  KirBuilder *k = g->k;
  Val element = k_plus(k, k_thread(k), first);
  Point point = {
      .at = {g->tile.batch, k_over(k, element, TILE_N), k_add(k, g->tile.column, k_modulo(k, element, TILE_N))}};
  point.inside[1] = gen_below(g->gen, point.at[1], g->problem->m, 0);
  point.inside[2] = gen_below(g->gen, point.at[2], g->problem->n, TILE_N);
  return point;
}

static void finish(const Gemv *g, const Epilogue *epilogue) {
  KirBuilder *k = g->k;
  for (int first = 0; first < g->rows * TILE_N; first += g->warps * WARP_SIZE) {
    Point point = output_point(g, first);
    int mark = evaluator_mark(epilogue->evaluator);
    k_if(k, point.inside[1]);
    Val total = 0;
    for (int i = 0; i < g->warps; i++) {
      Val byte = k_times(k, k_plus(k, k_thread(k), first + i * g->rows * TILE_N), 4);
      Val sum = element_load(k, DT_F32, k_shared_at(byte), 0);
      total = i ? k_add(k, total, sum) : sum;
    }
    epilogue_run(epilogue, point, &total);
    k_end(k);
    evaluator_forget(epilogue->evaluator, mark);
  }
}

// The largest M that the kernel must serve. An open M gets a guard.
static int row_capacity(const GemmProblem *problem) {
  bool by_fma = problem->type == DT_F32 || !problem->uses_mma;
  if (dim_is_const(problem->m)) return (int)problem->m.constant;
  int capacity = by_fma ? 1 : FRAGMENT_COLUMNS;
  while (!dim_decide_le(problem->m, dim_const(capacity))) capacity *= by_fma ? MAX_FMA_ROWS : 2;
  return capacity;
}

static bool accepts(const GemmProblem *problem) {
  const Matrix *b = &problem->step->gemm.b;
  if (problem->step->kind != STEP_MATMUL || b->buffer->kind != BUFFER_WEIGHT || !dtype_is_float(problem->type))
    return false;
  if (!dim_is_const(problem->k) || problem->b_is_n_major) return false;
  if (problem->step->prologue) return true; // M is 1
  int limit = problem->type == DT_F32 || !problem->uses_mma ? MAX_FMA_ROWS : b->quant.bits ? MAX_ROWS : MAX_DENSE_ROWS;
  if (gemm_streams_weights(problem)) return false;
  // The tiled GEMMs read dense weights well enough that a kernel made for a large M may also serve a small one.
  if (!b->quant.bits && (dim_hint(problem->m) > limit || !allows_dense_gemv(problem->gen->plan->kernel_options)))
    return false;
  return dim_decide_le(problem->m, dim_const(limit));
}

static void divide_k(Gemv *g, int64_t workgroups) {
  int64_t steps = ceil_div(g->problem->k.constant, (int64_t)QUAD * g->vector_k);
  g->warps = 1;
  while (g->warps * WARP_SIZE < gen_limit_threads(g->gen, MAX_WARPS * WARP_SIZE) && steps > g->warps &&
         (g->warps < QUAD || workgroups * g->warps < (int64_t)BUSY_WARPS * g->gen->target->sm_count))
    g->warps *= 2;
  int64_t steps_per_warp = ceil_div(steps, g->warps);
  g->iterations = ceil_div(steps_per_warp, g->quant ? MAX_STAGES / 2 : MAX_STAGES);
  g->stage_count = (int)round_up(ceil_div(steps_per_warp, g->iterations), g->iterations > 1 ? 2 : 1);
}

static void begin(Gemv *g, Dim workgroups) {
  const char *weights = g->quant ? arena_printf(g->gen->arena, "_%dbit", g->quant->bits) : "";
  const char *name = arena_printf(g->gen->arena, "matmul_gemv_%s%s_%dx%d_w%d_s%d", g->uses_mma ? "mma" : "fma", weights,
                                  g->rows, TILE_N, g->warps, g->stage_count);
  KirBuilder *k = g->k = gen_begin(g->gen, name, g->warps * WARP_SIZE);
  gen_grid(g->gen, workgroups, dim_const(1), dim_const(1));
  bool holds_little = g->rows <= (g->uses_mma ? FRAGMENT_COLUMNS : 1);
  kir_kernel(k)->groups_per_sm = SM_THREADS / WARP_SIZE / MAX(g->warps, 2) / (holds_little ? 1 : 2);
  k_shared(k, g->warps * g->rows * TILE_N * 4, VECTOR_BYTES);
  Val at[2] = {k_int(k, 0), k_group(k, 0)};
  Dim extents[] = {g->problem->batch, dim_ceil_div(g->problem->n, dim_const(TILE_N))};
  if (!dim_is(extents[0], 1)) gen_unflatten(g->gen, at[1], 2, extents, at);
  g->tile = (TileOrigin){at[0], k_int(k, 0), k_times(k, at[1], TILE_N)};
  g->warp = k_over(k, k_thread(k), WARP_SIZE);
  g->quad_lane = k_modulo(k, k_thread(k), QUAD);
  g->column_pair = k_over(k, k_modulo(k, k_thread(k), WARP_SIZE), QUAD);
  g->first_k = k_times(k, k_add(k, k_times(k, g->warp, (int64_t)QUAD * g->stage_count), g->quad_lane), g->vector_k);
  int count = g->uses_mma ? 4 * (int)ceil_div(g->rows, FRAGMENT_COLUMNS) : 2 * g->rows;
  g->acc = k_variables(k, KIR_F32, count);
  for (int i = 0; i < count; i++) k_set(k, g->acc + i, k_real(k, KIR_F32, 0));
  for (int i = 0; i < g->stage_count; i++) {
    int table = g->scale_count * g->scale_words;
    Var words = k_variables(k, KIR_I32, 2 * VECTOR_WORDS + 2 * table);
    g->stages[i] = (GemvStage){words, words + 2 * VECTOR_WORDS, words + 2 * VECTOR_WORDS + table};
  }
}

static void generate(const GemmProblem *problem) {
  const Step *step = problem->step;
  Gemv g = {problem,
            problem->gen,
            .a = &step->gemm.a,
            .b = &step->gemm.b,
            .uses_mma = problem->type != DT_F32 && problem->uses_mma,
            .rows = row_capacity(problem),
            .vector_k = problem->vector_length};
  if (g.b->quant.bits) {
    g.quant = &g.b->quant;
    g.vector_k = QUANT_VECTOR_BITS / g.quant->bits;
    g.scale_count = (int)ceil_div(g.vector_k, g.quant->block_size);
    g.scale_words = dtype_size(problem->type) / 2;
  }
  Dim workgroups = dim_mul(problem->batch, dim_ceil_div(problem->n, dim_const(TILE_N)));
  divide_k(&g, dim_hint(workgroups));
  begin(&g, workgroups);
  for (int stage = 0; stage < g.stage_count; stage++) load_stage(&g, k_int(g.k, 0), stage);
  prefetch_weights(&g);
  Epilogue epilogue = epilogue_create(problem, 1);
  Point first = output_point(&g, 0);
  epilogue_preload(&epilogue, &first, PRELOAD_WEIGHTS);
  struct RowReducer *prologue = step->prologue ? prologue_prepare(g.gen) : NULL;
  gen_await_inputs(g.gen);
  epilogue_preload(&epilogue, &first, PRELOAD_ALL);
  if (prologue) prologue_run(prologue);
  run_main_loop(&g);
  share_accumulators(&g);
  finish(&g, &epilogue);
}

const GemmGenerator GEMV = {.name = "gemv", .accepts = accepts, .generate = generate};
