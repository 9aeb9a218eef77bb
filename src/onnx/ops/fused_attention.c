// The attention operators of com.microsoft.
#include <math.h>

#include "onnx/ops/heads.h"
#include "onnx/ops/quantized.h"

static void refuse(bool is_asked_for, const char *feature) {
  if (is_asked_for) fail(ERROR_UNSUPPORTED, "%s is not supported", feature);
}

// A vector holds each sequence's end. If it has two elements for each, the starts follow.
static Node *seen_by_bounds(const Attention *attention, Node *bounds) {
  Dim batch = node_dim(attention->q, 0);
  REQUIRE(dim_decide_le(batch, node_dim(bounds, 0)), "the mask has fewer elements than the batch");
  Node *key = key_positions(attention);
  Node *is_seen = g_binary(MAP_LT, key, per_sequence(g_slice(bounds, 0, dim_const(0), batch, 1)));
  if (!dim_decide_eq(node_dim(bounds, 0), dim_times(batch, 2))) return is_seen;
  return g_binary(MAP_AND, is_seen, g_binary(MAP_LE, per_sequence(equal_part(bounds, 0, 1, 2)), key));
}

static Node *seen_by_mask(const Attention *attention, Node *mask) {
  if (mask->shape.rank == 1) return seen_by_bounds(attention, mask);
  refuse(mask->shape.rank != 2 && mask->shape.rank != 3, "a mask of this rank");
  while (mask->shape.rank < 4) mask = insert_axis(mask, 1);
  return g_binary(MAP_LT, number_like(mask, 0), mask);
}

// Puts the past in front of the keys and values.
static Attended attend_masked(const Op *op, Attention *attention, Node *const *past, Node *mask) {
  Dim new_keys = node_dim(attention->k, 2);
  attention->k = after_past(past[0], attention->k);
  attention->v = after_past(past[1], attention->v);
  attention->rule = (AttentionRule){attr_float(op, "scale", 0), attr_int(op, "unidirectional", 0),
                                    dim_sub(node_dim(attention->k, 2), new_keys)};
  if (mask) attention_mask(attention, seen_by_mask(attention, mask), attr_float(op, "mask_filter_value", -10000));
  return attend(*attention);
}

static Node *columns_of(Node *x, Dim start, Dim count) {
  int axis = x->shape.rank - 1;
  REQUIRE(dim_decide_le(dim_const(0), start) && dim_decide_le(dim_add(start, count), node_dim(x, axis)),
          "%s is too narrow for the queries, keys and values", shape_string(x->graph->arena, &x->shape));
  return g_slice(x, axis, start, count, 1);
}

// `projected` is [batch, tokens, queries + keys + values]. The mask, past and present are the same in both operators.
static void attend_projected(Op *op, Node *projected, int mask_index, int past_index, Node *bias) {
  Ints widths = attr_ints(op, "qkv_hidden_sizes");
  Node *parts[3], *past[2] = {0};
  Dim start = dim_const(0);
  for (int i = 0; i < COUNT_OF(parts); i++) {
    Node *part =
        widths.count == 3 ? columns_of(projected, start, dim_const(widths.at[i])) : equal_part(projected, 2, i, 3);
    start = dim_add(start, node_dim(part, 2));
    parts[i] = split_heads(part, head_count(op, "num_heads"));
  }
  for (int i = 0; has_input(op, past_index) && i < COUNT_OF(past); i++) past[i] = pick(in(op, past_index), 0, i);
  Attention attention = {.q = parts[0], .k = parts[1], .v = parts[2], .bias = bias};
  out(op, 0, merge_heads(attend_masked(op, &attention, past, in_optional(op, mask_index)).output));
  if (has_output(op, 1)) out(op, 1, stack((Node *[]){attention.k, attention.v}, 2, 0));
}

static void lower_attention(Op *op) {
  Node *x = in_ranked(op, 0, 3), *projected = g_matmul(x, in_ranked(op, 1, 2));
  projected = plus_optional(projected, in_optional(op, 2));
  attend_projected(op, projected, 3, 4, in_optional(op, 5));
}

static void lower_quantized_attention(Op *op) {
  Quantized x = in_quantized(op, 0, 3, 6);
  Node *projected = quantized_matmul(x, in_quantized(op, 1, 4, 7), NULL), *bias = in(op, 2);
  attend_projected(op, g_cast(plus_optional(projected, bias), bias->type), 5, 8, NULL);
}

