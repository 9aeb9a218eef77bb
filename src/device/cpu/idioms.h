// Idioms: expressions of several operations that are so common in models that one kernel computes them.
#ifndef TERCEL_DEVICE_CPU_IDIOMS_H
#define TERCEL_DEVICE_CPU_IDIOMS_H

#include "base/os/os.h"
#include "device/cpu/simd/simd.h"

enum { NEW_EXPR = -1 }; // the id of an operand that is not in the body, though its own operands are

// Operands and the result that are bytes are passed as such.
typedef struct Idiom {
  MapKernel kernel;
  int operand_count;
  const Expr *operands[MAX_MAP_OPERANDS];
  Bytes constants; // if there are any, the kernel gets them as one more operand
} Idiom;

// The idiom that ends with this map. Its kernel is NULL if there is none.
Idiom idiom_match(Arena *arena, const Simd *simd, const Expr *map);

#endif
