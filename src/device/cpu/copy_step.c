// Steps that only move elements, as Transpose, Slice, Tile, Pad and Concat do when nothing fuses with them.
//
// Their indices are linear piece by piece. A run cuts the body's space into boxes in which one load or one literal is
// chosen and both indices are linear, and copies each box with the strides that are left once its axes are merged.
#include <stdlib.h>
#include <string.h>

#include "device/cpu/evaluator.h"
#include "device/cpu/strided.h"
#include "device/cpu/tiling.h"

enum { MOST_BOXES = 32, MOST_AXES = 8, FEWEST_ELEMENTS = 1024, MOST_ELEMENTS = INT32_MAX / 8 };
enum { PRIVATE_CACHE_BYTES = 1 << 20 }; // a larger tensor is likely to come from beyond a core's own caches
enum { ITEM_BYTES = 1 << 16, SHORTEST_RUN = 256, ENOUGH_ITEMS = 16 };

typedef struct Box {
  int64_t starts[MOST_AXES];
  CopyAxis axes[MOST_AXES];
  const Buffer *source; // NULL for the literal
  int64_t from, to;     // in bytes
  uint64_t literal;
} Box;

typedef struct CopyLoop {
  const Body *body;
  const CpuRun *run; // NULL while the step is compiled, with the hints for sizes
  int size, box_count;
  Box boxes[MOST_BOXES];
  bool prefetches;
  int item_axis;
  int64_t item_length;
} CopyLoop;

// A value from the box's first point on, which moves along one axis at most.
typedef struct Piece {
  int64_t value, slope;
  int axis;
} Piece;

static void shorten(Box *box, int axis, int64_t count) {
  box->axes[axis].count = (ptrdiff_t)MIN(box->axes[axis].count, count);
}

// Shortens the box to where 0 <= piece < limit stays true or false, and says which it is.
static bool stays_within(Box *box, Piece piece, int64_t limit) {
  if (piece.slope < 0) piece = (Piece){limit - 1 - piece.value, -piece.slope, piece.axis};
  if (piece.slope && piece.value < limit)
    shorten(box, piece.axis, ceil_div((piece.value < 0 ? 0 : limit) - piece.value, piece.slope));
  return piece.value >= 0 && piece.value < limit;
}

static Piece piece_of(const CopyLoop *loop, Box *box, Dim dim);

// Shortens the box to where the atom is linear.
static Piece piece_of_atom(const CopyLoop *loop, Box *box, const DimAtom *atom) {
  if (atom->kind == ATOM_SIZE) return (Piece){.value = loop->run ? loop->run->sizes[atom->slot] : atom->hint};
  if (atom->kind == ATOM_INDEX) {
    int axis = axis_of_atom(loop->body, atom);
    return (Piece){box->starts[axis], 1, axis};
  }
  Piece a = piece_of(loop, box, atom->a), b = piece_of(loop, box, atom->b);
  if (atom->kind == ATOM_DIV) {
    int64_t divisor = MAX(b.value, 1), quotient = a.value / divisor - (a.value % divisor < 0);
    stays_within(box, (Piece){a.value - quotient * divisor, a.slope % divisor, a.axis}, divisor);
    return (Piece){quotient, a.slope / divisor, a.axis};
  }
  int64_t lead = a.value - b.value, gain = a.slope - b.slope;
  if (lead && gain && (lead < 0) != (gain < 0)) shorten(box, a.slope ? a.axis : b.axis, 1 - lead / gain);
  return ((lead ? lead : gain) < 0) == (atom->kind == ATOM_MIN) ? a : b;
}

static Piece piece_of_term(const CopyLoop *loop, Box *box, DimTerm term) {
  Piece product = {.value = term.factor};
  for (int i = 0; i < term.product->count; i++) {
    Piece factor = piece_of_atom(loop, box, term.product->atoms[i]);
    product = (Piece){product.value * factor.value, product.slope * factor.value + product.value * factor.slope,
                      factor.slope ? factor.axis : product.axis};
  }
  return product;
}

static Piece piece_of(const CopyLoop *loop, Box *box, Dim dim) {
  Piece sum = {.value = dim.constant};
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    Piece term = piece_of_term(loop, box, dim.sum->terms[i]);
    sum = (Piece){sum.value + term.value, sum.slope + term.slope, term.slope ? term.axis : sum.axis};
  }
  return sum;
}

