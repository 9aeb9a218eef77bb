// Runs the microkernel over one block of a GEMM, packing panels of B unless it is a prepacked weight.
#include "device/cpu/gemm.h"

#include <string.h>

#include "device/cpu/index.h"

const float GEMM_ZEROS[BLOCK_K] = {0};

const LooseFloat *matrix_start(const CpuRun *run, const Body *body, const int64_t *point, const Buffer *buffer,
                               Dim offset) {
  int64_t size = dtype_is_byte(buffer->type) ? 1 : (int64_t)sizeof(float);
  return (const LooseFloat *)(run->buffers[buffer->id] + index_at_point(run, body, point, offset) * size);
}

static const LooseFloat *copy_edge(float *edge, const GemmA *a, const LooseFloat *line, int64_t x) {
  int64_t channels = a->window->pixel_stride[1], first = x * channels, end = a->window->image_size[1] * channels;
  for (int64_t i = 0; i < a->k_size; i++) edge[i] = first + i >= 0 && first + i < end ? line[first + i] : 0;
  return edge;
}

static void point_at_tap(const LooseFloat **pointers, float *edges, const GemmA *a, const GemmBlock *block, int tap,
                         int64_t channel) {
  ConvGeometry window = *a->window;
  int64_t shift_y = (int64_t)(tap / window.size[1]) * window.dilation[0] - window.pad[0];
  int64_t shift_x = (int64_t)(tap % window.size[1]) * window.dilation[1] - window.pad[1];
  int64_t line = block->first_row / window.output_size[1], column = block->first_row % window.output_size[1];
  int64_t image = line / window.output_size[0], row = line % window.output_size[0];
  for (int left = block->rows; left > 0; column = 0) {
    int64_t y = row * window.stride[0] + shift_y, x = column * window.stride[1] + shift_x;
    int64_t start = image * window.image_stride + y * window.pixel_stride[0] + channel;
    bool is_inside = y >= 0 && y < window.image_size[0];
    uint64_t width = is_inside ? (uint64_t)MAX(window.image_size[1] - window.span + 1, 0) : 0;
    int count = (int)MIN(left, window.output_size[1] - column);
    const LooseFloat *data = a->data;
    for (int i = 0; i < count; i++, x += window.stride[1]) {
      if ((uint64_t)x < width) {
        pointers[i] = data + (start + x * window.pixel_stride[1]);
      } else if (is_inside && window.span > 1) {
        pointers[i] = copy_edge(edges, a, data + start, x);
        edges += a->k_size;
      } else {
        pointers[i] = GEMM_ZEROS;
      }
    }
    pointers += count;
    left -= count;
    if (++row == window.output_size[0]) row = 0, image++;
  }
}

// Points workspace->pointers, as [taps, rows], at one channel of each row of the block.
static void point_at_rows(Workspace *workspace, const GemmA *a, const GemmBlock *block, int first_tap, int taps,
                          int64_t channel) {
  if (a->window) {
    for (ptrdiff_t i = 0; i < taps; i++)
      point_at_tap(workspace->pointers + i * block->rows, workspace->edges + i * block->rows * MIN(a->k_size, BLOCK_K),
                   a, block, first_tap + (int)i, channel);
  } else {
    for (int i = 0; i < block->rows; i++)
      workspace->pointers[i] = a->data + (block->first_row + i) * a->stride + channel;
  }
}

static void pack_panel(const Simd *simd, float *panel, const LooseFloat *from, const GemmB *b, int k_size,
                       int columns) {
  if (columns % simd->lanes) memset(panel, 0, (size_t)k_size * (size_t)simd->panel * sizeof *panel);
  if (b->column_stride != 1 && b->row_stride == 1) {
    CpuTile tile = tile_of_floats(panel, simd->panel, k_size, columns);
    simd->transpose(&tile, (const char *)from, (ptrdiff_t)b->column_stride * (ptrdiff_t)sizeof(float));
    return;
  }
  for (int k = 0; k < k_size; k++, panel += simd->panel) {
    const LooseFloat *row = from + k * b->row_stride;
    if (b->column_stride == 1)
      memcpy(panel, row, (size_t)columns * sizeof *panel);
    else
      for (int i = 0; i < columns; i++) panel[i] = row[i * b->column_stride];
  }
}

