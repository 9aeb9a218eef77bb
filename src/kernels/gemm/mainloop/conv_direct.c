// Direct convolution on FMA, where each output reads too few channels for a GEMM: depthwise with a window of any size,
// in narrow groups, or on the colours of an image. Neighbouring threads take neighbouring output channels, so loads are
// coalesced and need no shared memory. A thread keeps a block of output pixels in registers, and each input pixel and
// weight that it loads serves all the outputs of the block that use it.
//
// The window and its channels are cut into pieces. The code of one piece is unrolled, and loops run over the pieces.
#include "kernels/gemm/mainloop/conv_direct.h"

#include "kernels/cost/gemm.h"
#include "kernels/gemm/epilogue/epilogue.h"

enum { MAX_PIECE_WIDTH = 32, MAX_PIECE_PRODUCTS = 3000 };
enum { OTHER_REGISTERS = 32, FEW_REGISTERS = 128, MIN_OCCUPANCY = 3, MAX_OCCUPANCY = 8 };

typedef struct DirectLoop {
  const GemmProblem *problem;
  Gen *gen;
  KirBuilder *k;
  const Image *image;
  DirectBlock block;
  int width;                // the channels of a thread
  Val number, vector;       // of its image, and of its channels counted in vectors
  Val first[CONV_AXES];     // the block's first output
  Var sums;                 // [y, x, channel]
  Val first_tap[CONV_AXES]; // of the current piece
  int taps[CONV_AXES];
  Val first_channel; // of the piece, within the group
  int depth;         // its channels
} DirectLoop;

// From one output of a block to the next. Under a dilated window, only outputs that lie as far apart share pixels.
static int spacing(const ConvAxis *axis) { return axis->stride == 1 ? axis->dilation : 1; }
static int pixels_apart(const ConvAxis *axis) { return spacing(axis) * axis->stride; }

// The tap through which an output of the block reads the pixel at this distance from the corner, or -1.
static int tap_between(const ConvAxis *axis, int output, int distance, int taps) {
  int reach = distance - output * pixels_apart(axis);
  return reach >= 0 && reach % axis->dilation == 0 && reach / axis->dilation < taps ? reach / axis->dilation : -1;
}

// The least distance beyond `after` at which the block reads a pixel, or -1.
static int next_distance(const ConvAxis *axis, int outputs, int taps, int after) {
  int least = -1;
  for (int output = 0; output < outputs; output++) {
    int start = output * pixels_apart(axis), tap = after < start ? 0 : (after - start) / axis->dilation + 1;
    if (tap < taps && (least < 0 || start + tap * axis->dilation < least)) least = start + tap * axis->dilation;
  }
  return least;
}

int direct_inputs(const ConvAxis *axis, int outputs, int taps) {
  int count = 0;
  for (int distance = 0; distance >= 0; distance = next_distance(axis, outputs, taps, distance)) count++;
  return count;
}

static Val corner_of(const DirectLoop *l, int axis) {
  const ConvAxis *along = &l->image->axes[axis];
  Val corner =
      k_add(l->k, k_times(l->k, l->first[axis], along->stride), k_times(l->k, l->first_tap[axis], along->dilation));
  return k_plus(l->k, corner, -along->pad);
}

// The mask for the padding, or no value if the pixel at this distance is inside the image for every block.
static Val within_image(const DirectLoop *l, int axis, int distance) {
  const ConvAxis *along = &l->image->axes[axis];
  int64_t tap = 0, span = (int64_t)l->block.outputs[axis] * spacing(along);
  if (k_is_const(l->k, l->first_tap[axis], &tap)) {
    int64_t lowest = tap * along->dilation + distance - along->pad;
    Dim last_block = dim_plus(dim_round_up(along->outputs, span), spacing(along) - 1 - span);
    Dim highest = dim_plus(dim_times(last_block, along->stride), lowest);
    if (lowest >= 0 && dim_proves_le(dim_plus(highest, 1), along->size)) return 0;
  }
  return k_binary(l->k, KIR_ULT, k_plus(l->k, corner_of(l, axis), distance), gen_size(l->gen, along->size));
}

