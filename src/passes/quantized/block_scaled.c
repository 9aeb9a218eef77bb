// Turns matmuls of two tensors in MXFP8, MXFP4 or NVFP4 into block-scaled ones, for the tensor cores that have them.
#include "graph/dequantized.h"
#include "passes/pass.h"

enum { STEP_BYTES = 32 }; // of K, which one instruction takes

// An operand as [lines, K]: values * block scales * rest, where the rest is the same along a line.
typedef struct BlockOperand {
  Dequantized elements, scales;
} BlockOperand;

static bool match_operand(Node *lines, BlockOperand *operand) {
  Dequantized *scales = &operand->scales;
  if (!dequantized_match(lines, &operand->elements) || !dequantized_match(operand->elements.scale, scales))
    return false;
  DType element = operand->elements.format;
  bool is_mx = scales->format == DT_F8E8M0 && (dtype_is_float8(element) || element == DT_F4E2M1);
  if (!is_mx && (scales->format != DT_F8E4M3FN || element != DT_F4E2M1)) return false;
  scales->scale = compacted(scales->scale);
  return node_is_blockwise(scales->values, 1, dim_const(scale_block_length(scales->format))) &&
         is_single_along(scales->scale, 1U << 1);
}

static Node *padded(Node *x, int multiple) {
  return g_pad(x, 1, dim_const(0), dim_sub(dim_round_up(node_dim(x, 1), multiple), node_dim(x, 1)), NULL);
}

static Node *every(Node *x, int step, int first) {
  return g_slice(x, 1, dim_const(first), dim_ceil_div(node_dim(x, 1), dim_const(step)), step);
}

// The lines as BlockScaling describes them.
static Node *encoded(const BlockOperand *operand, BlockScaling *blocks) {
  Node *codes = operand->elements.values, *scales = g_bitcast(operand->scales.values, DT_U8);
  // Tensor cores ignore the sign of a float8 scale, so it moves to the elements.
  if (blocks->scale == DT_F8E4M3FN) {
    codes = g_binary(MAP_XOR, codes, g_with_number(MAP_AND, g_with_number(MAP_SHR, scales, 4), 8));
    scales = g_with_number(MAP_AND, scales, INT8_MAX);
  }
  codes = padded(codes, STEP_BYTES * 8 / dtype_bits(blocks->element));
  if (blocks->element == DT_F4E2M1)
    codes = g_bitcast(g_binary(MAP_OR, every(codes, 2, 0), g_with_number(MAP_SHL, every(codes, 2, 1), 4)), DT_F8E4M3FN);
  scales = padded(every(scales, scale_block_length(blocks->scale), 0), VECTOR_BYTES);
  blocks->scale_bytes = (int)node_dim(scales, 1).constant;
  return g_concat((Node *[]){codes, g_bitcast(scales, codes->type)}, 2, 1);
}

static Node *transposed(Node *x) { return g_move_axis(x, 0, 1); }

static Node *rewrite_matmul(void *precision, const Node *old, Node *node) {
  (void)old;
  if (node->prim != PRIM_MATMUL || node->shape.rank != 2 || node->is_constant) return node;
  if (!dim_is_const(node_dim(node->inputs[0], 1)) || !may_sum_narrowly(*(Precision *)precision, node)) return node;
  BlockOperand a, b;
  if (!match_operand(node->inputs[0], &a) || !match_operand(transposed(node->inputs[1]), &b)) return node;
  if (a.elements.format != b.elements.format || a.scales.format != b.scales.format) return node;
  BlockScaling blocks = {a.elements.format, a.scales.format, 0};
  Node *left = encoded(&a, &blocks), *right = transposed(encoded(&b, &blocks));
  Node *sums = g_block_scaled_matmul(left, right, blocks);
  return g_cast(g_mul(sums, g_mul(a.scales.scale, transposed(b.scales.scale))), node->type);
}

void use_block_scaled_matmuls(Graph *graph, Precision precision) { graph_rewrite(graph, rewrite_matmul, &precision); }
