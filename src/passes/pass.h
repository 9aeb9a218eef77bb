// The graph passes that passes_run calls, and their shared helpers. Private to this folder and its tests.
#ifndef TERCEL_PASSES_PASS_H
#define TERCEL_PASSES_PASS_H

#include "graph/build.h"
#include "passes/passes.h"

void recognize_attention(Graph *graph, const Target *target, Precision precision);
Node *legalize_attention(Node *node, const Target *target, Precision precision);
void use_integer_gemms(Graph *graph, const Target *target);
void select_among_bytes(Graph *graph);
void use_float8_gemms(Graph *graph, const Target *target, Precision precision);
void use_block_scaled_matmuls(Graph *graph, Precision precision);
void fold_channel_scales(Graph *graph, const Target *target, Precision precision);
void fold_channel_gates(Graph *graph, const Target *target, Precision precision);
void merge_summed_convs(Graph *graph, const Target *target, Precision precision);
void fold_conv_padding(Graph *graph);
void rewrite_upsampling_convs(Graph *graph, const Target *target, Precision precision);
void pad_odd_channels(Graph *graph, const Target *target, Precision precision);
void pad_odd_heads(Graph *graph, const Target *target, Precision precision);
void nest_concats(Graph *graph);
void view_rotations(Graph *graph);
void split_gated_depthwise_convs(Graph *graph);
void remove_regular_indices(Graph *graph);
void choose_forms_of_products(Graph *graph, Precision precision);
void turn_patch_convs_into_matmuls(Graph *graph, const Target *target, Precision precision);
void merge_sibling_matmuls(Graph *graph, const Target *target);
void index_gathered_weights(Graph *graph, const Target *target);
void legalize(Graph *graph, const Target *target, Precision precision, bool optimize);
void hoist_sliced_matmuls(Graph *graph);
void legalize_cells(Graph *graph, const Target *target, Precision precision, bool optimize);
void split_long_reductions(Graph *graph, Precision precision);
void start_statistics_in_blocks(Graph *graph, const Target *target, Precision precision);
void split_grouped_reductions(Graph *graph);
void split_long_sorts(Graph *graph);
void split_long_scans(Graph *graph);
void reshape_thin_gemms(Graph *graph, const Target *target);
void sort_crowded_scatters(Graph *graph, const Target *target);
void reshape_extreme_matmuls(Graph *graph);
void avoid_float64(Graph *graph);
// A float64 power of a widened integer, cast to `type`, without float64; or NULL.
Node *integer_power_in_fixed_point(const Node *wide, DType type);

enum { MAX_STEM_CHANNELS = 4 }; // a conv with no more input channels than this gets its window folded into them

// Use lists for a rewrite that must see the old graph as a whole. The arrays are indexed by the ids of old nodes.
typedef struct GraphUses {
  Arena *scratch;
  const void *context;
  NodeList *users;  // each one once; NULL stands for the graph's outputs
  Node **rewritten; // replacements of the nodes visited so far; a rule may also set that of a later node
} GraphUses;

// As graph_rewrite, but the rule can also see the users of each old node.
void rewrite_with_uses(Graph *graph, Node *(*rule)(GraphUses *uses, const Node *old, Node *rebuilt),
                       const void *context);
static inline int user_count(const GraphUses *uses, const Node *old) { return uses->users[old->id].count; }

static inline bool is_rearrangement(const Node *node) {
  return node_is_view(node, VIEW_RESHAPE) || node_is_view(node, VIEW_TRANSPOSE);
}
static inline bool has_constant_weights(const Node *node) {
  return (node->prim == PRIM_MATMUL || node->prim == PRIM_CONV) && !node->is_constant && node->inputs[1]->is_constant;
}
// Tensor cores may keep only about 14 bits of a sum of float8 products, which is too few where float32 is asked for.
static inline bool may_sum_narrowly(Precision precision, const Node *gemm) {
  return precision != PRECISION_FP32 || gemm->type != DT_F32;
}
int follow_axis(const Node *view, int axis); // where an axis of its source ends up; -1 if it is split or joined

typedef struct PassTarget {
  const Target *target;
  Precision precision;
} PassTarget;

int64_t padded_channel_count(const PassTarget *pass, DType type, int64_t columns); // at which a GPU reads them fastest
// Whether arithmetic may be folded into the weights of a matmul or conv.
bool can_change_weights(const PassTarget *pass, const Node *gemm);
bool can_sum_weights(const PassTarget *pass, const Node *conv, int64_t terms); // so many at a time
// The constant vector of which the node is a broadcast along every other axis, or NULL.
Node *constant_along(Node *node, int axis);
// The elements of a small constant made by maps and views, in the arena; or NULL. Its sources count as inspected.
const Scalar *constant_elements(Arena *arena, const Node *node);
Node *compacted(Node *x); // with size 1 along each axis on which it provably does not vary
bool is_single_along(const Node *x, unsigned axes);
unsigned summed_axes(const Node *gemm, int input); // those of an operand that make up K
Node *by_column(const Node *gemm, Node *x);        // from one value for each column of `b` to the result's axes
// The rounded quotient from which the bytes are quantised with this zero point, or NULL.
Node *rounded_source(const Node *values, double *zero_point);
Node *saturated_levels(Node *rounded, double zero_point, DType type); // the bytes of such a quotient
// If the reduce sums the squares of a node's distances from its own mean, that node. Otherwise NULL.
const Node *variance_data(const Node *reduce);
// Whether one kernel does all of a group norm with so many channels and elements in a group.
bool group_norm_is_one_kernel(Dim channels, int64_t length);
Dim axes_length(const Node *x, unsigned axes); // the product of their sizes
// Pads the axis with `fill` to whole chunks, and splits it into two axes: [chunks, chunk].
Node *in_chunks(Node *x, int axis, int chunk, Node *fill);

#endif
