// Multi-output fusion. Vertical fusion gives each step one result. Here a map (the guest) that reads a stored result
// element for element is merged into the step that stores it (the host), which then stores both results. That saves a
// launch and a round trip through memory.
#include "plan/planner.h"

enum {
  MAX_EXPRS = 200,
  MAX_EPILOGUE_EXPRS = 48,
  LIGHT_EXPRS = 8,
  MAX_HELD_ROW = 16384,
  FEW_POINTS = 1 << 20,
  LEAST_RUN = 16, // of adjacent elements in a row. Shorter runs store parts of memory sectors, which is slow
  MAX_EXPRS_BEFORE_ROWS = 24, // a long row computes them again in each pass
  WIDTH = 8,
  MAX_GEMV_ROWS = 16,
  MAX_SIBLING_DISTANCE = 8
};

typedef struct Joiner {
  Planner *planner;
  int *uses; // by buffer: the number of loads and stores
} Joiner;

// A guest's body in terms of the host's axes.
typedef struct Guest {
  const Body *body;
  Dim from[2 * MAX_RANK], to[2 * MAX_RANK];
  bool is_once_per_row;
  int block_columns; // where its rows become the blocks of an epilogue
  Expr *crop;        // where the guest has a point, or NULL; its id is -1 until it is in the host's body
} Guest;

static Dim translated(const Guest *guest, Dim index) {
  return dim_substitute(index, guest->body->axis_count, guest->from, guest->to);
}

Dim body_point_count(const Body *body, unsigned axes) {
  Dim count = dim_const(1);
  for (int axis = 0; axis < body->axis_count; axis++)
    if (axes >> axis & 1U) count = dim_mul(count, body->axes[axis].extent);
  return count;
}

static const Store *store_to(const Body *body, const Buffer *buffer) {
  for (int i = 0; i < body->stores.count; i++)
    if (body->stores.items[i].buffer == buffer) return &body->stores.items[i];
  return NULL;
}

// A host that pairs columns stores several times to one buffer. Without a store at this index, it is the first.
static const Store *store_at(const Body *body, const Buffer *buffer, Dim index) {
  for (int i = 0; i < body->stores.count; i++)
    if (body->stores.items[i].buffer == buffer && dim_same(body->stores.items[i].index, index))
      return &body->stores.items[i];
  return store_to(body, buffer);
}

// If the host's last axis is a row that the guest walks as two axes, as the second stages of a mean and a variance may,
// rewrites the host on those.
static void split_row_like(Body *host, const Body *guest) {
  int last = host->axis_count - 1;
  if (guest->axis_count != last + 2 || host->row_axes != 1U << last || guest->row_axes != 3U << last ||
      !dim_same(body_point_count(guest, guest->row_axes), host->axes[last].extent))
    return;
  for (int axis = 0; axis < last; axis++)
    if (!dim_same(guest->axes[axis].extent, host->axes[axis].extent)) return;
  body_split_axis(host, last, guest->axes[last], guest->axes[last + 1]);
  host->row_axes = guest->row_axes;
}

static bool share_axes(const Body *host, Guest *guest) {
  const Body *body = guest->body;
  if (body->axis_count != host->axis_count || body->row_axes != host->row_axes) return false;
  for (int axis = 0; axis < body->axis_count; axis++) {
    if (!dim_same(body->axes[axis].extent, host->axes[axis].extent)) return false;
    guest->to[axis] = host->axes[axis].variable;
  }
  return true;
}

// Whether it has no masks, and no indices from data.
bool body_is_unconditional(const Body *body) {
  for (int i = 0; i < body->exprs.count; i++)
    if (body->exprs.items[i]->mask || body->exprs.items[i]->kind == EXPR_BIND) return false;
  return true;
}

