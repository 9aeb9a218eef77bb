// Builds the tensor maps of the operands, tiled for matrices and im2col for images, and issues their TMA loads.
#include "kernels/gemm/loader/tma.h"
#include "kernels/gemm/epilogue/accumulators.h"
#include "kernels/gemm/loader/batch_axes.h"
#include "kernels/primitives/mbarrier.h"

enum { CORNER_BITS = 16, MAX_TRAVERSAL_STRIDE = 8, BOTH_CTAS = 3 };

static bool is_batched(const GemmProblem *problem, const Matrix *matrix) {
  return dim_uses(matrix->offset, problem->step->body.axes[0].variable);
}

int tma_tile_channels(const GemmProblem *problem) {
  int64_t channels = problem->step->gemm.image.channels.constant;
  int step = gemm_has_split_weights(problem) ? SPLIT_BLOCK : WGMMA_K_BYTES / dtype_size(problem->type);
  return (int)round_up(ceil_div(channels, ceil_div(channels, problem->tile_k)), step);
}

int tma_used_bytes(const GemmProblem *problem, const TileConfig *config) {
  bool is_conv = problem->step->kind == STEP_CONV;
  if (is_conv && !config->wgmma_halo.width) return tma_tile_channels(problem) * dtype_size(problem->type);
  Dim extent = is_conv ? problem->step->gemm.image.channels : problem->k;
  return (int)round_up(MIN(dim_high(extent), problem->tile_k) * dtype_size(problem->type), WGMMA_K_BYTES);
}

// TMA is slow to fill the end of a row with zeros. The rows of a narrower box keep their pitch in shared memory.
int tma_box_k(const GemmProblem *problem, const TileConfig *config) {
  bool is_narrow = config->generator->has_plain_consumers && !problem->a_is_m_major && !problem->b_is_n_major;
  return is_narrow ? tma_used_bytes(problem, config) / dtype_size(problem->type) : problem->tile_k;
}

static int box_k(const GemmProblem *problem) { return tma_box_k(problem, &problem->config); }

// How far the last window's corner lies beyond the last pixel.
static Dim upper_corner(const ConvAxis *axis) {
  return dim_sub(dim_plus(dim_times(dim_plus(axis->outputs, -1), axis->stride), 1 - axis->pad), axis->size);
}

// The axes share the bits of a window's reach, so a signal in one row has only one.
int tma_image_sides(const Image *image) {
  const ConvAxis *down = &image->axes[CONV_Y];
  bool is_row = dim_is(down->size, 1) && dim_is(down->outputs, 1) && down->taps == 1 && !down->pad;
  return is_row && image->first_axis == CONV_Y ? 1 : CONV_AXES - image->first_axis;
}

// A box may run on into the next group's channels, but no wgmma may read those.
static bool image_fits(const GemmProblem *problem) {
  const Image *image = &problem->step->gemm.image;
  if (!dim_is_const(image->channels)) return false;
  int most = (1 << (CORNER_BITS / tma_image_sides(image) - 1)) - 1;
  for (const ConvAxis *axis = image->axes + CONV_AXES - tma_image_sides(image); axis < image->axes + CONV_AXES;
       axis++) {
    if (axis->stride > MAX_TRAVERSAL_STRIDE || axis->pad > most || axis->pad < 0) return false;
    if ((int64_t)(axis->taps - 1) * axis->dilation > most) return false;
    Dim origin = upper_corner(axis);
    if (!dim_decide_le(origin, dim_const(most)) || !dim_decide_le(dim_const(-most), origin)) return false;
  }
  return image->groups == 1 || image->channels.constant % tma_tile_channels(problem) == 0;
}

bool tma_can_load_operands(const GemmProblem *problem) {
  return target_has_wgmma_for(problem->gen->target, problem->type) && (problem->uses_mma || problem->may_split) &&
         tma_fits_operands(problem);
}

bool tma_fits_operands(const GemmProblem *problem) {
  const Step *step = problem->step;
  BatchAxes axes;
  if (!batch_axes_find(problem, &step->gemm.b, &axes)) return false;
  return step->kind == STEP_CONV ? image_fits(problem) : batch_axes_find(problem, &step->gemm.a, &axes);
}

