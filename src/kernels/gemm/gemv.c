// Products of a few rows with weights, which are bound by reading the weights once.
//
// A group owns 16 columns, and its subgroups take turns along K. Weights go straight from memory into registers, where
// they are the A operand of mma: lane 4 * g + t holds a 16-byte piece of columns 2 * g and 2 * g + 1, the t-th piece of
// each step. The order of K within a step is free, as long as the rows are read in the same order.
#include "base/os/os.h"
#include "kernels/gemm/gemm.h"
#include "kernels/primitives/dequant.h"
#include "kernels/primitives/fragments.h"

enum {
  COLUMNS = 16,
  QUAD = 4,
  PIECE_WORDS = 4,
  MAX_SLOTS = 4,
  MAX_FMA_ROWS = 4,
  MAX_DENSE_ROWS = 8,
  MAX_ROWS = 16,
  MAX_SUBGROUPS = 16,
  BUSY_SUBGROUPS = 12, // on each unit
  UNIT_THREADS = 768,  // that should fit, so that the next kernel can start on its weights beside this one
  PREFETCH_BYTES = 1 << 15,
  LONGEST_DENSE_DEPTH = 12288,
  STREAMED_BYTES = 1 << 24,
  STREAMED_BYTES_OF_MANY_ROWS = 1 << 20,
};

// The weights of one step, on their way from memory.
typedef struct Slot {
  Var words, scales, zeros;
} Slot;

typedef struct Thin {
  const GemmProblem *problem;
  Gen *gen;
  KirBuilder *k;
  const Matrix *a, *b;
  const Quantization *quant; // or NULL
  bool uses_mma;
  int rows, subgroups;
  int piece_depth, scale_count, scale_words; // of one piece
  int slot_count;
  int64_t rounds; // in each, a subgroup empties every slot once
  Slot slots[MAX_SLOTS];
  TileOrigin tile;
  Val subgroup, quad, pair, first_depth;
  Var sums;
} Thin;

static int round_depth(const Thin *t) { return t->slot_count * t->subgroups * QUAD * t->piece_depth; }

// A subgroup's slots are neighbours, so that they share cache lines: those limit how many loads can be in flight.
static Val depth_of(const Thin *t, Val round, int slot) {
  Val start = k_add(t->k, t->first_depth, k_times(t->k, round, round_depth(t)));
  return k_plus(t->k, start, (int64_t)slot * QUAD * t->piece_depth);
}

// No value where the whole of the step lies within K.
static Val within_depth(const Thin *t, Val round, int slot, Val depth) {
  int64_t number = t->rounds - 1;
  k_is_const(t->k, round, &number);
  int64_t end = (number + 1) * round_depth(t) - (int64_t)(t->slot_count - 1 - slot) * QUAD * t->piece_depth;
  return end <= t->problem->k.constant ? 0 : gen_below(t->gen, depth, t->problem->k, 0);
}

// Lines past the last read the last one again, and reach only sums that are never stored.
static Val line_start(const Thin *t, const Matrix *matrix, Val line, Dim count, int granule, Dim stride) {
  KirBuilder *k = t->k;
  if (!dim_proves_multiple(count, granule)) line = k_binary(k, KIR_MIN, line, gen_size(t->gen, dim_plus(count, -1)));
  if (dim_is(count, 1)) line = k_int(k, 0);
  return k_add(k, gemm_batch_offset(t->problem, &t->tile, matrix->offset), k_mul(k, line, gen_size(t->gen, stride)));
}

static KirAddress weights_at(const Thin *t, Val column, Val depth) {
  Val start = line_start(t, t->b, column, t->problem->n, COLUMNS, t->b->column_stride);
  Val along = t->quant ? k_over(t->k, depth, 32 / t->quant->bits) : depth;
  return gen_element(t->gen, t->b->buffer, k_add(t->k, start, along));
}

static void set_words(KirBuilder *k, Var first, Val words, int count) {
  for (int i = 0; i < count; i++) k_set(k, first + i, words + i);
}

