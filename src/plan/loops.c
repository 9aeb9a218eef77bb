// Plans loops. Each carried value has one buffer, which holds the initial value before the loop and the result
// after it. The body's steps are planned like any others and then gathered into one run of the step list. That ends
// with the steps that overwrite the carried values and advance the counter.
#include "plan/fuse.h"

static int use_count(const Planner *planner, const Node *node) {
  int count = 0;
  for (int i = planner->nodes.count - 1; planner->nodes.items[i] != node; i--) {
    const Node *user = planner->nodes.items[i];
    for (int j = 0; user->prim != PRIM_RESULT && j < user->input_count; j++) count += user->inputs[j] == node;
  }
  return count;
}

// A scatter into a carried value that only it and the loop read, such as a scan output, needs no copy.
static void place_scatters_in_place(const Planner *planner, const Node *loop) {
  for (int i = 1; i < loop->input_count; i += 2) {
    const Node *carried = loop->inputs[i], *next = loop->inputs[i + 1];
    if (next->prim == PRIM_SCATTER && next->inputs[0] == carried && use_count(planner, carried) == 2)
      state_of(planner, next)->place = state_of(planner, carried)->place;
  }
}

void loops_place_carried(Planner *planner) {
  for (int i = 0; i < planner->nodes.count; i++) {
    const Node *node = planner->nodes.items[i];
    NodeState *state = state_of(planner, node);
    if (node->prim == PRIM_LOOP) place_scatters_in_place(planner, node);
    if (node->prim == PRIM_CARRIED) state->place = place_temporary(planner, node->type, &node->shape, state->layout);
    if (node->prim == PRIM_RESULT) state->place = state_of(planner, node->inputs[1])->place;
    if (state->place && (node->region || node->prim == PRIM_RESULT)) state->stored_type = node->type;
  }
}

void loop_require_initial(Planner *planner, const NodeState *carried) {
  Place start = *carried->place;
  start.is_overwritten = true;
  start.region = carried->node->region->outer;
  place_require(planner, carried->node->inputs[0], start);
}

// The constant that each trip adds to an integer, such as the position in one of Keras's loops, or 0.
static int64_t increment_of(const Node *carried, const Node *next) {
  if (!node_is_map(next, MAP_ADD) || dtype_is_float(next->type)) return 0;
  const Node *other = next->inputs[next->inputs[0] == carried];
  return next->inputs[next->inputs[0] != carried] == carried && other->prim == PRIM_LITERAL ? other->literal.integer
                                                                                            : 0;
}

// All next values are stored before any carried value changes, so even one that is another carried value is copied.
void loop_require_next(Planner *planner, Node *loop) {
  LIST_PUSH(planner->arena, &planner->groups, group_over(planner, loop, &loop->shape));
  for (int i = 1; i < loop->input_count; i += 2) {
    NodeState *carried = state_of(planner, loop->inputs[i]), *next = state_of(planner, loop->inputs[i + 1]);
    const Node *node = next->node;
    if (next->place == carried->place || increment_of(carried->node, node)) continue;
    if (node->prim == PRIM_CARRIED) {
      carried->next_place = place_temporary(planner, node->type, &node->shape, carried->layout);
      LIST_PUSH(planner->arena, &next->wanted, carried->next_place);
    } else {
      carried->next_place = place_want(planner, next->node, node->type, carried->layout);
    }
  }
}

bool is_loop_invariant(const NodeState *state) {
  for (int i = 0; i < state->requests.count; i++)
    if (state->requests.items[i]->group->region != state->node->region) return true;
  return false;
}

static Expr *add_expr(Plan *plan, Body *body, Expr expr) {
  expr.id = body->exprs.count;
  LIST_PUSH(plan->arena, &body->exprs, (Expr *)arena_copy(plan->arena, &expr, sizeof expr));
  return body->exprs.items[expr.id];
}

// Appends a step that overwrites the carried value with `source` plus the increment.
static void add_update(Planner *planner, const Node *loop, const Node *carried, const Place *source,
                       int64_t increment) {
  Plan *plan = planner->plan;
  Step *step = NEW(plan->arena, Step, 1);
  Body *body = &step->body;
  step->region = carried->region;
  if (loop->origin) LIST_PUSH(plan->arena, &step->origins, loop->origin);
  Axis axis = body->axes[body->axis_count++] = axis_new(planner, shape_count(&carried->shape));
  Expr load = {.kind = EXPR_LOAD, .type = carried->type, .index = axis.variable, .buffer = source->buffer};
  Expr *value = add_expr(plan, body, load);
  if (increment) {
    Expr *more =
        add_expr(plan, body, (Expr){.kind = EXPR_LITERAL, .type = carried->type, .literal.integer = increment});
    value =
        add_expr(plan, body, (Expr){.kind = EXPR_MAP, .type = carried->type, .op = MAP_ADD, .operands = {value, more}});
  }
  Buffer *buffer = state_of(planner, carried)->place->buffer;
  LIST_PUSH(plan->arena, &body->stores,
            (Store){.buffer = buffer, .index = load.index, .value = value, .overwrites = true});
  LIST_PUSH(plan->arena, &plan->steps, step);
}

