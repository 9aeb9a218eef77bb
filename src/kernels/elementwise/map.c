// Kernels in which every point is independent: element-wise work, data movement, small windows and scatters.
#include "kernels/core/space.h"

enum { THREADS = 128, MAX_UNROLL = 4, HEAVY_BODY = 24, PATCH_WIDTH = 4, PATCH_HEIGHT = THREADS / PATCH_WIDTH };
// A window has at least so many taps, and a thread keeps at most so many taps or weights in registers.
enum { FEWEST_TAPS = 9, MOST_HELD_VALUES = 100, BUSY_UNIT_THREADS = 256, MANY_READS = 1 << 24 };

// How one step's points are dealt out to groups.
typedef struct MapWork {
  const Body *body;
  int lanes, unroll;
  int cross_axis, cross_lanes; // where the body reads across its last axis; otherwise -1
  bool has_strips;             // or else where its windows overlap along that axis
  Space space;                 // of a crossed body: patches
  Dim groups;
} MapWork;

// The axis along which most loads are adjacent, if that is not the last.
static int find_cross_axis(const Body *body, int *element_bytes) {
  int last = body->axis_count - 1;
  for (int i = 0; i < body->exprs.count && body->exprs.count <= HEAVY_BODY; i++) {
    const Expr *expr = body->exprs.items[i];
    Dim stride, rest;
    if (expr->kind != EXPR_LOAD || !dim_split_linear(expr->index, body->axes[last].variable, &stride, &rest)) continue;
    for (int axis = 0; axis < last && dim_hint(stride) >= MAX_VECTOR_WIDTH; axis++) {
      Dim along;
      *element_bytes = dtype_size(expr->buffer->type);
      if (dim_split_linear(rest, body->axes[axis].variable, &along, &(Dim){0}) && dim_is(along, 1) &&
          dim_hint(body->axes[axis].extent) >= 2 * (int64_t)PATCH_HEIGHT)
        return axis;
    }
  }
  return -1;
}

// A thread transposes a small block in its registers, and a group takes a patch of blocks, so that both its loads and
// its stores fill whole sectors.
static void deal_patches(MapWork *work, int element_bytes) {
  const Body *body = work->body;
  work->cross_lanes = MIN(VECTOR_BYTES / element_bytes, MAX_VECTOR_WIDTH);
  while (!dim_proves_multiple(body->axes[work->cross_axis].extent, work->cross_lanes)) work->cross_lanes /= 2;
  space_coarsen(&work->space, body->axis_count - 1, PATCH_WIDTH);
  space_coarsen(&work->space, work->cross_axis, (int64_t)PATCH_HEIGHT * work->cross_lanes);
  work->groups = work->space.size;
}

static int count_loads(const Body *body, bool of_weights) {
  int count = 0;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    count += expr->kind == EXPR_LOAD && (expr->buffer->kind == BUFFER_WEIGHT) == of_weights;
  }
  return count;
}

// Whether a step along the axis takes some load to where another was.
static bool windows_overlap(const Body *body, int axis) {
  Dim variable = body->axes[axis].variable, next = dim_plus(variable, 1);
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *first = body->exprs.items[i];
    if (first->kind != EXPR_LOAD || !dim_uses(first->index, variable)) continue;
    Dim moved = dim_substitute(first->index, 1, &variable, &next);
    for (int j = i + 1; j < body->exprs.count; j++)
      if (body->exprs.items[j]->buffer == first->buffer && dim_same(body->exprs.items[j]->index, moved)) return true;
    return false;
  }
  return false;
}

// A thread takes a strip of neighbouring windows, which share their weights and most of their taps.
static void deal_strips(const Gen *gen, MapWork *work) {
  static const int LENGTHS[] = {4, 7, 5, 3, 2};
  const Body *body = work->body;
  int axis = body->axis_count - 2;
  int taps = count_loads(body, false), widest = work->lanes;
  if (axis < 0 || taps < FEWEST_TAPS || !windows_overlap(body, axis)) return;
  while (widest > 2 && taps * widest > MOST_HELD_VALUES) widest /= 2;
  for (int i = 0; i < COUNT_OF(LENGTHS); i++) {
    if (!dim_proves_multiple(body->axes[axis].extent, LENGTHS[i])) continue;
    for (int lanes = widest; lanes >= MIN(widest, 2); lanes /= 2) {
      Space space = space_of(body, ~0U, lanes);
      if (dim_hint(space.size) < (int64_t)LENGTHS[i] * gen->target->sm_count * BUSY_UNIT_THREADS) continue;
      space_coarsen(&space, axis, LENGTHS[i]);
      *work = (MapWork){body, lanes, 1, axis, LENGTHS[i], true, space, dim_ceil_div(space.size, dim_const(THREADS))};
      return;
    }
  }
}

