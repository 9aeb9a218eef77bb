// Row reductions with any element-wise work around them: sums, softmax and every norm. A kernel may reduce several
// times before it stores.
//
// Each thread reduces its own elements, a warp combines them by butterfly shuffles, and warps combine through shared
// memory. `row_threads` threads share a row. For a column reduction, where the row is strided in memory, `interleave`
// neighbouring threads take neighbouring rows, so that loads still coalesce. A short row stays in registers, and a long
// one is read once for each pass. Reductions that do not depend on each other share a pass. A row that takes
// several passes and is too long for a group's registers is shared by the groups of a cluster, where there are any.
#include "kernels/core/peeling.h"
#include "kernels/primitives/mbarrier.h"

enum { MAX_THREADS = 512, MAX_REGISTER_CHUNKS = 8, MAX_UNROLLED_EXPRS = 400, LOOP_UNROLL = 4, MAX_SERIAL_READS = 16 };
enum { LINE_VECTORS = CACHE_LINE_BYTES / VECTOR_BYTES, LONG_COLUMN = 16, GROUPS_PER_SM = 4, MAX_NARROWING = 4 };

typedef struct RowReducer {
  Gen *gen;
  const Body *body;
  Evaluator *evaluator;
  Peeling peeling;
  Evaluator *edge_evaluator; // if the row is peeled; its edges always stay in registers
  Space outer, row;
  int width, interleave, row_threads, threads;
  int register_chunks; // vectors that a thread keeps in registers; 0 if the row is walked in a loop
  bool reduces_vector;
  int narrowing;             // a thread takes so many times more vectors of a row, because they are narrow
  int *passes, pass_count;   // see count_passes
  int partials_byte;         // where warps exchange their partial results in shared memory
  int cluster;               // groups that share a row, whose threads all count among `row_threads`
  int inbox_byte, exchanges; // where they send each other their totals, and how many they have sent
  MbarrierRing arrivals;     // one for each reduction
  Val thread_in_row;
  Point start;
} RowReducer;

static int power_of_two_above(int64_t value, int limit) {
  int power = 1;
  while (power < value && power < limit) power *= 2;
  return power;
}

// Returns, by expression, the passes over the row that must be complete before its value is known.
static int *count_passes(Arena *arena, const Body *body, int *most) {
  int *passes = NEW(arena, int, body->exprs.count), of_binds = *most = 0;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (dim_has_index(expr->index)) passes[i] = of_binds;
    for (int j = 0; j < COUNT_OF(expr->operands) && expr->operands[j]; j++)
      passes[i] = MAX(passes[i], passes[expr->operands[j]->id]);
    if (expr->mask) passes[i] = MAX(passes[i], passes[expr->mask->id]);
    if (expr->kind == EXPR_BIND) of_binds = passes[i];
    passes[i] += expr->kind == EXPR_REDUCE;
    *most = MAX(*most, passes[i]);
  }
  return passes;
}

// Whether the threads of columns that are reduced once would spend longer on exchanging the totals of wide vectors than
// on reading them. That is so unless there is much to read, or there are so many columns that few threads share each.
static bool is_bound_by_exchange(const RowReducer *rows) {
  enum { SHORTEST = 32, SHORT = 128, FEWEST_PER_SM = 31, MOST_PER_SM = 512, MOST_ELEMENTS_PER_SM = 1 << 17 };
  int64_t length = typical_size(rows->row.size), columns = dim_hint(rows->outer.size) * rows->width;
  int64_t sm_count = rows->gen->target->sm_count;
  return rows->pass_count == 1 && length >= SHORTEST && (length <= SHORT || columns >= FEWEST_PER_SM * sm_count) &&
         columns <= MOST_PER_SM * sm_count && columns * length <= MOST_ELEMENTS_PER_SM * sm_count;
}

