// Element-wise kernels with 64-bit operands, results or intermediate values. Most are plain loops over blocks of a
// fixed length, which compilers turn into vector code where the instruction set has the operation.
#ifndef TERCEL_DEVICE_CPU_SIMD_WIDE_H
#define TERCEL_DEVICE_CPU_SIMD_WIDE_H

#include "device/cpu/simd/map.h"

#ifdef __clang__
#define INDEPENDENT
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

// A vector of the narrower type, or eight elements.
#define BLOCK_OF(From, To) (int)MAX(sizeof(Floats) / MIN(sizeof(From), sizeof(To)), 8)

// `expression` is in terms of the last two operands a and b, and of the condition c if there are three. The last block
// of a row overlaps the one before it, and is computed first because the result may replace an operand.
#ifdef __wasm__ // whose vectors would hold only two elements
#define BLOCK_KERNEL(name, arity, From, To, expression)                                                                \
  static void name(const CpuTile *result, const TileOperand *operands) {                                               \
    typedef From LooseFrom __attribute__((aligned(1), may_alias));                                                     \
    typedef To LooseTo __attribute__((aligned(1), may_alias));                                                         \
    CpuTile tile = *result;                                                                                            \
    TileOperand in[] = {operands[0], operands[(arity) > 2], operands[(arity)-1]};                                      \
    for (int row = 0; row < tile.rows; row++) {                                                                        \
      _Pragma("clang loop vectorize(disable)") for (int i = 0; i < tile.columns; i++) {                                \
        int32_t c = (arity) > 2 ? ((const LooseWord *)(in[0].data + row * in[0].pitch))[in[0].wide * i] : 0;           \
        From a = ((const LooseFrom *)(in[1].data + row * in[1].pitch))[in[1].wide * i];                                \
        From b = ((const LooseFrom *)(in[2].data + row * in[2].pitch))[in[2].wide * i];                                \
        (void)c, (void)b;                                                                                              \
        ((LooseTo *)(tile.data + row * tile.pitch))[i] = (To)(expression);                                             \
      }                                                                                                                \
    }                                                                                                                  \
  }
#else
#define BLOCK_KERNEL(name, arity, From, To, expression)                                                                \
  VECTOR To name##_element(int32_t c, From a, From b) {                                                                \
    (void)c, (void)b;                                                                                                  \
    return (To)(expression);                                                                                           \
  }                                                                                                                    \
  VECTOR void name##_block(void *to, const LooseWord *c, const void *a, const void *b) {                               \
    typedef From LooseFrom __attribute__((aligned(1), may_alias));                                                     \
    typedef To LooseTo __attribute__((aligned(1), may_alias));                                                         \
    INDEPENDENT for (int i = 0; i < BLOCK_OF(From, To); i++)((LooseTo *)to)[i] = name##_element(                       \
        (arity) > 2 ? c[i] : 0, ((const LooseFrom *)a)[i], (arity) > 1 ? ((const LooseFrom *)b)[i] : 0);               \
  }                                                                                                                    \
  KERNEL void name(const CpuTile *result, const TileOperand *operands) {                                               \
    typedef From LooseFrom __attribute__((aligned(1), may_alias));                                                     \
    typedef To LooseTo __attribute__((aligned(1), may_alias));                                                         \
    CpuTile tile = *result;                                                                                            \
    TileOperand in[] = {operands[0], operands[(arity) > 2], operands[(arity)-1]};                                      \
    enum { BLOCK = BLOCK_OF(From, To) };                                                                               \
    int spread = MIN(BLOCK, tile.columns);                                                                             \
    for (int row = 0; row < tile.rows; row++) {                                                                        \
      LooseTo *to = (LooseTo *)(tile.data + row * tile.pitch);                                                         \
      const LooseWord *c = (const LooseWord *)(in[0].data + row * in[0].pitch);                                        \
      const LooseFrom *a = (const LooseFrom *)(in[1].data + row * in[1].pitch);                                        \
      const LooseFrom *b = (const LooseFrom *)(in[2].data + row * in[2].pitch);                                        \
      int32_t same_c[BLOCK];                                                                                           \
      From same_a[BLOCK], same_b[BLOCK];                                                                               \
      for (int i = 0; (arity) > 2 && !in[0].wide && i < spread; i++) same_c[i] = *c;                                   \
      for (int i = 0; !in[1].wide && i < spread; i++) same_a[i] = *a;                                                  \
      for (int i = 0; (arity) > 1 && !in[2].wide && i < spread; i++) same_b[i] = *b;                                   \
      c = in[0].wide ? c : same_c, a = in[1].wide ? a : same_a, b = in[2].wide ? b : same_b;                           \
      for (int i = 0; tile.columns < BLOCK && i < tile.columns; i++)                                                   \
        to[i] = name##_element((arity) > 2 ? c[i] : 0, a[i], (arity) > 1 ? b[i] : 0);                                  \
      if (tile.columns < BLOCK) continue;                                                                              \
      To end[BLOCK];                                                                                                   \
      ptrdiff_t last = tile.columns - BLOCK;                                                                           \
      name##_block(end, c + in[0].wide * last, a + in[1].wide * last, b + in[2].wide * last);                          \
      for (ptrdiff_t at = 0; at < last; at += BLOCK) {                                                                 \
        name##_block(to + at, c, a, b);                                                                                \
        c += in[0].wide ? BLOCK : 0, a += in[1].wide ? BLOCK : 0, b += in[2].wide ? BLOCK : 0;                         \
      }                                                                                                                \
      memcpy(to + last, end, sizeof end);                                                                              \
    }                                                                                                                  \
  }
