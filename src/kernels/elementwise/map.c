// Element-wise kernels, in which every point is independent: fused maps, copies, small windows and scatters that
// replace.
//
// A thread takes its points in one of four ways:
//   - plain: a few 16-byte vectors, with neighbouring threads on neighbouring vectors. Where rows are
//     peeled, the first groups take their edges;
//   - transposing: a small block that it transposes in registers, where the body reads across its last axis;
//     If odd sizes or indices leave those vectors narrow, a group transposes a tile of results in shared memory
//     instead;
//   - in strips: adjacent points that share loads, such as sliding windows (pooling, depthwise convolution) or the
//     pixels of a norm;
//   - in patches: a vector in each of a few planes, where indices from data pick across the rows.
#include "kernels/core/peeling.h"

enum {
  THREADS = 128,
  FULL_UNROLL = 4,
  MAX_UNROLL = 16,
  HEAVY_BODY = 24,
  TILE_WIDTH = 4,
  TILE_HEIGHT = THREADS / TILE_WIDTH
};
// A window has at least so many taps, and a thread keeps at most so many taps or weights in registers.
enum { MIN_SHARED_TAPS = 5, MAX_DILATION = 8, SHORT_STRIP = 4, LONG_STRIP = 8, MAX_LONG_STRIP_TAPS = 30 };
enum { MIN_TAPS = 9, MAX_HELD_VALUES = 100, MIN_THREADS_PER_SM = 256, MANY_READS = 1 << 24 };
// Of a transpose in shared memory: the side of its tile, and the largest block in registers that it replaces.
enum { STAGED_SIDE = 32, MOST_STAGED_BLOCK = 8, MANY_POINTS = 1 << 19 };
// Of a patch: the vectors along the last axis in a warp and in a group, and the most planes that share its indices.
enum { PATCH_LANES = 4, PATCH_VECTORS = 8, PATCH_DEPTH = 4 };

// How the points of one step are assigned to threads and groups.
typedef struct MapSchedule {
  const Body *body;
  int width, unroll;
  int cross_axis, cross_width; // the second axis of a transpose or a strip, or -1
  bool has_strips;             // rather than a transpose
  Space space;                 // of a transpose: its tiles
  Dim groups;
  int tile_width; // of a transpose, in threads
  bool is_staged; // a transpose through shared memory
  // Of sliding windows, or 0: neighbouring threads take a block of so many rows and vectors of channels.
  int block_rows, block_vectors;
  int strip_step;   // between the points of strips that are dilated or do not divide their axis; otherwise 0
  bool has_patches; // a group takes a patch of the last two axes
  Peeling peeling;
  Space edges; // if rows are peeled
} MapSchedule;

// The axis along which most loads are adjacent, if that is not the last.
static int find_cross_axis(const Body *body, int *element_bytes) {
  int last = body->axis_count - 1;
  // A large tensor gains from a transpose even with few channels or more work.
  bool is_large = dim_hint(space_of(body, ~0U, 1).size) >= MANY_POINTS;
  int shortest = is_large ? MAX_VECTOR_WIDTH : 2 * TILE_HEIGHT;
  for (int i = 0; i < body->exprs.count && body->exprs.count <= HEAVY_BODY << is_large; i++) {
    const Expr *expr = body->exprs.items[i];
    Dim stride, rest;
    if (expr->kind != EXPR_LOAD || !dim_split_linear(expr->index, body->axes[last].variable, &stride, &rest)) continue;
    for (int axis = 0; axis < last && dim_hint(stride) >= MAX_VECTOR_WIDTH; axis++) {
      Dim along;
      *element_bytes = dtype_size(expr->buffer->type);
      if (dim_split_linear(rest, body->axes[axis].variable, &along, &(Dim){0}) && dim_is(along, 1) &&
          dim_hint(body->axes[axis].extent) >= shortest)
        return axis;
    }
  }
  return -1;
}

// How far the load moves when the first point moves along the axis.
static int64_t load_distance(const Body *body, const Expr *load, int axis, int points) {
  Dim variables[2 * MAX_RANK], at[2 * MAX_RANK] = {{0}};
  for (int i = 0; i < body->axis_count; i++) variables[i] = body->axes[i].variable;
  Dim first = dim_substitute(load->index, body->axis_count, variables, at);
  at[axis] = dim_const(points);
  return dim_hint(dim_sub(dim_substitute(load->index, body->axis_count, variables, at), first));
}

