// The copies of the staged main loop. A conv differs from a matmul only here.
#include "kernels/gemm/mma_sync.h"

static SourceRow image_row(const Product *product, const Tile *tile, Val pixel) {
  Gen *gen = product->gen;
  KirBuilder *k = gen->k;
  const Image *image = &product->step->gemm.image;
  const ConvWindow *window = &product->step->gemm.window;
  Dim extents[] = {image->batch, product->step->gemm.output_height, product->step->gemm.output_width};
  Val at[3] = {k_int(k, 0)};
  int first = dim_is(image->batch, 1);
  gen_unflatten(gen, pixel, 3 - first, extents + first, at + first);
  SourceRow row = {.y = k_plus(k, k_times(k, at[1], window->stride[0]), -window->pad[0]),
                   .x = k_plus(k, k_times(k, at[2], window->stride[1]), -window->pad[1])};
  row.index = product_offset(product, tile, image->offset);
  row.index = k_add(k, row.index, k_mul(k, tile->batch, gen_size(gen, image->channels)));
  row.index = k_add(k, row.index, k_mul(k, at[0], gen_size(gen, image->batch_stride)));
  row.index = k_add(k, row.index, k_mul(k, row.y, gen_size(gen, image->row_stride)));
  row.index = k_add(k, row.index, k_mul(k, row.x, gen_size(gen, image->pixel_stride)));
  return row;
}

static SourceRow matrix_row(const Product *product, const Tile *tile, Dim offset, Val row, Dim stride) {
  KirBuilder *k = product->gen->k;
  Val start = product_offset(product, tile, offset);
  return (SourceRow){.index = k_add(k, start, k_mul(k, row, gen_size(product->gen, stride)))};
}

Loader loader_create(const Product *product, const Tile *tile, int threads, int run) {
  Gen *gen = product->gen;
  KirBuilder *k = gen->k;
  const Tiling *tiling = &product->tiling;
  const Matrix *a = &product->step->gemm.a, *b = &product->step->gemm.b;
  Loader loader = {product, {.gen = gen}, threads / SLAB_PIECES, .piece = k_modulo(k, k_thread(k), SLAB_PIECES)};
  Val first_row = k_over(k, k_thread(k), SLAB_PIECES);
  loader.row_bytes = SLAB_BYTES;
  loader.unpacks = b->quant.bits && !b->quant.interleave;
  loader.tile = *tile;
  loader.run = run;
  loader.shared_byte = swizzled_byte(k, first_row, loader.piece);
  loader.may_overrun = !dim_proves_multiple(product->depth, (int64_t)product->slab_depth * tiling->split) ||
                       !gen->target->has_async_copy || loader.unpacks;
  CHECK(MAX(tiling->rows, tiling->columns) <= MAX_THREAD_ROWS * loader.row_step);
  for (int i = 0; i < tiling->rows / loader.row_step; i++) {
    Val row = k_plus(k, k_add(k, tile->row, first_row), (int64_t)i * loader.row_step);
    loader.a[i] = product->step->kind == STEP_CONV ? image_row(product, tile, row)
                                                   : matrix_row(product, tile, a->offset, row, a->row_stride);
    loader.a[i].mask = gen_below(gen, row, product->rows, tiling->rows);
  }
  for (int i = 0; i < tiling->columns / loader.row_step; i++) {
    int below = i * loader.row_step;
    Val column;
    if (product->b_is_transposed) {
      column = k_plus(k, k_add(k, tile->column, k_times(k, loader.piece, product->unit)),
                      (int64_t)(below / PANEL_COLUMNS) * PANEL_COLUMNS);
      loader.b[i] = matrix_row(product, tile, b->offset, column, b->column_stride);
      loader.b[i].y = k_plus(k, first_row, below % PANEL_COLUMNS);
    } else {
      int block = below / (4 * run) * 4 * run;
      column = k_plus(k, k_add(k, tile->column, staged_column(k, k_plus(k, first_row, below - block), run)), block);
      loader.b[i] = matrix_row(product, tile, b->offset, column, b->column_stride);
      loader.b[i].x = column;
    }
    loader.b[i].mask = gen_below(gen, column, product->columns, tiling->columns);
  }
  return loader;
}

static Val piece_depth(const Loader *loader, Val slab) {
  KirBuilder *k = loader->product->gen->k;
  return k_add(k, k_times(k, slab, loader->product->slab_depth), k_times(k, loader->piece, loader->product->unit));
}

static Val within_depth(const Loader *loader, Val depth) {
  return loader->may_overrun ? gen_below(loader->product->gen, depth, loader->product->depth, 0) : 0;
}

static void copy_row(Loader *loader, const Buffer *buffer, Val index, Val mask, Val stage, int row) {
  Gen *gen = loader->product->gen;
  Val to = k_plus(gen->k, k_add(gen->k, stage, loader->shared_byte), (int64_t)row * loader->row_bytes);
  copies_add(&loader->copies, to, gen_element(gen, buffer, index), mask);
}

