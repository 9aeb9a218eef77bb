// Attention on the cooperative matrices of subgroups. Scores pass through shared memory to teams of threads, one for
// each query, and come back as weights, with a matrix of the factors by which the outputs must shrink.
#include <math.h>

#include "kernels/attention/split_kv.h"
#include "kernels/primitives/coopmat.h"
#include "kernels/primitives/fragments.h"

enum { UNIT = 8, RUN = TEAM_RUN, MOST_KEYS = 128 };

// Rows of a matrix in shared memory. Both numbers count pieces.
typedef struct Area {
  int first, pitch;
} Area;

typedef struct Attention {
  Scores s;
  CoopmatShape unit;
  int threads, team, down, across; // the subgroups
  Area q, k, v, scores, weights, factors, outputs;
  int pieces;      // of shared memory
  Val row, column; // the subgroup's first query in the block, and its place across
  Teams teams;
  int queries, a, b, sums, output_sums;
  Val is_split; // where keys grow: whether they are now worth sharing; else no value
} Attention;

// Spare pieces keep rows off each other's banks: one for halves, and two for sums.
static Area area_at(int first, int columns, DType type) {
  return (Area){first, columns * dtype_size(type) / VECTOR_BYTES + (type == DT_F16 ? 1 : 2)};
}

static int area_end(Area area, int rows) { return area.first + rows * area.pitch; }

// Scores take the place of the queries, which stay in registers, and weights that of the keys.
static void lay_out(Attention *a, int queries, int keys) {
  const Scores *s = &a->s;
  a->v = area_at(0, s->width, DT_F16);
  a->k = area_at(area_end(a->v, keys), s->depth, DT_F16);
  a->weights = area_at(a->k.first, keys, DT_F16);
  a->factors = area_at(area_end(a->weights, queries), a->unit.n, DT_F32);
  a->q = area_at(MAX(area_end(a->k, keys), area_end(a->factors, queries)), s->depth, DT_F16);
  a->scores = area_at(a->q.first, keys, DT_F32);
  a->outputs = area_at(0, s->width, DT_F32);
  a->pieces = MAX(MAX(area_end(a->q, queries), area_end(a->scores, queries)), area_end(a->outputs, queries));
}

// Returns whether they fit the target.
static bool try_blocks(Attention *a, int queries, int keys) {
  Scores *s = &a->s;
  const Target *target = s->gen->target;
  s->block_queries = queries;
  s->block_keys = keys;
  bool is_alone = attention_tile_count(&a->s, queries) <= target->sm_count && queries < 64; // on its unit
  a->threads = MIN(gen_limit_threads(s->gen, is_alone ? 256 : 128), queries * keys / RUN);
  a->team = a->threads / queries;
  a->down = queries / a->unit.m;
  a->across = a->threads / target->subgroup_size / a->down;
  lay_out(a, queries, keys);
  int exchange_bytes = target->subgroup_size < a->team ? 4 * a->threads : 0;
  return a->across && a->pieces * VECTOR_BYTES + exchange_bytes <= target->group_shared_bytes &&
         queries * s->width <= MOST_THREAD_OUTPUTS * a->threads;
}

static void choose_blocks(Attention *a) {
  const Target *target = a->s.gen->target;
  int64_t all_keys = typical_size(a->s.step->attention.keys);
  int queries = 64, most_keys = target->is_software ? 32 : MOST_KEYS; // software compiles matrices slowly
  while (queries > 16 && (2 * attention_tile_count(&a->s, queries) < target->sm_count ||
                          dim_hint(a->s.step->body.axes[2].extent) <= queries / 2))
    queries /= 2;
  if (queries == 64 && all_keys > LONG_KEYS) most_keys = 32; // more groups then fit on a unit
  while (most_keys > 16 && all_keys <= most_keys / 2) most_keys /= 2;
  for (; queries >= 16; queries /= 2)
    for (int keys = most_keys; keys >= MIN(queries > 16 ? 32 : 16, most_keys); keys /= 2)
      if (try_blocks(a, queries, keys)) return;
  CHECK(false);
}

static Val place(const Attention *a, Area area, Val row, Val piece) {
  KirBuilder *k = a->s.k;
  return k_plus(k, k_add(k, k_times(k, row, area.pitch), piece), area.first);
}

static KirAddress address(const Attention *a, Area area, Val row, Val piece) {
  return (KirAddress){KIR_SHARED, place(a, area, row, piece), VECTOR_BYTES, 0};
}

