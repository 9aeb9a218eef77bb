// The vector kernels for AVX2 with FMA, with and without AVX-VNNI.
#include "device/cpu/simd/simd.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define SIMD_NAME "avx2"
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define PANEL_VECTORS 2
#define FUSED_DOUBLES _mm256_fmadd_pd
#define ROOT_OF_DOUBLES _mm256_sqrt_pd
#define BLEND(mask, a, b) _mm256_blendv_ps(b, a, (__m256)(mask))
#define ANY_LANE(mask) _mm256_movemask_ps((__m256)(mask))
#define NEAREST_INTEGER(x) _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
#define LOAD_BYTES(from) _mm256_cvtepu8_epi32(_mm_loadl_epi64(from))
#define LOAD_SHORTS(from) _mm256_cvtepu16_epi32(_mm_loadu_si128(from))
#define LOAD_GROUPS(from) _mm256_loadu2_m128((const float *)(from)[1], (const float *)(from)[0])
#define PERMUTE_LANES(x, order) _mm256_permutevar8x32_ps(x, (__m256i)(order))
#define BYTE_PAIR_PRODUCTS(a, b) _mm256_maddubs_epi16((__m256i)(a), (__m256i)(b))
#define ANY_BIT(x) (!_mm256_testz_si256((__m256i)(x), (__m256i)(x)))
#define BYTES_ABOVE(a, b) _mm256_subs_epu8((__m256i)(a), (__m256i)(b))
#define LANE_BITS(mask) (unsigned)ANY_LANE(mask)
#define LOW_BYTES(x) low_bytes((__m256i)(x))
#define PACK_LEVELS(to, pitch, steps, zero, least) pack_levels(to, pitch, steps, (__m256i)(zero), (__m256i)(least))
#define LOOK_UP_ROWS look_up_rows
#define F16_FROM_FLOATS(x) _mm256_cvtepu16_epi32(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT))
#define FLOATS_FROM_F16(x) _mm256_cvtph_ps((__m128i)(x))

static inline TARGET long long low_bytes(__m256i x) {
  __m256i words = _mm256_shuffle_epi8(x, _mm256_set1_epi32(0x0c080400));
  return _mm_unpacklo_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1))[0];
}

