// The vector kernels on four lanes, which the compiler maps to SSE2, NEON or plain arithmetic.
#ifndef __wasm__
#ifdef __aarch64__
#include <arm_neon.h>
#define PANEL_VECTORS 4
#define FUSED_DOUBLES(a, b, c) (Doubles) vfmaq_f64((float64x2_t)(c), (float64x2_t)(a), (float64x2_t)(b))
#define FLOATS_FROM_F16(x) (Floats) vcvt_f32_f16((float16x4_t)(x))
#define F16_FROM_FLOATS(x) vmovl_u16((uint16x4_t)vcvt_f16_f32((float32x4_t)(x)))
#else
#define PANEL_VECTORS 2
#endif

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#ifdef __x86_64__
#define SMALL_CODE // few processors lack AVX2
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

const Simd *simd_portable(void) { return &KERNELS; }

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

// Written as assembly, these need no function to be compiled for a newer architecture.
#define ARM_DOT(name, extension, instruction)                                                                          \
  VECTOR Ints name(Ints sums, Ints a, Ints b, int pass) {                                                              \
    (void)pass;                                                                                                        \
    __asm__(".arch armv8.2-a\n.arch_extension " extension "\n" instruction : "+w"(sums) : "w"(a), "w"(b));             \
    return sums;                                                                                                       \
  }

ARM_DOT(add_signed_bytes, "dotprod", "sdot %0.4s, %1.16b, %2.16b")
ARM_DOT(add_mixed_bytes, "i8mm", "usdot %0.4s, %1.16b, %2.16b")
ARM_DOT(add_bf16_pairs, "bf16", "bfdot %0.4s, %1.8h, %2.8h")

VECTOR Ints add_centered_bytes(Ints sums, Ints a, Ints b, int pass) {
  return add_signed_bytes(sums, (Ints)((Bits)a ^ 0x80808080U), b, pass);
}

// sdot takes a - 128, so 128 times the sum of each column of b is still missing.
KERNEL void multiply_bytes_dotprod(const MicrokernelArgs *args) {
  multiply_panel(args, (WordDot){add_centered_bytes, .passes = 1});
  for (ptrdiff_t column = 0; column < args->columns; column += LANES) {
    Ints sums = {0};
    for (ptrdiff_t k = 0; k < (ptrdiff_t)args->taps * args->k_size; k++)
      sums = add_signed_bytes(sums, (Ints){0} + 0x01010101, (Ints)load(args->b + k * args->b_stride + column), 0);
    for (float *c = args->c + column; c < args->c + args->rows * args->c_stride; c += args->c_stride)
      store(c, (Floats)((Bits)load(c) + ((Bits)sums << 7)));
  }
}

KERNEL void multiply_bytes_i8mm(const MicrokernelArgs *args) {
  multiply_panel(args, (WordDot){add_mixed_bytes, .passes = 1});
}
KERNEL void multiply_bf16(const MicrokernelArgs *args) { multiply_panel(args, (WordDot){add_bf16_pairs, .passes = 1}); }

// These multiply the four lower halves of each operand, or the four upper ones, and add in float32.
ARM_DOT(add_lower_halves, "fp16fml", "fmlal %0.4s, %1.4h, %2.4h")
ARM_DOT(add_upper_halves, "fp16fml", "fmlal2 %0.4s, %1.4h, %2.4h")

// Even and odd k have sums of their own, so the registers hold half as many rows as for other words.
VECTOR_LOOP void multiply_f16_rows(const MicrokernelArgs *args, int first, int rows, uintptr_t prefetch) {
  Ints acc[MICRO_ROWS / 2][PANEL_VECTORS][2] = {0};
  const LooseFloat *b = args->b;
  for (ptrdiff_t tap = 0; tap < args->taps; tap++) {
    const LooseWord *a[MICRO_ROWS / 2];
    UNROLL for (int i = 0; i < rows; i++) a[i] = (const LooseWord *)args->a[tap * args->rows + first + i];
    for (ptrdiff_t k = 0; k < args->k_size; k++, b += PANEL, prefetch += CACHE_LINE) {
      __builtin_prefetch((const void *)prefetch, 0, 2);
      UNROLL for (int i = 0; i < rows; i++) {
        Ints factor;
        __asm__("ld1r {%0.4s}, %1" : "=w"(factor) : "Q"(a[i][k])); // GCC would take a vector instruction to spread it
        UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
          acc[i][j][0] = add_lower_halves(acc[i][j][0], factor, (Ints)load(b + j * LANES), 0);
          acc[i][j][1] = add_upper_halves(acc[i][j][1], factor, (Ints)load(b + j * LANES), 0);
        }
      }
    }
  }
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
    if (j * LANES >= args->columns) continue;
    float *c = args->c + (first + i) * args->c_stride + j * LANES;
    Floats sums = (Floats)vpaddq_f32((float32x4_t)acc[i][j][0], (float32x4_t)acc[i][j][1]);
    store(c, args->accumulate ? sums + load(c) : sums);
  }
}

KERNEL void multiply_f16(const MicrokernelArgs *args) {
  size_t fetched = 0;
  int first = 0;
  for (; first + MICRO_ROWS / 2 <= args->rows; first += MICRO_ROWS / 2)
    multiply_f16_rows(args, first, MICRO_ROWS / 2, next_prefetch(args, &fetched));
  for (; first < args->rows; first++) multiply_f16_rows(args, first, 1, next_prefetch(args, &fetched));
}

// A nibble is the same number as a signed byte.
KERNEL void multiply_nibbles_dotprod(float *c, ptrdiff_t c_stride, int columns, const ByteRows *a,
                                     const QuantPanel *b) {
  multiply_nibbles(c, c_stride, columns, a, b, (WordDot){add_signed_bytes, .passes = 1});
}

#define NIBBLE_KERNELS .quantize_rows = quantize_rows, .multiply_nibbles = multiply_nibbles_dotprod

const Simd *simd_dotprod(void) {
  enum { DOT_PRODUCT = 1 << 20 };
  static const Simd DOT_KERNELS =
      KERNEL_TABLE("dotprod", .multiply[GEMM_U8_I8] = multiply_bytes_dotprod, NIBBLE_KERNELS);
  return getauxval(AT_HWCAP) & DOT_PRODUCT ? &DOT_KERNELS : NULL;
}

const Simd *simd_fhm(void) {
  enum { HALF_PRODUCTS = 1 << 23 };
  static const Simd HALF_KERNELS = KERNEL_TABLE("fhm", .multiply[GEMM_U8_I8] = multiply_bytes_dotprod,
                                                .multiply[GEMM_F16] = multiply_f16, NIBBLE_KERNELS);
  return simd_dotprod() && getauxval(AT_HWCAP) & HALF_PRODUCTS ? &HALF_KERNELS : NULL;
}

const Simd *simd_i8mm(void) {
  enum { I8MM_AND_BF16 = 3 << 13 };
  static const Simd MIXED_KERNELS =
      KERNEL_TABLE("i8mm", .multiply[GEMM_U8_I8] = multiply_bytes_i8mm, .multiply[GEMM_BF16] = multiply_bf16,
                   .multiply[GEMM_F16] = multiply_f16, NIBBLE_KERNELS);
  return simd_fhm() && (getauxval(AT_HWCAP2) & I8MM_AND_BF16) == I8MM_AND_BF16 ? &MIXED_KERNELS : NULL;
}
#endif
#endif
