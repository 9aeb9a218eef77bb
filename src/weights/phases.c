// Finds the weights that each launch reads, and deals them to the two ends of the window.
#include "weights/phases.h"

#include "plan/memory_plan.h"

enum { SPARSE_RATIO = 2 }; // of a table's size to what a run reads of it

uint64_t weight_room(const Buffer *buffer) {
  return (uint64_t)round_up((int64_t)buffer_bytes(buffer, NULL), WEIGHT_ALIGNMENT);
}

static double hinted_points(const Body *body) {
  double points = 1;
  for (int axis = 0; axis < body->axis_count; axis++) points *= (double)dim_hint(body->axes[axis].extent);
  return points;
}

// The share of the buffer that the step reads, with repeats. That of a GEMM's dense operand counts as all.
static double share_read(const Step *step, const Buffer *buffer) {
  const Matrix *b = &step->gemm.b;
  if (step->region) return 1;
  if (step->kind == STEP_MATMUL && b->index.indices &&
      (buffer == b->buffer || buffer == b->quant.scales || buffer == b->quant.zero_points))
    return (double)dim_hint(step->body.axes[0].extent) / (double)b->index.count;
  const Body *body = step->kind == STEP_MAP ? &step->body : step->prologue ? &step->prologue->body : NULL;
  int loads = 0;
  for (int i = 0; body && i < body->exprs.count; i++) loads += body->exprs.items[i]->buffer == buffer;
  if (!loads || (step->prologue && buffer == b->buffer)) return 1;
  return loads * hinted_points(body) / (double)MAX(dim_hint(buffer->count), 1);
}

bool *weights_read_sparsely(Arena *arena, const Plan *plan) {
  double *shares = NEW(arena, double, plan->buffers.count);
  for (int i = 0; i < plan->steps.count; i++) {
    const Step *step = plan->steps.items[i];
    for (int k = 0; k < step->accesses.count; k++) {
      const Buffer *buffer = step->accesses.items[k].buffer;
      if (buffer->kind == BUFFER_WEIGHT) shares[buffer->id] += share_read(step, buffer);
    }
  }
  bool *is_sparse = NEW(arena, bool, plan->buffers.count);
  for (int i = 0; i < plan->buffers.count; i++) is_sparse[i] = shares[i] * SPARSE_RATIO <= 1;
  return is_sparse;
}

// Steps between which a replay cannot pause: those of one launch, or of one loop.
typedef struct Unit {
  int first_step, end_step;
  LIST(int) reads;
  uint64_t bytes;
} Unit;

static const LoopRegion *outermost_loop(const Step *step) {
  const LoopRegion *region = step->region;
  while (region && region->outer) region = region->outer;
  return region;
}

static bool contains(const int *items, int count, int item) {
  while (count && items[count - 1] != item) count--;
  return count;
}

static Unit unit_at(Arena *arena, const Plan *plan, const bool *is_copied, int first_step) {
  Step *const *steps = plan->steps.items;
  const LoopRegion *loop = outermost_loop(steps[first_step]);
  Unit unit = {.first_step = first_step, .end_step = first_step + 1 + steps[first_step]->bundled_steps};
  while (loop && unit.end_step < plan->steps.count && outermost_loop(steps[unit.end_step]) == loop) unit.end_step++;
  for (int i = first_step; i < unit.end_step; i++)
    for (int k = 0; k < steps[i]->accesses.count; k++) {
      const Buffer *buffer = steps[i]->accesses.items[k].buffer;
      if (!is_copied[buffer->id] || contains(unit.reads.items, unit.reads.count, buffer->id)) continue;
      LIST_PUSH(arena, &unit.reads, buffer->id);
      unit.bytes += weight_room(buffer);
    }
  return unit;
}

uint64_t phases_least_window(Arena *scratch, const Plan *plan, const bool *is_copied) {
  uint64_t least = 0;
  for (Unit unit = {0}; unit.end_step < plan->steps.count; least = MAX(least, unit.bytes))
    unit = unit_at(scratch, plan, is_copied, unit.end_step);
  return least;
}

// A weight's place, measured from one end of the window.
typedef struct Seat {
  bool is_taken, is_high;
  uint64_t depth, bytes;
} Seat;

typedef struct Division {
  Arena *arena;
  const Plan *plan;
  Phases phases;
  Seat *seats; // by buffer
  // Of the last phase.
  bool is_high;
  uint64_t bytes;
} Division;

static uint64_t seat_offset(const Division *d, Seat seat) {
  return seat.is_high ? d->phases.window - seat.depth - seat.bytes : seat.depth;
}

