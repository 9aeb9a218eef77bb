// Attention, RotaryEmbedding and TensorScatter.
#include <math.h>

#include "onnx/narrow.h"
#include "onnx/ops/heads.h"

static Node *in_heads(Op *op, int index, const char *count) {
  return in(op, index)->shape.rank == 4 ? in(op, index) : split_heads(in(op, index), head_count(op, count));
}

// A mask that is too short hides the remaining keys.
static void add_mask(Attention *attention, Node *mask) {
  bool is_boolean = mask->type == DT_BOOL;
  if (!is_boolean) mask = g_cast(mask, attention->q->type);
  Dim keys = node_dim(attention->k, 2);
  if (mask->shape.rank && dim_decide_lt(node_dim(mask, -1), keys))
    mask = g_pad(mask, mask->shape.rank - 1, dim_const(0), dim_sub(keys, node_dim(mask, -1)),
                 number_like(mask, is_boolean ? 0 : -INFINITY));
  if (is_boolean)
    attention_mask(attention, mask, -INFINITY);
  else
    attention_add_bias(attention, mask);
}

static void lower_attention(Op *op) {
  Attention attention = {.q = in_heads(op, 0, "q_num_heads"),
                         .rule = {.scale = attr_float(op, "scale", 0), .causal = attr_int(op, "is_causal", 0)},
                         .softcap = attr_float(op, "softcap", 0),
                         .caps_bias = true};
  Node *keys = in_heads(op, 1, "kv_num_heads"), *values = in_heads(op, 2, "kv_num_heads");
  attention.k = after_past(in_optional(op, 4), keys);
  attention.v = after_past(in_optional(op, 5), values);
  attention.rule.causal_offset = dim_sub(node_dim(attention.k, 2), node_dim(keys, 2));
  if (has_input(op, 3)) add_mask(&attention, in(op, 3));
  if (has_input(op, 6)) {
    Node *lengths = per_sequence(in(op, 6));
    attention_mask(&attention, g_binary(MAP_LT, key_positions(&attention), lengths), -INFINITY);
  }
  Attended result = attend(attention);
  Node *stages[] = {result.products, result.biased, result.capped, result.weights};
  int64_t stage = attr_int(op, "qk_matmul_output_mode", 0);
  REQUIRE(stage >= 0 && stage < COUNT_OF(stages), "attribute 'qk_matmul_output_mode' cannot be %lld", (long long)stage);
  out(op, 0, in(op, 0)->shape.rank == 4 ? result.output : merge_heads(result.output));
  out(op, 1, attention.k);
  out(op, 2, attention.v);
  out(op, 3, g_cast(stages[stage], attention.q->type));
}

// `heads` matters only if the input has them merged.
static void out_rotated(Op *op, int64_t heads, Node *cosines, Node *sines) {
  Node *x = in(op, 0);
  int64_t turned = attr_int(op, "rotary_embedding_dim", 0);
  REQUIRE(!turned || (cosines->shape.rank && dim_decide_eq(node_dim(cosines, -1), dim_const(turned / 2))),
          "the cosines %s do not turn %lld elements", shape_string(op->arena, &cosines->shape), (long long)turned);
  bool is_split = x->shape.rank == 4, interleaved = attr_int(op, "interleaved", 0);
  Node *y = rotate(is_split ? x : as_token_heads(x, heads), is_split ? 1 : 2, cosines, sines, interleaved);
  out(op, 0, g_reshape(y, x->shape));
}

static Node *in_angles(Op *op, int index, Node *places) {
  return places ? take(in_ranked(op, index, 2), 0, places) : in(op, index);
}

static void lower_rotary_embedding(Op *op) {
  Node *places = in_optional(op, 3), *cosines = in_angles(op, 1, places);
  out_rotated(op, attr_int(op, "num_heads", 0), cosines, in_angles(op, 2, places));
}

// A single position is that of the first token.
static void lower_microsoft_rotary_embedding(Op *op) {
  Node *x = in(op, 0), *places = g_cast(in(op, 1), DT_I64);
  REQUIRE(x->shape.rank == 3 || x->shape.rank == 4, "the input must have rank 3 or 4, not %d", x->shape.rank);
  if (places->shape.rank < 2) places = g_add(places, positions(op->graph, node_dim(x, -2), 1, 2));
  Node *cosines = in_angles(op, 2, places);
  int64_t heads = attr_int(op, "num_heads", 0);
  if (!heads) heads = dim_specialize(node_dim(x, -1)) / MAX(2 * dim_specialize(node_dim(cosines, -1)), 1);
  out_rotated(op, heads, cosines, in_angles(op, 3, places));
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
     "is_causal ~kv_num_heads left_window_size=-1 ~q_num_heads qk_matmul_output_mode=0|1|2|3 "
     "right_window_size=-1 scale softcap ~softmax_precision"},
    {"RotaryEmbedding", "", 23, 23, lower_rotary_embedding, 0,
     "X cos_cache sin_cache position_ids -> Y : interleaved num_heads rotary_embedding_dim"},
    {"TensorScatter", "", 24, 24, lower_tensor_scatter, 0,
     "past_cache update write_indices -> present_cache : axis mode=linear|circular"},
    {"RotaryEmbedding", MICROSOFT_DOMAIN, 1, 1, lower_microsoft_rotary_embedding, 0,
     "input position_ids cos_cache sin_cache -> output : interleaved is_packed_batching=0 num_heads "
     "rotary_embedding_dim ~scale=0|1"},
    {0},
};
