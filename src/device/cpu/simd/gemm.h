// The GEMM and GEMV microkernels. The including file defines PANEL_VECTORS, which is 2 or 4.
#ifndef TERCEL_DEVICE_CPU_SIMD_GEMM_H
#define TERCEL_DEVICE_CPU_SIMD_GEMM_H

#include "device/cpu/simd/vector.h"

enum { PANEL = PANEL_VECTORS * LANES, CACHE_LINE = 64, DOTS_AT_ONCE = 4 };
enum { TALL_ROWS = 10 }; // a single vector of columns needs more rows to hide the latency of FMA

// With constant `rows` and `vectors`, all accumulators stay in registers.
VECTOR_LOOP void multiply_micro(const MicrokernelArgs *args, int first, int rows, int vectors, uintptr_t prefetch) {
  Floats acc[TALL_ROWS][PANEL_VECTORS];
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < vectors; j++) acc[i][j] = splat(0);
  const LooseFloat *const *pointers = args->a + first;
  ptrdiff_t k_size = args->k_size, b_stride = args->b_stride;
  for (ptrdiff_t tap = 0; tap < args->taps; tap++) {
    const LooseFloat *a[TALL_ROWS], *b = args->b + tap * k_size * b_stride;
    UNROLL for (int i = 0; i < rows; i++) a[i] = pointers[tap * args->rows + i];
    for (ptrdiff_t k = 0; k < k_size; k++, prefetch += CACHE_LINE) {
      Floats line[PANEL_VECTORS];
      UNROLL for (ptrdiff_t j = 0; j < vectors; j++) line[j] = load(b + k * b_stride + j * LANES);
      // A narrow panel has no loads to spare. The address may be past the end.
      if (vectors > 1) __builtin_prefetch((const void *)prefetch, 0, 2);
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
  const PlainEpilogue *epilogue = &args->epilogue;
  LooseFloat *to = c;
  if (epilogue->to) {
    c_stride = epilogue->to_stride;
    to = epilogue->to + first * c_stride;
    UNROLL for (ptrdiff_t j = 0; j < vectors; j++) UNROLL for (int i = 0; i < rows; i++) {
      acc[i][j] += load(epilogue->bias + j * LANES);
    }
    if (epilogue->residual) {
      UNROLL for (int i = 0; i < rows; i++) UNROLL for (ptrdiff_t j = 0; j < vectors; j++) {
        acc[i][j] += load(epilogue->residual + (first + i) * epilogue->residual_stride + j * LANES);
      }
    }
    UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < vectors; j++) acc[i][j] =
        clamped(acc[i][j], epilogue);
  }
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (ptrdiff_t j = 0; j < vectors; j++) {
    store(to + i * c_stride + j * LANES, acc[i][j]);
  }
}

// Adds to each lane of `sums` the products of the four uint8 in that lane of `a` with the four int8 in that of `b`, or
// those of two bfloat16. An instruction set without such an instruction takes two passes, in which `a` holds only its
// even bytes and then its odd ones, widened to 16 bits.
typedef struct WordDot {
  Ints (*add)(Ints sums, Ints a, Ints b, int pass);
  int passes;
} WordDot;

typedef int16_t SignedPairs __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedPairs __attribute__((vector_size(4 * LANES)));

// Adds to each lane the two products of its int16 halves. Each product fits int16. The including file defines it.
VECTOR Ints add_pair_products(Ints sums, SignedPairs a, SignedPairs b);

VECTOR Ints add_widened_bytes(Ints sums, Ints a, Ints b, int pass) {
  return add_pair_products(sums, (SignedPairs)a, (SignedPairs)(pass ? (UnsignedPairs)b : (UnsignedPairs)b << 8) >> 8);
}

// The rows of a tile for each of the two passes, with all taps in a line.
typedef struct WidenedRows {
  int32_t words[2][MICRO_ROWS][BLOCK_K + LANES];
} WidenedRows;

static TARGET __attribute__((noinline)) void widen_rows(WidenedRows *to, const MicrokernelArgs *args, int first,
                                                        int rows) {
  ptrdiff_t k_size = args->k_size;
  for (ptrdiff_t tap = 0; tap < args->taps; tap++) {
    for (ptrdiff_t i = 0; i < rows; i++) {
      const LooseFloat *from = args->a[tap * args->rows + first + i];
      for (ptrdiff_t k = 0; k < k_size; k += LANES) {
        UnsignedPairs bytes =
            (UnsignedPairs)(k + LANES <= k_size ? load(from + k) : load_part(from + k, (int)(k_size - k)));
        store(&to->words[0][i][tap * k_size + k], (Floats)(bytes & 0xff));
        store(&to->words[1][i][tap * k_size + k], (Floats)(bytes >> 8));
      }
    }
  }
}

