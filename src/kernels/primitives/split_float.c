// Splits float32 operands for tensor cores, and multiplies them with mma.sync.
#include "kernels/primitives/split_float.h"

#include <math.h>

#include "kernels/primitives/fragments.h"

enum { TF32_BITS = ~0x1fff };
static const double LARGEST_BF16 = 0x1.fep127;

static Val as_type(KirBuilder *k, KirType type, Val value) {
  return k_type(k, value) == type ? value : k_convert(k, KIR_BITCAST, type, value);
}

// The high part is always finite, so an infinity or NaN lies in the low part alone. It then meets only the other
// operand's high part, which has that operand's sign, and is zero only if the operand is.
SplitFloat split_float(KirBuilder *k, SplitScheme scheme, SplitSide side, Val value) {
  Val x = as_type(k, KIR_F32, value);
  Val limit = k_real(k, KIR_F32, LARGEST_BF16);
  // B's high part meets A's low part in an MMA of its own. Beside an infinity, that product must not overflow.
  if (scheme == SPLIT_3XTF32 && side == SPLIT_B) {
    Val is_finite = k_binary(k, KIR_LT, k_unary(k, KIR_ABS, x), k_real(k, KIR_F32, INFINITY));
    limit = k_select(k, is_finite, limit, k_real(k, KIR_F32, 1));
  }
  Val finite = as_type(k, KIR_I32, k_binary(k, KIR_CLAMP_ABS, x, limit));
  Val word = k_with(k, KIR_AND, round_for_tf32(k, DT_F32, finite), TF32_BITS), high = as_type(k, KIR_F32, word);
  Val low = k_sub(k, x, high);
  if (scheme == SPLIT_3XTF32) return (SplitFloat){word, as_type(k, KIR_I32, low)};
  return (SplitFloat){word, k_pack_halves(k, DT_BF16, side == SPLIT_A ? low : high, side == SPLIT_A ? high : low)};
}

void warp_mma_split(KirBuilder *k, Var accumulators, SplitScheme scheme, const SplitFloat *a, const SplitFloat *b) {
  Val a_high[] = {a[0].high, a[1].high, a[2].high, a[3].high}, b_high[] = {b[0].high, b[1].high};
  Val a_correction[] = {a[0].correction, a[1].correction, a[2].correction, a[3].correction};
  Val b_correction[] = {b[0].correction, b[1].correction};
  Var partial = k_variables(k, KIR_F32, 4);
  for (int i = 0; i < 4; i++) k_set(k, partial + i, k_real(k, KIR_F32, 0));
  if (scheme == SPLIT_3XTF32) {
    warp_mma(k, partial, DT_F32, a_correction, b_high);
    warp_mma(k, partial, DT_F32, a_high, b_correction);
  } else {
    warp_mma(k, partial, DT_BF16, a_correction, b_correction);
  }
  warp_mma(k, partial, DT_F32, a_high, b_high);
  split_add_partial(k, accumulators, partial, 4);
}

void split_add_partial(KirBuilder *k, Var totals, Var partial, int count) {
  for (int i = 0; i < count; i++) {
    Val total = k_get(k, totals + i);
    k_set(k, totals + i, k_add(k, total, k_get(k, partial + i)));
  }
}
