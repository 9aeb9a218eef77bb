// Rewrites of recurrent layers and loops.
#include "graph/cell.h"
#include "passes/pass.h"
#include "target/cell_tiling.h"

// Lavapipe ends a shader's loops after this many iterations in all.
enum { SOFTWARE_ITERATIONS = 65535 };
// A CPU's threads cannot share the steps of a fused GRU that resets first, so a larger one is faster as a loop.
enum { LARGEST_RESET_FIRST = 256 };
enum { LARGEST_PADDED_GRU = 1024 };

typedef struct CellLegalization {
  const Target *target;
  Precision precision;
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
  if (node->cell.is_quantized) {
    int64_t words = ceil_div(size, 4), sizes[] = {directions, words, 4, gates, tiling.groups, tiling.units};
    weights = g_reshape(padded(weights, 1, 4 * (int)words), shape_of_ints(COUNT_OF(sizes), sizes));
    return g_transpose(weights, (int[]){0, 4, 1, 3, 5, 2});
  }
  if (is_cpu) {
    weights = g_reshape(weights, shape_of_ints(5, (int64_t[]){directions, size, gates, tiling.groups, tiling.units}));
    return g_move_axis(weights, 3, 1);
  }
  int64_t sizes[] = {directions, tiling.chunks, tiling.slices, CELL_CHUNK, gates, tiling.groups, tiling.units};
  weights = padded(weights, 1, tiling.chunks * tiling.slices * CELL_CHUNK);
  return g_transpose(g_reshape(weights, shape_of_ints(COUNT_OF(sizes), sizes)), (int[]){0, 5, 1, 4, 6, 2, 3});
}

static Node *with_weights(const Node *node, Node *weights) {
  Node *inputs[CELL_INPUTS] = {0};
  for (int i = 0; i < node->input_count; i++) inputs[i] = node->inputs[i];
  inputs[CELL_WEIGHTS] = weights;
  return g_recurrent(node->cell, inputs);
}

// An epilogue takes columns in fours, so on a GPU a GRU gets a fourth gate of zeros while that costs less than a
// launch.
static Node *as_loop(Node *node, const Target *target) {
  int size = (int)MIN(node_dim(node, 3).constant, LARGEST_PADDED_GRU + 1);
  bool pads = node->cell.kind == CELL_GRU && !target->is_cpu && size <= LARGEST_PADDED_GRU && size % 8 == 0 &&
              node->inputs[CELL_WEIGHTS]->is_constant;
  return g_decompose(pads ? with_weights(node, padded(node->inputs[CELL_WEIGHTS], 2, 4 * size)) : node);
}

// The fused cell multiplies on FMA. With this many multiply-adds for each SM and step, tensor cores repay the two
// launches of a loop, unless the cell is so narrow that the traffic of its state outweighs its products.
static bool prefers_tensor_cores(const CellLegalization *limits, CellSizes sizes) {
  enum { STEP_WORK = 512 << 10, SPLIT_STEP_WORK = 1 << 20, LEAST_UNITS = 96 };
  const Target *target = limits->target;
  bool splits = target_splits_float32(target, limits->precision);
  bool is_direct =
      limits->precision == PRECISION_TF32 ? target->has_bf16 : limits->precision != PRECISION_FP32 && target->mma_k;
  if (target->is_portable || sizes.units < LEAST_UNITS || (!splits && !is_direct)) return false;
  int64_t work = (int64_t)(splits ? SPLIT_STEP_WORK : STEP_WORK) * target->sm_count;
  return !dim_prefer_le(sizes.batch, dim_const(work / sizes.directions / sizes.gates / sizes.units / sizes.units));
}

