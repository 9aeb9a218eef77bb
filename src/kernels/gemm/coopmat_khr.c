// Products on cooperative matrices that are loaded from shared memory: those of subgroups, or a single set that spans
// the group. Their layout is hidden, so the sums pass through shared memory to the epilogue, which adds up the slices.
#include "kernels/gemm/mma_sync.h"
#include "kernels/primitives/coopmat.h"

enum { PITCH = PADDED_K_TILE_BYTES / VECTOR_BYTES, LOADS_IN_FLIGHT = 24, MOST_UNROLLED_ROUNDS = 12 };

typedef struct Loop {
  const GemmProblem *problem;
  const TileConfig *config;
  Gen *gen;
  KirBuilder *k;
  CoopmatShape unit;
  int threads, down, across; // a subgroup's matrices
  int sums, a, b;
  TileOrigin tile;
  Val slice, row, column; // the subgroup's place, counting subgroups
  Loader loader;
  // The epilogue takes the tile in strips, each with `strip` rows of matrices from every subgroup.
  Evaluator *epilogue;
  int strip, piece, lanes;
} Loop;

int coopmat_khr_threads(const GemmProblem *problem, const TileConfig *t) {
  return MAX(t->warps_m * t->warps_n * t->warps_k, t->coopmat.workgroup_warps) * problem->gen->target->subgroup_size;
}

static int k_tile_bytes(const TileConfig *t) { return (t->tile_m + t->tile_n) * PADDED_K_TILE_BYTES; }
static int sum_pitch(const TileConfig *t) { return t->tile_n / 4 + 2; }

int coopmat_khr_shared_bytes(const TileConfig *t) {
  int whole = t->warps_k * t->tile_m * sum_pitch(t) * VECTOR_BYTES;
  return MAX(t->stages * k_tile_bytes(t), t->warps_k > 1 || t->split_k > 1 || t->coopmat.workgroup_warps ? whole : 0);
}

static Dim round_count(const GemmProblem *problem, const TileConfig *t) {
  return dim_ceil_div(gemm_k_tiles(problem, t), dim_const((int64_t)t->split_k * t->stages));
}

// Only unrolled code can hold several rounds in registers, and only small tiles leave room for them.
int coopmat_khr_lookahead(const GemmProblem *problem, const TileConfig *t) {
  Dim rounds = round_count(problem, t);
  int threads = coopmat_khr_threads(problem, t), loads = t->stages * (t->tile_m + t->tile_n) * K_TILE_VECTORS / threads;
  if (problem->gen->target->is_software && !dim_is(rounds, 2)) return t->stages;
  if (!dim_is_const(rounds) || rounds.constant > MOST_UNROLLED_ROUNDS ||
      t->tile_m * t->tile_n * t->warps_k > 32 * threads)
    return t->stages;
  return t->stages * MAX(1, LOADS_IN_FLIGHT / loads);
}

// The copies wait in the result's registers until it is committed.
static Loader load_round(const Loop *l, Val round) {
  Loader loader = l->loader;
  for (int i = 0; i < l->config->stages; i++) {
    Val k_tile = k_plus(l->k, k_times(l->k, round, l->config->stages), i);
    Val stage = k_int(l->k, (int64_t)i * k_tile_bytes(l->config));
    loader_copy_a(&loader, k_tile, stage);
    loader_copy_b(&loader, k_tile, stage);
  }
  return loader;
}

static void load_b(const Loop *l, int matrix, Val first_piece, Val depth, int place) {
  KirBuilder *k = l->k;
  Val column = k_times(k, k_plus(k, k_times(k, l->column, l->across), place), l->unit.n);
  Val line = column, along = depth;
  if (l->problem->b_is_n_major) {
    line = k_add(k, k_times(k, k_over(k, column, PANEL_COLUMNS), PANEL_COLUMNS), depth);
    along = k_modulo(k, column, PANEL_COLUMNS);
  }
  Val piece = k_add(k, k_times(k, line, PITCH), k_over(k, along, l->problem->vector_length));
  coopmat_move(k, KIR_COOPMAT_LOAD, matrix, k_add(k, piece, first_piece), PITCH, !l->problem->b_is_n_major);
}

