// Interprets the instructions of a tile program.
#include "device/cpu/evaluator.h"

#include <math.h>
#include <string.h>

#include "device/cpu/access.h"
#include "device/cpu/strided.h"

size_t evaluator_scratch_bytes(const TileProgram *program) {
  int64_t slot_bytes = round_up(program->instructions.count * (int64_t)sizeof(InstructionResult), 64);
  return (size_t)program->register_count * REGISTER_BYTES + (size_t)slot_bytes;
}

TileEvaluator evaluator_start(const TileProgram *program, const CpuRun *run, void *scratch) {
  InstructionResult *slots = (InstructionResult *)((char *)scratch + (size_t)program->register_count * REGISTER_BYTES);
  return (TileEvaluator){
      .program = program, .run = run, .registers = scratch, .slots = slots, .starts_rows = true, .storing = true};
}

static const Index *index_operand(const TileEvaluator *evaluator, const Instruction *instruction, int place) {
  return &evaluator->slots[instruction->operands[place]].index;
}

// NULL for an optional operand that is absent.
static const TileOperand *value_operand(const TileEvaluator *evaluator, const Instruction *instruction, int place) {
  return place < instruction->operand_count ? &evaluator->slots[instruction->operands[place]].value : NULL;
}

static int operand_size(const TileEvaluator *evaluator, const Instruction *instruction, int place) {
  return evaluator->program->instructions.items[instruction->operands[place]].size;
}

static void set_linear(Index *index, int64_t base, int64_t column_stride, int64_t row_stride) {
  index->base = base;
  index->column_stride = column_stride;
  index->row_stride = row_stride;
  index->by_column = index->by_row = index->by_element = NULL;
}

static void sum(const TileEvaluator *evaluator, const Instruction *instruction, Index *total, char *result_register) {
  int64_t base = instruction->sum.constant, column_stride = 0, row_stride = 0;
  for (int i = 0; !instruction->is_tabled && i < instruction->operand_count; i++) {
    const Index *term = index_operand(evaluator, instruction, i);
    base += instruction->sum.factors[i] * term->base;
    column_stride += instruction->sum.factors[i] * term->column_stride;
    row_stride += instruction->sum.factors[i] * term->row_stride;
  }
  set_linear(total, base, column_stride, row_stride);
  for (int i = 0; instruction->is_tabled && i < instruction->operand_count; i++)
    index_add(total, index_operand(evaluator, instruction, i), instruction->sum.factors[i], evaluator->extent,
              result_register);
}

static Index bind(const TileEvaluator *evaluator, const Instruction *instruction, char *result_register) {
  bool bad = false;
  Index index = index_from_data(evaluator->run->simd, evaluator->slots[instruction->operands[0]].value,
                                operand_size(evaluator, instruction, 0), index_operand(evaluator, instruction, 1),
                                value_operand(evaluator, instruction, 2), evaluator->extent, result_register, &bad);
  if (bad) atomic_store(evaluator->run->bad_index, true);
  return index;
}

static TileOperand index_as_value(const Index *index, Extent extent, int size, char *result_register) {
  extent = extent_where(extent, index_varies(index));
  if (size == 4)
    index_spell_out_low(index, extent, (uint32_t *)result_register);
  else
    index_spell_out(index, extent, (int64_t *)result_register);
  return value_of_tile(dense_tile(result_register, extent, size));
}

static TileAccess access_of(const TileEvaluator *evaluator, const Instruction *instruction) {
  const Buffer *buffer = instruction->memory.buffer;
  return (TileAccess){evaluator->run->simd, evaluator->run->buffers[buffer->id],
                      buffer->type,         index_operand(evaluator, instruction, 0),
                      evaluator->extent,    evaluator->registers};
}

