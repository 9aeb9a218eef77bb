// The microkernels for quantised weights and halves. A vector holds one word of each of its columns.
#ifndef TERCEL_DEVICE_CPU_SIMD_QUANTIZED_H
#define TERCEL_DEVICE_CPU_SIMD_QUANTIZED_H

#include "device/cpu/simd/float8.h"
#include "device/cpu/simd/gemm.h"
#include "device/cpu/simd/math.h"
#include "device/cpu/simd/move.h"

enum { WORDS_AHEAD = 8, HALF_GEMV_ROWS = 4 };

VECTOR Floats block_zero_points(const QuantPanel *b, int64_t block, ptrdiff_t vector) {
  return b->zero_points ? load(b->zero_points + block * PANEL + vector * LANES) : splat(b->zero);
}

VECTOR_LOOP Floats values_at(Bits words, int bits, DType format, int shift, int kept_shift) {
  if (format) return floats_from_float8((Ints)(words >> shift), format) * (float)(1 << kept_shift);
  return __builtin_convertvector((Ints)(words >> (shift - kept_shift) & ((1U << bits) - 1) << kept_shift), Floats);
}

VECTOR_LOOP void unpack_bits(float *panel, const QuantPanel *b, int64_t first, int k_size, int bits, DType format) {
  int per_word = 32 / bits;
  for (int64_t k = first, end = first + k_size; k < end;) {
    int64_t block = k / b->block;
    for (int64_t stop = MIN(end, (block + 1) * b->block); k < stop; k += per_word) {
      UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
        Floats scale = load(b->scales + block * PANEL + j * LANES), zero = block_zero_points(b, block, j);
        Bits words = (Bits)load(b->words + k / per_word * PANEL + j * LANES);
        UNROLL for (int i = 0; i < per_word; i++) {
          store(panel + (k - first + i) * PANEL + j * LANES,
                (values_at(words, bits, format, quant_shift(bits, i), 0) - zero) * scale);
        }
      }
    }
  }
}

KERNEL void unpack(float *panel, const QuantPanel *shared, int64_t first, int k_size) {
  QuantPanel b = *shared; // so that stores cannot change it
  if (b.format == DT_F8E4M3FN)
    unpack_bits(panel, &b, first, k_size, 8, DT_F8E4M3FN);
  else if (b.format)
    unpack_bits(panel, &b, first, k_size, 8, DT_F8E5M2);
  else if (b.bits == 2)
    unpack_bits(panel, &b, first, k_size, 2, DT_NONE);
  else if (b.bits == 4)
    unpack_bits(panel, &b, first, k_size, 4, DT_NONE);
  else
    unpack_bits(panel, &b, first, k_size, 8, DT_NONE);
}

// Values are masked but not shifted down, and the row's elements are prescaled to match: see prepare_gemv_row.
VECTOR_LOOP void quant_gemv_bits(float *result, const QuantGemvRow *row, const QuantPanel *b, int bits, DType format) {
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
          acc[i % 2][j] = fused(values_at(words, bits, format, shift, shift % 16), splat(x[i]), acc[i % 2][j]);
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
  if (b->format == DT_F8E4M3FN)
    quant_gemv_bits(result, row, b, 8, DT_F8E4M3FN);
  else if (b->format)
    quant_gemv_bits(result, row, b, 8, DT_F8E5M2);
  else if (b->bits == 2)
    quant_gemv_bits(result, row, b, 2, DT_NONE);
  else if (b->bits == 4)
    quant_gemv_bits(result, row, b, 4, DT_NONE);
  else
    quant_gemv_bits(result, row, b, 8, DT_NONE);
}

VECTOR_LOOP void half_gemv_of(float *results, const LooseFloat *a, ptrdiff_t stride, int rows, const char *halves,
                              int64_t k_size, DType type) {
  enum { BYTES_AHEAD = 2048 };
  Floats acc[HALF_GEMV_ROWS][PANEL_VECTORS];
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < PANEL_VECTORS; j++) acc[i][j] = splat(0);
  for (int64_t k = 0; k < k_size; k++, halves += (ptrdiff_t)2 * PANEL) {
    UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
      if (j * 2 * LANES % CACHE_LINE == 0) __builtin_prefetch(halves + BYTES_AHEAD + j * 2 * LANES);
      Floats line = load_halves(halves + j * 2 * LANES, type);
      UNROLL for (int i = 0; i < rows; i++) acc[i][j] = fused(splat(a[i * stride + k]), line, acc[i][j]);
    }
  }
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
    float *to = results + (ptrdiff_t)i * WIDEST_PANEL + j * LANES;
    store(to, load(to) + acc[i][j]);
  }
}

VECTOR_LOOP void half_gemv_by_rows(float *results, const LooseFloat *a, ptrdiff_t stride, int rows, const char *halves,
                                   int64_t k_size, DType type) {
  ptrdiff_t i = 0;
#ifndef SMALL_CODE
  for (; i + HALF_GEMV_ROWS <= rows; i += HALF_GEMV_ROWS)
    half_gemv_of(results + i * WIDEST_PANEL, a + i * stride, stride, HALF_GEMV_ROWS, halves, k_size, type);
  for (; i + 2 <= rows; i += 2)
    half_gemv_of(results + i * WIDEST_PANEL, a + i * stride, stride, 2, halves, k_size, type);
#endif
  for (; i < rows; i++) half_gemv_of(results + i * WIDEST_PANEL, a + i * stride, stride, 1, halves, k_size, type);
}

