// The vector kernels for AVX-512, and for its extensions VNNI, BF16 and AMX.
#include "device/cpu/simd/simd.h"

#ifdef __x86_64__
#include <immintrin.h>

#define SIMD_NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#define LANES 16
#define PANEL_VECTORS 4
#define FUSED_DOUBLES _mm512_fmadd_pd
#define ROOT_OF_DOUBLES _mm512_sqrt_pd
#define TIMES_POWER_OF_TWO _mm512_scalef_ps
#define UNLESS_NAN(op, a, b) _mm512_mask_##op##_ps(a, _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q), a, b)
#define ANY_LANE(mask) _mm512_movepi32_mask((__m512i)(mask))
#define NEAREST_INTEGER(x) _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
#define LOAD_BYTES(from) _mm512_cvtepu8_epi32(_mm_loadu_si128(from))
#define LOAD_SHORTS(from) _mm512_cvtepu16_epi32(_mm256_loadu_si256(from))
#define SOME_LANES(count) (__mmask16)((1U << (count)) - 1)
#define INSERT_GROUP(x, from, place)                                                                                   \
  _mm512_mask_broadcast_f32x4(x, 15U << 4 * (place), _mm_loadu_ps((const float *)(from)[place]))
#define LOAD_GROUPS(from)                                                                                              \
  INSERT_GROUP(                                                                                                        \
      INSERT_GROUP(INSERT_GROUP(_mm512_castps128_ps512(_mm_loadu_ps((const float *)*(from))), from, 1), from, 2),      \
      from, 3)
#define STORE_SOME_BYTES(to, x, count, size)                                                                           \
  ((size) == 1 ? _mm_mask_storeu_epi8(to, SOME_LANES(count), _mm512_cvtepi32_epi8((__m512i)(x)))                       \
               : _mm256_mask_storeu_epi16(to, SOME_LANES(count), _mm512_cvtepi32_epi16((__m512i)(x))))
#define PERMUTE_LANES(x, order) _mm512_permutexvar_ps((__m512i)(order), x)
#define BYTE_PAIR_PRODUCTS(a, b) _mm512_maddubs_epi16((__m512i)(a), (__m512i)(b))
#define ANY_BIT(x) _mm512_test_epi32_mask((__m512i)(x), (__m512i)(x))
#define BYTES_ABOVE(a, b) _mm512_subs_epu8((__m512i)(a), (__m512i)(b))
#define LANE_BITS(mask) (unsigned)ANY_LANE(mask)
#define LOW_BYTES(x) _mm512_cvtepi32_epi8((__m512i)(x))
#define PACK_LEVELS(to, pitch, steps, zero, least) pack_levels(to, pitch, steps, (__m512i)(zero), (__m512i)(least))
#define F16_FROM_FLOATS(x) _mm512_cvtepu16_epi32(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT))
#define FLOATS_FROM_F16(x) _mm512_cvtph_ps((__m256i)(x))
#define LOOK_UP_BYTES(table, x) bytes_of_table((const __m512i *)(table), (__m512i)(x))

static inline TARGET __m512i bytes_of_table(const __m512i *table, __m512i x) {
  __m512i word = _mm512_srli_epi32(x, 2), halves[2];
  for (int i = 0; i < 2; i++)
    halves[i] =
        _mm512_permutex2var_epi32(_mm512_loadu_si512(table + 2 * i), word, _mm512_loadu_si512(table + 2 * i + 1));
  __m512i words = _mm512_mask_blend_epi32(_mm512_test_epi32_mask(x, _mm512_set1_epi32(128)), halves[0], halves[1]);
  return _mm512_rorv_epi32(words, _mm512_slli_epi32(x, 3));
}

static inline TARGET void pack_levels(char *to, ptrdiff_t pitch, const __m512 *steps, __m512i zero, __m512i least) {
  __m512i first = _mm512_packs_epi32(_mm512_cvtps_epi32(steps[0]), _mm512_cvtps_epi32(steps[1]));
  __m512i second = _mm512_packs_epi32(_mm512_cvtps_epi32(steps[2]), _mm512_cvtps_epi32(steps[3]));
  __m512i bytes = _mm512_packus_epi16(_mm512_adds_epi16(first, zero), _mm512_adds_epi16(second, zero));
  __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  bytes = _mm512_permutexvar_epi32(order, _mm512_max_epu8(bytes, least));
  _mm_storeu_si128((void *)to, _mm512_castsi512_si128(bytes));
  _mm_storeu_si128((void *)(to + pitch), _mm512_extracti32x4_epi32(bytes, 1));
  _mm_storeu_si128((void *)(to + 2 * pitch), _mm512_extracti32x4_epi32(bytes, 2));
  _mm_storeu_si128((void *)(to + 3 * pitch), _mm512_extracti32x4_epi32(bytes, 3));
}

#include "device/cpu/simd/table.h"

