// The attention operators of com.microsoft that take a padding mask.
#include <float.h>
#include <math.h>

#include "onnx/ops/heads.h"
#include "onnx/ops/quantized.h"

// A vector holds each sequence's end. If it has two elements for each, the starts follow.
static Node *seen_by_bounds(const Attention *attention, Node *bounds) {
  Dim batch = node_dim(attention->q, 0);
  Dim count = node_dim(bounds, 0);
  REQUIRE(dim_decide_eq(count, batch) || dim_decide_eq(count, dim_times(batch, 2)) ||
              dim_decide_eq(count, dim_plus(dim_times(batch, 3), 2)),
          "a mask of %lld elements does not suit a batch of %lld", (long long)dim_hint(count),
          (long long)dim_hint(batch));
  Node *key = key_positions(attention);
  Node *is_seen = g_binary(MAP_LT, key, per_sequence(g_slice(bounds, 0, dim_const(0), batch, 1)));
  if (!dim_decide_eq(count, dim_times(batch, 2))) return is_seen;
  return g_binary(MAP_AND, is_seen, g_binary(MAP_LE, per_sequence(equal_part(bounds, 0, 1, 2)), key));
}

// A mask of four axes is a square over all positions, of which the queries' rows and the keys' columns count.
static Node *seen_by_mask(const Attention *attention, Node *mask) {
  if (mask->shape.rank == 1) return seen_by_bounds(attention, mask);
  REQUIRE(mask->shape.rank >= 2 && mask->shape.rank <= 4, "the mask cannot have rank %d", mask->shape.rank);
  Dim queries = node_dim(attention->q, 2), keys = node_dim(attention->k, 2);
  if (mask->shape.rank == 4) {
    REQUIRE(dim_decide_le(queries, keys) && dim_decide_le(keys, node_dim(mask, 2)),
            "the mask %s does not cover the keys", shape_string(mask->graph->arena, &mask->shape));
    mask = g_slice(mask, 2, dim_sub(keys, queries), queries, 1);
  }
  while (mask->shape.rank < 4) mask = insert_axis(mask, 1);
  if (!dim_decide_le(node_dim(mask, 3), keys)) mask = with_length(mask, 3, keys);
  return g_binary(MAP_LT, number_like(mask, 0), mask);
}

typedef struct Cache {
  Node *past[2], *present[2]; // keys and values; the past may be NULL
  bool is_shared;             // the past is a buffer with room for the new tokens, filled up to `length`
  Dim length;
  Node *beams; // or NULL: [batch, beams, room], the beam whose row holds each past token
} Cache;

static void share_buffer(Op *op, Cache *cache, int length_index) {
  cache->is_shared = true;
  cache->length = in_dim(op, length_index);
}

static Node *follow_beams(Node *rows, const Cache *cache) {
  Graph *graph = rows->graph;
  Node *beams = g_cast(with_length(cache->beams, 2, cache->length), DT_I64);
  Node *first = g_mul(positions(graph, node_dim(beams, 0), 0, 3), g_dim(graph, node_dim(beams, 1)));
  Node *sources = g_reshape(g_add(first, beams), SHAPE(node_dim(rows, 0), dim_const(1), cache->length, dim_const(1)));
  return take_along(rows, 0, g_broadcast(sources, rows->shape));
}

// Writes new tokens into a shared buffer, after those that it holds. They lie along the last axis but one.
static Node *written_after(const Cache *cache, Node *past, Node *fresh) {
  Graph *graph = fresh->graph;
  int rank = fresh->shape.rank, axis = rank - 2;
  Dim total = dim_add(cache->length, node_dim(fresh, axis));
  REQUIRE(past && past->shape.rank == rank && dim_decide_le(dim_const(0), cache->length) &&
              dim_decide_le(total, node_dim(past, axis)),
          "the past has no room for %lld tokens", (long long)dim_hint(total));
  require_indices_within(past, axis, fresh);
  Node *places[MAX_RANK] = {0};
  places[axis] = g_add(positions(graph, node_dim(fresh, axis), axis, rank), g_dim(graph, cache->length));
  return g_scatter(past, fresh, graph_axes(graph, rank), places, MAP_NONE);
}

