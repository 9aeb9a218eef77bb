// Pads odd channel counts at the GEMM that produces them. The next GEMM needs whole vectors of K and would otherwise
// read a padded copy. Here the producer's weights get extra columns, the work between the two is done on the padded
// tensor at full vector width, and its last step writes the zeros.
#include "graph/dequantized.h"
#include "passes/pass.h"

enum { MAX_VISITS = 128 };

// A node with spare elements after its own along one axis. Unless they are zeros, they may hold anything.
typedef struct Padded {
  Node *node;
  int axis;
  bool has_zeros;
} Padded;

typedef struct ChannelPadding {
  PassTarget pass;
  Padded *padded; // by old node
} ChannelPadding;

static bool is_plain_gemm(const Node *node) {
  return has_constant_weights(node) && dtype_is_float(node->type) &&
         (node->prim == PRIM_MATMUL ? !dequantized_match(node->inputs[1], &(Dequantized){0}) : node->conv.groups == 1);
}

static bool is_plain_depthwise(const Node *node) {
  return node->prim == PRIM_CONV && has_constant_weights(node) && dtype_is_float(node->type) &&
         conv_is_depthwise(node) && dim_is(node_dim(node, -1), node->conv.groups);
}

// A conv with very few input channels folds its window into them instead of padding them.
static bool sums_over(const Node *user, const Node *node, int axis) {
  return is_plain_gemm(user) && axis == node->shape.rank - 1 &&
         (user->prim == PRIM_MATMUL || node_dim(node, axis).constant > MAX_STEM_CHANNELS);
}

// The one axis of a slice, window or broadcast that walks all of this axis of its source and nothing else; or -1.
static int whole_axis(const Node *view, int axis) {
  for (int i = 0; i < view->shape.rank; i++) {
    Dim own = graph_axis(view->graph, i);
    if (!dim_same(view->view.at.dims[axis], own) || !dim_same(node_dim(view, i), node_dim(view->inputs[0], axis)))
      continue;
    for (int other = 0; other < view->view.at.rank; other++)
      if (other != axis && dim_uses(view->view.at.dims[other], own)) return -1;
    return i;
  }
  return -1;
}

// The axis of the user that the padding of its input's axis carries on to, or -1.
static int carried_axis(const Node *user, int axis) {
  if (user->prim == PRIM_MAP) return axis;
  if (is_rearrangement(user)) return follow_axis(user, axis);
  if (user->prim == PRIM_VIEW) return whole_axis(user, axis);
  if (user->prim == PRIM_REDUCE) return user->reduce.axes >> axis & 1U ? -1 : axis;
  if (user->prim == PRIM_CONCAT) return user->concat_axis == axis ? -1 : axis;
  return is_plain_depthwise(user) && axis == user->shape.rank - 1 ? axis : -1;
}

static bool keeps_zeros(const Node *node) { return node->prim == PRIM_VIEW && node->view.kind != VIEW_PAD; }

// Whether the axis becomes the K of a GEMM, with nothing but views between them if `is_direct`.
static bool reaches_gemm(const GraphUses *uses, const Node *node, int axis, bool is_direct, int *visits) {
  const NodeList *users = &uses->users[node->id];
  for (int i = 0; i < users->count && (*visits)++ < MAX_VISITS; i++) {
    const Node *user = users->items[i];
    if (!user) continue;
    if (sums_over(user, node, axis)) return true;
    int next = is_direct && !keeps_zeros(user) ? -1 : carried_axis(user, axis);
    if (next >= 0 && reaches_gemm(uses, user, next, is_direct, visits)) return true;
  }
  return false;
}

static Node *pad_to(Node *x, int axis, Dim size) {
  Shape shape = x->shape;
  shape.dims[axis] = size;
  unsigned varying = node_varying_axes(x);
  if (!(varying >> axis & 1U)) return g_broadcast(g_narrow(x, varying), shape);
  Node *values = g_narrow(x, varying);
  Shape spare = values->shape;
  spare.dims[axis] = dim_sub(size, node_dim(x, axis));
  // Unlike a view, a concat of constants is folded into a weight, which is then read without masks.
  Node *parts[] = {values, g_literal(x->graph, x->type, spare, (Scalar){0})};
  return g_broadcast(values->is_constant ? g_concat(parts, 2, axis)
                                         : g_pad(values, axis, dim_const(0), spare.dims[axis], NULL),
                     shape);
}

static Node *pad_weights(const Node *gemm, bool along_k, Dim size) {
  Node *w = gemm->inputs[1];
  int last = w->shape.rank - 1, axis = gemm->prim == PRIM_CONV ? (along_k ? last : 0) : last - along_k;
  return g_pad(w, axis, dim_const(0), dim_sub(size, node_dim(w, axis)), NULL);
}

// TMA takes up to half as long again for rows that straddle sectors, and somewhat longer for those that straddle lines.
// Split weights need whole blocks.
static int64_t padded_columns(const PassTarget *pass, DType type, int64_t columns) {
  enum { SECTOR_BYTES = 32, LINE_BYTES = 128, SPLIT_BYTES = 64, LINE_WASTE = 12, SECTOR_WASTE = 3 };
  int size = dtype_size(type);
  int64_t vectors = round_up(columns, VECTOR_BYTES / size), lines = round_up(columns, LINE_BYTES / size);
  bool splits = type == DT_F32 && target_splits_float32(pass->target, pass->precision);
  if (!target_has_tma_wgmma(pass->target)) return vectors;
  if (lines - columns <= columns / LINE_WASTE) return lines;
  int64_t sectors = round_up(columns, (splits ? SPLIT_BYTES : SECTOR_BYTES) / size);
  return sectors - vectors <= vectors / SECTOR_WASTE ? sectors : vectors;
}

