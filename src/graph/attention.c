// Attention in terms of the other primitives: the fallback of the fused kernels, and their oracle.
#include "graph/attention.h"

#include <math.h>

#include "graph/node.h"

enum { QUERY_AXIS = 2, KEY_AXIS = 3 }; // of the scores

AttentionInputs attention_inputs(const Node *node, Node *const *inputs) {
  AttentionInputs sorted = {{0}};
  for (int i = 0; i < ATTENTION_INPUTS; i++)
    if (node->attention.given_inputs >> i & 1U) sorted.at[i] = *inputs++;
  return sorted;
}

Dim attention_key_count(const AttentionInputs *inputs) {
  const Node *rows = inputs->at[ATTENTION_INPUT_KEY_ROWS];
  return rows ? node_dim(rows, 3) : node_dim(inputs->at[ATTENTION_INPUT_K], 2);
}

static Node *scaled_products(Node *q, Node *k, double scale) {
  // Unscaled scores could overflow float16 where they are stored.
  bool scale_first = q->type == DT_F16 && fabs(scale) < 1;
  if (scale_first) q = g_with_number(MAP_MUL, q, scale);
  Node *products = g_cast(g_batched_matmul(q, g_move_axis(k, 2, 3)), dtype_widened(q->type));
  return scale_first ? products : g_with_number(MAP_MUL, products, scale);
}

static Node *with_score_ops(const AttentionRule *rule, Node *scores) {
  for (const ScoreOp *op = rule->score_ops; op < rule->score_ops + rule->score_op_count; op++)
    scores = map_op_arity(op->op) == 1 ? g_unary(op->op, scores) : g_with_number(op->op, scores, op->operand);
  return scores;
}

static Node *with_bias(Node *scores, Node *bias) {
  if (bias->type != DT_I32) return g_add(scores, g_cast(bias, scores->type));
  Node *value = g_bitcast(g_with_number(MAP_AND, bias, ~BIAS_REPLACES), DT_F32);
  return g_select(g_cast(g_with_number(MAP_AND, bias, BIAS_REPLACES), DT_BOOL), value, g_add(scores, value));
}

static Node *hidden_unless(MapOp comparison, Node *a, Node *b, Node *scores) {
  Node *is_seen = g_binary(comparison, g_cast(a, DT_I64), g_cast(b, DT_I64));
  return g_select(is_seen, scores, g_number(scores->graph, scores->type, -INFINITY));
}

static Node *diagonal(const Node *scores, Dim offset) {
  return g_iota(scores->graph, scores->shape, dim_add(graph_axis(scores->graph, QUERY_AXIS), offset));
}

Node *attention_masked(const AttentionInputs *inputs, const AttentionRule *rule, Node *scores) {
  Node *start = inputs->at[ATTENTION_INPUT_KEY_START], *end = inputs->at[ATTENTION_INPUT_KEY_END];
  if (inputs->at[ATTENTION_INPUT_BIAS]) scores = with_bias(scores, inputs->at[ATTENTION_INPUT_BIAS]);
  if (rule->floor) scores = g_with_number(MAP_MAX, scores, rule->floor);
  Node *key = g_iota(scores->graph, scores->shape, graph_axis(scores->graph, KEY_AXIS));
  if (rule->causal) scores = hidden_unless(MAP_LE, key, diagonal(scores, rule->causal_offset), scores);
  if (rule->has_window) scores = hidden_unless(MAP_LE, diagonal(scores, rule->window_offset), key, scores);
  if (start) scores = hidden_unless(MAP_LE, start, key, scores);
  return end ? hidden_unless(MAP_LT, key, end, scores) : scores;
}

static Node *softmax_with_sink(Node *scores, Node *sink) {
  Node *peak = g_binary(MAP_MAX, g_reduce(MAP_MAX, scores, 1U << KEY_AXIS), sink);
  Node *powers = g_unary(MAP_EXP, g_sub(scores, peak));
  return g_div(powers, g_add(g_reduce(MAP_ADD, powers, 1U << KEY_AXIS), g_unary(MAP_EXP, g_sub(sink, peak))));
}

