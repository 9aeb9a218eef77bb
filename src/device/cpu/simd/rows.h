// Reductions of one row, and the exponentials of a softmax.
#ifndef TERCEL_DEVICE_CPU_SIMD_ROWS_H
#define TERCEL_DEVICE_CPU_SIMD_ROWS_H

#include "device/cpu/simd/map.h"

VECTOR_LOOP float fold_row(const LooseFloat *x, int count, float identity, Floats (*combine)(Floats, Floats)) {
  Floats ways[4] = {splat(identity), splat(identity), splat(identity), splat(identity)};
  int at = 0;
  for (; at + 4 * LANES <= count; at += 4 * LANES) {
    UNROLL for (ptrdiff_t i = 0; i < 4; i++) ways[i] = combine(ways[i], load(x + at + i * LANES));
  }
  Floats total = at ? combine(combine(ways[0], ways[1]), combine(ways[2], ways[3])) : ways[0];
  for (; at + LANES <= count; at += LANES) total = combine(total, load(x + at));
  if (at < count)
    total = combine(total, choose(first_lanes(count - at), load_part(x + at, count - at), splat(identity)));
  return fold_lanes(total, combine);
}

KERNEL float row_sum(const LooseFloat *x, int count) { return fold_row(x, count, 0, plus); }

VECTOR_LOOP void fold_each_row(float *results, CpuTile rows, float identity, Floats (*combine)(Floats, Floats)) {
  for (int row = 0; row < rows.rows; row++)
    results[row] = fold_row((const LooseFloat *)(rows.data + row * rows.pitch), rows.columns, identity, combine);
}

VECTOR Floats integer_sum(Floats a, Floats b) { return integer_add_lanes((Floats[]){a, b}); }
VECTOR Floats larger_integer(Floats a, Floats b) { return integer_max_lanes((Floats[]){a, b}); }
VECTOR Floats smaller_integer(Floats a, Floats b) { return integer_min_lanes((Floats[]){a, b}); }

// An integer travels as the float with its bits. The identity of the greatest or least of a row is its first element.
VECTOR_LOOP void fold_integer_rows(float *results, CpuTile rows, bool is_sum, Floats (*combine)(Floats, Floats)) {
  for (int row = 0; row < rows.rows; row++) {
    const LooseFloat *x = (const LooseFloat *)(rows.data + row * rows.pitch);
    results[row] = fold_row(x, rows.columns, is_sum ? 0 : *x, combine);
  }
}

KERNEL void fold_rows(float *results, const CpuTile *rows, MapOp op, DType type) {
  if (type == DT_I32 && op == MAP_ADD)
    fold_integer_rows(results, *rows, true, integer_sum);
  else if (type == DT_I32 && op == MAP_MAX)
    fold_integer_rows(results, *rows, false, larger_integer);
  else if (type == DT_I32)
    fold_integer_rows(results, *rows, false, smaller_integer);
  else if (op == MAP_ADD)
    fold_each_row(results, *rows, 0, plus);
  else if (op == MAP_MAX)
    fold_each_row(results, *rows, -INFINITY, larger);
  else
    fold_each_row(results, *rows, INFINITY, smaller);
}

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
