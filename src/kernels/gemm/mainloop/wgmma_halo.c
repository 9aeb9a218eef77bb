// Direct convolution on wgmma, for stride 1. An implicit GEMM would fetch each pixel once for each tap. Here a tile is
// a rectangle of the image, and TMA loads it with its halo as one patch, for 128 bytes of channels and one plane of the
// window:
//
//     +----------------+    The swizzle is a function of the address, so wgmma can start at any pixel of the patch,
//     |      halo      |    and the A of each tap is the same patch from another pixel on. Its groups of 8 rows must
//     |  +----------+  |    be evenly spaced, so the tile is 8 pixels wide, or whole blocks of 64.
//     |  |   tile   |  |
//     |  +----------+  |    A patch may instead be only as wide as the tile, and serve one column of the filter. That
//     |                |    suits a width of 16, and a large dilation.
//     +----------------+
//
// A k-tile is a few taps of a patch, which arrives with its first k-tile. The k-tiles run over (channels, plane,
// column, row of the window). The weights have slots of their own, and stay there if all of them fit.
//
// The kernel's frame and epilogue are those of wgmma.c.
#include "kernels/cost/gemm.h"
#include "kernels/gemm/mainloop/wgmma.h"
#include "kernels/primitives/fragments.h"

enum { MAX_PATCHES = 8, MAX_STAGES = 16, FEWEST_STAGES = 3, MOST_TAPS_IN_ROW = 8, MOST_SUMS = 256 };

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

typedef struct FilterTap {
  Val channel_tile, at[CONV_AXES];
} FilterTap;

// The taps of a k-tile lie in a column of the filter, or along it if it has only one row.
static FilterTap tap_of(const WgmmaPipeline *p, Val k_tile, Val tap) {
  KirBuilder *k = p->k;
  const ConvAxis *axes = image_of(p)->axes;
  int taps = p->config->wgmma_halo.taps, along = axes[CONV_Y].taps > 1 ? CONV_Y : CONV_X;
  Dim extents[] = {p->k_tiles, dim_const(axes[CONV_Z].taps), dim_const(axes[CONV_X].taps),
                   dim_const(axes[CONV_Y].taps)};
  extents[along == CONV_Y ? 3 : 2] = dim_const(axes[along].taps / taps);
  Val at[4];
  gen_unflatten(p->problem->gen, k_tile, 4, extents, at);
  FilterTap result = {at[0], {[CONV_Z] = at[1], [CONV_X] = at[2], [CONV_Y] = at[3]}};
  result.at[along] = k_add(k, k_times(k, result.at[along], taps), tap);
  return result;
}

Val wgmma_halo_weights(const WgmmaPipeline *p, Val k_tile, Val iteration) {
  const TileConfig *config = p->config;
  Val slot = config->wgmma.keeps_b ? k_tile : k_modulo(p->k, iteration, p->full.count);
  return k_plus(p->k, k_times(p->k, slot, (int64_t)config->wgmma_halo.taps * tap_bytes(config)),
                (int64_t)config_stage_slots(config) * p->stage_bytes);
}

Val wgmma_halo_starts_patch(const WgmmaPipeline *p, Val k_tile) {
  return k_with(p->k, KIR_EQ, k_modulo(p->k, k_tile, p->config->wgmma_halo.patch_k_tiles), 0);
}

Val wgmma_halo_tap_pixel(const WgmmaPipeline *p, Val k_tile, Val tap) {
  KirBuilder *k = p->k;
  const ConvAxis *axes = image_of(p)->axes;
  int patch_width = p->config->wgmma_halo.patch_width;
  FilterTap at = tap_of(p, k_tile, tap);
  return k_add(k, k_times(k, at.at[CONV_X], patch_width > p->config->wgmma_halo.width ? axes[CONV_X].dilation : 0),
               k_times(k, at.at[CONV_Y], (int64_t)axes[CONV_Y].dilation * patch_width));
}

static void start_stage(const WgmmaPipeline *p, const TileOrigin *tile, Val k_tile, Val iteration, bool loads_b) {
  KirBuilder *k = p->k;
  int64_t channel_tiles = ceil_div(image_of(p)->channels.constant, p->problem->tile_k);
  int taps = loads_b * p->config->wgmma_halo.taps;
  k_if(k, wgmma_halo_starts_patch(p, k_tile));
  mbarrier_expect_tx(&p->full, iteration, p->tma.a_bytes + taps * p->tma.b_bytes);
  k_else(k);
  mbarrier_expect_tx(&p->full, iteration, taps * p->tma.b_bytes);
  k_end(k);
  for (int i = 0; i < taps; i++) {
    FilterTap tap = tap_of(p, k_tile, k_int(k, i));
    Val number = k_int(k, 0);
    for (int axis = 0; axis < CONV_AXES; axis++)
      number = k_add(k, k_times(k, number, image_of(p)->axes[axis].taps), tap.at[axis]);
    tma_loader_issue_b(&p->tma, tile, k_add(k, k_times(k, number, channel_tiles), tap.channel_tile),
                       k_plus(k, wgmma_halo_weights(p, k_tile, iteration), (int64_t)i * tap_bytes(p->config)),
                       mbarrier_of(&p->full, iteration));
  }
}