// Whether the body has one result, and reads no data along its last axis.
static bool can_stage(const Body *body) {
  const Store *store = &body->stores.items[0];
  if (body->stores.count > 1 || register_dtype(store->buffer->type) != DT_F32) return false;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (expr->kind == EXPR_BIND) return false;
    if (expr->kind == EXPR_LOAD && expr->buffer->kind != BUFFER_WEIGHT &&
        load_distance(body, expr, body->axis_count - 1, 1) == 1)
      return false;
  }
  return dim_hint(body->axes[body->axis_count - 1].extent) >= STAGED_SIDE;
}

// The cross axis of a large transpose that only shared memory can serve, or -1. Its index has quotients, as where heads
// are merged, or it takes every second element.
static int find_irregular_cross_axis(const Body *body) {
  enum { FEWEST_POINTS = 1 << 18, PROBED_POINTS = 16 };
  int last = body->axis_count - 1;
  int64_t points = dim_hint(space_of(body, ~0U, 1).size);
  if (points < FEWEST_POINTS || body->exprs.count > HEAVY_BODY || !can_stage(body)) return -1;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *load = body->exprs.items[i];
    if (load->kind != EXPR_LOAD || 2 * dim_hint(load->buffer->count) < points) continue;
    for (int j = 1; j < PROBED_POINTS; j++)
      if (load_distance(body, load, last, j) < (int64_t)j * STAGED_SIDE) return -1;
    for (int axis = 0; axis < last; axis++) {
      int64_t distance = load_distance(body, load, axis, PROBED_POINTS - 1);
      if (dim_hint(body->axes[axis].extent) >= STAGED_SIDE && distance > 0 && distance < 2 * (int64_t)PROBED_POINTS)
        return axis;
    }
  }
  return -1;
}

static void schedule_staged_transpose(MapSchedule *schedule) {
  schedule->is_staged = true;
  schedule->space = space_of(schedule->body, ~0U, 1);
  space_coarsen(&schedule->space, schedule->body->axis_count - 1, STAGED_SIDE);
  space_coarsen(&schedule->space, schedule->cross_axis, STAGED_SIDE);
  schedule->groups = schedule->space.size;
}

// A thread transposes a small block in its registers, and a group takes a tile of blocks, so that both its loads and
// its stores fill whole 32-byte sectors.
static void schedule_transpose(const Gen *gen, MapSchedule *schedule, int element_bytes) {
  const Body *body = schedule->body;
  schedule->cross_width = MIN(VECTOR_BYTES / element_bytes, MAX_VECTOR_WIDTH);
  while (!dim_proves_multiple(body->axes[schedule->cross_axis].extent, schedule->cross_width))
    schedule->cross_width /= 2;
  if (schedule->width * schedule->cross_width <= MOST_STAGED_BLOCK && !gen->target->lacks_narrow_storage &&
      can_stage(body)) {
    schedule_staged_transpose(schedule);
    return;
  }
  int64_t widest = MIN(TILE_WIDTH * body_narrowing(body), WARP_SIZE / 2);
  int64_t blocks_across = dim_hint(body->axes[schedule->cross_axis].extent) / schedule->cross_width;
  if (blocks_across * schedule->cross_width < 2 * (int64_t)TILE_HEIGHT) widest = MAX(widest, THREADS / blocks_across);
  schedule->tile_width = TILE_WIDTH;
  while (schedule->tile_width * 2 <= MIN(widest, dim_hint(schedule->space.extents[schedule->space.count - 1])))
    schedule->tile_width *= 2;
  space_coarsen(&schedule->space, body->axis_count - 1, schedule->tile_width);
  space_coarsen(&schedule->space, schedule->cross_axis,
                (int64_t)THREADS / schedule->tile_width * schedule->cross_width);
  schedule->groups = schedule->space.size;
}

static int count_loads(const Body *body, bool of_weights) {
  int count = 0;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    count += expr->kind == EXPR_LOAD && (expr->buffer->kind == BUFFER_WEIGHT) == of_weights;
  }
  return count;
}

// Whether another load reads what this one would, so many points further along the axis.
static bool is_shared_tap(const Body *body, const Expr *load, int axis, int step) {
  Dim variable = body->axes[axis].variable, next = dim_plus(variable, step);
  Dim moved = dim_substitute(load->index, 1, &variable, &next);
  for (int i = load->id + 1; i < body->exprs.count; i++)
    if (body->exprs.items[i]->buffer == load->buffer && dim_same(body->exprs.items[i]->index, moved)) return true;
  return false;
}

typedef struct WindowOverlap {
  int step;        // between points whose windows share taps, which is the dilation; 0 if none do
  int shared_taps; // by two such points
} WindowOverlap;