// Adds the index's steps to the box, and returns where it starts.
static int64_t add_steps(const CopyLoop *loop, Box *box, Dim index, bool is_store) {
  int64_t start = index.constant;
  for (int i = 0; index.sum && i < index.sum->count; i++) {
    Piece term = piece_of_term(loop, box, index.sum->terms[i]);
    start += term.value;
    *(is_store ? &box->axes[term.axis].to_step : &box->axes[term.axis].from_step) += (ptrdiff_t)term.slope * loop->size;
  }
  return start * loop->size;
}

typedef enum Truth { FAILS, UNKNOWN, HOLDS } Truth;

// Tests along later axes than `last_axis` stay unknown, and cut nothing.
static Truth truth_of(const CopyLoop *loop, Box *box, const Expr *condition, int last_axis) {
  if (!condition) return HOLDS;
  if (condition->kind == EXPR_MAP) {
    Truth first = truth_of(loop, box, condition->operands[0], last_axis);
    Truth second = first == FAILS ? FAILS : truth_of(loop, box, condition->operands[1], last_axis);
    return MIN(first, second);
  }
  Piece piece = piece_of(loop, box, condition->index);
  if (piece.axis > last_axis) return UNKNOWN;
  return stays_within(box, piece, piece_of(loop, box, condition->limit).value) ? HOLDS : FAILS;
}

// The load or the literal that the value is all over the box, or NULL if that depends on later axes.
static const Expr *source_of(const CopyLoop *loop, Box *box, const Expr *value, int last_axis) {
  static const Expr ZERO = {.kind = EXPR_LITERAL};
  if (value->kind == EXPR_LITERAL) return value;
  Truth truth = truth_of(loop, box, value->kind == EXPR_LOAD ? value->mask : value->operands[0], last_axis);
  if (value->kind == EXPR_LOAD) return truth == HOLDS ? value : truth == FAILS ? &ZERO : NULL;
  const Expr *first = source_of(loop, box, value->operands[truth == FAILS ? 2 : 1], last_axis);
  if (truth != UNKNOWN || !first) return first;
  const Expr *second = first->kind == EXPR_LITERAL ? source_of(loop, box, value->operands[2], last_axis) : NULL;
  return second && second->kind == EXPR_LITERAL && second->literal.integer == first->literal.integer ? first : NULL;
}

// Outer axes are cut first, so that padding is filled in long runs.
static void choose_source(const CopyLoop *loop, Box *box) {
  const Store *store = loop->body->stores.items;
  const Expr *source = NULL;
  for (int axis = 0; !source; axis++) source = source_of(loop, box, store->value, axis);
  box->to = add_steps(loop, box, store->index, true);
  if (source->kind == EXPR_LITERAL) {
    scalar_store(store->buffer->type, &box->literal, 0, source->literal);
  } else {
    box->source = source->buffer;
    box->from = add_steps(loop, box, source->index, false);
  }
}

// What a box loses along each axis becomes another box. False if there are too many.
static bool cut_into_boxes(CopyLoop *loop) {
  int axis_count = loop->body->axis_count;
  Box *whole = loop->boxes;
  *whole = (Box){0};
  int64_t elements = 1;
  for (int axis = 0; axis < axis_count; axis++) {
    int64_t extent = piece_of(loop, whole, loop->body->axes[axis].extent).value;
    if (extent <= 0 || extent > MOST_ELEMENTS / elements) return false;
    elements *= whole->axes[axis].count = (ptrdiff_t)extent;
  }
  if (elements < FEWEST_ELEMENTS) return false;
  loop->box_count = 1;
  for (Box *box = loop->boxes; box < loop->boxes + loop->box_count; box++) {
    Box rest = *box;
    choose_source(loop, box);
    for (int axis = 0; axis < axis_count; axis++) {
      ptrdiff_t kept = box->axes[axis].count;
      if (kept == rest.axes[axis].count) continue;
      if (loop->box_count == MOST_BOXES) return false;
      Box *next = &loop->boxes[loop->box_count++];
      *next = rest;
      next->starts[axis] += kept, next->axes[axis].count -= kept;
      rest.axes[axis].count = kept;
    }
  }
  return true;
}

static void copy_along(const Simd *simd, StridedCopy *copy, const CopyAxis *axes, int count) {
  if (!count) {
    copy_strided(simd, copy);
    return;
  }
  copy->next = *axes;
  for (ptrdiff_t i = 0; i < axes->count; i++, copy->to += axes->to_step, copy->from += axes->from_step)
    copy_along(simd, copy, axes + 1, count - 1);
  copy->to -= axes->count * axes->to_step, copy->from -= axes->count * axes->from_step;
}