static bool never_holds(const KirBuilder *k, Val mask) {
  int64_t holds = 0;
  return mask && k_is_const(k, mask, &holds) && !holds;
}

static Val further(const DirectLoop *l, Val index, int64_t count, Dim stride) {
  return k_add(l->k, index, gen_size(l->gen, dim_times(stride, count)));
}

// Whether each of a thread's outputs reads one channel of its own. Otherwise they all read the same channels.
static bool has_own_channels(const GemmProblem *problem) {
  return direct_group_channels(problem) == 1 && dim_same(problem->n, problem->step->gemm.image.channels);
}

int direct_loaded_channels(const GemmProblem *problem, const TileConfig *config) {
  return has_own_channels(problem) ? config->tile_n : config->conv_direct.depth;
}

static Val load_weight(const DirectLoop *l, int y, int x, int channel) {
  KirBuilder *k = l->k;
  const Matrix *b = &l->problem->step->gemm.b;
  Val tap = k_int(k, 0);
  for (int axis = 0; axis < CONV_AXES; axis++)
    tap = k_add(k, k_times(k, tap, l->image->axes[axis].taps), l->first_tap[axis]);
  int64_t channels = direct_group_channels(l->problem);
  tap = k_add(k, k_times(k, tap, channels), l->first_channel);
  Val index = k_mul(k, l->vector, gen_size(l->gen, dim_times(b->column_stride, l->width)));
  index = k_add(k, k_add(k, index, gen_size(l->gen, b->offset)), k_mul(k, tap, gen_size(l->gen, b->row_stride)));
  index = further(l, index, ((int64_t)y * l->image->axes[CONV_X].taps + x) * channels + channel, b->row_stride);
  return elements_load(k, b->buffer->type, gen_element(l->gen, b->buffer, index), l->width, 0);
}

// Adds one input pixel to every output that reads it.
static void multiply_pixel(const DirectLoop *l, Val *sums, const Val *weights, Val pixel, int down, int across) {
  KirBuilder *k = l->k;
  const int *outputs = l->block.outputs;
  for (int i = 0; i < outputs[CONV_Y] * outputs[CONV_X]; i++) {
    int y = tap_between(&l->image->axes[CONV_Y], i / outputs[CONV_X], down, l->taps[CONV_Y]);
    int x = tap_between(&l->image->axes[CONV_X], i % outputs[CONV_X], across, l->taps[CONV_X]);
    if (y < 0 || x < 0) continue;
    for (int channel = 0; channel < l->depth; channel++) {
      Val weight = weights[(y * l->taps[CONV_X] + x) * l->depth + channel], *sum = &sums[i * l->width];
      for (int c = 0; c < l->width; c++)
        sum[c] = k_fma(k, element_unpack(k, l->problem->type, pixel, has_own_channels(l->problem) ? c : channel),
                       element_unpack(k, DT_F32, weight, c), sum[c]);
    }
  }
}