static void choose_column_threads(RowReducer *rows, int64_t length, int64_t count, int most) {
  int64_t sm_count = rows->gen->target->sm_count, wanted = ceil_div(sm_count * MAX_THREADS, count);
  int interleave = count > sm_count * WARP_SIZE ? WARP_SIZE : count > sm_count * LINE_VECTORS ? LINE_VECTORS : 4;
  // A group runs for long on long columns, so there must be enough groups to spread evenly.
  while (length > (int64_t)LONG_COLUMN * LINE_VECTORS && interleave > LINE_VECTORS &&
         count < sm_count * GROUPS_PER_SM * interleave)
    interleave /= 2;
  // Past the end of the last axis, the next row is no longer adjacent in memory, whereas the row's next element is.
  int64_t adjacent = rows->outer.count ? dim_hint(rows->outer.extents[rows->outer.count - 1]) : 1;
  if (length > LONG_COLUMN * wanted) wanted *= 2;
  if (rows->pass_count == 1 && count >= sm_count * LINE_VECTORS * 2) wanted = MIN(wanted, WARP_SIZE);
  if (is_bound_by_exchange(rows)) {
    interleave = WARP_SIZE / 2;
    wanted = (length > MAX_THREADS ? MAX_THREADS : MAX_THREADS / 2) / power_of_two_above(adjacent, interleave);
  }
  while (interleave > 4 && interleave / 2 >= adjacent) interleave /= 2;
  // A column that is reduced in several passes comes from memory only once if it fits in registers.
  if (rows->pass_count > 1 && length > MAX_REGISTER_CHUNKS * wanted &&
      length * LINE_VECTORS <= (int64_t)MAX_REGISTER_CHUNKS * most) {
    interleave = MIN(interleave, LINE_VECTORS);
    wanted = ceil_div(length, MAX_REGISTER_CHUNKS);
  }
  rows->interleave = power_of_two_above(count, interleave);
  rows->row_threads = power_of_two_above(MIN(ceil_div(length, 2), wanted), most / rows->interleave);
}

// Many short rows take few threads each, which then have more loads in flight and fewer shuffles to make.
static int threads_for_short_rows(const RowReducer *rows, int64_t length) {
  int64_t vectors = dim_hint(rows->outer.size) * length, each = 1;
  int64_t enough = (int64_t)rows->gen->target->sm_count * MAX_THREADS;
  while (each < 2 * (int64_t)rows->narrowing && vectors >= 2 * each * enough) each *= 2;
  return power_of_two_above(MAX(ceil_div(length, each), MIN(length, 2)), WARP_SIZE);
}

// The reductions whose totals a cluster would exchange, or 0 if one of them is no single word.
static int count_exchanges(const Body *body) {
  int count = 0;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (expr->kind != EXPR_REDUCE) continue;
    if (register_type(expr->type) != KIR_F32 && register_type(expr->type) != KIR_I32) return 0;
    count++;
  }
  return count;
}

static void choose_cluster(RowReducer *rows, int64_t length) {
  enum { MAX_CLUSTER = 8, MAX_EXCHANGES = 8 };
  int exchanges = count_exchanges(rows->body);
  if (!rows->gen->target->has_clusters || rows->pass_count < 2 || !exchanges || exchanges > MAX_EXCHANGES) return;
  while (rows->cluster < MAX_CLUSTER && length > (int64_t)rows->row_threads * MAX_REGISTER_CHUNKS * rows->narrowing) {
    rows->cluster *= 2;
    rows->row_threads *= 2;
  }
}

static void choose_threads(RowReducer *rows) {
  const Target *target = rows->gen->target;
  int64_t length = typical_size(rows->row.size), count = dim_hint(rows->outer.size);
  int64_t enough_threads = (int64_t)target->sm_count * MAX_THREADS;
  int most = gen_limit_threads(rows->gen, MAX_THREADS);
  if (rows->reduces_vector) {
    rows->interleave = 1;
    // One warp needs no barrier, which is worth a few vectors per thread.
    int64_t each = 4 * (int64_t)(count * length >= 4 * enough_threads ? rows->narrowing : 1);
    rows->row_threads = length <= each * WARP_SIZE ? threads_for_short_rows(rows, length)
                                                   : power_of_two_above(ceil_div(length, each), most);
  } else {
    choose_column_threads(rows, length, count, most);
  }
  bool fills_device = count * rows->row_threads >= enough_threads / 4;
  rows->threads = MAX(rows->interleave * rows->row_threads, fills_device ? 4 * WARP_SIZE : WARP_SIZE);
  if (rows->reduces_vector && rows->row_threads == most) choose_cluster(rows, length);
}

static int loop_unroll(const RowReducer *rows) { return LOOP_UNROLL * rows->narrowing; }

