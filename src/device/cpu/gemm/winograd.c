// Convolution by Winograd's minimal filtering, F(2, 3), on either axis or both.
//
// Two outputs of three taps g over the pixels d need four products in place of six:
//
//   m0 = (d0 - d2) g0                      y0 = m0 + m1 + m2
//   m1 = (d1 + d2) (g0 + g1 + g2) / 2      y1 = m1 - m2 + m3
//   m2 = (d2 - d1) (g0 - g1 + g2) / 2
//   m3 = (d3 - d1) g2
//
// Two taps take three products, and one takes two, which add to the same four sums. A longer, strided or dilated window
// is therefore cut into such pieces. Each sum runs over all pieces and channels, and is a GEMM. Along y the same scheme
// gives each of four passes its own combination of lines and of weights. The weights are transformed as they are used,
// so they take no more memory than those of a direct convolution.
//
// Larger tiles would save more, but they lose accuracy, and an output would depend on pixels outside its window.
#include <math.h>
#include <string.h>

#include "device/cpu/gemm/gemm.h"

enum { MOST_TAPS = 32, MOST_SPACING = 32, MOST_SEGMENTS = 16, FEWEST_CHANNELS = 8 };

// Taps of one axis that lie as far apart as the two outputs' windows.
typedef struct Piece {
  int first, taps;
} Piece;

typedef struct PairedAxis {
  int spacing;  // between the outputs of a pair
  int tap_step; // within a piece
  int piece_count, products;
  Piece pieces[MOST_TAPS];
  bool is_paired; // otherwise each output stands alone, with one piece for each tap
} PairedAxis;

static PairedAxis paired_axis(const ConvGeometry *window, int axis) {
  int common = window->stride[axis], size = window->size[axis];
  for (int rest = window->dilation[axis], next; rest; common = rest, rest = next) next = common % rest;
  PairedAxis paired = {.spacing = window->dilation[axis] / common, .tap_step = window->stride[axis] / common};
  paired.is_paired = size > paired.tap_step && window->output_size[axis] > paired.spacing;
  if (!paired.is_paired) paired.spacing = 1, paired.tap_step = size;
  for (int phase = 0; phase < paired.tap_step; phase++) {
    for (int tap = phase; tap < size; tap += 3 * paired.tap_step) {
      int taps = (int)MIN(ceil_div(size - tap, paired.tap_step), 3);
      paired.pieces[paired.piece_count++] = (Piece){tap, taps};
      paired.products += taps + paired.is_paired;
    }
  }
  return paired;
}

// The outputs that a period of `spacing` pairs covers.
static int64_t period_of(const PairedAxis *axis) { return (int64_t)axis->spacing << axis->is_paired; }

static int64_t pairs_in(const PairedAxis *axis, int64_t outputs) {
  return outputs / period_of(axis) * axis->spacing + MIN(outputs % period_of(axis), axis->spacing);
}

static int list_pairs(const PairedAxis *axis, int64_t outputs, int *firsts) {
  int count = 0;
  for (int64_t start = 0; start < outputs; start += period_of(axis))
    for (int64_t i = start; i < MIN(start + axis->spacing, outputs); i++) firsts[count++] = (int)i;
  return count;
}

int winograd_box(const ConvGeometry *window, int64_t images, int most_pairs, int64_t *box) {
  PairedAxis axes[] = {paired_axis(window, 0), paired_axis(window, 1)};
  int64_t pairs = (int64_t)axes[0].spacing * axes[1].spacing;
  for (int axis = 1; axis >= 0; axis--) {
    int64_t size = window->output_size[axis], periods = ceil_div(size, period_of(&axes[axis]));
    pairs /= axes[axis].spacing;
    int64_t most_periods = MAX(most_pairs / pairs / axes[axis].spacing, 1);
    box[1 + axis] = MIN(ceil_div(periods, ceil_div(periods, most_periods)) * period_of(&axes[axis]), size);
    pairs *= pairs_in(&axes[axis], box[1 + axis]);
  }
  bool is_whole = box[1] == window->output_size[0] && box[2] == window->output_size[1];
  box[0] = is_whole ? ceil_div(images, ceil_div(images, MAX(most_pairs / pairs, 1))) : 1;
  return (int)(pairs * box[0]);
}