static WindowOverlap window_overlap(const Body *body, int axis) {
  WindowOverlap overlap = {0};
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *load = body->exprs.items[i];
    if (load->kind != EXPR_LOAD || !dim_uses(load->index, body->axes[axis].variable)) continue;
    for (int step = 1; !overlap.step && step <= MAX_DILATION; step++)
      if (is_shared_tap(body, load, axis, step)) overlap.step = step;
    if (!overlap.step) break;
    overlap.shared_taps += is_shared_tap(body, load, axis, overlap.step);
  }
  return overlap;
}

// Whether neighbours along the axis share several loads, as the pixels of a norm do the parameters of their channels.
static bool shares_parameters(const MapSchedule *schedule, int axis) {
  const Body *body = schedule->body;
  const Axis *last = &body->axes[body->axis_count - 1];
  int shared = 0;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (expr->kind == EXPR_BIND) return false;
    shared += expr->kind == EXPR_LOAD && dim_uses(expr->index, last->variable) &&
              !dim_uses(expr->index, body->axes[axis].variable);
  }
  return shared >= 2 && count_loads(body, false) - shared < MIN_TAPS &&
         dim_hint(last->extent) >= (int64_t)TILE_WIDTH * schedule->width && find_cross_axis(body, &(int){0}) < 0;
}

// Whether the few points along the axis are all computed from the same data.
static bool repeats_data(const Body *body, int axis) {
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    bool reads_data = expr->kind == EXPR_LOAD && expr->buffer->kind != BUFFER_WEIGHT;
    if (expr->kind == EXPR_BIND || (reads_data && dim_uses(expr->index, body->axes[axis].variable))) return false;
  }
  return dim_high(body->axes[axis].extent) <= MAX_REPEATS && find_cross_axis(body, &(int){0}) < 0;
}

// Whether the index holds a clamped quotient of the variable.
static bool divides_variable(Dim index, Dim variable) {
  for (int i = 0; index.sum && i < index.sum->count; i++) {
    const DimAtom *atom = index.sum->terms[i].product->atoms[0];
    bool is_clamped = false;
    for (; atom && (atom->kind == ATOM_MIN || atom->kind == ATOM_MAX); is_clamped = true)
      atom = dim_as_atom((Dim){.sum = atom->a.sum});
    if (is_clamped && atom && atom->kind == ATOM_DIV && dim_uses(atom->a, variable)) return true;
  }
  return false;
}

// Whether neighbours along the axis mostly read the same data, as those of an enlarged image do.
static bool enlarges(const Body *body, int axis) {
  Dim variable = body->axes[axis].variable;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *load = body->exprs.items[i];
    if (load->kind == EXPR_LOAD && load->buffer->kind != BUFFER_WEIGHT && divides_variable(load->index, variable))
      return true;
  }
  return false;
}

// Takes strips of this length if it divides the axis and leaves enough threads.
static bool try_strips_of(const Gen *gen, MapSchedule *schedule, int axis, int width, int length) {
  const Body *body = schedule->body;
  if (!dim_proves_multiple(body->axes[axis].extent, length)) return false;
  Space space = space_of(body, ~0U, width);
  if (dim_hint(space.size) < (int64_t)length * gen->target->sm_count * MIN_THREADS_PER_SM) return false;
  space_coarsen(&space, axis, length);
  *schedule =
      (MapSchedule){body, width, 1, axis, length, true, space, .groups = dim_ceil_div(space.size, dim_const(THREADS))};
  return true;
}

// Takes the first length that suits, at a vector width in this range.
static bool try_strips(const Gen *gen, MapSchedule *schedule, int axis, int widest, int narrowest) {
  static const int LENGTHS[] = {4, 7, 5, 3, 2};
  for (int i = 0; i < COUNT_OF(LENGTHS); i++)
    for (int width = widest; width >= narrowest; width /= 2)
      if (try_strips_of(gen, schedule, axis, width, LENGTHS[i])) return true;
  return false;
}

// The length up to `longest` that costs least, where a strip's halo costs as much as two points.
static int best_strip_length(Dim extent, int step, int longest) {
  int best = 0;
  int64_t least = INT64_MAX;
  for (int length = SHORT_STRIP; length <= longest; length++) {
    // An open axis gets a guard, which only far smaller sizes may fail.
    if (dim_hint(extent) < (int64_t)length * step * (dim_is_const(extent) ? 1 : 8)) break;
    int64_t cost = ceil_div(dim_hint(extent), (int64_t)length * step) * (length + 2);
    if (cost < least) best = length;
    least = MIN(least, cost);
  }
  return best;
}

