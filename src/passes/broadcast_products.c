// Chooses between a matmul and a broadcast multiply, whichever the model wrote.
//
// A matmul with K = 1 becomes a multiply. That fuses with its neighbours, and keeps operands such as the positions of a
// rotary embedding out of half precision. A sum over the product of two broadcasts, as state-space models write their
// chunked scans, becomes a matmul.
#include "passes/pass.h"

enum { SHORTEST_SIDE = 16, FEWEST_PRODUCTS = 1 << 18 };

// Appends the axes to the order, and returns how many it then has.
static int append_axes(int *order, int count, unsigned axes) {
  for (int axis = 0; axes >> axis; axis++)
    if (axes >> axis & 1U) order[count++] = axis;
  return count;
}

// As [batch, rows, columns]. It must not vary along any other axis.
static Node *as_matrices(Node *x, unsigned batch, unsigned rows, unsigned columns) {
  unsigned parts[] = {batch, rows, columns, (1U << x->shape.rank) - 1 - batch - rows - columns};
  int order[MAX_RANK];
  for (int i = 0, count = 0; i < COUNT_OF(parts); i++) count = append_axes(order, count, parts[i]);
  Shape shape = SHAPE(axes_length(x, batch), axes_length(x, rows), axes_length(x, columns));
  return g_reshape(g_transpose(g_narrow(x, ~parts[3]), order), shape);
}

static Node *sum_as_matmul(Node *sum) {
  Node *product = sum->inputs[0], *a = product->inputs[0], *b = product->inputs[1];
  unsigned depth = sum->reduce.axes, of_a = node_varying_axes(a), of_b = node_varying_axes(b);
  unsigned rows = of_a & ~of_b & ~depth, columns = of_b & ~of_a & ~depth;
  unsigned batch = (1U << sum->shape.rank) - 1 - rows - columns - depth, parts[] = {rows, columns, depth};
  for (int i = 0; i < COUNT_OF(parts); i++)
    if (dim_hint(axes_length(product, parts[i])) < SHORTEST_SIDE) return sum;
  if (!is_single_along(product, ~(of_a & of_b) & (depth | batch))) return sum;
  int order[MAX_RANK], back[MAX_RANK], count = append_axes(order, 0, batch);
  Shape shape = sum->shape;
  for (int i = 0; i < COUNT_OF(parts); i++) count = append_axes(order, count, parts[i]);
  for (int i = 0; i < count; i++) shape.dims[i] = node_dim(sum, order[i]), back[order[i]] = i;
  Node *matmul = g_batched_matmul(as_matrices(a, batch, rows, depth), as_matrices(b, batch, depth, columns));
  return g_transpose(g_reshape(matmul, shape), back);
}

static Node *rewrite(void *context, const Node *old, Node *node) {
  (void)old;
  if (node->prim == PRIM_MATMUL && dim_is(node_dim(node->inputs[0], -1), 1) && !is_integer_gemm(node))
    return g_mul(node->inputs[0], node->inputs[1]);
  if (node->prim != PRIM_REDUCE || node->reduce.op != MAP_ADD || !node_is_map(node->inputs[0], MAP_MUL)) return node;
  // A lower precision would narrow the operands of a matmul, but not the terms of a sum.
  bool keeps_type = dtype_is_half(node->type) || (node->type == DT_F32 && *(Precision *)context == PRECISION_FP32);
  bool is_large = dim_hint(shape_count(&node->inputs[0]->shape)) >= FEWEST_PRODUCTS;
  return keeps_type && is_large && !node->is_constant ? sum_as_matmul(node) : node;
}

void choose_forms_of_products(Graph *graph, Precision precision) { graph_rewrite(graph, rewrite, &precision); }
