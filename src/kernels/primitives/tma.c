#include "kernels/primitives/tma.h"

enum { MAX_CORNER = 127, MAX_TRAVERSAL_STRIDE = 8, BOTH_GROUPS = 3 };

// A map can step through a batch only at one stride. That is 0 where every product shares the matrix.
static bool split_batch(const Product *product, const Matrix *matrix, Dim *stride, Dim *offset) {
  if (!dim_split_linear(matrix->offset, product->step->body.axes[0].variable, stride, offset)) return false;
  return dim_is(*stride, 0) || dim_low(*stride) > 0;
}

static bool is_batched(const Product *product, const Matrix *matrix) {
  return dim_uses(matrix->offset, product->step->body.axes[0].variable);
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
    Dim corner = upper_corner(step, axis);
    if (!dim_decide_le(corner, dim_const(MAX_CORNER)) || !dim_decide_le(dim_const(-MAX_CORNER), corner)) return false;
  }
  return window->groups == 1 && dim_is_const(step->gemm.image.channels);
}

bool warpgroup_loop_fits(const Product *product) {
  const Step *step = product->step;
  Dim stride, offset;
  if (!target_has_wgmma_for(product->gen->target, product->type) || !product->uses_matrices) return false;
  if (!split_batch(product, &step->gemm.b, &stride, &offset)) return false;
  return step->kind == STEP_CONV ? image_fits(step) : split_batch(product, &step->gemm.a, &stride, &offset);
}

static int matrix_map(const Product *product, const Matrix *matrix, Dim adjacent, Dim lines, Dim line_stride,
                      int box_lines) {
  Dim batch_stride, offset;
  split_batch(product, matrix, &batch_stride, &offset);
  int size = dtype_size(product->type);
  KirTensorMap code = {
      .rank = 2 + is_batched(product, matrix), .box = {product->slab_depth, box_lines, 1}, .swizzle_bytes = SLAB_BYTES};
  LaunchMap launch = {.sizes = {adjacent, lines, product->batch},
                      .stride_bytes = {[1] = dim_times(line_stride, size), dim_times(batch_stride, size)}};
  return gen_tensor_map(product->gen, matrix->buffer, offset, code, launch);
}

static int image_map(const Product *product, int pixels) {
  const Step *step = product->step;
  const Image *image = &step->gemm.image;
  int size = dtype_size(product->type);
  KirTensorMap code = {.rank = 4, .box = {product->slab_depth, pixels}, .swizzle_bytes = SLAB_BYTES, .is_im2col = true};
  LaunchMap launch = {.sizes = {image->channels, image->width, image->height, image->batch},
                      .stride_bytes = {[1] = dim_times(image->pixel_stride, size),
                                       dim_times(image->row_stride, size),
                                       dim_times(image->batch_stride, size)}};
  for (int axis = 0; axis < 2; axis++) {
    launch.lower_corner[1 - axis] = dim_const(-step->gemm.window.pad[axis]);
    launch.upper_corner[1 - axis] = upper_corner(step, axis);
    launch.traversal_stride[1 - axis] = step->gemm.window.stride[axis];
  }
  return gen_tensor_map(product->gen, image->buffer, image->offset, code, launch);
}

static int loaded_columns(const Tiling *tiling) { return tiling->paired ? tiling->columns / 2 : tiling->columns; }

// Walks B's columns in the order of staged_column: by pair, quad, fragment and block.
static int reordering_map(const Product *product, int run) {
  const Matrix *b = &product->step->gemm.b;
  Dim column = dim_times(b->column_stride, dtype_size(product->type));
  int block = 4 * run;
  KirTensorMap code = {.rank = 5,
                       .box = {product->slab_depth, 2, 4, run / 2, loaded_columns(&product->tiling) / block},
                       .swizzle_bytes = SLAB_BYTES};
  LaunchMap launch = {
      .sizes = {product->depth, dim_const(2), dim_const(4), dim_const(run / 2),
                dim_div(product->columns, dim_const(block))},
      .stride_bytes = {[1] = column, dim_times(column, run), dim_times(column, 2), dim_times(column, block)}};
  return gen_tensor_map(product->gen, b->buffer, b->offset, code, launch);
}

OperandMaps operand_maps_create(const Product *product) {
  const Tiling *tiling = &product->tiling;
  const Matrix *a = &product->step->gemm.a, *b = &product->step->gemm.b;
  // Rows that no product has are left as they are: they reach only sums that are never stored.
  int rows = (int)MIN(product->most_rows, tiling->rows);
  if (product->step->kind == STEP_CONV) rows = (int)round_up(rows, 8);
  OperandMaps maps = {product, .a_bytes = rows * SLAB_BYTES, .b_bytes = tiling->columns * SLAB_BYTES, .run = MAX_LANES};
  if (product->b_is_transposed || is_batched(product, b)) maps.run = 2;
  while (maps.run > 2 && (tiling->columns / tiling->across % (4 * maps.run) ||
                          !dim_proves_multiple(product->columns, (int64_t)4 * maps.run)))
    maps.run /= 2;
  maps.a = product->step->kind == STEP_CONV
               ? image_map(product, rows)
               : matrix_map(product, a, product->depth, product->rows, a->row_stride, rows);
  if (product_packed_bits(product))
    maps.run = 2;
  else if (maps.run > 2)
    maps.b = reordering_map(product, maps.run);
  else if (product->b_is_transposed)
    maps.b = matrix_map(product, b, product->columns, product->depth, b->row_stride, product->slab_depth);
  else
    maps.b = matrix_map(product, b, product->depth, product->columns, b->column_stride, loaded_columns(tiling));
  return maps;
}