QuantPanel quant_panel(const GemmB *b, int64_t column) {
  QuantPanel panel = b->quant;
  panel.words += column * b->column_stride;
  panel.scales += column * b->blocks;
  if (panel.zero_points) panel.zero_points += column * b->blocks;
  return panel;
}

// Sets the microkernel's panel of B, which starts at row k.
static void choose_panel(const Simd *simd, Workspace *workspace, const GemmB *b, const GemmBlock *block, int64_t k,
                         int64_t column, MicrokernelArgs *args) {
  int k_size = args->taps * args->k_size;
  args->b_stride = simd->panel;
  if (b->quant.bits) {
    QuantPanel panel = quant_panel(b, column);
    simd->unpack(workspace->panel, &panel, k, k_size);
    args->b = workspace->panel;
    return;
  }
  if (b->panel) {
    int64_t here = column * b->k_size + k * b->panel, next = here + b->panel * b->k_size;
    if (column + b->panel >= block->first_column + block->columns)
      next = k + k_size < b->k_size ? block->first_column * b->k_size + (k + k_size) * b->panel
                                    : here + (int64_t)k_size * b->panel;
    args->b = b->data + here;
    args->prefetch = (uintptr_t)b->data + (uintptr_t)next * sizeof(float);
    return;
  }
  args->b = b->data + k * b->row_stride + column * b->column_stride;
  bool is_compact = b->row_stride <= simd->panel || block->rows <= MICRO_ROWS;
  if (b->column_stride == 1 && args->columns % simd->lanes == 0 && is_compact) {
    args->b_stride = (ptrdiff_t)b->row_stride;
    return;
  }
  pack_panel(simd, workspace->panel, args->b, b, k_size, args->columns);
  args->b = workspace->panel;
}

// A few columns would leave most lanes idle.
static void multiply_panel(const Simd *simd, GemmTypes types, const MicrokernelArgs *given) {
  enum { MOST_COLUMNS = 4 };
  if (types != GEMM_F32 || given->columns > MIN(MOST_COLUMNS, simd->lanes / 4) || given->k_size < simd->lanes) {
    simd->multiply[types](given);
    return;
  }
  MicrokernelArgs args = *given;
  float columns[MOST_COLUMNS * BLOCK_K], *to = columns;
  for (ptrdiff_t column = 0; column < args.columns; column++)
    for (ptrdiff_t k = 0; k < (ptrdiff_t)args.taps * args.k_size; k++) *to++ = args.b[k * args.b_stride + column];
  args.b = columns;
  simd->multiply_narrow(&args);
}

static bool multiply_by_dots(const Simd *simd, const GemmA *a, const GemmB *b, const GemmBlock *block) {
  if (a->window || b->panel || b->row_stride != 1 || block->accumulate) return false;
  const LooseFloat *rows = a->data + block->first_row * a->stride;
  const LooseFloat *columns = b->data + block->first_column * b->column_stride;
  for (int i = 0; i < block->rows; i++)
    simd->dots(block->result + i * block->stride, rows + i * a->stride, columns, (ptrdiff_t)b->column_stride,
               block->columns, a->k_size);
  return true;
}

