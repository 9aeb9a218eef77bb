// Sums, quotients and range tests of indices over a tile.
#include "device/cpu/index.h"

#include <string.h>

static int64_t floor_divide(int64_t a, int64_t b) {
  if (b <= 0) return 0;
  if ((b & (b - 1)) == 0) return a >> __builtin_ctzll((uint64_t)b);
  return a / b - (a % b < 0);
}

static int64_t combine(Opcode code, int64_t a, int64_t b) {
  switch (code) {
  case OP_PRODUCT: return (int64_t)((uint64_t)a * (uint64_t)b);
  case OP_QUOTIENT: return floor_divide(a, b);
  case OP_MINIMUM: return MIN(a, b);
  default: return MAX(a, b);
  }
}

// Gives `index` a table, inside its register, that varies in the given directions.
static int64_t *add_table(Index *index, unsigned varies, Extent extent, char *result_register) {
  int64_t *start = (int64_t *)result_register;
  if (varies == VARIES_ACROSS) return index->by_column = start;
  if (varies == VARIES_DOWN) return index->by_row = start + extent.columns;
  if (varies == VARIES_BOTH) return index->by_element = start + extent.columns + extent.rows;
  return &index->base;
}

// `base` may be NULL, for zeros.
static void add_multiple(int64_t *sum, const int64_t *base, const int64_t *term, int64_t factor, int count) {
  if (base)
    UNROLL_FOUR for (int i = 0; i < count; i++) sum[i] = base[i] + factor * term[i];
  else if (factor == 1)
    memcpy(sum, term, (size_t)count * sizeof *sum);
  else
    UNROLL_FOUR for (int i = 0; i < count; i++) sum[i] = factor * term[i];
}

static void spell_line(int64_t *elements, int64_t start, int64_t stride, const int64_t *shifts, int count) {
  if (shifts)
    UNROLL_FOUR for (int i = 0; i < count; i++, start += stride) elements[i] = start + shifts[i];
  else
    UNROLL_FOUR for (int i = 0; i < count; i++, start += stride) elements[i] = start;
}

void index_spell_out(const Index *index, Extent extent, int64_t *elements) {
  Index from = *index;
  if (extent.columns == 1 && !from.by_column && !from.by_element) {
    spell_line(elements, from.base, from.row_stride, from.by_row, extent.rows);
    return;
  }
  for (int row = 0; row < extent.rows; row++, elements += extent.columns) {
    int64_t start = index_row_start(&from, row);
    spell_line(elements, start, from.column_stride, from.by_column, extent.columns);
    if (from.by_element)
      add_multiple(elements, elements, from.by_element + (ptrdiff_t)row * extent.columns, 1, extent.columns);
  }
}

void index_spell_out_low(const Index *index, Extent extent, uint32_t *elements) {
  enum { BLOCK = 16 }; // a fixed length, which compilers vectorise
  uint32_t steps[BLOCK], stride = (uint32_t)index->column_stride;
  for (uint32_t i = 0; i < BLOCK; i++) steps[i] = i * stride;
  for (int row = 0; row < extent.rows; row++) {
    // The register has room for what the last block writes too much.
    uint32_t start = (uint32_t)index_row_start(index, row), *to = elements + (ptrdiff_t)row * extent.columns;
    for (int left = extent.columns; left > 0; left -= BLOCK, to += BLOCK, start += BLOCK * stride)
      _Pragma("GCC unroll 16") for (int i = 0; i < BLOCK; i++) to[i] = start + steps[i];
  }
}

void index_add(Index *sum, const Index *term, int64_t factor, Extent extent, char *result_register) {
  sum->base += factor * term->base;
  sum->column_stride += factor * term->column_stride;
  sum->row_stride += factor * term->row_stride;
  if (index_is_linear(term)) return;
  const int64_t *tables[] = {NULL, term->by_column, term->by_row, term->by_element};
  const int64_t *present[] = {NULL, sum->by_column, sum->by_row, sum->by_element};
  for (unsigned varies = VARIES_ACROSS; varies <= VARIES_BOTH; varies++) {
    if (!tables[varies]) continue;
    Extent part = extent_where(extent, varies);
    int64_t *total = add_table(sum, varies, extent, result_register);
    add_multiple(total, present[varies], tables[varies], factor, part.rows * part.columns);
  }
}

typedef struct IndexRange {
  int64_t low, high;
} IndexRange;

static IndexRange linear_range(int64_t base, int64_t column_stride, int64_t row_stride, Extent extent) {
  int64_t width = column_stride * (extent.columns - 1), height = row_stride * (extent.rows - 1);
  return (IndexRange){base + MIN(width, 0) + MIN(height, 0), base + MAX(width, 0) + MAX(height, 0)};
}

