// The tile scheduler and the stage arithmetic that the producer and consumers of the wgmma main loops share.
#include "kernels/gemm/mainloop/wgmma.h"

enum { STAGGER = 5 };

StageCursor cursor_create(const WgmmaPipeline *p, Val iteration) {
  KirBuilder *k = p->k;
  int stages = p->config->stages, period = 1;
  while (period < stages) period *= 2;
  StageCursor cursor = {*p, k_variables(k, KIR_I32, 1), k_variables(k, KIR_I32, 1)};
  cursor.view.full.count = cursor.view.empty.count = cursor.view.is_split.count = period;
  k_set(k, cursor.count, k_add(k, iteration, k_times(k, k_over(k, iteration, stages), period - stages)));
  k_set(k, cursor.patch_slot, pipeline_slot(p, iteration));
  return cursor;
}

Val cursor_take(StageCursor *cursor, Val k_tile) {
  WgmmaPipeline *p = &cursor->view;
  KirBuilder *k = p->k;
  int period = p->full.count, missing = p->wraps ? period - p->config->stages : 0;
  Val count = k_get(k, cursor->count), is_last = k_with(k, KIR_EQ, k_modulo(k, count, period), period - missing - 1);
  k_set(k, cursor->count,
        missing ? k_select(k, is_last, k_plus(k, count, 1 + missing), k_plus(k, count, 1)) : k_plus(k, count, 1));
  if (p->config->wgmma_halo.patch_k_tiles <= 1) return count;
  Val slot = p->patch_slot = k_get(k, cursor->patch_slot);
  Val next = k_select(k, k_with(k, KIR_EQ, slot, config_stage_slots(p->config) - 1), k_int(k, 0), k_plus(k, slot, 1));
  k_set(k, cursor->patch_slot, k_select(k, wgmma_halo_starts_patch(p, k_plus(k, k_tile, 1)), next, slot));
  return count;
}

Val pipeline_slot(const WgmmaPipeline *p, Val iteration) {
  if (p->config->wgmma_halo.patch_k_tiles <= 1) return k_modulo(p->k, iteration, p->full.count);
  if (p->patch_slot) return p->patch_slot;
  return k_modulo(p->k, k_over(p->k, iteration, p->config->wgmma_halo.patch_k_tiles), config_stage_slots(p->config));
}

Val pipeline_stage(const WgmmaPipeline *p, Val iteration) {
  return k_times(p->k, pipeline_slot(p, iteration), p->stage_bytes);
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

// Moves a tile that sticks out of an axis back into it, and returns its former start.
static Val move_inside(const WgmmaPipeline *p, Val *start, Dim extent, int tile, int alignment) {
  Dim end = dim_round_up(extent, alignment);
  if (dim_proves_multiple(end, tile) || dim_high(end) <= tile) return 0;
  Val own = *start;
  *start = k_binary(p->k, KIR_MIN, own, gen_size(p->problem->gen, dim_max(dim_plus(end, -tile), dim_const(0))));
  return own;
}

// TMA takes several times as long to fill a row with zeros as to load it, and a kernel lasts as long as its slowest
// tile. So the last tile of each axis overlaps the one before it, and does not store what they share.
TileOrigin pipeline_tile_origin(const WgmmaPipeline *p, Val number) {
  const GemmProblem *problem = p->problem;
  TileOrigin tile = gemm_tile_origin(problem, number);
  if (p->quant || p->config->wgmma.has_scales) return tile;
  if (!p->config->wgmma_halo.width)
    tile.own_row = move_inside(p, &tile.row, problem->m, p->config->tile_m, MAX(problem->step->gemm.block.rows, 1));
  tile.own_column = move_inside(p, &tile.column, problem->n, p->config->tile_n, MAX_VECTOR_WIDTH);
  return tile;
}

Val pipeline_begin_tiles(const WgmmaPipeline *p, Val first, int step, TileOrigin *tile) {
  KirBuilder *k = p->k;
  Val tile_index = p->config->wgmma.is_persistent ? k_for(k, first, tile_count(p), k_int(k, step)) : first;
  *tile = pipeline_tile_origin(p, pipeline_work(p, tile_index).number);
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

Val pipeline_a_row(const WgmmaPipeline *p, Val row) {
  int width = p->config->wgmma_halo.width, gap = p->config->wgmma_halo.patch_width - width;
  return gap && width < p->config->tile_m ? k_add(p->k, row, k_times(p->k, k_over(p->k, row, width), gap)) : row;
}

int pipeline_a_stride(const WgmmaPipeline *p) {
  int width = p->config->wgmma_halo.width, patch_width = p->config->wgmma_halo.patch_width;
  return patch_width == width ? 0 : (width == 8 ? patch_width : 8) * K_TILE_BYTES;
}

static int64_t step_bytes(bool is_transposed) { return is_transposed ? 16 * K_TILE_BYTES : WGMMA_K_BYTES; }

void pipeline_multiply(const WgmmaPipeline *p, Val a_tile, Val b_tile, int steps) {
  KirBuilder *k = p->k;
  const GemmProblem *problem = p->problem;
  Val a = k_add(k, a_tile, k_times(k, pipeline_a_row(p, p->first_row), K_TILE_BYTES));
  Val b = k_add(k, b_tile, k_times(k, p->first_column, K_TILE_BYTES));
  for (int step = 0; step < steps; step++) {
    Val b_step = k_plus(k, b, step * step_bytes(problem->b_is_n_major));
    for (int block = 0; block < p->acc.fragments_m; block++) {
      Val a_block = k_times(k, pipeline_a_row(p, k_int(k, (int64_t)block * WGMMA_M)), K_TILE_BYTES);
      Val a_step = k_add(k, a, k_plus(k, a_block, step * step_bytes(problem->a_is_m_major)));
      k_wgmma(k, (Wgmma){.accumulators = accumulators_fragment(&p->acc, block, 0),
                         .type = problem->type,
                         .n = p->config->tile_n / p->config->warps_n,
                         .a_tile = a_step,
                         .a_is_transposed = problem->a_is_m_major,
                         .a_stride_bytes = pipeline_a_stride(p),
                         .b_tile = b_step,
                         .b_is_transposed = problem->b_is_n_major,
                         .b_leading_bytes = problem->tile_k * K_TILE_BYTES});
    }
  }
}
