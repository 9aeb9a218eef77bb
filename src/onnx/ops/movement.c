// Operators that move elements to places that sizes and attributes decide.
#include "onnx/lower/compose.h"
#include "onnx/lower/narrow.h"

static Node *in_codes(Op *op, int index) { return tensor_codes(in_tensor(op, index)); }
static void out_codes(Op *op, int index, Node *codes) {
  out_tensor(op, index, tensor_from_codes(codes, in_tensor(op, 0).type));
}

static void lower_transpose(Op *op) {
  Node *x = in_codes(op, 0);
  Ints given = attr_ints(op, "perm");
  int rank = x->shape.rank, order[MAX_RANK] = {0};
  REQUIRE(!given.count || given.count == rank, "attribute 'perm' has %d axes, but the input has %d", given.count, rank);
  for (int i = 0; i < rank; i++) order[i] = given.count ? checked_axis(given.at[i], rank) : rank - 1 - i;
  out_codes(op, 0, g_transpose(x, order));
}

static void lower_concat(Op *op) {
  int rank = in_tensor(op, 0).shape.rank, count = op->node->input_count;
  Node **parts = NEW(op->arena, Node *, count);
  for (int i = 0; i < count; i++) parts[i] = in_codes(op, i);
  out_codes(op, 0,
            g_concat(parts, count,
                     checked_axis(op->opset < 4 ? attr_int(op, "axis", 1) : attr_required_int(op, "axis"), rank)));
}

static void lower_split(Op *op) {
  Node *x = in_codes(op, 0);
  int axis = checked_axis(attr_int(op, "axis", 0), x->shape.rank), count = op->node->output_count;
  Dims sizes = dims_setting(op, 1, "split");
  REQUIRE(count && (!sizes.count || sizes.count == count), "there are %d sizes for %d outputs", sizes.count, count);
  int64_t parts = attr_int(op, "num_outputs", count);
  REQUIRE(sizes.count || parts == count, "attribute 'num_outputs' is %lld, but there are %d outputs", (long long)parts,
          count);
  Dim total = node_dim(x, axis), share = dim_ceil_div(total, dim_const(count)), start = dim_const(0);
  for (int i = 0; i < count; i++) {
    Dim left = dim_sub(total, start), size = share;
    if (sizes.count)
      size = sizes.at[i];
    else if (!dim_decide_le(share, left))
      size = left;
    REQUIRE(dim_decide_le(size, left), "the parts are longer than axis %d of %s", axis,
            shape_string(op->arena, &x->shape));
    out_codes(op, i, g_slice(x, axis, start, size, 1));
    start = dim_add(start, size);
  }
  REQUIRE(dim_decide_eq(start, total), "the parts are shorter than axis %d of %s", axis,
          shape_string(op->arena, &x->shape));
}

// Guards a choice between the two rather than keep a minimum, which would hide that later sizes are equal.
static Dim at_most(Dim value, Dim limit) {
  if (dim_proves_le(value, limit)) return value;
  return dim_is_const(value) ? dim_decide_min(limit, value) : dim_decide_min(value, limit);
}

static Dim slice_bound(Dim bound, Dim size, int64_t low, Dim high) {
  const int64_t far = (int64_t)1 << 56;
  if (dim_is_const(bound) && bound.constant >= far) return high;
  if (dim_is_const(bound) && bound.constant <= -far) return dim_const(low);
  if (!dim_decide_le(dim_const(0), bound)) bound = dim_add(bound, size);
  if (dim_has_data(bound)) return dim_min(dim_max(bound, dim_const(low)), high);
  return dim_decide_le(dim_const(low), bound) ? at_most(bound, high) : dim_const(low);
}

static Node *slice_axis(Node *x, int axis, Dim start, Dim end, int64_t step) {
  REQUIRE(step, "a step cannot be 0");
  step = MIN(MAX(step, -INT32_MAX), INT32_MAX);
  Dim size = node_dim(x, axis), high = step > 0 ? size : dim_plus(size, -1);
  if (dim_decide_eq_or(size, dim_const(0), false)) return x;
  start = slice_bound(start, size, 0, high);
  end = slice_bound(end, size, step > 0 ? 0 : -1, high);
  Dim distance = step > 0 ? dim_sub(end, start) : dim_sub(start, end);
  if (dim_has_data(distance)) distance = dim_max(distance, dim_const(0));
  Dim count = dim_decide_le_or(dim_const(1), distance, true)
                  ? dim_ceil_div(distance, dim_const(step > 0 ? step : -step))
                  : dim_const(0);
  return g_slice(x, axis, start, count, step);
}