#endif

// A quotient of int32 values is exact in float64, whose division is a vector instruction. The divisor is neither 0 nor
// -1.
VECTOR int32_t plain_quotient(int32_t a, int32_t b) { return (int32_t)((double)a / b); }

VECTOR uint32_t integer_quotient(int32_t a, int32_t b) {
  uint32_t special = -(uint32_t)((uint32_t)b + 1 <= 1), change = ((uint32_t)b - 1) & special;
  return (uint32_t)plain_quotient(a, (int32_t)((uint32_t)b - change)) * (1 + change);
}

VECTOR uint64_t long_quotient(int64_t a, int64_t b) {
  if ((uint64_t)b + 1 <= 1) return (uint64_t)a * (uint64_t)b;
  return (uint64_t)(a | b) >> 32 ? (uint64_t)(a / b) : (uint32_t)a / (uint32_t)b;
}

// These are free of branches, so that they become vector code.
VECTOR double zero_unless_below(double x, double limit) {
  uint64_t bits;
  memcpy(&bits, &x, sizeof bits);
  bits &= -(uint64_t)(fabs(x) < limit);
  memcpy(&x, &bits, sizeof bits);
  return x;
}

VECTOR uint64_t chosen_bits(bool takes_first, double a, double b) {
  uint64_t first, second, mask = -(uint64_t)takes_first;
  memcpy(&first, &a, sizeof a);
  memcpy(&second, &b, sizeof b);
  return (first & mask) | (second & ~mask);
}

VECTOR uint64_t saturated_long(double x) {
  return (uint64_t)(int64_t)zero_unless_below(x, 0x1p63) | -(uint64_t)(x >= 0x1p63) >> 1 |
         (uint64_t)(x <= -0x1p63) << 63;
}

VECTOR uint64_t saturated_unsigned_long(double x) {
  uint64_t is_high = -(uint64_t)(x >= 0x1p63), is_low = -(uint64_t)((x > 0) & (x < 0x1p63));
  return (saturated_long(x) & is_low) | ((saturated_long(x - 0x1p63) | UINT64_C(1) << 63) & is_high);
}

VECTOR uint32_t saturated_integer(double x) {
  return (uint32_t)(int32_t)zero_unless_below(x, 0x1p31) | -(uint32_t)(x >= 0x1p31) >> 1 |
         (uint32_t)(x <= -0x1p31) << 31;
}

VECTOR uint32_t odd_float_bits(double x) {
  float nearest = (float)x;
  uint32_t bits, is_above = fabs((double)nearest) > fabs(x), is_below = fabs((double)nearest) < fabs(x);
  memcpy(&bits, &nearest, sizeof bits);
  return (bits - is_above) | is_above | is_below;
}

BLOCK_KERNEL(integer_div, 2, int32_t, uint32_t, integer_quotient(a, b))
BLOCK_KERNEL(integer_rem, 2, int32_t, uint32_t,
             ((uint32_t)a - integer_quotient(a, b) * (uint32_t)b) & -(uint32_t)(b != 0))
