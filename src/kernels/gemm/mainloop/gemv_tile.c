// The addresses, products and epilogue of the GEMV kernels, which differ in how weights reach the registers.
#include "kernels/gemm/mainloop/gemv_tile.h"

#include "kernels/primitives/fragments.h"

enum { MAX_FMA_ROWS = 4, MAX_DENSE_ROWS = 8, MAX_ROWS = 16 };

static bool uses_mma(const GemmProblem *problem) {
  return problem->uses_mma ? problem->type != DT_F32 : problem->type == DT_F16 && problem->gen->target->has_fragments;
}

int gemv_row_limit(const GemmProblem *problem) {
  const Matrix *b = &problem->step->gemm.b;
  if (problem->step->kind != STEP_MATMUL || b->buffer->kind != BUFFER_WEIGHT || !dtype_is_float(problem->type))
    return 0;
  if (!dim_is_const(problem->k) || problem->a_is_m_major || problem->b_is_n_major || problem->type == DT_F64) return 0;
  int limit = !uses_mma(problem) ? MAX_FMA_ROWS : b->quant.bits ? MAX_ROWS : MAX_DENSE_ROWS;
  if (b->quant.bits) return limit;
  // The tiled GEMMs read dense weights well enough that a kernel made for a large M may also serve a small one.
  return dim_hint(problem->m) <= limit && allows_dense_gemv(problem->gen->plan->kernel_options) ? limit : 0;
}

// The largest M that the kernel must serve.
static int row_capacity(const GemmProblem *problem) {
  if (dim_is_const(problem->m)) return (int)problem->m.constant;
  int capacity = uses_mma(problem) && !problem->step->prologue ? FRAGMENT_COLUMNS : 1;
  while (!dim_decide_le(problem->m, dim_const(capacity))) capacity *= uses_mma(problem) ? 2 : MAX_FMA_ROWS;
  return capacity;
}

Gemv gemv_create(const GemmProblem *problem) {
  Gemv g = {problem,
            problem->gen,
            .a = &problem->step->gemm.a,
            .b = &problem->step->gemm.b,
            .uses_mma = uses_mma(problem),
            .rows = row_capacity(problem),
            .vector_k = problem->vector_length,
            .part_count = 2,
            .warps_n = 1};
  if (g.b->quant.bits) {
    g.quant = &g.b->quant;
    g.vector_k = QUANT_VECTOR_BITS / g.quant->bits;
    g.part_count += (int)ceil_div(g.vector_k, g.quant->block_size) * gemv_table_count(&g);
  }
  g.steps = ceil_div(problem->k.constant, (int64_t)GEMV_QUAD * g.vector_k);
  return g;
}

// A single row fills only one of the 8 columns of the B operand, and a vector of quantised weights takes several MMAs
// with a piece of that row each. So the pieces lie side by side in B, which needs one load in place of several. Each
// piece has accumulators of its own, in which only its column counts. Returns 1 where this does not apply.
static int piece_count(const Gemv *g) {
  return g->uses_mma && g->rows == 1 ? g->vector_k / g->problem->vector_length : 1;
}

// Whether the row is multiplied by the 4-bit levels themselves, and each block's sum then by its scale.
static bool scales_sums(const Gemv *g) {
  return piece_count(g) > 1 && g->problem->type == DT_F16 && g->quant->bits == 4 && !g->quant->format &&
         g->quant->block_size >= g->vector_k;
}

static int accumulator_count(const Gemv *g) {
  if (scales_sums(g)) return 4;
  if (piece_count(g) > 1) return 4 * piece_count(g);
  return g->uses_mma ? 4 * (int)ceil_div(g->rows, FRAGMENT_COLUMNS) : 2 * g->rows;
}