// Steps that are multiples of the divisor pass through it. What remains must stay within one period.
static bool divide_linear(const Index *a, int64_t divisor, Extent extent, Index *result) {
  if (divisor <= 0) return false;
  int64_t column_stride = a->column_stride / divisor, row_stride = a->row_stride / divisor;
  IndexRange rest =
      linear_range(a->base, a->column_stride - column_stride * divisor, a->row_stride - row_stride * divisor, extent);
  *result = (Index){.base = floor_divide(rest.low, divisor), .column_stride = column_stride, .row_stride = row_stride};
  return rest.high - result->base * divisor < divisor;
}

static bool combine_linear(Opcode code, const Index *a, const Index *b, Extent extent, Index *result) {
  if (!index_is_linear(a) || !index_is_linear(b) || code == OP_PRODUCT) return false;
  if (code == OP_QUOTIENT) return !index_varies(b) && divide_linear(a, b->base, extent, result);
  IndexRange lead =
      linear_range(a->base - b->base, a->column_stride - b->column_stride, a->row_stride - b->row_stride, extent);
  *result = (lead.high <= 0) == (code == OP_MINIMUM) ? *a : *b;
  return lead.high <= 0 || lead.low >= 0;
}

// Neighbours mostly have the same quotient, so few of them need a division.
static void divide_all(int64_t *elements, int count, int64_t divisor) {
  int64_t quotient = 0, low = 0;
  for (int i = 0; i < count; i++) {
    if ((uint64_t)elements[i] - (uint64_t)low >= (uint64_t)divisor) {
      quotient = floor_divide(elements[i], divisor);
      low = quotient * divisor;
    }
    elements[i] = quotient;
  }
}

Index index_combine(Opcode code, const Index *a, const Index *b, Extent extent, char *result_register, char *spare) {
  unsigned varies_a = index_varies(a), varies_b = index_varies(b);
  Index result = {0}, linear;
  if (code == OP_PRODUCT && (!varies_a || !varies_b)) {
    index_add(&result, varies_a ? a : b, varies_a ? b->base : a->base, extent, result_register);
    return result;
  }
  if (combine_linear(code, a, b, extent, &linear)) return linear;
  Extent part = extent_where(extent, varies_a | varies_b);
  int64_t *elements = add_table(&result, varies_a | varies_b, extent, result_register), *others = (int64_t *)spare;
  index_spell_out(a, part, elements);
  if (code == OP_QUOTIENT && !varies_b && b->base > 0) {
    divide_all(elements, part.rows * part.columns, b->base);
    return result;
  }
  index_spell_out(b, extent_where(part, varies_b ? VARIES_BOTH : 0), others);
  for (int i = 0; i < part.rows * part.columns; i++) elements[i] = combine(code, elements[i], others[varies_b ? i : 0]);
  return result;
}

TileOperand index_in_range(const Index *index, const Index *limit, Extent extent, char *result_register, char *spare) {
  int32_t *inside = (int32_t *)result_register;
  if (index_is_linear(index) && !index_varies(limit)) {
    IndexRange range = linear_range(index->base, index->column_stride, index->row_stride, extent);
    *inside = range.low >= 0 && range.high < limit->base;
    if (*inside || range.high < 0 || range.low >= limit->base) return (TileOperand){result_register, 0, false};
    Extent part = extent_where(extent, index_varies(index));
    // A single column is filled as a row is.
    Index line = {.base = index->base, .column_stride = part.columns > 1 ? index->column_stride : index->row_stride};
    int length = part.columns > 1 ? part.columns : part.rows;
    memset(inside, 0, (size_t)part.rows * (size_t)part.columns * sizeof *inside);
    for (int32_t *end = inside + (ptrdiff_t)part.rows * part.columns; inside < end; inside += length) {
      TileBox box = {0, 1, 0, length};
      index_clip(&line, limit->base, &box);
      int i = box.first_column;
      for (; i + 8 <= box.end_column; i += 8)
        memcpy(inside + i, (int32_t[]){1, 1, 1, 1, 1, 1, 1, 1}, 8 * sizeof *inside);
      for (; i < box.end_column; i++) inside[i] = 1;
      line.base += index->row_stride;
    }
    return value_of_tile(dense_tile(result_register, part, 4));
  }
  Extent part = extent_where(extent, index_varies(index) | index_varies(limit));
  int count = part.rows * part.columns, found = 0;
  int64_t *elements = (int64_t *)spare, *limits = elements + count;
  index_spell_out(index, part, elements);
  index_spell_out(limit, part, limits);
  for (int i = 0; i < count; i++) {
    inside[i] = elements[i] >= 0 && elements[i] < limits[i];
    found += inside[i];
  }
  return value_of_tile(dense_tile(result_register, extent_where(part, found % count ? VARIES_BOTH : 0), 4));
}

