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

// A load reads the elements that lie in the box and pass the mask, which may be NULL. The others are `fill`.
typedef struct TileBounds {
  TileBox inside;
  const TileOperand *mask;
  const char *fill;
} TileBounds;

unsigned access_load_varies(const TileAccess *access, const TileBounds *bounds);
// Adjacent elements are used where they lie. Others are gathered into the tile, which varies as the load does.
TileOperand access_load(const TileAccess *access, const TileBounds *bounds, CpuTile tile);
void access_store(const TileAccess *access, TileOperand value);
// Stores or combines in loop order.
void access_scatter(const TileAccess *access, TileOperand value, MapOp combine);

#endif
