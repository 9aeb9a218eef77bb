// Decides whether a node can be computed inside the fusion groups that request it, and whether that is profitable.
#include "plan/fuse.h"

enum {
  MAX_DEPTH = 160,
  MAX_GROUP_SIZE = 1500,
  ALWAYS_UNROLLED = 4,
  MAX_UNROLLED = 81, // a strip of 9x9 windows is the largest that fits in a GPU thread's registers
  FEW_UNROLLED = 32,
  FEWEST_COPIED_BYTES = 4096,
  // Recomputing this many element operations costs less than an extra step.
  GPU_SPARE_WORK = 1 << 20,
  CPU_SPARE_WORK = 1 << 14,
};

static double element_count(const Node *node) { return (double)dim_hint(shape_count(&node->shape)); }

// One bit for each of the group's axes on which the requested element does not depend.
static unsigned unused_axes(const ElementRequest *request) {
  unsigned unused = 0;
  for (int i = 0; i < request->group->axis_count; i++) {
    bool is_used = false;
    for (int axis = 0; axis < request->at.rank; axis++)
      is_used |= dim_uses(request->at.dims[axis], request->group->axes[i].variable);
    if (!is_used) unused |= 1U << i;
  }
  return unused;
}

static Dim extent_of(const FusionGroup *group, unsigned axes) {
  Dim extent = dim_const(1);
  for (int i = 0; i < group->axis_count; i++)
    if (axes >> i & 1U) extent = dim_mul(extent, group->axes[i].extent);
  return extent;
}

// How many times the groups would compute an element of the node, in all.
static double requested_work(const NodeState *state) {
  double work = 0;
  for (int i = 0; i < state->requests.count; i++) {
    const ElementRequest *request = state->requests.items[i];
    unsigned row = request->group->row_axes;
    bool is_once_per_row = row && !request->is_irregular && (unused_axes(request) & row) == row;
    work += (double)dim_hint(extent_of(request->group, is_once_per_row ? ~row : ~0U));
  }
  return work;
}

static bool is_cheap_to_repeat(const Planner *planner, const NodeState *state, double cost) {
  double spare = planner->plan->target.is_cpu ? CPU_SPARE_WORK : GPU_SPARE_WORK;
  if (!state->requests.items[0]->group->destination) spare = 0;
  double requested = requested_work(state);
  return (requested - element_count(state->node)) * cost <= spare || recomputing_is_cheaper(planner, state, requested);
}

// Whether the axes in `row` can become the group's row axes, which it may have already.
static bool can_hold_row(const Planner *planner, const NodeState *state, const ElementRequest *request, unsigned row) {
  const FusionGroup *group = request->group;
  if (state->requests.count > 1 || request->is_irregular || group->anchor || !group->destination || group->avoids_rows)
    return false;
  // The CPU and a scatter that combines apply updates in order, which a row's loop would change.
  bool is_ordered = planner->plan->target.is_cpu || group->root->indexed.combine != MAP_NONE;
  if (group->root->prim == PRIM_SCATTER && group->computes_root && (is_ordered || !row)) return false;
  return (!group->row_axes || group->row_axes == row) &&
         dim_hint(extent_of(group, ~row)) <= dim_hint(shape_count(&state->node->shape));
}

static bool reduces_fastest_axis(const Planner *planner, const Node *reduce) {
  const NodeState *input = state_of(planner, reduce->inputs[0]);
  for (int i = reduce->shape.rank - 1; i >= 0; i--) {
    int axis = input->layout.axes[i];
    if (!dim_is(input->node->shape.dims[axis], 1)) return reduce->reduce.axes >> axis & 1U;
  }
  return true;
}

