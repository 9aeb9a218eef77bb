// Heads, rotary positions, and attention with the extras that the primitive lacks.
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

static Node *capped(Node *scores, double cap) {
  return cap > 0 ? g_with_number(MAP_MUL, g_unary(MAP_TANH, g_with_number(MAP_DIV, scores, cap)), cap) : scores;
}

// A row of hidden keys gives zeros, as in the primitive.
static Node *weights_of(Node *scores, Node *sink) {
  Node *peak = g_reduce(MAP_MAX, scores, 1U << 3), *zero = number_like(scores, 0);
  if (sink) peak = g_binary(MAP_MAX, peak, sink);
  Node *powers = g_unary(MAP_EXP, g_sub(scores, peak)), *total = g_reduce(MAP_ADD, powers, 1U << 3);
  if (sink) total = g_add(total, g_unary(MAP_EXP, g_sub(sink, peak)));
  Node *weights = g_div(powers, total);
  return g_select(g_with_number(MAP_EQ, peak, -INFINITY), zero, weights);
}

static Attended attend_in_stages(Attention a) {
  Graph *graph = a.q->graph;
  if (a.rule.causal) {
    Node *last_seen =
        g_iota(graph, SHAPE(node_dim(a.q, 2), dim_const(1)), dim_add(graph_axis(graph, 0), a.rule.causal_offset));
    attention_mask(&a, g_binary(MAP_LE, key_positions(&a), last_seen), -INFINITY);
  }
  Attended stages = {.products =
                         widened(g_batched_matmul(g_with_number(MAP_MUL, a.q, a.rule.scale), swap_last_axes(a.k)))};
  stages.capped = capped(stages.products, a.softcap);
  stages.biased = plus_optional(stages.capped, a.bias);
  Node *sink = a.sink ? along_axis(g_cast(a.sink, stages.biased->type), 1, 4) : NULL;
  stages.weights = g_cast(weights_of(stages.biased, sink), a.v->type);
  stages.output = g_batched_matmul(stages.weights, a.v);
  return stages;
}

// A sink is a key of zeros in front of the others, with a value of zeros and its score as the bias.
static Attention with_sink_as_key(Attention a) {
  Node *bias = a.bias ? a.bias : number_like(a.q, 0), *sink = along_axis(g_cast(a.sink, bias->type), 1, 4);
  bias = g_add(bias, g_broadcast(number_like(bias, 0), key_positions(&a)->shape));
  Dim one = dim_const(1), none = dim_const(0);
  a.k = g_pad(a.k, 2, one, none, NULL);
  a.v = g_pad(a.v, 2, one, none, NULL);
  a.bias = g_select(g_with_number(MAP_EQ, key_positions(&a), 0), sink, g_pad(bias, 3, one, none, NULL));
  a.rule.causal_offset = dim_plus(a.rule.causal_offset, 1);
  return a;
}

static Attention with_shared_heads(Attention a) {
  a.k = shared_by_heads(a.k, node_dim(a.q, 1));
  a.v = shared_by_heads(a.v, node_dim(a.q, 1));
  return a;
}

Attended attend(Attention a) {
  a.rule.scale = score_scale(a.q, a.rule.scale);
  Attention fused = with_shared_heads(a.sink ? with_sink_as_key(a) : a);
  Node *plain = g_attention(fused.q, fused.k, g_cast(fused.v, a.q->type), fused.bias, fused.rule);
  Attended stages = attend_in_stages(with_shared_heads(a));
  stages.output = a.softcap > 0 ? g_cast(stages.output, a.q->type) : plain;
  return stages;
}