// Each of queries, keys and values is merged, split already, or packed with others as [batch, tokens, heads, n, size].
static Node *in_unpacked_heads(Op *op, int part, Dim *bias_start) {
  int64_t heads = head_count(op, "num_heads");
  int source = in(op, 0)->shape.rank == 5 ? 0 : part && in(op, 1)->shape.rank == 5 ? 1 : part;
  Node *x = in(op, source);
  bool is_split = x->shape.rank == 4;
  if (!is_split) x = x->shape.rank == 5 ? pick(x, 3, part - source) : as_token_heads(x, heads);
  Dim start = *bias_start, width = dim_times(node_dim(x, 3), heads);
  *bias_start = dim_add(start, width);
  if (is_split) return x;
  if (has_input(op, 3))
    x = g_add(x, g_reshape(columns_of(in_ranked(op, 3, 1), start, width), SHAPE(dim_const(heads), node_dim(x, 3))));
  return g_move_axis(x, 2, 1);
}

static void lower_multi_head_attention(Op *op) {
  Dim bias_start = dim_const(0);
  Attention attention = {.bias = in_optional(op, 5)};
  attention.q = in_unpacked_heads(op, 0, &bias_start);
  attention.k = in_unpacked_heads(op, 1, &bias_start);
  attention.v = in_unpacked_heads(op, 2, &bias_start);
  Node *past[] = {in_optional(op, 6), in_optional(op, 7)};
  Attended result = attend_masked(op, &attention, past, in_optional(op, 4));
  out(op, 0, merge_heads(result.output));
  out(op, 1, attention.k);
  out(op, 2, attention.v);
  out(op, 3, g_cast(result.biased, attention.q->type));
}

enum { GQA_PAST = 3, GQA_LAST_KEYS = 5, GQA_TOTAL, GQA_COSINES, GQA_SINES, GQA_POSITIONS, GQA_BIAS, GQA_SINK };

static Attention in_grouped_heads(Op *op) {
  int64_t query_heads = head_count(op, "num_heads"), key_heads = head_count(op, "kv_num_heads");
  Attention attention = {0};
  if (has_input(op, 1)) {
    attention.q = split_heads(in(op, 0), query_heads);
    attention.k = split_heads(in(op, 1), key_heads);
    attention.v = split_heads(in(op, 2), key_heads);
    return attention;
  }
  Node *all = split_heads(in(op, 0), query_heads + 2 * key_heads);
  attention.q = g_slice(all, 1, dim_const(0), dim_const(query_heads), 1);
  attention.k = g_slice(all, 1, dim_const(query_heads), dim_const(key_heads), 1);
  attention.v = g_slice(all, 1, dim_const(query_heads + key_heads), dim_const(key_heads), 1);
  return attention;
}

// Where the new tokens go in their sequences: [batch, 1, tokens, 1]. A prompt is padded at its end.
static Node *token_places(Op *op, Dim tokens, bool is_prompt) {
  Node *steps = positions(op->graph, tokens, 2, 4), *last = per_sequence(in(op, GQA_LAST_KEYS));
  if (is_prompt) return steps;
  return g_add(steps, g_with_number(MAP_MAX, g_sub(last, g_dim(op->graph, dim_plus(tokens, -1))), 0));
}

static void rotate_queries_and_keys(Op *op, Attention *attention, Node *places, bool is_prompt) {
  Node *ids = drop_axes(places, 1U << 1 | 1U << 3);
  if (has_input(op, GQA_POSITIONS)) {
    Node *given = in_ranked(op, GQA_POSITIONS, 2);
    ids = is_prompt ? g_add(ids, g_narrow(given, 0)) : given;
  }
  Node *cosines = take(in_ranked(op, GQA_COSINES, 2), 0, ids), *sines = take(in_ranked(op, GQA_SINES, 2), 0, ids);
  bool interleaved = attr_int(op, "rotary_interleaved", 0);
  attention->q = rotate(attention->q, 1, cosines, sines, interleaved);
  attention->k = rotate(attention->k, 1, cosines, sines, interleaved);
}

