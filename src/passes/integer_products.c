// Turns products of dequantised tensors into 8-bit products with int32 sums:
//
//   sum (a - za) (b - zb) = sum a b - zb sum a - za sum (b - zb)
//
// Where the target has no such product, int32 ones run in float32, in pieces so shallow that every sum is exact.
#include <math.h>

#include "graph/dequantized.h"
#include "passes/pass.h"

enum { SIGN_BIT = 128, DEEPEST = 1 << 15, EXACT_LIMIT = 1 << 24, DEPTH_MULTIPLE = 32 };

// One side of a product. The zero (int32) and the scale are cut to size 1 along every axis on which they do not vary.
typedef struct Factor {
  Node *levels, *zero, *scale;
  int largest; // bounds the size of a level less its zero
} Factor;

static Node *compacted(Node *x) {
  unsigned varying = 0;
  for (int axis = 0; axis < x->shape.rank; axis++)
    varying |= (unsigned)!node_is_blockwise(x, axis, node_dim(x, axis)) << axis;
  return g_narrow(x, varying);
}

static bool is_single_along(const Node *x, unsigned axes) {
  for (int axis = 0; axis < x->shape.rank; axis++)
    if (axes >> axis & 1U && !dim_is(node_dim(x, axis), 1)) return false;
  return true;
}

// 0 unless the zero is provably a level of the same type.
static int largest_offset(const Dequantized *parts) {
  QuantRange range = quant_range(parts->levels);
  if (parts->zero->prim == PRIM_LITERAL) {
    double zero = parts->zero->literal.real, largest = MAX(MAX(range.high - zero, zero - range.low), 1);
    return zero == floor(zero) && largest <= UINT8_MAX ? (int)largest : 0;
  }
  Dequantized zero;
  bool is_level = dequantized_match(parts->zero, &zero) && node_is_number(zero.zero, 0) &&
                  node_is_number(zero.scale, 1) && zero.levels->type == parts->levels->type;
  return is_level ? UINT8_MAX : 0;
}

// The axes that one zero and one scale must serve.
static unsigned summed_axes(const Node *product, int input) {
  int rank = product->shape.rank;
  return product->prim == PRIM_CONV ? (1U << rank) - 1 - (unsigned)input : 1U << (rank - 1 - input);
}

static bool match_factor(const Node *product, int input, Factor *factor) {
  Dequantized parts;
  if (!dequantized_match(product->inputs[input], &parts)) return false;
  *factor =
      (Factor){parts.levels, g_cast(compacted(parts.zero), DT_I32), compacted(parts.scale), largest_offset(&parts)};
  unsigned axes = summed_axes(product, input);
  return factor->largest && is_single_along(factor->zero, axes) && is_single_along(factor->scale, axes);
}

static void make_signed(Factor *factor) {
  if (factor->levels->type == DT_I8) return;
  factor->levels = g_cast(g_with_number(MAP_XOR, factor->levels, SIGN_BIT), DT_I8);
  factor->zero = g_with_number(MAP_SUB, factor->zero, SIGN_BIT);
}

// From one value for each column of `b` to the product's axes.
static Node *by_column(const Node *product, Node *x) {
  return product->prim == PRIM_CONV ? g_reshape(x, SHAPE(node_dim(x, 0))) : x;
}

// Kernels pad with zeros, so an image whose zero lies elsewhere is padded beforehand.
static Node *pad_with_zero_point(const Node *conv, const Factor *image, ConvWindow *window) {
  Node *x = image->levels;
  if (node_is_number(image->zero, 0)) return x;
  Shape shape = x->shape, at = graph_axes(conv->graph, x->shape.rank);
  for (int i = 0; i < window->rank; i++) {
    Dim span = dim_plus(dim_times(dim_plus(node_dim(conv->inputs[1], 1 + i), -1), window->dilation[i]), 1);
    Dim reach = dim_add(dim_times(dim_plus(node_dim(conv, 1 + i), -1), window->stride[i]), span);
    if (!window->pad[i] && dim_proves_le(reach, shape.dims[1 + i])) continue;
    shape.dims[1 + i] = reach;
    at.dims[1 + i] = dim_plus(at.dims[1 + i], -(int64_t)window->pad[i]);
    window->pad[i] = 0;
  }
  return g_padded_view(x, shape, at, g_cast(image->zero, x->type));
}

