// The GEMM, depthwise and GEMV microkernels. The including file defines PANEL_VECTORS, which is 2 or 4.
#ifndef TERCEL_DEVICE_CPU_SIMD_GEMM_H
#define TERCEL_DEVICE_CPU_SIMD_GEMM_H

#include "device/cpu/simd/vector.h"

enum { PANEL = PANEL_VECTORS * LANES, CACHE_LINE = 64, DOTS_AT_ONCE = 4, DEPTHWISE_ROWS = 4 };

// With constant `rows` and `vectors`, all accumulators stay in registers.
VECTOR_LOOP void multiply_micro(const MicrokernelArgs *args, int first, int rows, int vectors, uintptr_t prefetch) {
  Floats acc[MICRO_ROWS][PANEL_VECTORS];
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < vectors; j++) acc[i][j] = splat(0);
  const LooseFloat *const *pointers = args->a + first;
  ptrdiff_t k_size = args->k_size, b_stride = args->b_stride;
  for (ptrdiff_t tap = 0; tap < args->taps; tap++) {
    const LooseFloat *a[MICRO_ROWS], *b = args->b + tap * k_size * b_stride;
    UNROLL for (int i = 0; i < rows; i++) a[i] = pointers[tap * args->rows + i];
    for (ptrdiff_t k = 0; k < k_size; k++, prefetch += CACHE_LINE) {
      Floats line[PANEL_VECTORS];
      UNROLL for (ptrdiff_t j = 0; j < vectors; j++) line[j] = load(b + k * b_stride + j * LANES);
      __builtin_prefetch((const void *)prefetch, 0, 2); // NOLINT(performance-no-int-to-ptr): it may be past the end
      UNROLL for (int i = 0; i < rows; i++) {
        Floats factor = splat(a[i][k]);
        UNROLL for (int j = 0; j < vectors; j++) acc[i][j] = fused(factor, line[j], acc[i][j]);
      }
    }
  }
  ptrdiff_t c_stride = args->c_stride;
  float *c = args->c + first * c_stride;
  if (args->accumulate) {
    UNROLL for (int i = 0; i < rows; i++) UNROLL for (ptrdiff_t j = 0; j < vectors; j++) {
      acc[i][j] += load(c + i * c_stride + j * LANES);
    }
  }
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (ptrdiff_t j = 0; j < vectors; j++) {
    store(c + i * c_stride + j * LANES, acc[i][j]);
  }
}

VECTOR_LOOP void multiply_rows(const MicrokernelArgs *args, int vectors) {
  // Each group of rows fetches one line of the next panel for each k, until all of it is prefetched.
  size_t lines = (size_t)args->taps * (size_t)args->k_size, fetched = 0;
  for (int first = 0; first < args->rows; first += MICRO_ROWS, fetched += lines * CACHE_LINE) {
    bool fetches = args->prefetch && fetched < lines * PANEL * sizeof(float);
    uintptr_t prefetch = fetches ? args->prefetch + fetched : (uintptr_t)args->b;
    switch (args->rows - first) {
    case 1: multiply_micro(args, first, 1, vectors, prefetch); break;
    case 2: multiply_micro(args, first, 2, vectors, prefetch); break;
    case 3: multiply_micro(args, first, 3, vectors, prefetch); break;
    case 4: multiply_micro(args, first, 4, vectors, prefetch); break;
    case 5: multiply_micro(args, first, 5, vectors, prefetch); break;
    default: multiply_micro(args, first, MICRO_ROWS, vectors, prefetch);
    }
  }
}

KERNEL void multiply(const MicrokernelArgs *args) {
  switch ((args->columns + LANES - 1) / LANES) {
  case 1: multiply_rows(args, 1); break;
#if PANEL_VECTORS == 4
  case 2: multiply_rows(args, 2); break;
  case 3: multiply_rows(args, 3); break;
#endif
  default: multiply_rows(args, PANEL_VECTORS);
  }
}

VECTOR_LOOP void depthwise_micro(const MicrokernelArgs *args, int first, int rows, int column, int count) {
  Floats acc[DEPTHWISE_ROWS];
  UNROLL for (int i = 0; i < rows; i++) acc[i] = splat(0);
  for (ptrdiff_t tap = 0; tap < args->taps; tap++) {
    const LooseFloat *line = args->b + tap * args->b_stride + column;
    Floats weights = count == LANES ? load(line) : load_part(line, count);
    UNROLL for (int i = 0; i < rows; i++) {
      const LooseFloat *pixel = args->a[tap * args->rows + first + i] + column;
      acc[i] = fused(count == LANES ? load(pixel) : load_part(pixel, count), weights, acc[i]);
    }
  }
  UNROLL for (int i = 0; i < rows; i++) store(args->c + (first + i) * args->c_stride + column, acc[i]);
}

VECTOR_LOOP void depthwise_rows(const MicrokernelArgs *args, int first, int rows) {
  int column = 0;
  for (; column + LANES <= args->columns; column += LANES) depthwise_micro(args, first, rows, column, LANES);
  if (column < args->columns) depthwise_micro(args, first, rows, column, args->columns - column);
}

KERNEL void depthwise(const MicrokernelArgs *shared) {
  MicrokernelArgs args = *shared; // so that stores cannot change it
  int first = 0;
  for (; first + DEPTHWISE_ROWS <= args.rows; first += DEPTHWISE_ROWS) depthwise_rows(&args, first, DEPTHWISE_ROWS);
  for (; first < args.rows; first++) depthwise_rows(&args, first, 1);
}

VECTOR_LOOP void dots_micro(float *result, const LooseFloat *vector, const LooseFloat *matrix, ptrdiff_t stride,
                            int count, int64_t k_size) {
  Floats acc[DOTS_AT_ONCE];
  int64_t k = k_size / LANES * LANES;
  Floats last = load_part(vector + k, (int)(k_size - k));
  UNROLL for (int i = 0; i < count; i++) acc[i] = last * load_part(matrix + i * stride + k, (int)(k_size - k));
  for (k = 0; k + LANES <= k_size; k += LANES) {
    UNROLL for (int i = 0; i < count; i++) acc[i] = fused(load(vector + k), load(matrix + i * stride + k), acc[i]);
  }
  UNROLL for (int i = 0; i < count; i++) result[i] = fold_lanes(acc[i], plus);
}

KERNEL void dots(float *result, const LooseFloat *vector, const LooseFloat *matrix, ptrdiff_t stride, int count,
                 int64_t k_size) {
  int i = 0;
  for (; i + DOTS_AT_ONCE <= count; i += DOTS_AT_ONCE)
    dots_micro(result + i, vector, matrix + i * stride, stride, DOTS_AT_ONCE, k_size);
  for (; i < count; i++) dots_micro(result + i, vector, matrix + i * stride, stride, 1, k_size);
}

#endif
