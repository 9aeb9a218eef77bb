// Tiles: the small two-dimensional blocks of elements on which the CPU's element-wise kernels work.
#ifndef TERCEL_DEVICE_CPU_TILE_H
#define TERCEL_DEVICE_CPU_TILE_H

#include <stddef.h>

#include "graph/map_op.h"

#define ALWAYS_INLINE static inline __attribute__((always_inline))

#ifdef __wasm__ // a browser's compiler unrolls small loops by itself
#define UNROLL_FOUR
#else
#define UNROLL_FOUR _Pragma("GCC unroll 4")
#endif

// Weights in a mapped file and the caller's tensors may lie at any address.
typedef float LooseFloat __attribute__((aligned(1), may_alias));
typedef int32_t LooseWord __attribute__((aligned(1), may_alias));

// Elements to be written. Columns are adjacent.
typedef struct CpuTile {
  char *data;
  ptrdiff_t pitch; // bytes from one row to the next
  int rows, columns;
} CpuTile;

// Elements to be read. With a pitch of 0 all rows are the same; unless it is wide, so are all columns.
typedef struct TileOperand {
  const char *data;
  ptrdiff_t pitch;
  bool wide;
} TileOperand;

static inline TileOperand value_of_tile(CpuTile tile) {
  return (TileOperand){tile.data, tile.rows > 1 ? tile.pitch : 0, tile.columns > 1};
}

// A plain assignment would load several fields at once, which stalls until the stores that wrote them have retired.
static inline void set_operand(TileOperand *to, TileOperand from) {
  to->data = from.data;
  to->pitch = from.pitch;
  to->wide = from.wide;
}

static inline CpuTile tile_of_floats(float *data, ptrdiff_t stride, int rows, int columns) {
  return (CpuTile){(char *)data, stride * (ptrdiff_t)sizeof(float), rows, columns};
}

enum { MAX_MAP_OPERANDS = 5 };

// An element-wise operation. The result may lie exactly where an operand of its size does.
typedef void (*MapKernel)(const CpuTile *result, const TileOperand *operands);

// The type in which the evaluator holds values of `type`: nothing is narrower than 32 bits.
static inline DType held_type(DType type) {
  if (dtype_is_half(type)) return DT_F32;
  return dtype_size(type) < 4 ? DT_I32 : type;
}

#endif