// Sets the present keys (0) or values (1), and returns those that attention reads.
static Node *append(Cache *cache, int which, Node *fresh) {
  Node *past = cache->past[which];
  if (!cache->is_shared) return cache->present[which] = after_past(past, fresh);
  if (!cache->present[which]) cache->present[which] = written_after(cache, past, fresh);
  Node *present = cache->present[which];
  if (!cache->beams) return with_length(present, 2, dim_add(cache->length, node_dim(fresh, 2)));
  return after_past(follow_beams(with_length(present, 2, cache->length), cache), fresh);
}

// A single query sees all keys even if `unidirectional`, so a decoding step may pass its whole cache as new keys.
static Attended attend_masked(const Op *op, Attention *attention, Cache *cache, Node *mask) {
  Dim queries = node_dim(attention->q, 2), new_keys = node_dim(attention->k, 2);
  bool is_causal = attr_int(op, "unidirectional", 0);
  if (is_causal && !dim_decide_eq(queries, new_keys)) {
    if (!dim_decide_eq(queries, dim_const(1)))
      fail(ERROR_UNSUPPORTED, "'unidirectional' is not supported with %lld queries and %lld new keys",
           (long long)dim_hint(queries), (long long)dim_hint(new_keys));
    is_causal = false;
  }
  attention->k = append(cache, 0, attention->k);
  attention->v = append(cache, 1, attention->v);
  attention->rule = (AttentionRule){.scale = attr_float(op, "scale", 0),
                                    .causal = is_causal,
                                    .causal_offset = dim_sub(node_dim(attention->k, 2), new_keys)};
  if (mask) attention_mask(attention, seen_by_mask(attention, mask), attr_float(op, "mask_filter_value", -10000));
  return attend(*attention);
}

static Node *columns_of(Node *x, Dim start, Dim count) {
  int axis = x->shape.rank - 1;
  REQUIRE(dim_decide_le(dim_const(0), start) && dim_decide_le(dim_add(start, count), node_dim(x, axis)),
          "%s is too narrow for the queries, keys and values", shape_string(x->graph->arena, &x->shape));
  return g_slice(x, axis, start, count, 1);
}

// GPT-NeoX's rotary embedding, with the base 10000. The new tokens follow those of the past.
static void rotate_by_position(const Op *op, Attention *attention, const Cache *cache) {
  Graph *graph = op->graph;
  int64_t size = dim_specialize(node_dim(attention->q, 3)), turned = attr_int(op, "rotary_embedding_dim", 0);
  if (!turned) turned = size;
  REQUIRE(turned > 0 && turned <= size && turned % 2 == 0, "cannot rotate %lld elements of a head of size %lld",
          (long long)turned, (long long)size);
  double *rates = NEW(op->arena, double, turned / 2);
  for (int64_t i = 0; i < turned / 2; i++) rates[i] = pow(10000, -2.0 * (double)i / (double)turned);
  Dim start = cache->is_shared ? cache->length : cache->past[0] ? node_dim(cache->past[0], 2) : dim_const(0);
  Node *places = g_cast(g_add(positions(graph, node_dim(attention->q, 2), 1, 3), g_dim(graph, start)), DT_F32);
  Node *angles = g_mul(places, along_axis(constant_of_reals(graph, DT_F32, SHAPE(dim_const(turned / 2)), rates), 2, 3));
  DType type = attention->q->type;
  Node *cosines = g_cast(g_unary(MAP_COS, angles), type), *sines = g_cast(g_unary(MAP_SIN, angles), type);
  attention->q = rotate(attention->q, 1, cosines, sines, false);
  attention->k = rotate(attention->k, 1, cosines, sines, false);
}