// Rows past the last repeat it. Where the pieces do not divide among the threads, the last one is copied again.
static void copy_rows(const Attention *a, AsyncCopies *copies, const Matrix *from, Area to, Val first, int rows,
                      Dim limit) {
  KirBuilder *k = a->s.k;
  Gen *gen = a->s.gen;
  int width = to.pitch - 1, count = rows * width;
  Val start = scores_head_offset(&a->s, from->offset);
  for (int done = 0; done < count; done += a->threads) {
    Val number = k_plus(k, k_thread(k), done);
    if (done + a->threads > count) number = k_with(k, KIR_MIN, number, count - 1);
    Val row = k_over(k, number, width), piece = k_modulo(k, number, width), source = k_add(k, first, row);
    if (!dim_proves_multiple(limit, rows)) source = k_binary(k, KIR_MIN, source, gen_size(gen, dim_plus(limit, -1)));
    Val index = k_add(k, k_add(k, start, k_mul(k, source, gen_size(gen, from->row_stride))), k_times(k, piece, UNIT));
    async_copy(copies, k_times(k, place(a, to, row, piece), VECTOR_BYTES), gen_element(gen, from->buffer, index), 0);
  }
}

static void copy_keys(const Attention *a, AsyncCopies *copies, Val first_key) {
  const Step *step = a->s.step;
  copy_rows(a, copies, &step->attention.k, a->k, first_key, a->s.block_keys, step->attention.keys);
  copy_rows(a, copies, &step->attention.v, a->v, first_key, a->s.block_keys, step->attention.keys);
}

static int turn_count(const Attention *a, int columns) { return (int)ceil_div(columns / a->unit.n, a->across); }

// Subgroups take turns with the matrices along a row. Opens a branch, and returns the turn's first column.
static Val begin_turn(const Attention *a, int turn, int columns) {
  KirBuilder *k = a->s.k;
  Val column = k_times(k, k_plus(k, a->column, (int64_t)turn * a->across), a->unit.n);
  if (columns / a->unit.n % a->across) k_if(k, k_with(k, KIR_LT, column, columns));
  return column;
}

static void end_turn(const Attention *a, int columns) {
  if (columns / a->unit.n % a->across) k_end(a->s.k);
}

static void load_left(const Attention *a, int first, Area area, int depth) {
  KirBuilder *k = a->s.k;
  for (int i = 0; i < depth / a->unit.k; i++)
    coopmat_move(k, KIR_COOPMAT_LOAD, first + i, place(a, area, a->row, k_int(k, i * a->unit.k / UNIT)), area.pitch,
                 false);
}

static void compute_scores(const Attention *a) {
  KirBuilder *k = a->s.k;
  for (int turn = 0; turn < turn_count(a, a->s.block_keys); turn++) {
    Val key = begin_turn(a, turn, a->s.block_keys);
    coopmat_fill(k, a->sums, 0);
    for (int i = 0; i < a->s.depth / a->unit.k; i++) {
      coopmat_move(k, KIR_COOPMAT_LOAD, a->b, place(a, a->k, key, k_int(k, i * a->unit.k / UNIT)), a->k.pitch, true);
      coopmat_multiply(k, a->sums, a->queries + i, a->b);
    }
    coopmat_move(k, KIR_COOPMAT_STORE, a->sums, place(a, a->scores, a->row, k_over(k, key, RUN)), a->scores.pitch,
                 false);
    end_turn(a, a->s.block_keys);
  }
}

static Val across_team(const Attention *a, KirOp op, Val value) {
  for (int distance = 1; distance < a->team; distance *= 2)
    value = k_binary(a->s.k, op, value, k_shuffle_xor(a->s.k, value, distance));
  return value;
}

static Point bias_point(const Attention *a, Val first_key, int column) {
  KirBuilder *k = a->s.k;
  Val key = k_add(k, first_key, k_times(k, teams_run(&a->teams, column / RUN), RUN));
  return scores_bias_point(&a->s, a->s.corner,
                           k_plus(k, k_over(k, key, a->s.bias_lanes), column % RUN / a->s.bias_lanes));
}

