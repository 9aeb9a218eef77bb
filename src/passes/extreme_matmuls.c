// Rewrites the matmuls that suit a GPU's tiles badly: large batches of tiny ones become reductions, and small ones with
// a very long K get a two-pass split-K.
#include "graph/dequantized.h"
#include "passes/pass.h"

enum { TINY_RESULT = 16, MUCH_WORK = 1 << 15, TILE = 32, ENOUGH_TILES = 64, LONGEST_UNSPLIT_K = 1 << 15, CHUNK = 1024 };

// The chunks of K become a batch axis, over which the partial results are then summed.
static Node *split_k(const Node *node) {
  int rank = node->shape.rank;
  Node *a = in_chunks(node->inputs[0], rank - 1, CHUNK, NULL), *b = in_chunks(node->inputs[1], rank - 2, CHUNK, NULL);
  Node *parts = g_batched_matmul(g_move_axis(a, rank - 1, rank - 2), b);
  return g_reshape(g_reduce(MAP_ADD, parts, 1U << (rank - 2)), node->shape);
}

static Node *rewrite_matmul(void *context, const Node *old, Node *node) {
  (void)context;
  if (old->prim != PRIM_MATMUL || node->prim != PRIM_MATMUL || node->is_constant || node->shape.rank == MAX_RANK ||
      is_integer_gemm(node) || dequantized_match(node->inputs[1], &(Dequantized){0}))
    return node;
  Dim m = node_dim(node, -2), n = node_dim(node, -1);
  int64_t batch = dim_hint(shape_product(&node->shape, 0, node->shape.rank - 2));
  int64_t k = dim_hint(node_dim(node->inputs[0], -1));
  if (batch * k > MUCH_WORK && dim_proves_le(dim_mul(m, n), dim_const(TINY_RESULT))) return g_decompose(node);
  int64_t tiles = batch * ceil_div(dim_hint(m), TILE) * ceil_div(dim_hint(n), TILE);
  return k > LONGEST_UNSPLIT_K && tiles < ENOUGH_TILES ? split_k(node) : node;
}

void reshape_extreme_matmuls(Graph *graph) { graph_rewrite(graph, rewrite_matmul, NULL); }
