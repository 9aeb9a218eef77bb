// Dataflow analyses over the graph that fusion depends on: which constants become weights, each node's natural axis
// order, the GEMM whose epilogue it can join, and the facts that decide how narrowly it may be stored.
#include <math.h>

#include "plan/planner.h"

// Constant folding may grow a constant by this factor, or up to this size. A larger result, such as that of unpacking
// quantised weights, is computed where it is used.
enum { FOLD_GROWTH = 2, FOLD_FREE_BYTES = 1 << 22, SOURCELESS_LIMIT = 24, LONGEST_EPILOGUE = 16 };

AxisOrder axis_order_row_major(void) {
  AxisOrder layout;
  for (int axis = 0; axis < MAX_RANK; axis++) layout.axes[axis] = axis;
  return layout;
}

static double byte_count(const Node *node) {
  return (double)dim_hint(shape_count(&node->shape)) * dtype_size(node->type);
}

static void analyze_constant(const Planner *planner, NodeState *state) {
  const Node *node = state->node;
  if (!node->is_constant) return;
  state->source_bytes = node->prim == PRIM_CONSTANT ? byte_count(node) : 0;
  for (int i = 0; i < node->input_count; i++) state->source_bytes += state_of(planner, node->inputs[i])->source_bytes;
  bool is_free = !node->input_count || (node->prim == PRIM_VIEW && node->view.kind != VIEW_TRANSPOSE);
  bool stays_small = byte_count(node) <= MAX(FOLD_GROWTH * state->source_bytes, FOLD_FREE_BYTES);
  state->is_weight = node->prim == PRIM_CONSTANT || (planner->folds && !is_free && stays_small);
}

// A window or a broadcast has more axes than its source.
static bool is_plain_view(const Node *node) {
  return node->prim == PRIM_VIEW && (is_one_to_one(node) || node->shape.rank <= node->inputs[0]->shape.rank);
}

static bool masks_or_scales(const Node *node) {
  if (node->prim != PRIM_MAP) return false;
  if (node->op == MAP_MUL || node->op == MAP_DIV)
    return node->inputs[0]->prim == PRIM_LITERAL || node->inputs[1]->prim == PRIM_LITERAL;
  return node->op == MAP_ADD || node->op == MAP_SUB || node->op == MAP_SELECT || node->op == MAP_CAST;
}

static bool broadcasts_vector(const Node *node) {
  if (!node_is_view(node, VIEW_INDEX)) return false;
  unsigned varying = node_varying_axes(node);
  return !(varying & (varying - 1)) &&
         dim_hint(shape_count(&node->shape)) > dim_hint(shape_count(&node->inputs[0]->shape));
}

// Propagates backwards the facts that decide how narrowly the input may be stored.
static void note_use(NodeState *input, const NodeState *state, int position) {
  const Node *user = state->node;
  bool is_view = user->prim == PRIM_VIEW, is_reduce = user->prim == PRIM_REDUCE;
  input->feeds_softmax |= (is_reduce && user->reduce.op == MAP_MAX) ||
                          (user->prim == PRIM_ATTENTION && position >= ATTENTION_INPUT_BIAS) ||
                          (state->feeds_softmax && (is_plain_view(user) || masks_or_scales(user)));
  input->has_non_sum_use |= is_view ? state->has_non_sum_use : !is_reduce || user->reduce.op != MAP_ADD;
  input->is_gathered |= is_view ? state->is_gathered : user->prim == PRIM_GATHER;
  input->is_broadcast_vector |=
      broadcasts_vector(user) || (is_view && is_one_to_one(user) && state->is_broadcast_vector);
}

// The GEMM behind the views and maps that a transposed convolution or a causal one puts before its crop.
static bool comes_from_matmul_or_conv(const Node *node) {
  for (int length = 0; length < LONGEST_EPILOGUE && is_one_to_one(node); length++) node = node->inputs[0];
  return node->prim == PRIM_MATMUL || node->prim == PRIM_CONV;
}