static void load_scores(const Attention *a, Val first_key, Val *values) {
  const Scores *s = &a->s;
  KirBuilder *k = s->k;
  ValVector bias = {{0}};
  Val words = 0;
  for (int column = 0; column < s->block_keys / a->team; column++) {
    Val run = teams_run(&a->teams, column / RUN),
        key = k_plus(k, k_add(k, first_key, k_times(k, run, RUN)), column % RUN);
    if (column % RUN == 0) words = k_load(k, address(a, a->scores, a->teams.query, run), VECTOR_BYTES, 0);
    if (s->bias && column % s->bias_lanes == 0) {
      Point point = bias_point(a, first_key, column);
      bias = evaluator_value(s->bias, &point, s->step->attention.bias);
    }
    values[column] = scores_adjust(s, element_unpack(k, DT_F32, words, column % RUN), bias.at[column % s->bias_lanes],
                                   s->corner.at[2], key);
  }
}

static void soften(const Attention *a, Val first_key) {
  const Scores *s = &a->s;
  KirBuilder *k = s->k;
  int count = s->block_keys / a->team;
  Val *values = NEW(s->gen->arena, Val, count), old_maximum = k_get(k, s->maxima), maximum = old_maximum;
  load_scores(a, first_key, values);
  for (int i = 0; i < count; i++) maximum = k_binary(k, KIR_MAX, maximum, values[i]);
  maximum = across_team(a, KIR_MAX, maximum);
  k_set(k, s->maxima, maximum);
  Val shrink = scores_weight(s, old_maximum, maximum), total = k_mul(k, k_get(k, s->totals), shrink);
  for (int i = 0; i < count; i++) {
    values[i] = scores_weight(s, values[i], maximum);
    total = k_add(k, total, values[i]);
  }
  k_set(k, s->totals, total);
  Val line = k_times(k, place(a, a->weights, a->teams.query, k_int(k, 0)), 2);
  for (int i = 0; i < count; i += RUN)
    elements_store(k, DT_F16, (KirAddress){KIR_SHARED, k_add(k, line, teams_run(&a->teams, i / RUN)), 2 * RUN, 0}, RUN,
                   values + i, 0);
  for (int turn = 0; turn * a->team < a->unit.n / RUN; turn++)
    elements_store(k, DT_F32, address(a, a->factors, a->teams.query, teams_run(&a->teams, turn)), RUN,
                   (Val[]){shrink, shrink, shrink, shrink},
                   k_with(k, KIR_LT, teams_run(&a->teams, turn), a->unit.n / RUN));
}

static void add_values(const Attention *a) {
  KirBuilder *k = a->s.k;
  load_left(a, a->a, a->weights, a->s.block_keys);
  coopmat_move(k, KIR_COOPMAT_LOAD, a->sums, place(a, a->factors, a->row, k_int(k, 0)), a->factors.pitch, false);
  for (int turn = 0; turn < turn_count(a, a->s.width); turn++) {
    Val piece = k_over(k, begin_turn(a, turn, a->s.width), UNIT);
    coopmat_scale(k, a->output_sums + turn, a->sums);
    for (int i = 0; i < a->s.block_keys / a->unit.k; i++) {
      coopmat_move(k, KIR_COOPMAT_LOAD, a->b, place(a, a->v, k_int(k, (int64_t)i * a->unit.k), piece), a->v.pitch,
                   false);
      coopmat_multiply(k, a->output_sums + turn, a->a + i, a->b);
    }
    end_turn(a, a->s.width);
  }
}

static void run_main_loop(const Attention *a, Val part, Val parts) {
  const Scores *s = &a->s;
  KirBuilder *k = s->k;
  AsyncCopies copies = {.gen = s->gen};
  bool has_one_block = dim_high(s->step->attention.keys) <= s->block_keys;
  Val count = has_one_block ? k_int(k, 1) : scores_block_count(s, s->first_query), last = k_plus(k, count, -1);
  copy_rows(a, &copies, &s->step->attention.q, a->q, s->first_query, s->block_queries, s->step->body.axes[2].extent);
  copy_keys(a, &copies, k_times(k, a->teams.parts > 1 ? k_binary(k, KIR_MIN, part, last) : part, s->block_keys));
  async_copies_commit(&copies);
  k_do(k, KIR_BARRIER);
  load_left(a, a->queries, a->q, s->depth);
  Val block = k_for(k, part, count, parts), first_key = k_times(k, block, s->block_keys);
  for (int column = 0; s->bias && column < s->block_keys / a->team; column += s->bias_lanes) {
    Point point = bias_point(a, first_key, column);
    evaluator_preload(s->bias, &point, PRELOAD_ALL);
  }
  Val next = k_binary(k, KIR_MIN, k_add(k, block, parts), last);
  if (!has_one_block) copy_keys(a, &copies, k_times(k, next, s->block_keys));
  k_do(k, KIR_BARRIER);
  compute_scores(a);
  k_do(k, KIR_BARRIER);
  soften(a, first_key);
  k_do(k, KIR_BARRIER);
  add_values(a);
  k_do(k, KIR_BARRIER);
  async_copies_commit(&copies);
  k_end(k);
}