// The axis that goes with the innermost one: that along which the source is nearest, if the innermost one is not.
// Otherwise it is the one before, or a longer one if those two make little work.
static int partner_of(const StridedCopy *copy, const CopyAxis *axes, int count) {
  enum { LITTLE_WORK = 64, NEAR_BYTES = 64 };
  int partner = count - 1;
  ptrdiff_t nearest = llabs(copy->inner.from_step);
  for (int i = count - 1; i >= 0 && copy->width < NEAR_BYTES; i--)
    if (axes[i].from_step && llabs(axes[i].from_step) < nearest) nearest = llabs(axes[partner = i].from_step);
  for (int i = count - 1; i >= 0 && axes[partner].count * copy->inner.count * copy->width < 8 * LITTLE_WORK &&
                          axes[partner].count * copy->inner.count < LITTLE_WORK;
       i--)
    if (axes[i].count > axes[partner].count) partner = i;
  return partner;
}

static void copy_axes(const Simd *simd, StridedCopy copy, const CopyAxis *given, int given_count) {
  CopyAxis axes[MOST_AXES];
  int count = 0;
  for (int i = 0; i < given_count; i++) {
    CopyAxis axis = given[i];
    if (axis.count == 1) continue;
    if (count && axes[count - 1].to_step == axis.count * axis.to_step &&
        axes[count - 1].from_step == axis.count * axis.from_step)
      axis.count *= axes[--count].count;
    axes[count++] = axis;
  }
  if (count && axes[count - 1].to_step == copy.width && axes[count - 1].from_step == copy.width)
    copy.width *= axes[--count].count;
  // What is put together from pieces and then repeated is copied whole from its first place.
  ptrdiff_t dense = copy.width;
  for (int i = count - 1; i > 0 && axes[i].to_step == dense; i--) {
    dense *= axes[i].count;
    if (axes[i - 1].from_step || dense < SHORTEST_RUN) continue;
    ptrdiff_t repeats = axes[i - 1].count;
    axes[i - 1].count = 1;
    copy_axes(simd, copy, axes, count);
    for (int j = 0; j < count; j++) axes[j].from_step = j == i - 1 ? 0 : axes[j].to_step;
    axes[i - 1].count = repeats - 1;
    copy.from = copy.to, copy.to += axes[i - 1].to_step;
    copy_axes(simd, copy, axes, count);
    return;
  }
  if (count) copy.inner = axes[--count];
  if (count) {
    int partner = partner_of(&copy, axes, count--);
    copy.outer = axes[partner];
    for (int i = partner; i < count; i++) axes[i] = axes[i + 1];
  }
  copy_along(simd, &copy, axes, count);
}

static void copy_box(const CopyLoop *loop, const Box *box, int64_t first, int64_t end) {
  char *const *buffers = loop->run->buffers;
  CopyAxis axes[MOST_AXES], *along = &axes[loop->item_axis];
  memcpy(axes, box->axes, sizeof axes);
  int64_t skipped = MAX(first - box->starts[loop->item_axis], 0);
  int64_t length = MIN(end - box->starts[loop->item_axis], along->count) - skipped;
  if (length <= 0) return;
  along->count = (ptrdiff_t)length;
  const char *from = box->source ? buffers[box->source->id] + box->from : (const char *)&box->literal;
  StridedCopy copy = {buffers[loop->body->stores.items->buffer->id] + box->to + skipped * along->to_step,
                      from + skipped * along->from_step,
                      loop->size,
                      {.count = 1},
                      {.count = 1},
                      .prefetches = loop->prefetches};
  copy_axes(loop->run->simd, copy, axes, loop->body->axis_count);
}

static void run_item(void *context, int64_t item, int worker) {
  (void)worker;
  const CopyLoop *loop = context;
  for (int i = 0; i < loop->box_count; i++)
    copy_box(loop, &loop->boxes[i], item * loop->item_length, (item + 1) * loop->item_length);
}

// An item is a range of one axis, so that the boxes of a region are written while it is in the cache.
static void run_copy(const CpuKernel *kernel, const CpuRun *run) {
  CopyLoop loop;
  loop.body = kernel->copy, loop.run = run, loop.size = dtype_size(loop.body->stores.items->buffer->type);
  if (!cut_into_boxes(&loop)) {
    cpu_run_tiles(kernel, run);
    return;
  }
  // The item's axis is long, and has the longest steps on both sides.
  int64_t bytes = loop.size, length = 1, step = 1;
  loop.item_axis = 0;
  for (int axis = 0; axis < loop.body->axis_count; axis++) {
    int64_t extent = run_size(run, loop.body->axes[axis].extent), least = INT64_MAX;
    for (const Box *box = loop.boxes; box < loop.boxes + loop.box_count; box++) {
      CopyAxis own = box->axes[axis];
      least = MIN(least, MIN(MAX(llabs(own.to_step), 1), own.from_step ? llabs(own.from_step) : least));
    }
    bytes *= extent;
    if (length < ENOUGH_ITEMS ? extent > length : extent >= ENOUGH_ITEMS && least > step)
      loop.item_axis = axis, length = extent, step = least;
  }
  loop.prefetches = bytes > PRIVATE_CACHE_BYTES;
  loop.item_length = round_up(MAX(ITEM_BYTES / (bytes / length), 1), ceil_div(SHORTEST_RUN, step));
  pool_run(run->pool, ceil_div(length, loop.item_length), run_item, &loop);
}

