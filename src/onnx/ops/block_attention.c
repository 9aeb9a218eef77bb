// The com.microsoft attention operators that address keys by blocks: PagedAttention and SparseAttention.
#include <math.h>

#include "onnx/ops/heads.h"
#include "onnx/ops/ragged.h"

// The inputs, which may be packed into the first, as heads. Those of rank 2 are taken as one sequence.
static Attention in_heads(Op *op, int rank) {
  int64_t query_heads = head_count(op, "num_heads"), key_heads = head_count(op, "kv_num_heads");
  bool is_packed = !has_input(op, 1) && !has_input(op, 2);
  Node *parts[3];
  for (int i = 0; i < 3; i++) {
    int64_t heads = i ? key_heads : query_heads;
    Node *x = in_ranked(op, is_packed ? 0 : i, rank);
    x = split_heads(rank == 2 ? insert_axis(x, 0) : x, is_packed ? query_heads + 2 * key_heads : heads);
    parts[i] = g_slice(x, 1, dim_const(is_packed && i ? query_heads + (i - 1) * key_heads : 0), dim_const(heads), 1);
  }
  return (Attention){parts[0], parts[1], parts[2], .rule.scale = attr_float(op, "scale", 0)};
}

// The positions are [batch, tokens], and the sines follow the cosines.
static void rotate_if_asked(Op *op, Attention *attention, int cosines_input, Node *places) {
  if (!attr_int(op, "do_rotary", 0)) return;
  Node *cosines = take(in_ranked(op, cosines_input, 2), 0, places);
  Node *sines = take(in_ranked(op, cosines_input + 1, 2), 0, places);
  bool interleaved = attr_int(op, "rotary_interleaved", 0);
  attention->q = rotate(attention->q, 1, cosines, sines, interleaved);
  attention->k = rotate(attention->k, 1, cosines, sines, interleaved);
}

static Node *as_query_limits(Node *positions) { return insert_axis(insert_axis(positions, 1), 3); }
static Node *as_tokens(Node *heads) { return g_move_axis(drop_axes(heads, 1), 1, 0); } // [tokens, heads, size]

enum { PAGED_CACHES = 3, PAGED_BOUNDS = 5, PAGED_PAST, PAGED_TABLE, PAGED_COSINES, PAGED_SINK = 11, PAGED_NORMS };

// Writes the new keys (0) or values (1) into their blocks, and gathers the blocks of each sequence, as heads.
static Node *through_pages(Op *op, int which, Node *fresh, const Ragged *ragged, Node *places, Node *totals) {
  Node *cache = in_ranked(op, PAGED_CACHES + which, 4), *table = g_cast(in_ranked(op, PAGED_TABLE, 2), DT_I64);
  REQUIRE(has_output(op, 1 + which), "the updated caches must be outputs of the node");
  if (cache->type != fresh->type)
    fail(ERROR_UNSUPPORTED, "a paged cache of %s is not supported", dtype_name(cache->type));
  Shape shape = cache->shape, axes = graph_axes(op->graph, 3);
  REQUIRE(dim_decide_eq(shape.dims[2], node_dim(fresh, 1)) && dim_decide_eq(shape.dims[3], node_dim(fresh, 3)) &&
              dim_decide_lt(dim_const(0), shape.dims[1]),
          "the cache %s does not suit the heads", shape_string(op->arena, &shape));
  Node *block_size = g_dim(op->graph, shape.dims[1]);
  Node *block = g_gather(table, places->shape, SHAPE(dim_const(0), dim_const(0)),
                         (Node *[]){ragged->sequence, g_div(places, block_size)});
  Node *indices[4] = {with_trailing_axes(block, 3), with_trailing_axes(g_binary(MAP_REM, places, block_size), 3)};
  cache = g_scatter(cache, as_tokens(fresh), SHAPE(dim_const(0), dim_const(0), axes.dims[1], axes.dims[2]), indices,
                    MAP_NONE);
  out(op, 1 + which, cache);
  // The table's entries for blocks that a sequence has not reached may hold anything.
  Node *is_reached = g_binary(MAP_LT, g_mul(positions(op->graph, node_dim(table, 1), 1, 2), block_size), totals);
  Node *blocks = take(cache, 0, g_select(is_reached, table, number_like(table, 0)));
  Shape rows =
      SHAPE(node_dim(table, 0), dim_mul(node_dim(table, 1), shape.dims[1]), node_dim(fresh, 1), node_dim(fresh, 3));
  return g_move_axis(g_reshape(blocks, rows), 2, 1);
}

