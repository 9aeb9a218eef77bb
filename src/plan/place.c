// Buffers, and the places of tensors in them.
#include "graph/build.h"
#include "plan/planner.h"

// Smaller constants (biases, gains, masks) keep float32 at any precision: they cost nothing.
enum { NARROW_WEIGHT_ELEMENTS = 1 << 16 };

Buffer *buffer_add(Planner *planner, BufferKind kind, DType type, const Shape *shape) {
  Plan *plan = planner->plan;
  Buffer *buffer = NEW(plan->arena, Buffer, 1);
  *buffer = (Buffer){.id = plan->buffers.count,
                     .kind = kind,
                     .type = type,
                     .count = shape_count(shape),
                     .shape = *shape,
                     .first_step = -1};
  LIST_PUSH(plan->arena, &plan->buffers, buffer);
  return buffer;
}

Place *place_in(Planner *planner, Buffer *buffer, const Shape *shape, Layout layout) {
  Place *place = NEW(planner->arena, Place, 1);
  *place = (Place){.buffer = buffer, .layout = layout, .is_whole = true};
  Dim stride = dim_const(1);
  for (int i = shape->rank - 1; i >= 0; i--) {
    place->strides[layout.order[i]] = stride;
    stride = dim_mul(stride, shape->dims[layout.order[i]]);
  }
  return place;
}

Place *place_temporary(Planner *planner, DType type, const Shape *shape, Layout layout) {
  return place_in(planner, buffer_add(planner, BUFFER_TEMPORARY, type, shape), shape, layout);
}

bool place_matches(const Place *place, const Shape *shape, DType type, Layout layout) {
  Dim stride = dim_const(1);
  for (int i = shape->rank - 1; i >= 0; i--) {
    int axis = layout.order[i];
    if (!dim_is(shape->dims[axis], 1) && !dim_same(place->strides[axis], stride)) return false;
    stride = dim_mul(stride, shape->dims[axis]);
  }
  return place->is_whole && !place->is_private && place->buffer->type == type;
}

const Place *place_want(Planner *planner, Node *node, DType type, Layout layout) {
  NodeState *state = state_of(planner, node);
  if (state->place && place_matches(state->place, &node->shape, type, layout)) return state->place;
  for (int i = 0; i < state->wanted.count; i++)
    if (place_matches(state->wanted.items[i], &node->shape, type, layout)) return state->wanted.items[i];
  const Place *place = place_temporary(planner, type, &node->shape, layout);
  LIST_PUSH(planner->arena, &state->wanted, place);
  return place;
}

Dim place_index(const Place *place, const Shape *at) {
  Dim index = place->offset;
  for (int axis = 0; axis < at->rank; axis++) index = dim_add(index, dim_mul(at->dims[axis], place->strides[axis]));
  return index;
}

Buffer *weight_buffer(Planner *planner, Node *recipe) {
  while (recipe->prim == PRIM_VIEW && recipe->view.kind == VIEW_RESHAPE) recipe = recipe->inputs[0];
  Buffer *buffer = table_get(&planner->weights, &recipe->id, sizeof recipe->id);
  if (buffer) return buffer;
  buffer = buffer_add(planner, BUFFER_WEIGHT, recipe->type, &recipe->shape);
  buffer->recipe = recipe;
  table_put(planner->arena, &planner->weights, &recipe->id, sizeof recipe->id, buffer);
  return buffer;
}

static DType narrowed(const Plan *plan, DType type) {
  return type == DT_F32 ? target_operand_type(&plan->target, plan->precision, type) : type;
}

// Of the constants that no product reads, only embedding tables are narrowed: the others are masks, positions and
// biases. What is computed from halves, as a batch norm's scale and shift are, is not rounded to a half again.
static DType weight_type(const Planner *planner, const Node *node) {
  const NodeState *state = state_of(planner, node);
  if (dim_hint(shape_count(&node->shape)) < NARROW_WEIGHT_ELEMENTS)
    return node->prim == PRIM_CONSTANT ? node->type : dtype_widened(node->type);
  bool is_embedding = state->is_gathered && node->shape.rank > 1 && state->source_bytes > 0;
  return is_embedding && !state->exceeds_half ? narrowed(planner->plan, node->type) : node->type;
}

const Place *weight_place(Planner *planner, Node *node) {
  return place_in(planner, weight_buffer(planner, g_cast(node, weight_type(planner, node))), &node->shape,
                  layout_row_major());
}

// Values on the way to a result, which a kernel that computed them in place would hold in float32: statistics, the
// terms of a sum of products, powers, which soon overflow float16, and scales computed for each channel.
static bool is_intermediate(const NodeState *state) {
  const Node *node = state->node;
  bool is_square = node_is_map(node, MAP_MUL) && node->inputs[0] == node->inputs[1];
  bool is_power = is_square || node_is_map(node, MAP_EXP) || node_is_map(node, MAP_POW);
  return state->is_statistic || is_power || (is_product(node) && !state->is_used_whole) ||
         (state->is_factor && node->prim == PRIM_MAP && !state->follows_product);
}

// A finite mask must not become minus infinity, which would turn a row that it hides whole into NaN.
static bool may_hold_mask(const NodeState *state) {
  const Node *node = state->node;
  bool masks = node_is_map(node, MAP_ADD) || node_is_map(node, MAP_SUB) || node_is_map(node, MAP_SELECT);
  return state->exceeds_half || (state->feeds_softmax && masks && node->type == DT_F32);
}

// What no product has touched, as masks and positions, keeps its type.
DType natural_stored_type(const Planner *planner, const NodeState *state) {
  const Node *node = state->node;
  if (node->prim == PRIM_INPUT || node->prim == PRIM_SCAN) return node->type;
  if (planner->plan->target.is_cpu || is_intermediate(state) || may_hold_mask(state)) return dtype_widened(node->type);
  return state->follows_product && node->prim != PRIM_SCATTER ? narrowed(planner->plan, node->type) : node->type;
}
