// Rewrites the convolutions that upsampling is built from: one after a nearest-neighbour resize, and one before a pixel
// shuffle.
#include "passes/pass.h"

enum { MAX_CHAIN = 16, MAX_SHUFFLED = 64, CHANNEL_MULTIPLE = 8, MANY_WEIGHTS = 1 << 20, FEW_PIXELS = 128 };

// How often a view repeats each element of its source along the axis; 0 if it does anything else there.
static int64_t repetitions(const Node *view, int axis) {
  Dim from = node_dim(view->inputs[0], axis), to = node_dim(view, axis);
  int64_t times = dim_hint(to) / dim_hint(from);
  if (!times || !dim_same(dim_times(from, times), to)) return 0;
  Dim expected = dim_is(from, 1) ? dim_const(0) : dim_div(graph_axis(view->graph, axis), dim_const(times));
  return dim_same(view->view.at.dims[axis], expected) ? times : 0;
}

// From w[O, taps..., C] to [phases..., O, coarse taps..., C]. A coarse tap sums the taps that read copies of one pixel.
static Node *phase_weights(Node *w, const int64_t *factors) {
  Graph *graph = w->graph;
  int rank = w->shape.rank - 2;
  Shape shape = {.rank = 3 * rank + 2}, at = {.rank = rank + 2}, merged = w->shape;
  shape.dims[rank] = node_dim(w, 0);
  shape.dims[2 * rank + 1] = node_dim(w, -1);
  at.dims[0] = graph_axis(graph, rank);
  at.dims[rank + 1] = graph_axis(graph, 2 * rank + 1);
  for (int i = 0; i < rank; i++) {
    int tap = rank + 1 + i, copy = 2 * rank + 2 + i;
    shape.dims[i] = shape.dims[copy] = dim_const(factors[i]);
    shape.dims[tap] = merged.dims[1 + i] = dim_const((node_dim(w, 1 + i).constant - 1) / factors[i] + 1);
    at.dims[1 + i] =
        dim_sub(dim_add(dim_times(graph_axis(graph, tap), factors[i]), graph_axis(graph, copy)), graph_axis(graph, i));
    merged.dims[0] = dim_times(merged.dims[0], factors[i]);
  }
  return g_reshape(g_reduce(MAP_ADD, g_padded_view(w, shape, at, NULL), ((1U << rank) - 1) << (2 * rank + 2)), merged);
}

// The outputs that share a remainder by the scale are a phase, which is a convolution of the image before the resize
// with a smaller window. For a scale of 2 and a 3x3 window that takes 4 products in place of 9, and no enlarged image.
static Node *convolve_by_phases(const Node *conv) {
  Node *image = conv->inputs[0], *w = conv->inputs[1];
  if (!node_is_view(image, VIEW_TRANSPOSE) || conv->conv.groups > 1) return NULL;
  const Node *resized = image->inputs[0];
  if (!node_is_view(resized, VIEW_INDEX) || resized->inputs[0]->shape.rank != image->shape.rank) return NULL;
  ConvWindow window = conv->conv;
  const int *order = image->view.order;
  int rank = window.rank;
  if (repetitions(resized, order[0]) != 1 || repetitions(resized, order[rank + 1]) != 1) return NULL;
  int64_t factors[MAX_CONV_RANK], crops[MAX_CONV_RANK];
  Shape shape = conv->shape;
  for (int i = 0; i < rank; i++) {
    factors[i] = repetitions(resized, order[1 + i]);
    // Otherwise some phases would need taps of zero, which would carry a NaN to outputs that it does not reach.
    if (!factors[i] || (node_dim(w, 1 + i).constant - 1) % factors[i]) return NULL;
    if (window.stride[i] > 1 || window.dilation[i] > 1 || window.pad[i] < 0) return NULL;
    window.pad[i] = (int)ceil_div(window.pad[i], factors[i]);
    crops[i] = factors[i] * window.pad[i] - conv->conv.pad[i];
    shape.dims[1 + i] = dim_ceil_div(dim_plus(node_dim(conv, 1 + i), crops[i]), dim_const(factors[i]));
  }
  if (dim_is(shape_product(&w->shape, 1, rank + 1), 1)) return NULL;
  // The phases have more weights together, and on a small image reading those is what takes the time.
  if (dim_hint(shape_count(&w->shape)) > MANY_WEIGHTS && dim_hint(shape_product(&shape, 0, rank + 1)) < FEW_PIXELS)
    return NULL;
  Node *phases = g_conv(g_transpose(resized->inputs[0], order), phase_weights(w, factors), window, &shape.dims[1]);
  shape.dims[rank + 1] = dim_const(1);
  for (int i = 0; i < rank; i++) shape_push(&shape, dim_const(factors[i]));
  shape_push(&shape, node_dim(conv, -1));
  Node *y = g_interleave_phases(g_reshape(phases, shape), rank);
  for (int i = 0; i < rank; i++) y = g_slice(y, 1 + i, dim_const(crops[i]), node_dim(conv, 1 + i), 1);
  return y;
}

