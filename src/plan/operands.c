// Chooses how GEMM, convolution and attention read each operand: in place through strides, from a weight that is packed
// ahead of time, or from a copy in a layout that the kernels accept. Then describes the operands in the step.
#include "graph/build.h"
#include "graph/indexed_weights.h"
#include "graph/narrow_groups.h"
#include "plan/planner.h"
#include "target/word_dot.h"

enum { MAX_ACCESS_AXES = CONV_AXES + 2 };

// The loop axes with which a step walks one operand, and the operand's coordinates in terms of them.
typedef struct OperandWalk {
  Shape at;
  int axis_count; // a matrix has rows and columns; an image has a batch, spatial axes and channels
  Axis axes[MAX_ACCESS_AXES];
  bool is_right; // the B of a matmul or conv
} OperandWalk;

typedef struct StridedOperand {
  Buffer *buffer;
  Dim offset, strides[MAX_ACCESS_AXES];
} StridedOperand;

static bool is_direct(const Planner *planner, const Node *gemm) {
  const Plan *plan = planner->plan;
  return conv_is_direct(gemm, &plan->target,
                        target_operand_type(&plan->target, plan->precision, gemm_input_type(gemm)));
}

// For few queries, a float32 copy of the keys and values would cost a CPU more than attention does, and that of a cache
// would cover its unused rows too.
static bool reads_halves_on_cpu(const Planner *planner, const Node *attention, int input) {
  enum { FEW_QUERIES = 16 };
  const Node *operand = attention->inputs[input];
  return planner->plan->target.is_cpu && input != ATTENTION_INPUT_Q && dtype_is_half(operand->exact_type) &&
         dim_proves_le(node_dim(operand, -1), dim_const(LONGEST_WIDENED_HEAD)) &&
         (planner->graph->appendable.count || dim_hint(node_dim(attention, 2)) <= FEW_QUERIES);
}

static DType operand_type(const Planner *planner, const Node *gemm, int input) {
  if (input == 1 && is_direct(planner, gemm)) return DT_F32;
  if (is_integer_gemm(gemm) || is_float8_gemm(gemm)) return gemm->inputs[input]->type;
  if (gemm->prim == PRIM_ATTENTION && reads_halves_on_cpu(planner, gemm, input)) return gemm->inputs[input]->exact_type;
  if (gemm->prim == PRIM_ATTENTION)
    return target_operand_type(&planner->plan->target, planner->plan->precision, gemm->inputs[input]->type);
  return gemm_operand_type(gemm, &planner->plan->target, planner->plan->precision);
}

static int merged_groups(const Planner *planner, const Node *gemm) {
  if (is_direct(planner, gemm)) return gemm->conv.groups;
  return conv_merged_groups(gemm, &planner->plan->target, operand_type(planner, gemm, 0));
}

static void access_add_axis(Planner *planner, OperandWalk *access, Dim extent) {
  Axis axis = axis_new(planner, extent);
  access->axes[access->axis_count++] = axis;
  shape_push(&access->at, axis_at(axis));
}

static OperandWalk conv_weight_access(Planner *planner, const Node *conv, Dim group) {
  const Shape *shape = &conv->inputs[1]->shape;
  Shape window = shape_of(shape->rank - 1, shape->dims + 1);
  Dim outputs = dim_div(shape->dims[0], dim_const(is_direct(planner, conv) ? 1 : conv->conv.groups));
  OperandWalk access = {.axis_count = 2, .is_right = true};
  access.axes[0] = axis_new(planner, shape_count(&window));
  access.axes[1] = axis_new(planner, outputs);
  Shape window_at = shape_unflatten(&window, axis_at(access.axes[0]));
  shape_push(&access.at, dim_add(dim_mul(group, outputs), axis_at(access.axes[1])));
  for (int axis = 0; axis < window.rank; axis++) shape_push(&access.at, window_at.dims[axis]);
  return access;
}