// If the step only converts a carried value, as for a GEMM of halves, returns where a trip leaves the next one.
static Buffer *next_of_converted(const Planner *planner, const Node *loop, const Step *step) {
  const Body *body = &step->body;
  if (planner->plan->target.is_cpu || step->kind != STEP_MAP || step->region != loop->inputs[0]->region ||
      body->exprs.count != 1)
    return NULL;
  const Buffer *from = body->exprs.items[0]->buffer, *to = body->stores.items[0].buffer;
  for (int i = 1; i < loop->input_count; i += 2) {
    const NodeState *carried = state_of(planner, loop->inputs[i]);
    if (carried->place->buffer == from && carried->next_place && to->type != from->type)
      return carried->next_place->buffer;
  }
  return NULL;
}

// The conversion runs once before the loop, and then shares a launch with the updates. Returns that second step.
static Step *rotate_conversion(Plan *plan, Step *step, Buffer *next) {
  Step *update = NEW(plan->arena, Step, 1);
  *update = *step;
  update->origins = (Step){0}.origins;
  update->body.exprs = (Body){0}.exprs;
  update->body.stores = (Body){0}.stores;
  Store store = step->body.stores.items[0];
  store.value = add_expr(plan, &update->body, *store.value);
  store.value->buffer = next;
  store.overwrites = true;
  LIST_PUSH(plan->arena, &update->body.stores, store);
  step->region = step->region->outer;
  return update;
}

void loop_close_region(Planner *planner, const Node *loop) {
  Plan *plan = planner->plan;
  const Node *counter = loop->inputs[0];
  LIST(Step *) body = {0}, conversions = {0};
  int kept = 0;
  for (int i = 0; i < plan->steps.count; i++) {
    Step *step = plan->steps.items[i];
    Buffer *next = next_of_converted(planner, loop, step);
    if (next) LIST_PUSH(planner->arena, &conversions, rotate_conversion(plan, step, next));
    if (region_contains(counter->region, step->region))
      LIST_PUSH(planner->arena, &body, step);
    else
      plan->steps.items[kept++] = step;
  }
  for (int i = 0; i < body.count; i++) plan->steps.items[kept++] = body.items[i];
  for (int i = 1; i < loop->input_count; i += 2) {
    const NodeState *carried = state_of(planner, loop->inputs[i]);
    int64_t increment = increment_of(carried->node, loop->inputs[i + 1]);
    if (increment || carried->next_place)
      add_update(planner, loop, carried->node, increment ? carried->place : carried->next_place, increment);
  }
  for (int i = 0; i < conversions.count; i++) LIST_PUSH(plan->arena, &plan->steps, conversions.items[i]);
  add_update(planner, loop, counter, state_of(planner, counter)->place, 1);
  LoopControl control = {counter->region, state_of(planner, counter)->place->buffer, NULL};
  if (counter->region->is_conditional) control.condition = state_of(planner, loop->inputs[1])->place->buffer;
  LIST_PUSH(plan->arena, &plan->loops, control);
}

const LoopControl *plan_loop_control(const Plan *plan, const LoopRegion *region) {
  const LoopControl *control = plan->loops.items;
  while (control->region != region) control++;
  return control;
}

bool plan_has_conditions(const Plan *plan) {
  for (int i = 0; i < plan->loops.count; i++)
    if (plan->loops.items[i].condition) return true;
  return false;
}

static void extend_to_end_of_region(Plan *plan, const LoopRegion *region, int first) {
  int last = first;
  while (last + 1 < plan->steps.count && region_contains(region, plan->steps.items[last + 1]->region)) last++;
  for (int i = first; i <= last; i++) {
    const Step *step = plan->steps.items[i];
    for (int j = 0; j < step->accesses.count; j++) {
      Buffer *buffer = step->accesses.items[j].buffer;
      if (buffer->first_step < first) buffer->last_step = MAX(buffer->last_step, last);
    }
  }
}

void loops_extend_lifetimes(Plan *plan) {
  for (int i = 1; i < plan->steps.count; i++)
    for (const LoopRegion *region = plan->steps.items[i]->region;
         !region_contains(region, plan->steps.items[i - 1]->region); region = region->outer)
      extend_to_end_of_region(plan, region, i);
}
