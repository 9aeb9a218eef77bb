// Splits float32 operands for tensor cores, and multiplies them with mma.sync.
#include "kernels/primitives/split_float.h"

#include <math.h>

#include "kernels/primitives/fragments.h"

enum { TF32_BITS = ~0x1fff, MANTISSA_BITS = 23, EXPONENT_BITS = 0xff << MANTISSA_BITS, BIAS = 127 };
enum { LEAST_POWER = -149 }; // of two, in float32
static const double LARGEST_TF32 = 0x1.ffcp127;

static Val as_type(KirBuilder *k, KirType type, Val value) {
  return k_type(k, value) == type ? value : k_convert(k, KIR_BITCAST, type, value);
}

// The high part is always finite, so an infinity or NaN lies in the low part alone. It then meets only the other
// operand's high part, which has that operand's sign, and is zero only if the operand is.
SplitFloat split_float(KirBuilder *k, Val value) {
  Val x = as_type(k, KIR_F32, value);
  // The high part meets the other operand's low part too. Beside an infinity, that product must not overflow.
  Val is_finite = k_binary(k, KIR_LT, k_unary(k, KIR_ABS, x), k_real(k, KIR_F32, INFINITY));
  Val limit = k_select(k, is_finite, k_real(k, KIR_F32, LARGEST_TF32), k_real(k, KIR_F32, 1));
  Val finite = as_type(k, KIR_I32, k_binary(k, KIR_CLAMP_ABS, x, limit));
  Val word = k_with(k, KIR_AND, round_for_tf32(k, DT_F32, finite), TF32_BITS);
  return (SplitFloat){word, as_type(k, KIR_I32, k_sub(k, x, as_type(k, KIR_F32, word)))};
}

void split_add_partial(KirBuilder *k, Var totals, Var partial, int count) {
  for (int i = 0; i < count; i++) {
    Val total = k_get(k, totals + i);
    k_set(k, totals + i, k_add(k, total, k_get(k, partial + i)));
  }
}

static Val power_of_two(KirBuilder *k, Val biased) {
  return as_type(k, KIR_F32, k_with(k, KIR_SHL, biased, MANTISSA_BITS));
}

// An infinity gets a scale like any other exponent, and an infinite unit. All the row's results are then not finite.
ScaledRow split_scale_for(KirBuilder *k, Val largest) {
  Val power = k_with(k, KIR_AND, as_type(k, KIR_I32, largest), EXPONENT_BITS);
  Val inverse = k_sub(k, k_int(k, (int32_t)((2U * BIAS + SPLIT_TOP_EXPONENT) << MANTISSA_BITS)), power);
  return (ScaledRow){as_type(k, KIR_F32, inverse), as_type(k, KIR_F32, power)};
}

ScaledRow split_scale_row(KirBuilder *k, const Val *words, int count, int step, int lanes, Val exponent) {
  // A smaller row is scaled as if it had this size, so that float32 holds both its scale and its unit.
  Val for_unit = k_sub(k, k_int(k, LEAST_POWER + 2 * SPLIT_TOP_EXPONENT + 2 * BIAS), exponent);
  Val least = power_of_two(k, k_with(k, KIR_MAX, for_unit, SPLIT_TOP_EXPONENT));
  Val weight_unit = power_of_two(k, k_plus(k, exponent, -2 * SPLIT_TOP_EXPONENT));
  Val largest[2] = {least};
  for (int i = 0; i < count; i++) {
    Val size = k_unary(k, KIR_ABS, as_type(k, KIR_F32, words[i * step]));
    largest[i % 2] = largest[i % 2] ? k_binary(k, KIR_MAX, largest[i % 2], size) : size;
  }
  Val top = k_reduce_lanes(k, KIR_MAX, k_binary(k, KIR_MAX, largest[0], largest[1]), 1, lanes);
  ScaledRow row = split_scale_for(k, top);
  return (ScaledRow){row.scale, k_mul(k, row.unit, weight_unit)};
}

// As in split_float, an infinity lies in the low part alone.
SplitFloat split_into_halves(KirBuilder *k, Val scale, Val first, Val second) {
  Val x[] = {k_mul(k, as_type(k, KIR_F32, first), scale), k_mul(k, as_type(k, KIR_F32, second), scale)}, low[2];
  Val high = kir_emit(k, KIR_PACK_FINITE, KIR_I32, 1, OPERANDS(x[0], x[1]), NO_ATTRIBUTES);
  for (int i = 0; i < 2; i++) low[i] = k_sub(k, x[i], k_unpack_half(k, DT_F16, high, i));
  return (SplitFloat){high, k_pack_halves(k, DT_F16, low[0], low[1])};
}

// A single part must keep an infinity.
SplitFloat split_pair(KirBuilder *k, int parts, Val scale, const Val pair[2]) {
  if (parts > 1) return split_into_halves(k, scale, pair[0], pair[1]);
  Val first = k_mul(k, pair[0], scale);
  return (SplitFloat){k_pack_halves(k, DT_F16, first, k_mul(k, pair[1], scale)), 0};
}

