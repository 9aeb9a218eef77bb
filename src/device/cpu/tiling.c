// Prices every pair of axes and a few tile shapes by a rough model of the evaluator, in cycles, and takes the cheapest.
// What does not vary along a tile's axis is computed once for all of it, and only adjacent elements move as vectors.
#include "device/cpu/tiling.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "device/cpu/strided.h"

enum { BODY_AXES = 2 * MAX_RANK, LINE_BYTES = 64, LIKELY_OPEN_SIZE = 16 };

static const double CLEARLY_LESS = 0.92;
static const double INSTRUCTION = 25, ROW = 4, SHORT_ROW = 10, COPIED_ROW = 25, DISTANT_ROW = 14, ROW_FOLD = 25,
                    DISTANT_ELEMENT = 2, BORDER = 150, TILE = 100;

// How an index moves along each axis.
typedef struct IndexShape {
  int64_t strides[BODY_AXES + 1];
  unsigned tabled[BODY_AXES + 1]; // the axes of the terms that are not linear in this one
  unsigned axes;
} IndexShape;

typedef enum WorkKind { WORK_VECTOR, WORK_SCALAR, WORK_ACCESS, WORK_REDUCE, WORK_BORDER } WorkKind;

typedef struct TileWork {
  WorkKind kind;
  unsigned axes; // along which it varies
  double cycles; // for each vector or element
  int size;      // of an access: the bytes in an element
  const IndexShape *index;
  unsigned operand_axes[3]; // of a map
  bool is_store;
  const Buffer *buffer;
  bool is_cached;  // an earlier tap of its window has read the same lines
  bool is_carried; // of a reduction: its totals go from tile to tile in float64
} TileWork;

typedef struct TileModel {
  Arena *arena;
  const Body *body;
  const Simd *simd;
  int lanes;
  Table atom_axes;
  LIST(TileWork) work;
  int64_t extents[BODY_AXES + 1];
  bool revisits_rows; // it stores each element of a row that it has reduced
  Tiling best;
  double least; // its cycles
} TileModel;

static void add_work(TileModel *model, TileWork work) { LIST_PUSH(model->arena, &model->work, work); }

static void note_atom(TileModel *model, const DimAtom *atom, unsigned axes) {
  table_put(model->arena, &model->atom_axes, &atom->id, sizeof atom->id, arena_copy(model->arena, &axes, sizeof axes));
}

static const IndexShape *index_shape(TileModel *model, Dim dim);

static unsigned axes_of_atom(TileModel *model, const DimAtom *atom) {
  if (!atom->has_index) return 0;
  const unsigned *known = table_get(&model->atom_axes, &atom->id, sizeof atom->id);
  if (known) return *known;
  unsigned axes = atom->kind == ATOM_INDEX ? 0 : index_shape(model, atom->a)->axes | index_shape(model, atom->b)->axes;
  add_work(model, (TileWork){WORK_SCALAR, axes, .cycles = 5});
  note_atom(model, atom, axes);
  return axes;
}

int axis_of_atom(const Body *body, const DimAtom *atom) {
  int axis = 0;
  while (axis < body->axis_count && dim_as_atom(body->axes[axis].variable) != atom) axis++;
  return axis;
}

static const IndexShape *index_shape(TileModel *model, Dim dim) {
  IndexShape *shape = NEW(model->arena, IndexShape, 1);
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    const DimProduct *product = dim.sum->terms[i].product;
    double stride = (double)dim.sum->terms[i].factor;
    unsigned axes = 0;
    int variables = 0, axis = 0;
    for (int j = 0; j < product->count; j++) {
      const DimAtom *atom = product->atoms[j];
      axes |= axes_of_atom(model, atom);
      variables += atom->has_index;
      if (atom->has_index)
        axis = axis_of_atom(model->body, atom);
      else
        stride *= (double)MAX(atom->hint, 2);
    }
    shape->axes |= axes;
    if (variables == 1 && axis < model->body->axis_count) {
      shape->strides[axis] += (int64_t)MAX(MIN(stride, 1e12), -1e12);
    } else if (axes) {
      for (axis = 0; axis < BODY_AXES; axis++) shape->tabled[axis] |= axes >> axis & 1U ? axes : 0;
      add_work(model, (TileWork){WORK_SCALAR, axes, .cycles = 1.5});
    }
  }
  return shape;
}