static void store(const TileEvaluator *evaluator, const Instruction *instruction) {
  TileAccess access = access_of(evaluator, instruction);
  const TileOperand *value = value_operand(evaluator, instruction, 1);
  if (!evaluator->program->ordered) {
    if (!access_holds(&access, value, instruction->size)) access_store(&access, *value);
  } else if (!atomic_load(evaluator->run->bad_index)) { // the target may be the caller's cache
    access_scatter(&access, *value, instruction->memory.combine);
  }
}

// The memory that a result is about to be stored to, if its layout allows that; otherwise the register.
ALWAYS_INLINE CpuTile destination(const TileEvaluator *evaluator, const Instruction *instruction, unsigned varies,
                                  char *result_register) {
  CpuTile tile = dense_tile(result_register, extent_where(evaluator->extent, varies), instruction->size);
  if (!instruction->store || evaluator->storing == instruction->is_parked) return tile;
  const Instruction *store = &evaluator->program->instructions.items[instruction->store];
  const Index *index = index_operand(evaluator, store, 0);
  if (!index_is_linear(index) || index->column_stride != 1 || index_varies(index) != varies) return tile;
  tile.data = evaluator->run->buffers[store->memory.buffer->id] + index->base * store->size;
  if (tile.rows > 1) tile.pitch = (ptrdiff_t)index->row_stride * store->size;
  return tile;
}

static TileBox whole_box(Extent extent) { return (TileBox){0, extent.rows, 0, extent.columns}; }

static void find_inside(const TileEvaluator *evaluator, const Instruction *load, TileBox *box) {
  *box = whole_box(evaluator->extent);
  for (int i = 1; i < 1 + 2 * load->memory.bound_count; i += 2)
    index_clip(index_operand(evaluator, load, i), index_operand(evaluator, load, i + 1)->base, box);
}

ALWAYS_INLINE TileOperand load(const TileEvaluator *evaluator, const Instruction *instruction, char *result_register) {
  TileAccess access = access_of(evaluator, instruction);
  if (instruction->operand_count == 1 && index_is_adjacent(access.index))
    return access_in_place(&access, instruction->size);
  const TileOperand *mask = value_operand(evaluator, instruction, 1 + 2 * instruction->memory.bound_count);
  TileBounds bounds = {.mask = mask, .fill = instruction->memory.fill};
  if (mask) bounds.readable = run_size(evaluator->run, instruction->memory.buffer->count);
  find_inside(evaluator, instruction, &bounds.inside);
  return access_load(&access, &bounds,
                     destination(evaluator, instruction, access_load_varies(&access, &bounds), result_register));
}

static void tap(const TileEvaluator *evaluator, const Instruction *instruction, WindowTap *own) {
  const Index *index = index_operand(evaluator, instruction, 0);
  const TileOperand *weight = value_operand(evaluator, instruction, 1 + 2 * instruction->memory.bound_count);
  own->base = index->base;
  own->row_stride = index->row_stride;
  own->weight = weight ? *(const LooseFloat *)weight->data : 1;
  find_inside(evaluator, instruction, &own->inside);
}

// Whether `at` lies in [first, end). Lowers `limit` to where that changes.
static bool lies_in(int at, int first, int end, int *limit) {
  if (at < end) *limit = MIN(*limit, at < first ? first : end);
  return at >= first && at < end;
}

// The borders of the taps cut the tile into boxes, in each of which the same taps lie inside the image.
static void fold_boxes(const Simd *simd, CpuTile tile, const LooseFloat *buffer, const WindowTap *taps, int count,
                       WindowArgs *args) {
  args->stride = (ptrdiff_t)taps->row_stride;
  for (TileBox box = {0}; box.first_row < tile.rows; box.first_row = box.end_row) {
    box.end_row = tile.rows;
    for (box.first_column = 0; box.first_column < tile.columns; box.first_column = box.end_column) {
      box.end_column = tile.columns;
      args->initial = args->is_sum ? -0.0F : -INFINITY;
      args->count = 0;
      for (const WindowTap *own = taps; own < taps + count; own++) {
        if (lies_in(box.first_row, own->inside.first_row, own->inside.end_row, &box.end_row) &&
            lies_in(box.first_column, own->inside.first_column, own->inside.end_column, &box.end_column)) {
          args->taps[args->count] =
              buffer + (own->base + box.first_row * args->stride + (int64_t)box.first_column * args->step);
          args->weights[args->count++] = own->weight;
        } else if (args->is_sum) {
          args->initial += 0 * own->weight;
        }
      }
      CpuTile part = {tile.data + box.first_row * tile.pitch + (ptrdiff_t)box.first_column * 4, tile.pitch,
                      box.end_row - box.first_row, box.end_column - box.first_column};
      simd->fold_taps(&part, args);
    }
  }
}