static bool may_mask_whole_row(const AttentionInputs *inputs, const AttentionRule *rule) {
  return inputs->at[ATTENTION_INPUT_BIAS] || inputs->at[ATTENTION_INPUT_KEY_START] ||
         inputs->at[ATTENTION_INPUT_KEY_END] || rule->has_window ||
         (rule->causal && !dim_proves_le(dim_const(0), rule->causal_offset));
}

static Node *probabilities(const AttentionInputs *inputs, const AttentionRule *rule, Node *scores) {
  Node *sink = inputs->at[ATTENTION_INPUT_SINK];
  Node *softmax = sink ? softmax_with_sink(scores, g_cast(sink, scores->type)) : g_softmax(scores, KEY_AXIS);
  if (rule->nan_row_is_zero)
    return g_select(g_binary(MAP_EQ, softmax, softmax), softmax, g_number(scores->graph, scores->type, 0));
  if (!may_mask_whole_row(inputs, rule) || rule->empty_row_is_nan) return softmax;
  Node *is_all_masked = g_with_number(MAP_EQ, g_reduce(MAP_MAX, scores, 1U << KEY_AXIS), -INFINITY);
  return g_select(is_all_masked, g_number(scores->graph, scores->type, 0), softmax);
}

// A weight of zero would not hide a NaN in the rows that no query sees.
static Node *without_unused_rows(Node *v, Node *end) {
  if (!end || node_is_empty(end)) return v;
  if (end->shape.rank > 1) end = g_slice(end, end->shape.rank - 2, dim_plus(node_dim(end, -2), -1), dim_const(1), 1);
  Node *row = g_iota(v->graph, v->shape, graph_axis(v->graph, 2));
  return g_select(g_binary(MAP_LT, row, g_cast(end, DT_I64)), v, g_number(v->graph, v->type, 0));
}

static Node *operand(const AttentionInputs *inputs, AttentionInput which) {
  Node *x = inputs->at[which];
  Node *rows = which == ATTENTION_INPUT_Q ? NULL : inputs->at[ATTENTION_INPUT_KEY_ROWS];
  if (rows) {
    Shape shape = x->shape;
    shape.dims[2] = attention_key_count(inputs);
    rows = g_move_axis(g_narrow(rows, ~(1U << QUERY_AXIS)), KEY_AXIS, 2);
    x = g_gather(x, shape, graph_axes(x->graph, 4), (Node *[4]){[2] = rows});
  }
  return x;
}

AttentionStages attention_in_stages(const AttentionInputs *inputs, const AttentionRule *rule) {
  Node *q = operand(inputs, ATTENTION_INPUT_Q), *k = operand(inputs, ATTENTION_INPUT_K);
  Node *v = without_unused_rows(operand(inputs, ATTENTION_INPUT_V), inputs->at[ATTENTION_INPUT_KEY_END]);
  AttentionStages stages;
  stages.products = scaled_products(q, k, rule->scale);
  stages.scored = with_score_ops(rule, stages.products);
  stages.masked = attention_masked(inputs, rule, stages.scored);
  stages.weights = g_cast(probabilities(inputs, rule, stages.masked), v->type);
  stages.output = g_batched_matmul(stages.weights, v);
  return stages;
}

static DType gathered_within(const Node *node, int steps) {
  if (!dtype_is_float(node->type)) return DT_NONE;
  if (node->prim == PRIM_GATHER) return node->type;
  for (int i = 0; steps && (node->prim == PRIM_MAP || node->prim == PRIM_VIEW) && i < node->input_count; i++) {
    DType below = gathered_within(node->inputs[i], steps - 1);
    if (below) return node->type == DT_F32 ? below : node->type;
  }
  return DT_NONE;
}

DType gathered_type(const Node *bias) {
  enum { MAX_STEPS_FROM_GATHER = 10 };
  return gathered_within(bias, MAX_STEPS_FROM_GATHER);
}
