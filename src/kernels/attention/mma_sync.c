// Attention on mma.sync. Subgroups split a group's queries. Where those are too few to fill the card, they split the
// keys too, and so may several groups; their results are merged.
#include <math.h>

#include "kernels/cost/attention.h"
#include "kernels/primitives/fragments.h"

enum { ROWS = 16 };

typedef struct Attention {
  Scores s;
  AttentionTiling t;
  KirBuilder *k;
  int threads;
  AsyncCopies copies;
  const Scope *head;
  Val lane, query_part, key_part, key_group;
  Val busy_groups;                                      // 1 while the keys are too few to be worth a meeting
  Val queries[MAX_HELD_DEPTH / 16][MAX_SCORE_ROWS / 2]; // if they are held
} Attention;

// Rows past `limit` become zeros, and so does the rest of a row's last fragment.
static void copy_rows(Attention *a, const Matrix *matrix, Val first, int rows, int elements, Dim limit, Val to) {
  KirBuilder *k = a->k;
  Gen *gen = a->s.gen;
  int padded = (int)round_up(elements, 16), pieces = padded / 8;
  Val start = gen_dim(gen, a->head, matrix->offset), stride = gen_size(gen, matrix->row_stride);
  for (int done = 0; done < rows * pieces; done += a->threads) {
    Val item = k_plus(k, k_thread(k), done % pieces), piece = k_modulo(k, item, pieces);
    Val row = k_plus(k, k_over(k, item, pieces), done / pieces), source_row = k_add(k, first, row);
    bool is_partial = done + a->threads > rows * pieces;
    if (is_partial && !gen->target->has_cp_async) async_copies_commit(&a->copies);
    if (is_partial) k_if(k, k_with(k, KIR_LT, row, rows));
    Val index = k_add(k, k_add(k, start, k_mul(k, source_row, stride)), k_times(k, piece, 8));
    Val byte = k_add(k, to, k_add(k, k_times(k, row, attention_pitch(padded)), k_times(k, piece, VECTOR_BYTES)));
    Val inside = gen_below(gen, source_row, limit, a->s.may_pass_end ? 0 : rows);
    if (elements < padded) inside = k_both(k, inside, k_with(k, KIR_LT, piece, elements / 8));
    async_copy(&a->copies, byte, gen_element(gen, matrix->buffer, index), inside);
    if (!gen->target->has_cp_async && (is_partial || a->copies.held.count >= 16)) async_copies_commit(&a->copies);
    if (is_partial) k_end(k);
  }
}

// A group's turns are numbered from 0.
static Val stage_of(const Attention *a, Val turn) {
  return k_times(a->k, k_modulo(a->k, turn, a->t.stages), a->t.stage_bytes);
}

static Val block_of(const Attention *a, Val turn) {
  return k_add(a->k, k_mul(a->k, turn, a->busy_groups), a->key_group);
}

static void copy_block(Attention *a, Val turn) {
  const Scores *s = &a->s;
  Val first = k_times(a->k, block_of(a, turn), s->block_keys), stage = stage_of(a, turn);
  copy_rows(a, &s->step->attention.k, first, s->block_keys, s->stored_depth, s->step->attention.keys, stage);
  copy_rows(a, &s->step->attention.v, first, s->block_keys, s->stored_width, s->step->attention.keys,
            k_plus(a->k, stage, (int64_t)s->block_keys * attention_pitch(s->depth)));
}

static Val tile_byte(KirBuilder *k, Val row, int elements, Val piece) {
  return k_add(k, k_times(k, row, attention_pitch(elements)), k_times(k, piece, VECTOR_BYTES));
}

static Val load_queries(const Attention *a, int step, int fragment) {
  KirBuilder *k = a->k;
  const Scores *s = &a->s;
  Val row = k_add(k, k_times(k, a->query_part, (int64_t)s->rows * 8), k_modulo(k, a->lane, 16));
  Val byte = tile_byte(k, row, s->depth, k_over(k, a->lane, 16));
  return ldmatrix_x4(k, k_plus(k, byte, a->t.query_tile + fragment * ROWS * attention_pitch(s->depth) + step * 32),
                     false);
}

