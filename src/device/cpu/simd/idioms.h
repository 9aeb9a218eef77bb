// The kernels of the idioms that device/cpu/idioms.c recognises: activation functions and requantisation.
#ifndef TERCEL_DEVICE_CPU_SIMD_IDIOMS_H
#define TERCEL_DEVICE_CPU_SIMD_IDIOMS_H

#include "device/cpu/simd/map.h"

// Like 1 + erf, the normal distribution is good here to an ulp of 1, which takes half the work of erf's relative error.
VECTOR Floats gelu(Floats x) {
  // The binary logarithm of the probability beyond |x|, up to 5.7.
  static const float TAIL[] = {8.85839745e-06F, -5.76969724e-05F, -0.00040698034F, 0.00736312522F,
                               -0.0526666082F,  -0.459164321F,    -1.15110886F,    -1};
  Floats tail = power_of_two(polynomial(if_less(magnitude(x), splat(5.7F)), TAIL, COUNT_OF(TAIL)));
  return x * (with_sign_of(x, 0.5F - tail) + 0.5F);
}

VECTOR Floats swish(Floats x) { return x / (power_of_two(if_greater(splat(-127), at_most(x * -LOG2_E, 128))) + 1.0F); }

VECTOR Floats hard_swish(Floats x) { return x * if_less(splat(1), if_greater(splat(0), x * (1.0F / 6) + 0.5F)); }

SIZED_KERNEL(biased_gelu, 2, 4, 4, MAX_WAYS, Floats, gelu(x[0] + x[1]))
SIZED_KERNEL(biased_swish, 2, 4, 4, MAX_WAYS, Floats, swish(x[0] + x[1]))
LANE_KERNEL(biased_hard_swish, 2, Floats, hard_swish(x[0] + x[1]))

LANE_KERNEL(where_extreme, 4, Floats, choose((x[0] == x[1]) | is_nan(x[0]), x[2], x[3]))
LANE_KERNEL(leaky_relu, 2, Floats, choose(x[0] < 0.0F, x[0] * x[1], x[0]))

#define FIELD(type, name) (offsetof(type, name) / sizeof(float))

// `constants` has a vector for each field of a Requantization.
VECTOR Floats in_steps(Floats x, const Floats *constants) {
#ifdef FUSED_DOUBLES
  // A reciprocal of twice the precision keeps every tie exact, and costs far less than a division.
  return fused(x, constants[FIELD(Requantization, inverse)], x * constants[FIELD(Requantization, inverse_rest)]);
#else
  return x / constants[FIELD(Requantization, scale)];
#endif
}

// The level is in the lowest byte.
VECTOR Floats requantized(Floats x, const Floats *constants) {
  x = if_less(if_greater(x, constants[FIELD(Requantization, low)]), constants[FIELD(Requantization, high)]);
  x = in_steps(x, constants) + constants[FIELD(Requantization, rounder)];
  return (Floats)((Bits)x + (Bits)constants[FIELD(Requantization, odd)]);
}

VECTOR Floats dequantized(Floats byte, const Floats *constants, int side) {
  return real((Ints)byte - (Ints)constants[FIELD(Requantization, zeros) + side]) *
         constants[FIELD(Requantization, scales) + side];
}

