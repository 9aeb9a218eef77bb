// Builds the nodes of loops, and finds the region in which each node varies.
#include "graph/loop.h"

#include "graph/node.h"

const LoopRegion *find_region(const Node *node) {
  if (node->prim == PRIM_CARRIED) return node->region;
  if (node->prim == PRIM_LOOP) return node->inputs[0]->region->outer;
  if (node->prim == PRIM_RESULT) return node->inputs[0]->region;
  const LoopRegion *region = NULL;
  for (int i = 0; i < node->input_count; i++) region = region_deeper(region, node->inputs[i]->region);
  return region;
}

static Node *carried_node(const LoopRegion *region, int slot, Node *initial) {
  return node_intern(&(Node){.graph = initial->graph,
                             .prim = PRIM_CARRIED,
                             .type = initial->type,
                             .shape = initial->shape,
                             .input_count = 1,
                             .inputs = &initial,
                             .region = region,
                             .slot = slot});
}

enum { COUNTER_SLOT = -1, CONDITION_SLOT = -2 };

static void open_region(LoopBuilder *loop) {
  LoopRegion region = {loop->region, loop->trips, loop->region ? loop->region->depth + 1 : 1, false};
  loop->region = arena_copy(loop->counter->graph->arena, &region, sizeof region);
  loop->counter = carried_node(loop->region, COUNTER_SLOT, loop->counter);
}

LoopBuilder *loop_begin(Graph *graph, const LoopRegion *outer, Dim trips) {
  if (dim_has_data(trips)) fail(ERROR_UNSUPPORTED, "a counted loop's trips depend on data");
  if (!dim_decide_le(trips, dim_const(INT32_MAX)))
    fail(ERROR_UNSUPPORTED, "a loop has %lld trips; it must have fewer than 2^31", (long long)dim_hint(trips));
  LoopBuilder *loop = NEW(graph->arena, LoopBuilder, 1);
  *loop = (LoopBuilder){.trips = trips, .region = outer, .counter = g_number(graph, DT_I32, 0)};
  loop->is_empty = dim_decide_le(trips, dim_const(0));
  if (!dim_decide_le(trips, dim_const(1))) open_region(loop);
  return loop;
}

void loop_set_condition(LoopBuilder *loop, Node *first, Node *next) {
  ((LoopRegion *)loop->region)->is_conditional = true;
  first = g_reshape(g_cast(first, DT_BOOL), (Shape){0});
  loop->condition =
      (CarriedSlot){carried_node(loop->region, CONDITION_SLOT, first), g_reshape(g_cast(next, DT_BOOL), (Shape){0})};
}

LoopBuilder *loop_begin_branch(const LoopRegion *outer, Node *condition) {
  LoopBuilder *loop = loop_begin(condition->graph, outer, dim_const(1));
  open_region(loop);
  loop_set_condition(loop, condition, g_number(condition->graph, DT_BOOL, 0));
  return loop;
}

static bool has_region(const LoopBuilder *loop) { return loop->counter->prim == PRIM_CARRIED; }

void loop_shorten(LoopBuilder *loop, Dim trips) {
  if (dim_has_data(trips)) fail(ERROR_UNSUPPORTED, "a counted loop's trips depend on data");
  loop->trips = trips;
  if (has_region(loop)) ((LoopRegion *)loop->region)->trips = trips;
}

int loop_carry(LoopBuilder *loop, Node *initial) {
  CHECK(!loop->node);
  int slot = loop->slots.count;
  Node *value = has_region(loop) && !node_is_empty(initial) ? carried_node(loop->region, slot, initial) : initial;
  LIST_PUSH(initial->graph->arena, &loop->slots, (CarriedSlot){value, value});
  return slot;
}

void loop_update(LoopBuilder *loop, int slot, Node *next) {
  CarriedSlot *carried = &loop->slots.items[slot];
  CHECK(!loop->node && next->type == carried->value->type);
  if (!loop->is_empty) carried->next = g_reshape(next, carried->value->shape);
}

Node *loop_position(const LoopBuilder *loop, bool is_reversed) {
  if (!is_reversed || !has_region(loop)) return loop->counter;
  return g_sub(g_cast(g_dim(loop->counter->graph, dim_plus(loop->trips, -1)), DT_I32), loop->counter);
}