VECTOR Floats splat(float x) { return _mm512_set1_ps(x); }
VECTOR Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
VECTOR Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
VECTOR Floats if_greater(Floats a, Floats b) { return _mm512_max_ps(a, b); }
VECTOR Floats if_less(Floats a, Floats b) { return _mm512_min_ps(a, b); }
VECTOR Floats load_part(const void *from, int count) { return _mm512_maskz_loadu_ps(SOME_LANES(count), from); }
VECTOR void store_part(void *to, Floats x, int count) { _mm512_mask_storeu_ps(to, SOME_LANES(count), x); }

VECTOR Ints add_pair_products(Ints sums, SignedPairs a, SignedPairs b) {
  return (Ints)((Bits)sums + (Bits)_mm512_madd_epi16((__m512i)a, (__m512i)b));
}

#define VNNI_TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,avx512vnni")))

static inline VNNI_TARGET Ints add_bytes_vnni(Ints sums, Ints a, Ints b, int pass) {
  (void)pass;
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

static VNNI_TARGET __attribute__((flatten)) void multiply_bytes_vnni(const MicrokernelArgs *args) {
  multiply_panel(args, (WordDot){add_bytes_vnni, .passes = 1});
}

static VNNI_TARGET __attribute__((flatten)) void multiply_nibbles_vnni(float *c, ptrdiff_t c_stride, int columns,
                                                                       const ByteRows *a, const QuantPanel *b) {
  multiply_nibbles(c, c_stride, columns, a, b, (WordDot){add_bytes_vnni, .passes = 1});
}

VECTOR Ints stack_bytes(Ints words, const char *bytes, int place) {
  __m512i copies = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)bytes));
  __m512i order = (__m512i)(lane_numbers() * 0x01010101);
  return (Ints)_mm512_mask_shuffle_epi8((__m512i)words, 0x1111111111111111U << place, copies, order);
}

static VNNI_TARGET __attribute__((flatten)) void depthwise_vnni(const DepthwiseArgs *args) {
  depthwise_dots(args, stack_bytes, (WordDot){add_bytes_vnni, .passes = 1});
}

#define BYTE_KERNELS                                                                                                   \
  .depthwise_bytes = depthwise_vnni, .quantize_rows = quantize_rows, .multiply_nibbles = multiply_nibbles_vnni

static const Simd VNNI_KERNELS = KERNEL_TABLE("avx512vnni", .multiply[GEMM_U8_I8] = multiply_bytes_vnni, BYTE_KERNELS);

const Simd *simd_avx512(void) {
  bool present = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return present ? &KERNELS : NULL;
}

const Simd *simd_avx512_vnni(void) {
  return simd_avx512() && __builtin_cpu_supports("avx512vnni") ? &VNNI_KERNELS : NULL;
}
#else
const Simd *simd_avx512_vnni(void) { return NULL; }
const Simd *simd_avx512(void) { return NULL; }
#endif

// Compilers know both of these from GCC 11 and Clang 12 on.
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12) && !defined(_MSC_VER)
#define BF16_TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,avx512bf16")))

static inline BF16_TARGET Ints add_bf16_pairs(Ints sums, Ints a, Ints b, int pass) {
  (void)pass;
  return (Ints)_mm512_dpbf16_ps((__m512)sums, (__m512bh)a, (__m512bh)b);
}

static BF16_TARGET __attribute__((flatten)) void multiply_bf16(const MicrokernelArgs *args) {
  multiply_panel(args, (WordDot){add_bf16_pairs, .passes = 1});
}

const Simd *simd_avx512_bf16(void) {
  static const Simd BF16_KERNELS = KERNEL_TABLE("avx512bf16", .multiply[GEMM_U8_I8] = multiply_bytes_vnni,
                                                .multiply[GEMM_BF16] = multiply_bf16, BYTE_KERNELS);
  return simd_avx512_vnni() && __builtin_cpu_supports("avx512bf16") ? &BF16_KERNELS : NULL;
}
#else
const Simd *simd_avx512_bf16(void) { return NULL; }
#endif

#ifdef HAS_AMX_KERNELS
#include "device/cpu/simd/amx.h"

#define TILE_KERNELS                                                                                                   \
  .multiply_bytes_by_rows = multiply_bytes_vnni, .multiply[GEMM_U8_I8] = multiply_byte_tiles,                          \
  .multiply[GEMM_BF16] = multiply_bf16_tiles, .gather_rows = gather_rows, BYTE_KERNELS

const Simd AMX_FP16_KERNELS = KERNEL_TABLE("amxfp16", .multiply[GEMM_F16] = multiply_f16_tiles, TILE_KERNELS);

const Simd *simd_amx(void) {
  static const Simd AMX_KERNELS = KERNEL_TABLE("amx", TILE_KERNELS);
  return simd_avx512_vnni() && may_use_amx() ? &AMX_KERNELS : NULL;
}

const Simd *simd_amx_fp16(void) { return simd_amx() && has_amx_fp16() ? &AMX_FP16_KERNELS : NULL; }
#else
const Simd *simd_amx(void) { return NULL; }
const Simd *simd_amx_fp16(void) { return NULL; }
#endif
