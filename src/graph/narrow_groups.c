// Merges the narrow groups of a convolution, or leaves them to the direct and the gathering kernel.
#include "graph/narrow_groups.h"

#include "graph/build.h"

// Well within what the halo convolution accepts, and what fits in any shared memory.
enum { MAX_MERGED_TAPS = 49, MAX_MERGED_REACH = 32 };
enum { MAX_COLOURS = 4, MAX_COLOUR_DEPTH = 32 }; // the channels of an image, and their product with the taps
enum { MANY_WEIGHTS = 1200, MANY_OUTPUTS = 1 << 22 };

int conv_merged_groups(const Node *conv, const Target *target, DType operand) {
  if (conv->prim != PRIM_CONV || conv->conv.rank < 2 || conv->is_constant || !conv->inputs[1]->is_constant) return 1;
  if (target->is_portable || !target->has_cp_async || !dtype_is_half(operand)) return 1;
  const ConvWindow *window = &conv->conv;
  const Node *w = conv->inputs[1];
  int64_t channels = node_dim(w, -1).constant, taps = 1;
  if ((channels != 4 && channels != 8) || node_dim(w, 0).constant != channels * window->groups) return 1;
  for (int i = window->rank - 2; i < window->rank; i++) {
    taps *= node_dim(w, 1 + i).constant;
    if (window->stride[i] > 1 || node_dim(w, 1 + i).constant * window->dilation[i] > MAX_MERGED_REACH) return 1;
  }
  int merged = MERGED_GROUP_CHANNELS / (int)channels;
  return taps > 1 && taps <= MAX_MERGED_TAPS && window->groups % merged == 0 ? merged : 1;
}

bool conv_is_gathered(const Node *conv, const Target *target, DType operand) {
  enum { MOST_DEPTH = 256, FEWEST_FILTERS = 8, FEWEST_OUTPUTS = 1 << 20 }; // fewer do not repay the setup
  if (conv->prim != PRIM_CONV || target->is_portable || !target->mma_k || !dtype_is_half(operand)) return false;
  const Node *w = conv->inputs[1];
  if (conv->conv.groups > 1 || operand != conv->type || is_float8_gemm(conv) || !dim_is_const(shape_count(&w->shape)))
    return false;
  int64_t depth = shape_product(&w->shape, 1, w->shape.rank).constant, taps = conv->conv.rank == 1;
  for (int i = 0; i < conv->conv.rank; i++) {
    if (conv->conv.dilation[i] > 1) return false;
    taps += node_dim(w, 1 + i).constant;
  }
  return node_dim(w, -1).constant <= MAX_COLOURS && depth <= MOST_DEPTH && taps <= MAX_GATHERED_TAPS &&
         node_dim(w, 0).constant >= FEWEST_FILTERS && dim_hint(shape_count(&conv->shape)) >= FEWEST_OUTPUTS;
}

bool conv_is_direct(const Node *conv, const Target *target, DType operand) {
  if (conv->prim != PRIM_CONV || target->is_cpu || !dtype_is_float(operand) || is_float8_gemm(conv)) return false;
  const Node *w = conv->inputs[1];
  int64_t channels = node_dim(w, -1).constant, depth = shape_product(&w->shape, 1, w->shape.rank).constant;
  if (conv_is_depthwise(conv) || conv_is_gathered(conv, target, operand)) return true;
  // An image that must be narrowed is copied anyway, and that copy can unfold its windows for tensor cores.
  // With many weights and pixels, FMA takes longer than such a copy.
  bool is_heavy = target->mma_k && dtype_is_half(operand) && depth * node_dim(w, 0).constant >= MANY_WEIGHTS &&
                  dim_hint(shape_count(&conv->shape)) >= MANY_OUTPUTS;
  if (conv->conv.groups == 1)
    return channels <= MAX_COLOURS && depth <= MAX_COLOUR_DEPTH && operand == conv->type && !is_heavy;
  return channels < MERGED_GROUP_CHANNELS && conv_merged_groups(conv, target, operand) == 1;
}

Node *block_diagonal_weights(const Node *conv, int merged) {
  Node *w = conv->inputs[1];
  int last = w->shape.rank - 1;
  Dim channels = node_dim(w, last);
  Shape shape = w->shape, at = graph_axes(w->graph, w->shape.rank);
  shape.dims[last] = dim_times(channels, merged);
  at.dims[last] = dim_sub(at.dims[last], dim_mul(dim_mod(dim_div(at.dims[0], channels), dim_const(merged)), channels));
  return g_padded_view(w, shape, at, NULL);
}

Node *conv_as_depthwise(Node *conv, int lanes) {
  enum { MOST_INPUTS = 4, FEWEST_TAPS = 9 };
  Node *x = conv->inputs[0], *w = conv->inputs[1];
  ConvWindow window = conv->conv;
  Dim inputs = node_dim(w, -1), outputs = node_dim(w, 0), each = dim_div(outputs, dim_const(window.groups));
  if (window.rank != 2 || conv_is_depthwise(conv) || inputs.constant > MOST_INPUTS || each.constant * 4 > lanes ||
      outputs.constant < lanes || window.dilation[0] > 1 || shape_product(&w->shape, 1, 3).constant < FEWEST_TAPS)
    return conv;
  Dim batch = node_dim(x, 0), height = node_dim(x, 1), width = node_dim(x, 2);
  Shape axes = graph_axes(x->graph, 6);
  Node *lines =
      g_view(x, SHAPE(batch, height, inputs, width, dim_const(window.groups), each),
             SHAPE(axes.dims[0], axes.dims[1], axes.dims[3], dim_add(dim_mul(axes.dims[4], inputs), axes.dims[2])));
  w = g_reshape(g_move_axis(w, 3, 2), SHAPE(outputs, dim_mul(node_dim(w, 1), inputs), node_dim(w, 2), dim_const(1)));
  window.groups = (int)outputs.constant;
  window.stride[0] *= (int)inputs.constant;
  window.pad[0] *= (int)inputs.constant;
  return g_conv(g_reshape(lines, SHAPE(batch, dim_mul(height, inputs), width, outputs)), w, window,
                &conv->shape.dims[1]);
}
