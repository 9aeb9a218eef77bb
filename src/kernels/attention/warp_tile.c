// The online softmax on a warp's accumulator fragments. warp_tile.h draws their layout.
#include "kernels/attention/warp_tile.h"

#include "kernels/primitives/fragments.h"
#include "kernels/primitives/split_float.h"

enum { CHAINS = 2 };
// In the optimistic softmax: the most that a thread's values of P may add up to, and a growth that foretells more.
enum { LARGEST_POWER = 1 << 14, RISE = 1 << 10 };

WarpTile warp_tile_declare(const AttentionKernel *a, int rows, int keys) {
  WarpTile tile = {.a = a, .rows = rows, .keys = keys, .run = PAIR};
  tile.epilogue = evaluator_create(a->gen, &a->gen->step->body, PAIR);
  tile.s = k_variables(a->k, KIR_F32, rows * keys / QUAD);
  tile.o = k_variables(a->k, KIR_F32, rows * a->value_dim / QUAD);
  tile.row_max = k_variables(a->k, KIR_F32, rows);
  tile.row_sum = k_variables(a->k, KIR_F32, rows);
  return tile;
}

void warp_tile_start(WarpTile *tile, Val first_query) {
  KirBuilder *k = tile->a->k;
  tile->first_query = first_query;
  AccumulatorLane lane = accumulator_lane(k, tile->a->value.type, k_modulo(k, k_thread(k), WARP_SIZE));
  tile->quad_lane = lane.pair;
  tile->thread_query = k_add(k, first_query, lane.row);
  for (int i = 0; i < tile->rows * tile->a->value_dim / QUAD; i++) k_set(k, tile->o + i, k_real(k, KIR_F32, 0));
  RowStats initial = softmax_initial(tile->a);
  for (int row = 0; row < tile->rows; row++) {
    k_set(k, tile->row_max + row, initial.max);
    k_set(k, tile->row_sum + row, initial.sum);
    tile->limits[row] = attention_key_limits(tile->a, k_plus(k, tile->thread_query, (int64_t)row * 8));
  }
}

// Fragments lie row-major, each as c0 to c3.
static Var accumulator(Var first, int columns, int row, int column) {
  return first + (row / 2 * (columns / 8) + column / PAIR) * 4 + row % 2 * PAIR + column % PAIR;
}

Var warp_tile_s(const WarpTile *tile, int row, int column) { return accumulator(tile->s, tile->keys, row, column); }
Var warp_tile_o(const WarpTile *tile, int row, int column) {
  return accumulator(tile->o, tile->a->value_dim, row, column);
}

static Point row_point(const WarpTile *tile, int row) {
  return attention_query_point(tile->a, k_plus(tile->a->k, tile->thread_query, (int64_t)row * 8));
}

// A column's key is the thread's first key plus a constant offset.
static Val thread_first_key(const WarpTile *tile, Val first_key) {
  return k_add(tile->a->k, first_key, k_times(tile->a->k, tile->quad_lane, tile->run));
}

static int key_offset(const WarpTile *tile, int column) {
  return column / tile->run * QUAD * tile->run + column % tile->run;
}

Val warp_tile_key(const WarpTile *tile, Val first_key, int column) {
  return k_plus(tile->a->k, thread_first_key(tile, first_key), key_offset(tile, column));
}

// A loop cannot index registers, so each turn drops the first columns of a row of S, and puts these at its end.
static void shift_scores(const WarpTile *tile, int row, const Val *values, int count) {
  KirBuilder *k = tile->a->k;
  int kept = tile->keys / QUAD - count;
  for (int column = 0; column < kept; column++)
    k_set(k, warp_tile_s(tile, row, column), k_get(k, warp_tile_s(tile, row, column + count)));
  for (int i = 0; i < count; i++) k_set(k, warp_tile_s(tile, row, kept + i), values[i]);
}

