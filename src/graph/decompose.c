// Decomposes matmuls, convs and attention into simpler primitives.
#include "graph/cell.h"
#include "graph/node.h"

static Node *with_unit_axis(Node *x, int axis) {
  Shape shape = {0};
  for (int i = 0; i <= x->shape.rank; i++) shape_push(&shape, i == axis ? dim_const(1) : x->shape.dims[i - (i > axis)]);
  return g_reshape(x, shape);
}

static Node *widened_product(const Node *product, Node *a, Node *b) {
  a = g_cast(a, product->type);
  return g_mul(a, g_cast(b, product->type));
}

static Node *decompose_contract(const Node *node) {
  int rank = node->shape.rank;
  Node *a = with_unit_axis(node->inputs[0], rank), *b = with_unit_axis(node->inputs[1], rank - 2);
  return g_reshape(g_reduce(MAP_ADD, widened_product(node, a, b), 1u << (rank - 1)), node->shape);
}

// [leading..., N, output..., window..., channels], where `channel` is the source's in terms of these axes.
static Node *windows_of(const Node *conv, Shape leading, Dim channels, Dim channel) {
  Graph *graph = conv->graph;
  const ConvWindow *window = &conv->conv;
  Shape shape = leading, at = SHAPE(graph_axis(graph, leading.rank));
  for (int i = 0; i <= window->rank; i++) shape_push(&shape, node_dim(conv, i));
  for (int i = 0; i < window->rank; i++) {
    Dim corner =
        dim_plus(dim_times(graph_axis(graph, leading.rank + 1 + i), window->stride[i]), -(int64_t)window->pad[i]);
    shape_push(&at, dim_add(corner, dim_times(graph_axis(graph, shape.rank), window->dilation[i])));
    shape_push(&shape, node_dim(conv->inputs[1], 1 + i));
  }
  shape_push(&shape, channels);
  shape_push(&at, channel);
  return g_padded_view(conv->inputs[0], shape, at, NULL);
}

static Node *decompose_depthwise(const Node *conv) {
  int rank = conv->conv.rank;
  Node *w = conv->inputs[1];
  Dim channels = node_dim(conv, -1), multiplier = dim_const(channels.constant / conv->conv.groups);
  Node *windows = windows_of(conv, (Shape){0}, channels, dim_div(graph_axis(conv->graph, 2 * rank + 1), multiplier));
  Node *taps = g_move_axis(g_reshape(w, shape_of(rank + 1, w->shape.dims)), 0, rank);
  return g_reshape(g_reduce(MAP_ADD, widened_product(conv, windows, taps), ((1u << rank) - 1) << (rank + 1)),
                   conv->shape);
}

static Node *decompose_conv(const Node *conv) {
  Graph *graph = conv->graph;
  int rank = conv->conv.rank;
  Node *w = conv->inputs[1];
  Dim groups = dim_const(conv->conv.groups), channels = node_dim(w, -1);
  Dim channel = dim_add(dim_mul(graph_axis(graph, 0), channels), graph_axis(graph, 2 * rank + 2));
  Dim pixels = shape_product(&conv->shape, 0, rank + 1), depth = shape_product(&w->shape, 1, rank + 2);
  Node *a = g_reshape(windows_of(conv, SHAPE(groups), channels, channel), SHAPE(groups, pixels, depth));
  Node *b = g_move_axis(g_reshape(w, SHAPE(groups, dim_div(node_dim(w, 0), groups), depth)), 1, 2);
  return g_reshape(g_move_axis(g_matmul(a, b), 0, 1), conv->shape);
}

Node *g_decompose(const Node *node) {
  if (node->prim == PRIM_MATMUL) return decompose_contract(node);
  if (node->prim == PRIM_CONV)
    return conv_is_depthwise(node) || conv_is_plain_filter(node) ? decompose_depthwise(node) : decompose_conv(node);
  if (node->prim == PRIM_RECURRENT) return recurrent_decompose(node);
  CHECK(node->prim == PRIM_ATTENTION);
  AttentionInputs inputs = attention_inputs(node, node->inputs);
  return attention_in_stages(&inputs, &node->attention).output;
}