static void multiply_scores(const Attention *a, Val stage) {
  KirBuilder *k = a->k;
  const Scores *s = &a->s;
  for (int i = 0; i < s->rows * s->keys / 4; i++) k_set(k, s->scores + i, k_real(k, KIR_F32, 0));
  Val key_row = k_add(k, k_times(k, a->key_part, s->keys),
                      k_add(k, k_times(k, k_over(k, a->lane, 16), 8), k_modulo(k, a->lane, 8)));
  Val key_byte = k_add(k, stage, tile_byte(k, key_row, s->depth, k_modulo(k, k_over(k, a->lane, 8), 2)));
  for (int step = 0; step < s->depth / 16; step++) {
    Val queries[MAX_SCORE_ROWS / 2];
    for (int i = 0; i < s->rows / 2; i++)
      queries[i] = a->t.holds_queries ? a->queries[step][i] : load_queries(a, step, i);
    for (int pair = 0; pair < s->keys / 16; pair++) {
      Val keys = ldmatrix_x4(k, k_plus(k, key_byte, pair * 16 * attention_pitch(s->depth) + step * 32), false);
      for (int n = 0; n < s->rows; n++) {
        Val q = queries[n / 2], b = keys + n % 2 * 2;
        warp_mma(k, score_at(s, n / 2 * 2, 4 * pair + n % 2 * 2), s->type, (Val[]){q, q + 1, q + 2, q + 3},
                 (Val[]){b, b + 1});
      }
    }
  }
}

static void gather_values(const Attention *a, Val stage) {
  KirBuilder *k = a->k;
  const Scores *s = &a->s;
  Val value_row = k_add(k, k_times(k, a->key_part, s->keys), k_modulo(k, a->lane, 16));
  Val byte = k_plus(k, k_add(k, stage, tile_byte(k, value_row, s->width, k_over(k, a->lane, 16))),
                    (int64_t)s->block_keys * attention_pitch(s->depth));
  for (int step = 0; step < s->keys / 16; step++) {
    Val weights[MAX_SCORE_ROWS / 2][4];
    for (int i = 0; i < s->rows / 2; i++) scores_pack(s, i, step, weights[i]);
    for (int pair = 0; pair < s->width / 16; pair++) {
      Val values = ldmatrix_x4(k, k_plus(k, byte, step * 16 * attention_pitch(s->width) + pair * 32), true);
      for (int n = 0; n < s->rows; n++) {
        Val b = values + n % 2 * 2;
        warp_mma(k, output_at(s, n / 2 * 2, 4 * pair + n % 2 * 2), s->type, weights[n / 2], (Val[]){b, b + 1});
      }
    }
  }
}

static void walk_keys(Attention *a, Val first_query) {
  KirBuilder *k = a->k;
  const Scores *s = &a->s;
  // Every group takes at least one turn, if need be on keys that are all hidden.
  Val left = k_sub(k, k_plus(k, scores_block_count(s, first_query), -1), a->key_group);
  Val turns = k_plus(k, k_binary(k, KIR_UDIV, k_with(k, KIR_MAX, left, 0), a->busy_groups), 1);
  if (a->t.holds_queries) async_copies_wait(&a->copies, 0);
  for (int step = 0; a->t.holds_queries && step < s->depth / 16; step++)
    for (int i = 0; i < s->rows / 2; i++) a->queries[step][i] = load_queries(a, step, i);
  Val turn = a->t.stages > 1 ? k_for(k, k_int(k, 0), turns, k_int(k, 1)) : k_int(k, 0), shrink[MAX_SCORE_ROWS];
  Val first_key = k_add(k, k_times(k, block_of(a, turn), s->block_keys), k_times(k, a->key_part, s->keys));
  scores_preload_bias(s, first_key);
  async_copies_wait(&a->copies, 0);
  if (a->t.stages > 1) {
    k_if(k, k_binary(k, KIR_LT, k_plus(k, turn, 1), turns));
    copy_block(a, k_plus(k, turn, 1));
    async_copies_commit(&a->copies);
    k_end(k);
  }
  multiply_scores(a, stage_of(a, turn));
  scores_soften(s, first_key, shrink);
  if (a->t.stages > 1) scores_shrink_outputs(s, shrink);
  gather_values(a, stage_of(a, turn));
  if (a->t.stages > 1) k_end(k);
}

// What some of the keys give a thread's two rows: a fragment of outputs, or maxima and totals.
typedef struct Partial {
  Val at[4];
} Partial;

// Where the partials of several parts lie: each fragment, and after them the statistics, for every thread.
typedef struct Board {
  KirAddress address;
  int parts, part_stride, fragment_stride; // strides count partials
  Val factors[2][MAX_KEY_GROUPS];
} Board;

static KirAddress board_at(const Attention *a, const Board *board, Val part, Val fragment) {
  KirBuilder *k = a->k;
  KirAddress address = board->address;
  address.index = k_add(k, address.index,
                        k_add(k, k_times(k, part, board->part_stride), k_times(k, fragment, board->fragment_stride)));
  address.scale = VECTOR_BYTES;
  return address;
}

static Partial board_read(const Attention *a, const Board *board, int part, Val fragment) {
  KirAddress address = board_at(a, board, k_int(a->k, part), fragment);
  Val words = (address.buffer == KIR_SHARED ? k_load : k_load_coherent)(a->k, address, VECTOR_BYTES, 0);
  Partial partial;
  for (int i = 0; i < 4; i++) partial.at[i] = element_unpack(a->k, DT_F32, words, i);
  return partial;
}

