// Chooses among runs, fills and transpositions for a strided copy.
#include "device/cpu/strided.h"

#include <stdlib.h>
#include <string.h>

enum { NARROWEST_TRANSPOSE = 5, FILLED_AT_ONCE = 32, LONGEST_VECTOR_RUN = 4096, BLOCK_SIDE = 64, SHORT_LINE = 8 };

// A width that is no power of two takes two pieces, which overlap. With `piece` 0 it takes a call.
ALWAYS_INLINE void copy_line_by(const StridedCopy *copy, const int64_t *shifts, ptrdiff_t unit, size_t piece,
                                bool is_exact) {
  char *to = copy->to;
  const char *from = copy->from;
  CopyAxis axis = copy->inner;
  size_t width = (size_t)copy->width;
  UNROLL_FOUR for (ptrdiff_t i = 0; i < axis.count; i++, to += axis.to_step, from += axis.from_step) {
    const char *source = shifts ? from + shifts[i] * unit : from;
    piece ? memcpy(to, source, piece) : memmove(to, source, width);
    if (!is_exact) memcpy(to + width - piece, source + width - piece, piece);
  }
}

ALWAYS_INLINE void copy_line_of(const StridedCopy *copy, const int64_t *shifts, ptrdiff_t unit) {
  ptrdiff_t width = copy->width;
  if (width == 4)
    copy_line_by(copy, shifts, unit, 4, true);
  else if (width == 1)
    copy_line_by(copy, shifts, unit, 1, true);
  else if (width == 2)
    copy_line_by(copy, shifts, unit, 2, true);
  else if (width == 8)
    copy_line_by(copy, shifts, unit, 8, true);
  else if (width > SHORT_RUN_BYTES)
    copy_line_by(copy, shifts, unit, 0, true);
  else if (width > 32)
    copy_line_by(copy, shifts, unit, 32, false);
  else if (width > 16)
    copy_line_by(copy, shifts, unit, 16, false);
  else if (width > 8)
    copy_line_by(copy, shifts, unit, 8, false);
  else if (width > 4)
    copy_line_by(copy, shifts, unit, 4, false);
  else
    copy_line_by(copy, shifts, unit, 2, false);
}

void copy_shifted(const StridedCopy *copy, const int64_t *shifts, ptrdiff_t unit) {
  if (shifts)
    copy_line_of(copy, shifts, unit);
  else
    copy_line_of(copy, NULL, 0);
}

static void swap_axes(StridedCopy *copy) {
  CopyAxis outer = copy->outer;
  copy->outer = copy->inner;
  copy->inner = outer;
}

static void copy_lines(const Simd *simd, StridedCopy copy) {
  bool takes_vectors = copy.width > SHORT_RUN_BYTES && copy.width <= LONGEST_VECTOR_RUN && copy.width % 4 == 0;
  for (ptrdiff_t i = 0; i < copy.outer.count; i++, copy.to += copy.outer.to_step, copy.from += copy.outer.from_step) {
    if (takes_vectors)
      simd->copy(&(CpuTile){copy.to, copy.inner.to_step, (int)copy.inner.count, (int)(copy.width / 4)},
                 &(TileOperand){copy.from, copy.inner.from_step, true});
    else
      copy_shifted(&copy, NULL, 0);
  }
}

// Stores one value over each line. The last piece of a line overlaps the one before it.
static void fill_lines(const Simd *simd, StridedCopy copy) {
  bool is_one_byte = copy.outer.count == 1 && !memcmp(copy.from, copy.from + 1, (size_t)copy.width - 1);
  if (is_one_byte &&
      copy.inner.count * copy.width > LONGEST_VECTOR_RUN) { // the processor then need not read the memory
    memset(copy.to, *copy.from, (size_t)(copy.inner.count * copy.width));
    return;
  }
  if (copy.width == 4) {
    simd->copy(&(CpuTile){copy.to, copy.outer.to_step, (int)copy.outer.count, (int)copy.inner.count},
               &(TileOperand){copy.from, copy.outer.from_step, false});
    return;
  }
  ptrdiff_t last = copy.inner.count * copy.width - FILLED_AT_ONCE;
  for (ptrdiff_t i = 0; i < copy.outer.count; i++, copy.to += copy.outer.to_step, copy.from += copy.outer.from_step) {
    uint64_t word = 0;
    uint16_t half;
    if (copy.width == 8) memcpy(&word, copy.from, sizeof word);
    if (copy.width == 2) memcpy(&half, copy.from, sizeof half), word = half * (UINT64_MAX / UINT16_MAX);
    if (copy.width == 1) word = (uint8_t)*copy.from * (UINT64_MAX / UINT8_MAX);
    typedef uint64_t Piece __attribute__((vector_size(FILLED_AT_ONCE / 2), aligned(1), may_alias));
    for (ptrdiff_t at = 0; at < last + FILLED_AT_ONCE; at += FILLED_AT_ONCE) {
      Piece *pieces = (Piece *)(copy.to + MIN(at, last));
      pieces[0] = pieces[1] = (Piece){word, word};
    }
  }
}

static void prefetch_lines(uintptr_t first, ptrdiff_t step, ptrdiff_t count, ptrdiff_t bytes) {
  for (; count > 0; count--, first += (uintptr_t)step)
    for (uintptr_t at = first & ~(uintptr_t)63; at < first + (uintptr_t)bytes; at += 64)
      __builtin_prefetch((const void *)at, 0, 2); // NOLINT(performance-no-int-to-ptr)
}