// Whether neighbouring results read neighbouring elements, or every second one, as in a pool over planes.
static bool slides_along_memory(const Planner *planner, const Node *reduce) {
  const Node *taps = node_is_map(reduce->inputs[0], MAP_MUL) ? reduce->inputs[0]->inputs[0] : reduce->inputs[0];
  for (int axis = 0; taps->prim == PRIM_VIEW && !is_one_to_one(taps) && axis < reduce->shape.rank; axis++) {
    int64_t stride = state_of(planner, taps)->strides[axis];
    if (!(reduce->reduce.axes >> axis & 1U) && (stride == 1 || stride == 2)) return true;
  }
  return false;
}

static bool has_linear_coordinates(const Shape *at) {
  for (int axis = 0; axis < at->rank; axis++) {
    const DimSum *sum = at->dims[axis].sum;
    for (int i = 0; sum && i < sum->count; i++) {
      const DimProduct *product = sum->terms[i].product;
      for (int j = 0; product->has_index && j < product->count; j++)
        if (sum->terms[i].factor < 0 || (product->atoms[j]->has_index && product->atoms[j]->kind != ATOM_INDEX))
          return false;
    }
  }
  return true;
}

// Whether the view's windows extend along `tap_axis` in a direction in which they also slide.
static bool slides_along(const Node *view, unsigned tap_axes, int tap_axis) {
  for (int from = 0; from < view->view.at.rank; from++) {
    Dim at = view->view.at.dims[from];
    for (int axis = 0; axis < view->shape.rank && dim_uses(at, graph_axis(view->graph, tap_axis)); axis++)
      if (!(tap_axes >> axis & 1U) && dim_uses(at, graph_axis(view->graph, axis))) return true;
  }
  return false;
}

// Whether the CPU's kernel for pools can do the node, and beats its unrolled taps.
static bool is_cpu_pool(const Planner *planner, const Node *reduce) {
  enum { FEW_TAPS = 9, MOST_TAPS = 128, SHORT_RUN = 20, LONG_RUN = 40, LONG_STEP = 16 };
  if (!planner->plan->target.is_cpu || !planner->fuses || reduce->prim != PRIM_REDUCE) return false;
  const Node *view = reduce->inputs[0];
  unsigned axes = reduce->reduce.axes;
  if (reduce->type != DT_F32 || view->prim != PRIM_VIEW || is_one_to_one(view) ||
      (reduce->reduce.op != MAP_ADD && reduce->reduce.op != MAP_MAX) || !has_linear_coordinates(&view->view.at))
    return false;
  if (view->input_count > 1 && (view->inputs[1]->prim != PRIM_LITERAL ||
                                view->inputs[1]->literal.real != map_op_identity(reduce->reduce.op, DT_F32).real))
    return false;
  const NodeState *windows = state_of(planner, view);
  int64_t taps = 1, nearest_taps = 1, run = 0, step = 0;
  for (int i = 0; i < view->shape.rank; i++) {
    int axis = windows->layout.axes[i];
    Dim size = node_dim(view, axis);
    if (dim_is(size, 1)) continue;
    if (!(axes >> axis & 1U)) {
      run = dim_hint(size), step = windows->strides[axis];
      continue;
    }
    if (!dim_is_const(size) || size.constant > MOST_TAPS || taps > MOST_TAPS) return false;
    taps *= nearest_taps = size.constant;
    if (!slides_along(view, axes, axis)) nearest_taps = 0;
  }
  if (!nearest_taps) return false;
  if (taps > nearest_taps) return taps > FEW_TAPS || step > 2 || run < (taps > ALWAYS_UNROLLED ? LONG_RUN : SHORT_RUN);
  // A window along one axis gains only from the padded lines, and from the loop over its taps.
  bool has_gaps = run < SHORT_RUN && (view->input_count > 1 || step > 1);
  return step <= LONG_STEP && (taps > FEW_TAPS || step > ALWAYS_UNROLLED || has_gaps);
}

bool group_is_pool(const Planner *planner, const FusionGroup *group) {
  return group->computes_root && is_cpu_pool(planner, group->root);
}

