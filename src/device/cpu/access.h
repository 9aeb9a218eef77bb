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
  int64_t readable; // with a mask: the buffer's elements, any of which may be read and discarded
} TileBounds;

// The elements of an adjacent index, where they lie.
static inline TileOperand access_in_place(const TileAccess *access, int size) {
  const Index *index = access->index;
  return (TileOperand){access->buffer + index->base * size, (ptrdiff_t)index->row_stride * size,
                       index->column_stride != 0};
}

// Whether the value lies just where a store would put it.
static inline bool access_holds(const TileAccess *access, const TileOperand *value, int size) {
  TileOperand there = access_in_place(access, size);
  return index_is_linear(access->index) && value->data == there.data && value->pitch == there.pitch &&
         value->wide == access->index->column_stride;
}

unsigned access_load_varies(const TileAccess *access, const TileBounds *bounds);
// Adjacent elements are used where they lie. Others are gathered into the tile, which varies as the load does.
TileOperand access_load(const TileAccess *access, const TileBounds *bounds, CpuTile tile);
void access_store(const TileAccess *access, TileOperand value);
// Stores or combines in loop order.
void access_scatter(const TileAccess *access, TileOperand value, MapOp combine);

#endif
