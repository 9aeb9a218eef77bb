// Kernels that reduce over rows, any number of times, and then store: sums, softmax and every norm.
//
// A team of threads shares a row. Where the row runs across memory, `spread` neighbouring threads take neighbouring
// rows, so that loads still coalesce. A short row stays in registers; a long one is read once for each reduction.
#include "kernels/core/space.h"

enum { MAX_THREADS = 512, MAX_KEPT_CHUNKS = 8, MAX_KEPT_EXPRS = 400, LOOP_UNROLL = 4, MAX_LONE_READS = 16 };

typedef struct Rows {
  Gen *gen;
  const Body *body;
  Evaluator *evaluator;
  Space outer, row;
  int lanes, spread, team, threads;
  int kept_chunks; // 0 if the row is walked in a loop
  bool sums_lanes;
  int exchange; // shared byte
  Val member;
  Point start;
} Rows;

static int power_of_two_above(int64_t value, int limit) {
  int power = 1;
  while (power < value && power < limit) power *= 2;
  return power;
}

static void choose_team(Rows *rows) {
  const Target *target = rows->gen->target;
  int64_t length = typical_size(rows->row.size), count = dim_hint(rows->outer.size);
  int64_t enough_threads = (int64_t)target->sm_count * MAX_THREADS;
  int most = gen_limit_threads(rows->gen, MAX_THREADS);
  if (rows->sums_lanes) {
    rows->spread = 1;
    // A subgroup needs no barrier, which is worth a few chunks a thread.
    rows->team =
        length <= 4 * WARP_SIZE ? power_of_two_above(length, WARP_SIZE) : power_of_two_above(ceil_div(length, 4), most);
  } else {
    rows->spread = power_of_two_above(count, count > (int64_t)target->sm_count * WARP_SIZE ? WARP_SIZE : 4);
    rows->team = power_of_two_above(MIN(ceil_div(length, 2), ceil_div(enough_threads, count)), most / rows->spread);
  }
  bool is_plenty = count * rows->team >= enough_threads / 4;
  rows->threads = MAX(rows->spread * rows->team, is_plenty ? 4 * WARP_SIZE : WARP_SIZE);
}

static Point chunk_point(const Rows *rows, Val first, int chunk) {
  Point point = rows->start;
  int64_t granule = rows->kept_chunks ? 0 : (int64_t)rows->team * LOOP_UNROLL;
  if (rows->kept_chunks && dim_low(rows->row.size) >= (int64_t)(chunk + 1) * rows->team) granule = 1;
  space_locate(rows->gen, &rows->row, k_plus(rows->gen->k, first, (int64_t)chunk * rows->team), granule, &point);
  return point;
}

// Calls `visit` for each of this thread's points in the row.
static void walk_row(Rows *rows, void (*visit)(Rows *rows, const Point *point, const void *context),
                     const void *context) {
  KirBuilder *k = rows->gen->k;
  int mark = evaluator_mark(rows->evaluator), chunks = rows->kept_chunks ? rows->kept_chunks : LOOP_UNROLL;
  Val first = rows->member;
  if (!rows->kept_chunks)
    first = k_for(k, first, gen_size(rows->gen, rows->row.size), k_int(k, (int64_t)rows->team * LOOP_UNROLL));
  for (int pass = 0; pass < 2; pass++) {
    for (int chunk = 0; chunk < chunks; chunk++) {
      Point point = chunk_point(rows, first, chunk);
      if (pass == 0)
        evaluator_preload(rows->evaluator, &point, PRELOAD_ALL);
      else
        visit(rows, &point, context);
    }
  }
  if (rows->kept_chunks) return;
  k_end(k);
  evaluator_forget(rows->evaluator, mark);
}

typedef struct Reduction {
  const Expr *expr;
  Var totals; // one a lane
} Reduction;

static void accumulate(Rows *rows, const Point *point, const void *context) {
  const Reduction *reduction = context;
  const Expr *expr = reduction->expr;
  KirBuilder *k = rows->gen->k;
  ValVector values = evaluator_value(rows->evaluator, point, expr->operands[0]);
  Val inside = point->inside[rows->row.axes[0]];
  for (int lane = 0; lane < rows->lanes; lane++) {
    Val total = k_get(k, reduction->totals + lane);
    Val combined = element_combine(k, expr->op, expr->type, total, values.at[lane]);
    k_set(k, reduction->totals + lane, inside ? k_select(k, inside, combined, total) : combined);
  }
}

