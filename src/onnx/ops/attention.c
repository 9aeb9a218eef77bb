// Attention, FlexAttention, RotaryEmbedding and TensorScatter.
#include <math.h>

#include "onnx/lower/lowering.h"
#include "onnx/lower/narrow.h"
#include "onnx/ops/heads.h"

static Node *in_heads(Op *op, int index, const char *count) {
  return in(op, index)->shape.rank == 4 ? in(op, index) : split_heads(in(op, index), head_count(op, count));
}

// A mask that is too short hides the remaining keys.
static void add_mask(Attention *attention, Node *mask) {
  bool is_boolean = mask->type == DT_BOOL;
  if (!is_boolean && !dtype_is_float(mask->type)) mask = g_cast(mask, attention->q->type);
  Dim keys = node_dim(attention->k, 2);
  if (mask->shape.rank && dim_decide_lt(node_dim(mask, -1), keys))
    mask = g_pad(mask, mask->shape.rank - 1, dim_const(0), dim_sub(keys, node_dim(mask, -1)),
                 number_like(mask, is_boolean ? 0 : -INFINITY));
  if (is_boolean)
    attention_mask(attention, mask, -INFINITY);
  else
    attention_add_bias(attention, mask);
}

// The number of keys that a query sees on one side of it, or -1 for all.
static int64_t window_size(const Op *op, const char *name) {
  int64_t size = attr_int(op, name, -1);
  REQUIRE(size >= -1, "attribute '%s' cannot be %lld", name, (long long)size);
  return size >= INT32_MAX / 2 ? -1 : size;
}

// The queries follow the past. In a static cache they are the last of each sequence's keys, so no diagonal is common to
// the batch.
static void mask_by_position(Op *op, Attention *attention, Dim past) {
  int64_t left = window_size(op, "left_window_size"), right = window_size(op, "right_window_size");
  if (attr_int(op, "is_causal", 0)) right = 0;
  if (!has_input(op, 6)) {
    attention->rule.causal = right >= 0;
    attention->rule.causal_offset = dim_plus(past, right);
    attention->rule.has_window = left >= 0;
    attention->rule.window_offset = dim_plus(past, -left);
    return;
  }
  REQUIRE(!has_input(op, 4), "nonpad_kv_seqlen cannot be combined with a past");
  Dim queries = node_dim(attention->q, 2);
  Node *length = per_sequence(in(op, 6));
  Node *places = g_add(positions(op->graph, queries, 2, 4), g_sub(length, g_dim(op->graph, queries)));
  attention->key_end =
      right < 0 ? length : g_binary(MAP_MIN, length, g_with_number(MAP_ADD, places, (double)right + 1));
  if (left >= 0) attention->key_start = g_with_number(MAP_SUB, places, (double)left);
}

// The softmax is in float32 or wider whatever `softmax_precision` allows.
static void lower_attention(Op *op) {
  REQUIRE(has_input(op, 4) == has_input(op, 5), "past_key and past_value must be given together");
  Attention attention = {.q = in_heads(op, 0, "q_num_heads"),
                         .rule = {.scale = attr_float(op, "scale", 0)},
                         .softcap = attr_float(op, "softcap", 0)};
  if (!attr_float(op, "scale", 1)) attention.q = g_with_number(MAP_MUL, attention.q, 0);
  Node *keys = in_heads(op, 1, "kv_num_heads"), *values = in_heads(op, 2, "kv_num_heads");
  attention.k = after_past(in_optional(op, 4), keys);
  attention.v = after_past(in_optional(op, 5), values);
  if (has_input(op, 3)) add_mask(&attention, in(op, 3));
  mask_by_position(op, &attention, dim_sub(node_dim(attention.k, 2), node_dim(keys, 2)));
  Attended result = attend(attention);
  Node *stages[] = {result.products, result.capped, result.biased, result.weights};
  int64_t stage = attr_int(op, "qk_matmul_output_mode", 0);
  CHECK(stage >= 0 && stage < COUNT_OF(stages));
  out(op, 0, in(op, 0)->shape.rank == 4 ? result.output : merge_heads(result.output));
  out(op, 1, attention.k);
  out(op, 2, attention.v);
  out(op, 3, g_cast(stages[stage], attention.q->type));
}

// What the subgraph in this attribute, if there is one, makes of `x`.
static Node *modified(Op *op, const char *name, Node *x) {
  const OnnxAttribute *attribute = attr_any(op, name);
  if (!attribute) return x;
  const OnnxGraph *body = attribute->graph;
  REQUIRE(body && body->input_count == 1 && body->output_count == 1,
          "attribute '%s' must be a graph of one input and one output", name);
  lowering_define(op->lowering, body->inputs[0], tensor_of(x));
  lowering_inline(op->lowering, body);
  return g_broadcast(g_cast(tensor_decode(lowering_tensor(op->lowering, body->outputs[0])), x->type), x->shape);
}

