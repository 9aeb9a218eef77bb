// Lets an output share the memory of the input to which the caller has bound the same tensor. There are two kinds.
//
// A cache is updated in part, by scatters into the input or by appending to it. It is recognised in the graph before
// fusion, and its steps write only what changes, so their cost does not depend on its capacity.
//
// A state, such as that of linear attention, is replaced whole. It is planned as any output is, and afterwards takes
// the input's memory if the input is dead by then. Otherwise a last step copies it there. A cache whose old value has
// other readers goes this way too, and loses the copy that precedes its scatters.
#include "plan/planner.h"

// Fixes the node's place before fusion: row-major in `buffer`, with the pitch that its capacity implies.
static void place_early(Planner *planner, const Node *node, Buffer *buffer, AppendLayout layout) {
  NodeState *state = state_of(planner, node);
  Shape allocated = node->shape;
  if (layout.capacity) allocated.dims[layout.axis] = dim_const(layout.capacity);
  state->place = layout.capacity ? place_pitched(planner, buffer, &allocated)
                                 : place_in(planner, buffer, &allocated, axis_order_row_major());
  state->stored_type = buffer->type;
}

// By node id: how many nodes and graph outputs read it.
static int *count_node_uses(const Planner *planner) {
  int *uses = NEW(planner->arena, int, planner->graph->node_count);
  for (int i = 0; i < planner->nodes.count; i++)
    for (int k = 0; k < planner->nodes.items[i]->input_count; k++) uses[planner->nodes.items[i]->inputs[k]->id]++;
  for (int i = 0; i < planner->graph->outputs.count; i++) uses[planner->graph->outputs.items[i]->id]++;
  return uses;
}

// Whether the output is the input, perhaps extended into its spare capacity, after any number of scatters. Nothing else
// may read what a scatter overwrites. Scatters that combine are left out, so that running twice does no harm.
static bool updates_cache(const Node *output, const Node *input, AppendLayout layout, const int *uses) {
  const Node *node = output;
  for (; node->prim == PRIM_SCATTER; node = node->inputs[0])
    if (node->indexed.combine != MAP_NONE || uses[node->inputs[0]->id] != 1) return false;
  if (node == input) return node != output;
  return layout.capacity && node->prim == PRIM_CONCAT && node->concat_axis == layout.axis && node->inputs[0] == input &&
         (node == output || uses[input->id] == 1);
}

void aliases_place_caches(Planner *planner) {
  const Graph *graph = planner->graph;
  const int *uses = count_node_uses(planner);
  for (int i = 0; i < graph->appendable.count; i++) {
    AppendableInput pair = graph->appendable.items[i];
    const Node *input = graph->inputs.items[pair.port];
    if (!state_of(planner, input)) continue;
    Buffer *base = state_of(planner, input)->place->buffer;
    place_early(planner, input, base, pair.layout);
    if (pair.output < 0) continue;
    NodeState *output = state_of(planner, graph->outputs.items[pair.output]);
    if (output->wanted.count != 1 || !updates_cache(output->node, input, pair.layout, uses)) continue;
    Buffer *buffer = output->wanted.items[0]->buffer;
    output->wanted.count = 0;
    buffer->alias = base;
    for (const Node *node = output->node; node != input; node = node->inputs[0])
      place_early(planner, node, buffer, pair.layout);
    planner->plan->sizes_change_each_run = true;
  }
}

static Buffer *port_buffer(const Plan *plan, BufferKind kind, int port) {
  Buffer *const *buffer = plan->buffers.items;
  while ((*buffer)->kind != kind || (*buffer)->port != port) buffer++;
  return *buffer;
}

static bool step_accesses(const Step *step, const Buffer *buffer, bool writes) {
  for (int i = 0; i < step->accesses.count; i++)
    if (step->accesses.items[i].buffer == buffer && (step->accesses.items[i].mode != ACCESS_READ) == writes)
      return true;
  return false;
}

// Whether each thread of the step reads of `input` only the elements whose successors it stores.
static bool replaces_pointwise(const Step *step, const Buffer *input) {
  const Body *body = &step->body;
  if (step->kind != STEP_MAP || body->row_axes || body->stores.count != 1) return false;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (expr->buffer == input && !dim_same(expr->index, body->stores.items[0].index)) return false;
  }
  return true;
}

