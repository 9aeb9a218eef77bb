// Moves tiles between buffers and registers.
#ifndef TERCEL_DEVICE_CPU_ACCESS_H
#define TERCEL_DEVICE_CPU_ACCESS_H

#include "device/cpu/index.h"

typedef struct TileAccess {
  const Simd *simd;
  char *buffer;
  DType type;
  const Index *index;
  Extent extent;
  char *spare;
} TileAccess;

// Adjacent elements are used where they lie; others are gathered into `result_register`. `mask` may be NULL.
TileOperand access_load(const TileAccess *access, const TileOperand *mask, char *result_register);
void access_store(const TileAccess *access, TileOperand value);
// Stores or combines in loop order.
void access_scatter(const TileAccess *access, TileOperand value, MapOp combine);

#endif