void gemv_begin(Gemv *g, const char *family, Dim workgroups) {
  const char *weights = g->quant ? arena_printf(g->gen->arena, "_%dbit", g->quant->bits) : "";
  const char *name =
      arena_printf(g->gen->arena, "matmul_gemv_%s%s_%dx%d_w%d_s%d%s", g->uses_mma ? "mma" : "fma", weights, g->rows,
                   gemv_tile_columns(g), g->warps_k * g->warps_n, g->stage_count, family);
  KirBuilder *k = g->k = gen_begin(g->gen, name, gemv_threads(g));
  gen_grid(g->gen, workgroups, dim_const(1), dim_const(1));
  Val warp = k_over(k, k_thread(k), WARP_SIZE);
  g->warp_k = g->warps_n > 1 ? k_modulo(k, warp, g->warps_k) : warp;
  g->warp_n = g->warps_n > 1 ? k_over(k, warp, g->warps_k) : k_int(k, 0);
  g->quad_lane = k_modulo(k, k_thread(k), GEMV_QUAD);
  g->column_pair = k_over(k, k_modulo(k, k_thread(k), WARP_SIZE), GEMV_QUAD);
  Val vector = k_add(k, k_times(k, g->warp_k, (int64_t)GEMV_QUAD * g->stage_count), g->quad_lane);
  g->first_k = k_times(k, vector, g->vector_k);
  g->stage_k = GEMV_QUAD * g->vector_k;
  g->acc = k_variables(k, KIR_F32, accumulator_count(g));
}

void gemv_clear(const Gemv *g) {
  for (int i = 0; i < accumulator_count(g); i++) k_set(g->k, g->acc + i, k_real(g->k, KIR_F32, 0));
}

// A warp's stages are adjacent along K, so that they share cache lines, which limit how many loads can be in flight.
static Val k_index_of(const Gemv *g, Val iteration, int stage) {
  Val start = k_add(g->k, g->first_k, k_times(g->k, iteration, gemv_iteration_k(g)));
  return k_plus(g->k, start, (int64_t)stage * g->stage_k);
}

// The mask for the end of K, or no value where the whole step lies within K.
static Val within_k(const Gemv *g, Val iteration, int stage, Val k_index) {
  int64_t number = g->iterations - 1;
  k_is_const(g->k, iteration, &number);
  int64_t end = (number + 1) * gemv_iteration_k(g) - (int64_t)(g->stage_count - 1 - stage) * g->stage_k;
  return end <= g->problem->k.constant ? 0 : gen_below(g->gen, k_index, g->problem->k, 0);
}

// Rows of A and columns of B past the last are clamped to it: they reach only accumulators that are never stored.
static Val clamped(const Gemv *g, Val line, Dim count, int granule) {
  if (dim_is(count, 1)) return k_int(g->k, 0);
  if (dim_proves_multiple(count, granule)) return line;
  return k_binary(g->k, KIR_MIN, line, gen_size(g->gen, dim_plus(count, -1)));
}

static KirAddress element_at(const Gemv *g, const Matrix *matrix, Val line, Dim stride, Val along) {
  KirBuilder *k = g->k;
  Val start =
      k_add(k, gemm_batch_offset(g->problem, &g->tile, matrix->offset), k_mul(k, line, gen_size(g->gen, stride)));
  return gen_element(g->gen, matrix->buffer, k_add(k, start, along));
}

KirAddress gemv_weights_at(const Gemv *g, Val column, Val k_index) {
  Val along = g->quant ? k_over(g->k, k_index, 32 / g->quant->bits) : k_index;
  column = gemm_b_column(g->k, &g->tile, clamped(g, column, g->problem->n, GEMV_WARP_COLUMNS));
  return element_at(g, g->b, column, g->b->column_stride, along);
}

static int multiplied_rows(const Gemv *g) { return g->uses_mma ? (int)round_up(g->rows, FRAGMENT_COLUMNS) : g->rows; }

KirAddress gemv_input_at(const Gemv *g, Val row, Val k_index) {
  return element_at(g, g->a, clamped(g, row, g->problem->m, multiplied_rows(g)), g->a->row_stride, k_index);
}

int gemv_part_bytes(const Gemv *g, int part) { return part < 2 ? VECTOR_BYTES : 2 * dtype_size(g->problem->type); }