// The costs count FMAs of whole vectors.
bool winograd_pays(const Simd *simd, const GemmA *a, int64_t images, int64_t columns) {
  static const double PIXEL_VECTOR = 4, PIXEL = 3, WEIGHT_VECTOR = 12, SUM_VECTOR = 7;
  const ConvGeometry *window = a->window;
  if (MIN(a->k_size, columns) < FEWEST_CHANNELS || MAX(window->size[0], window->size[1]) > MOST_TAPS) return false;
  PairedAxis y = paired_axis(window, 0), x = paired_axis(window, 1);
  if (!x.is_paired || (int64_t)x.spacing * y.spacing > MOST_SPACING) return false;
  int64_t box[3];
  double box_pairs = winograd_box(window, images, winograd_most_pairs(simd), box), channels = (double)a->k_size;
  double vectors = (double)ceil_div(MIN(columns, WINOGRAD_COLUMNS), simd->lanes);
  double product = channels * vectors * (1 + WEIGHT_VECTOR / box_pairs) + PIXEL_VECTOR * channels / simd->lanes + PIXEL;
  double pair = x.products * y.products * product + (y.is_paired ? 16 : 4) * SUM_VECTOR * vectors;
  double pairs = (double)pairs_in(&y, window->output_size[0]) * (double)pairs_in(&x, window->output_size[1]);
  double outputs = (double)window->output_size[0] * (double)window->output_size[1];
  return pairs * pair < 0.98 * outputs * window->size[0] * window->size[1] * channels * vectors;
}

// What a piece along y contributes to one of the four passes. Its lines of pixels and weights count from its start.
typedef struct LineTerm {
  int pixel_lines[2];
  float sign; // of the second line of pixels, or 0
  int first_weights, weight_lines;
  float factors[3];
} LineTerm;

static const LineTerm LINE_TERMS[3][WINOGRAD_SUMS] = {
    {{{0}, 0, 0, 1, {1}}, [3] = {{1}, 0, 0, 1, {1}}},
    {{{0, 1}, -1, 0, 1, {1}}, {{1}, 0, 0, 2, {1, 1}}, [3] = {{2, 1}, -1, 1, 1, {1}}},
    {{{0, 2}, -1, 0, 1, {1}},
     {{1, 2}, 1, 0, 3, {0.5F, 0.5F, 0.5F}},
     {{2, 1}, -1, 0, 3, {0.5F, -0.5F, 0.5F}},
     {{3, 1}, -1, 2, 1, {1}}}};

// A part of the K of the four GEMMs: a range of channels of one piece along each axis.
typedef struct Segment {
  const LineTerm *term;
  Piece y, x;
  int64_t channel;
  int channels, starts[WINOGRAD_SUMS]; // in K
} Segment;

typedef struct WinogradTask {
  const Simd *simd;
  WinogradScratch *scratch;
  const GemmA *a;
  const GemmB *b;
  const PixelBox *box;
  const GemmBlock *block;
  PairedAxis y, x;
  int firsts[2][WINOGRAD_PAIRS], counts[2], pairs; // the pairs along y and x, from the box's corner
  Segment segments[MOST_SEGMENTS];
  int segment_count, k_sizes[WINOGRAD_SUMS];
  bool has_sums[WINOGRAD_SUMS];
} WinogradTask;

static void transform_pixels(const WinogradTask *task, const Segment *segment, ptrdiff_t stride) {
  const ConvGeometry *window = task->a->window;
  const PixelBox *box = task->box;
  WinogradPixels args = {.zeros = GEMM_ZEROS,
                         .outputs = task->firsts[1],
                         .first = box->first[2] * window->stride[1] - window->pad[1] +
                                  (int64_t)segment->x.first * window->dilation[1],
                         .stride = window->stride[1],
                         .step = (int64_t)task->x.tap_step * window->dilation[1],
                         .pixel_stride = window->pixel_stride[1],
                         .sign = segment->term->sign,
                         .pairs = task->counts[1],
                         .taps = segment->x.taps,
                         .channels = segment->channels,
                         .to_stride = stride};
  for (int i = 0; i < WINOGRAD_SUMS; i++)
    args.to[i] = task->scratch->pixels + i * task->pairs * stride + segment->starts[i];
  for (int64_t image = box->first[0]; image < box->first[0] + box->count[0]; image++) {
    for (int row = 0; row < task->counts[0]; row++) {
      for (int i = 0; i < 2; i++) {
        int64_t tap = segment->y.first + (int64_t)segment->term->pixel_lines[i] * task->y.tap_step;
        int64_t y =
            (box->first[1] + task->firsts[0][row]) * window->stride[0] - window->pad[0] + tap * window->dilation[0];
        args.widths[i] = y >= 0 && y < window->image_size[0] ? (uint64_t)window->image_size[1] : 0;
        if (args.widths[i])
          args.lines[i] = task->a->data + image * window->image_stride + y * window->pixel_stride[0] + segment->channel;
      }
      task->simd->winograd_pixels(&args);
      for (int i = 0; i < WINOGRAD_SUMS; i++) args.to[i] += task->counts[1] * stride;
    }
  }
}