static void prepare_gemv_row(const Simd *simd, QuantGemvRow *row, const LooseFloat *elements, const GemmB *b) {
  enum { RUN = 16 }; // the most values in a word
  int bits = b->quant.bits, whole = row->k_size / RUN * RUN;
  float factors[RUN];
  for (int i = 0; i < RUN; i++) factors[i] = 1.0F / (float)(1 << quant_shift(bits, i % (32 / bits)) % 16);
  for (int k = 0; k < whole; k += RUN)
    for (int i = 0; i < RUN; i++) row->elements[k + i] = elements[k + i] * factors[i];
  for (int k = whole; k < round_up(row->k_size, RUN); k++)
    row->elements[k] = k < row->k_size ? elements[k] * factors[k - whole] : 0;
  row->part_k = (int)MIN(b->quant.block, row->k_size);
  row->parts = 0;
  for (int k = 0; k < row->k_size; k += row->part_k)
    row->totals[row->parts++] = simd->sum(elements + k, MIN(row->part_k, row->k_size - k));
}

static void multiply_quant_row(const Simd *simd, QuantGemvRow *row, const LooseFloat *elements, const GemmB *b,
                               const GemmBlock *block, float *result) {
  float totals[BLOCK_COLUMNS] = {0};
  // Short sums keep whole numbers exact, although the zero points are subtracted separately.
  int step = b->quant.block > BLOCK_K ? BLOCK_K : QUANT_GEMV_K;
  for (row->first = 0; row->first < b->k_size; row->first += step) {
    row->k_size = (int)MIN(step, b->k_size - row->first);
    prepare_gemv_row(simd, row, elements + row->first, b);
    for (int column = 0; column < block->columns; column += simd->panel) {
      QuantPanel panel = quant_panel(b, block->first_column + column);
      simd->quant_gemv(totals + column, row, &panel);
    }
  }
  memcpy(result, totals, (size_t)block->stride * sizeof *result);
}

static int even_share(int64_t total, int64_t most) { return (int)ceil_div(total, ceil_div(total, most)); }

static PlainEpilogue from_column(PlainEpilogue epilogue, int column) {
  epilogue.to += column;
  epilogue.bias += column;
  if (epilogue.residual) epilogue.residual += column;
  return epilogue;
}

bool multiply_block(const Simd *simd, Workspace *workspace, const GemmA *a, const GemmB *b, const GemmBlock *block) {
  if (block->is_skinny && block->types == GEMM_F32 && multiply_by_dots(simd, a, b, block)) return false;
  if (block->is_skinny && b->quant.bits) {
    for (int i = 0; i < block->rows; i++)
      multiply_quant_row(simd, &workspace->row, a->data + (block->first_row + i) * a->stride, b, block,
                         block->result + i * block->stride);
    return false;
  }
  bool finishes = block->epilogue.to && block->columns % simd->lanes == 0;
  int taps = a->window ? a->window->size[0] * a->window->size[1] : 1;
  int k_step = b->quant.bits ? BLOCK_K : even_share(a->k_size, BLOCK_K);
  int tap_step = even_share(taps, MIN(BLOCK_TAPS, MAX(BLOCK_K / a->k_size, 1)));
  MicrokernelArgs args = {
      .a = workspace->pointers, .c_stride = block->stride, .rows = block->rows, .accumulate = block->accumulate};
  for (int tap = 0; tap < taps; tap += tap_step) {
    for (int64_t channel = 0; channel < a->k_size; channel += k_step) {
      args.taps = MIN(tap_step, taps - tap);
      args.k_size = (int)MIN(k_step, a->k_size - channel);
      bool is_last = tap + args.taps == taps && channel + args.k_size == a->k_size;
      point_at_rows(workspace, a, block, tap, args.taps, channel);
      for (int column = 0; column < block->columns; column += simd->panel) {
        args.columns = MIN(simd->panel, block->columns - column);
        args.c = block->result + column;
        choose_panel(simd, workspace, b, block, tap * a->k_size + channel, block->first_column + column, &args);
        if (is_last && finishes) args.epilogue = from_column(block->epilogue, column);
        multiply_panel(simd, block->types, &args);
      }
      args.accumulate = true;
    }
  }
  return finishes;
}
