// Loads and stores of tiles: in place, by runs, by transposition or element by element.
#include "device/cpu/access.h"

#include <string.h>

#include "device/cpu/strided.h"

enum { SHORTEST_RUN = 4, SHORTEST_COMBINED_ROW = 12, ELEMENTS_FOR_A_RUN = 64, RUN_BLOCK = 16 };

// A tile, or a box of it, on its way from a buffer to a register or back.
typedef struct TileTransfer {
  char *buffer, *tile;
  ptrdiff_t pitch, size;
  bool wide, storing;
  Extent extent;
  Index index;
  ptrdiff_t table_pitch; // of index.by_element
} TileTransfer;

ALWAYS_INLINE void move_bytes(bool storing, char *in_buffer, char *in_tile, ptrdiff_t bytes) {
  memcpy(storing ? in_buffer : in_tile, storing ? in_tile : in_buffer, (size_t)bytes);
}

ALWAYS_INLINE void move_line(bool storing, char *in_buffer, ptrdiff_t buffer_step, const int64_t *shifts, char *in_tile,
                             ptrdiff_t tile_step, int count, ptrdiff_t size) {
  UNROLL_FOUR for (int i = 0; i < count; i++, in_buffer += buffer_step, in_tile += tile_step)
      move_bytes(storing, in_buffer + (shifts ? shifts[i] * size : 0), in_tile, size);
}

