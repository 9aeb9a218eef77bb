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

typedef void (*ByteFunction)(char *to, const char *const *operands);

VECTOR_LOOP void apply_at(char *to, const char *const *from, const ptrdiff_t *masks, ptrdiff_t at, int arity,
                          ByteFunction apply) {
  const char *operands[3];
  UNROLL for (int i = 0; i < 3; i++) operands[i] = from[i % arity] + (at & masks[i % arity]);
  apply(to, operands);
}

// The last vector of a row overlaps the one before it, and is computed first because the result may replace an operand.
VECTOR_LOOP void map_bytes(CpuTile result, const TileOperand *operands, int arity, ByteFunction apply, int lanes) {
  char copies[3][sizeof(Floats)], end[sizeof(Floats)];
  memset(copies, 0, (size_t)arity * sizeof *copies);
  ptrdiff_t last = MAX(result.columns - lanes, 0), masks[3];
  for (int row = 0; row < result.rows; row++, result.data += result.pitch) {
    const char *from[3];
    UNROLL for (int i = 0; i < arity; i++) {
      from[i] = operands[i].data + row * operands[i].pitch;
      masks[i] = operands[i].wide ? -1 : 0;
      if (operands[i].wide && result.columns >= lanes) continue;
      if (!row || operands[i].pitch) spread_bytes(copies[i], from[i], operands[i].wide, result.columns);
      from[i] = copies[i];
    }
    apply_at(end, from, masks, last, arity, apply);
    for (ptrdiff_t at = 0; at < last; at += lanes) apply_at(result.data + at, from, masks, at, arity, apply);
    if (result.columns >= lanes)
      memcpy(result.data + last, end, (size_t)lanes);
    else
      spread_bytes(result.data, end, true, result.columns);
  }
}

#define BYTE_FUNCTION(name, Type, bytes, expression)                                                                   \
  VECTOR void name(char *to, const char *const *operands) {                                                            \
    typedef Type Lanes __attribute__((vector_size(bytes)));                                                            \
    Lanes a, b, c;                                                                                                     \
    memcpy(&a, operands[0], sizeof a), memcpy(&b, operands[1], sizeof b), memcpy(&c, operands[2], sizeof c);           \
    a = (Lanes)(expression);                                                                                           \
    memcpy(to, &a, sizeof a);                                                                                          \
  }

// `expression` is in terms of the vectors a, b and c.
#define BYTE_KERNEL(name, arity, Type, expression)                                                                     \
  BYTE_FUNCTION(name##_short, Type, FEW_BYTES, expression)                                                             \
  BYTE_FUNCTION(name##_long, Type, sizeof(Floats), expression)                                                         \
  KERNEL void name(const CpuTile *result, const TileOperand *operands) {                                               \
    if (sizeof(Floats) > FEW_BYTES && result->columns >= (int)sizeof(Floats))                                          \
      map_bytes(*result, operands, arity, name##_long, sizeof(Floats));                                                \
    else                                                                                                               \
      map_bytes(*result, operands, arity, name##_short, FEW_BYTES);                                                    \
  }

#define BYTES_WHERE(mask, a, b) (((Lanes)(mask) & (a)) | (~(Lanes)(mask) & (b)))

BYTE_KERNEL(byte_add, 2, uint8_t, a + b)
BYTE_KERNEL(byte_sub, 2, uint8_t, a - b)
BYTE_KERNEL(byte_mul, 2, uint8_t, (a * b))
BYTE_KERNEL(byte_and, 2, uint8_t, (a & b))
BYTE_KERNEL(byte_or, 2, uint8_t, a | b)
BYTE_KERNEL(byte_xor, 2, uint8_t, a ^ b)
BYTE_KERNEL(byte_eq, 2, uint8_t, (a == b) & 1)
BYTE_KERNEL(byte_select, 3, uint8_t, BYTES_WHERE(a != 0, b, c))
BYTE_KERNEL(u8_le, 2, uint8_t, (a <= b) & 1)
BYTE_KERNEL(u8_lt, 2, uint8_t, (a < b) & 1)
BYTE_KERNEL(u8_min, 2, uint8_t, BYTES_WHERE(a < b, a, b))
BYTE_KERNEL(u8_max, 2, uint8_t, BYTES_WHERE(a > b, a, b))
BYTE_KERNEL(i8_le, 2, int8_t, (a <= b) & 1)
BYTE_KERNEL(i8_lt, 2, int8_t, (a < b) & 1)
BYTE_KERNEL(i8_min, 2, int8_t, BYTES_WHERE(a < b, a, b))
BYTE_KERNEL(i8_max, 2, int8_t, BYTES_WHERE(a > b, a, b))

#endif
