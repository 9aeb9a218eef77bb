// Products on cooperative matrices that are loaded from shared memory: those of subgroups, or a single set that spans
// the group. Their layout is hidden, so the sums pass through shared memory to the epilogue, which adds up the slices.
#include "kernels/gemm/mma_sync.h"
#include "kernels/primitives/coopmat.h"

enum { PITCH = PADDED_SLAB_BYTES / VECTOR_BYTES, LOADS_IN_FLIGHT = 24, MOST_UNROLLED_ROUNDS = 12 };

typedef struct Loop {
  const Product *product;
  const Tiling *tiling;
  Gen *gen;
  KirBuilder *k;
  MatrixSides unit;
  int threads, down, across; // a subgroup's matrices
  int sums, a, b;
  Tile tile;
  Val slice, row, column; // the subgroup's place, counting subgroups
  Loader loader;
  // The epilogue takes the tile in strips, each with `strip` rows of matrices from every subgroup.
  Evaluator *epilogue;
  int strip, piece, lanes;
} Loop;

int subgroup_loop_threads(const Product *product, const Tiling *t) {
  return MAX(t->down * t->across * t->slices, t->team) * product->gen->target->subgroup_size;
}

static int slab_bytes(const Tiling *t) { return (t->rows + t->columns) * PADDED_SLAB_BYTES; }
static int sum_pitch(const Tiling *t) { return t->columns / 4 + 2; }

int subgroup_loop_shared_bytes(const Tiling *t) {
  int whole = t->slices * t->rows * sum_pitch(t) * VECTOR_BYTES;
  return MAX(t->stages * slab_bytes(t), t->slices > 1 || t->split > 1 || t->team ? whole : 0);
}

static Dim round_count(const Product *product, const Tiling *t) {
  return dim_ceil_div(product_slabs(product, LOOP_SUBGROUPS), dim_const((int64_t)t->split * t->stages));
}

// Only unrolled code can hold several rounds in registers, and only small tiles leave room for them.
int subgroup_loop_depth(const Product *product, const Tiling *t) {
  Dim rounds = round_count(product, t);
  int threads = subgroup_loop_threads(product, t), loads = t->stages * (t->rows + t->columns) * SLAB_PIECES / threads;
  if (product->gen->target->is_software && !dim_is(rounds, 2)) return t->stages;
  if (!dim_is_const(rounds) || rounds.constant > MOST_UNROLLED_ROUNDS ||
      t->rows * t->columns * t->slices > 32 * threads)
    return t->stages;
  return t->stages * MAX(1, LOADS_IN_FLIGHT / loads);
}

// The copies wait in the result's registers until it is committed.
static Loader load_round(const Loop *l, Val round) {
  Loader loader = l->loader;
  for (int i = 0; i < l->tiling->stages; i++) {
    Val slab = k_plus(l->k, k_times(l->k, round, l->tiling->stages), i);
    Val stage = k_int(l->k, (int64_t)i * slab_bytes(l->tiling));
    loader_copy_a(&loader, slab, stage);
    loader_copy_b(&loader, slab, stage);
  }
  return loader;
}

static void load_b(const Loop *l, int matrix, Val first_piece, Val depth, int place) {
  KirBuilder *k = l->k;
  Val column = k_times(k, k_plus(k, k_times(k, l->column, l->across), place), l->unit.columns);
  Val line = column, along = depth;
  if (l->product->b_is_transposed) {
    line = k_add(k, k_times(k, k_over(k, column, PANEL_COLUMNS), PANEL_COLUMNS), depth);
    along = k_modulo(k, column, PANEL_COLUMNS);
  }
  Val piece = k_add(k, k_times(k, line, PITCH), k_over(k, along, l->product->unit));
  matrix_move(k, KIR_MATRIX_LOAD, matrix, k_add(k, piece, first_piece), PITCH, !l->product->b_is_transposed);
}

static void multiply_step(const Loop *l, Val step, int steps_a_slab) {
  KirBuilder *k = l->k;
  Val slab = k_times(k, k_over(k, step, steps_a_slab), slab_bytes(l->tiling) / VECTOR_BYTES);
  Val depth =
      k_times(k, k_add(k, l->slice, k_times(k, k_modulo(k, step, steps_a_slab), l->tiling->slices)), l->unit.depth);
  Val corner =
      k_add(k, k_times(k, l->row, (int64_t)l->down * l->unit.rows * PITCH), k_over(k, depth, l->product->unit));
  for (int i = 0; i < l->down; i++)
    matrix_move(k, KIR_MATRIX_LOAD, l->a + i, k_plus(k, k_add(k, corner, slab), (int64_t)i * l->unit.rows * PITCH),
                PITCH, false);
  for (int j = 0; j < l->across; j++) {
    load_b(l, l->b + j, k_plus(k, slab, (int64_t)l->tiling->rows * PITCH), depth, j);
    for (int i = 0; i < l->down; i++) matrix_multiply(k, l->sums + i * l->across + j, l->a + i, l->b + j);
  }
}

