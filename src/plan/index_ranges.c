// Proves the range of an index from the way it is computed, so that a gather whose index is clamped needs no check.
#include "graph/loop.h"
#include "plan/planner.h"

enum { MAX_DEPTH = 8 };

// Whether no element is below `bound`, or with `is_upper` above it.
static bool is_bounded(const Node *node, Dim bound, bool is_upper, int depth) {
  if (depth == MAX_DEPTH || !dtype_is_signed(node->type)) return false;
  if (node->prim == PRIM_LITERAL || node->prim == PRIM_IOTA) {
    Dim value = node->prim == PRIM_IOTA ? node->iota : dim_const(node->literal.integer);
    if (dim_has_index(value) || dim_low(value) < INT32_MIN || dim_low(value) > INT32_MAX) return false;
    return is_upper ? dim_proves_le(value, bound) : dim_proves_le(bound, value);
  }
  // On a GPU sizes fit in 32 bits, and so does an iota without an index.
  if (node_is_map(node, MAP_CAST)) {
    const Node *source = node->inputs[0];
    bool is_kept =
        dtype_size(node->type) >= dtype_size(source->type) || (node->type == DT_I32 && source->prim == PRIM_IOTA);
    return is_kept && is_bounded(source, bound, is_upper, depth + 1);
  }
  bool clamps = node_is_map(node, is_upper ? MAP_MIN : MAP_MAX);
  if (node_is_map(node, MAP_NEG) || node_is_map(node, MAP_ABS) || node->prim == PRIM_GATHER) return false;
  int inputs = 0, bounded = 0;
  for (int i = 0; i < node->input_count && node->input_count <= 3; i++) {
    if (!node_copies_input(node, i)) continue;
    inputs++;
    bounded += is_bounded(node->inputs[i], bound, is_upper, depth + 1);
  }
  return bounded && (clamps || bounded == inputs);
}

bool index_is_within(const Node *index, Dim size) {
  const LoopRegion *region = loop_of_position(index);
  if (region) return dim_proves_le(region->trips, size);
  return is_bounded(index, dim_const(0), false, 0) && is_bounded(index, dim_plus(size, -1), true, 0);
}