static void load_patch(const WgmmaPipeline *p, const TileOrigin *tile, Val k_tile, Val iteration) {
  KirBuilder *k = p->k;
  const Image *image = image_of(p);
  int sides = tma_image_sides(image), box_width = tma_patch_box_width(p->config);
  FilterTap tap = tap_of(p, k_tile, k_int(k, 0));
  ImagePosition first = first_output(p, tile);
  TmaLoad load = {
      .map = p->tma.a,
      .tile = pipeline_stage(p, iteration),
      .barrier = mbarrier_of(&p->full, iteration),
      .coordinates = {k_add(k, k_times(k, tap.channel_tile, p->problem->tile_k), tma_group_channel(p->problem, tile))}};
  for (int i = CONV_AXES - sides; i < CONV_AXES; i++) {
    const ConvAxis *axis = &image->axes[i];
    Val corner = k_plus(k, k_times(k, first.at[i], axis->stride), -axis->pad);
    load.coordinates[CONV_AXES - i] = k_add(k, corner, k_times(k, tap.at[i], axis->dilation));
  }
  load.coordinates[1 + sides] = first.image;
  k_if(k, wgmma_halo_starts_patch(p, k_tile));
  for (int x = 0; x < p->config->wgmma_halo.patch_width; x += box_width) {
    k_tma_load(k, load);
    load.tile = k_plus(k, load.tile, (int64_t)box_width * K_TILE_BYTES);
    load.coordinates[1] = k_plus(k, load.coordinates[1], box_width);
  }
  k_end(k);
}

static void multiply_taps(const WgmmaPipeline *p, Val k_tile, Val iteration, int steps) {
  KirBuilder *k = p->k;
  Val patch = pipeline_stage(p, iteration), weights = wgmma_halo_weights(p, k_tile, iteration);
  Val first = k_add(k, patch, k_times(k, wgmma_halo_tap_pixel(p, k_tile, k_int(k, 0)), K_TILE_BYTES));
  for (int i = 0; i < p->config->wgmma_halo.taps; i++)
    pipeline_multiply(p, k_add(k, first, k_times(k, wgmma_halo_tap_pixel(p, k_int(k, 0), k_int(k, i)), K_TILE_BYTES)),
                      k_plus(k, weights, (int64_t)i * tap_bytes(p->config)), steps);
}

const WgmmaStages WGMMA_HALO_STAGES = {start_stage, load_patch, multiply_taps};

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
  if (problem->step->kind != STEP_CONV || axes[CONV_Y].stride > 1 || axes[CONV_X].stride > 1) return false;
  if (axes[CONV_Y].taps == 1 && axes[CONV_X].taps == 1) return false;
  return (gemm_has_split_weights(problem) || problem->uses_mma) && tma_can_load_operands(problem);
}

// Adds the configuration with as many stages as fit, if enough do. A workgroup of one tile must hold all its k-tiles
// in half of an SM.
static bool add_deepest(const GemmProblem *problem, TileCandidates *candidates, TileConfig config) {
  const Target *target = problem->gen->target;
  int64_t k_tiles = gemm_k_tiles(problem, &config).constant;
  if (k_tiles * config.wgmma_halo.taps * tap_bytes(&config) > INT32_MAX / 2) return false;
  int room = MIN(target->group_shared_bytes,
                 target->sm_shared_bytes / (config.wgmma.is_persistent ? 1 : 2) - target->reserved_shared_bytes);
  int most = (int)MIN(MAX_STAGES, config.wgmma.is_persistent ? MAX_STAGES : k_tiles);
  int fewest = FEWEST_STAGES - (!config.wgmma.keeps_b && config_splits_float32(&config));
  if (!config.wgmma.is_persistent) fewest = (int)k_tiles;
  for (config.stages = most; config.stages >= fewest; config.stages--) {
    config.wgmma_halo.weight_tiles = (config.wgmma.keeps_b ? (int)k_tiles : config.stages) * config.wgmma_halo.taps;
    if (config_stage_slots(&config) > MAX_PATCHES || config_shared_bytes(&config) > room) continue;
    candidates_add(problem, candidates, config);
    return true;
  }
  return false;
}

