// The online softmax between attention's two products.
#include "kernels/attention/attention.h"

#include <math.h>

void generate_attention(Gen *gen) {
  const Step *step = gen->step;
  Scores scores = {.gen = gen, .step = step, .type = step->attention.q.buffer->type};
  scores.stored_depth = (int)dim_specialize(step->attention.depth);
  scores.stored_width = (int)dim_specialize(step->body.axes[3].extent);
  scores.depth = (int)round_up(scores.stored_depth, 16);
  scores.width = (int)round_up(scores.stored_width, 16);
  if (target_lacks_coopmat(gen->target, scores.type))
    generate_plain_attention(scores);
  else if (gen->target->is_portable)
    (group_attention_suits(&scores) ? generate_group_attention : generate_subgroup_attention)(scores);
  else
    (warpgroup_attention_fits(&scores) ? generate_warpgroup_attention : generate_staged_attention)(scores);
}

static Val real(const Scores *s, double value) { return k_real(s->k, KIR_F32, value); }

void scores_declare(Scores *s) {
  KirBuilder *k = s->k = s->gen->k;
  s->bias_lanes = s->step->attention.bias ? body_vector_width(&s->step->attention.bias_body, 2) : 1;
  if (s->step->attention.bias) s->bias = evaluator_create(s->gen, &s->step->attention.bias_body, s->bias_lanes);
  s->epilogue = evaluator_create(s->gen, &s->step->body, 2);
  s->scores = k_variables(k, KIR_F32, s->rows * s->keys / 4);
  s->outputs = k_variables(k, KIR_F32, s->rows * s->width / 4);
  s->maxima = k_variables(k, KIR_F32, s->rows);
  s->totals = k_variables(k, KIR_F32, s->rows);
}

void scores_start(Scores *s, Val batch, Val head, Val first_query) {
  KirBuilder *k = s->k;
  s->first_query = first_query;
  s->quad = k_modulo(k, k_thread(k), 4);
  s->corner = (Point){.at = {batch, head, k_add(k, first_query, k_over(k, k_modulo(k, k_thread(k), WARP_SIZE), 4))}};
  for (int i = 0; i < s->rows * s->width / 4; i++) k_set(k, s->outputs + i, real(s, 0));
  for (int row = 0; row < s->rows; row++) {
    k_set(k, s->maxima + row, real(s, -INFINITY));
    k_set(k, s->totals + row, real(s, 0));
  }
}

static Var fragment_variable(Var first, int columns, int row, int column) {
  return first + (row / 2 * (columns / 8) + column / 2) * 4 + row % 2 * 2 + column % 2;
}

Var score_at(const Scores *s, int row, int column) { return fragment_variable(s->scores, s->keys, row, column); }
Var output_at(const Scores *s, int row, int column) { return fragment_variable(s->outputs, s->width, row, column); }

static Point row_point(const Scores *s, int row) {
  Point point = s->corner;
  point.at[2] = k_plus(s->k, point.at[2], (int64_t)row * 8);
  point.inside[2] = gen_below(s->gen, point.at[2], s->step->body.axes[2].extent, s->block_queries);
  return point;
}

static int key_distance(int column) { return column / 2 * 8 + column % 2; }
static Val own_first_key(const Scores *s, Val first_key) { return k_add(s->k, first_key, k_times(s->k, s->quad, 2)); }

static Point bias_point(const Scores *s, Val first_key, int row, int column) {
  Val vector =
      k_plus(s->k, k_over(s->k, own_first_key(s, first_key), s->bias_lanes), key_distance(column) / s->bias_lanes);
  return scores_bias_point(s, row_point(s, row), vector);
}

void scores_preload_bias(const Scores *s, Val first_key) {
  for (int row = 0; s->bias && row < s->rows; row++) {
    for (int column = 0; column < s->keys / 4; column += s->bias_lanes) {
      Point point = bias_point(s, first_key, row, column);
      evaluator_preload(s->bias, &point, PRELOAD_ALL);
    }
  }
}

// Without a bias the scale joins the exponent's own factor. A bias may be so large that this would overflow.
static bool scales_early(const Scores *s) { return s->bias || !(s->step->attention.rule.scale > 0); }

// `bias` may be no value.
static Val biased_score(const Scores *s, Val product, Val bias) {
  KirBuilder *k = s->k;
  Val scale = real(s, s->step->attention.rule.scale);
  if (!bias || k_type(k, bias) == KIR_F32) return k_fma(k, product, scale, bias ? bias : real(s, 0));
  Val value = k_convert(k, KIR_BITCAST, KIR_F32, k_binary(k, KIR_AND, bias, k_int(k, ~BIAS_REPLACES)));
  Val is_added = k_with(k, KIR_EQ, k_with(k, KIR_AND, bias, BIAS_REPLACES), 0);
  return k_select(k, is_added, k_fma(k, product, scale, value), value);
}

