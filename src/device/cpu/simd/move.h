// Kernels that move 32-bit elements: every second one, and transposition.
#ifndef TERCEL_DEVICE_CPU_SIMD_MOVE_H
#define TERCEL_DEVICE_CPU_SIMD_MOVE_H

#include "device/cpu/simd/vector.h"

// The second load starts one element early, so that it ends with the last element that is taken.
VECTOR Floats load_alternate(const LooseFloat *from) {
  Floats first = load(from), second = load(from + LANES - 1), even = first;
  UNROLL for (int i = 0; i < LANES; i++) even[i] = i < LANES / 2 ? first[2 * i] : second[2 * i - LANES + 1];
  return even;
}

KERNEL void take_alternate(const CpuTile *result, const char *source, ptrdiff_t pitch) {
  CpuTile to = *result;
  ptrdiff_t last = to.columns - LANES;
  for (int row = 0; row < to.rows; row++, to.data += to.pitch, source += pitch) {
    const LooseFloat *from = (const LooseFloat *)source;
    for (ptrdiff_t at = 0; at < last; at += LANES) store(to.data + at * 4, load_alternate(from + 2 * at));
    store(to.data + last * 4, load_alternate(from + 2 * last));
  }
}

VECTOR_LOOP void transpose_square(CpuTile to, const char *from, ptrdiff_t pitch, bool whole) {
  Floats lines[LANES], mixed[LANES];
  UNROLL for (int i = 0; i < LANES; i++) {
    const char *line = from + (whole || i < to.columns ? i : 0) * pitch;
    lines[i] = whole ? load(line) : load_part(line, to.rows);
  }
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    UNROLL for (ptrdiff_t i = 0; i < LANES / 2; i++)
        interleave(lines[i], lines[i + LANES / 2], &mixed[2 * i], &mixed[2 * i + 1]);
    UNROLL for (int i = 0; i < LANES; i++) lines[i] = mixed[i];
  }
  UNROLL for (int i = 0; i < LANES; i++) {
    if (whole)
      store(to.data + i * to.pitch, lines[i]);
    else if (i < to.rows)
      store_part(to.data + i * to.pitch, lines[i], to.columns);
  }
}

KERNEL void transpose(const CpuTile *result, const char *source, ptrdiff_t pitch) {
  for (ptrdiff_t column = 0; column < result->columns; column += LANES) {
    // The last squares overlap those before them where that makes them whole.
    if (column) column = MIN(column, result->columns - LANES);
    for (ptrdiff_t row = 0; row < result->rows; row += LANES) {
      if (row) row = MIN(row, result->rows - LANES);
      CpuTile square = {result->data + row * result->pitch + column * 4, result->pitch,
                        (int)MIN(LANES, result->rows - row), (int)MIN(LANES, result->columns - column)};
      const char *from = source + column * pitch + row * 4;
      if (square.rows == LANES && square.columns == LANES)
        transpose_square(square, from, pitch, true);
      else
        transpose_square(square, from, pitch, false);
    }
  }
}

#endif