static void consider(const GemmProblem *problem, TileCandidates *candidates, TileConfig config, int width,
                     bool has_sides) {
  const ConvAxis *down = &problem->step->gemm.image.axes[CONV_Y], *across = down + 1;
  int64_t rows = config.tile_m / width + (int64_t)(down->taps - 1) * down->dilation;
  int64_t columns = width + (int64_t)has_sides * (across->taps - 1) * across->dilation;
  if (rows == 1 && columns > TMA_MAX_BOX) columns = round_up(columns, 16);
  if (rows > TMA_MAX_BOX || columns > (rows == 1 ? 2 : 1) * (int64_t)TMA_MAX_BOX) return;
  if (width > 16 && dim_hint(across->outputs) < width / 2) return;
  if ((has_sides ? across : down)->taps == 1 || (rows > 1 && tma_image_sides(&problem->step->gemm.image) == 1)) return;
  config.wgmma_halo.width = width;
  config.wgmma_halo.patch_rows = (int)rows;
  config.wgmma_halo.patch_width = (int)columns;
  int patch_taps = down->taps * (has_sides ? across->taps : 1), taps = down->taps;
  if (taps == 1)
    for (taps = MOST_TAPS_IN_ROW; across->taps % taps;) taps--;
  // Single taps leave room for a deeper pipeline of wide tiles.
  for (int i = 0; i <= (has_sides && taps > 1 && config.tile_n > WGMMA_M); i++) {
    config.wgmma_halo.taps = i ? 1 : taps;
    config.wgmma_halo.patch_k_tiles = patch_taps / config.wgmma_halo.taps;
    config.wgmma.keeps_b =
        config.wgmma.is_persistent && dim_is(problem->batch, 1) && dim_high(problem->n) <= config.tile_n;
    if (config.wgmma.keeps_b && add_deepest(problem, candidates, config)) return;
    config.wgmma.keeps_b = false;
    add_deepest(problem, candidates, config);
  }
}

static void consider_shapes(const GemmGenerator *generator, const GemmProblem *problem, TileCandidates *candidates,
                            int columns) {
  bool is_line = problem->step->gemm.image.axes[CONV_Y].taps == 1;
  // One warpgroup stands for two that take tiles in turn. With float32, each would leave the tensor cores idle.
  for (int warpgroups = 1 + generator->splits_float32; warpgroups <= 3 - generator->splits_float32; warpgroups++) {
    int most_blocks = warpgroups == 3 ? columns <= 192 : generator->splits_float32 ? 2 : 4;
    for (int blocks = 1; blocks <= most_blocks && blocks * columns <= MOST_SUMS; blocks *= 2) {
      TileConfig config = {generator,
                           warpgroups * blocks * WGMMA_M,
                           columns,
                           warpgroups,
                           1,
                           .split_k = 1,
                           .wgmma = {.is_persistent = true, .is_ping_pong = warpgroups == 1}};
      if (generator->splits_float32 && wgmma_fp32_sums(&config) > MAX_HALVES_SUMS) continue;
      consider(problem, candidates, config, 8, true);
      if (is_line || problem->step->gemm.block.rows > 1)
        consider(problem, candidates, config, is_line ? config.tile_m : WGMMA_M, true);
      for (int width = 8; width <= 16; width *= 2) consider(problem, candidates, config, width, false);
    }
  }
}

// Where each SM gets one tile, a workgroup that leaves room for another lets the next kernel start early.
static void consider_small_shapes(const GemmProblem *problem, TileCandidates *candidates, int columns) {
  for (int warpgroups = 1; warpgroups <= 2; warpgroups++) {
    TileConfig config = {&CONV_WGMMA_HALO, warpgroups * WGMMA_M, columns, warpgroups, 1, .split_k = 1};
    if (problem->typical_m * ceil_div(dim_hint(problem->n), columns) >
        (int64_t)config.tile_m * problem->gen->target->sm_count)
      continue;
    consider(problem, candidates, config, problem->step->gemm.image.axes[CONV_Y].taps == 1 ? config.tile_m : 8, true);
  }
}

// The columns are shared evenly among as few tiles of each width as hold them.
static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  static const int MOST_COLUMNS[] = {256, 192, 128, 96, 64, 32, 16};
  const GemmGenerator *generator = problem->uses_mma ? &CONV_WGMMA_HALO : &CONV_WGMMA_HALO_FP32;
  for (int i = generator->splits_float32 ? 2 : 0, last = 0; i < COUNT_OF(MOST_COLUMNS); i++) {
    int64_t tiles = ceil_div(dim_high(problem->n), MOST_COLUMNS[i]);
    int columns = (int)round_up(ceil_div(dim_high(problem->n), tiles), tiles > 1 ? MIN(MOST_COLUMNS[i], 32) : 16);
    if (columns != last && MOST_COLUMNS[i] >= WGMMA_M) consider_shapes(generator, problem, candidates, columns);
    if (columns != last && columns <= WGMMA_M && problem->uses_mma) consider_small_shapes(problem, candidates, columns);
    last = columns;
  }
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