void index_clip(const Index *index, int64_t limit, TileBox *box) {
  int64_t stride = index->column_stride + index->row_stride, base = index->base;
  int *first = index->row_stride ? &box->first_row : &box->first_column;
  int *end = index->row_stride ? &box->end_row : &box->end_column;
  if (stride < 0) stride = -stride, base = limit - 1 - base;
  if (!stride && (base < 0 || base >= limit)) *end = 0;
  if (!stride) return;
  if (base < 0) *first = (int)MIN(MAX(*first, -floor_divide(base, stride)), *end);
  if (base + stride * (*end - 1) >= limit) *end = (int)MAX(floor_divide(limit - 1 - base, stride) + 1, 0);
}

ALWAYS_INLINE int64_t position_at(const char *positions, ptrdiff_t column, int size) {
  int64_t position;
  if (size == 4) return ((const LooseWord *)positions)[column];
  memcpy(&position, positions + column * 8, 8);
  return position;
}

// The usual case, in which all positions count from the start and lie in range.
ALWAYS_INLINE bool copy_plain_positions(int64_t *elements, const char *positions, int count, int size, int64_t limit) {
  uint64_t signs = 0;
  UNROLL_FOUR for (int i = 0; i < count; i++) {
    elements[i] = position_at(positions, i, size);
    signs |= (uint64_t)elements[i] | ((uint64_t)limit - 1 - (uint64_t)elements[i]);
  }
  return !(signs >> 63);
}

// Positions at even distances, as a resize by a whole factor has them, need no table.
static void drop_even_table(int64_t **table, int count, int64_t *base, int64_t *stride) {
  const int64_t *positions = *table;
  if (!positions || count < 2 || positions[1] <= positions[0]) return;
  for (int i = 2; i < count; i++)
    if (positions[i] - positions[i - 1] != positions[1] - positions[0]) return;
  *base = positions[0];
  *stride = positions[1] - positions[0];
  *table = NULL;
}

Index index_from_data(const Simd *simd, TileOperand positions, int size, const Index *limit, const TileOperand *mask,
                      Extent extent, char *result_register, bool *bad) {
  unsigned varies = value_varies(positions) | (mask ? value_varies(*mask) : 0);
  Extent part = extent_where(extent, varies);
  Index result = {0};
  int64_t *elements = add_table(&result, varies, extent, result_register);
  if (!mask && part.columns == 1 && positions.pitch == size) part = (Extent){1, part.rows}, positions.wide = true;
  for (int row = 0; row < part.rows; row++, elements += part.columns) {
    const char *line = positions.data + row * positions.pitch;
    if (positions.wide &&
        (size == 4                     ? copy_plain_positions(elements, line, part.columns, 4, limit->base)
         : part.columns >= simd->lanes ? simd->copy_positions(elements, line, part.columns, limit->base)
                                       : copy_plain_positions(elements, line, part.columns, 8, limit->base)))
      continue;
    for (int column = 0; column < part.columns; column++) {
      int64_t position = position_at(line, positions.wide ? column : 0, size);
      if (position < 0) position += limit->base;
      bool inside = position >= 0 && position < limit->base;
      if (!inside && (!mask || mask_at(*mask, row, column))) *bad = true;
      elements[column] = inside ? position : 0;
    }
  }
  drop_even_table(&result.by_row, extent.rows, &result.base, &result.row_stride);
  drop_even_table(&result.by_column, extent.columns, &result.base, &result.column_stride);
  return result;
}

static int64_t atom_at_point(const CpuRun *run, const Body *body, const int64_t *point, const DimAtom *atom) {
  if (atom->kind == ATOM_SIZE) return run->sizes[atom->slot];
  if (atom->kind == ATOM_INDEX) {
    for (int axis = 0; axis < body->axis_count; axis++)
      if (dim_as_atom(body->axes[axis].variable) == atom) return point[axis];
    return 0;
  }
  Opcode code = opcode_of_atom(atom);
  return combine(code, index_at_point(run, body, point, atom->a), index_at_point(run, body, point, atom->b));
}

int64_t index_at_point(const CpuRun *run, const Body *body, const int64_t *point, Dim dim) {
  int64_t total = dim.constant;
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    DimTerm term = dim.sum->terms[i];
    for (int j = 0; j < term.product->count; j++)
      term.factor *= atom_at_point(run, body, point, term.product->atoms[j]);
    total += term.factor;
  }
  return total;
}