static Point chunk_point(const RowReducer *rows, Val first, int chunk) {
  Point point = rows->start;
  int64_t granule = rows->register_chunks ? 0 : (int64_t)rows->row_threads * loop_unroll(rows);
  if (rows->register_chunks && dim_low(rows->row.size) >= (int64_t)(chunk + 1) * rows->row_threads) granule = 1;
  space_locate(rows->gen, &rows->row, k_plus(rows->gen->k, first, (int64_t)chunk * rows->row_threads), granule, &point);
  if (rows->peeling.width) peeling_place_vector(rows->gen, &rows->peeling, &point);
  return point;
}

// Some of a thread's points in the row.
typedef struct RowVisit {
  Evaluator *evaluator;
  int width;
  Point point;
} RowVisit;

typedef void RowVisitor(RowReducer *rows, const RowVisit *visit, const void *context);

static void preload(RowReducer *rows, const RowVisit *visit, const void *context) {
  (void)rows, (void)context;
  evaluator_preload(visit->evaluator, &visit->point, PRELOAD_ALL);
}

static void walk_edges(RowReducer *rows, RowVisitor *visitor, const void *context) {
  for (int first = 0; first < rows->peeling.edges; first += rows->row_threads) {
    RowVisit visit = {rows->edge_evaluator, 1, rows->start};
    visit.point.at[rows->row.axes[0]] = k_plus(rows->gen->k, rows->thread_in_row, first);
    peeling_place_edge(rows->gen, &rows->peeling, &visit.point);
    visitor(rows, &visit, context);
  }
}

// Calls the visitor for each of this thread's points in the row.
static void walk_row(RowReducer *rows, RowVisitor *visitor, const void *context) {
  KirBuilder *k = rows->gen->k;
  int mark = evaluator_mark(rows->evaluator),
      chunks = rows->register_chunks ? rows->register_chunks : loop_unroll(rows);
  Val first = rows->thread_in_row;
  walk_edges(rows, preload, NULL);
  if (!rows->register_chunks)
    first =
        k_for(k, first, gen_size(rows->gen, rows->row.size), k_int(k, (int64_t)rows->row_threads * loop_unroll(rows)));
  for (int pass = 0; pass < 2; pass++)
    for (int chunk = 0; chunk < chunks; chunk++)
      (pass ? visitor : preload)(rows, &(RowVisit){rows->evaluator, rows->width, chunk_point(rows, first, chunk)},
                                 context);
  if (!rows->register_chunks) {
    k_end(k);
    evaluator_forget(rows->evaluator, mark);
  }
  walk_edges(rows, visitor, context);
}

typedef struct RowReduction {
  const Expr *expr;
  Var totals; // one for each element of the vector
} RowReduction;

typedef LIST(RowReduction) RowReductions;

static void accumulate(RowReducer *rows, const RowVisit *visit, const RowReduction *reduction) {
  const Expr *expr = reduction->expr;
  KirBuilder *k = rows->gen->k;
  ValVector values = evaluator_value(visit->evaluator, &visit->point, expr->operands[0]);
  Val inside = visit->point.inside[rows->row.axes[0]];
  for (int element = 0; element < visit->width; element++) {
    Val total = k_get(k, reduction->totals + element);
    Val combined = element_combine(k, expr->op, expr->type, total, values.at[element]);
    k_set(k, reduction->totals + element, inside ? k_select(k, inside, combined, total) : combined);
  }
}

static void accumulate_all(RowReducer *rows, const RowVisit *visit, const void *context) {
  const RowReductions *reductions = context;
  for (int i = 0; i < reductions->count; i++) accumulate(rows, visit, &reductions->items[i]);
}

// Combines the totals of the threads that share a row, within each aligned run of `span` threads.
static void combine_by_shuffles(const RowReducer *rows, const Expr *expr, ValVector *totals, int count, int span) {
  KirBuilder *k = rows->gen->k;
  for (int distance = rows->interleave; distance < span; distance *= 2) {
    for (int element = 0; element < count; element++) {
      Val other = k_shuffle_xor(k, totals->at[element], distance);
      totals->at[element] = element_combine(k, expr->op, expr->type, totals->at[element], other);
    }
  }
}