static unsigned add_access(TileModel *model, const Buffer *buffer, Dim index, bool is_store) {
  const IndexShape *shape = index_shape(model, index);
  bool is_cached = false;
  for (int i = 0; i < model->work.count; i++) {
    const TileWork *work = &model->work.items[i];
    is_cached |= work->buffer == buffer && !memcmp(work->index, shape, offsetof(IndexShape, tabled));
  }
  add_work(model, (TileWork){WORK_ACCESS, shape->axes, 0, dtype_size(buffer->type), shape, .is_store = is_store,
                             .buffer = buffer, .is_cached = is_cached});
  return shape->axes;
}

// `axes` are those of its operands and its mask. Returns its own.
static unsigned add_expr(TileModel *model, const Expr *expr, unsigned axes) {
  switch (expr->kind) {
  case EXPR_LOAD: return axes | add_access(model, expr->buffer, expr->index, false);
  case EXPR_REDUCE:
    add_work(model, (TileWork){WORK_REDUCE, axes | model->body->row_axes, .cycles = 1.5,
                               .is_carried = expr->op == MAP_ADD && held_type(expr->type) == DT_F32 &&
                                             !has_few_terms(model->body)});
    return axes & ~model->body->row_axes;
  case EXPR_INDEX:
  case EXPR_IN_RANGE:
  case EXPR_BIND:
    if (expr->kind != EXPR_BIND) axes = index_shape(model, expr->index)->axes;
    if (expr->kind == EXPR_IN_RANGE) add_work(model, (TileWork){WORK_BORDER, axes, .cycles = BORDER});
    if (expr->kind == EXPR_BIND && dim_as_atom(expr->index)) note_atom(model, dim_as_atom(expr->index), axes);
    add_work(model, (TileWork){WORK_SCALAR, axes, .cycles = expr->kind == EXPR_BIND ? 2 : 0.4});
    return axes;
  case EXPR_MAP: {
    bool is_slow = expr->op >= MAP_EXP && expr->op <= MAP_SIGMOID;
    add_work(model, (TileWork){WORK_VECTOR, axes,
                               .cycles = is_slow                       ? 10
                                         : dtype_size(expr->type) == 8 ? 3
                                                                       : 1.3,
                               .size = dtype_size(expr->operands[0]->type)});
    return axes;
  }
  default: return 0;
  }
}

static void describe_body(TileModel *model) {
  const Body *body = model->body;
  bool gathers = false;
  for (int i = 0; i < body->exprs.count; i++) gathers |= body->exprs.items[i]->kind == EXPR_BIND;
  for (int axis = 0; axis <= body->axis_count; axis++) {
    Dim extent = axis < body->axis_count ? body->axes[axis].extent : dim_const(1);
    // An open size may be far larger than it is now. The first one is most likely a batch, which often stays 1.
    bool is_batch = axis == 0 && body->axis_count > 1 && !(body->row_axes & 1U);
    // The size of a gathered window, or of what is picked along a middle axis, comes from data and may stay small.
    bool is_picked = gathers && (body->row_axes >> axis & 1U || (axis > 0 && axis < body->axis_count - 1));
    model->extents[axis] = MAX(dim_hint(extent), dim_is_const(extent)    ? 1
                                                 : is_batch || is_picked ? 2
                                                                         : LIKELY_OPEN_SIZE);
    if (axis < body->axis_count && dim_as_atom(body->axes[axis].variable))
      note_atom(model, dim_as_atom(body->axes[axis].variable), 1U << axis);
  }
  unsigned *axes = NEW(model->arena, unsigned, body->exprs.count);
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    unsigned used = expr->mask ? axes[expr->mask->id] : 0;
    for (int j = 0; j < COUNT_OF(expr->operands); j++) used |= expr->operands[j] ? axes[expr->operands[j]->id] : 0;
    axes[i] = add_expr(model, expr, used);
    for (int j = 0; expr->kind == EXPR_MAP && j < COUNT_OF(expr->operands) && expr->operands[j]; j++)
      model->work.items[model->work.count - 1].operand_axes[j] = axes[expr->operands[j]->id];
  }
  for (int i = 0; i < body->stores.count; i++)
    model->revisits_rows |=
        add_access(model, body->stores.items[i].buffer, body->stores.items[i].index, true) & body->row_axes;
}

