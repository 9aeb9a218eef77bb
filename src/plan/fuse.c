// Vertical fusion. Walks from the outputs to the inputs and decides for each node whether it is stored in memory or
// recomputed inside the fusion groups that use it.
#include "plan/fuse.h"

static FusionGroup *start_group(Planner *planner, Node *root, const Place *destination) {
  FusionGroup *group = group_over(planner, root, &root->shape);
  group->destination = destination;
  group->region = region_deeper(root->region, destination->region);
  LIST_PUSH(planner->arena, &planner->groups, group);
  return group;
}

// Whether the node is element-wise work on a range of a GEMM's columns, which multi-output fusion moves into that GEMM.
static bool follows_column_range(const Planner *planner, const Node *node) {
  enum { LONGEST_CHAIN = 16 };
  for (int length = 0; length < LONGEST_CHAIN && is_one_to_one(node); length++) node = node->inputs[0];
  if (planner->plan->target.is_cpu || !node_is_view(node, VIEW_INDEX)) return false;
  const Node *source = node->inputs[0], *gemm = node_is_map(source, MAP_ADD) ? source->inputs[0] : source;
  return is_gemm_like(gemm) && source->shape.rank == node->shape.rank &&
         !dim_same(node_dim(node, -1), node_dim(source, -1));
}

// Parts that come from GEMMs, pools or norms are written straight into their slices. Other concats are cheaper as one
// step.
static bool is_built_by_parts(const Planner *planner, const Node *concat) {
  enum { CPU_LEAST_RUN = 16, CPU_LEAST_ELEMENTS = 4096 };
  // A step costs a CPU little, and a masked load of every part much.
  int64_t count = dim_hint(shape_count(&concat->shape)), length = dim_hint(node_dim(concat, concat->concat_axis));
  int64_t run = state_of(planner, concat)->strides[concat->concat_axis] * length;
  if (planner->plan->target.is_cpu && run / concat->input_count >= CPU_LEAST_RUN && count >= CPU_LEAST_ELEMENTS)
    return true;
  int from_gemms = 0;
  for (int i = 0; i < concat->input_count; i++) {
    const NodeState *part = state_of(planner, concat->inputs[i]);
    from_gemms += part->anchor || part->follows_row_norm || (part->follows_reduce && !part->is_statistic) ||
                  follows_column_range(planner, part->node);
  }
  return concat->input_count > MAX_INLINE_PARTS || from_gemms + 1 >= concat->input_count ||
         concatenates_gemms(concat) || concat_has_heavy_parts(planner, concat);
}

// Asks each part of a concat to be stored in its slice of the concat's place.
static void want_parts(Planner *planner, const NodeState *state) {
  const Node *concat = state->node;
  Place slice = *state->place;
  slice.is_dense = false;
  for (int i = 0, axis = concat->concat_axis; i < concat->input_count; i++) {
    place_require(planner, concat->inputs[i], slice);
    slice.offset = dim_add(slice.offset, dim_mul(slice.strides[axis], node_dim(concat->inputs[i], axis)));
  }
}

// The scatter's target is first stored in the scatter's place, and the scatter's step then overwrites part of it.
static void start_scatter(Planner *planner, const NodeState *state) {
  Node *scatter = state->node, *updates = scatter->inputs[1];
  FusionGroup *group = group_over(planner, scatter, &updates->shape);
  group->destination = state->place;
  group->computes_root = true;
  LIST_PUSH(planner->arena, &planner->groups, group);
  ElementRequest root = root_request(group);
  const ElementRequest *request = arena_copy(planner->arena, &root, sizeof root);
  request_input(planner, request, updates, root.at, USE_REINDEXED);
  request_indexed(planner, request, scatter);
  Place target = *state->place;
  target.is_overwritten = true;
  target.region = scatter->region;
  place_require(planner, scatter->inputs[0], target);
}

static void want_dense_inputs(Planner *planner, NodeState *state) {
  const Node *node = state->node;
  state->dense_inputs = NEW(planner->arena, Buffer *, node->input_count);
  for (int i = 0; i < node->input_count; i++) {
    Node *input = node->inputs[i];
    if (node->prim == PRIM_RECURRENT && i == CELL_EXTRAS && !cell_extra_count(node->cell)) continue;
    state->dense_inputs[i] = node->input_count > 1 && input->is_constant
                                 ? weight_buffer(planner, input)
                                 : place_want(planner, input, input->type, axis_order_row_major())->buffer;
  }
}

