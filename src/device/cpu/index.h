// Index arithmetic over a tile. An index stays linear, at no cost for each element, wherever the tile allows it.
#ifndef TERCEL_DEVICE_CPU_INDEX_H
#define TERCEL_DEVICE_CPU_INDEX_H

#include "device/cpu/tile_program.h"

typedef struct Extent {
  int rows, columns;
} Extent;

typedef struct TileBox {
  int first_row, end_row, first_column, end_column;
} TileBox;

static inline bool box_is_empty(TileBox box) {
  return box.first_row >= box.end_row || box.first_column >= box.end_column;
}

// base + column_stride * column + row_stride * row + by_column[column] + by_row[row] + by_element[row, column]
typedef struct Index {
  int64_t base, column_stride, row_stride;
  int64_t *by_column, *by_row, *by_element; // each may be NULL
} Index;

static inline bool index_is_linear(const Index *index) {
  return !index->by_column && !index->by_row && !index->by_element;
}

// Whether it finds the elements of a row side by side, or only one for each row and those side by side.
static inline bool index_is_adjacent(const Index *index) {
  return index_is_linear(index) && (index->column_stride == 1 ||
                                    (index->column_stride == 0 && (index->row_stride == 0 || index->row_stride == 1)));
}

static inline unsigned index_varies(const Index *index) {
  if (index->by_element) return VARIES_BOTH;
  return (index->column_stride || index->by_column ? VARIES_ACROSS : 0) |
         (index->row_stride || index->by_row ? VARIES_DOWN : 0);
}

static inline unsigned value_varies(TileOperand value) {
  return (value.wide ? VARIES_ACROSS : 0) | (value.pitch ? VARIES_DOWN : 0);
}

static inline Extent extent_where(Extent extent, unsigned varies) {
  return (Extent){varies & VARIES_DOWN ? extent.rows : 1, varies & VARIES_ACROSS ? extent.columns : 1};
}

static inline CpuTile dense_tile(char *memory, Extent extent, int size) {
  return (CpuTile){memory, (ptrdiff_t)extent.columns * size, extent.rows, extent.columns};
}

static inline int64_t index_row_start(const Index *index, int row) {
  return index->base + index->row_stride * row + (index->by_row ? index->by_row[row] : 0);
}

static inline bool mask_at(TileOperand mask, int row, int column) {
  return ((const int32_t *)(mask.data + row * mask.pitch))[mask.wide ? column : 0];
}

// `result_register` is the register for the result and `spare` one to work in. Neither holds an operand.
void index_spell_out(const Index *index, Extent extent, int64_t *elements);
void index_spell_out_low(const Index *index, Extent extent, uint32_t *elements); // of a linear index: the low words
void index_add(Index *sum, const Index *term, int64_t factor, Extent extent, char *result_register);
Index index_combine(Opcode code, const Index *a, const Index *b, Extent extent, char *result_register, char *spare);
TileOperand index_in_range(const Index *index, const Index *limit, Extent extent, char *result_register, char *spare);
// Shrinks the box to where 0 <= index < limit. The index is linear, and varies in one direction at most.
void index_clip(const Index *index, int64_t limit, TileBox *box);
// The positions have 4 or 8 bytes. `mask` may be NULL. Sets *bad if a position that counts is out of range.
Index index_from_data(const Simd *simd, TileOperand positions, int size, const Index *limit, const TileOperand *mask,
                      Extent extent, char *result_register, bool *bad);

// The value of a Dim at one point of a body's space.
int64_t index_at_point(const CpuRun *run, const Body *body, const int64_t *point, Dim dim);

#endif
