// Map, row and scatter steps: cuts the space of a body into tiles and shares them out.
#include "device/cpu/evaluator.h"

enum { SHORT_AXIS = 8, SQUARE_COLUMNS = 64 };

typedef struct Sweep {
  const Routine *routine;
  const Run *run;
  int64_t extents[MAX_AXES], steps[MAX_AXES];
  unsigned row_axes, other_axes;
  bool rows_fit; // in one tile
  // A unit is one tile of the other axes, with all of its rows.
  int64_t units, units_per_task;
} Sweep;

// Moves to the next tile along `axes`. After the last it returns false, back at the first.
static bool advance(const Sweep *sweep, int64_t *point, unsigned axes) {
  for (int axis = sweep->routine->body->axis_count - 1; axis >= 0; axis--) {
    if (!(axes >> axis & 1U)) continue;
    point[axis] += sweep->steps[axis];
    if (point[axis] < sweep->extents[axis]) return true;
    point[axis] = 0;
  }
  return false;
}

static void run_tile(const Sweep *sweep, Evaluator *evaluator, const Pass *pass) {
  int across = sweep->routine->across, down = sweep->routine->down;
  evaluator->extent.rows = (int)MIN(sweep->steps[down], sweep->extents[down] - evaluator->point[down]);
  evaluator->extent.columns = (int)MIN(sweep->steps[across], sweep->extents[across] - evaluator->point[across]);
  evaluator_run(evaluator, pass);
}

static bool stores_once_a_row(const Body *body) {
  for (int i = 0; i < body->stores.count; i++)
    if (!body->stores.items[i].once_per_row) return false;
  return true;
}

static void run_passes(const Sweep *sweep, Evaluator *evaluator) {
  const Routine *routine = sweep->routine;
  for (int i = 0; i < routine->passes.count; i++) {
    evaluator->storing = i == routine->passes.count - 1;
    evaluator->starts_rows = true;
    unsigned axes = evaluator->storing && stores_once_a_row(routine->body) ? 0 : sweep->row_axes;
    do {
      run_tile(sweep, evaluator, &routine->passes.items[i]);
      evaluator->starts_rows = false;
    } while (advance(sweep, evaluator->point, axes));
  }
}

static void run_units(void *context, int64_t task, int worker) {
  const Sweep *sweep = context;
  Evaluator evaluator = evaluator_start(sweep->routine, sweep->run, run_scratch(sweep->run, worker));
  int64_t first = task * sweep->units_per_task, rest = first;
  for (int axis = sweep->routine->body->axis_count - 1; rest; axis--) {
    if (!(sweep->other_axes >> axis & 1U)) continue;
    int64_t tiles = ceil_div(sweep->extents[axis], sweep->steps[axis]);
    evaluator.point[axis] = rest % tiles * sweep->steps[axis];
    rest /= tiles;
  }
  for (int64_t left = MIN(sweep->units_per_task, sweep->units - first); left > 0; left--) {
    if (sweep->rows_fit)
      run_tile(sweep, &evaluator, &sweep->routine->whole);
    else
      run_passes(sweep, &evaluator);
    advance(sweep, evaluator.point, sweep->other_axes);
  }
}

// Neither the tiles nor the order of sums depends on the number of threads.
static void sweep_body(const Routine *routine, const Run *run, bool square) {
  const Body *body = routine->body;
  Sweep sweep = {.routine = routine, .run = run, .row_axes = body->row_axes, .other_axes = ~body->row_axes};
  for (int axis = 0; axis <= body->axis_count; axis++) {
    sweep.extents[axis] = axis < body->axis_count ? run_size(run, body->axes[axis].extent) : 1;
    sweep.steps[axis] = 1;
    if (sweep.extents[axis] <= 0) return;
  }
  int64_t height = sweep.extents[routine->down];
  int64_t widest = square ? MAX(TILE_ELEMENTS / height / SQUARE_COLUMNS, 1) * SQUARE_COLUMNS : TILE_ELEMENTS;
  int64_t columns = sweep.steps[routine->across] = MIN(sweep.extents[routine->across], widest);
  int64_t rows = sweep.steps[routine->down] = MIN(height, TILE_ELEMENTS / columns);
  int64_t row_tiles = 1;
  sweep.units = 1;
  for (int axis = 0; axis < body->axis_count; axis++)
    *(body->row_axes >> axis & 1U ? &row_tiles : &sweep.units) *= ceil_div(sweep.extents[axis], sweep.steps[axis]);
  sweep.rows_fit = row_tiles == 1;
  sweep.units_per_task = routine->ordered ? sweep.units : ceil_div(TASK_ELEMENTS, row_tiles * rows * columns);
  pool_run(run->pool, ceil_div(sweep.units, sweep.units_per_task), run_units, &sweep);
}