// Among the threads of a team within each `span` neighbours.
static void combine_neighbours(const Rows *rows, const Expr *expr, ValVector *totals, int count, int span) {
  KirBuilder *k = rows->gen->k;
  for (int distance = rows->spread; distance < span; distance *= 2) {
    for (int lane = 0; lane < count; lane++) {
      Val other = k_shuffle_xor(k, totals->at[lane], distance);
      totals->at[lane] = element_combine(k, expr->op, expr->type, totals->at[lane], other);
    }
  }
}

static void combine_subgroups(Rows *rows, const Expr *expr, ValVector *totals, int count) {
  KirBuilder *k = rows->gen->k;
  DType type = register_dtype(expr->type);
  int subgroups = rows->spread * rows->team / WARP_SIZE;
  Val thread = k_thread(k), place = k_modulo(k, thread, rows->spread);
  Val first =
      k_add(k, k_times(k, k_over(k, thread, (int64_t)subgroups * WARP_SIZE), (int64_t)subgroups * rows->spread), place);
  Val own = k_add(k, k_times(k, k_over(k, thread, WARP_SIZE), rows->spread), place);
  Val is_leader = k_with(k, KIR_LT, k_modulo(k, thread, WARP_SIZE), rows->spread);
  int lane_bytes = rows->threads / WARP_SIZE * rows->spread * 8;
  for (int lane = 0; lane < count; lane++)
    elements_store(k, type, (KirAddress){KIR_SHARED, own, 8, rows->exchange + lane * lane_bytes}, 1, &totals->at[lane],
                   is_leader);
  k_do(k, KIR_BARRIER);
  // With many totals to read, the threads of a subgroup share that work.
  bool is_shared = count * subgroups > MAX_LONE_READS && rows->gen->target->subgroup_size >= WARP_SIZE;
  int sharers = is_shared ? MIN(subgroups, WARP_SIZE / rows->spread) : 1;
  if (sharers > 1) first = k_add(k, k_sub(k, first, place), k_modulo(k, thread, (int64_t)sharers * rows->spread));
  for (int lane = 0; lane < count; lane++) {
    for (int i = 0; i < subgroups; i += sharers) {
      KirAddress address = {KIR_SHARED, first, 8, rows->exchange + lane * lane_bytes + i * rows->spread * 8};
      Val part = element_load(k, type, address, 0);
      totals->at[lane] = i ? element_combine(k, expr->op, expr->type, totals->at[lane], part) : part;
    }
  }
  combine_neighbours(rows, expr, totals, count, sharers * rows->spread);
  k_do(k, KIR_BARRIER);
}

static void reduce(Rows *rows, const Expr *expr) {
  KirBuilder *k = rows->gen->k;
  Reduction reduction = {expr, k_variables(k, register_type(expr->type), rows->lanes)};
  for (int lane = 0; lane < rows->lanes; lane++)
    k_set(k, reduction.totals + lane, element_literal(k, expr->type, map_op_identity(expr->op, expr->type)));
  walk_row(rows, accumulate, &reduction);

  ValVector totals = {{0}};
  int count = rows->lanes;
  for (int lane = 0; lane < count; lane++) totals.at[lane] = k_get(k, reduction.totals + lane);
  for (; rows->sums_lanes && count > 1; count /= 2)
    for (int lane = 0; lane < count / 2; lane++)
      totals.at[lane] = element_combine(k, expr->op, expr->type, totals.at[lane], totals.at[lane + count / 2]);
  combine_neighbours(rows, expr, &totals, count, MIN(rows->spread * rows->team, WARP_SIZE));
  if (rows->spread * rows->team > WARP_SIZE) combine_subgroups(rows, expr, &totals, count);
  evaluator_set_reduced(rows->evaluator, expr, totals);
}

static void store_point(Rows *rows, const Point *point, const void *store) {
  evaluator_store(rows->evaluator, point, store, 0);
}

static Rows rows_of(Gen *gen, const Body *body, unsigned row_axes, int lanes) {
  Rows rows = {.gen = gen, .body = body, .lanes = lanes};
  rows.sums_lanes = row_axes >> (body->axis_count - 1) & 1U;
  rows.outer = space_of(body, ~row_axes, rows.lanes);
  rows.row = space_of(body, row_axes, rows.lanes);
  return rows;
}