static Padded pad_result(const GraphUses *uses, const Node *old, const Node *gemm) {
  const PassTarget *pass = &((const ChannelPadding *)uses->context)->pass;
  DType type = target_operand_type(pass->target, pass->precision, gemm_input_type(gemm));
  Dim columns = node_dim(old, -1);
  int axis = old->shape.rank - 1;
  if (!type || !dim_is_const(columns) || columns.constant == 1) return (Padded){0};
  Dim padded = dim_const(padded_columns(pass, type, columns.constant));
  if (dim_same(padded, columns) || !reaches_gemm(uses, old, axis, false, &(int){0})) return (Padded){0};
  return (Padded){g_rebuild(gemm, (Node *[]){gemm->inputs[0], pad_weights(gemm, false, padded)}), .axis = axis};
}

static Padded carry_padding(const GraphUses *uses, const Node *old, Padded from) {
  const Padded *padded = ((const ChannelPadding *)uses->context)->padded;
  Dim size = node_dim(from.node, from.axis);
  int axis = carried_axis(old, from.axis);
  if (axis < 0) return (Padded){0};
  Shape shape = old->shape;
  shape.dims[axis] = size;
  if (node_is_view(old, VIEW_RESHAPE)) return (Padded){g_reshape(from.node, shape), .axis = axis};
  if (node_is_view(old, VIEW_INDEX)) return (Padded){g_view(from.node, shape, old->view.at), .axis = axis};
  if (node_is_view(old, VIEW_PAD))
    return (Padded){g_padded_view(from.node, shape, old->view.at, uses->rewritten[old->inputs[1]->id]), .axis = axis};
  if (old->prim == PRIM_CONV) {
    ConvWindow window = old->conv;
    window.groups = (int)size.constant;
    Node *w = pad_to(uses->rewritten[old->inputs[1]->id], 0, size);
    return (Padded){g_conv(from.node, w, window, &shape.dims[1]), .axis = axis};
  }
  Node **inputs = NEW(uses->scratch, Node *, old->input_count);
  inputs[0] = from.node;
  for (int i = 0; (old->prim == PRIM_MAP || old->prim == PRIM_CONCAT) && i < old->input_count; i++) {
    Padded input = padded[old->inputs[i]->id];
    bool fits = input.node && input.axis == axis && dim_same(node_dim(input.node, axis), size);
    inputs[i] = fits ? input.node : pad_to(uses->rewritten[old->inputs[i]->id], axis, size);
  }
  return (Padded){g_rebuild(old, inputs), .axis = axis};
}

static Node *filled(Padded padded, Dim size, Scalar fill) {
  Graph *graph = padded.node->graph;
  Node *is_own =
      g_binary(MAP_LT, g_iota(graph, padded.node->shape, graph_axis(graph, padded.axis)), g_dim(graph, size));
  return g_select(is_own, padded.node, g_literal(graph, padded.node->type, (Shape){0}, fill));
}

static Node *pad_node(GraphUses *uses, const Node *old, Node *node) {
  Padded *all = ((const ChannelPadding *)uses->context)->padded, from = {0}, result = {0};
  int carriers = old->prim == PRIM_MAP || old->prim == PRIM_CONCAT ? old->input_count : MIN(old->input_count, 1);
  for (int i = 0; !from.node && i < carriers; i++) from = all[old->inputs[i]->id];
  if (is_plain_gemm(old) && node->prim == old->prim) {
    if (from.node && sums_over(old, old->inputs[0], from.axis)) {
      // The search for this GEMM from its operand may have run out of visits before it set the zeros.
      Node *operand = from.has_zeros ? from.node : filled(from, node_dim(old->inputs[0], -1), (Scalar){0});
      node = g_rebuild(node, (Node *[]){operand, pad_weights(node, true, node_dim(operand, -1))});
    }
    result = pad_result(uses, old, node);
  } else if (from.node && old->prim == PRIM_REDUCE && old->reduce.axes >> from.axis & 1U) {
    // A norm's reduction then runs over the same row as its result, so they still share a kernel.
    Node *row = filled(from, node_dim(old->inputs[0], from.axis), map_op_identity(old->reduce.op, old->type));
    return g_rebuild(old, &row);
  } else if (from.node) {
    result = carry_padding(uses, old, from);
  }
  if (!result.node) return node;
  Dim size = node_dim(old, result.axis);
  result.has_zeros = keeps_zeros(old) ? from.has_zeros : reaches_gemm(uses, old, result.axis, true, &(int){0});
  if (result.has_zeros && !keeps_zeros(old)) result.node = filled(result, size, (Scalar){0});
  all[old->id] = result;
  return g_slice(result.node, result.axis, dim_const(0), size, 1);
}

void pad_odd_channels(Graph *graph, const Target *target, Precision precision) {
  rewrite_with_uses(graph, pad_node,
                    &(ChannelPadding){{target, precision}, NEW(graph->arena, Padded, graph->node_count)});
}