typedef struct TileSize {
  double rows, columns;
} TileSize;

static double vector_cycles(const TileModel *model, TileSize size, double cycles) {
  if (size.columns == 1) size = (TileSize){1, size.rows};
  return size.rows * ((size.columns < model->lanes ? SHORT_ROW : ROW) + ceil(size.columns / model->lanes) * cycles);
}

static double access_cycles(const TileModel *model, const TileWork *access, Tiling tiling, TileSize size) {
  const IndexShape *index = access->index;
  int x = size.columns > 1 ? tiling.x_axis : tiling.y_axis, y = size.columns > 1 ? tiling.y_axis : BODY_AXES;
  if (size.columns == 1) size = (TileSize){1, size.rows};
  double elements = size.rows * size.columns;
  int64_t across = index->strides[x], down = index->strides[y];
  bool is_near_across = across && llabs(across) * access->size < LINE_BYTES;
  bool is_near_down = down && llabs(down) * access->size < LINE_BYTES;
  double row = size.rows > 1 && !access->is_cached && !is_near_down && (double)llabs(down) > 2 * size.columns
                   ? DISTANT_ROW
                   : ROW;
  if (index->tabled[x]) {
    bool is_by_element = index->tabled[x] >> y & 1U && size.rows > 1;
    return size.rows * row + elements * (is_by_element ? 2.5 : across == 1 ? 0.8 : 1.5);
  }
  if (across == 1 && (double)down == size.columns && !index->tabled[y]) return elements / model->lanes;
  if (across == 1 && size.columns * access->size <= 16) return size.rows * (row > ROW ? row : 1.5);
  if (across == 1) return size.rows * row + elements / model->lanes;
  if (access->is_store && down == 1 && (double)across == size.rows && across <= MOST_PLANES && !index->tabled[y] &&
      size.columns >= model->lanes && access->size <= 4)
    return elements * 0.25;
  if (across >= 2 && across <= MOST_PLANES && !access->is_store && access->size <= 4 && size.columns >= model->lanes)
    return size.rows * row + elements * 0.4;
  double side = MIN(MIN(size.rows, size.columns), model->lanes);
  if (down == 1 && !index->tabled[y] && side >= narrowest_transpose(model->simd, MIN(access->size, 4)))
    return elements * (access->size <= 4 ? 0.6 * sqrt(model->lanes / side) : 1.2) +
           (is_near_across ? 0 : size.columns * DISTANT_ROW);
  double distant = is_near_across ? 0 : is_near_down ? size.columns * DISTANT_ROW : elements * DISTANT_ELEMENT;
  return size.rows * row + elements * 1.2 + distant;
}

// Whether the rows of a map follow one another without gaps, so that its kernel takes them as few long ones.
static bool joins_rows(const TileModel *model, const TileWork *map, Tiling tiling, TileSize size) {
  unsigned x = 1U << tiling.x_axis, y = 1U << tiling.y_axis;
  for (int i = 0; i < COUNT_OF(map->operand_axes); i++) {
    unsigned axes = map->operand_axes[i] & (x | y);
    if (axes == y || (axes == x && size.rows < FEWEST_JOINED_ROWS)) return false;
  }
  for (const TileWork *work = model->work.items; work < model->work.items + model->work.count; work++)
    if (work->kind == WORK_ACCESS && work->axes & y && work->index->strides[tiling.x_axis] == 1 &&
        (double)work->index->strides[tiling.y_axis] != size.columns)
      return false;
  return true;
}

