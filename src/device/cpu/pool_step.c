// Steps that only sum the windows of a float32 tensor, or take their maxima.
//
// A line is the memory that the windows of one row of results cover along x, with its channels if those come last.
// The taps along all other axes are folded first, into a copy of each line that has its padding. The lines of a block
// then lie end to end, so the taps along x run over whole vectors however small the planes are.
#include <math.h>

#include "device/cpu/access.h"
#include "device/cpu/evaluator.h"

enum { BLOCK_ELEMENTS = 4096, BLOCK_LINES = 512, LONGEST_REACH = 1 << 15, LONGEST_COMPACTED_STEP = 12 };

// The indices of a pool: those of its load and its store, and those that it tests against a limit.
enum { LOAD, STORE, FIRST_BOUND, MOST_INDICES = FIRST_BOUND + 4 };

typedef struct LinearIndex {
  Dim offset, strides[MAX_AXES], limit;
} LinearIndex;

// An axis that the pool lacks is body->axis_count, whose extent is 1.
typedef struct PoolShape {
  const Body *body;
  const Expr *load;
  bool is_sum;
  int index_count, x_bound; // the latter is 0 if x has no padding
  LinearIndex indices[MOST_INDICES];
  int channel, x, x_tap, y, plane;               // the last is an axis without bounds
  int64_t channels, step, taps, tap_step, pixel; // along x, in elements; a pixel is what its bound counts
} PoolShape;

static int64_t reach_of(const PoolShape *shape) { return (shape->taps - 1) * shape->tap_step + shape->channels; }

static int64_t longest_line(const PoolShape *shape) { return BLOCK_ELEMENTS + 4 * reach_of(shape) + 2 * shape->step; }

typedef struct PoolLoop {
  const PoolShape *shape;
  const CpuRun *run;
  int64_t extents[MAX_AXES], steps[MAX_AXES];
  int64_t offsets[MOST_INDICES], limits[MOST_INDICES], strides[MOST_INDICES][MAX_AXES];
  int tap_count; // along the other axes than x
  int64_t tap_offsets[MAX_WINDOW_TAPS][MOST_INDICES];
  int64_t line_pitch, items, items_per_task;
} PoolLoop;

typedef struct PoolBlock {
  int64_t starts[MOST_INDICES];
  int planes, rows, pixels;
  int first, end; // the part of each line that lies in the image
  float *lines, *totals, *spare;
} PoolBlock;

static float padding_of(const PoolShape *shape) { return shape->is_sum ? 0 : -INFINITY; }

static void start_window(const PoolShape *shape, WindowArgs *args) {
  args->is_sum = shape->is_sum, args->initial = shape->is_sum ? -0.0F : -INFINITY;
  args->count = 0, args->step = 1;
}

static void add_tap(WindowArgs *args, const LooseFloat *tap) {
  args->taps[args->count] = tap;
  args->weights[args->count++] = 1;
}

// Lists the taps that lie inside the image for this row, and returns for how many rows that stays so.
static int list_taps(const PoolLoop *loop, const PoolBlock *block, int row, WindowArgs *args) {
  const PoolShape *shape = loop->shape;
  const LooseFloat *image = (const LooseFloat *)loop->run->buffers[shape->load->buffer->id];
  int64_t rows = block->rows - row, start = block->starts[LOAD] + row * loop->strides[LOAD][shape->y] + block->first;
  start_window(shape, args);
  for (int tap = 0; tap < loop->tap_count; tap++) {
    bool is_inside = true;
    for (int i = FIRST_BOUND; i < shape->index_count; i++) {
      if (i == shape->x_bound) continue;
      int64_t stride = loop->strides[i][shape->y], at = block->starts[i] + row * stride + loop->tap_offsets[tap][i];
      int64_t room = (at < 0 ? 0 : loop->limits[i]) - at;
      is_inside &= at >= 0 && room > 0;
      if (room > 0 && room <= (rows - 1) * stride) rows = ceil_div(room, stride);
    }
    if (is_inside) add_tap(args, image + (start + loop->tap_offsets[tap][LOAD]));
  }
  if (args->count < loop->tap_count) args->initial = padding_of(shape);
  return (int)rows;
}

