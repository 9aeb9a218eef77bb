// Brings attention, convs and matmuls into the forms that the target's kernels take.
#include "graph/narrow_groups.h"
#include "passes/pass.h"
#include "target/word_dot.h"

enum { STEM_K_MULTIPLE = 32, MAX_MAPPED_TAPS = 25, MAX_MAPPED_OUTPUTS = 3 << 19 };

typedef struct Legalization {
  const Target *target;
  Precision precision;
  bool optimize;
} Legalization;

static DType operand_type(const Legalization *limits, const Node *node) {
  if (is_integer_gemm(node)) {
    bool has_kernel = limits->target->is_cpu
                          ? node->inputs[0]->type == DT_U8
                          : limits->target->mma_k > 0 || target_coopmat(limits->target, node->inputs[0]->type).m;
    // Constants are worked out on the CPU, whatever the target.
    return has_kernel && !node->is_constant ? DT_I8 : DT_NONE;
  }
  if (is_float8_gemm(node)) return node->inputs[0]->type;
  return gemm_operand_type(node, limits->target, limits->precision);
}

static int vector_length(const Legalization *limits, const Node *node) {
  if (limits->target->is_cpu) return word_length(operand_type(limits, node));
  return VECTOR_BYTES / dtype_size(operand_type(limits, node));
}

static Node *pad_to_multiple(Node *x, int axis, int64_t multiple) {
  Dim size = node_dim(x, axis);
  if (dim_proves_multiple(size, multiple)) return x;
  return g_pad(x, axis, dim_const(0), dim_sub(dim_round_up(size, multiple), size), NULL);
}

static Node *fit_attention(void *context, const Node *old, Node *node) {
  (void)old;
  const Legalization *limits = context;
  if (node->prim != PRIM_ATTENTION) return node;
  return limits->optimize ? legalize_attention(node, limits->target, limits->precision) : g_decompose(node);
}

static Node *as_one_row(Node *x) {
  return g_reshape(x, SHAPE(node_dim(x, 0), dim_const(1), node_dim(x, 1), node_dim(x, 2)));
}

static Node *widen_to_2d(const Node *conv) {
  const ConvWindow *line = &conv->conv;
  ConvWindow window = {2, line->groups, {1, line->stride[0]}, {1, line->dilation[0]}, {0, line->pad[0]}};
  Dim output_sizes[] = {dim_const(1), node_dim(conv, 1)};
  return g_conv(as_one_row(conv->inputs[0]), as_one_row(conv->inputs[1]), window, output_sizes);
}

// Each plane of a 3D convolution is a 2D one, whose channels are those of all the planes that its window covers.
static Node *flatten_to_2d(const Node *conv) {
  Node *x = conv->inputs[0], *w = conv->inputs[1];
  const ConvWindow *cube = &conv->conv;
  Dim groups = dim_const(cube->groups), channels = node_dim(w, 4), planes = node_dim(w, 1);
  Shape axes = graph_axes(conv->graph, 7);
  Shape taps = SHAPE(node_dim(x, 0), node_dim(conv, 1), node_dim(x, 2), node_dim(x, 3), groups, planes, channels);
  Dim plane = dim_add(dim_times(axes.dims[1], cube->stride[0]), dim_times(axes.dims[5], cube->dilation[0]));
  Shape at = SHAPE(axes.dims[0], dim_plus(plane, -(int64_t)cube->pad[0]), axes.dims[2], axes.dims[3],
                   dim_add(dim_mul(axes.dims[4], channels), axes.dims[6]));
  x = g_reshape(g_padded_view(x, taps, at, NULL),
                SHAPE(shape_product(&taps, 0, 2), taps.dims[2], taps.dims[3], shape_product(&taps, 4, 7)));
  w = g_reshape(g_move_axis(w, 1, 3), SHAPE(node_dim(w, 0), node_dim(w, 2), node_dim(w, 3), dim_mul(planes, channels)));
  ConvWindow window = {2,
                       cube->groups,
                       {cube->stride[1], cube->stride[2]},
                       {cube->dilation[1], cube->dilation[2]},
                       {cube->pad[1], cube->pad[2]}};
  return g_conv(x, w, window, &conv->shape.dims[2]);
}