static int matrix_map(const GemmProblem *problem, const Matrix *matrix, Dim adjacent, Dim lines, Dim line_stride,
                      int box_lines) {
  BatchAxes batch;
  batch_axes_find(problem, matrix, &batch);
  int size = dtype_size(problem->type);
  KirTensorMap code = {
      .rank = 2 + batch.count, .box = {box_k(problem), box_lines, 1, 1}, .swizzle_bytes = K_TILE_BYTES};
  LaunchMap launch = {.sizes = {adjacent, lines}, .stride_bytes = {[1] = dim_times(line_stride, size)}};
  for (int i = 0; i < batch.count; i++) {
    launch.sizes[2 + i] = batch.sizes[i];
    launch.stride_bytes[2 + i] = dim_times(batch.strides[i], size);
  }
  return gen_tensor_map(problem->gen, matrix->buffer, batch.offset, code, launch);
}

static int image_map(const GemmProblem *problem, int pixels) {
  const Step *step = problem->step;
  const Image *image = &step->gemm.image;
  int size = dtype_size(problem->type);
  int sides = tma_image_sides(image);
  KirTensorMap code = {
      .rank = sides + 2, .box = {box_k(problem), pixels}, .swizzle_bytes = K_TILE_BYTES, .is_im2col = true};
  const TileConfig *config = &problem->config;
  if (config->wgmma_halo.width)
    code = (KirTensorMap){.rank = code.rank,
                          .box = {box_k(problem), tma_patch_box_width(config), config->wgmma_halo.patch_rows, 1, 1},
                          .swizzle_bytes = K_TILE_BYTES};
  LaunchMap launch = {.sizes = {dim_times(image->channels, image->groups)}};
  for (int side = 0; side < sides; side++) {
    const ConvAxis *axis = &image->axes[CONV_X - side];
    launch.sizes[1 + side] = axis->size;
    launch.stride_bytes[1 + side] = dim_times(axis->pitch, size);
    if (!code.is_im2col) continue;
    launch.lower_corner[side] = dim_const(-axis->pad);
    launch.upper_corner[side] = upper_corner(axis);
    launch.traversal_stride[side] = axis->stride;
  }
  launch.sizes[1 + sides] = image->batch;
  launch.stride_bytes[1 + sides] = dim_times(image->batch_stride, size);
  return gen_tensor_map(problem->gen, image->buffer, image->offset, code, launch);
}

static int loaded_columns(const TileConfig *config) {
  return config->wgmma.multicasts_b ? config->tile_n / 2 : config->tile_n;
}

// Reads the columns of B in the order of permuted_column, with an axis each for pair, lane of the quad, fragment and
// block.
static int permuting_map(const GemmProblem *problem, const Matrix *b, int run) {
  Dim column = dim_times(b->column_stride, dtype_size(problem->type));
  int block = 4 * run;
  KirTensorMap code = {.rank = 5,
                       .box = {box_k(problem), 2, 4, run / 2, loaded_columns(&problem->config) / block},
                       .swizzle_bytes = K_TILE_BYTES};
  LaunchMap launch = {
      .sizes = {problem->k, dim_const(2), dim_const(4), dim_const(run / 2),
                dim_div(gemm_b_columns(problem), dim_const(block))},
      .stride_bytes = {[1] = column, dim_times(column, run), dim_times(column, 2), dim_times(column, block)}};
  return gen_tensor_map(problem->gen, b->buffer, b->offset, code, launch);
}

// A block-scaled operand has its scales after the K of each line.
static int scale_map(const GemmProblem *problem, const Matrix *matrix, Dim lines, Dim line_stride, int box_lines) {
  KirTensorMap code = {.rank = 2, .box = {VECTOR_BYTES, box_lines}};
  LaunchMap launch = {.sizes = {dim_const(problem->step->gemm.blocks.scale_bytes), lines},
                      .stride_bytes = {[1] = line_stride}};
  return gen_tensor_map(problem->gen, matrix->buffer, dim_add(matrix->offset, problem->k), code, launch);
}

// Loads the vector of scales that holds those of the k-tile.
static void load_scales(const TmaLoader *tma, int map, Val line, Val k_tile, Val to, Val barrier) {
  KirBuilder *k = tma->problem->gen->k;
  Val first = k_times(k, k_over(k, k_tile, VECTOR_BYTES / gemm_k_tile_scales(tma->problem)), VECTOR_BYTES);
  k_tma_load(k, (TmaLoad){.map = map, .tile = to, .barrier = barrier, .coordinates = {first, line}});
}