static void fill_slot(const Thin *t, Val round, int number) {
  KirBuilder *k = t->k;
  const Slot *slot = &t->slots[number];
  Val depth = depth_of(t, round, number), mask = within_depth(t, round, number, depth);
  Val column = k_add(k, t->tile.column, k_times(k, t->pair, 2));
  bool is_streamed = !t->quant && t->rounds > 1;
  for (int side = 0; side < 2; side++) {
    Val words =
        (is_streamed ? k_load_streaming : k_load)(k, weights_at(t, k_plus(k, column, side), depth), VECTOR_BYTES, mask);
    set_words(k, slot->words + side * PIECE_WORDS, words, PIECE_WORDS);
  }
  for (int i = 0; i < t->scale_count; i++) {
    BlockScale scale = block_scale_load(t->gen, t->quant, column, 2, k_plus(k, depth, i * t->quant->block_size), mask);
    set_words(k, slot->scales + i * t->scale_words, scale.scales, t->scale_words);
    if (scale.zeros) set_words(k, slot->zeros + i * t->scale_words, scale.zeros, t->scale_words);
  }
}

// As many weights of one column as fill 16 bytes of the operand type, from the piece's element `first` on.
static void take_weights(const Thin *t, const Slot *slot, int side, int first, Val *words) {
  KirBuilder *k = t->k;
  Var piece = slot->words + side * PIECE_WORDS;
  if (!t->quant) {
    for (int i = 0; i < PIECE_WORDS; i++) words[i] = k_get(k, piece + i);
    return;
  }
  int bits = t->quant->bits, unit = t->problem->vector_length, count = MIN(unit, 32 / bits);
  int place = first * t->scale_count / t->piece_depth * t->scale_words + side * (t->scale_words - 1);
  BlockScale scale = {.scales = k_get(k, slot->scales + place), .position = t->scale_words == 1 ? side : 0};
  if (t->quant->zero_points) scale.zeros = k_get(k, slot->zeros + place);
  if (t->quant->interleave) {
    for (int i = 0; i < PIECE_WORDS; i++)
      words[i] = dequantize_operand(k, t->quant, k_get(k, piece + i), scale, first / unit);
    return;
  }
  for (int i = first; i < first + unit; i += count) {
    Val word = k_get(k, piece + i * bits / 32);
    word = k_with(k, KIR_USHR, word, quant_shift(bits, i % (32 / bits)));
    dequantize_word(k, t->quant, word, scale, count, words + (i - first) * PIECE_WORDS / unit);
  }
}

static Val load_row(const Thin *t, Val row, Val depth, Val mask) {
  Val start =
      line_start(t, t->a, row, t->problem->m, t->uses_mma ? (int)round_up(t->rows, 8) : t->rows, t->a->row_stride);
  return k_load(t->k, gen_element(t->gen, t->a->buffer, k_add(t->k, start, depth)), VECTOR_BYTES, mask);
}

static void multiply_on_matrices(const Thin *t, const Val *left, const Val *right, Val depth, Val mask) {
  for (int row = 0; row < t->rows; row += FRAGMENT_COLUMNS) {
    Val x = load_row(t, k_plus(t->k, t->pair, row), depth, mask);
    for (int i = 0; i < PIECE_WORDS; i += 2)
      warp_mma(t->k, t->sums + row / 2, t->problem->type, (Val[]){left[i], right[i], left[i + 1], right[i + 1]},
               (Val[]){x + i, x + i + 1});
  }
}

static void multiply_floats(const Thin *t, const Val *left, const Val *right, Val depth, Val mask) {
  KirBuilder *k = t->k;
  int per_word = t->problem->vector_length / PIECE_WORDS;
  for (int row = 0; row < t->rows; row++) {
    Val x = load_row(t, k_int(k, row), depth, mask);
    for (int side = 0; side < 2; side++) {
      Val sum = k_get(k, t->sums + 2 * row + side);
      for (int i = 0; i < t->problem->vector_length; i++) {
        Val weight = element_unpack(k, t->problem->type, (side ? right : left)[i / per_word], i % per_word);
        sum = k_fma(k, weight, element_unpack(k, t->problem->type, x, i), sum);
      }
      k_set(k, t->sums + 2 * row + side, sum);
    }
  }
}

