// GEMM microkernels on the tile registers of Intel's AMX: up to two by two tiles of results, over 16 words of K at a
// time.
#ifndef TERCEL_DEVICE_CPU_SIMD_AMX_H
#define TERCEL_DEVICE_CPU_SIMD_AMX_H

#include <cpuid.h>
#include <immintrin.h>

#include "device/cpu/simd/gemm.h"

#define AMX_TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,amx-tile,amx-int8,amx-bf16")))

// Compilers and assemblers older than those of 2023 lack this instruction, tdpfp16ps.
#define MULTIPLY_F16_TILES(c, a, b)                                                                                    \
  __asm__ volatile(".byte 0xc4, 0xe2, 0x7b - 8 * " #b ", 0x5c, 0xc0 + 8 * " #c " + " #a : :)

// Tiles 0 to 3 hold results, 4 and 5 rows of a, and 6 and 7 columns of b.
#define MULTIPLY_TILES(types, c, a, b)                                                                                 \
  do {                                                                                                                 \
    if ((types) == GEMM_F16)                                                                                           \
      MULTIPLY_F16_TILES(c, a, b);                                                                                     \
    else if ((types) == GEMM_BF16)                                                                                     \
      _tile_dpbf16ps(c, a, b);                                                                                         \
    else                                                                                                               \
      _tile_dpbusd(c, a, b);                                                                                           \
  } while (0)

#define START_TILE(args, tile, from)                                                                                   \
  do {                                                                                                                 \
    if ((args)->accumulate)                                                                                            \
      _tile_loadd(tile, from, (args)->c_stride * 4);                                                                   \
    else                                                                                                               \
      _tile_zero(tile);                                                                                                \
  } while (0)

// `tail` holds the rows of b after its last whole tile.
ALWAYS_INLINE AMX_TARGET void multiply_four_tiles(const MicrokernelArgs *args, ptrdiff_t row, ptrdiff_t column,
                                                  const float *tail, GemmTypes types) {
  bool is_tall = args->rows - row > TILE_SIDE, is_wide = args->columns - column > TILE_SIDE;
  ptrdiff_t a_stride = (ptrdiff_t)round_up(args->k_size, TILE_SIDE), c_pitch = args->c_stride * 4;
  float *upper = args->c + row * args->c_stride + column, *lower = upper + TILE_SIDE * args->c_stride;
  START_TILE(args, 0, upper);
  if (is_wide) START_TILE(args, 1, upper + TILE_SIDE);
  if (is_tall) START_TILE(args, 2, lower);
  if (is_tall && is_wide) START_TILE(args, 3, lower + TILE_SIDE);
  for (ptrdiff_t k = 0; k < args->k_size; k += TILE_SIDE) {
    const LooseFloat *a = args->a[0] + row * a_stride + k;
    const LooseFloat *b = (k + TILE_SIDE > args->k_size ? tail : args->b + k * PANEL) + column;
    _tile_loadd(4, a, a_stride * 4);
    _tile_loadd(6, b, PANEL * 4);
    MULTIPLY_TILES(types, 0, 4, 6);
    if (is_wide) {
      _tile_loadd(7, b + TILE_SIDE, PANEL * 4);
      MULTIPLY_TILES(types, 1, 4, 7);
    }
    if (!is_tall) continue;
    _tile_loadd(5, a + TILE_SIDE * a_stride, a_stride * 4);
    MULTIPLY_TILES(types, 2, 5, 6);
    if (is_wide) MULTIPLY_TILES(types, 3, 5, 7);
  }
  _tile_stored(0, upper, c_pitch);
  if (is_wide) _tile_stored(1, upper + TILE_SIDE, c_pitch);
  if (is_tall) _tile_stored(2, lower, c_pitch);
  if (is_tall && is_wide) _tile_stored(3, lower + TILE_SIDE, c_pitch);
}

ALWAYS_INLINE AMX_TARGET void multiply_tiles(MicrokernelArgs args, GemmTypes types) {
  static const struct {
    uint8_t palette, unused[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } SHAPES = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  _Alignas(CACHE_LINE) float tail[TILE_SIDE * PANEL];
  size_t rest = (size_t)(args.k_size % TILE_SIDE) * PANEL;
  if (rest) {
    memcpy(tail, args.b + (size_t)args.k_size * PANEL - rest, rest * sizeof(float));
    memset(tail + rest, 0, sizeof tail - rest * sizeof(float));
  }
  __asm__ volatile("" : : "r"(tail) : "memory"); // GCC does not know that tile loads read memory
  _tile_loadconfig(&SHAPES);
  for (ptrdiff_t row = 0; row < args.rows; row += (ptrdiff_t)2 * TILE_SIDE)
    for (ptrdiff_t column = 0; column < args.columns; column += (ptrdiff_t)2 * TILE_SIDE)
      multiply_four_tiles(&args, row, column, tail, types);
  _tile_release();
  __asm__ volatile("" : : "r"(tail) : "memory");
}

static AMX_TARGET void multiply_byte_tiles(const MicrokernelArgs *args) { multiply_tiles(*args, GEMM_U8_I8); }
static AMX_TARGET void multiply_bf16_tiles(const MicrokernelArgs *args) { multiply_tiles(*args, GEMM_BF16); }
static AMX_TARGET void multiply_f16_tiles(const MicrokernelArgs *args) { multiply_tiles(*args, GEMM_F16); }

KERNEL void gather_rows(float *to, ptrdiff_t stride, const LooseFloat *const *rows, int count, int length) {
  for (int row = 0; row < count; row++, to += stride) {
    const LooseFloat *from = rows[row];
    for (int k = 0; k < length; k += LANES)
      store_part(to + k, load_part(from + k, MIN(LANES, length - k)), MIN(LANES, length - k));
  }
}

// Linux saves the tile registers only for a process that has asked it to.
static bool may_use_amx(void) {
  enum { BF16_TILE_INT8 = 13 << 22, ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || (edx & BF16_TILE_INT8) != BF16_TILE_INT8) return false;
  long status = ARCH_PRCTL;
  __asm__ volatile("syscall"
                   : "+a"(status)
                   : "D"((long)REQUEST_PERMISSION), "S"((long)TILE_DATA)
                   : "rcx", "r11", "memory");
  return status == 0;
}

static bool has_amx_fp16(void) {
  enum { AMX_FP16 = 1 << 21 };
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & AMX_FP16;
}

#endif
