// GEMM and convolution on the CPU, blocked as in BLIS: a task computes one block of C that fits a core's caches, over K
// in steps of BLOCK_K, with a microkernel that keeps MICRO_ROWS rows of one panel of B's columns in registers.
//
// The rows of A are reached through a table of pointers, one for each row and window tap. This is XNNPACK's indirect
// convolution, which needs no im2col copy; a matmul is the case of one tap.
//
// A GEMM of bytes or halves takes the same path, with a word of adjacent k in the place of each float. Its sizes and
// strides here count such words.
#ifndef TERCEL_DEVICE_CPU_GEMM_H
#define TERCEL_DEVICE_CPU_GEMM_H

#include "device/cpu/tile_program.h"

enum { BLOCK_ROWS = 24 * MICRO_ROWS, BLOCK_COLUMNS = 256, BLOCK_TAPS = 64, SKINNY = 3 };

_Static_assert(BLOCK_ROWS % TILE_SIDE == 0, "a block has room for whole tiles");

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
  DType half;       // of panels that must be widened, or DT_NONE
  bool takes_bytes; // as in Quantization
  QuantPanel quant; // the first panel, unless its bits are 0
  int64_t blocks;
} GemmB;

typedef struct GemmBlock {
  int64_t first_row, first_column; // the latter is a multiple of the panel where B has panels
  int rows, columns;
  float *result; // its rows have room for whole vectors
  ptrdiff_t stride;
  bool accumulate;
  bool is_skinny; // of the whole GEMM, so that the summation order does not depend on the blocking
  GemmTypes types;
  ShortRuns runs;
  PlainEpilogue epilogue; // from the block's first element
  Lookahead *lookahead;   // or NULL
} GemmBlock;

// Whether it is so close to a GEMV that packing an operand would not pay.
static inline bool gemm_is_skinny(int64_t rows, int64_t columns) { return MIN(rows, columns) <= SKINNY; }

static inline PlainEpilogue epilogue_after(PlainEpilogue epilogue, int rows, int columns) {
  if (!epilogue.to) return epilogue;
  epilogue.to += rows * epilogue.to_stride + columns;
  epilogue.bias += columns;
  if (epilogue.residual) epilogue.residual += rows * epilogue.residual_stride + columns;
  return epilogue;
}

typedef struct Workspace {
  union {
    float panel[BLOCK_K * WIDEST_PANEL];
    QuantGemvRow row;
  };
  const LooseFloat *pointers[BLOCK_TAPS * BLOCK_ROWS];
  float edges[BLOCK_K * BLOCK_ROWS];        // taps that lie partly outside the image
  float rows[2 * SPLIT_PITCH * BLOCK_ROWS]; // of A, for tile registers, as ByteRows or as ShortRows
  int32_t corrections[BLOCK_ROWS];
  OutlierWord outliers[MOST_OUTLIERS];
} Workspace;

const LooseFloat *matrix_start(const CpuRun *run, const Body *body, const int64_t *point, const Buffer *buffer,
                               Dim offset);

static inline const LooseFloat *elements_after(const LooseFloat *data, int64_t count, int size) {
  return (const LooseFloat *)((const char *)data + count * size);
}

// Fills pointers that lie `pitch` bytes apart, two at a time.
static inline void point_along(const LooseFloat **pointers, int64_t count, const LooseFloat *first, int64_t pitch) {
  typedef uintptr_t Pair __attribute__((vector_size(2 * sizeof(uintptr_t)), aligned(1), may_alias));
  Pair next = {(uintptr_t)first, (uintptr_t)first + (uintptr_t)pitch};
  _Pragma("GCC unroll 2") for (int64_t i = 0; i + 1 < count; i += 2, next += 2 * (uintptr_t)pitch) *
      (Pair *)(pointers + i) = next;
  if (count % 2) pointers[count - 1] = elements_after(first, (count - 1) * pitch, 1);
}

extern const float GEMM_ZEROS[BLOCK_K]; // what a pixel outside the image reads as

