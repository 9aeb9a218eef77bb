// Turns a matmul with K = 1 into a broadcast multiply. That fuses with its neighbours, and keeps operands such as the
// positions of a rotary embedding out of half precision.
#include "passes/pass.h"

static Node *rewrite_matmul(void *context, const Node *old, Node *node) {
  (void)context, (void)old;
  bool is_outer = node->prim == PRIM_MATMUL && dim_is(node_dim(node->inputs[0], -1), 1) && !is_integer_gemm(node);
  return is_outer ? g_mul(node->inputs[0], node->inputs[1]) : node;
}

void turn_outer_products_into_maps(Graph *graph) { graph_rewrite(graph, rewrite_matmul, NULL); }