Val gemv_locate_step(const Gemv *g, Val column, Val iteration, int stage, GemvPart *parts) {
  KirBuilder *k = g->k;
  Val k_index = k_index_of(g, iteration, stage);
  column = k_add(k, column, k_times(k, g->warp_n, GEMV_WARP_COLUMNS));
  // The tables of scales end with the last warp's columns.
  Dim padded = dim_round_up(g->problem->n, GEMV_WARP_COLUMNS);
  if (!dim_proves_multiple(padded, gemv_tile_columns(g)))
    column = k_binary(k, KIR_MIN, column, gen_size(g->gen, dim_plus(padded, -GEMV_WARP_COLUMNS)));
  column = k_add(k, column, k_times(k, g->column_pair, 2));
  for (int side = 0; side < 2; side++) parts[side].address = gemv_weights_at(g, k_plus(k, column, side), k_index);
  for (int i = 0; i < g->part_count - 2; i++) {
    Val index = block_scale_index(k, g->quant, gemm_b_column(k, &g->tile, column),
                                  k_plus(k, k_index, i / gemv_table_count(g) * g->quant->block_size));
    parts[2 + i].address =
        gen_element(g->gen, i % gemv_table_count(g) ? g->quant->zero_points : g->quant->scales, index);
  }
  for (int i = 0; i < g->part_count; i++) parts[i].bytes = gemv_part_bytes(g, i);
  return within_k(g, iteration, stage, k_index);
}

// Where one operand word of a column's quantised weights comes from.
typedef struct PackedOperand {
  Val word;
  BlockScale scale;
  int number; // among the operand words of `word`
} PackedOperand;

// Of the four operand words that start at the vector's element `first`.
static PackedOperand packed_operand(const Gemv *g, const GemvStep *step, int side, int first, int which) {
  const Val *vector = step->words[side];
  int bits = g->quant->bits, vector_length = g->problem->vector_length, per_word = vector_length / GEMV_VECTOR_WORDS;
  int part = 2 + (int)(first / g->quant->block_size) * gemv_table_count(g);
  bool is_wide = g->problem->type == DT_F32;
  BlockScale scale = {.scales = step->words[part][is_wide ? side : 0], .position = is_wide ? 0 : side};
  if (g->quant->zero_points) scale.zeros = step->words[part + 1][is_wide ? side : 0];
  if (g->quant->interleave) return (PackedOperand){vector[which], scale, first / vector_length};
  int within = which * per_word % MIN(vector_length, 32 / bits), start = first + which * per_word - within;
  Val word = k_with(g->k, KIR_USHR, vector[start * bits / 32], quant_shift(bits, start % (32 / bits)));
  return (PackedOperand){word, scale, within / per_word};
}

// Writes those four words, dequantised if need be.
static void take_weights(const Gemv *g, const GemvStep *step, int side, int first, Val *words) {
  for (int i = 0; i < GEMV_VECTOR_WORDS; i++) {
    PackedOperand packed = g->quant ? packed_operand(g, step, side, first, i) : (PackedOperand){0};
    words[i] =
        g->quant ? dequantize_operand(g->k, g->quant, packed.word, packed.scale, packed.number) : step->words[side][i];
  }
}

// Their elements, for FMA. Rounding each to a half would take most of the time of a device that does it with integers.
static void take_floats(const Gemv *g, const GemvStep *step, int side, int first, Val *values) {
  int per_word = g->problem->vector_length / GEMV_VECTOR_WORDS;
  bool takes_words = !g->quant || dequantizes_in_pairs(g->gen->target, g->quant);
  Val words[GEMV_VECTOR_WORDS] = {0};
  if (takes_words) take_weights(g, step, side, first, words);
  for (int i = 0; i < g->problem->vector_length; i++) {
    PackedOperand packed = takes_words ? (PackedOperand){0} : packed_operand(g, step, side, first, i / per_word);
    values[i] = takes_words ? element_unpack(g->k, g->problem->type, words[i / per_word], i % per_word)
                            : dequantize_float(g->k, g->quant, packed.word, packed.scale,
                                               packed.number * per_word + i % per_word);
  }
}

