#include "shape/shape.h"

#include <math.h>

#include "shape/pool.h"

enum { TANGLED_ATOMS = 512 };

void shape_push(Shape *shape, Dim dim) {
  if (shape->rank == MAX_RANK) fail(ERROR_UNSUPPORTED, "a tensor needs more than %d axes", MAX_RANK);
  shape->dims[shape->rank++] = dim;
}

Shape shape_of(int rank, const Dim *dims) {
  Shape shape = {0};
  for (int axis = 0; axis < rank; axis++) shape_push(&shape, dims[axis]);
  return shape;
}

Shape shape_of_ints(int rank, const int64_t *sizes) {
  Shape shape = {0};
  for (int axis = 0; axis < rank; axis++) shape_push(&shape, dim_const(sizes[axis]));
  return shape;
}

Dim shape_product(const Shape *shape, int first, int end) {
  Dim product = dim_const(1);
  for (int axis = first; axis < end; axis++) product = dim_mul(product, shape->dims[axis]);
  return product;
}

// A bound on the magnitude at the sizes seen. Infinite if a numerator could outgrow the 32 bits of a kernel's indices.
static double reach_of(Dim dim) {
  double reach = fabs((double)dim.constant);
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    const DimProduct *product = dim.sum->terms[i].product;
    double term = fabs((double)dim.sum->terms[i].factor);
    for (int j = 0; j < product->count; j++) {
      const DimAtom *atom = product->atoms[j];
      double operand = !atom->has_index ? fabs((double)atom->hint) : fmax(reach_of(atom->a), reach_of(atom->b));
      if (atom->has_index && atom->kind == ATOM_DIV)
        operand = operand > INT32_MAX ? INFINITY : operand / (double)MAX(dim_hint(atom->b), 1);
      term *= fmax(operand, 1);
    }
    reach += term;
  }
  return reach;
}

bool shape_is_too_complex(const Shape *coordinates) {
  for (const Dim *at = coordinates->dims; at < coordinates->dims + coordinates->rank; at++)
    if (at->sum && (at->sum->count > MAX_TERMS / 4 || dim_written_atoms(*at) > TANGLED_ATOMS || reach_of(*at) > 0x1p44))
      return true;
  return false;
}

bool shape_has_data(const Shape *shape) {
  for (int axis = 0; axis < shape->rank; axis++)
    if (dim_has_data(shape->dims[axis])) return true;
  return false;
}

bool shape_same(const Shape *a, const Shape *b) {
  for (int axis = 0; axis < MIN(a->rank, b->rank); axis++)
    if (!dim_same(a->dims[axis], b->dims[axis])) return false;
  return a->rank == b->rank;
}

const char *shape_string(Arena *arena, const Shape *shape) {
  Text text = {.arena = arena};
  text_printf(&text, "[");
  for (int axis = 0; axis < shape->rank; axis++) {
    Dim dim = shape->dims[axis];
    if (axis) text_printf(&text, ",");
    dim_print(&text, dim);
    if (!dim_is_const(dim) && !dim_has_index(dim)) text_printf(&text, "=%lld", (long long)dim_hint(dim));
  }
  text_printf(&text, "]");
  return text_string(&text);
}

static Dim flatten_axes(const Shape *shape, const Shape *coordinates, int first, int end) {
  Dim position = dim_const(0);
  for (int axis = first; axis < end; axis++)
    if (!dim_is(shape->dims[axis], 1))
      position = dim_add(dim_mul(position, shape->dims[axis]), coordinates->dims[axis]);
  return position;
}

// The slowest axis takes what is left with no remainder, as the position is known to lie inside.
static void unflatten_axes(const Shape *shape, Dim position, int first, int end, Shape *coordinates) {
  while (first < end && dim_is(shape->dims[first], 1)) coordinates->dims[first++] = dim_const(0);
  for (int axis = end - 1; axis > first; axis--) {
    Dim quotient = dim_div(position, shape->dims[axis]);
    coordinates->dims[axis] = dim_sub(position, dim_mul(quotient, shape->dims[axis]));
    position = quotient;
  }
  if (first < end) coordinates->dims[first] = position;
}

Dim shape_flatten(const Shape *shape, const Shape *coordinates) {
  return flatten_axes(shape, coordinates, 0, shape->rank);
}

Shape shape_unflatten(const Shape *shape, Dim position) {
  Shape coordinates = {.rank = shape->rank};
  unflatten_axes(shape, position, 0, shape->rank, &coordinates);
  return coordinates;
}

// Finds the shortest runs of axes, from these on, that hold the same number of elements.
static void match_runs(const Shape *from, int *from_end, const Shape *to, int *to_end) {
  int from_first = *from_end, to_first = *to_end;
  for (*from_end = from_first + 1; *from_end <= from->rank; ++*from_end) {
    Dim count = shape_product(from, from_first, *from_end), candidate = dim_const(1);
    for (*to_end = to_first + 1; *to_end <= to->rank; ++*to_end) {
      candidate = dim_mul(candidate, to->dims[*to_end - 1]);
      if (dim_same(candidate, count)) return;
    }
  }
  *from_end = from->rank;
  *to_end = to->rank;
}

// Works run by run, so that an axis which the reshape leaves alone keeps its coordinate without any proof.
Shape shape_remap(const Shape *from, const Shape *coordinates, const Shape *to) {
  Shape result = {.rank = to->rank};
  int from_end = 0, to_end = 0;
  while (to_end < to->rank) {
    while (from_end < from->rank && dim_is(from->dims[from_end], 1)) from_end++;
    int from_first = from_end, to_first = to_end;
    match_runs(from, &from_end, to, &to_end);
    unflatten_axes(to, flatten_axes(from, coordinates, from_first, from_end), to_first, to_end, &result);
  }
  return result;
}
