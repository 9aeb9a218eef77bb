// Operators that move an image's pixels by a computed grid: GridSample, AffineGrid and DeformConv.
#include "onnx/lower/window.h"
#include "onnx/ops/parts.h"
#include "onnx/ops/sampling.h"

// From the range [-1, 1] to pixels.
static Node *denormalized(Node *coordinate, Dim size, bool align_corners) {
  Node *span = dim_as(coordinate->graph, dim_plus(size, -(int)align_corners), coordinate->type);
  Node *doubled = g_mul(g_with_number(MAP_ADD, coordinate, 1), span);
  return g_with_number(MAP_MUL, g_with_number(MAP_SUB, doubled, !align_corners), 0.5);
}

static void lower_grid_sample(Op *op) {
  static const Filter FILTERS[] = {FILTER_LINEAR, FILTER_LINEAR, FILTER_NEAREST, FILTER_CUBIC, FILTER_CUBIC};
  Node *x = in(op, 0), *grid = g_cast(in_ranked(op, 1, x->shape.rank), sampling_type(x));
  int rank = x->shape.rank - 2;
  REQUIRE(rank > 0 && dim_decide_eq(node_dim(grid, -1), dim_const(rank)), "the grid %s does not fit the input %s",
          shape_string(op->arena, &grid->shape), shape_string(op->arena, &x->shape));
  bool align_corners = attr_int(op, "align_corners", 0);
  Sampling sampling = {.source = x,
                       .shape = SHAPE(node_dim(x, 0), node_dim(x, 1)),
                       .at = graph_axes(op->graph, x->shape.rank),
                       .rank = rank,
                       .filter = FILTERS[attr_choice(op, "mode")],
                       .border = (Border)attr_choice(op, "padding_mode"),
                       .combine = MAP_ADD};
  if (sampling.border == BORDER_MIRROR_EDGE && align_corners) sampling.border = BORDER_MIRROR_CENTER;
  for (int i = 0; i < rank; i++) {
    shape_push(&sampling.shape, node_dim(grid, 1 + i));
    Node *coordinate = insert_axis(pick(grid, rank + 1, rank - 1 - i), 1);
    sampling.coordinates[i] = denormalized(coordinate, node_dim(x, 2 + i), align_corners);
  }
  out(op, 0, g_cast(sample(sampling), x->type));
}

// Each pixel's place in the range [-1, 1].
static Node *normalized_positions(Graph *graph, Dim size, DType type, bool align_corners) {
  Dim span = dim_max(dim_plus(size, -(int)align_corners), dim_const(1));
  Dim offset = dim_sub(dim_plus(dim_times(graph_axis(graph, 0), 2), !align_corners), span);
  Node *offsets = g_cast(g_iota(graph, SHAPE(size), offset), type);
  return g_div(offsets, dim_as(graph, span, type));
}

static void lower_affine_grid(Op *op) {
  Shape size = in_shape(op, 1);
  int rank = size.rank - 2;
  REQUIRE(rank == 2 || rank == 3, "the size must have 4 or 5 elements, but has %d", size.rank);
  Node *theta = g_broadcast(widened(in_ranked(op, 0, 3)), SHAPE(size.dims[0], dim_const(rank), dim_const(rank + 1)));
  for (int i = 0; i < rank; i++) theta = insert_axis(theta, 1);
  Node *grid = number_like(theta, 0);
  for (int column = 0; column < rank; column++) {
    int axis = rank - column;
    Node *place = normalized_positions(op->graph, size.dims[axis + 1], theta->type, attr_int(op, "align_corners", 0));
    place = along_axis(place, axis, rank + 2);
    grid = g_add(grid, g_mul(place, pick(theta, rank + 2, column)));
  }
  out(op, 0, g_cast(g_add(grid, pick(theta, rank + 2, rank)), in(op, 0)->type));
}

static Dim group_count(const Op *op, const char *name) {
  int64_t count = attr_int(op, name, 1);
  REQUIRE(count > 0, "attribute '%s' must be positive", name);
  return dim_const(count);
}