static Val load_row(const Gemv *g, Val row, Val k_index, Val mask) {
  KirBuilder *k = g->k;
  if (!g->a_pitch) return k_load(k, gemv_input_at(g, row, k_index), VECTOR_BYTES, mask);
  Val line = k_times(k, clamped(g, row, dim_const(g->rows), multiplied_rows(g)), g->a_pitch);
  Val byte = k_add(k, line, k_times(k, k_index, dtype_size(g->problem->type)));
  return k_load(k, k_shared_at(k_plus(k, byte, g->a_byte)), VECTOR_BYTES, mask);
}

static void add_products(const Gemv *g, Var acc, const Val *left, const Val *right, const Val *x) {
  for (int i = 0; i < GEMV_VECTOR_WORDS; i += 2)
    warp_mma(g->k, acc, g->problem->type, (Val[]){left[i], right[i], left[i + 1], right[i + 1]}, x + i);
}

static void multiply_with_mma(const Gemv *g, const Val *left, const Val *right, Val k_index, Val mask) {
  for (int row = 0; row < g->rows; row += FRAGMENT_COLUMNS) {
    Val x = load_row(g, k_plus(g->k, g->column_pair, row), k_index, mask);
    add_products(g, g->acc + row / 2, left, right, (Val[]){x, x + 1, x + 2, x + 3});
  }
}

static void multiply_with_fma(const Gemv *g, const Val *left, const Val *right, Val k_index, Val mask) {
  KirBuilder *k = g->k;
  for (int row = 0; row < g->rows; row++) {
    Val x = load_row(g, k_int(k, row), k_index, mask);
    for (int side = 0; side < 2; side++) {
      Val sum = k_get(k, g->acc + 2 * row + side);
      for (int i = 0; i < g->problem->vector_length; i++)
        sum = k_fma(k, (side ? right : left)[i], element_unpack(k, g->problem->type, x, i), sum);
      k_set(k, g->acc + 2 * row + side, sum);
    }
  }
}

static void multiply_pieces(const Gemv *g, const GemvStep *step, Val iteration, int stage) {
  KirBuilder *k = g->k;
  int length = g->problem->vector_length;
  Val k_index =
      k_add(k, k_index_of(g, iteration, stage), k_times(k, k_modulo(k, g->column_pair, piece_count(g)), length));
  Val x = load_row(g, k_int(k, 0), k_index, within_k(g, iteration, stage, k_index));
  for (int piece = 0; piece < piece_count(g); piece++) {
    Val left[GEMV_VECTOR_WORDS], right[GEMV_VECTOR_WORDS];
    take_weights(g, step, 0, piece * length, left);
    take_weights(g, step, 1, piece * length, right);
    add_products(g, g->acc + 4 * piece, left, right, (Val[]){x, x + 1, x + 2, x + 3});
  }
}

// The words of the row that meet the low levels of a vector's half in an even column of B, or else its high levels.
static void load_level_partners(const Gemv *g, Val iteration, int stage, int half, Val is_own, Val *words) {
  KirBuilder *k = g->k;
  Val is_high = k_modulo(k, g->column_pair, 2), loaded[2];
  for (int i = 0; i < (g->quant->interleave ? 1 : 2); i++) {
    Val piece = k_plus(k, g->quant->interleave ? is_high : k_int(k, i), 2 * half);
    Val k_index = k_add(k, k_index_of(g, iteration, stage), k_times(k, piece, g->problem->vector_length));
    loaded[i] = load_row(g, k_int(k, 0), k_index, k_both(k, is_own, within_k(g, iteration, stage, k_index)));
  }
  for (int i = 0; i < GEMV_VECTOR_WORDS; i++) {
    Val low = g->quant->interleave ? 0 : loaded[i / 2] + i % 2 * 2;
    words[i] = low ? k_select(k, k_with(k, KIR_NE, is_high, 0), low + 1, low) : loaded[0] + i;
  }
}