static double reduce_cycles(const TileModel *model, const TileWork *reduce, Tiling tiling, TileSize size) {
  unsigned row_axes = model->body->row_axes;
  if (row_axes >> tiling.x_axis & 1U) return size.rows * (ROW_FOLD + size.columns / model->lanes) + INSTRUCTION;
  bool carries_each = reduce->is_carried && !(row_axes >> tiling.y_axis & 1U);
  bool is_joined =
      row_axes >> tiling.y_axis & 1U && size.columns < model->lanes && joins_rows(model, reduce, tiling, size);
  double cycles = vector_cycles(model, is_joined ? (TileSize){1, size.rows * size.columns} : size,
                                reduce->cycles * (carries_each ? 4 : 1));
  return row_axes >> tiling.y_axis & 1U ? cycles + INSTRUCTION * log2(size.rows) + size.columns / 2 : cycles;
}

// How often an instruction runs: once for each tile, but for the innermost loops on which it does not depend.
static double repetitions(const TileModel *model, const double *tiles, unsigned axes) {
  unsigned row_axes = model->body->row_axes;
  double all = 1, count = 1;
  bool has_passes = false;
  for (int axis = 0; axis < model->body->axis_count; axis++) has_passes |= row_axes >> axis & 1U && tiles[axis] > 1;
  for (unsigned is_row = 0; is_row < 2; is_row++) {
    if (has_passes) count = all;
    for (int axis = 0; axis < model->body->axis_count; axis++) {
      if ((row_axes >> axis & 1U) != is_row) continue;
      all *= tiles[axis];
      if (axes >> axis & 1U && tiles[axis] > 1) count = all;
    }
  }
  return count;
}

static double tiling_cycles(const TileModel *model, Tiling tiling) {
  int64_t columns = tile_columns(tiling, model->extents[tiling.x_axis], model->extents[tiling.y_axis], TILE_ELEMENTS);
  int64_t rows = MIN(model->extents[tiling.y_axis], TILE_ELEMENTS / columns);
  double cycles = 0, tiles[BODY_AXES];
  bool rows_fit = true;
  for (int axis = 0; axis < model->body->axis_count; axis++) {
    int64_t step = axis == tiling.x_axis ? columns : axis == tiling.y_axis ? rows : 1;
    tiles[axis] = (double)model->extents[axis] / (double)step;
    rows_fit &= !(model->body->row_axes >> axis & 1U) || step == model->extents[axis];
  }
  cycles += TILE * repetitions(model, tiles, ~0U);
  for (const TileWork *work = model->work.items; work < model->work.items + model->work.count; work++) {
    TileSize size = {work->axes >> tiling.y_axis & 1U ? (double)rows : 1,
                     work->axes >> tiling.x_axis & 1U ? (double)columns : 1};
    if (work->kind == WORK_BORDER) { // it cuts the tiles at one end of its axis
      int axis = size.rows > 1 ? tiling.y_axis : tiling.x_axis;
      if (size.rows * size.columns > 1) cycles += work->cycles * repetitions(model, tiles, ~0U) / tiles[axis];
      continue;
    }
    if (work->kind == WORK_VECTOR && size.columns < model->lanes && joins_rows(model, work, tiling, size))
      size = (TileSize){1, size.rows * size.columns};
    // Only words can be loaded in part.
    if (work->kind == WORK_VECTOR && work->size != 4 && size.columns > 1 &&
        size.columns < model->lanes / 2.0 * (1 + (work->size < 4)))
      cycles += size.rows * (work->size < 4 ? COPIED_ROW : size.columns) * repetitions(model, tiles, work->axes);
    double own = work->kind == WORK_VECTOR   ? vector_cycles(model, size, work->cycles)
                 : work->kind == WORK_SCALAR ? size.rows * size.columns * work->cycles
                 : work->kind == WORK_ACCESS ? access_cycles(model, work, tiling, size)
                                             : reduce_cycles(model, work, tiling, size);
    cycles += (INSTRUCTION + own) * repetitions(model, tiles, work->axes);
  }
  return model->revisits_rows && !rows_fit ? cycles * 1.7 : cycles;
}

