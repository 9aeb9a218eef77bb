// Element-wise kernels whose operands and results stay bytes, as masks and images are.
#ifndef TERCEL_DEVICE_CPU_SIMD_BYTES_H
#define TERCEL_DEVICE_CPU_SIMD_BYTES_H

#include "device/cpu/simd/vector.h"

enum { FEW_BYTES = 16 }; // the vectors of short rows

// Few bytes, or many copies of one.
static TARGET __attribute__((noinline)) void spread_bytes(char *to, const char *from, bool wide, int count) {
  if (wide)
    memcpy(to, from, (size_t)count);
  else
    memset(to, *from, sizeof(Floats));
}

// The last vector of a row overlaps the one before it, and is computed first because the result may replace an operand.
VECTOR_LOOP void map_bytes(CpuTile result, const TileOperand *operands,
                           void (*apply)(char *, const char *, const char *), int lanes) {
  char copies[2][sizeof(Floats)] = {0}, end[sizeof(Floats)];
  ptrdiff_t last = MAX(result.columns - lanes, 0), masks[2];
  for (int row = 0; row < result.rows; row++, result.data += result.pitch) {
    const char *from[2];
    UNROLL for (int i = 0; i < 2; i++) {
      from[i] = operands[i].data + row * operands[i].pitch;
      masks[i] = operands[i].wide ? -1 : 0;
      if (operands[i].wide && result.columns >= lanes) continue;
      if (!row || operands[i].pitch) spread_bytes(copies[i], from[i], operands[i].wide, result.columns);
      from[i] = copies[i];
    }
    apply(end, from[0] + (last & masks[0]), from[1] + (last & masks[1]));
    for (ptrdiff_t at = 0; at < last; at += lanes)
      apply(result.data + at, from[0] + (at & masks[0]), from[1] + (at & masks[1]));
    if (result.columns >= lanes)
      memcpy(result.data + last, end, (size_t)lanes);
    else
      spread_bytes(result.data, end, true, result.columns);
  }
}

#define BYTE_FUNCTION(name, Type, bytes, expression)                                                                   \
  VECTOR void name(char *to, const char *first, const char *second) {                                                  \
    typedef Type Lanes __attribute__((vector_size(bytes)));                                                            \
    Lanes a, b;                                                                                                        \
    memcpy(&a, first, sizeof a), memcpy(&b, second, sizeof b);                                                         \
    a = (Lanes)(expression);                                                                                           \
    memcpy(to, &a, sizeof a);                                                                                          \
  }

// `expression` is in terms of the vectors a and b.
#define BYTE_KERNEL(name, Type, expression)                                                                            \
  BYTE_FUNCTION(name##_short, Type, FEW_BYTES, expression)                                                             \
  BYTE_FUNCTION(name##_long, Type, sizeof(Floats), expression)                                                         \
  KERNEL void name(const CpuTile *result, const TileOperand *operands) {                                               \
    if (sizeof(Floats) > FEW_BYTES && result->columns >= (int)sizeof(Floats))                                          \
      map_bytes(*result, operands, name##_long, sizeof(Floats));                                                       \
    else                                                                                                               \
      map_bytes(*result, operands, name##_short, FEW_BYTES);                                                           \
  }

#define BYTES_WHERE(mask, a, b) (((Lanes)(mask) & (a)) | (~(Lanes)(mask) & (b)))

BYTE_KERNEL(byte_add, uint8_t, a + b)
BYTE_KERNEL(byte_sub, uint8_t, a - b)
BYTE_KERNEL(byte_and, uint8_t, (a & b))
BYTE_KERNEL(byte_or, uint8_t, a | b)
BYTE_KERNEL(byte_xor, uint8_t, a ^ b)
BYTE_KERNEL(byte_eq, uint8_t, (a == b) & 1)
BYTE_KERNEL(u8_lt, uint8_t, (a < b) & 1)
BYTE_KERNEL(u8_min, uint8_t, BYTES_WHERE(a < b, a, b))
BYTE_KERNEL(u8_max, uint8_t, BYTES_WHERE(a > b, a, b))
BYTE_KERNEL(i8_lt, int8_t, (a < b) & 1)
BYTE_KERNEL(i8_min, int8_t, BYTES_WHERE(a < b, a, b))
BYTE_KERNEL(i8_max, int8_t, BYTES_WHERE(a > b, a, b))

#endif