// All that can be done before the inputs are ready. `position` is the team's row.
static void prepare(Rows *rows, Val position, int granule) {
  KirBuilder *k = rows->gen->k;
  int64_t longest = dim_high(rows->row.size);
  if (longest <= (int64_t)rows->team * MAX_KEPT_CHUNKS &&
      ceil_div(longest, rows->team) * rows->body->exprs.count < MAX_KEPT_EXPRS)
    rows->kept_chunks = (int)ceil_div(longest, rows->team);
  if (rows->spread * rows->team > WARP_SIZE)
    rows->exchange = k_shared(k, rows->lanes * rows->threads / WARP_SIZE * rows->spread * 8, 8);
  rows->evaluator = evaluator_create(rows->gen, rows->body, rows->lanes);
  rows->member = k_modulo(k, k_over(k, k_thread(k), rows->spread), rows->team);
  space_locate(rows->gen, &rows->outer, position, granule, &rows->start);
  for (int chunk = 0; chunk < rows->kept_chunks; chunk++) {
    Point point = chunk_point(rows, rows->member, chunk);
    evaluator_preload(rows->evaluator, &point, PRELOAD_WEIGHTS);
  }
}

static void reduce_all(Rows *rows) {
  for (int i = 0; i < rows->body->exprs.count; i++)
    if (rows->body->exprs.items[i]->kind == EXPR_REDUCE) reduce(rows, rows->body->exprs.items[i]);
}

static void store_all(Rows *rows) {
  for (int i = 0; i < rows->body->stores.count; i++) {
    const Store *store = &rows->body->stores.items[i];
    Point first = chunk_point(rows, rows->member, 0);
    if (store->once_per_row)
      evaluator_store(rows->evaluator, &first, store, k_with(rows->gen->k, KIR_EQ, rows->member, 0));
    else
      walk_row(rows, store_point, store);
  }
}

void generate_rows(Gen *gen) {
  Rows rows = rows_of(gen, &gen->step->body, gen->step->body.row_axes, body_natural_width(&gen->step->body));
  // Few columns finish sooner on more units, and with fewer totals for each thread to exchange.
  while (!rows.sums_lanes && rows.lanes > 2 && dim_hint(rows.outer.size) < (int64_t)gen->target->sm_count * 2)
    rows = rows_of(gen, rows.body, rows.body->row_axes, rows.lanes / 2);
  choose_team(&rows);
  KirBuilder *k = gen_begin(gen, rows.sums_lanes ? "rows" : "columns", rows.threads);
  int rows_a_group = rows.threads / rows.team;
  gen_grid(gen, dim_ceil_div(rows.outer.size, dim_const(rows_a_group)), dim_const(1), dim_const(1));
  Val thread = k_thread(k);
  Val slot = k_add(k, k_times(k, k_over(k, thread, (int64_t)rows.spread * rows.team), rows.spread),
                   k_modulo(k, thread, rows.spread));
  Val position = k_add(k, k_times(k, k_group(k, 0), rows_a_group), slot);
  prepare(&rows, position, rows_a_group);
  gen_await_inputs(gen);
  reduce_all(&rows);
  // With no outer axis, spare teams repeat the one row and must not store it.
  if (!rows.outer.count) k_if(k, k_with(k, KIR_EQ, position, 0));
  store_all(&rows);
  if (!rows.outer.count) k_end(k);
}

Rows *prologue_prepare(Gen *gen) {
  const Body *body = &gen->step->prologue->body;
  Rows rows = rows_of(gen, body, body->row_axes ? body->row_axes : ~0U, body_natural_width(body));
  rows.spread = 1;
  rows.threads = rows.team = kir_kernel(gen->k)->threads;
  gen->shared_buffer = body->stores.items[0].buffer;
  gen->shared_buffer_byte = k_shared(
      gen->k, (int)dim_specialize(gen->shared_buffer->count) * dtype_size(gen->shared_buffer->type), VECTOR_BYTES);
  prepare(&rows, k_int(gen->k, 0), 1);
  return arena_copy(gen->arena, &rows, sizeof rows);
}

void prologue_run(Rows *rows) {
  reduce_all(rows);
  store_all(rows);
  k_do(rows->gen->k, KIR_BARRIER);
}
