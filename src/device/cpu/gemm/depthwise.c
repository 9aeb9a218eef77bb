// Depthwise convolution, one line of outputs at a time, through a table of pointers to the pixels that the line reads.
#include "device/cpu/gemm/gemm.h"

// Fills `count` pointers to pixels that lie `step` apart in line y of the image.
static void point_along_line(const LooseFloat **pointers, int64_t count, const ConvGeometry *window,
                             const LooseFloat *image, int64_t y, int64_t x, int64_t step, int size) {
  int64_t width = y >= 0 && y < window->image_size[0] ? window->image_size[1] : 0;
  const LooseFloat *line = width ? elements_after(image, y * window->pixel_stride[0], size) : NULL;
  int64_t stride = window->pixel_stride[1] * size;
  int64_t i = 0;
  for (; i < count && x < 0; i++, x += step) pointers[i] = GEMM_ZEROS;
  int64_t end = x < width ? MIN(count, i + (step == 1 ? width - x : ceil_div(width - x, step))) : i;
  if (end > i) point_along(pointers + i, end - i, elements_after(line, x * stride, 1), step * stride);
  for (; end < count; end++) pointers[end] = GEMM_ZEROS;
}

// Where the windows of neighbours do not slide by one or two taps, each tap gets a line of the table to itself.
static void convolve_channels(void (*kernel)(const DepthwiseArgs *), Workspace *workspace, const GemmA *a,
                              const GemmBlock *block, DepthwiseArgs args) {
  const ConvGeometry *window = a->window;
  bool slides = window->dilation[1] == 1 && window->stride[1] <= 2;
  args.step = slides ? window->stride[1] : 1;
  args.taps = slides ? window->size[1] : 1;
  int per_line = window->size[1] / args.taps;
  args.lines = window->size[0] * per_line;
  int64_t most = ((COUNT_OF(workspace->pointers) / args.lines - args.taps) / args.step + 1) / DEPTHWISE_PIXELS;
  int64_t line = block->first_row / window->output_size[1], x = block->first_row % window->output_size[1];
  int64_t image = line / window->output_size[0], y = line % window->output_size[0];
  for (int left = block->rows; left > 0; left -= args.outputs, args.result += args.outputs * args.result_stride) {
    args.outputs = (int)MIN(MIN(left, window->output_size[1] - x), most * DEPTHWISE_PIXELS);
    args.line_length = (ptrdiff_t)(round_up(args.outputs, DEPTHWISE_PIXELS) - 1) * args.step + args.taps;
    const LooseFloat **pointers = workspace->pointers;
    for (int64_t i = 0; i < window->size[0]; i++) {
      for (int64_t j = 0; j < per_line; j++, pointers += args.line_length)
        point_along_line(pointers, args.line_length, window,
                         elements_after(a->data, image * window->image_stride, args.pixel_size),
                         y * window->stride[0] - window->pad[0] + i * window->dilation[0],
                         x * window->stride[1] - window->pad[1] + j * window->dilation[1],
                         slides ? 1 : window->stride[1], args.pixel_size);
    }
    kernel(&args);
    args.epilogue = epilogue_after(args.epilogue, args.outputs, 0);
    x += args.outputs;
    if (x < window->output_size[1]) continue;
    x = 0;
    if (++y == window->output_size[0]) y = 0, image++;
  }
}

static void pack_weights(const Simd *simd, float *to, const GemmB *b, ptrdiff_t first, const DepthwiseArgs *args) {
  int size = args->pixel_size;
  const LooseFloat *from = elements_after(b->data, first * b->column_stride, size);
  if (size == 1 && b->column_stride == 1) {
    CpuTile tile = tile_of_floats(to, args->weight_stride, (int)b->k_size, args->channels);
    simd->widen[DT_I8](&tile, &(TileOperand){(const char *)from, (ptrdiff_t)b->row_stride, true});
    operation_choose(simd, MAP_CAST, DT_F32, DT_I32).kernel(&tile, &(TileOperand){tile.data, tile.pitch, true});
    return;
  }
  for (ptrdiff_t tap = 0; tap < b->k_size; tap++) {
    for (ptrdiff_t i = 0; i < args->channels; i++) {
      int64_t at = tap * b->row_stride + i * b->column_stride;
      to[tap * args->weight_stride + i] = size == 1 ? (float)((const int8_t *)from)[at] : from[at];
    }
  }
}

bool depthwise_multiply(const Simd *simd, Workspace *workspace, const GemmA *a, const GemmB *b,
                        const GemmBlock *block) {
  DepthwiseArgs args = {.pixels = workspace->pointers,
                        .weights = b->data,
                        .weight_stride = (ptrdiff_t)b->row_stride,
                        .result = block->result,
                        .result_stride = block->stride,
                        .channels = block->columns,
                        .pixel_size = block->types == GEMM_U8_I8 ? 1 : 4};
  if (b->column_stride == 1 && block->types == GEMM_F32) {
    if (block->columns >= simd->lanes && !block->epilogue.residual) args.epilogue = block->epilogue;
    convolve_channels(simd->depthwise, workspace, a, block, args);
    return args.epilogue.to;
  }
  if (b->column_stride == 1 && simd->depthwise_bytes && block->columns >= simd->lanes) {
    convolve_channels(simd->depthwise_bytes, workspace, a, block, args);
    return false;
  }
  args.weights = workspace->panel;
  args.weight_stride = (ptrdiff_t)(COUNT_OF(workspace->panel) / b->k_size / simd->lanes) * simd->lanes;
  args.weight_stride = MIN(args.weight_stride, block->stride);
  for (ptrdiff_t first = 0; first < block->columns; first += args.weight_stride) {
    args.channels = (int)MIN(args.weight_stride, block->columns - first);
    args.result = block->result + first;
    pack_weights(simd, workspace->panel, b, first, &args);
    GemmA channels = {.data = elements_after(a->data, first, args.pixel_size), .window = a->window};
    convolve_channels(simd->depthwise, workspace, &channels, block, args);
  }
  return false;
}
