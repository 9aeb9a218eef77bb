// Runs the microkernel over one block of a GEMM, packing panels of B unless it is a prepacked weight.
#include "device/cpu/gemm/gemm.h"
#include "device/cpu/strided.h"

#include <string.h>

#include "device/cpu/index.h"

const float GEMM_ZEROS[BLOCK_K] = {0};

const LooseFloat *matrix_start(const CpuRun *run, const Body *body, const int64_t *point, const Buffer *buffer,
                               Dim offset) {
  return (const LooseFloat *)(run->buffers[buffer->id] +
                              index_at_point(run, body, point, offset) * dtype_size(buffer->type));
}

static const LooseFloat *copy_edge(float *edge, const GemmA *a, const LooseFloat *line, int64_t x) {
  int64_t channels = a->window->pixel_stride[1], first = x * channels, end = a->window->image_size[1] * channels;
  int64_t from = MAX(first, 0), to = MIN(first + a->k_size, end);
  memset(edge, 0, (size_t)a->k_size * sizeof *edge);
  if (from < to) memcpy(edge + (from - first), line + from, (size_t)(to - from) * sizeof *edge);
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
        int64_t room = (int64_t)width - 1 - x;
        int last = (int)MIN(count - 1, i + (window.stride[1] == 1 ? room : room / window.stride[1]));
        point_along(pointers + i, last + 1 - i, data + (start + x * window.pixel_stride[1]),
                    window.stride[1] * window.pixel_stride[1] * 4);
        x += (int64_t)(last - i) * window.stride[1], i = last;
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
    point_along(workspace->pointers, block->rows, a->data + block->first_row * a->stride + channel, a->stride * 4);
  }
}

static void pack_panel(const Simd *simd, float *panel, const LooseFloat *from, const GemmB *b, int k_size,
                       int columns) {
  if (columns % simd->lanes) memset(panel, 0, (size_t)k_size * (size_t)simd->panel * sizeof *panel);
  if (b->column_stride != 1 && b->row_stride == 1) {
    CopyAxis rows = {k_size, simd->panel * 4, 4}, across = {columns, 4, (ptrdiff_t)b->column_stride * 4};
    copy_strided(simd, &(StridedCopy){(char *)panel, (const char *)from, 4, rows, .inner = across});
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
    ptrdiff_t size = b->half ? 2 : 4;
    const char *from = (const char *)b->data + here * size;
    if (b->half)
      simd->widen[b->half](&(CpuTile){(char *)workspace->panel, 0, 1, k_size * b->panel},
                           &(TileOperand){from, 0, true});
    args->b = b->half ? workspace->panel : (const LooseFloat *)from;
    args->prefetch = (uintptr_t)b->data + (uintptr_t)(next * size);
    return;
  }
  args->b = b->data + k * b->row_stride + column * b->column_stride;
  bool is_compact = block->types == GEMM_F32 && (b->row_stride <= simd->panel || block->rows <= MICRO_ROWS);
  if (b->column_stride == 1 && args->columns % simd->lanes == 0 && is_compact) {
    args->b_stride = (ptrdiff_t)b->row_stride;
    return;
  }
  pack_panel(simd, workspace->panel, args->b, b, k_size, args->columns);
  args->b = workspace->panel;
}