// The taps as lines of `width`, which differ only in their place and their rows.
static bool is_grid(const WindowTap *taps, int count, int width) {
  for (int i = 0; i < count; i++) {
    const WindowTap *own = &taps[i], *above = &taps[i % width], *start = own - i % width;
    if (box_is_empty(own->inside) || own->base - start->base != above->base - taps->base ||
        own->weight != above->weight || own->inside.first_column != above->inside.first_column ||
        own->inside.end_column != above->inside.end_column || own->inside.first_row != start->inside.first_row ||
        own->inside.end_row != start->inside.end_row || (width < count && own->weight != 1))
      return false;
  }
  return count % width == 0;
}

// Finds the elements of a line that exist, counted from its first tap. False if a tap's border lies elsewhere.
static bool find_line(const WindowTap *taps, int width, int columns, int step, TileBox *line) {
  for (int pass = 0; pass < 2; pass++) {
    for (const WindowTap *own = taps; own < taps + width; own++) {
      TileBox box = own->inside;
      int shift = (int)(own->base - taps->base), low = shift + box.first_column * step;
      int high = shift + (box.end_column - 1) * step;
      if (pass && ((box.first_column && low - step >= line->first_column) ||
                   (box.end_column < columns && high + step < line->end_column)))
        return false;
      line->first_column = MIN(line->first_column, low), line->end_column = MAX(line->end_column, high + 1);
    }
  }
  return true;
}

// First folds the window's lines into one, which has its padding, and then folds along that. This takes fewer loads,
// and no borders cut the rows into single columns. Returns false if the taps are not of a kind that gains by it.
static bool fold_by_lines(const TileEvaluator *evaluator, CpuTile tile, const LooseFloat *buffer, WindowTap *taps,
                          int count, WindowArgs *args) {
  enum { FEWEST_CLIPPED = 4, COLUMNS_FOR_A_CLIPPED = 16, LONGEST_GAP = 4, LONGEST_LINE = 2 * TILE_ELEMENTS };
  int width = 1, step = args->step;
  while (width < count && taps[width].base > taps[width - 1].base && taps[width].base - taps->base < LONGEST_LINE &&
         taps[width].base - taps[width - 1].base == taps[1].base - taps->base)
    width++;
  int reach = (int)(taps[width - 1].base - taps->base), span = reach + (tile.columns - 1) * step + 1;
  int clipped = taps->inside.first_column + tile.columns - taps[width - 1].inside.end_column;
  bool pays = width == count ? clipped >= FEWEST_CLIPPED && tile.columns <= clipped * COLUMNS_FOR_A_CLIPPED
                             : width > 2 && reach <= LONGEST_GAP * width && reach < tile.columns;
  ptrdiff_t stride = (ptrdiff_t)round_up(span, evaluator->run->simd->lanes);
  TileBox line = {.first_column = span};
  if (!pays || stride > REGISTER_BYTES / 4 / tile.rows || !is_grid(taps, count, width) ||
      !find_line(taps, width, tile.columns, step, &line))
    return false;
  WindowArgs along;
  along.is_sum = args->is_sum, along.step = step, along.stride = stride, along.count = width;
  along.initial = args->is_sum ? -0.0F : -INFINITY;
  for (int i = 0; i < width; i++) {
    along.taps[i] = (const LooseFloat *)evaluator->registers + (taps[i].base - taps->base);
    along.weights[i] = taps[i].weight;
  }
  for (int i = 0; i < count; i += width) {
    line.first_row = taps[i].inside.first_row, line.end_row = taps[i].inside.end_row;
    taps[i / width] = (WindowTap){taps[i].base, taps[i].row_stride, line, 1};
  }
  args->step = 1;
  fold_boxes(evaluator->run->simd, tile_of_floats((float *)evaluator->registers, stride, tile.rows, span), buffer, taps,
             count / width, args);
  evaluator->run->simd->fold_taps(&tile, &along);
  return true;
}

