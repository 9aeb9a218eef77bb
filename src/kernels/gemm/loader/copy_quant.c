// Copies quantised weights into a stage as they are, and dequantises them into B fragments.
#include "kernels/gemm/loader/copy_quant.h"

static const Quantization *quant_of(const GemmProblem *problem) { return &problem->step->gemm.b.quant; }
static int vector_k(const GemmProblem *problem) { return QUANT_VECTOR_BITS / quant_of(problem)->bits; }
static int k_tile_vectors(const GemmProblem *problem) { return problem->tile_k / vector_k(problem); }
static int k_tile_blocks(const GemmProblem *problem) {
  return (int)ceil_div(problem->tile_k, quant_of(problem)->block_size);
}

// The byte of a table within the weights of a stage. Table 0 holds the scales, and table 1 the zero points.
static int table_start(const GemmProblem *problem, int columns, int table) {
  return columns *
         (k_tile_vectors(problem) * VECTOR_BYTES + table * k_tile_blocks(problem) * dtype_size(problem->type));
}

int quant_k_tile_bytes(const GemmProblem *problem, int columns) {
  return (int)round_up(table_start(problem, columns, quant_of(problem)->zero_points ? 2 : 1), K_TILE_BYTES);
}

static Val is_inside(const GemmProblem *problem, bool may_overrun, Val column, Val k_index) {
  Val mask = gen_below(problem->gen, column, problem->n, problem->config.tile_n);
  return k_both(problem->gen->k, mask, may_overrun ? gen_below(problem->gen, k_index, problem->k, 0) : 0);
}

// Shares out `count` copies: returns this thread's in the pass that starts at `first`, and a mask if it may have none.
static Val copy_number(KirBuilder *k, int first, int count, Val *exists) {
  Val number = k_plus(k, k_thread(k), first);
  *exists = first + kir_kernel(k)->threads > count ? k_with(k, KIR_LT, number, count) : 0;
  return number;
}

void quant_k_tile_copy(const GemmProblem *problem, AsyncCopies *copies, const TileOrigin *tile, int run, Val k_tile,
                       bool may_overrun, Val to) {
  Gen *gen = problem->gen;
  KirBuilder *k = gen->k;
  const Matrix *b = &problem->step->gemm.b;
  int columns = problem->config.tile_n, vectors = k_tile_vectors(problem), threads = kir_kernel(k)->threads;
  Val first_k = k_times(k, k_tile, problem->tile_k), exists;
  for (int first = 0; first < columns * vectors; first += threads) {
    Val number = copy_number(k, first, columns * vectors, &exists);
    Val row = k_over(k, number, vectors), vector = k_modulo(k, number, vectors);
    Val column = k_add(k, tile->column, permuted_column(k, row, run));
    Val index = k_add(k, k_mul(k, gemm_b_column(k, tile, column), gen_size(gen, b->column_stride)),
                      k_times(k, vector, VECTOR_BYTES / 4));
    index = k_add(k, index, k_times(k, k_tile, vectors * VECTOR_BYTES / 4));
    Val byte = k_times(k, k_add(k, k_times(k, vector, columns), row), VECTOR_BYTES);
    async_copy_if(copies, exists, k_add(k, to, byte), gen_element(gen, b->buffer, index),
                  is_inside(problem, may_overrun, column, k_add(k, first_k, k_times(k, vector, vector_k(problem)))));
  }
  int vectors_n = columns / problem->vector_length, count = k_tile_blocks(problem) * vectors_n;
  for (int first = 0; first < count; first += threads) {
    Val number = copy_number(k, first, count, &exists);
    Val column = k_add(k, tile->column, k_times(k, k_modulo(k, number, vectors_n), problem->vector_length));
    Val k_index = k_add(k, first_k, k_times(k, k_over(k, number, vectors_n), b->quant.block_size));
    Val index = block_scale_index(k, &b->quant, gemm_b_column(k, tile, column), k_index),
        byte = k_add(k, to, k_times(k, number, VECTOR_BYTES));
    for (int table = 0; table < (b->quant.zero_points ? 2 : 1); table++)
      async_copy_if(copies, exists, k_plus(k, byte, table_start(problem, columns, table)),
                    gen_element(gen, table ? b->quant.zero_points : b->quant.scales, index),
                    is_inside(problem, may_overrun, column, k_index));
  }
}

static void read_words(QuantKTile *k_tile) {
  const GemmProblem *problem = k_tile->acc->problem;
  KirBuilder *k = problem->gen->k;
  int count = MIN(k_tile->acc->fragments_n, 4);
  Val row = k_add(k, k_tile->column, k_modulo(k, k_thread(k), (int64_t)count * FRAGMENT_COLUMNS));
  Val byte = k_add(k, k_add(k, k_tile->start, k_times(k, row, VECTOR_BYTES)),
                   k_times(k, k_tile->vector, (int64_t)problem->config.tile_n * VECTOR_BYTES));
  for (int first = 0; first < k_tile->acc->fragments_n; first += count) {
    Val rows = k_plus(k, byte, (int64_t)first * FRAGMENT_COLUMNS * VECTOR_BYTES);
    Val words = k_ldmatrix(k, rows, count, false);
    for (int i = 0; i < count; i++) k_tile->words[first + i] = words + i;
  }
}

static void read_scales(QuantKTile *k_tile) {
  const GemmProblem *problem = k_tile->acc->problem;
  KirBuilder *k = problem->gen->k;
  int columns = problem->config.tile_n, size = dtype_size(problem->type), run = k_tile->acc->run;
  Val column = k_add(k, k_tile->column, permuted_column(k, k_over(k, k_modulo(k, k_thread(k), WARP_SIZE), 4), run));
  Val byte =
      k_add(k, k_add(k, k_tile->start, k_times(k, column, size)), k_times(k, k_tile->block, (int64_t)columns * size));
  for (int i = 0; i < k_tile->acc->fragments_n; i++) {
    int further = (i / (run / 2) * 4 * run + i % (run / 2) * 2) * size;
    k_tile->scales[i].scales =
        k_load(k, k_shared_at(k_plus(k, byte, table_start(problem, columns, 0) + further)), size, 0);
    if (quant_of(problem)->zero_points)
      k_tile->scales[i].zeros =
          k_load(k, k_shared_at(k_plus(k, byte, table_start(problem, columns, 1) + further)), size, 0);
  }
}

void quant_k_tile_dequantize(QuantKTile *k_tile, Val step, Val *operands) {
  const GemmProblem *problem = k_tile->acc->problem;
  const Quantization *quant = quant_of(problem);
  KirBuilder *k = problem->gen->k;
  int step_k = 2 * problem->vector_length, vector_steps = vector_k(problem) / step_k;
  Val vector = k_over(k, step, vector_steps);
  Val block = k_tile_blocks(problem) > 1 ? k_over(k, step, quant->block_size / step_k) : k_int(k, 0);
  bool is_new_vector = vector != k_tile->vector, is_new_block = block != k_tile->block;
  k_tile->vector = vector;
  k_tile->block = block;
  if (is_new_vector) read_words(k_tile);
  if (is_new_block) read_scales(k_tile);
  Val shift = k_times(k, k_modulo(k, step, vector_steps), quant_shift(quant->bits, 2 * quant->interleave));
  for (int i = 0; i < 2 * k_tile->acc->fragments_n; i++) {
    Val word = k_binary(k, KIR_USHR, k_tile->words[i / 2], shift);
    operands[i] = round_for_tf32(k, problem->type, dequantize_operand(k, quant, word, k_tile->scales[i / 2], i % 2));
  }
}