static void run_wide(const CpuKernel *kernel, const Run *run) { sweep_body(kernel->body, run, false); }
static void run_square(const CpuKernel *kernel, const Run *run) { sweep_body(kernel->body, run, true); }

// The innermost of `axes` that is likely to be at least `length` long, or axis_count if there is none.
static int innermost_axis(const Body *body, unsigned axes, int64_t length) {
  for (int axis = body->axis_count - 1; axis >= 0; axis--) {
    Dim extent = body->axes[axis].extent;
    bool may_grow = length == 2 && !dim_is_const(extent);
    if (axes >> axis & 1U && (may_grow || dim_hint(extent) >= length)) return axis;
  }
  return body->axis_count;
}

static bool is_adjacent_along(Dim index, Dim variable) {
  Dim stride, rest;
  return dim_split_linear(index, variable, &stride, &rest) && dim_is(stride, 1);
}

// The axis along which a load that is strided along `across` has adjacent elements, or axis_count.
static int transposed_axis(const Body *body, int across) {
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *load = body->exprs.items[i];
    if (load->kind != EXPR_LOAD || !dim_uses(load->index, body->axes[across].variable)) continue;
    if (is_adjacent_along(load->index, body->axes[across].variable)) continue;
    for (int axis = body->axis_count - 1; axis >= 0; axis--)
      if (axis != across && is_adjacent_along(load->index, body->axes[axis].variable)) return axis;
  }
  return body->axis_count;
}

typedef struct TileAxes {
  int across, down;
  bool square; // a tile should have several rows even where one could fill it
} TileAxes;

static TileAxes choose_axes(const Body *body, bool ordered) {
  int none = body->axis_count, last = none - 1;
  if (ordered) return (TileAxes){last, last ? last - 1 : none, false};
  int inner = MIN(innermost_axis(body, ~0U, 2), last), long_axis = innermost_axis(body, ~0U, SHORT_AXIS);
  if (long_axis < inner && dim_is_const(body->axes[inner].extent)) return (TileAxes){long_axis, inner, true};
  unsigned others = ~(1U << inner);
  if (body->row_axes && !(body->row_axes >> inner & 1U))
    return (TileAxes){inner, innermost_axis(body, body->row_axes, 2), true};
  int transposed = transposed_axis(body, inner);
  if (transposed != none) return (TileAxes){inner, transposed, true};
  int next_in_row = innermost_axis(body, body->row_axes & others, 2);
  if (next_in_row != none) return (TileAxes){inner, next_in_row, false};
  int next_long = innermost_axis(body, others, SHORT_AXIS);
  return (TileAxes){inner, next_long != none ? next_long : innermost_axis(body, others, 2), false};
}

CpuKernel cpu_compile_map(Arena *arena, const Simd *simd, const Step *step) {
  bool ordered = step->kind == STEP_SCATTER;
  TileAxes axes = choose_axes(&step->body, ordered);
  const Routine *routine = routine_compile(arena, simd, &step->body, axes.across, axes.down, ordered, NULL);
  const char *name = ordered ? "scatter" : step->body.row_axes ? "rows" : "map";
  return (CpuKernel){.step = step,
                     .name = name,
                     .body = routine,
                     .run = axes.square ? run_square : run_wide,
                     .scratch_bytes = evaluator_scratch_bytes(routine)};
}
