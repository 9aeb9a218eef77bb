// Rewrites the matmuls that suit a GPU's tiles badly: large batches of tiny ones become reductions or maps, and small
// ones with a very long K get a two-pass split-K. On the CPU, it rewrites the products that would leave most lanes
// idle.
#include "graph/dequantized.h"
#include "graph/narrow_groups.h"
#include "passes/pass.h"

enum { TINY_RESULT = 16, MUCH_WORK = 1 << 15, TILE = 32, ENOUGH_TILES = 64, LONGEST_UNSPLIT_K = 1 << 15, CHUNK = 1024 };

static bool is_far_smaller_than_a_tile(const Node *node) {
  enum { MAX_RESULT = 256, MAX_K = 32, MAX_PRODUCTS = 4096 };
  Dim k = node_dim(node->inputs[0], -1), result = dim_mul(node_dim(node, -2), node_dim(node, -1));
  if ((node->type != DT_F32 && !dtype_is_half(node->type)) || !dim_is_const(k) || k.constant > MAX_K) return false;
  return dim_proves_le(result, dim_const(MIN(MAX_RESULT, MAX_PRODUCTS / k.constant)));
}

// One element-wise kernel, in which a thread computes adjacent columns of one row.
static Node *sum_outer_products(const Node *node) {
  int last = node->shape.rank - 1;
  Node *a = g_cast(node->inputs[0], DT_F32), *b = g_cast(node->inputs[1], DT_F32), *sum = NULL;
  for (int64_t k = 0; k < node_dim(a, last).constant; k++) {
    Node *term =
        g_mul(g_slice(a, last, dim_const(k), dim_const(1), 1), g_slice(b, last - 1, dim_const(k), dim_const(1), 1));
    sum = sum ? g_add(sum, term) : term;
  }
  return g_cast(sum, node->type);
}

// The chunks of K become a batch axis, over which the partial results are then summed.
static Node *split_k(const Node *node) {
  int rank = node->shape.rank;
  Node *a = in_chunks(node->inputs[0], rank - 1, CHUNK, NULL), *b = in_chunks(node->inputs[1], rank - 2, CHUNK, NULL);
  Node *parts = g_batched_matmul(g_move_axis(a, rank - 1, rank - 2), b);
  return g_reshape(g_reduce(MAP_ADD, parts, 1U << (rank - 2)), node->shape);
}

// Whether it multiplies by one computed vector, in short rows of whole vectors.
static bool is_short_dot(const Node *node) {
  enum { LONGEST = 64, MULTIPLE = 8 };
  Dim k = node_dim(node->inputs[0], -1);
  return dim_is(node_dim(node, -1), 1) && dim_hint(k) <= LONGEST && dim_proves_multiple(k, MULTIPLE) &&
         !node->inputs[1]->is_constant && !is_float8_gemm(node);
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
  if (batch * k > MUCH_WORK && is_far_smaller_than_a_tile(node)) return sum_outer_products(node);
  // These fuse with the work around them, as in an unrolled state-space model.
  if (is_short_dot(node)) return g_decompose(node);
  int64_t tiles = batch * ceil_div(dim_hint(m), TILE) * ceil_div(dim_hint(n), TILE);
  // The GEMM of float64 has no GEMV or split-K, without which a reduction fills the GPU better.
  if (node->type == DT_F64 && (MIN(dim_hint(m), dim_hint(n)) < TILE / 4 || tiles < ENOUGH_TILES / 4))
    return g_decompose(node);
  // A cluster splits K only 8 ways.
  bool fills_few_clusters = k >= LONGEST_UNSPLIT_K / 2 && tiles <= ENOUGH_TILES / 4 && dim_hint(m) >= TILE;
  return fills_few_clusters || (k > LONGEST_UNSPLIT_K && tiles < ENOUGH_TILES) ? split_k(node) : node;
}

void reshape_extreme_matmuls(Graph *graph) { graph_rewrite(graph, rewrite_matmul, NULL); }

static Node *rewrite_thin_gemm(void *target, const Node *old, Node *node) {
  enum { THIN = 4, MANY_ROWS = 256 };
  (void)old;
  if ((node->prim != PRIM_MATMUL && node->prim != PRIM_CONV) || node->is_constant || node->type != DT_F32) return node;
  if (node->prim == PRIM_CONV) return conv_as_depthwise(node, ((const Target *)target)->vector_lanes);
  Dim k = node_dim(node->inputs[0], -1);
  bool is_thin = dim_is_const(k) && k.constant <= THIN && dim_proves_le(node_dim(node, -1), dim_const(THIN));
  return is_thin && dim_hint(shape_count(&node->shape)) > MANY_ROWS * THIN ? sum_outer_products(node) : node;
}

void reshape_thin_gemms(Graph *graph, const Target *target) { graph_rewrite(graph, rewrite_thin_gemm, (void *)target); }