static bool is_crop(const Planner *planner, const Node *node) {
  if (planner->plan->target.is_cpu || !planner->fuses || !node_is_view(node, VIEW_INDEX)) return false;
  const Node *source = node->inputs[0];
  if (source->shape.rank != node->shape.rank || 2 * byte_count(node) <= byte_count(source)) return false;
  for (int axis = 0; axis < node->shape.rank; axis++) {
    Dim own = dim_is(node_dim(node, axis), 1) ? dim_const(0) : graph_axis(node->graph, axis);
    if (dim_has_index(dim_sub(node->view.at.dims[axis], own))) return false;
  }
  return comes_from_matmul_or_conv(source);
}

static void find_region_ends(const Planner *planner, Node *const *outputs, int output_count) {
  for (int i = 0; i < output_count; i++) {
    state_of(planner, outputs[i])->region_end = outputs[i];
    state_of(planner, outputs[i])->has_non_sum_use = true;
  }
  for (int position = planner->nodes.count - 1; position >= 0; position--) {
    const Node *user = planner->nodes.items[position];
    const Node *region_end = state_of(planner, user)->region_end;
    bool extends_region = is_one_to_one(user) || state_of(planner, user)->is_crop;
    for (int i = 0; i < user->input_count; i++) {
      NodeState *input = state_of(planner, user->inputs[i]);
      input->feeds_suppression |=
          user->prim == PRIM_SUPPRESS || (!is_gemm_like(user) && state_of(planner, user)->feeds_suppression);
      input->feeds_gemm |= is_gemm_like(user) || state_of(planner, user)->feeds_gemm;
      note_use(input, state_of(planner, user), i);
      input->region_end =
          extends_region && (!input->region_end || input->region_end == region_end) ? region_end : input->node;
    }
  }
}

static bool is_long(const Node *node, int axis) { return dim_hint(node->shape.dims[axis]) > 1; }

static void set_dense_strides(NodeState *state) {
  double strides = 1;
  for (int i = state->node->shape.rank - 1; i >= 0; i--) {
    int axis = state->layout.axes[i];
    state->strides[axis] = (int64_t)MIN(strides, 1e15);
    strides *= (double)MAX(dim_hint(state->node->shape.dims[axis]), 1);
  }
}

// Sorts the axes by decreasing stride. An axis without a stride stays behind the axis before it.
static void set_order_from_strides(NodeState *state) {
  int64_t keys[MAX_RANK] = {0};
  for (int axis = 0; axis < state->node->shape.rank; axis++) {
    bool has_stride = state->strides[axis] && is_long(state->node, axis);
    keys[axis] = has_stride ? state->strides[axis] : axis ? keys[axis - 1] : INT64_MAX;
    int slot = axis;
    for (; slot > 0 && keys[state->layout.axes[slot - 1]] < keys[axis]; slot--)
      state->layout.axes[slot] = state->layout.axes[slot - 1];
    state->layout.axes[slot] = axis;
  }
}

static double source_position(const NodeState *view, const NodeState *source, int along, int64_t coordinate) {
  Shape at = {.rank = view->node->shape.rank};
  at.dims[along] = dim_const(coordinate);
  Shape source_at = view_source_at(view->node, &at);
  double position = 0;
  for (int axis = 0; axis < source_at.rank; axis++)
    position += (double)dim_hint(source_at.dims[axis]) * (double)source->strides[axis];
  return position;
}

// An enlarged image takes its first step only after some copies of its first pixel.
static void follow_view(NodeState *view, const NodeState *source) {
  double origin = source_position(view, source, 0, 0);
  unsigned varying = node_is_view(view->node, VIEW_INDEX) ? node_varying_axes(view->node) : 0;
  for (int axis = 0; axis < view->node->shape.rank; axis++) {
    double step = is_long(view->node, axis) ? source_position(view, source, axis, 1) - origin : 0;
    for (int64_t far = 2; varying >> axis & 1U && step == 0 && far < dim_hint(node_dim(view->node, axis)); far *= 2)
      step = source_position(view, source, axis, far) - origin;
    view->strides[axis] = (int64_t)MIN(MAX(step, -step), 1e15);
  }
  set_order_from_strides(view);
}

