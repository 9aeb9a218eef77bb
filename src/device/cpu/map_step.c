// Map, reduction and scatter steps on the CPU: cuts a body's iteration space into tiles and divides them among threads.
#include "device/cpu/evaluator.h"

enum { SHORT_AXIS = 8, SQUARE_COLUMNS = 64, SMALL_TILE = TILE_ELEMENTS / 8, WORTHWHILE_GROWTH = 4 };

typedef struct TileLoop {
  const TileProgram *program;
  const CpuRun *run;
  int64_t extents[MAX_AXES], steps[MAX_AXES];
  unsigned row_axes, other_axes;
  bool rows_fit; // in one tile
  // A work item is one tile of the other axes, with the whole extent of the reduced axes.
  int64_t items, items_per_task;
} TileLoop;

// Moves to the next tile along `axes`. After the last it returns false, back at the first.
static bool advance(const TileLoop *loop, int64_t *point, unsigned axes) {
  for (int axis = loop->program->body->axis_count - 1; axis >= 0; axis--) {
    if (!(axes >> axis & 1U)) continue;
    point[axis] += loop->steps[axis];
    if (point[axis] < loop->extents[axis]) return true;
    point[axis] = 0;
  }
  return false;
}

static void run_tile(const TileLoop *loop, TileEvaluator *evaluator, const Pass *pass) {
  int x_axis = loop->program->x_axis, y_axis = loop->program->y_axis;
  evaluator->extent.rows = (int)MIN(loop->steps[y_axis], loop->extents[y_axis] - evaluator->point[y_axis]);
  evaluator->extent.columns = (int)MIN(loop->steps[x_axis], loop->extents[x_axis] - evaluator->point[x_axis]);
  evaluator_run(evaluator, pass);
}

static bool stores_once_per_row(const Body *body) {
  for (int i = 0; i < body->stores.count; i++)
    if (!body->stores.items[i].once_per_row) return false;
  return true;
}

static void run_passes(const TileLoop *loop, TileEvaluator *evaluator) {
  const TileProgram *program = loop->program;
  for (int i = 0; i < program->passes.count; i++) {
    evaluator->storing = i == program->passes.count - 1;
    evaluator->starts_rows = true;
    unsigned axes = evaluator->storing && stores_once_per_row(program->body) ? 0 : loop->row_axes;
    do {
      run_tile(loop, evaluator, &program->passes.items[i]);
      evaluator->starts_rows = false;
    } while (advance(loop, evaluator->point, axes));
  }
}

static void run_items(void *context, int64_t task, int worker) {
  const TileLoop *loop = context;
  TileEvaluator evaluator = evaluator_start(loop->program, loop->run, run_scratch(loop->run, worker));
  int64_t first = task * loop->items_per_task, rest = first;
  for (int axis = loop->program->body->axis_count - 1; rest; axis--) {
    if (!(loop->other_axes >> axis & 1U)) continue;
    int64_t tiles = ceil_div(loop->extents[axis], loop->steps[axis]);
    evaluator.point[axis] = rest % tiles * loop->steps[axis];
    rest /= tiles;
  }
  for (int64_t left = MIN(loop->items_per_task, loop->items - first); left > 0; left--) {
    if (loop->rows_fit)
      run_tile(loop, &evaluator, &loop->program->whole);
    else
      run_passes(loop, &evaluator);
    advance(loop, evaluator.point, loop->other_axes);
  }
}