static void empty_slot(const Thin *t, Val round, int number) {
  for (int first = 0; first < t->piece_depth; first += t->problem->vector_length) {
    Val left[PIECE_WORDS], right[PIECE_WORDS], depth = k_plus(t->k, depth_of(t, round, number), first);
    take_weights(t, &t->slots[number], 0, first, left);
    take_weights(t, &t->slots[number], 1, first, right);
    (t->uses_mma ? multiply_on_matrices : multiply_floats)(t, left, right, depth,
                                                           within_depth(t, round, number, depth));
  }
}

// Asks the cache for what follows the first round, so that memory stays busy while the kernel before this one ends.
static void prefetch_weights(const Thin *t) {
  KirBuilder *k = t->k;
  int line_depth = t->piece_depth * CACHE_LINE_BYTES / VECTOR_BYTES;
  int64_t lines =
      MIN((t->problem->k.constant - round_depth(t)) / line_depth, PREFETCH_BYTES / CACHE_LINE_BYTES / COLUMNS);
  if (lines <= 0 || !t->gen->target->has_dependent_launch) return;
  Val line = k_for(k, k_thread(k), k_int(k, lines * COLUMNS), k_int(k, (int64_t)t->subgroups * WARP_SIZE));
  Val depth = k_plus(k, k_times(k, k_modulo(k, line, lines), line_depth), round_depth(t));
  k_prefetch(k, weights_at(t, k_add(k, t->tile.column, k_over(k, line, lines)), depth), 0);
  k_end(k);
}

static void run_main_loop(const Thin *t) {
  KirBuilder *k = t->k;
  if (t->rounds > 1) {
    Val round = k_for(k, k_int(k, 0), k_int(k, t->rounds - 1), k_int(k, 1));
    for (int slot = 0; slot < t->slot_count; slot++) {
      empty_slot(t, round, slot);
      fill_slot(t, k_plus(k, round, 1), slot);
    }
    k_end(k);
  }
  for (int slot = 0; slot < t->slot_count; slot++) empty_slot(t, k_int(k, t->rounds - 1), slot);
}

// Shared memory holds [subgroup, row, column].
static void share_pair(const Thin *t, Val row, const Val *pair, Val mask) {
  KirBuilder *k = t->k;
  Val line = k_add(k, k_times(k, t->subgroup, t->rows), row);
  Val byte = k_times(k, k_add(k, k_times(k, line, COLUMNS), k_times(k, t->pair, 2)), 4);
  elements_store(k, DT_F32, k_shared_at(byte), 2, pair, mask);
}

static void share_sums(const Thin *t) {
  KirBuilder *k = t->k;
  for (int i = 0; i < (t->uses_mma ? MIN(t->rows, 2 * (int)ceil_div(t->rows, FRAGMENT_COLUMNS)) : t->rows); i++) {
    Val pair[2];
    for (int side = 0; side < 2; side++) {
      pair[side] = k_get(k, t->sums + (t->uses_mma ? i / 2 * 4 + i % 2 + 2 * side : 2 * i + side));
      for (int lanes = 1; lanes < QUAD && !t->uses_mma; lanes *= 2)
        pair[side] = k_add(k, pair[side], k_shuffle_xor(k, pair[side], lanes));
    }
    Val row = t->uses_mma ? k_plus(k, k_times(k, t->quad, 2), i / 2 * FRAGMENT_COLUMNS + i % 2) : k_int(k, i);
    share_pair(t, row, pair, t->uses_mma ? k_with(k, KIR_LT, row, t->rows) : k_with(k, KIR_EQ, t->quad, 0));
  }
  k_do(k, KIR_BARRIER);
}

// The element that this thread finishes, when the group starts at element `first` of the tile.
static Point output_point(const Thin *t, int first) {
  KirBuilder *k = t->k;
  Val element = k_plus(k, k_thread(k), first);
  Point point = {
      .at = {t->tile.batch, k_over(k, element, COLUMNS), k_add(k, t->tile.column, k_modulo(k, element, COLUMNS))}};
  point.inside[1] = gen_below(t->gen, point.at[1], t->problem->m, 0);
  point.inside[2] = gen_below(t->gen, point.at[2], t->problem->n, COLUMNS);
  return point;
}

