// Prices recomputing a node in each group that requests it against storing it once (rematerialisation).
// Costs are counted in element operations.
#include "plan/fuse.h"

enum { MEMORY_BYTE = 8, CACHED_BYTE = 2, SLOW_OPERATION = 8, MAX_TRACED = 32, SMALL_SOURCE = 4 };
enum { LARGE_BIAS = 1 << 22, MAX_BIAS_OPERATIONS = 8 };
enum { LAUNCH = 1 << 25, MASKED_LOAD = 4, UNTRACED_OPERATIONS = 100 };

// What computing one element takes, from tensors that are stored in any case.
typedef struct ElementCost {
  double operations, bytes;
  int loads, taps; // the latter of resizes
  bool needs_step; // it passes through a node that would get a step of its own, so recomputing saves no launch
  bool is_of_part; // of a concat, whose own concats are not priced in turn
  const Node *seen[MAX_TRACED];
  int seen_count;
} ElementCost;

static int operation_cost(const Node *node) {
  if (node->prim == PRIM_VIEW) return node->view.kind == VIEW_PAD;
  if (node->prim != PRIM_MAP) return node->input_count;
  if (node->op == MAP_CAST && node->exact_type == node->inputs[0]->exact_type) return 0;
  bool is_slow = (node->op >= MAP_SQRT && node->op <= MAP_SIGMOID) || (node->op >= MAP_DIV && node->op <= MAP_POW);
  return is_slow ? SLOW_OPERATION : 1;
}

// Whether neighbouring elements of a gather each have an address and a load of their own.
static bool gathers_elements(const NodeState *state) {
  const Node *node = state->node;
  if (node->prim != PRIM_GATHER || !node->shape.rank) return false;
  for (int i = 1; i < node->input_count; i++)
    if (node_varying_axes(node->inputs[i]) >> state->layout.axes[node->shape.rank - 1] & 1U) return true;
  return false;
}

// The axes along which an index or a scale varies tell its real size, however it is broadcast.
static double distinct_elements(const Node *node) {
  double count = 1;
  unsigned varying = node_varying_axes(node);
  for (int axis = 0; axis < node->shape.rank; axis++)
    if (varying >> axis & 1U) count *= (double)dim_hint(node_dim(node, axis));
  return count;
}

static bool is_clamped_view(const Node *node) {
  for (int axis = 0; node_is_view(node, VIEW_INDEX) && axis < node->view.at.rank; axis++) {
    const DimAtom *atom = dim_as_atom(node->view.at.dims[axis]);
    if (atom && atom->has_index && (atom->kind == ATOM_MIN || atom->kind == ATOM_MAX)) return true;
  }
  return false;
}

static void trace(const Planner *planner, const Node *node, ElementCost *cost) {
  for (int i = 0; i < cost->seen_count; i++)
    if (cost->seen[i] == node) return;
  cost->needs_step |= cost->seen_count == MAX_TRACED;
  if (cost->seen_count == MAX_TRACED ||
      distinct_elements(node) * SMALL_SOURCE < (double)dim_hint(shape_count(&node->shape)))
    return;
  cost->seen[cost->seen_count++] = node;
  const NodeState *state = state_of(planner, node);
  bool is_stored = state->anchor || state->is_pinned || state->is_weight || state->place ||
                   (node->prim == PRIM_CONCAT && !cost->is_of_part && concat_has_heavy_parts(planner, node));
  bool is_pointwise =
      node->prim == PRIM_MAP || node->prim == PRIM_VIEW || node->prim == PRIM_CONCAT || node->prim == PRIM_GATHER;
  if (is_stored || (node->input_count && !is_pointwise)) {
    cost->needs_step |= !is_stored;
    cost->bytes += dtype_size(state->stored_type);
    cost->loads++;
    return;
  }
  cost->operations += gathers_elements(state) && !planner->plan->target.is_cpu ? SLOW_OPERATION : operation_cost(node);
  cost->taps += is_clamped_view(node);
  double before = cost->bytes;
  for (int i = 0; i < node->input_count; i++) trace(planner, node->inputs[i], cost);
  // An element of a concat comes from one of its parts.
  if (node->prim == PRIM_CONCAT) cost->bytes = before + (cost->bytes - before) / node->input_count;
}

bool concat_has_heavy_parts(const Planner *planner, const Node *concat) {
  if (planner->plan->target.is_cpu || concat->is_constant) return false;
  double operations = 0;
  for (int i = 0; i < concat->input_count; i++) {
    ElementCost cost = {.is_of_part = true};
    trace(planner, concat->inputs[i], &cost);
    operations +=
        cost.seen_count == MAX_TRACED ? UNTRACED_OPERATIONS : cost.operations + MASKED_LOAD * (cost.loads + cost.taps);
  }
  double wasted = operations * (concat->input_count - 1) / concat->input_count -
                  2 * MEMORY_BYTE * dtype_size(state_of(planner, concat)->stored_type);
  return wasted * (double)dim_hint(shape_count(&concat->shape)) > (double)LAUNCH * 2;
}

static int requesting_groups(const NodeState *state) {
  int count = 0;
  for (int i = 0; i < state->requests.count; i++) {
    int first = 0;
    while (state->requests.items[first]->group != state->requests.items[i]->group) first++;
    count += first == i;
  }
  return count;
}

bool recomputing_is_cheaper(const Planner *planner, const NodeState *state, double requested) {
  if (state->anchor) return false;
  const Node *node = state->node;
  int own_bytes = dtype_size(state->stored_type), groups = requesting_groups(state);
  // A CPU has no time to spare for operations, so only a group's single pass over the node can pay.
  if (planner->plan->target.is_cpu && requested > groups * (double)dim_hint(shape_count(&node->shape))) return false;
  if (node_is_map(node, MAP_NEG) || (node_is_map(node, MAP_CAST) && !operation_cost(node)))
    return !state->follows_reduce && dtype_size(state_of(planner, node->inputs[0])->stored_type) <= own_bytes;
  // Attention evaluates its bias in the key loop, where an operation costs far more. That pays only for a large bias
  // that is spread out of small tensors, such as a table and a padding mask.
  int by_attention = 0;
  for (int i = 0; i < state->requests.count; i++) by_attention += !state->requests.items[i]->group->destination;
  ElementCost cost = {0};
  trace(planner, node, &cost);
  if (by_attention)
    return by_attention == state->requests.count && !cost.bytes && cost.operations <= MAX_BIAS_OPERATIONS &&
           distinct_elements(node) >= LARGE_BIAS;
  // Multi-output fusion often stores a result that several groups share without a launch or a read of its own.
  if (cost.needs_step || (groups > 1 && (cost.bytes > own_bytes || cost.operations > 1))) return false;
  double count = (double)dim_hint(shape_count(&node->shape)), from_memory = MIN(requested, count * groups);
  double byte_read = from_memory * MEMORY_BYTE + (requested - from_memory) * CACHED_BYTE;
  double stored = count * (cost.operations + (cost.bytes + own_bytes) * MEMORY_BYTE) + own_bytes * byte_read;
  return requested * cost.operations + cost.bytes * byte_read <= stored;
}
