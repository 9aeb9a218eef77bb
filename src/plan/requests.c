// Propagates a fusion group's request for an element to the inputs of the node that computes it.
#include "plan/fuse.h"

void add_request(Planner *planner, ElementRequest request) {
  NodeState *state = state_of(planner, request.node);
  if (request.node->prim == PRIM_LITERAL || request.node->prim == PRIM_IOTA) return;
  for (int i = MAX(state->requests.count - MAX_REQUESTS, 0); i < state->requests.count; i++) {
    ElementRequest *known = state->requests.items[i];
    if (known->group != request.group || !shape_same(&known->at, &request.at)) continue;
    request.is_irregular &= known->is_irregular; // one regular request proves the coordinates in range
    request.depth = MAX(request.depth, known->depth);
    if (known->is_direct) request.parent = known->parent;
    request.is_direct |= known->is_direct;
    *known = request;
    return;
  }
  LIST_PUSH(planner->arena, &state->requests, arena_copy(planner->arena, &request, sizeof request));
}

void request_input(Planner *planner, const ElementRequest *user, const Node *input, Shape at, InputUse use) {
  add_request(planner,
              (ElementRequest){user->group, at, input, user, user->depth + 1, user->is_direct && use == USE_ONE_TO_ONE,
                               user->is_irregular || use == USE_IRREGULAR});
}

FusionGroup *group_over(Planner *planner, Node *root, const Shape *shape) {
  FusionGroup *group = NEW(planner->arena, FusionGroup, 1);
  group->root = root;
  group->region = root->region;
  for (int axis = 0; axis < shape->rank; axis++) {
    Axis loop = axis_new(planner, shape->dims[axis]);
    shape_push(&group->root_at, axis_at(loop));
    if (dim_is(loop.extent, 1)) continue;
    group->root_axis[group->axis_count] = axis;
    group->axes[group->axis_count++] = loop;
  }
  return group;
}

ElementRequest root_request(FusionGroup *group) {
  return (ElementRequest){group, group->root_at, group->root, NULL, 0, true, false};
}

Shape reduce_window(const Node *reduce) {
  Shape window = {0};
  for (int axis = 0; axis < reduce->shape.rank; axis++)
    if (reduce->reduce.axes >> axis & 1U) shape_push(&window, reduce->inputs[0]->shape.dims[axis]);
  return window;
}

static Shape with_window(const Node *reduce, Shape at, const Shape *window_at) {
  for (int axis = 0, next = 0; axis < at.rank; axis++)
    if (reduce->reduce.axes >> axis & 1U) at.dims[axis] = window_at->dims[next++];
  return at;
}

Shape reduce_window_at(const Node *reduce, const Shape *at, Dim position) {
  Shape window = reduce_window(reduce), window_at = shape_unflatten(&window, position);
  return with_window(reduce, *at, &window_at);
}

// Where the row has the window's sizes in another order, as after a transpose, each axis takes the one of its size.
static void match_axes(Shape *row, Shape *row_at, const Shape *window) {
  Shape sizes = {0}, at = {0};
  unsigned taken = 0;
  for (int i = 0; i < window->rank; i++) {
    if (dim_is(window->dims[i], 1)) continue;
    int own = 0;
    while (own < row->rank && (taken >> own & 1U || !dim_same(row->dims[own], window->dims[i]))) own++;
    if (own == row->rank) return;
    taken |= 1U << own;
    shape_push(&sizes, row->dims[own]);
    shape_push(&at, row_at->dims[own]);
  }
  if (sizes.rank) *row = sizes, *row_at = at;
}

Shape reduce_row_at(const Node *reduce, const Shape *at, const FusionGroup *group) {
  Shape row = {0}, row_at = {0}, window = reduce_window(reduce);
  for (int i = 0; i < group->axis_count; i++) {
    if (!(group->row_axes >> i & 1U)) continue;
    shape_push(&row, group->axes[i].extent);
    shape_push(&row_at, group->axes[i].variable);
  }
  match_axes(&row, &row_at, &window);
  Shape window_at = shape_remap(&row, &row_at, &window);
  return with_window(reduce, *at, &window_at);
}

void request_indexed(Planner *planner, const ElementRequest *request, const Node *node) {
  const Node *source = node->inputs[0];
  Shape at = {.rank = source->shape.rank};
  for (int axis = 0; axis < at.rank; axis++) {
    int operand = node->indexed.operand[axis];
    if (operand) request_input(planner, request, node->inputs[operand], request->at, USE_REINDEXED);
    at.dims[axis] = operand ? axis_new(planner, source->shape.dims[axis]).variable
                            : graph_dim_at(node->graph, node->indexed.at.dims[axis], &request->at);
  }
  if (node->prim == PRIM_GATHER) request_input(planner, request, source, at, USE_IRREGULAR);
}

static void request_reduced(Planner *planner, const ElementRequest *request, const NodeState *state) {
  const Node *node = state->node;
  if (!state->is_unrolled) {
    request_input(planner, request, node->inputs[0], reduce_row_at(node, &request->at, request->group), USE_REINDEXED);
    return;
  }
  Shape window = reduce_window(node);
  for (int64_t i = 0; i < shape_count(&window).constant; i++)
    request_input(planner, request, node->inputs[0], reduce_window_at(node, &request->at, dim_const(i)), USE_REINDEXED);
}

static void request_operands(Planner *planner, const ElementRequest *request, NodeState *state) {
  request->group->anchor = state->node;
  request->group->anchor_request = request;
  operands_choose(planner, state);
  if (state->node->prim != PRIM_ATTENTION) return;
  AttentionInputs inputs = attention_inputs(state->node, state->node->inputs);
  for (int i = ATTENTION_INPUT_BIAS; i < ATTENTION_INPUTS; i++) {
    if (!inputs.at[i]) continue;
    state->input_groups[i] = group_over(planner, inputs.at[i], &inputs.at[i]->shape);
    add_request(planner, root_request(state->input_groups[i]));
  }
}

void request_inputs(Planner *planner, const ElementRequest *request, NodeState *state) {
  const Node *node = state->node;
  Shape at = request->at;
  request->group->size += node->prim != PRIM_VIEW;
  switch (node->prim) {
  case PRIM_MAP:
    for (int i = 0; i < node->input_count; i++) request_input(planner, request, node->inputs[i], at, USE_ONE_TO_ONE);
    break;
  case PRIM_VIEW: {
    InputUse use = is_one_to_one(node) || (state->is_crop && state->anchor) ? USE_ONE_TO_ONE
                   : node->view.kind == VIEW_PAD                            ? USE_IRREGULAR
                                                                            : USE_REINDEXED;
    request_input(planner, request, node->inputs[0], view_source_at(node, &at), use);
    if (node->input_count > 1)
      request_input(planner, request, node->inputs[1], (Shape){.rank = node->inputs[1]->shape.rank}, use);
    break;
  }
  case PRIM_CONCAT:
    for (int i = 0, axis = node->concat_axis; i < node->input_count; i++) {
      request_input(planner, request, node->inputs[i], at, USE_IRREGULAR);
      at.dims[axis] = dim_sub(at.dims[axis], node->inputs[i]->shape.dims[axis]);
    }
    break;
  case PRIM_GATHER: request_indexed(planner, request, node); break;
  case PRIM_REDUCE: request_reduced(planner, request, state); break;
  default: request_operands(planner, request, state);
  }
}
