// Builds the tensor maps of the operands, tiled for matrices and im2col for images, and issues their TMA loads.
#include "kernels/gemm/loader/tma.h"
#include "kernels/gemm/epilogue/accumulators.h"

enum { MAX_CORNER = 127, MAX_TRAVERSAL_STRIDE = 8, BOTH_CTAS = 3 };

// A tensor map can step through the batch only at one stride, which is 0 where the whole batch shares the matrix.
static bool split_batch(const GemmProblem *problem, const Matrix *matrix, Dim *stride, Dim *offset) {
  if (!dim_split_linear(matrix->offset, problem->step->body.axes[0].variable, stride, offset)) return false;
  return dim_is(*stride, 0) || dim_low(*stride) > 0;
}

static bool is_batched(const GemmProblem *problem, const Matrix *matrix) {
  return dim_uses(matrix->offset, problem->step->body.axes[0].variable);
}

// How far the last window's corner lies beyond the last pixel. Axis 0 is y.
static Dim upper_corner(const Step *step, int axis) {
  const ConvWindow *window = &step->gemm.window;
  Dim outputs = axis ? step->gemm.output_width : step->gemm.output_height;
  Dim size = axis ? step->gemm.image.width : step->gemm.image.height;
  return dim_sub(dim_plus(dim_times(dim_plus(outputs, -1), window->stride[axis]), 1 - window->pad[axis]), size);
}

static bool image_fits(const Step *step) {
  const ConvWindow *window = &step->gemm.window;
  for (int axis = 0; axis < 2; axis++) {
    int taps = axis ? step->gemm.window_width : step->gemm.window_height;
    if (window->stride[axis] > MAX_TRAVERSAL_STRIDE || window->pad[axis] > MAX_CORNER || window->pad[axis] < 0)
      return false;
    if ((int64_t)(taps - 1) * window->dilation[axis] > MAX_CORNER) return false;
    Dim origin = upper_corner(step, axis);
    if (!dim_decide_le(origin, dim_const(MAX_CORNER)) || !dim_decide_le(dim_const(-MAX_CORNER), origin)) return false;
  }
  return window->groups == 1 && dim_is_const(step->gemm.image.channels);
}

bool tma_can_load_operands(const GemmProblem *problem) {
  const Step *step = problem->step;
  Dim stride, offset;
  if (!target_has_wgmma_for(problem->gen->target, problem->type) || !(problem->uses_mma || problem->may_split))
    return false;
  if (!split_batch(problem, &step->gemm.b, &stride, &offset)) return false;
  return step->kind == STEP_CONV ? image_fits(step) : split_batch(problem, &step->gemm.a, &stride, &offset);
}

static int matrix_map(const GemmProblem *problem, const Matrix *matrix, Dim adjacent, Dim lines, Dim line_stride,
                      int box_lines) {
  Dim batch_stride, offset;
  split_batch(problem, matrix, &batch_stride, &offset);
  int size = dtype_size(problem->type);
  KirTensorMap code = {
      .rank = 2 + is_batched(problem, matrix), .box = {problem->tile_k, box_lines, 1}, .swizzle_bytes = K_TILE_BYTES};
  LaunchMap launch = {.sizes = {adjacent, lines, problem->batch},
                      .stride_bytes = {[1] = dim_times(line_stride, size), dim_times(batch_stride, size)}};
  return gen_tensor_map(problem->gen, matrix->buffer, offset, code, launch);
}

static int image_map(const GemmProblem *problem, int pixels) {
  const Step *step = problem->step;
  const Image *image = &step->gemm.image;
  int size = dtype_size(problem->type);
  KirTensorMap code = {.rank = 4, .box = {problem->tile_k, pixels}, .swizzle_bytes = K_TILE_BYTES, .is_im2col = true};
  LaunchMap launch = {.sizes = {image->channels, image->width, image->height, image->batch},
                      .stride_bytes = {[1] = dim_times(image->pixel_stride, size),
                                       dim_times(image->row_stride, size),
                                       dim_times(image->batch_stride, size)}};
  for (int axis = 0; axis < 2; axis++) {
    launch.lower_corner[1 - axis] = dim_const(-step->gemm.window.pad[axis]);
    launch.upper_corner[1 - axis] = upper_corner(step, axis);
    launch.traversal_stride[1 - axis] = step->gemm.window.stride[axis];
  }
  return gen_tensor_map(problem->gen, image->buffer, image->offset, code, launch);
}

