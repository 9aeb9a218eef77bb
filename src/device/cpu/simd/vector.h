// Vector types, and the operations that the compiler's vector extension gives on every instruction set.
// The including file defines LANES and TARGET first, and the functions declared here afterwards. It may also define
// the macros that this folder tests with #ifdef, each of which stands for an instruction that replaces a longer way.
#ifndef TERCEL_DEVICE_CPU_SIMD_VECTOR_H
#define TERCEL_DEVICE_CPU_SIMD_VECTOR_H

#include <string.h>

#include "base/arena.h"
#include "device/cpu/simd/simd.h"

// Without this, GCC leaves the unrolled chains of the vector functions one after another on x86, and they stall.
#if __GNUC__ >= 12 && !defined(__clang__) && defined(__x86_64__)
#pragma GCC optimize("schedule-insns", "sched-pressure", "fp-contract=off")
#endif

#define VECTOR static inline TARGET
#define VECTOR_LOOP ALWAYS_INLINE TARGET
#define KERNEL static TARGET __attribute__((flatten))
#define UNROLL _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint8_t Octets __attribute__((vector_size(LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef float LooseFloats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

VECTOR Floats splat(float x);
VECTOR Floats fused(Floats a, Floats b, Floats c); // a * b + c
VECTOR Floats square_root(Floats x);
VECTOR Floats if_greater(Floats a, Floats b);         // a > b ? a : b
VECTOR Floats if_less(Floats a, Floats b);            // a < b ? a : b
VECTOR Floats load_part(const void *from, int count); // the other lanes are zero
VECTOR void store_part(void *to, Floats x, int count);

VECTOR Floats load(const void *from) { return *(const LooseFloats *)from; }
VECTOR void store(void *to, Floats x) { *(LooseFloats *)to = x; }

VECTOR_LOOP Floats load_some(const void *from, int count) {
  return count == LANES ? load(from) : load_part(from, count);
}

// Each lane of the mask is all ones or all zeros.
VECTOR Floats choose(Ints mask, Floats a, Floats b) {
#ifdef BLEND
  return BLEND(mask, a, b);
#else
  return (Floats)((mask & (Ints)a) | (~mask & (Ints)b));
#endif
}

VECTOR bool any_lane(Ints mask) {
#ifdef ANY_LANE
  return ANY_LANE(mask);
#else
  int32_t any = 0;
  UNROLL for (int i = 0; i < LANES; i++) any |= mask[i];
  return any;
#endif
}

// A vector of elements of 1, 2 or 4 bytes, each in the low bits of its lane.
VECTOR_LOOP Floats load_sized(const void *from, int size) {
  if (size == 4) return load(from);
#ifdef LOAD_BYTES
  return (Floats)(size == 1 ? LOAD_BYTES(from) : LOAD_SHORTS(from));
#else
  Octets bytes;
  Shorts shorts;
  size == 1 ? memcpy(&bytes, from, sizeof bytes) : memcpy(&shorts, from, sizeof shorts);
  // Compilers make scalar code of a conversion that more than doubles the width.
  if (size == 1) shorts = __builtin_convertvector(bytes, Shorts);
  return (Floats) __builtin_convertvector(shorts, Bits);
#endif
}

VECTOR_LOOP void store_sized(void *to, Floats x, int size) {
  if (size == 4) {
    store(to, x);
    return;
  }
  Shorts shorts = __builtin_convertvector((Bits)x, Shorts);
#ifdef LOW_BYTES
  Octets bytes = (Octets)LOW_BYTES(x);
#else
  Octets bytes = __builtin_convertvector(shorts, Octets);
#endif
  size == 1 ? memcpy(to, &bytes, sizeof bytes) : memcpy(to, &shorts, sizeof shorts);
}

VECTOR Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7fffffffU); }
VECTOR Floats with_sign_of(Floats sign, Floats x) { return (Floats)(((Bits)sign & 0x80000000U) | (Bits)magnitude(x)); }
VECTOR Ints is_nan(Floats x) { return x != x; } // NOLINT(misc-redundant-expression)
#ifdef UNLESS_NAN
VECTOR Floats larger(Floats a, Floats b) { return UNLESS_NAN(max, a, b); }
VECTOR Floats smaller(Floats a, Floats b) { return UNLESS_NAN(min, a, b); }
#else
VECTOR Floats larger(Floats a, Floats b) { return choose(is_nan(a), a, if_greater(a, b)); }
VECTOR Floats smaller(Floats a, Floats b) { return choose(is_nan(a), a, if_less(a, b)); }
#endif
VECTOR Floats clamped(Floats x, const PlainEpilogue *bounds) {
  return if_less(splat(bounds->high), if_greater(splat(bounds->low), x));
}
VECTOR Floats plus(Floats a, Floats b) { return a + b; }

VECTOR_LOOP Ints lane_numbers(void) {
#if LANES == 16
  return (Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#elif LANES == 8
  return (Ints){0, 1, 2, 3, 4, 5, 6, 7};
#else
  return (Ints){0, 1, 2, 3};
#endif
}

VECTOR Ints first_lanes(int count) { return lane_numbers() < count; }

// Lane i is lane order[i] of the two vectors together. The order must be known to the compiler.
VECTOR_LOOP Floats shuffled(Floats first, Floats second, Ints order) {
#ifdef __clang__
  Floats result = first;
  UNROLL for (int i = 0; i < LANES; i++) result[i] = order[i] < LANES ? first[order[i]] : second[order[i] - LANES];
  return result;
#else
  return __builtin_shuffle(first, second, order);
#endif
}

VECTOR_LOOP float fold_lanes(Floats x, Floats (*combine)(Floats, Floats)) {
  UNROLL for (int count = LANES; count > 1; count /= 2) {
#ifdef PERMUTE_LANES
    x = combine(x, PERMUTE_LANES(x, lane_numbers() ^ count / 2));
#else
    x = combine(x, shuffled(x, x, lane_numbers() ^ count / 2));
#endif
  }
  return x[0];
}

#endif