// Loads the pixels at this distance below the block's corner, and the weights that meet them first. A pixel that is
// known to be padding is no value.
static Val *load_row(const DirectLoop *l, Val *weights, int down) {
  KirBuilder *k = l->k;
  const Image *image = l->image;
  const ConvAxis *columns = &image->axes[CONV_X];
  int outputs = l->block.outputs[CONV_X], taps = l->taps[CONV_X];
  Val *pixels = NEW(l->gen->arena, Val, outputs * taps), *pixel = pixels;
  ImagePosition corner = {l->number, .at = {corner_of(l, CONV_Z), corner_of(l, CONV_Y), corner_of(l, CONV_X)}};
  int64_t channels = direct_group_channels(l->problem), groups = image->channels.constant / channels;
  Val group = groups > 1 ? k_over(k, k_times(k, l->vector, l->width), l->problem->n.constant / groups) : k_int(k, 0);
  Val channel =
      k_mul(k, k_add(k, k_times(k, group, channels), l->first_channel), gen_size(l->gen, image->channel_pitch));
  Val start = gemm_image_index(l->problem, k_add(k, gen_size(l->gen, image->offset), channel), &corner);
  Val row = further(l, start, down, image->axes[CONV_Y].pitch), has_row = within_image(l, CONV_Y, down);
  has_row = k_both(k, within_image(l, CONV_Z, 0), has_row);
  for (int x = 0; x >= 0; x = next_distance(columns, outputs, taps, x), pixel++) {
    Val has_column = within_image(l, CONV_X, x);
    if (never_holds(k, has_row) || never_holds(k, has_column)) continue;
    KirAddress address = gen_element(l->gen, image->buffer, further(l, row, x, columns->pitch));
    *pixel = elements_load(k, l->problem->type, address, direct_loaded_channels(l->problem, &l->problem->config),
                           k_both(k, has_row, has_column));
  }
  int y = tap_between(&image->axes[CONV_Y], 0, down, l->taps[CONV_Y]);
  for (int i = 0; y >= 0 && i < taps * l->depth; i++)
    weights[y * taps * l->depth + i] = load_weight(l, y, i / l->depth, i % l->depth);
  return pixels;
}

// Each row of pixels is loaded while the one before it is multiplied.
static void multiply_piece(const DirectLoop *l) {
  KirBuilder *k = l->k;
  const ConvAxis *rows = &l->image->axes[CONV_Y], *columns = &l->image->axes[CONV_X];
  int count = l->problem->config.tile_m * l->width;
  Val *sums = NEW(l->gen->arena, Val, count),
      *weights = NEW(l->gen->arena, Val, l->taps[CONV_Y] * l->taps[CONV_X] * l->depth);
  for (int i = 0; i < count; i++) sums[i] = k_get(k, l->sums + i);
  const Val *pixels = load_row(l, weights, 0);
  for (int y = 0, next; y >= 0; y = next) {
    next = next_distance(rows, l->block.outputs[CONV_Y], l->taps[CONV_Y], y);
    const Val *next_pixels = next >= 0 ? load_row(l, weights, next) : NULL;
    for (int x = 0; x >= 0; x = next_distance(columns, l->block.outputs[CONV_X], l->taps[CONV_X], x), pixels++)
      if (*pixels) multiply_pixel(l, sums, weights, *pixels, y, x);
    pixels = next_pixels;
    if (!l->block.is_fenced || next < 0) continue;
    for (int i = 0; i < count; i++) k_set(k, l->sums + i, sums[i]);
    k_do(k, KIR_SCHEDULE_FENCE);
  }
  for (int i = 0; i < count; i++) k_set(k, l->sums + i, sums[i]);
}

// Opens a loop over the whole pieces along an axis, but for those that lie wholly in the padding.
static Val begin_pieces(const DirectLoop *l, int axis) {
  KirBuilder *k = l->k;
  const ConvAxis *along = &l->image->axes[axis];
  int piece = l->block.piece[axis], step = piece * along->dilation;
  int span = (l->block.outputs[axis] - 1) * pixels_apart(along) + (piece - 1) * along->dilation;
  Val corner = k_plus(k, k_times(k, l->first[axis], along->stride), -along->pad), zero = k_int(k, 0);
  Val before = k_binary(k, KIR_MAX, k_sub(k, k_int(k, step - 1 - span), corner), zero);
  Val within = k_binary(k, KIR_MAX, k_plus(k, k_sub(k, gen_size(l->gen, along->size), corner), step - 1), zero);
  Val end = k_with(k, KIR_MIN, k_over(k, within, step), along->taps / piece);
  return k_times(k, k_for(k, k_over(k, before, step), end, k_int(k, 1)), piece);
}

static void multiply_window(DirectLoop *l, int axis) {
  if (axis == CONV_AXES) {
    multiply_piece(l);
    return;
  }
  int taps = l->image->axes[axis].taps, piece = l->block.piece[axis];
  bool loops = taps / piece > 1;
  l->taps[axis] = piece;
  l->first_tap[axis] = loops ? begin_pieces(l, axis) : k_int(l->k, 0);
  multiply_window(l, axis + 1);
  if (loops) k_end(l->k);
  l->taps[axis] = taps % piece;
  l->first_tap[axis] = k_int(l->k, taps - taps % piece);
  if (taps % piece) multiply_window(l, axis + 1);
}

