// Moves tiles between buffers and registers.
#ifndef TERCEL_DEVICE_CPU_ACCESS_H
#define TERCEL_DEVICE_CPU_ACCESS_H

#include "device/cpu/index.h"

typedef struct Access {
  const Simd *simd;
  char *buffer;
  DType type;
  const Index *index;
  Extent extent;
  char *spare;
} Access;

// Adjacent elements are used where they lie; others are gathered into `home`. `mask` may be NULL.
Value access_load(const Access *access, const Value *mask, char *home);
void access_store(const Access *access, Value value);
// Stores or combines in loop order.
void access_scatter(const Access *access, Value value, MapOp combine);

#endif