static Node *pad_group_channels(Node *x, int groups, int multiple) {
  int last = x->shape.rank - 1;
  Dim channels = dim_div(node_dim(x, last), dim_const(groups));
  if (groups == 1 || dim_proves_multiple(channels, multiple)) return pad_to_multiple(x, last, multiple);
  Shape split = x->shape, joined = x->shape;
  split.dims[last] = dim_const(groups);
  shape_push(&split, channels);
  joined.dims[last] = dim_times(dim_round_up(channels, multiple), groups);
  return g_reshape(pad_to_multiple(g_reshape(x, split), last + 1, multiple), joined);
}

// Joins the last two axes, window x and channel, into the padded last axis of `shape`.
static Node *join_taps(Node *taps, Shape shape) {
  int last = taps->shape.rank - 1;
  taps = pad_to_multiple(taps, last - 1, STEM_K_MULTIPLE / node_dim(taps, last).constant);
  shape.dims[3] = shape_product(&taps->shape, last - 1, last + 1);
  return g_reshape(taps, shape);
}

// An image has too few channels to fill a 16-byte vector, so each row of the filter becomes the channels of one pixel.
static Node *fold_window_row_into_channels(const Node *conv) {
  Node *x = conv->inputs[0], *w = conv->inputs[1];
  int multiple = dim_is(node_dim(x, 3), 3) ? 4 : 1;
  w = pad_to_multiple(w, 3, multiple);
  ConvWindow window = conv->conv;
  Shape axes = graph_axes(conv->graph, 5);
  Shape rows = SHAPE(node_dim(x, 0), node_dim(x, 1), node_dim(conv, 2), node_dim(w, 2), node_dim(w, 3));
  Dim column = dim_add(dim_times(axes.dims[2], window.stride[1]), dim_times(axes.dims[3], window.dilation[1]));
  Shape at = SHAPE(axes.dims[0], axes.dims[1], dim_plus(column, -(int64_t)window.pad[1]), axes.dims[4]);
  x = join_taps(g_padded_view(x, rows, at, NULL), shape_of(4, rows.dims));
  w = join_taps(w, SHAPE(node_dim(w, 0), node_dim(w, 1), dim_const(1), dim_const(1)));
  window.stride[1] = window.dilation[1] = 1;
  window.pad[1] = 0;
  return g_conv(x, w, window, &conv->shape.dims[1]);
}

// An image of bytes that is padded already gets the same fill in its new channels, where the weights are zero.
static Node *pad_image_channels(const Node *conv, int multiple) {
  Node *x = conv->inputs[0];
  int last = x->shape.rank - 1;
  if (!is_integer_gemm(conv) || conv->conv.groups > 1 || !node_is_view(x, VIEW_PAD) || x->view.at.rank != last + 1 ||
      !dim_same(x->view.at.dims[last], graph_axis(x->graph, last)))
    return pad_group_channels(x, conv->conv.groups, multiple);
  Shape shape = x->shape;
  shape.dims[last] = dim_round_up(shape.dims[last], multiple);
  return g_padded_view(x->inputs[0], shape, x->view.at, x->inputs[1]);
}

static Node *pad_conv_channels(const Legalization *limits, const Node *conv) {
  int multiple = vector_length(limits, conv);
  Dim channels = node_dim(conv->inputs[0], -1);
  // An input that must be copied in any case may as well get the channels that are read fastest.
  if (!limits->target->is_cpu && conv->conv.groups == 1 && dtype_is_float(operand_type(limits, conv)) &&
      dim_is_const(channels) && !dim_proves_multiple(channels, multiple))
    multiple = (int)padded_channel_count(&(PassTarget){limits->target, limits->precision}, operand_type(limits, conv),
                                         channels.constant);
  Node *padded[] = {limits->target->is_cpu ? pad_image_channels(conv, multiple)
                                           : pad_group_channels(conv->inputs[0], conv->conv.groups, multiple),
                    pad_to_multiple(conv->inputs[1], conv->conv.rank + 1, multiple)};
  return g_rebuild(conv, padded);
}