SplitFragments split_fragments(KirBuilder *k, const Val *words, int count, Val exponent) {
  SplitFragments fragments;
  ScaledRow rows[2];
  for (int row = 0; row < 2; row++) {
    rows[row] = split_scale_row(k, words + row, count / 2, 2, 4, exponent);
    fragments.units[row] = rows[row].unit;
  }
  for (int i = 0; i < count / 2; i++)
    fragments.words[i] =
        split_into_halves(k, rows[i % 2].scale, words[i / 2 * 4 + i % 2], words[i / 2 * 4 + i % 2 + 2]);
  return fragments;
}

void split_add_scaled_partial(KirBuilder *k, Var totals, Var partial, int count, const Val units[2]) {
  for (int i = 0; i < count; i++) {
    Val total = k_get(k, totals + i);
    k_set(k, totals + i, k_fma(k, k_get(k, partial + i), units[i / 2 % 2], total));
  }
}

// Here too an infinity or NaN lies in the last part alone, and the first has its sign.
SplitThirds split_into_thirds(KirBuilder *k, Val first, Val second) {
  enum { BF16_BITS = ~0xffff, BF16_HALF_ULP = 0x8000, HIGH_HALVES = 0x7632, ONE = BIAS << MANTISSA_BITS };
  Val parts[3][2];
  for (int i = 0; i < 2; i++) {
    Val x = as_type(k, KIR_F32, i ? second : first), bits = as_type(k, KIR_I32, i ? second : first);
    Val is_finite = k_binary(k, KIR_LT, k_unary(k, KIR_ABS, x), k_real(k, KIR_F32, INFINITY));
    parts[0][i] = k_with(k, KIR_AND, bits, BF16_BITS);
    parts[0][i] = k_select(k, is_finite, parts[0][i], k_with(k, KIR_AND, bits, INT32_MIN | ONE));
    Val rest = k_sub(k, x, as_type(k, KIR_F32, parts[0][i]));
    Val rounded = k_with(k, KIR_AND, k_plus(k, as_type(k, KIR_I32, rest), BF16_HALF_ULP), BF16_BITS);
    parts[1][i] = k_select(k, is_finite, rounded, k_int(k, 0));
    parts[2][i] = as_type(k, KIR_I32, k_sub(k, rest, as_type(k, KIR_F32, parts[1][i])));
  }
  SplitThirds thirds;
  for (int i = 0; i < 3; i++)
    thirds.parts[i] = kir_emit(k, KIR_PERMUTE_BYTES, KIR_I32, 1, 2, parts[i], ATTRIBUTES(.selector = HIGH_HALVES));
  return thirds;
}

// A high part is at most 2^15 and a low one 2^3, so 32 of their products fit in float16 after this shift.
enum { CORRECTION_SHIFT = 8 };

static Val shifted_down(KirBuilder *k, Val halves) {
  return fma_halves(k, DT_F16, halves, halves_of(k, DT_F16, 1.0 / (1 << CORRECTION_SHIFT)), k_int(k, 0));
}

// The corrections are 2^11 times smaller than the sum, so float16 has all the bits that they need. Each has sums of its
// own, so that a term is rounded only once.
static void multiply_with_half_sums(KirBuilder *k, Var partial, int steps, const SplitFloat *a, const SplitFloat *b) {
  CHECK(steps <= 2);
  Var corrections = k_variables(k, KIR_I32, 4);
  for (int i = 0; i < 4; i++) k_set(k, corrections + i, k_int(k, 0));
  for (int step = 0; step < steps; step++) {
    Val left[3][4], right[3][2];
    for (int i = 0; i < 4; i++) {
      SplitFloat x = a[4 * step + i], y = b[2 * step + i / 2];
      left[0][i] = x.correction, right[0][i / 2] = shifted_down(k, y.high);
      left[1][i] = shifted_down(k, x.high), right[1][i / 2] = y.correction;
      left[2][i] = x.high, right[2][i / 2] = y.high;
    }
    for (int pass = 0; pass < 2; pass++) warp_mma_into_halves(k, corrections + 2 * pass, left[pass], right[pass]);
    warp_mma(k, partial, DT_F16, left[2], right[2]);
  }
  for (int i = 0; i < 4; i++) {
    Val first = k_unpack_half(k, DT_F16, k_get(k, corrections + i / 2), i % 2);
    Val both = k_add(k, first, k_unpack_half(k, DT_F16, k_get(k, corrections + 2 + i / 2), i % 2));
    k_set(k, partial + i, k_fma(k, both, k_real(k, KIR_F32, 1 << CORRECTION_SHIFT), k_get(k, partial + i)));
  }
}

Var warp_mma_split(KirBuilder *k, DType type, int steps, const SplitFloat *a, const SplitFloat *b) {
  Var partial = k_variables(k, KIR_F32, 4);
  for (int i = 0; i < 4; i++) k_set(k, partial + i, k_real(k, KIR_F32, 0));
  if (type == DT_F16 && kir_target(k)->family->doubles_half_sums) {
    multiply_with_half_sums(k, partial, steps, a, b);
    return partial;
  }
  for (int pass = 0; pass < 3; pass++) {
    for (int step = 0; step < steps; step++) {
      Val left[4], right[2];
      for (int i = 0; i < 4; i++) left[i] = pass == 0 ? a[4 * step + i].correction : a[4 * step + i].high;
      for (int i = 0; i < 2; i++) right[i] = pass == 1 ? b[2 * step + i].correction : b[2 * step + i].high;
      warp_mma(k, partial, type, left, right);
    }
  }
  return partial;
}
