// Matrix products and convolutions.
#include <math.h>

#include "onnx/ops/parts.h"
#include "onnx/window.h"

static void lower_mat_mul(Op *op) { out(op, 0, g_cast(g_matmul(in(op, 0), in(op, 1)), in(op, 0)->type)); }

static Node *transposed_if(Op *op, const char *attribute, Node *x) {
  return attr_int(op, attribute, 0) ? swap_last_axes(x) : x;
}

Node *gemm(Op *op) {
  Node *a = transposed_if(op, "transA", op->opset < 29 ? in_ranked(op, 0, 2) : in(op, 0));
  Node *b = transposed_if(op, "transB", in_ranked(op, 1, 2));
  double alpha = attr_float(op, "alpha", 1), beta = attr_float(op, "beta", 1);
  Node *product = g_matmul(a, b);
  bool leaves_integers = !dtype_is_float(product->type) && (alpha != floor(alpha) || beta != floor(beta));
  Node *result = g_with_number(MAP_MUL, leaves_integers ? g_cast(product, DT_F64) : product, alpha);
  if (has_input(op, 2) && beta != 0)
    result = g_add(result, g_broadcast(g_with_number(MAP_MUL, g_cast(in(op, 2), result->type), beta), result->shape));
  return g_cast(result, product->type);
}

static void lower_gemm(Op *op) { out(op, 0, gemm(op)); }

// With fewer selections than groups, the selected weights are gathered. Otherwise every group multiplies every row, and
// the selected results are gathered.
static void lower_grouped_mat_mul(Op *op) {
  Node *x = in_ranked(op, 0, 2), *w = transposed_if(op, "transB", in_ranked(op, 1, 3)), *groups = in_ranked(op, 2, 2),
       *y;
  REQUIRE(dim_decide_eq(node_dim(groups, 0), node_dim(x, 0)), "the indices %s do not fit the input %s",
          shape_string(op->arena, &groups->shape), shape_string(op->arena, &x->shape));
  Shape shape = SHAPE(node_dim(groups, 0), node_dim(groups, 1), node_dim(w, 2));
  if (dim_decide_lt(shape_count(&groups->shape), node_dim(w, 0))) {
    y = g_reshape(g_matmul(insert_axis(insert_axis(x, 1), 1), take(w, 0, groups)), shape);
  } else {
    Shape at = SHAPE(dim_const(0), graph_axis(op->graph, 0), graph_axis(op->graph, 2));
    y = g_gather(g_matmul(x, w), shape, at, (Node *[MAX_RANK]){insert_axis(groups, 2)});
  }
  if (has_input(op, 3)) y = g_add(y, g_broadcast(take(in_ranked(op, 3, 2), 0, groups), shape));
  out(op, 0, y);
}

static Node *channels_last(Node *x) { return g_move_axis(x, 1, x->shape.rank - 1); }

static Node *biased_channels_first(Node *y, Node *bias) {
  return g_move_axis(bias ? g_add(y, g_broadcast(bias, y->shape)) : y, y->shape.rank - 1, 1);
}

// With a stride of 1, no dilation and no padding.
static ConvWindow plain_window(const Op *op, int rank) {
  if (rank > MAX_CONV_RANK) fail(ERROR_UNSUPPORTED, "a convolution over %d axes is not supported", rank);
  int64_t groups = attr_int(op, "group", 1);
  REQUIRE(groups >= 1 && groups <= INT32_MAX, "attribute 'group' cannot be %lld", (long long)groups);
  ConvWindow window = {.rank = rank, .groups = (int)groups};
  for (int i = 0; i < rank; i++) window.stride[i] = window.dilation[i] = 1;
  return window;
}

Node *convolve(Op *op, Node *x, Node *w, Node *bias) {
  Window window = window_over(op, &x->shape, w);
  ConvWindow conv = plain_window(op, window.rank);
  for (int i = 0; i < window.rank; i++) {
    conv.stride[i] = (int)window.stride[i];
    conv.dilation[i] = (int)window.dilation[i];
    conv.pad[i] = (int)dim_specialize(window.before[i]);
  }
  x = channels_last(x);
  return biased_channels_first(g_conv(x, channels_last(w), conv, window.output), bias);
}

static void lower_conv(Op *op) { out(op, 0, convolve(op, in(op, 0), in(op, 1), in_optional(op, 2))); }

