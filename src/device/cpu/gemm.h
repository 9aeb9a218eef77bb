// One block of a matrix product or a convolution, sized for the caches of one core.
#ifndef TERCEL_DEVICE_CPU_GEMM_H
#define TERCEL_DEVICE_CPU_GEMM_H

#include "device/cpu/run.h"

enum { BLOCK_ROWS = 24 * MICRO_ROWS, BLOCK_COLUMNS = 256, BLOCK_DEPTH = 256, BLOCK_TAPS = 64 };

// How the output pixels of a convolution see their image. Pairs are (y, x).
typedef struct Window {
  int64_t image_size[2], output_size[2], image_stride, pixel_stride[2];
  int size[2], stride[2], dilation[2], pad[2];
  int span; // the adjacent pixels that one tap covers
} Window;

// The left factor: rows of a matrix, or the windows of output pixels. A tap has `depth` adjacent elements.
typedef struct Rows {
  const LooseFloat *data;
  int64_t stride, depth;
  const Window *window; // or NULL
} Rows;

// The right factor.
typedef struct Columns {
  const LooseFloat *data;
  int64_t row_stride, column_stride, depth;
  int panel;          // as in Matrix
  PackedPanel packed; // the first panel, unless its bits are 0
  int64_t blocks;
} Columns;

typedef struct Block {
  int64_t first_row, first_column; // the latter is a multiple of the panel where the right factor has panels
  int rows, columns;
  float *result; // its rows have room for whole vectors
  ptrdiff_t stride;
  bool accumulate;
  bool is_thin; // of the whole product, so that the order of sums does not depend on how it is cut
} Block;

// Whether the elements of one factor are used too seldom to repay packing.
static inline bool product_is_thin(int64_t rows, int64_t columns) { return MIN(rows, columns) <= 3; }

typedef struct Workspace {
  union {
    float panel[BLOCK_DEPTH * WIDEST_PANEL];
    PackedRow row;
  };
  const LooseFloat *pointers[BLOCK_TAPS * BLOCK_ROWS];
  float edges[BLOCK_DEPTH * BLOCK_ROWS]; // taps that lie partly outside the image
} Workspace;

const LooseFloat *matrix_start(const Run *run, const Body *body, const int64_t *point, const Buffer *buffer,
                               Dim offset);

// Points workspace->pointers, as [taps, rows], at one channel of each row of the block. What lies outside the image
// reads as at least BLOCK_DEPTH zeros.
void point_at_rows(Workspace *workspace, const Rows *a, const Block *block, int first_tap, int taps, int64_t channel);
void multiply_block(const Simd *simd, Workspace *workspace, const Rows *a, const Columns *b, const Block *block);

#endif
