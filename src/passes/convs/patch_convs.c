// Turns a conv whose windows tile the image, such as a 1x1 conv or a patch embedding, into a matmul on a view.
#include "graph/narrow_groups.h"
#include "passes/pass.h"

static bool tiles_image(const Node *conv) {
  const ConvWindow *window = &conv->conv;
  for (int i = 0; i < window->rank; i++) {
    Dim taps = node_dim(conv->inputs[1], 1 + i);
    if (!dim_is(taps, window->stride[i]) || window->pad[i] || (window->dilation[i] > 1 && !dim_is(taps, 1)))
      return false;
    // Padding after the image would need a copy of it.
    if (dim_proves_le(dim_plus(node_dim(conv->inputs[0], 1 + i), 1), node_dim(conv, 1 + i))) return false;
  }
  return window->groups == 1;
}

static Node *rewrite_conv(void *context, const Node *old, Node *node) {
  (void)old;
  const PassTarget *pass = context;
  if (node->prim != PRIM_CONV || !tiles_image(node)) return node;
  // The matmul would need a copy of the image's colours.
  return conv_is_gathered(node, pass->target, gemm_operand_type(node, pass->target, pass->precision))
             ? node
             : g_decompose(node);
}

void turn_patch_convs_into_matmuls(Graph *graph, const Target *target, Precision precision) {
  graph_rewrite(graph, rewrite_conv, &(PassTarget){target, precision});
}