// `batch` holds the coordinates along the batch axes; for a conv, the group.
static OperandWalk access_of(Planner *planner, const Node *gemm, int input, const Shape *batch) {
  if (gemm->prim == PRIM_CONV && input == 1) return conv_weight_access(planner, gemm, batch->dims[0]);
  const Shape *shape = &gemm->inputs[input]->shape;
  OperandWalk access = {.is_right = gemm->prim == PRIM_MATMUL && input == 1};
  if (gemm->prim != PRIM_CONV) access.at = *batch;
  while (access.at.rank < shape->rank) access_add_axis(planner, &access, shape->dims[access.at.rank]);
  return access;
}

static bool reads_bytes_as_float8(const Node *node) {
  return node_is_map(node, MAP_BITCAST) && dtype_is_float8(node->type) && node->inputs[0]->type == DT_U8;
}

// No strides describe the phases of a conv once they are interleaved and cropped, but its epilogue can store them so.
static bool crops_phases(const NodeState *state) {
  const Node *source = state->is_crop && state->anchor ? state->node->inputs[0] : NULL;
  return source && node_is_view(source, VIEW_RESHAPE) && node_is_view(source->inputs[0], VIEW_TRANSPOSE);
}

// The node whose memory holds the operand: the one behind its views, and behind casts up from the operand's type.
static Node *look_through_views(const Planner *planner, const Node *gemm, int input, Shape *at) {
  Node *node = gemm->inputs[input];
  for (; !state_of(planner, node)->is_weight && !shape_is_too_complex(at); node = node->inputs[0]) {
    if (node->prim == PRIM_VIEW && node->view.kind != VIEW_PAD && !crops_phases(state_of(planner, node)))
      *at = view_source_at(node, at);
    else if (reads_bytes_as_float8(node))
      continue;
    else if (!node_widens_half(node) || node->inputs[0]->type != operand_type(planner, gemm, input) ||
             state_of(planner, node)->anchor)
      break;
  }
  return node;
}

// Splits an element index into an offset and a stride for each axis. Fails unless it is affine in the axes.
static bool split_strides(Dim index, const OperandWalk *access, StridedOperand *strided) {
  for (int i = 0; i < access->axis_count; i++) {
    if (!dim_split_linear(index, access->axes[i].variable, &strided->strides[i], &index)) return false;
    if (dim_has_index(strided->strides[i])) return false;
  }
  strided->offset = index;
  return true;
}

// Whether the operand is contiguous along axis `adjacent`, with every row aligned to `vector_length` elements. If so,
// axes of size 1, whose strides are arbitrary, are given strides that pass the same test.
static bool runs_along(StridedOperand *strided, const OperandWalk *access, int adjacent, int vector_length) {
  Dim run = access->axes[adjacent].extent;
  if (!dim_is(run, 1) && !dim_is(strided->strides[adjacent], 1)) return false;
  if (!dim_proves_multiple(run, vector_length) || !dim_proves_multiple(strided->offset, vector_length)) return false;
  for (int i = 0; i < access->axis_count; i++) {
    if (i == adjacent || dim_is(access->axes[i].extent, 1)) continue;
    if (!dim_proves_multiple(strided->strides[i], vector_length) || dim_decide_le(strided->strides[i], dim_const(0)))
      return false;
  }
  for (int i = 0; i < access->axis_count; i++)
    if (dim_is(access->axes[i].extent, 1)) strided->strides[i] = i == adjacent ? dim_const(1) : run;
  return true;
}

// NVIDIA's tensor cores read a transposed A of halves in panels, but not beside quantised or indexed weights.
static bool can_transpose_left(const Planner *planner, const Node *gemm) {
  enum { PANEL_ROWS = 64 };
  const Plan *plan = planner->plan;
  DType type = operand_type(planner, gemm, 0);
  return gemm->prim == PRIM_MATMUL && dtype_is_half(type) && !plan->target.is_cpu && !plan->target.is_portable &&
         target_uses_mma(&plan->target, plan->precision, type) && dim_hint(node_dim(gemm, -2)) >= PANEL_ROWS &&
         !state_of(planner, gemm)->operands[1].packed;
}