// A level that is masked out of its word is a subnormal half, which tensor cores take as it is. That needs a third of
// the instructions of dequantising. A lane's vector is one block, and must not be added to those of the other lanes in
// its quad. So B is zero but in columns 2q and 2q + 1 of lane q's rows, which are the columns of that lane's sums. The
// two hold the pieces of the row that meet the low and the high levels of a byte. Without interleaving, a word of
// weights meets a single piece, and it is the pieces of the low and the high levels that are gathered from two.
static void multiply_levels(const Gemv *g, const GemvStep *step, Val iteration, int stage) {
  enum { LOW, HIGH, ROW, SUMS, LOW_LEVELS = 0x000F000F, ONES = 0x3C003C00 };
  KirBuilder *k = g->k;
  Var sums = k_variables(k, KIR_F32, 4 * SUMS);
  for (int i = 0; i < 4 * SUMS; i++) k_set(k, sums + i, k_real(k, KIR_F32, 0));
  Val is_own = k_binary(k, KIR_EQ, k_over(k, g->column_pair, 2), g->quad_lane), one = k_int(k, ONES);
  for (int byte = 0; byte < 2; byte++) {
    Val x[GEMV_VECTOR_WORDS];
    load_level_partners(g, iteration, stage, byte, is_own, x);
    for (int half = LOW; half <= HIGH; half++) {
      Val levels[2][GEMV_VECTOR_WORDS];
      for (int i = 0; i < 2 * GEMV_VECTOR_WORDS; i++) {
        int word = g->quant->interleave ? i / 2 : 2 * byte + i / 4,
            shift = 8 * (g->quant->interleave ? byte : i / 2 % 2);
        levels[i % 2][i / 2] =
            k_with(k, KIR_AND, k_with(k, KIR_USHR, step->words[i % 2][word], shift), LOW_LEVELS << 4 * half);
      }
      add_products(g, sums + 4 * half, levels[0], levels[1], x);
    }
    add_products(g, sums + 4 * ROW, (Val[]){one, one, one, one}, (Val[]){one, one, one, one}, x);
  }
  Val row_sum = k_get(k, sums + 4 * ROW);
  row_sum = k_add(k, row_sum, k_get(k, sums + 4 * ROW + 1));
  for (int side = 0; side < 2; side++) {
    Val zero_point = g->quant->zero_points ? k_unpack_half(k, DT_F16, step->words[3][0], side)
                                           : k_real(k, KIR_F32, g->quant->zero_point);
    Val sum = k_mul(k, k_unary(k, KIR_NEG, zero_point), row_sum);
    sum = k_fma(k, k_get(k, sums + 4 * LOW + 2 * side), k_real(k, KIR_F32, 0x1p24), sum);
    sum = k_fma(k, k_get(k, sums + 4 * HIGH + 2 * side + 1), k_real(k, KIR_F32, 0x1p20), sum);
    Val total = k_get(k, g->acc + 2 * side);
    k_set(k, g->acc + 2 * side, k_fma(k, sum, k_unpack_half(k, DT_F16, step->words[2][0], side), total));
  }
}

static Val quad_sum(KirBuilder *k, Val value) {
  for (int lanes = 1; lanes < GEMV_QUAD; lanes *= 2) value = k_add(k, value, k_shuffle_xor(k, value, lanes));
  return value;
}

// Leaves the sum of the pieces where a single row's result belongs.
static void add_pieces(const Gemv *g) {
  KirBuilder *k = g->k;
  for (int side = 0; side < 2; side++) {
    Val sum = 0;
    for (int piece = 0; piece < piece_count(g); piece += 2) {
      Var even = g->acc + 4 * piece + 2 * side;
      Val pair = k_add(k, k_get(k, even), k_get(k, even + 4 + 1));
      sum = piece ? k_add(k, sum, k_shuffle_xor(k, pair, piece / 2)) : pair;
    }
    k_set(k, g->acc + 2 * side, sum);
  }
}

void gemv_multiply(const Gemv *g, const GemvStep *step, Val iteration, int stage) {
  if (piece_count(g) > 1) {
    (scales_sums(g) ? multiply_levels : multiply_pieces)(g, step, iteration, stage);
    return;
  }
  for (int first = 0; first < g->vector_k; first += g->problem->vector_length) {
    Val left[MAX_VECTOR_WIDTH], right[MAX_VECTOR_WIDTH], k_index = k_plus(g->k, k_index_of(g, iteration, stage), first);
    for (int side = 0; side < 2; side++)
      (g->uses_mma ? take_weights : take_floats)(g, step, side, first, side ? right : left);
    (g->uses_mma ? multiply_with_mma : multiply_with_fma)(g, left, right, k_index,
                                                          within_k(g, iteration, stage, k_index));
  }
}