static void multiply_step(const Loop *l, Val step, int steps_a_k_tile) {
  KirBuilder *k = l->k;
  Val k_tile = k_times(k, k_over(k, step, steps_a_k_tile), k_tile_bytes(l->config) / VECTOR_BYTES);
  Val depth =
      k_times(k, k_add(k, l->slice, k_times(k, k_modulo(k, step, steps_a_k_tile), l->config->warps_k)), l->unit.k);
  Val corner =
      k_add(k, k_times(k, l->row, (int64_t)l->down * l->unit.m * PITCH), k_over(k, depth, l->problem->vector_length));
  for (int i = 0; i < l->down; i++)
    coopmat_move(k, KIR_COOPMAT_LOAD, l->a + i, k_plus(k, k_add(k, corner, k_tile), (int64_t)i * l->unit.m * PITCH),
                 PITCH, false);
  for (int j = 0; j < l->across; j++) {
    load_b(l, l->b + j, k_plus(k, k_tile, (int64_t)l->config->tile_m * PITCH), depth, j);
    for (int i = 0; i < l->down; i++) coopmat_multiply(k, l->sums + i * l->across + j, l->a + i, l->b + j);
  }
}

static void multiply_round(const Loop *l) {
  KirBuilder *k = l->k;
  int64_t depth = MIN(dim_high(l->problem->k), l->problem->tile_k);
  int steps_a_k_tile = (int)ceil_div(depth, (int64_t)l->unit.k * l->config->warps_k),
      steps = l->config->stages * steps_a_k_tile;
  // Software spells each product out in hundreds of instructions, so its kernels must hold few.
  if (l->gen->target->is_software) {
    multiply_step(l, k_for(k, k_int(k, 0), k_int(k, steps), k_int(k, 1)), steps_a_k_tile);
    k_end(k);
    return;
  }
  for (int step = 0; step < steps; step++) multiply_step(l, k_int(k, step), steps_a_k_tile);
}

static int strip_rows(const Loop *l) { return l->config->warps_m * l->strip * l->unit.m; }
static int strip_pieces(const Loop *l) { return strip_rows(l) * l->config->tile_n / l->piece; }
static int turn_count(const Loop *l) { return (int)ceil_div(strip_pieces(l), l->threads); }
static Val piece_number(const Loop *l, int turn) { return k_plus(l->k, k_thread(l->k), (int64_t)turn * l->threads); }

// No value unless the turn has more threads than pieces.
static Val has_piece(const Loop *l, int turn) {
  return strip_pieces(l) < (turn + 1) * l->threads ? k_with(l->k, KIR_LT, piece_number(l, turn), strip_pieces(l)) : 0;
}

static Point locate(const Loop *l, int strip, int turn, int lane) {
  KirBuilder *k = l->k;
  int pieces = l->config->tile_n / l->piece, band = l->strip * l->unit.m;
  Val line = k_over(k, piece_number(l, turn), pieces),
      along = k_modulo(k, l->threads % pieces ? piece_number(l, turn) : k_thread(k), pieces);
  if (l->strip < l->down)
    line = k_add(k, k_times(k, k_over(k, line, band), (int64_t)l->down * l->unit.m), k_modulo(k, line, band));
  Point point = {.at = {l->tile.batch, k_plus(k, k_add(k, l->tile.row, line), (int64_t)strip * band)}};
  along = k_plus(k, k_times(k, along, l->piece / l->lanes), lane / l->lanes);
  point.at[2] = k_add(k, k_over(k, l->tile.column, l->lanes), along);
  point.inside[1] = k_both(k, has_piece(l, turn), gen_below(l->gen, point.at[1], l->problem->m, l->config->tile_m));
  point.inside[2] = gen_below(l->gen, point.at[2], evaluator_extent(l->epilogue, 2), l->config->tile_n / l->lanes);
  return point;
}

static void preload(const Loop *l, int strip) {
  for (int turn = 0; turn < turn_count(l); turn++) {
    for (int lane = 0; lane < l->piece; lane += l->lanes) {
      Point point = locate(l, strip, turn, lane);
      evaluator_preload(l->epilogue, &point, PRELOAD_ALL);
    }
  }
}

static void run_unrolled(const Loop *l, Val first, int rounds, int ahead) {
  Loader *loads = NEW(l->gen->arena, Loader, rounds);
  for (int round = 0; round < MIN(ahead, rounds); round++) loads[round] = load_round(l, k_plus(l->k, first, round));
  if (l->strip == l->down && turn_count(l) <= 2) preload(l, 0);
  for (int round = 0; round < rounds; round++) {
    loader_commit(&loads[round]);
    if (round + ahead < rounds) loads[round + ahead] = load_round(l, k_plus(l->k, first, round + ahead));
    k_do(l->k, KIR_BARRIER);
    multiply_round(l);
    k_do(l->k, KIR_BARRIER);
  }
}

