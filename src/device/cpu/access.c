// Loads and stores of tiles: in place, by runs, by transposition or element by element.
#include "device/cpu/access.h"

#include <string.h>

enum { SHORTEST_RUN = 8, NARROWEST_TRANSPOSE = 3 };

// A tile on its way from a buffer to a register, or back.
typedef struct TileTransfer {
  char *buffer, *tile;
  ptrdiff_t pitch, size;
  bool wide, storing;
  Extent extent;
  const Index *index;
  const TileOperand *mask;
} TileTransfer;

ALWAYS_INLINE void move_bytes(bool storing, char *in_buffer, char *in_tile, ptrdiff_t bytes) {
  memcpy(storing ? in_buffer : in_tile, storing ? in_tile : in_buffer, (size_t)bytes);
}

ALWAYS_INLINE void move_elements_of_size(TileTransfer move, ptrdiff_t size, bool storing) {
  Index index = *move.index;
  ptrdiff_t step = move.wide ? size : 0;
  if (!storing && !move.mask && index_is_linear(&index) && index.row_stride == 1) {
    // Going down the columns reads the buffer in order.
    for (int i = 0; i < move.extent.columns; i++) {
      const char *from = move.buffer + (index.base + index.column_stride * i) * size;
      for (int row = 0; row < move.extent.rows; row++)
        memcpy(move.tile + row * move.pitch + i * size, from + row * size, (size_t)size);
    }
    return;
  }
  for (int row = 0; row < move.extent.rows; row++) {
    int64_t at = index_row_start(&index, row);
    char *in_tile = move.tile + row * move.pitch;
    if (!move.mask && !index.by_column && !index.by_element) {
      for (int i = 0; i < move.extent.columns; i++, at += index.column_stride, in_tile += step)
        move_bytes(storing, move.buffer + at * size, in_tile, size);
      continue;
    }
    for (int i = 0; i < move.extent.columns; i++, at += index.column_stride, in_tile += step) {
      int64_t shift = index.by_column ? index.by_column[i] : 0;
      if (index.by_element) shift += index.by_element[row * move.extent.columns + i];
      if (!storing && move.mask && !mask_at(*move.mask, row, i))
        memset(in_tile, 0, (size_t)size);
      else
        move_bytes(storing, move.buffer + (at + shift) * size, in_tile, size);
    }
  }
}

ALWAYS_INLINE void move_elements(const TileTransfer *move, bool storing) {
  switch (move->size) {
  case 1: move_elements_of_size(*move, 1, storing); break;
  case 2: move_elements_of_size(*move, 2, storing); break;
  case 4: move_elements_of_size(*move, 4, storing); break;
  default: move_elements_of_size(*move, 8, storing);
  }
}

static void gather_elements(const TileTransfer *move) { move_elements(move, false); }
static void scatter_elements(const TileTransfer *move) { move_elements(move, true); }

static int64_t column_offset(const Index *index, int column) {
  return index->column_stride * column + (index->by_column ? index->by_column[column] : 0);
}

// Where the columns that are adjacent to `first`, and masked as it is, end.
static int run_end(const TileTransfer *move, int first) {
  const Index *index = move->index;
  bool masks_columns = move->mask && move->mask->wide;
  if (!index->by_column && !masks_columns) return index->column_stride == 1 ? move->extent.columns : first + 1;
  int end = first + 1;
  while (end < move->extent.columns && column_offset(index, end) == column_offset(index, end - 1) + 1 &&
         (!masks_columns || mask_at(*move->mask, 0, end) == mask_at(*move->mask, 0, first)))
    end++;
  return end;
}

static bool has_long_runs(const TileTransfer *move) {
  if (!move->wide || move->index->by_element || (move->mask && value_varies(*move->mask) == VARIES_BOTH)) return false;
  int allowed = move->extent.columns / SHORTEST_RUN;
  for (int first = 0; first < move->extent.columns; first = run_end(move, first))
    if (allowed-- == 0) return false;
  return true;
}

static void move_runs(const TileTransfer *move) {
  for (int first = 0, end; first < move->extent.columns; first = end) {
    end = run_end(move, first);
    int64_t offset = column_offset(move->index, first);
    ptrdiff_t bytes = (end - first) * move->size;
    for (int row = 0; row < move->extent.rows; row++) {
      char *in_tile = move->tile + row * move->pitch + first * move->size;
      if (move->mask && !mask_at(*move->mask, row, first))
        memset(in_tile, 0, (size_t)bytes);
      else
        move_bytes(move->storing, move->buffer + (index_row_start(move->index, row) + offset) * move->size, in_tile,
                   bytes);
    }
  }
}

