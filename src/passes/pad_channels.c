// Pads odd channel counts at the GEMM that produces them. The next GEMM needs whole vectors of K and would otherwise
// read a padded copy. Here the producer's weights get extra columns, the work between the two is done on the padded
// tensor at full vector width, and its last step writes the zeros.
//
// Attention's heads of an odd size are padded in the same way, from the projections before it to the one after it.
#include "graph/dequantized.h"
#include "passes/pass.h"
#include "target/attention_limits.h"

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

// Whether the node is a constant times something else, as the weights that fold_channel_gates makes are.
static bool scales_constant(const Node *node) {
  while (is_rearrangement(node) || node_is_map(node, MAP_CAST)) node = node->inputs[0];
  return node_is_map(node, MAP_MUL) && node->inputs[0]->is_constant && !node->is_constant;
}

static bool is_plain_gemm(const Node *node) {
  if (node->prim == PRIM_MATMUL && node->type == DT_F32 && scales_constant(node->inputs[1])) return true;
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

static bool keeps_zeros(const Node *node) {
  return node_widens_half(node) || (node->prim == PRIM_VIEW && node->view.kind != VIEW_PAD);
}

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
int64_t padded_channel_count(const PassTarget *pass, DType type, int64_t columns) {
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
  Dim padded = dim_const(padded_channel_count(pass, type, columns.constant));
  if (dim_same(padded, columns) || !reaches_gemm(uses, old, axis, false, &(int){0})) return (Padded){0};
  return (Padded){g_rebuild(gemm, (Node *[]){gemm->inputs[0], pad_weights(gemm, false, padded)}), .axis = axis};
}

// Lists the parts of a concat, and those of a last part that is one too. Fails unless each starts at a whole vector.
static bool list_aligned_parts(Arena *arena, const Node *concat, int64_t vector, NodeList *parts) {
  for (int i = 0; i < concat->input_count - 1; i++) {
    if (!dim_proves_multiple(node_dim(concat->inputs[i], concat->concat_axis), vector)) return false;
    LIST_PUSH(arena, parts, concat->inputs[i]);
  }
  Node *last = concat->inputs[concat->input_count - 1];
  if (last->prim == PRIM_CONCAT && last->concat_axis == concat->concat_axis)
    return list_aligned_parts(arena, last, vector, parts);
  LIST_PUSH(arena, parts, last);
  return true;
}

// Where only the last part of a concat is odd, as when coordinates or a flow join the features, that part takes the
// zeros. The others can then be written in place.
static Padded pad_last_part(const GraphUses *uses, const Node *old, const Node *concat) {
  const PassTarget *pass = &((const ChannelPadding *)uses->context)->pass;
  int axis = concat->concat_axis;
  DType type = dtype_is_float(old->type) ? target_operand_type(pass->target, pass->precision, old->type) : DT_NONE;
  Dim size = node_dim(old, axis);
  NodeList parts = {0};
  if (!type || old->is_constant || !dim_is_const(size) || dim_proves_multiple(size, VECTOR_BYTES / dtype_size(type)) ||
      !reaches_gemm(uses, old, axis, true, &(int){0}) ||
      !list_aligned_parts(uses->scratch, concat, VECTOR_BYTES / dtype_size(type), &parts))
    return (Padded){0};
  Node **last = &parts.items[parts.count - 1];
  *last = g_pad(*last, axis, dim_const(0), dim_const(padded_channel_count(pass, type, size.constant) - size.constant),
                NULL);
  return (Padded){g_concat(parts.items, parts.count, axis), axis, true};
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

static Node *with_zeros(Padded padded, Dim size) {
  return padded.has_zeros ? padded.node : filled(padded, size, (Scalar){0});
}

// The first padded input that can pass its padding on.
static Padded padded_input(const Padded *all, const Node *old) {
  Padded from = {0};
  int carriers = old->prim == PRIM_MAP || old->prim == PRIM_CONCAT ? old->input_count : MIN(old->input_count, 1);
  for (int i = 0; !from.node && i < carriers; i++) from = all[old->inputs[i]->id];
  return from;
}

static bool reduces_padding(const Node *old, Padded from) {
  return from.node && old->prim == PRIM_REDUCE && old->reduce.axes >> from.axis & 1U;
}

// A norm's reduction then runs over the same row as its result, so they still share a kernel.
static Node *reduce_padded(const Node *old, Padded from) {
  Node *row = filled(from, node_dim(old->inputs[0], from.axis), map_op_identity(old->reduce.op, old->type));
  return g_rebuild(old, &row);
}

static Node *pad_node(GraphUses *uses, const Node *old, Node *node) {
  Padded *all = ((const ChannelPadding *)uses->context)->padded, from = padded_input(all, old), result = {0};
  if (is_plain_gemm(old) && node->prim == old->prim) {
    if (from.node && sums_over(old, old->inputs[0], from.axis)) {
      // The search for this GEMM from its operand may have run out of visits before it set the zeros.
      Node *operand = with_zeros(from, node_dim(old->inputs[0], -1));
      node = g_rebuild(node, (Node *[]){operand, pad_weights(node, true, node_dim(operand, -1))});
    }
    result = pad_result(uses, old, node);
  } else if (reduces_padding(old, from)) {
    return reduce_padded(old, from);
  } else if (from.node) {
    result = carry_padding(uses, old, from);
  }
  if (!result.node && old->prim == PRIM_CONCAT && node->prim == PRIM_CONCAT) result = pad_last_part(uses, old, node);
  if (!result.node) return node;
  Dim size = node_dim(old, result.axis);
  if (keeps_zeros(old))
    result.has_zeros = from.has_zeros;
  else if (!result.has_zeros && reaches_gemm(uses, old, result.axis, true, &(int){0}))
    result = (Padded){filled(result, size, (Scalar){0}), result.axis, true};
  all[old->id] = result;
  return g_slice(result.node, result.axis, dim_const(0), size, 1);
}

void pad_odd_channels(Graph *graph, const Target *target, Precision precision) {
  rewrite_with_uses(graph, pad_node,
                    &(ChannelPadding){{target, precision}, NEW(graph->arena, Padded, graph->node_count)});
}

// A concat might be a cache, which padding would copy.
static bool carries_heads(const Node *user) { return user->prim == PRIM_MAP || user->prim == PRIM_VIEW; }

static bool reaches_attention(const GraphUses *uses, const Node *node, int axis, int *visits) {
  const NodeList *users = &uses->users[node->id];
  for (int i = 0; i < users->count && (*visits)++ < MAX_VISITS; i++) {
    const Node *user = users->items[i];
    if (user && user->prim == PRIM_ATTENTION && axis == 3) return true;
    int next = user && carries_heads(user) ? carried_axis(user, axis) : -1;
    if (next >= 0 && reaches_attention(uses, user, next, visits)) return true;
  }
  return false;
}

typedef struct HeadSizes {
  Dim own, padded;
} HeadSizes;

static Shape with_padded_heads(Shape shape, int axis, HeadSizes head) {
  shape.dims[axis] = dim_mul(dim_div(shape.dims[axis], head.own), head.padded);
  return shape;
}

// For a constant whose axis runs over all the heads.
static Node *pad_each_head(Node *x, int axis, HeadSizes head) {
  Node *split = in_chunks(x, axis, (int)head.own.constant, NULL);
  return g_reshape(pad_to(split, axis + 1, head.padded), with_padded_heads(x->shape, axis, head));
}

// The result of a matmul and its bias, with zeros after each head; or NULL if the node is something else.
static Node *padded_projection(const GraphUses *uses, const Node *old, HeadSizes head, int depth) {
  int last = old->shape.rank - 1;
  if (!depth || last < 0 || last == MAX_RANK - 1 || user_count(uses, old) != 1 ||
      !dim_proves_multiple(node_dim(old, last), head.own.constant))
    return NULL;
  if (old->prim == PRIM_MATMUL && is_plain_gemm(old)) {
    old->graph->origin = old->origin;
    return g_rebuild(old, (Node *[]){uses->rewritten[old->inputs[0]->id], pad_each_head(old->inputs[1], last, head)});
  }
  if (node_is_view(old, VIEW_RESHAPE)) {
    Node *source = padded_projection(uses, old->inputs[0], head, depth - 1);
    return source ? g_reshape(source, with_padded_heads(old->shape, last, head)) : NULL;
  }
  for (int side = 0; side < 2 && node_is_map(old, MAP_ADD); side++) {
    Node *bias = constant_along(old->inputs[side], last);
    Node *product = bias ? padded_projection(uses, old->inputs[!side], head, depth - 1) : NULL;
    if (product) return g_add(product, pad_each_head(bias, 0, head));
  }
  return NULL;
}

static Padded start_heads(const GraphUses *uses, const Node *old) {
  enum { LONGEST_CHAIN = 5 };
  const PassTarget *pass = &((const ChannelPadding *)uses->context)->pass;
  int last = old->shape.rank - 1;
  if (!node_is_view(old, VIEW_RESHAPE) || last < 1 || !dtype_is_float(old->type) || !dim_is_const(node_dim(old, last)))
    return (Padded){0};
  DType type = target_operand_type(pass->target, pass->precision, old->type);
  Dim size = node_dim(old, last);
  HeadSizes head = {size, type ? dim_round_up(size, attention_stored_head_multiple(pass->target, pass->precision, type))
                               : size};
  if (dim_same(head.padded, size) || dim_is(size, 1) || !reaches_attention(uses, old, last, &(int){0}))
    return (Padded){0};
  Node *heads = padded_projection(uses, old->inputs[0], head, LONGEST_CHAIN);
  return (Padded){heads ? g_reshape(heads, with_padded_heads(old->shape, last, head)) : NULL, last, true};
}

// Has the attention read what is padded. Its result is padded if V is.
static Node *attend_to_padded(const Padded *all, const Node *old, const Node *node) {
  AttentionInputs inputs = attention_inputs(node, node->inputs);
  for (int i = ATTENTION_INPUT_Q; i <= ATTENTION_INPUT_V; i++) {
    Padded input = all[old->inputs[i]->id];
    if (input.node && input.axis == 3) inputs.at[i] = with_zeros(input, node_dim(old->inputs[i], 3));
  }
  Node **q = &inputs.at[ATTENTION_INPUT_Q], **k = &inputs.at[ATTENTION_INPUT_K];
  Dim size = dim_max(node_dim(*q, 3), node_dim(*k, 3));
  for (Node **x = q; x <= k; x++) *x = g_pad(*x, 3, dim_const(0), dim_sub(size, node_dim(*x, 3)), NULL);
  return g_attention_of(inputs, node->attention);
}

// A matmul whose K runs over padded heads, or else `node`.
static Node *project_from_padded(const Padded *all, const Node *old, Node *node) {
  const Node *rows = old->inputs[0], *heads = node_is_view(rows, VIEW_RESHAPE) ? rows->inputs[0] : NULL;
  Padded from = heads ? all[heads->id] : (Padded){0};
  if (!from.node || from.axis != heads->shape.rank - 1) return node;
  HeadSizes head = {node_dim(heads, -1), node_dim(from.node, -1)};
  if (!dim_proves_multiple(node_dim(rows, -1), head.own.constant)) return node;
  int last = rows->shape.rank - 1;
  return g_rebuild(old, (Node *[]){g_reshape(with_zeros(from, head.own), with_padded_heads(rows->shape, last, head)),
                                   pad_each_head(old->inputs[1], last - 1, head)});
}

static Node *pad_heads(GraphUses *uses, const Node *old, Node *node) {
  Padded *all = ((const ChannelPadding *)uses->context)->padded, from = padded_input(all, old), result = {0};
  if (old->prim == PRIM_MATMUL && is_plain_gemm(old)) return project_from_padded(all, old, node);
  if (reduces_padding(old, from)) return reduce_padded(old, from);
  if (old->prim == PRIM_ATTENTION && node->prim == PRIM_ATTENTION) {
    node = attend_to_padded(all, old, node);
    if (!dim_same(node_dim(node, 3), node_dim(old, 3))) result = (Padded){node, 3, true};
  } else if (from.node && carries_heads(old)) {
    result = carry_padding(uses, old, from);
    result.has_zeros = keeps_zeros(old) && from.has_zeros;
  } else {
    result = start_heads(uses, old);
  }
  if (!result.node) return node;
  all[old->id] = result;
  return g_slice(result.node, result.axis, dim_const(0), node_dim(old, result.axis), 1);
}

void pad_odd_heads(Graph *graph, const Target *target, Precision precision) {
  rewrite_with_uses(graph, pad_heads,
                    &(ChannelPadding){{target, precision}, NEW(graph->arena, Padded, graph->node_count)});
}