// Inverts the guest's load index, to find the guest's point that reads what the host stores. accesses_suit verifies the
// result. It is then one to one, since the host stores no element twice and both have the same number of points.
static bool invert_load(const Body *host, const Store *store, Dim load, Guest *guest) {
  const Body *body = guest->body;
  Dim strides[2 * MAX_RANK], start = load;
  Dim stored = store->mask ? store->kept_points : body_point_count(host, store->once_per_row ? ~host->row_axes : ~0U);
  if (!dim_same(body_point_count(body, ~0U), stored)) return false;
  for (int axis = 0; axis < body->axis_count; axis++) {
    if (!dim_split_linear(start, guest->from[axis], &strides[axis], &start)) return false;
    if (dim_has_index(strides[axis]) || (dim_low(strides[axis]) < 1 && !dim_is(body->axes[axis].extent, 1)))
      return false;
  }
  Dim position = dim_sub(store->index, start);
  // The index of a cropped store is in range only where the mask holds, which bounds do not show. It is in range there
  // if the store fills the whole buffer.
  if (store->mask ? !dim_is(start, 0) || !dim_same(stored, store->buffer->count) || !body_is_unconditional(body)
                  : dim_has_index(start) || dim_low(position) < 0)
    return false;
  for (int axis = 0; axis < body->axis_count; axis++) {
    Dim extent = body->axes[axis].extent;
    guest->to[axis] = dim_is(extent, 1) ? dim_const(0) : dim_div(position, strides[axis]);
    if (!store->mask || !dim_same(dim_mul(strides[axis], extent), stored))
      guest->to[axis] = dim_mod(guest->to[axis], extent);
  }
  guest->crop = store->mask;
  guest->is_once_per_row = store->once_per_row;
  return true;
}

// The same for a guest that reads a range of a GEMM's columns, such as the epilogue of one of several merged siblings.
// The host then runs it under a mask.
static bool invert_column_range(Planner *planner, const Body *host, const Store *store, Dim load, Guest *guest) {
  const Body *body = guest->body;
  Axis columns = host->axes[host->axis_count - 1];
  Dim strides[2 * MAX_RANK], start = load, length = dim_const(1), row, unit;
  if (store->mask || !body_is_unconditional(body) || !dim_is_const(columns.extent) ||
      !dim_same(body_point_count(host, ~0U), store->buffer->count))
    return false;
  if (!dim_split_linear(store->index, columns.variable, &unit, &row) || !dim_is(unit, 1) ||
      !dim_proves_multiple(row, columns.extent.constant))
    return false;
  unsigned column_axes = 0;
  for (int axis = 0; axis < body->axis_count; axis++) {
    if (!dim_split_linear(start, guest->from[axis], &strides[axis], &start)) return false;
    if (dim_has_index(strides[axis]) || dim_low(strides[axis]) < 1) return false;
    if (dim_proves_multiple(strides[axis], columns.extent.constant)) continue;
    column_axes |= 1U << axis;
    length = dim_mul(length, body->axes[axis].extent);
  }
  if (dim_has_index(start) || dim_low(start) < 0 || !dim_proves_le(dim_add(start, length), columns.extent))
    return false;
  if (!dim_proves_multiple(start, WIDTH) || !dim_proves_multiple(length, WIDTH) ||
      !dim_same(dim_mul(body_point_count(body, ~column_axes), columns.extent), store->buffer->count))
    return false;
  Dim column = dim_sub(columns.variable, start);
  for (int axis = 0; axis < body->axis_count; axis++) {
    bool is_column = column_axes >> axis & 1U;
    guest->to[axis] = dim_div(is_column ? column : row, strides[axis]);
    if (!dim_same(dim_mul(strides[axis], body->axes[axis].extent), is_column ? length : store->buffer->count))
      guest->to[axis] = dim_mod(guest->to[axis], body->axes[axis].extent);
  }
  Expr range = {.id = -1, .kind = EXPR_IN_RANGE, .type = DT_BOOL, .index = column, .limit = length};
  guest->crop = arena_copy(planner->plan->arena, &range, sizeof range);
  return true;
}

