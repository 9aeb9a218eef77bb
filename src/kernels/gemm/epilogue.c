// The accumulators of a product, and its epilogue.
#include "kernels/gemm/gemm.h"

// Values whose epilogue loads may wait in registers: through the main loop, and from one batch of stores to the next.
enum { EARLY_VALUES = 64, BATCH_VALUES = 32 };

Val staged_column(KirBuilder *k, Val row, int run) {
  if (run == 2) return row;
  Val fragment = k_modulo(k, k_over(k, row, FRAGMENT_COLUMNS), run / 2), quad = k_modulo(k, k_over(k, row, 2), 4);
  Val block = k_times(k, k_over(k, row, (int64_t)4 * run), (int64_t)4 * run);
  return k_add(k, block, k_add(k, k_add(k, k_times(k, quad, run), k_times(k, fragment, 2)), k_modulo(k, row, 2)));
}

Sums sums_create(const GemmProblem *problem, int down, int across, int pitch, int run) {
  Gen *gen = problem->gen;
  Sums sums = {.problem = problem, .down = down, .across = across, .pitch = pitch, .run = run, .piece = run};
  sums.is_swapped = problem->config.wgmma_quant.weight_stages > 0;
  if (sums.is_swapped) sums.piece = 4;
  // A cluster deals the pieces out among its groups.
  while (config_uses_wgmma(&problem->config) && sums_piece_count(&sums) % problem->config.split_k) sums.piece /= 2;
  CHECK(sums.piece >= 2);
  sums.lanes = body_vector_width(&problem->step->body, MIN(sums.piece, run));
  sums.evaluator = evaluator_create(gen, &problem->step->body, sums.lanes);
  sums.first = k_variables(gen->k, kir_accumulator_type(problem->type), down * across * 4);
  return sums;
}

void sums_start(Sums *sums, const TileOrigin *tile, Val row, Val column) {
  KirBuilder *k = sums->problem->gen->k;
  Val lane = k_modulo(k, k_thread(k), WARP_SIZE);
  Val quad = k_over(k, lane, 4), place = k_modulo(k, lane, 4);
  sums->corner =
      (TileOrigin){tile->batch, k_add(k, k_add(k, tile->row, row), sums->is_swapped ? k_times(k, place, 2) : quad),
                   k_add(k, k_over(k, k_add(k, tile->column, column), sums->lanes),
                         k_times(k, sums->is_swapped ? quad : place, sums->run / sums->lanes))};
  for (int i = 0; i < sums->down * sums->across * 4; i++)
    k_set(k, sums->first + i, element_literal(k, gemm_accumulator_type(sums->problem), (Scalar){0}));
}

// A thread's values are numbered by run of columns, then by row, then along the run, so that rows share their biases.
static Var variable_of(const Sums *sums, int value) {
  if (sums->is_swapped) return sums->first + value / 4 * 4 + value % 2 * 2 + value / 2 % 2;
  int along = value % sums->run, row = value / sums->run % (2 * sums->down);
  int across = value / sums->run / (2 * sums->down) * (sums->run / 2) + along / 2;
  return sums_fragment(sums, row / 2, across) + row % 2 * 2 + along % 2;
}

ValVector sums_piece(const Sums *sums, int piece) {
  ValVector values = {{0}};
  for (int i = 0; i < sums->piece; i++)
    values.at[i] = k_get(sums->problem->gen->k, variable_of(sums, piece * sums->piece + i));
  return values;
}

void sums_exchange(const Sums *sums) {
  KirBuilder *k = sums->problem->gen->k;
  for (int bit = 1; bit < 4; bit *= 2) {
    Val is_upper = k_with(k, KIR_NE, k_with(k, KIR_AND, k_thread(k), bit), 0);
    for (int i = 0; i < sums->down * sums->across * 4; i++) {
      if (i / 4 & bit) continue;
      Var lower = sums->first + i, upper = lower + 4 * bit;
      Val low = k_get(k, lower);
      Val high = k_get(k, upper);
      Val received = k_shuffle_xor(k, k_select(k, is_upper, low, high), bit);
      k_set(k, lower, k_select(k, is_upper, received, low));
      k_set(k, upper, k_select(k, is_upper, high, received));
    }
  }
}