void warp_tile_multiply_by_fma(const WarpTile *tile, Val first_key) {
  enum { FLOATS = VECTOR_BYTES / 4 };
  const AttentionKernel *a = tile->a;
  KirBuilder *k = a->k;
  HeadMatrix matrices[] = {attention_head_matrix(a, &a->query), attention_head_matrix(a, &a->key)};
  Var sums = k_variables(k, KIR_F32, 2 * PAIR);
  Val own_key = warp_tile_key(tile, first_key, 0);
  Val pair_key = k_add(k, own_key, k_for(k, k_int(k, 0), k_int(k, tile->keys), k_int(k, 8)));
  for (int i = 0; i < 2 * PAIR; i++) k_set(k, sums + i, k_real(k, KIR_F32, 0));
  Val depth = k_for(k, k_int(k, 0), k_int(k, a->key.columns), k_int(k, FLOATS)), words[2][PAIR];
  for (int i = 0; i < PAIR; i++) {
    Val key = k_with(k, KIR_MAX, k_plus(k, pair_key, i), 0);
    Val query = attention_clamp_row(a, &a->query, k_plus(k, tile->thread_query, (int64_t)8 * i));
    Val rows[] = {query, attention_clamp_row(a, &a->key, key)};
    for (int side = 0; side < 2; side++)
      words[side][i] = k_load(k, head_matrix_element(&matrices[side], rows[side], depth), VECTOR_BYTES, 0);
  }
  for (int i = 0; i < 2 * PAIR * FLOATS; i++) {
    Var sum = sums + i % (2 * PAIR);
    Val q = element_unpack(k, DT_F32, words[0][i / PAIR % 2], i / 4);
    Val key = element_unpack(k, DT_F32, words[1][i % PAIR], i / 4);
    k_set(k, sum, k_fma(k, q, key, k_get(k, sum)));
  }
  k_end(k);
  for (int row = 0; row < 2; row++) {
    Val first = k_get(k, sums + row * PAIR);
    shift_scores(tile, row, (Val[]){first, k_get(k, sums + row * PAIR + 1)}, PAIR);
  }
  k_end(k);
}

// The block has sums of its own, so that O does not drift over many keys. Few columns at a time spare registers.
void warp_tile_add_pv_by_fma(const WarpTile *tile, Val first_key) {
  enum { MOST_FRAGMENTS = 4 };
  const AttentionKernel *a = tile->a;
  KirBuilder *k = a->k;
  HeadMatrix values = attention_head_matrix(a, &a->value);
  Var sums = k_variables(k, KIR_F32, 4 * MOST_FRAGMENTS);
  for (int first = 0; first < a->value.columns / 8; first += MOST_FRAGMENTS) {
    int fragments = MIN(MOST_FRAGMENTS, a->value.columns / 8 - first);
    for (int i = 0; i < 4 * fragments; i++) k_set(k, sums + i, k_real(k, KIR_F32, 0));
    Val column = k_for(k, k_int(k, 0), k_int(k, tile->keys / QUAD), k_int(k, 1)), p[2];
    for (int row = 0; row < 2; row++) {
      p[row] = k_get(k, warp_tile_s(tile, row, 0));
      shift_scores(tile, row, &p[row], 1);
    }
    Val offset = k_add(k, k_times(k, k_over(k, column, PAIR), 8), k_modulo(k, column, PAIR));
    Val owner = k_for(k, k_int(k, 0), k_int(k, QUAD), k_int(k, 1));
    Val key = k_add(k, k_add(k, first_key, offset), k_times(k, owner, PAIR));
    Val exists = k_binary(k, KIR_ULT, key, attention_row_count(a, &a->value));
    Val lane = k_add(k, k_with(k, KIR_AND, k_thread(k), WARP_SIZE - QUAD), owner);
    for (int row = 0; row < 2; row++) p[row] = k_shuffle(k, p[row], lane);
    for (int fragment = 0; fragment < fragments; fragment++) {
      Val at = k_plus(k, k_times(k, tile->quad_lane, PAIR), (int64_t)8 * (first + fragment));
      Val words = elements_load(k, DT_F32, head_matrix_element(&values, key, at), PAIR, exists);
      for (int i = 0; i < 4; i++) {
        Var sum = sums + 4 * fragment + i;
        Val value = element_unpack(k, DT_F32, words, i % PAIR);
        k_set(k, sum, k_fma(k, p[i / PAIR], value, k_get(k, sum)));
      }
    }
    k_end(k);
    k_end(k);
    split_add_partial(k, warp_tile_o(tile, 0, first * PAIR), sums, 4 * fragments);
  }
}

