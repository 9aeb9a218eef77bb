// Pools: a view with an axis for each of the window's, reduced over those.
#include <math.h>

#include "onnx/lower/compose.h"
#include "onnx/lower/window.h"

enum { POOL_MAX, POOL_AVERAGE, POOL_NORM };
enum { LONGEST_UNCUT = 40 };

static Dim window_start(Graph *graph, const SlidingWindow *window, int axis) {
  return dim_sub(dim_times(graph_axis(graph, axis + 2), window->stride[axis]), window->before[axis]);
}

// [N, C, outputs..., window...]
static Node *windows_of(Node *x, const SlidingWindow *window, Node *fill) {
  Shape shape = x->shape, at = graph_axes(x->graph, shape.rank);
  for (int i = 0; i < window->rank; i++) {
    shape.dims[i + 2] = window->output[i];
    shape_push(&shape, dim_const(window->size[i]));
    Dim offset = dim_times(graph_axis(x->graph, shape.rank - 1), window->dilation[i]);
    at.dims[i + 2] = dim_add(window_start(x->graph, window, i), offset);
  }
  return g_padded_view(x, shape, at, fill);
}

static unsigned window_axes(const SlidingWindow *window) { return axes_from(window->rank + 2, 2 * window->rank + 2); }

// A long window that slides along one axis is cut into runs, which its neighbours share. That takes about twice the
// root of its length in taps. `line` has the size 1 along all other axes.
static Node *pooled_line(MapOp op, Node *x, SlidingWindow line, int axis, Node *fill) {
  unsigned axes = window_axes(&line);
  int64_t size = line.size[axis], run = (int64_t)sqrt((double)size), whole = size / run * run;
  if (size <= LONGEST_UNCUT || line.dilation[axis] > 1 || line.stride[axis] * 2 > run ||
      dim_hint(line.output[axis]) < size || dtype_is_half(x->type))
    return drop_axes(g_reduce(op, windows_of(x, &line, fill), axes), axes);
  SlidingWindow inner = line, outer = line, rest = line;
  inner.size[axis] = run, inner.stride[axis] = 1;
  inner.output[axis] = dim_plus(dim_times(dim_plus(line.output[axis], -1), line.stride[axis]), whole - run + 1);
  outer.size[axis] = size / run, outer.dilation[axis] = run, outer.before[axis] = dim_const(0);
  Node *total = pooled_line(op, pooled_line(op, x, inner, axis, fill), outer, axis, fill);
  rest.size[axis] = size - whole, rest.before[axis] = dim_plus(line.before[axis], -whole);
  return whole == size ? total : g_binary(op, total, pooled_line(op, x, rest, axis, fill));
}

// Large windows that overlap are reduced along one axis after another, which visits far fewer taps.
// The CPU does that within one step, for float32.
static Node *pooled(MapOp op, Node *x, const SlidingWindow *window, Node *fill, bool is_cpu) {
  enum { FEW_TAPS = 81 };
  double at_once = 1, by_axes = 0;
  for (int i = window->rank - 1; i >= 0; i--) {
    at_once *= (double)window->size[i];
    by_axes = by_axes * (double)window->stride[i] + (double)window->size[i];
  }
  unsigned axes = window_axes(window);
  if (window->rank == 1) return pooled_line(op, x, *window, 0, fill);
  double last = (double)window->size[window->rank - 1];
  bool is_one_step = is_cpu && x->type == DT_F32 && MAX(last, at_once / last) <= LONGEST_UNCUT;
  if (is_one_step || at_once <= FEW_TAPS || at_once < 2 * by_axes)
    return drop_axes(g_reduce(op, windows_of(x, window, fill), axes), axes);
  for (int axis = window->rank - 1; axis >= 0; axis--) {
    SlidingWindow line = *window;
    for (int i = 0; i < window->rank; i++) {
      if (i == axis) continue;
      line.size[i] = line.stride[i] = 1;
      line.before[i] = dim_const(0);
      line.output[i] = node_dim(x, i + 2);
    }
    x = pooled_line(op, x, line, axis, fill);
  }
  return x;
}

// Positions within a plane count from the first spatial axis instead of the last.
static Node *column_major(Node *position, const Shape *shape) {
  Graph *graph = position->graph;
  Node *within = number_like(position, 0);
  for (int axis = shape->rank - 1; axis >= 2; axis--) {
    Node *size = g_dim(graph, shape->dims[axis]), *coordinate = g_binary(MAP_REM, position, size);
    within = g_add(g_mul(within, size), coordinate);
    position = g_div(position, size);
  }
  return g_add(g_mul(position, g_dim(graph, shape_product(shape, 2, shape->rank))), within);
}

