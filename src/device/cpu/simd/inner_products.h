// Exact GEMMs of any bytes without VNNI, by Winograd's inner product. With e and o for the even and odd k:
//
//   sum (ae be + ao bo) = sum (ae + bo) (ao + be) - sum ae ao - sum be bo
//
// The last two sums belong to a row and to a column. The first takes as many instructions as widening does, but only a
// quarter of them multiply, and more of a processor's ports can add.
#ifndef TERCEL_DEVICE_CPU_SIMD_INNER_PRODUCTS_H
#define TERCEL_DEVICE_CPU_SIMD_INNER_PRODUCTS_H

#include "device/cpu/simd/gemm.h"

#ifdef BYTE_PAIR_PRODUCTS
enum { CROSSED_ROWS = 4 };

VECTOR Floats plus_integers(Floats a, Floats b) { return (Floats)((Ints)a + (Ints)b); }
VECTOR int32_t lane_total(Ints x) { return ((Ints)splat(fold_lanes((Floats)x, plus_integers)))[0]; }

// Makes two rows of each: its even and its odd bytes as int16, or its low and its high nibbles.
VECTOR_LOOP void halve_rows(const ShortRows *to, MicrokernelArgs args, int shift) {
  uint16_t mask = shift == 8 ? 0xff : 0x0f0f;
  float *words = to->words;
  for (int row = 0; row < args.rows; row++, words += (ptrdiff_t)2 * SPLIT_PITCH) {
    Ints totals = {0};
    for (int tap = 0, first = 0; tap < args.taps; tap++, first += args.k_size) {
      const LooseFloat *from = args.a[tap * args.rows + row];
      for (int k = 0; k < args.k_size; k += LANES) {
        UnsignedPairs bytes = (UnsignedPairs)load_some(from + k, MIN(LANES, args.k_size - k));
        SignedPairs low = (SignedPairs)(bytes & mask), high = (SignedPairs)(bytes >> shift & mask);
        store(words + first + k, (Floats)low);
        store(words + SPLIT_PITCH + first + k, (Floats)high);
        totals = add_pair_products(totals, low, high);
      }
    }
    if (shift == 8) to->corrections[row] = -lane_total(totals);
  }
}

// Each k of `b` has the even and the odd bytes of two vectors of columns. The columns' own sums follow the last.
VECTOR_LOOP void multiply_crossed_rows(const MicrokernelArgs *args, SignedPairs (*b)[4], ptrdiff_t first,
                                       ptrdiff_t column, int rows, uintptr_t prefetch) {
  const LooseWord *a = (const LooseWord *)args->short_rows->words + first * 2 * SPLIT_PITCH;
  Ints sums[CROSSED_ROWS][2];
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < 2; j++) {
    sums[i][j] = args->short_rows->corrections[first + i] - (Ints)b[args->k_size][j];
  }
  for (ptrdiff_t k = 0, length = args->k_size; k < length; k++, prefetch += CACHE_LINE) {
    __builtin_prefetch((const void *)prefetch, 0, 2); // NOLINT(performance-no-int-to-ptr)
    UNROLL for (ptrdiff_t i = 0; i < rows; i++) {
      const LooseWord *word = a + i * 2 * SPLIT_PITCH + k;
      SignedPairs even = (SignedPairs)((Ints){0} + word[0]), odd = (SignedPairs)((Ints){0} + word[SPLIT_PITCH]);
      UNROLL for (ptrdiff_t j = 0; j < 2; j++) {
        SignedPairs left, right; // compilers would spill sums to compute several of these at once
        __asm__ volatile("vpaddw %3, %6, %1\n\tvpaddw %4, %5, %2\n\tvpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0"
                         : "+v"(sums[i][j]), "=&v"(left), "=v"(right)
                         : "v"(even), "v"(odd), "v"(b[k][2 * j]), "v"(b[k][2 * j + 1]));
      }
    }
  }
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (ptrdiff_t j = 0; j < 2; j++) {
    if (column + j * LANES >= args->columns) continue;
    float *c = args->c + (first + i) * args->c_stride + column + j * LANES;
    store(c, (Floats)((Bits)sums[i][j] + (args->accumulate ? (Bits)load(c) : (Bits){0})));
  }
}

// It takes one tap.
VECTOR void multiply_crossed(MicrokernelArgs args) {
  SignedPairs b[BLOCK_K + 1][4];
  size_t fetched = 0;
  for (ptrdiff_t column = 0; column < args.columns; column += (ptrdiff_t)2 * LANES) {
    Ints totals[2] = {0};
    for (ptrdiff_t k = 0; k < args.k_size; k++) {
      UNROLL for (ptrdiff_t j = 0; j < 2; j++) {
        UnsignedPairs bytes = (UnsignedPairs)load(args.b + k * PANEL + column + j * LANES);
        SignedPairs even = b[k][2 * j] = (SignedPairs)(bytes << 8) >> 8,
                    odd = b[k][2 * j + 1] = (SignedPairs)bytes >> 8;
        totals[j] = add_pair_products(totals[j], even, odd);
      }
    }
    UNROLL for (int j = 0; j < 2; j++) b[args.k_size][j] = (SignedPairs)totals[j];
    int first = 0;
    for (; first + CROSSED_ROWS <= args.rows; first += CROSSED_ROWS)
      multiply_crossed_rows(&args, b, first, column, CROSSED_ROWS, next_prefetch(&args, &fetched));
    for (; first < args.rows; first++)
      multiply_crossed_rows(&args, b, first, column, 1, next_prefetch(&args, &fetched));
  }
}
#endif

#endif