static int b_map(const GemmProblem *problem, const Matrix *b, int run) {
  if (run > 2) return permuting_map(problem, b, run);
  if (problem->b_is_n_major) return matrix_map(problem, b, problem->n, problem->k, b->row_stride, problem->tile_k);
  return matrix_map(problem, b, problem->k, gemm_b_columns(problem), b->column_stride,
                    loaded_columns(&problem->config));
}

TmaLoader tma_loader_create(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  const Matrix *a = &problem->step->gemm.a, *b = &problem->step->gemm.b;
  // Rows past the largest M are not loaded: they reach only accumulators that are never stored.
  int rows = problem->a_is_m_major ? config->tile_m : (int)MIN(problem->max_m, config->tile_m);
  if (problem->step->kind == STEP_CONV) rows = (int)round_up(rows, 8);
  int row_bytes = box_k(problem) * dtype_size(problem->type);
  TmaLoader tma = {problem, .a_bytes = rows * row_bytes, .b_bytes = config->tile_n * row_bytes,
                   .run = MAX_VECTOR_WIDTH};
  if (config->wgmma_halo.width) tma.a_bytes = config_patch_pixels(config) * row_bytes;
  // A longer run of float32 would take two stores, each of which writes half of every sector.
  if (config_splits_float32(config)) tma.run = VECTOR_BYTES / dtype_size(DT_F32);
  if (problem->b_is_n_major || is_batched(problem, b)) tma.run = 2;
  while (tma.run > 2 &&
         (config->tile_n / config->warps_n % (4 * tma.run) || !dim_proves_multiple(problem->n, (int64_t)4 * tma.run)))
    tma.run /= 2;
  tma.a = problem->step->kind == STEP_CONV ? image_map(problem, rows)
          : problem->a_is_m_major ? matrix_map(problem, a, problem->m, problem->k, a->column_stride, problem->tile_k)
                                  : matrix_map(problem, a, problem->k, problem->m, a->row_stride, rows);
  if (gemm_quant_bits(problem))
    tma.run = 2;
  else
    tma.b = b_map(problem, b, tma.run);
  if (config->wgmma.has_scales) {
    tma.a_scales = scale_map(problem, a, problem->m, a->row_stride, rows);
    tma.b_scales = scale_map(problem, b, problem->n, b->column_stride, config->tile_n);
    tma.a_bytes += rows * VECTOR_BYTES;
    tma.b_bytes += config->tile_n * VECTOR_BYTES;
  }
  return tma;
}

static int tile_channels(const GemmProblem *problem) {
  return problem->config.wgmma_halo.width ? problem->tile_k : tma_tile_channels(problem);
}

// Splits a convolution's k-tile into the number of its tap and its first channel in the group. The k-tiles that split-K
// adds past the last get channels past those of all groups, which read as 0.
static void locate_in_window(const GemmProblem *problem, Val k_tile, Val *tap, Val *channel) {
  KirBuilder *k = problem->gen->k;
  const Image *image = &problem->step->gemm.image;
  Dim extents[] = {dim_const(image_taps(image)), dim_ceil_div(image->channels, dim_const(problem->tile_k))};
  Val at[2];
  gen_unflatten(problem->gen, k_tile, 2, extents, at);
  Val is_real = gen_below(problem->gen, k_tile, gemm_k_tiles(problem, &problem->config), problem->config.split_k);
  *tap = is_real ? k_select(k, is_real, at[0], k_int(k, 0)) : at[0];
  *channel = k_times(k, at[1], tile_channels(problem));
  if (is_real) *channel = k_select(k, is_real, *channel, k_int(k, image->channels.constant * image->groups));
}

static int multicast_mask(const TmaLoader *tma, int map) {
  return map == tma->b && tma->problem->config.wgmma.multicasts_b ? BOTH_CTAS : 0;
}

static void load_box(const TmaLoader *tma, int map, Val to, Val barrier, Val along, Val line, const TileOrigin *tile) {
  const GemmProblem *problem = tma->problem;
  TmaLoad load = {.map = map,
                  .tile = to,
                  .barrier = barrier,
                  .coordinates = {along, line},
                  .multicast_mask = multicast_mask(tma, map)};
  BatchAxes batch;
  batch_axes_find(problem, map == tma->a ? &problem->step->gemm.a : &problem->step->gemm.b, &batch);
  for (int i = 0; i < batch.count; i++)
    load.coordinates[2 + i] = gemm_batch_offset(problem, tile, batch.coordinates[i]);
  k_tma_load(problem->gen->k, load);
}