// Rows with the same taps go through the kernel together, or else the same row of all planes does.
static void fold_into_lines(const PoolLoop *loop, const PoolBlock *block) {
  const PoolShape *shape = loop->shape;
  ptrdiff_t strides[] = {(ptrdiff_t)loop->strides[LOAD][shape->y], (ptrdiff_t)loop->strides[LOAD][shape->plane]};
  ptrdiff_t pitches[] = {(ptrdiff_t)loop->line_pitch, (ptrdiff_t)loop->line_pitch * block->rows};
  WindowArgs args;
  for (int row = 0, counts[] = {0, block->planes}; row < block->rows; row += counts[0]) {
    counts[0] = list_taps(loop, block, row, &args);
    int inner = counts[1] > counts[0], outer = !inner;
    CpuTile tile = tile_of_floats(block->lines + row * pitches[0] + block->first, pitches[inner], counts[inner],
                                  block->end - block->first);
    args.stride = strides[inner];
    for (int i = 0; i < counts[outer]; i++, tile.data += pitches[outer] * 4) {
      for (int tap = 0; i && tap < args.count; tap++) args.taps[tap] += strides[outer];
      loop->run->simd->fold_taps(&tile, &args);
    }
  }
}

static TileAccess access_of(const PoolLoop *loop, void *buffer, const Index *index, Extent extent) {
  return (TileAccess){loop->run->simd, buffer, DT_F32, index, extent, NULL};
}

// Returns the results, line by line, with one pixel for each step of a line's pitch.
static const float *fold_along_lines(const PoolLoop *loop, const PoolBlock *block, WindowArgs *args) {
  const PoolShape *shape = loop->shape;
  int step = (int)shape->step, channels = (int)shape->channels;
  int pixels = (block->planes * block->rows - 1) * (int)(loop->line_pitch / step) + block->pixels;
  bool compacts = channels == 1 && args->step != step && step <= LONGEST_COMPACTED_STEP;
  CpuTile tile = tile_of_floats(block->totals, channels, pixels, channels);
  if (compacts || step == channels * args->step)
    tile = tile_of_floats(block->totals, 0, 1, compacts ? (pixels - 1) * step + 1 : pixels * channels);
  args->stride = step;
  loop->run->simd->fold_taps(&tile, args);
  if (!compacts) return block->totals;
  TileAccess access = access_of(loop, block->totals, &(Index){.column_stride = step}, (Extent){1, pixels});
  access_load(&access, &(TileBounds){.inside = {0, 1, 0, pixels}}, tile_of_floats(block->spare, 0, 1, pixels));
  return block->spare;
}

static void fold_and_store(const PoolLoop *loop, const PoolBlock *block) {
  const PoolShape *shape = loop->shape;
  const Simd *simd = loop->run->simd;
  const int64_t *strides = loop->strides[STORE];
  float *result = (float *)loop->run->buffers[shape->body->stores.items->buffer->id];
  int channels = (int)shape->channels, lines = block->planes * block->rows, columns = block->pixels * channels;
  WindowArgs args;
  start_window(shape, &args);
  for (int tap = 0; tap < shape->taps; tap++) add_tap(&args, block->lines + tap * shape->tap_step);
  if (channels == 1 && shape->step == 2) args.step = 2;

  bool is_even = block->planes == 1 || strides[shape->plane] == block->rows * strides[shape->y];
  bool is_one_row = channels == 1 || strides[shape->x] == channels * strides[shape->channel];
  Index index = {block->starts[STORE], strides[channels > 1 ? shape->channel : shape->x],
                 .row_stride = strides[shape->y]};
  if (is_even && is_one_row && index.column_stride == 1 && shape->step == channels * args.step &&
      columns >= 2 * simd->lanes) {
    CpuTile tile = tile_of_floats(result + index.base, (ptrdiff_t)index.row_stride, lines, columns);
    args.stride = (ptrdiff_t)loop->line_pitch;
    simd->fold_taps(&tile, &args);
    return;
  }
  TileOperand totals = {(const char *)fold_along_lines(loop, block, &args),
                        (ptrdiff_t)(loop->line_pitch / shape->step) * channels * 4, true};
  int64_t starts[BLOCK_LINES];
  for (int plane = 0, line = 0; (!is_even || !is_one_row) && plane < block->planes; plane++)
    for (int row = 0; row < block->rows; row++)
      starts[line++] = plane * strides[shape->plane] + row * strides[shape->y];
  if (!is_even) index.row_stride = 0, index.by_row = starts;
  if (is_one_row) {
    TileAccess access = access_of(loop, result, &index, (Extent){lines, columns});
    access_store(&access, totals);
  }
  for (int line = 0; !is_one_row && line < lines; line++, totals.data += totals.pitch) {
    Index pixels = {index.base + starts[line], index.column_stride, .row_stride = strides[shape->x]};
    TileAccess access = access_of(loop, result, &pixels, (Extent){block->pixels, channels});
    access_store(&access, (TileOperand){totals.data, (ptrdiff_t)channels * 4, true});
  }
}