static WinogradWeights weights_of(const WinogradTask *task, const Segment *segment, int column) {
  ptrdiff_t size = task->b->half ? 2 : 4, row_size = task->simd->panel * size;
  ptrdiff_t tap_size = (ptrdiff_t)task->a->k_size * row_size, line_size = tap_size * task->a->window->size[1];
  const LineTerm *term = segment->term;
  const char *first = (const char *)task->b->data + (task->block->first_column + column) * task->b->k_size * size +
                      (segment->y.first + term->first_weights * task->y.tap_step) * line_size +
                      segment->x.first * tap_size + segment->channel * row_size;
  return (WinogradWeights){.first = first,
                           .half = task->b->half,
                           .tap_stride = task->x.tap_step * tap_size,
                           .line_stride = task->y.tap_step * line_size,
                           .factors = {term->factors[0], term->factors[1], term->factors[2]},
                           .lines = term->weight_lines,
                           .taps = segment->x.taps,
                           .channels = segment->channels};
}

static void multiply_panel(const WinogradTask *task, int column) {
  const Simd *simd = task->simd;
  WinogradScratch *scratch = task->scratch;
  int columns = MIN(simd->panel, task->block->columns - column);
  ptrdiff_t width = (ptrdiff_t)round_up(columns, simd->lanes), size = task->k_sizes[0] * width + WIDEST_PANEL;
  for (const Segment *segment = task->segments; segment < task->segments + task->segment_count; segment++) {
    WinogradWeights args = weights_of(task, segment, column);
    args.vectors = (int)width / simd->lanes;
    for (int i = 0; i < WINOGRAD_SUMS; i++) args.to[i] = scratch->weights + i * size + segment->starts[i] * width;
    simd->winograd_weights(&args);
  }
  // The passes at the ends come first and read the outer lines of weights, so the others lack only the middle one.
  Segment upcoming = task->segments[0];
  bool is_last = column + columns == task->block->columns;
  upcoming.channel += is_last && upcoming.channel + upcoming.channels < task->a->k_size ? upcoming.channels : 0;
  WinogradWeights next = weights_of(task, &upcoming, is_last ? 0 : column + columns);
  for (int i = 0; i < WINOGRAD_SUMS; i++) {
    if (!task->k_sizes[i]) continue;
    const char *wanted = next.first + next.lines / 2 * next.line_stride;
    MicrokernelArgs args = {.a = scratch->pointers + i * task->pairs,
                            .b = scratch->weights + i * size,
                            .c = scratch->sums + i * task->pairs * task->block->stride + column,
                            .b_stride = width,
                            .c_stride = task->block->stride,
                            .rows = task->pairs,
                            .columns = columns,
                            .taps = 1,
                            .k_size = task->k_sizes[i],
                            .accumulate = task->has_sums[i],
                            .lookahead = task->block->lookahead,
                            .prefetch = i < next.taps ? (uintptr_t)(wanted + i * next.tap_stride) : 0};
    simd->multiply[GEMM_F32](&args);
  }
}

static void multiply_segments(WinogradTask *task) {
  if (!task->segment_count) return;
  bool has_parts = task->a->k_size % task->simd->lanes;
  ptrdiff_t stride = (ptrdiff_t)round_up(task->k_sizes[0], task->simd->lanes) + (has_parts ? task->simd->lanes : 0);
  for (int i = 0; i < WINOGRAD_SUMS * task->pairs; i++) task->scratch->pointers[i] = task->scratch->pixels + i * stride;
  for (int i = 0; i < task->segment_count; i++) transform_pixels(task, &task->segments[i], stride);
  for (int column = 0; column < task->block->columns; column += task->simd->panel) multiply_panel(task, column);
  for (int i = 0; i < WINOGRAD_SUMS; i++) {
    task->has_sums[i] |= task->k_sizes[i] > 0;
    task->k_sizes[i] = 0;
  }
  task->segment_count = 0;
}

