// Vector types, and the operations that the compiler's vector extension gives on every instruction set.
// The including file defines LANES and TARGET first, and the functions declared here afterwards.
#ifndef TERCEL_DEVICE_CPU_SIMD_VECTOR_H
#define TERCEL_DEVICE_CPU_SIMD_VECTOR_H

#include <string.h>

#include "base/arena.h"
#include "device/cpu/simd/simd.h"

#define VECTOR static inline TARGET
#define VECTOR_LOOP ALWAYS_INLINE TARGET
#define KERNEL static TARGET __attribute__((flatten))
#define UNROLL _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float LooseFloats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

VECTOR Floats splat(float x);
VECTOR Floats fused(Floats a, Floats b, Floats c); // a * b + c
VECTOR Floats square_root(Floats x);
VECTOR Floats if_greater(Floats a, Floats b);         // a > b ? a : b
VECTOR Floats if_less(Floats a, Floats b);            // a < b ? a : b
VECTOR Floats load_part(const void *from, int count); // the other lanes are zero
VECTOR void store_part(void *to, Floats x, int count);
// The lanes of a and b in turn: those of their first halves, and those of their second halves.
VECTOR void interleave(Floats a, Floats b, Floats *first, Floats *second);

VECTOR Floats load(const void *from) { return *(const LooseFloats *)from; }
VECTOR void store(void *to, Floats x) { *(LooseFloats *)to = x; }
VECTOR Floats choose(Ints mask, Floats a, Floats b) { return (Floats)((mask & (Ints)a) | (~mask & (Ints)b)); }
VECTOR Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7fffffffU); }
VECTOR Floats with_sign_of(Floats sign, Floats x) { return (Floats)(((Bits)sign & 0x80000000U) | (Bits)magnitude(x)); }
VECTOR Ints is_nan(Floats x) { return x != x; } // NOLINT(misc-redundant-expression)
VECTOR Floats larger(Floats a, Floats b) { return choose(is_nan(a), a, if_greater(a, b)); }
VECTOR Floats smaller(Floats a, Floats b) { return choose(is_nan(a), a, if_less(a, b)); }
VECTOR Floats plus(Floats a, Floats b) { return a + b; }

VECTOR Ints first_lanes(int count) {
  static const int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Ints)load(NUMBERS) < count;
}

VECTOR_LOOP float fold_lanes(Floats x, Floats (*combine)(Floats, Floats)) {
  UNROLL for (int count = LANES; count > 1; count /= 2) {
    Floats first, second;
    interleave(x, x, &first, &second);
    x = combine(first, second);
  }
  return x[0];
}

#endif
