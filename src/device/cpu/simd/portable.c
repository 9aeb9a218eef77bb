// The vector kernels on four lanes, which the compiler maps to SSE2, NEON or plain arithmetic.
#ifndef __wasm__
#ifdef __aarch64__
#include <arm_neon.h>
#define PANEL_VECTORS 4
#else
#define PANEL_VECTORS 2
#endif

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define SIMD_NAME "portable"
#define TARGET
#define LANES 4
#include "device/cpu/simd/table.h"

VECTOR Floats splat(float x) { return (Floats){x, x, x, x}; }
VECTOR Floats if_greater(Floats a, Floats b) { return choose(a > b, a, b); }
VECTOR Floats if_less(Floats a, Floats b) { return choose(a < b, a, b); }
VECTOR Floats square_root(Floats x) { return (Floats){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }

VECTOR Floats fused(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

VECTOR Ints add_pair_products(Ints sums, SignedPairs a, SignedPairs b) {
#if defined(__aarch64__)
  return (Ints)vpadalq_s16((int32x4_t)sums, (int16x8_t)(a * b));
#elif defined(__SSE2__)
  return (Ints)((Bits)sums + (Bits)_mm_madd_epi16((__m128i)a, (__m128i)b));
#else
  Bits products = (Bits)(a * b);
  return (Ints)((Bits)sums + (Bits)(((Ints)(products << 16) >> 16) + ((Ints)products >> 16)));
#endif
}

VECTOR Floats load_part(const void *from, int count) {
  const LooseFloat *x = from;
  return (Floats){count > 0 ? x[0] : 0, count > 1 ? x[1] : 0, count > 2 ? x[2] : 0, count > 3 ? x[3] : 0};
}

VECTOR void store_part(void *to, Floats x, int count) {
  UNROLL for (int i = 0; i < LANES; i++) {
    if (i < count) ((LooseFloat *)to)[i] = x[i];
  }
}

VECTOR void interleave(Floats a, Floats b, Floats *first, Floats *second) {
  *first = (Floats){a[0], b[0], a[1], b[1]};
  *second = (Floats){a[2], b[2], a[3], b[3]};
}

const Simd *simd_portable(void) { return &KERNELS; }
#endif
