// Reductions of one row, and the exponentials of a softmax.
#ifndef TERCEL_DEVICE_CPU_SIMD_ROWS_H
#define TERCEL_DEVICE_CPU_SIMD_ROWS_H

#include "device/cpu/simd/doubles.h"

// Leaves one vector of a row of so many words.
VECTOR_LOOP Floats fold_words(const LooseFloat *x, int count, Floats identity, Floats (*combine)(Floats, Floats)) {
  Floats ways[4] = {identity, identity, identity, identity};
  int at = 0;
  for (; at + 4 * LANES <= count; at += 4 * LANES) {
    UNROLL for (ptrdiff_t i = 0; i < 4; i++) ways[i] = combine(ways[i], load(x + at + i * LANES));
  }
  Floats total = at ? combine(combine(ways[0], ways[1]), combine(ways[2], ways[3])) : ways[0];
  for (; at + LANES <= count; at += LANES) total = combine(total, load(x + at));
  if (at < count) total = combine(total, choose(first_lanes(count - at), load_part(x + at, count - at), identity));
  return total;
}

VECTOR_LOOP float fold_row(const LooseFloat *x, int count, float identity, Floats (*combine)(Floats, Floats)) {
  return fold_lanes(fold_words(x, count, splat(identity), combine), combine);
}

KERNEL float row_sum(const LooseFloat *x, int count) { return fold_row(x, count, 0, plus); }

// The identity of the greatest or least of a row is any of its elements. For bytes those are the last four, which
// thereby count even if they fill no word.
VECTOR_LOOP Floats identity_of_row(const char *row, int count, int size) {
  uint64_t bits = 0;
  if (size == 8) {
    memcpy(&bits, row, sizeof bits);
    return (Floats)((LongBits){0} + bits);
  }
  if (size == 4 || count >= 4) return splat_sized(row + (size == 4 ? 0 : count - 4), 4);
  for (int i = 0; i < 4; i++) bits = bits << 8 | (uint8_t)row[MIN(i, count - 1)];
  return (Floats)((Bits){0} + (uint32_t)bits);
}

// Elements of any type travel as the floats with their bits.
VECTOR_LOOP void fold_each_row(char *results, CpuTile rows, DType type, MapOp op, int size,
                               Floats (*combine)(Floats, Floats)) {
  for (int row = 0; row < rows.rows; row++, rows.data += rows.pitch, results += MAX(size, 4)) {
    Floats identity = op == MAP_ADD ? splat(0) : identity_of_row(rows.data, rows.columns, size);
    Floats total = fold_words((const LooseFloat *)rows.data, rows.columns * size / 4, identity, combine);
    if (size == 1) {
      UNROLL for (int bits = 8; bits < 32; bits *= 2) total = combine(total, (Floats)((Bits)total >> bits));
    } else if (size == 8) {
      UNROLL for (int lanes = LANES / 2; lanes > 1; lanes /= 2) total =
          combine(total, shuffled(total, total, lane_numbers() ^ lanes));
    }
    if (size < 8) total[0] = fold_lanes(total, combine);
    if (size == 1) total = type == DT_I8 ? (Floats)signed_byte((Bits)total) : (Floats)((Bits)total & UINT8_MAX);
    uint64_t first = ((LongBits)total)[0];
    memcpy(results, &first, (size_t)MAX(size, 4));
  }
}

// Each row has the kernel's name, its type and operation, the C type of an element, and how the vectors a and b of
// those combine.
#define WHERE(mask, a, b) (((Bits)(mask) & (Bits)(a)) | (~(Bits)(mask) & (Bits)(b)))
// clang-format off
#define EACH_WORD_FOLD(ROW) \
  ROW(sum_floats, DT_F32, MAP_ADD, float, a + b) \
  ROW(max_floats, DT_F32, MAP_MAX, float, larger(a, b)) \
  ROW(min_floats, DT_F32, MAP_MIN, float, smaller(a, b)) \
  ROW(sum_integers, DT_I32, MAP_ADD, uint32_t, a + b) \
  ROW(max_integers, DT_I32, MAP_MAX, int32_t, choose(a > b, (Floats)a, (Floats)b)) \
  ROW(min_integers, DT_I32, MAP_MIN, int32_t, choose(a < b, (Floats)a, (Floats)b))
