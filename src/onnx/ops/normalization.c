// Softmax and the normalisations.
#include "onnx/lower/compose.h"

enum { SOFTMAX, LOG_SOFTMAX, HARDMAX };

static Node *hardmax(const Op *op, Node *x, int axis) {
  Node *winner = arg_extreme(op, MAP_MAX, x, axis, false);
  Node *places = g_cast(positions(x->graph, node_dim(x, axis), axis, x->shape.rank), DT_I32);
  return g_cast(g_binary(MAP_EQ, places, g_cast(winner, DT_I32)), x->type);
}

// Before opset 13, all axes from `axis` on count as one.
static void lower_softmax(Op *op) {
  Node *x = in(op, 0), *lines = x;
  int rank = x->shape.rank, axis = checked_axis(attr_int(op, "axis", op->opset < 13 ? 1 : -1), rank);
  if (op->opset < 13)
    lines = g_reshape(x, shape_spliced(&x->shape, axis, rank, SHAPE(shape_product(&x->shape, axis, rank))));
  Node *y = op->variant == SOFTMAX       ? g_softmax(lines, axis)
            : op->variant == LOG_SOFTMAX ? log_softmax(lines, axis)
                                         : hardmax(op, lines, axis);
  out(op, 0, g_reshape(y, x->shape));
}

static double epsilon_of(const Op *op) { return attr_float(op, "epsilon", 1e-5F); }

static Node *in_with_channels(Op *op) {
  Node *x = in(op, 0);
  REQUIRE(x->shape.rank >= 2, "the input must have a batch and channels, but has the shape %s",
          shape_string(op->arena, &x->shape));
  return x;
}

static Node *per_channel(Node *values, const Node *x) { return with_trailing_axes(values, x->shape.rank - 1); }

static Normalized normalize_from_axis(Op *op, Node *x, bool centered) {
  int rank = x->shape.rank;
  return normalize(x, axes_from(checked_axis(attr_int(op, "axis", -1), rank), rank), epsilon_of(op), centered);
}

static void lower_layer_normalization(Op *op) {
  Normalized result = normalize_from_axis(op, in(op, 0), true);
  DType statistics = attr_int(op, "stash_type", DT_F32) == DT_BF16 ? DT_BF16 : DT_F32;
  out(op, 0, scale_and_shift(result.value, in(op, 1), in_optional(op, 2)));
  out(op, 1, g_cast(result.mean, statistics));
  out(op, 2, g_cast(result.inverse_deviation, statistics));
}

static void lower_rms_normalization(Op *op) {
  Node *x = in(op, 0), *scale = in(op, 1);
  if (x->type != scale->type) x = widened(x); // to round only once, to the type of the scale
  out(op, 0, g_mul(g_cast(normalize_from_axis(op, x, false).value, scale->type), scale));
}

static Node *scaled_by_channel(Op *op, Node *x) {
  Node *scale = per_channel(in(op, 1), x);
  return scale_and_shift(x, scale, per_channel(in(op, 2), x));
}

// PyTorch spells a group norm as an instance norm of [N, groups, rest]. With channels and pixels apart again, kernels
// can walk the rest in the order of memory.
static Node *with_channels_apart(Node *x) {
  if (!node_is_view(x, VIEW_RESHAPE) || x->shape.rank != 3) return x;
  const Shape *source = &x->inputs[0]->shape;
  Dim images = node_dim(x, 0), groups = node_dim(x, 1);
  int axis = 1; // of the channels. Video networks have clips and frames before it
  while (axis + 1 < source->rank && !dim_same(shape_product(source, 0, axis), images)) axis++;
  if (axis + 1 >= source->rank || source->rank == MAX_RANK || !dim_is_const(groups) ||
      !dim_proves_multiple(source->dims[axis], groups.constant))
    return x;
  return g_reshape(x, shape_spliced(source, 0, axis + 1, SHAPE(images, groups, dim_div(source->dims[axis], groups))));
}