// Strips of points that are `step` apart. They interleave in spans, and the last span moves back to end with the axis.
static bool try_loose_strips(const Gen *gen, MapSchedule *schedule, int axis, int step, int width, int longest) {
  const Body *body = schedule->body;
  Space space = space_of(body, ~0U, width);
  int64_t fills_card = dim_hint(space.size) / ((int64_t)gen->target->sm_count * MIN_THREADS_PER_SM);
  int length = best_strip_length(body->axes[axis].extent, step, (int)MIN(longest, fills_card));
  if (!length || !dim_decide_le(dim_const((int64_t)length * step), body->axes[axis].extent)) return false;
  space_coarsen(&space, axis, (int64_t)length * step);
  space.extents[axis] = dim_times(space.extents[axis], step);
  space.size = dim_times(space.size, step);
  Dim groups = dim_ceil_div(space.size, dim_const(THREADS));
  *schedule = (MapSchedule){body, width, 1, axis, length, true, space, groups, .strip_step = step};
  return true;
}

// Turns a strip's number into its first coordinate, and returns the first that it has to store.
static Val place_loose_strip(Gen *gen, const MapSchedule *schedule, Point *origin) {
  KirBuilder *k = gen->k;
  int axis = schedule->cross_axis, step = schedule->strip_step, span = step * schedule->cross_width;
  Val start = k_times(k, k_over(k, origin->at[axis], step), span);
  Val last_start = gen_size(gen, dim_plus(schedule->body->axes[axis].extent, -span));
  origin->at[axis] = k_add(k, k_binary(k, KIR_MIN, start, last_start), k_modulo(k, origin->at[axis], step));
  return start;
}

// Strips in neighbouring rows share most of their taps too. If one group takes them, they come from L1 and not from L2.
static void schedule_blocks(MapSchedule *schedule) {
  enum { MAX_ROWS = 8, MAX_BLOCK_BYTES = 320 };
  const Dim *extents = schedule->space.extents + schedule->space.count - 3;
  int rows = MAX_ROWS, vector_bytes = schedule->width * dtype_size(schedule->body->stores.items[0].buffer->type);
  int vectors = MIN(MAX_BLOCK_BYTES / vector_bytes, THREADS / 4);
  while (!dim_proves_multiple(extents[0], rows)) rows--;
  while (!dim_proves_multiple(extents[2], vectors)) vectors--;
  if (rows == 1 || (vectors * vector_bytes < CACHE_LINE_BYTES / 2 && !dim_is(extents[2], vectors))) return;
  schedule->block_rows = rows;
  schedule->block_vectors = vectors;
}

static void locate_in_block(Gen *gen, const MapSchedule *schedule, Val position, Point *point) {
  KirBuilder *k = gen->k;
  int last = schedule->body->axis_count - 1, threads = schedule->block_rows * schedule->block_vectors;
  Space blocks = schedule->space;
  space_coarsen(&blocks, last - 2, schedule->block_rows);
  space_coarsen(&blocks, last, schedule->block_vectors);
  space_locate(gen, &blocks, k_over(k, position, threads), dim_proves_multiple(schedule->space.size, THREADS), point);
  Val within = k_modulo(k, position, threads);
  point->at[last - 2] =
      k_add(k, k_times(k, point->at[last - 2], schedule->block_rows), k_over(k, within, schedule->block_vectors));
  point->at[last] =
      k_add(k, k_times(k, point->at[last], schedule->block_vectors), k_modulo(k, within, schedule->block_vectors));
}

// Long strips pay where there are threads to spare and the windows have stride 1, so that a point adds few taps.
static bool try_sliding_strips(const Gen *gen, MapSchedule *schedule, int axis, int taps, WindowOverlap overlap) {
  int widest = schedule->width, new_taps = taps - overlap.shared_taps;
  while (widest > 2 && taps * widest > MAX_HELD_VALUES) widest /= 2;
  int64_t enough_threads = (int64_t)gen->target->sm_count * MIN_THREADS_PER_SM;
  bool is_plentiful = dim_hint(space_of(schedule->body, ~0U, widest).size) >= 2 * enough_threads * LONG_STRIP;
  if (is_plentiful && new_taps * new_taps <= 2 * taps && taps <= MAX_LONG_STRIP_TAPS &&
      try_loose_strips(gen, schedule, axis, overlap.step, widest, LONG_STRIP))
    return true;
  Dim extent = schedule->body->axes[axis].extent;
  bool divides = dim_proves_multiple(extent, 4) || dim_proves_multiple(extent, 5) || dim_proves_multiple(extent, 7);
  for (int width = widest; (overlap.step > 1 || !divides) && width >= MIN(widest, 2); width /= 2)
    if (try_loose_strips(gen, schedule, axis, overlap.step, width, SHORT_STRIP + 1)) return true;
  return overlap.step == 1 && try_strips(gen, schedule, axis, widest, MIN(widest, 2));
}