static MapWork deal(const Gen *gen, const Step *step) {
  const Body *body = &step->body;
  int64_t resident = (int64_t)gen->target->sm_count * gen->target->sm_threads;
  MapWork work = {body, body_natural_width(body), .unroll = 1, .cross_axis = -1, .cross_lanes = 1};
  while (work.lanes > 2 && count_loads(body, true) * work.lanes > MOST_HELD_VALUES) work.lanes /= 2;
  if (step->kind == STEP_MAP) deal_strips(gen, &work);
  if (work.has_strips) return work;
  // A heavy body over few points finishes sooner on more threads.
  while (body->exprs.count > HEAVY_BODY && work.lanes > 2 &&
         dim_hint(space_of(body, ~0U, work.lanes).size) * 8 < resident)
    work.lanes /= 2;
  work.space = space_of(body, ~0U, work.lanes);
  int element_bytes = 0;
  if (step->kind == STEP_MAP && dim_hint(work.space.extents[work.space.count - 1]) >= PATCH_WIDTH)
    work.cross_axis = find_cross_axis(body, &element_bytes);
  if (work.cross_axis >= 0) {
    deal_patches(&work, element_bytes);
    return work;
  }
  while (work.unroll < MAX_UNROLL && work.unroll * body->exprs.count < HEAVY_BODY &&
         dim_hint(work.space.size) > resident * work.unroll * 2)
    work.unroll *= 2;
  work.groups = dim_ceil_div(work.space.size, dim_const((int64_t)THREADS * work.unroll));
  return work;
}

// Returns the number of this thread's points.
static int locate_points(Gen *gen, const MapWork *work, const Evaluator *evaluator, Val group, Point *points) {
  KirBuilder *k = gen->k;
  if (work->cross_axis < 0) {
    int64_t span = (int64_t)THREADS * work->unroll;
    Val first = k_add(k, k_times(k, group, span), k_thread(k));
    for (int i = 0; i < work->unroll; i++)
      space_locate(gen, &work->space, k_plus(k, first, (int64_t)i * THREADS), span, &points[i]);
    return work->unroll;
  }
  Point corner = {0};
  if (work->has_strips)
    space_locate(gen, &work->space, k_add(k, k_times(k, group, THREADS), k_thread(k)), THREADS, &corner);
  else
    space_locate(gen, &work->space, group, 1, &corner);
  int axes[] = {work->body->axis_count - 1, work->cross_axis}, sides[] = {PATCH_WIDTH, PATCH_HEIGHT};
  for (int i = 0; i < 2 && !work->has_strips; i++) {
    Val within = i ? k_over(k, k_thread(k), PATCH_WIDTH) : k_modulo(k, k_thread(k), PATCH_WIDTH);
    corner.at[axes[i]] = k_add(k, k_times(k, corner.at[axes[i]], sides[i]), within);
    corner.inside[axes[i]] = gen_below(gen, corner.at[axes[i]], evaluator_extent(evaluator, axes[i]), sides[i]);
  }
  for (; corner.crossing < work->cross_lanes; corner.crossing++) points[corner.crossing] = corner;
  return work->cross_lanes;
}

static void run_work(Gen *gen, const MapWork *work, Val group) {
  const Body *body = work->body;
  Evaluator *evaluator = evaluator_create_crossed(gen, body, work->lanes, work->cross_axis, work->cross_lanes);
  Point points[MAX_VECTOR_WIDTH] = {0};
  int count = locate_points(gen, work, evaluator, group, points);
  bool all_resident = dim_hint(work->groups) * THREADS <= (int64_t)gen->target->sm_count * gen->target->sm_threads / 2;
  for (int i = 0; i < count && all_resident; i++) evaluator_preload(evaluator, &points[i], PRELOAD_WEIGHTS);
  gen_await_inputs(gen);
  for (int i = 0; i < count && count > 1; i++) evaluator_preload(evaluator, &points[i], PRELOAD_ALL);
  for (int i = 0; i < count; i++)
    for (int s = 0; s < body->stores.count; s++) evaluator_store(evaluator, &points[i], &body->stores.items[s], 0);
}