static void combine_across_warps(RowReducer *rows, const Expr *expr, ValVector *totals, int count) {
  KirBuilder *k = rows->gen->k;
  DType type = register_dtype(expr->type);
  int warps = rows->interleave * rows->row_threads / rows->cluster / WARP_SIZE;
  Val thread = k_thread(k), place = k_modulo(k, thread, rows->interleave);
  Val first =
      k_add(k, k_times(k, k_over(k, thread, (int64_t)warps * WARP_SIZE), (int64_t)warps * rows->interleave), place);
  Val own = k_add(k, k_times(k, k_over(k, thread, WARP_SIZE), rows->interleave), place);
  Val is_leader = k_with(k, KIR_LT, k_modulo(k, thread, WARP_SIZE), rows->interleave);
  int partials_stride = rows->threads / WARP_SIZE * rows->interleave * 8;
  for (int element = 0; element < count; element++)
    elements_store(k, type, (KirAddress){KIR_SHARED, own, 8, rows->partials_byte + element * partials_stride}, 1,
                   &totals->at[element], is_leader);
  k_do(k, KIR_BARRIER);
  // With many partial results, the lanes of a warp split the reads and finish by shuffles.
  bool splits_reads = count * warps > MAX_SERIAL_READS && rows->gen->target->subgroup_size >= WARP_SIZE;
  int readers = splits_reads ? MIN(warps, WARP_SIZE / rows->interleave) : 1;
  if (readers > 1) first = k_add(k, k_sub(k, first, place), k_modulo(k, thread, (int64_t)readers * rows->interleave));
  for (int element = 0; element < count; element++) {
    for (int i = 0; i < warps; i += readers) {
      KirAddress address = {KIR_SHARED, first, 8,
                            rows->partials_byte + element * partials_stride + i * rows->interleave * 8};
      Val part = element_load(k, type, address, 0);
      totals->at[element] = i ? element_combine(k, expr->op, expr->type, totals->at[element], part) : part;
    }
  }
  combine_by_shuffles(rows, expr, totals, count, readers * rows->interleave);
  k_do(k, KIR_BARRIER);
}

static void open_inbox(RowReducer *rows) {
  KirBuilder *k = rows->gen->k;
  int reductions = count_exchanges(rows->body);
  rows->inbox_byte = k_shared(k, reductions * rows->cluster * 4, VECTOR_BYTES);
  rows->arrivals = mbarrier_ring_declare(k, reductions);
  k_if(k, k_with(k, KIR_EQ, k_thread(k), 0));
  mbarrier_ring_init(&rows->arrivals, 1);
  for (int i = 0; i < reductions; i++) mbarrier_expect_tx(&rows->arrivals, k_int(k, i), rows->cluster * 4);
  k_do(k, KIR_ASYNC_FENCE);
  k_end(k);
  k_effect(k, KIR_CLUSTER_ARRIVE, NO_OPERANDS, ATTRIBUTES(.releases = true));
}

// Every group sends its total to all, and adds them in the same order.
static Val combine_across_cluster(RowReducer *rows, const Expr *expr, Val total) {
  KirBuilder *k = rows->gen->k;
  Val exchange = k_int(k, rows->exchanges), thread = k_thread(k);
  int first = rows->inbox_byte + rows->exchanges * rows->cluster * 4;
  if (!rows->exchanges++) k_do(k, KIR_CLUSTER_WAIT);
  bool is_real = k_type(k, total) == KIR_F32;
  Val word = is_real ? k_convert(k, KIR_BITCAST, KIR_I32, total) : total;
  Val slot = k_plus(k, k_times(k, k_modulo(k, k_group(k, 0), rows->cluster), 4), first);
  k_if(k, k_with(k, KIR_LT, thread, rows->cluster));
  k_effect(k, KIR_STORE_ASYNC, OPERANDS(slot, thread, mbarrier_of(&rows->arrivals, exchange), word), NO_ATTRIBUTES);
  k_end(k);
  mbarrier_wait(&rows->arrivals, exchange);
  for (int rank = 0; rank < rows->cluster; rank++) {
    Val part = element_load(k, is_real ? DT_F32 : DT_I32, k_shared_at(k_int(k, first + 4 * rank)), 0);
    total = rank ? element_combine(k, expr->op, expr->type, total, part) : part;
  }
  return total;
}

static RowReduction begin_reduction(const RowReducer *rows, const Expr *expr) {
  KirBuilder *k = rows->gen->k;
  RowReduction reduction = {expr, k_variables(k, register_type(expr->type), rows->width)};
  for (int element = 0; element < rows->width; element++)
    k_set(k, reduction.totals + element, element_literal(k, expr->type, map_op_identity(expr->op, expr->type)));
  return reduction;
}