static int loaded_columns(const TileConfig *config) {
  return config->wgmma.multicasts_b ? config->tile_n / 2 : config->tile_n;
}

// Reads the columns of B in the order of permuted_column, with an axis each for pair, lane of the quad, fragment and
// block.
static int permuting_map(const GemmProblem *problem, int run) {
  const Matrix *b = &problem->step->gemm.b;
  Dim column = dim_times(b->column_stride, dtype_size(problem->type));
  int block = 4 * run;
  KirTensorMap code = {.rank = 5,
                       .box = {problem->tile_k, 2, 4, run / 2, loaded_columns(&problem->config) / block},
                       .swizzle_bytes = K_TILE_BYTES};
  LaunchMap launch = {
      .sizes = {problem->k, dim_const(2), dim_const(4), dim_const(run / 2), dim_div(problem->n, dim_const(block))},
      .stride_bytes = {[1] = column, dim_times(column, run), dim_times(column, 2), dim_times(column, block)}};
  return gen_tensor_map(problem->gen, b->buffer, b->offset, code, launch);
}

TmaLoader tma_loader_create(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  const Matrix *a = &problem->step->gemm.a, *b = &problem->step->gemm.b;
  // Rows past the largest M are not loaded: they reach only accumulators that are never stored.
  int rows = (int)MIN(problem->max_m, config->tile_m);
  if (problem->step->kind == STEP_CONV) rows = (int)round_up(rows, 8);
  TmaLoader tma = {problem, .a_bytes = rows * K_TILE_BYTES, .b_bytes = config->tile_n * K_TILE_BYTES,
                   .run = MAX_VECTOR_WIDTH};
  // A longer run of float32 would take two stores, each of which writes half of every sector.
  if (config_splits_float32(config)) tma.run = VECTOR_BYTES / dtype_size(DT_F32);
  if (problem->b_is_n_major || is_batched(problem, b)) tma.run = 2;
  while (tma.run > 2 &&
         (config->tile_n / config->warps_n % (4 * tma.run) || !dim_proves_multiple(problem->n, (int64_t)4 * tma.run)))
    tma.run /= 2;
  tma.a = problem->step->kind == STEP_CONV ? image_map(problem, rows)
                                           : matrix_map(problem, a, problem->k, problem->m, a->row_stride, rows);
  if (gemm_quant_bits(problem))
    tma.run = 2;
  else if (tma.run > 2)
    tma.b = permuting_map(problem, tma.run);
  else if (problem->b_is_n_major)
    tma.b = matrix_map(problem, b, problem->n, problem->k, b->row_stride, problem->tile_k);
  else
    tma.b = matrix_map(problem, b, problem->k, problem->n, b->column_stride, loaded_columns(config));
  return tma;
}

// Splits a convolution's k-tile into (filter y, filter x, first channel). The k-tiles that split-K adds past the last
// get channels past the last, which read as 0.
static void locate_in_window(const GemmProblem *problem, Val k_tile, Val *at) {
  KirBuilder *k = problem->gen->k;
  const Step *step = problem->step;
  Dim k_tiles = gemm_k_tiles(problem, &problem->config);
  Dim extents[] = {dim_const(step->gemm.window_height), dim_const(step->gemm.window_width),
                   dim_ceil_div(step->gemm.image.channels, dim_const(problem->tile_k))};
  gen_unflatten(problem->gen, k_tile, 3, extents, at);
  Val is_real = gen_below(problem->gen, k_tile, k_tiles, problem->config.split_k);
  if (is_real) at[0] = k_select(k, is_real, at[0], k_int(k, 0));
  if (is_real) at[2] = k_select(k, is_real, at[2], gen_size(problem->gen, extents[2]));
  at[2] = k_times(k, at[2], problem->tile_k);
}

