// Heads, rotary positions, and the attention primitive in the terms of the operators.
#include "onnx/ops/heads.h"

#include <math.h>

int64_t head_count(const Op *op, const char *attribute) {
  int64_t count = attr_required_int(op, attribute);
  REQUIRE(count > 0 && count <= INT32_MAX / 4, "attribute '%s' cannot be %lld", attribute, (long long)count);
  return count;
}

Node *as_token_heads(Node *x, int64_t heads) {
  REQUIRE(x->shape.rank == 3 && heads > 0 && dim_specialize(node_dim(x, 2)) % heads == 0,
          "%s does not split into %lld heads", shape_string(x->graph->arena, &x->shape), (long long)heads);
  Dim size = dim_const(dim_specialize(node_dim(x, 2)) / heads);
  return g_reshape(x, SHAPE(node_dim(x, 0), node_dim(x, 1), dim_const(heads), size));
}

Node *split_heads(Node *x, int64_t heads) { return g_move_axis(as_token_heads(x, heads), 2, 1); }

Node *merge_heads(Node *x) {
  return g_reshape(g_move_axis(x, 1, 2),
                   SHAPE(node_dim(x, 0), node_dim(x, 2), dim_mul(node_dim(x, 1), node_dim(x, 3))));
}

Node *after_past(Node *past, Node *x) { return past ? g_concat((Node *[]){past, x}, 2, 2) : x; }

Node *rotate(Node *x, int head_axis, Node *cosines, Node *sines, bool interleaved) {
  REQUIRE(cosines->shape.rank == 3 && sines->shape.rank == 3, "the cosines and sines need an axis of positions");
  Dim pair_count = node_dim(cosines, 2), turned = dim_times(pair_count, 2), size = node_dim(x, 3);
  REQUIRE(dim_decide_le(turned, size), "%lld angles are too many for a head of size %lld",
          (long long)dim_hint(pair_count), (long long)dim_hint(size));
  int side = interleaved ? 4 : 3;
  Node *front = g_slice(x, 3, dim_const(0), turned, 1);
  Shape split = interleaved ? SHAPE(pair_count, dim_const(2)) : SHAPE(dim_const(2), pair_count);
  Node *pairs = g_reshape(front, shape_spliced(&front->shape, 3, 4, split));
  Node *partners = g_slice(pairs, side, dim_const(1), dim_const(2), -1);
  Node *signs = along_axis(constant_of_reals(x->graph, x->type, SHAPE(dim_const(2)), (double[]){-1, 1}), side, 5);
  Node *across = g_mul(partners, g_mul(insert_axis(insert_axis(sines, head_axis), side), signs));
  Node *along = g_mul(pairs, insert_axis(insert_axis(cosines, head_axis), side));
  front = g_reshape(g_add(along, across), front->shape);
  return g_concat((Node *[]){front, g_slice(x, 3, turned, dim_sub(size, turned), 1)}, 2, 3);
}

// A bias that is wider than the queries stays so, because a large penalty would become infinite in a half.
void attention_add_bias(Attention *attention, Node *bias) {
  if (!bias) return;
  if (bias->type != DT_F32) bias = g_cast(bias, attention->q->type);
  if (attention->bias && attention->bias->type != bias->type) bias = widened(bias);
  attention->bias = plus_optional(bias, attention->bias);
}

void attention_mask(Attention *attention, Node *is_seen, double penalty) {
  enum { LARGEST_HALF = 65504 };
  Node *zero = number_like(attention->q, 0);
  if (isfinite(penalty) && fabs(penalty) > LARGEST_HALF) zero = widened(zero);
  attention_add_bias(attention, g_select(is_seen, zero, number_like(zero, penalty)));
}

Node *key_positions(const Attention *attention) {
  return positions(attention->k->graph, node_dim(attention->k, 2), 3, 4);
}

Node *per_sequence(Node *vector) { return along_axis(g_cast(vector, DT_I64), 0, 4); }

double score_scale(const Node *q, double given) {
  return given ? given : 1 / sqrt((double)dim_specialize(node_dim(q, 3)));
}

Node *shared_by_heads(Node *x, Dim heads) {
  int64_t own = dim_specialize(node_dim(x, 1)), wanted = dim_specialize(heads);
  REQUIRE(own > 0 && wanted % own == 0, "%lld query heads cannot share %lld key or value heads", (long long)wanted,
          (long long)own);
  return repeat_elements(x, 1, wanted / own, heads);
}

Attended attend(Attention a) {
  Dim heads = node_dim(a.q, 1);
  AttentionInputs inputs = {{a.q, shared_by_heads(a.k, heads)}};
  inputs.at[ATTENTION_INPUT_V] = g_cast(shared_by_heads(a.v, heads), a.q->type);
  inputs.at[ATTENTION_INPUT_BIAS] = a.bias;
  inputs.at[ATTENTION_INPUT_KEY_START] = a.key_start;
  inputs.at[ATTENTION_INPUT_KEY_END] = a.key_end;
  if (a.sink) inputs.at[ATTENTION_INPUT_SINK] = along_axis(a.sink, 1, 4);
  a.rule.scale = score_scale(a.q, a.rule.scale);
  ScoreOp capping[] = {{MAP_DIV, (float)a.softcap}, {MAP_TANH, 0}, {MAP_MUL, (float)a.softcap}};
  for (int i = 0; i < COUNT_OF(capping) && a.softcap > 0; i++) a.rule.score_ops[a.rule.score_op_count++] = capping[i];
  Node *output = g_attention_of(inputs, a.rule);
  AttentionStages stages = attention_in_stages(&inputs, &a.rule);
  return (Attended){output, stages.products, stages.scored, stages.masked, stages.weights};
}
