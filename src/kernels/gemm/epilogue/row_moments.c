// Merges the moments of a row's blocks, for a matmul into which a norm is folded (plan/norms/fold.c). The four lanes
// that hold a row of the accumulators share its blocks.
#include "kernels/gemm/epilogue/epilogue.h"

enum { QUAD = 4 };

static void sum_over_quads(KirBuilder *k, Val *values, int count) {
  for (int bit = 1; bit < QUAD; bit *= 2)
    for (int i = 0; i < count; i++) values[i] = k_add(k, values[i], k_shuffle_xor(k, values[i], bit));
}

void epilogue_find_moments(const Epilogue *epilogue, Point *rows, int count) {
  const GemmProblem *problem = epilogue->problem;
  const FoldedNorm *norm = &problem->step->gemm.norm;
  Gen *gen = problem->gen;
  KirBuilder *k = gen->k;
  int blocks = (int)problem->k.constant / NORM_BLOCK, own = (int)ceil_div(blocks, QUAD);
  Val lane = k_modulo(k, k_thread(k), QUAD), m = gen_size(gen, problem->m), zero = k_real(k, KIR_F32, 0);
  Val has_last = gen_below(gen, k_plus(k, lane, (int64_t)(own - 1) * QUAD), dim_const(blocks), QUAD);
  Val *block_means = NEW(gen->arena, Val, count * own), *means = NEW(gen->arena, Val, count);
  Val *squares = NEW(gen->arena, Val, count);
  for (int row = 0; row < count; row++) {
    means[row] = squares[row] = zero;
    for (int i = 0; i < own; i++) {
      Val mask = k_both(k, rows[row].inside[1], i == own - 1 ? has_last : 0);
      for (int is_mean = 0; is_mean <= norm->is_centred; is_mean++) {
        Val index = k_add(k, k_add(k, k_mul(k, lane, m), rows[row].at[1]), k_times(k, m, i * QUAD + is_mean * blocks));
        Val value =
            element_unpack(k, DT_F32, elements_load(k, DT_F32, gen_element(gen, norm->blocks, index), 1, mask), 0);
        Val *sum = is_mean ? &means[row] : &squares[row];
        *sum = k_add(k, *sum, block_means[row * own + i] = value);
      }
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