static void lower_slice(Op *op) {
  Node *x = in_codes(op, 0);
  Dims starts = dims_setting(op, 1, "starts"), ends = dims_setting(op, 2, "ends");
  Ints axes = ints_setting(op, 3, "axes"), steps = ints_setting(op, 4, NULL);
  REQUIRE(ends.count == starts.count && (!axes.count || axes.count == starts.count) &&
              (!steps.count || steps.count == starts.count),
          "the starts, ends, axes and steps differ in number");
  for (int i = 0; i < starts.count; i++)
    x = slice_axis(x, checked_axis(axes.count ? axes.at[i] : i, x->shape.rank), starts.at[i], ends.at[i],
                   steps.count ? steps.at[i] : 1);
  out_codes(op, 0, x);
}

static void lower_expand(Op *op) {
  Node *x = in_codes(op, 0), *always = g_literal(op->graph, DT_BOOL, in_shape(op, 1), (Scalar){.integer = 1});
  out_codes(op, 0, g_select(always, x, x));
}

// A view in which one axis has another size, and reads the source at `coordinate`.
static Node *remapped(Node *x, int axis, Dim size, Dim coordinate) {
  Shape shape = x->shape, at = graph_axes(x->graph, shape.rank);
  shape.dims[axis] = size;
  at.dims[axis] = coordinate;
  return g_view(x, shape, at);
}

static Dim wrapped(Dim coordinate, Dim period) {
  return dim_decide_le(dim_const(1), period) ? dim_mod(coordinate, period) : dim_const(0);
}

static void lower_tile(Op *op) {
  Node *x = in_codes(op, 0);
  Shape repeats = in_shape(op, 1);
  REQUIRE(repeats.rank == x->shape.rank, "there are %d repeats for %d axes", repeats.rank, x->shape.rank);
  for (int axis = 0; axis < repeats.rank; axis++) {
    Dim size = node_dim(x, axis);
    if (!dim_is(repeats.dims[axis], 1))
      x = remapped(x, axis, dim_mul(size, repeats.dims[axis]), wrapped(graph_axis(op->graph, axis), size));
  }
  out_codes(op, 0, x);
}

typedef enum PadMode { PAD_CONSTANT, PAD_REFLECT, PAD_EDGE, PAD_WRAP } PadMode;

static Dim padded_coordinate(PadMode mode, Dim at, Dim size, Dim before, Dim after) {
  Dim last = dim_plus(size, -1), period = dim_times(last, 2);
  if (mode == PAD_EDGE) return dim_min(dim_max(at, dim_const(0)), last);
  if (mode == PAD_WRAP) return wrapped(at, size);
  bool reflects_once = dim_decide_le(before, last) && dim_decide_le(after, last);
  at = reflects_once ? dim_max(at, dim_times(at, -1)) : wrapped(at, period);
  return dim_min(at, dim_sub(period, at));
}

// Negative pads cut first, so that the other modes repeat only what is left.
static Node *pad_axis(Node *x, int axis, Dim before, Dim after, PadMode mode, Node *fill) {
  if (mode == PAD_CONSTANT) return g_pad(x, axis, before, after, fill);
  Dim zero = dim_const(0);
  Dim cut_before = dim_decide_le(zero, before) ? zero : before, cut_after = dim_decide_le(zero, after) ? zero : after;
  x = g_pad(x, axis, cut_before, cut_after, fill);
  before = dim_sub(before, cut_before);
  after = dim_sub(after, cut_after);
  if (dim_is(before, 0) && dim_is(after, 0)) return x;
  Dim size = node_dim(x, axis), at = dim_sub(graph_axis(x->graph, axis), before);
  return remapped(x, axis, dim_add(size, dim_add(before, after)), padded_coordinate(mode, at, size, before, after));
}

