// Direct convolution on wgmma, for stride 1. An implicit GEMM would fetch each pixel once for each tap. A
// tile is a rectangle of the image. A stage holds the patch that one column of the filter reads, as one TMA box:
//
//     +--------------+    The patch is as wide as the tile, and that width is whole groups of 8 pixels. The A of each
//     | halo         |    tap in the column is thus the same swizzled tile, some rows further down.
//     +--------------+
//     | output tile  |    So a k-tile is 128 bytes of channels for all the taps of one column, and the k-tiles run
//     +--------------+    over (channels, plane of the window, column).
//     | halo         |
//     +--------------+    The weights have slots of their own, and stay there if all of them fit.
//
// The kernel's frame and epilogue are those of wgmma.c.
#include "kernels/cost/gemm.h"
#include "kernels/gemm/mainloop/wgmma.h"
#include "kernels/primitives/fragments.h"

enum { MAX_BOX = 256, MAX_COLUMNS = 128, MAX_STAGES = 8, FEWEST_STAGES = 3 };

static const Image *image_of(const WgmmaPipeline *p) { return &p->problem->step->gemm.image; }
static int tap_bytes(const TileConfig *config) { return config->tile_n * K_TILE_BYTES; }

// The image, plane, row and column of the tile's first output.
static ImagePosition first_output(const WgmmaPipeline *p, const TileOrigin *tile) {
  KirBuilder *k = p->k;
  int width = p->config->wgmma_halo.width;
  Shape counts = gemm_rectangles(p->problem, p->config);
  Val at[1 + CONV_AXES];
  gen_unflatten(p->problem->gen, k_over(k, tile->row, p->config->tile_m), counts.rank, counts.dims, at);
  return (ImagePosition){at[0], .at = {at[1], k_times(k, at[2], p->config->tile_m / width), k_times(k, at[3], width)}};
}

typedef struct FilterColumn {
  Val channel_tile, z, x;
} FilterColumn;

static FilterColumn column_of(const WgmmaPipeline *p, Val k_tile) {
  const ConvAxis *axes = image_of(p)->axes;
  Dim extents[] = {p->k_tiles, dim_const(axes[CONV_Z].taps), dim_const(axes[CONV_X].taps)};
  Val at[3];
  gen_unflatten(p->problem->gen, k_tile, 3, extents, at);
  return (FilterColumn){at[0], at[1], at[2]};
}

Val wgmma_halo_weights(const WgmmaPipeline *p, Val k_tile, Val iteration) {
  const TileConfig *config = p->config;
  Val slot = config->wgmma.keeps_b ? k_tile : k_modulo(p->k, iteration, config->stages);
  return k_plus(p->k, k_times(p->k, slot, (int64_t)image_of(p)->axes[CONV_Y].taps * tap_bytes(config)),
                (int64_t)config->stages * p->stage_bytes);
}

// Announces the bytes of both operands and loads the weights.
static void start_stage(const WgmmaPipeline *p, const TileOrigin *tile, Val k_tile, Val iteration) {
  KirBuilder *k = p->k;
  const ConvAxis *axes = image_of(p)->axes;
  FilterColumn column = column_of(p, k_tile);
  int64_t channel_tiles = ceil_div(image_of(p)->channels.constant, p->problem->tile_k);
  mbarrier_expect_tx(&p->full, iteration, p->tma.a_bytes + axes[CONV_Y].taps * p->tma.b_bytes);
  for (int y = 0; y < axes[CONV_Y].taps; y++) {
    Val tap = k_add(k, k_times(k, k_plus(k, k_times(k, column.z, axes[CONV_Y].taps), y), axes[CONV_X].taps), column.x);
    tma_loader_issue_b(&p->tma, tile, k_add(k, k_times(k, tap, channel_tiles), column.channel_tile),
                       k_plus(k, wgmma_halo_weights(p, k_tile, iteration), (int64_t)y * tap_bytes(p->config)),
                       mbarrier_of(&p->full, iteration));
  }
}