// Whether the load reads each element of its buffer at exactly one point.
static bool is_dense_walk(const Body *body, const Expr *load) {
  Dim strides[2 * MAX_RANK], rest = load->index, covered = dim_const(1);
  for (int axis = 0; axis < body->axis_count; axis++)
    if (!dim_split_linear(rest, body->axes[axis].variable, &strides[axis], &rest)) return false;
  for (unsigned left = (1U << body->axis_count) - 1; left;) {
    int axis = body->axis_count - 1;
    while (axis >= 0 && !(left >> axis & 1U && dim_same(strides[axis], covered))) axis--;
    if (axis < 0) return false;
    covered = dim_mul(covered, body->axes[axis].extent);
    left &= ~(1U << axis);
  }
  return dim_is(rest, 0) && dim_same(covered, load->buffer->count);
}

// The same for a guest that applies the host's statistics to the data behind them, as a group norm does. Short rows are
// still in the host's registers.
static bool invert_shared_load(const Body *host, Guest *guest) {
  const Body *body = guest->body;
  int last = host->axis_count - 1;
  if (!(host->row_axes >> last & 1U) || dim_hint(body_point_count(host, host->row_axes)) > MAX_HELD_ROW) return false;
  if (dim_hint(host->axes[last].extent) < LEAST_RUN && dim_hint(body_point_count(host, ~0U)) > FEW_POINTS) return false;
  for (int i = 0; i < host->exprs.count; i++) {
    const Expr *own = host->exprs.items[i];
    if (own->kind != EXPR_LOAD || own->mask || !is_dense_walk(host, own)) continue;
    for (int j = 0; j < body->exprs.count; j++) {
      const Expr *load = body->exprs.items[j];
      if (load->kind == EXPR_LOAD && load->buffer == own->buffer && !load->mask)
        return invert_load(host, &(Store){.buffer = own->buffer, .index = own->index}, load->index, guest) &&
               dim_same(translated(guest, load->index), own->index);
    }
  }
  return false;
}

static bool step_pairs_columns(const Step *step) { return step->kind != STEP_MAP && step->gemm.paired_columns; }

// Tensor cores give a warp whole blocks, but a GEMV does not.
bool step_can_reduce_blocks(const Plan *plan, const Step *step) {
  const Body *body = &step->body;
  if (step->kind != STEP_MATMUL && step->kind != STEP_CONV) return false;
  DType type = step->gemm.b.buffer->type;
  return target_has_half_fragments(&plan->target, type) && !step->gemm.paired_columns &&
         !step->gemm.image.block_channels && body_is_unconditional(body) &&
         dim_proves_multiple(body->axes[2].extent, WIDTH) && dim_hint(body->axes[1].extent) > MAX_GEMV_ROWS;
}

// The same for a guest each of whose rows is one block of a GEMM's result, as in the first stage of a group norm.
static bool invert_blocks(Planner *planner, const Step *step, Guest *guest) {
  const Body *host = &step->body, *body = guest->body;
  Dim length = body_point_count(body, body->row_axes);
  int columns = dim_is(length, REDUCED_ROWS * WIDTH) ? WIDTH : dim_is(length, REDUCED_ROWS * WIDTH / 2) ? WIDTH / 2 : 0;
  if (!columns || !body_is_unconditional(body) || !dim_proves_multiple(host->axes[1].extent, REDUCED_ROWS))
    return false;
  if (!step_can_reduce_blocks(planner->plan, step) || (step->gemm.block.rows && step->gemm.block.columns != columns))
    return false;
  bool is_inverted = false;
  for (int i = 0; i < body->exprs.count && !is_inverted; i++) {
    const Expr *load = body->exprs.items[i];
    const Store *store = load->kind == EXPR_LOAD ? store_to(host, load->buffer) : NULL;
    is_inverted = store && !store->mask && !store->block_columns && invert_load(host, store, load->index, guest);
  }
  Dim variables[2], within[2], split[2];
  for (int i = 0; i < 2; i++) {
    Dim side = dim_const(i ? columns : REDUCED_ROWS);
    variables[i] = host->axes[1 + i].variable;
    within[i] = axis_new(planner, side).variable;
    split[i] = dim_add(dim_mul(axis_new(planner, dim_div(host->axes[1 + i].extent, side)).variable, side), within[i]);
  }
  for (int axis = 0; axis < body->axis_count && is_inverted; axis++) {
    Dim at = dim_substitute(guest->to[axis], 2, variables, split);
    if (!(body->row_axes >> axis & 1U) && (dim_uses(at, within[0]) || dim_uses(at, within[1]))) return false;
  }
  for (int i = 0; i < body->stores.count; i++) is_inverted &= body->stores.items[i].once_per_row;
  guest->block_columns = columns;
  return is_inverted;
}