static bool read_strided(const Planner *planner, const Node *gemm, const OperandWalk *access, Dim index,
                         StridedOperand *strided) {
  bool is_cpu = planner->plan->target.is_cpu;
  int cpu_length = gemm->prim == PRIM_CONV && conv_is_depthwise(gemm) ? 1 : word_length(operand_type(planner, gemm, 0));
  int vector_length = is_cpu ? cpu_length : VECTOR_BYTES / dtype_size(operand_type(planner, gemm, 0));
  if (!split_strides(index, access, strided)) return false;
  // The direct kernel narrows its loads to suit the strides. It needs adjacent channels only to coalesce those of
  // groups.
  if (is_direct(planner, gemm))
    return access->is_right || gemm->conv.groups == 1 || runs_along(strided, access, access->axis_count - 1, 1);
  if (access->is_right && runs_along(strided, access, 0, vector_length)) return true;
  bool can_transpose =
      is_cpu ? cpu_length == 1 : gemm->prim == PRIM_MATMUL && dtype_is_half(operand_type(planner, gemm, 1));
  can_transpose &= !planner->plan->target.is_portable || planner->plan->target.subgroup_coopmat.m;
  if (access->is_right && !can_transpose) return false;
  if (runs_along(strided, access, access->axis_count - 1, vector_length)) return true;
  return !access->is_right && can_transpose_left(planner, gemm) && runs_along(strided, access, 0, vector_length);
}

// If the kernels can read the operand through its views, pins the node behind those views to memory.
static bool try_in_place(Planner *planner, const Node *gemm, int input, const Shape *batch) {
  OperandWalk access = access_of(planner, gemm, input, batch);
  Node *base = look_through_views(planner, gemm, input, &access.at);
  NodeState *state = state_of(planner, base);
  DType type = is_float8_gemm(gemm) ? base->type : operand_type(planner, gemm, input);
  if ((base->prim == PRIM_VIEW && !crops_phases(state)) || base->prim == PRIM_LITERAL || base->prim == PRIM_IOTA ||
      state->is_weight)
    return false;
  bool has_fixed_type = state->is_pinned || state->place || is_unfused(base);
  if (has_fixed_type && state->stored_type != type) return false;
  StridedOperand strided;
  const Place *place = state->place ? state->place : place_in(planner, NULL, &base->shape, state->layout);
  Dim index = place_index(place, &access.at);
  if (!read_strided(planner, gemm, &access, index, &strided)) return false;
  state->is_pinned = true;
  state->stored_type = type;
  LIST_PUSH(planner->arena, &state->readers, (OperandUse){gemm, input});
  return true;
}

// The operand as [batch..., rows, columns], with the batch axes that it is broadcast along cut to size 1.
static Node *as_matrices(const Planner *planner, const Node *gemm, int input) {
  Node *node = gemm->inputs[input];
  const Shape *shape = &node->shape;
  if (gemm->prim == PRIM_CONV) {
    int merged = merged_groups(planner, gemm);
    if (merged > 1 && !is_direct(planner, gemm)) node = block_diagonal_weights(gemm, merged);
    shape = &node->shape;
    Dim groups = dim_const(gemm->conv.groups / merged);
    Shape rows = SHAPE(groups, dim_div(shape->dims[0], groups), shape_product(shape, 1, shape->rank));
    return g_move_axis(g_reshape(node, rows), 2, 1);
  }
  Node *matrices = node;
  for (int axis = 0; axis < shape->rank - 2 && node->prim == PRIM_VIEW && node->view.kind == VIEW_INDEX; axis++) {
    bool is_used = false;
    for (int i = 0; i < node->view.at.rank; i++)
      is_used |= dim_uses(node->view.at.dims[i], graph_axis(node->graph, axis));
    if (!is_used) matrices = g_slice(matrices, axis, dim_const(0), dim_const(1), 1);
  }
  return matrices;
}

