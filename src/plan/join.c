// Multi-output fusion. Vertical fusion gives each step one result. Here a map (the guest) that reads a stored result
// element for element is merged into the step that stores it (the host), which then stores both results. That saves a
// launch and a round trip through memory.
#include "plan/planner.h"

enum { MAX_EXPRS = 200, MAX_EPILOGUE_EXPRS = 48, LIGHT_EXPRS = 8 };

typedef struct Joiner {
  Planner *planner;
  int *uses; // by buffer: the number of loads and stores
} Joiner;

// A guest's body in terms of the host's axes.
typedef struct Guest {
  const Body *body;
  Dim from[2 * MAX_RANK], to[2 * MAX_RANK];
  bool is_once_per_row;
  Expr *crop; // the mask of the host's stores, or NULL
} Guest;

static Dim translated(const Guest *guest, Dim index) {
  return dim_substitute(index, guest->body->axis_count, guest->from, guest->to);
}

static Dim point_count(const Body *body, unsigned axes) {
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

// A host that pairs columns stores twice to one buffer. Without a store at this index, it is the first.
static const Store *store_at(const Body *body, const Buffer *buffer, Dim index) {
  for (int i = 0; i < body->stores.count; i++)
    if (body->stores.items[i].buffer == buffer && dim_same(body->stores.items[i].index, index))
      return &body->stores.items[i];
  return store_to(body, buffer);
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
  Dim stored = store->mask ? store->kept_points : point_count(host, store->once_per_row ? ~host->row_axes : ~0U);
  if (!dim_same(point_count(body, ~0U), stored)) return false;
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

static bool find_points(const Body *host, Guest *guest) {
  const Body *body = guest->body;
  for (int axis = 0; axis < body->axis_count; axis++) guest->from[axis] = body->axes[axis].variable;
  if (body->row_axes) return share_axes(host, guest);
  const Expr *first = NULL; // of a pair of columns, the lower
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (expr->kind != EXPR_LOAD || !store_to(host, expr->buffer)) continue;
    if (!first || (expr->buffer == first->buffer && dim_high(dim_sub(expr->index, first->index)) < 0)) first = expr;
  }
  return first && invert_load(host, store_to(host, first->buffer), first->index, guest);
}

// Whether the access can be vectorised along the host's last axis.
static bool suits_vectors(Planner *planner, const Body *host, Dim index) {
  enum { WIDTH = 8 };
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
    if (store ? expr->mask || !dim_same(index, store->index) : !body->row_axes && !suits_vectors(planner, host, index))
      return false;
  }
  for (int i = 0; i < body->stores.count; i++) {
    const Store *store = &body->stores.items[i];
    if (store_to(host, store->buffer)) return false;
    if (!body->row_axes && !suits_vectors(planner, host, translated(guest, store->index))) return false;
  }
  return true;
}

static bool may_host(const Step *host, const Step *guest) {
  if (host->region != guest->region) return false;
  // Within one step, nothing orders an overwrite against the reads of other threads.
  if (step_overwrites(host) || step_overwrites(guest)) return false;
  int exprs = host->body.exprs.count + guest->body.exprs.count;
  // Only a kernel that stores nothing but halves uses fast math.
  bool host_has_halves = body_stores_halves(&host->body);
  if (host_has_halves != body_stores_halves(&guest->body) &&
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
  int kept = 0;
  for (int i = 0; i < body->stores.count; i++) {
    Buffer *buffer = body->stores.items[i].buffer;
    if (buffer->kind != BUFFER_TEMPORARY || joiner->uses[buffer->id] > 1)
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
  bool must_round = compares(body);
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
    store.once_per_row |= guest->is_once_per_row;
    store.mask = guest->crop;
    store.kept_points = point_count(body, ~0U);
    LIST_PUSH(arena, &host->stores, store);
  }
  drop_unread_stores(joiner, host);
}

static bool try_to_join(Joiner *joiner, Step *host, const Step *step) {
  Guest guest = {.body = &step->body};
  if (!may_host(host, step) || !find_points(&host->body, &guest) ||
      !accesses_suit(joiner->planner, &host->body, &guest))
    return false;
  merge_bodies(joiner, &host->body, &guest);
  step_add_origins(joiner->planner->plan, host, step);
  return true;
}

static bool try_to_join_gate(Joiner *joiner, Step *host, const Step *step) {
  int64_t distance = column_pair_distance(host, step, joiner->uses);
  if (!distance) return false;
  Step paired = step_with_paired_columns(joiner->planner, host, distance);
  if (!try_to_join(joiner, &paired, step)) return false;
  *host = paired;
  interleave_weight_columns(host, distance);
  return true;
}

// A step can move up to its latest dependency and no further, so that one is the only candidate for a host.
static void join_each(Planner *planner, bool (*join)(Joiner *, Step *host, const Step *guest)) {
  Plan *plan = planner->plan;
  plan_find_dependencies(plan, planner->arena);
  Joiner joiner = {planner, count_buffer_uses(planner)};
  int *positions = NEW(planner->arena, int, plan->steps.count), kept = 0; // by original index: the new index
  for (int i = 0; i < plan->steps.count; i++) {
    Step *step = plan->steps.items[i];
    int host = step_is_plain_map(step) ? step_latest_dependency(step, positions) : -1;
    if (host >= 0 && join(&joiner, plan->steps.items[host], step)) {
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
