// Attention in terms of the other primitives: the fallback of the fused kernels, and their oracle.
#include "graph/attention.h"

#include <math.h>

#include "graph/build.h"

enum { QUERY_AXIS = 2, KEY_AXIS = 3 }; // of the scores

Node *attention_bias(const Node *node) {
  return node->input_count > ATTENTION_INPUT_BIAS ? node->inputs[ATTENTION_INPUT_BIAS] : NULL;
}

static Node *with_bias(Node *scores, Node *bias) {
  if (bias->type != DT_I32) return g_add(scores, g_cast(bias, scores->type));
  Node *value = g_bitcast(g_with_number(MAP_AND, bias, ~BIAS_REPLACES), DT_F32);
  return g_select(g_cast(g_with_number(MAP_AND, bias, BIAS_REPLACES), DT_BOOL), value, g_add(scores, value));
}

// Q K' after the score function, in float32 or wider.
static Node *unmasked_scores(const Node *node) {
  Node *q = node->inputs[ATTENTION_INPUT_Q], *k = node->inputs[ATTENTION_INPUT_K], *bias = attention_bias(node);
  double scale = node->attention.scale;
  // Unscaled scores could overflow float16 where they are stored.
  bool scale_first = node->type == DT_F16 && fabs(scale) < 1;
  if (scale_first) q = g_with_number(MAP_MUL, q, scale);
  Node *scores = g_cast(g_batched_matmul(q, g_move_axis(k, 2, 3)), node->type == DT_F64 ? DT_F64 : DT_F32);
  if (!scale_first) scores = g_with_number(MAP_MUL, scores, scale);
  return bias ? with_bias(scores, bias) : scores;
}

static Node *masked(const AttentionRule *rule, Node *scores) {
  if (!rule->causal) return scores;
  Graph *graph = scores->graph;
  Node *key = g_iota(graph, scores->shape, graph_axis(graph, KEY_AXIS));
  Node *last_key = g_iota(graph, scores->shape, dim_add(graph_axis(graph, QUERY_AXIS), rule->causal_offset));
  return g_select(g_binary(MAP_LE, key, last_key), scores, g_number(graph, scores->type, -INFINITY));
}

static Node *probabilities(const Node *node, Node *scores) {
  const AttentionRule *rule = &node->attention;
  Node *softmax = g_softmax(scores, KEY_AXIS);
  bool may_mask_whole_row = attention_bias(node) || (rule->causal && !dim_proves_le(dim_const(0), rule->causal_offset));
  if (!may_mask_whole_row || rule->empty_row_is_nan) return softmax;
  Node *is_all_masked = g_with_number(MAP_EQ, g_reduce(MAP_MAX, scores, 1u << KEY_AXIS), -INFINITY);
  return g_select(is_all_masked, g_number(node->graph, scores->type, 0), softmax);
}

Node *attention_decompose(const Node *node) {
  Node *p = probabilities(node, masked(&node->attention, unmasked_scores(node)));
  return g_batched_matmul(g_cast(p, node->type), node->inputs[ATTENTION_INPUT_V]);
}