static void add_bias(const Scores *s, Val first_key) {
  KirBuilder *k = s->k;
  for (int row = 0; row < s->rows; row++) {
    ValVector bias = {{real(s, 0)}};
    for (int column = 0; column < s->keys / 4; column++) {
      if (s->bias && column % s->bias_lanes == 0) {
        Point point = bias_point(s, first_key, row, column);
        bias = evaluator_value(s->bias, &point, s->step->attention.bias);
      }
      Val score = k_get(k, score_at(s, row, column));
      k_set(k, score_at(s, row, column), biased_score(s, score, bias.at[column % s->bias_lanes]));
    }
  }
}

// One past the last key that the query sees.
static Val key_end(const Scores *s, Val query) {
  const AttentionRule *rule = &s->step->attention.rule;
  Val keys = gen_size(s->gen, s->step->attention.keys);
  if (!rule->causal) return keys;
  return k_binary(s->k, KIR_MIN, keys, k_add(s->k, query, gen_size(s->gen, dim_plus(rule->causal_offset, 1))));
}

Val scores_block_count(const Scores *s, Val first_query) {
  KirBuilder *k = s->k;
  Val end = k_with(k, KIR_MAX, key_end(s, k_plus(k, first_query, s->block_queries - 1)), 1);
  return k_over(k, k_plus(k, end, s->block_keys - 1), s->block_keys);
}

static void hide_unseen_keys(const Scores *s, Val first_key) {
  KirBuilder *k = s->k;
  if (!s->step->attention.rule.causal && dim_proves_multiple(s->step->attention.keys, s->block_keys) &&
      !s->may_pass_end)
    return;
  k_if(k, k_binary(k, KIR_LT, key_end(s, s->first_query), k_plus(k, first_key, s->keys)));
  for (int row = 0; row < s->rows; row++) {
    Val left = k_sub(k, key_end(s, row_point(s, row).at[2]), own_first_key(s, first_key));
    for (int column = 0; column < s->keys / 4; column++) {
      Val score = k_get(k, score_at(s, row, column)), is_hidden = k_with(k, KIR_LE, left, key_distance(column));
      k_set(k, score_at(s, row, column), k_select(k, is_hidden, real(s, -INFINITY), score));
    }
  }
  k_end(k);
}

static Val across_quad(KirBuilder *k, KirOp op, Val value) {
  for (int distance = 1; distance <= 2; distance *= 2)
    value = k_binary(k, op, value, k_shuffle_xor(k, value, distance));
  return value;
}

// exp(score - maximum). A row that has seen only minus infinity gives zeros.
Val scores_weight(const Scores *s, Val score, Val maximum) {
  KirBuilder *k = s->k;
  maximum = k_select(k, k_binary(k, KIR_EQ, maximum, real(s, -INFINITY)), real(s, 0), maximum);
  if (scales_early(s)) return k_unary(k, KIR_FAST_EXP2, k_mul(k, k_sub(k, score, maximum), real(s, LOG2_E)));
  double factor = s->step->attention.rule.scale * LOG2_E;
  // One FMA leaves the rounding error of maximum * factor in the exponent, which only matrices' speed is worth.
  if (target_lacks_coopmat(s->gen->target, s->type))
    return k_unary(k, KIR_FAST_EXP2, k_mul(k, k_sub(k, score, maximum), real(s, factor)));
  return k_unary(k, KIR_FAST_EXP2, k_fma(k, score, real(s, factor), k_mul(k, maximum, real(s, -factor))));
}

// Two chains, so that each operation need not wait for the one before.
static Val fold_row(KirBuilder *k, KirOp op, Val start, const Val *values, int count) {
  Val chains[] = {start, values[0]};
  for (int i = 1; i < count; i++) chains[i % 2 ? 0 : 1] = k_binary(k, op, chains[i % 2 ? 0 : 1], values[i]);
  return k_binary(k, op, chains[0], chains[1]);
}

void scores_soften(const Scores *s, Val first_key, Val *shrink) {
  KirBuilder *k = s->k;
  if (scales_early(s)) add_bias(s, first_key);
  hide_unseen_keys(s, first_key);
  for (int row = 0; row < s->rows; row++) {
    Val values[MAX_SCORE_COLUMNS] = {0}, old_maximum = k_get(k, s->maxima + row), old_total = k_get(k, s->totals + row);
    for (int column = 0; column < s->keys / 4; column++) values[column] = k_get(k, score_at(s, row, column));
    Val maximum = across_quad(k, KIR_MAX, fold_row(k, KIR_MAX, old_maximum, values, s->keys / 4));
    k_set(k, s->maxima + row, maximum);
    shrink[row] = scores_weight(s, old_maximum, maximum);
    for (int column = 0; column < s->keys / 4; column++) {
      values[column] = scores_weight(s, values[column], maximum);
      k_set(k, score_at(s, row, column), values[column]);
    }
    k_set(k, s->totals + row, fold_row(k, KIR_ADD, k_mul(k, old_total, shrink[row]), values, s->keys / 4));
  }
}