static void finish_reduction(RowReducer *rows, RowReduction reduction) {
  KirBuilder *k = rows->gen->k;
  const Expr *expr = reduction.expr;
  ValVector totals = {{0}};
  int count = rows->width;
  for (int element = 0; element < count; element++) totals.at[element] = k_get(k, reduction.totals + element);
  for (; rows->reduces_vector && count > 1; count /= 2)
    for (int element = 0; element < count / 2; element++)
      totals.at[element] = element_combine(k, expr->op, expr->type, totals.at[element], totals.at[element + count / 2]);
  combine_by_shuffles(rows, expr, &totals, count, MIN(rows->interleave * rows->row_threads, WARP_SIZE));
  if (rows->interleave * rows->row_threads > WARP_SIZE) combine_across_warps(rows, expr, &totals, count);
  if (rows->cluster > 1) totals.at[0] = combine_across_cluster(rows, expr, totals.at[0]);
  evaluator_set_reduced(rows->evaluator, expr, totals);
  if (rows->edge_evaluator) evaluator_set_reduced(rows->edge_evaluator, expr, totals);
}

static void store_point(RowReducer *rows, const RowVisit *visit, const void *store) {
  (void)rows;
  evaluator_store(visit->evaluator, &visit->point, store, 0);
}

static RowReducer rows_of(Gen *gen, const Body *body, unsigned row_axes, int width) {
  RowReducer rows = {.gen = gen, .body = body, .width = width, .cluster = 1};
  rows.reduces_vector = row_axes >> (body->axis_count - 1) & 1U;
  rows.narrowing = rows.reduces_vector ? MIN(body_narrowing(body), MAX_NARROWING) : 1;
  rows.passes = count_passes(gen->arena, body, &rows.pass_count);
  rows.outer = space_of(body, ~row_axes, rows.width);
  rows.row = space_of(body, row_axes, rows.width);
  return rows;
}

// Emits all that can precede the wait for the inputs. `position` is this thread's row.
static void prepare(RowReducer *rows, Val position, int granule) {
  KirBuilder *k = rows->gen->k;
  int64_t longest = dim_high(rows->row.size);
  int most_chunks =
      !rows->reduces_vector && rows->width <= 2 ? 2 * MAX_REGISTER_CHUNKS : MAX_REGISTER_CHUNKS * rows->narrowing;
  if (longest <= (int64_t)rows->row_threads * most_chunks &&
      ceil_div(longest, rows->row_threads) * rows->body->exprs.count <
          MAX_UNROLLED_EXPRS * most_chunks / MAX_REGISTER_CHUNKS)
    rows->register_chunks = (int)ceil_div(longest, rows->row_threads);
  if (rows->interleave * rows->row_threads > WARP_SIZE)
    rows->partials_byte = k_shared(k, rows->width * rows->threads / WARP_SIZE * rows->interleave * 8, 8);
  rows->evaluator = rows->peeling.width ? peeling_evaluator(rows->gen, &rows->peeling)
                                        : evaluator_create(rows->gen, rows->body, rows->width);
  if (rows->peeling.width) rows->edge_evaluator = evaluator_create(rows->gen, rows->body, 1);
  rows->thread_in_row = k_modulo(k, k_over(k, k_thread(k), rows->interleave), rows->row_threads);
  if (rows->cluster > 1) {
    rows->thread_in_row = k_add(k, k_times(k, k_modulo(k, k_group(k, 0), rows->cluster), rows->threads), k_thread(k));
    open_inbox(rows);
  }
  space_locate(rows->gen, &rows->outer, position, granule, &rows->start);
  for (int chunk = 0; chunk < rows->register_chunks; chunk++) {
    Point point = chunk_point(rows, rows->thread_in_row, chunk);
    evaluator_preload(rows->evaluator, &point, PRELOAD_WEIGHTS);
  }
}

static void reduce_all(RowReducer *rows) {
  for (int pass = 1; pass <= rows->pass_count; pass++) {
    RowReductions reductions = {0};
    for (int i = 0; i < rows->body->exprs.count; i++)
      if (rows->body->exprs.items[i]->kind == EXPR_REDUCE && rows->passes[i] == pass)
        LIST_PUSH(rows->gen->arena, &reductions, begin_reduction(rows, rows->body->exprs.items[i]));
    walk_row(rows, accumulate_all, &reductions);
    for (int i = 0; i < reductions.count; i++) finish_reduction(rows, reductions.items[i]);
  }
}

