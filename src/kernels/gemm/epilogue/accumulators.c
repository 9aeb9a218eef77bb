// Maps a thread's accumulator registers to elements of the output, and feeds them to the epilogue.
#include "kernels/gemm/epilogue/accumulators.h"

#include "kernels/primitives/fragments.h"

// How many values may have their epilogue's loads waiting in registers: during the main loop, and between two batches
// of stores.
enum { EARLY_VALUES = 64, BATCH_VALUES = 32, EARLY_MOMENTS = 32 };
enum { LINE_ROWS = 8, LINE_FRAGMENTS = WARP_SIZE / FRAGMENT_COLUMNS }; // of a block that finish_by_lines transposes

Val permuted_column(KirBuilder *k, Val row, int run) {
  if (run == 2) return row;
  Val fragment = k_modulo(k, k_over(k, row, FRAGMENT_COLUMNS), run / 2), quad = k_modulo(k, k_over(k, row, 2), 4);
  Val block = k_times(k, k_over(k, row, (int64_t)4 * run), (int64_t)4 * run);
  return k_add(k, block, k_add(k, k_add(k, k_times(k, quad, run), k_times(k, fragment, 2)), k_modulo(k, row, 2)));
}

Accumulators accumulators_create(const GemmProblem *problem, int fragments_m, int fragments_n, int pitch, int run) {
  Gen *gen = problem->gen;
  Accumulators acc = {.problem = problem,
                      .fragments_m = fragments_m,
                      .fragments_n = fragments_n,
                      .pitch = pitch,
                      .run = run,
                      .chunk = run};
  acc.is_swapped = problem->config.wgmma_quant.weight_stages > 0;
  if (acc.is_swapped) acc.chunk = 4;
  // With split-K in a cluster, each CTA finishes an equal number of chunks.
  while (config_uses_wgmma(&problem->config) && accumulators_chunk_count(&acc) % problem->config.split_k)
    acc.chunk /= 2;
  CHECK(MIN(acc.chunk, run) >= MAX(gemm_columns_per_point(problem->step), 2));
  acc.epilogue = epilogue_create(problem, MIN(acc.chunk, run));
  acc.first = k_variables(gen->k, kir_accumulator_type(problem->type), fragments_m * fragments_n * 4);
  return acc;
}

void accumulators_start(Accumulators *acc, const TileOrigin *tile, Val row, Val column) {
  KirBuilder *k = acc->problem->gen->k;
  AccumulatorLane at = accumulator_lane(k, acc->problem->type, k_modulo(k, k_thread(k), WARP_SIZE));
  acc->origin = (TileOrigin){.batch = tile->batch,
                             k_add(k, k_add(k, tile->row, row), acc->is_swapped ? k_times(k, at.pair, 2) : at.row),
                             k_add(k, k_over(k, k_add(k, tile->column, column), acc->epilogue.width),
                                   k_times(k, acc->is_swapped ? at.row : at.pair, acc->run / acc->epilogue.width))};
  acc->epilogue.own_row = tile->own_row;
  acc->epilogue.own_vector = tile->own_column ? k_over(k, tile->own_column, acc->epilogue.width) : 0;
  if (acc->problem->step->gemm.norm.blocks) {
    acc->moments = NEW(acc->problem->gen->arena, RowMoments, 1);
    acc->moments->rows = NEW(acc->problem->gen->arena, Point, 2 * acc->fragments_m);
  }
  for (int i = 0; i < acc->fragments_m * acc->fragments_n * 4; i++)
    k_set(k, acc->first + i, element_literal(k, gemm_accumulator_type(acc->problem), (Scalar){0}));
}

// A thread's values are numbered by run of columns, then by row, then along the run, so that rows share their biases.
static Var variable_of(const Accumulators *acc, int value) {
  if (acc->is_swapped) return acc->first + value / 4 * 4 + value % 2 * 2 + value / 2 % 2;
  int along = value % acc->run, row = value / acc->run % (2 * acc->fragments_m);
  int fragment_n = value / acc->run / (2 * acc->fragments_m) * (acc->run / 2) + along / 2;
  return accumulators_fragment(acc, row / 2, fragment_n) + row % 2 * 2 + along % 2;
}

ValVector accumulators_chunk(const Accumulators *acc, int chunk) {
  ValVector values = {{0}};
  for (int i = 0; i < acc->chunk; i++)
    values.at[i] = k_get(acc->problem->gen->k, variable_of(acc, chunk * acc->chunk + i));
  return values;
}