// Where the two sides run along different axes, blocks keep the lines of both in the cache.
static void copy_by_blocks(const Simd *simd, const StridedCopy *copy, bool transposes) {
  CopyAxis outer = copy->outer, inner = copy->inner;
  ptrdiff_t width = MAX(BLOCK_SIDE, BLOCK_SIDE * BLOCK_SIDE / 2 / outer.count / BLOCK_SIDE * BLOCK_SIDE);
  ptrdiff_t height = MAX(BLOCK_SIDE, BLOCK_SIDE * BLOCK_SIDE / 2 / inner.count / BLOCK_SIDE * BLOCK_SIDE);
  StridedCopy block = *copy;
  // The last block takes in a thin rest.
  for (ptrdiff_t row = 0, rows; row < outer.count; row += rows) {
    rows = outer.count - row < height + simd->lanes ? outer.count - row : height;
    for (ptrdiff_t column = 0, columns; column < inner.count; column += columns) {
      columns = inner.count - column < width + simd->lanes ? inner.count - column : width;
      block.to = copy->to + row * outer.to_step + column * inner.to_step;
      block.from = copy->from + row * outer.from_step + column * inner.from_step;
      if (transposes && copy->prefetches) {
        CopyAxis next = copy->next;
        if (row + rows < outer.count)
          next = (CopyAxis){1, rows * outer.to_step - column * inner.to_step,
                            rows * outer.from_step - column * inner.from_step};
        if (column + columns < inner.count) next = (CopyAxis){1, columns * inner.to_step, columns * inner.from_step};
        prefetch_lines((uintptr_t)block.to + (uintptr_t)next.to_step, outer.to_step, rows, columns * copy->width);
        prefetch_lines((uintptr_t)block.from + (uintptr_t)next.from_step, inner.from_step, columns, rows * copy->width);
      }
      if (transposes) {
        simd->transpose(&(CpuTile){block.to, outer.to_step, (int)rows, (int)columns}, block.from, inner.from_step,
                        (int)copy->width);
        continue;
      }
      block.outer = outer, block.inner = inner;
      block.outer.count = rows, block.inner.count = columns;
      if (columns < MIN(rows, outer.from_step == copy->width ? BLOCK_SIDE / 2 : SHORT_LINE)) swap_axes(&block);
      copy_lines(simd, block);
    }
  }
}

// For elements that a lane holds, which are adjacent in the result. False if no vector kernel fits.
static bool copy_by_lanes(const Simd *simd, const StridedCopy *copy) {
  CopyAxis outer = copy->outer, inner = copy->inner;
  int width = (int)copy->width,
      step = inner.from_step > (ptrdiff_t)MOST_PLANES * width ? 0 : (int)inner.from_step / width;
  bool transposes = outer.from_step == width;
  if (transposes && inner.count <= MOST_PLANES && outer.to_step == inner.count * width && outer.count >= simd->lanes)
    simd->interleave_planes(copy->to,
                            &(CpuTile){(char *)copy->from, inner.from_step, (int)inner.count, (int)outer.count}, width);
  else if (step >= 2 && inner.from_step % width == 0 && inner.count >= simd->lanes)
    simd->take_stepped(&(CpuTile){copy->to, outer.to_step, (int)outer.count, (int)inner.count}, copy->from,
                       outer.from_step, step, width);
  else if (transposes && MIN(outer.count, inner.count) >= narrowest_transpose(simd, width))
    copy_by_blocks(simd, copy, true);
  else
    return false;
  return true;
}

int narrowest_transpose(const Simd *simd, int size) {
  return size == 4 || simd->masks_bytes ? MIN(NARROWEST_TRANSPOSE, simd->lanes) : simd->lanes;
}

void copy_strided(const Simd *simd, const StridedCopy *given) {
  StridedCopy copy = *given;
  if (copy.inner.count == 1 || (copy.outer.count > 1 && llabs(copy.outer.to_step) < llabs(copy.inner.to_step)))
    swap_axes(&copy);
  if (copy.outer.to_step == copy.inner.count * copy.inner.to_step &&
      copy.outer.from_step == copy.inner.count * copy.inner.from_step)
    copy.inner.count *= copy.outer.count, copy.outer.count = 1;
  if (copy.inner.to_step == copy.width && copy.inner.from_step == copy.width) {
    copy.width *= copy.inner.count;
    copy.inner = copy.outer, copy.outer.count = 1;
  }
  bool is_word = copy.width <= 8 && !(copy.width & (copy.width - 1)), is_dense = copy.inner.to_step == copy.width;
  if (is_word && is_dense && !copy.inner.from_step && copy.inner.count * copy.width >= FILLED_AT_ONCE) {
    fill_lines(simd, copy);
    return;
  }
  if (is_word && is_dense && copy.width <= 4 && copy.inner.count > 1 && copy_by_lanes(simd, &copy)) return;
  bool crosses = llabs(copy.outer.from_step) < llabs(copy.inner.from_step) || copy.inner.count < SHORT_LINE;
  if (copy.outer.count > 1 && copy.width <= SHORT_RUN_BYTES && crosses)
    copy_by_blocks(simd, &copy, false);
  else
    copy_lines(simd, copy);
}
