// The score function, which turns an element of Q K' into the softmax's input: product * scale + bias.
#include "kernels/attention/attention.h"

// A bare product can leave its scale to the factor that exp2 needs anyway. A biased one cannot, since a bias may be so
// large that the factor would overflow it; nor can a scale that is not positive, since it moves the maximum.
bool attention_has_score_function(const AttentionKernel *a) { return a->desc->bias || !(a->desc->rule.scale > 0); }

ScoreRow score_row(const AttentionKernel *a, Point query, int count) {
  Val *keys = NEW(a->gen->arena, Val, count), *key_vectors = NEW(a->gen->arena, Val, count);
  return (ScoreRow){.query = query, .count = count, .keys = keys, .key_vectors = key_vectors};
}

static Point bias_point(const AttentionKernel *a, const ScoreRow *row, int column) {
  Point point = row->query;
  Dim vectors = evaluator_extent(a->bias, ATTENTION_AXIS_KEY);
  point.at[ATTENTION_AXIS_KEY] = row->key_vectors[column];
  point.inside[ATTENTION_AXIS_KEY] = gen_below(a->gen, row->key_vectors[column], vectors, a->block_n / a->bias_width);
  return point;
}

void score_row_preload(const AttentionKernel *a, const ScoreRow *row) {
  for (int column = 0; a->bias && column < row->count; column += a->bias_width) {
    Point point = bias_point(a, row, column);
    evaluator_preload(a->bias, &point, PRELOAD_ALL);
  }
}

Val score_row_unmasked(const AttentionKernel *a, ScoreRow *row, int column, Val product) {
  KirBuilder *k = a->k;
  if (!attention_has_score_function(a)) return product;
  if (a->bias && column % a->bias_width == 0) {
    Point point = bias_point(a, row, column);
    row->bias = evaluator_value(a->bias, &point, a->desc->bias);
  }
  Val scale = k_real(k, KIR_F32, a->desc->rule.scale);
  Val bias = a->bias ? row->bias.at[column % a->bias_width] : k_real(k, KIR_F32, 0);
  if (k_type(k, bias) == KIR_F32) return k_fma(k, product, scale, bias);
  // A tagged bias: see BIAS_REPLACES.
  Val value = k_convert(k, KIR_BITCAST, KIR_F32, k_binary(k, KIR_AND, bias, k_int(k, ~BIAS_REPLACES)));
  Val is_added = k_with(k, KIR_EQ, k_with(k, KIR_AND, bias, BIAS_REPLACES), 0);
  return k_select(k, is_added, k_fma(k, product, scale, value), value);
}

Val score_row_masked(const AttentionKernel *a, ScoreRow *row, int column, Val product) {
  Val score = score_row_unmasked(a, row, column, product);
  return attention_mask_score(a, score, row->query.at[ATTENTION_AXIS_QUERY], row->keys[column]);
}