// With a modifier this is spelt out, and the passes fuse what they recognise.
static void lower_flex_attention(Op *op) {
  Attention attention = {.q = in_ranked(op, 0, 4), .k = in_ranked(op, 1, 4), .v = in_ranked(op, 2, 4)};
  attention.rule.scale = attr_float(op, "scale", 0);
  if (!attr_float(op, "scale", 1)) attention.q = g_with_number(MAP_MUL, attention.q, 0);
  Attended stages = attend(attention);
  Node *y = stages.output;
  if (has_attribute(op, "score_mod") || has_attribute(op, "prob_mod")) {
    Node *scores = g_cast(stages.products, attr_type(op, "softmax_precision", stages.products->type));
    Node *weights = modified(op, "prob_mod", g_softmax(modified(op, "score_mod", scores), 3));
    y = g_batched_matmul(g_cast(weights, attention.v->type), shared_by_heads(attention.v, node_dim(y, 1)));
  }
  out(op, 0, y);
}

// `heads` matters only if the input has them merged.
static void out_rotated(Op *op, int64_t heads, Node *cosines, Node *sines) {
  Node *x = in(op, 0);
  bool is_split = x->shape.rank == 4, interleaved = attr_int(op, "interleaved", 0);
  Node *split = is_split ? x : as_token_heads(x, heads);
  int64_t turned = attr_int(op, "rotary_embedding_dim", 0);
  if (!turned) turned = dim_specialize(node_dim(split, 3));
  REQUIRE(cosines->shape.rank && dim_decide_eq(node_dim(cosines, -1), dim_const(turned / 2)),
          "the cosines %s do not turn %lld elements", shape_string(op->arena, &cosines->shape), (long long)turned);
  Node *y = rotate(split, is_split ? 1 : 2, cosines, sines, interleaved);
  out(op, 0, g_reshape(y, x->shape));
}

static Node *in_angles(Op *op, int index, Node *places) {
  return places ? take(in_ranked(op, index, 2), 0, places) : in(op, index);
}

static void lower_rotary_embedding(Op *op) {
  Node *places = in_optional(op, 3), *cosines = in_angles(op, 1, places);
  out_rotated(op, attr_int(op, "num_heads", 0), cosines, in_angles(op, 2, places));
}

// A cache may be as wide as half a head when less of the head turns. ONNX Runtime's kernels then still step through it
// by half of `rotary_embedding_dim` for each position.
static Node *in_microsoft_angles(Op *op, int index, Node *places) {
  Node *cache = in_ranked(op, index, 2);
  Dim rows = node_dim(cache, 0), pairs = dim_const(attr_int(op, "rotary_embedding_dim", 0) / 2);
  if (pairs.constant > 0 && dim_decide_lt(pairs, node_dim(cache, 1)))
    cache = g_reshape(with_length(flattened(cache), 0, dim_mul(rows, pairs)), SHAPE(rows, pairs));
  return take(cache, 0, places);
}

static int64_t rotated_heads(Op *op, const Node *cosines) {
  int64_t heads = attr_int(op, "num_heads", 0);
  REQUIRE(heads || !attr_int(op, "rotary_embedding_dim", 0), "'rotary_embedding_dim' needs 'num_heads'");
  return heads ? heads : dim_specialize(node_dim(in(op, 0), -1)) / MAX(2 * dim_specialize(node_dim(cosines, -1)), 1);
}

// A single position is that of the first token. In ONNX Runtime `scale` has no effect, and `is_packed_batching` only
// allows more tokens than the caches have rows.
static void lower_microsoft_rotary_embedding(Op *op) {
  Node *x = in(op, 0), *places = g_cast(in(op, 1), DT_I64);
  REQUIRE(x->shape.rank == 3 || x->shape.rank == 4, "the input must have rank 3 or 4, not %d", x->shape.rank);
  bool is_start = places->shape.rank < 2;
  REQUIRE(is_start ? dim_decide_eq(shape_count(&places->shape), dim_const(1))
                   : dim_decide_eq(node_dim(places, 1), node_dim(x, -2)),
          "the positions %s are neither one nor one for each token", shape_string(op->arena, &places->shape));
  if (is_start) places = g_add(places, positions(op->graph, node_dim(x, -2), 1, 2));
  Node *cosines = in_microsoft_angles(op, 2, places);
  out_rotated(op, rotated_heads(op, cosines), cosines, in_microsoft_angles(op, 3, places));
}

