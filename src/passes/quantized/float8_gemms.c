// Turns GEMMs and convolutions of two dequantised float8 tensors into products of their values, which the epilogue
// scales. Tensor cores for float8 take the values as they are. Elsewhere they become float16, which holds them exactly.
#include "graph/dequantized.h"
#include "passes/pass.h"

static bool match_operand(const Node *gemm, int input, Dequantized *parts) {
  if (!dequantized_match(gemm->inputs[input], parts) || !dtype_is_float8(parts->format)) return false;
  parts->scale = compacted(parts->scale);
  return is_single_along(parts->scale, summed_axes(gemm, input));
}

static Node *rewrite_gemm(void *context, const Node *old, Node *node) {
  (void)old;
  const PassTarget *pass = context;
  Dequantized a, b;
  if ((node->prim != PRIM_MATMUL && node->prim != PRIM_CONV) || node->is_constant) return node;
  if (node->prim == PRIM_CONV && conv_is_depthwise(node)) return node;
  if (!match_operand(node, 0, &a) || !match_operand(node, 1, &b)) return node;
  Node *operands[] = {a.values, b.values};
  if (a.format != b.format || !target_multiplies_float8(pass->target, a.format) ||
      !may_sum_narrowly(pass->precision, node)) {
    if (pass->precision == PRECISION_FP16_ACC) return node; // sums in float16 must be of scaled values
    for (int i = 0; i < 2; i++) operands[i] = g_cast(g_cast(operands[i], DT_F16), DT_F32);
  }
  return g_cast(g_mul(g_rebuild(node, operands), g_mul(a.scale, by_column(node, b.scale))), node->type);
}

void use_float8_gemms(Graph *graph, const Target *target, Precision precision) {
  graph_rewrite(graph, rewrite_gemm, &(PassTarget){target, precision});
}
