// Creates buffers, places tensors in them, and chooses the type in which each tensor is stored.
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

Place *place_in(Planner *planner, Buffer *buffer, const Shape *shape, AxisOrder layout) {
  Place *place = NEW(planner->arena, Place, 1);
  *place = (Place){.buffer = buffer, .layout = layout, .is_dense = true};
  Dim stride = dim_const(1);
  for (int i = shape->rank - 1; i >= 0; i--) {
    place->strides[layout.axes[i]] = stride;
    stride = dim_mul(stride, shape->dims[layout.axes[i]]);
  }
  return place;
}

Place *place_pitched(Planner *planner, Buffer *buffer, const Shape *allocated) {
  buffer->count = shape_count(allocated);
  Place *place = place_in(planner, buffer, allocated, axis_order_row_major());
  place->is_dense = false;
  return place;
}

Place *place_temporary(Planner *planner, DType type, const Shape *shape, AxisOrder layout) {
  return place_in(planner, buffer_add(planner, BUFFER_TEMPORARY, type, shape), shape, layout);
}

bool place_matches(const Place *place, const Shape *shape, DType type, AxisOrder layout) {
  Dim stride = dim_const(1);
  for (int i = shape->rank - 1; i >= 0; i--) {
    int axis = layout.axes[i];
    if (!dim_is(shape->dims[axis], 1) && !dim_same(place->strides[axis], stride)) return false;
    stride = dim_mul(stride, shape->dims[axis]);
  }
  return place->is_dense && !place->is_overwritten && place->buffer->type == type;
}

const Place *place_want(Planner *planner, Node *node, DType type, AxisOrder layout) {
  NodeState *state = state_of(planner, node);
  if (state->place && place_matches(state->place, &node->shape, type, layout)) return state->place;
  for (int i = 0; i < state->wanted.count; i++)
    if (place_matches(state->wanted.items[i], &node->shape, type, layout)) return state->wanted.items[i];
  const Place *place = place_temporary(planner, type, &node->shape, layout);
  LIST_PUSH(planner->arena, &state->wanted, place);
  return place;
}

void place_require(Planner *planner, const Node *node, Place place) {
  NodeState *state = state_of(planner, node);
  const Place *own = state->place;
  bool is_there = own && buffer_base(own->buffer) == buffer_base(place.buffer) && dim_same(own->offset, place.offset);
  for (int axis = 0; is_there && axis < node->shape.rank; axis++)
    is_there = dim_same(own->strides[axis], place.strides[axis]);
  if (!is_there) LIST_PUSH(planner->arena, &state->wanted, arena_copy(planner->arena, &place, sizeof place));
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

// The type of a constant that is not a GEMM operand. Only embedding tables are narrowed; the others are masks,
// positions and biases. A small constant computed from halves, such as a batch norm's scale, stays in float32.
static DType weight_type(const Planner *planner, const Node *node) {
  const NodeState *state = state_of(planner, node);
  if (dim_hint(shape_count(&node->shape)) < NARROW_WEIGHT_ELEMENTS)
    return node->prim == PRIM_CONSTANT ? node->type : dtype_widened(node->type);
  if (node->exact_type != node->type && !planner->plan->target.is_cpu) return node->exact_type;
  bool is_embedding = state->is_gathered && node->shape.rank > 1 && state->source_bytes > 0;
  return is_embedding && !state->exceeds_half ? narrowed(planner->plan, node->type) : node->type;
}

const Place *weight_place(Planner *planner, Node *node) {
  return place_in(planner, weight_buffer(planner, g_cast(node, weight_type(planner, node))), &node->shape,
                  axis_order_row_major());
}

const Place *bias_place(Planner *planner, const NodeState *state, int key_axis) {
  Node *node = state->node;
  DType type = state->is_weight ? weight_type(planner, node) : state->stored_type;
  AxisOrder layout = axis_order_row_major();
  int last = node->shape.rank - 1;
  for (int axis = key_axis; axis <= last; axis++) layout.axes[axis] = axis == last ? key_axis : axis + 1;
  Shape allocated = node->shape;
  Dim keys = allocated.dims[key_axis];
  allocated.dims[key_axis] = dim_round_up(keys, VECTOR_BYTES / dtype_size(type));
  Dim spare = dim_sub(allocated.dims[key_axis], keys);
  Buffer *buffer = state->is_weight ? weight_buffer(planner, g_pad(g_move_axis(g_cast(node, type), key_axis, last),
                                                                   last, dim_const(0), spare, NULL))
                                    : buffer_add(planner, BUFFER_TEMPORARY, type, &allocated);
  Place *place = place_in(planner, buffer, &allocated, layout);
  place->is_dense = dim_is(spare, 0);
  return place;
}

// Sums of float8 values are far too large for float16 until they are scaled.
static bool sums_float8(const Node *gemm) {
  const Node *node = gemm->inputs[0];
  while (!dtype_is_float8(node->type) && (node->prim == PRIM_VIEW || node_is_map(node, MAP_CAST)))
    node = node->inputs[0];
  return gemm->prim != PRIM_ATTENTION && dtype_is_float8(node->type);
}

// Whether it is a partial result that a fused kernel would hold in float32: a statistic, a GEMM that is only summed, a
// power (which soon overflows float16), or a computed per-channel scale.
static bool is_intermediate(const NodeState *state) {
  const Node *node = state->node;
  bool is_square = node_is_map(node, MAP_MUL) && node->inputs[0] == node->inputs[1];
  bool is_power = is_square || node_is_map(node, MAP_EXP) || node_is_map(node, MAP_POW);
  return state->is_statistic || is_power || (is_gemm_like(node) && (!state->has_non_sum_use || sums_float8(node))) ||
         (state->is_broadcast_vector && node->prim == PRIM_MAP && !state->follows_gemm);
}

// A finite mask must not overflow to minus infinity, which would turn a fully masked row into NaN.
static bool may_hold_mask(const NodeState *state) {
  const Node *node = state->node;
  bool masks = node_is_map(node, MAP_ADD) || node_is_map(node, MAP_SUB) || node_is_map(node, MAP_SELECT);
  return state->exceeds_half || (state->feeds_softmax && masks && node->type == DT_F32);
}

// Whether a float32 node only passes on values that are stored as halves themselves.
static bool passes_on_halves(const Planner *planner, const Node *node) {
  for (int i = 0; i < node->input_count; i++) {
    const NodeState *input = state_of(planner, node->inputs[i]);
    if (node_copies_input(node, i) && input->node->prim != PRIM_LITERAL && input->stored_type != node->exact_type)
      return false;
  }
  return node->exact_type != node->type;
}

// Only values downstream of a GEMM are narrowed. Others, such as masks and positions, keep their type.
DType natural_stored_type(const Planner *planner, const NodeState *state) {
  const Node *node = state->node;
  if (node->prim == PRIM_INPUT || is_unfused(node)) return node->type;
  if (planner->plan->target.is_cpu || is_intermediate(state) || may_hold_mask(state)) return dtype_widened(node->type);
  if (passes_on_halves(planner, node)) return node->exact_type;
  return state->follows_gemm && !state->feeds_suppression && node->prim != PRIM_SCATTER
             ? narrowed(planner->plan, node->type)
             : node->type;
}