BLOCK_KERNEL(double_neg, 1, double, double, -a)
BLOCK_KERNEL(double_abs, 1, double, double, fabs(a))
BLOCK_KERNEL(double_add, 2, double, double, a + b)
BLOCK_KERNEL(double_sub, 2, double, double, a - b)
BLOCK_KERNEL(double_mul, 2, double, double, (a * b))
BLOCK_KERNEL(double_div, 2, double, double, a / b)
BLOCK_KERNEL(double_min, 2, double, uint64_t,
             chosen_bits((a < b) | (a != a), a, b)) // NOLINT(misc-redundant-expression)
BLOCK_KERNEL(double_max, 2, double, uint64_t,
             chosen_bits((a > b) | (a != a), a, b)) // NOLINT(misc-redundant-expression)
BLOCK_KERNEL(double_eq, 2, double, int32_t, a == b)
BLOCK_KERNEL(double_lt, 2, double, int32_t, a < b)
BLOCK_KERNEL(double_le, 2, double, int32_t, a <= b)
BLOCK_KERNEL(long_neg, 1, uint64_t, uint64_t, -a)
BLOCK_KERNEL(long_not, 1, uint64_t, uint64_t, ~a)
BLOCK_KERNEL(long_abs, 1, uint64_t, uint64_t, (int64_t)a < 0 ? -a : a)
BLOCK_KERNEL(long_add, 2, uint64_t, uint64_t, a + b)
BLOCK_KERNEL(long_sub, 2, uint64_t, uint64_t, a - b)
BLOCK_KERNEL(long_mul, 2, uint64_t, uint64_t, (a * b))
BLOCK_KERNEL(long_div, 2, int64_t, uint64_t, long_quotient(a, b))
BLOCK_KERNEL(long_rem, 2, int64_t, uint64_t, b ? (uint64_t)a - long_quotient(a, b) * (uint64_t)b : 0)
BLOCK_KERNEL(long_min, 2, int64_t, int64_t, a < b ? a : b)
BLOCK_KERNEL(long_max, 2, int64_t, int64_t, a > b ? a : b)
BLOCK_KERNEL(long_eq, 2, int64_t, int32_t, a == b)
BLOCK_KERNEL(long_lt, 2, int64_t, int32_t, a < b)
BLOCK_KERNEL(long_le, 2, int64_t, int32_t, a <= b)
BLOCK_KERNEL(long_and, 2, uint64_t, uint64_t, (a & b))
BLOCK_KERNEL(long_or, 2, uint64_t, uint64_t, a | b)
BLOCK_KERNEL(long_xor, 2, uint64_t, uint64_t, a ^ b)
BLOCK_KERNEL(long_shl, 2, uint64_t, uint64_t, a << (b & 63) & -(uint64_t)(b < 64))
BLOCK_KERNEL(long_shr, 2, int64_t, int64_t, a >> ((uint64_t)b < 64 ? b : 63))
BLOCK_KERNEL(long_select, 3, uint64_t, uint64_t, c ? a : b)
BLOCK_KERNEL(long_to_float, 1, int64_t, float, a)
BLOCK_KERNEL(long_to_double, 1, int64_t, double, a)
BLOCK_KERNEL(long_to_integer, 1, uint64_t, uint32_t, a)
BLOCK_KERNEL(integer_to_long, 1, int32_t, int64_t, a)
BLOCK_KERNEL(integer_to_double, 1, int32_t, double, a)
BLOCK_KERNEL(float_to_long, 1, float, int64_t, saturated_long(a))
BLOCK_KERNEL(float_to_double, 1, float, double, a)
BLOCK_KERNEL(unsigned_to_long, 1, uint32_t, int64_t, a)
BLOCK_KERNEL(double_to_integer, 1, double, int32_t, saturated_integer(a))
BLOCK_KERNEL(double_to_odd_float, 1, double, uint32_t, odd_float_bits(a))
BLOCK_KERNEL(double_to_float, 1, double, float, a)
BLOCK_KERNEL(double_to_unsigned_long, 1, double, uint64_t, saturated_unsigned_long(a))
BLOCK_KERNEL(double_to_long, 1, double, int64_t, saturated_long(a))

KERNEL bool copy_positions(int64_t *to, const char *positions, int count, int64_t limit) {
  typedef uint64_t Longs __attribute__((vector_size(4 * LANES)));
  Longs signs = {0};
  for (ptrdiff_t at = 0; at < count; at += LANES / 2) {
    ptrdiff_t first = MIN(at, count - LANES / 2);
    Longs some = (Longs)load(positions + first * 8);
    store(to + first, (Floats)some);
    signs |= some | ((uint64_t)limit - 1 - some);
  }
  return !any_lane(-(Ints)(signs >> 63));
}

#endif
