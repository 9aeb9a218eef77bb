// Copies of elements that lie at even distances along two axes.
#ifndef TERCEL_DEVICE_CPU_STRIDED_H
#define TERCEL_DEVICE_CPU_STRIDED_H

#include "device/cpu/simd/simd.h"

// The steps are in bytes. One that is 0 in the source repeats its element.
typedef struct CopyAxis {
  ptrdiff_t count, to_step, from_step;
} CopyAxis;

typedef struct StridedCopy {
  char *to;
  const char *from;
  ptrdiff_t width; // of an element, which may be any run of bytes
  CopyAxis outer, inner;
  bool prefetches; // a transposition fetches each block into the cache ahead of time
  CopyAxis next;   // its steps then lead to the copy that follows this one
} StridedCopy;

enum { SHORT_RUN_BYTES = 64 };

// The fewest rows and columns, of elements of 1, 2 or 4 bytes, that are transposed in vectors.
int narrowest_transpose(const Simd *simd, int size);
// Takes the elements in any order.
void copy_strided(const Simd *simd, const StridedCopy *given);
// Copies along the inner axis, in order. Element i of the source lies shifts[i] * unit bytes further on.
void copy_shifted(const StridedCopy *copy, const int64_t *shifts, ptrdiff_t unit);

#endif