// Of an M-major A or an N-major B.
static void load_panels(const TmaLoader *tma, int map, Val to, Val barrier, Val k_index, Val first, int count,
                        const TileOrigin *tile) {
  KirBuilder *k = tma->problem->gen->k;
  for (int i = 0; i < count; i += PANEL_COLUMNS)
    load_box(tma, map, k_plus(k, to, (int64_t)i * K_TILE_BYTES), barrier, k_plus(k, first, i), k_index, tile);
}

Val tma_group_channel(const GemmProblem *problem, const TileOrigin *tile) {
  const Image *image = &problem->step->gemm.image;
  return k_times(problem->gen->k, tile->batch, image->groups > 1 ? image->channels.constant : 0);
}

void tma_loader_issue_a(const TmaLoader *tma, const TileOrigin *tile, Val k_tile, Val to, Val barrier) {
  const GemmProblem *problem = tma->problem;
  const Step *step = problem->step;
  KirBuilder *k = problem->gen->k;
  if (problem->a_is_m_major) {
    load_panels(tma, tma->a, to, barrier, k_times(k, k_tile, problem->tile_k), tile->row, problem->config.tile_m, tile);
    return;
  }
  if (step->kind != STEP_CONV) {
    load_box(tma, tma->a, to, barrier, k_times(k, k_tile, problem->tile_k), tile->row, tile);
    if (problem->config.wgmma.has_scales)
      load_scales(tma, tma->a_scales, tile->row, k_tile, k_plus(k, to, config_first_scale_byte(&problem->config)),
                  barrier);
    return;
  }
  TmaLoad load = {.map = tma->a, .tile = to, .barrier = barrier};
  ImagePosition corner = gemm_window_corner(problem, tile->row);
  Val number;
  locate_in_window(problem, k_tile, &number, &load.coordinates[0]);
  load.coordinates[0] = k_add(k, load.coordinates[0], tma_group_channel(problem, tile));
  ImagePosition tap = gemm_window_tap(problem, number, dim_const(1));
  int sides = tma_image_sides(&step->gemm.image);
  for (int side = 0; side < sides; side++) {
    load.coordinates[1 + side] = corner.at[CONV_X - side];
    load.im2col_offsets[side] = tap.at[CONV_X - side];
  }
  load.coordinates[1 + sides] = corner.image;
  k_tma_load(k, load);
}

void tma_loader_issue_b(const TmaLoader *tma, const TileOrigin *tile, Val k_tile, Val to, Val barrier) {
  const GemmProblem *problem = tma->problem;
  const Step *step = problem->step;
  KirBuilder *k = problem->gen->k;
  Val k_index = k_times(k, k_tile, problem->tile_k), zero = k_int(k, 0);
  if (step->kind == STEP_CONV && !dim_proves_multiple(step->gemm.image.channels, problem->tile_k)) {
    Val tap, channel;
    locate_in_window(problem, k_tile, &tap, &channel);
    k_index = k_add(k, k_mul(k, tap, gen_size(problem->gen, step->gemm.image.channels)), channel);
  }
  Val own = k_times(k, k_modulo(k, k_group(k, 0), 2), problem->config.tile_n - loaded_columns(&problem->config));
  Val first = k_add(k, gemm_b_column(k, tile, tile->column), own);
  to = k_add(k, to, k_times(k, own, K_TILE_BYTES));
  if (problem->config.wgmma.has_scales) {
    int further = problem->config.tile_n * K_TILE_BYTES + problem->config.tile_m * VECTOR_BYTES;
    load_scales(tma, tma->b_scales, first, k_tile, k_plus(k, to, further), barrier);
  }
  if (tma->run > 2) {
    Val block = k_over(k, first, (int64_t)4 * tma->run);
    k_tma_load(k, (TmaLoad){.map = tma->b,
                            .tile = to,
                            .barrier = barrier,
                            .coordinates = {k_index, zero, zero, zero, block},
                            .multicast_mask = multicast_mask(tma, tma->b)});
  } else if (!problem->b_is_n_major) {
    load_box(tma, tma->b, to, barrier, k_index, first, tile);
  } else {
    load_panels(tma, tma->b, to, barrier, k_index, first, loaded_columns(&problem->config), tile);
  }
}