static Window transposed_window(const Op *op, const Node *x, const Node *w) {
  Window window = window_attributes(op, x->shape.rank - 2, w);
  Ints extra = attr_ints(op, "output_padding"), sizes = attr_ints(op, "output_shape");
  REQUIRE((!extra.count || extra.count == window.rank) && (!sizes.count || sizes.count >= window.rank),
          "'output_padding' and 'output_shape' need an element for each spatial axis");
  for (int i = 0; i < window.rank; i++) {
    Dim scaled = dim_times(node_dim(x, i + 2), window.stride[i]);
    Dim full = dim_plus(dim_plus(scaled, window_span(&window, i) - window.stride[i]), extra.count ? extra.at[i] : 0);
    if (sizes.count || window_keeps_size(&window)) {
      window.output[i] = sizes.count ? dim_const(sizes.at[sizes.count - window.rank + i]) : scaled;
      window_share_padding(&window, i, dim_sub(full, window.output[i]));
    } else {
      window.output[i] = dim_sub(full, dim_add(window.before[i], window.after[i]));
    }
  }
  return window;
}

static Node *spread_with_zeros(Node *x, int axis, int64_t step) {
  if (step == 1) return x;
  Node *padded = g_pad(insert_axis(x, axis + 1), axis + 1, dim_const(0), dim_const(step - 1), NULL);
  return g_reshape(padded, shape_spliced(&x->shape, axis, axis + 1, SHAPE(dim_times(node_dim(x, axis), step))));
}

static int64_t taps_per_phase(const Window *window, int axis) {
  return ceil_div(window_span(window, axis), window->stride[axis]);
}

// From w[groups * C, O, window...] to [groups * phases... * O, taps..., C].
static Node *phase_weights(Node *w, const Window *window, int groups) {
  Graph *graph = w->graph;
  int rank = window->rank;
  Dim channels = dim_div(node_dim(w, 0), dim_const(groups));
  Shape shape = {.rank = 2 * rank + 3}, at = {.rank = rank + 2};
  shape.dims[0] = dim_const(groups);
  shape.dims[rank + 1] = node_dim(w, 1);
  shape.dims[2 * rank + 2] = channels;
  at.dims[0] = dim_add(dim_mul(graph_axis(graph, 0), channels), graph_axis(graph, 2 * rank + 2));
  at.dims[1] = graph_axis(graph, rank + 1);
  for (int i = 0; i < rank; i++) {
    int64_t taps = taps_per_phase(window, i);
    shape.dims[1 + i] = dim_const(window->stride[i]);
    shape.dims[rank + 2 + i] = dim_const(taps);
    Dim mirrored = dim_sub(dim_const(taps - 1), graph_axis(graph, rank + 2 + i));
    at.dims[i + 2] = dim_add(graph_axis(graph, 1 + i), dim_times(mirrored, window->stride[i]));
  }
  Shape merged = shape_spliced(&shape, 0, rank + 2, SHAPE(shape_product(&shape, 0, rank + 2)));
  return g_reshape(g_view(w, shape, at), merged);
}

// From y[N, steps..., groups * phases... * O] to [N, steps * phases..., groups * O].
static Node *interleave_phases(Node *y, const Window *window, Dim groups, Dim outputs) {
  int rank = window->rank, order[MAX_RANK] = {0};
  Shape split = shape_of(rank + 1, y->shape.dims), merged = y->shape;
  shape_push(&split, groups);
  for (int i = 0; i < rank; i++) {
    shape_push(&split, dim_const(window->stride[i]));
    order[1 + 2 * i] = 1 + i;
    order[2 + 2 * i] = rank + 2 + i;
    merged.dims[1 + i] = dim_times(merged.dims[1 + i], window->stride[i]);
  }
  shape_push(&split, outputs);
  order[2 * rank + 1] = rank + 1;
  order[2 * rank + 2] = 2 * rank + 2;
  merged.dims[rank + 1] = dim_mul(groups, outputs);
  return g_reshape(g_transpose(g_reshape(y, split), order), merged);
}

// The outputs that share a remainder by the stride (a phase) are a plain convolution with some of the weights. One
// convolution makes all phases as channels, so no work is spent on zeros between the inputs.
static Node *convolve_by_phases(Node *x, Node *w, const Window *window, ConvWindow conv) {
  Dim steps[MAX_CONV_RANK];
  for (int i = 0; i < window->rank; i++) {
    conv.pad[i] = (int)taps_per_phase(window, i) - 1;
    steps[i] = dim_plus(node_dim(x, i + 1), conv.pad[i]);
  }
  Node *weights = phase_weights(w, window, conv.groups);
  return interleave_phases(g_conv(x, weights, conv, steps), window, dim_const(conv.groups), node_dim(w, 1));
}