static void load_patch(const WgmmaPipeline *p, const TileOrigin *tile, Val k_tile, Val iteration) {
  KirBuilder *k = p->k;
  const Image *image = image_of(p);
  FilterColumn column = column_of(p, k_tile);
  ImagePosition first = first_output(p, tile);
  Val taps[] = {column.z, k_int(k, 0), column.x};
  TmaLoad load = {.map = p->tma.a,
                  .tile = pipeline_stage(p, iteration),
                  .barrier = mbarrier_of(&p->full, iteration),
                  .coordinates = {k_add(k, k_times(k, column.channel_tile, p->problem->tile_k),
                                        tma_group_channel(p->problem, tile))}};
  for (int i = image->first_axis; i < CONV_AXES; i++) {
    const ConvAxis *axis = &image->axes[i];
    Val corner = k_plus(k, k_times(k, first.at[i], axis->stride), -axis->pad);
    load.coordinates[CONV_AXES - i] = k_add(k, corner, k_times(k, taps[i], axis->dilation));
  }
  load.coordinates[1 + CONV_AXES - image->first_axis] = first.image;
  k_tma_load(k, load);
}

static void multiply_column(const WgmmaPipeline *p, Val k_tile, Val iteration, int steps) {
  const ConvAxis *down = &image_of(p)->axes[CONV_Y];
  Val patch = pipeline_stage(p, iteration), weights = wgmma_halo_weights(p, k_tile, iteration);
  for (int y = 0; y < down->taps; y++)
    pipeline_multiply(p, k_plus(p->k, patch, (int64_t)y * down->dilation * p->config->wgmma_halo.width * K_TILE_BYTES),
                      k_plus(p->k, weights, (int64_t)y * tap_bytes(p->config)), steps);
}

const WgmmaStages WGMMA_HALO_STAGES = {start_stage, load_patch, multiply_column};

const AccumulatorRow *wgmma_halo_rows(const WgmmaPipeline *p, const TileOrigin *tile, Val warp_row) {
  Gen *gen = p->problem->gen;
  KirBuilder *k = p->k;
  const ConvAxis *axes = image_of(p)->axes;
  int width = p->config->wgmma_halo.width;
  ImagePosition first = first_output(p, tile);
  Val own = k_add(k, warp_row, accumulator_lane(k, p->problem->type, k_modulo(k, k_thread(k), WARP_SIZE)).row);
  Val y = k_add(k, first.at[CONV_Y], k_over(k, own, width)), x = k_add(k, first.at[CONV_X], k_modulo(k, own, width));
  Val plane = k_add(k, k_mul(k, first.image, gen_size(gen, axes[CONV_Z].outputs)), first.at[CONV_Z]);
  Val line = k_add(k, k_mul(k, plane, gen_size(gen, axes[CONV_Y].outputs)), y);
  Val pixel = k_add(k, k_mul(k, line, gen_size(gen, axes[CONV_X].outputs)), x);
  AccumulatorRow *rows = NEW(gen->arena, AccumulatorRow, 2 * p->acc.fragments_m);
  for (int i = 0; i < 2 * p->acc.fragments_m; i++) {
    int further = i / 2 * WGMMA_M + i % 2 * 8, down = further / width, across = further % width;
    rows[i].at = k_plus(k, k_add(k, pixel, gen_size(gen, dim_times(axes[CONV_X].outputs, down))), across);
    rows[i].inside = k_both(k, gen_below(gen, k_plus(k, y, down), axes[CONV_Y].outputs, p->config->tile_m / width),
                            gen_below(gen, k_plus(k, x, across), axes[CONV_X].outputs, width));
  }
  return rows;
}

// ---- Configurations ----

extern const GemmGenerator CONV_WGMMA_HALO, CONV_WGMMA_HALO_FP32;