// A thread takes a strip of neighbouring points, which share their parameters and most taps of their windows.
static void schedule_strips(const Gen *gen, MapSchedule *schedule) {
  const Body *body = schedule->body;
  int axis = body->axis_count - 2, taps = count_loads(body, false);
  if (axis < 0) return;
  WindowOverlap overlap = taps >= MIN_SHARED_TAPS ? window_overlap(body, axis) : (WindowOverlap){0};
  if (!overlap.step) {
    if (enlarges(body, axis)) {
      for (int length = SHORT_STRIP; length > 1 && !try_strips_of(gen, schedule, axis, schedule->width, length);)
        length /= 2;
    } else if (shares_parameters(schedule, axis) || repeats_data(body, axis))
      try_strips(gen, schedule, axis, schedule->width, schedule->width);
  } else if (try_sliding_strips(gen, schedule, axis, taps, overlap) && axis > 0 &&
             window_overlap(body, axis - 1).step) {
    schedule_blocks(schedule);
  }
}

// One bit for each axis along which the indices from data change.
static unsigned gathered_axes(Arena *arena, const Body *body) {
  unsigned *axes = NEW(arena, unsigned, body->exprs.count), gathered = 0;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    for (int axis = 0; axis < body->axis_count; axis++)
      axes[i] |= (unsigned)dim_uses(expr->index, body->axes[axis].variable) << axis;
    for (int j = 0; j < COUNT_OF(expr->operands) && expr->operands[j]; j++) axes[i] |= axes[expr->operands[j]->id];
    if (expr->kind == EXPR_BIND) gathered |= axes[i];
  }
  return gathered;
}

// Whether a load picks by data from a row that changes along the last axis, as a transposed GatherElements does.
static bool gathers_across_rows(const Body *body) {
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *bind = body->exprs.items[i];
    for (int j = i + 1; bind->kind == EXPR_BIND && j < body->exprs.count; j++) {
      const Expr *load = body->exprs.items[j];
      Dim picked, along, rest;
      if (load->kind == EXPR_LOAD && dim_split_linear(load->index, bind->index, &picked, &rest) && dim_is(picked, 1) &&
          dim_split_linear(rest, body->axes[body->axis_count - 1].variable, &along, &rest) &&
          dim_hint(along) >= TILE_HEIGHT)
        return true;
    }
  }
  return false;
}

// Indices from data, such as relative positions, mostly change little from a point to its neighbours. A warp that takes
// a small patch thus touches few cache lines, whichever way the rows lie.
static void schedule_patches(MapSchedule *schedule, unsigned gathered) {
  const Body *body = schedule->body;
  int last = body->axis_count - 1, width = body_vector_width(body, MAX_VECTOR_WIDTH);
  *schedule = (MapSchedule){body,
                            width,
                            1,
                            .cross_axis = -1,
                            .cross_width = 1,
                            .has_strips = true,
                            .space = space_of(body, ~0U, width),
                            .has_patches = true};
  for (int axis = last - 2; axis >= 0 && schedule->cross_axis < 0; axis--) {
    int length = PATCH_DEPTH;
    while (!dim_proves_multiple(body->axes[axis].extent, length)) length--;
    if (length == 1 || gathered >> axis & 1U) continue;
    schedule->cross_axis = axis;
    schedule->cross_width = length;
    space_coarsen(&schedule->space, axis, length);
  }
  space_coarsen(&schedule->space, last, PATCH_VECTORS);
  space_coarsen(&schedule->space, last - 1, THREADS / PATCH_VECTORS);
  schedule->groups = schedule->space.size;
}

static void locate_in_patch(Gen *gen, const MapSchedule *schedule, const Evaluator *evaluator, Val group,
                            Point *point) {
  KirBuilder *k = gen->k;
  int last = schedule->body->axis_count - 1, sides[] = {PATCH_VECTORS, THREADS / PATCH_VECTORS};
  int lanes[] = {PATCH_LANES, WARP_SIZE / PATCH_LANES}, warps_across = PATCH_VECTORS / PATCH_LANES;
  Val lane = k_modulo(k, k_thread(k), WARP_SIZE), warp = k_over(k, k_thread(k), WARP_SIZE);
  space_locate(gen, &schedule->space, group, 1, point);
  for (int i = 0; i < 2; i++) {
    Val (*part)(KirBuilder *, Val, int64_t) = i ? k_over : k_modulo;
    Val within = k_add(k, k_times(k, part(k, warp, warps_across), lanes[i]), part(k, lane, PATCH_LANES));
    point->at[last - i] = k_add(k, k_times(k, point->at[last - i], sides[i]), within);
    point->inside[last - i] = gen_below(gen, point->at[last - i], evaluator_extent(evaluator, last - i), sides[i]);
  }
}