// The first `bytes` operands are bytes. The Requantization follows the last operand.
#define REQUANTIZING_KERNEL(name, count, bytes, expression)                                                            \
  VECTOR Floats name##_lanes(const Floats *x) {                                                                        \
    const Floats *constants = x + (count);                                                                             \
    return requantized(expression, constants);                                                                         \
  }                                                                                                                    \
  KERNEL void name(const CpuTile *result, const TileOperand *operands) {                                               \
    map_lanes(result, operands, name,                                                                                  \
              (LaneFunction){name##_lanes, count, (bytes) ? 1 : 4, 1, 1, (bytes) > 1, MAX_CONSTANTS});                 \
  }

_Static_assert(sizeof(Requantization) == MAX_CONSTANTS * sizeof(float), "each field is a constant");

REQUANTIZING_KERNEL(quantize_floats, 1, 0, x[0])
REQUANTIZING_KERNEL(add_levels, 2, 2, dequantized(x[0], constants, 0) + dequantized(x[1], constants, 1))
REQUANTIZING_KERNEL(multiply_levels, 2, 2, dequantized(x[0], constants, 0) * dequantized(x[1], constants, 1))

VECTOR_LOOP Floats operand_at(TileOperand operand, ptrdiff_t row, ptrdiff_t column, int count) {
  const char *from = operand.data + row * operand.pitch;
  return operand.wide ? load_some(from + column * 4, count) : splat(*(const LooseFloat *)from);
}

// One vector of columns of rows that share their offset, scale and bias. Most sums need no offset.
VECTOR_LOOP void requantize_column(CpuTile to, const TileOperand *in, const Floats *constants, ptrdiff_t row,
                                   ptrdiff_t column, bool has_offset) {
  Bits offset = has_offset ? (Bits)operand_at(in[1], row, column, to.columns) : (Bits){0};
  Floats scale = operand_at(in[2], row, column, to.columns), bias = operand_at(in[3], row, column, to.columns);
  const char *from = in[0].data + row * in[0].pitch + column * 4;
#ifdef PACK_LEVELS
  // Packing four rows clamps them from below too, and makes the lowest level of NaN.
  Bits zero = (((Bits)constants[FIELD(Requantization, rounder)] + (Bits)constants[FIELD(Requantization, odd)]) & 0xff) *
              0x10001;
  Bits least = ((Bits)requantized(splat(-INFINITY), constants) & 0xff) * 0x01010101;
  for (; to.rows >= 4 && to.columns == LANES; to.rows -= 4) {
    Floats steps[4];
    UNROLL for (int i = 0; i < 4; i++, from += in[0].pitch) {
      Floats x = fused(real((Ints)((Bits)load(from) - offset)), scale, bias);
      steps[i] = in_steps(if_less(constants[FIELD(Requantization, high)], x), constants);
    }
    PACK_LEVELS(to.data, to.pitch, steps, zero, least);
    to.data += 4 * to.pitch;
  }
#endif
  for (; to.rows > 0; to.rows--, from += in[0].pitch, to.data += to.pitch) {
    Floats x = fused(real((Ints)((Bits)load_some(from, to.columns) - offset)), scale, bias);
    Octets bytes;
    store_sized(to.columns == LANES ? (void *)to.data : &bytes, requantized(x, constants), 1);
    if (to.columns < LANES) memcpy(to.data, &bytes, (size_t)to.columns);
  }
}

// Rows are often short, so it goes down the columns, a few rows at a time.
KERNEL void requantize_sums(const CpuTile *result, const TileOperand *operands) {
  enum { ROWS = 48 };
  CpuTile tile = *result;
  TileOperand in[] = {operands[0], operands[1], operands[2], operands[3]};
  Floats constants[MAX_CONSTANTS];
  spread_constants(constants, operands + 4, (LaneFunction){.constant_count = MAX_CONSTANTS});
  bool has_offset = in[1].wide || in[1].pitch || *(const LooseWord *)in[1].data;
  // Rows that lie far apart may all fall into a few sets of the cache.
  int height = in[1].pitch || in[2].pitch || in[3].pitch ? 1 : tile.pitch % 512 ? ROWS : ROWS / 3;
  for (ptrdiff_t row = 0; row < tile.rows; row += height) {
    for (ptrdiff_t next = 0; next < tile.columns; next += LANES) {
      ptrdiff_t column = MAX(MIN(next, tile.columns - LANES), 0);
      CpuTile to = {tile.data + row * tile.pitch + column, tile.pitch, (int)MIN(height, tile.rows - row), LANES};
      if (tile.columns < LANES)
        requantize_column((CpuTile){to.data, to.pitch, to.rows, tile.columns % LANES}, in, constants, row, 0, true);
      else if (has_offset)
        requantize_column(to, in, constants, row, column, true);
      else
        requantize_column(to, in, constants, row, column, false);
    }
  }
}

KERNEL void look_up_bytes(const CpuTile *result, const TileOperand *operands) {
  const uint8_t *table = (const uint8_t *)operands[1].data;
  CpuTile tile = *result;
  TileOperand in = operands[0];
  if (tile.pitch == tile.columns && in.pitch == tile.columns) tile.columns *= tile.rows, tile.rows = 1;
#ifdef LOOK_UP_ROWS
  LOOK_UP_ROWS(&tile, in, table);
#endif
  for (; tile.rows > 0; tile.rows--, tile.data += tile.pitch, in.data += in.pitch) {
    ptrdiff_t at = 0;
#ifdef LOOK_UP_BYTES
    for (; at + LANES <= tile.columns; at += LANES)
      store_sized(tile.data + at, (Floats)LOOK_UP_BYTES(table, load_sized(in.data + at, 1)), 1);
#elif defined(LOOK_UP_ROWS)
    at = tile.columns / 16 * 16;
#endif
    _Pragma("GCC unroll 4") for (; at < tile.columns; at++) tile.data[at] = (char)table[(uint8_t)in.data[at]];
  }
}

#endif