// [N, offset groups, channels of one, taps, pixels]: what each tap of each window reads.
static Node *deformed_windows(Op *op, Node *x, const SlidingWindow *window) {
  Graph *graph = op->graph;
  Shape taps = shape_of_ints(window->rank, window->size), pixels = shape_of(window->rank, window->output);
  Dim batch = node_dim(x, 0), groups = group_count(op, "offset_group"), channels = dim_div(node_dim(x, 1), groups);
  Shape grouped = SHAPE(batch, groups, channels);
  for (int i = 0; i < window->rank; i++) shape_push(&grouped, node_dim(x, 2 + i));
  Shape shared = SHAPE(batch, groups, dim_const(1), shape_count(&taps), shape_count(&pixels));
  Sampling sampling = {.source = g_reshape(x, grouped),
                       .shape = SHAPE(batch, groups, channels, shared.dims[3], shared.dims[4]),
                       .at = graph_axes(graph, grouped.rank),
                       .rank = window->rank,
                       .filter = FILTER_LINEAR,
                       .border = BORDER_ZEROS,
                       .combine = MAP_ADD};
  Node *offsets = g_reshape(g_cast(in(op, 2), sampling_type(x)), SHAPE(batch, groups, dim_const(1), shared.dims[3],
                                                                       dim_const(window->rank), shared.dims[4]));
  Shape tap = shape_unflatten(&taps, graph_axis(graph, 3)), pixel = shape_unflatten(&pixels, graph_axis(graph, 4));
  for (int i = 0; i < window->rank; i++) {
    Dim corner = dim_sub(dim_times(pixel.dims[i], window->stride[i]), window->before[i]);
    Node *regular = g_iota(graph, shared, dim_add(corner, dim_times(tap.dims[i], window->dilation[i])));
    regular = g_cast(regular, offsets->type);
    sampling.coordinates[i] = g_add(regular, pick(offsets, 4, i));
  }
  Node *values = sample(sampling);
  if (has_input(op, 4)) values = g_mul(values, g_reshape(g_cast(in(op, 4), values->type), shared));
  return g_cast(values, x->type);
}

static void lower_deform_conv(Op *op) {
  Node *x = in(op, 0), *w = in_ranked(op, 1, x->shape.rank);
  SlidingWindow window = window_over(op, &x->shape, w);
  Node *windows = deformed_windows(op, x, &window);
  Dim groups = group_count(op, "group"), depth = shape_product(&w->shape, 1, w->shape.rank);
  Node *columns = g_reshape(windows, SHAPE(node_dim(x, 0), groups, depth, node_dim(windows, 4)));
  Node *y = g_batched_matmul(g_reshape(w, SHAPE(groups, dim_div(node_dim(w, 0), groups), depth)), columns);
  Shape shape = SHAPE(node_dim(x, 0), node_dim(w, 0));
  for (int i = 0; i < window.rank; i++) shape_push(&shape, window.output[i]);
  y = g_reshape(y, shape);
  out(op, 0, has_input(op, 3) ? g_add(y, along_axis(in_ranked(op, 3, 1), 1, shape.rank)) : y);
}

#define GRID_SAMPLE                                                                                                    \
  "X grid -> Y : align_corners mode=linear|bilinear|nearest|cubic|bicubic "                                            \
  "padding_mode=zeros|border|reflection"

const Operator warp_operators[] = {
    {"AffineGrid", "", 20, 20, lower_affine_grid, 0, "theta size -> grid : align_corners"},
    {"DeformConv", "", 19, 22, lower_deform_conv, 0,
     "X W offset B mask -> Y : auto_pad=NOTSET ceil_mode=0 dilations group kernel_shape offset_group pads "
     "strides"},
    {"GridSample", "", 16, 22, lower_grid_sample, 0, GRID_SAMPLE},
    {"GridSample", MICROSOFT_DOMAIN, 1, 1, lower_grid_sample, 0, GRID_SAMPLE},
    {0},
};