// One stage of a transpose: lanes that differ in `bit` swap the upper lane's `low` with the lower lane's `high`.
static void exchange(KirBuilder *k, Val *low, Val *high, int bit) {
  Val is_upper = k_with(k, KIR_NE, k_with(k, KIR_AND, k_thread(k), bit), 0);
  Val received = k_shuffle_xor(k, k_select(k, is_upper, *low, *high), bit);
  *low = k_select(k, is_upper, received, *low);
  *high = k_select(k, is_upper, *high, received);
}

bool accumulators_can_transpose_quads(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  if (gemm_quant_bits(problem) || config->tile_n / config->warps_n % (4 * MAX_VECTOR_WIDTH)) return false;
  if (gemm_columns_per_point(problem->step) > 2) return true;
  return (problem->b_is_n_major || body_stores_halves(&problem->step->body)) &&
         body_vector_width(&problem->step->body, MAX_VECTOR_WIDTH) == MAX_VECTOR_WIDTH;
}

// Lanes that differ in this bit swap values of the fragments that differ in it.
static void transpose_lanes(const Accumulators *acc, int bit) {
  KirBuilder *k = acc->problem->gen->k;
  for (int i = 0; i < acc->fragments_m * acc->fragments_n * 4; i++) {
    if (i / 4 & bit) continue;
    Var lower = acc->first + i, upper = lower + 4 * bit;
    Val low = k_get(k, lower);
    Val high = k_get(k, upper);
    exchange(k, &low, &high, bit);
    k_set(k, lower, low);
    k_set(k, upper, high);
  }
}

void accumulators_transpose_quads(const Accumulators *acc) {
  for (int bit = 1; bit < 4; bit *= 2) transpose_lanes(acc, bit);
}

void accumulators_transpose_pairs(Accumulators *acc) {
  KirBuilder *k = acc->problem->gen->k;
  transpose_lanes(acc, 1);
  // The lanes of a quad now hold the runs 0, 2, 1 and 3.
  Val lane = k_modulo(k, k_thread(k), 4), moved = k_sub(k, k_modulo(k, lane, 2), k_over(k, lane, 2));
  acc->origin.column = k_add(k, acc->origin.column, k_times(k, moved, acc->run / acc->epilogue.width));
}

static Point swapped_point(const Accumulators *acc, Val chunk, int element) {
  KirBuilder *k = acc->problem->gen->k;
  Val fragment = k_over(k, chunk, 4 / acc->chunk), row = k_plus(k, k_modulo(k, chunk, 4 / acc->chunk), element / 2);
  Val block = acc->fragments_m > 1 ? k_over(k, fragment, acc->fragments_n) : k_int(k, 0);
  row = k_add(k, row, k_times(k, k_sub(k, fragment, k_times(k, block, acc->fragments_n)), FRAGMENT_COLUMNS));
  Val column = k_plus(k, k_times(k, block, acc->pitch / acc->epilogue.width), element % 2);
  return (Point){.at = {acc->origin.batch, k_add(k, acc->origin.row, row), k_add(k, acc->origin.column, column)}};
}

static Val row_at(const Accumulators *acc, Val row) {
  KirBuilder *k = acc->problem->gen->k;
  return k_add(k, acc->origin.row,
               k_add(k, k_times(k, k_over(k, row, 2), acc->pitch), k_times(k, k_modulo(k, row, 2), 8)));
}

static void load_moments(const Accumulators *acc) {
  Point *rows = acc->moments->rows;
  if (acc->moments->loaded) return;
  for (int row = 0; row < 2 * acc->fragments_m; row++) {
    rows[row].at[1] = row_at(acc, k_int(acc->problem->gen->k, row));
    rows[row].inside[1] = epilogue_row_mask(&acc->epilogue, rows[row].at[1]);
  }
  acc->moments->loaded = epilogue_load_moments(&acc->epilogue, rows, 2 * acc->fragments_m);
}

void accumulators_merge_moments(const Accumulators *acc) {
  if (!acc->moments || acc->moments->is_merged) return;
  load_moments(acc);
  epilogue_merge_moments(&acc->epilogue, acc->moments->rows, 2 * acc->fragments_m, acc->moments->loaded);
  acc->moments->is_merged = true;
}

