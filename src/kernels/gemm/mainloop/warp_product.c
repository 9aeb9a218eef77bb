// The ldmatrix addresses of a warp's fragments, and its sums in 32 or 16 bits.
#include "kernels/gemm/mainloop/warp_product.h"

#include "kernels/primitives/fragments.h"

static int half_sum_words(const Accumulators *acc) {
  return gemm_sums_halves(acc->problem) ? 2 * acc->fragments_m * acc->fragments_n : 0;
}

WarpProduct warp_product_start(const Accumulators *acc, Val row, Val column) {
  KirBuilder *k = acc->problem->gen->k;
  WarpProduct w = {acc, k_modulo(k, k_thread(k), WARP_SIZE), row, column, k_variables(k, KIR_I32, half_sum_words(acc))};
  for (int i = 0; i < half_sum_words(acc); i++) k_set(k, w.half_sums + i, k_int(k, 0));
  return w;
}

void warp_product_finish(const WarpProduct *w) {
  KirBuilder *k = w->acc->problem->gen->k;
  for (int i = 0; i < 2 * half_sum_words(w->acc); i++)
    k_set(k, w->acc->first + i, k_unpack_half(k, DT_F16, k_get(k, w->half_sums + i / 2), i % 2));
}

// Loads 16 rows of A or columns of B, which start `further` after `first`.
static Val load_fragments(const WarpProduct *w, LdmatrixTile which, Val tile, Val step, Val first, int further) {
  KirBuilder *k = w->acc->problem->gen->k;
  LdmatrixLane at = ldmatrix_lane(k, which, w->acc->problem->type, w->lane);
  if (which == LDMATRIX_A || which == LDMATRIX_B_PAIR) {
    Val byte = swizzled_byte(k, at.row, k_add(k, at.vector, k_times(k, step, 2)));
    byte = k_add(k, byte, k_times(k, first, K_TILE_BYTES));
    return ldmatrix_x4(k, k_plus(k, k_add(k, tile, byte), (int64_t)further * K_TILE_BYTES), false);
  }
  Val vector = k_plus(k, k_add(k, k_over(k, first, 8), at.vector), further / 8);
  Val byte = swizzled_byte(k, at.row, k_modulo(k, vector, K_TILE_VECTORS));
  byte = k_add(k, byte, k_times(k, k_over(k, vector, K_TILE_VECTORS), (int64_t)PANEL_COLUMNS * K_TILE_BYTES));
  return ldmatrix_x4(k, k_add(k, k_add(k, tile, byte), k_times(k, step, (int64_t)16 * K_TILE_BYTES)), true);
}

Val warp_product_load_a(const WarpProduct *w, Val tile, Val step, int fragment) {
  LdmatrixTile which = w->acc->problem->a_is_m_major ? LDMATRIX_A_TRANSPOSED : LDMATRIX_A;
  return load_fragments(w, which, tile, step, w->row, fragment * w->acc->pitch);
}

Val warp_product_load_b_pair(const WarpProduct *w, Val tile, Val step, int pair) {
  LdmatrixTile which = w->acc->problem->b_is_n_major ? LDMATRIX_B_PAIR_TRANSPOSED : LDMATRIX_B_PAIR;
  return load_fragments(w, which, tile, step, w->column, 2 * FRAGMENT_COLUMNS * pair);
}

void warp_product_add(const WarpProduct *w, int m, int n, const Val *a, const Val *b) {
  const GemmProblem *problem = w->acc->problem;
  if (gemm_sums_halves(problem))
    warp_mma_into_halves(problem->gen->k, w->half_sums + 2 * (m * w->acc->fragments_n + n), a, b);
  else
    warp_mma(problem->gen->k, accumulators_fragment(w->acc, m, n), problem->type, a, b);
}