// An axis of the result keeps the stride of the source's axis that it walks or picks from.
static void follow_gather(NodeState *gather, const NodeState *source) {
  const Node *node = gather->node;
  for (int from = 0; from < source->node->shape.rank; from++) {
    int operand = node->indexed.operand[from];
    for (int axis = 0; axis < node->shape.rank; axis++) {
      bool is_walked = operand ? node_varying_axes(node->inputs[operand]) >> axis & 1U
                               : dim_uses(node->indexed.at.dims[from], graph_axis(node->graph, axis));
      if (is_walked && source->strides[from] && (!gather->strides[axis] || !operand))
        gather->strides[axis] = source->strides[from];
    }
  }
  set_order_from_strides(gather);
}

// A node takes the axis order of the input with the highest priority: the one that spans most axes, and among equals
// one that is not row-major, since something chose its order deliberately. On the CPU a GEMM's order counts for more
// than that, or a transposed input would pass its order down a whole residual stream.
static int layout_priority(const Planner *planner, const NodeState *input) {
  int score = 0;
  bool is_permuted = false;
  for (int axis = 0; axis < input->node->shape.rank; axis++) {
    score += input->strides[axis] && is_long(input->node, axis) ? 4 : 0;
    is_permuted |= input->layout.axes[axis] != axis;
  }
  bool is_result = planner->plan->target.is_cpu && input->anchor;
  return 2 * (score + (input->node->is_constant ? 0 : 2)) + (is_result ? 2 : is_permuted);
}

// Whether it is a concat of a few channels each, which would fill no vector if they were adjacent in memory.
static bool interleaves_thin_parts(const NodeState *state) {
  const Node *node = state->node;
  if (node->prim != PRIM_CONCAT || state->layout.axes[node->shape.rank - 1] != node->concat_axis) return false;
  int64_t whole = VECTOR_BYTES / dtype_size(node->type);
  for (int i = 0; i < node->input_count; i++)
    if (dim_hint(node_dim(node->inputs[i], node->concat_axis)) >= whole) return false;
  return dim_hint(node_dim(node, node->concat_axis)) > whole;
}

// Whether a gather on the CPU takes runs of adjacent channels from an image that lies channels-last.
static bool picks_pixels(const Planner *planner, const Node *gather) {
  enum { FEWEST_CHANNELS = 8 };
  const NodeState *image = state_of(planner, gather->inputs[0]);
  return planner->plan->target.is_cpu && gather->shape.rank > 2 && image->node->shape.rank == gather->shape.rank &&
         image->strides[1] == 1 && !gather->indexed.operand[1] && dim_hint(node_dim(image->node, 1)) >= FEWEST_CHANNELS;
}

static void choose_layout(const Planner *planner, NodeState *state) {
  const Node *node = state->node;
  state->layout = axis_order_row_major();
  if (node->prim == PRIM_LITERAL || node->prim == PRIM_IOTA) return;
  if (node->prim == PRIM_VIEW && !state->is_weight) {
    follow_view(state, state_of(planner, node->inputs[0]));
    return;
  }
  if (!state->is_weight && (node->prim == PRIM_MAP || node->prim == PRIM_CONCAT || node->prim == PRIM_REDUCE)) {
    const NodeState *leader = state_of(planner, node->inputs[0]);
    for (int i = 1; i < node->input_count; i++) {
      const NodeState *input = state_of(planner, node->inputs[i]);
      if (layout_priority(planner, input) > layout_priority(planner, leader)) leader = input;
    }
    state->layout = leader->layout;
  }
  if (!planner->plan->target.is_cpu && interleaves_thin_parts(state)) state->layout = axis_order_row_major();
  // Resizing and sampling keep an image channels-last between convolutions.
  if (node->prim == PRIM_GATHER && !state->is_weight &&
      ((state->feeds_gemm && state_of(planner, node->inputs[0])->follows_gemm) || picks_pixels(planner, node)))
    follow_gather(state, state_of(planner, node->inputs[0]));
  // [B, S, H, E], because the output projection nearly always merges the heads again.
  if (node->prim == PRIM_ATTENTION && !state->is_weight) state->layout = (AxisOrder){{0, 2, 1, 3}};
  set_dense_strides(state);
}

// These reductions produce activations, which may be stored narrowly, and not statistics.
static bool is_depthwise_or_max_pool(const Node *reduce) {
  const Node *taps = reduce->inputs[0];
  bool is_weighted = reduce->reduce.op == MAP_ADD && node_is_map(taps, MAP_MUL) && taps->inputs[1]->is_constant;
  if (is_weighted) taps = taps->inputs[0];
  bool are_windows = (node_is_view(taps, VIEW_PAD) || node_is_view(taps, VIEW_INDEX)) &&
                     taps->shape.rank > taps->inputs[0]->shape.rank;
  return (is_weighted || reduce->reduce.op == MAP_MAX) && are_windows;
}