static void finish(const Thin *t, Evaluator *epilogue) {
  KirBuilder *k = t->k;
  const Body *body = &t->problem->step->body;
  for (int first = 0; first < t->rows * COLUMNS; first += t->subgroups * WARP_SIZE) {
    Point point = output_point(t, first);
    int mark = evaluator_mark(epilogue);
    k_if(k, point.inside[1]);
    Val *total = &point.result.at[0];
    for (int i = 0; i < t->subgroups; i++) {
      Val byte = k_times(k, k_plus(k, k_thread(k), first + i * t->rows * COLUMNS), 4);
      Val sum = element_load(k, DT_F32, k_shared_at(byte), 0);
      *total = i ? k_add(k, *total, sum) : sum;
    }
    for (int i = 0; i < body->stores.count; i++) evaluator_store(epilogue, &point, &body->stores.items[i], 0);
    k_end(k);
    evaluator_forget(epilogue, mark);
  }
}

// The most rows that the kernel must serve.
static int row_capacity(const GemmProblem *problem) {
  bool by_fma = problem->type == DT_F32 || !problem->uses_mma;
  if (dim_is_const(problem->m)) return (int)problem->m.constant;
  int capacity = by_fma ? 1 : FRAGMENT_COLUMNS;
  while (!dim_decide_le(problem->m, dim_const(capacity))) capacity *= by_fma ? MAX_FMA_ROWS : 2;
  return capacity;
}

// The copy engine keeps more in flight than registers can, but is slower to start, and leaves a prologue its own
// launch.
bool gemm_streams_weights(const GemmProblem *problem) {
  const Buffer *b = problem->step->gemm.b.buffer;
  if (problem->step->kind != STEP_MATMUL || b->kind != BUFFER_WEIGHT || problem->step->prologue) return false;
  int64_t bytes = dim_hint(b->count) * dtype_size(b->type);
  bool is_long = !gemm_quant_bits(problem) && dim_hint(problem->k) > LONGEST_DENSE_DEPTH;
  bool has_many_rows = gemm_quant_bits(problem) && dim_hint(problem->m) > FRAGMENT_COLUMNS;
  return (is_long || bytes >= (has_many_rows ? STREAMED_BYTES_OF_MANY_ROWS : STREAMED_BYTES)) &&
         tma_can_load_operands(problem);
}

bool thin_loop_suits(const GemmProblem *problem) {
  const Matrix *b = &problem->step->gemm.b;
  if (problem->step->kind != STEP_MATMUL || b->buffer->kind != BUFFER_WEIGHT || !dtype_is_float(problem->type))
    return false;
  if (!dim_is_const(problem->k) || problem->b_is_n_major) return false;
  int limit = problem->type == DT_F32 || !problem->uses_mma ? MAX_FMA_ROWS : b->quant.bits ? MAX_ROWS : MAX_DENSE_ROWS;
  if (gemm_streams_weights(problem)) return false;
  // Dense weights do well enough in the tiled loops that a kernel made for many rows may serve few.
  if (!b->quant.bits && (dim_hint(problem->m) > limit || os_environment("TERCEL_TILING_RANK"))) return false;
  return dim_decide_le(problem->m, dim_const(limit));
}

static void divide_depth(Thin *t, int64_t groups) {
  int64_t steps = ceil_div(t->problem->k.constant, (int64_t)QUAD * t->piece_depth);
  t->subgroups = 1;
  while (t->subgroups * WARP_SIZE < gen_limit_threads(t->gen, MAX_SUBGROUPS * WARP_SIZE) && steps > t->subgroups &&
         (t->subgroups < QUAD || groups * t->subgroups < (int64_t)BUSY_SUBGROUPS * t->gen->target->sm_count))
    t->subgroups *= 2;
  int64_t turns = ceil_div(steps, t->subgroups);
  t->rounds = ceil_div(turns, t->quant ? MAX_SLOTS / 2 : MAX_SLOTS);
  t->slot_count = (int)round_up(ceil_div(turns, t->rounds), t->rounds > 1 ? 2 : 1);
}