// Resampling with channels first, where every element along the last axis has addresses of its own. Neighbouring
// threads take neighbouring pairs, so that their loads fall in few cache lines, and a thread works out the addresses
// once for several channels.
static void schedule_sampling(const Gen *gen, MapSchedule *schedule) {
  const Body *body = schedule->body;
  unsigned gathered = gathered_axes(gen->arena, body);
  // In a resize with channels last, two pixels of a column share their indices along the row, and mostly their lines.
  int column = body->axis_count - 3;
  if (column >= 0 && gathered >> column == 3 && body->exprs.count <= 2 * HEAVY_BODY)
    try_strips_of(gen, schedule, column, schedule->width, 2);
  if (!(gathered >> (body->axis_count - 1) & 1U)) return;
  if (body->axis_count > 1 && gathered >> (body->axis_count - 2) & 1U && gathers_across_rows(body)) {
    schedule_patches(schedule, gathered);
    return;
  }
  schedule->width = MIN(schedule->width, 2);
  for (int axis = body->axis_count - 2; axis >= 0; axis--)
    if (!(gathered >> axis & 1U) && try_strips(gen, schedule, axis, schedule->width, 1)) return;
}

static Dim edge_groups(const MapSchedule *schedule) { return dim_ceil_div(schedule->edges.size, dim_const(THREADS)); }

static MapSchedule schedule_map(const Gen *gen, const Step *step) {
  const Body *body = &step->body;
  int64_t resident_threads = (int64_t)gen->target->sm_count * gen->target->sm_threads;
  MapSchedule schedule = {body, body_natural_width(body), .unroll = 1, .cross_axis = -1, .cross_width = 1};
  while (schedule.width > 2 && count_loads(body, true) * schedule.width > MAX_HELD_VALUES) schedule.width /= 2;
  // After a spill a thread takes half as much, and after a second one it takes no strip either.
  schedule.width = MAX(schedule.width >> gen_spills(gen), 1);
  if (step->kind == STEP_MAP && !gen_spills(gen) && count_loads(body, false) < MIN_SHARED_TAPS)
    schedule.peeling = peeling_choose(gen, body);
  bool may_take_strips = step->kind == STEP_MAP && gen_spills(gen) < 2 && !schedule.peeling.width;
  if (may_take_strips) schedule_strips(gen, &schedule);
  if (may_take_strips && !schedule.has_strips) schedule_sampling(gen, &schedule);
  if (schedule.has_strips) return schedule;
  // A heavy body over few points finishes sooner on more threads.
  while (body->exprs.count > HEAVY_BODY && schedule.width > 2 &&
         dim_hint(space_of(body, ~0U, schedule.width).size) * 8 < resident_threads)
    schedule.width /= 2;
  schedule.space = space_of(body, ~0U, schedule.width);
  int element_bytes = 0;
  if (step->kind == STEP_MAP && dim_hint(schedule.space.extents[schedule.space.count - 1]) >= TILE_WIDTH)
    schedule.cross_axis = find_cross_axis(body, &element_bytes);
  if (schedule.cross_axis >= 0) {
    schedule_transpose(gen, &schedule, element_bytes);
    return schedule;
  }
  if (step->kind == STEP_MAP && !gen->target->lacks_narrow_storage)
    schedule.cross_axis = find_irregular_cross_axis(body);
  if (schedule.cross_axis >= 0) {
    schedule_staged_transpose(&schedule);
    return schedule;
  }
  int narrowing = body_narrowing(body);
  if (schedule.peeling.width) {
    narrowing = 1;
    schedule.width = schedule.peeling.width;
    schedule.space = peeling_vectors(&schedule.peeling, ~0U);
  }
  while (schedule.unroll < MIN(FULL_UNROLL * narrowing, MAX_UNROLL) &&
         schedule.unroll * body->exprs.count < HEAVY_BODY * narrowing &&
         dim_hint(schedule.space.size) > resident_threads * schedule.unroll * 2)
    schedule.unroll *= 2;
  schedule.groups = dim_ceil_div(schedule.space.size, dim_const((int64_t)THREADS * schedule.unroll));
  if (!schedule.peeling.width) return schedule;
  schedule.edges = peeling_edges(&schedule.peeling, ~0U);
  schedule.groups = dim_add(schedule.groups, edge_groups(&schedule));
  return schedule;
}