static void lower_max_pool(Op *op) {
  Node *x = is_for_cpu(op) ? widened(in(op, 0)) : in(op, 0);
  SlidingWindow window = window_over(op, &x->shape, NULL);
  unsigned axes = window_axes(&window);
  Node *lowest = g_literal(op->graph, x->type, (Shape){0}, map_op_identity(MAP_MAX, x->type));
  out(op, 0, g_cast(pooled(MAP_MAX, x, &window, lowest, is_for_cpu(op)), in(op, 0)->type));
  if (!has_output(op, 1)) return;
  Node *windows = windows_of(x, &window, lowest), *greatest = g_reduce(MAP_MAX, windows, axes);
  Node *nowhere = g_dim(op->graph, shape_count(&x->shape));
  Node *places = windows_of(g_reshape(positions(op->graph, shape_count(&x->shape), 0, 1), x->shape), &window, nowhere);
  Node *first = drop_axes(g_reduce(MAP_MIN, g_select(is_extreme(windows, greatest), places, nowhere), axes), axes);
  out(op, 1, attr_int(op, "storage_order", 0) ? column_major(first, &x->shape) : first);
}

// How many of a window's elements along one axis lie in the data, or in the data and its pads.
static Dim counted_elements(const Op *op, const SlidingWindow *window, int axis, Dim size) {
  bool counts_pads = attr_int(op, "count_include_pad", 0);
  bool has_pads = !dim_is(window->before[axis], 0) || !dim_is(window->after[axis], 0);
  Dim all = dim_const(window->size[axis]), step = dim_const(window->dilation[axis]), zero = dim_const(0);
  if ((counts_pads || !has_pads) && !attr_int(op, "ceil_mode", 0)) return all;
  Dim start = window_start(op->graph, window, axis), end = counts_pads ? dim_add(size, window->after[axis]) : size;
  Dim first = counts_pads ? zero : dim_max(dim_ceil_div(dim_sub(zero, start), step), zero);
  return dim_sub(dim_min(dim_ceil_div(dim_sub(end, start), step), all), first);
}

Node *average_pool(Op *op, Node *x, bool counts_overhang) {
  SlidingWindow window = window_over(op, &x->shape, NULL);
  Node *sum = pooled(MAP_ADD, x, &window, NULL, is_for_cpu(op));
  Dim count = dim_const(1);
  for (int i = 0; i < window.rank; i++)
    count = dim_mul(count,
                    counts_overhang ? dim_const(window.size[i]) : counted_elements(op, &window, i, node_dim(x, i + 2)));
  Node *divisor =
      dim_has_index(count) ? g_cast(g_iota(op->graph, sum->shape, count), x->type) : dim_as(op->graph, count, x->type);
  return g_div(sum, divisor);
}

static void lower_average_pool(Op *op) {
  Node *x = in(op, 0);
  out(op, 0, g_cast(average_pool(op, is_for_cpu(op) ? widened(x) : x, false), x->type));
}

static double norm_order(const Op *op) {
  double order = attr_float(op, "p", 2);
  REQUIRE(order > 0, "attribute 'p' must be positive");
  return order;
}

static void lower_lp_pool(Op *op) {
  SlidingWindow window = window_over(op, &in(op, 0)->shape, NULL);
  unsigned axes = window_axes(&window);
  Node *norms = p_norm(op, windows_of(in(op, 0), &window, NULL), axes, norm_order(op));
  out(op, 0, g_cast(drop_axes(norms, axes), in(op, 0)->type));
}

static void lower_global_pool(Op *op) {
  Node *x = in(op, 0);
  REQUIRE(x->shape.rank >= 2, "the input must have a batch and channels");
  unsigned axes = axes_from(2, x->shape.rank);
  if (op->variant == POOL_NORM)
    out(op, 0, g_cast(p_norm(op, x, axes, norm_order(op)), x->type));
  else
    out(op, 0, op->variant == POOL_MAX ? g_reduce(MAP_MAX, x, axes) : mean(x, axes));
}

const Operator pool_operators[] = {
    {"AveragePool", "", 1, 22, lower_average_pool, 0, "X -> Y : ceil_mode count_include_pad " WINDOW_ATTRIBUTES},
    {"GlobalAveragePool", "", 1, 22, lower_global_pool, POOL_AVERAGE, "X -> Y"},
    {"GlobalLpPool", "", 1, 22, lower_global_pool, POOL_NORM, "X -> Y : p"},
    {"GlobalMaxPool", "", 1, 22, lower_global_pool, POOL_MAX, "X -> Y"},
    {"LpPool", "", 1, 22, lower_lp_pool, 0, "X -> Y : ceil_mode p " WINDOW_ATTRIBUTES},
    {"MaxPool", "", 1, 22, lower_max_pool, 0, "X -> Y Indices : ceil_mode ~storage_order " WINDOW_ATTRIBUTES},
    {0},
};