// multiply_micro for words. Each pass runs over all of K, so that it needs no more registers than a single one.
VECTOR_LOOP void multiply_micro_words(const MicrokernelArgs *args, int first, int rows, int vectors, uintptr_t prefetch,
                                      WordDot dot) {
  WidenedRows widened;
  ptrdiff_t taps = args->taps, k_size = args->k_size, b_stride = args->b_stride, c_stride = args->c_stride;
  if (dot.passes > 1) {
    widen_rows(&widened, args, first, rows);
    k_size *= taps, taps = 1;
  }
  float *c = args->c + first * c_stride;
  Ints acc[TALL_ROWS][PANEL_VECTORS];
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (ptrdiff_t j = 0; j < vectors; j++) {
    acc[i][j] = args->accumulate ? (Ints)load(c + i * c_stride + j * LANES) : (Ints){0};
  }
  UNROLL for (int pass = 0; pass < dot.passes; pass++) {
    for (ptrdiff_t tap = 0; tap < taps; tap++) {
      const LooseWord *a[TALL_ROWS];
      const LooseFloat *b = args->b + tap * k_size * b_stride;
      UNROLL for (int i = 0; i < rows; i++) a[i] =
          dot.passes > 1 ? widened.words[pass][i] : (const LooseWord *)args->a[tap * args->rows + first + i];
      for (ptrdiff_t k = 0; k < k_size; k++) {
        Ints line[PANEL_VECTORS];
        UNROLL for (ptrdiff_t j = 0; j < vectors; j++) line[j] = (Ints)load(b + k * b_stride + j * LANES);
        if (!pass) {
          __builtin_prefetch((const void *)prefetch, 0, 2); // NOLINT(performance-no-int-to-ptr)
          prefetch += CACHE_LINE;
        }
        UNROLL for (int i = 0; i < rows; i++) {
          Ints factor = (Ints){0} + a[i][k];
          UNROLL for (int j = 0; j < vectors; j++) acc[i][j] = dot.add(acc[i][j], factor, line[j], pass);
        }
      }
    }
  }
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (ptrdiff_t j = 0; j < vectors; j++) {
    store(c + i * c_stride + j * LANES, (Floats)acc[i][j]);
  }
}

// A `dot` without passes stands for float32 operands.
VECTOR_LOOP void multiply_tile(const MicrokernelArgs *args, int first, int rows, int vectors, uintptr_t prefetch,
                               WordDot dot) {
  if (dot.passes)
    multiply_micro_words(args, first, rows, vectors, prefetch, dot);
  else
    multiply_micro(args, first, rows, vectors, prefetch);
}

// Each group of rows fetches one line for each k: of the next panel until all of it is fetched, and then of the
// lookahead.
VECTOR_LOOP uintptr_t next_prefetch(const MicrokernelArgs *args, size_t *fetched) {
  size_t bytes = (size_t)args->taps * (size_t)args->k_size * CACHE_LINE, offset = *fetched;
  *fetched += bytes;
  if (args->prefetch && offset < bytes * (PANEL * sizeof(float)) / CACHE_LINE) return args->prefetch + offset;
  Lookahead *ahead = args->lookahead;
  if (!ahead || !ahead->count) return (uintptr_t)args->b;
  int last = ahead->count - 1;
  ahead->next[last] += bytes;
  ahead->count -= ahead->next[last] >= ahead->end[last];
  return ahead->next[last] - bytes;
}

VECTOR_LOOP void multiply_rows(const MicrokernelArgs *args, int vectors, WordDot dot) {
  size_t fetched = 0;
  int first = 0;
#if LANES == 16
  for (; vectors == 1 && dot.passes < 2 && first + TALL_ROWS <= args->rows; first += TALL_ROWS)
    multiply_tile(args, first, TALL_ROWS, 1, (uintptr_t)args->b, dot);
#endif
  for (; first < args->rows; first += MICRO_ROWS) {
    uintptr_t prefetch = next_prefetch(args, &fetched);
    switch (args->rows - first) {
    case 1: multiply_tile(args, first, 1, vectors, prefetch, dot); break;
    case 2: multiply_tile(args, first, 2, vectors, prefetch, dot); break;
    case 3: multiply_tile(args, first, 3, vectors, prefetch, dot); break;
    case 4: multiply_tile(args, first, 4, vectors, prefetch, dot); break;
    case 5: multiply_tile(args, first, 5, vectors, prefetch, dot); break;
    default: multiply_tile(args, first, MICRO_ROWS, vectors, prefetch, dot);
    }
  }
}