static TileOperand window(const TileEvaluator *evaluator, const Instruction *instruction, char *result_register) {
  const Instruction *first = &evaluator->program->instructions.items[instruction->operands[0]];
  const LooseFloat *buffer = (const LooseFloat *)evaluator->run->buffers[first->memory.buffer->id];
  unsigned varies = instruction->varies & ((evaluator->extent.rows > 1 ? VARIES_DOWN : 0) |
                                           (evaluator->extent.columns > 1 ? VARIES_ACROSS : 0));
  CpuTile tile = destination(evaluator, instruction, varies, result_register);
  WindowArgs args;
  args.is_sum = instruction->map.operation.op == MAP_ADD;
  args.step = first->memory.step;
  WindowTap taps[MAX_WINDOW_TAPS];
  int count = instruction->operand_count;
  CHECK(count > 1);
  for (int i = 0; i < count; i++) taps[i] = evaluator->slots[instruction->operands[i]].tap;
  if (!fold_by_lines(evaluator, tile, buffer, taps, count, &args))
    fold_boxes(evaluator->run->simd, tile, buffer, taps, count, &args);
  return value_of_tile(tile);
}

// Joins short rows in groups, and repeats the operands that all rows share to match. Leaves the rows that are left
// over.
static void apply_to_joined_rows(const TileEvaluator *evaluator, const Instruction *instruction, CpuTile *tile,
                                 TileOperand *operands) {
  int count = tile->columns * instruction->size < 16 ? FEWEST_JOINED_ROWS : 8;
  if (tile->rows < FEWEST_JOINED_ROWS || tile->columns >= 4 * evaluator->run->simd->lanes) return;
  CpuTile joined = {tile->data, tile->pitch * count, tile->rows / count, tile->columns * count};
  TileOperand longer[MAX_MAP_OPERANDS];
  char *repeats = evaluator->registers;
  for (int i = 0; i < instruction->operand_count; i++) {
    set_operand(&longer[i], (TileOperand){operands[i].data, operands[i].pitch * count, operands[i].wide});
    if (value_varies(operands[i]) == VARIES_ACROSS) {
      ptrdiff_t bytes = (ptrdiff_t)tile->columns * operand_size(evaluator, instruction, i);
      copy_shifted(&(StridedCopy){repeats, operands[i].data, bytes, .inner = {count, bytes, 0}}, NULL, 0);
      longer[i].data = repeats;
      repeats += round_up(count * bytes, 64);
    }
    operands[i].data += joined.rows * longer[i].pitch;
  }
  operation_apply(&instruction->map.operation, &joined, longer);
  tile->data += joined.rows * joined.pitch;
  tile->rows %= count;
}

