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

const Place *weight_place(Planner *planner, Node *node) {
  Node *recipe = node;
  if (dim_hint(shape_count(&node->shape)) >= NARROW_WEIGHT_ELEMENTS)
    recipe = g_cast(node, narrowed(planner->plan, node->type));
  return place_in(planner, weight_buffer(planner, recipe), &node->shape, layout_row_major());
}

// Statistics stay wide, as their squares overflow float16; so do masked scores, and masks and positions, which no
// product has touched.
DType natural_stored_type(const Planner *planner, const NodeState *state) {
  const Node *node = state->node;
  if (node->prim == PRIM_INPUT || node->prim == PRIM_SCAN || (state->feeds_maximum && node->type == DT_F32))
    return node->type;
  if (planner->plan->target.is_cpu || state->is_statistic) return dtype_is_half(node->type) ? DT_F32 : node->type;
  return state->follows_product && node->prim != PRIM_SCATTER ? narrowed(planner->plan, node->type) : node->type;
}
