// Turns each fusion group into a step.
#include "plan/planner.h"

// Maps the coordinates of an accumulator element through the views of the epilogue to those of the group's root.
// It also sets builder->crop.
static Shape root_coordinates(BodyBuilder *builder, Shape at) {
  for (const ElementRequest *request = builder->group->anchor_request; request->parent; request = request->parent) {
    const Node *user = request->parent->node;
    if (user->prim != PRIM_VIEW) continue;
    Shape source_at = at;
    if (user->view.kind == VIEW_RESHAPE) {
      at = shape_remap(&request->node->shape, &source_at, &user->shape);
    } else if (user->view.kind == VIEW_TRANSPOSE) {
      for (int axis = 0; axis < at.rank; axis++) at.dims[axis] = source_at.dims[user->view.order[axis]];
    } else {
      Shape start = view_source_at(user, &(Shape){.rank = at.rank});
      for (int axis = 0; axis < at.rank; axis++) at.dims[axis] = dim_sub(source_at.dims[axis], start.dims[axis]);
      builder->crop = body_inside(builder, &at, &user->shape, builder->crop);
    }
  }
  return at;
}

static Store *add_store(BodyBuilder *builder, Expr *value, const Shape *at) {
  const Place *place = builder->group->destination;
  Body *body = builder->body;
  LIST_PUSH(builder->planner->plan->arena, &body->stores,
            (Store){.buffer = place->buffer, .index = place_index(place, at), .value = value});
  return &body->stores.items[body->stores.count - 1];
}

static const ElementFunction *build_attention_input(const BodyBuilder *outer, const FusionGroup *group) {
  Step *step = outer->step;
  ElementFunction *function = NEW(outer->planner->plan->arena, ElementFunction, 1);
  Body *body = &function->body;
  Shape at = {0};
  for (; body->axis_count < ATTENTION_AXES; body->axis_count++) {
    int axis = body->axis_count;
    body->axes[axis] =
        axis < ATTENTION_AXIS_KEY ? step->body.axes[axis] : axis_new(outer->planner, node_dim(group->root, axis));
    shape_push(&at, axis_at(body->axes[axis]));
  }
  BodyBuilder builder = {.planner = outer->planner, .step = step, .body = body, .group = group};
  function->value = body_pull(&builder, group->root, &at, NULL);
  return function;
}

static void build_gemm_like(BodyBuilder *builder) {
  const FusionGroup *group = builder->group;
  const NodeState *anchor_state = state_of(builder->planner, group->anchor);
  Shape at = root_coordinates(builder, operands_describe(builder->planner, anchor_state, builder->step));
  Store *store = add_store(builder, body_pull(builder, group->root, &at, builder->crop), &at);
  store->mask = builder->crop;
  store->kept_points = shape_count(&group->root->shape);
  for (int i = 0; i < ATTENTION_INPUTS; i++)
    if (anchor_state->input_groups[i])
      builder->step->attention.functions[i] = build_attention_input(builder, anchor_state->input_groups[i]);
}

static void build_rowwise(BodyBuilder *builder) {
  const Node *node = builder->group->root;
  Step *step = builder->step;
  step->kind = node->prim == PRIM_SCAN ? STEP_SCAN : node->prim == PRIM_SORT ? STEP_SORT : STEP_FOREST;
  step->rowwise.source = state_of(builder->planner, node)->dense_inputs[0];
  step->rowwise.result = builder->group->destination->buffer;
  int axis = node->prim == PRIM_SCAN ? node->scan.axis : node->shape.rank - 1;
  step->rowwise.rows = shape_product(&node->shape, 0, axis);
  step->rowwise.length = node_dim(node->inputs[0], axis);
  step->rowwise.count = node_dim(node, axis);
  step->rowwise.lines = shape_product(&node->shape, axis + 1, node->shape.rank);
  if (node->prim == PRIM_SCAN)
    step->rowwise.scan = node->scan;
  else if (node->prim == PRIM_SORT)
    step->rowwise.sort = node->sort;
  else
    step->rowwise.forest = node->forest;
  body_note_origin(builder, node);
}

