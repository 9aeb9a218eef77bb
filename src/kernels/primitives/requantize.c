// Requantisation. Conversions run at a fraction of the rate of arithmetic, so values are rounded by adding a magic
// number, or by the instruction that packs them.
#include "kernels/primitives/requantize.h"

#include <math.h>

enum { ROUNDING_ADDEND = 3 << 22 }; // floats around it are whole numbers

// Moves to the first operand of this operation on a literal, which must be a small whole number.
static bool peel(const Expr **expr, MapOp op, int *number) {
  const Expr *map = *expr;
  if (map->kind != EXPR_MAP || map->op != op || map->operands[1]->kind != EXPR_LITERAL) return false;
  double value = map->operands[1]->literal.real;
  if (!(value >= INT8_MIN && value <= UINT8_MAX) || value != (int)value) return false;
  *number = (int)value;
  *expr = map->operands[0];
  return true;
}

bool requantization_match(const Expr *expr, Requantization *found) {
  if (expr->kind != EXPR_MAP || expr->op != MAP_CAST || !dtype_is_byte(expr->type)) return false;
  const Expr *inner = expr->operands[0];
  *found = (Requantization){0};
  if (inner->type != DT_F32 || !peel(&inner, MAP_MIN, &found->high) || !peel(&inner, MAP_MAX, &found->low))
    return false;
  peel(&inner, MAP_ADD, &found->zero);
  found->source = inner->operands[0];
  return inner->kind == EXPR_MAP && inner->op == MAP_ROUND && found->low == (expr->type == DT_I8 ? INT8_MIN : 0) &&
         found->high == found->low + UINT8_MAX;
}

Val quotient_by_scale(KirBuilder *k, Val x, double scale) {
  // The reciprocal is the sum of two floats of one sign, so that an infinite x gives no NaN.
  float high = (float)(1 / scale);
  if (fabsf(high) > fabs(1 / scale)) high = nextafterf(high, 0);
  float low = (float)(1 / scale - high);
  // A portable target's FMA may round the product.
  if (kir_target(k)->is_portable || !isnormal(high) || !isnormal(low))
    return k_binary(k, KIR_DIV, x, k_real(k, KIR_F32, scale));
  Val rest = k_mul(k, x, k_real(k, KIR_F32, low));
  return k_fma(k, x, k_real(k, KIR_F32, high), rest);
}

Val requantize_unclamped(KirBuilder *k, const Requantization *rule, Val x) {
  return k_sub(k, k_add(k, x, k_real(k, KIR_F32, ROUNDING_ADDEND)), k_real(k, KIR_F32, ROUNDING_ADDEND - rule->zero));
}

void store_saturated(KirBuilder *k, DType type, KirAddress address, int count, const Val *values, Val mask) {
  Val words[4] = {0};
  for (int i = (count - 1) / 2 * 2; i >= 0; i -= 2) {
    Val *word = &words[i / 4];
    *word = kir_emit(k, KIR_PACK_BYTES, KIR_I32, 1,
                     OPERANDS(values[i], values[MIN(i + 1, count - 1)], *word ? *word : k_int(k, 0)),
                     ATTRIBUTES(.packed.type = type));
  }
  k_store(k, address, count, words, mask);
}