static void lower_paged_attention(Op *op) {
  Attention attention = in_heads(op, 2);
  Ragged ragged = in_ragged(op, PAGED_BOUNDS, node_dim(attention.q, 2));
  Node *padded = padded_positions(op, &ragged), *past = g_cast(in_ranked(op, PAGED_PAST, 1), DT_I64);
  Node *places = g_add(take(past, 0, ragged.sequence), ragged.position);
  Node **normed[] = {&attention.q, &attention.k};
  for (int i = 0; i < 2 && (has_input(op, PAGED_NORMS) || has_input(op, PAGED_NORMS + 1)); i++) {
    Node *unit = normalize(*normed[i], 1U << 3, attr_float(op, "qk_norm_epsilon", 1e-6F), false).value;
    *normed[i] = scale_and_shift(unit, in_ranked(op, PAGED_NORMS + i, 1), NULL);
  }
  rotate_if_asked(op, &attention, PAGED_COSINES, insert_axis(places, 0));
  Node *totals = g_add(insert_axis(past, 1), ragged.lengths);
  attention.k = through_pages(op, 0, attention.k, &ragged, places, totals);
  attention.v = through_pages(op, 1, attention.v, &ragged, places, totals);
  attention.q = g_move_axis(ragged_pad(&ragged, as_tokens(attention.q), padded), 2, 1);
  Node *ends = g_binary(MAP_MIN, g_with_number(MAP_ADD, g_add(insert_axis(past, 1), padded), 1), totals);
  int64_t window = attr_int(op, "local_window_size", -1);
  if (window > 0) attention.key_start = as_query_limits(g_with_number(MAP_SUB, ends, (double)window));
  attention.key_end = as_query_limits(attr_int(op, "is_causal", 1) ? ends : totals);
  attention.softcap = attr_float(op, "softcap", 0);
  attention.sink = in_optional(op, PAGED_SINK);
  out(op, 0, ragged_pack(&ragged, merge_heads(attend(attention).output)));
}

enum { SPARSE_CACHES = 3, SPARSE_ROWS = 5, SPARSE_COLUMNS, SPARSE_TOTAL, SPARSE_LENGTHS, SPARSE_COSINES };

// The block masks, from compressed sparse rows, as int32 [layouts, blocks + 1, blocks]. The last row takes the padding.
static Node *in_block_masks(Op *op) {
  Node *bounds = g_cast(in_ranked(op, SPARSE_ROWS, 2), DT_I64), *columns = in_ranked(op, SPARSE_COLUMNS, 2);
  Dim blocks = dim_plus(node_dim(bounds, 1), -1);
  REQUIRE(dim_decide_lt(dim_const(0), blocks) && dim_decide_lt(dim_const(0), node_dim(bounds, 0)) &&
              dim_decide_eq(node_dim(bounds, 0), node_dim(columns, 0)),
          "the block indices %s and %s do not fit together", shape_string(op->arena, &bounds->shape),
          shape_string(op->arena, &columns->shape));
  Node *ends = insert_axis(g_slice(bounds, 1, dim_const(1), blocks, 1), 1);
  Node *has_ended = g_binary(MAP_LE, ends, positions(op->graph, node_dim(columns, 1), 1, 3));
  Node *rows = drop_axes(g_reduce(MAP_ADD, g_cast(has_ended, DT_I64), 1U << 2), 1U << 2);
  Node *none = g_literal(op->graph, DT_I32, shape_spliced(&bounds->shape, 2, 2, SHAPE(blocks)), (Scalar){0});
  return g_scatter(none, g_broadcast(number_like(none, 1), columns->shape),
                   SHAPE(graph_axis(op->graph, 0), dim_const(0), dim_const(0)), (Node *[]){NULL, rows, columns},
                   MAP_NONE);
}