// Also finds the factor that brings each part to the common maximum.
static Partial merge_statistics(const Attention *a, Board *board) {
  KirBuilder *k = a->k;
  Val zero = k_real(k, KIR_F32, 0), lowest = k_real(k, KIR_F32, -INFINITY);
  Partial parts[MAX_KEY_GROUPS], merged = {{lowest, lowest, zero, zero}};
  for (int part = 0; part < board->parts; part++) parts[part] = board_read(a, board, part, k_int(k, a->s.width / 8));
  for (int row = 0; row < 2; row++) {
    for (int part = 0; part < board->parts; part++)
      merged.at[row] = k_binary(k, KIR_MAX, merged.at[row], parts[part].at[row]);
    for (int part = 0; part < board->parts; part++) {
      board->factors[row][part] = scores_weight(&a->s, parts[part].at[row], merged.at[row]);
      merged.at[2 + row] = k_fma(k, parts[part].at[2 + row], board->factors[row][part], merged.at[2 + row]);
    }
  }
  return merged;
}

// Each subgroup merges some of the fragments, and either stores the result or posts it on a further board.
static void merge(const Attention *a, int first_row, Board *board, const Board *onward) {
  KirBuilder *k = a->k;
  int fragments = a->s.width / 8;
  Partial statistics = merge_statistics(a, board);
  if (onward)
    elements_store(k, DT_F32, board_at(a, onward, a->key_group, k_int(k, fragments)), 4, statistics.at,
                   k_with(k, KIR_EQ, a->key_part, 0));
  for (int first = 0; first < fragments; first += a->t.key_parts) {
    Val fragment = k_plus(k, a->key_part, first), zero = k_real(k, KIR_F32, 0), sums[] = {zero, zero, zero, zero};
    int mark = evaluator_mark(a->s.epilogue);
    if (first + a->t.key_parts > fragments) k_if(k, k_with(k, KIR_LT, fragment, fragments));
    for (int part = 0; part < board->parts; part++) {
      Partial partial = board_read(a, board, part, fragment);
      for (int i = 0; i < 4; i++) sums[i] = k_fma(k, partial.at[i], board->factors[i / 2][part], sums[i]);
    }
    if (onward) elements_store(k, DT_F32, board_at(a, onward, a->key_group, fragment), 4, sums, 0);
    for (int row = 0; row < 2 && !onward; row++)
      scores_store_pair(&a->s, first_row + row, fragment, row ? sums + 2 : sums, statistics.at[2 + row]);
    if (first + a->t.key_parts > fragments) k_end(k);
    evaluator_forget(a->s.epilogue, mark);
  }
}

static void finish_merged(const Attention *a, int first_row, Dim tiles) {
  KirBuilder *k = a->k;
  const Scores *s = &a->s;
  int fragments = s->width / 8, twins = a->t.query_parts * WARP_SIZE;
  Val twin = k_add(k, k_times(k, a->query_part, WARP_SIZE), a->lane);
  Board near = {{KIR_SHARED, twin, 0, VECTOR_BYTES}, a->t.key_parts, twins, a->threads, {{0}}};
  k_do(k, KIR_BARRIER);
  for (int fragment = 0; fragment <= fragments; fragment++) {
    Val values[4];
    for (int i = 0; i < 4; i++) {
      if (fragment < fragments)
        values[i] = k_get(k, output_at(s, first_row + i / 2, 2 * fragment + i % 2));
      else
        values[i] = i < 2 ? k_get(k, s->maxima + first_row + i) : scores_total(s, first_row + i - 2);
    }
    elements_store(k, DT_F32, board_at(a, &near, a->key_part, k_int(k, fragment)), 4, values, 0);
  }
  k_do(k, KIR_BARRIER);
  bool is_settled = k_is_const(k, a->busy_groups, NULL);

  if (!is_settled) k_if(k, k_with(k, KIR_EQ, a->busy_groups, 1));
  if (!is_settled || a->t.key_groups == 1) merge(a, first_row, &near, NULL);
  if (a->t.key_groups == 1) return;

  if (!is_settled) k_else(k);
  int tile_partials = (fragments + 1) * a->t.key_groups * twins;
  gen_reserve_split_reduction(s->gen, tiles, (int64_t)tile_partials * VECTOR_BYTES);
  KirAddress scratch =
      gen_launch_word(s->gen, LAUNCH_SCRATCH, k_add(k, k_times(k, k_group(k, 0), tile_partials), twin));
  Board far = {scratch, a->t.key_groups, twins, a->t.key_groups * twins, {{0}}};
  merge(a, first_row, &near, &far);
  k_if(k, gen_arrives_last(s->gen, k_group(k, 0), a->t.key_groups));
  merge(a, first_row, &far, NULL);
  k_end(k);
  if (!is_settled) k_end(k);
}