static void place_block(const PoolLoop *loop, int64_t item, PoolBlock *block) {
  const PoolShape *shape = loop->shape;
  int sizes[MAX_AXES];
  for (int i = 0; i < shape->index_count; i++) block->starts[i] = loop->offsets[i];
  for (int axis = shape->body->axis_count; axis >= 0; axis--) {
    int64_t blocks = ceil_div(loop->extents[axis], loop->steps[axis]), at = item % blocks * loop->steps[axis];
    item /= blocks;
    sizes[axis] = (int)MIN(loop->steps[axis], loop->extents[axis] - at);
    for (int i = 0; i < shape->index_count; i++) block->starts[i] += at * loop->strides[i][axis];
  }
  block->planes = sizes[shape->plane], block->rows = sizes[shape->y], block->pixels = sizes[shape->x];
  int64_t first = 0, end = (block->pixels - 1) * shape->step + reach_of(shape), start = block->starts[shape->x_bound];
  if (shape->x_bound) {
    first = MIN(MAX(-start * shape->pixel, 0), end);
    end = MAX(MIN((loop->limits[shape->x_bound] - start - 1) * shape->pixel + shape->channels, end), first);
  }
  block->first = (int)first, block->end = (int)end;
}

static void run_blocks(void *context, int64_t task, int worker) {
  const PoolLoop *loop = context;
  const PoolShape *shape = loop->shape;
  float *scratch = run_scratch(loop->run, worker), padding = padding_of(shape);
  ptrdiff_t room = (ptrdiff_t)round_up(longest_line(shape), 16);
  PoolBlock block = {.end = -1, .lines = scratch, .totals = scratch + room, .spare = scratch + 2 * room};
  int length = (int)(loop->steps[shape->plane] * loop->steps[shape->y] * loop->line_pitch);
  for (int64_t item = task * loop->items_per_task; item < MIN((task + 1) * loop->items_per_task, loop->items); item++) {
    int first = block.first, end = block.end;
    place_block(loop, item, &block);
    if (end < 0 || block.first > first || block.end < end) // else the padding is still there
      loop->run->simd->copy(&(CpuTile){(char *)scratch, 0, 1, length}, &(TileOperand){.data = (const char *)&padding});
    if (block.first < block.end) fold_into_lines(loop, &block);
    fold_and_store(loop, &block);
  }
}

static void list_tap_offsets(PoolLoop *loop) {
  const PoolShape *shape = loop->shape;
  loop->tap_count = 1;
  for (int i = 0; i < shape->index_count; i++) loop->tap_offsets[0][i] = 0;
  for (int axis = shape->body->axis_count - 1; axis >= 0; axis--) {
    if (!(shape->body->row_axes >> axis & 1U) || axis == shape->x_tap) continue;
    int known = loop->tap_count;
    for (; loop->tap_count < known * loop->extents[axis]; loop->tap_count++)
      for (int i = 0; i < shape->index_count; i++)
        loop->tap_offsets[loop->tap_count][i] = loop->tap_offsets[loop->tap_count - known][i] + loop->strides[i][axis];
  }
}