KERNEL void half_gemv(float *results, const LooseFloat *a, ptrdiff_t stride, int rows, const char *halves,
                      int64_t k_size, DType type) {
  if (type == DT_BF16)
    half_gemv_by_rows(results, a, stride, rows, halves, k_size, DT_BF16);
  else
    half_gemv_by_rows(results, a, stride, rows, halves, k_size, DT_F16);
}

#if LANES >= 8 || defined(__aarch64__)
// The low nibbles of a word's bytes hold its k 0, 4, 1 and 5, and the high ones 2, 6, 3 and 7.
VECTOR void store_in_nibble_order(int8_t *values, int k, Floats levels) {
#if LANES >= 8
  Ints lane = lane_numbers();
  levels = shuffled(levels, levels, (lane & ~7) | (lane & 1) << 2 | (lane >> 1 & 3));
  store_sized(values + k, (Floats) __builtin_convertvector(levels, Ints), 1);
#else
  Ints whole = __builtin_convertvector(levels, Ints);
  UNROLL for (int i = 0; i < LANES; i++) values[k / 8 * 8 + k % 8 / LANES + 2 * i] = (int8_t)whole[i];
#endif
}

KERNEL __attribute__((unused)) void quantize_rows(const ByteRows *to, const LooseFloat *a, ptrdiff_t stride) {
  int8_t *values = to->values;
  for (int row = 0, at = 0; row < to->rows; row++, a += stride) {
    for (int first = 0; first < to->k_size; first += to->part_k, values += to->part_k, at++) {
      int count = MIN(to->part_k, to->k_size - first);
      Floats peaks = splat(0), sums = splat(0);
      for (int k = 0; k < count; k += LANES)
        peaks = larger(peaks, magnitude(load_some(a + first + k, MIN(LANES, count - k))));
      float peak = fold_lanes(peaks, larger), factor = peak > 0x1p-120F ? INT8_MAX / peak : 0;
      for (int k = 0; k < round_up(count, 8); k += LANES) {
        Floats levels =
            k < count ? nearest_integer(load_some(a + first + k, MIN(LANES, count - k)) * factor) : splat(0);
        store_in_nibble_order(values, k, levels);
        sums += levels;
      }
      to->scales[at] = peak / INT8_MAX;
      to->totals[at] = to->scales[at] * fold_lanes(sums, plus);
    }
  }
}

enum { NIBBLE_ROWS = 4 };

// The weights are the unsigned operand here.
VECTOR_LOOP void multiply_nibble_rows(float *c, ptrdiff_t c_stride, int columns, ByteRows a, QuantPanel b, int first,
                                      int rows, WordDot dot) {
  const uint32_t *line = b.words + a.first / 8 * PANEL;
  ptrdiff_t row_words = (ptrdiff_t)a.parts * a.part_k / 4;
  const LooseWord *values = (const LooseWord *)a.values + first * row_words;
  for (int64_t part = 0, block = a.first / b.block, offset = a.first % b.block; part < a.parts; part++) {
    Ints acc[NIBBLE_ROWS][PANEL_VECTORS];
    UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < PANEL_VECTORS; j++) acc[i][j] = (Ints){0};
    for (int64_t left = MIN(a.part_k, a.k_size - part * a.part_k); left > 0; left -= 8, line += PANEL, values += 2) {
      UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
        if (rows == 1) __builtin_prefetch(line + (ptrdiff_t)WORDS_AHEAD * PANEL + j * LANES);
        Ints words = (Ints)load(line + j * LANES);
        UNROLL for (int half = 0; half < 2; half++) UNROLL for (int i = 0; i < rows; i++) {
          acc[i][j] = dot.add(acc[i][j], words >> 4 * half & 0x0f0f0f0f, (Ints){0} + values[i * row_words + half], 0);
        }
      }
    }
    UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
      if (j * LANES >= columns) break;
      Floats scale = load(b.scales + block * PANEL + j * LANES), zero = block_zero_points(&b, block, j);
      UNROLL for (int i = 0; i < rows; i++) {
        ptrdiff_t at = (ptrdiff_t)(first + i) * a.parts + part;
        Floats sums = fused(__builtin_convertvector(acc[i][j], Floats), splat(a.scales[at]), zero * -a.totals[at]);
        float *to = c + (first + i) * c_stride + j * LANES;
        store(to, fused(sums, scale, load(to)));
      }
    }
    offset += a.part_k;
    if (offset == b.block) block++, offset = 0;
  }
}

VECTOR_LOOP void multiply_nibbles(float *c, ptrdiff_t c_stride, int columns, const ByteRows *a, const QuantPanel *b,
                                  WordDot dot) {
  int first = 0;
  for (; first + NIBBLE_ROWS <= a->rows; first += NIBBLE_ROWS)
    multiply_nibble_rows(c, c_stride, columns, *a, *b, first, NIBBLE_ROWS, dot);
  for (; first < a->rows; first++) multiply_nibble_rows(c, c_stride, columns, *a, *b, first, 1, dot);
}

#ifdef BYTE_PAIR_PRODUCTS
// Two products of a nibble cannot saturate.
VECTOR Ints add_nibbles(Ints sums, Ints a, Ints b, int pass) {
  (void)pass;
  return add_pair_products(sums, (SignedPairs)BYTE_PAIR_PRODUCTS(a, b), (SignedPairs){0} + 1);
}

KERNEL void multiply_nibble_pairs(float *c, ptrdiff_t c_stride, int columns, const ByteRows *a, const QuantPanel *b) {
  multiply_nibbles(c, c_stride, columns, a, b, (WordDot){add_nibbles, .passes = 1});
}
#endif
#endif

#endif