static bool is_right_operand(const Node *gemm, int input) { return gemm->prim != PRIM_ATTENTION && input == 1; }

// A depthwise conv on the CPU vectorises over groups, so its weights are [window, outputs, groups] with no panels.
static bool is_cpu_depthwise(const Planner *planner, const Node *gemm) {
  return planner->plan->target.is_cpu && gemm->prim == PRIM_CONV && gemm->conv.groups > 1 &&
         dim_is(gemm->inputs[1]->shape.dims[3], 1);
}

// If the operand is constant, makes it a weight in the layout and type that the kernels read.
static bool try_as_weight(Planner *planner, const Node *gemm, int input, OperandSource *operand) {
  if (!planner->folds || (gemm->prim == PRIM_CONV && input == 0)) return false;
  Node *matrices = as_matrices(planner, gemm, input), *packed = matrices;
  if (!matrices->is_constant) return false;
  Matrix quantized;
  if (gemm->prim == PRIM_MATMUL && input == 1 && dtype_is_float(matrices->type) && matrices->type != DT_F64 &&
      pack_quantized(planner, matrices, operand_type(planner, gemm, input), &quantized)) {
    operand->packed = arena_copy(planner->arena, &quantized, sizeof quantized);
    return true;
  }
  int panel = planner->plan->target.weight_panel, last = matrices->shape.rank - 1;
  if (is_right_operand(gemm, input) && panel && !is_cpu_depthwise(planner, gemm)) {
    *operand = (OperandSource){matrices, .weight = pack_for_cpu(planner, matrices, operand_type(planner, gemm, input))};
    return true;
  }
  if (is_cpu_depthwise(planner, gemm))
    packed = g_move_axis(matrices, 0, last);
  else if (is_right_operand(gemm, input) && !is_direct(planner, gemm))
    packed = g_move_axis(matrices, last, last - 1);
  DType type = operand_type(planner, gemm, input);
  bool may_split = is_right_operand(gemm, input) && type == DT_F32 && !is_direct(planner, gemm);
  int exponent = may_split ? split_exponent_for(planner, gemm, matrices) : 0;
  Buffer *weight = exponent ? pack_split(planner, packed, exponent) : weight_buffer(planner, g_cast(packed, type));
  *operand = (OperandSource){matrices, .weight = weight, .split_exponent = exponent};
  return true;
}

// If data selects the operand from a constant table, makes the table a weight and has the indices stored.
static bool try_as_indexed(Planner *planner, const Node *gemm, int input, OperandSource *operand) {
  if (!planner->folds || gemm->prim != PRIM_MATMUL || input != 1 || !dtype_is_float(operand->node->type) ||
      operand->node->type == DT_F64)
    return false;
  Node *indices = indexed_weights_indices(operand->node);
  if (!indices) return false;
  Matrix packed = pack_indexed(planner, operand->node->inputs[0], operand_type(planner, gemm, input));
  packed.index.indices = place_want(planner, indices, DT_I32, axis_order_row_major())->buffer;
  operand->packed = arena_copy(planner->arena, &packed, sizeof packed);
  return true;
}

static Shape batch_shape(const Planner *planner, const Node *gemm) {
  if (gemm->prim == PRIM_CONV) return SHAPE(dim_const(gemm->conv.groups / merged_groups(planner, gemm)));
  return shape_of(gemm->shape.rank - 2, gemm->shape.dims);
}

// Gives the body its batch axes, and returns their coordinates. Attention keeps batch and head apart.
static Shape add_batch_axes(Planner *planner, const Node *gemm, Body *body) {
  Shape shape = batch_shape(planner, gemm);
  if (gemm->prim != PRIM_ATTENTION) {
    body->axes[body->axis_count++] = axis_new(planner, shape_count(&shape));
    return shape_unflatten(&shape, axis_at(body->axes[0]));
  }
  for (int axis = 0; axis < shape.rank; axis++) body->axes[body->axis_count++] = axis_new(planner, shape.dims[axis]);
  return SHAPE(axis_at(body->axes[0]), axis_at(body->axes[1]));
}