static void build_recurrent(BodyBuilder *builder) {
  const Node *node = builder->group->root;
  Step *step = builder->step;
  step->kind = STEP_RECURRENT;
  for (int i = 0; i < node->input_count; i++) step->cell.inputs[i] = state_of(builder->planner, node)->dense_inputs[i];
  step->cell.result = builder->group->destination->buffer;
  step->cell.rule = node->cell;
  step->cell.steps = node_dim(node->inputs[CELL_GATES], 0);
  step->cell.batch = node_dim(node, 1);
  step->cell.directions = (int)node_dim(node, 2).constant;
  step->cell.size = (int)node_dim(node, 3).constant;
  body_note_origin(builder, node);
}

static void build_detector(BodyBuilder *builder) {
  const Node *node = builder->group->root;
  Step *step = builder->step;
  step->kind = STEP_DETECTOR;
  step->detector.node = node;
  step->origin = node->origin;
  for (int i = 0; i < node->input_count; i++)
    step->detector.inputs[i] = state_of(builder->planner, node)->dense_inputs[i];
  step->detector.result = builder->group->destination->buffer;
  body_note_origin(builder, node);
}

static void build_scatter(BodyBuilder *builder) {
  const FusionGroup *group = builder->group;
  builder->step->kind = STEP_SCATTER;
  Expr *update = body_pull(builder, group->root->inputs[1], &group->root_at, NULL);
  Shape at = body_indexed_at(builder, group->root, &group->root_at, NULL);
  Store *store = add_store(builder, update, &at);
  store->overwrites = true;
  store->combine = group->root->indexed.combine;
  body_note_origin(builder, group->root);
}

static void build_map(BodyBuilder *builder) {
  const FusionGroup *group = builder->group;
  Store *store = add_store(builder, body_pull(builder, group->root, &group->root_at, NULL), &group->root_at);
  store->once_per_row = group->axis_count && group->root_axis[group->axis_count - 1] < 0;
}

// The row axes may have been reserved for a reduction that ended up in a step of its own.
static void drop_unused_rows(Body *body) {
  bool reduces = false;
  for (int i = 0; i < body->exprs.count; i++) reduces |= body->exprs.items[i]->kind == EXPR_REDUCE;
  if (!reduces) body->row_axes = 0;
}

static void build_step(BodyBuilder *builder) {
  const FusionGroup *group = builder->group;
  Prim prim = group->computes_root ? group->root->prim : PRIM_VIEW;
  if (group->anchor_request) {
    build_gemm_like(builder);
    return;
  }
  if (prim == PRIM_SCAN || prim == PRIM_SORT || prim == PRIM_FOREST) {
    build_rowwise(builder);
  } else if (prim == PRIM_RECURRENT) {
    build_recurrent(builder);
  } else if (is_for_detectors(group->root)) {
    build_detector(builder);
  } else {
    axes_arrange(group, builder->body);
    if (prim == PRIM_SCATTER)
      build_scatter(builder);
    else
      build_map(builder);
    drop_unused_rows(builder->body);
  }
  axes_merge(builder->planner, builder->body);
  if (builder->step->kind == STEP_MAP && !builder->planner->plan->target.is_cpu)
    axes_split(builder->planner, builder->body);
}

void steps_build(Planner *planner) {
  Plan *plan = planner->plan;
  for (int i = planner->groups.count - 1; i >= 0; i--) {
    if (planner->groups.items[i]->root->prim == PRIM_LOOP) {
      loop_close_region(planner, planner->groups.items[i]->root);
      continue;
    }
    Step *step = NEW(plan->arena, Step, 1);
    step->region = planner->groups.items[i]->region;
    BodyBuilder builder = {.planner = planner, .step = step, .body = &step->body, .group = planner->groups.items[i]};
    const NodeState *root = state_of(planner, builder.group->root);
    step->is_between_gemms = root->follows_gemm && root->feeds_gemm;
    step->is_pool = group_is_pool(planner, builder.group);
    build_step(&builder);
    LIST_PUSH(plan->arena, &plan->steps, step);
  }
}