static bool accepts(const GemmProblem *problem) {
  const ConvAxis *axes = problem->step->gemm.image.axes;
  if (problem->step->kind != STEP_CONV || axes[CONV_Y].taps == 1 || axes[CONV_Y].stride > 1 || axes[CONV_X].stride > 1)
    return false;
  return (gemm_has_split_weights(problem) || problem->uses_mma) && tma_can_load_operands(problem);
}

static void consider(const GemmProblem *problem, TileCandidates *candidates, TileConfig config) {
  const ConvAxis *down = &problem->step->gemm.image.axes[CONV_Y];
  int width = config.wgmma_halo.width, height = config.tile_m / width + (down->taps - 1) * down->dilation;
  int64_t k_tiles = gemm_k_tiles(problem, &config).constant, room = problem->gen->target->group_shared_bytes;
  if (height > MAX_BOX || k_tiles * down->taps * tap_bytes(&config) > INT32_MAX / 2) return;
  config.wgmma_halo.patch_rows = height;
  for (int keeps = dim_is(problem->batch, 1) && dim_high(problem->n) <= config.tile_n; keeps >= 0; keeps--) {
    config.wgmma.keeps_b = keeps;
    for (config.stages = MAX_STAGES; config.stages >= FEWEST_STAGES - (!keeps && config_splits_float32(&config));
         config.stages--) {
      config.wgmma_halo.weight_tiles = (keeps ? (int)k_tiles : config.stages) * down->taps;
      if (config_shared_bytes(&config) > room) continue;
      candidates_add(problem, candidates, config);
      return;
    }
  }
}

static void consider_shapes(const GemmGenerator *generator, const GemmProblem *problem, TileCandidates *candidates,
                            int columns) {
  // One warpgroup stands for two that take tiles in turn. With float32, each would leave the tensor cores idle.
  for (int warpgroups = 1 + generator->splits_float32; warpgroups <= 2; warpgroups++) {
    for (int blocks = 1; blocks <= (generator->splits_float32 ? 2 : 4) && blocks * columns <= 256; blocks *= 2) {
      TileConfig config = {generator,
                           warpgroups * blocks * WGMMA_M,
                           columns,
                           warpgroups,
                           1,
                           .split_k = 1,
                           .wgmma = {.is_persistent = true, .is_ping_pong = warpgroups == 1}};
      if (generator->splits_float32 && wgmma_fp32_sums(&config) > MAX_HALVES_SUMS) continue;
      for (config.wgmma_halo.width = 8; config.wgmma_halo.width <= 16; config.wgmma_halo.width *= 2)
        consider(problem, candidates, config);
    }
  }
}

// The columns are shared evenly among as few tiles as hold them, or among twice as many.
static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  const GemmGenerator *generator = problem->uses_mma ? &CONV_WGMMA_HALO : &CONV_WGMMA_HALO_FP32;
  int64_t columns = dim_high(problem->n), fewest = ceil_div(columns, MAX_COLUMNS);
  for (int64_t tiles = fewest; tiles <= (columns > WGMMA_M ? 2 : 1) * fewest; tiles += fewest)
    consider_shapes(generator, problem, candidates, (int)round_up(ceil_div(columns, tiles), tiles > 1 ? 32 : 16));
}

const GemmGenerator CONV_WGMMA_HALO = {.name = "wgmma_halo",
                                       .uses_wgmma = true,
                                       .has_plain_consumers = true,
                                       .accepts = accepts,
                                       .enumerate = enumerate,
                                       .cost = multistage_cost,
                                       .generate = wgmma_generate};

const GemmGenerator CONV_WGMMA_HALO_FP32 = {.name = "wgmma_halo_fp32",
                                            .uses_wgmma = true,
                                            .splits_float32 = true,
                                            .accepts = accepts,
                                            .enumerate = enumerate,
                                            .cost = multistage_cost,
                                            .generate = wgmma_generate};
