// MatMul, Gemm, grouped matmuls, and plain and transposed convolutions.
#include <math.h>

#include "onnx/lower/window.h"
#include "onnx/ops/parts.h"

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
  SlidingWindow window = window_over(op, &x->shape, w);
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

static SlidingWindow transposed_window(const Op *op, const Node *x, const Node *w) {
  SlidingWindow window = window_attributes(op, x->shape.rank - 2, w);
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

// The outputs of a transposed convolution that share a remainder by the stride are a phase, and each phase is a plain
// convolution with some of the taps. This is a run of phases along one axis that have equally many.
typedef struct Phases {
  int64_t count, taps, first_tap, tap_step;
  int dilation, pad; // of that convolution
} Phases;

static Phases phases_from(const SlidingWindow *window, int axis, int64_t phase) {
  int64_t stride = window->stride[axis], dilation = window->dilation[axis];
  int64_t size = (window_span(window, axis) - 1) / dilation + 1, next = stride;
  Phases run = {.tap_step = 1, .dilation = 1};
  for (int64_t tap = 0; tap < size; tap++) {
    int64_t own = tap * dilation % stride;
    if (own > phase) next = MIN(next, own);
    if (own != phase) continue;
    if (!run.taps) run.first_tap = tap;
    if (run.taps++ == 1) run.tap_step = tap - run.first_tap;
    run.pad = (int)(tap * dilation / stride);
  }
  if (run.taps > 1) run.dilation = (int)(run.tap_step * dilation / stride);
  if (!run.taps)
    run.count = next - phase;
  else
    run.count = dilation > 1 ? 1 : (phase < size % stride ? size % stride : stride) - phase;
  return run;
}

// From w[groups * C, O, window...] to [groups * phases... * O, taps..., C].
static Node *phase_weights(Node *w, const Phases *runs, int groups) {
  Graph *graph = w->graph;
  int rank = w->shape.rank - 2;
  Dim channels = dim_div(node_dim(w, 0), dim_const(groups));
  Shape shape = {.rank = 2 * rank + 3}, at = {.rank = rank + 2};
  shape.dims[0] = dim_const(groups);
  shape.dims[rank + 1] = node_dim(w, 1);
  shape.dims[2 * rank + 2] = channels;
  at.dims[0] = dim_add(dim_mul(graph_axis(graph, 0), channels), graph_axis(graph, 2 * rank + 2));
  at.dims[1] = graph_axis(graph, rank + 1);
  for (int i = 0; i < rank; i++) {
    shape.dims[1 + i] = dim_const(runs[i].count);
    shape.dims[rank + 2 + i] = dim_const(runs[i].taps);
    Dim mirrored = dim_sub(dim_const(runs[i].taps - 1), graph_axis(graph, rank + 2 + i));
    at.dims[i + 2] =
        dim_add(dim_plus(graph_axis(graph, 1 + i), runs[i].first_tap), dim_times(mirrored, runs[i].tap_step));
  }
  Shape merged = shape_spliced(&shape, 0, rank + 2, SHAPE(shape_product(&shape, 0, rank + 2)));
  return g_reshape(g_view(w, shape, at), merged);
}

typedef struct TransposedConv {
  Node *x, *w;
  SlidingWindow window;
  ConvWindow conv;
  Shape shape; // [N, steps..., groups, phases..., O]
  Phases runs[MAX_CONV_RANK];
} TransposedConv;

// One convolution makes a run of phases as channels, so no work is spent on zeros between the inputs. Runs are not
// filled up with taps of zero to share a convolution, as those would carry a NaN to outputs that it does not reach.
static Node *convolve_phases(TransposedConv t, int axis) {
  int rank = t.window.rank, phase_axis = rank + 2 + axis;
  if (axis == rank)
    return g_reshape(g_conv(t.x, phase_weights(t.w, t.runs, t.conv.groups), t.conv, &t.shape.dims[1]), t.shape);
  Graph *graph = t.x->graph;
  NodeList parts = {0};
  for (int64_t phase = 0; phase < t.window.stride[axis]; phase += t.runs[axis].count) {
    Phases run = t.runs[axis] = phases_from(&t.window, axis, phase);
    t.conv.dilation[axis] = run.dilation;
    t.conv.pad[axis] = run.pad;
    t.shape.dims[phase_axis] = dim_const(run.count);
    Node *part = run.taps ? convolve_phases(t, axis + 1) : g_literal(graph, t.x->type, t.shape, (Scalar){0});
    LIST_PUSH(graph->arena, &parts, part);
  }
  return g_concat(parts.items, parts.count, phase_axis);
}

// A CPU's convolution has its lanes along the output channels, and col2im has them along the pixels. That is better
// for few channels, unless the products far outnumber the inputs, and where most phases have no taps.
static bool suits_col2im(const Node *x, const Node *w, const SlidingWindow *window, int groups) {
  enum { FEW = 4, SOME = 8, MANY_GROUPS = 16, FEW_PLANES = 32, MOST_TAPS = 64, MOST_PHASES = 64, MOST_STORES = 9 };
  enum { CACHED_PRODUCTS = 1 << 20 };
  Dim planes = shape_product(&w->shape, 1, w->shape.rank), channels = node_dim(w, 0);
  if (x->type != DT_F32 || w->type != DT_F32 || !dim_is_const(planes) || !dim_is_const(channels) || !planes.constant ||
      !channels.constant || channels.constant % groups)
    return false;
  int64_t taps = 1, phases = 1, inputs = channels.constant / groups;
  for (int i = 0; i < window->rank; i++) {
    taps *= window->size[i], phases *= window->stride[i];
    if (!dim_is_const(window->before[i]) || taps > MOST_TAPS || phases > MOST_PHASES) return false;
  }
  int64_t outputs = planes.constant / taps;
  if (groups >= MANY_GROUPS) return taps == 1 && phases > 1 && dim_hint(node_dim(x, -1)) >= SOME;
  if (phases == 1) return planes.constant <= MAX(2 * inputs, SOME) && outputs <= MIN(MAX(inputs / SOME, FEW), SOME);
  if (MIN(taps, phases) > MOST_STORES) return false;
  bool is_cached = dim_hint(shape_count(&x->shape)) / inputs <= CACHED_PRODUCTS / planes.constant;
  if (taps < phases) return planes.constant <= FEW_PLANES;
  return outputs <= FEW && planes.constant <= MAX(2 * inputs, is_cached ? FEW_PLANES : SOME);
}

// What each input pixel gives through each tap, as [N, groups * O, taps, space...].
static Node *tap_products(Node *x, Node *w, Dim groups) {
  int rank = x->shape.rank;
  Dim channels = dim_div(node_dim(x, 1), groups), pixels = shape_product(&x->shape, 2, rank);
  Shape shape =
      shape_spliced(&x->shape, 1, 2, SHAPE(dim_mul(groups, node_dim(w, 1)), shape_product(&w->shape, 2, rank)));
  w = g_reshape(w, SHAPE(groups, channels, shape_product(&w->shape, 1, rank)));
  x = g_reshape(x, SHAPE(node_dim(x, 0), groups, channels, pixels));
  if (dim_is(channels, 1)) return g_reshape(g_mul(swap_last_axes(w), x), shape);
  return g_reshape(g_matmul(swap_last_axes(w), x), shape);
}

// One GEMM and then col2im: each phase is a sum of shifted planes of products, and is stored with the stride. Phases
// without taps keep the bias.
static Node *sum_tap_products(Node *products, const SlidingWindow *window, Node *bias) {
  Graph *graph = products->graph;
  Shape axes = graph_axes(graph, window->rank + 2), shape = shape_of(2, products->shape.dims);
  int64_t phases = 1;
  for (int i = 0; i < window->rank; i++) shape_push(&shape, window->output[i]), phases *= window->stride[i];
  bias = bias ? with_trailing_axes(g_broadcast(bias, SHAPE(shape.dims[1])), window->rank + 1) : NULL;
  Node *y = g_broadcast(bias ? bias : number_like(products, 0), shape);
  for (int64_t phase = 0; phase < phases; phase++) {
    Node *sum = NULL;
    Shape part = shape, to = axes;
    for (int64_t tap = 0; tap < node_dim(products, 2).constant; tap++) {
      Shape from = shape_spliced(&axes, 2, 2, SHAPE(dim_const(tap)));
      bool lands = true;
      for (int64_t i = window->rank - 1, phase_rest = phase, tap_rest = tap; i >= 0; i--) {
        int64_t stride = window->stride[i], first = phase_rest % stride;
        int64_t shift = first + window->before[i].constant - tap_rest % window->size[i] * window->dilation[i];
        lands &= shift % stride == 0;
        from.dims[i + 3] = dim_plus(axes.dims[i + 2], shift / stride);
        to.dims[i + 2] = dim_plus(dim_times(axes.dims[i + 2], stride), first);
        part.dims[i + 2] = dim_div(dim_plus(window->output[i], stride - 1 - first), dim_const(stride));
        phase_rest /= stride, tap_rest /= window->size[i];
      }
      if (lands) sum = plus_optional(g_padded_view(products, part, from, NULL), sum ? sum : bias);
    }
    if (sum) y = phases == 1 ? sum : g_scatter(y, sum, to, (Node *[MAX_RANK]){0}, MAP_NONE);
  }
  return y;
}

static void lower_conv_transpose(Op *op) {
  Node *x = in(op, 0), *w = in(op, 1);
  SlidingWindow window = transposed_window(op, x, w);
  ConvWindow conv = plain_window(op, window.rank);
  REQUIRE(dim_decide_eq(node_dim(x, 1), node_dim(w, 0)), "the weights %s do not fit the input %s",
          shape_string(op->arena, &w->shape), shape_string(op->arena, &x->shape));
  if (is_for_cpu(op) && suits_col2im(x, w, &window, conv.groups)) {
    out(op, 0, sum_tap_products(tap_products(x, w, dim_const(conv.groups)), &window, in_optional(op, 2)));
    return;
  }
  Shape shape = SHAPE(node_dim(x, 0));
  for (int i = 0; i < window.rank; i++)
    shape_push(&shape, dim_plus(node_dim(x, i + 2), (window_span(&window, i) - 1) / window.stride[i]));
  shape_push(&shape, dim_const(conv.groups));
  for (int i = 0; i < window.rank; i++) shape_push(&shape, dim_const(window.stride[i]));
  shape_push(&shape, node_dim(w, 1));
  TransposedConv whole = {.x = channels_last(x), .w = w, .window = window, .conv = conv, .shape = shape};
  Node *y = g_interleave_phases(convolve_phases(whole, 0), window.rank);
  for (int i = 0; i < window.rank; i++) {
    Dim growth = dim_sub(dim_add(window.before[i], window.output[i]), node_dim(y, i + 1));
    y = g_pad(y, i + 1, dim_times(window.before[i], -1), growth, NULL);
  }
  out(op, 0, biased_channels_first(y, in_optional(op, 2)));
}

const Operator gemm_operators[] = {
    {"Conv", "", 1, 22, lower_conv, 0, "X W B -> Y : ceil_mode=0 group " WINDOW_ATTRIBUTES},
    {"ConvTranspose", "", 1, 22, lower_conv_transpose, 0,
     "X W B -> Y : group output_padding output_shape " WINDOW_ATTRIBUTES},
    {"Gemm", "", 1, 29, lower_gemm, 0, "A B ~C -> Y : alpha beta ~broadcast transA transB"},
    {"MatMul", "", 1, 13, lower_mat_mul, 0, "A B -> Y"},
    {0},
};