// Returns the number of this thread's points.
static int locate_points(Gen *gen, const MapSchedule *schedule, const Evaluator *evaluator, Val group, Point *points) {
  KirBuilder *k = gen->k;
  if (schedule->cross_axis < 0 && !schedule->has_patches) {
    int64_t span = (int64_t)THREADS * schedule->unroll;
    Val first = k_add(k, k_times(k, group, span), k_thread(k));
    for (int i = 0; i < schedule->unroll; i++)
      space_locate(gen, &schedule->space, k_plus(k, first, (int64_t)i * THREADS), span, &points[i]);
    return schedule->unroll;
  }
  Point origin = {0};
  if (schedule->has_patches)
    locate_in_patch(gen, schedule, evaluator, group, &origin);
  else if (schedule->block_rows)
    locate_in_block(gen, schedule, k_add(k, k_times(k, group, THREADS), k_thread(k)), &origin);
  else if (schedule->has_strips)
    space_locate(gen, &schedule->space, k_add(k, k_times(k, group, THREADS), k_thread(k)), THREADS, &origin);
  else
    space_locate(gen, &schedule->space, group, 1, &origin);
  int axes[] = {schedule->body->axis_count - 1, schedule->cross_axis}, width = schedule->tile_width;
  for (int i = 0; i < 2 && width; i++) {
    int side = i ? THREADS / width : width;
    Val within = i ? k_over(k, k_thread(k), width) : k_modulo(k, k_thread(k), width);
    origin.at[axes[i]] = k_add(k, k_times(k, origin.at[axes[i]], side), within);
    origin.inside[axes[i]] = gen_below(gen, origin.at[axes[i]], evaluator_extent(evaluator, axes[i]), side);
  }
  for (; origin.cross_element < schedule->cross_width; origin.cross_element++) points[origin.cross_element] = origin;
  return schedule->cross_width;
}

static void emit_map(Gen *gen, const MapSchedule *schedule, Val group) {
  const Body *body = schedule->body;
  Evaluator *evaluator = schedule->peeling.width
                             ? peeling_evaluator(gen, &schedule->peeling)
                             : evaluator_create_strided(gen, body, schedule->width, schedule->cross_axis,
                                                        schedule->cross_width, schedule->strip_step);
  Point points[MAX_UNROLL] = {0};
  int count = locate_points(gen, schedule, evaluator, group, points);
  for (int i = 0; i < count && schedule->peeling.width; i++) peeling_place_vector(gen, &schedule->peeling, &points[i]);
  Val is_new[MAX_UNROLL] = {0};
  for (int i = 0; i < count && schedule->strip_step; i++) {
    Val first_new = place_loose_strip(gen, schedule, &points[i]);
    is_new[i] = k_binary(gen->k, KIR_LE, first_new,
                         k_plus(gen->k, points[i].at[schedule->cross_axis], (int64_t)i * schedule->strip_step));
  }
  bool all_resident =
      dim_hint(schedule->groups) * THREADS <= (int64_t)gen->target->sm_count * gen->target->sm_threads / 2;
  for (int i = 0; i < count && all_resident; i++) evaluator_preload(evaluator, &points[i], PRELOAD_WEIGHTS);
  gen_await_inputs(gen);
  for (int i = 0; i < count && count > 1; i++) evaluator_preload(evaluator, &points[i], PRELOAD_ALL);
  for (int i = 0; i < count; i++)
    for (int s = 0; s < body->stores.count; s++)
      evaluator_store(evaluator, &points[i], &body->stores.items[s], is_new[i]);
}

// The edges come first, so that the kernel does not end on their narrow accesses.
static void emit_peeled_map(Gen *gen, const MapSchedule *schedule, Val group) {
  KirBuilder *k = gen->k;
  const Body *body = schedule->body;
  Val vector_group = k_sub(k, group, gen_size(gen, edge_groups(schedule)));
  k_if(k, k_with(k, KIR_LT, vector_group, 0));
  Point point = {0};
  space_locate(gen, &schedule->edges, k_add(k, k_times(k, group, THREADS), k_thread(k)), THREADS, &point);
  peeling_place_edge(gen, &schedule->peeling, &point);
  gen_await_inputs(gen);
  Evaluator *evaluator = evaluator_create(gen, body, 1);
  for (int i = 0; i < body->stores.count; i++) evaluator_store(evaluator, &point, &body->stores.items[i], 0);
  k_else(k);
  emit_map(gen, schedule, vector_group);
  k_end(k);
}

