// The vector kernels. They are written once, in simd_*.h, and compiled for each instruction set.
#ifndef TERCEL_DEVICE_CPU_SIMD_SIMD_H
#define TERCEL_DEVICE_CPU_SIMD_SIMD_H

#include "device/cpu/tile.h"
#include "plan/plan.h"

enum { MICRO_ROWS = 6, WIDEST_PANEL = 64 };

// c = a b, or c += a b, for the columns of one panel of b. The rows of `a` are reached through pointers, in one piece
// for each tap of a window. Both b and c have room for whole vectors.
typedef struct PanelProduct {
  const LooseFloat *const *a; // [taps, rows]
  const LooseFloat *b;        // [taps * depth, columns]
  float *c;
  ptrdiff_t b_stride, c_stride;
  int rows, columns, taps, depth;
  bool accumulate;
  uintptr_t upcoming; // the address of the panel to fetch into the cache meanwhile, or 0
} PanelProduct;

// One panel of a Quantization.
typedef struct PackedPanel {
  const uint32_t *words;
  const float *scales, *zeros; // the latter may be NULL
  float zero;
  int bits;
  int64_t block;
} PackedPanel;

enum { PACKED_ROW_DEPTH = 4096 };

// A stretch of a row, ready to meet packed weights. It is cut into parts, each of which has one scale.
typedef struct PackedRow {
  int64_t first;
  int depth, parts, part_depth;
  float elements[PACKED_ROW_DEPTH];    // divided by 2 ^ (quant_shift % 16), with zeros to the end of the last word
  float totals[PACKED_ROW_DEPTH / 16]; // of each part, undivided
} PackedRow;

typedef struct Simd {
  const char *name;
  int lanes, panel; // floats in a vector and in a row of a panel

  // Any of these may be NULL. Comparisons give 32-bit zeros and ones.
  MapKernel floats[MAP_OP_COUNT], integers[MAP_OP_COUNT]; // float32 and int32
  MapKernel widen[DT_COUNT], narrow[DT_COUNT];            // between a type and its held_type
  MapKernel float_to_integer, integer_to_float;

  float (*sum)(const LooseFloat *x, int count);
  float (*maximum)(const LooseFloat *x, int count);
  float (*peak)(const LooseFloat *x, int count); // the maximum, or anything if there is a NaN
  // x = exp(x - shift), with zeros to the end of the last vector. Returns the sum.
  float (*exponentiate)(float *x, int count, float shift);
  // Fills a tile of 32-bit elements from one whose columns are `pitch` bytes apart and whose rows are adjacent.
  void (*transpose)(const Tile *result, const char *source, ptrdiff_t pitch);

  void (*multiply)(const PanelProduct *product);
  // c[row, column] = sum over taps of a[tap, row][column] * b[tap, column]; only c needs room for whole vectors.
  void (*depthwise)(const PanelProduct *product);
  // result[i] = the dot product of `vector` with row i of `matrix`
  void (*dots)(float *result, const LooseFloat *vector, const LooseFloat *matrix, ptrdiff_t stride, int count,
               int64_t depth);
  // Writes rows of the weights as a dense panel, up to the end of the last word. `first` starts a word.
  void (*unpack)(float *panel, const PackedPanel *b, int64_t first, int depth);
  void (*packed_row)(float *result, const PackedRow *row, const PackedPanel *b); // adds to a whole panel's results
} Simd;

// Each gives NULL if this processor lacks the instructions.
const Simd *simd_avx512(void);
const Simd *simd_avx2(void);
const Simd *simd_portable(void);

#endif