bool operands_accept(Planner *planner, const NodeState *state, const Place *place) {
  for (const OperandUse *use = state->readers.items; use < state->readers.items + state->readers.count; use++) {
    Shape batch = add_batch_axes(planner, use->gemm, &(Body){0});
    OperandWalk access = access_of(planner, use->gemm, use->input, &batch);
    look_through_views(planner, use->gemm, use->input, &access.at);
    if (!read_strided(planner, use->gemm, &access, place_index(place, &access.at), &(StridedOperand){0})) return false;
  }
  return true;
}

void operands_choose(Planner *planner, NodeState *gemm) {
  const Node *node = gemm->node;
  Body trial = {0};
  Shape batch = add_batch_axes(planner, node, &trial);
  int count = node->prim == PRIM_ATTENTION ? ATTENTION_INPUT_BIAS : 2;
  // How A may lie depends on the form of the weights.
  for (int input = 0; input < count; input++) {
    OperandSource *operand = &gemm->operands[input];
    operand->node = node->inputs[input];
    if (!try_as_weight(planner, node, input, operand)) try_as_indexed(planner, node, input, operand);
  }
  for (int input = 0; input < count; input++) {
    OperandSource *operand = &gemm->operands[input];
    if (operand->weight || operand->packed || try_in_place(planner, node, input, &batch)) continue;
    AxisOrder layout = axis_order_row_major();
    if (node->prim == PRIM_MATMUL && input == 1 &&
        (!planner->plan->target.is_cpu || word_length(operand_type(planner, node, input)) > 1)) {
      int last = node->shape.rank - 1;
      layout.axes[last - 1] = last;
      layout.axes[last] = last - 1;
    }
    operand->copy = place_want(planner, operand->node, operand_type(planner, node, input), layout);
  }
}

static StridedOperand locate(Planner *planner, const NodeState *gemm, int input, const Shape *batch) {
  const OperandSource *operand = &gemm->operands[input];
  OperandWalk access = access_of(planner, gemm->node, input, batch);
  const Place *place = operand->copy;
  if (!place) place = state_of(planner, look_through_views(planner, gemm->node, input, &access.at))->place;
  StridedOperand strided = {.buffer = place->buffer};
  CHECK(read_strided(planner, gemm->node, &access, place_index(place, &access.at), &strided));
  return strided;
}

static Matrix matrix_of(Planner *planner, const NodeState *gemm, int input, const Shape *batch) {
  const OperandSource *operand = &gemm->operands[input];
  if (operand->packed) return *operand->packed;
  if (!operand->weight) {
    StridedOperand strided = locate(planner, gemm, input, batch);
    return (Matrix){strided.buffer, strided.offset, strided.strides[0], strided.strides[1], .panel = 0};
  }
  const Shape *shape = &operand->node->shape;
  if (is_cpu_depthwise(planner, gemm->node))
    return (Matrix){operand->weight, batch->dims[0], dim_mul(shape->dims[0], shape->dims[2]), shape->dims[0],
                    .panel = 0};
  Shape matrices = shape_of(shape->rank - 2, shape->dims);
  Dim size = dim_div(operand->weight->count, shape_count(&matrices));
  Matrix matrix = {operand->weight, dim_mul(shape_flatten(&matrices, batch), size), shape->dims[shape->rank - 1],
                   dim_const(1), .panel = 0};
  if (!is_right_operand(gemm->node, input) || is_direct(planner, gemm->node)) return matrix;
  matrix.split_exponent = operand->split_exponent;
  matrix.panel = planner->plan->target.weight_panel;
  matrix.row_stride = dim_const(matrix.panel ? matrix.panel : 1);
  if (!matrix.panel)
    matrix.column_stride = dim_round_up(shape->dims[shape->rank - 2], matrix.split_exponent ? SPLIT_BLOCK : 1);
  return matrix;
}