// A prompt is padded at its end. The blocks that a layout leaves out are masked.
static void lower_sparse_attention(Op *op) {
  Attention attention = in_heads(op, 3);
  Dim tokens = node_dim(attention.q, 2), total = in_dim(op, SPARSE_TOTAL);
  Node *lengths = insert_axis(g_cast(in_ranked(op, SPARSE_LENGTHS, 1), DT_I64), 1);
  Node *first = dim_decide_eq(tokens, total) ? number_like(lengths, 0) : g_sub(lengths, g_dim(op->graph, tokens));
  Node *places = g_add(positions(op->graph, tokens, 1, 2), first);
  rotate_if_asked(op, &attention, SPARSE_COSINES, places);
  Node **fresh[] = {&attention.k, &attention.v};
  for (int i = 0; i < 2; i++) {
    Node *cache = in_ranked(op, SPARSE_CACHES + i, 4);
    require_indices_within(cache, 2, *fresh[i]);
    REQUIRE(dim_decide_le(total, node_dim(cache, 2)), "the cache %s cannot hold %lld tokens",
            shape_string(op->arena, &cache->shape), (long long)dim_hint(total));
    cache = g_scatter(cache, *fresh[i], graph_axes(op->graph, 4), (Node *[4]){[2] = as_query_limits(places)}, MAP_NONE);
    out(op, 1 + i, cache);
    *fresh[i] = with_length(cache, 2, total);
  }
  int64_t block = attr_required_int(op, "sparse_block_size");
  REQUIRE(block > 0, "attribute 'sparse_block_size' must be positive");
  Node *masks = in_block_masks(op);
  Node *indices[] = {NULL, as_query_limits(g_with_number(MAP_DIV, places, (double)block)),
                     g_with_number(MAP_DIV, key_positions(&attention), (double)block)};
  Node *is_seen =
      g_gather(masks, shape_spliced(&attention.q->shape, 3, 4, SHAPE(total)),
               SHAPE(dim_mod(graph_axis(op->graph, 1), node_dim(masks, 0)), dim_const(0), dim_const(0)), indices);
  attention_mask(&attention, g_cast(is_seen, DT_BOOL), -INFINITY);
  attention.key_end = as_query_limits(g_binary(MAP_MIN, g_with_number(MAP_ADD, places, 1), lengths));
  out(op, 0, merge_heads(attend(attention).output));
}

const Operator block_attention_operators[] = {
    {"PagedAttention", MICROSOFT_DOMAIN, 1, 1, lower_paged_attention, 0,
     "query key value key_cache value_cache cumulative_sequence_length past_seqlens block_table ~cos_cache ~sin_cache "
     "!slot_mapping head_sink q_norm_weight k_norm_weight !k_scale !v_scale ~attention_metadata -> output "
     "key_cache_out value_cache_out : do_rotary is_causal ~k_cache_dtype k_quant_type=NONE kv_cache_layout=SEPARATE "
     "kv_num_heads local_window_size num_heads ~qk_norm_epsilon ~rotary_interleaved rotary_offset=0 scale softcap "
     "~v_cache_dtype v_head_size=0 v_quant_type=NONE"},
    {"SparseAttention", MICROSOFT_DOMAIN, 1, 1, lower_sparse_attention, 0,
     "query key value past_key past_value block_row_indices block_col_indices total_sequence_length "
     "key_total_sequence_lengths ~cos_cache ~sin_cache -> output present_key present_value : do_rotary kv_num_heads "
     "num_heads ~rotary_interleaved scale sparse_block_size"},
    {0},
};
