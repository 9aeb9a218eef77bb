// Packs the weights of each fused recurrent cell for the target, or turns the cell into a loop if it has no kernel.
#include "graph/cell.h"
#include "passes/pass.h"
#include "target/cell_tiling.h"

// Lavapipe ends a shader's loops after this many iterations in all.
enum { SOFTWARE_ITERATIONS = 65535 };

typedef struct CellLegalization {
  const Target *target;
  bool optimize;
} CellLegalization;

static Node *padded(Node *x, int axis, int size) {
  return g_pad(x, axis, dim_const(0), dim_sub(dim_const(size), node_dim(x, axis)), NULL);
}

static Node *packed_weights(const Node *node, CellTiling tiling, bool is_cpu) {
  int64_t directions = node_dim(node, 2).constant, size = node_dim(node, 3).constant;
  int gates = cell_gate_count(node->cell.kind);
  Node *weights = g_reshape(node->inputs[CELL_WEIGHTS], shape_of_ints(4, (int64_t[]){directions, size, gates, size}));
  weights = padded(weights, 3, tiling.groups * tiling.units);
  if (is_cpu) {
    weights = g_reshape(weights, shape_of_ints(5, (int64_t[]){directions, size, gates, tiling.groups, tiling.units}));
    return g_move_axis(weights, 3, 1);
  }
  int64_t sizes[] = {directions, tiling.chunks, tiling.slices, CELL_CHUNK, gates, tiling.groups, tiling.units};
  weights = padded(weights, 1, tiling.chunks * tiling.slices * CELL_CHUNK);
  return g_transpose(g_reshape(weights, shape_of_ints(COUNT_OF(sizes), sizes)), (int[]){0, 5, 1, 4, 6, 2, 3});
}

static Node *legalize_cell(void *context, const Node *old, Node *node) {
  const CellLegalization *limits = context;
  const Target *target = limits->target;
  if (old->prim != PRIM_RECURRENT) return node;
  CellTiling tiling = cell_tiling(target, cell_gate_count(node->cell.kind), node_dim(node, 3).constant);
  if (!limits->optimize || !tiling.groups) return g_decompose(node);
  if (target->is_software && !dim_decide_le(node_dim(node, 0), dim_const(SOFTWARE_ITERATIONS / (tiling.chunks + 2))))
    return g_decompose(node);
  Node *inputs[CELL_INPUTS] = {0};
  for (int i = 0; i < node->input_count; i++) inputs[i] = node->inputs[i];
  inputs[CELL_WEIGHTS] = packed_weights(node, tiling, target->is_cpu);
  return g_recurrent(node->cell, inputs);
}

void legalize_cells(Graph *graph, const Target *target, bool optimize) {
  graph_rewrite(graph, legalize_cell, &(CellLegalization){target, optimize});
}