ALWAYS_INLINE void move_elements_of_size(TileTransfer move, ptrdiff_t size, bool storing) {
  Index index = move.index;
  ptrdiff_t step = move.wide ? size : 0, across = (ptrdiff_t)index.column_stride * size;
  if (move.extent.columns == 1 && !index.by_element) {
    move_line(storing, move.buffer + (index.base + (index.by_column ? *index.by_column : 0)) * size,
              (ptrdiff_t)index.row_stride * size, index.by_row, move.tile, move.pitch, move.extent.rows, size);
    return;
  }
  for (int row = 0; row < move.extent.rows; row++) {
    char *in_buffer = move.buffer + index_row_start(&index, row) * size, *in_tile = move.tile + row * move.pitch;
    const int64_t *shifts = index.by_element ? index.by_element + row * move.table_pitch : index.by_column;
    if (!shifts) {
      move_line(storing, in_buffer, across, NULL, in_tile, step, move.extent.columns, size);
    } else if (!index.by_element || !index.by_column) {
      move_line(storing, in_buffer, across, shifts, in_tile, step, move.extent.columns, size);
    } else {
      for (int i = 0; i < move.extent.columns; i++)
        move_bytes(storing, in_buffer + across * i + (shifts[i] + index.by_column[i]) * size, in_tile + step * i, size);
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

static TileTransfer part_of(const TileTransfer *whole, TileBox box) {
  TileTransfer part = *whole;
  Index *index = &part.index;
  part.extent = (Extent){box.end_row - box.first_row, box.end_column - box.first_column};
  part.tile += box.first_row * part.pitch + (part.wide ? box.first_column * part.size : 0);
  index->base += index->row_stride * box.first_row + index->column_stride * box.first_column;
  if (index->by_row) index->by_row += box.first_row;
  if (index->by_column) index->by_column += box.first_column;
  if (index->by_element) index->by_element += box.first_row * part.table_pitch + box.first_column;
  return part;
}

// Where the columns that are adjacent to `first` end.
static int run_end(const TileTransfer *move, int first) {
  const int64_t *shifts = move->index.by_column;
  int64_t step = 1 - move->index.column_stride;
  int end = first + 1;
  for (; end + RUN_BLOCK <= move->extent.columns && shifts[end] - shifts[end - 1] == step; end += RUN_BLOCK) {
    int64_t gaps = 0;
    for (ptrdiff_t i = 0; i < RUN_BLOCK; i++) gaps |= (shifts[end + i] - shifts[end + i - 1]) ^ step;
    if (gaps) break;
  }
  while (end < move->extent.columns && shifts[end] - shifts[end - 1] == step) end++;
  return end;
}

static bool has_long_runs(const TileTransfer *move) {
  if (!move->wide || !move->index.by_column || move->index.by_element) return false;
  int allowed = MIN(move->extent.columns / 2, move->extent.columns * move->extent.rows / ELEMENTS_FOR_A_RUN);
  for (int first = 0; first < move->extent.columns; first = run_end(move, first))
    if (allowed-- == 0) return false;
  return true;
}

// How many rows from this one on follow each other without a gap, in the buffer and in the tile.
static int gapless_rows(const TileTransfer *move, int row) {
  int64_t length = move->extent.columns;
  if (move->pitch != length * move->size) return 1;
  if (!move->index.by_row) return move->index.row_stride == length ? move->extent.rows - row : 1;
  int end = row + 1;
  while (end < move->extent.rows &&
         index_row_start(&move->index, end) == index_row_start(&move->index, end - 1) + length)
    end++;
  return end - row;
}

// Leaves the index's tables out.
static StridedCopy strided_copy(const TileTransfer *move) {
  char *in_buffer = move->buffer + move->index.base * move->size;
  ptrdiff_t down = (ptrdiff_t)move->index.row_stride * move->size,
            across = (ptrdiff_t)move->index.column_stride * move->size;
  ptrdiff_t step = move->wide ? move->size : 0, rows = move->extent.rows, columns = move->extent.columns;
  return move->storing
             ? (StridedCopy){in_buffer,
                             move->tile,
                             move->size,
                             {rows, down, move->pitch},
                             .inner = {columns, across, step}}
             : (StridedCopy){
                   move->tile, in_buffer, move->size, {rows, move->pitch, down}, .inner = {columns, step, across}};
}

// Takes the rows in order. The columns are adjacent, in the buffer and in the tile.
static void move_rows(const TileTransfer *move) {
  ptrdiff_t bytes = move->extent.columns * move->size;
  if (bytes <= SHORT_RUN_BYTES && !move->storing) {
    StridedCopy copy = strided_copy(move);
    copy.width = bytes, copy.inner = copy.outer;
    copy_shifted(&copy, move->index.by_row, move->size);
    return;
  }
  for (int row = 0, count; row < move->extent.rows; row += count) {
    count = gapless_rows(move, row);
    move_bytes(move->storing, move->buffer + index_row_start(&move->index, row) * move->size,
               move->tile + row * move->pitch, count * bytes);
  }
}

static bool has_adjacent_columns(const Index *index) {
  return !index->by_column && !index->by_element && index->column_stride == 1;
}

static void move_tile(const Simd *simd, const TileTransfer *move) {
  const Index *index = &move->index;
  if (has_long_runs(move)) {
    for (int first = 0, end; first < move->extent.columns; first = end) {
      end = run_end(move, first);
      TileTransfer run = part_of(move, (TileBox){0, move->extent.rows, first, end});
      run.index = (Index){index->base + column_offset(index, first), 1, index->row_stride, NULL, index->by_row, NULL};
      move_tile(simd, &run);
    }
  } else if (index_is_linear(index)) {
    StridedCopy copy = strided_copy(move);
    copy_strided(simd, &copy);
  } else if (has_adjacent_columns(index) && move->wide && move->extent.columns >= (move->storing ? SHORTEST_RUN : 2)) {
    move_rows(move);
  } else {
    (move->storing ? scatter_elements : gather_elements)(move);
  }
}

static void fill_box(const Simd *simd, CpuTile tile, TileBox box, const char *value, int size) {
  if (box_is_empty(box)) return;
  TileTransfer whole = {
      tile.data, (char *)value, 0, size, false, true, .index = {.column_stride = 1, .row_stride = tile.pitch / size}};
  TileTransfer part = part_of(&whole, box);
  move_tile(simd, &part);
}

static void gather_masked(const TileTransfer *move, TileOperand mask, const char *fill) {
  const Index *index = &move->index;
  for (int row = 0; row < move->extent.rows; row++) {
    int64_t start = index_row_start(index, row);
    for (int i = 0; i < move->extent.columns; i++) {
      int64_t shift =
          column_offset(index, i) + (index->by_element ? index->by_element[row * move->table_pitch + i] : 0);
      const char *from = mask_at(mask, row, i) ? move->buffer + (start + shift) * move->size : fill;
      char *to = move->tile + row * move->pitch + i * move->size;
      if (move->size == 4)
        memcpy(to, from, 4);
      else
        memcpy(to, from, (size_t)move->size);
    }
  }
}

// A mask that varies in one direction cuts the box into strips, which are either loaded or filled.
static void load_strips(const Simd *simd, const TileTransfer *whole, TileBox box, const TileBounds *bounds) {
  TileOperand mask = *bounds->mask;
  CpuTile tile = {whole->tile, whole->pitch, whole->extent.rows, whole->extent.columns};
  int *first = mask.wide ? &box.first_column : &box.first_row, *end = mask.wide ? &box.end_column : &box.end_row;
  for (int last = *end; *first < last; *first = *end) {
    bool is_set = mask_at(mask, *first, *first);
    for (*end = *first + 1; *end < last && mask_at(mask, *end, *end) == is_set;) ++*end;
    TileTransfer strip = part_of(whole, box);
    if (is_set)
      move_tile(simd, &strip);
    else
      fill_box(simd, tile, box, bounds->fill, (int)whole->size);
  }
}

static bool can_read_all(const TileTransfer *move, int64_t readable) {
  const Index *index = &move->index;
  int64_t last_row = index->base + index->row_stride * (move->extent.rows - 1);
  return index_is_linear(index) && index->column_stride == 1 && MIN(index->base, last_row) >= 0 &&
         MAX(index->base, last_row) + move->extent.columns <= readable;
}

unsigned access_load_varies(const TileAccess *access, const TileBounds *bounds) {
  TileBox box = bounds->inside;
  return index_varies(access->index) | (bounds->mask ? value_varies(*bounds->mask) : 0) |
         (box.end_row - box.first_row < access->extent.rows ? VARIES_DOWN : 0) |
         (box.end_column - box.first_column < access->extent.columns ? VARIES_ACROSS : 0);
}

static bool is_uniform(const TileOperand *mask, bool value) {
  return !mask ? value : !value_varies(*mask) && mask_at(*mask, 0, 0) == value;
}

TileOperand access_load(const TileAccess *access, const TileBounds *bounds, CpuTile tile) {
  TileBox box = bounds->inside;
  if (box_is_empty(box) || is_uniform(bounds->mask, false)) return (TileOperand){bounds->fill, 0, false};
  const Index *index = access->index;
  int size = dtype_size(access->type);
  box.end_row = MIN(box.end_row, tile.rows), box.end_column = MIN(box.end_column, tile.columns);
  bool is_whole = box.end_row - box.first_row == tile.rows && box.end_column - box.first_column == tile.columns;
  bool is_unmasked = is_uniform(bounds->mask, true);
  if (is_whole && is_unmasked && index_is_adjacent(index)) return access_in_place(access, size);
  TileTransfer whole = {
      access->buffer,        tile.data, tile.pitch, size, true, false, {tile.rows, tile.columns}, *index,
      access->extent.columns};
  TileTransfer part = part_of(&whole, box);
  TileOperand mask = is_unmasked ? (TileOperand){0} : *bounds->mask;
  if (mask.wide) mask.data += box.first_row * mask.pitch + (ptrdiff_t)box.first_column * 4;
  if (is_unmasked) {
    move_tile(access->simd, &part);
  } else if (mask.wide && size == 4 && can_read_all(&part, bounds->readable)) {
    TileOperand all = {part.buffer + part.index.base * size, (ptrdiff_t)part.index.row_stride * size, true};
    access->simd->floats[MAP_SELECT](&(CpuTile){part.tile, part.pitch, part.extent.rows, part.extent.columns},
                                     (TileOperand[]){mask, all, {.data = bounds->fill}});
  } else if (value_varies(mask) != VARIES_BOTH) {
    load_strips(access->simd, &whole, box, bounds);
  } else {
    gather_masked(&part, mask, bounds->fill);
  }
  TileBox borders[] = {{0, box.first_row, 0, tile.columns},
                       {box.end_row, tile.rows, 0, tile.columns},
                       {box.first_row, box.end_row, 0, box.first_column},
                       {box.first_row, box.end_row, box.end_column, tile.columns}};
  for (int i = 0; !is_whole && i < COUNT_OF(borders); i++) fill_box(access->simd, tile, borders[i], bounds->fill, size);
  return value_of_tile(tile);
}

static TileTransfer store_move(const TileAccess *access, TileOperand value, Extent extent) {
  return (TileTransfer){
      access->buffer, (char *)value.data, value.pitch,           dtype_size(access->type), value.wide, true,
      extent,         *access->index,     access->extent.columns};
}

void access_store(const TileAccess *access, TileOperand value) {
  TileTransfer move = store_move(access, value, extent_where(access->extent, index_varies(access->index)));
  move_tile(access->simd, &move);
}

// `flip` has the sign bit of a signed integer, which then orders as an unsigned one.
ALWAYS_INLINE uint64_t combined_integers(MapOp op, uint64_t a, uint64_t b, uint64_t flip) {
  if (op == MAP_ADD || op == MAP_MUL) return op == MAP_ADD ? a + b : a * b;
  flip = op == MAP_MAX ? flip : ~flip;
  return MAX(a ^ flip, b ^ flip) ^ flip;
}

// A sum or a product of floats is exact enough in float64 to be rounded once more.
ALWAYS_INLINE double combined_reals(MapOp op, double a, double b) {
  if (op == MAP_ADD || op == MAP_MUL) return op == MAP_ADD ? a + b : a * b;
  if (a != a) return a; // NOLINT(misc-redundant-expression)
  double sign = op == MAP_MAX ? 1 : -1;
  return MAX(a * sign, b * sign) * sign;
}

ALWAYS_INLINE void combine_element(char *target, const char *update, MapOp op, size_t size, bool is_float,
                                   uint64_t flip) {
  Scalar a = {0}, b = {0};
  memcpy(&a, target, size), memcpy(&b, update, size);
  if (is_float && size == 4) {
    *(LooseFloat *)target = (float)combined_reals(op, *(LooseFloat *)target, *(const LooseFloat *)update);
    return;
  }
  if (is_float)
    a.real = combined_reals(op, a.real, b.real);
  else
    a.integer = (int64_t)combined_integers(op, (uint64_t)a.integer, (uint64_t)b.integer, flip);
  memcpy(target, &a, size);
}

// With `size` 0 it takes any type, slowly.
ALWAYS_INLINE void combine_elements_of(const TileAccess *access, TileOperand value, MapOp op, size_t size,
                                       bool is_float) {
  DType type = access->type;
  const int64_t *positions = (const int64_t *)access->spare;
  ptrdiff_t step = value.wide ? dtype_size(type) : 0;
  uint64_t flip = size && dtype_is_signed(type) ? UINT64_C(1) << (8 * size - 1) : 0;
  char *buffer = access->buffer;
  Extent extent = access->extent;
  for (int row = 0; row < extent.rows; row++, value.data += value.pitch) {
    for (int column = 0; column < extent.columns; column++, positions++) {
      const char *update = value.data + column * step;
      if (size) {
        combine_element(buffer + *positions * (ptrdiff_t)size, update, op, size, is_float, flip);
      } else {
        Scalar pair[] = {scalar_load(type, buffer, *positions), scalar_load(type, update, 0)};
        scalar_store(type, buffer, *positions, map_op_apply(op, type, type, pair));
      }
    }
  }
}

static void combine_elements(const TileAccess *access, TileOperand value, MapOp op) {
  DType type = access->type;
  index_spell_out(access->index, access->extent, (int64_t *)access->spare);
  if (type == DT_F32)
    combine_elements_of(access, value, op, 4, true);
  else if (type == DT_F64)
    combine_elements_of(access, value, op, 8, true);
  else if (dtype_size(type) == 8)
    combine_elements_of(access, value, op, 8, false);
  else if (dtype_size(type) == 4)
    combine_elements_of(access, value, op, 4, false);
  else if (dtype_is_byte(type))
    combine_elements_of(access, value, op, 1, false);
  else
    combine_elements_of(access, value, op, 0, false);
}

void access_scatter(const TileAccess *access, TileOperand value, MapOp combine) {
  TileTransfer move = store_move(access, value, access->extent);
  bool has_rows = has_adjacent_columns(access->index) && access->extent.columns >= SHORTEST_RUN;
  if (combine == MAP_NONE) {
    if (has_rows && value.wide)
      move_rows(&move);
    else
      scatter_elements(&move);
    return;
  }
  Operation operation = operation_choose(access->simd, combine, access->type, access->type);
  if (held_type(access->type) != access->type) operation.kernel = byte_kernel(access->simd, combine, access->type);
  if (!has_rows || access->extent.columns < SHORTEST_COMBINED_ROW || !operation.kernel || access->type == DT_BOOL) {
    combine_elements(access, value, combine);
    return;
  }
  CpuTile target = {.rows = 1, .columns = access->extent.columns};
  TileOperand operands[] = {{.wide = true}, value};
  for (int row = 0; row < access->extent.rows; row++, operands[1].data += value.pitch) {
    operands[0].data = target.data = access->buffer + index_row_start(access->index, row) * move.size;
    operation_apply(&operation, &target, operands);
  }
}