static Point plain_point(const Accumulators *acc, Val chunk, int element) {
  KirBuilder *k = acc->problem->gen->k;
  Val run = k_over(k, chunk, acc->run / acc->chunk), row = k_modulo(k, run, (int64_t)2 * acc->fragments_m);
  Val along = k_times(k, k_modulo(k, chunk, acc->run / acc->chunk), acc->chunk / acc->epilogue.width);
  Val run_start = k_times(k, k_over(k, run, (int64_t)2 * acc->fragments_m), 4 * acc->run / acc->epilogue.width);
  Point point = {.at = {acc->origin.batch}};
  point.at[1] = row_at(acc, row);
  for (int i = 0; acc->moments && acc->moments->is_merged && i < 4 * acc->fragments_m; i++) {
    Val own = acc->moments->rows[i / 2].moments[i % 2], *moment = &point.moments[i % 2];
    *moment = *moment ? k_select(k, k_with(k, KIR_EQ, row, i / 2), own, *moment) : own;
  }
  int64_t number = 0;
  if (acc->rows && k_is_const(k, row, &number)) {
    point.at[1] = acc->rows[number].at;
    point.inside[1] = acc->rows[number].inside;
  }
  point.at[2] = k_plus(k, k_add(k, acc->origin.column, k_add(k, run_start, along)), element / acc->epilogue.width);
  return point;
}

static Point locate(const Accumulators *acc, Val chunk, int element) {
  Point point = (acc->is_swapped ? swapped_point : plain_point)(acc, chunk, element);
  if (!acc->rows) point.inside[1] = epilogue_row_mask(&acc->epilogue, point.at[1]);
  point.inside[2] = epilogue_column_mask(&acc->epilogue, point.at[2]);
  return point;
}

static void preload(const Accumulators *acc, Val first_chunk, int count, Preload which) {
  for (int chunk = 0; chunk < count; chunk++) {
    for (int element = 0; element < acc->chunk; element += acc->epilogue.width) {
      Point point = locate(acc, k_plus(acc->problem->gen->k, first_chunk, chunk), element);
      epilogue_preload(&acc->epilogue, &point, which);
    }
  }
}

void accumulators_prefetch(const Accumulators *acc, Val first_chunk, int count) {
  // Ping-pong hides the latency of its epilogues already.
  if (acc->epilogue.width < 4 || acc->problem->config.wgmma.is_ping_pong) return;
  for (int chunk = 0; chunk < count; chunk++) {
    Point point = locate(acc, k_plus(acc->problem->gen->k, first_chunk, chunk), 0);
    evaluator_prefetch(acc->epilogue.evaluator, &point);
  }
}

void accumulators_preload(const Accumulators *acc, Val first_chunk, int count, Preload which) {
  const Body *body = &acc->problem->step->body;
  int loads = 0;
  for (int i = 0; i < body->exprs.count; i++) loads += body->exprs.items[i]->kind == EXPR_LOAD;
  if (count * acc->chunk * MAX(loads, 2) <= 2 * EARLY_VALUES)
    preload(acc, first_chunk, count, which);
  else if (which == PRELOAD_ALL && config_uses_wgmma(&acc->problem->config))
    accumulators_prefetch(acc, first_chunk, count);
  if (which != PRELOAD_ALL || !acc->moments) return;
  load_moments(acc);
  // These loads queue behind those of all the stages, so the first wgmma should not wait for them.
  bool can_wait = 2 * acc->fragments_m * epilogue_moment_words(&acc->epilogue) <= EARLY_MOMENTS;
  if (!can_wait || !config_uses_wgmma(&acc->problem->config)) accumulators_merge_moments(acc);
}

// Where vectors do not divide N, rows are not aligned and the epilogue takes single elements or pairs. A warp's store
// would then write a few bytes in each of 8 rows. Returns the fragments along N that are better finished by lines.
static int fragments_in_lines(const Accumulators *acc) {
  const GemmProblem *problem = acc->problem;
  const Body *body = &problem->step->body;
  if (acc->epilogue.width > 2 || acc->is_swapped || problem->step->gemm.paired_columns) return 0;
  const Target *target = problem->gen->target;
  if ((target->is_portable && !target->has_fragments) || problem->typical_m < FRAGMENT_ROWS) return 0;
  if (acc->epilogue.width > 1 && dim_proves_multiple(problem->n, MAX_VECTOR_WIDTH)) return 0;
  Dim stride, rest;
  if (!dim_split_linear(body->stores.items[0].index, body->axes[2].variable, &stride, &rest) || !dim_is(stride, 1))
    return 0;
  return acc->fragments_n - acc->fragments_n % (LINE_FRAGMENTS * acc->epilogue.width);
}

// The row that the lanes of a quad hold.
static AccumulatorRow row_of_quad(const Accumulators *acc, int row, Val own_quad, int quad) {
  KirBuilder *k = acc->problem->gen->k;
  Val at = k_plus(k, k_sub(k, acc->rows ? acc->rows[row].at : row_at(acc, k_int(k, row)), own_quad), quad);
  if (!acc->rows) return (AccumulatorRow){at, epilogue_row_mask(&acc->epilogue, at)};
  if (!acc->rows[row].inside) return (AccumulatorRow){at, 0};
  Val is_inside = k_select(k, acc->rows[row].inside, k_int(k, 1), k_int(k, 0));
  return (AccumulatorRow){at, k_with(k, KIR_NE, k_shuffle(k, is_inside, k_int(k, 4 * quad)), 0)};
}