// The thread's point in one row of the tile, where neighbouring lanes lie along `along`.
static Point staged_point(Gen *gen, const Body *body, Point tile, int along, int across, Val row) {
  KirBuilder *k = gen->k;
  int axes[] = {along, across};
  for (int i = 0; i < 2; i++) {
    Val *at = &tile.at[axes[i]];
    *at = k_add(k, k_times(k, *at, STAGED_SIDE), i ? row : k_modulo(k, k_thread(k), STAGED_SIDE));
    tile.inside[axes[i]] = gen_below(gen, *at, body->axes[axes[i]].extent, STAGED_SIDE);
  }
  return tile;
}

// The lanes run along the cross axis while they compute, and along the last axis while they store.
static void emit_staged_transpose(Gen *gen, const MapSchedule *schedule, Val group) {
  enum { PITCH = STAGED_SIDE + 1, ROWS_AT_ONCE = THREADS / STAGED_SIDE, TURNS = STAGED_SIDE / ROWS_AT_ONCE };
  KirBuilder *k = gen->k;
  const Body *body = schedule->body;
  int last = body->axis_count - 1, first_byte = k_shared(k, STAGED_SIDE * PITCH * 4, 4);
  Store store = body->stores.items[0];
  Evaluator *evaluator = evaluator_create(gen, body, 1);
  Point tile = {0}, points[TURNS];
  space_locate(gen, &schedule->space, group, 1, &tile);
  Val lane = k_modulo(k, k_thread(k), STAGED_SIDE), rows[TURNS];
  for (int i = 0; i < TURNS; i++) {
    rows[i] = k_plus(k, k_over(k, k_thread(k), STAGED_SIDE), (int64_t)i * ROWS_AT_ONCE);
    points[i] = staged_point(gen, body, tile, schedule->cross_axis, last, rows[i]);
  }
  gen_await_inputs(gen);
  for (int i = 0; i < TURNS; i++) evaluator_preload(evaluator, &points[i], PRELOAD_ALL);
  for (int i = 0; i < TURNS; i++) {
    Val value = evaluator_value(evaluator, &points[i], store.value).at[0];
    elements_store(k, DT_F32, (KirAddress){KIR_SHARED, k_add(k, k_times(k, rows[i], PITCH), lane), 4, first_byte}, 1,
                   &value, 0);
  }
  k_do(k, KIR_BARRIER);
  for (int i = 0; i < TURNS; i++) {
    Point point = staged_point(gen, body, tile, last, schedule->cross_axis, rows[i]);
    Val value =
        element_load(k, DT_F32, (KirAddress){KIR_SHARED, k_add(k, k_times(k, lane, PITCH), rows[i]), 4, first_byte}, 0);
    KirAddress address = gen_element_to_write(gen, store.buffer, evaluator_store_index(evaluator, &point, &store));
    elements_store(k, store.buffer->type, address, 1, &value,
                   k_both(k, point.inside[last], point.inside[schedule->cross_axis]));
  }
}

static bool rereads_much(const MapSchedule *schedule) {
  int loads = count_loads(schedule->body, false);
  double points =
      (double)dim_hint(schedule->groups) * THREADS * schedule->width * schedule->unroll * schedule->cross_width;
  return loads >= MIN_TAPS && points * loads >= MANY_READS;
}

// Bundled steps share one launch, and each takes a range of its groups.
void generate_map(Gen *gen) {
  Step *const *steps = gen->plan->steps.items + gen->launch.step;
  int count = 1 + gen->step->bundled_steps;
  KirBuilder *k = gen_begin(gen, count > 1 ? "maps" : gen->step->kind == STEP_SCATTER ? "scatter" : "map", THREADS);
  gen->launch.has_fallback = true;
  Dim groups = dim_const(0);
  for (int i = 0; i < count; i++) {
    const Step *step = i ? steps[i] : gen->step;
    bool has_rows = step->body.row_axes;
    MapSchedule schedule =
        has_rows ? (MapSchedule){.groups = bundled_rows_groups(gen, &step->body)} : schedule_map(gen, step);
    Val group = k_sub(k, k_group(k, 0), gen_size(gen, groups));
    groups = dim_add(groups, schedule.groups);
    if (i + 1 < count) k_if(k, k_binary(k, KIR_LT, k_group(k, 0), gen_size(gen, groups)));
    if (has_rows) {
      bundled_rows_emit(gen, &step->body, group);
    } else {
      kir_kernel(k)->wants_cache |= rereads_much(&schedule) || schedule.has_patches;
      (schedule.is_staged       ? emit_staged_transpose
       : schedule.peeling.width ? emit_peeled_map
                                : emit_map)(gen, &schedule, group);
    }
    if (i + 1 < count) k_else(k);
  }
  for (int i = 1; i < count; i++) k_end(k);
  gen_grid(gen, groups, dim_const(1), dim_const(1));
}
