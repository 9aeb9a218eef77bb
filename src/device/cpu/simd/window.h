// The sum or the maximum of a window's taps, as pools and convolutions of few channels have them.
#ifndef TERCEL_DEVICE_CPU_SIMD_WINDOW_H
#define TERCEL_DEVICE_CPU_SIMD_WINDOW_H

#include "device/cpu/simd/move.h"

VECTOR_LOOP Floats load_stepped(const LooseFloat *from, int step, int count) {
  if (count == 1) return splat(*from);
  if (step == 1) return load_some(from, count);
  if (count == LANES) return load_alternate(from);
  // The second load starts one element early, as in load_alternate.
  bool is_short = 2 * count <= LANES;
  return alternate_lanes(load_part(from, is_short ? 2 * count - 1 : LANES),
                         is_short ? splat(0) : load_part(from + LANES - 1, 2 * count - LANES));
}

// Several vectors go through the taps together, and they may come from several rows.
VECTOR_LOOP void fold_taps_of(CpuTile result, const WindowArgs *args, bool is_sum, int step, int count) {
  for (ptrdiff_t row = 0, column = 0; row < result.rows;) {
    ptrdiff_t from[WINDOW_WAYS], to[WINDOW_WAYS];
    Floats totals[WINDOW_WAYS];
    UNROLL for (int i = 0; i < WINDOW_WAYS; i++) {
      ptrdiff_t y = MIN(row, result.rows - 1), x = MIN(column, result.columns - count);
      from[i] = y * args->stride + x * step;
      to[i] = y * result.pitch + x * 4;
      totals[i] = splat(args->initial);
      column += count;
      if (column >= result.columns) column = 0, row++;
    }
    for (int tap = 0; tap < args->count; tap++) {
      UNROLL for (int i = 0; i < WINDOW_WAYS; i++) {
        Floats x = load_stepped(args->taps[tap] + from[i], step, count);
        totals[i] = is_sum ? totals[i] + x * args->weights[tap] : larger(totals[i], x);
      }
    }
    UNROLL for (int i = 0; i < WINDOW_WAYS; i++) {
      if (count == LANES)
        store(result.data + to[i], totals[i]);
      else
        store_part(result.data + to[i], totals[i], count);
    }
  }
}

VECTOR_LOOP void fold_taps_by_step(const CpuTile *result, const WindowArgs *args, bool is_sum) {
  if (result->columns <= 2)
    fold_taps_of(*result, args, is_sum, args->step, 1);
  else if (result->columns < LANES)
    fold_taps_of(*result, args, is_sum, args->step, MAX(result->columns % LANES, 2));
  else if (args->step == 1)
    fold_taps_of(*result, args, is_sum, 1, LANES);
  else
    fold_taps_of(*result, args, is_sum, 2, LANES);
}

KERNEL void fold_taps(const CpuTile *result, const WindowArgs *args) {
  if (args->is_sum)
    fold_taps_by_step(result, args, true);
  else
    fold_taps_by_step(result, args, false);
}

#endif
