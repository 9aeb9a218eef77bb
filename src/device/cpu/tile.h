// Small two-dimensional pieces of tensors, the unit in which the CPU computes.
#ifndef TERCEL_DEVICE_CPU_TILE_H
#define TERCEL_DEVICE_CPU_TILE_H

#include <stddef.h>

#include "graph/map_op.h"

#define ALWAYS_INLINE static inline __attribute__((always_inline))

// Weights in a mapped file and the caller's tensors may lie at any address.
typedef float LooseFloat __attribute__((aligned(1), may_alias));

// Elements to be written. Columns are adjacent.
typedef struct Tile {
  char *data;
  ptrdiff_t pitch; // bytes from one row to the next
  int rows, columns;
} Tile;

// Elements to be read. With a pitch of 0 all rows are the same; unless it is wide, so are all columns.
typedef struct Value {
  const char *data;
  ptrdiff_t pitch;
  bool wide;
} Value;

static inline Value value_of_tile(Tile tile) {
  return (Value){tile.data, tile.rows > 1 ? tile.pitch : 0, tile.columns > 1};
}

static inline Tile tile_of_floats(float *data, ptrdiff_t stride, int rows, int columns) {
  return (Tile){(char *)data, stride * (ptrdiff_t)sizeof(float), rows, columns};
}

// An element-wise operation. The result may lie exactly where an operand of its size does.
typedef void (*MapKernel)(const Tile *result, const Value *operands);

// The type in which the evaluator holds values of `type`: nothing is narrower than 32 bits.
static inline DType held_type(DType type) {
  if (dtype_is_half(type)) return DT_F32;
  return dtype_size(type) < 4 ? DT_I32 : type;
}

#endif