// Whether a group wants each result of the reduction as often as it has terms.
static bool is_spread_over_terms(const Planner *planner, const Node *reduce, Dim count) {
  const NodeState *state = state_of(planner, reduce);
  for (int i = 0; i < state->requests.count; i++) {
    const ElementRequest *request = state->requests.items[i];
    if (dim_same(extent_of(request->group, unused_axes(request)), count)) return true;
  }
  return false;
}

bool is_small_window(const Planner *planner, const Node *reduce) {
  Shape window = reduce_window(reduce);
  Dim count = shape_count(&window);
  if (!dim_is_const(count) || count.constant > MAX_UNROLLED || is_cpu_pool(planner, reduce)) return false;
  if (planner->plan->target.is_cpu && slides_along_memory(planner, reduce)) return true;
  // A norm or a softmax stays one step as a row, and does not gather each term anew. Several terms that each fill
  // vectors are quicker unrolled.
  bool has_wide_terms =
      count.constant > ALWAYS_UNROLLED && count.constant <= FEW_UNROLLED / 2 && !reduces_fastest_axis(planner, reduce);
  if (planner->plan->target.is_cpu && !has_wide_terms && is_spread_over_terms(planner, reduce, count)) return false;
  // With few outputs, a GPU must also parallelise over the window.
  bool is_wide = planner->plan->target.is_cpu || count.constant <= FEW_UNROLLED || element_count(reduce) >= 1 << 15;
  return count.constant <= ALWAYS_UNROLLED || (is_wide && !reduces_fastest_axis(planner, reduce));
}

void add_row_axes(Planner *planner, FusionGroup *group, const Node *reduce) {
  const NodeState *input = state_of(planner, reduce->inputs[0]);
  int added[MAX_RANK] = {0}, count = 0;
  for (int axis = 0; axis < reduce->shape.rank; axis++) {
    if (!(reduce->reduce.axes >> axis & 1U)) continue;
    added[axis] = group->axis_count;
    group->row_axes |= 1U << group->axis_count;
    group->root_axis[group->axis_count] = -1;
    group->axes[group->axis_count++] = axis_new(planner, node_dim(input->node, axis));
  }
  for (int i = 0; i < reduce->shape.rank; i++)
    if (reduce->reduce.axes >> input->layout.axes[i] & 1U) group->added_order[count++] = added[input->layout.axes[i]];
  group->row_is_strided = !reduces_fastest_axis(planner, reduce);
}

static bool fuse_reduce(Planner *planner, NodeState *state) {
  const ElementRequest *request = state->requests.items[0];
  Shape window = reduce_window(state->node);
  if (is_cpu_pool(planner, state->node)) return false;
  if (state->is_unrolled) {
    int64_t count = shape_count(&window).constant;
    // A row stays in registers, where there is no room for the windows of all its elements.
    // On the CPU, a window that slides along memory is quickest over long runs of it.
    bool avoids_rows = !planner->plan->target.is_cpu || slides_along_memory(planner, state->node);
    if (request->group->row_axes && count > ALWAYS_UNROLLED && avoids_rows) return false;
    bool fuses = state->requests.count * count <= MAX_REQUESTS && is_cheap_to_repeat(planner, state, (double)count);
    request->group->avoids_rows |= fuses && count > ALWAYS_UNROLLED && !planner->plan->target.is_cpu;
    return fuses;
  }
  unsigned row = unused_axes(request);
  if (!can_hold_row(planner, state, request, row)) return false;
  if (!row)
    add_row_axes(planner, request->group, state->node);
  else if (dim_same(extent_of(request->group, row), shape_count(&window)))
    request->group->row_axes = row;
  else
    return false;
  return true;
}

// Reserves the group for the GEMM that the node is, or whose epilogue it belongs to.
static bool fuse_into_epilogue(const NodeState *state) {
  const ElementRequest *request = state->requests.items[0];
  FusionGroup *group = request->group;
  if (state->requests.count > 1 || !request->is_direct || group->row_axes || !group->destination) return false;
  if (group->anchor && group->anchor != state->anchor) return false;
  group->anchor = state->anchor;
  return true;
}

