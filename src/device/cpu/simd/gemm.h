// The inner loops of products and convolutions. The including file defines PANEL_VECTORS, which is 2 or 4.
#ifndef TERCEL_DEVICE_CPU_SIMD_GEMM_H
#define TERCEL_DEVICE_CPU_SIMD_GEMM_H

#include "device/cpu/simd/vector.h"

enum { PANEL = PANEL_VECTORS * LANES, CACHE_LINE = 64, DOTS_AT_ONCE = 4, DEPTHWISE_ROWS = 4 };

// With constant `rows` and `vectors`, all sums stay in registers.
VECTOR_LOOP void multiply_micro(const PanelProduct *product, int first, int rows, int vectors, uintptr_t upcoming) {
  Floats sums[MICRO_ROWS][PANEL_VECTORS];
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
  const LooseFloat *const *pointers = product->a + first;
  ptrdiff_t depth = product->depth, b_stride = product->b_stride;
  for (ptrdiff_t tap = 0; tap < product->taps; tap++) {
    const LooseFloat *a[MICRO_ROWS], *b = product->b + tap * depth * b_stride;
    UNROLL for (int i = 0; i < rows; i++) a[i] = pointers[tap * product->rows + i];
    for (ptrdiff_t k = 0; k < depth; k++, upcoming += CACHE_LINE) {
      Floats line[PANEL_VECTORS];
      UNROLL for (ptrdiff_t j = 0; j < vectors; j++) line[j] = load(b + k * b_stride + j * LANES);
      __builtin_prefetch((const void *)upcoming, 0, 2); // NOLINT(performance-no-int-to-ptr): it may be past the end
      UNROLL for (int i = 0; i < rows; i++) {
        Floats factor = splat(a[i][k]);
        UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = fused(factor, line[j], sums[i][j]);
      }
    }
  }
  ptrdiff_t c_stride = product->c_stride;
  float *c = product->c + first * c_stride;
  if (product->accumulate) {
    UNROLL for (int i = 0; i < rows; i++) UNROLL for (ptrdiff_t j = 0; j < vectors; j++) {
      sums[i][j] += load(c + i * c_stride + j * LANES);
    }
  }
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (ptrdiff_t j = 0; j < vectors; j++) {
    store(c + i * c_stride + j * LANES, sums[i][j]);
  }
}

VECTOR_LOOP void multiply_rows(const PanelProduct *product, int vectors) {
  // Each group of rows fetches one line of the upcoming panel for each k, until all of it has come.
  size_t lines = (size_t)product->taps * (size_t)product->depth, fetched = 0;
  for (int first = 0; first < product->rows; first += MICRO_ROWS, fetched += lines * CACHE_LINE) {
    bool fetches = product->upcoming && fetched < lines * PANEL * sizeof(float);
    uintptr_t upcoming = fetches ? product->upcoming + fetched : (uintptr_t)product->b;
    switch (product->rows - first) {
    case 1: multiply_micro(product, first, 1, vectors, upcoming); break;
    case 2: multiply_micro(product, first, 2, vectors, upcoming); break;
    case 3: multiply_micro(product, first, 3, vectors, upcoming); break;
    case 4: multiply_micro(product, first, 4, vectors, upcoming); break;
    case 5: multiply_micro(product, first, 5, vectors, upcoming); break;
    default: multiply_micro(product, first, MICRO_ROWS, vectors, upcoming);
    }
  }
}

KERNEL void multiply(const PanelProduct *product) {
  switch ((product->columns + LANES - 1) / LANES) {
  case 1: multiply_rows(product, 1); break;
#if PANEL_VECTORS == 4
  case 2: multiply_rows(product, 2); break;
  case 3: multiply_rows(product, 3); break;
#endif
  default: multiply_rows(product, PANEL_VECTORS);
  }
}

VECTOR_LOOP void depthwise_micro(const PanelProduct *product, int first, int rows, int column, int count) {
  Floats sums[DEPTHWISE_ROWS];
  UNROLL for (int i = 0; i < rows; i++) sums[i] = splat(0);
  for (ptrdiff_t tap = 0; tap < product->taps; tap++) {
    const LooseFloat *line = product->b + tap * product->b_stride + column;
    Floats weights = count == LANES ? load(line) : load_part(line, count);
    UNROLL for (int i = 0; i < rows; i++) {
      const LooseFloat *pixel = product->a[tap * product->rows + first + i] + column;
      sums[i] = fused(count == LANES ? load(pixel) : load_part(pixel, count), weights, sums[i]);
    }
  }
  UNROLL for (int i = 0; i < rows; i++) store(product->c + (first + i) * product->c_stride + column, sums[i]);
}

VECTOR_LOOP void depthwise_rows(const PanelProduct *product, int first, int rows) {
  int column = 0;
  for (; column + LANES <= product->columns; column += LANES) depthwise_micro(product, first, rows, column, LANES);
  if (column < product->columns) depthwise_micro(product, first, rows, column, product->columns - column);
}

KERNEL void depthwise(const PanelProduct *shared) {
  PanelProduct product = *shared; // so that stores cannot change it
  int first = 0;
  for (; first + DEPTHWISE_ROWS <= product.rows; first += DEPTHWISE_ROWS)
    depthwise_rows(&product, first, DEPTHWISE_ROWS);
  for (; first < product.rows; first++) depthwise_rows(&product, first, 1);
}

VECTOR_LOOP void dots_micro(float *result, const LooseFloat *vector, const LooseFloat *matrix, ptrdiff_t stride,
                            int count, int64_t depth) {
  Floats sums[DOTS_AT_ONCE];
  int64_t k = depth / LANES * LANES;
  Floats last = load_part(vector + k, (int)(depth - k));
  UNROLL for (int i = 0; i < count; i++) sums[i] = last * load_part(matrix + i * stride + k, (int)(depth - k));
  for (k = 0; k + LANES <= depth; k += LANES) {
    UNROLL for (int i = 0; i < count; i++) sums[i] = fused(load(vector + k), load(matrix + i * stride + k), sums[i]);
  }
  UNROLL for (int i = 0; i < count; i++) result[i] = fold_lanes(sums[i], plus);
}

KERNEL void dots(float *result, const LooseFloat *vector, const LooseFloat *matrix, ptrdiff_t stride, int count,
                 int64_t depth) {
  int i = 0;
  for (; i + DOTS_AT_ONCE <= count; i += DOTS_AT_ONCE)
    dots_micro(result + i, vector, matrix + i * stride, stride, DOTS_AT_ONCE, depth);
  for (; i < count; i++) dots_micro(result + i, vector, matrix + i * stride, stride, 1, depth);
}

#endif