static bool overlaps(const Division *d, const Phase *phase, Seat seat) {
  for (int i = 0; i < phase->reads.count; i++) {
    Seat other = d->seats[phase->reads.items[i]];
    if (seat_offset(d, seat) < seat_offset(d, other) + other.bytes &&
        seat_offset(d, other) < seat_offset(d, seat) + seat.bytes)
      return true;
  }
  return false;
}

static uint64_t depth_reached(const Division *d, const Phase *phase, bool is_high) {
  uint64_t depth = 0;
  for (int i = 0; i < phase->reads.count; i++) {
    Seat seat = d->seats[phase->reads.items[i]];
    if (seat.is_high == is_high) depth = MAX(depth, seat.depth + seat.bytes);
  }
  return depth;
}

// Adds the unit's weights to the last phase, those with a seat first. Returns the buffer that does not fit, or -1.
static int add_unit(Division *d, const Unit *unit) {
  Phase *phase = &d->phases.list.items[d->phases.list.count - 1];
  int count = phase->reads.count;
  for (int i = 0; i < 2 * unit->reads.count; i++) {
    int id = unit->reads.items[i % unit->reads.count];
    Seat *seat = &d->seats[id];
    if (seat->is_taken != (i < unit->reads.count) || contains(phase->reads.items, phase->reads.count, id)) continue;
    if (!seat->is_taken)
      *seat = (Seat){false, d->is_high, depth_reached(d, phase, d->is_high), weight_room(d->plan->buffers.items[id])};
    if (seat->depth + seat->bytes > d->phases.window || overlaps(d, phase, *seat)) {
      phase->reads.count = count;
      return id;
    }
    LIST_PUSH(d->arena, &phase->reads, id);
  }
  for (int i = count; i < phase->reads.count; i++) {
    d->seats[phase->reads.items[i]].is_taken = true;
    d->bytes += d->seats[phase->reads.items[i]].bytes;
  }
  return -1;
}

static void start_phase(Division *d, int step) {
  const Phase *last = d->phases.list.count ? &d->phases.list.items[d->phases.list.count - 1] : NULL;
  d->is_high = last && depth_reached(d, last, false) > depth_reached(d, last, true);
  d->bytes = 0;
  LIST_PUSH(d->arena, &d->phases.list, (Phase){.first_step = step});
}

static bool try_dividing(Division *d, uint64_t phase_bytes) {
  d->phases.list.count = 0;
  d->seats = NEW(d->arena, Seat, d->plan->buffers.count);
  for (Unit unit = {0}; unit.end_step < d->plan->steps.count;) {
    unit = unit_at(d->arena, d->plan, d->phases.is_copied, unit.end_step);
    if (!unit.bytes) continue;
    if (d->phases.list.count && d->bytes + unit.bytes <= phase_bytes && add_unit(d, &unit) < 0) continue;
    start_phase(d, unit.first_step);
    int misfit = add_unit(d, &unit);
    if (misfit < 0) continue;
    d->phases.is_copied[misfit] = false;
    return false;
  }
  return true;
}

// The window in which the ends of no two neighbouring phases meet.
static uint64_t full_window(const Division *d) {
  uint64_t window = 0;
  for (int i = 0; i < d->phases.list.count; i++) {
    const Phase *phase = &d->phases.list.items[i], *before = i ? phase - 1 : phase;
    window = MAX(window, MAX(depth_reached(d, phase, false), depth_reached(d, before, false)) +
                             MAX(depth_reached(d, phase, true), depth_reached(d, before, true)));
  }
  return window;
}

static void list_copies(const Division *d, Phase *phase, const Phase *before) {
  phase->is_early = true;
  for (int i = 0; i < phase->reads.count; i++) {
    int id = phase->reads.items[i];
    d->phases.offsets[id] = seat_offset(d, d->seats[id]);
    if (before && contains(before->reads.items, before->reads.count, id)) continue;
    LIST_PUSH(d->arena, &phase->copies, id);
    phase->is_early &= !before || !overlaps(d, before, d->seats[id]);
  }
}

Phases phases_divide(Arena *arena, const Plan *plan, const bool *is_copied, uint64_t phase_bytes,
                     uint64_t most_window) {
  Division d = {.arena = arena,
                .plan = plan,
                .phases = {.is_copied = arena_copy(arena, is_copied, (size_t)plan->buffers.count * sizeof(bool)),
                           .offsets = NEW(arena, uint64_t, plan->buffers.count),
                           .window = most_window / WEIGHT_ALIGNMENT * WEIGHT_ALIGNMENT}};
  while (!try_dividing(&d, MIN(phase_bytes, d.phases.window / 2))) continue;
  d.phases.window = MIN(d.phases.window, full_window(&d));
  for (int i = 0; i < d.phases.list.count; i++)
    list_copies(&d, &d.phases.list.items[i], i ? &d.phases.list.items[i - 1] : NULL);
  return d.phases;
}
