// GroupQueryAttention of com.microsoft, whose sequences each have their own length within one KV cache.
#include <math.h>

#include "onnx/lower/narrow.h"
#include "onnx/ops/heads.h"
#include "onnx/ops/quantized.h"

enum {
  PAST = 3,
  LAST_KEYS = 5,
  TOTAL,
  COSINES,
  SINES,
  POSITION_IDS,
  BIAS,
  SINK,
  CACHE_SCALE,
  QUERY_NORM = CACHE_SCALE + 2,
  KEY_NORM,
};
enum { SCORES_NONE, SCORES_BEFORE_SOFTMAX, SCORES_AFTER_SOFTMAX };

// The tensors are int64 positions in each sequence, and broadcast over [batch, heads, tokens, keys].
typedef struct SequencePositions {
  Dim tokens, total; // `total` is the length of the longest sequence after this step
  bool is_prompt;
  bool has_keys;        // a layer that shares the cache of another brings none
  Node *first, *places; // of the first new token, and of each
  Node *last;           // of the last token that is not padding
  Node *keys;           // of the keys that attention reads
} SequencePositions;

static Attention in_grouped_heads(Op *op) {
  int64_t query_heads = head_count(op, "num_heads"), key_heads = head_count(op, "kv_num_heads");
  Attention attention = {0};
  if (has_input(op, 1) || has_input(op, 2)) {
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

// A cache that is updated in place bounds the keys by itself. So a total that the model computes from data need not be
// read back, which would end the segment, unless it is the size of something else too.
static Dim in_total(Op *op) {
  Node *total = in(op, TOTAL);
  bool is_needed = in_sharing(op, PAST) != SHARED_DENSE || has_input(op, POSITION_IDS) || has_input(op, BIAS) ||
                   has_output(op, 3) || attr_int(op, "sliding_window_cache", 0);
  if (is_needed || total->prim == PRIM_INPUT || peek_dims(op, total, &(Dims){0})) return in_dim(op, TOTAL);
  Tensor cache = in_tensor(op, PAST);
  REQUIRE(cache.shape.rank == 4, "the past must have rank 4, not %d", cache.shape.rank);
  return cache.shape.dims[2];
}

// A prompt is padded at its end.
static SequencePositions in_step(Op *op, const Attention *attention) {
  Dim tokens = node_dim(attention->q, 2), keys = node_dim(attention->k, 2);
  SequencePositions step = {.tokens = tokens, .total = in_total(op), .last = per_sequence(in(op, LAST_KEYS))};
  REQUIRE(dim_decide_le(tokens, step.total), "total_sequence_length is %lld, but there are %lld new tokens",
          (long long)dim_hint(step.total), (long long)dim_hint(tokens));
  step.has_keys = dim_decide_eq(keys, tokens);
  REQUIRE((step.has_keys || dim_decide_eq(keys, dim_const(0))) && dim_decide_eq(keys, node_dim(attention->v, 2)),
          "there must be a new key and value for each of the %lld queries, or none", (long long)dim_hint(tokens));
  step.is_prompt = dim_decide_eq(tokens, step.total);
  step.first = step.is_prompt ? number_like(step.last, 0)
                              : g_with_number(MAP_MAX, g_sub(step.last, g_dim(op->graph, dim_plus(tokens, -1))), 0);
  step.places = g_add(positions(op->graph, tokens, 2, 4), step.first);
  return step;
}

static Node *normalized_heads(Op *op, Node *x, int weight) {
  Node *unit = normalize(x, 1U << 3, attr_float(op, "qk_norm_epsilon", 1e-6F), false).value;
  return scale_and_shift(unit, in_ranked(op, weight, 1), NULL);
}

static void rotate_queries_and_keys(Op *op, Attention *attention, const SequencePositions *step) {
  Node *ids = drop_axes(step->places, 1U << 1 | 1U << 3);
  if (has_input(op, POSITION_IDS)) {
    Node *given = in_ranked(op, POSITION_IDS, 2);
    ids = step->is_prompt ? g_add(ids, g_narrow(given, 0)) : given;
  }
  Node *cosines = take(in_ranked(op, COSINES, 2), 0, ids), *sines = take(in_ranked(op, SINES, 2), 0, ids);
  bool interleaved = attr_int(op, "rotary_interleaved", 0);
  attention->q = rotate(attention->q, 1, cosines, sines, interleaved);
  if (step->has_keys) attention->k = rotate(attention->k, 1, cosines, sines, interleaved);
}

// How the cache of keys or values holds its elements.
typedef struct CacheFormat {
  DType type;  // as the present has it
  Node *scale; // NULL unless it is quantised; broadcasts over [batch, heads, tokens, size]
  bool is_4_bit;
} CacheFormat;

enum { QUANT_NONE, QUANT_PER_TENSOR, QUANT_PER_CHANNEL, ZERO_POINT_OF_4_BITS = 8 };

static CacheFormat in_format(Op *op, int which, const Node *fresh) {
  const char *attribute = which ? "v_quant_type" : "k_quant_type";
  int mode = attr_choice(op, attribute);
  int64_t bits = attr_int(op, "kv_cache_bit_width", 0);
  DType usual = mode == QUANT_NONE ? fresh->type : bits == 4 ? DT_U8 : DT_I8;
  CacheFormat format = {.type = has_input(op, PAST + which) ? in_tensor(op, PAST + which).type : usual};
  if (format.type != usual && (usual != DT_I8 || format.type != DT_F8E4M3FN))
    fail(ERROR_UNSUPPORTED, "a %s cache for %s queries is not supported with this '%s' and 'kv_cache_bit_width'",
         dtype_name(format.type), dtype_name(fresh->type), attribute);
  REQUIRE((mode != QUANT_NONE) == has_input(op, CACHE_SCALE + which), "'%s' and input %d, its scale, go together",
          attribute, CACHE_SCALE + which);
  if (mode == QUANT_NONE) return format;
  Dim one = dim_const(1);
  Shape shape = mode == QUANT_PER_CHANNEL ? SHAPE(node_dim(fresh, 1), one, node_dim(fresh, 3)) : SHAPE(one);
  format.scale = g_cast(g_reshape(in(op, CACHE_SCALE + which), shape), DT_F32);
  format.is_4_bit = bits == 4;
  return format;
}

// New rows as the cache holds them. A byte holds two neighbouring 4-bit values, the first in its low bits.
static Node *to_cache(const CacheFormat *format, Node *fresh) {
  if (!format->scale) return fresh;
  Node *scaled = g_div(g_cast(fresh, DT_F32), format->scale);
  if (!format->is_4_bit) return round_to_quantized(scaled, NULL, format->type).node;
  Node *codes = tensor_codes(round_to_quantized(scaled, number_like(scaled, ZERO_POINT_OF_4_BITS), DT_U4));
  return g_cast(regroup_bits(codes, 4, 8, dim_ceil_div(node_dim(fresh, 3), dim_const(2))), DT_U8);
}

static Node *from_cache(const CacheFormat *format, Node *rows, const Node *fresh) {
  if (!format->scale) return rows;
  Node *values = format->is_4_bit ? regroup_bits(rows, 8, 4, node_dim(fresh, 3))
                                  : tensor_decode((Tensor){rows, format->type, rows->shape});
  Node *zero_point = format->is_4_bit ? g_number(rows->graph, DT_F32, ZERO_POINT_OF_4_BITS) : NULL;
  return g_cast(dequantize(values, format->scale, zero_point), fresh->type);
}

// The builder leaves the head size of a past open, but attention reads the cache in place only if that is a constant.
static Node *in_cache(Op *op, int which, Node *fresh) {
  if (!has_input(op, PAST + which)) return with_length(fresh, 2, dim_const(0));
  Node *cache = in_tensor(op, PAST + which).node;
  REQUIRE(cache->shape.rank == 4, "the past must have rank 4, not %d", cache->shape.rank);
  Shape shape = cache->shape;
  shape.dims[3] = dim_const(dim_specialize(shape.dims[3]));
  return g_broadcast(cache, shape);
}

// The present, and the rows that attention reads.
typedef struct UpdatedCache {
  Node *present, *rows;
} UpdatedCache;

// A mask cannot hide a NaN, and the unused rows of a cache may hold anything.
static Node *zero_unless(Node *is_used, Node *rows) {
  return g_select(swap_last_axes(is_used), rows, number_like(rows, 0));
}

// Adds new keys (0) or values (1), of which attention reads the first `total`. The past may have room to spare, which
// the present then keeps.
static UpdatedCache update_cache(Op *op, int which, Node *fresh, const SequencePositions *step) {
  Node *cache = in_cache(op, which, fresh);
  require_indices_within(cache, 2, fresh);
  Dim count = node_dim(fresh, 2), held = node_dim(cache, 2);
  Dim room = dim_decide_lt(held, step->total) ? step->total : held;
  Sharing sharing = in_sharing(op, PAST + which);
  if (step->is_prompt && step->has_keys && sharing != SHARED_DENSE)
    return (UpdatedCache){with_length(fresh, 2, room), fresh};
  REQUIRE(dim_decide_le(step->total, dim_add(held, count)),
          "total_sequence_length is %lld, but there are only %lld past and %lld new keys",
          (long long)dim_hint(step->total), (long long)dim_hint(held), (long long)dim_hint(count));
  if (sharing == SHARED_GROWING) // the planner appends in place by a concat, and not by padding
    cache = after_past(cache, g_broadcast(number_like(cache, 0), with_length(cache, 2, dim_sub(room, held))->shape));
  cache = g_scatter(with_length(cache, 2, room), fresh, graph_axes(op->graph, 4), (Node *[4]){[2] = step->places},
                    MAP_NONE);
  return (UpdatedCache){cache, with_length(cache, 2, step->total)};
}

// The position in row 0 of a sliding cache after `length` tokens. A full cache drops all but a window's worth at once.
static Node *oldest_kept(Node *length, Dim capacity, int64_t window) {
  Node *dropped = g_dim(length->graph, dim_plus(capacity, 1 - window));
  Node *excess = g_with_number(MAP_MAX, g_sub(length, g_dim(length->graph, capacity)), 0);
  return g_mul(g_div(g_add(excess, g_with_number(MAP_SUB, dropped, 1)), dropped), dropped);
}

// As update_cache for a cache that holds only recent tokens. Attention reads the past rows and then the new ones. Sets
// their positions, which are beyond every query in the unused rows.
static UpdatedCache slide_cache(Op *op, int which, Node *fresh, SequencePositions *step) {
  Node *cache = in_cache(op, which, fresh);
  Dim capacity = node_dim(cache, 2);
  int64_t window = attr_int(op, "local_window_size", -1);
  REQUIRE(window > 0 && dim_decide_le(dim_const(window), capacity),
          "'sliding_window_cache' needs a 'local_window_size' from 1 to the cache's length, %lld",
          (long long)dim_hint(capacity));
  if (!step->has_keys)
    fail(ERROR_UNSUPPORTED, "'sliding_window_cache' is not supported without a new key for each query");
  Node *joined = after_past(cache, fresh), *nowhere = number_like(step->last, INT32_MAX);
  Node *oldest = oldest_kept(step->first, capacity, window), *end = g_dim(op->graph, capacity);
  Node *row = positions(op->graph, node_dim(joined, 2), 3, 4), *old = g_add(row, oldest);
  step->keys = g_select(g_binary(MAP_LT, row, end), g_select(g_binary(MAP_LT, old, step->first), old, nowhere),
                        g_add(g_sub(row, end), step->first));
  joined = zero_unless(g_binary(MAP_LE, step->keys, step->last), joined);

  Node *kept = oldest_kept(g_with_number(MAP_ADD, step->last, 1), capacity, window);
  kept = g_binary(MAP_MIN, g_add(positions(op->graph, capacity, 2, 4), kept), step->last);
  Node *source =
      g_select(g_binary(MAP_LT, kept, step->first), g_sub(kept, oldest), g_add(g_sub(kept, step->first), end));
  return (UpdatedCache){take_along(joined, 2, g_broadcast(source, cache->shape)), joined};
}

// Gives the present keys (0) or values (1), and returns those that attention reads.
static Node *through_cache(Op *op, int which, Node *fresh, SequencePositions *step, bool slides) {
  CacheFormat format = in_format(op, which, fresh);
  Node *stored = to_cache(&format, fresh);
  UpdatedCache cache = slides ? slide_cache(op, which, stored, step) : update_cache(op, which, stored, step);
  out_tensor(op, 1 + which, (Tensor){cache.present, format.type, cache.present->shape});
  return from_cache(&format, cache.rows, fresh);
}

// The columns of the bias are positions.
static Node *in_bias(Op *op, const SequencePositions *step, bool slides) {
  Node *bias = in_ranked(op, BIAS, 4);
  REQUIRE(dim_decide_le(step->total, node_dim(bias, 3)), "the bias %s does not cover %lld keys",
          shape_string(op->arena, &bias->shape), (long long)dim_hint(step->total));
  if (!slides) return with_length(bias, 3, step->total);
  Shape shape = bias->shape;
  shape.dims[0] = node_dim(step->last, 0);
  bias = g_broadcast(bias, shape);
  shape.dims[3] = node_dim(step->keys, 3);
  return take_along(bias, 3, g_broadcast(g_binary(MAP_MIN, step->keys, step->last), shape));
}

// The position of the last key that each query sees. Padding sees what the last token sees.
static Node *last_seen(const SequencePositions *step, bool is_causal) {
  return is_causal ? g_binary(MAP_MIN, step->places, step->last) : step->last;
}

static Node *seen_keys(const SequencePositions *step, bool is_causal, int64_t window) {
  Node *own = last_seen(step, is_causal), *is_seen = g_binary(MAP_LE, step->keys, own);
  if (window < 0) return is_seen;
  return g_binary(MAP_AND, is_seen, g_with_number(MAP_LT, g_sub(own, step->keys), (double)MIN(window, INT32_MAX)));
}

// The same as a range, for a cache whose rows are positions. Attention then reads no other rows.
static void limit_keys(Attention *attention, const SequencePositions *step, bool is_causal, int64_t window) {
  attention->key_end = g_with_number(MAP_ADD, last_seen(step, is_causal), 1);
  if (window >= 0) attention->key_start = g_with_number(MAP_SUB, attention->key_end, (double)MIN(window, INT32_MAX));
}

static void out_scores(Op *op, const Attended *result, Node *is_seen, bool slides) {
  if (!has_output(op, 3)) return;
  int64_t stage = attr_int(op, "qk_output", SCORES_NONE);
  REQUIRE(stage == SCORES_BEFORE_SOFTMAX || stage == SCORES_AFTER_SOFTMAX, "output 3 needs 'qk_output' to be 1 or 2");
  if (slides) fail(ERROR_UNSUPPORTED, "'qk_output' is not supported with 'sliding_window_cache'");
  Node *scores = g_select(is_seen, result->biased, number_like(result->biased, 0));
  out(op, 3, g_cast(stage == SCORES_BEFORE_SOFTMAX ? scores : result->weights, result->output->type));
}

static void lower_group_query_attention(Op *op) {
  bool is_causal = attr_int(op, "causal", 1), slides = attr_int(op, "sliding_window_cache", 0);
  int64_t window = attr_int(op, "local_window_size", -1);
  REQUIRE(is_causal || window == -1, "'local_window_size' must be -1 when 'causal' is 0");
  Attention attention = in_grouped_heads(op);
  SequencePositions step = in_step(op, &attention);
  if (has_input(op, QUERY_NORM) || has_input(op, KEY_NORM)) {
    attention.q = normalized_heads(op, attention.q, QUERY_NORM);
    attention.k = normalized_heads(op, attention.k, KEY_NORM);
  }
  if (attr_int(op, "do_rotary", 0)) rotate_queries_and_keys(op, &attention, &step);

  step.keys = positions(op->graph, step.total, 3, 4);
  attention.k = through_cache(op, 0, attention.k, &step, slides);
  attention.v = through_cache(op, 1, attention.v, &step, slides);

  attention.rule.scale = attr_float(op, "scale", 0);
  attention.softcap = attr_float(op, "softcap", 0);
  attention.sink = in_optional(op, SINK);
  if (!attention.sink && attr_int(op, "smooth_softmax", 0) == 1) attention.sink = number_like(attention.q, 0);
  if (has_input(op, BIAS)) attention_add_bias(&attention, in_bias(op, &step, slides));
  if (slides)
    attention_mask(&attention, seen_keys(&step, is_causal, window), -INFINITY);
  else
    limit_keys(&attention, &step, is_causal, window);
  Attended result = attend(attention);
  out(op, 0, merge_heads(result.output));
  out_scores(op, &result, seen_keys(&step, is_causal, window), slides);
}

const Operator group_query_attention_operators[] = {
    {"GroupQueryAttention", MICROSOFT_DOMAIN, 1, 1, lower_group_query_attention, 0,
     "query key value past_key past_value seqlens_k total_sequence_length ~cos_cache ~sin_cache ~position_ids "
     "attention_bias head_sink k_scale v_scale q_norm_weight k_norm_weight -> output present_key "
     "present_value output_qk : causal=0|1 do_rotary=0|1 k_quant_type=NONE|PER_TENSOR|PER_CHANNEL "
     "kv_cache_bit_width=0|4|8 kv_num_heads "
     "local_window_size num_heads ~qk_norm_epsilon ~qk_output=0|1|2 ~rotary_interleaved=0|1 scale "
     "sliding_window_cache=0|1 ~smooth_softmax softcap v_quant_type=NONE|PER_TENSOR|PER_CHANNEL"},
    {0},
};