VECTOR_LOOP void multiply_panel(const MicrokernelArgs *args, WordDot dot) {
  switch ((args->columns + LANES - 1) / LANES) {
  case 1: multiply_rows(args, 1, dot); break;
#if PANEL_VECTORS == 4
  case 2: multiply_rows(args, 2, dot); break;
  case 3: multiply_rows(args, 3, dot); break;
#endif
  default: multiply_rows(args, PANEL_VECTORS, dot);
  }
}

KERNEL void multiply_floats(const MicrokernelArgs *args) { multiply_panel(args, (WordDot){0}); }
KERNEL void multiply_bytes(const MicrokernelArgs *args) {
  multiply_panel(args, (WordDot){add_widened_bytes, .passes = 2});
}

typedef double Doubles __attribute__((vector_size(4 * LANES)));

VECTOR Doubles fused_doubles(Doubles a, Doubles b, Doubles c) {
#ifdef FUSED_DOUBLES
  return FUSED_DOUBLES(a, b, c);
#else
  return a * b + c;
#endif
}

// It has only the full height of tile, and drops the results that it does not need.
VECTOR_LOOP void multiply_double_vectors(const MicrokernelArgs *shared, int vectors) {
  typedef double LooseDouble __attribute__((aligned(1), may_alias));
  MicrokernelArgs args = *shared; // so that stores cannot change it
  for (ptrdiff_t first = 0; first < args.rows; first += MICRO_ROWS) {
    Doubles acc[MICRO_ROWS][PANEL_VECTORS];
    const LooseDouble *a[MICRO_ROWS];
    UNROLL for (int i = 0; i < MICRO_ROWS; i++) {
      a[i] = (const LooseDouble *)args.a[MIN(first + i, args.rows - 1)];
      UNROLL for (int j = 0; j < vectors; j++) acc[i][j] = (Doubles){0};
    }
    for (ptrdiff_t k = 0; k < args.k_size; k++) {
      UNROLL for (int i = 0; i < MICRO_ROWS; i++) UNROLL for (ptrdiff_t j = 0; j < vectors; j++) {
        acc[i][j] = fused_doubles(a[i][k] - (Doubles){0}, (Doubles)load(args.b + k * PANEL + j * LANES), acc[i][j]);
      }
    }
    UNROLL for (int i = 0; i < MICRO_ROWS; i++) UNROLL for (ptrdiff_t j = 0; j < vectors; j++) {
      if (first + i >= args.rows || j * LANES >= args.columns) continue;
      float *c = args.c + (first + i) * args.c_stride + j * LANES;
      store(c, (Floats)(args.accumulate ? acc[i][j] + (Doubles)load(c) : acc[i][j]));
    }
  }
}

KERNEL void multiply_doubles(const MicrokernelArgs *args) {
  if (args->columns <= LANES)
    multiply_double_vectors(args, 1);
  else
    multiply_double_vectors(args, PANEL_VECTORS);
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

// The lanes run along k here, and b is [columns, taps * k_size].
KERNEL void multiply_narrow(const MicrokernelArgs *shared) {
  MicrokernelArgs args = *shared; // so that stores cannot change it
  ptrdiff_t whole = (ptrdiff_t)args.k_size / LANES * LANES;
  for (ptrdiff_t first = 0; first < args.rows; first += MICRO_ROWS) {
    const LooseFloat *b = args.b;
    for (ptrdiff_t column = 0; column < args.columns; column++) {
      Floats acc[MICRO_ROWS];
      UNROLL for (int i = 0; i < MICRO_ROWS; i++) acc[i] = splat(0);
      for (ptrdiff_t tap = 0; tap < args.taps; tap++, b += args.k_size) {
        const LooseFloat *a[MICRO_ROWS];
        UNROLL for (int i = 0; i < MICRO_ROWS; i++) a[i] = args.a[tap * args.rows + MIN(first + i, args.rows - 1)];
        for (ptrdiff_t k = 0; k < whole; k += LANES) {
          UNROLL for (int i = 0; i < MICRO_ROWS; i++) acc[i] = fused(load(a[i] + k), load(b + k), acc[i]);
        }
        if (whole == args.k_size) continue;
        int rest = args.k_size % LANES;
        UNROLL for (int i = 0; i < MICRO_ROWS; i++) acc[i] =
            fused(load_part(a[i] + whole, rest), load_part(b + whole, rest), acc[i]);
      }
      UNROLL for (int i = 0; i < MICRO_ROWS; i++) {
        if (first + i >= args.rows) break;
        float *c = args.c + (first + i) * args.c_stride + column;
        *c = fold_lanes(acc[i], plus) + (args.accumulate ? *c : 0);
      }
    }
  }
}

#endif