static void lower_instance_normalization(Op *op) {
  Node *given = in_with_channels(op), *x = with_channels_apart(given);
  Node *y = scaled_by_channel(op, normalize(x, axes_from(2, x->shape.rank), epsilon_of(op), true).value);
  out(op, 0, g_reshape(y, given->shape));
}

// Before opset 21 the scale and bias have an element for each group, and since then one for each channel.
static void lower_group_normalization(Op *op) {
  Node *x = in_with_channels(op);
  Dim groups = dim_const(attr_required_int(op, "num_groups"));
  REQUIRE(groups.constant >= 1, "attribute 'num_groups' must be positive");
  Node *grouped = g_reshape(x, shape_spliced(&x->shape, 1, 2, SHAPE(groups, dim_div(node_dim(x, 1), groups))));
  grouped = normalize(grouped, axes_from(2, grouped->shape.rank), epsilon_of(op), true).value;
  if (dim_decide_eq(shape_count(&in(op, 1)->shape), groups))
    out(op, 0, g_reshape(scaled_by_channel(op, grouped), x->shape));
  else
    out(op, 0, scaled_by_channel(op, g_reshape(grouped, x->shape)));
}

static Node *variance_about(Node *x, Node *average, unsigned axes) {
  Node *deviation = g_sub(x, average);
  return mean(g_mul(deviation, deviation), axes);
}

// Gives the running statistic and, for opsets that have that output, the batch's own.
static void out_statistic(Op *op, int output, Node *running, Node *of_batch) {
  double momentum = attr_float(op, "momentum", 0.9F);
  of_batch = g_cast(g_reshape(of_batch, running->shape), running->type);
  Node *kept = g_with_number(MAP_MUL, running, momentum);
  out(op, output, g_add(kept, g_with_number(MAP_MUL, of_batch, 1 - momentum)));
  out(op, output + 2, of_batch);
}

static void train_batch_normalization(Op *op) {
  Node *x = in_with_channels(op), *wide = widened(x);
  unsigned axes = attr_int(op, "spatial", 1) ? axes_from(0, x->shape.rank) & ~2U : 1U;
  Normalized result = normalize(x, axes, epsilon_of(op), true);
  out(op, 0, scaled_by_channel(op, result.value));
  out_statistic(op, 1, in(op, 3), result.mean);
  out_statistic(op, 2, in(op, 4), variance_about(wide, result.mean, axes));
}

// One multiply and one add, so that both can fold into a convolution.
static void lower_batch_normalization(Op *op) {
  if (op->opset < 14 ? has_output(op, 1) && !attr_int(op, "is_test", 0) : attr_int(op, "training_mode", 0) != 0) {
    train_batch_normalization(op);
    return;
  }
  Node *x = in(op, 0), *parameters[4];
  DType type = x->type;
  for (int i = 0; i < 4; i++)
    if (in(op, i + 1)->type != x->type && dtype_is_half(x->type)) type = DT_F32;
  for (int i = 0; i < 4; i++) parameters[i] = per_channel(g_cast(in(op, i + 1), type), x);
  Node *scale = g_div(parameters[0], g_unary(MAP_SQRT, g_with_number(MAP_ADD, parameters[3], epsilon_of(op))));
  Node *shift = g_sub(parameters[1], g_mul(parameters[2], scale));
  out(op, 0, g_cast(scale_and_shift(g_cast(x, type), scale, shift), x->type));
}

static void out_standardized(Op *op, unsigned axes, bool by_variance, double epsilon) {
  Node *x = in(op, 0), *wide = widened(x), *average = mean(wide, axes), *y = g_sub(wide, average);
  if (by_variance)
    y = g_div(y, g_with_number(MAP_ADD, g_unary(MAP_SQRT, variance_about(wide, average, axes)), epsilon));
  out(op, 0, g_cast(y, x->type));
}