static bool has_one_bit_at_most(unsigned bits) { return !(bits & (bits - 1)); }

enum { ENTANGLED = 3U << MOST_AXES };

// The axes that a sum uses, with ENTANGLED unless each of its terms is a function of one, and linear piece by piece.
static unsigned axes_of(const Body *body, Dim dim) {
  unsigned axes = 0;
  for (int i = 0; dim_has_index(dim) && i < dim.sum->count; i++) {
    const DimProduct *product = dim.sum->terms[i].product;
    for (int j = 0, varying = 0; j < product->count; j++) {
      const DimAtom *atom = product->atoms[j];
      if (!atom->has_index) continue;
      unsigned own =
          atom->kind == ATOM_INDEX ? 1U << axis_of_atom(body, atom) : axes_of(body, atom->a) | axes_of(body, atom->b);
      bool divides_by_index = atom->kind == ATOM_DIV && dim_has_index(atom->b);
      axes |= varying++ || divides_by_index || !has_one_bit_at_most(own) ? ENTANGLED : own;
    }
  }
  return axes;
}

// Or a conjunction of such tests, whose terms are checked where the body lists it.
static bool is_range_test(const Expr *expr) {
  return expr->kind == EXPR_IN_RANGE || (expr->kind == EXPR_MAP && expr->op == MAP_AND);
}

static bool only_moves(const Body *body) {
  const Store *store = body->stores.items;
  if (body->row_axes || body->stores.count != 1 || body->axis_count > MOST_AXES ||
      axes_of(body, store->index) & ENTANGLED)
    return false;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    unsigned axes = axes_of(body, expr->index);
    bool is_allowed = expr->kind == EXPR_LITERAL;
    if (expr->kind == EXPR_IN_RANGE) is_allowed = has_one_bit_at_most(axes) && !dim_has_index(expr->limit);
    if (expr->kind == EXPR_LOAD) is_allowed = expr->buffer->type == store->buffer->type && !(axes & ENTANGLED);
    if (expr->kind == EXPR_MAP && expr->op == MAP_AND)
      is_allowed = is_range_test(expr->operands[0]) && is_range_test(expr->operands[1]);
    if (expr->kind == EXPR_MAP && expr->op == MAP_SELECT)
      is_allowed =
          is_range_test(expr->operands[0]) && !is_range_test(expr->operands[1]) && !is_range_test(expr->operands[2]);
    if (!is_allowed || (expr->mask && !is_range_test(expr->mask))) return false;
  }
  return !is_range_test(store->value);
}

// Whether it is one transposition or repetition whose sides do not fill vectors. The cost model tiles that better.
static bool is_thin(const CopyLoop *loop) {
  enum { WIDE = 16 };
  const CopyAxis *axes = loop->boxes->axes, *last = &axes[loop->body->axis_count - 1];
  const CopyAxis *moving = last > axes && !last->from_step ? last - 1 : last;
  bool crosses = false, is_wide = false;
  for (const CopyAxis *axis = axes; axis < last; axis++) {
    crosses |= axis->from_step && llabs(axis->from_step) < llabs(moving->from_step);
    is_wide |= axis->from_step == loop->size && loop->size <= 4 && MIN(axis->count, last->count) >= WIDE;
  }
  bool repeats_in_short_rows = moving != last && last->count <= MOST_PLANES && moving->count < 2 * WIDE;
  return loop->box_count == 1 && ((crosses && !is_wide) || repeats_in_short_rows);
}

void cpu_prefer_copy(const Plan *plan, CpuKernel *kernel) {
  if (kernel->step->kind != STEP_MAP || !only_moves(&kernel->step->body)) return;
  CopyLoop loop;
  loop.body = with_divided_axes_split(plan, &kernel->step->body), loop.run = NULL,
  loop.size = dtype_size(loop.body->stores.items->buffer->type);
  if (!only_moves(loop.body) || !cut_into_boxes(&loop) || is_thin(&loop)) return;
  kernel->name = "copy";
  kernel->copy = loop.body;
  kernel->run = run_copy;
}