// Under a causal mask late queries see most keys, so they should start first in all heads. The heads that run together
// are as many as keep their keys and values in the cache.
static int64_t heads_together(const Scores *s) {
  Dim heads = s->step->body.axes[1].extent;
  if (!s->step->attention.rule.causal || !dim_is_const(heads)) return 1;
  int64_t head_bytes = MAX(dim_hint(s->step->attention.keys), 1) * (s->depth + s->width) * 2;
  int64_t count = MAX(MIN(dim_hint(heads), s->gen->target->l2_bytes / 2 / head_bytes), 1);
  while (dim_hint(heads) % count) count--;
  return count;
}

// Returns the group's first query.
static Val find_tile(Attention *a, Dim query_blocks, Val *batch, Val *head) {
  KirBuilder *k = a->k;
  const Axis *axes = a->s.step->body.axes;
  int64_t together = heads_together(&a->s);
  Dim extents[] = {axes[0].extent, dim_ceil_div(axes[1].extent, dim_const(together)), query_blocks,
                   dim_const(together)};
  Val at[4];
  gen_unflatten(a->s.gen, k_group(k, 0), 4, extents, at);
  *batch = at[0];
  *head = k_add(k, k_times(k, at[1], together), at[3]);
  return k_times(k, k_sub(k, gen_size(a->s.gen, dim_plus(query_blocks, -1)), at[2]), a->s.block_queries);
}

static void begin_kernel(Attention *a) {
  Scores *s = &a->s;
  const AttentionTiling *t = &a->t;
  s->rows = t->rows;
  s->keys = t->keys;
  s->block_queries = t->query_parts * t->rows * 8;
  s->block_keys = t->key_parts * t->keys;
  s->may_pass_end = t->key_groups > 1 && dim_low(s->step->attention.keys) < (int64_t)t->key_groups * s->block_keys;
  a->threads = t->query_parts * t->key_parts * WARP_SIZE;
  const char *name =
      arena_printf(s->gen->arena, "attention_mma_%dx%d_w%d", s->block_queries, s->block_keys, a->threads / WARP_SIZE);
  a->k = gen_begin(s->gen, name, a->threads);
  k_shared(a->k, t->shared_bytes, VECTOR_BYTES);
  scores_declare(s);
}

void generate_staged_attention(Scores scores) {
  Gen *gen = scores.gen;
  const Axis *axes = gen->step->body.axes;
  Attention a = {scores, attention_tiling_choose(&scores), .copies = {.gen = gen}};
  Scores *s = &a.s;
  begin_kernel(&a);
  KirBuilder *k = a.k;

  Dim query_blocks = dim_ceil_div(axes[2].extent, dim_const(s->block_queries));
  Dim tiles = dim_mul(dim_mul(axes[0].extent, axes[1].extent), query_blocks);
  gen_grid(gen, tiles, dim_const(a.t.key_groups), dim_const(1));
  a.key_group = a.t.key_groups > 1 ? k_group(k, 1) : k_int(k, 0);
  Val is_long = k_binary(k, KIR_LT, k_int(k, (int64_t)(LONG_BLOCKS - 1) * s->block_keys),
                         gen_size(gen, gen->step->attention.keys));
  a.busy_groups = a.t.key_groups > 1 ? k_select(k, is_long, k_int(k, a.t.key_groups), k_int(k, 1)) : k_int(k, 1);
  Val batch, head, first_query = find_tile(&a, query_blocks, &batch, &head);
  a.head = scope_with(gen, scope_with(gen, NULL, axes[0].variable, batch), axes[1].variable, head);
  Val subgroup = k_over(k, k_thread(k), WARP_SIZE);
  a.lane = k_modulo(k, k_thread(k), WARP_SIZE);
  a.query_part = k_over(k, subgroup, a.t.key_parts);
  a.key_part = k_modulo(k, subgroup, a.t.key_parts);
  scores_start(s, batch, head, k_add(k, first_query, k_times(k, a.query_part, (int64_t)s->rows * 8)));

  bool may_idle = !k_is_const(k, a.busy_groups, NULL);
  if (may_idle) k_if(k, k_binary(k, KIR_LT, a.key_group, a.busy_groups));
  gen_await_inputs(gen);
  copy_block(&a, k_int(k, 0));
  copy_rows(&a, &gen->step->attention.q, first_query, s->block_queries, s->stored_depth, axes[2].extent,
            k_int(k, a.t.query_tile));
  async_copies_commit(&a.copies);
  walk_keys(&a, first_query);
  for (int row = 0; a.t.key_parts > 1 && row < s->rows; row += 2) finish_merged(&a, row, tiles);
  if (a.t.key_parts == 1) scores_finish(s);
  if (!may_idle) return;
  gen_report_clock(gen);
  k_end(k);
}