static void multiply_round(const Loop *l) {
  KirBuilder *k = l->k;
  int64_t depth = MIN(dim_high(l->product->depth), l->product->slab_depth);
  int steps_a_slab = (int)ceil_div(depth, (int64_t)l->unit.depth * l->tiling->slices),
      steps = l->tiling->stages * steps_a_slab;
  // Software spells each product out in hundreds of instructions, so its kernels must hold few.
  if (l->gen->target->is_software) {
    multiply_step(l, k_for(k, k_int(k, 0), k_int(k, steps), k_int(k, 1)), steps_a_slab);
    k_end(k);
    return;
  }
  for (int step = 0; step < steps; step++) multiply_step(l, k_int(k, step), steps_a_slab);
}

static int strip_rows(const Loop *l) { return l->tiling->down * l->strip * l->unit.rows; }
static int strip_pieces(const Loop *l) { return strip_rows(l) * l->tiling->columns / l->piece; }
static int turn_count(const Loop *l) { return (int)ceil_div(strip_pieces(l), l->threads); }
static Val piece_number(const Loop *l, int turn) { return k_plus(l->k, k_thread(l->k), (int64_t)turn * l->threads); }

// No value unless the turn has more threads than pieces.
static Val has_piece(const Loop *l, int turn) {
  return strip_pieces(l) < (turn + 1) * l->threads ? k_with(l->k, KIR_LT, piece_number(l, turn), strip_pieces(l)) : 0;
}

static Point locate(const Loop *l, int strip, int turn, int lane) {
  KirBuilder *k = l->k;
  int pieces = l->tiling->columns / l->piece, band = l->strip * l->unit.rows;
  Val line = k_over(k, piece_number(l, turn), pieces),
      along = k_modulo(k, l->threads % pieces ? piece_number(l, turn) : k_thread(k), pieces);
  if (l->strip < l->down)
    line = k_add(k, k_times(k, k_over(k, line, band), (int64_t)l->down * l->unit.rows), k_modulo(k, line, band));
  Point point = {.at = {l->tile.batch, k_plus(k, k_add(k, l->tile.row, line), (int64_t)strip * band)}};
  along = k_plus(k, k_times(k, along, l->piece / l->lanes), lane / l->lanes);
  point.at[2] = k_add(k, k_over(k, l->tile.column, l->lanes), along);
  point.inside[1] = k_both(k, has_piece(l, turn), gen_below(l->gen, point.at[1], l->product->rows, l->tiling->rows));
  point.inside[2] = gen_below(l->gen, point.at[2], evaluator_extent(l->epilogue, 2), l->tiling->columns / l->lanes);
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
  Dim rounds = round_count(l->product, l->tiling);
  Val count = gen_size(l->gen, rounds), first = k_mul(k, part, count);
  int ahead = subgroup_loop_depth(l->product, l->tiling) / l->tiling->stages;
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
  int pitch = sum_pitch(l->tiling), width = l->unit.columns / 4;
  Val line = k_add(k, k_times(k, l->slice, strip_rows(l)), k_times(k, l->row, (int64_t)l->strip * l->unit.rows));
  Val corner = k_add(k, k_times(k, line, pitch), k_times(k, l->column, (int64_t)l->across * width));
  if (strip) k_do(k, KIR_BARRIER);
  for (int i = 0; i < l->strip; i++)
    for (int j = 0; j < l->across; j++)
      matrix_move(k, KIR_MATRIX_STORE, l->sums + (strip * l->strip + i) * l->across + j,
                  k_plus(k, corner, i * l->unit.rows * pitch + j * width), pitch, false);
  k_do(k, KIR_BARRIER);
}

static Lanes add_parts(const Loop *l, KirAddress address, int parts, int64_t part_bytes) {
  Sums adder = {.product = l->product, .piece = l->piece};
  Lanes total = {{0}};
  for (int i = 0; i < parts; i++, address.displacement += part_bytes)
    sums_add_stored(&adder, &total, address, VECTOR_BYTES);
  return total;
}

// Spare threads repeat the pieces of others.
static Val clamped_piece(const Loop *l, int turn) {
  return has_piece(l, turn) ? k_modulo(l->k, piece_number(l, turn), strip_pieces(l)) : piece_number(l, turn);
}

static Lanes add_slices(const Loop *l, int turn) {
  KirBuilder *k = l->k;
  int pieces = l->tiling->columns / l->piece, pitch = sum_pitch(l->tiling);
  Val number = clamped_piece(l, turn);
  Val place =
      k_add(k, k_times(k, k_over(k, number, pieces), pitch), k_times(k, k_modulo(k, number, pieces), l->piece / 4));
  return add_parts(l, (KirAddress){KIR_SHARED, place, VECTOR_BYTES, 0}, l->tiling->slices,
                   (int64_t)strip_rows(l) * pitch * VECTOR_BYTES);
}