static void try_all_tilings(Arena *scratch, void *context) {
  TileModel *model = context;
  model->arena = scratch;
  describe_body(model);
  int count = model->body->axis_count;
  // Inner axes come first, and a later choice must be clearly better: the loops then walk the result in order.
  for (int x = count - 1; x >= 0; x--) {
    for (int y = MAX(count - 1, 1); y >= 0; y--) {
      // The second width lets a tile span a short axis, in whole vectors.
      int spanning = (int)MAX(TILE_ELEMENTS / model->extents[y] / 16, 1) * 16;
      int widths[] = {TILE_ELEMENTS, spanning > 64 ? spanning : 256, 256, 64, 16};
      for (int i = 0; i < COUNT_OF(widths) && x != y; i++) {
        if (i && widths[i] == widths[i - 1]) continue;
        Tiling tiling = {x, y, widths[i]};
        double cycles = tiling_cycles(model, tiling);
        if (cycles < CLEARLY_LESS * model->least) model->least = cycles, model->best = tiling;
      }
    }
  }
}

typedef struct AxisSplit {
  int axis;
  Dim factor;
} AxisSplit;

static bool find_split(const Body *body, Dim dim, AxisSplit *split) {
  for (int i = 0; dim_has_index(dim) && i < dim.sum->count; i++) {
    const DimProduct *product = dim.sum->terms[i].product;
    for (int j = 0; j < product->count; j++) {
      const DimAtom *atom = product->atoms[j];
      if (!atom->has_index || atom->kind == ATOM_INDEX) continue;
      // Adding a constant moves the quotient's steps, but they still come at the same place in each period.
      const DimAtom *variable = dim_as_atom((Dim){.sum = atom->a.sum});
      *split = (AxisSplit){variable ? axis_of_atom(body, variable) : body->axis_count, atom->b};
      if (atom->kind == ATOM_DIV && split->axis < body->axis_count && !dim_has_index(atom->b)) {
        Dim extent = body->axes[split->axis].extent, periods = dim_div(extent, atom->b);
        if (!dim_is(periods, 1) && dim_same(dim_mul(periods, atom->b), extent)) return true;
      }
      if (find_split(body, atom->a, split) || find_split(body, atom->b, split)) return true;
    }
  }
  return false;
}

static bool find_any_split(const Body *body, AxisSplit *split) {
  for (int i = 0; i < body->exprs.count; i++)
    if (find_split(body, body->exprs.items[i]->index, split)) return true;
  for (int i = 0; i < body->stores.count; i++)
    if (find_split(body, body->stores.items[i].index, split)) return true;
  return false;
}

// Gives a copy of a body expressions and stores of its own, with variables replaced.
static void substitute(Arena *arena, Body *body, int count, const Dim *from, const Dim *to) {
  Expr *const *old = body->exprs.items;
  body->exprs.items = NEW(arena, Expr *, body->exprs.count);
  for (int i = 0; i < body->exprs.count; i++) {
    Expr *expr = body->exprs.items[i] = arena_copy(arena, old[i], sizeof(Expr));
    expr->index = dim_substitute(expr->index, count, from, to);
    for (int j = 0; j < COUNT_OF(expr->operands); j++)
      if (expr->operands[j]) expr->operands[j] = body->exprs.items[expr->operands[j]->id];
    if (expr->mask) expr->mask = body->exprs.items[expr->mask->id];
  }
  body->stores.items = arena_copy(arena, body->stores.items, (size_t)body->stores.count * sizeof(Store));
  for (Store *store = body->stores.items; store < body->stores.items + body->stores.count; store++) {
    store->index = dim_substitute(store->index, count, from, to);
    store->value = body->exprs.items[store->value->id];
  }
}