static bool find_points(Planner *planner, const Step *step, Guest *guest) {
  const Body *host = &step->body, *body = guest->body;
  for (int axis = 0; axis < body->axis_count; axis++) guest->from[axis] = body->axes[axis].variable;
  if (body->row_axes) return step->kind == STEP_MAP ? share_axes(host, guest) : invert_blocks(planner, step, guest);
  const Expr *first = NULL; // of a pair of columns, the lower
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (expr->kind != EXPR_LOAD || !store_to(host, expr->buffer)) continue;
    if (!first || (expr->buffer == first->buffer && dim_high(dim_sub(expr->index, first->index)) < 0)) first = expr;
  }
  if (!first) return false;
  const Store *store = store_to(host, first->buffer);
  for (const Store *other = store; other < host->stores.items + host->stores.count; other++)
    if (other->buffer == store->buffer && (other == store || step_pairs_columns(step)) &&
        invert_load(host, other, first->index, guest))
      return true;
  if (store->once_per_row) return invert_shared_load(host, guest);
  // A GEMV has few threads in its epilogue, whereas small maps after it can share one launch.
  return step->kind != STEP_MAP && dim_hint(host->axes[1].extent) > MAX_GEMV_ROWS &&
         invert_column_range(planner, host, store, first->index, guest);
}

// Whether the access can be vectorised along the host's last axis.
static bool suits_vectors(Planner *planner, const Body *host, Dim index) {
  Axis last = host->axes[host->axis_count - 1];
  Dim stride, rest, element = last.variable;
  // The axis may run over several rows of the tensor, as it does over the phases of a transposed convolution.
  if (!dim_split_linear(index, element, &stride, &rest) && dim_proves_multiple(last.extent, WIDTH)) {
    element = axis_new(planner, dim_const(WIDTH)).variable;
    Dim split = dim_add(dim_times(axis_new(planner, dim_div(last.extent, dim_const(WIDTH))).variable, WIDTH), element);
    index = dim_substitute(index, 1, &last.variable, &split);
  }
  return dim_split_linear(index, element, &stride, &rest) && (dim_is(stride, 0) || dim_is(stride, 1));
}

static bool accesses_suit(Planner *planner, const Body *host, const Guest *guest) {
  const Body *body = guest->body;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (expr->kind != EXPR_LOAD) continue;
    Dim index = translated(guest, expr->index);
    const Store *store = store_at(host, expr->buffer, index);
    if (store && store->mask && store->mask != guest->crop) return false;
    if (store ? expr->mask || !dim_same(index, store->index) : !body->row_axes && !suits_vectors(planner, host, index))
      return false;
  }
  for (int i = 0; i < body->stores.count; i++) {
    const Store *store = &body->stores.items[i];
    if (store_to(host, store->buffer) && !guest->crop) return false; // ranges of columns may fill one concat
    if (!body->row_axes && !suits_vectors(planner, host, translated(guest, store->index))) return false;
  }
  return true;
}

// Whether the step stores a trip's slice of a loop's scan output. Like a map, it then writes each element once.
static bool stacks_slice(const Step *step) {
  if (step->kind != STEP_SCATTER || !step->region || step->origin || step->body.row_axes) return false;
  const Store *store = step->body.stores.items;
  for (int axis = 0; axis < step->body.axis_count; axis++)
    if (!dim_uses(store->index, step->body.axes[axis].variable)) return false;
  return store->combine == MAP_NONE && store->buffer->kind == BUFFER_TEMPORARY && body_is_uniform(&step->body);
}

// A host's accesses are those from before it took any guest.
static bool touches(const Step *host, const Buffer *buffer) {
  for (int i = 0; i < host->accesses.count; i++)
    if (host->accesses.items[i].buffer == buffer) return true;
  for (int i = 0; i < host->body.exprs.count; i++)
    if (host->body.exprs.items[i]->buffer == buffer) return true;
  return store_to(&host->body, buffer);
}