static void map(const TileEvaluator *evaluator, const Instruction *instruction, TileOperand *result,
                char *result_register) {
  TileOperand operands[MAX_MAP_OPERANDS];
  unsigned varies = 0;
  for (int i = 0; i < instruction->operand_count; i++) {
    set_operand(&operands[i], evaluator->slots[instruction->operands[i]].value);
    varies |= value_varies(operands[i]);
  }
  CpuTile tile = destination(evaluator, instruction, varies, result_register);
  set_operand(result, value_of_tile(tile));
  // Rows that follow one another without a gap make one long row.
  bool gapless = tile.rows > 1 && tile.pitch == (ptrdiff_t)tile.columns * instruction->size, has_repeats = false;
  for (int i = 0; gapless && i < instruction->operand_count; i++) {
    ptrdiff_t size = operand_size(evaluator, instruction, i);
    unsigned own = value_varies(operands[i]);
    if (own == VARIES_ACROSS)
      has_repeats = true;
    else
      gapless = !own || (own == varies && operands[i].pitch == tile.columns * size);
  }
  if (gapless && has_repeats) {
    apply_to_joined_rows(evaluator, instruction, &tile, operands);
    if (!tile.rows) return;
  } else if (gapless) {
    tile = (CpuTile){tile.data, 0, 1, tile.rows * tile.columns};
    for (int i = 0; i < instruction->operand_count; i++) operands[i].wide = operands[i].pitch != 0;
  }
  operation_apply(&instruction->map.operation, &tile, operands);
}

static TileOperand parked_map(const TileEvaluator *evaluator, const Instruction *instruction, char *result_register) {
  TileAccess access = access_of(evaluator, &evaluator->program->instructions.items[instruction->store]);
  if (evaluator->storing) {
    CpuTile tile = destination(evaluator, instruction, index_varies(access.index), result_register);
    return access_load(&access, &(TileBounds){.inside = whole_box(access.extent)}, tile);
  }
  TileOperand value;
  map(evaluator, instruction, &value, result_register);
  if (!access_holds(&access, &value, instruction->size)) access_store(&access, value);
  return value;
}

static TileOperand shifted(TileOperand value, int rows, int columns, int size) {
  value.data += rows * value.pitch + (value.wide ? (ptrdiff_t)columns * size : 0);
  return value;
}

// Combines the two halves of a tile until one row or one column is left. That is pairwise summation.
static TileOperand fold(const Instruction *reduce, TileOperand value, Extent extent, bool along_columns, CpuTile work) {
  for (int count = along_columns ? extent.columns : extent.rows; count > 1; count /= 2) {
    int half = count / 2, size = reduce->size;
    TileOperand second = shifted(value, along_columns ? 0 : half, along_columns ? half : 0, size);
    TileOperand odd = shifted(value, along_columns ? 0 : count - 1, along_columns ? count - 1 : 0, size);
    work.rows = along_columns ? extent.rows : half;
    work.columns = along_columns ? half : extent.columns;
    bool gapless = value.wide && value.pitch == work.pitch && work.pitch == (ptrdiff_t)work.columns * size;
    operation_apply(&reduce->map.operation, gapless ? &(CpuTile){work.data, 0, 1, work.rows * work.columns} : &work,
                    (TileOperand[]){value, second});
    value = (TileOperand){work.data, work.pitch, true};
    *(along_columns ? &work.columns : &work.rows) = 1;
    if (count % 2) operation_apply(&reduce->map.operation, &work, (TileOperand[]){value, odd});
  }
  return value;
}

static TileOperand fold_across(const Instruction *reduce, TileOperand value, Extent extent, CpuTile *work) {
  const RowFold *kernel = reduce->map.fold;
  if (!kernel || (!value.wide && kernel->op == MAP_ADD)) return fold(reduce, value, extent, true, *work);
  kernel->kernel(work->data, &(CpuTile){(char *)value.data, value.pitch, extent.rows, value.wide ? extent.columns : 1});
  work->pitch = reduce->size;
  return (TileOperand){work->data, work->pitch, false};
}

// A few long rows are the taps of a window, whose totals stay in registers.
static TileOperand fold_down(const Simd *simd, const Instruction *reduce, TileOperand value, Extent extent,
                             CpuTile work) {
  enum { MOST_ROWS = 48 };
  MapOp op = reduce->map.operation.op;
  if (reduce->map.operation.type != DT_F32 || !value.wide || (op != MAP_ADD && op != MAP_MAX) || extent.rows < 3 ||
      extent.rows > MOST_ROWS || extent.columns < WINDOW_WAYS * simd->lanes)
    return fold(reduce, value, extent, false, work);
  WindowArgs args;
  args.is_sum = op == MAP_ADD, args.initial = args.is_sum ? -0.0F : -INFINITY;
  args.count = extent.rows, args.step = 1, args.stride = 0;
  for (int i = 0; i < extent.rows; i++)
    args.taps[i] = (const LooseFloat *)(value.data + i * value.pitch), args.weights[i] = 1;
  simd->fold_taps(&(CpuTile){work.data, 0, 1, extent.columns}, &args);
  return (TileOperand){work.data, work.pitch, true};
}