static void begin(Thin *t, Dim groups) {
  const char *weights = t->quant ? arena_printf(t->gen->arena, "_%dbit", t->quant->bits) : "";
  const char *name = arena_printf(t->gen->arena, "matmul_thin_%s%s_%dx%d_w%d_s%d", t->uses_mma ? "mma" : "fma", weights,
                                  t->rows, COLUMNS, t->subgroups, t->slot_count);
  KirBuilder *k = t->k = gen_begin(t->gen, name, t->subgroups * WARP_SIZE);
  gen_grid(t->gen, groups, dim_const(1), dim_const(1));
  bool holds_little = t->rows <= (t->uses_mma ? FRAGMENT_COLUMNS : 1);
  kir_kernel(k)->groups_per_sm = UNIT_THREADS / WARP_SIZE / MAX(t->subgroups, 2) / (holds_little ? 1 : 2);
  k_shared(k, t->subgroups * t->rows * COLUMNS * 4, VECTOR_BYTES);
  Val at[2] = {k_int(k, 0), k_group(k, 0)};
  Dim extents[] = {t->problem->batch, dim_ceil_div(t->problem->n, dim_const(COLUMNS))};
  if (!dim_is(extents[0], 1)) gen_unflatten(t->gen, at[1], 2, extents, at);
  t->tile = (TileOrigin){at[0], k_int(k, 0), k_times(k, at[1], COLUMNS)};
  t->subgroup = k_over(k, k_thread(k), WARP_SIZE);
  t->quad = k_modulo(k, k_thread(k), QUAD);
  t->pair = k_over(k, k_modulo(k, k_thread(k), WARP_SIZE), QUAD);
  t->first_depth =
      k_times(k, k_add(k, k_times(k, t->subgroup, (int64_t)QUAD * t->slot_count), t->quad), t->piece_depth);
  int sums = t->uses_mma ? 4 * (int)ceil_div(t->rows, FRAGMENT_COLUMNS) : 2 * t->rows;
  t->sums = k_variables(k, KIR_F32, sums);
  for (int i = 0; i < sums; i++) k_set(k, t->sums + i, k_real(k, KIR_F32, 0));
  for (int i = 0; i < t->slot_count; i++) {
    int table = t->scale_count * t->scale_words;
    Var words = k_variables(k, KIR_I32, 2 * PIECE_WORDS + 2 * table);
    t->slots[i] = (Slot){words, words + 2 * PIECE_WORDS, words + 2 * PIECE_WORDS + table};
  }
}

void generate_thin(const GemmProblem *problem) {
  const Step *step = problem->step;
  Thin t = {problem,
            problem->gen,
            .a = &step->gemm.a,
            .b = &step->gemm.b,
            .uses_mma = problem->type != DT_F32 && problem->uses_mma,
            .rows = row_capacity(problem),
            .piece_depth = problem->vector_length};
  if (t.b->quant.bits) {
    t.quant = &t.b->quant;
    t.piece_depth = QUANT_VECTOR_BITS / t.quant->bits;
    t.scale_count = (int)ceil_div(t.piece_depth, t.quant->block_size);
    t.scale_words = dtype_size(problem->type) / 2;
  }
  Dim groups = dim_mul(problem->batch, dim_ceil_div(problem->n, dim_const(COLUMNS)));
  divide_depth(&t, dim_hint(groups));
  begin(&t, groups);
  for (int slot = 0; slot < t.slot_count; slot++) fill_slot(&t, k_int(t.k, 0), slot);
  prefetch_weights(&t);
  Evaluator *epilogue = evaluator_create(t.gen, &step->body, 1);
  Point first = output_point(&t, 0);
  evaluator_preload(epilogue, &first, PRELOAD_WEIGHTS);
  struct Rows *prologue = step->prologue ? prologue_prepare(t.gen) : NULL;
  gen_await_inputs(t.gen);
  evaluator_preload(epilogue, &first, PRELOAD_ALL);
  if (prologue) prologue_run(prologue);
  run_main_loop(&t);
  share_sums(&t);
  finish(&t, epilogue);
}