static Share take_share(const Attention *a) {
  const Scores *s = &a->s;
  KirBuilder *k = s->k;
  Share share = {.maximum = k_get(k, s->maxima)};
  share.total = across_team(a, KIR_ADD, k_get(k, s->totals));
  k_do(k, KIR_BARRIER);
  for (int turn = 0; turn < turn_count(a, s->width); turn++) {
    Val piece = k_over(k, begin_turn(a, turn, s->width), RUN);
    coopmat_move(k, KIR_COOPMAT_STORE, a->output_sums + turn, place(a, a->outputs, a->row, piece), a->outputs.pitch,
                 false);
    end_turn(a, s->width);
  }
  k_do(k, KIR_BARRIER);
  for (int turn = 0; turn < teams_turns(&a->teams); turn++) {
    Val words = k_load(k, address(a, a->outputs, a->teams.query, teams_run(&a->teams, turn)), VECTOR_BYTES,
                       teams_has_run(&a->teams, turn));
    for (int i = 0; i < RUN; i++) share.values[turn * RUN + i] = element_unpack(k, DT_F32, words, i);
  }
  return share;
}

static void attend(const Attention *a) {
  KirBuilder *k = a->s.k;
  Val part = a->teams.parts > 1 ? k_group(k, 1) : k_int(k, 0), parts = k_int(k, a->teams.parts);
  if (a->is_split) {
    parts = k_select(k, a->is_split, parts, k_int(k, 1));
    k_if(k, k_binary(k, KIR_LT, part, parts));
  }
  run_main_loop(a, part, parts);
  Share share = take_share(a);
  if (a->is_split) k_if(k, a->is_split);
  if (a->teams.parts > 1) {
    teams_leave_part(&a->teams, &share);
    teams_merge_parts(&a->teams);
  }
  if (a->is_split) k_else(k);
  if (a->is_split || a->teams.parts == 1) teams_finish(&a->teams, &share);
  if (!a->is_split) return;
  k_end(k);
  k_end(k);
}

void generate_subgroup_attention(Scores scores) {
  Gen *gen = scores.gen;
  CoopmatShape unit = gen->target->subgroup_coopmat;
  Attention a = {scores, unit, .threads = 0};
  Scores *s = &a.s;
  choose_blocks(&a);
  KirBuilder *k = scores_begin_blocks(s, "khr", a.threads, RUN);
  a.teams = teams_create(s);
  if (a.teams.parts > 1 && attention_keys_grow(s))
    a.is_split = k_binary(k, KIR_LT, k_int(k, LONG_KEYS), gen_size(gen, s->step->attention.keys));
  k_shared(k, a.pieces * VECTOR_BYTES, VECTOR_BYTES);
  Val subgroup = k_over(k, k_thread(k), gen->target->subgroup_size);
  a.row = k_times(k, k_over(k, subgroup, a.across), unit.m);
  a.column = k_modulo(k, subgroup, a.across);
  KirCoopmat left = {DT_F16, unit.m, unit.k, KIR_COOPMAT_A, false};
  a.queries = coopmat_declare(gen, left, s->depth / unit.k);
  a.a = coopmat_declare(gen, left, s->block_keys / unit.k);
  a.b = coopmat_declare(gen, (KirCoopmat){DT_F16, unit.k, unit.n, KIR_COOPMAT_B, false}, 1);
  a.sums = coopmat_declare(gen, (KirCoopmat){DT_F32, unit.m, unit.n, KIR_COOPMAT_ACCUMULATOR, false},
                           1 + turn_count(&a, s->width));
  a.output_sums = a.sums + 1;
  for (int turn = 0; turn < turn_count(&a, s->width); turn++) coopmat_fill(k, a.output_sums + turn, 0);
  s->maxima = k_variables(k, KIR_F32, 1);
  s->totals = k_variables(k, KIR_F32, 1);
  k_set(k, s->maxima, k_real(k, KIR_F32, -INFINITY));
  k_set(k, s->totals, k_real(k, KIR_F32, 0));
  gen_await_inputs(gen);
  attend(&a);
}