// Long float sums are carried from tile to tile in double precision, in the second half of their register.
static void accumulate(const TileEvaluator *evaluator, const Instruction *reduce, CpuTile total, TileOperand part) {
  bool first = evaluator->starts_rows;
  bool is_sum = reduce->map.operation.type == DT_F32 && reduce->map.operation.op == MAP_ADD &&
                evaluator->takes_passes && !has_few_terms(evaluator->program->body);
  if (total.columns == 1 && total.rows > 1 && part.pitch == total.pitch) {
    total = (CpuTile){total.data, total.rows * total.pitch, 1, total.rows};
    part = (TileOperand){part.data, 0, true};
  }
  if (!is_sum && !first) {
    operation_apply(&reduce->map.operation, &total, (TileOperand[]){value_of_tile(total), part});
    return;
  }
  if (!is_sum && part.wide) {
    for (int row = 0; row < total.rows; row++)
      memcpy(total.data + row * total.pitch, part.data + row * part.pitch, (size_t)total.pitch);
    return;
  }
  double *sums = (double *)total.data + TILE_ELEMENTS;
  if (is_sum && first) memset(sums, 0, (size_t)total.rows * (size_t)total.columns * sizeof *sums);
  for (int row = 0, at = 0; row < total.rows; row++) {
    if (is_sum && part.wide) {
      evaluator->run->simd->carry(sums + at, (float *)total.data + at,
                                  (const LooseFloat *)(part.data + row * part.pitch), total.columns);
      at += total.columns;
      continue;
    }
    for (int column = 0; column < total.columns; column++, at++) {
      const char *element = shifted(part, row, column, reduce->size).data;
      if (is_sum) {
        sums[at] += *(const LooseFloat *)element;
        ((float *)total.data)[at] = (float)sums[at];
      } else if (reduce->size == 4) {
        memcpy(total.data + (ptrdiff_t)at * 4, element, 4);
      } else {
        memcpy(total.data + (ptrdiff_t)at * 8, element, 8);
      }
    }
  }
}

static TileOperand reduce(const TileEvaluator *evaluator, const Instruction *instruction, char *result_register) {
  const TileProgram *program = evaluator->program;
  TileOperand part = evaluator->slots[instruction->operands[0]].value;
  Extent extent = evaluator->extent;
  CpuTile work = dense_tile(evaluator->registers, extent, instruction->size);
  if (program->body->row_axes >> program->tiling.x_axis & 1U) {
    part = fold_across(instruction, part, extent, &work);
    extent.columns = 1;
  }
  if (program->body->row_axes >> program->tiling.y_axis & 1U) {
    part = fold_down(evaluator->run->simd, instruction, part, extent, work);
    extent.rows = 1;
  }
  CpuTile total = dense_tile(result_register, extent, instruction->size);
  accumulate(evaluator, instruction, total, part);
  return value_of_tile(total);
}

