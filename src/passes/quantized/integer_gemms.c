// Turns GEMMs and convolutions of dequantised tensors into 8-bit ones with int32 accumulators, given zero points za,
// zb:
//
//   sum (a - za) (b - zb) = sum a b - zb sum a - za sum (b - zb)
//
// Tensor cores and the CPU have kernels for those. Elsewhere, int32 GEMMs run in float32, over chunks of K so short
// that every sum is exact.
#include <math.h>

#include "graph/dequantized.h"
#include "passes/pass.h"

enum { SIGN_BIT = 128, LONGEST_K = 1 << 15, EXACT_LIMIT = 1 << 24, K_MULTIPLE = 32 };

// One operand. Its zero point (int32) and scale have size 1 along every axis on which they do not vary.
typedef struct QuantOperand {
  Node *values, *zero_point, *scale;
  int largest; // a bound on |value - zero point|
} QuantOperand;

// A bound on |value - zero point|, or 0 unless the zero point provably fits the values' type.
static int largest_offset(const Dequantized *parts) {
  QuantRange range = quant_range(parts->values);
  if (parts->zero_point->prim == PRIM_LITERAL) {
    double zero_point = parts->zero_point->literal.real,
           largest = MAX(MAX(range.high - zero_point, zero_point - range.low), 1);
    return zero_point == floor(zero_point) && largest <= UINT8_MAX ? (int)largest : 0;
  }
  Dequantized zero_point;
  bool is_quantized = dequantized_match(parts->zero_point, &zero_point) && node_is_number(zero_point.zero_point, 0) &&
                      node_is_number(zero_point.scale, 1) && zero_point.values->type == parts->values->type;
  return is_quantized ? UINT8_MAX : 0;
}

static bool match_operand(const Node *gemm, int input, QuantOperand *operand) {
  Dequantized parts;
  if (!dequantized_match(gemm->inputs[input], &parts) || parts.format) return false;
  *operand = (QuantOperand){parts.values, g_cast(compacted(parts.zero_point), DT_I32), compacted(parts.scale),
                            largest_offset(&parts)};
  unsigned axes = summed_axes(gemm, input);
  return operand->largest && is_single_along(operand->zero_point, axes) && is_single_along(operand->scale, axes);
}

// Moves the values and their zero point into the range of `type`, which is int8 or uint8.
static void shift_to(QuantOperand *operand, DType type) {
  if (operand->values->type == type) return;
  operand->values = g_cast(g_with_number(MAP_XOR, g_cast(operand->values, DT_U8), SIGN_BIT), type);
  operand->zero_point = g_with_number(type == DT_I8 ? MAP_SUB : MAP_ADD, operand->zero_point, SIGN_BIT);
}