static Point locate_output(const DirectLoop *l, const Epilogue *epilogue, int element) {
  KirBuilder *k = l->k;
  int pixel = element / l->width, within[] = {0, pixel / l->block.outputs[CONV_X], pixel % l->block.outputs[CONV_X]};
  Val column = k_plus(k, k_times(k, l->vector, l->width / epilogue->width), element % l->width / epilogue->width);
  Point point = {.at = {k_int(k, 0), l->number, column}};
  for (int axis = 0; axis < CONV_AXES; axis++) {
    Dim extent = l->image->axes[axis].outputs;
    int apart = spacing(&l->image->axes[axis]);
    within[axis] *= apart;
    point.at[1] = k_add(k, k_mul(k, point.at[1], gen_size(l->gen, extent)), l->first[axis]);
    Val inside =
        gen_below(l->gen, k_plus(k, l->first[axis], within[axis]), extent, (int64_t)l->block.outputs[axis] * apart);
    if (within[axis]) point.inside[1] = k_both(k, point.inside[1], inside);
  }
  point.at[1] = k_plus(k, further(l, point.at[1], within[CONV_Y], l->image->axes[CONV_X].outputs), within[CONV_X]);
  return point;
}

// ptxas cannot move a load above a store, so each row of the block issues its loads first.
static void finish(const DirectLoop *l) {
  Epilogue epilogue = epilogue_create(l->problem, l->width);
  int row = l->block.outputs[CONV_X] * l->width;
  for (int first = 0; first < l->problem->config.tile_m * l->width; first += row) {
    for (int i = first; i < first + row; i += epilogue.width) {
      Point point = locate_output(l, &epilogue, i);
      epilogue_preload(&epilogue, &point, PRELOAD_ALL);
    }
    for (int i = first; i < first + row; i += epilogue.width) {
      ValVector values = {{0}};
      for (int c = 0; c < epilogue.width; c++) values.at[c] = k_get(l->k, l->sums + i + c);
      epilogue_run(&epilogue, locate_output(l, &epilogue, i), values.at);
    }
  }
}

// A workgroup takes neighbouring blocks of the same few channels, so that their halos come from L1. Where warps
// do not divide the channels it takes them all, or several workgroups would each fetch a part of the same lines.
static void locate_thread(DirectLoop *l, Val position) {
  KirBuilder *k = l->k;
  int64_t vectors = l->problem->n.constant / l->width, lanes = vectors % WARP_SIZE ? vectors : WARP_SIZE;
  const Dim *counts = l->block.counts;
  Dim extents[] = {l->image->batch, counts[CONV_Z], dim_const(vectors / lanes),
                   counts[CONV_Y],  counts[CONV_X], dim_const(lanes)};
  Val at[COUNT_OF(extents)];
  gen_unflatten(l->gen, position, COUNT_OF(extents), extents, at);
  for (int i = 0; i < COUNT_OF(extents); i++)
    if (dim_is(extents[i], 1)) at[i] = k_int(k, 0);
  l->number = at[0];
  l->vector = k_add(k, k_times(k, at[2], lanes), at[5]);
  for (int axis = 0; axis < CONV_AXES; axis++) {
    Val block = at[axis == CONV_Z ? 1 : 2 + axis];
    int64_t apart = spacing(&l->image->axes[axis]);
    l->first[axis] =
        k_add(k, k_times(k, k_over(k, block, apart), apart * l->block.outputs[axis]), k_modulo(k, block, apart));
  }
}