#ifdef SMALL_CODE
#define EACH_FOLD EACH_WORD_FOLD
#else
#define EACH_FOLD(ROW) \
  EACH_WORD_FOLD(ROW) \
  ROW(sum_doubles, DT_F64, MAP_ADD, double, a + b) \
  ROW(max_doubles, DT_F64, MAP_MAX, double, WHERE((a > b) | (a != a), a, b)) \
  ROW(min_doubles, DT_F64, MAP_MIN, double, WHERE((a < b) | (a != a), a, b)) \
  ROW(sum_longs, DT_I64, MAP_ADD, uint64_t, a + b) \
  ROW(max_longs, DT_I64, MAP_MAX, int64_t, WHERE(a > b, a, b)) \
  ROW(min_longs, DT_I64, MAP_MIN, int64_t, WHERE(a < b, a, b)) \
  ROW(max_u8s, DT_U8, MAP_MAX, uint8_t, WHERE(a > b, a, b)) \
  ROW(min_u8s, DT_U8, MAP_MIN, uint8_t, WHERE(a < b, a, b)) \
  ROW(max_i8s, DT_I8, MAP_MAX, int8_t, WHERE(a > b, a, b)) \
  ROW(min_i8s, DT_I8, MAP_MIN, int8_t, WHERE(a < b, a, b))
#endif
// clang-format on

#define FOLD_KERNEL(name, type, op, Element, expression)                                                               \
  VECTOR Floats name##_pair(Floats first, Floats second) {                                                             \
    typedef Element Lanes __attribute__((vector_size(sizeof(Floats))));                                                \
    Lanes a = (Lanes)first, b = (Lanes)second;                                                                         \
    return (Floats)(expression);                                                                                       \
  }                                                                                                                    \
  KERNEL void name(char *results, const CpuTile *rows) {                                                               \
    fold_each_row(results, *rows, type, op, sizeof(Element), name##_pair);                                             \
  }
#define FOLD_ROW(name, type, op, ...) {type, op, name},

EACH_FOLD(FOLD_KERNEL) // NOLINT(misc-redundant-expression)

static const RowFold ROW_FOLDS[] = {EACH_FOLD(FOLD_ROW){0}};

// The end of a row takes one element at a time. Only NaN is found in vain.
#define SEARCH_KERNEL(name, Element)                                                                                   \
  KERNEL int64_t name(const char *row, int64_t at, int64_t end, const char *rival, bool descending) {                  \
    typedef Element Lanes __attribute__((vector_size(sizeof(Floats))));                                                \
    typedef Element Loose __attribute__((aligned(1), may_alias));                                                      \
    const Loose *elements = (const Loose *)row;                                                                        \
    Element last = *(const Loose *)rival;                                                                              \
    for (int64_t count = sizeof(Floats) / sizeof last; at + count <= end; at += count) {                               \
      Lanes some = (Lanes)load(elements + at);                                                                         \
      Bits are_ahead = ~(descending ? (Bits)(some <= last) : (Bits)(some >= last));                                    \
      if (any_lane(sizeof last < 4 ? are_ahead != 0 : (Ints)are_ahead)) break;                                         \
    }                                                                                                                  \
    while (at < end && (descending ? elements[at] <= last : elements[at] >= last)) at++;                               \
    return at;                                                                                                         \
  }

SEARCH_KERNEL(search_floats, float)
SEARCH_KERNEL(search_doubles, double)
SEARCH_KERNEL(search_integers, int32_t)
SEARCH_KERNEL(search_longs, int64_t)
SEARCH_KERNEL(search_u8s, uint8_t)
SEARCH_KERNEL(search_i8s, int8_t)

KERNEL float row_peak(const LooseFloat *x, int count) { return fold_row(x, count, -INFINITY, if_greater); }

// Weights below 2^-126 vanish, as masked ones must. Subnormal ones would slow many processors down.
VECTOR Floats weights_at(const float *x, float scale, float shift) {
  return power_of_two(if_greater(splat(-127), (load(x) * scale - shift) * LOG2_E));
}

KERNEL float row_exponentiate(float *x, int count, float scale, float shift) {
  enum { WAYS = 4 };
  Floats sum = splat(0), ways[WAYS];
  int at = 0;
  for (; at + WAYS * LANES <= count; at += WAYS * LANES) {
    UNROLL for (ptrdiff_t i = 0; i < WAYS; i++) ways[i] = weights_at(x + at + i * LANES, scale, shift);
    UNROLL for (ptrdiff_t i = 0; i < WAYS; i++) store(x + at + i * LANES, ways[i]);
    sum += (ways[0] + ways[1]) + (ways[2] + ways[3]);
  }
  for (; at < count; at += LANES) {
    Floats weights = (Floats)(first_lanes(count - at) & (Ints)weights_at(x + at, scale, shift));
    store(x + at, weights);
    sum += weights;
  }
  return fold_lanes(sum, plus);
}

KERNEL void row_carry(double *restrict sums, LooseFloat *restrict totals, const LooseFloat *restrict terms, int count) {
  int at = 0;
  for (; at + LANES <= count; at += LANES)
    for (int i = 0; i < LANES; i++) totals[at + i] = (float)(sums[at + i] += terms[at + i]);
  for (; at < count; at++) totals[at] = (float)(sums[at] += terms[at]);
}

#endif