static void run_main_loop(const Loop *l, Val part) {
  KirBuilder *k = l->k;
  Dim rounds = round_count(l->problem, l->config);
  Val count = gen_size(l->gen, rounds), first = k_mul(k, part, count);
  int ahead = coopmat_khr_lookahead(l->problem, l->config) / l->config->stages;
  if (ahead > 1 || dim_is(rounds, 1)) {
    run_unrolled(l, first, (int)rounds.constant, ahead);
    return;
  }
  Loader loads = load_round(l, first);
  loader_commit(&loads);
  Val next = k_for(k, k_int(k, 1), count, k_int(k, 1));
  loads = load_round(l, k_add(k, first, next));
  k_do(k, KIR_BARRIER);
  multiply_round(l);
  k_do(k, KIR_BARRIER);
  loader_commit(&loads);
  k_end(k);
  k_do(k, KIR_BARRIER);
  multiply_round(l);
  k_do(k, KIR_BARRIER);
}

// Shared memory then holds [slice, row of the strip, column].
static void share_strip(const Loop *l, int strip) {
  KirBuilder *k = l->k;
  int pitch = sum_pitch(l->config), width = l->unit.n / 4;
  Val line = k_add(k, k_times(k, l->slice, strip_rows(l)), k_times(k, l->row, (int64_t)l->strip * l->unit.m));
  Val corner = k_add(k, k_times(k, line, pitch), k_times(k, l->column, (int64_t)l->across * width));
  if (strip) k_do(k, KIR_BARRIER);
  for (int i = 0; i < l->strip; i++)
    for (int j = 0; j < l->across; j++)
      coopmat_move(k, KIR_COOPMAT_STORE, l->sums + (strip * l->strip + i) * l->across + j,
                   k_plus(k, corner, i * l->unit.m * pitch + j * width), pitch, false);
  k_do(k, KIR_BARRIER);
}

static ValVector add_parts(const Loop *l, KirAddress address, int parts, int64_t part_bytes) {
  Sums adder = {.problem = l->problem, .piece = l->piece};
  ValVector total = {{0}};
  for (int i = 0; i < parts; i++, address.displacement += part_bytes)
    sums_add_stored(&adder, &total, address, VECTOR_BYTES);
  return total;
}

// Spare threads repeat the pieces of others.
static Val clamped_piece(const Loop *l, int turn) {
  return has_piece(l, turn) ? k_modulo(l->k, piece_number(l, turn), strip_pieces(l)) : piece_number(l, turn);
}

static ValVector add_slices(const Loop *l, int turn) {
  KirBuilder *k = l->k;
  int pieces = l->config->tile_n / l->piece, pitch = sum_pitch(l->config);
  Val number = clamped_piece(l, turn);
  Val place =
      k_add(k, k_times(k, k_over(k, number, pieces), pitch), k_times(k, k_modulo(k, number, pieces), l->piece / 4));
  return add_parts(l, (KirAddress){KIR_SHARED, place, VECTOR_BYTES, 0}, l->config->warps_k,
                   (int64_t)strip_rows(l) * pitch * VECTOR_BYTES);
}

// Opens a branch that only the last part to arrive takes.
static void join_parts(const Loop *l, Val part, ValVector *totals) {
  KirBuilder *k = l->k;
  int64_t split = l->config->split_k, words = (int64_t)l->config->tile_m * l->config->tile_n;
  gen_reserve_split_reduction(l->gen, gemm_tile_count(l->problem), split * words * 4);
  Val start = k_times(k, k_group(k, 0), split * words), own = k_add(k, start, k_times(k, part, words));
  for (int turn = 0; turn < turn_count(l); turn++) {
    KirAddress to = gen_launch_word(l->gen, LAUNCH_SCRATCH, k_add(k, own, k_times(k, piece_number(l, turn), l->piece)));
    for (int i = 0; i < l->piece; i += 4, to.displacement += VECTOR_BYTES)
      elements_store(k, DT_F32, to, 4, &totals[turn].at[i], has_piece(l, turn));
  }
  k_if(k, gen_arrives_last(l->gen, k_group(k, 0), (int)split));
  for (int turn = 0; turn < turn_count(l); turn++) {
    Val index = k_add(k, start, k_times(k, clamped_piece(l, turn), l->piece));
    totals[turn] = add_parts(l, gen_launch_word(l->gen, LAUNCH_SCRATCH, index), (int)split, words * 4);
  }
}