// Neither the tiles nor the order of sums depends on the number of threads.
static void run_tiles(const TileProgram *program, const CpuRun *run, bool square) {
  const Body *body = program->body;
  TileLoop loop = {.program = program, .run = run, .row_axes = body->row_axes, .other_axes = ~body->row_axes};
  for (int axis = 0; axis <= body->axis_count; axis++) {
    loop.extents[axis] = axis < body->axis_count ? run_size(run, body->axes[axis].extent) : 1;
    loop.steps[axis] = 1;
    if (loop.extents[axis] <= 0) return;
  }
  int64_t height = loop.extents[program->y_axis];
  int64_t widest = square ? MAX(TILE_ELEMENTS / height / SQUARE_COLUMNS, 1) * SQUARE_COLUMNS : TILE_ELEMENTS;
  int64_t columns = loop.steps[program->x_axis] = MIN(loop.extents[program->x_axis], widest);
  int64_t rows = loop.steps[program->y_axis] = MIN(height, TILE_ELEMENTS / columns);
  int64_t row_tiles = 1;
  loop.items = 1;
  for (int axis = 0; axis < body->axis_count; axis++)
    *(body->row_axes >> axis & 1U ? &row_tiles : &loop.items) *= ceil_div(loop.extents[axis], loop.steps[axis]);
  loop.rows_fit = row_tiles == 1;
  loop.items_per_task = program->ordered ? loop.items : ceil_div(TASK_ELEMENTS, row_tiles * rows * columns);
  pool_run(run->pool, ceil_div(loop.items, loop.items_per_task), run_items, &loop);
}

static void run_wide(const CpuKernel *kernel, const CpuRun *run) { run_tiles(kernel->body, run, false); }
static void run_square(const CpuKernel *kernel, const CpuRun *run) { run_tiles(kernel->body, run, true); }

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

// The axis along which a load that is strided along `x_axis` has adjacent elements, or axis_count.
static int transposed_axis(const Body *body, int x_axis) {
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *load = body->exprs.items[i];
    if (load->kind != EXPR_LOAD || !dim_uses(load->index, body->axes[x_axis].variable)) continue;
    if (is_adjacent_along(load->index, body->axes[x_axis].variable)) continue;
    for (int axis = body->axis_count - 1; axis >= 0; axis--)
      if (axis != x_axis && is_adjacent_along(load->index, body->axes[axis].variable)) return axis;
  }
  return body->axis_count;
}

typedef struct TileAxes {
  int x_axis, y_axis;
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

static int64_t likely_extent(const Body *body, int axis) {
  return axis < body->axis_count ? MIN(dim_hint(body->axes[axis].extent), TILE_ELEMENTS) : 1;
}

// A tile that lies along a short window, as of a pool, has too few elements to pay for interpreting its instructions.
// It then lies across the results instead, and the window is walked one tap at a time.
static TileAxes avoid_small_tiles(const Body *body, TileAxes axes) {
  int64_t elements = likely_extent(body, axes.x_axis) * likely_extent(body, axes.y_axis);
  bool is_in_window = body->row_axes & (1U << axes.x_axis | 1U << axes.y_axis);
  int none = body->axis_count, x_axis = innermost_axis(body, ~body->row_axes, SHORT_AXIS), y_axis = none;
  if (!is_in_window || x_axis == none || (x_axis != axes.x_axis && elements >= SMALL_TILE)) return axes;
  for (int axis = 0; axis < none; axis++) {
    bool is_reduced = body->row_axes >> axis & 1U;
    // A size that changes from run to run may be far larger than it is now.
    if (is_reduced && !dim_is_const(body->axes[axis].extent)) return axes;
    if (!is_reduced && axis != x_axis && likely_extent(body, axis) > likely_extent(body, y_axis)) y_axis = axis;
  }
  int64_t across = MIN(likely_extent(body, x_axis) * likely_extent(body, y_axis), TILE_ELEMENTS);
  return across >= WORTHWHILE_GROWTH * elements ? (TileAxes){x_axis, y_axis, false} : axes;
}

CpuKernel cpu_compile_map(Arena *arena, const Simd *simd, const Step *step) {
  bool ordered = step->kind == STEP_SCATTER;
  TileAxes axes = avoid_small_tiles(&step->body, choose_axes(&step->body, ordered));
  const TileProgram *program = tile_program_compile(arena, simd, &step->body, axes.x_axis, axes.y_axis, ordered, NULL);
  const char *name = ordered ? "scatter" : step->body.row_axes ? "rows" : "map";
  return (CpuKernel){.step = step,
                     .name = name,
                     .body = program,
                     .run = axes.square ? run_square : run_wide,
                     .scratch_bytes = evaluator_scratch_bytes(program)};
}