static int tile_elements(const Gemv *g) { return g->rows * gemv_tile_columns(g); }
int gemv_partials_bytes(const Gemv *g) { return g->warps_k * tile_elements(g) * 4; }

// Shared memory holds the partial sums as [warp along K, row, column].
static void share_pair(const Gemv *g, Val start, Val row, const Val *pair, Val mask) {
  KirBuilder *k = g->k;
  Val line = k_add(k, k_times(k, g->warp_k, g->rows), row);
  Val column = k_add(k, k_times(k, g->warp_n, GEMV_WARP_COLUMNS), k_times(k, g->column_pair, 2));
  Val byte = k_times(k, k_add(k, k_times(k, line, gemv_tile_columns(g)), column), 4);
  elements_store(k, DT_F32, k_shared_at(k_add(k, start, byte)), 2, pair, mask);
}

static void share_accumulators(const Gemv *g, Val start) {
  KirBuilder *k = g->k;
  if (piece_count(g) > 1 && !scales_sums(g)) add_pieces(g);
  for (int i = 0; i < (g->uses_mma ? MIN(g->rows, 2 * (int)ceil_div(g->rows, FRAGMENT_COLUMNS)) : g->rows); i++) {
    Val pair[2];
    for (int side = 0; side < 2; side++) {
      pair[side] = k_get(k, g->acc + (g->uses_mma ? i / 2 * 4 + i % 2 + 2 * side : 2 * i + side));
      if (!g->uses_mma || scales_sums(g)) pair[side] = quad_sum(k, pair[side]);
    }
    Val row = g->uses_mma ? k_plus(k, k_times(k, g->quad_lane, 2), i / 2 * FRAGMENT_COLUMNS + i % 2) : k_int(k, i);
    Val is_stored = g->uses_mma ? k_with(k, KIR_LT, row, g->rows) : k_with(k, KIR_EQ, g->quad_lane, 0);
    share_pair(g, start, row, pair, is_stored);
  }
  k_do(k, KIR_BARRIER);
}

// The output element of this thread, or its pair of them, in the pass that starts at element `first` of the tile.
static Point output_point(const Gemv *g, const Epilogue *epilogue, int first) {
  KirBuilder *k = g->k;
  int columns = gemv_tile_columns(g) / epilogue->width;
  Val element = k_plus(k, k_thread(k), first), column = k_over(k, g->tile.column, epilogue->width);
  Point point = {.at = {g->tile.batch, k_over(k, element, columns), k_add(k, column, k_modulo(k, element, columns))}};
  point.inside[1] = gen_below(g->gen, point.at[1], g->problem->m, 0);
  point.inside[2] = gen_below(g->gen, point.at[2], evaluator_extent(epilogue->evaluator, 2), columns);
  return point;
}

void gemv_preload(const Gemv *g, const Epilogue *epilogue, Preload which) {
  Point first = output_point(g, epilogue, 0);
  epilogue_preload(epilogue, &first, which);
}

void gemv_finish(const Gemv *g, const Epilogue *epilogue, Val partials_byte) {
  KirBuilder *k = g->k;
  share_accumulators(g, partials_byte);
  for (int first = 0; first < tile_elements(g) / epilogue->width; first += gemv_threads(g)) {
    Point point = output_point(g, epilogue, first);
    int mark = evaluator_mark(epilogue->evaluator);
    k_if(k, point.inside[1]);
    ValVector total = {{0}};
    for (int i = 0; i < g->warps_k; i++) {
      Val byte = k_times(k, k_plus(k, k_thread(k), first + i * tile_elements(g) / epilogue->width),
                         (int64_t)4 * epilogue->width);
      add_partial_sums(g->problem, &total, epilogue->width, k_shared_at(k_add(k, partials_byte, byte)), 0);
    }
    epilogue_run(epilogue, point, total.at);
    k_end(k);
    evaluator_forget(epilogue->evaluator, mark);
  }
}
