// The tile scheduler and the stage arithmetic that the producer and consumers of the wgmma main loops share.
#include "kernels/gemm/mainloop/wgmma.h"

enum { STAGGER = 5 };

Val pipeline_stage(const WgmmaPipeline *p, Val iteration) {
  return k_times(p->k, k_modulo(p->k, iteration, p->config->stages), p->stage_bytes);
}

Val pipeline_b_tile(const WgmmaPipeline *p, Val iteration) {
  return k_plus(p->k, pipeline_stage(p, iteration), (int64_t)p->config->tile_m * K_TILE_BYTES);
}

static Val tile_count(const WgmmaPipeline *p) {
  KirBuilder *k = p->k;
  if (!p->config->wgmma.is_persistent) return k_int(k, 1);
  if (p->config->wgmma.is_stream_k) return stream_k_tile_count(p);
  Val left = k_sub(k, gen_size(p->problem->gen, gemm_tile_count(p->problem)), p->first_tile);
  return k_binary(k, KIR_UDIV, k_add(k, left, k_plus(k, p->tile_step, -1)), p->tile_step);
}

Val pipeline_iterations(const WgmmaPipeline *p) {
  if (p->config->wgmma.is_stream_k) return stream_k_iterations(p);
  return k_mul(p->k, tile_count(p), gen_size(p->problem->gen, p->k_tiles));
}

Val pipeline_warp_row(const WgmmaPipeline *p) {
  KirBuilder *k = p->k;
  return k_times(k, k_modulo(k, k_over(k, k_thread(k), WARP_SIZE), WARPGROUP_THREADS / WARP_SIZE), FRAGMENT_ROWS);
}

int pipeline_k_steps(const WgmmaPipeline *p) { return tma_used_bytes(p->problem, p->config) / WGMMA_K_BYTES; }

void pipeline_await_peer(const WgmmaPipeline *p) {
  KirBuilder *k = p->k;
  if (!p->config->wgmma.multicasts_b) return;
  Val end = pipeline_iterations(p);
  mbarrier_wait_previous(&p->empty, k_for(k, end, k_plus(k, end, p->config->stages), k_int(k, 1)));
  k_end(k);
}

TileWork pipeline_work(const WgmmaPipeline *p, Val tile_index) {
  KirBuilder *k = p->k;
  if (p->config->wgmma.is_stream_k) return stream_k_work(p, tile_index);
  Val k_tiles = gen_size(p->problem->gen, p->k_tiles);
  return (TileWork){k_add(k, p->first_tile, k_mul(k, tile_index, p->tile_step)), k_int(k, 0), k_tiles,
                    k_mul(k, tile_index, k_tiles)};
}

Val pipeline_begin_tiles(const WgmmaPipeline *p, Val first, int step, TileOrigin *tile) {
  KirBuilder *k = p->k;
  Val tile_index = p->config->wgmma.is_persistent ? k_for(k, first, tile_count(p), k_int(k, step)) : first;
  *tile = gemm_tile_origin(p->problem, pipeline_work(p, tile_index).number);
  return tile_index;
}

// With a small M, the CTAs share no weights. Each starts at another k-tile, which spreads them over the DRAM channels.
Val pipeline_global_k_tile(const WgmmaPipeline *p, Val k_tile) {
  KirBuilder *k = p->k;
  if (p->problem->max_m <= FRAGMENT_ROWS && !p->quant && !p->config->wgmma.is_stream_k && dim_is_const(p->k_tiles) &&
      p->k_tiles.constant >= STAGGERED_K_TILES)
    k_tile = k_modulo(k, k_add(k, k_tile, k_times(k, p->first_tile, STAGGER)), p->k_tiles.constant);
  return k_add(k, p->first_k_tile, k_tile);
}

void pipeline_drain(const WgmmaPipeline *p, Val end) {
  k_wgmma_wait(p->k, 0);
  if (p->config->wgmma.is_persistent || p->config->wgmma.multicasts_b)
    mbarrier_release(&p->empty, k_plus(p->k, end, -1), 0);
}

void pipeline_multiply(const WgmmaPipeline *p, Val a_tile, Val b_tile, int steps) {
  KirBuilder *k = p->k;
  const GemmProblem *problem = p->problem;
  Val a = k_add(k, a_tile, k_times(k, p->first_row, K_TILE_BYTES));
  Val b = k_add(k, b_tile, k_times(k, p->first_column, K_TILE_BYTES));
  for (int step = 0; step < steps; step++) {
    Val b_step = k_plus(k, b, (int64_t)step * (problem->b_is_n_major ? 16 * K_TILE_BYTES : WGMMA_K_BYTES));
    for (int block = 0; block < p->acc.fragments_m; block++) {
      Val a_step = k_plus(k, a, block * WGMMA_M * K_TILE_BYTES + step * WGMMA_K_BYTES);
      k_wgmma(k, (Wgmma){.accumulators = accumulators_fragment(&p->acc, block, 0),
                         .type = problem->type,
                         .n = p->config->tile_n / p->config->warps_n,
                         .a_tile = a_step,
                         .b_tile = b_step,
                         .b_is_transposed = problem->b_is_n_major,
                         .b_leading_bytes = problem->tile_k * K_TILE_BYTES});
    }
  }
}
