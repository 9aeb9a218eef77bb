// Kernels that move elements: every second to fourth one, planes into pixels, and transposition.
#ifndef TERCEL_DEVICE_CPU_SIMD_MOVE_H
#define TERCEL_DEVICE_CPU_SIMD_MOVE_H

#include "device/cpu/simd/vector.h"

// Lane i is lane order[i] of the two vectors together. The order must be known to the compiler.
VECTOR_LOOP Floats shuffled(Floats first, Floats second, Ints order) {
#ifdef __clang__
  Floats result = first;
  UNROLL for (int i = 0; i < LANES; i++) result[i] = order[i] < LANES ? first[order[i]] : second[order[i] - LANES];
  return result;
#else
  return __builtin_shuffle(first, second, order);
#endif
}

// The even lanes of the first, and then the odd lanes of the second.
VECTOR Floats alternate_lanes(Floats first, Floats second) {
  return shuffled(first, second, 2 * lane_numbers() - (lane_numbers() >= LANES / 2));
}

// The second load starts one element early, so that it ends with the last element that is taken.
VECTOR Floats load_alternate(const LooseFloat *from) { return alternate_lanes(load(from), load(from + LANES - 1)); }

// Each half of the result comes from two loads, of which the second ends with the last element that the half takes.
VECTOR_LOOP Floats load_every(const char *from, ptrdiff_t step, int size) {
  if (step == 2) return alternate_lanes(load_sized(from, size), load_sized(from + (ptrdiff_t)(LANES - 1) * size, size));
  ptrdiff_t half = LANES / 2, second = (half - 1) * step + 1 - LANES;
  Ints place = (lane_numbers() & (LANES / 2 - 1)) * (int)step,
       order = place + ((place >= LANES) & (int)(LANES - second));
  Floats halves[2];
  UNROLL for (int i = 0; i < 2; i++, from += half * step * size) halves[i] =
      shuffled(load_sized(from, size), load_sized(from + second * size, size), order);
  return choose(lane_numbers() < LANES / 2, halves[0], halves[1]);
}

VECTOR_LOOP void take_every(CpuTile to, const char *source, ptrdiff_t pitch, int step, int size) {
  ptrdiff_t last = (ptrdiff_t)(to.columns - LANES) * size;
  for (int row = 0; row < to.rows; row++, to.data += to.pitch, source += pitch) {
    for (ptrdiff_t at = 0; at < last; at += (ptrdiff_t)LANES * size)
      store_sized(to.data + at, load_every(source + step * at, step, size), size);
    store_sized(to.data + last, load_every(source + step * last, step, size), size);
  }
}

VECTOR_LOOP void take_by_step(const CpuTile *result, const char *source, ptrdiff_t pitch, int step, int size) {
  if (step == 2)
    take_every(*result, source, pitch, 2, size);
  else if (step == 3)
    take_every(*result, source, pitch, 3, size);
  else
    take_every(*result, source, pitch, 4, size);
}

KERNEL void take_stepped(const CpuTile *result, const char *source, ptrdiff_t pitch, int step, int size) {
  if (size == 4)
    take_by_step(result, source, pitch, step, 4);
  else
    take_by_step(result, source, pitch, step, 1);
}

VECTOR_LOOP void interleave_planes_of(char *to, CpuTile planes, int count, int size) {
  for (ptrdiff_t column = 0; column < planes.columns; column += LANES) {
    ptrdiff_t at = MIN(column, planes.columns - LANES);
    Floats lines[MOST_PLANES];
    UNROLL for (int i = 0; i < MOST_PLANES; i++) lines[i] =
        load_sized(planes.data + i % count * planes.pitch + at * size, size);
    UNROLL for (int i = 0; i < count; i++) {
      Ints place = lane_numbers() + i * LANES, pixel = place / count, plane = place - pixel * count;
      Ints order = pixel + (plane & 1) * LANES;
      Floats pixels = shuffled(lines[0], lines[1], order);
      if (count > 2) pixels = choose(plane < 2, pixels, shuffled(lines[2], lines[3], order));
      store_sized(to + (at * count + (ptrdiff_t)i * LANES) * size, pixels, size);
    }
  }
}

VECTOR_LOOP void interleave_planes_by_count(char *to, const CpuTile *planes, int size) {
  if (planes->rows == 2)
    interleave_planes_of(to, *planes, 2, size);
  else if (planes->rows == 3)
    interleave_planes_of(to, *planes, 3, size);
  else
    interleave_planes_of(to, *planes, 4, size);
}

KERNEL void interleave_planes(char *to, const CpuTile *planes, int size) {
  if (size == 4)
    interleave_planes_by_count(to, planes, 4);
  else
    interleave_planes_by_count(to, planes, 1);
}

VECTOR_LOOP void transpose_square(CpuTile to, const char *from, ptrdiff_t pitch, bool whole, int size) {
  Floats lines[LANES], mixed[LANES];
  UNROLL for (int i = 0; i < LANES; i++) {
    const char *line = from + (whole || i < to.columns ? i : 0) * pitch;
    lines[i] = whole ? load_sized(line, size) : load_part(line, to.rows);
  }
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    UNROLL for (ptrdiff_t i = 0; i < LANES / 2; i++)
        interleave(lines[i], lines[i + LANES / 2], &mixed[2 * i], &mixed[2 * i + 1]);
    UNROLL for (int i = 0; i < LANES; i++) lines[i] = mixed[i];
  }
  UNROLL for (int i = 0; i < LANES; i++) {
    if (whole)
      store_sized(to.data + i * to.pitch, lines[i], size);
    else if (i < to.rows)
      store_part(to.data + i * to.pitch, lines[i], to.columns);
  }
}

VECTOR_LOOP void transpose_sized(CpuTile result, const char *source, ptrdiff_t pitch, int size) {
  for (ptrdiff_t column = 0; column < result.columns; column += LANES) {
    // The last squares overlap those before them where that makes them whole.
    if (column) column = MIN(column, result.columns - LANES);
    for (ptrdiff_t row = 0; row < result.rows; row += LANES) {
      if (row) row = MIN(row, result.rows - LANES);
      CpuTile square = {result.data + row * result.pitch + column * size, result.pitch,
                        (int)MIN(LANES, result.rows - row), (int)MIN(LANES, result.columns - column)};
      const char *from = source + column * pitch + row * size;
      if (size < 4 || (square.rows == LANES && square.columns == LANES))
        transpose_square(square, from, pitch, true, size);
      else
        transpose_square(square, from, pitch, false, size);
    }
  }
}

KERNEL void transpose(const CpuTile *result, const char *source, ptrdiff_t pitch) {
  transpose_sized(*result, source, pitch, 4);
}

KERNEL void transpose_halves(const CpuTile *result, const char *source, ptrdiff_t pitch) {
  transpose_sized(*result, source, pitch, 2);
}

KERNEL void transpose_bytes(const CpuTile *result, const char *source, ptrdiff_t pitch) {
  transpose_sized(*result, source, pitch, 1);
}

#endif