static Node *legalize_cell(void *context, const Node *old, Node *node) {
  const CellLegalization *limits = context;
  const Target *target = limits->target;
  if (old->prim != PRIM_RECURRENT) return node;
  CellSizes sizes = {cell_gate_count(node->cell.kind), (int)node_dim(node, 2).constant, node_dim(node, 3).constant,
                     node_dim(node, 1)};
  if (!limits->optimize && !node->cell.is_quantized) return g_decompose(node);
  CellTiling tiling = prefers_tensor_cores(limits, sizes) ? (CellTiling){0} : cell_tiling(target, sizes);
  if (!tiling.groups) return as_loop(node, target);
  if (node->cell.kind == CELL_GRU_RESET_FIRST && target->is_cpu && node_dim(node, 3).constant > LARGEST_RESET_FIRST)
    return g_decompose(node);
  if (target->is_software &&
      !dim_decide_le(node_dim(node, 0), dim_const(SOFTWARE_ITERATIONS / (2 * tiling.chunks + 2))))
    return g_decompose(node);
  return with_weights(node, packed_weights(node, tiling, target->is_cpu));
}

// Packs the weights of each fused cell for the target, or turns the cell into a loop if it has no kernel there.
void legalize_cells(Graph *graph, const Target *target, Precision precision, bool optimize) {
  graph_rewrite(graph, legalize_cell, &(CellLegalization){target, precision, optimize});
}

// The axis of its source from which the gather takes one whole slice, or -1.
static int sliced_axis(const Node *gather) {
  const Node *source = gather->inputs[0];
  if (gather->input_count != 2 || node_varying_axes(gather->inputs[1])) return -1;
  int sliced = -1, axis = 0;
  for (int i = 0; i < source->shape.rank; i++) {
    if (gather->indexed.operand[i]) sliced = i;
    if (gather->indexed.operand[i] || dim_is(node_dim(source, i), 1)) continue;
    while (axis < gather->shape.rank && dim_is(node_dim(gather, axis), 1)) axis++;
    if (axis == gather->shape.rank || !dim_same(node_dim(gather, axis), node_dim(source, i)) ||
        !dim_same(gather->indexed.at.dims[i], graph_axis(gather->graph, axis)))
      return -1;
    axis++;
  }
  return dim_same(dim_mul(shape_count(&gather->shape), node_dim(source, sliced)), shape_count(&source->shape)) ? sliced
                                                                                                               : -1;
}

static Node *hoist_matmul(void *context, const Node *old, Node *node) {
  (void)context, (void)old;
  if (node->prim != PRIM_MATMUL || !node->region || node->region->is_conditional || node->shape.rank != 2) return node;
  Node *slice = node->inputs[0], *weights = node->inputs[1];
  while (node_is_view(slice, VIEW_RESHAPE)) slice = slice->inputs[0];
  if (slice->prim != PRIM_GATHER || slice->inputs[0]->region == node->region || weights->region == node->region)
    return node;
  int axis = sliced_axis(slice);
  if (axis < 0) return node;
  Node *sequence = g_move_axis(slice->inputs[0], axis, 0);
  Dim length = node_dim(sequence, 0), rows = node_dim(node, 0);
  // A loop that reads only a few of the slices, as from an embedding table, would not repay it.
  if (!dim_decide_le(length, dim_times(node->region->trips, 2))) return node;
  Node *all = g_batched_matmul(g_reshape(sequence, SHAPE(dim_mul(length, rows), node_dim(weights, 0))), weights);
  Node *position = g_reshape(g_narrow(slice->inputs[1], 0), (Shape){0});
  Shape at = SHAPE(dim_const(0), graph_axis(node->graph, 0), graph_axis(node->graph, 1));
  node->graph->origin = slice->origin; // which a bad index is blamed on
  return g_gather(g_reshape(all, SHAPE(length, rows, node_dim(node, 1))), node->shape, at,
                  (Node *[MAX_RANK]){position});
}

// A loop that multiplies each slice of a sequence by the same weights gets one GEMM of all slices before it.
void hoist_sliced_matmuls(Graph *graph) { graph_rewrite(graph, hoist_matmul, NULL); }