static Shape describe_conv(Planner *planner, const NodeState *state, Step *step, const Shape *group) {
  const Node *conv = state->node;
  const Dim *input = conv->inputs[0]->shape.dims, *weights = conv->inputs[1]->shape.dims;
  StridedOperand image = locate(planner, state, 0, group);
  step->kind = STEP_CONV;
  const ConvWindow *window = &conv->conv;
  int rank = window->rank, merged = merged_groups(planner, conv), groups = window->groups / merged;
  Dim channels = dim_times(weights[rank + 1], merged);
  step->gemm.image =
      (Image){image.buffer,
              image.offset,
              input[0],
              image.strides[0],
              channels,
              groups,
              .is_direct = is_direct(planner, conv),
              .is_gathered = conv_is_gathered(conv, &planner->plan->target, image.buffer->type),
              .channel_pitch = image.strides[1 + rank],
              .block_channels = merged > 1 && !is_direct(planner, conv) ? (int)weights[rank + 1].constant : 0,
              .first_axis = CONV_AXES - rank};
  step->gemm.image.axes[CONV_Z] = (ConvAxis){dim_const(1), dim_const(0), dim_const(1), 1, 1, 1, 0};
  for (int i = 0; i < rank; i++)
    step->gemm.image.axes[CONV_AXES - rank + i] =
        (ConvAxis){input[1 + i],      image.strides[1 + i], node_dim(conv, 1 + i), (int)dim_specialize(weights[1 + i]),
                   window->stride[i], window->dilation[i],  window->pad[i]};
  step->gemm.b = matrix_of(planner, state, 1, group);
  step->gemm.k = dim_times(is_direct(planner, conv) ? weights[rank + 1] : channels, image_taps(&step->gemm.image));

  Body *body = &step->body;
  Shape pixels = shape_of(rank + 1, conv->shape.dims);
  Dim outputs = dim_div(weights[0], dim_const(groups));
  body->axes[body->axis_count++] = axis_new(planner, shape_count(&pixels));
  body->axes[body->axis_count++] = axis_new(planner, outputs);
  Shape at = shape_unflatten(&pixels, axis_at(body->axes[1]));
  shape_push(&at, dim_add(dim_mul(group->dims[0], outputs), axis_at(body->axes[2])));
  return at;
}

Shape operands_describe(Planner *planner, const NodeState *gemm, Step *step) {
  const Node *node = gemm->node;
  Body *body = &step->body;
  Shape at = add_batch_axes(planner, node, body);
  if (is_float8_gemm(node)) step->gemm.format = node->inputs[0]->type;
  if (node->prim == PRIM_CONV) return describe_conv(planner, gemm, step, &at);
  const Shape *left = &node->inputs[0]->shape;
  if (node->prim == PRIM_MATMUL) {
    step->kind = STEP_MATMUL;
    step->gemm.a = matrix_of(planner, gemm, 0, &at);
    step->gemm.b = matrix_of(planner, gemm, 1, &at);
    step->gemm.blocks = node->blocks;
    step->gemm.k = dim_plus(left->dims[left->rank - 1], -node->blocks.scale_bytes);
  } else {
    step->kind = STEP_ATTENTION;
    step->attention.q = matrix_of(planner, gemm, 0, &at);
    step->attention.k = matrix_of(planner, gemm, 1, &at);
    step->attention.v = matrix_of(planner, gemm, 2, &at);
    step->attention.batch = node_dim(node, 0);
    step->attention.heads = node_dim(node, 1);
    step->attention.queries = node_dim(node, 2);
    AttentionInputs inputs = attention_inputs(node, node->inputs);
    step->attention.keys = attention_key_count(&inputs);
    step->attention.head_dim = left->dims[3];
    step->attention.value_dim = node_dim(node, 3);
    step->attention.rule = node->attention;
  }
  while (at.rank < node->shape.rank) {
    body->axes[body->axis_count] = axis_new(planner, node->shape.dims[at.rank]);
    shape_push(&at, axis_at(body->axes[body->axis_count++]));
  }
  return at;
}