// `projected` is [batch, tokens, queries + keys + values]. The mask, past and present are the same in both operators.
static void attend_projected(Op *op, Node *projected, int mask_index, int past_index, Node *bias, Cache cache) {
  Ints widths = attr_ints(op, "qkv_hidden_sizes");
  REQUIRE(!widths.count || widths.count == 3, "attribute 'qkv_hidden_sizes' must have three elements");
  Node *parts[3];
  Dim start = dim_const(0);
  for (int i = 0; i < COUNT_OF(parts); i++) {
    Node *part =
        widths.count == 3 ? columns_of(projected, start, dim_const(widths.at[i])) : equal_part(projected, 2, i, 3);
    start = dim_add(start, node_dim(part, 2));
    parts[i] = split_heads(part, head_count(op, "num_heads"));
  }
  for (int i = 0; has_input(op, past_index) && i < COUNT_OF(cache.past); i++)
    cache.past[i] = pick(in_ranked(op, past_index, 5), 0, i);
  Attention attention = {.q = parts[0], .k = parts[1], .v = parts[2], .bias = bias};
  if (attr_int(op, "do_rotary", 0)) rotate_by_position(op, &attention, &cache);
  // One scatter writes both keys and values, so that it can update the buffer in place.
  Node *shared = NULL;
  if (cache.is_shared)
    shared = written_after(&cache, in(op, past_index), stack((Node *[]){attention.k, attention.v}, 2, 0));
  for (int i = 0; shared && i < COUNT_OF(cache.present); i++) cache.present[i] = pick(shared, 0, i);
  out(op, 0, merge_heads(attend_masked(op, &attention, &cache, in_optional(op, mask_index)).output));
  if (has_output(op, 1)) out(op, 1, shared ? shared : stack(cache.present, 2, 0));
}

static void lower_attention(Op *op) {
  Node *x = in_ranked(op, 0, 3), *projected = g_matmul(x, in_ranked(op, 1, 2));
  projected = plus_optional(projected, in_optional(op, 2));
  Cache cache = {0};
  if (attr_int(op, "past_present_share_buffer", 0) && has_input(op, 4)) share_buffer(op, &cache, 6);
  attend_projected(op, projected, 3, 4, in_optional(op, 5), cache);
}

static void lower_quantized_attention(Op *op) {
  Quantized x = in_quantized(op, 0, 3, 6);
  Node *projected = quantized_matmul(x, in_quantized(op, 1, 4, 7), NULL), *bias = in(op, 2);
  attend_projected(op, g_cast(plus_optional(projected, bias), bias->type), 5, 8, NULL, (Cache){0});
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
  Cache cache = {.past = {in_optional(op, 6), in_optional(op, 7)}};
  if (cache.past[0] && (has_input(op, 8) || has_input(op, 9))) share_buffer(op, &cache, 8);
  if (cache.is_shared && has_input(op, 9)) cache.beams = in_ranked(op, 9, 3);
  Attended result = attend_masked(op, &attention, &cache, in_optional(op, 4));
  out(op, 0, merge_heads(result.output));
  out(op, 1, cache.present[0]);
  out(op, 2, cache.present[1]);
  out(op, 3, g_cast(g_with_number(MAP_MAX, result.biased, -FLT_MAX), attention.q->type));
}

const Operator fused_attention_operators[] = {
    {"Attention", MICROSOFT_DOMAIN, 1, 1, lower_attention, 0,
     "input weights bias mask_index past attention_bias ~past_sequence_length -> output present : do_rotary=0|1 "
     "~mask_filter_value num_heads past_present_share_buffer=0|1 qkv_hidden_sizes ~rotary_embedding_dim scale "
     "unidirectional"},
    {"MultiHeadAttention", MICROSOFT_DOMAIN, 1, 1, lower_multi_head_attention, 0,
     "query key value bias key_padding_mask attention_bias past_key past_value ~past_sequence_length "
     "~cache_indirection -> output present_key present_value qk : ~mask_filter_value num_heads scale "
     "unidirectional"},
    {"QAttention", MICROSOFT_DOMAIN, 1, 1, lower_quantized_attention, 0,
     "input weight bias input_scale weight_scale mask_index input_zero_point weight_zero_point past -> output "
     "present : do_rotary=0 ~mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes scale "
     "unidirectional"},
    {0},
};