// Returns whether it has applied the block's epilogue. Otherwise the result is in the block.
bool multiply_block(const Simd *simd, Workspace *workspace, const GemmA *a, const GemmB *b, const GemmBlock *block);

// quantized.c
QuantPanel quant_panel(const GemmB *b, int64_t column); // the one that starts at this column
// Returns false if it is better to unpack or widen the weights.
bool multiply_quantized(const Simd *simd, Workspace *workspace, const GemmA *a, const GemmB *b, const GemmBlock *block);

// epilogue.c
typedef struct Epilogue Epilogue;
// May narrow the tiling's columns.
const Epilogue *epilogue_analyze(Arena *arena, const Body *body, Tiling *tiling);
// Sets the epilogue of the block that starts at the point, if it is plain.
void epilogue_locate(const CpuKernel *kernel, const CpuRun *run, const int64_t *point, GemmBlock *block);

// Adds the ranges of large tensors that the epilogue of that block reads or writes, where they have few gaps.
void epilogue_look_ahead(const CpuKernel *kernel, const CpuRun *run, const int64_t *point, const GemmBlock *block);

enum { UNCACHED_BYTES = 1 << 20 }; // a larger tensor has left a core's own cache by the time that it is read

static inline void look_ahead(Lookahead *ahead, uintptr_t start, uint64_t bytes) {
  if (ahead->count == MOST_AHEAD) return;
  ahead->next[ahead->count] = start;
  ahead->end[ahead->count++] = start + (uintptr_t)bytes;
}

// depthwise.c
enum { MAX_DEPTHWISE_TAPS = 1024, MAX_DEPTHWISE_LINES = 512 };
// The columns are channels, and both operands start at the block's first. Strides count bytes where the operands
// are bytes. Returns as multiply_block does.
bool depthwise_multiply(const Simd *simd, Workspace *workspace, const GemmA *a, const GemmB *b, const GemmBlock *block);

// winograd.c
// A task has at most this many pairs of outputs (or squares of four), and WINOGRAD_COLUMNS results for each on average.
enum {
  WINOGRAD_PAIRS = 200,
  WINOGRAD_COLUMNS = 128,
  WINOGRAD_RESULTS = WINOGRAD_COLUMNS * WINOGRAD_PAIRS,
  WINOGRAD_K = 128
};

// Processors with narrower vectors have smaller caches.
static inline int winograd_most_pairs(const Simd *simd) {
  return simd->lanes < 16 ? WINOGRAD_PAIRS / 2 : WINOGRAD_PAIRS;
}

// Output pixels, as ranges of (image, y, x).
typedef struct PixelBox {
  int64_t first[3], count[3];
} PixelBox;

// The row of the GEMM at which a line of the box starts.
static inline int64_t box_line_start(const ConvGeometry *window, const PixelBox *box, int64_t line) {
  int64_t image = box->first[0] + line / box->count[1], y = box->first[1] + line % box->count[1];
  return (image * window->output_size[0] + y) * window->output_size[1] + box->first[2];
}

typedef struct WinogradScratch {
  float outputs[WINOGRAD_SUMS * WINOGRAD_RESULTS], sums[WINOGRAD_SUMS * WINOGRAD_RESULTS];
  float pixels[WINOGRAD_SUMS * WINOGRAD_PAIRS * (WINOGRAD_K + WIDEST_PANEL)];
  float weights[WINOGRAD_SUMS * (WINOGRAD_K + 1) * WIDEST_PANEL];
  const LooseFloat *pointers[WINOGRAD_SUMS * WINOGRAD_PAIRS];
} WinogradScratch;

bool winograd_pays(const Simd *simd, const GemmA *a, int64_t images, int64_t columns);
// Sets the size of the boxes that cut the output evenly, with about `most_pairs` at most. Returns their pairs.
int winograd_box(const ConvGeometry *window, int64_t images, int most_pairs, int64_t *box);
// B has panels. The block's rows are the pixels of the box, in order.
void winograd_multiply(const Simd *simd, Workspace *workspace, WinogradScratch *scratch, const GemmA *a, const GemmB *b,
                       const PixelBox *box, const GemmBlock *block);

#endif