static void lower_pad(Op *op) {
  Node *x = in_codes(op, 0), *fill = number_like(x, attr_float(op, "value", 0));
  if (has_input(op, 2) && !dim_is(shape_count(&in_codes(op, 2)->shape), 0)) fill = in_codes(op, 2);
  PadMode mode = (PadMode)attr_choice(op, "mode");
  Dims pads = dims_setting(op, 1, op->opset < 2 ? "paddings" : "pads");
  Ints axes = ints_setting(op, 3, NULL);
  int count = has_input(op, 3) ? axes.count : x->shape.rank;
  REQUIRE(pads.count == 2 * count, "there are %d pads for %d axes", pads.count, count);
  for (int i = 0; i < count; i++)
    x = pad_axis(x, checked_axis(axes.count ? axes.at[i] : i, x->shape.rank), pads.at[i], pads.at[count + i], mode,
                 fill);
  out_codes(op, 0, x);
}

static void lower_center_crop_pad(Op *op) {
  Node *x = in_codes(op, 0);
  Shape sizes = in_shape(op, 1);
  Ints axes = attr_ints(op, "axes");
  REQUIRE(sizes.rank == (axes.count ? axes.count : x->shape.rank), "the shape needs one size for each axis");
  for (int i = 0; i < sizes.rank; i++) {
    int axis = checked_axis(axes.count ? axes.at[i] : i, x->shape.rank);
    Dim growth = dim_sub(sizes.dims[i], node_dim(x, axis)), two = dim_const(2);
    Dim before = dim_decide_le(dim_const(0), growth) ? dim_div(growth, two) : dim_ceil_div(growth, two);
    x = g_pad(x, axis, before, dim_sub(growth, before), NULL);
  }
  out_codes(op, 0, x);
}

static Dim block_size(Op *op) {
  int64_t size = attr_required_int(op, "blocksize");
  REQUIRE(size >= 1, "attribute 'blocksize' must be positive");
  return dim_const(size);
}

static void lower_depth_to_space(Op *op) {
  Node *x = in_ranked(op, 0, 4);
  Dim block = block_size(op), batch = node_dim(x, 0), height = node_dim(x, 2), width = node_dim(x, 3);
  Dim channels = dim_div(node_dim(x, 1), dim_mul(block, block));
  if (attr_choice(op, "mode"))
    x = g_transpose(g_reshape(x, SHAPE(batch, channels, block, block, height, width)), (int[]){0, 1, 4, 2, 5, 3});
  else
    x = g_transpose(g_reshape(x, SHAPE(batch, block, block, channels, height, width)), (int[]){0, 3, 4, 1, 5, 2});
  out(op, 0, g_reshape(x, SHAPE(batch, channels, dim_mul(height, block), dim_mul(width, block))));
}

static void lower_space_to_depth(Op *op) {
  Node *x = in_ranked(op, 0, 4);
  Dim block = block_size(op), batch = node_dim(x, 0), channels = node_dim(x, 1);
  Dim height = dim_div(node_dim(x, 2), block), width = dim_div(node_dim(x, 3), block);
  const int *order = attr_choice(op, "mode") ? (int[]){0, 1, 3, 5, 2, 4} : (int[]){0, 3, 5, 1, 2, 4};
  x = g_transpose(g_reshape(x, SHAPE(batch, channels, height, block, width, block)), order);
  out(op, 0, g_reshape(x, SHAPE(batch, dim_mul(channels, dim_mul(block, block)), height, width)));
}

const Operator movement_operators[] = {
    {"CenterCropPad", "", 18, 18, lower_center_crop_pad, 0, "input_data shape -> output_data : axes"},
    {"Concat", "", 1, 13, lower_concat, 0, "inputs* -> concat_result : axis"},
    {"DepthToSpace", "", 1, 28, lower_depth_to_space, 0, "input -> output : blocksize mode=DCR|CRD"},
    {"DynamicSlice", "", 1, 10, lower_slice, 0, "data starts ends axes !steps -> output : !axes !ends !starts"},
    {"Expand", "", 8, 13, lower_expand, 0, "input shape -> output"},
    {"Pad", "", 1, 25, lower_pad, 0,
     "data pads constant_value axes -> output : mode=constant|reflect|edge|wrap paddings@..1 pads@2.. value"},
    {"Slice", "", 1, 13, lower_slice, 0, "data starts ends axes steps -> output : axes ends starts"},
    {"SpaceToDepth", "", 1, 28, lower_space_to_depth, 0, "input -> output : blocksize mode=DCR|CRD"},
    {"Split", "", 1, 18, lower_split, 0, "input split -> outputs* : axis split num_outputs"},
    {"Tile", "", 6, 13, lower_tile, 0, "input repeats -> output"},
    {"Transpose", "", 1, 25, lower_transpose, 0, "data -> transposed : perm"},
    {0},
};