static bool rereads_much(const MapWork *work) {
  int loads = count_loads(work->body, false);
  double points = (double)dim_hint(work->groups) * THREADS * work->lanes * work->unroll * work->cross_lanes;
  return loads >= FEWEST_TAPS && points * loads >= MANY_READS;
}

// Steps that run together each take a range of the groups.
void generate_map(Gen *gen) {
  Step *const *steps = gen->plan->steps.items + gen->launch.step;
  int count = 1 + gen->step->bundled_steps;
  KirBuilder *k = gen_begin(gen, gen->step->kind == STEP_SCATTER ? "scatter" : count > 1 ? "maps" : "map", THREADS);
  Dim groups = dim_const(0);
  for (int i = 0; i < count; i++) {
    MapWork work = deal(gen, i ? steps[i] : gen->step);
    Val group = k_sub(k, k_group(k, 0), gen_size(gen, groups));
    groups = dim_add(groups, work.groups);
    if (i + 1 < count) k_if(k, k_binary(k, KIR_LT, k_group(k, 0), gen_size(gen, groups)));
    kir_kernel(k)->wants_cache |= rereads_much(&work);
    run_work(gen, &work, group);
    if (i + 1 < count) k_else(k);
  }
  for (int i = 1; i < count; i++) k_end(k);
  gen_grid(gen, groups, dim_const(1), dim_const(1));
}

// The axes along which updates never meet: those that step through the target at strides that do not overlap.
static unsigned disjoint_axes(const Body *body, Dim index) {
  unsigned axes = 0;
  Dim reach = dim_const(1);
  for (int axis = body->axis_count - 1; axis >= 0; axis--) {
    Dim stride, rest;
    if (!dim_uses(index, body->axes[axis].variable)) continue;
    if (!dim_split_linear(index, body->axes[axis].variable, &stride, &rest) || dim_has_index(stride)) return 0;
    if (!dim_decide_le(reach, stride)) return 0;
    reach = dim_mul(stride, body->axes[axis].extent);
    axes |= 1U << axis;
  }
  return axes;
}

// Atomics would add in any order. Here each target has one owner, which meets its updates in loop order.
void generate_combining_scatter(Gen *gen) {
  const Body *body = &gen->step->body;
  const Store *store = &body->stores.items[0];
  unsigned disjoint = disjoint_axes(body, store->index);
  Space parallel = space_of(body, disjoint, 1), serial = space_of(body, ~disjoint, 1);
  int64_t wanted = (int64_t)gen->target->sm_count * THREADS / dim_hint(parallel.size);
  // An odd number spreads targets at power-of-two strides evenly.
  int64_t owners = MIN(wanted, dim_hint(serial.size) / 2) | 1;

  KirBuilder *k = gen_begin(gen, "scatter_combine", THREADS);
  gen_grid(gen, dim_ceil_div(parallel.size, dim_const(THREADS)), dim_const(owners), dim_const(1));
  Evaluator *evaluator = evaluator_create(gen, body, 1);
  Val position = k_add(k, k_times(k, k_group(k, 0), THREADS), k_thread(k));
  gen_await_inputs(gen);
  k_if(k, gen_below(gen, position, parallel.size, 0));
  Point point = {0};
  space_locate(gen, &parallel, position, 1, &point);
  space_locate(gen, &serial, k_for(k, k_int(k, 0), gen_size(gen, serial.size), k_int(k, 1)), 1, &point);
  Val index = evaluator_store_index(evaluator, &point, store);
  k_if(k, k_binary(k, KIR_EQ, k_modulo(k, index, owners), k_group(k, 1)));
  DType type = store->buffer->type;
  KirAddress address = gen_element_to_write(gen, store->buffer, index);
  Val update = evaluator_value(evaluator, &point, store->value).at[0];
  Val combined = element_combine(k, store->combine, type, element_load(k, type, address, 0), update);
  elements_store(k, type, address, 1, &combined, 0);
  k_end(k);
  k_end(k);
  k_end(k);
}
