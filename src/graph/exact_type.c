// Finds the float32 values that a half type holds exactly, such as those that a float16 model casts up around a norm.
#include <math.h>

#include "graph/node.h"

bool node_fits_half(const Node *node, DType half) {
  if (node->prim != PRIM_LITERAL || node->type != DT_F32) return node->exact_type == half;
  uint16_t bits;
  scalar_store(half, &bits, 0, node->literal);
  return isnan(node->literal.real) || scalar_load(half, &bits, 0).real == node->literal.real;
}

bool node_copies_input(const Node *node, int input) {
  switch (node->prim) {
  case PRIM_VIEW:
  case PRIM_CONCAT: return true;
  case PRIM_GATHER: return input == 0;
  case PRIM_REDUCE: return node->reduce.op == MAP_MIN || node->reduce.op == MAP_MAX;
  case PRIM_MAP:
    if (node->op == MAP_SELECT) return input > 0;
    return node->op == MAP_CAST || node->op == MAP_NEG || node->op == MAP_ABS || node->op == MAP_MIN ||
           node->op == MAP_MAX;
  default: return false;
  }
}

DType find_exact_type(const Node *node) {
  if (node->type != DT_F32) return node->type;
  DType half = DT_NONE;
  for (int i = 0; i < node->input_count; i++)
    if (node_copies_input(node, i) && dtype_is_half(node->inputs[i]->exact_type)) half = node->inputs[i]->exact_type;
  for (int i = 0; half && i < node->input_count; i++)
    if (node_copies_input(node, i) && !node_fits_half(node->inputs[i], half)) return DT_F32;
  return half ? half : DT_F32;
}

DType gemm_input_type(const Node *gemm) {
  DType half = gemm->inputs[0]->exact_type;
  bool is_exact = gemm->prim != PRIM_ATTENTION && dtype_is_half(half) && node_fits_half(gemm->inputs[1], half);
  return is_exact ? half : gemm->inputs[0]->type;
}

// Weights that are quantised or gathered have kernels of their own.
static bool has_plain_weights(const Node *gemm) {
  const Node *node = gemm->inputs[1];
  while (node->prim == PRIM_VIEW || (node->is_constant && node->input_count && dtype_is_float(node->type)))
    node = node->inputs[0];
  return node->prim != PRIM_GATHER && dtype_is_float(node->type) && dtype_size(node->type) > 1;
}

DType gemm_operand_type(const Node *gemm, const Target *target, Precision precision) {
  DType type = gemm_input_type(gemm);
  if (!target->is_portable && type == DT_F64 && gemm->prim == PRIM_MATMUL) return type;
  DType half = type != DT_F32                 ? type
               : precision == PRECISION_BF16  ? DT_BF16
               : precision_is_fp16(precision) ? DT_F16
                                              : type;
  // Arm multiplies float16 no faster than float32, in which a conv can take Winograd's method.
  bool has_dot = half == DT_BF16 ? target->has_bf16_dot
                                 : half == DT_F16 && target->has_f16_dot &&
                                       (gemm->prim == PRIM_MATMUL || target->has_tile_registers);
  if (has_dot && !gemm->is_constant && has_plain_weights(gemm) &&
      (gemm->prim == PRIM_MATMUL || !conv_is_depthwise(gemm)))
    return half;
  return target_operand_type(target, precision, type);
}
