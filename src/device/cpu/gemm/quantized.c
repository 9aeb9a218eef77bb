// Multiplies by quantised weights or halves without unpacking them: as a GEMV in float32, or with activations in int8.
#include <math.h>
#include <string.h>

#include "device/cpu/gemm/gemm.h"

enum { FEW_ROWS = 12 }; // with more, it pays to widen a panel of halves once

QuantPanel quant_panel(const GemmB *b, int64_t column) {
  QuantPanel panel = b->quant;
  panel.words += column * b->column_stride;
  panel.scales += column * b->blocks;
  if (panel.zero_points) panel.zero_points += column * b->blocks;
  return panel;
}

static void prepare_gemv_row(const Simd *simd, QuantGemvRow *row, const LooseFloat *elements, const GemmB *b) {
  enum { RUN = 16 }; // the most values in a word
  int bits = b->quant.bits, whole = row->k_size / RUN * RUN;
  float factors[RUN];
  for (int i = 0; i < RUN; i++) factors[i] = 1.0F / (float)(1 << quant_shift(bits, i % (32 / bits)) % 16);
  for (int k = 0; k < whole; k += RUN)
    for (int i = 0; i < RUN; i++) row->elements[k + i] = elements[k + i] * factors[i];
  for (int k = whole; k < round_up(row->k_size, RUN); k++)
    row->elements[k] = k < row->k_size ? elements[k] * factors[k - whole] : 0;
  row->part_k = (int)MIN(b->quant.block, row->k_size);
  row->parts = 0;
  for (int k = 0; k < row->k_size; k += row->part_k)
    row->totals[row->parts++] = simd->sum(elements + k, MIN(row->part_k, row->k_size - k));
}

static void multiply_quant_row(const Simd *simd, QuantGemvRow *row, const LooseFloat *elements, const GemmB *b,
                               const GemmBlock *block, float *result) {
  float totals[BLOCK_COLUMNS] = {0};
  // Short sums keep whole numbers exact, although the zero points are subtracted separately.
  int step = b->quant.block > BLOCK_K ? BLOCK_K : QUANT_GEMV_K;
  for (row->first = 0; row->first < b->k_size; row->first += step) {
    row->k_size = (int)MIN(step, b->k_size - row->first);
    prepare_gemv_row(simd, row, elements + row->first, b);
    for (int column = 0; column < block->columns; column += simd->panel) {
      QuantPanel panel = quant_panel(b, block->first_column + column);
      simd->quant_gemv(totals + column, row, &panel);
    }
  }
  memcpy(result, totals, (size_t)block->stride * sizeof *result);
}

// A part has at least 16 values, so its scale and its total take half as much room as those at most.
static void multiply_as_bytes(const Simd *simd, Workspace *workspace, const GemmA *a, const GemmB *b,
                              const GemmBlock *block) {
  enum { LONGEST_PART = 256 };
  int room = BLOCK_K * BLOCK_ROWS * (int)sizeof(float) / 2,
      step = MIN(room / block->rows / LONGEST_PART * LONGEST_PART, QUANT_GEMV_K);
  ByteRows rows = {.values = (int8_t *)workspace->rows,
                   .scales = workspace->rows + room / 4,
                   .totals = workspace->rows + room / 4 + room / 8,
                   .rows = block->rows,
                   .part_k = (int)MIN(b->quant.block, LONGEST_PART)};
  memset(block->result, 0, (size_t)(block->rows * block->stride) * sizeof(float));
  for (; rows.first < b->k_size; rows.first += step) {
    rows.k_size = (int)MIN(step, b->k_size - rows.first);
    rows.parts = (int)ceil_div(rows.k_size, rows.part_k);
    simd->quantize_rows(&rows, a->data + block->first_row * a->stride + rows.first, (ptrdiff_t)a->stride);
    for (int column = 0; column < block->columns; column += simd->panel) {
      QuantPanel panel = quant_panel(b, block->first_column + column);
      simd->multiply_nibbles(block->result + column, block->stride, block->columns - column, &rows, &panel);
    }
  }
}

// The rows take turns on a part of a panel that stays in the cache.
static void multiply_halves(const Simd *simd, const GemmA *a, const GemmB *b, const GemmBlock *block) {
  for (int column = 0; column < block->columns; column += simd->panel) {
    float totals[FEW_ROWS][WIDEST_PANEL] = {0};
    const char *panel = (const char *)b->data + (block->first_column + column) * b->k_size * 2;
    for (int64_t k = 0; k < b->k_size; k += BLOCK_K)
      simd->half_gemv(totals[0], a->data + k, (ptrdiff_t)a->stride, block->rows, panel + k * simd->panel * 2,
                      MIN(BLOCK_K, b->k_size - k), b->half);
    for (int i = 0; i < block->rows; i++)
      memcpy(block->result + i * block->stride + column, totals[i],
             (size_t)MIN(simd->panel, block->stride - column) * sizeof(float));
  }
}

// Zero points and scales that are applied to whole sums turn an infinity into NaN, so such rows take unpacked weights.
static void mend_rows(const Simd *simd, Workspace *workspace, const GemmA *a, GemmB b, GemmBlock row) {
  int left = row.rows;
  row.rows = 1;
  row.is_skinny = b.takes_bytes = false;
  row.epilogue.to = NULL;
  for (; left; left--, row.first_row++, row.result += row.stride)
    if (!isfinite(simd->sum(row.result, row.columns))) multiply_block(simd, workspace, a, &b, &row);
}

bool multiply_quantized(const Simd *simd, Workspace *workspace, const GemmA *a, const GemmB *b,
                        const GemmBlock *block) {
  if (b->half) {
    bool is_gemv = !a->window && block->first_row == 0 && block->rows <= (simd->lanes < 8 ? SKINNY : FEW_ROWS);
    if (is_gemv) multiply_halves(simd, a, b, block);
    return is_gemv;
  }
  if (b->takes_bytes && simd->multiply_nibbles) {
    multiply_as_bytes(simd, workspace, a, b, block);
  } else {
    if (!block->is_skinny) return false;
    for (int i = 0; i < block->rows; i++)
      multiply_quant_row(simd, &workspace->row, a->data + (block->first_row + i) * a->stride, b, block,
                         block->result + i * block->stride);
  }
  mend_rows(simd, workspace, a, *b, *block);
  return true;
}
