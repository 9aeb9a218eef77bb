// Kernels that move elements: every second to fourth one, planes into pixels, and transposition.
#ifndef TERCEL_DEVICE_CPU_SIMD_MOVE_H
#define TERCEL_DEVICE_CPU_SIMD_MOVE_H

#include "device/cpu/simd/vector.h"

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
  else if (size == 2)
    take_by_step(result, source, pitch, step, 2);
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
  else if (size == 2)
    interleave_planes_by_count(to, planes, 2);
  else
    interleave_planes_by_count(to, planes, 1);
}

#ifdef STORE_SOME_BYTES
enum { MASKS_BYTES = true };
#else
enum { MASKS_BYTES = false };
#define STORE_SOME_BYTES(to, x, count, size) (void)0
#endif

// Four elements from each of these places, one group after another.
VECTOR_LOOP Floats load_groups(const char *const *from, int size) {
#if LANES > 4
  if (size == 4) return LOAD_GROUPS(from);
  typedef uint32_t ByteGroups __attribute__((vector_size(LANES)));
  typedef uint64_t ShortGroups __attribute__((vector_size(2 * LANES)));
  typedef uint64_t LooseLong __attribute__((aligned(1), may_alias));
  ByteGroups bytes = {0};
  ShortGroups shorts = {0};
  UNROLL for (int i = 0; i < LANES / 4; i++) {
    if (size == 1)
      bytes[i] = (uint32_t) * (const LooseWord *)from[i];
    else
      shorts[i] = *(const LooseLong *)from[i];
  }
  return size == 1 ? load_sized(&bytes, 1) : load_sized(&shorts, 2);
#else
  return load_sized(*from, size);
#endif
}

// Writes four rows of the result. The loads gather across the groups of lanes, so shuffles only act within those.
VECTOR_LOOP void transpose_strip(char *to, ptrdiff_t to_pitch, const char *from, const ptrdiff_t *offsets, int count,
                                 int size) {
  Floats lines[4], pairs[4];
  UNROLL for (int i = 0; i < 4; i++) {
    const char *places[LANES / 4];
    UNROLL for (int group = 0; group < LANES / 4; group++) places[group] = from + offsets[4 * group + i];
    lines[i] = load_groups(places, size);
  }
  Ints group = lane_numbers() & ~3, low = lane_numbers() & 1, high = lane_numbers() >> 1 & 1;
  UNROLL for (int i = 0; i < 4; i++) pairs[i] =
      shuffled(lines[i & 2], lines[i | 1], group + high + 2 * (i & 1) + low * LANES);
  UNROLL for (int i = 0; i < 4; i++, to += to_pitch) {
    Floats row = shuffled(pairs[i / 2], pairs[i / 2 + 2], group + low + 2 * (i & 1) + high * LANES);
    if (count == LANES)
      store_sized(to, row, size);
    else if (size == 4)
      store_part(to, row, count);
    else
      STORE_SOME_BYTES(to, row, count, size);
  }
}

// The last strips overlap those before them.
VECTOR_LOOP void transpose_by_strips(CpuTile result, const char *source, ptrdiff_t pitch, int count, int size) {
  ptrdiff_t offsets[LANES];
  UNROLL for (int i = 0; i < LANES; i++) offsets[i] = MIN(i, count - 1) * pitch;
  for (ptrdiff_t column = 0; column < result.columns; column += count) {
    column = MIN(column, result.columns - count);
    for (ptrdiff_t row = 0; row < result.rows; row += 4) {
      row = MIN(row, result.rows - 4);
      transpose_strip(result.data + row * result.pitch + column * size, result.pitch,
                      source + column * pitch + row * size, offsets, count, size);
    }
  }
}

VECTOR_LOOP void transpose_sized(CpuTile result, const char *source, ptrdiff_t pitch, int size) {
  if (LANES > 4 && result.columns < LANES && (size == 4 || MASKS_BYTES))
    transpose_by_strips(result, source, pitch, result.columns % LANES, size);
  else
    transpose_by_strips(result, source, pitch, LANES, size);
}

KERNEL void transpose(const CpuTile *result, const char *source, ptrdiff_t pitch, int size) {
  if (size == 4)
    transpose_sized(*result, source, pitch, 4);
  else if (size == 2)
    transpose_sized(*result, source, pitch, 2);
  else
    transpose_sized(*result, source, pitch, 1);
}

#endif
