// The elements and shapes of host tensors, of any type.
#ifndef TERCEL_CLI_FORMATS_ELEMENT_H
#define TERCEL_CLI_FORMATS_ELEMENT_H

#include "support.h"

enum { MAX_AXES = 32 };

typedef struct Shape {
  int rank;
  int64_t sizes[MAX_AXES];
} Shape;

typedef struct ElementType {
  char kind; // as numpy's: f, i, u, b or c; 0 if not numeric
  int bits;
  bool in_numpy;
} ElementType;

ElementType element_type(tercel_type type);
tercel_type element_type_for(char kind, int bits); // the one that numpy has, or 0

// A complex number counts as two elements, and a sequence has one for each item.
size_t element_count(const tercel_value *value);
double element_get(const tercel_value *value, size_t index);
uint64_t element_bits(const tercel_value *value, size_t index);
char *element_text(const tercel_value *value, size_t index);
// Rounds to the nearest. For integers, booleans and floats of 8 bits or more; the number must be in the type's range.
void element_set(tercel_value *value, size_t index, double number);
Failure convert_elements(const tercel_value *from, tercel_type type, tercel_value **to);

Shape value_shape(const tercel_value *value);
double shape_elements(Shape shape);
char *shape_text(Shape shape); // "1x3x224x224", or "scalar"

#endif