// What the conv gives with every weight 1.
static Node *window_totals(const Node *conv) {
  Graph *graph = conv->graph;
  Node *x = g_cast(conv->inputs[0], DT_I32);
  int last = x->shape.rank - 1, groups = conv->conv.groups;
  Shape pixels = x->shape, taps = conv->inputs[1]->shape, at = graph_axes(graph, last + 1);
  taps.dims[0] = pixels.dims[last] = dim_const(groups);
  taps.dims[last] = dim_const(1);
  Shape grouped = pixels;
  shape_push(&grouped, node_dim(conv->inputs[1], last));
  x = g_reshape(g_reduce(MAP_ADD, g_reshape(x, grouped), 1U << (last + 1)), pixels);
  Node *totals = g_conv(x, g_literal(graph, DT_I32, taps, (Scalar){.integer = 1}), conv->conv, &conv->shape.dims[1]);
  at.dims[last] = groups == 1 ? dim_const(0) : dim_div(at.dims[last], dim_div(node_dim(conv, last), dim_const(groups)));
  return g_view(totals, conv->shape, at);
}

static Node *multiply_levels(const Node *product, Factor a, Factor b) {
  make_signed(&b);
  bool is_conv = product->prim == PRIM_CONV;
  ConvWindow window = is_conv ? product->conv : (ConvWindow){0};
  Node *left = is_conv ? pad_with_zero_point(product, &a, &window) : a.levels;
  Node *raw = is_conv ? g_conv(left, b.levels, window, &product->shape.dims[1]) : g_batched_matmul(left, b.levels);
  Node *sums = raw;
  if (!node_is_number(a.zero, 0)) {
    Node *totals = g_reduce(MAP_ADD, g_sub(g_cast(b.levels, DT_I32), b.zero), summed_axes(product, 1));
    sums = g_sub(sums, g_mul(a.zero, by_column(product, totals)));
  }
  if (!node_is_number(b.zero, 0)) {
    Node *totals = is_conv ? window_totals(raw) : g_reduce(MAP_ADD, g_cast(left, DT_I32), summed_axes(product, 0));
    sums = g_sub(sums, g_mul(totals, by_column(product, b.zero)));
  }
  if (product->type == DT_I32) return sums;
  return g_cast(g_mul(g_cast(sums, DT_F32), g_mul(a.scale, by_column(product, b.scale))), product->type);
}

// The length of nearly equal pieces of `depth` that are no longer than `limit`.
static int64_t piece_length(int64_t depth, int64_t limit) {
  int64_t multiple = limit >= DEPTH_MULTIPLE ? DEPTH_MULTIPLE : 1;
  return depth <= limit ? depth : round_up(ceil_div(depth, ceil_div(depth, limit / multiple * multiple)), multiple);
}

// A stretch of each of the runs of `depth` along the axis: an image has one run for each group.
static Node *piece_of(Node *x, int axis, int64_t depth, int64_t start, int64_t length) {
  Shape shape = x->shape, at = graph_axes(x->graph, shape.rank);
  int64_t runs = dim_specialize(shape.dims[axis]) / depth;
  Dim run = runs > 1 ? dim_div(at.dims[axis], dim_const(length)) : dim_const(0);
  shape.dims[axis] = dim_const(runs * length);
  at.dims[axis] = dim_plus(dim_add(at.dims[axis], dim_times(run, depth - length)), start);
  return g_view(x, shape, at);
}

static Node *centered(Factor factor) { return g_sub(g_cast(factor.levels, DT_F32), g_cast(factor.zero, DT_F32)); }