static void generate(const GemmProblem *problem) {
  Gen *gen = problem->gen;
  const TileConfig *config = &problem->config;
  DirectLoop l = {problem,
                  gen,
                  .image = &problem->step->gemm.image,
                  .block = direct_block(problem, config),
                  .width = config->tile_n,
                  .depth = config->conv_direct.depth};
  const char *name = arena_printf(gen->arena, "conv_direct_%dx%dx%d_r%d_d%d", l.block.outputs[CONV_Y],
                                  l.block.outputs[CONV_X], l.width, l.block.piece[CONV_Y], l.depth);
  KirBuilder *k = l.k = gen_begin(gen, name, DIRECT_THREADS);
  kir_kernel(k)->wants_cache = true;
  kir_kernel(k)->groups_per_sm = l.block.occupancy;
  Dim groups = dim_ceil_div(l.block.threads, dim_const(DIRECT_THREADS));
  gen_grid(gen, groups, dim_const(1), dim_const(1));
  Val position = k_add(k, k_times(k, gemm_in_order(problem, k_group(k, 0), groups), DIRECT_THREADS), k_thread(k));
  Val has_block = gen_below(gen, position, l.block.threads, DIRECT_THREADS);
  locate_thread(&l, position);
  l.sums = k_variables(k, KIR_F32, config->tile_m * l.width);
  for (int i = 0; i < config->tile_m * l.width; i++) k_set(k, l.sums + i, k_real(k, KIR_F32, 0));
  gen_await_inputs(gen);
  if (has_block) k_if(k, has_block);
  bool loops = direct_group_channels(problem) > l.depth;
  l.first_channel =
      loops ? k_for(k, k_int(k, 0), k_int(k, direct_group_channels(problem)), k_int(k, l.depth)) : k_int(k, 0);
  multiply_window(&l, CONV_Z);
  if (loops) k_end(k);
  finish(&l);
  if (has_block) k_end(k);
}

// ---- Configurations ----

extern const GemmGenerator CONV_DIRECT;

// What a thread needs while it holds so many rows of pixels and of weights.
static int registers_for(const GemmProblem *problem, const TileConfig *config, const DirectBlock *block, int rows,
                         int weight_rows) {
  int pixels = direct_inputs(&problem->step->gemm.image.axes[CONV_X], block->outputs[CONV_X], block->piece[CONV_X]);
  int words = (int)ceil_div((int64_t)direct_loaded_channels(problem, config) * dtype_size(problem->type), 4);
  return (config->tile_m + weight_rows * block->piece[CONV_X] * config->conv_direct.depth) * config->tile_n +
         rows * pixels * words + OTHER_REGISTERS;
}

DirectBlock direct_block(const GemmProblem *problem, const TileConfig *config) {
  const Image *image = &problem->step->gemm.image;
  int taps = image->axes[CONV_X].taps;
  DirectBlock block = {
      .outputs = {1, config->conv_direct.rows, config->tile_m / config->conv_direct.rows},
      .piece = {1, config->conv_direct.piece_rows, taps > MAX_PIECE_WIDTH ? MAX_PIECE_WIDTH / 2 : taps},
      .threads = dim_times(image->batch, problem->n.constant / config->tile_n)};
  for (int axis = 0; axis < CONV_AXES; axis++) {
    // So many blocks interleave in each span. In the last span, those that would start beyond the end are left out.
    Dim outputs = image->axes[axis].outputs, apart = dim_const(spacing(&image->axes[axis]));
    Dim span = dim_times(apart, block.outputs[axis]);
    block.counts[axis] = dim_is(apart, 1)
                             ? dim_ceil_div(outputs, span)
                             : dim_add(dim_mul(dim_div(outputs, span), apart), dim_min(dim_mod(outputs, span), apart));
    block.threads = dim_mul(block.threads, block.counts[axis]);
  }
  // Left alone, ptxas issues all the loads of a piece at once, even if it must spill them.
  int rows = direct_inputs(&image->axes[CONV_Y], block.outputs[CONV_Y], block.piece[CONV_Y]);
  block.is_fenced = registers_for(problem, config, &block, rows, block.piece[CONV_Y]) > FEW_REGISTERS;
  int weight_rows = block.is_fenced ? MIN(block.outputs[CONV_Y] + 1, block.piece[CONV_Y]) : block.piece[CONV_Y];
  int registers = registers_for(problem, config, &block, block.is_fenced ? MIN(rows, 2) : rows, weight_rows);
  block.occupancy =
      MIN(problem->gen->target->sm_registers / DIRECT_THREADS / (int)round_up(registers, 8), MAX_OCCUPANCY);
  return block;
}

