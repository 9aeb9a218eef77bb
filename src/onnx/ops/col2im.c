// Operators that put windows back into an image: Col2Im and MaxUnpool.
#include "onnx/lower/compose.h"
#include "onnx/lower/window.h"

// Each pixel sums, over the taps, the one window that puts that tap on it.
static void lower_col2im(Op *op) {
  Graph *graph = op->graph;
  Node *columns = in_ranked(op, 0, 3);
  Shape space = in_shape(op, 1), block = in_shape(op, 2), filter = SHAPE(dim_const(1), dim_const(1));
  REQUIRE(space.rank == block.rank && dim_hint(shape_count(&block)) > 0, "the block %s does not fit the image %s",
          shape_string(op->arena, &block), shape_string(op->arena, &space));
  Dim tap_count = dim_const(dim_specialize(shape_count(&block)));
  Shape image = SHAPE(node_dim(columns, 0), dim_div(node_dim(columns, 1), tap_count)), source = image;
  for (int i = 0; i < space.rank; i++) {
    shape_push(&image, space.dims[i]);
    shape_push(&filter, block.dims[i]);
  }
  SlidingWindow window = window_over(op, &image, g_literal(graph, DT_F32, filter, (Scalar){0}));

  // Without dilation, only every stride-th tap along an axis can land on a given pixel, so only those are visited.
  Shape terms = image, taps = shape_of_ints(window.rank, window.size), visited = taps;
  for (int i = 0; i < window.rank; i++)
    if (window.dilation[i] == 1) visited.dims[i] = dim_ceil_div(taps.dims[i], dim_const(window.stride[i]));
  shape_push(&terms, shape_count(&visited));
  shape_push(&source, tap_count);
  Shape at = SHAPE(graph_axis(graph, 0), graph_axis(graph, 1), graph_axis(graph, image.rank));
  Shape tap = shape_unflatten(&visited, at.dims[2]);
  Dim miss = dim_const(0); // positive where the tap adds nothing to the pixel
  for (int i = 0; i < window.rank; i++) {
    Dim pixel = dim_add(graph_axis(graph, 2 + i), window.before[i]), stride = dim_const(window.stride[i]);
    shape_push(&source, window.output[i]);
    if (window.dilation[i] == 1) {
      shape_push(&at, dim_sub(dim_div(pixel, stride), tap.dims[i]));
      tap.dims[i] = dim_add(dim_mod(pixel, stride), dim_mul(tap.dims[i], stride));
      if (window.size[i] % window.stride[i]) miss = dim_add(miss, dim_div(tap.dims[i], taps.dims[i]));
    } else {
      Dim corner = dim_sub(pixel, dim_times(tap.dims[i], window.dilation[i]));
      shape_push(&at, dim_div(corner, stride));
      miss = dim_add(miss, dim_mod(corner, stride));
    }
  }
  at.dims[2] = shape_flatten(&taps, &tap);
  Node *values = g_padded_view(g_reshape(columns, source), terms, at, NULL), *zero = number_like(values, 0);
  if (!dim_is(miss, 0)) values = g_select(g_with_number(MAP_EQ, g_iota(graph, terms, miss), 0), values, zero);
  out(op, 0, g_reshape(g_reduce(MAP_ADD, values, 1U << image.rank), image));
}

// The indices count in the flattened output, whose shape is output_shape or else what the attributes imply.
static void lower_max_unpool(Op *op) {
  Node *x = in(op, 0), *indices = flattened(in(op, 1));
  REQUIRE(x->shape.rank > 2, "the input %s has no spatial axis", shape_string(op->arena, &x->shape));
  SlidingWindow window = window_attributes(op, x->shape.rank - 2, NULL);
  Shape shape = x->shape;
  for (int i = 0; i < window.rank; i++) {
    Dim padded = dim_plus(dim_times(dim_plus(shape.dims[2 + i], -1), window.stride[i]), window.size[i]);
    shape.dims[2 + i] = dim_sub(padded, dim_add(window.before[i], window.after[i]));
  }
  if (has_input(op, 2)) shape = in_shape(op, 2);
  REQUIRE(shape.rank == x->shape.rank, "output_shape must have %d elements, but has %d", x->shape.rank, shape.rank);
  Node *blank = g_literal(op->graph, x->type, SHAPE(shape_count(&shape)), (Scalar){0});
  out(op, 0, g_reshape(g_scatter(blank, flattened(x), graph_axes(op->graph, 1), &indices, MAP_NONE), shape));
}

const Operator col2im_operators[] = {
    {"Col2Im", "", 18, 18, lower_col2im, 0,
     "input image_shape block_shape -> output : auto_pad=NOTSET ceil_mode=0 dilations !kernel_shape pads "
     "strides"},
    {"MaxUnpool", "", 9, 22, lower_max_unpool, 0,
     "X I output_shape -> output : auto_pad=NOTSET dilations=1 kernel_shape pads strides"},
    {0},
};
