// Attention by fused multiply-adds, for any GPU: it needs no subgroup operation, and 256 bytes of shared memory for
// each element of a head. A team of threads shares some queries, and splits first the keys and then the outputs.
// Operands are widened on their way into shared memory, where a block's keys and its values take turns.
#include <math.h>

#include "kernels/attention/split_kv.h"

enum { RUN = TEAM_RUN, TEAM = 8, MOST_ROWS = RUN, MOST_HELD = 16, UNROLL = 4 };

typedef struct Attention {
  Scores s;                         // its `rows` and `keys` count a thread's
  int teams, runs;                  // in the group, and of outputs in a thread's row
  int kv, weights, meeting, pieces; // places in shared memory, in pieces; the queries come first
  Teams merging;                    // deals the queries out anew, where several groups share the keys
  Val first_row, member;
} Attention;

// A block of an operand on its way: pieces that wait in registers.
typedef struct Block {
  int pitch; // in shared memory
  int count;
  Val words[MOST_HELD], places[MOST_HELD];
} Block;

static int threads_of(const Attention *a) { return a->teams * TEAM; }
static int key_pitch(const Attention *a) { return a->s.depth / RUN + 1; } // the spare piece keeps a team off one bank

// Returns whether they fit the target.
static bool try_blocks(Attention *a, int teams, int rows) {
  Scores *s = &a->s;
  a->teams = teams;
  s->rows = rows;
  s->keys = RUN;
  s->block_queries = teams * rows;
  s->block_keys = TEAM * RUN;
  a->kv = s->block_queries * s->depth / RUN;
  a->weights = a->kv + s->block_keys * MAX(key_pitch(a), s->width / RUN);
  a->meeting = a->weights + s->block_queries * s->block_keys / RUN;
  a->pieces = a->meeting + threads_of(a);
  return a->pieces * VECTOR_BYTES <= s->gen->target->group_shared_bytes;
}

// Larger blocks read less for each product, as long as enough of them remain to fill the card.
static void choose_blocks(Attention *a) {
  static const int SHAPES[][2] = {{16, 4}, {16, 2}, {8, 2}}; // teams, rows
  bool shares_keys = dim_hint(a->s.step->attention.keys) > LONG_KEYS;
  for (int i = 0; i < COUNT_OF(SHAPES); i++) {
    if (!try_blocks(a, SHAPES[i][0], SHAPES[i][1])) continue;
    int64_t wanted = (int64_t)(shares_keys ? 2 : 6) * a->s.gen->target->sm_count;
    if (attention_tile_count(&a->s, a->s.block_queries) >= wanted || i + 1 == COUNT_OF(SHAPES)) return;
  }
  CHECK(false);
}

static KirAddress piece_at(Val piece) { return (KirAddress){KIR_SHARED, piece, VECTOR_BYTES, 0}; }

static void load_run(KirBuilder *k, Val piece, Val *values) {
  Val words = k_load(k, piece_at(piece), VECTOR_BYTES, 0);
  for (int i = 0; i < RUN; i++) values[i] = element_unpack(k, DT_F32, words, i);
}

// A thread has a run of adjacent keys. Their rows in shared memory lie so that a team reads adjacent ones.
static Val staged_key(KirBuilder *k, Val key) {
  return k_add(k, k_times(k, k_modulo(k, key, RUN), TEAM), k_over(k, key, RUN));
}

// Rows past the last repeat it. Threads that are left over copy the last piece again.
static Block fetch(const Attention *a, const Matrix *from, Val first) {
  const Scores *s = &a->s;
  KirBuilder *k = s->k;
  bool is_query = from == &s->step->attention.q, is_key = from == &s->step->attention.k;
  int unit = VECTOR_BYTES / dtype_size(s->type), width = is_query || is_key ? s->depth : s->width;
  int rows = is_query ? s->block_queries : s->block_keys, count = rows * width / unit;
  Val last = gen_size(s->gen, dim_plus(is_query ? s->step->body.axes[2].extent : s->step->attention.keys, -1));
  Block block = {.pitch = is_key ? key_pitch(a) : width / RUN};
  for (int done = 0; done < count; done += threads_of(a), block.count++) {
    Val number = k_plus(k, k_thread(k), done);
    if (done + threads_of(a) > count) number = k_with(k, KIR_MIN, number, count - 1);
    Val row = k_over(k, number, width / unit), column = k_times(k, k_modulo(k, number, width / unit), unit);
    Val source = k_mul(k, k_binary(k, KIR_MIN, k_add(k, first, row), last), gen_size(s->gen, from->row_stride));
    Val index = k_add(k, k_add(k, scores_head_offset(s, from->offset), source), column);
    CHECK(block.count < MOST_HELD);
    block.words[block.count] = k_load(k, gen_element(s->gen, from->buffer, index), VECTOR_BYTES, 0);
    Val place = k_add(k, k_times(k, is_key ? staged_key(k, row) : row, block.pitch), k_over(k, column, RUN));
    block.places[block.count] = k_plus(k, place, is_query ? 0 : a->kv);
  }
  return block;
}