static void compute_into_place(Planner *planner, NodeState *state) {
  Node *node = state->node;
  if (node->prim == PRIM_CONCAT && is_built_by_parts(planner, node)) {
    want_parts(planner, state);
    return;
  }
  if (node->prim == PRIM_SCATTER) {
    start_scatter(planner, state);
    return;
  }
  FusionGroup *group = start_group(planner, node, state->place);
  group->computes_root = true;
  if (is_unfused(node)) {
    want_dense_inputs(planner, state);
    return;
  }
  group->anchor = state->anchor;
  if (node->prim == PRIM_REDUCE && !state->is_unrolled) add_row_axes(planner, group, node);
  ElementRequest root = root_request(group);
  request_inputs(planner, arena_copy(planner->arena, &root, sizeof root), state);
}

static bool needs_own_buffer(const Node *node) { return is_unfused(node) || node->prim == PRIM_SCATTER; }

// A GEMM can read its operand from a slice of a concat, which saves storing it a second time.
static bool suits_pinned(Planner *planner, const NodeState *state, const Place *place) {
  if (place_matches(place, &state->node->shape, state->stored_type, state->layout)) return true;
  return !needs_own_buffer(state->node) && !place->is_overwritten && place->buffer->type == state->stored_type &&
         operands_accept(planner, state, place);
}

// The wanted place that can also be the node's own, or NULL. Graph outputs come first in the list, so they are
// preferred.
static const Place *adoptable_place(Planner *planner, const NodeState *state) {
  const Node *node = state->node;
  if (state->place || state->is_weight || node->prim == PRIM_VIEW || !node->input_count) return NULL;
  for (int i = 0; i < state->wanted.count; i++) {
    const Place *place = state->wanted.items[i];
    if (state->is_pinned ? suits_pinned(planner, state, place) : !place->is_overwritten) return place;
  }
  return NULL;
}

// On the CPU, the parts of a concat go straight to the one place that wants the concat transposed.
static bool passes_place_on(Planner *planner, const NodeState *state) {
  const Node *view = state->node;
  if (!planner->plan->target.is_cpu || !node_is_view(view, VIEW_TRANSPOSE) || view->is_constant ||
      view->inputs[0]->prim != PRIM_CONCAT || state->wanted.count != 1 || state->requests.count || state->is_pinned ||
      state->wanted.items[0]->is_overwritten || view->region)
    return false;
  const Place *wanted = state->wanted.items[0];
  Place place = *wanted;
  for (int axis = 0; axis < view->shape.rank; axis++) {
    place.strides[view->view.order[axis]] = wanted->strides[axis];
    place.layout.axes[axis] = view->view.order[wanted->layout.axes[axis]];
  }
  place_require(planner, view->inputs[0], place);
  return true;
}

// If the node is read only by attention's bias, along the queries and the keys, returns its axis for the keys. Else -1.
static int bias_key_axis(const Planner *planner, const NodeState *state) {
  if (planner->plan->target.is_cpu || state->is_pinned || state->wanted.count) return -1;
  for (int i = 0; i < state->requests.count; i++)
    if (state->requests.items[i]->group->destination) return -1;
  const ElementRequest *request = state->requests.items[0];
  const Dim *root_at = request->group->root_at.dims;
  int key_axis = -1, query_axis = -1;
  for (int axis = 0; axis < request->at.rank && !dim_is_const(root_at[ATTENTION_AXIS_KEY]); axis++) {
    if (dim_is_const(request->at.dims[axis])) continue;
    if (dim_same(request->at.dims[axis], root_at[ATTENTION_AXIS_KEY])) key_axis = axis;
    if (dim_same(request->at.dims[axis], root_at[ATTENTION_AXIS_QUERY])) query_axis = axis;
  }
  return query_axis < 0 || dim_hint(node_dim(state->node, key_axis < 0 ? 0 : key_axis)) <= BIAS_RANGE_COLUMNS
             ? -1
             : key_axis;
}