static inline TARGET void pack_levels(char *to, ptrdiff_t pitch, const __m256 *steps, __m256i zero, __m256i least) {
  __m256i first = _mm256_packs_epi32(_mm256_cvtps_epi32(steps[0]), _mm256_cvtps_epi32(steps[1]));
  __m256i second = _mm256_packs_epi32(_mm256_cvtps_epi32(steps[2]), _mm256_cvtps_epi32(steps[3]));
  __m256i bytes = _mm256_packus_epi16(_mm256_adds_epi16(first, zero), _mm256_adds_epi16(second, zero));
  bytes = _mm256_permutevar8x32_epi32(_mm256_max_epu8(bytes, least), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  __m128i upper = _mm256_extracti128_si256(bytes, 1);
  _mm_storel_epi64((void *)to, _mm256_castsi256_si128(bytes));
  _mm_storeh_pi((void *)(to + pitch), (__m128)_mm256_castsi256_si128(bytes));
  _mm_storel_epi64((void *)(to + 2 * pitch), upper);
  _mm_storeh_pi((void *)(to + 3 * pitch), (__m128)upper);
}

// A shuffle looks up sixteen entries, and gives zero for a negative byte. So each half of the table is held as the
// differences of its parts, and a byte collects those up to its own. This takes each row's whole groups of 16 bytes.
static inline TARGET void look_up_rows(const CpuTile *shared, TileOperand in, const uint8_t *table) {
  CpuTile tile = *shared;
  __m256i differences[16];
  for (int i = 0; i < 16; i++) {
    __m128i part = _mm_loadu_si128((const __m128i *)table + i);
    if (i % 8) part ^= _mm_loadu_si128((const __m128i *)table + i - 1);
    differences[i] = _mm256_broadcastsi128_si256(part);
  }
  int whole = tile.columns / 16 * 16;
  for (ptrdiff_t row = 0, column = 0; whole && row < tile.rows;) {
    ptrdiff_t from[2] = {0}, to[2] = {0};
    for (int i = 0; i < 2; i++) {
      from[i] = row < tile.rows ? row * in.pitch + column : from[0];
      to[i] = row < tile.rows ? row * tile.pitch + column : to[0];
      column += 16;
      if (column == whole) column = 0, row++;
    }
    __m256i bytes = _mm256_loadu2_m128i((const void *)(in.data + from[1]), (const void *)(in.data + from[0]));
    __m256i halves[] = {bytes, bytes ^ _mm256_set1_epi8(INT8_MIN)}, found[2] = {0};
    _Pragma("GCC unroll 16") for (int i = 0; i < 16; i++) {
      found[i % 2] ^= _mm256_shuffle_epi8(differences[i % 2 * 8 + i / 2], halves[i % 2]);
      halves[i % 2] = _mm256_subs_epi8(halves[i % 2], _mm256_set1_epi8(16));
    }
    _mm256_storeu2_m128i((void *)(tile.data + to[1]), (void *)(tile.data + to[0]), found[0] ^ found[1]);
  }
}

#include "device/cpu/simd/table.h"

VECTOR Floats splat(float x) { return _mm256_set1_ps(x); }
VECTOR Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
VECTOR Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
VECTOR Floats if_greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
VECTOR Floats if_less(Floats a, Floats b) { return _mm256_min_ps(a, b); }
VECTOR Floats load_part(const void *from, int count) { return _mm256_maskload_ps(from, (__m256i)first_lanes(count)); }

// A masked store takes a dozen cycles on AMD's processors.
VECTOR void store_part(void *to, Floats x, int count) {
  char *at = to;
  __m128 rest = _mm256_castps256_ps128(x);
  if (count & 8) store(at, x);
  if (count & 4) memcpy(at, &rest, 16), at += 16, rest = _mm256_extractf128_ps(x, 1);
  if (count & 2) memcpy(at, &rest, 8), at += 8, rest = _mm_movehl_ps(rest, rest);
  if (count & 1) memcpy(at, &rest, 4);
}

// There is just one register for a product, and compilers spill sums to compute several at once.
VECTOR Ints add_pair_products(Ints sums, SignedPairs a, SignedPairs b) {
  Ints products;
  __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
  return sums;
}

const Simd *simd_avx2(void) {
  unsigned eax, ebx, ecx, edx;
  bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c ? &KERNELS : NULL;
}
#else
const Simd *simd_avx2(void) { return NULL; }
#endif

// Compilers know AVX-VNNI from GCC 11 and Clang 12 on.
#if defined(__x86_64__) && defined(bit_AVXVNNI)
#define VNNI_TARGET __attribute__((target("avx2,fma,f16c,avxvnni")))

static inline VNNI_TARGET Ints add_bytes_vnni(Ints sums, Ints a, Ints b, int pass) {
  (void)pass;
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
}

static VNNI_TARGET __attribute__((flatten)) void multiply_bytes_vnni(const MicrokernelArgs *args) {
  multiply_panel(args, (WordDot){add_bytes_vnni, .passes = 1});
}

static VNNI_TARGET __attribute__((flatten)) void multiply_nibbles_vnni(float *c, ptrdiff_t c_stride, int columns,
                                                                       const ByteRows *a, const QuantPanel *b) {
  multiply_nibbles(c, c_stride, columns, a, b, (WordDot){add_bytes_vnni, .passes = 1});
}

VECTOR Ints stack_bytes(Ints words, const char *bytes, int place) {
  Bits order = (Bits)lane_numbers() << 8 * place | ~(0xffU << 8 * place); // a set top bit gives zero
  return words |
         (Ints)_mm256_shuffle_epi8(_mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)bytes)), (__m256i)order);
}

static VNNI_TARGET __attribute__((flatten)) void depthwise_vnni(const DepthwiseArgs *args) {
  depthwise_dots(args, stack_bytes, (WordDot){add_bytes_vnni, .passes = 1});
}

static const Simd VNNI_KERNELS =
    KERNEL_TABLE("avxvnni", .multiply[GEMM_U8_I8] = multiply_bytes_vnni, .depthwise_bytes = depthwise_vnni,
                 .quantize_rows = quantize_rows, .multiply_nibbles = multiply_nibbles_vnni);

// Clang's __builtin_cpu_supports learnt this feature only much later.
const Simd *simd_avx_vnni(void) {
  unsigned eax, ebx, ecx, edx;
  return simd_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1U ? &VNNI_KERNELS : NULL;
}
#else
const Simd *simd_avx_vnni(void) { return NULL; }
#endif