static void stage(const Attention *a, const Block *block) {
  KirBuilder *k = a->s.k;
  for (int piece = 0; piece < block->count; piece++) {
    for (int first = 0; first < VECTOR_BYTES / dtype_size(a->s.type); first += RUN) {
      Val values[RUN];
      for (int i = 0; i < RUN; i++) values[i] = element_unpack(k, a->s.type, block->words[piece], first + i);
      elements_store(k, DT_F32, piece_at(k_plus(k, block->places[piece], first / RUN)), RUN, values, 0);
    }
  }
}

static void add_product(KirBuilder *k, Var sum, const Val *left, const Val *right) {
  Val value = k_get(k, sum);
  for (int i = 0; i < RUN; i++) value = k_fma(k, left[i], right[i], value);
  k_set(k, sum, value);
}

// A run from each of the thread's rows in a matrix of queries or weights.
static void load_rows(const Attention *a, Val first, int pitch, Val values[][RUN]) {
  KirBuilder *k = a->s.k;
  for (int row = 0; row < a->s.rows; row++)
    load_run(k, k_plus(k, k_add(k, k_times(k, a->first_row, pitch), first), (int64_t)row * pitch), values[row]);
}

static void multiply_keys(const Attention *a) {
  const Scores *s = &a->s;
  KirBuilder *k = s->k;
  for (int i = 0; i < s->rows * s->keys; i++) k_set(k, s->scores + i, k_real(k, KIR_F32, 0));
  Val first = k_for(k, k_int(k, 0), k_int(k, s->depth / RUN), k_int(k, UNROLL));
  for (int step = 0; step < UNROLL; step++) {
    Val queries[MOST_ROWS][RUN], key[RUN], piece = k_plus(k, first, step);
    load_rows(a, piece, s->depth / RUN, queries);
    for (int column = 0; column < s->keys; column++) {
      Val own = k_add(k, k_times(k, a->member, key_pitch(a)), piece);
      load_run(k, k_plus(k, own, a->kv + (int64_t)column * TEAM * key_pitch(a)), key);
      for (int row = 0; row < s->rows; row++) add_product(k, s->scores + row * s->keys + column, queries[row], key);
    }
  }
  k_end(k);
}

static Val own_run(const Attention *a, int turn) { return k_plus(a->s.k, a->member, (int64_t)turn * TEAM); }
static Point row_point(const Attention *a, int row) {
  return scores_query_point(&a->s, k_plus(a->s.k, a->first_row, row));
}

static Val key_of(const Attention *a, Val first_key, int column) {
  KirBuilder *k = a->s.k;
  return k_plus(k, k_add(k, first_key, k_times(k, a->member, RUN)), column);
}

static Point bias_point(const Attention *a, Val first_key, int row, int column) {
  return scores_bias_point(&a->s, row_point(a, row), k_over(a->s.k, key_of(a, first_key, column), a->s.bias_lanes));
}

// Gives each thread, for each of its rows, the combination of its team's values. It holds a barrier.
static void meet(const Attention *a, KirOp op, Val *values) {
  KirBuilder *k = a->s.k;
  Val run[RUN];
  for (int i = 0; i < RUN; i++) run[i] = values[MIN(i, a->s.rows - 1)];
  elements_store(k, DT_F32, piece_at(k_plus(k, k_thread(k), a->meeting)), RUN, run, 0);
  k_do(k, KIR_BARRIER);
  for (int member = 0; member < TEAM; member++) {
    load_run(k, k_plus(k, k_with(k, KIR_AND, k_thread(k), -TEAM), a->meeting + member), run);
    for (int row = 0; row < a->s.rows; row++) values[row] = member ? k_binary(k, op, values[row], run[row]) : run[row];
  }
}

