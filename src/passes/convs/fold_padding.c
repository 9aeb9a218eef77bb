// Folds explicit zero padding before a convolution into the convolution's own padding.
#include "passes/pass.h"

// The zeros that a padded view puts before an axis; false unless it shows that axis of its source whole and in order.
static bool zeros_before(const Node *pad, int axis, int64_t *count) {
  Dim own = dim_is(node_dim(pad, axis), 1) ? dim_const(0) : graph_axis(pad->graph, axis);
  Dim before = dim_sub(own, pad->view.at.dims[axis]);
  *count = before.constant;
  return dim_is_const(before) && before.constant >= 0 &&
         dim_proves_le(dim_add(before, node_dim(pad->inputs[0], axis)), node_dim(pad, axis));
}

// The image without its outermost padding, which is added to the window; or NULL.
static Node *strip_padding(Node *image, ConvWindow *window) {
  bool is_transposed = node_is_view(image, VIEW_TRANSPOSE);
  Node *pad = is_transposed ? image->inputs[0] : image;
  if (!node_is_view(pad, VIEW_PAD) || !node_is_number(pad->inputs[1], 0) || pad->view.at.rank != pad->shape.rank)
    return NULL;
  Node *source = pad->inputs[0];
  ConvWindow wider = *window;
  for (int i = 0; i < image->shape.rank; i++) {
    int axis = is_transposed ? image->view.order[i] : i;
    int64_t before;
    if (!zeros_before(pad, axis, &before)) return NULL;
    if (i == 0 || i > window->rank) {
      if (!dim_same(node_dim(pad, axis), node_dim(source, axis))) return NULL;
    } else {
      if (before > (int64_t)INT16_MAX - wider.pad[i - 1]) return NULL;
      wider.pad[i - 1] += (int)before;
    }
  }
  *window = wider;
  return is_transposed ? g_transpose(source, image->view.order) : source;
}

static Node *fold(void *context, const Node *old, Node *conv) {
  (void)context, (void)old;
  if (conv->prim != PRIM_CONV) return conv;
  ConvWindow window = conv->conv;
  Node *image = conv->inputs[0];
  for (Node *stripped; (stripped = strip_padding(image, &window));) image = stripped;
  return g_conv(image, conv->inputs[1], window, &conv->shape.dims[1]);
}

void fold_conv_padding(Graph *graph) { graph_rewrite(graph, fold, NULL); }