static Node *multiply_in_pieces(Node *product, Factor a, Factor b) {
  int last = product->shape.rank - 1, b_axis = product->prim == PRIM_CONV ? last : last - 1;
  int64_t limit = EXACT_LIMIT / (a.largest * b.largest);
  if (product->prim == PRIM_CONV) limit /= shape_product(&b.levels->shape, 1, last).constant;
  if (!limit) return product;
  Node *whole[] = {centered(a), centered(b)};
  if (dim_decide_le(node_dim(b.levels, b_axis), dim_const(limit))) return g_cast(g_rebuild(product, whole), DT_I32);
  int64_t depth = dim_specialize(node_dim(b.levels, b_axis)), length = piece_length(depth, limit);
  Node *sums = g_number(product->graph, DT_I32, 0);
  for (int64_t start = 0; start < depth; start += length) {
    int64_t count = MIN(length, depth - start);
    Node *pieces[2];
    for (int i = 0; i < 2; i++) pieces[i] = piece_of(whole[i], i ? b_axis : last, depth, start, count);
    sums = g_add(sums, g_cast(g_rebuild(product, pieces), DT_I32));
  }
  return sums;
}

static bool suits_tensor_cores(const Target *target, const Node *product) {
  if (!target->mma_k || product->is_constant) return false;
  if (product->prim == PRIM_CONV && conv_is_depthwise(product)) return false;
  const Node *b = product->inputs[1];
  Dim depth = product->prim == PRIM_CONV ? shape_product(&b->shape, 1, b->shape.rank) : node_dim(b, -2);
  return product->type == DT_I32 || dim_decide_le(depth, dim_const(DEEPEST));
}

static Node *turn(void *target, const Node *old, Node *node) {
  (void)old;
  Factor a, b;
  if ((node->prim != PRIM_MATMUL && node->prim != PRIM_CONV) || dtype_is_byte(node->inputs[0]->type)) return node;
  if (!match_factor(node, 0, &a) || !match_factor(node, 1, &b)) return node;
  if (suits_tensor_cores(target, node)) return multiply_levels(node, a, b);
  return node->type == DT_I32 ? multiply_in_pieces(node, a, b) : node;
}

static bool is_with_literal(const Node *node, MapOp op) {
  return node_is_map(node, op) && node->inputs[1]->prim == PRIM_LITERAL;
}

// Levels whose zero is the other 8-bit type's, such as int8 after a ReLU, are made in that type. Then padding is free.
static Node *move_zero_to_origin(Survey *survey, const Node *old, Node *node) {
  if (!is_with_literal(old, MAP_SUB) || !is_with_literal(node, MAP_SUB)) return node;
  const Node *widened = old->inputs[0];
  if (!node_is_map(widened, MAP_CAST) || user_count(survey, widened) > 1) return node;
  const Node *levels = survey->rewritten[widened->inputs[0]->id];
  int zero = levels->type == DT_I8 ? -SIGN_BIT : SIGN_BIT;
  if (!dtype_is_byte(levels->type) || user_count(survey, widened->inputs[0]) > 1 || !node_is_map(levels, MAP_CAST) ||
      !node_is_number(node->inputs[1], zero) || (node->type != DT_F32 && node->type != DT_I32))
    return node;
  const Node *capped = levels->inputs[0];
  int low = MIN(zero, 0), high = low + UINT8_MAX;
  if (!node_is_map(capped, MAP_MIN) || !node_is_number(capped->inputs[1], high)) return node;
  const Node *floored = capped->inputs[0];
  if (!node_is_map(floored, MAP_MAX) || !node_is_number(floored->inputs[1], low)) return node;
  const Node *shifted = floored->inputs[0];
  if (!node_is_map(shifted, MAP_ADD) || !node_is_number(shifted->inputs[1], zero) ||
      !node_is_map(shifted->inputs[0], MAP_ROUND))
    return node;
  Node *bounded = g_with_number(MAP_MIN, g_with_number(MAP_MAX, shifted->inputs[0], low - zero), high - zero);
  return g_cast(g_cast(bounded, levels->type == DT_I8 ? DT_U8 : DT_I8), node->type);
}

void multiply_integers(Graph *graph, const Target *target) {
  if (target->mma_k) rewrite_with_survey(graph, move_zero_to_origin, NULL);
  graph_rewrite(graph, turn, (void *)target);
}
