// Addresses and masks of the copy loader. A convolution reads A through im2col, which is computed here and never
// stored.
#include "kernels/gemm/loader/copy.h"
#include "kernels/gemm/epilogue/accumulators.h"
#include "kernels/gemm/loader/copy_quant.h"

static SourceRow image_row(const GemmProblem *problem, const TileOrigin *tile, Val pixel) {
  Gen *gen = problem->gen;
  KirBuilder *k = gen->k;
  const Image *image = &problem->step->gemm.image;
  SourceRow row = {.corner = gemm_window_corner(problem, pixel)};
  row.index = gemm_batch_offset(problem, tile, image->offset);
  row.index = k_add(k, row.index, k_mul(k, tile->batch, gen_size(gen, image->channels)));
  row.index = gemm_image_index(problem, row.index, &row.corner);
  return row;
}

static SourceRow matrix_row(const GemmProblem *problem, const TileOrigin *tile, Dim offset, Val row, Dim stride) {
  KirBuilder *k = problem->gen->k;
  Val start = gemm_batch_offset(problem, tile, offset);
  return (SourceRow){.index = k_add(k, start, k_mul(k, row, gen_size(problem->gen, stride)))};
}

// The vector of an M-major A or an N-major B that this thread copies, so many rows of the stage below its first.
static SourceRow panel_row(const CopyLoader *loader, Dim offset, Val first, int below, Dim extent, int tile_extent) {
  const GemmProblem *problem = loader->problem;
  KirBuilder *k = problem->gen->k;
  Val at = k_plus(k, k_add(k, first, k_times(k, loader->vector, problem->vector_length)),
                  (int64_t)(below / PANEL_COLUMNS) * PANEL_COLUMNS);
  SourceRow row = matrix_row(problem, &loader->tile, offset, at, dim_const(1));
  row.y = k_plus(k, loader->first_row, below % PANEL_COLUMNS);
  row.mask = gen_below(problem->gen, at, extent, tile_extent);
  return row;
}

static Val swap_low_bits(KirBuilder *k, Val x) {
  Val swapped = k_add(k, k_times(k, k_modulo(k, x, 2), 2), k_modulo(k, k_over(k, x, 2), 2));
  return k_add(k, k_times(k, k_over(k, x, 4), 4), swapped);
}

CopyLoader copy_loader_create(const GemmProblem *problem, const TileOrigin *tile, int threads, int run,
                              StageLayout layout) {
  Gen *gen = problem->gen;
  KirBuilder *k = gen->k;
  const TileConfig *config = &problem->config;
  const Matrix *a = &problem->step->gemm.a, *b = &problem->step->gemm.b;
  CopyLoader loader = {
      problem, {.gen = gen}, threads / K_TILE_VECTORS, .vector = k_modulo(k, k_thread(k), K_TILE_VECTORS)};
  Val first_row = k_over(k, k_thread(k), K_TILE_VECTORS);
  // A store of split parts fills half of each row, and rows that are two apart then lie on different banks.
  if (layout == STAGE_PADDED && gemm_has_split_weights(problem) && loader.row_step % 4 == 0)
    first_row = swap_low_bits(k, first_row);
  loader.first_row = first_row;
  loader.row_bytes = layout == STAGE_PADDED ? PADDED_K_TILE_BYTES : K_TILE_BYTES;
  loader.dequantizes = b->quant.bits && !b->quant.interleave;
  loader.tile = *tile;
  loader.run = run;
  loader.shared_byte =
      layout == STAGE_PADDED
          ? k_times(k, k_add(k, k_times(k, first_row, PADDED_K_TILE_BYTES / VECTOR_BYTES), loader.vector), VECTOR_BYTES)
          : swizzled_byte(k, first_row, loader.vector);
  loader.may_overrun = !dim_proves_multiple(problem->k, (int64_t)problem->tile_k * config->split_k) ||
                       !gen->target->has_cp_async || loader.dequantizes;
  CHECK(MAX(config->tile_m, config->tile_n) <= MAX_THREAD_ROWS * loader.row_step);
  for (int i = 0; i < config->tile_m / loader.row_step; i++) {
    if (problem->a_is_m_major) {
      loader.a[i] = panel_row(&loader, a->offset, tile->row, i * loader.row_step, problem->m, config->tile_m);
      continue;
    }
    Val row = k_plus(k, k_add(k, tile->row, first_row), (int64_t)i * loader.row_step);
    loader.a[i] = problem->step->kind == STEP_CONV ? image_row(problem, tile, row)
                                                   : matrix_row(problem, tile, a->offset, row, a->row_stride);
    loader.a[i].mask = gen_below(gen, row, problem->m, config->tile_m);
  }
  for (int i = 0; i < config->tile_n / loader.row_step; i++) {
    int below = i * loader.row_step;
    if (problem->b_is_n_major) {
      loader.b[i] = panel_row(&loader, b->offset, tile->column, below, problem->n, config->tile_n);
      continue;
    }
    int block = below / (4 * run) * 4 * run;
    Val column = k_plus(k, k_add(k, tile->column, permuted_column(k, k_plus(k, first_row, below - block), run)), block);
    loader.b[i] = matrix_row(problem, tile, b->offset, gemm_b_column(k, tile, column), b->column_stride);
    loader.b[i].x = gemm_b_column(k, tile, column);
    loader.b[i].mask = gen_below(gen, column, problem->n, config->tile_n);
  }
  return loader;
}