static bool is_transposition(const TileTransfer *move) {
  return move->size == 4 && !move->mask && move->wide && move->pitch && index_is_linear(move->index) &&
         move->index->row_stride == 1 && MIN(move->extent.rows, move->extent.columns) >= NARROWEST_TRANSPOSE;
}

static void transpose(const Simd *simd, const TileTransfer *move) {
  char *in_buffer = move->buffer + move->index->base * 4;
  ptrdiff_t buffer_pitch = (ptrdiff_t)move->index->column_stride * 4;
  if (move->storing)
    simd->transpose(&(CpuTile){in_buffer, buffer_pitch, move->extent.columns, move->extent.rows}, move->tile,
                    move->pitch);
  else
    simd->transpose(&(CpuTile){move->tile, move->pitch, move->extent.rows, move->extent.columns}, in_buffer,
                    buffer_pitch);
}

static void move_tile(const Simd *simd, const TileTransfer *move) {
  if (has_long_runs(move))
    move_runs(move);
  else if (is_transposition(move))
    transpose(simd, move);
  else
    (move->storing ? scatter_elements : gather_elements)(move);
}

TileOperand access_load(const TileAccess *access, const TileOperand *mask, char *result_register) {
  static const int64_t ZERO = 0;
  if (mask && !value_varies(*mask)) {
    if (!mask_at(*mask, 0, 0)) return (TileOperand){(const char *)&ZERO, 0, false};
    mask = NULL;
  }
  const Index *index = access->index;
  int size = dtype_size(access->type);
  bool adjacent =
      index->column_stride == 1 || (index->column_stride == 0 && (index->row_stride == 0 || index->row_stride == 1));
  if (!mask && index_is_linear(index) && adjacent)
    return (TileOperand){access->buffer + index->base * size, (ptrdiff_t)index->row_stride * size,
                         index->column_stride != 0};
  Extent extent = extent_where(access->extent, index_varies(index) | (mask ? value_varies(*mask) : 0));
  CpuTile tile = dense_tile(result_register, extent, size);
  move_tile(access->simd,
            &(TileTransfer){access->buffer, result_register, tile.pitch, size, true, false, extent, index, mask});
  return value_of_tile(tile);
}

static TileTransfer store_move(const TileAccess *access, TileOperand value, Extent extent) {
  return (TileTransfer){access->buffer, (char *)value.data, value.pitch, dtype_size(access->type), value.wide, true,
                        extent,         access->index,      NULL};
}

void access_store(const TileAccess *access, TileOperand value) {
  TileTransfer move = store_move(access, value, extent_where(access->extent, index_varies(access->index)));
  bool is_in_place = index_is_linear(access->index) && value.data == access->buffer + access->index->base * move.size &&
                     value.pitch == access->index->row_stride * move.size && value.wide == access->index->column_stride;
  if (!is_in_place) move_tile(access->simd, &move);
}

void access_scatter(const TileAccess *access, TileOperand value, MapOp combine) {
  TileTransfer move = store_move(access, value, access->extent);
  if (combine == MAP_NONE) {
    bool rows_are_runs = !access->index->by_column && has_long_runs(&move);
    (rows_are_runs ? move_runs : scatter_elements)(&move);
    return;
  }
  DType type = access->type;
  int64_t *positions = (int64_t *)access->spare;
  index_spell_out(access->index, access->extent, positions);
  for (int row = 0; row < access->extent.rows; row++) {
    const char *updates = value.data + row * value.pitch;
    for (int column = 0; column < access->extent.columns; column++, positions++) {
      int at = value.wide ? column : 0;
      if (type == DT_F32 && combine == MAP_ADD) {
        ((LooseFloat *)access->buffer)[*positions] += ((const LooseFloat *)updates)[at];
        continue;
      }
      Scalar pair[] = {scalar_load(type, access->buffer, *positions), scalar_load(type, updates, at)};
      scalar_store(type, access->buffer, *positions, map_op_apply(combine, type, type, pair));
    }
  }
}