static void run_pool(const CpuKernel *kernel, const CpuRun *run) {
  const PoolShape *shape = kernel->pool;
  const Body *body = shape->body;
  PoolLoop loop;
  loop.shape = shape, loop.run = run, loop.items = 1;
  for (int i = 0; i < shape->index_count; i++) {
    const LinearIndex *index = &shape->indices[i];
    loop.offsets[i] = run_size(run, index->offset), loop.limits[i] = run_size(run, index->limit);
    for (int axis = 0; axis <= body->axis_count; axis++) loop.strides[i][axis] = run_size(run, index->strides[axis]);
  }
  for (int axis = 0; axis <= body->axis_count; axis++) {
    loop.extents[axis] = axis < body->axis_count ? run_size(run, body->axes[axis].extent) : 1;
    if (loop.extents[axis] <= 0) return;
    loop.steps[axis] = body->row_axes >> axis & 1U || axis == shape->channel ? loop.extents[axis] : 1;
  }
  list_tap_offsets(&loop);
  // The pieces of a long line overlap by a third at most.
  int64_t reach = reach_of(shape), width = loop.extents[shape->x];
  int64_t pieces = ceil_div(width, MAX(BLOCK_ELEMENTS - reach, 3 * reach) / shape->step + 1);
  loop.steps[shape->x] = ceil_div(width, pieces);
  loop.line_pitch = round_up((loop.steps[shape->x] - 1) * shape->step + reach, shape->step);
  int64_t lines = MIN(MAX(BLOCK_ELEMENTS / loop.line_pitch, 1), BLOCK_LINES);
  loop.steps[shape->y] = MIN(lines, loop.extents[shape->y]);
  loop.steps[shape->plane] = MIN(lines / loop.steps[shape->y], loop.extents[shape->plane]);
  for (int axis = 0; axis < body->axis_count; axis++) loop.items *= ceil_div(loop.extents[axis], loop.steps[axis]);
  loop.items_per_task = cpu_items_per_task(run, loop.items, BLOCK_ELEMENTS * (loop.tap_count + shape->taps) / 4);
  pool_run(run->pool, ceil_div(loop.items, loop.items_per_task), run_blocks, &loop);
}

// False unless the index is linear, and grows along every axis.
static bool add_index(PoolShape *shape, Dim dim, Dim limit) {
  if (shape->index_count == MOST_INDICES) return false;
  LinearIndex *index = &shape->indices[shape->index_count++];
  *index = (LinearIndex){.offset = dim, .limit = limit};
  for (int axis = 0; axis < shape->body->axis_count; axis++) {
    Dim variable = shape->body->axes[axis].variable, *stride = &index->strides[axis];
    if (dim_as_atom(variable) && !dim_split_linear(index->offset, variable, stride, &index->offset)) return false;
    if (dim_has_index(*stride) || dim_low(*stride) < 0) return false;
  }
  return !dim_has_index(index->offset) && !dim_has_index(limit);
}

static bool add_bounds(PoolShape *shape, const Expr *mask) {
  if (mask->kind == EXPR_MAP && mask->op == MAP_AND)
    return add_bounds(shape, mask->operands[0]) && add_bounds(shape, mask->operands[1]);
  return mask->kind == EXPR_IN_RANGE && add_index(shape, mask->index, mask->limit);
}

static bool match_body(PoolShape *shape) {
  const Store *store = shape->body->stores.items;
  if (shape->body->stores.count != 1 || store->value->kind != EXPR_REDUCE || store->buffer->type != DT_F32)
    return false;
  const Expr *reduce = store->value, *load = reduce->operands[0];
  shape->is_sum = reduce->op == MAP_ADD;
  double fill = 0;
  if (load->kind == EXPR_MAP && load->op == MAP_SELECT && load->operands[2]->kind == EXPR_LITERAL &&
      load->operands[0] == load->operands[1]->mask) {
    fill = load->operands[2]->literal.real;
    load = load->operands[1];
  }
  shape->load = load;
  return (shape->is_sum || reduce->op == MAP_MAX) && load->kind == EXPR_LOAD && load->buffer->type == DT_F32 &&
         add_index(shape, load->index, dim_const(0)) && add_index(shape, store->index, dim_const(0)) &&
         (!load->mask || (fill == padding_of(shape) && add_bounds(shape, load->mask)));
}

