// The inner loops for packed weights. A vector holds one word of each of its columns.
#ifndef TERCEL_DEVICE_CPU_SIMD_PACKED_H
#define TERCEL_DEVICE_CPU_SIMD_PACKED_H

#include "device/cpu/simd/gemm.h"

enum { WORDS_AHEAD = 8 };

VECTOR Floats block_zeros(const PackedPanel *b, int64_t block, ptrdiff_t vector) {
  return b->zeros ? load(b->zeros + block * PANEL + vector * LANES) : splat(b->zero);
}

VECTOR_LOOP Floats levels_at(Bits words, int bits, int shift, int kept_shift) {
  return __builtin_convertvector((Ints)(words >> (shift - kept_shift) & ((1U << bits) - 1) << kept_shift), Floats);
}

VECTOR_LOOP void unpack_bits(float *panel, const PackedPanel *b, int64_t first, int depth, int bits) {
  int per_word = 32 / bits;
  for (int64_t k = first, end = first + depth; k < end;) {
    int64_t block = k / b->block;
    for (int64_t stop = MIN(end, (block + 1) * b->block); k < stop; k += per_word) {
      UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
        Floats scale = load(b->scales + block * PANEL + j * LANES), zero = block_zeros(b, block, j);
        Bits words = (Bits)load(b->words + k / per_word * PANEL + j * LANES);
        UNROLL for (int i = 0; i < per_word; i++) {
          store(panel + (k - first + i) * PANEL + j * LANES,
                (levels_at(words, bits, quant_shift(bits, i), 0) - zero) * scale);
        }
      }
    }
  }
}

KERNEL void unpack(float *panel, const PackedPanel *shared, int64_t first, int depth) {
  PackedPanel b = *shared; // so that stores cannot change it
  if (b.bits == 4)
    unpack_bits(panel, &b, first, depth, 4);
  else
    unpack_bits(panel, &b, first, depth, 8);
}

// Levels stay where they are in the word, and the row's elements make up for that: see prepare_packed_row.
VECTOR_LOOP void packed_row_bits(float *result, const PackedRow *row, const PackedPanel *b, int bits) {
  int per_word = 32 / bits;
  const float *x = row->elements;
  const uint32_t *line = b->words + row->first / per_word * PANEL;
  int64_t block = row->first / b->block;
  for (int part = 0; part < row->parts; part++, block++) {
    Floats sums[2][PANEL_VECTORS];
    UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
      sums[0][j] = block_zeros(b, block, j) * -row->totals[part];
      sums[1][j] = splat(0);
    }
    const float *end = MIN(x + row->part_depth, row->elements + row->depth);
    for (; x < end; x += per_word, line += PANEL) {
      UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
        __builtin_prefetch(line + (ptrdiff_t)WORDS_AHEAD * PANEL + j * LANES);
        Bits words = (Bits)load(line + j * LANES);
        UNROLL for (int i = 0; i < per_word; i++) {
          int shift = quant_shift(bits, i);
          sums[i % 2][j] = fused(levels_at(words, bits, shift, shift % 16), splat(x[i]), sums[i % 2][j]);
        }
      }
    }
    UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
      Floats scale = load(b->scales + block * PANEL + j * LANES);
      store(result + j * LANES, fused(sums[0][j] + sums[1][j], scale, load(result + j * LANES)));
    }
  }
}

KERNEL void packed_row(float *result, const PackedRow *row, const PackedPanel *b) {
  if (b->bits == 4)
    packed_row_bits(result, row, b, 4);
  else
    packed_row_bits(result, row, b, 8);
}

#endif
