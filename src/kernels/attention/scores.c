// The score function, which turns an element of Q K' into the softmax's input:
// floor(score_ops(product * scale) + bias).
#include <math.h>

#include "kernels/attention/attention.h"

// A bare product can leave its scale to the factor that exp2 needs anyway, unless the scale is not positive and so
// moves the maximum.
bool attention_has_score_function(const AttentionKernel *a) {
  const AttentionDesc *desc = a->desc;
  return desc->functions[ATTENTION_INPUT_BIAS] || desc->rule.score_op_count || desc->rule.floor ||
         !(desc->rule.scale > 0);
}

ScoreRow score_row(const AttentionKernel *a, Point query, int count) {
  Val *keys = NEW(a->gen->arena, Val, count), *key_vectors = NEW(a->gen->arena, Val, count);
  return (ScoreRow){.query = query, .count = count, .keys = keys, .key_vectors = key_vectors};
}

static Point bias_point(const AttentionKernel *a, const ScoreRow *row, int column) {
  Point point = row->query;
  Dim vectors = evaluator_extent(a->bias, ATTENTION_AXIS_KEY);
  point.at[ATTENTION_AXIS_KEY] = row->key_vectors[column];
  point.inside[ATTENTION_AXIS_KEY] =
      gen_below(a->gen, row->key_vectors[column], vectors, a->may_pass_last_key ? 0 : a->block_n / a->bias_width);
  point.given = a->staged_bias;
  for (int i = 0; row->staged && i < a->bias_width; i++) point.result.at[i] = row->staged[column + i];
  return point;
}

void score_row_preload(const AttentionKernel *a, const ScoreRow *row) {
  for (int column = 0; a->bias && column < row->count; column += a->bias_width) {
    Point point = bias_point(a, row, column);
    evaluator_preload(a->bias, &point, PRELOAD_ALL);
  }
}

double score_apply_ops(const AttentionKernel *a, Val *score) {
  KirBuilder *k = a->k;
  const AttentionRule *rule = &a->desc->rule;
  double factor = rule->scale;
  for (const ScoreOp *op = rule->score_ops; op < rule->score_ops + rule->score_op_count; op++) {
    double joined = op->op == MAP_MUL ? factor * op->operand : op->op == MAP_DIV ? factor / op->operand : 0;
    if (isnormal((float)joined)) {
      factor = joined;
      continue;
    }
    Val operands[] = {factor == 1 ? *score : k_mul(k, *score, k_real(k, KIR_F32, factor)),
                      k_real(k, KIR_F32, op->operand)};
    *score = element_apply(k, op->op, DT_F32, DT_F32, operands, attention_is_half(a));
    factor = 1;
  }
  return factor;
}

static Val floored(const AttentionKernel *a, Val score) {
  float floor = a->desc->rule.floor;
  return floor ? element_apply(a->k, MAP_MAX, DT_F32, DT_F32, (Val[]){score, k_real(a->k, KIR_F32, floor)}, false)
               : score;
}

Val score_without_bias(const AttentionKernel *a, Val product) {
  double factor = score_apply_ops(a, &product);
  return floored(a, k_mul(a->k, product, k_real(a->k, KIR_F32, factor)));
}

static Val score_with_bias(const AttentionKernel *a, Val product, Val bias, Val replaces) {
  KirBuilder *k = a->k;
  Val scale = k_real(k, KIR_F32, score_apply_ops(a, &product));
  if (k_type(k, bias) != KIR_F32) { // a tagged one: see BIAS_REPLACES
    replaces = k_with(k, KIR_NE, k_with(k, KIR_AND, bias, BIAS_REPLACES), 0);
    bias = k_convert(k, KIR_BITCAST, KIR_F32, k_binary(k, KIR_AND, bias, k_int(k, ~BIAS_REPLACES)));
  }
  Val sum = k_fma(k, product, scale, bias);
  return floored(a, replaces ? k_select(k, replaces, bias, sum) : sum);
}

// If the bias is tagged in this kernel, and not in memory, returns the float that it is made of.
static const Expr *untagged(const Expr *bias) {
  if (bias->op != MAP_SELECT || bias->operands[1]->op != MAP_OR || bias->operands[2]->op != MAP_AND) return NULL;
  const Expr *bits = bias->operands[1]->operands[0];
  return bits == bias->operands[2]->operands[0] && bits->op == MAP_BITCAST ? bits->operands[0] : NULL;
}

static void evaluate_bias(const AttentionKernel *a, ScoreRow *row, int column) {
  Point point = bias_point(a, row, column);
  const Expr *bias = a->desc->functions[ATTENTION_INPUT_BIAS]->value, *plain = untagged(bias);
  row->bias = evaluator_value(a->bias, &point, plain ? plain : bias);
  if (plain) row->replaces = evaluator_value(a->bias, &point, bias->operands[0]);
}

Val score_row_unmasked(const AttentionKernel *a, ScoreRow *row, int column, Val product) {
  if (!attention_has_score_function(a)) return product;
  if (!a->bias) return score_without_bias(a, product);
  int element = column % a->bias_width;
  if (!element) evaluate_bias(a, row, column);
  return score_with_bias(a, product, row->bias.at[element], row->replaces.at[element]);
}

Val score_row_masked(const AttentionKernel *a, ScoreRow *row, int column, Val product) {
  Val score = score_row_unmasked(a, row, column, product);
  return attention_mask_score(a, score, row->query.at[ATTENTION_AXIS_QUERY], row->limits, row->keys[column], 0);
}