ALWAYS_INLINE void execute(const TileEvaluator *evaluator, const Instruction *instruction, InstructionResult *slot) {
  char *spare = evaluator->registers, *result_register = spare + (size_t)instruction->result_register * REGISTER_BYTES;
  const Extent *extent = &evaluator->extent;
  switch (instruction->code) {
  case OP_AXIS:
    set_linear(&slot->index, evaluator->point[instruction->axis],
               instruction->varies == VARIES_ACROSS && extent->columns > 1,
               instruction->varies == VARIES_DOWN && extent->rows > 1);
    break;
  case OP_SIZE: set_linear(&slot->index, run_size(evaluator->run, instruction->dim), 0, 0); break;
  case OP_SUM: sum(evaluator, instruction, &slot->index, result_register); break;
  case OP_PRODUCT:
  case OP_QUOTIENT:
  case OP_MINIMUM:
  case OP_MAXIMUM:
    slot->index = index_combine(instruction->code, index_operand(evaluator, instruction, 0),
                                index_operand(evaluator, instruction, 1), *extent, result_register, spare);
    break;
  case OP_BIND: slot->index = bind(evaluator, instruction, result_register); break;
  case OP_LITERAL: set_operand(&slot->value, (TileOperand){instruction->literal, 0, false}); break;
  case OP_CONSTANTS:
    set_operand(&slot->value, (TileOperand){(const char *)instruction->constants.data, 0, false});
    break;
  case OP_INDEX:
    slot->value = index_as_value(index_operand(evaluator, instruction, 0), *extent, instruction->size, result_register);
    break;
  case OP_IN_RANGE:
    slot->value = index_in_range(index_operand(evaluator, instruction, 0), index_operand(evaluator, instruction, 1),
                                 *extent, result_register, spare);
    break;
  case OP_LOAD: set_operand(&slot->value, load(evaluator, instruction, result_register)); break;
  case OP_TAP: tap(evaluator, instruction, &slot->tap); break;
  case OP_WINDOW: set_operand(&slot->value, window(evaluator, instruction, result_register)); break;
  case OP_ACCUMULATOR: set_operand(&slot->value, value_of_tile(evaluator->result)); break;
  case OP_MAP:
    if (instruction->is_parked && evaluator->takes_passes)
      set_operand(&slot->value, parked_map(evaluator, instruction, result_register));
    else
      map(evaluator, instruction, &slot->value, result_register);
    break;
  case OP_REDUCE: set_operand(&slot->value, reduce(evaluator, instruction, result_register)); break;
  case OP_STORE: store(evaluator, instruction); break;
  case OP_SUM_TO_ACCUMULATOR: {
    TileOperand operands[] = {*value_operand(evaluator, instruction, 0), *value_operand(evaluator, instruction, 1)};
    evaluator->run->simd->floats[MAP_ADD](&evaluator->result, operands);
    break;
  }
  }
}

void evaluator_run(TileEvaluator *evaluator, const Pass *pass, unsigned moved) {
  const Instruction *instructions = evaluator->program->instructions.items;
  for (int i = 0; i < pass->count; i++) {
    const Instruction *instruction = &instructions[pass->items[i]];
    if (instruction->axes & moved || instruction->code == OP_REDUCE)
      execute(evaluator, instruction, &evaluator->slots[pass->items[i]]);
  }
}

void evaluator_finish(TileEvaluator *evaluator, CpuTile result) {
  Tiling tiling = evaluator->program->tiling;
  int64_t *point = evaluator->point, first_row = point[tiling.y_axis], first_column = point[tiling.x_axis];
  int width = tiling.columns ? MIN(tiling.columns, result.columns) : result.columns,
      height = MIN(evaluator->program->most_elements / width, TILE_ELEMENTS);
  for (int column = 0; column < result.columns; column += width) {
    for (int row = 0; row < result.rows; row += height) {
      evaluator->result.data = result.data + row * result.pitch + (ptrdiff_t)column * 4;
      evaluator->result.pitch = result.pitch;
      evaluator->extent.rows = evaluator->result.rows = MIN(height, result.rows - row);
      evaluator->extent.columns = evaluator->result.columns = MIN(width, result.columns - column);
      point[tiling.y_axis] = first_row + row;
      point[tiling.x_axis] = first_column + column;
      evaluator_run(evaluator, &evaluator->program->whole, row ? 1U << tiling.y_axis : FIRST_TILE);
    }
  }
  point[tiling.y_axis] = first_row;
  point[tiling.x_axis] = first_column;
}