static void lower_mean_variance_normalization(Op *op) {
  int rank = in(op, 0)->shape.rank;
  Ints named = has_attribute(op, "axes") ? attr_ints(op, "axes") : (Ints){3, (const int64_t[]){0, 2, 3}};
  out_standardized(op, named.count ? axis_set(named, rank) : axes_from(0, rank), true,
                   attr_float(op, "epsilon", 1e-9F));
}

static void lower_experimental_normalization(Op *op) {
  unsigned axes = axes_from(0, in_with_channels(op)->shape.rank) & (attr_int(op, "across_channels", 0) ? ~0U : ~2U);
  out_standardized(op, axes, attr_int(op, "normalize_variance", 1), 1e-9F);
}

static void lower_lp_normalization(Op *op) {
  Node *x = in(op, 0);
  int64_t order = attr_int(op, "p", 2);
  Node *norm = p_norm(op, x, 1U << checked_axis(attr_int(op, "axis", -1), x->shape.rank), (double)order);
  Node *is_zero = g_with_number(MAP_EQ, norm, 0);
  out(op, 0, g_cast(g_div(widened(x), g_select(is_zero, number_like(norm, 1), norm)), x->type));
}

static void lower_lrn(Op *op) {
  Node *x = in_with_channels(op);
  int64_t size = attr_required_int(op, "size");
  REQUIRE(size >= 1, "attribute 'size' must be positive");
  int rank = x->shape.rank;
  Shape shape = x->shape, at = graph_axes(op->graph, rank);
  int64_t reach = MAX(dim_high(shape.dims[1]), 1) - 1; // beyond it, a window would only add zeros
  int64_t before = MIN((size - 1) / 2, reach), after = MIN(size / 2, reach);
  shape_push(&shape, dim_const(before + 1 + after));
  at.dims[1] = dim_plus(dim_add(at.dims[1], graph_axis(op->graph, rank)), -before);
  Node *near = widened(g_padded_view(x, shape, at, NULL));
  Node *energy = drop_axes(g_reduce(MAP_ADD, g_mul(near, near), 1U << rank), 1U << rank);
  energy = g_with_number(MAP_MUL, energy, attr_float(op, "alpha", 1e-4F) / (double)size);
  energy = g_with_number(MAP_ADD, energy, attr_float(op, "bias", 1));
  out(op, 0, g_cast(g_div(widened(x), g_with_number(MAP_POW, energy, attr_float(op, "beta", 0.75))), x->type));
}

const Operator normalization_operators[] = {
    {"BatchNormalization", "", 1, 15, lower_batch_normalization, 0,
     "X scale B mean var -> Y running_mean running_var saved_mean saved_var : epsilon ~momentum ~spatial "
     "~is_test training_mode@14.."},
    {"GroupNormalization", "", 18, 21, lower_group_normalization, 0,
     "X scale bias -> Y : epsilon num_groups ~stash_type"},
    {"Hardmax", "", 1, 13, lower_softmax, HARDMAX, "input -> output : axis"},
    {"InstanceNormalization", "", 1, 22, lower_instance_normalization, 0, "input scale B -> output : epsilon"},
    {"LRN", "", 1, 13, lower_lrn, 0, "X -> Y : alpha beta bias size"},
    {"LayerNormalization", "", 1, 17, lower_layer_normalization, 0,
     "X Scale B -> Y Mean InvStdDev : axis epsilon stash_type"},
    {"LogSoftmax", "", 1, 13, lower_softmax, LOG_SOFTMAX, "input -> output : axis"},
    {"LpNormalization", "", 1, 22, lower_lp_normalization, 0, "input -> output : axis p=1|2"},
    {"MeanVarianceNormalization", "", 1, 1, lower_experimental_normalization, 0,
     "input -> output : across_channels normalize_variance"},
    {"MeanVarianceNormalization", "", 9, 29, lower_mean_variance_normalization, 0, "X -> Y : axes epsilon"},
    {"RMSNormalization", "", 23, 23, lower_rms_normalization, 0, "X scale -> Y : axis epsilon ~stash_type"},
    {"Softmax", "", 1, 13, lower_softmax, SOFTMAX, "input -> output : axis"},
    {0},
};