// If a reshape splits the conv's channels into [C, block...] and a transpose moves the block away, gives its size.
static int64_t shuffled_block(const GraphUses *uses, const Node *conv) {
  const Node *node = conv;
  for (int axis = conv->shape.rank - 1, length = 0; length < MAX_CHAIN; length++) {
    // Of the several users that an activation may have, the last one ends it.
    const Node *user = uses->users[node->id].items[user_count(uses, node) - 1];
    if (!user || (user->prim != PRIM_MAP && !is_rearrangement(user))) return 0;
    int next = user->prim == PRIM_MAP ? axis : follow_axis(user, axis);
    if (next < 0) {
      const Node *transpose = uses->users[user->id].items[0];
      if (!transpose || !node_is_view(transpose, VIEW_TRANSPOSE) || axis + 2 >= user->shape.rank) return 0;
      Dim channels = node_dim(user, axis), all = node_dim(conv, -1);
      bool is_split = dim_is_const(channels) && all.constant % channels.constant == 0 &&
                      dim_same(shape_product(&user->shape, 0, axis), shape_product(&node->shape, 0, axis));
      bool is_moved = transpose->view.order[axis] == axis && transpose->view.order[axis + 1] > axis + 1 &&
                      user->shape.rank == 2 * node->shape.rank - 2;
      return is_split && is_moved && channels.constant % CHANNEL_MULTIPLE == 0 ? all.constant / channels.constant : 0;
    }
    axis = next;
    node = user;
  }
  return 0;
}

// Swaps the two factors [outer, inner] of an axis.
static Node *swap_factors(Node *x, int axis, Dim outer, Dim inner) {
  Shape split = {0};
  for (int i = 0; i < x->shape.rank; i++) {
    if (i == axis) shape_push(&split, outer);
    shape_push(&split, i == axis ? inner : node_dim(x, i));
  }
  return g_reshape(g_move_axis(g_reshape(x, split), axis, axis + 1), x->shape);
}

// Reorders the weights so that neighbouring accumulators are neighbouring channels of one pixel after the shuffle.
static Node *order_for_shuffle(const Node *conv, int64_t block) {
  Dim channels = dim_const(node_dim(conv, -1).constant / block);
  Node *operands[] = {conv->inputs[0], swap_factors(conv->inputs[1], 0, channels, dim_const(block))};
  return swap_factors(g_rebuild(conv, operands), conv->shape.rank - 1, dim_const(block), channels);
}

static Node *rewrite_conv(GraphUses *uses, const Node *old, Node *node) {
  if (old->prim != PRIM_CONV || node->prim != PRIM_CONV || !has_constant_weights(node) || !dtype_is_float(node->type))
    return node;
  Node *phases = convolve_by_phases(node);
  int64_t taps = dim_hint(shape_product(&node->inputs[1]->shape, 1, node->shape.rank - 1));
  if (phases && can_sum_weights(uses->context, node, taps)) return phases;
  int64_t block = node->conv.groups == 1 ? shuffled_block(uses, old) : 0;
  return block > 1 && block <= MAX_SHUFFLED ? order_for_shuffle(node, block) : node;
}

void rewrite_upsampling_convs(Graph *graph, const Target *target, Precision precision) {
  rewrite_with_uses(graph, rewrite_conv, &(PassTarget){target, precision});
}
