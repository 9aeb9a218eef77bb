// Merges the moments of a row's blocks, for a matmul into which a norm is folded (plan/norms/fold.c). The four lanes
// that hold a row of the accumulators share its blocks.
#include "kernels/gemm/epilogue/epilogue.h"

enum { QUAD = 4 };

static void sum_over_quads(KirBuilder *k, Val *values, int count) {
  for (int bit = 1; bit < QUAD; bit *= 2)
    for (int i = 0; i < count; i++) values[i] = k_add(k, values[i], k_shuffle_xor(k, values[i], bit));
}

static int block_count(const GemmProblem *problem) { return (int)problem->k.constant / NORM_BLOCK; }
static int own_blocks(const GemmProblem *problem) { return (int)ceil_div(block_count(problem), QUAD); }

static Val has_last_block(const GemmProblem *problem) {
  KirBuilder *k = problem->gen->k;
  Val last = k_plus(k, k_modulo(k, k_thread(k), QUAD), (int64_t)(own_blocks(problem) - 1) * QUAD);
  return gen_below(problem->gen, last, dim_const(block_count(problem)), QUAD);
}

int epilogue_moment_words(const Epilogue *epilogue) {
  return own_blocks(epilogue->problem) * (1 + epilogue->problem->step->gemm.norm.is_centred);
}

// The values lie as [squares or means, row, block].
const Val *epilogue_load_moments(const Epilogue *epilogue, const Point *rows, int count) {
  const GemmProblem *problem = epilogue->problem;
  const FoldedNorm *norm = &problem->step->gemm.norm;
  Gen *gen = problem->gen;
  KirBuilder *k = gen->k;
  int blocks = block_count(problem), own = own_blocks(problem);
  Val lane = k_modulo(k, k_thread(k), QUAD), m = gen_size(gen, problem->m), has_last = has_last_block(problem);
  Val *loaded = NEW(gen->arena, Val, count * epilogue_moment_words(epilogue));
  for (int row = 0; row < count; row++) {
    for (int i = 0; i < own; i++) {
      Val mask = k_both(k, rows[row].inside[1], i == own - 1 ? has_last : 0);
      for (int is_mean = 0; is_mean <= norm->is_centred; is_mean++) {
        Val index = k_add(k, k_add(k, k_mul(k, lane, m), rows[row].at[1]), k_times(k, m, i * QUAD + is_mean * blocks));
        loaded[(is_mean * count + row) * own + i] =
            element_unpack(k, DT_F32, elements_load(k, DT_F32, gen_element(gen, norm->blocks, index), 1, mask), 0);
      }
    }
  }
  return loaded;
}

void epilogue_merge_moments(const Epilogue *epilogue, Point *rows, int count, const Val *loaded) {
  const GemmProblem *problem = epilogue->problem;
  const FoldedNorm *norm = &problem->step->gemm.norm;
  KirBuilder *k = problem->gen->k;
  int blocks = block_count(problem), own = own_blocks(problem);
  Val zero = k_real(k, KIR_F32, 0), has_last = has_last_block(problem);
  const Val *block_means = loaded + count * own;
  Val *means = NEW(problem->gen->arena, Val, count), *squares = NEW(problem->gen->arena, Val, count);
  for (int row = 0; row < count; row++) {
    means[row] = squares[row] = zero;
    for (int i = row * own; i < (row + 1) * own; i++) {
      squares[row] = k_add(k, squares[row], loaded[i]);
      if (norm->is_centred) means[row] = k_add(k, means[row], block_means[i]);
    }
  }
  if (norm->is_centred) sum_over_quads(k, means, count);
  for (int row = 0; row < count && norm->is_centred; row++) {
    means[row] = k_mul(k, means[row], k_real(k, KIR_F32, 1.0 / blocks));
    Val between = zero;
    for (int i = 0; i < own; i++) {
      Val distance = k_sub(k, block_means[row * own + i], means[row]);
      if (i == own - 1 && has_last) distance = k_select(k, has_last, distance, zero);
      between = k_fma(k, distance, distance, between);
    }
    squares[row] = k_fma(k, between, k_real(k, KIR_F32, NORM_BLOCK), squares[row]);
  }
  sum_over_quads(k, squares, count);
  for (int row = 0; row < count; row++) {
    Val variance = k_fma(k, squares[row], k_real(k, KIR_F32, 1.0 / (double)problem->k.constant),
                         k_real(k, KIR_F32, norm->epsilon));
    Val inverse = k_unary(k, KIR_FAST_RSQRT, variance);
    if (norm->is_centred) {
      // A constant row becomes the shift alone. Its inverse, which only epsilon bounds, would magnify the rounding of
      // x * gain. Halves that differ at all have larger squares than the rounding of their mean leaves.
      Val noise = k_mul(k, means[row], k_real(k, KIR_F32, 0x1p-14));
      inverse = k_select(k, k_binary(k, KIR_LT, squares[row], k_mul(k, noise, noise)), zero, inverse);
    }
    rows[row].moments[0] = inverse;
    rows[row].moments[1] = means[row];
  }
}

void epilogue_store_moments(const Epilogue *epilogue, const Point *row, Val mask) {
  Gen *gen = epilogue->problem->gen;
  const FoldedNorm *norm = &gen->step->gemm.norm;
  for (int i = 0; i <= norm->is_centred; i++) {
    Val index = k_add(gen->k, row->at[1], gen_size(gen, dim_times(epilogue->problem->m, i)));
    elements_store(gen->k, DT_F32, gen_element_to_write(gen, norm->moments, index), 1, &row->moments[i],
                   k_both(gen->k, row->inside[1], mask));
  }
}
