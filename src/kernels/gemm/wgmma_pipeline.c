#include "kernels/gemm/wgmma_pipeline.h"

enum { STAGGER = 5 };

Val ring_stage(const Ring *r, Val turn) {
  return k_times(r->k, k_modulo(r->k, turn, r->tiling->stages), r->stage_bytes);
}

static Val tile_count(const Ring *r) {
  KirBuilder *k = r->k;
  if (!r->tiling->persistent) return k_int(k, 1);
  Val left = k_sub(k, gen_size(r->product->gen, product_tile_count(r->product)), r->first_tile);
  return k_binary(k, KIR_UDIV, k_add(k, left, k_plus(k, r->tile_step, -1)), r->tile_step);
}

void ring_await_partner(const Ring *r) {
  KirBuilder *k = r->k;
  if (!r->tiling->paired) return;
  Val end = k_mul(k, tile_count(r), gen_size(r->product->gen, r->slabs));
  mbarrier_await_previous(&r->empty, k_for(k, end, k_plus(k, end, r->tiling->stages), k_int(k, 1)));
  k_end(k);
}

Val ring_begin_tiles(const Ring *r, Val first, int step, Tile *tile) {
  KirBuilder *k = r->k;
  Val round = r->tiling->persistent ? k_for(k, first, tile_count(r), k_int(k, step)) : first;
  *tile = product_tile(r->product, k_add(k, r->first_tile, k_mul(k, round, r->tile_step)));
  return round;
}

// With few rows, groups share no weights. Each starts elsewhere along K, which spreads them over the memory's banks.
Val ring_slab_in_depth(const Ring *r, Val slab) {
  KirBuilder *k = r->k;
  if (r->product->most_rows <= FRAGMENT_ROWS && !r->packed && dim_is_const(r->slabs) &&
      r->slabs.constant >= STAGGERED_SLABS)
    slab = k_modulo(k, k_add(k, slab, k_times(k, r->first_tile, STAGGER)), r->slabs.constant);
  return k_add(k, r->first_slab, slab);
}

void ring_drain(const Ring *r, Val end) {
  k_effect(r->k, KIR_WGMMA_WAIT, NO_OPERANDS, IMMEDIATES(0));
  if (r->tiling->persistent || r->tiling->paired) mbarrier_release(&r->empty, k_plus(r->k, end, -1), 0);
}