static void add_segments(WinogradTask *task, const LineTerm *term, Piece y, Piece x) {
  int64_t all = task->a->k_size, step = round_up(ceil_div(all, ceil_div(all, WINOGRAD_K)), task->simd->lanes);
  for (int64_t channel = 0; channel < all; channel += step) {
    int channels = (int)MIN(step, all - channel);
    if (task->k_sizes[0] + channels > WINOGRAD_K || task->segment_count == MOST_SEGMENTS) multiply_segments(task);
    Segment *segment = &task->segments[task->segment_count++];
    *segment = (Segment){term, y, x, channel, channels, {0}};
    for (int i = 0; i < WINOGRAD_SUMS; i++) {
      segment->starts[i] = task->k_sizes[i];
      if (LINE_TERMS[x.taps - 1][i].weight_lines) task->k_sizes[i] += channels;
    }
  }
}

static void add_to_outputs(const WinogradTask *task, int pass) {
  const int64_t *count = task->box->count;
  ptrdiff_t stride = task->block->stride, line_size = (ptrdiff_t)count[2] * stride;
  WinogradSums args = {.sums = task->scratch->sums,
                       .sum_stride = task->pairs * stride,
                       .stride = stride,
                       .outputs = task->firsts[1],
                       .pairs = task->counts[1],
                       .spacing = task->x.spacing,
                       .width = (int)count[2],
                       .sign = pass == 2 ? -1 : 1,
                       .accumulate = pass == 1 || pass == 2};
  for (int64_t image = 0; image < count[0]; image++) {
    for (int row = 0; row < task->counts[0]; row++, args.sums += task->counts[1] * stride) {
      int y = task->firsts[0][row];
      float *line = task->block->result + (image * count[1] + y) * line_size;
      args.lines[0] = pass < 3 ? line : NULL;
      args.lines[1] = pass && y + task->y.spacing < count[1] ? line + task->y.spacing * line_size : NULL;
      task->simd->winograd_sums(&args);
    }
  }
}

static void run_pass(WinogradTask *task, int pass) {
  memset(task->has_sums, 0, sizeof task->has_sums);
  for (const Piece *y = task->y.pieces; y < task->y.pieces + task->y.piece_count; y++) {
    const LineTerm *term = &LINE_TERMS[y->taps - 1][pass];
    for (int i = 0; term->weight_lines && i < task->x.piece_count; i++) add_segments(task, term, *y, task->x.pieces[i]);
  }
  multiply_segments(task);
  if (!task->has_sums[0]) return;
  size_t size = (size_t)(task->pairs * task->block->stride);
  if (!task->has_sums[2]) memset(task->scratch->sums + 2 * size, 0, size * sizeof(float));
  add_to_outputs(task, pass);
}

// Differences of infinite or huge pixels give NaN where the convolution has none, so such outputs are computed
// directly.
static void mend_outputs(const WinogradTask *task, Workspace *workspace) {
  GemmBlock direct = *task->block;
  float *outputs = direct.result;
  direct.result = task->scratch->sums;
  for (int64_t line = 0; line < task->box->count[0] * task->box->count[1]; line++) {
    for (int64_t x = 0; x < task->box->count[2]; x += direct.rows, outputs += direct.rows * direct.stride) {
      direct.first_row = box_line_start(task->a->window, task->box, line) + x;
      direct.rows = (int)MIN(BLOCK_ROWS, task->box->count[2] - x);
      multiply_block(task->simd, workspace, task->a, task->b, &direct);
      for (ptrdiff_t i = 0; i < direct.rows * direct.stride; i++)
        if (!isfinite(outputs[i])) outputs[i] = direct.result[i];
    }
  }
}

void winograd_multiply(const Simd *simd, Workspace *workspace, WinogradScratch *scratch, const GemmA *a, const GemmB *b,
                       const PixelBox *box, const GemmBlock *block) {
  static const int PASSES[] = {0, 3, 1, 2};
  WinogradTask task = {simd, scratch, a, b, box, block, .y = paired_axis(a->window, 0), .x = paired_axis(a->window, 1)};
  task.counts[0] = list_pairs(&task.y, box->count[1], task.firsts[0]);
  task.counts[1] = list_pairs(&task.x, box->count[2], task.firsts[1]);
  task.pairs = (int)box->count[0] * task.counts[0] * task.counts[1];
  for (int i = 0; i < (task.y.is_paired ? WINOGRAD_SUMS : 1); i++) run_pass(&task, PASSES[i]);
  if (!isfinite(simd->sum(block->result, block->rows * (int)block->stride))) mend_outputs(&task, workspace);
}
