// Rewrites the contracts that a GPU's tiles suit badly: many tiny ones, and small ones over a long depth.
#include "graph/dequantized.h"
#include "passes/pass.h"

enum { TINY_RESULT = 16, MUCH_WORK = 1 << 15, TILE = 32, ENOUGH_TILES = 64, LONGEST_DEPTH = 1 << 15, CHUNK = 1024 };

// The chunks of the depth become a batch, whose results are then added.
static Node *in_two_stages(const Node *node) {
  int rank = node->shape.rank;
  Node *a = in_chunks(node->inputs[0], rank - 1, CHUNK, NULL), *b = in_chunks(node->inputs[1], rank - 2, CHUNK, NULL);
  Node *parts = g_batched_matmul(g_move_axis(a, rank - 1, rank - 2), b);
  return g_reshape(g_reduce(MAP_ADD, parts, 1U << (rank - 2)), node->shape);
}

static Node *spread(void *context, const Node *old, Node *node) {
  (void)context;
  if (old->prim != PRIM_MATMUL || node->prim != PRIM_MATMUL || node->is_constant || node->shape.rank == MAX_RANK ||
      is_integer_gemm(node) || dequantized_match(node->inputs[1], &(Dequantized){0}))
    return node;
  Dim rows = node_dim(node, -2), columns = node_dim(node, -1);
  int64_t batch = dim_hint(shape_product(&node->shape, 0, node->shape.rank - 2));
  int64_t depth = dim_hint(node_dim(node->inputs[0], -1));
  if (batch * depth > MUCH_WORK && dim_proves_le(dim_mul(rows, columns), dim_const(TINY_RESULT)))
    return g_decompose(node);
  int64_t tiles = batch * ceil_div(dim_hint(rows), TILE) * ceil_div(dim_hint(columns), TILE);
  return depth > LONGEST_DEPTH && tiles < ENOUGH_TILES ? in_two_stages(node) : node;
}

void spread_contracts(Graph *graph) { graph_rewrite(graph, spread, NULL); }