// Returns the row's largest score so far, as this thread sees it.
static Val adjust_row(const Attention *a, Val first_key, int row, Val *scores) {
  const Scores *s = &a->s;
  Val maximum = k_get(s->k, s->maxima + row);
  ValVector bias = {{0}};
  for (int column = 0; column < s->keys; column++) {
    if (s->bias && column % s->bias_lanes == 0) {
      Point point = bias_point(a, first_key, row, column);
      bias = evaluator_value(s->bias, &point, s->step->attention.bias);
    }
    Val product = k_get(s->k, s->scores + row * s->keys + column);
    scores[column] = scores_adjust(s, product, bias.at[column % s->bias_lanes], row_point(a, row).at[2],
                                   key_of(a, first_key, column));
    maximum = k_binary(s->k, KIR_MAX, maximum, scores[column]);
  }
  return maximum;
}

static void weigh_row(const Attention *a, int row, Val maximum, Val *scores) {
  const Scores *s = &a->s;
  KirBuilder *k = s->k;
  Val shrink = scores_weight(s, k_get(k, s->maxima + row), maximum),
      total = k_mul(k, k_get(k, s->totals + row), shrink);
  for (int column = 0; column < s->keys; column++) {
    scores[column] = scores_weight(s, scores[column], maximum);
    total = k_add(k, total, scores[column]);
  }
  k_set(k, s->maxima + row, maximum);
  k_set(k, s->totals + row, total);
  Val line = k_plus(k, k_times(k, k_plus(k, a->first_row, row), s->block_keys / RUN), a->weights);
  elements_store(k, DT_F32, piece_at(k_add(k, line, a->member)), RUN, scores, 0);
  for (Var output = s->outputs + row * a->runs * RUN; output < s->outputs + (row + 1) * a->runs * RUN; output++)
    k_set(k, output, k_mul(k, k_get(k, output), shrink));
}

static void soften(const Attention *a, Val first_key) {
  Val scores[MOST_ROWS][RUN] = {{0}}, maxima[MOST_ROWS] = {0};
  for (int row = 0; row < a->s.rows; row++) maxima[row] = adjust_row(a, first_key, row, scores[row]);
  meet(a, KIR_MAX, maxima);
  for (int row = 0; row < a->s.rows; row++) weigh_row(a, row, maxima[row], scores[row]);
}

// Where the team has more threads than there are runs left, the spare ones repeat the last.
static void multiply_values(const Attention *a) {
  const Scores *s = &a->s;
  KirBuilder *k = s->k;
  int pitch = s->width / RUN;
  Val first = k_for(k, k_int(k, 0), k_int(k, s->block_keys / RUN), k_int(k, UNROLL));
  for (int step = 0; step < UNROLL; step++) {
    Val weights[MOST_ROWS][RUN], piece = k_plus(k, first, step);
    load_rows(a, k_plus(k, piece, a->weights), s->block_keys / RUN, weights);
    for (int turn = 0; turn < a->runs; turn++) {
      Val values[RUN][RUN], run = k_with(k, KIR_UMIN, own_run(a, turn), pitch - 1);
      for (int key = 0; key < RUN; key++)
        load_run(k, k_plus(k, k_add(k, k_times(k, piece, (int64_t)RUN * pitch), run), a->kv + key * pitch),
                 values[key]);
      for (int row = 0; row < s->rows; row++)
        for (int i = 0; i < RUN; i++)
          add_product(k, s->outputs + (row * a->runs + turn) * RUN + i, weights[row],
                      (Val[]){values[0][i], values[1][i], values[2][i], values[3][i]});
    }
  }
  k_end(k);
}