static int multicast_mask(const TmaLoader *tma, int map) {
  return map == tma->b && tma->problem->config.wgmma.multicasts_b ? BOTH_CTAS : 0;
}

static void load_box(const TmaLoader *tma, int map, Val to, Val barrier, Val along, Val line, Val batch) {
  KirBuilder *k = tma->problem->gen->k;
  k_tma_load(k, (TmaLoad){.map = map,
                          .tile = to,
                          .barrier = barrier,
                          .coordinates = {along, line, batch},
                          .multicast_mask = multicast_mask(tma, map)});
}

void tma_loader_issue_a(const TmaLoader *tma, const TileOrigin *tile, Val k_tile, Val to, Val barrier) {
  const GemmProblem *problem = tma->problem;
  const Step *step = problem->step;
  KirBuilder *k = problem->gen->k;
  if (step->kind != STEP_CONV) {
    load_box(tma, tma->a, to, barrier, k_times(k, k_tile, problem->tile_k), tile->row, tile->batch);
    return;
  }
  const ConvWindow *window = &step->gemm.window;
  Dim extents[] = {step->gemm.image.batch, step->gemm.output_height, step->gemm.output_width};
  Val pixel[3], tap[3];
  gen_unflatten(problem->gen, tile->row, 3, extents, pixel);
  locate_in_window(problem, k_tile, tap);
  for (int axis = 0; axis < 2; axis++) {
    pixel[1 + axis] = k_plus(k, k_times(k, pixel[1 + axis], window->stride[axis]), -window->pad[axis]);
    tap[axis] = k_times(k, tap[axis], window->dilation[axis]);
  }
  k_tma_load(k, (TmaLoad){.map = tma->a,
                          .tile = to,
                          .barrier = barrier,
                          .coordinates = {tap[2], pixel[2], pixel[1], pixel[0]},
                          .im2col_offsets = {tap[1], tap[0]}});
}

void tma_loader_issue_b(const TmaLoader *tma, const TileOrigin *tile, Val k_tile, Val to, Val barrier) {
  const GemmProblem *problem = tma->problem;
  const Step *step = problem->step;
  KirBuilder *k = problem->gen->k;
  Val k_index = k_times(k, k_tile, problem->tile_k), zero = k_int(k, 0);
  if (step->kind == STEP_CONV && !dim_proves_multiple(step->gemm.image.channels, problem->tile_k)) {
    Val tap[3];
    locate_in_window(problem, k_tile, tap);
    Val position = k_add(k, k_times(k, tap[0], step->gemm.window_width), tap[1]);
    k_index = k_add(k, k_mul(k, position, gen_size(problem->gen, step->gemm.image.channels)), tap[2]);
  }
  Val own = k_times(k, k_modulo(k, k_group(k, 0), 2), problem->config.tile_n - loaded_columns(&problem->config));
  Val first = k_add(k, tile->column, own);
  to = k_add(k, to, k_times(k, own, K_TILE_BYTES));
  if (tma->run > 2) {
    Val block = k_over(k, first, (int64_t)4 * tma->run);
    k_tma_load(k, (TmaLoad){.map = tma->b,
                            .tile = to,
                            .barrier = barrier,
                            .coordinates = {k_index, zero, zero, zero, block},
                            .multicast_mask = multicast_mask(tma, tma->b)});
  } else if (!problem->b_is_n_major) {
    load_box(tma, tma->b, to, barrier, k_index, first, tile->batch);
  } else {
    for (int column = 0; column < loaded_columns(&problem->config); column += PANEL_COLUMNS)
      load_box(tma, tma->b, k_plus(k, to, (int64_t)column * K_TILE_BYTES), barrier, k_plus(k, first, column), k_index,
               tile->batch);
  }
}