static bool may_host(const Step *host, const Step *guest) {
  if (host->region != guest->region) return false;
  // Within one step, nothing orders an overwrite against the reads of other threads.
  if (step_overwrites(host) ||
      (stacks_slice(guest) ? touches(host, guest->body.stores.items[0].buffer) : step_overwrites(guest)))
    return false;
  int exprs = host->body.exprs.count + guest->body.exprs.count;
  // Only a kernel that stores nothing but halves uses fast math.
  bool host_has_halves = body_stores_halves(&host->body);
  bool stores_statistics = host->body.stores.count && host->body.stores.items[0].once_per_row &&
                           !host_has_halves;                                // which the guest may be the last to read
  stores_statistics |= host->kind != STEP_MAP && guest->body.row_axes;      // of blocks
  bool is_cell = step_pairs_columns(host) && host->gemm.paired_columns > 2; // whose gates are never stored
  if (!stores_statistics && !is_cell && host_has_halves != body_stores_halves(&guest->body) &&
      (host_has_halves ? host : guest)->body.exprs.count > LIGHT_EXPRS)
    return false;
  if (host->kind == STEP_MAP) return exprs <= MAX_EXPRS;
  if (host->kind != STEP_MATMUL && host->kind != STEP_CONV) return false;
  return host->gemm.b.buffer->type != DT_I8 && exprs <= MAX_EPILOGUE_EXPRS;
}

static Expr *equal_load(const Body *body, const Expr *load) {
  for (int i = 0; i < body->exprs.count; i++) {
    Expr *expr = body->exprs.items[i];
    if (expr->kind == EXPR_LOAD && expr->buffer == load->buffer && expr->type == load->type &&
        expr->mask == load->mask && dim_same(expr->index, load->index))
      return expr;
  }
  return NULL;
}

// A temporary that nothing reads any more need not be stored.
static void drop_unread_stores(const Joiner *joiner, Body *body) {
  int kept = 0, *own = NEW(joiner->planner->arena, int, body->stores.count);
  for (int i = 0; i < body->stores.count; i++)
    for (int j = 0; j < body->stores.count; j++) own[i] += body->stores.items[j].buffer == body->stores.items[i].buffer;
  for (int i = 0; i < body->stores.count; i++) {
    Buffer *buffer = body->stores.items[i].buffer;
    if (buffer->kind != BUFFER_TEMPORARY || joiner->uses[buffer->id] > own[i])
      body->stores.items[kept++] = body->stores.items[i];
    else
      buffer->count = dim_const(1);
  }
  body->stores.count = kept;
}

static bool compares(const Body *body) {
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (expr->kind == EXPR_REDUCE ? expr->op == MAP_MIN || expr->op == MAP_MAX
                                  : expr->op == MAP_EQ || expr->op == MAP_LT || expr->op == MAP_LE)
      return true;
  }
  return false;
}

// A guest that compares must see a stored half as later steps will, or a maximum would equal none of its elements.
// So must the statistics of a norm.
static Expr *value_for_guest(Arena *arena, Body *host, const Store *store, bool must_round) {
  if (!must_round || !dtype_is_half(store->buffer->type)) return store->value;
  Expr cast = {.id = host->exprs.count,
               .kind = EXPR_MAP,
               .type = store->buffer->type,
               .op = MAP_CAST,
               .operands = {store->value}};
  Expr *rounded = arena_copy(arena, &cast, sizeof cast);
  LIST_PUSH(arena, &host->exprs, rounded);
  return rounded;
}