// Attention has too few warps to hide the latency of gathers in its bias, so a pass of its own stores that bias, while
// it is still in the type of the gathered values.
static bool is_gathered_bias(const Planner *planner, const NodeState *state) {
  if (planner->plan->target.is_cpu || state->requests.items[0]->group->destination) return false;
  return gathered_type(state->node) == state->node->type;
}

static bool fuse_map(const Planner *planner, const NodeState *state) {
  if (state->anchor) return fuse_into_epilogue(state);
  const ElementRequest *request = state->requests.items[0];
  unsigned row = state->follows_reduce ? unused_axes(request) : 0;
  if (row && can_hold_row(planner, state, request, row)) {
    request->group->row_axes = row;
    return true;
  }
  // A reduction that cannot join this group needs a step anyway, and that step may as well finish its result.
  bool needs_own_step = state->follows_reduce && (row || request->group->anchor || state->requests.count > 1);
  return !needs_own_step && is_cheap_to_repeat(planner, state, 1);
}

// Whether it only dequantises an 8-bit tensor, which is cheaper to store and read than the result.
static bool dequantizes(const Node *node) {
  for (int i = 0; i < 2 && (node_is_map(node, MAP_MUL) || node_is_map(node, MAP_SUB)); i++) {
    if (node->inputs[1]->prim != PRIM_LITERAL) return false;
    node = node->inputs[0];
  }
  if (!node_is_map(node, MAP_CAST) || !dtype_is_float(node->type)) return false;
  return dtype_is_byte(node->inputs[0]->type) || dtype_is_float8(node->inputs[0]->type);
}

static bool makes_index_too_complex(const Node *node, const Shape *at) {
  if (node->prim != PRIM_VIEW) return false;
  Shape source_at = view_source_at(node, at);
  return shape_is_too_complex(&source_at);
}

static bool is_gemm_or_literal(const Node *node) {
  while (node_is_view(node, VIEW_RESHAPE)) node = node->inputs[0];
  return is_gemm_like(node) || node->prim == PRIM_LITERAL;
}

bool concatenates_gemms(const Node *concat) {
  for (int i = 0; i < concat->input_count; i++) {
    const Node *part = concat->inputs[i];
    bool is_nested = part->prim == PRIM_CONCAT && part->concat_axis > concat->concat_axis;
    if (is_nested ? !concatenates_gemms(part) : !is_gemm_or_literal(part)) return false;
  }
  return true;
}

// Whether gathers take whole rows from a transposed table so often that a copy with adjacent elements pays.
static bool is_worth_transposing(const NodeState *state) {
  enum { SHORTEST_ROW = 16, FEWEST_READS = 3 };
  const Node *node = state->node;
  int last = node->shape.rank - 1;
  if (!state->is_gathered || !node_is_view(node, VIEW_TRANSPOSE) || state->strides[last] <= 1) return false;
  const ElementRequest *request = state->requests.items[0];
  bool takes_rows = false;
  for (int i = 0; i < request->group->axis_count; i++)
    takes_rows |= dim_same(request->at.dims[last], request->group->axes[i].variable);
  return takes_rows && dim_hint(node_dim(node, last)) >= SHORTEST_ROW &&
         requested_work(state) >= FEWEST_READS * element_count(node);
}

static bool comes_from_input(const Node *index, int depth) {
  bool is_traced = depth && (index->prim == PRIM_MAP || index->prim == PRIM_VIEW) && !dtype_is_float(index->type);
  for (int i = 0; is_traced && i < index->input_count; i++)
    if (index->inputs[i]->type != DT_BOOL && comes_from_input(index->inputs[i], depth - 1)) return true;
  return index->prim == PRIM_INPUT;
}

