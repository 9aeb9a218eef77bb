// Creates a plan: places the inputs and outputs, then runs the phases that planner.h describes.
#include "plan/planner.h"

bool body_stores_halves(const Body *body) {
  for (int i = 0; i < body->stores.count; i++)
    if (!dtype_is_half(body->stores.items[i].buffer->type)) return false;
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
  const AppendableInput *appendable;
  int appendable_count;
} PlanRequest;

// Fixes the node's place before fusion: row-major in `buffer`, with the pitch that its capacity implies.
static void place_with_capacity(Planner *planner, NodeState *state, Buffer *buffer, AppendLayout layout) {
  Shape allocated = state->node->shape;
  allocated.dims[layout.axis] = dim_const(layout.capacity);
  state->place = place_pitched(planner, buffer, &allocated);
  state->stored_type = buffer->type;
}

// Makes an output's buffer an alias of an input's, if the output is that input followed by new elements along the axis
// on which it has spare capacity. This is how a KV cache is updated without a copy.
static void try_to_alias(Planner *planner, NodeState *output, const NodeState *input, AppendLayout layout) {
  const Node *node = output->node;
  if (node->prim != PRIM_CONCAT || node->concat_axis != layout.axis || node->inputs[0] != input->node) return;
  if (output->wanted.count != 1) return;
  Buffer *buffer = output->wanted.items[0]->buffer;
  output->wanted.count = 0;
  buffer->alias = input->place->buffer;
  place_with_capacity(planner, output, buffer, layout);
  planner->plan->sizes_change_each_run = true;
}

static void place_appendable(PlanRequest *request, const AppendableInput *appendable) {
  Planner *planner = &request->planner;
  NodeState *input = state_of(planner, request->inputs.items[appendable->port]);
  if (!input) return;
  place_with_capacity(planner, input, input->place->buffer, appendable->layout);
  if (appendable->output >= 0)
    try_to_alias(planner, state_of(planner, request->outputs.items[appendable->output]), input, appendable->layout);
}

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
  for (int i = 0; i < request->appendable_count; i++) place_appendable(request, &request->appendable[i]);
  fuse_nodes(planner);
  steps_build(planner);
  if (planner->fuses && !planner->plan->target.is_cpu) {
    steps_attach_prologues(planner);
    steps_join(planner);
    steps_bundle(planner);
  }
  plan_find_dependencies(planner->plan, scratch);
  plan_find_lifetimes(planner->plan);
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
  PlanRequest request = {{.graph = graph, .fuses = fuse, .folds = true},
                         graph->inputs,
                         graph->outputs,
                         graph->appendable.items,
                         graph->appendable.count};
  return create(&request, target, precision, options);
}

Plan *plan_create_recipe(Node *recipe, const Target *cpu) {
  PlanRequest request = {.planner = {.graph = recipe->graph, .fuses = true}, .outputs = {&recipe, 1, 1}};
  return create(&request, cpu, PRECISION_FP32, (KernelOptions){0});
}
