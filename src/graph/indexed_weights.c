// Builds and recognises matmul weights that data selects from a constant table.
#include "graph/indexed_weights.h"

#include "graph/build.h"

static Node *all_indices(Graph *graph, Dim count) {
  return g_cast(g_iota(graph, SHAPE(count), graph_axis(graph, 0)), DT_I32);
}

Node *g_checked_indices(Node *indices, Dim count) {
  return g_gather(all_indices(indices->graph, count), indices->shape, SHAPE(dim_const(0)), (Node *[]){indices});
}

Node *g_indexed_weights(Node *table, Node *indices) {
  Shape shape = SHAPE(node_dim(indices, 0), node_dim(table, 1), node_dim(table, 2));
  Node *by_axis[] = {g_view(indices, shape, graph_axes(table->graph, 1)), NULL, NULL};
  return g_gather(table, shape, graph_axes(table->graph, 3), by_axis);
}

Node *indexed_weights_indices(Node *weights) {
  if (weights->prim != PRIM_GATHER || weights->input_count != 2 || weights->shape.rank != 3) return NULL;
  Node *table = weights->inputs[0], *indices = weights->inputs[1];
  while (indices->prim == PRIM_VIEW) indices = indices->inputs[0];
  if (!table->is_constant || table->shape.rank != 3 || indices->prim != PRIM_GATHER || indices->shape.rank != 1)
    return NULL;
  bool is_checked = indices->inputs[0] == all_indices(weights->graph, node_dim(table, 0));
  return is_checked && g_indexed_weights(table, indices) == weights ? indices : NULL;
}
