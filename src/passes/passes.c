// The order of the passes.
#include "graph/forest/forest.h"
#include "passes/pass.h"

static Node *decompose_forest(void *context, const Node *old, Node *node) {
  (void)context, (void)old;
  return node->prim == PRIM_FOREST ? forest_decompose(node->inputs[0], node->forest) : node;
}

void passes_run(Graph *graph, const Target *target, Precision precision, bool optimize) {
  if (!target->is_cpu || !optimize) graph_rewrite(graph, decompose_forest, NULL);
  legalize_cells(graph, target, precision, optimize);
  if (target->lacks_float64) avoid_float64(graph);
  if (optimize) {
    recognize_attention(graph, target, precision);
    hoist_sliced_matmuls(graph);
    fold_conv_padding(graph);
  }
  use_integer_gemms(graph, target);
  if (optimize) {
    fold_channel_scales(graph, target, precision);
    merge_summed_convs(graph, target, precision);
    rewrite_upsampling_convs(graph, target, precision);
    nest_concats(graph);
    turn_patch_convs_into_matmuls(graph, target, precision);
    choose_forms_of_products(graph, precision);
    if (!target->is_cpu) pad_odd_heads(graph, target, precision);
    // By now attention has taken the scales of queries and keys, and each bias directly follows its matmul.
    merge_sibling_matmuls(graph, target);
    index_gathered_weights(graph, target);
  }
  if (optimize && !target->is_cpu) {
    use_float8_gemms(graph, target, precision);
    view_rotations(graph);
    split_gated_depthwise_convs(graph);
    remove_regular_indices(graph);
    fold_channel_gates(graph, target, precision);
    pad_odd_channels(graph, target, precision);
    sort_crowded_scatters(graph, target);
    split_long_sorts(graph);
    split_long_scans(graph);
  }
  if (optimize && target->is_cpu) {
    split_grouped_reductions(graph);
    reshape_thin_gemms(graph, target);
  }
  legalize(graph, target, precision, optimize);
  // No earlier pass knows that the rows of a block-scaled operand end in scales.
  if (optimize && target->has_block_scales) use_block_scaled_matmuls(graph, precision);
  if (optimize && !target->is_cpu && (!target->is_portable || target->has_fragments))
    start_statistics_in_blocks(graph, target, precision);
  if (optimize && !target->is_cpu) split_long_reductions(graph, precision);
}
