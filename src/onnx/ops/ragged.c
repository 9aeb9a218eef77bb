// Converts between ragged batches and padded ones.
#include "onnx/ops/ragged.h"

// Padding every sequence to this many tokens costs less than waiting for the true length.
enum { FEW_TOKENS = 16 };

Ragged in_ragged(Op *op, int index, Dim tokens) {
  Node *bounds = g_cast(in_ranked(op, index, 1), DT_I64);
  Dim batch = dim_plus(node_dim(bounds, 0), -1);
  REQUIRE(dim_decide_lt(dim_const(0), batch), "the cumulative lengths must have at least 2 elements");
  Node *starts = g_slice(bounds, 0, dim_const(0), batch, 1), *ends = g_slice(bounds, 0, dim_const(1), batch, 1);
  Node *has_ended = g_cast(g_binary(MAP_LE, ends, positions(op->graph, tokens, 0, 2)), DT_I64);
  Node *sequence = drop_axes(g_reduce(MAP_ADD, has_ended, 1U << 1), 1U << 1);
  Node *position = g_sub(positions(op->graph, tokens, 0, 1), take(starts, 0, sequence));
  return (Ragged){insert_axis(starts, 1), insert_axis(g_sub(ends, starts), 1), sequence, position, index};
}

Node *padded_positions(Op *op, const Ragged *ragged) {
  Dim batch = node_dim(ragged->starts, 0), length = node_dim(ragged->sequence, 0);
  if (!dim_decide_eq(batch, dim_const(1)) && !dim_decide_le(length, dim_const(FEW_TOKENS))) {
    // A power of two keeps the number of variants small.
    Dims bounds = in_dims(op, ragged->input);
    int64_t longest = 1;
    for (int i = 1; i < bounds.count; i++)
      while (longest < dim_hint(length) && dim_hint(bounds.at[i]) - dim_hint(bounds.at[i - 1]) > longest) longest *= 2;
    for (int i = 1; i < bounds.count; i++)
      REQUIRE(dim_decide_le(dim_sub(bounds.at[i], bounds.at[i - 1]), dim_const(longest)),
              "sequence %d is longer than all %lld tokens", i - 1, (long long)dim_hint(length));
    length = dim_const(longest);
  }
  return g_broadcast(positions(op->graph, length, 1, 2), SHAPE(batch, length));
}

Node *ragged_pad(const Ragged *ragged, Node *x, Node *padded_positions) {
  Node *within = g_binary(MAP_MIN, padded_positions, g_with_number(MAP_SUB, ragged->lengths, 1));
  return take(x, 0, g_with_number(MAP_MAX, g_add(ragged->starts, within), 0));
}

Node *ragged_pack(const Ragged *ragged, Node *padded) {
  Node *rows = g_add(g_mul(ragged->sequence, g_dim(padded->graph, node_dim(padded, 1))), ragged->position);
  Shape joined = shape_spliced(&padded->shape, 0, 2, SHAPE(shape_product(&padded->shape, 0, 2)));
  return take(g_reshape(padded, joined), 0, rows);
}