static ScoreRow thread_scores(const WarpTile *tile, Val first_key, int row) {
  const AttentionKernel *a = tile->a;
  ScoreRow scores = score_row(a, row_point(tile, row), tile->keys / QUAD);
  Val base = thread_first_key(tile, first_key);
  for (int column = 0; column < scores.count; column++) {
    scores.keys[column] = warp_tile_key(tile, first_key, column);
    scores.key_vectors[column] =
        k_plus(a->k, k_over(a->k, base, a->bias_width), key_offset(tile, column) / a->bias_width);
  }
  return scores;
}

// Where most blocks are known to have no bias, the others load theirs when they need it.
void warp_tile_preload_bias(const WarpTile *tile, Val first_key) {
  if (tile->a->unbiased.start) return;
  for (int row = 0; tile->a->bias && row < tile->rows; row++) {
    ScoreRow scores = thread_scores(tile, first_key, row);
    score_row_preload(tile->a, &scores);
  }
}

void warp_tile_set_scores(const WarpTile *tile, Val first_key, bool is_biased, const Val *staged) {
  KirBuilder *k = tile->a->k;
  for (int row = 0; row < tile->rows; row++) {
    ScoreRow scores = thread_scores(tile, first_key, row);
    if (staged) scores.staged = staged + (ptrdiff_t)row * scores.count;
    for (int column = 0; column < scores.count; column++) {
      Var score = warp_tile_s(tile, row, column);
      Val product = k_get(k, score);
      k_set(k, score,
            is_biased ? score_row_unmasked(tile->a, &scores, column, product) : score_without_bias(tile->a, product));
    }
  }
}

void warp_tile_score(const WarpTile *tile, Val first_key, const Val *staged) {
  KirBuilder *k = tile->a->k;
  if (!attention_has_score_function(tile->a)) return;
  Val is_biased = attention_any_biased(tile->a, first_key, tile->keys);
  if (is_biased) k_if(k, is_biased);
  warp_tile_set_scores(tile, first_key, true, staged);
  if (!is_biased) return;
  k_else(k);
  warp_tile_set_scores(tile, first_key, false, NULL);
  k_end(k);
}

static Val any_masked(const WarpTile *tile, Val first_key) {
  KeyRange narrowest = {tile->limits[tile->rows - 1].start, tile->limits[0].end};
  return attention_any_masked(tile->a, tile->first_query, tile->rows * 8, narrowest, first_key, tile->keys);
}

// Most key blocks hold no masked key, so the threads branch around the mask.
void warp_tile_mask(const WarpTile *tile, Val first_key) {
  const AttentionKernel *a = tile->a;
  KirBuilder *k = a->k;
  if (!attention_needs_mask(a)) return;
  k_if(k, any_masked(tile, first_key));
  for (int row = 0; row < tile->rows; row++) {
    Val query = row_point(tile, row).at[ATTENTION_AXIS_QUERY], base = thread_first_key(tile, first_key);
    for (int column = 0; column < tile->keys / QUAD; column++) {
      Var score = warp_tile_s(tile, row, column);
      k_set(k, score,
            attention_mask_score(a, k_get(k, score), query, tile->limits[row], base, key_offset(tile, column)));
    }
  }
  k_end(k);
}

void warp_tile_softmax(const WarpTile *tile, Val first_key, Val *rescales) {
  warp_tile_mask(tile, first_key);
  warp_tile_masked_softmax(tile, rescales);
}

void warp_tile_masked_softmax(const WarpTile *tile, Val *rescales) {
  const AttentionKernel *a = tile->a;
  KirBuilder *k = a->k;
  int columns = tile->keys / QUAD;
  for (int row = 0; row < tile->rows; row++) {
    RowStats stats = {.max = k_get(k, tile->row_max + row)};
    stats.sum = k_get(k, tile->row_sum + row);
    Val scores[MAX_SCORE_COLUMNS] = {0};
    for (int column = 0; column < columns; column++) scores[column] = k_get(k, warp_tile_s(tile, row, column));
    Val new_max = k_reduce_lanes(k, KIR_MAX, softmax_reduce(k, KIR_MAX, stats.max, scores, columns, CHAINS), 1, QUAD);
    rescales[row] = softmax_step(a, &stats, softmax_lazy_max(a, stats.max, new_max), scores, columns, CHAINS);
    k_set(k, tile->row_max + row, stats.max);
    for (int column = 0; column < columns; column++) k_set(k, warp_tile_s(tile, row, column), scores[column]);
    k_set(k, tile->row_sum + row, stats.sum);
  }
}

