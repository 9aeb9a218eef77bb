// GEMM and convolution on the CPU, blocked as in BLIS: a task computes one block of C that fits a core's caches, over K
// in steps of BLOCK_K, with a microkernel that keeps MICRO_ROWS rows of one panel of B's columns in registers.
//
// The rows of A are reached through a table of pointers, one for each row and window tap. This is XNNPACK's indirect
// convolution, which needs no im2col copy; a matmul is the case of one tap.
//
// An integer GEMM takes the same path, with a word of DOT_BYTES adjacent k in the place of each float. All sizes and
// strides here count such 32-bit elements.
#ifndef TERCEL_DEVICE_CPU_GEMM_H
#define TERCEL_DEVICE_CPU_GEMM_H

#include "device/cpu/run.h"

enum { BLOCK_ROWS = 24 * MICRO_ROWS, BLOCK_COLUMNS = 256, BLOCK_K = 256, BLOCK_TAPS = 64 };

// The geometry of a convolution. Pairs are (y, x).
typedef struct ConvGeometry {
  int64_t image_size[2], output_size[2], image_stride, pixel_stride[2];
  int size[2], stride[2], dilation[2], pad[2];
  int span; // the adjacent pixels that one tap covers
} ConvGeometry;

// The A operand: the rows of a matrix, or the windows of output pixels. A tap has `k_size` contiguous elements.
typedef struct GemmA {
  const LooseFloat *data;
  int64_t stride, k_size;
  const ConvGeometry *window; // or NULL
} GemmA;

// The B operand.
typedef struct GemmB {
  const LooseFloat *data;
  int64_t row_stride, column_stride, k_size;
  int panel;        // as in Matrix
  QuantPanel quant; // the first panel, unless its bits are 0
  int64_t blocks;
} GemmB;

QuantPanel quant_panel(const GemmB *b, int64_t column); // the one that starts at this column

typedef struct GemmBlock {
  int64_t first_row, first_column; // the latter is a multiple of the panel where B has panels
  int rows, columns;
  float *result; // its rows have room for whole vectors
  ptrdiff_t stride;
  bool accumulate;
  bool is_skinny; // of the whole GEMM, so that the summation order does not depend on the blocking
  GemmTypes types;
} GemmBlock;

// Whether it is so close to a GEMV that packing an operand would not pay.
static inline bool gemm_is_skinny(int64_t rows, int64_t columns) { return MIN(rows, columns) <= 3; }

typedef struct Workspace {
  union {
    float panel[BLOCK_K * WIDEST_PANEL];
    QuantGemvRow row;
  };
  const LooseFloat *pointers[BLOCK_TAPS * BLOCK_ROWS];
  float edges[BLOCK_K * BLOCK_ROWS]; // taps that lie partly outside the image
} Workspace;

const LooseFloat *matrix_start(const CpuRun *run, const Body *body, const int64_t *point, const Buffer *buffer,
                               Dim offset);

// Points workspace->pointers, as [taps, rows], at one channel of each row of the block. What lies outside the image
// reads as at least BLOCK_K zeros.
void point_at_rows(Workspace *workspace, const GemmA *a, const GemmBlock *block, int first_tap, int taps,
                   int64_t channel);
void multiply_block(const Simd *simd, Workspace *workspace, const GemmA *a, const GemmB *b, const GemmBlock *block);

#endif