// No value if no window leaves the image along this axis.
static Val within_image(const Product *product, int axis, Val coordinate) {
  const Step *step = product->step;
  const ConvWindow *window = &step->gemm.window;
  Dim size = axis ? step->gemm.image.width : step->gemm.image.height;
  Dim outputs = axis ? step->gemm.output_width : step->gemm.output_height;
  int taps = axis ? step->gemm.window_width : step->gemm.window_height;
  Dim reach = dim_plus(dim_times(dim_plus(outputs, -1), window->stride[axis]),
                       (int64_t)(taps - 1) * window->dilation[axis] + 1);
  if (window->pad[axis] <= 0 && dim_proves_le(dim_plus(reach, -window->pad[axis]), size)) return 0;
  return k_binary(product->gen->k, KIR_ULT, coordinate, gen_size(product->gen, size));
}

void loader_copy_a(Loader *loader, Val slab, Val stage) {
  const Product *product = loader->product;
  Gen *gen = product->gen;
  KirBuilder *k = gen->k;
  const Step *step = product->step;
  const Image *image = &step->gemm.image;
  bool is_conv = step->kind == STEP_CONV;
  Val depth = piece_depth(loader, slab), shift = depth, at[3] = {0};
  Val has_depth = within_depth(loader, depth);
  if (is_conv) {
    Dim extents[] = {dim_const(step->gemm.window_height), dim_const(step->gemm.window_width), image->channels};
    gen_unflatten(gen, depth, 3, extents, at);
    for (int axis = 0; axis < 2; axis++) at[axis] = k_times(k, at[axis], step->gemm.window.dilation[axis]);
    shift = k_add(k, at[2], k_mul(k, at[0], gen_size(gen, image->row_stride)));
    shift = k_add(k, shift, k_mul(k, at[1], gen_size(gen, image->pixel_stride)));
  }
  for (int i = 0; i < product->tiling.rows / loader->row_step; i++) {
    const SourceRow *row = &loader->a[i];
    Val mask = k_both(k, row->mask, has_depth);
    if (is_conv) mask = k_both(k, mask, within_image(product, 0, k_add(k, row->y, at[0])));
    if (is_conv) mask = k_both(k, mask, within_image(product, 1, k_add(k, row->x, at[1])));
    copy_row(loader, is_conv ? image->buffer : step->gemm.a.buffer, k_add(k, row->index, shift), mask, stage,
             i * loader->row_step);
  }
}

static void load_packed(Loader *loader, Val slab, Val stage) {
  const Product *product = loader->product;
  Gen *gen = product->gen;
  KirBuilder *k = gen->k;
  const Matrix *b = &product->step->gemm.b;
  Val depth = piece_depth(loader, slab), word = k_over(k, depth, 32 / b->quant.bits);
  for (int i = 0; i < product->tiling.columns / loader->row_step; i++) {
    const SourceRow *row = &loader->b[i];
    Val mask = k_both(k, row->mask, within_depth(loader, depth));
    PackedPiece piece = {.shared_byte =
                             k_plus(k, k_add(k, stage, loader->shared_byte),
                                    (int64_t)(product->tiling.rows + i * loader->row_step) * loader->row_bytes)};
    piece.words = k_load(k, gen_element(gen, b->buffer, k_add(k, row->index, word)),
                         MAX(product->unit * b->quant.bits / 8, 4), mask);
    piece.scale = block_scale_load(gen, &b->quant, row->x, 1, depth, mask);
    LIST_PUSH(gen->arena, &loader->packed, piece);
  }
}

void loader_commit(Loader *loader) {
  const Product *product = loader->product;
  KirBuilder *k = product->gen->k;
  const Quantization *quant = &product->step->gemm.b.quant;
  copies_commit(&loader->copies);
  for (int i = 0; i < loader->packed.count; i++) {
    PackedPiece piece = loader->packed.items[i];
    int per_word = 32 / quant->bits, count = MIN(per_word, product->unit);
    Val words[4];
    if (count < per_word) {
      Val shift = k_times(k, k_modulo(k, loader->piece, 2), quant_shift(quant->bits, count));
      piece.words = k_binary(k, KIR_USHR, piece.words, shift);
    }
    for (int first = 0; first < product->unit; first += count)
      unpack_word(k, quant, piece.words + first / count, piece.scale, count, &words[first * 4 / product->unit]);
    k_store(k, k_shared_at(piece.shared_byte), VECTOR_BYTES, words, 0);
  }
  loader->packed.count = 0;
}

void loader_copy_b(Loader *loader, Val slab, Val stage) {
  const Product *product = loader->product;
  KirBuilder *k = product->gen->k;
  const Matrix *b = &product->step->gemm.b;
  if (b->quant.interleave) {
    Val to = k_plus(k, stage, (int64_t)product->tiling.rows * SLAB_BYTES);
    packed_slab_copy(product, &loader->copies, &loader->tile, loader->run, slab, loader->may_overrun, to);
    return;
  }
  if (loader->unpacks) {
    load_packed(loader, slab, stage);
    return;
  }
  for (int i = 0; i < product->tiling.columns / loader->row_step; i++) {
    const SourceRow *row = &loader->b[i];
    Val depth =
        product->b_is_transposed ? k_add(k, k_times(k, slab, product->slab_depth), row->y) : piece_depth(loader, slab);
    Val index = k_add(k, row->index, k_mul(k, depth, gen_size(product->gen, b->row_stride)));
    copy_row(loader, b->buffer, index, k_both(k, row->mask, within_depth(loader, depth)), stage,
             product->tiling.rows + i * loader->row_step);
  }
}