// Opens a branch that only the last part to arrive takes.
static void join_parts(const Loop *l, Val part, Lanes *totals) {
  KirBuilder *k = l->k;
  int64_t split = l->tiling->split, words = (int64_t)l->tiling->rows * l->tiling->columns;
  gen_reserve_meeting(l->gen, product_tile_count(l->product), split * words * 4);
  Val start = k_times(k, k_group(k, 0), split * words), own = k_add(k, start, k_times(k, part, words));
  for (int turn = 0; turn < turn_count(l); turn++) {
    KirAddress to = gen_own_word(l->gen, LAUNCH_SCRATCH, k_add(k, own, k_times(k, piece_number(l, turn), l->piece)));
    for (int i = 0; i < l->piece; i += 4, to.displacement += VECTOR_BYTES)
      elements_store(k, DT_F32, to, 4, &totals[turn].at[i], has_piece(l, turn));
  }
  k_if(k, gen_arrives_last(l->gen, k_group(k, 0), (int)split));
  for (int turn = 0; turn < turn_count(l); turn++) {
    Val index = k_add(k, start, k_times(k, clamped_piece(l, turn), l->piece));
    totals[turn] = add_parts(l, gen_own_word(l->gen, LAUNCH_SCRATCH, index), (int)split, words * 4);
  }
}

static void finish_strip(const Loop *l, int strip, Val part) {
  const Body *body = &l->product->step->body;
  Lanes *totals = NEW(l->gen->arena, Lanes, turn_count(l));
  preload(l, strip);
  share_strip(l, strip);
  for (int turn = 0; turn < turn_count(l); turn++) totals[turn] = add_slices(l, turn);
  if (l->tiling->split > 1) join_parts(l, part, totals);
  for (int turn = 0; turn < turn_count(l); turn++) {
    for (int lane = 0; lane < l->piece; lane += l->lanes) {
      Point point = locate(l, strip, turn, lane);
      for (int i = 0; i < l->lanes; i++) point.result.at[i] = totals[turn].at[lane + i];
      for (int i = 0; i < body->stores.count; i++) evaluator_store(l->epilogue, &point, &body->stores.items[i], 0);
    }
  }
  if (l->tiling->split > 1) k_end(l->k);
}

static void declare(Loop *l) {
  const Tiling *t = l->tiling;
  MatrixSides unit = l->unit;
  l->down = t->rows / t->down / unit.rows;
  l->across = t->columns / t->across / unit.columns;
  l->sums = matrices_declare(l->gen, (KirMatrix){DT_F32, unit.rows, unit.columns, KIR_MATRIX_SUMS, t->team},
                             l->down * l->across);
  l->a = matrices_declare(l->gen, (KirMatrix){DT_F16, unit.rows, unit.depth, KIR_MATRIX_A, t->team}, l->down);
  l->b = matrices_declare(l->gen, (KirMatrix){DT_F16, unit.depth, unit.columns, KIR_MATRIX_B, t->team}, l->across);
  for (int i = 0; i < l->down * l->across; i++) matrix_fill(l->k, l->sums + i, 0);
  int bytes = subgroup_loop_shared_bytes(t);
  l->strip = l->down;
  while (l->strip > 1 && (l->down % l->strip || t->slices * strip_rows(l) * sum_pitch(t) * VECTOR_BYTES > bytes))
    l->strip--;
  k_shared(l->k, MAX(bytes, t->slices * strip_rows(l) * sum_pitch(t) * VECTOR_BYTES), VECTOR_BYTES);
  l->piece = strip_rows(l) * t->columns >= MAX_LANES * l->threads ? MAX_LANES : MAX_LANES / 2;
  l->lanes = body_lanes(&l->product->step->body, l->piece);
  l->epilogue = evaluator_create(l->gen, &l->product->step->body, l->lanes);
}

void generate_subgroup_loop(const Product *product) {
  const Tiling *t = &product->tiling;
  Gen *gen = product->gen;
  Loop l = {product, t, gen, .unit = gen->target->subgroup_matrix, .threads = subgroup_loop_threads(product, t)};
  if (t->team) l.unit = (MatrixSides){t->rows, t->columns, product->slab_depth};
  KirBuilder *k = l.k = product_begin(product, l.threads);
  gen_grid(gen, product_tile_count(product), dim_const(t->split), dim_const(1));
  declare(&l);
  Val subgroup = t->team ? k_int(k, 0) : k_over(k, k_thread(k), gen->target->subgroup_size);
  Val part = t->split > 1 ? k_group(k, 1) : k_int(k, 0);
  l.slice = k_over(k, subgroup, (int64_t)t->down * t->across);
  l.row = k_modulo(k, k_over(k, subgroup, t->across), t->down);
  l.column = k_modulo(k, subgroup, t->across);
  l.tile = product_tile(product, k_group(k, 0));
  l.loader = loader_create(product, &l.tile, l.threads, 2);
  l.loader.row_bytes = PADDED_SLAB_BYTES;
  l.loader.shared_byte =
      k_times(k, k_add(k, k_times(k, k_over(k, k_thread(k), SLAB_PIECES), PITCH), l.loader.piece), VECTOR_BYTES);
  l.loader.may_overrun = !dim_proves_multiple(product->depth, (int64_t)product->slab_depth * t->stages * t->split);
  gen_await_inputs(gen);
  run_main_loop(&l, part);
  for (int strip = 0; strip < l.down / l.strip; strip++) finish_strip(&l, strip, part);
}