static bool is_counter(const Node *node) { return node->prim == PRIM_CARRIED && node->slot == COUNTER_SLOT; }

static const Node *without_views_and_widening(const Node *node) {
  while (node->prim == PRIM_VIEW ? node->view.kind != VIEW_PAD
                                 : node_is_map(node, MAP_CAST) && (node->type == DT_I64 || node->type == DT_I32) &&
                                       !dtype_is_float(node->inputs[0]->type))
    node = node->inputs[0];
  return node;
}

const LoopRegion *loop_of_position(const Node *index) {
  index = without_views_and_widening(index);
  if (!node_is_map(index, MAP_SUB)) return is_counter(index) ? index->region : NULL;
  const Node *last = without_views_and_widening(index->inputs[0]),
             *counter = without_views_and_widening(index->inputs[1]);
  if (!is_counter(counter) || (last->prim != PRIM_IOTA && last->prim != PRIM_LITERAL)) return NULL;
  Dim value = last->prim == PRIM_IOTA ? last->iota : dim_const(last->literal.integer);
  return dim_same(dim_plus(value, 1), counter->region->trips) ? counter->region : NULL;
}

Node *loop_slice(const LoopBuilder *loop, Node *x, int axis, bool is_reversed) {
  require_axis(x, axis);
  Shape shape = {0}, at = {.rank = x->shape.rank};
  for (int i = 0; i < at.rank; i++) {
    if (i == axis) continue;
    at.dims[i] = graph_axis(x->graph, shape.rank);
    shape_push(&shape, node_dim(x, i));
  }
  if (loop->is_empty) return zeros(x->graph, x->type, shape);
  Node *indices[MAX_RANK] = {0};
  indices[axis] = loop_position(loop, is_reversed);
  return g_gather(x, shape, at, indices);
}

// A scan output is a carried value into which each trip scatters its slice. The planner does that in place.
int loop_stack(LoopBuilder *loop, Node *value, bool is_reversed) {
  Graph *graph = value->graph;
  Shape shape = SHAPE(loop->is_empty ? dim_const(0) : loop->trips), at = {.rank = 1};
  for (int i = 0; i < value->shape.rank; i++) {
    shape_push(&shape, node_dim(value, i));
    shape_push(&at, graph_axis(graph, i));
  }
  int slot = loop_carry(loop, zeros(graph, value->type, shape));
  Node *indices[MAX_RANK] = {loop_position(loop, is_reversed)};
  loop_update(loop, slot, has_region(loop) ? g_scatter(loop_value(loop, slot), value, at, indices, MAP_NONE) : value);
  return slot;
}

static void list_slot(NodeList *inputs, const CarriedSlot *slot) {
  if (!slot->value || node_is_empty(slot->value)) return;
  LIST_PUSH(slot->value->graph->arena, inputs, slot->value);
  LIST_PUSH(slot->value->graph->arena, inputs, slot->next);
}

static Node *loop_node(const LoopBuilder *loop) {
  Graph *graph = loop->counter->graph;
  NodeList inputs = {0};
  LIST_PUSH(graph->arena, &inputs, loop->counter);
  list_slot(&inputs, &loop->condition);
  for (int i = 0; i < loop->slots.count; i++) list_slot(&inputs, &loop->slots.items[i]);
  return node_intern(
      &(Node){.graph = graph, .prim = PRIM_LOOP, .type = DT_I32, .input_count = inputs.count, .inputs = inputs.items});
}

static Node *final_value(LoopBuilder *loop, Node *value) {
  if (!loop->node) loop->node = loop_node(loop);
  return node_intern(&(Node){.graph = value->graph,
                             .prim = PRIM_RESULT,
                             .type = value->type,
                             .shape = value->shape,
                             .input_count = 2,
                             .inputs = (Node *[]){loop->node, value}});
}

Node *loop_result(LoopBuilder *loop, int slot) {
  Node *value = loop_value(loop, slot);
  return has_region(loop) && !node_is_empty(value) ? final_value(loop, value) : loop->slots.items[slot].next;
}

Node *loop_trips_taken(LoopBuilder *loop) { return final_value(loop, loop->counter); }

Node *loop_node_resized(const Node *node, Node *const *inputs, Shape shape) {
  Node draft = *node;
  draft.inputs = (Node **)inputs;
  draft.shape = shape;
  return node_intern(&draft);
}