// For each pair of elements, which of a token's temporal, vertical and horizontal positions turns it.
static Node *position_streams(Op *op, Dim pairs) {
  Ints sections = attr_ints(op, "mrope_section");
  Dim total = dim_const(0);
  for (int i = 0; i < sections.count; i++) total = dim_plus(total, sections.at[i] < 0 ? INT32_MAX : sections.at[i]);
  REQUIRE(sections.count == 3 && dim_decide_eq(total, pairs), "'mrope_section' must be 3 sizes that add up to %lld",
          (long long)dim_hint(pairs));
  bool is_interleaved = attr_int(op, "mrope_layout", 0);
  Node *pair = positions(op->graph, pairs, 0, 1), *streams = number_like(pair, 0);
  for (int i = 1; i < 3; i++) {
    Node *is_turn = g_with_number(MAP_EQ, g_with_number(MAP_REM, pair, 3), i);
    Node *is_own = is_interleaved
                       ? g_binary(MAP_AND, is_turn, g_with_number(MAP_LT, pair, 3 * (double)sections.at[i]))
                       : logical_not(g_with_number(MAP_LT, pair, (double)(sections.at[0] + (i - 1) * sections.at[1])));
    streams = g_select(is_own, number_like(pair, i), streams);
  }
  return streams;
}

static void lower_multimodal_rotary_embedding(Op *op) {
  Node *x = in(op, 0), *places = in_ranked(op, 1, 3), *angles[2];
  REQUIRE(x->shape.rank == 3 || x->shape.rank == 4, "the input must have rank 3 or 4, not %d", x->shape.rank);
  for (int i = 0; i < 2; i++) {
    Node *all = in_microsoft_angles(op, 2 + i, places);
    Shape shape = shape_of(3, all->shape.dims + 1), axes = graph_axes(op->graph, 3);
    Node *own = g_gather(all, shape, SHAPE(dim_const(0), axes.dims[0], axes.dims[1], axes.dims[2]),
                         (Node *[4]){position_streams(op, shape.dims[2])});
    angles[i] = g_with_number(MAP_MUL, own, attr_float(op, "scale", 1));
  }
  out_rotated(op, rotated_heads(op, angles[0]), angles[0], angles[1]);
}

static void lower_tensor_scatter(Op *op) {
  Tensor cache = in_tensor(op, 0);
  Node *update = tensor_codes(in_tensor(op, 1)), *indices[MAX_RANK] = {0};
  int rank = cache.shape.rank, axis = checked_axis(attr_int(op, "axis", -2), rank);
  require_indices_within(tensor_codes(cache), axis, update);
  indices[axis] = positions(op->graph, node_dim(update, axis), axis, rank);
  if (has_input(op, 2)) indices[axis] = g_add(indices[axis], along_axis(in(op, 2), 0, rank));
  if (attr_choice(op, "mode"))
    indices[axis] = g_binary(MAP_REM, indices[axis], g_dim(op->graph, cache.shape.dims[axis]));
  Node *updated = g_scatter(tensor_codes(cache), update, graph_axes(op->graph, rank), indices, MAP_NONE);
  out_tensor(op, 0, tensor_from_codes(updated, cache.type));
}

const Operator attention_operators[] = {
    {"Attention", "", 23, 25, lower_attention, 0,
     "Q K V attn_mask past_key past_value nonpad_kv_seqlen -> Y present_key present_value qk_matmul_output : "
     "is_causal ~kv_num_heads left_window_size ~q_num_heads qk_matmul_output_mode=0|1|2|3 "
     "right_window_size scale softcap ~softmax_precision=1|10|11|16"},
    {"FlexAttention", PREVIEW_DOMAIN, 1, 1, lower_flex_attention, 0,
     "Q K V -> Y : prob_mod scale score_mod ~softmax_precision=1|10|11|16"},
    {"RotaryEmbedding", "", 23, 23, lower_rotary_embedding, 0,
     "X cos_cache sin_cache position_ids -> Y : interleaved num_heads rotary_embedding_dim"},
    {"MRotaryEmbedding", MICROSOFT_DOMAIN, 1, 1, lower_multimodal_rotary_embedding, 0,
     "input position_ids cos_cache sin_cache -> output : interleaved ~is_packed_batching mrope_layout=0|1 "
     "mrope_section num_heads rotary_embedding_dim scale"},
    {"TensorScatter", "", 24, 24, lower_tensor_scatter, 0,
     "past_cache update write_indices -> present_cache : axis mode=linear|circular"},
    {"RotaryEmbedding", MICROSOFT_DOMAIN, 1, 1, lower_microsoft_rotary_embedding, 0,
     "input position_ids cos_cache sin_cache -> output : interleaved ~is_packed_batching num_heads "
     "rotary_embedding_dim ~scale"},
    {0},
};