static Node *fit_conv_to_gpu(const Legalization *limits, const Node *conv) {
  Node *x = conv->inputs[0], *w = conv->inputs[1];
  if (conv->conv.groups == 1 && node_dim(x, -1).constant <= MAX_STEM_CHANNELS) {
    if (shape_product(&w->shape, 1, 4).constant <= STEM_K_MULTIPLE) return g_decompose(conv);
    if (!dim_is(node_dim(w, 2), 1)) return fold_window_row_into_channels(conv);
  }
  if (conv_merged_groups(conv, limits->target, operand_type(limits, conv)) > 1) return g_rebuild(conv, conv->inputs);
  return pad_conv_channels(limits, conv);
}

// A small window becomes a map, which fuses with more of its neighbours than the direct kernel does. On a
// large image, that kernel saves more by loading each pixel less often.
static bool is_mapped_depthwise(const Legalization *limits, const Node *conv) {
  if (!conv_is_depthwise(conv)) return false;
  if (limits->target->is_cpu) return conv->conv.rank > 2;
  int64_t taps = shape_product(&conv->inputs[1]->shape, 1, conv->conv.rank + 1).constant;
  bool is_large = taps > 1 && dim_hint(shape_count(&conv->shape)) > MAX_MAPPED_OUTPUTS;
  return (taps <= MAX_MAPPED_TAPS && !is_large) || !conv_is_direct(conv, limits->target, operand_type(limits, conv));
}

static Node *legalize_conv(void *context, const Node *old, Node *node) {
  const Legalization *limits = context;
  if (node->prim != PRIM_CONV) return node;
  if (!operand_type(limits, node) || is_mapped_depthwise(limits, node)) return g_decompose(node);
  if (limits->target->is_cpu && conv_is_plain_filter(node)) return g_decompose(node);
  if (node->conv.rank == 1) node = widen_to_2d(node);
  if (conv_is_direct(node, limits->target, operand_type(limits, node))) return g_reshape(node, old->shape);
  // With so few channels, the input needs a padded copy in any case, and the planes fill its vectors better than zeros.
  if (node->conv.rank == 3 && (limits->target->is_cpu || node_dim(node->inputs[1], -1).constant <= MAX_STEM_CHANNELS))
    node = flatten_to_2d(node);
  if (!limits->target->is_cpu)
    node = fit_conv_to_gpu(limits, node);
  else if (vector_length(limits, node) > 1 && !conv_is_depthwise(node))
    node = pad_conv_channels(limits, node);
  return g_reshape(node, old->shape);
}

static Node *legalize_matmul(void *context, const Node *old, Node *node) {
  (void)old;
  const Legalization *limits = context;
  if (node->prim != PRIM_MATMUL) return node;
  if (!operand_type(limits, node)) return g_decompose(node);
  if (limits->target->is_cpu && vector_length(limits, node) == 1) return node;
  int rank = node->shape.rank, multiple = vector_length(limits, node);
  return g_batched_matmul(pad_to_multiple(node->inputs[0], rank - 1, multiple),
                          pad_to_multiple(node->inputs[1], rank - 2, multiple));
}

void legalize(Graph *graph, const Target *target, Precision precision, bool optimize) {
  Legalization limits = {target, precision, optimize};
  graph_rewrite(graph, fit_attention, &limits);
  graph_rewrite(graph, legalize_conv, &limits);
  // Last, because the others decompose into matmuls.
  if (optimize && !target->is_cpu) reshape_extreme_matmuls(graph);
  graph_rewrite(graph, legalize_matmul, &limits);
}