// Kernels pad with zeros, so an image with another zero point is padded beforehand.
static Node *pad_with_zero_point(const Node *conv, const QuantOperand *image, ConvWindow *window) {
  Node *x = image->values;
  if (node_is_number(image->zero_point, 0)) return x;
  Shape shape = x->shape, at = graph_axes(conv->graph, x->shape.rank);
  for (int i = 0; i < window->rank; i++) {
    Dim span = dim_plus(dim_times(dim_plus(node_dim(conv->inputs[1], 1 + i), -1), window->dilation[i]), 1);
    Dim reach = dim_add(dim_times(dim_plus(node_dim(conv, 1 + i), -1), window->stride[i]), span);
    if (!window->pad[i] && dim_proves_le(reach, shape.dims[1 + i])) continue;
    shape.dims[1 + i] = reach;
    at.dims[1 + i] = dim_plus(at.dims[1 + i], -(int64_t)window->pad[i]);
    window->pad[i] = 0;
  }
  return g_padded_view(x, shape, at, g_cast(image->zero_point, x->type));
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

static Node *multiply_quantized(const Target *target, const Node *gemm, QuantOperand a, QuantOperand b) {
  if (target->is_cpu) shift_to(&a, DT_U8);
  if (target->is_portable) shift_to(&a, DT_I8); // most drivers multiply only matrices of one type
  shift_to(&b, DT_I8);
  bool is_conv = gemm->prim == PRIM_CONV;
  ConvWindow window = is_conv ? gemm->conv : (ConvWindow){0};
  Node *left = is_conv ? pad_with_zero_point(gemm, &a, &window) : a.values;
  Node *raw = is_conv ? g_conv(left, b.values, window, &gemm->shape.dims[1]) : g_batched_matmul(left, b.values);
  Node *sums = raw;
  if (!node_is_number(a.zero_point, 0)) {
    Node *totals = g_reduce(MAP_ADD, g_sub(g_cast(b.values, DT_I32), b.zero_point), summed_axes(gemm, 1));
    sums = g_sub(sums, g_mul(a.zero_point, by_column(gemm, totals)));
  }
  if (!node_is_number(b.zero_point, 0)) {
    Node *totals = is_conv ? window_totals(raw) : g_reduce(MAP_ADD, g_cast(left, DT_I32), summed_axes(gemm, 0));
    sums = g_sub(sums, g_mul(totals, by_column(gemm, b.zero_point)));
  }
  if (gemm->type == DT_I32) return sums;
  return g_cast(g_mul(g_cast(sums, DT_F32), g_mul(a.scale, by_column(gemm, b.scale))), gemm->type);
}

// The length of nearly equal chunks of `k` that are no longer than `limit`.
static int64_t chunk_length(int64_t k, int64_t limit) {
  int64_t multiple = limit >= K_MULTIPLE ? K_MULTIPLE : 1;
  return k <= limit ? k : round_up(ceil_div(k, ceil_div(k, limit / multiple * multiple)), multiple);
}

// Takes [start, start + length) from every `k` elements along the axis, which in a grouped conv is from every group.
static Node *chunk_of(Node *x, int axis, int64_t k, int64_t start, int64_t length) {
  Shape shape = x->shape, at = graph_axes(x->graph, shape.rank);
  int64_t runs = dim_specialize(shape.dims[axis]) / k;
  Dim run = runs > 1 ? dim_div(at.dims[axis], dim_const(length)) : dim_const(0);
  shape.dims[axis] = dim_const(runs * length);
  at.dims[axis] = dim_plus(dim_add(at.dims[axis], dim_times(run, k - length)), start);
  return g_view(x, shape, at);
}

static Node *centered(QuantOperand operand) {
  return g_sub(g_cast(operand.values, DT_F32), g_cast(operand.zero_point, DT_F32));
}

static Node *multiply_in_chunks(Node *gemm, QuantOperand a, QuantOperand b) {
  int last = gemm->shape.rank - 1, b_axis = gemm->prim == PRIM_CONV ? last : last - 1;
  int64_t limit = EXACT_LIMIT / (a.largest * b.largest);
  if (gemm->prim == PRIM_CONV) limit /= shape_product(&b.values->shape, 1, last).constant;
  if (!limit) return gemm;
  Node *whole[] = {centered(a), centered(b)};
  if (dim_decide_le(node_dim(b.values, b_axis), dim_const(limit))) return g_cast(g_rebuild(gemm, whole), DT_I32);
  int64_t k = dim_specialize(node_dim(b.values, b_axis)), length = chunk_length(k, limit);
  Node *sums = g_number(gemm->graph, DT_I32, 0);
  for (int64_t start = 0; start < k; start += length) {
    int64_t count = MIN(length, k - start);
    Node *chunks[2];
    for (int i = 0; i < 2; i++) chunks[i] = chunk_of(whole[i], i ? b_axis : last, k, start, count);
    sums = g_add(sums, g_cast(g_rebuild(gemm, chunks), DT_I32));
  }
  return sums;
}

// The CPU sums a depthwise window in float32, which must be exact. A zero point of the weights would double its work.
static bool suits_depthwise_kernel(const Target *target, const Node *conv, QuantOperand weights) {
  shift_to(&weights, DT_I8);
  Dim taps = shape_product(&weights.values->shape, 1, conv->shape.rank);
  return target->is_cpu && conv->conv.rank <= 2 && node_is_number(weights.zero_point, 0) &&
         dim_decide_le(taps, dim_const(EXACT_LIMIT / (2 * SIGN_BIT * SIGN_BIT)));
}

static bool suits_integer_kernels(const Target *target, const Node *gemm, QuantOperand weights) {
  if ((!target->mma_k && !target->int8_coopmat.m && !target->is_cpu) || gemm->is_constant) return false;
  if (gemm->prim == PRIM_CONV && conv_is_depthwise(gemm)) return suits_depthwise_kernel(target, gemm, weights);
  const Node *b = gemm->inputs[1];
  Dim k = gemm->prim == PRIM_CONV ? shape_product(&b->shape, 1, b->shape.rank) : node_dim(b, -2);
  return gemm->type == DT_I32 || dim_decide_le(k, dim_const(LONGEST_K));
}

static Node *rewrite_gemm(void *target, const Node *old, Node *node) {
  (void)old;
  QuantOperand a, b;
  if ((node->prim != PRIM_MATMUL && node->prim != PRIM_CONV) || dtype_is_byte(node->inputs[0]->type)) return node;
  if (!match_operand(node, 0, &a) || !match_operand(node, 1, &b)) return node;
  if (suits_integer_kernels(target, node, b)) return multiply_quantized(target, node, a, b);
  return node->type == DT_I32 ? multiply_in_chunks(node, a, b) : node;
}

static bool is_with_literal(const Node *node, MapOp op) {
  return node_is_map(node, op) && node->inputs[1]->prim == PRIM_LITERAL;
}

Node *rounded_source(const Node *values, double *zero_point) {
  if (!dtype_is_byte(values->type) || !node_is_map(values, MAP_CAST)) return NULL;
  const Node *capped = values->inputs[0];
  int low = values->type == DT_I8 ? INT8_MIN : 0;
  if (!node_is_map(capped, MAP_MIN) || !node_is_number(capped->inputs[1], low + UINT8_MAX)) return NULL;
  const Node *floored = capped->inputs[0];
  if (!node_is_map(floored, MAP_MAX) || !node_is_number(floored->inputs[1], low)) return NULL;
  Node *level = floored->inputs[0];
  *zero_point = 0;
  if (is_with_literal(level, MAP_ADD) && dtype_is_float(level->type))
    *zero_point = level->inputs[1]->literal.real, level = level->inputs[0];
  return node_is_map(level, MAP_ROUND) ? level : NULL;
}

Node *saturated_levels(Node *rounded, double zero_point, DType type) {
  int low = type == DT_I8 ? INT8_MIN : 0;
  Node *level = zero_point == 0 ? rounded : g_with_number(MAP_ADD, rounded, zero_point);
  return g_cast(g_with_number(MAP_MIN, g_with_number(MAP_MAX, level, low), low + UINT8_MAX), type);
}

// Requantises int8 with zero point -128 (as after a ReLU) as uint8 with zero point 0, and likewise the other way round.
// A convolution's own zero padding is then correct.
static Node *move_zero_to_origin(GraphUses *uses, const Node *old, Node *node) {
  if (!is_with_literal(old, MAP_SUB) || !is_with_literal(node, MAP_SUB)) return node;
  const Node *widened = old->inputs[0];
  if (!node_is_map(widened, MAP_CAST) || user_count(uses, widened) > 1) return node;
  const Node *values = uses->rewritten[widened->inputs[0]->id];
  double zero_point;
  Node *rounded = rounded_source(values, &zero_point);
  if (!rounded || zero_point != (values->type == DT_I8 ? -SIGN_BIT : SIGN_BIT) ||
      user_count(uses, widened->inputs[0]) > 1 || !node_is_number(node->inputs[1], zero_point) ||
      (node->type != DT_F32 && node->type != DT_I32))
    return node;
  return g_cast(saturated_levels(rounded, 0, values->type == DT_I8 ? DT_U8 : DT_I8), node->type);
}

// The CPU's kernels take only uint8 activations, so int8 that is only widened again is quantised to that at once.
static Node *move_to_unsigned(GraphUses *uses, const Node *old, Node *node) {
  if (node->type != DT_F32 && node->type != DT_I32) return node;
  if (is_with_literal(old, MAP_SUB) && is_with_literal(node, MAP_SUB) && node_is_map(old->inputs[0], MAP_CAST) &&
      is_with_literal(node->inputs[0], MAP_SUB) && old->inputs[0]->inputs[0]->type == DT_I8) {
    const Node *literal = node->inputs[1];
    double zero_point = node->type == DT_F32 ? literal->literal.real : (double)literal->literal.integer;
    Node *widened = node->inputs[0]->inputs[0];
    if (zero_point != floor(zero_point) || fabs(zero_point) > SIGN_BIT) return node;
    return zero_point == -SIGN_BIT ? widened : g_with_number(MAP_SUB, widened, zero_point + SIGN_BIT);
  }
  if (!node_is_map(old, MAP_CAST) || !node_is_map(node, MAP_CAST) || node->inputs[0]->type != DT_I8) return node;
  double zero_point;
  Node *rounded = rounded_source(node->inputs[0], &zero_point);
  if (!rounded || rounded->type != DT_F32 || zero_point != floor(zero_point) || node->is_constant ||
      user_count(uses, old->inputs[0]) > 1)
    return node;
  return g_with_number(MAP_SUB, g_cast(saturated_levels(rounded, zero_point + SIGN_BIT, DT_U8), node->type), SIGN_BIT);
}

void use_integer_gemms(Graph *graph, const Target *target) {
  if (target->mma_k) rewrite_with_uses(graph, move_zero_to_origin, NULL);
  if (target->is_cpu) {
    rewrite_with_uses(graph, move_to_unsigned, NULL);
    select_among_bytes(graph);
  }
  graph_rewrite(graph, rewrite_gemm, (void *)target);
}