// Each operand is fetched while the other is multiplied.
static void run_main_loop(const Attention *a) {
  const Scores *s = &a->s;
  KirBuilder *k = s->k;
  Val part = a->merging.parts > 1 ? k_group(k, 1) : k_int(k, 0);
  Block queries = fetch(a, &s->step->attention.q, s->first_query);
  Block keys = fetch(a, &s->step->attention.k, k_times(k, part, s->block_keys));
  stage(a, &queries);
  stage(a, &keys);
  Val first_key =
      k_times(k, k_for(k, part, scores_block_count(s, s->first_query), k_int(k, a->merging.parts)), s->block_keys);
  Block values = fetch(a, &s->step->attention.v, first_key);
  for (int row = 0; s->bias && row < s->rows; row++) {
    for (int column = 0; column < s->keys; column += s->bias_lanes) {
      Point point = bias_point(a, first_key, row, column);
      evaluator_preload(s->bias, &point, PRELOAD_ALL);
    }
  }
  k_do(k, KIR_BARRIER);
  multiply_keys(a);
  soften(a, first_key);
  stage(a, &values);
  keys = fetch(a, &s->step->attention.k, k_plus(k, first_key, (int64_t)a->merging.parts * s->block_keys));
  k_do(k, KIR_BARRIER);
  multiply_values(a);
  k_do(k, KIR_BARRIER);
  stage(a, &keys);
  k_end(k);
}

static Val has_run(const Attention *a, int turn) {
  return gen_below(a->s.gen, own_run(a, turn), dim_const(a->s.width / RUN), TEAM);
}

static ValVector output_run(const Attention *a, int row, int turn) {
  ValVector run = {{0}};
  for (int i = 0; i < RUN; i++) run.at[i] = k_get(a->s.k, a->s.outputs + (row * a->runs + turn) * RUN + i);
  return run;
}

static void store_row(const Attention *a, int row, Val total) {
  const Scores *s = &a->s;
  Point point = row_point(a, row);
  for (int turn = 0; turn < a->runs; turn++) {
    point.at[3] = own_run(a, turn);
    point.inside[3] = has_run(a, turn);
    point.result = output_run(a, row, turn);
    for (int i = 0; i < RUN; i++) point.result.at[i] = k_mul(s->k, point.result.at[i], scores_inverse(s, total));
    for (int i = 0; i < s->step->body.stores.count; i++)
      evaluator_store(s->epilogue, &point, &s->step->body.stores.items[i], 0);
  }
}

static void leave_row(const Attention *a, int row, Val total) {
  KirBuilder *k = a->s.k;
  Val query = k_plus(k, a->first_row, row), statistics[] = {k_get(k, a->s.maxima + row), total};
  for (int turn = 0; turn < a->runs; turn++) {
    ValVector run = output_run(a, row, turn);
    elements_store(k, DT_F32, teams_part_place(&a->merging, query, k_times(k, own_run(a, turn), RUN)), RUN, run.at,
                   has_run(a, turn));
  }
  elements_store(k, DT_F32, teams_part_place(&a->merging, query, k_int(k, a->s.width)), 2, statistics,
                 k_with(k, KIR_EQ, a->member, 0));
}

static void finish(const Attention *a) {
  Val totals[MOST_ROWS] = {0};
  for (int row = 0; row < a->s.rows; row++) totals[row] = k_get(a->s.k, a->s.totals + row);
  meet(a, KIR_ADD, totals);
  for (int row = 0; row < a->s.rows; row++) (a->merging.parts > 1 ? leave_row : store_row)(a, row, totals[row]);
  if (a->merging.parts > 1) teams_merge_parts(&a->merging);
}

static Var declare(KirBuilder *k, int count, double value) {
  Var first = k_variables(k, KIR_F32, count);
  for (int i = 0; i < count; i++) k_set(k, first + i, k_real(k, KIR_F32, value));
  return first;
}

void generate_plain_attention(Scores scores) {
  Attention a = {scores, .runs = (int)ceil_div(scores.width / RUN, TEAM)};
  Scores *s = &a.s;
  choose_blocks(&a);
  KirBuilder *k = scores_begin_blocks(s, "fma", threads_of(&a), RUN);
  a.merging = teams_create(s);
  s->epilogue = evaluator_create(s->gen, &s->step->body, RUN);
  k_shared(k, a.pieces * VECTOR_BYTES, VECTOR_BYTES);
  a.first_row = k_times(k, k_over(k, k_thread(k), TEAM), s->rows);
  a.member = k_modulo(k, k_thread(k), TEAM);
  s->scores = k_variables(k, KIR_F32, s->rows * s->keys);
  s->outputs = declare(k, s->rows * a.runs * RUN, 0);
  s->maxima = declare(k, s->rows, -INFINITY);
  s->totals = declare(k, s->rows, 0);
  gen_await_inputs(s->gen);
  run_main_loop(&a);
  finish(&a);
}