// A conv's slab as (window y, window x, first channel). Slabs past the last get channels past the last, which read as
// 0.
static void locate_in_window(const Product *product, Val slab, Val *at) {
  KirBuilder *k = product->gen->k;
  const Step *step = product->step;
  Dim slabs = product_slabs(product, LOOP_WARPGROUP);
  Dim extents[] = {dim_const(step->gemm.window_height), dim_const(step->gemm.window_width),
                   dim_ceil_div(step->gemm.image.channels, dim_const(product->slab_depth))};
  gen_unflatten(product->gen, slab, 3, extents, at);
  Val is_real = gen_below(product->gen, slab, slabs, product->tiling.split);
  if (is_real) at[0] = k_select(k, is_real, at[0], k_int(k, 0));
  if (is_real) at[2] = k_select(k, is_real, at[2], gen_size(product->gen, extents[2]));
  at[2] = k_times(k, at[2], product->slab_depth);
}

static int receivers(const OperandMaps *maps, int map) {
  return map == maps->b && maps->product->tiling.paired ? BOTH_GROUPS : 0;
}

static void load_box(const OperandMaps *maps, int map, Val to, Val barrier, Val along, Val line, Val batch) {
  KirBuilder *k = maps->product->gen->k;
  Val operands[] = {to, barrier, along, line, batch};
  k_effect(k, KIR_TENSOR_LOAD, 2 + kir_kernel(k)->maps.items[map].rank, operands,
           IMMEDIATES(map, receivers(maps, map)));
}

void operand_maps_load_a(const OperandMaps *maps, const Tile *tile, Val slab, Val to, Val barrier) {
  const Product *product = maps->product;
  const Step *step = product->step;
  KirBuilder *k = product->gen->k;
  if (step->kind != STEP_CONV) {
    load_box(maps, maps->a, to, barrier, k_times(k, slab, product->slab_depth), tile->row, tile->batch);
    return;
  }
  const ConvWindow *window = &step->gemm.window;
  Dim extents[] = {step->gemm.image.batch, step->gemm.output_height, step->gemm.output_width};
  Val pixel[3], tap[3];
  gen_unflatten(product->gen, tile->row, 3, extents, pixel);
  locate_in_window(product, slab, tap);
  for (int axis = 0; axis < 2; axis++) {
    pixel[1 + axis] = k_plus(k, k_times(k, pixel[1 + axis], window->stride[axis]), -window->pad[axis]);
    tap[axis] = k_times(k, tap[axis], window->dilation[axis]);
  }
  k_effect(k, KIR_TENSOR_LOAD, OPERANDS(to, barrier, tap[2], pixel[2], pixel[1], pixel[0], tap[1], tap[0]),
           IMMEDIATES(maps->a, 0));
}

void operand_maps_load_b(const OperandMaps *maps, const Tile *tile, Val slab, Val to, Val barrier) {
  const Product *product = maps->product;
  const Step *step = product->step;
  KirBuilder *k = product->gen->k;
  Val depth = k_times(k, slab, product->slab_depth), zero = k_int(k, 0);
  if (step->kind == STEP_CONV && !dim_proves_multiple(step->gemm.image.channels, product->slab_depth)) {
    Val tap[3];
    locate_in_window(product, slab, tap);
    Val position = k_add(k, k_times(k, tap[0], step->gemm.window_width), tap[1]);
    depth = k_add(k, k_mul(k, position, gen_size(product->gen, step->gemm.image.channels)), tap[2]);
  }
  Val own = k_times(k, k_modulo(k, k_group(k, 0), 2), product->tiling.columns - loaded_columns(&product->tiling));
  Val first = k_add(k, tile->column, own);
  to = k_add(k, to, k_times(k, own, SLAB_BYTES));
  if (maps->run > 2) {
    Val block = k_over(k, first, (int64_t)4 * maps->run);
    k_effect(k, KIR_TENSOR_LOAD, OPERANDS(to, barrier, depth, zero, zero, zero, block),
             IMMEDIATES(maps->b, receivers(maps, maps->b)));
  } else if (!product->b_is_transposed) {
    load_box(maps, maps->b, to, barrier, depth, first, tile->batch);
  } else {
    for (int column = 0; column < loaded_columns(&product->tiling); column += PANEL_COLUMNS)
      load_box(maps, maps->b, k_plus(k, to, (int64_t)column * SLAB_BYTES), barrier, k_plus(k, first, column), depth,
               tile->batch);
  }
}