static Val either(KirBuilder *k, Val a, Val b) { return a && b ? k_binary(k, KIR_OR, a, b) : a ? a : b; }

Val warp_tile_needs_full_softmax(const WarpTile *tile, Val first_key) {
  const AttentionKernel *a = tile->a;
  Val is_special = either(a->k, attention_needs_mask(a) ? any_masked(tile, first_key) : 0,
                          attention_any_biased(a, first_key, tile->keys));
  return is_special ? k_any(a->k, is_special) : 0;
}

Val warp_tile_try_softmax(const WarpTile *tile, Val first_key, const Val *staged) {
  const AttentionKernel *a = tile->a;
  KirBuilder *k = a->k;
  int columns = tile->keys / QUAD;
  bool is_biased = a->bias && !a->unbiased.start;
  Val sums[MAX_SCORE_ROWS], total = 0;
  if (is_biased) warp_tile_set_scores(tile, first_key, true, staged);
  for (int row = 0; row < tile->rows; row++) {
    Val max = k_get(k, tile->row_max + row), powers[MAX_SCORE_COLUMNS];
    for (int column = 0; column < columns; column++) {
      Val score = k_get(k, warp_tile_s(tile, row, column));
      double factor = is_biased ? 1 : score_apply_ops(a, &score);
      powers[column] = softmax_optimistic_exp(a, score, factor, max);
      k_set(k, warp_tile_s(tile, row, column), powers[column]);
    }
    sums[row] = softmax_reduce(k, KIR_ADD, powers[0], powers + 1, columns - 1, 1);
    total = total ? k_add(k, total, sums[row]) : sums[row];
  }
  Val fails = k_any(k, k_unary(k, KIR_NOT, k_binary(k, KIR_LE, total, k_real(k, KIR_F32, LARGEST_POWER))));
  for (int row = 0; row < tile->rows; row++) {
    Val sum = k_get(k, tile->row_sum + row);
    k_set(k, tile->row_sum + row, k_select(k, fails, sum, k_add(k, sum, sums[row])));
  }
  return fails;
}

// Scores that keep rising, as under ALiBi, would fail every try. A factor of zero is that of a row's first keys.
Val warp_tile_is_unsettled(const WarpTile *tile, const Val *rescales) {
  KirBuilder *k = tile->a->k;
  Val is_unsettled = 0;
  for (int row = 0; row < tile->rows; row++) {
    Val max = k_get(k, tile->row_max + row);
    Val has_risen = k_both(k, k_binary(k, KIR_LT, k_real(k, KIR_F32, 0), rescales[row]),
                           k_binary(k, KIR_LT, rescales[row], k_real(k, KIR_F32, 1.0 / RISE)));
    is_unsettled =
        either(k, is_unsettled, either(k, has_risen, k_unary(k, KIR_NOT, softmax_is_moderate(tile->a, max))));
  }
  return k_any(k, is_unsettled);
}

void warp_tile_rescale(const WarpTile *tile, const Val *rescales) {
  KirBuilder *k = tile->a->k;
  Val least = softmax_reduce(k, KIR_MIN, rescales[0], rescales + 1, tile->rows - 1, 1);
  if (softmax_is_lazy(tile->a)) k_if(k, k_binary(k, KIR_NE, least, k_real(k, KIR_F32, 1)));
  for (int row = 0; row < tile->rows; row++) {
    for (int column = 0; column < tile->a->value_dim / QUAD; column++) {
      Var output = warp_tile_o(tile, row, column);
      k_set(k, output, k_mul(k, k_get(k, output), rescales[row]));
    }
  }
  if (softmax_is_lazy(tile->a)) k_end(k);
}

// The first of the two elements of P in that word of an A operand.
static Var p_pair(const WarpTile *tile, int m_step, int k_step, int word) {
  return warp_tile_s(tile, 2 * m_step + word % 2, (2 * k_step + word / 2) * PAIR);
}