void scores_shrink_outputs(const Scores *s, const Val *shrink) {
  for (int row = 0; row < s->rows; row++)
    for (int column = 0; column < s->width / 4; column++)
      k_set(s->k, output_at(s, row, column), k_mul(s->k, k_get(s->k, output_at(s, row, column)), shrink[row]));
}

void scores_pack(const Scores *s, int fragment, int step, Val *words) {
  for (int i = 0; i < 4; i++) {
    Var pair = score_at(s, 2 * fragment + i % 2, 4 * step + i / 2 * 2);
    Val low = k_get(s->k, pair);
    words[i] = k_pack_halves(s->k, s->type, low, k_get(s->k, pair + 1));
  }
}

Val scores_total(const Scores *s, int row) { return across_quad(s->k, KIR_ADD, k_get(s->k, s->totals + row)); }

void scores_store_pair(const Scores *s, int row, Val fragment, const Val *pair, Val total) {
  KirBuilder *k = s->k;
  Val inverse = scores_inverse(s, total);
  Point point = row_point(s, row);
  point.at[3] = k_add(k, k_times(k, fragment, 4), s->quad);
  if (s->stored_width < s->width) point.inside[3] = k_with(k, KIR_LT, fragment, s->stored_width / 8);
  for (int i = 0; i < 2; i++) point.result.at[i] = k_mul(k, pair[i], inverse);
  for (int i = 0; i < s->step->body.stores.count; i++)
    evaluator_store(s->epilogue, &point, &s->step->body.stores.items[i], 0);
}

void scores_finish(const Scores *s) {
  for (int row = 0; row < s->rows; row++) {
    Val total = scores_total(s, row);
    for (int column = 0; column < s->stored_width / 4; column += 2) {
      Val pair[2];
      for (int i = 0; i < 2; i++) pair[i] = k_get(s->k, output_at(s, row, column + i));
      scores_store_pair(s, row, k_int(s->k, column / 2), pair, total);
    }
  }
}

Val scores_inverse(const Scores *s, Val total) {
  Val of_nothing = real(s, s->step->attention.rule.empty_row_is_nan ? NAN : 0);
  return k_select(s->k, k_binary(s->k, KIR_EQ, total, real(s, 0)), of_nothing, k_unary(s->k, KIR_FAST_RCP, total));
}

KirBuilder *scores_begin_blocks(Scores *s, const char *loop, int threads, int most_bias_lanes) {
  Gen *gen = s->gen;
  const Axis *axes = s->step->body.axes;
  const char *name = arena_printf(gen->arena, "attention_%s_%dx%d", loop, s->block_queries, s->block_keys);
  KirBuilder *k = s->k = gen_begin(gen, name, threads);
  Dim extents[] = {axes[0].extent, axes[1].extent, dim_ceil_div(axes[2].extent, dim_const(s->block_queries))};
  gen_grid(gen, dim_mul(extents[0], dim_mul(extents[1], extents[2])), dim_const(1), dim_const(1));
  gen_unflatten(gen, k_group(k, 0), 3, extents, s->corner.at);
  s->first_query = k_times(k, s->corner.at[2], s->block_queries);
  s->bias_lanes = s->step->attention.bias ? body_vector_width(&s->step->attention.bias_body, most_bias_lanes) : 1;
  if (s->step->attention.bias) s->bias = evaluator_create(gen, &s->step->attention.bias_body, s->bias_lanes);
  return k;
}

Val scores_head_offset(const Scores *s, Dim offset) {
  const Scope *scope = NULL;
  for (int i = 0; i < 2; i++) scope = scope_with(s->gen, scope, s->step->body.axes[i].variable, s->corner.at[i]);
  return gen_dim(s->gen, scope, offset);
}

Point scores_query_point(const Scores *s, Val row) {
  Point point = {.at = {s->corner.at[0], s->corner.at[1], k_add(s->k, s->first_query, row)}};
  point.inside[2] = gen_below(s->gen, point.at[2], s->step->body.axes[2].extent, s->block_queries);
  return point;
}

Point scores_bias_point(const Scores *s, Point query, Val key_vector) {
  query.at[3] = key_vector;
  query.inside[3] = gen_below(s->gen, key_vector, evaluator_extent(s->bias, 3), s->block_keys / s->bias_lanes);
  return query;
}

Val scores_adjust(const Scores *s, Val product, Val bias, Val query, Val key) {
  KirBuilder *k = s->k;
  const AttentionRule *rule = &s->step->attention.rule;
  Val score = scales_early(s) ? biased_score(s, product, bias) : product;
  if (!rule->causal && dim_proves_multiple(s->step->attention.keys, s->block_keys)) return score;
  return k_select(k, k_binary(k, KIR_LT, key, key_end(s, query)), score, real(s, -INFINITY));
}