// From [N, inputs..., groups, window..., O] to [N, outputs..., groups, O]: each output adds the products that reach it.
static Node *add_overlaps(Node *products, const Window *window) {
  Graph *graph = products->graph;
  int rank = window->rank;
  for (int i = 0; i < rank; i++) products = spread_with_zeros(products, rank + 2 + i, window->dilation[i]);
  Shape shape = products->shape, at = graph_axes(graph, shape.rank);
  for (int i = 0; i < rank; i++) {
    int64_t taps = taps_per_phase(window, i), stride = window->stride[i];
    Dim output = graph_axis(graph, 1 + i), step = dim_div(output, dim_const(stride));
    shape.dims[1 + i] = dim_times(dim_plus(shape.dims[1 + i], taps - 1), stride);
    shape.dims[rank + 2 + i] = dim_const(taps);
    at.dims[1 + i] = dim_sub(step, graph_axis(graph, rank + 2 + i));
    at.dims[rank + 2 + i] = dim_sub(output, dim_times(at.dims[1 + i], stride));
  }
  unsigned axes = ((1U << rank) - 1) << (rank + 2);
  return drop_axes(g_reduce(MAP_ADD, g_padded_view(products, shape, at, NULL), axes), axes);
}

// A GEMM of each input pixel with every tap, and then col2im.
static Node *convolve_by_col2im(Node *x, Node *w, const Window *window, ConvWindow conv) {
  int rank = window->rank;
  Dim groups = dim_const(conv.groups), channels = dim_div(node_dim(w, 0), groups);
  w = g_reshape(w, shape_spliced(&w->shape, 0, 1, SHAPE(groups, channels)));
  w = g_move_axis(g_move_axis(w, 2, rank + 2), 1, rank + 2);
  Shape columns = shape_of(rank + 2, w->shape.dims), pointwise = SHAPE(shape_count(&columns));
  for (int i = 0; i < rank; i++) shape_push(&pointwise, dim_const(1));
  shape_push(&pointwise, channels);
  Node *products = g_conv(x, g_reshape(w, pointwise), conv, &x->shape.dims[1]);
  Node *y = add_overlaps(g_reshape(products, shape_spliced(&x->shape, rank + 1, rank + 2, columns)), window);
  return g_reshape(y, shape_spliced(&y->shape, rank + 1, rank + 3, SHAPE(dim_mul(groups, node_dim(y, -1)))));
}

// Otherwise a phase would need weights of zero, which would carry an input's NaN to outputs that it does not reach.
static bool fills_every_phase(const Window *window, const Node *w) {
  for (int i = 0; i < window->rank; i++)
    if (!dim_decide_eq(node_dim(w, i + 2), dim_const(taps_per_phase(window, i) * window->stride[i]))) return false;
  return true;
}

static void lower_conv_transpose(Op *op) {
  Node *x = in(op, 0), *w = in(op, 1);
  Window window = transposed_window(op, x, w);
  ConvWindow conv = plain_window(op, window.rank);
  REQUIRE(dim_decide_eq(node_dim(x, 1), node_dim(w, 0)), "the weights %s do not fit the input %s",
          shape_string(op->arena, &w->shape), shape_string(op->arena, &x->shape));
  Node *y =
      (fills_every_phase(&window, w) ? convolve_by_phases : convolve_by_col2im)(channels_last(x), w, &window, conv);
  for (int i = 0; i < window.rank; i++) {
    Dim growth = dim_sub(dim_add(window.before[i], window.output[i]), node_dim(y, i + 1));
    y = g_pad(y, i + 1, dim_times(window.before[i], -1), growth, NULL);
  }
  out(op, 0, biased_channels_first(y, in_optional(op, 2)));
}

const Operator product_operators[] = {
    {"Conv", "", 1, 22, lower_conv, 0, "X W B -> Y : ceil_mode=0 group " WINDOW_ATTRIBUTES},
    {"ConvTranspose", "", 1, 22, lower_conv_transpose, 0,
     "X W B -> Y : group output_padding output_shape " WINDOW_ATTRIBUTES},
    {"Gemm", "", 1, 29, lower_gemm, 0, "A B ~C -> Y : alpha beta ~broadcast transA transB"},
    {"GroupedMatMul", "", 29, 29, lower_grouped_mat_mul, 0, "input weights group_indices bias -> output : transB"},
    {"MatMul", "", 1, 13, lower_mat_mul, 0, "A B -> Y"},
    {0},
};