// The step that does nothing but copy elements of the input to the same places of the output, or NULL.
static const Step *find_copy(const Plan *plan, const Buffer *input, const Buffer *output) {
  for (int i = 0; i < plan->steps.count; i++) {
    const Step *step = plan->steps.items[i];
    if (!step_accesses(step, output, true)) continue;
    if (step->region || step->body.exprs.count != 1 || !replaces_pointwise(step, input)) return NULL;
    const Expr *value = step->body.stores.items[0].value;
    return value->kind == EXPR_LOAD && value->buffer == input ? step : NULL;
  }
  return NULL;
}

static void remove_step(Plan *plan, const Step *step) {
  int kept = 0;
  for (int i = 0; i < plan->steps.count; i++)
    if (plan->steps.items[i] != step) plan->steps.items[kept++] = plan->steps.items[i];
  plan->steps.count = kept;
}

// `copy` may be NULL, and is taken to be gone.
static bool can_overwrite(const Plan *plan, const Buffer *input, const Buffer *output, const Step *copy) {
  bool is_overwritten = false;
  for (int i = 0; i < plan->steps.count; i++) {
    const Step *step = plan->steps.items[i];
    if (step == copy) continue;
    bool reads = step_accesses(step, input, false), writes = step_accesses(step, output, true);
    if (reads && (is_overwritten || (writes && !replaces_pointwise(step, input)))) return false;
    // A loop's next trip may read the input again.
    if (writes && (step->region || !step->body.stores.count)) return false;
    is_overwritten |= writes;
  }
  return true;
}

// A step that also reads the old state does so through the output, so that a kernel never has two names for one memory.
static void overwrite_in_place(const Plan *plan, const Buffer *input, Buffer *output) {
  for (int i = 0; i < plan->steps.count; i++) {
    const Body *body = &plan->steps.items[i]->body;
    if (!step_accesses(plan->steps.items[i], output, true)) continue;
    for (int k = 0; k < body->stores.count; k++) body->stores.items[k].overwrites = true;
    for (int k = 0; k < body->exprs.count; k++)
      if (body->exprs.items[k]->buffer == input) body->exprs.items[k]->buffer = output;
  }
}

// Turns the output's buffer into a temporary, and returns a new one into which a last step copies that.
static Buffer *copy_at_end(Planner *planner, Buffer *temporary) {
  Arena *arena = planner->plan->arena;
  Buffer *output = buffer_add(planner, BUFFER_OUTPUT, temporary->type, &temporary->shape);
  output->port = temporary->port;
  temporary->kind = BUFFER_TEMPORARY;
  Step *step = NEW(arena, Step, 1);
  Axis axis = step->body.axes[step->body.axis_count++] = axis_new(planner, output->count);
  Expr *load = NEW(arena, Expr, 1);
  *load = (Expr){.kind = EXPR_LOAD, .type = output->type, .index = axis_at(axis), .buffer = temporary};
  LIST_PUSH(arena, &step->body.exprs, load);
  LIST_PUSH(arena, &step->body.stores,
            (Store){.buffer = output, .index = load->index, .value = load, .overwrites = true});
  LIST_PUSH(arena, &planner->plan->steps, step);
  return output;
}

static bool have_same_shape(const Buffer *a, const Buffer *b) {
  bool is_same = a->type == b->type && a->shape.rank == b->shape.rank;
  for (int axis = 0; is_same && axis < a->shape.rank; axis++)
    is_same = dim_decide_eq(a->shape.dims[axis], b->shape.dims[axis]);
  return is_same;
}

void aliases_replace_states(Planner *planner) {
  Plan *plan = planner->plan;
  plan_find_dependencies(plan, planner->arena);
  for (int i = 0; i < planner->graph->appendable.count; i++) {
    AppendableInput pair = planner->graph->appendable.items[i];
    if (pair.output < 0 || pair.layout.capacity) continue;
    Buffer *input = port_buffer(plan, BUFFER_INPUT, pair.port), *output = port_buffer(plan, BUFFER_OUTPUT, pair.output);
    if (output->alias || !have_same_shape(input, output)) continue;
    const Step *copy = find_copy(plan, input, output);
    if (can_overwrite(plan, input, output, copy)) {
      remove_step(plan, copy);
      overwrite_in_place(plan, input, output);
    } else {
      output = copy_at_end(planner, output);
    }
    output->alias = input;
    plan->advances_state = true;
  }
}
