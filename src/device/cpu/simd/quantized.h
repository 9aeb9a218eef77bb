// The microkernels for quantised weights. A vector holds one word of each of its columns.
#ifndef TERCEL_DEVICE_CPU_SIMD_QUANTIZED_H
#define TERCEL_DEVICE_CPU_SIMD_QUANTIZED_H

#include "device/cpu/simd/gemm.h"

enum { WORDS_AHEAD = 8 };

VECTOR Floats block_zero_points(const QuantPanel *b, int64_t block, ptrdiff_t vector) {
  return b->zero_points ? load(b->zero_points + block * PANEL + vector * LANES) : splat(b->zero);
}

VECTOR_LOOP Floats values_at(Bits words, int bits, int shift, int kept_shift) {
  return __builtin_convertvector((Ints)(words >> (shift - kept_shift) & ((1U << bits) - 1) << kept_shift), Floats);
}

VECTOR_LOOP void unpack_bits(float *panel, const QuantPanel *b, int64_t first, int k_size, int bits) {
  int per_word = 32 / bits;
  for (int64_t k = first, end = first + k_size; k < end;) {
    int64_t block = k / b->block;
    for (int64_t stop = MIN(end, (block + 1) * b->block); k < stop; k += per_word) {
      UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
        Floats scale = load(b->scales + block * PANEL + j * LANES), zero = block_zero_points(b, block, j);
        Bits words = (Bits)load(b->words + k / per_word * PANEL + j * LANES);
        UNROLL for (int i = 0; i < per_word; i++) {
          store(panel + (k - first + i) * PANEL + j * LANES,
                (values_at(words, bits, quant_shift(bits, i), 0) - zero) * scale);
        }
      }
    }
  }
}

KERNEL void unpack(float *panel, const QuantPanel *shared, int64_t first, int k_size) {
  QuantPanel b = *shared; // so that stores cannot change it
  if (b.bits == 2)
    unpack_bits(panel, &b, first, k_size, 2);
  else if (b.bits == 4)
    unpack_bits(panel, &b, first, k_size, 4);
  else
    unpack_bits(panel, &b, first, k_size, 8);
}

// Values are masked but not shifted down, and the row's elements are prescaled to match: see prepare_gemv_row.
VECTOR_LOOP void quant_gemv_bits(float *result, const QuantGemvRow *row, const QuantPanel *b, int bits) {
  int per_word = 32 / bits;
  const float *x = row->elements;
  const uint32_t *line = b->words + row->first / per_word * PANEL;
  int64_t block = row->first / b->block;
  for (int part = 0; part < row->parts; part++, block++) {
    Floats acc[2][PANEL_VECTORS];
    UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
      acc[0][j] = block_zero_points(b, block, j) * -row->totals[part];
      acc[1][j] = splat(0);
    }
    const float *end = MIN(x + row->part_k, row->elements + row->k_size);
    for (; x < end; x += per_word, line += PANEL) {
      UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
        __builtin_prefetch(line + (ptrdiff_t)WORDS_AHEAD * PANEL + j * LANES);
        Bits words = (Bits)load(line + j * LANES);
        UNROLL for (int i = 0; i < per_word; i++) {
          int shift = quant_shift(bits, i);
          acc[i % 2][j] = fused(values_at(words, bits, shift, shift % 16), splat(x[i]), acc[i % 2][j]);
        }
      }
    }
    UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
      Floats scale = load(b->scales + block * PANEL + j * LANES);
      store(result + j * LANES, fused(acc[0][j] + acc[1][j], scale, load(result + j * LANES)));
    }
  }
}

KERNEL void quant_gemv(float *result, const QuantGemvRow *row, const QuantPanel *b) {
  if (b->bits == 2)
    quant_gemv_bits(result, row, b, 2);
  else if (b->bits == 4)
    quant_gemv_bits(result, row, b, 4);
  else
    quant_gemv_bits(result, row, b, 8);
}

#endif