static void finish_strip(const Loop *l, int strip, Val part) {
  const Body *body = &l->problem->step->body;
  ValVector *totals = NEW(l->gen->arena, ValVector, turn_count(l));
  preload(l, strip);
  share_strip(l, strip);
  for (int turn = 0; turn < turn_count(l); turn++) totals[turn] = add_slices(l, turn);
  if (l->config->split_k > 1) join_parts(l, part, totals);
  for (int turn = 0; turn < turn_count(l); turn++) {
    for (int lane = 0; lane < l->piece; lane += l->lanes) {
      Point point = locate(l, strip, turn, lane);
      for (int i = 0; i < l->lanes; i++) point.result.at[i] = totals[turn].at[lane + i];
      for (int i = 0; i < body->stores.count; i++) evaluator_store(l->epilogue, &point, &body->stores.items[i], 0);
    }
  }
  if (l->config->split_k > 1) k_end(l->k);
}

static void declare(Loop *l) {
  const TileConfig *t = l->config;
  CoopmatShape unit = l->unit;
  l->down = t->tile_m / t->warps_m / unit.m;
  l->across = t->tile_n / t->warps_n / unit.n;
  l->sums =
      coopmat_declare(l->gen, (KirCoopmat){DT_F32, unit.m, unit.n, KIR_COOPMAT_ACCUMULATOR, t->coopmat.workgroup_warps},
                      l->down * l->across);
  l->a =
      coopmat_declare(l->gen, (KirCoopmat){DT_F16, unit.m, unit.k, KIR_COOPMAT_A, t->coopmat.workgroup_warps}, l->down);
  l->b = coopmat_declare(l->gen, (KirCoopmat){DT_F16, unit.k, unit.n, KIR_COOPMAT_B, t->coopmat.workgroup_warps},
                         l->across);
  for (int i = 0; i < l->down * l->across; i++) coopmat_fill(l->k, l->sums + i, 0);
  int bytes = coopmat_khr_shared_bytes(t);
  l->strip = l->down;
  while (l->strip > 1 && (l->down % l->strip || t->warps_k * strip_rows(l) * sum_pitch(t) * VECTOR_BYTES > bytes))
    l->strip--;
  k_shared(l->k, MAX(bytes, t->warps_k * strip_rows(l) * sum_pitch(t) * VECTOR_BYTES), VECTOR_BYTES);
  l->piece = strip_rows(l) * t->tile_n >= MAX_VECTOR_WIDTH * l->threads ? MAX_VECTOR_WIDTH : MAX_VECTOR_WIDTH / 2;
  l->lanes = body_vector_width(&l->problem->step->body, l->piece);
  l->epilogue = evaluator_create(l->gen, &l->problem->step->body, l->lanes);
}

void generate_subgroup_loop(const GemmProblem *problem) {
  const TileConfig *t = &problem->config;
  Gen *gen = problem->gen;
  Loop l = {problem, t, gen, .unit = gen->target->subgroup_coopmat, .threads = coopmat_khr_threads(problem, t)};
  if (t->coopmat.workgroup_warps) l.unit = (CoopmatShape){t->tile_m, t->tile_n, problem->tile_k};
  KirBuilder *k = l.k = gemm_begin_kernel(problem, l.threads);
  gen_grid(gen, gemm_tile_count(problem), dim_const(t->split_k), dim_const(1));
  declare(&l);
  Val subgroup = t->coopmat.workgroup_warps ? k_int(k, 0) : k_over(k, k_thread(k), gen->target->subgroup_size);
  Val part = t->split_k > 1 ? k_group(k, 1) : k_int(k, 0);
  l.slice = k_over(k, subgroup, (int64_t)t->warps_m * t->warps_n);
  l.row = k_modulo(k, k_over(k, subgroup, t->warps_n), t->warps_m);
  l.column = k_modulo(k, subgroup, t->warps_n);
  l.tile = gemm_tile_origin(problem, k_group(k, 0));
  l.loader = loader_create(problem, &l.tile, l.threads, 2);
  l.loader.row_bytes = PADDED_K_TILE_BYTES;
  l.loader.shared_byte =
      k_times(k, k_add(k, k_times(k, k_over(k, k_thread(k), K_TILE_VECTORS), PITCH), l.loader.piece), VECTOR_BYTES);
  l.loader.may_overrun = !dim_proves_multiple(problem->k, (int64_t)problem->tile_k * t->stages * t->split_k);
  gen_await_inputs(gen);
  run_main_loop(&l, part);
  for (int strip = 0; strip < l.down / l.strip; strip++) finish_strip(&l, strip, part);
}