static void merge_bodies(Joiner *joiner, Body *host, const Guest *guest) {
  Arena *arena = joiner->planner->plan->arena;
  const Body *body = guest->body;
  Expr **copies = NEW(joiner->planner->arena, Expr *, body->exprs.count);
  bool must_round = compares(body) || guest->block_columns;
  if (guest->crop && guest->crop->id < 0) {
    guest->crop->id = host->exprs.count;
    LIST_PUSH(arena, &host->exprs, guest->crop);
  }
  for (int i = 0; i < body->exprs.count; i++) {
    Expr *expr = body->exprs.items[i];
    for (int j = 0; j < COUNT_OF(expr->operands) && expr->operands[j]; j++)
      expr->operands[j] = copies[expr->operands[j]->id];
    if (expr->mask) expr->mask = copies[expr->mask->id];
    expr->index = translated(guest, expr->index);
    if (guest->crop && expr->kind == EXPR_LOAD && !load_ignores_crop(expr->buffer, expr->index))
      expr->mask = guest->crop;
    const Store *store = expr->kind == EXPR_LOAD ? store_at(host, expr->buffer, expr->index) : NULL;
    Expr *known = store                     ? value_for_guest(arena, host, store, must_round)
                  : expr->kind == EXPR_LOAD ? equal_load(host, expr)
                                            : NULL;
    copies[i] = known;
    if (known) {
      joiner->uses[expr->buffer->id]--;
      continue;
    }
    copies[i] = arena_copy(arena, expr, sizeof *expr);
    copies[i]->id = host->exprs.count;
    LIST_PUSH(arena, &host->exprs, copies[i]);
  }
  for (int i = 0; i < body->stores.count; i++) {
    Store store = body->stores.items[i];
    store.index = translated(guest, store.index);
    store.value = copies[store.value->id];
    store.once_per_row = !guest->block_columns && (store.once_per_row || guest->is_once_per_row);
    store.block_columns = guest->block_columns;
    store.mask = guest->crop;
    store.kept_points = body_point_count(body, ~0U);
    LIST_PUSH(arena, &host->stores, store);
  }
  drop_unread_stores(joiner, host);
}

// Whether the guest's reductions walk the axes of a plain map that stores their input, as those of a norm do after a
// residual sum. If so, rewrites the map on the guest's axes.
static bool take_row_axes(Joiner *joiner, Step *host, const Body *rows) {
  Body *body = &host->body;
  if (host->kind != STEP_MAP || body->row_axes || body->exprs.count > MAX_EXPRS_BEFORE_ROWS) return false;
  const Axis *last = &rows->axes[rows->axis_count - 1];
  if (!(rows->row_axes >> (rows->axis_count - 1) & 1U)) return false;
  const Expr *load = NULL;
  for (int i = 0; i < rows->exprs.count; i++) {
    const Expr *expr = rows->exprs.items[i];
    if (expr->kind != EXPR_LOAD || !store_to(body, expr->buffer)) continue;
    if (expr->mask || (load && (expr->buffer != load->buffer || !dim_same(expr->index, load->index)))) return false;
    load = expr;
  }
  for (int i = 0; i < body->stores.count; i++)
    if (body->stores.items[i].mask || store_to(rows, body->stores.items[i].buffer)) return false;
  if (!load || !dim_uses(load->index, last->variable) || !is_dense_walk(rows, load)) return false;
  Guest map = {.body = body};
  for (int axis = 0; axis < body->axis_count; axis++) map.from[axis] = body->axes[axis].variable;
  Dim stored = store_to(body, load->buffer)->index;
  if (!invert_load(rows, &(Store){.buffer = load->buffer, .index = load->index}, stored, &map) ||
      !dim_same(translated(&map, stored), load->index))
    return false;
  for (int i = 0; i < body->exprs.count; i++)
    if (body->exprs.items[i]->kind == EXPR_LOAD &&
        !suits_vectors(joiner->planner, rows, translated(&map, body->exprs.items[i]->index)))
      return false;
  for (int i = 0; i < body->exprs.count; i++)
    body->exprs.items[i]->index = translated(&map, body->exprs.items[i]->index);
  for (int i = 0; i < body->stores.count; i++)
    body->stores.items[i].index = translated(&map, body->stores.items[i].index);
  body->axis_count = rows->axis_count;
  body->row_axes = rows->row_axes;
  for (int axis = 0; axis < rows->axis_count; axis++) body->axes[axis] = rows->axes[axis];
  return true;
}