static Val vector_k(const CopyLoader *loader, Val k_tile) {
  KirBuilder *k = loader->problem->gen->k;
  return k_add(k, k_times(k, k_tile, loader->problem->tile_k),
               k_times(k, loader->vector, loader->problem->vector_length));
}

static Val within_k(const CopyLoader *loader, Val k_index, Dim end) {
  Gen *gen = loader->problem->gen;
  return k_both(gen->k, loader->is_wanted, loader->may_overrun ? gen_below(gen, k_index, end, 0) : 0);
}

static void copy_row(CopyLoader *loader, const Buffer *buffer, Val index, Val mask, Val stage, int row) {
  Gen *gen = loader->problem->gen;
  Val to = k_plus(gen->k, k_add(gen->k, stage, loader->shared_byte), (int64_t)row * loader->row_bytes);
  async_copy(&loader->copies, to, gen_element(gen, buffer, index), mask);
}

// The mask for the padding along this axis, or no value if no window leaves the image.
static Val within_image(Gen *gen, const ConvAxis *axis, Val coordinate) {
  Dim reach =
      dim_plus(dim_times(dim_plus(axis->outputs, -1), axis->stride), (int64_t)(axis->taps - 1) * axis->dilation + 1);
  if (axis->pad <= 0 && dim_proves_le(dim_plus(reach, -axis->pad), axis->size)) return 0;
  return k_binary(gen->k, KIR_ULT, coordinate, gen_size(gen, axis->size));
}

void copy_loader_issue_a(CopyLoader *loader, Val k_tile, Val stage) {
  const GemmProblem *problem = loader->problem;
  Gen *gen = problem->gen;
  KirBuilder *k = gen->k;
  const Step *step = problem->step;
  const Image *image = &step->gemm.image;
  bool is_conv = step->kind == STEP_CONV;
  Val k_index = vector_k(loader, k_tile), shift = k_index;
  Val in_k = within_k(loader, k_index, problem->k);
  ImagePosition tap = {0};
  if (is_conv) {
    tap = gemm_window_tap(problem, k_index, image->channels);
    shift = gemm_image_index(problem, tap.channel, &tap);
  }
  for (int i = 0; i < problem->config.tile_m / loader->row_step; i++) {
    const SourceRow *row = &loader->a[i];
    if (problem->a_is_m_major) {
      k_index = k_add(k, k_times(k, k_tile, problem->tile_k), row->y);
      shift = k_mul(k, k_index, gen_size(gen, step->gemm.a.column_stride));
      in_k = within_k(loader, k_index, problem->k);
    }
    Val mask = k_both(k, row->mask, in_k);
    for (int axis = image->first_axis; is_conv && axis < CONV_AXES; axis++)
      mask = k_both(k, mask, within_image(gen, &image->axes[axis], k_add(k, row->corner.at[axis], tap.at[axis])));
    copy_row(loader, is_conv ? image->buffer : step->gemm.a.buffer, k_add(k, row->index, shift), mask, stage,
             i * loader->row_step);
  }
}

