// Map, reduction and scatter steps on the CPU: cuts a body's iteration space into tiles and divides them among threads.
#include "device/cpu/evaluator.h"
#include "device/cpu/tiling.h"

typedef struct TileLoop {
  const TileProgram *program;
  const CpuRun *run;
  int64_t extents[MAX_AXES], steps[MAX_AXES];
  unsigned row_axes, other_axes;
  bool rows_fit; // in one tile
  // A work item is one tile of the other axes, with the whole extent of the reduced axes.
  int64_t items, items_per_task;
} TileLoop;

// Moves to the next tile along `axes`, and returns those on which it moved. After the last it is back at the first,
// and returns none.
static unsigned advance(const TileLoop *loop, int64_t *point, unsigned axes) {
  unsigned moved = 0;
  for (int axis = loop->program->body->axis_count - 1; axis >= 0; axis--) {
    if (!(axes >> axis & 1U) || loop->steps[axis] >= loop->extents[axis]) continue;
    moved |= 1U << axis;
    point[axis] += loop->steps[axis];
    if (point[axis] < loop->extents[axis]) return moved;
    point[axis] = 0;
  }
  return 0;
}

static void run_tile(const TileLoop *loop, TileEvaluator *evaluator, const Pass *pass, unsigned moved) {
  int x_axis = loop->program->tiling.x_axis, y_axis = loop->program->tiling.y_axis;
  evaluator->extent.rows = (int)MIN(loop->steps[y_axis], loop->extents[y_axis] - evaluator->point[y_axis]);
  evaluator->extent.columns = (int)MIN(loop->steps[x_axis], loop->extents[x_axis] - evaluator->point[x_axis]);
  evaluator_run(evaluator, pass, moved);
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
    for (unsigned moved = FIRST_TILE; moved; moved = advance(loop, evaluator->point, axes)) {
      run_tile(loop, evaluator, &program->passes.items[i], moved);
      evaluator->starts_rows = false;
    }
  }
}

static void run_items(void *context, int64_t task, int worker) {
  const TileLoop *loop = context;
  TileEvaluator evaluator = evaluator_start(loop->program, loop->run, run_scratch(loop->run, worker));
  evaluator.takes_passes = !loop->rows_fit;
  int64_t first = task * loop->items_per_task, rest = first;
  for (int axis = loop->program->body->axis_count - 1; rest; axis--) {
    if (!(loop->other_axes >> axis & 1U)) continue;
    int64_t tiles = ceil_div(loop->extents[axis], loop->steps[axis]);
    evaluator.point[axis] = rest % tiles * loop->steps[axis];
    rest /= tiles;
  }
  unsigned moved = FIRST_TILE;
  for (int64_t left = MIN(loop->items_per_task, loop->items - first); left > 0; left--) {
    if (loop->rows_fit)
      run_tile(loop, &evaluator, &loop->program->whole, moved);
    else
      run_passes(loop, &evaluator);
    moved = advance(loop, evaluator.point, loop->other_axes);
  }
}

// Neither the tiles nor the order of sums depends on the number of threads.
void cpu_run_tiles(const CpuKernel *kernel, const CpuRun *run) {
  const TileProgram *program = kernel->body;
  const Body *body = program->body;
  TileLoop loop = {.program = program, .run = run, .row_axes = body->row_axes, .other_axes = ~body->row_axes};
  for (int axis = 0; axis <= body->axis_count; axis++) {
    loop.extents[axis] = axis < body->axis_count ? run_size(run, body->axes[axis].extent) : 1;
    loop.steps[axis] = 1;
    if (loop.extents[axis] <= 0) return;
  }
  int64_t height = loop.extents[program->tiling.y_axis];
  int64_t columns = loop.steps[program->tiling.x_axis] =
      tile_columns(program->tiling, loop.extents[program->tiling.x_axis], height, program->most_elements);
  int64_t rows = loop.steps[program->tiling.y_axis] = MIN(height, MIN(program->most_elements / columns, TILE_ELEMENTS));
  int64_t row_tiles = 1;
  loop.items = 1;
  for (int axis = 0; axis < body->axis_count; axis++)
    *(body->row_axes >> axis & 1U ? &row_tiles : &loop.items) *= ceil_div(loop.extents[axis], loop.steps[axis]);
  loop.rows_fit = row_tiles == 1;
  loop.items_per_task =
      kernel->is_serial ? loop.items : cpu_items_per_task(run, loop.items, row_tiles * rows * columns);
  pool_run(run->pool, ceil_div(loop.items, loop.items_per_task), run_items, &loop);
}

// Whether a scatter is sure to write no element twice, because each axis steps over all that the later ones reach.
static bool stores_apart(const Body *body) {
  const Store *store = body->stores.items;
  if (body->stores.count != 1 || store->combine != MAP_NONE || body_reads(body, store->buffer)) return false;
  Dim rest = store->index, reach = dim_const(1), stride;
  for (int axis = body->axis_count - 1; axis >= 0; axis--) {
    if (dim_is(body->axes[axis].extent, 1)) continue;
    if (!dim_split_linear(rest, body->axes[axis].variable, &stride, &rest) || dim_has_index(stride) ||
        !dim_proves_le(reach, stride))
      return false;
    reach = dim_add(reach, dim_mul(stride, dim_plus(body->axes[axis].extent, -1)));
  }
  return !dim_has_index(rest);
}

CpuKernel cpu_compile_map(const Plan *plan, const Simd *simd, const Step *step) {
  CpuKernel pool = cpu_compile_pool(plan->arena, step);
  if (pool.run) return pool;
  bool scatters = step->kind == STEP_SCATTER, is_serial = scatters && !stores_apart(&step->body);
  const Body *body = &step->body;
  int last = body->axis_count - 1;
  Tiling tiling = is_serial ? (Tiling){last, last ? last - 1 : 1, TILE_ELEMENTS} : choose_tiling(plan, simd, &body);
  const TileProgram *program = tile_program_compile(plan->arena, simd, body, tiling, scatters, NULL);
  CpuKernel kernel = {.step = step,
                      .is_serial = is_serial,
                      .name = scatters         ? "scatter"
                              : body->row_axes ? "rows"
                                               : "map",
                      .body = program,
                      .run = cpu_run_tiles,
                      .scratch_bytes = evaluator_scratch_bytes(program)};
  cpu_prefer_copy(plan, &kernel);
  return kernel;
}
