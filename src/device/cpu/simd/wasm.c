// The vector kernels for WebAssembly's SIMD, which in a browser take the place of the portable ones.
#include "device/cpu/simd/simd.h"

#ifdef __wasm__
#include <wasm_simd128.h>

#define SIMD_NAME "wasm"
#define TARGET
#define LANES 4
#define PANEL_VECTORS 2
#define SMALL_CODE // every page that uses the module downloads it
#define BLEND(mask, a, b) (Floats) wasm_v128_bitselect((v128_t)(a), (v128_t)(b), (v128_t)(mask))
#define ANY_LANE(mask) wasm_v128_any_true((v128_t)(mask))
#define NEAREST_INTEGER(x) (Floats) wasm_f32x4_nearest((v128_t)(x))
#define LOAD_BYTES(from) wasm_u32x4_extend_low_u16x8(wasm_u16x8_extend_low_u8x16(wasm_v128_load32_zero(from)))
#define LOAD_SHORTS(from) wasm_u32x4_load16x4(from)
#include "device/cpu/simd/table.h"

VECTOR Floats splat(float x) { return (Floats)wasm_f32x4_splat(x); }
// web/tools/unfuse.mjs takes this apart again, for the browsers that lack it.
VECTOR Floats fused(Floats a, Floats b, Floats c) {
  return (Floats)wasm_f32x4_relaxed_madd((v128_t)a, (v128_t)b, (v128_t)c);
}
VECTOR Floats square_root(Floats x) { return (Floats)wasm_f32x4_sqrt((v128_t)x); }
VECTOR Floats if_greater(Floats a, Floats b) { return (Floats)wasm_f32x4_pmax((v128_t)b, (v128_t)a); }
VECTOR Floats if_less(Floats a, Floats b) { return (Floats)wasm_f32x4_pmin((v128_t)b, (v128_t)a); }

VECTOR Ints add_pair_products(Ints sums, SignedPairs a, SignedPairs b) {
  return (Ints)((Bits)sums + (Bits)wasm_i32x4_dot_i16x8((v128_t)a, (v128_t)b));
}

// These two serve only the ends of rows, so one copy of each is enough.
static __attribute__((noinline)) Floats load_lanes(const LooseFloat *x, int count) {
  return (Floats){count > 0 ? x[0] : 0, count > 1 ? x[1] : 0, count > 2 ? x[2] : 0, count > 3 ? x[3] : 0};
}

static __attribute__((noinline)) void store_lanes(LooseFloat *to, Floats x, int count) {
  UNROLL for (int i = 0; i < LANES; i++) {
    if (i < count) to[i] = x[i];
  }
}

VECTOR Floats load_part(const void *from, int count) { return count == LANES ? load(from) : load_lanes(from, count); }
VECTOR void store_part(void *to, Floats x, int count) { count == LANES ? store(to, x) : store_lanes(to, x, count); }

const Simd *simd_portable(void) { return &KERNELS; }
#endif