void warp_tile_pack_p(const WarpTile *tile, int m_step, int k_step, Val *words) {
  KirBuilder *k = tile->a->k;
  for (int i = 0; i < 4; i++) {
    Var pair = p_pair(tile, m_step, k_step, i);
    Val low = k_get(k, pair);
    words[i] = k_pack_halves(k, tile->a->value.type, low, k_get(k, pair + 1));
  }
}

RowStats warp_tile_stats(const WarpTile *tile, int row) {
  KirBuilder *k = tile->a->k;
  Val max = k_get(k, tile->row_max + row);
  return (RowStats){max, k_reduce_lanes(k, KIR_ADD, k_get(k, tile->row_sum + row), 1, QUAD)};
}

Val warp_tile_denominator(const WarpTile *tile, int row, RowStats stats) {
  return softmax_denominator(tile->a, row_point(tile, row).at[ATTENTION_AXIS_QUERY], stats);
}

void warp_tile_store_pair(const WarpTile *tile, int row, Val fragment, const Val *pair, Val denominator) {
  const AttentionKernel *a = tile->a;
  Point point = row_point(tile, row);
  point.at[ATTENTION_AXIS_VALUE] = k_add(a->k, k_times(a->k, fragment, QUAD), tile->quad_lane);
  if (a->value.columns < a->value_dim)
    point.inside[ATTENTION_AXIS_VALUE] = k_with(a->k, KIR_LT, fragment, a->value.columns / 8);
  attention_store(a, tile->epilogue, point, pair, PAIR, denominator);
}

// The lanes of a quad exchange four fragments of a row, so that each stores one of them whole. They travel as halves.
static void store_four_fragments(const WarpTile *tile, Evaluator *epilogue, int row, int first, Val denominator) {
  const AttentionKernel *a = tile->a;
  KirBuilder *k = a->k;
  const Store *store = &a->gen->step->body.stores.items[0];
  Val words[QUAD];
  for (int i = 0; i < QUAD; i++) {
    Val pair[PAIR];
    for (int j = 0; j < PAIR; j++)
      pair[j] = softmax_normalize(a, k_get(k, warp_tile_o(tile, row, (first + i) * PAIR + j)), denominator);
    words[i] = k_pack_halves(k, store->buffer->type, pair[0], pair[1]);
  }
  for (int bit = 1; bit < QUAD; bit *= 2)
    for (int i = 0; i < QUAD; i++)
      if (!(i & bit)) {
        Val *low = &words[i], *high = &words[i + bit];
        Val is_upper = k_with(k, KIR_NE, k_with(k, KIR_AND, k_thread(k), bit), 0);
        Val received = k_shuffle_xor(k, k_select(k, is_upper, *low, *high), bit);
        *low = k_select(k, is_upper, received, *low);
        *high = k_select(k, is_upper, *high, received);
      }
  Point point = row_point(tile, row);
  point.at[ATTENTION_AXIS_VALUE] = k_plus(k, tile->quad_lane, first);
  for (int i = 0; i < QUAD * PAIR; i++)
    point.result.at[i] = k_unpack_half(k, store->buffer->type, words[i / PAIR], i % PAIR);
  evaluator_store(epilogue, &point, store, 0);
}

void warp_tile_store(const WarpTile *tile) {
  KirBuilder *k = tile->a->k;
  const Body *body = &tile->a->gen->step->body;
  int fragments = tile->a->value.columns / 8;
  bool only_stores_halves = body->exprs.count == 1 && body->stores.count == 1 && body_stores_halves(body);
  Evaluator *wide = only_stores_halves ? evaluator_create(tile->a->gen, body, QUAD * PAIR) : NULL;
  for (int row = 0; row < tile->rows; row++) {
    Val denominator = warp_tile_denominator(tile, row, warp_tile_stats(tile, row));
    int fragment = 0;
    for (; wide && fragment + QUAD <= fragments; fragment += QUAD)
      store_four_fragments(tile, wide, row, fragment, denominator);
    for (; fragment < fragments; fragment++) {
      Val pair[PAIR];
      for (int i = 0; i < PAIR; i++) pair[i] = k_get(k, warp_tile_o(tile, row, fragment * PAIR + i));
      warp_tile_store_pair(tile, row, k_int(k, fragment), pair, denominator);
    }
  }
}
