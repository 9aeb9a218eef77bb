// Creates a plan: places the inputs and outputs, then runs the phases that planner.h describes.
#include "plan/planner.h"

bool body_stores_halves(const Body *body) {
  for (int i = 0; i < body->stores.count; i++) {
    DType type = body->stores.items[i].buffer->type;
    if (!dtype_is_half(type) && !dtype_is_float8(type) && !body->stores.items[i].block_columns) return false;
  }
  return true;
}

static const Place *port_place(Planner *planner, BufferKind kind, int port, const Node *node) {
  Buffer *buffer = buffer_add(planner, kind, node->type, &node->shape);
  buffer->port = port;
  return place_in(planner, buffer, &node->shape, axis_order_row_major());
}

typedef struct PlanRequest {
  Planner planner;
  NodeList inputs, outputs;
  bool has_aliases;
} PlanRequest;

static void run_phases(Arena *scratch, void *context) {
  PlanRequest *request = context;
  Planner *planner = &request->planner;
  planner->arena = scratch;
  analyze_nodes(planner, request->outputs.items, request->outputs.count);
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
  if (request->has_aliases) aliases_place_caches(planner);
  loops_place_carried(planner);
  fuse_nodes(planner);
  steps_build(planner);
  if (request->has_aliases) aliases_replace_states(planner);
  if (planner->fuses && !planner->plan->target.is_cpu) {
    steps_join_gates(planner);
    steps_attach_prologues(planner);
    steps_join(planner);
    steps_fold_norms(planner);
    steps_attach_attention_prologues(planner);
    steps_bundle(planner);
  }
  plan_find_dependencies(planner->plan, scratch);
  if (planner->fuses && !planner->plan->target.is_cpu) plan_choose_directions(planner->plan, scratch);
  plan_find_lifetimes(planner->plan);
  loops_extend_lifetimes(planner->plan);
  const Target *target = &planner->plan->target;
  if (planner->fuses && !target->is_cpu && !target->is_portable && !request->has_aliases &&
      !plan_has_conditions(planner->plan))
    plan_deal_to_lanes(planner->plan, scratch);
}

static Plan *create(PlanRequest *request, const Target *target, Precision precision, KernelOptions options) {
  Graph *graph = request->planner.graph;
  Plan *plan = request->planner.plan = NEW(graph->arena, Plan, 1);
  *plan = (Plan){
      .arena = graph->arena, .dims = graph->dims, .target = *target, .precision = precision, .kernel_options = options};
  with_scratch_arena(run_phases, request);
  return plan;
}

Plan *plan_create(Graph *graph, const Target *target, Precision precision, bool fuse, KernelOptions options) {
  PlanRequest request = {
      {.graph = graph, .fuses = fuse, .folds = true}, graph->inputs, graph->outputs, graph->appendable.count > 0};
  return create(&request, target, precision, options);
}

Plan *plan_create_recipe(Node *recipe, const Target *cpu) {
  PlanRequest request = {.planner = {.graph = recipe->graph, .fuses = true}, .outputs = {&recipe, 1, 1}};
  return create(&request, cpu, PRECISION_FP32, (KernelOptions){0});
}