// Whether a thread's weights and pixels can be loaded as aligned vectors.
static bool can_load_vectors(const GemmProblem *problem, const TileConfig *config) {
  const Image *image = &problem->step->gemm.image;
  const Matrix *b = &problem->step->gemm.b;
  int64_t channels = direct_group_channels(problem), groups = image->channels.constant / channels;
  int width = config->tile_n, loaded = direct_loaded_channels(problem, config);
  if (problem->n.constant / (has_own_channels(problem) ? 1 : groups) % width || channels % config->conv_direct.depth)
    return false;
  if (width > 1 && !(dim_is(b->column_stride, 1) && dim_proves_multiple(b->offset, width) &&
                     dim_proves_multiple(b->row_stride, width)))
    return false;
  for (int axis = 0; axis < CONV_AXES; axis++)
    if (!dim_proves_multiple(image->axes[axis].pitch, loaded)) return false;
  return loaded == 1 || (dim_is(image->channel_pitch, 1) && dim_proves_multiple(image->offset, loaded) &&
                         dim_proves_multiple(image->batch_stride, loaded));
}

static void consider_pieces(const GemmProblem *problem, TileCandidates *candidates, TileConfig config) {
  int taps = problem->step->gemm.image.axes[CONV_Y].taps;
  // A piece is the whole height of the window, or else a few rows.
  for (int rows = taps; rows >= 1; rows = MIN(rows - 1, MIN(taps / 2, 4))) {
    config.conv_direct.piece_rows = rows;
    DirectBlock block = direct_block(problem, &config);
    int products =
        config.tile_m * config.tile_n * config.conv_direct.depth * (rows + taps % rows) * block.piece[CONV_X];
    if (products <= MAX_PIECE_PRODUCTS && block.occupancy >= MIN_OCCUPANCY) candidates_add(problem, candidates, config);
  }
}

static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  enum { DILATED_BLOCKS = 2 }; // the last, which suit the short rows of outputs that share pixels
  static const int BLOCKS[][2] = {{1, 1}, {1, 2}, {1, 4},  {1, 7},  {1, 8}, {1, 14}, {1, 16}, {2, 2}, {2, 4},
                                  {2, 7}, {2, 8}, {2, 14}, {2, 16}, {4, 4}, {4, 7},  {4, 8},  {3, 6}, {2, 9}};
  const ConvAxis *axes = problem->step->gemm.image.axes;
  static const int VECTORS[][2] = {{1, 1}, {2, 1}, {4, 1}, {1, 2}, {2, 2}, {4, 2}, {1, 4}, {2, 4}, {4, 4}};
  for (int v = 0; v < COUNT_OF(VECTORS); v++) {
    int width = VECTORS[v][0], depth = VECTORS[v][1];
    for (int i = 0; i < COUNT_OF(BLOCKS); i++) {
      int rows = BLOCKS[i][0], columns = BLOCKS[i][1];
      if (i >= COUNT_OF(BLOCKS) - DILATED_BLOCKS && spacing(&axes[CONV_X]) == 1) continue;
      if (rows > dim_high(axes[CONV_Y].outputs) || columns / 2 >= dim_high(axes[CONV_X].outputs)) continue;
      TileConfig config = {&CONV_DIRECT, rows * columns, width, .split_k = 1,
                           .conv_direct = {.rows = rows, .depth = depth}};
      if (can_load_vectors(problem, &config)) consider_pieces(problem, candidates, config);
    }
  }
}

static bool accepts(const GemmProblem *problem) { return problem->step->gemm.image.is_direct; }

const GemmGenerator CONV_DIRECT = {
    .name = "direct", .accepts = accepts, .enumerate = enumerate, .cost = conv_direct_cost, .generate = generate};