// A few columns would leave most lanes idle. With the lanes along K, each result takes a sum over them instead.
static void multiply_panel(const Simd *simd, GemmTypes types, const MicrokernelArgs *given) {
  enum { MOST_COLUMNS = 4 };
  int depth = given->taps * given->k_size, narrow_fmas = given->columns * (depth / simd->lanes + simd->lanes);
  if (types != GEMM_F32 || given->columns > MIN(MOST_COLUMNS, simd->lanes / 4) || given->k_size < simd->lanes ||
      narrow_fmas > depth) {
    (given->short_rows ? simd->multiply_short_rows : simd->multiply[types])(given);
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

static int even_share(int64_t total, int64_t most) { return (int)ceil_div(total, ceil_div(total, most)); }

static void multiply_doubles(const Simd *simd, Workspace *workspace, const GemmA *a, const GemmB *b,
                             const GemmBlock *block) {
  int width = simd->panel / 2;
  MicrokernelArgs args = {
      .a = workspace->pointers, .b = workspace->panel, .c_stride = block->stride, .rows = block->rows};
  for (int64_t k = 0; k < a->k_size; k += BLOCK_K, args.accumulate = true) {
    args.k_size = (int)MIN(BLOCK_K, a->k_size - k);
    for (int i = 0; i < block->rows; i++)
      workspace->pointers[i] = a->data + 2 * ((block->first_row + i) * a->stride + k);
    for (int done = 0; done < block->columns; done += width) {
      int64_t column = block->first_column + done, within = b->panel ? column % b->panel : column;
      int count = MIN(width, block->columns - done);
      const LooseFloat *from =
          b->data + 2 * ((column - within) * b->k_size + k * b->row_stride + within * b->column_stride);
      if (count < width) memset(workspace->panel, 0, (size_t)args.k_size * (size_t)simd->panel * sizeof(float));
      for (ptrdiff_t row = 0; row < args.k_size; row++, from += 2 * b->row_stride) {
        float *to = workspace->panel + row * simd->panel;
        if (b->column_stride == 1) memcpy(to, from, (size_t)count * sizeof(double));
        for (ptrdiff_t i = 0; b->column_stride != 1 && i < count; i++)
          memcpy(to + 2 * i, from + 2 * i * b->column_stride, sizeof(double));
      }
      args.c = block->result + (ptrdiff_t)2 * done;
      args.columns = 2 * count;
      simd->multiply[GEMM_F64](&args);
    }
  }
}

// Copies the rows of all taps into the one tap that tile registers take.
static void pack_rows(const Simd *simd, Workspace *workspace, MicrokernelArgs *args) {
  int length = args->taps * args->k_size;
  ptrdiff_t stride = (ptrdiff_t)round_up(length, TILE_SIDE);
  if (length < stride) memset(workspace->rows, 0, (size_t)(args->rows * stride) * sizeof(float));
  for (ptrdiff_t tap = 0; tap < args->taps; tap++)
    simd->gather_rows(workspace->rows + tap * args->k_size, stride, args->a + tap * args->rows, args->rows,
                      args->k_size);
  workspace->pointers[0] = workspace->rows;
  args->taps = 1;
  args->k_size = length;
}

bool multiply_block(const Simd *simd, Workspace *workspace, const GemmA *a, const GemmB *b, const GemmBlock *block) {
  if (block->is_skinny && block->types == GEMM_F32 && multiply_by_dots(simd, a, b, block)) return false;
  if ((b->quant.bits || b->half) && multiply_quantized(simd, workspace, a, b, block)) return false;
  if (block->types == GEMM_F64) {
    multiply_doubles(simd, workspace, a, b, block);
    return false;
  }
  bool takes_tiles = simd->gather_rows && block->types != GEMM_F32;
  bool finishes = block->types == GEMM_F32 && block->epilogue.to && block->columns % simd->lanes == 0;
  int taps = a->window ? a->window->size[0] * a->window->size[1] : 1;
  int k_step = b->quant.bits ? BLOCK_K : even_share(a->k_size, BLOCK_K);
  if (takes_tiles) k_step = (int)round_up(k_step, TILE_SIDE);
  int tap_step = even_share(taps, MIN(BLOCK_TAPS, MAX(BLOCK_K / a->k_size, 1)));
  MicrokernelArgs args = {.a = workspace->pointers,
                          .c_stride = block->stride,
                          .rows = block->rows,
                          .accumulate = block->accumulate,
                          .lookahead = block->lookahead};
  ShortRows split = {block->runs, workspace->rows, workspace->corrections, .outliers = workspace->outliers};
  for (int tap = 0; tap < taps; tap += tap_step) {
    for (int64_t channel = 0; channel < a->k_size; channel += k_step) {
      args.taps = MIN(tap_step, taps - tap);
      args.k_size = (int)MIN(k_step, a->k_size - channel);
      bool is_last = tap + args.taps == taps && channel + args.k_size == a->k_size;
      point_at_rows(workspace, a, block, tap, args.taps, channel);
      if (takes_tiles) pack_rows(simd, workspace, &args);
      args.short_rows = split.runs.method && simd->split_rows(&split, &args) ? &split : NULL;
      for (int column = 0; column < block->columns; column += simd->panel) {
        args.columns = MIN(simd->panel, block->columns - column);
        args.c = block->result + column;
        choose_panel(simd, workspace, b, block, tap * a->k_size + channel, block->first_column + column, &args);
        if (is_last && finishes) args.epilogue = epilogue_after(block->epilogue, 0, column);
        multiply_panel(simd, block->types, &args);
      }
      args.accumulate = true;
    }
  }
  return finishes;
}