static void store_all(RowReducer *rows) {
  for (int i = 0; i < rows->body->stores.count; i++) {
    const Store *store = &rows->body->stores.items[i];
    Point first = chunk_point(rows, rows->thread_in_row, 0);
    if (store->once_per_row)
      evaluator_store(rows->evaluator, &first, store, k_with(rows->gen->k, KIR_EQ, rows->thread_in_row, 0));
    else
      walk_row(rows, store_point, store);
  }
}

static int group_rows(const RowReducer *rows) { return rows->threads * rows->cluster / rows->row_threads; }

static Dim group_count(const RowReducer *rows) {
  return dim_times(dim_ceil_div(rows->outer.size, dim_const(group_rows(rows))), rows->cluster);
}

static void emit_rows(RowReducer *rows, Val group) {
  KirBuilder *k = rows->gen->k;
  int rows_per_group = group_rows(rows);
  Val thread = k_thread(k);
  Val slot = k_add(k, k_times(k, k_over(k, thread, (int64_t)rows->interleave * rows->row_threads), rows->interleave),
                   k_modulo(k, thread, rows->interleave));
  Val position = k_add(k, k_times(k, group, rows_per_group), slot);
  prepare(rows, position, rows_per_group);
  gen_await_inputs(rows->gen);
  reduce_all(rows);
  // With no outer axis, the spare threads repeat the only row and must not store it.
  if (!rows->outer.count) k_if(k, k_with(k, KIR_EQ, position, 0));
  store_all(rows);
  if (!rows->outer.count) k_end(k);
}

void generate_rows(Gen *gen) {
  RowReducer rows = rows_of(gen, &gen->step->body, gen->step->body.row_axes, body_natural_width(&gen->step->body));
  // With few columns, narrower vectors use more SMs and leave each thread fewer totals to exchange.
  while (!rows.reduces_vector && rows.width > 2 &&
         (dim_hint(rows.outer.size) < (int64_t)gen->target->sm_count * 2 || is_bound_by_exchange(&rows)))
    rows = rows_of(gen, rows.body, rows.body->row_axes, rows.width / 2);
  if (rows.reduces_vector && rows.row.count == 1) rows.peeling = peeling_choose(gen, rows.body);
  if (rows.peeling.width) {
    rows.width = rows.peeling.width;
    rows.narrowing = 1;
    rows.row = peeling_vectors(&rows.peeling, rows.body->row_axes);
  }
  choose_threads(&rows);
  KirBuilder *k = gen_begin(gen, rows.reduces_vector ? "rows" : "columns", rows.threads);
  gen_grid(gen, group_count(&rows), dim_const(1), dim_const(1));
  if (rows.cluster > 1) kir_kernel(k)->cluster_size = rows.cluster;
  emit_rows(&rows, k_over(k, k_group(k, 0), rows.cluster));
}

static RowReducer bundled_rows(Gen *gen, const Body *body) {
  RowReducer rows = rows_of(gen, body, body->row_axes, body_natural_width(body));
  rows.interleave = 1;
  rows.row_threads = threads_for_short_rows(&rows, dim_high(rows.row.size));
  rows.threads = kir_kernel(gen->k)->threads;
  return rows;
}

Dim bundled_rows_groups(Gen *gen, const Body *body) {
  RowReducer rows = bundled_rows(gen, body);
  return group_count(&rows);
}

void bundled_rows_emit(Gen *gen, const Body *body, Val group) {
  RowReducer rows = bundled_rows(gen, body);
  emit_rows(&rows, group);
}

RowReducer *prologue_prepare(Gen *gen) {
  const Body *body = &gen->step->prologue->body;
  RowReducer rows = rows_of(gen, body, body->row_axes ? body->row_axes : ~0U, body_natural_width(body));
  rows.interleave = 1;
  rows.threads = rows.row_threads = kir_kernel(gen->k)->threads;
  gen->shared_buffer = body->stores.items[0].buffer;
  gen->shared_buffer_byte = k_shared(
      gen->k, (int)dim_specialize(gen->shared_buffer->count) * dtype_size(gen->shared_buffer->type), VECTOR_BYTES);
  prepare(&rows, k_int(gen->k, 0), 1);
  return arena_copy(gen->arena, &rows, sizeof rows);
}

void prologue_run(RowReducer *rows) {
  reduce_all(rows);
  store_all(rows);
  k_do(rows->gen->k, KIR_BARRIER);
}