// Where a scatter is only the target of another, as in a series of slice assignments, both write to one place.
static const Place *place_of_next_scatter(const NodeState *state) {
  const Node *node = state->node;
  if (node->prim != PRIM_SCATTER || state->place || state->is_weight || state->is_pinned || state->requests.count ||
      state->wanted.count != 1)
    return NULL;
  Place place = *state->wanted.items[0];
  place.is_overwritten = false;
  bool suits = place.region == node->region && place_matches(&place, &node->shape, state->stored_type, state->layout);
  return suits ? state->wanted.items[0] : NULL;
}

// Pixels that are only enlarged into planes, as the scores of a segmentation are, are stored as planes too. Otherwise
// each of the many loads would touch a line of its own.
static AxisOrder temporary_layout(const Planner *planner, const NodeState *state) {
  enum { ENLARGEMENT = 4, FEWEST_CHANNELS = 8 };
  const Shape *shape = &state->node->shape;
  AxisOrder layout = state->layout;
  if (planner->plan->target.is_cpu || state->is_pinned || state->wanted.count || shape->rank < 2) return layout;
  const ElementRequest *request = state->requests.items[0];
  const FusionGroup *group = request->group;
  for (int i = 0; i < state->requests.count; i++)
    if (state->requests.items[i]->group != group) return layout;
  if (!group->destination || group->anchor || group->row_axes || !group->root_at.rank ||
      dim_hint(shape_count(&group->root->shape)) / ENLARGEMENT < dim_hint(shape_count(shape)))
    return layout;
  int last = shape->rank - 1, channels = layout.axes[last];
  Dim along = group->root_at.dims[group->destination->layout.axes[group->root_at.rank - 1]];
  bool is_kept = false; // the channels are an outer axis of the result
  for (int axis = 0; axis < group->root_at.rank; axis++)
    is_kept |= dim_same(request->at.dims[channels], group->root_at.dims[axis]);
  Dim pixel = request->at.dims[layout.axes[last - 1]];
  bool is_resampled =
      request->is_irregular || (dim_as_atom(along) && dim_uses(pixel, along) && !dim_same(pixel, along));
  if (!is_kept || !is_resampled || state->is_statistic || dim_same(request->at.dims[channels], along) ||
      dim_hint(shape->dims[channels]) < FEWEST_CHANNELS)
    return layout;
  for (int i = last; i > 0; i--) layout.axes[i] = layout.axes[i - 1];
  layout.axes[0] = channels;
  return layout;
}

static void decide(Planner *planner, NodeState *state) {
  Node *node = state->node;
  if (node->prim == PRIM_LOOP) loop_require_next(planner, node);
  if (node->prim == PRIM_CARRIED) loop_require_initial(planner, state);
  // Only inputs, aliased outputs and the values that loops carry have a place before they are decided.
  if (state->place && node->prim == PRIM_CONCAT) want_parts(planner, state);
  bool scatters_in_place = state->place && node->prim == PRIM_SCATTER;
  if (!state->requests.count && !state->wanted.count && !state->is_pinned && !scatters_in_place) return;
  if (passes_place_on(planner, state)) return;
  const Place *own = place_of_next_scatter(state);
  state->is_pinned |= needs_own_buffer(node);
  state->is_unrolled = node->prim == PRIM_REDUCE && is_small_window(planner, node);
  if (!own) own = adoptable_place(planner, state);
  for (int i = 0; i < state->wanted.count; i++)
    if (state->wanted.items[i] != own)
      add_request(planner, root_request(start_group(planner, node, state->wanted.items[i])));
  // Groups run in the reverse of this order, so the scatter precedes the copies of its result.
  if (scatters_in_place) start_scatter(planner, state);

  int key_axis = bias_key_axis(planner, state);
  if (state->is_weight)
    state->place = key_axis < 0 ? weight_place(planner, node) : bias_place(planner, state, key_axis);
  if (state->place || !node->input_count) return;
  if (!own && !state->is_pinned && try_to_fuse(planner, state)) {
    for (int i = 0; i < state->requests.count; i++) request_inputs(planner, state->requests.items[i], state);
    return;
  }
  if (!own && key_axis >= 0) own = bias_place(planner, state, key_axis);
  state->place =
      own ? own : place_temporary(planner, state->stored_type, &node->shape, temporary_layout(planner, state));
  compute_into_place(planner, state);
}

void fuse_nodes(Planner *planner) {
  for (int i = planner->nodes.count - 1; i >= 0; i--) decide(planner, state_of(planner, planner->nodes.items[i]));
}