static const Body *with_split_axis(const Plan *plan, const Body *old, AxisSplit split) {
  Body *body = arena_copy(plan->arena, old, sizeof *old);
  Dim periods = dim_div(old->axes[split.axis].extent, split.factor), from = old->axes[split.axis].variable;
  for (int axis = body->axis_count++; axis > split.axis; axis--) body->axes[axis] = body->axes[axis - 1];
  Axis outer = body->axes[split.axis] = (Axis){dim_index(plan->dims, periods), periods};
  Axis inner = body->axes[split.axis + 1] = (Axis){dim_index(plan->dims, split.factor), split.factor};
  body->row_axes = (old->row_axes & ((2U << split.axis) - 1)) | (old->row_axes >> split.axis << (split.axis + 1));
  Dim to = dim_add(dim_mul(outer.variable, split.factor), inner.variable);
  substitute(plan->arena, body, 1, &from, &to);
  return body;
}

const Body *with_divided_axes_split(const Plan *plan, const Body *body) {
  enum { MOST_SPLITS = 4 };
  AxisSplit split;
  for (int i = 0; i < MOST_SPLITS && body->axis_count < BODY_AXES && find_any_split(body, &split); i++)
    body = with_split_axis(plan, body, split);
  return body;
}

// Joins a short axis to the one before it, as a group's channels to the groups, or gives NULL. Neither is reduced.
static const Body *with_short_axis_joined(const Plan *plan, const Body *old, int axis, int limit) {
  int place = axis - 1;
  while (place >= 0 && old->row_axes >> place & 1U) place--;
  Axis inner = old->axes[axis];
  if (place < 0 || old->row_axes >> axis & 1U || !dim_is_const(inner.extent) || inner.extent.constant >= limit)
    return NULL;
  Body *body = arena_copy(plan->arena, old, sizeof *old);
  Dim extent = dim_mul(old->axes[place].extent, inner.extent), joined = dim_index(plan->dims, extent);
  body->axes[axis] = (Axis){joined, extent};
  body->axis_count--;
  for (int i = place; i < body->axis_count; i++) body->axes[i] = body->axes[i + 1];
  unsigned kept = (1U << place) - 1;
  body->row_axes = (old->row_axes & kept) | (old->row_axes >> 1 & ~kept);
  Dim from[] = {old->axes[place].variable, inner.variable};
  substitute(plan->arena, body, 2, from, (Dim[]){dim_div(joined, inner.extent), dim_mod(joined, inner.extent)});
  return body;
}

static void try_form(const Simd *simd, const Body *body, TileModel *best) {
  if (!body) return;
  TileModel model = {.body = body, .simd = simd, .lanes = simd->lanes, .least = best->least};
  with_scratch_arena(try_all_tilings, &model);
  if (model.least < best->least) *best = model;
}

Tiling choose_tiling(const Plan *plan, const Simd *simd, const Body **body) {
  enum { WORTH_JOINING = 1 << 14, SHORT_SIDE = 128 }; // cycles, and elements
  const Body *given = *body, *split = with_divided_axes_split(plan, given);
  TileModel best = {.body = given, .best = {0, 1, TILE_ELEMENTS}, .least = INFINITY};
  try_form(simd, given, &best);
  try_form(simd, split == given ? NULL : split, &best);
  for (int axis = given->axis_count - 1; axis > 0 && best.least > WORTH_JOINING; axis--)
    try_form(simd, with_short_axis_joined(plan, given, axis, simd->lanes), &best);
  // Splitting may have left small tiles, beside an axis that continues one of theirs.
  for (int axis = split->axis_count - 1; axis > 0 && split != given && best.least > WORTH_JOINING; axis--)
    try_form(simd, with_short_axis_joined(plan, split, axis, SHORT_SIDE), &best);
  *body = best.body;
  return best.best;
}