// Whether a large value in that input stays large in the node.
static bool passes_magnitude(const Node *node, int input) {
  if (node->prim != PRIM_MAP) return !is_gemm_like(node);
  // The literal is a bound, which Clip sets to the type's limit by default.
  if (node->op == MAP_MIN || node->op == MAP_MAX) return node->inputs[input]->prim != PRIM_LITERAL;
  return node->op == MAP_DIV ? input == 0 : node->op < MAP_FLOOR || node->op >= MAP_ADD;
}

static bool exceeds_half(const Planner *planner, const Node *node) {
  enum { LARGEST_HALF = 65504 };
  if (!dtype_is_float(node->type)) return false;
  if (node->prim == PRIM_LITERAL) return isfinite(node->literal.real) && fabs(node->literal.real) > LARGEST_HALF;
  for (int i = 0; i < node->input_count; i++)
    if (state_of(planner, node->inputs[i])->exceeds_half && passes_magnitude(node, i)) return true;
  return false;
}

// Whether it is a view that repeats each element along its last axis.
static bool spreads_rows(const Node *node) {
  return node_is_view(node, VIEW_INDEX) && node->shape.rank && is_long(node, node->shape.rank - 1) &&
         node_varying_axes(node) == (node_varying_axes(node->inputs[0]) & ~(1U << (node->shape.rank - 1)));
}

static void trace_sources(const Planner *planner, NodeState *state) {
  Node *node = state->node;
  bool is_pointwise = node->prim == PRIM_MAP || node->prim == PRIM_VIEW;
  state->sourceless_cost = is_pointwise || node->prim == PRIM_LITERAL || node->prim == PRIM_IOTA ? 1 : -1;
  if (state->is_weight) {
    state->sourceless_cost = -1;
    return;
  }
  state->anchor = is_gemm_like(node) ? node : NULL;
  state->follows_gemm = is_gemm_like(node);
  state->follows_reduce = node->prim == PRIM_REDUCE;
  state->is_statistic = state->follows_reduce && !is_depthwise_or_max_pool(node);
  for (int i = 0; i < node->input_count; i++) {
    const NodeState *input = state_of(planner, node->inputs[i]);
    state->follows_gemm |= input->follows_gemm;
    state->follows_reduce |= is_one_to_one(node) && input->follows_reduce;
    state->is_statistic |= is_one_to_one(node) && input->is_statistic;
    state->follows_row_norm |=
        is_one_to_one(node) ? input->follows_row_norm : input->is_statistic && spreads_rows(node);
    if (input->anchor && input->region_end != input->node && (!state->anchor || input->anchor->id > state->anchor->id))
      state->anchor = input->anchor;
    if (state->sourceless_cost >= 0)
      state->sourceless_cost = input->sourceless_cost < 0 ? -1 : state->sourceless_cost + input->sourceless_cost;
  }
  if (state->is_crop && state->anchor && state->anchor->prim == PRIM_ATTENTION) state->anchor = NULL;
  if (state->sourceless_cost > SOURCELESS_LIMIT) state->sourceless_cost = -1;
}

void analyze_nodes(Planner *planner, Node *const *outputs, int output_count) {
  planner->nodes = graph_reachable(planner->arena, outputs, output_count);
  for (int i = 0; i < planner->nodes.count; i++) {
    NodeState *state = NEW(planner->arena, NodeState, 1);
    state->node = planner->nodes.items[i];
    table_put(planner->arena, &planner->states, &state->node->id, sizeof state->node->id, state);
    analyze_constant(planner, state);
    state->is_crop = is_crop(planner, state->node);
  }
  find_region_ends(planner, outputs, output_count);
  for (int i = 0; i < planner->nodes.count; i++) {
    NodeState *state = state_of(planner, planner->nodes.items[i]);
    choose_layout(planner, state);
    trace_sources(planner, state);
    state->exceeds_half = exceeds_half(planner, state->node);
    state->stored_type = natural_stored_type(planner, state);
  }
}
