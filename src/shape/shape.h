// A list of dimensions: the sizes of a tensor, or coordinates in one.
#ifndef TERCEL_SHAPE_SHAPE_H
#define TERCEL_SHAPE_SHAPE_H

#include "shape/dim.h"

enum { MAX_RANK = 12 };

typedef struct Shape {
  int rank;
  Dim dims[MAX_RANK];
} Shape;

// SHAPE(a, b) from Dims.
#define SHAPE(...) shape_of(COUNT_OF(((const Dim[]){__VA_ARGS__})), (const Dim[]){__VA_ARGS__})
Shape shape_of(int rank, const Dim *dims);
Shape shape_of_ints(int rank, const int64_t *sizes);
void shape_push(Shape *shape, Dim dim); // fails past MAX_RANK
Dim shape_product(const Shape *shape, int first, int end);
static inline Dim shape_count(const Shape *shape) { return shape_product(shape, 0, shape->rank); }
// Whether coordinates have gone through so many uncancelled reshapes that they are too complex or may overflow 32 bits.
bool shape_is_too_complex(const Shape *coordinates);
bool shape_has_data(const Shape *shape);
bool shape_same(const Shape *a, const Shape *b);
const char *shape_string(Arena *arena, const Shape *shape); // "[batch=2,128]"

// Between coordinates and the row-major position.
Dim shape_flatten(const Shape *shape, const Shape *coordinates);
Shape shape_unflatten(const Shape *shape, Dim position);
// The coordinates in `to` of the element that has these coordinates in `from`, where `to` is a reshape of it.
Shape shape_remap(const Shape *from, const Shape *coordinates, const Shape *to);

#endif