static Point swapped_point(const Sums *sums, Val piece, int lane) {
  KirBuilder *k = sums->problem->gen->k;
  Val fragment = k_over(k, piece, 4 / sums->piece), row = k_plus(k, k_modulo(k, piece, 4 / sums->piece), lane / 2);
  Val block = sums->down > 1 ? k_over(k, fragment, sums->across) : k_int(k, 0);
  row = k_add(k, row, k_times(k, k_sub(k, fragment, k_times(k, block, sums->across)), FRAGMENT_COLUMNS));
  Val column = k_plus(k, k_times(k, block, sums->pitch / sums->lanes), lane % 2);
  return (Point){.at = {sums->corner.batch, k_add(k, sums->corner.row, row), k_add(k, sums->corner.column, column)}};
}

static Point upright_point(const Sums *sums, Val piece, int lane) {
  KirBuilder *k = sums->problem->gen->k;
  Val run = k_over(k, piece, sums->run / sums->piece), row = k_modulo(k, run, (int64_t)2 * sums->down);
  Val along = k_times(k, k_modulo(k, piece, sums->run / sums->piece), sums->piece / sums->lanes);
  Val across = k_times(k, k_over(k, run, (int64_t)2 * sums->down), 4 * sums->run / sums->lanes);
  Point point = {.at = {sums->corner.batch}};
  point.at[1] = k_add(k, sums->corner.row,
                      k_add(k, k_times(k, k_over(k, row, 2), sums->pitch), k_times(k, k_modulo(k, row, 2), 8)));
  int64_t number = 0;
  if (sums->rows && k_is_const(k, row, &number)) {
    point.at[1] = sums->rows[number].at;
    point.inside[1] = sums->rows[number].inside;
  }
  point.at[2] = k_plus(k, k_add(k, sums->corner.column, k_add(k, across, along)), lane / sums->lanes);
  return point;
}

static Point locate(const Sums *sums, Val piece, int lane) {
  const GemmProblem *problem = sums->problem;
  Point point = (sums->is_swapped ? swapped_point : upright_point)(sums, piece, lane);
  if (!sums->rows) point.inside[1] = gen_below(problem->gen, point.at[1], problem->m, problem->config.tile_m);
  point.inside[2] =
      gen_below(problem->gen, point.at[2], evaluator_extent(sums->evaluator, 2), problem->config.tile_n / sums->lanes);
  return point;
}

static void preload(const Sums *sums, Val first_piece, int count, Preload which) {
  for (int piece = 0; piece < count; piece++) {
    for (int lane = 0; lane < sums->piece; lane += sums->lanes) {
      Point point = locate(sums, k_plus(sums->problem->gen->k, first_piece, piece), lane);
      evaluator_preload(sums->evaluator, &point, which);
    }
  }
}

void sums_preload(const Sums *sums, Val first_piece, int count, Preload which) {
  const Body *body = &sums->problem->step->body;
  int loads = 0;
  for (int i = 0; i < body->exprs.count; i++) loads += body->exprs.items[i]->kind == EXPR_LOAD;
  if (count * sums->piece * MAX(loads, 2) <= 2 * EARLY_VALUES) preload(sums, first_piece, count, which);
}

void sums_finish(const Sums *sums, Val first_piece, int count, const ValVector *values) {
  KirBuilder *k = sums->problem->gen->k;
  const Body *body = &sums->problem->step->body;
  int batch = BATCH_VALUES / sums->piece;
  for (int piece = 0; piece < count; piece++) {
    // The assembler cannot move a load above a store, so loads go one batch ahead.
    if (piece % batch == 0) preload(sums, k_plus(k, first_piece, piece), MIN(2 * batch, count - piece), PRELOAD_ALL);
    ValVector results = values ? values[piece] : sums_piece(sums, piece);
    for (int lane = 0; lane < sums->piece; lane += sums->lanes) {
      Point point = locate(sums, k_plus(k, first_piece, piece), lane);
      for (int i = 0; i < sums->lanes; i++) point.result.at[i] = results.at[lane + i];
      for (int i = 0; i < body->stores.count; i++) evaluator_store(sums->evaluator, &point, &body->stores.items[i], 0);
    }
  }
}

void sums_add_stored(const Sums *sums, ValVector *total, KirAddress address, int stride) {
  KirBuilder *k = sums->problem->gen->k;
  int part = MIN(sums->piece, 4);
  for (int first = 0; first < sums->piece; first += part, address.displacement += stride) {
    Val words =
        address.buffer == KIR_SHARED ? k_load(k, address, 4 * part, 0) : k_load_coherent(k, address, 4 * part, 0);
    for (int i = 0; i < part; i++) {
      Val value = element_unpack(k, gemm_accumulator_type(sums->problem), words, i), *sum = &total->at[first + i];
      *sum = *sum ? k_add(k, *sum, value) : value;
    }
  }
}
