#include "kernels/gemm/wgmma_pipeline.h"

enum { STAGGER = 5 };

Val ring_stage(const Ring *r, Val turn) {
  return k_times(r->k, k_modulo(r->k, turn, r->config->stages), r->stage_bytes);
}

static Val tile_count(const Ring *r) {
  KirBuilder *k = r->k;
  if (!r->config->wgmma.is_persistent) return k_int(k, 1);
  Val left = k_sub(k, gen_size(r->problem->gen, gemm_tile_count(r->problem)), r->first_tile);
  return k_binary(k, KIR_UDIV, k_add(k, left, k_plus(k, r->tile_step, -1)), r->tile_step);
}

void ring_await_partner(const Ring *r) {
  KirBuilder *k = r->k;
  if (!r->config->wgmma.multicasts_b) return;
  Val end = k_mul(k, tile_count(r), gen_size(r->problem->gen, r->k_tiles));
  mbarrier_wait_previous(&r->empty, k_for(k, end, k_plus(k, end, r->config->stages), k_int(k, 1)));
  k_end(k);
}

Val ring_begin_tiles(const Ring *r, Val first, int step, TileOrigin *tile) {
  KirBuilder *k = r->k;
  Val round = r->config->wgmma.is_persistent ? k_for(k, first, tile_count(r), k_int(k, step)) : first;
  *tile = gemm_tile_origin(r->problem, k_add(k, r->first_tile, k_mul(k, round, r->tile_step)));
  return round;
}

// With few rows, groups share no weights. Each starts elsewhere along K, which spreads them over the memory's banks.
Val ring_k_tile_in_depth(const Ring *r, Val k_tile) {
  KirBuilder *k = r->k;
  if (r->problem->max_m <= FRAGMENT_ROWS && !r->packed && dim_is_const(r->k_tiles) &&
      r->k_tiles.constant >= STAGGERED_K_TILES)
    k_tile = k_modulo(k, k_add(k, k_tile, k_times(k, r->first_tile, STAGGER)), r->k_tiles.constant);
  return k_add(k, r->first_k_tile, k_tile);
}

void ring_drain(const Ring *r, Val end) {
  k_wgmma_wait(r->k, 0);
  if (r->config->wgmma.is_persistent || r->config->wgmma.multicasts_b)
    mbarrier_release(&r->empty, k_plus(r->k, end, -1), 0);
}
