// The warp-specialised GEMM of Blackwell, which has Hopper's TMA and clusters but no wgmma. It runs in the pipeline of
// wgmma.c, but each warp of a consumer reads its own fragments by ldmatrix and multiplies them by mma.sync. No warp
// waits for another, and none spends time on addresses.
//
// A block-scaled matmul runs only here. Its stages end with 16 bytes of scales for each row of A and column of B.
#include "kernels/cost/gemm.h"
#include "kernels/gemm/mainloop/warp_product.h"
#include "kernels/gemm/mainloop/wgmma.h"
#include "kir/mma.h"

enum { MAX_WARP_BLOCKS = 4 };

// The shared bytes of the scales that this lane supplies for the first fragments of A and B, in a k-tile's first step.
typedef struct LaneScales {
  int instruction, count; // the scales of one step
  Val a, b;
} LaneScales;

static LaneScales locate_scales(const WgmmaPipeline *p, const WarpProduct *w, Val stage, Val k_tile) {
  KirBuilder *k = p->k;
  const BlockScaling *blocks = &p->problem->step->gemm.blocks;
  LaneScales scales = {.instruction = mma_find_form(kir_target(k), blocks->element, DT_F32, blocks->scale)};
  scales.count = mma_scale_count(mma_at(scales.instruction));
  Val first = k_times(k, pipeline_global_k_tile(p, k_tile), gemm_k_tile_scales(p->problem));
  Val start = k_plus(k, k_add(k, stage, k_modulo(k, first, VECTOR_BYTES)), config_first_scale_byte(p->config));
  Val quad = k_over(k, w->lane, 4), row = k_add(k, quad, k_times(k, k_modulo(k, w->lane, 2), 8));
  Val column = k_add(k, w->column, permuted_column(k, quad, p->tma.run));
  scales.a = k_add(k, start, k_times(k, k_add(k, w->row, row), VECTOR_BYTES));
  scales.b = k_add(k, start, k_times(k, k_plus(k, column, p->config->tile_m), VECTOR_BYTES));
  return scales;
}

static Val load_scales(KirBuilder *k, const LaneScales *scales, Val first, int line, int step) {
  return k_load(k, k_shared_at(k_plus(k, first, line * VECTOR_BYTES + step * scales->count)), scales->count, 0);
}

// `scales` is NULL unless the matmul is block-scaled.
static void multiply_step(const WgmmaPipeline *p, const WarpProduct *w, Val stage, int step, const LaneScales *scales) {
  KirBuilder *k = p->k;
  Val a[MAX_WARP_BLOCKS], a_scales[MAX_WARP_BLOCKS], b = 0;
  Val b_tile = k_plus(k, stage, (int64_t)p->config->tile_m * K_TILE_BYTES);
  int run = p->tma.run, blocks = p->acc.fragments_m;
  for (int i = 0; i < blocks; i++) {
    a[i] = warp_product_load_a(w, stage, k_int(k, step), i);
    a_scales[i] = scales ? load_scales(k, scales, scales->a, i * WGMMA_M, step) : 0;
  }
  for (int j = 0; j < p->acc.fragments_n; j++) {
    b = j % 2 ? b + 2 : warp_product_load_b_pair(w, b_tile, k_int(k, step), j / 2);
    Val b_scales = scales ? load_scales(k, scales, scales->b, j / (run / 2) * 4 * run + j % (run / 2) * 2, step) : 0;
    for (int i = 0; i < blocks; i++) {
      const Val left[] = {a[i], a[i] + 1, a[i] + 2, a[i] + 3}, right[] = {b, b + 1};
      if (scales)
        k_scaled_mma(k, scales->instruction, accumulators_fragment(&p->acc, i, j), left, right, a_scales[i], b_scales);
      else
        warp_product_add(w, i, j, left, right);
    }
  }
}

void tma_sync_multiply_tile(const WgmmaPipeline *p, Val tile_index) {
  KirBuilder *k = p->k;
  WarpProduct w = warp_product_start(&p->acc, k_add(k, p->first_row, pipeline_warp_row(p)), p->first_column);
  Val k_tiles = gen_size(p->problem->gen, p->k_tiles), k_tile = k_for(k, k_int(k, 0), k_tiles, k_int(k, 1));
  Val iteration = k_add(k, k_mul(k, tile_index, k_tiles), k_tile), stage = pipeline_stage(p, iteration);
  LaneScales scales = p->config->wgmma.has_scales ? locate_scales(p, &w, stage, k_tile) : (LaneScales){0};
  mbarrier_wait(&p->full, iteration);
  for (int step = 0; step < pipeline_k_steps(p); step++)
    multiply_step(p, &w, stage, step, scales.count ? &scales : NULL);
  if (p->wraps) mbarrier_release_accessed(&p->empty, iteration);
  k_end(k);
  warp_product_finish(&w);
}

// ---- Configurations ----

extern const GemmGenerator GEMM_TMA_SYNC;

static bool accepts(const GemmProblem *problem) {
  const Target *target = problem->gen->target;
  return !target->has_wgmma && target_has_tma_pipeline(target) && problem->uses_mma && !gemm_quant_bits(problem) &&
         tma_fits_operands(problem);
}

static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  // tile_m, tile_n, and the warpgroups along each. A warp takes a quarter of its warpgroup's rows.
  static const int SHAPES[][4] = {{64, 32, 1, 1},   {64, 64, 1, 1},  {64, 64, 1, 2},   {64, 128, 1, 2},
                                  {128, 32, 2, 1},  {128, 64, 1, 1}, {128, 64, 1, 2},  {128, 96, 1, 2},
                                  {128, 128, 1, 2}, {256, 64, 2, 1}, {128, 192, 1, 2}, {256, 128, 1, 2}};
  for (int i = 0; i < COUNT_OF(SHAPES); i++) {
    TileConfig config = {&GEMM_TMA_SYNC, SHAPES[i][0], SHAPES[i][1], SHAPES[i][2], SHAPES[i][3], .split_k = 1};
    config.wgmma.has_scales = problem->step->gemm.blocks.scale;
    candidates_add_split_k(problem, candidates, config);
    config.wgmma.is_persistent = true;
    if (config.warps_m * config.warps_n > 1) candidates_add_pipelined(problem, candidates, config, 1);
  }
}

const GemmGenerator GEMM_TMA_SYNC = {.name = "tma_mma",
                                     .uses_wgmma = true,
                                     .multiplies_by_warps = true,
                                     .accepts = accepts,
                                     .enumerate = enumerate,
                                     .cost = multistage_cost,
                                     .generate = wgmma_generate};
