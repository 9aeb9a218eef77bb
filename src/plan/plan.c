// The phases of planning, and the lifetimes of buffers.
#include "plan/planner.h"

typedef void (*BufferVisitor)(void *context, Buffer *buffer, bool written);

static void visit_body(const Body *body, BufferVisitor visit, void *context) {
  for (int i = 0; i < body->exprs.count; i++)
    if (body->exprs.items[i]->kind == EXPR_LOAD) visit(context, body->exprs.items[i]->buffer, false);
  for (int i = 0; i < body->stores.count; i++) visit(context, body->stores.items[i].buffer, true);
}

void step_visit_buffers(const Step *step, BufferVisitor visit, void *context) {
  if (step->prologue) visit_body(&step->prologue->body, visit, context);
  if (step->kind == STEP_MATMUL || step->kind == STEP_CONV) {
    visit(context, step->kind == STEP_CONV ? step->gemm.image.buffer : step->gemm.a.buffer, false);
    visit(context, step->gemm.b.buffer, false);
    if (step->gemm.b.quant.scales) visit(context, step->gemm.b.quant.scales, false);
    if (step->gemm.b.quant.zero_points) visit(context, step->gemm.b.quant.zero_points, false);
  } else if (step->kind == STEP_ATTENTION) {
    visit(context, step->attention.q.buffer, false);
    visit(context, step->attention.k.buffer, false);
    visit(context, step->attention.v.buffer, false);
    visit_body(&step->attention.bias_body, visit, context);
  } else if (step->kind == STEP_SCAN || step->kind == STEP_SORT) {
    visit(context, step->rowwise.source, false);
    visit(context, step->rowwise.result, true);
  }
  visit_body(&step->body, visit, context);
}

static void count_use(void *uses, Buffer *buffer, bool written) {
  (void)written;
  ((int *)uses)[buffer->id]++;
}

int *count_buffer_uses(const Planner *planner) {
  const Plan *plan = planner->plan;
  int *uses = NEW(planner->arena, int, plan->buffers.count);
  for (int i = 0; i < plan->steps.count; i++) step_visit_buffers(plan->steps.items[i], count_use, uses);
  return uses;
}

bool body_stores_halves(const Body *body) {
  for (int i = 0; i < body->stores.count; i++)
    if (!dtype_is_half(body->stores.items[i].buffer->type)) return false;
  return true;
}

typedef struct StepRange {
  int first, last;
} StepRange;

static void extend_lifetime(void *context, Buffer *buffer, bool written) {
  (void)written;
  const StepRange *running = context;
  buffer->last_step = running->last;
  if (buffer->first_step < 0) buffer->first_step = running->first;
}

static const Place *port_place(Planner *planner, BufferKind kind, int port, const Node *node) {
  Buffer *buffer = buffer_add(planner, kind, node->type, &node->shape);
  buffer->port = port;
  return place_in(planner, buffer, &node->shape, layout_row_major());
}

typedef struct PlanRequest {
  Planner planner;
  NodeList inputs, outputs;
  const AppendableInput *growing;
  int growing_count;
} PlanRequest;

static void place_growing(Planner *planner, NodeState *state, Buffer *buffer, AppendLayout growth) {
  Shape room = state->node->shape;
  room.dims[growth.axis] = dim_const(growth.capacity);
  buffer->count = shape_count(&room);
  Place *place = place_in(planner, buffer, &room, layout_row_major());
  place->is_whole = false;
  state->place = place;
  state->stored_type = buffer->type;
  state->is_growing = true;
}

// An output that starts with the input, along the axis on which that has room, lies where the input does.
static void grow_in_place(PlanRequest *request, const AppendableInput *growing) {
  Planner *planner = &request->planner;
  NodeState *input = state_of(planner, request->inputs.items[growing->port]);
  if (!input) return;
  place_growing(planner, input, input->place->buffer, growing->layout);
  if (growing->output < 0) return;
  const Node *node = request->outputs.items[growing->output];
  if (node->prim != PRIM_CONCAT || node->concat_axis != growing->layout.axis || node->inputs[0] != input->node) return;
  NodeState *output = state_of(planner, node);
  if (output->wanted.count != 1) return;
  Buffer *buffer = output->wanted.items[0]->buffer;
  output->wanted.count = 0;
  place_growing(planner, output, buffer, growing->layout);
  buffer->alias = input->place->buffer;
  planner->plan->sizes_change_each_run = true;
}

static void run_phases(Arena *scratch, void *context) {
  PlanRequest *request = context;
  Planner *planner = &request->planner;
  planner->arena = scratch;
  survey_nodes(planner, request->outputs.items, request->outputs.count);
  for (int port = 0; port < request->inputs.count; port++) {
    const Place *place = port_place(planner, BUFFER_INPUT, port, request->inputs.items[port]);
    NodeState *state = state_of(planner, request->inputs.items[port]);
    if (state) state->place = place;
  }
  for (int port = 0; port < request->outputs.count; port++) {
    const Place *place = port_place(planner, BUFFER_OUTPUT, port, request->outputs.items[port]);
    if (!dim_decide_eq(place->buffer->count, dim_const(0)))
      LIST_PUSH(scratch, &state_of(planner, request->outputs.items[port])->wanted, place);
  }
  for (int i = 0; i < request->growing_count; i++) grow_in_place(request, &request->growing[i]);
  fuse_nodes(planner);
  steps_build(planner);
  if (!planner->fuses || planner->plan->target.is_cpu) return;
  steps_attach_prologues(planner);
  steps_join(planner);
  steps_bundle(planner);
}

static Plan *create(PlanRequest *request, const Target *target, Precision precision) {
  Graph *graph = request->planner.graph;
  Plan *plan = request->planner.plan = NEW(graph->arena, Plan, 1);
  *plan = (Plan){.arena = graph->arena, .dims = graph->dims, .target = *target, .precision = precision};
  with_scratch_arena(run_phases, request);
  StepRange running = {0, -1};
  for (int step = 0; step < plan->steps.count; step++) {
    if (step > running.last) running = (StepRange){step, step + plan->steps.items[step]->bundled_steps};
    step_visit_buffers(plan->steps.items[step], extend_lifetime, &running);
  }
  for (int i = 0; i < plan->buffers.count; i++)
    plan->buffers.items[i]->first_step = MAX(plan->buffers.items[i]->first_step, 0);
  return plan;
}

Plan *plan_create(Graph *graph, const Target *target, Precision precision, bool fuse) {
  PlanRequest request = {{.graph = graph, .fuses = fuse, .folds = true},
                         graph->inputs,
                         graph->outputs,
                         graph->appendable.items,
                         graph->appendable.count};
  return create(&request, target, precision);
}

Plan *plan_create_recipe(Node *recipe, const Target *cpu) {
  PlanRequest request = {.planner = {.graph = recipe->graph, .fuses = true}, .outputs = {&recipe, 1, 1}};
  return create(&request, cpu, PRECISION_FP32);
}