// Whether the gather takes the caller's indices, and another one picks among its elements. Fused, it would check only
// the indices that data happens to pick.
static bool could_hide_bad_index(const NodeState *state) {
  enum { LONGEST_CHAIN = 6 };
  const Node *gather = state->node;
  bool is_picked = false, may_be_bad = false;
  for (int i = 0; i < state->requests.count; i++)
    for (const ElementRequest *at = state->requests.items[i]; at->parent; at = at->parent)
      is_picked |= at->parent->node->prim == PRIM_GATHER && at->parent->node->inputs[0] == at->node;
  for (int axis = 0; is_picked && axis < gather->indexed.at.rank; axis++) {
    const Node *index = gather->inputs[gather->indexed.operand[axis]];
    may_be_bad |= gather->indexed.operand[axis] && comes_from_input(index, LONGEST_CHAIN) &&
                  !index_is_within(index, node_dim(gather->inputs[0], axis));
  }
  return may_be_bad;
}

// A pool reads stored elements, at most through views that keep its indices linear.
static bool would_spoil_pool(const Planner *planner, const ElementRequest *request, const Node *node) {
  const FusionGroup *group = request->group;
  if (!group_is_pool(planner, group) || node == group->root->inputs[0]) return false;
  if (node->prim != PRIM_VIEW || node->input_count > 1) return true;
  Shape source_at = view_source_at(node, &request->at);
  return !has_linear_coordinates(&source_at);
}

// A crop that several groups read is stored by its GEMM, so that maps on it can join that step too. It would be a
// second copy if another GEMM reads the uncropped result in place.
static bool can_store_crop(const Planner *planner, const NodeState *state) {
  if (!state->is_crop || !state->anchor) return false;
  const Node *node = state->node;
  while (node->prim == PRIM_VIEW && !state_of(planner, node)->is_pinned) node = node->inputs[0];
  return !state_of(planner, node)->is_pinned;
}

bool try_to_fuse(Planner *planner, NodeState *state) {
  const Node *node = state->node;
  bool has_one_group = true;
  for (int i = 0; i < state->requests.count; i++) {
    const ElementRequest *request = state->requests.items[i];
    if (request->depth > MAX_DEPTH || makes_index_too_complex(node, &request->at)) return false;
    if (would_spoil_pool(planner, request, node)) return false;
    if (node->prim != PRIM_VIEW && request->group->size > MAX_GROUP_SIZE) return false;
    has_one_group &= request->group == state->requests.items[0]->group;
  }
  bool is_cpu = planner->plan->target.is_cpu;
  if (is_cpu && is_worth_transposing(state)) {
    state->layout = axis_order_row_major();
    return false;
  }
  if (node->prim == PRIM_VIEW) return has_one_group || !can_store_crop(planner, state);
  if (!planner->fuses || state->requests.count > MAX_REQUESTS) return false;
  if (state->sourceless_cost >= 0 ||
      (dequantizes(node) && (!is_cpu || requested_work(state) <= 2 * element_count(node))))
    return true;
  if (is_loop_invariant(state)) return false;
  if (!has_one_group) return node->prim == PRIM_MAP && recomputing_is_cheaper(planner, state, requested_work(state));
  if (is_gathered_bias(planner, state)) return false;
  switch (node->prim) {
  case PRIM_MAP: return fuse_map(planner, state);
  case PRIM_GATHER: return !could_hide_bad_index(state) && is_cheap_to_repeat(planner, state, 2);
  case PRIM_CONCAT:
    // Bytes are copied for far less than it takes a CPU to select among their masked loads.
    if (is_cpu && dtype_is_byte(node->type) && element_count(node) >= FEWEST_COPIED_BYTES) return false;
    // Reading interleaved parts takes a masked load of each, whereas GEMMs write into their slices for free.
    if (concatenates_gemms(node) && !dim_as_atom(state->requests.items[0]->at.dims[node->concat_axis])) return false;
    return node->input_count <= MAX_INLINE_PARTS && !concat_has_heavy_parts(planner, node) &&
           state->requests.count * node->input_count <= MAX_REQUESTS;
  case PRIM_REDUCE: return fuse_reduce(planner, state);
  default: return is_gemm_like(node) && fuse_into_epilogue(state);
  }
}