// Gives the present cache of keys (0) or values (1), and returns its first `total` tokens. The past may have room to
// spare, which the present then keeps.
static Node *update_cache(Op *op, int which, Node *fresh, Node *places, Dim total) {
  Node *cache =
      has_input(op, GQA_PAST + which) ? in_ranked(op, GQA_PAST + which, 4) : with_length(fresh, 2, dim_const(0));
  require_indices_within(cache, 2, fresh);
  Dim room = dim_decide_le(node_dim(cache, 2), total) ? total : node_dim(cache, 2);
  if (dim_decide_eq(node_dim(fresh, 2), total))
    cache = with_length(fresh, 2, room);
  else
    cache =
        g_scatter(with_length(cache, 2, room), fresh, graph_axes(op->graph, 4), (Node *[4]){[2] = places}, MAP_NONE);
  out(op, 1 + which, cache);
  return with_length(cache, 2, total);
}

static void hide_keys(const Op *op, Attention *attention, Node *places, bool is_prompt) {
  Node *key = key_positions(attention);
  if (!is_prompt) attention_mask(attention, g_binary(MAP_LE, key, places), -INFINITY);
  int64_t window = attr_int(op, "local_window_size", -1);
  if (window >= 0) attention_mask(attention, g_with_number(MAP_LT, g_sub(places, key), (double)window), -INFINITY);
}

static void lower_group_query_attention(Op *op) {
  Attention attention = in_grouped_heads(op);
  Dim tokens = node_dim(attention.q, 2), total = in_dim(op, GQA_TOTAL);
  REQUIRE(dim_decide_le(tokens, total), "total_sequence_length is %lld, but there are %lld new tokens",
          (long long)dim_hint(total), (long long)dim_hint(tokens));
  bool is_prompt = dim_decide_eq(tokens, total);
  Node *places = token_places(op, tokens, is_prompt);
  if (attr_int(op, "do_rotary", 0)) rotate_queries_and_keys(op, &attention, places, is_prompt);
  attention.k = update_cache(op, 0, attention.k, places, total);
  attention.v = update_cache(op, 1, attention.v, places, total);
  attention.rule = (AttentionRule){attr_float(op, "scale", 0), true, dim_sub(total, tokens)};
  attention.softcap = attr_float(op, "softcap", 0);
  attention.sink = in_optional(op, GQA_SINK);
  if (!attention.sink && attr_int(op, "smooth_softmax", 0) > 0) attention.sink = number_like(attention.q, 0);
  if (has_input(op, GQA_BIAS)) attention_add_bias(&attention, with_length(in_ranked(op, GQA_BIAS, 4), 3, total));
  hide_keys(op, &attention, places, is_prompt);
  Attended result = attend(attention);
  out(op, 0, merge_heads(result.output));
  refuse(has_output(op, 3) && attr_int(op, "qk_output", 0) != 2, "an output of the scores before the softmax");
  out(op, 3, result.weights);
}

const Operator fused_attention_operators[] = {
    {"Attention", MICROSOFT_DOMAIN, 1, 1, lower_attention, 0,
     "input weights bias mask_index past attention_bias !past_sequence_length -> output present : do_rotary=0 "
     "~mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes ~rotary_embedding_dim scale "
     "unidirectional"},
    {"GroupQueryAttention", MICROSOFT_DOMAIN, 1, 1, lower_group_query_attention, 0,
     "query key value past_key past_value seqlens_k total_sequence_length ~cos_cache ~sin_cache ~position_ids "
     "attention_bias head_sink !k_scale !v_scale !q_norm_weight !k_norm_weight -> output present_key "
     "present_value output_qk : causal=1 do_rotary k_quant_type=NONE kv_cache_bit_width=0 kv_num_heads "
     "local_window_size num_heads ~qk_norm_epsilon ~qk_output ~rotary_interleaved scale "
     "sliding_window_cache=0 ~smooth_softmax softcap v_quant_type=NONE"},
    {"MultiHeadAttention", MICROSOFT_DOMAIN, 1, 1, lower_multi_head_attention, 0,
     "query key value bias key_padding_mask attention_bias past_key past_value !past_sequence_length "
     "!cache_indirection -> output present_key present_value qk : ~mask_filter_value num_heads scale "
     "unidirectional"},
    {"QAttention", MICROSOFT_DOMAIN, 1, 1, lower_quantized_attention, 0,
     "input weight bias input_scale weight_scale mask_index input_zero_point weight_zero_point past -> output "
     "present : do_rotary=0 ~mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes scale "
     "unidirectional"},
    {0},
};