// One bit for each bound that depends on the axis.
static unsigned bounds_of(const PoolShape *shape, int axis) {
  unsigned bounds = 0;
  for (int i = FIRST_BOUND; i < shape->index_count; i++)
    bounds |= (unsigned)!dim_is(shape->indices[i].strides[axis], 0) << i;
  return bounds;
}

// Takes the axis along which the load moves least out of the set.
static int take_nearest(const PoolShape *shape, unsigned *axes) {
  const Dim *strides = shape->indices[LOAD].strides;
  int none = shape->body->axis_count, nearest = none;
  for (int axis = 0; axis < none; axis++)
    if (*axes >> axis & 1U && (nearest == none || dim_hint(strides[axis]) < dim_hint(strides[nearest]))) nearest = axis;
  *axes &= ~(1U << nearest);
  return nearest;
}

// The number, or 0 if it is open or beyond the longest reach.
static int64_t small_constant(Dim dim) { return dim_is_const(dim) && dim.constant <= LONGEST_REACH ? dim.constant : 0; }

static bool find_x_bound(PoolShape *shape) {
  unsigned bounds = bounds_of(shape, shape->x);
  if (!bounds) return true;
  shape->x_bound = __builtin_ctz(bounds);
  const Dim *strides = shape->indices[shape->x_bound].strides;
  for (int axis = 0; axis < shape->body->axis_count; axis++)
    if (axis != shape->x && axis != shape->x_tap && !dim_is(strides[axis], 0)) return false;
  int64_t stride = small_constant(strides[shape->x]);
  shape->pixel = stride ? shape->step / stride : 0;
  return bounds == 1U << shape->x_bound && shape->pixel >= shape->channels && shape->pixel * stride == shape->step &&
         small_constant(strides[shape->x_tap]) * shape->pixel == shape->tap_step;
}

static bool choose_axes(PoolShape *shape) {
  const Body *body = shape->body;
  const Dim *strides = shape->indices[LOAD].strides;
  int none = body->axis_count;
  unsigned taps = body->row_axes, others = ~taps & ((1U << none) - 1), unbounded = 0;
  int tap = take_nearest(shape, &taps);
  shape->x = take_nearest(shape, &others);
  shape->channel = shape->x_tap = none;
  shape->channels = shape->taps = 1;
  if (shape->x == none) return false;
  int64_t channels = small_constant(body->axes[shape->x].extent), tap_step = small_constant(strides[tap]);
  if (dim_is(strides[shape->x], 1) && !bounds_of(shape, shape->x) && channels && channels <= tap_step && others) {
    shape->channel = shape->x, shape->channels = channels;
    shape->x = take_nearest(shape, &others);
  }
  shape->step = small_constant(strides[shape->x]);
  if (tap_step && bounds_of(shape, tap) == bounds_of(shape, shape->x) &&
      (bounds_of(shape, tap) || tap_step <= shape->step * (dim_hint(body->axes[shape->x].extent) - 1))) {
    shape->x_tap = tap, shape->tap_step = tap_step;
    shape->taps = small_constant(body->axes[tap].extent);
  }
  shape->y = take_nearest(shape, &others);
  int64_t other_taps = 1;
  for (int axis = 0; axis < none; axis++) {
    unbounded |= bounds_of(shape, axis) ? 0 : others & 1U << axis;
    if (body->row_axes >> axis & 1U && axis != shape->x_tap)
      other_taps = MIN(other_taps * small_constant(body->axes[axis].extent), MAX_WINDOW_TAPS + 1);
  }
  shape->plane = take_nearest(shape, &unbounded);
  return MIN(shape->taps, other_taps) > 0 && MAX(shape->taps, other_taps) <= MAX_WINDOW_TAPS &&
         shape->step >= shape->channels && reach_of(shape) <= LONGEST_REACH && find_x_bound(shape);
}

CpuKernel cpu_compile_pool(Arena *arena, const Step *step) {
  PoolShape shape = {.body = &step->body};
  if (!step->is_pool || !match_body(&shape) || !choose_axes(&shape)) return (CpuKernel){0};
  return (CpuKernel){.step = step,
                     .name = "pool",
                     .pool = arena_copy(arena, &shape, sizeof shape),
                     .run = run_pool,
                     .scratch_bytes = 3 * (size_t)round_up(longest_line(&shape), 16) * sizeof(float)};
}