static bool try_to_join(Joiner *joiner, Step *host, const Step *step) {
  Guest guest = {.body = &step->body};
  if (step->body.row_axes && may_host(host, step)) take_row_axes(joiner, host, &step->body);
  if (host->kind == STEP_MAP && may_host(host, step) && host->body.exprs.count <= LIGHT_EXPRS)
    split_row_like(&host->body, &step->body);
  if (!may_host(host, step) || !find_points(joiner->planner, host, &guest) ||
      !accesses_suit(joiner->planner, &host->body, &guest))
    return false;
  merge_bodies(joiner, &host->body, &guest);
  if (guest.block_columns) host->gemm.block = (ReducedBlock){REDUCED_ROWS, guest.block_columns};
  step_add_origins(joiner->planner->plan, host, step);
  return true;
}

static bool try_to_join_gate(Joiner *joiner, Step *host, const Step *step) {
  ColumnPairing pairing = step->kind == STEP_MAP ? column_pairing(host, step, joiner->uses) : (ColumnPairing){0};
  if (!pairing.count) return false;
  Step paired = step_with_paired_columns(joiner->planner, host, pairing);
  int *uses = &joiner->uses[host->body.stores.items[0].buffer->id];
  *uses += pairing.count - 1;
  if (!try_to_join(joiner, &paired, step)) {
    *uses -= pairing.count - 1;
    return false;
  }
  *host = paired;
  interleave_weight_columns(host, pairing.distance);
  return true;
}

// Whether the body only reduces a few rows, as the last stage of a statistic does.
static bool finishes_statistic(const Body *body) {
  for (int i = 0; i < body->stores.count; i++)
    if (!body->stores.items[i].once_per_row) return false;
  return body_is_unconditional(body) && dim_is_const(body_point_count(body, ~0U)) &&
         body_point_count(body, ~0U).constant <= FEW_POINTS / 16;
}

// Whether two reductions read the same elements, as a sum and a sum of squares do (sibling fusion), or are both small.
static bool are_siblings(Planner *planner, const Step *step, const Body *body) {
  const Body *host = &step->body;
  Guest guest = {.body = body};
  if (step->kind != STEP_MAP || !body->row_axes || !find_points(planner, step, &guest)) return false;
  if (finishes_statistic(host) && finishes_statistic(body)) return true;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *load = body->exprs.items[i];
    for (int j = 0; load->kind == EXPR_LOAD && load->buffer->kind != BUFFER_WEIGHT && j < host->exprs.count; j++)
      if (host->exprs.items[j]->buffer == load->buffer &&
          dim_same(host->exprs.items[j]->index, translated(&guest, load->index)))
        return true;
  }
  return false;
}

typedef bool (*JoinRule)(Joiner *joiner, Step *host, const Step *guest);

// A step can move up to its latest dependency and no further. Its host is that step, or else a sibling after it.
static int join_to_host(Joiner *joiner, JoinRule join, const Step *step, int latest, int count) {
  Step **steps = joiner->planner->plan->steps.items;
  if (latest >= 0 && join(joiner, steps[latest], step)) return latest;
  for (int host = MAX(latest + 1, count - MAX_SIBLING_DISTANCE); host < count; host++)
    if (are_siblings(joiner->planner, steps[host], &step->body) && join(joiner, steps[host], step)) return host;
  return -1;
}

static void join_each(Planner *planner, JoinRule join) {
  Plan *plan = planner->plan;
  plan_find_dependencies(plan, planner->arena);
  Joiner joiner = {planner, count_buffer_uses(planner)};
  int *positions = NEW(planner->arena, int, plan->steps.count), kept = 0; // by original index: the new index
  for (int i = 0; i < plan->steps.count; i++) {
    Step *step = plan->steps.items[i];
    int host = step_is_plain_map(step) || stacks_slice(step)
                   ? join_to_host(&joiner, join, step, step_latest_dependency(step, positions), kept)
                   : -1;
    if (host >= 0) {
      positions[i] = host;
    } else {
      positions[i] = kept;
      plan->steps.items[kept++] = step;
    }
  }
  plan->steps.count = kept;
}

void steps_join(Planner *planner) { join_each(planner, try_to_join); }
void steps_join_gates(Planner *planner) { join_each(planner, try_to_join_gate); }