// Transposes a block of 8 rows and 32 vectors, so that a lane holds one vector of each row and each store fills a line.
// The lanes of quad i take the i-th vector that each lane held.
static void finish_by_lines(const Accumulators *acc, int first_fragment, int row, const AccumulatorRow *lines) {
  KirBuilder *k = acc->problem->gen->k;
  int width = acc->epilogue.width;
  Val values[2 * LINE_ROWS];
  for (int i = 0; i < width * LINE_ROWS; i++)
    values[i] = k_get(k, accumulators_fragment(acc, row / 2, first_fragment + i / 2) + row % 2 * 2 + i % 2);
  for (int bit = 1; bit < LINE_ROWS; bit *= 2)
    for (int i = 0; i < width * LINE_ROWS; i++)
      if (!(i / width & bit)) exchange(k, &values[i], &values[i + bit * width], 4 * bit);
  Val quad = accumulator_lane(k, acc->problem->type, k_modulo(k, k_thread(k), WARP_SIZE)).row;
  int run = acc->run / width;
  Val along = k_add(k, k_times(k, k_over(k, quad, run), (int64_t)4 * run), k_modulo(k, quad, run));
  Val column = k_plus(k, k_add(k, acc->origin.column, along), (int64_t)first_fragment * FRAGMENT_COLUMNS / width);
  Point points[LINE_ROWS];
  for (int i = 0; i < LINE_ROWS; i++) {
    points[i] = (Point){.at = {acc->origin.batch, lines[i].at, column}};
    points[i].inside[1] = lines[i].inside;
    points[i].inside[2] = epilogue_column_mask(&acc->epilogue, column);
    epilogue_preload(&acc->epilogue, &points[i], PRELOAD_ALL);
  }
  for (int i = 0; i < LINE_ROWS; i++) epilogue_run(&acc->epilogue, points[i], &values[i * width]);
}

// Returns the chunks that it has finished.
static int finish_lines(const Accumulators *acc) {
  KirBuilder *k = acc->problem->gen->k;
  int fragments = fragments_in_lines(acc);
  for (int row = 0; fragments && row < 2 * acc->fragments_m; row++) {
    Val quad = accumulator_lane(k, acc->problem->type, k_modulo(k, k_thread(k), WARP_SIZE)).row;
    AccumulatorRow lines[LINE_ROWS];
    for (int i = 0; i < LINE_ROWS; i++) lines[i] = row_of_quad(acc, row, quad, i);
    for (int fragment = 0; fragment < fragments; fragment += LINE_FRAGMENTS * acc->epilogue.width)
      finish_by_lines(acc, fragment, row, lines);
  }
  return fragments * acc->fragments_m * 4 / acc->chunk;
}

void accumulators_finish(const Accumulators *acc, Val first_chunk, int count, const ValVector *values) {
  KirBuilder *k = acc->problem->gen->k;
  accumulators_merge_moments(acc);
  int finished = values ? 0 : finish_lines(acc);
  for (int row = 0; acc->problem->step->gemm.norm.moments && row < 2 * acc->fragments_m; row++)
    epilogue_store_moments(&acc->epilogue, &acc->moments->rows[row],
                           k_with(k, KIR_EQ, k_binary(k, KIR_OR, acc->origin.column, first_chunk), 0));
  int batch = BATCH_VALUES / acc->chunk;
  Point *points = NEW(acc->problem->gen->arena, Point, batch);
  for (int chunk = finished; chunk < count; chunk++) {
    // ptxas cannot move a load above a store, so the loads are issued one batch ahead.
    if (chunk % batch == 0 || chunk == finished)
      preload(acc, k_plus(k, first_chunk, chunk), MIN(2 * batch, count - chunk), PRELOAD_ALL);
    ValVector results = values ? values[chunk] : accumulators_chunk(acc, chunk);
    if (acc->problem->step->gemm.block.rows) {
      Point *point = &points[chunk % batch];
      *point = locate(acc, k_plus(k, first_chunk, chunk), 0);
      point->result = results;
      if ((chunk + 1) % batch == 0 || chunk + 1 == count)
        epilogue_run_blocks(&acc->epilogue, points, chunk % batch + 1);
      continue;
    }
    for (int element = 0; element < acc->chunk; element += acc->epilogue.width)
      epilogue_run(&acc->epilogue, locate(acc, k_plus(k, first_chunk, chunk), element), &results.at[element]);
  }
}