static void load_quantized(CopyLoader *loader, Val k_tile, Val stage) {
  const GemmProblem *problem = loader->problem;
  Gen *gen = problem->gen;
  KirBuilder *k = gen->k;
  const Matrix *b = &problem->step->gemm.b;
  Val k_index = vector_k(loader, k_tile), word = k_over(k, k_index, 32 / b->quant.bits);
  for (int i = 0; i < problem->config.tile_n / loader->row_step; i++) {
    const SourceRow *row = &loader->b[i];
    Val mask = k_both(k, row->mask, within_k(loader, k_index, problem->k));
    QuantVector vector = {.shared_byte =
                              k_plus(k, k_add(k, stage, loader->shared_byte),
                                     (int64_t)(problem->config.tile_m + i * loader->row_step) * loader->row_bytes)};
    vector.words = k_load(k, gen_element(gen, b->buffer, k_add(k, row->index, word)),
                          MAX(problem->vector_length * b->quant.bits / 8, 4), mask);
    vector.scale = block_scale_load(gen, &b->quant, row->x, 1, k_index, mask);
    LIST_PUSH(gen->arena, &loader->quantized, vector);
  }
}

void copy_loader_commit(CopyLoader *loader) {
  const GemmProblem *problem = loader->problem;
  KirBuilder *k = problem->gen->k;
  const Quantization *quant = &problem->step->gemm.b.quant;
  async_copies_commit(&loader->copies);
  for (int i = 0; i < loader->split.count; i++) {
    const SplitCopy *copy = &loader->split.items[i];
    k_store(k, k_shared_at(copy->shared_byte), 4 * copy->count, copy->words, copy->condition);
  }
  loader->split.count = 0;
  for (int i = 0; i < loader->quantized.count; i++) {
    QuantVector vector = loader->quantized.items[i];
    int per_word = 32 / quant->bits, count = MIN(per_word, problem->vector_length);
    Val words[4];
    if (count < per_word) {
      Val shift = k_times(k, k_modulo(k, loader->vector, per_word / count), quant_shift(quant->bits, count));
      vector.words = k_binary(k, KIR_USHR, vector.words, shift);
    }
    for (int first = 0; first < problem->vector_length; first += count)
      dequantize_word(k, quant, vector.words + first / count, vector.scale, count,
                      &words[first * 4 / problem->vector_length]);
    k_store(k, k_shared_at(vector.shared_byte), VECTOR_BYTES, words, 0);
  }
  loader->quantized.count = 0;
}

void copy_loader_issue_b(CopyLoader *loader, Val k_tile, Val stage) {
  const GemmProblem *problem = loader->problem;
  KirBuilder *k = problem->gen->k;
  const Matrix *b = &problem->step->gemm.b;
  if (b->quant.interleave) {
    Val to = k_plus(k, stage, (int64_t)problem->config.tile_m * K_TILE_BYTES);
    quant_k_tile_copy(problem, &loader->copies, &loader->tile, loader->run, k_tile,
                      loader->may_overrun || loader->is_wanted, to);
    return;
  }
  if (loader->dequantizes) {
    load_quantized(loader, k_tile, stage);
    return;
  }
  Dim end = gemm_has_split_weights(problem) ? b->column_stride : problem->k; // those are padded to whole blocks
  for (int i = 0; i < problem->config.tile_n / loader->row_step; i++) {
    const SourceRow *row = &loader->b[i];
    Val k_index =
        problem->b_is_n_major ? k_add(k, k_times(k, k_tile, problem->tile_k), row->y) : vector_k(loader, k_tile);
    Val index = k_add(k, row->index, k_mul(k, k_index, gen_size(problem->gen, b->row_stride)));
    copy_row(loader, b->buffer, index, k_both(k, row->mask, within_k(loader, k_index, end)), stage,
             problem->config.tile_m + i * loader->row_step);
  }
}
