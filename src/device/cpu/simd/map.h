// Element-wise kernels, row reductions and transposition on 32-bit lanes.
#ifndef TERCEL_DEVICE_CPU_SIMD_MAP_H
#define TERCEL_DEVICE_CPU_SIMD_MAP_H

#include "device/cpu/simd/math.h"

typedef Floats (*LaneFunction)(const Floats *operands);

// Bit i of `wide` stands for operands[i].wide. It is a constant in the common cases, which leaves no test in the loop.
VECTOR_LOOP void map_rows(CpuTile result, const TileOperand *operands, int arity, unsigned wide,
                          LaneFunction function) {
  TileOperand in[3];
  UNROLL for (int i = 0; i < arity; i++) in[i] = operands[i];
  ptrdiff_t whole = (ptrdiff_t)(result.columns / LANES) * (ptrdiff_t)sizeof(Floats);
  int rest = result.columns % LANES;
  for (int row = 0; row < result.rows; row++) {
    char *to = result.data + row * result.pitch;
    const char *from[3];
    Floats lanes[3];
    UNROLL for (int i = 0; i < arity; i++) {
      from[i] = in[i].data + row * in[i].pitch;
      lanes[i] = splat(*(const LooseFloat *)from[i]);
    }
    for (ptrdiff_t at = 0; at < whole; at += sizeof(Floats)) {
      UNROLL for (int i = 0; i < arity; i++) lanes[i] = wide >> i & 1U ? load(from[i] + at) : lanes[i];
      store(to + at, function(lanes));
    }
    if (!rest) continue;
    UNROLL for (int i = 0; i < arity; i++) lanes[i] = wide >> i & 1U ? load_part(from[i] + whole, rest) : lanes[i];
    store_part(to + whole, function(lanes), rest);
  }
}

VECTOR_LOOP void map_lanes(const CpuTile *result, const TileOperand *operands, int arity, LaneFunction function) {
  unsigned wide = 0, all = (1U << arity) - 1;
  for (int i = 0; i < arity; i++) wide |= (unsigned)operands[i].wide << i;
  if (arity == 1 || wide == all)
    map_rows(*result, operands, arity, all, function);
  else if (wide == 1)
    map_rows(*result, operands, arity, 1, function);
  else
    map_rows(*result, operands, arity, wide, function);
}

#define LANE_KERNEL(name, arity, Lanes, expression)                                                                    \
  VECTOR Floats name##_lanes(const Floats *operands) {                                                                 \
    Lanes x[3];                                                                                                        \
    UNROLL for (int i = 0; i < (arity); i++) x[i] = (Lanes)operands[i];                                                \
    return (Floats)(expression);                                                                                       \
  }                                                                                                                    \
  KERNEL void name(const CpuTile *result, const TileOperand *operands) {                                               \
    map_lanes(result, operands, arity, name##_lanes);                                                                  \
  }

LANE_KERNEL(float_neg, 1, Floats, -x[0])
LANE_KERNEL(float_abs, 1, Floats, magnitude(x[0]))
LANE_KERNEL(float_floor, 1, Floats, integer_below(x[0]))
LANE_KERNEL(float_ceil, 1, Floats, -integer_below(-x[0]))
LANE_KERNEL(float_round, 1, Floats, nearest_integer(x[0]))
LANE_KERNEL(float_sqrt, 1, Floats, square_root(x[0]))
LANE_KERNEL(float_exp, 1, Floats, exponential(x[0]))
LANE_KERNEL(float_log, 1, Floats, logarithm(x[0]))
LANE_KERNEL(float_tanh, 1, Floats, hyperbolic_tangent(x[0]))
LANE_KERNEL(float_erf, 1, Floats, error_function(x[0]))
LANE_KERNEL(float_sigmoid, 1, Floats, sigmoid(x[0]))
LANE_KERNEL(float_add, 2, Floats, x[0] + x[1])
LANE_KERNEL(float_sub, 2, Floats, x[0] - x[1])
LANE_KERNEL(float_mul, 2, Floats, x[0] * x[1])
LANE_KERNEL(float_div, 2, Floats, x[0] / x[1])
LANE_KERNEL(float_min, 2, Floats, smaller(x[0], x[1]))
LANE_KERNEL(float_max, 2, Floats, larger(x[0], x[1]))
LANE_KERNEL(float_eq, 2, Floats, (x[0] == x[1]) & 1)
LANE_KERNEL(float_lt, 2, Floats, (x[0] < x[1]) & 1)
LANE_KERNEL(float_le, 2, Floats, (x[0] <= x[1]) & 1)
LANE_KERNEL(float_to_integer, 1, Floats, saturated_integers(x[0]))
LANE_KERNEL(any_select, 3, Floats, choose((Ints)x[0] != 0, x[1], x[2]))
LANE_KERNEL(integer_neg, 1, Bits, -x[0])
LANE_KERNEL(integer_not, 1, Bits, ~x[0])
LANE_KERNEL(integer_add, 2, Bits, x[0] + x[1])
LANE_KERNEL(integer_sub, 2, Bits, x[0] - x[1])
LANE_KERNEL(integer_mul, 2, Bits, x[0] * x[1])
LANE_KERNEL(integer_and, 2, Bits, x[0] & x[1])
LANE_KERNEL(integer_or, 2, Bits, x[0] | x[1])
LANE_KERNEL(integer_xor, 2, Bits, x[0] ^ x[1])
LANE_KERNEL(integer_shl, 2, Bits, (x[0] << (x[1] & 31U)) & (Bits)(x[1] < 32U))
LANE_KERNEL(integer_shr, 2, Ints, x[0] >> ((x[1] | ((Bits)x[1] > 31U)) & 31))
LANE_KERNEL(integer_min, 2, Ints, choose(x[0] < x[1], (Floats)x[0], (Floats)x[1]))
LANE_KERNEL(integer_max, 2, Ints, choose(x[0] > x[1], (Floats)x[0], (Floats)x[1]))
LANE_KERNEL(integer_eq, 2, Ints, (x[0] == x[1]) & 1)
LANE_KERNEL(integer_lt, 2, Ints, (x[0] < x[1]) & 1)
LANE_KERNEL(integer_le, 2, Ints, (x[0] <= x[1]) & 1)
LANE_KERNEL(integer_to_float, 1, Ints, __builtin_convertvector(x[0], Floats))

VECTOR Ints quantized(const Floats *operands, float low) {
  Floats level = nearest_integer(operands[0] / operands[1]) + operands[2];
  Floats clamped = if_less(if_greater(level, splat(low)), splat(low + UINT8_MAX));
  return __builtin_convertvector(clamped, Ints) & ~is_nan(level);
}

LANE_KERNEL(quantize_u8, 3, Floats, quantized(x, 0))
LANE_KERNEL(quantize_i8, 3, Floats, quantized(x, INT8_MIN))

// Converts a row a vector at a time. `expression` turns x, a vector of From, into one of To.
#define RESIZE_KERNEL(name, From, To, expression)                                                                      \
  VECTOR void name##_lanes(char *to, const char *from, size_t count) {                                                 \
    From x = {0};                                                                                                      \
    memcpy(&x, from, sizeof x / LANES * count);                                                                        \
    To converted = (To)(expression);                                                                                   \
    memcpy(to, &converted, sizeof converted / LANES * count);                                                          \
  }                                                                                                                    \
  KERNEL void name(const CpuTile *result, const TileOperand *operands) {                                               \
    for (int row = 0; row < result->rows; row++) {                                                                     \
      char *to = result->data + row * result->pitch;                                                                   \
      const char *from = operands->data + row * operands->pitch;                                                       \
      size_t left = (size_t)result->columns;                                                                           \
      for (; left >= LANES; left -= LANES, to += sizeof(To), from += sizeof(From)) name##_lanes(to, from, LANES);      \
      if (left) name##_lanes(to, from, left);                                                                          \
    }                                                                                                                  \
  }

typedef uint8_t Octets __attribute__((vector_size(LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
#define SHORTS(x) __builtin_convertvector(x, Shorts)
#define BITS(x) __builtin_convertvector(x, Bits)

// Compilers make scalar code of a conversion that more than doubles the width.
RESIZE_KERNEL(widen_bool, Octets, Ints, (BITS(SHORTS(x)) != 0) & 1)
RESIZE_KERNEL(widen_u8, Octets, Bits, BITS(SHORTS(x)))
RESIZE_KERNEL(widen_i8, Octets, Ints, (Ints)(BITS(SHORTS(x)) << 24) >> 24)
RESIZE_KERNEL(widen_u16, Shorts, Bits, BITS(x))
RESIZE_KERNEL(widen_i16, Shorts, Ints, (Ints)(BITS(x) << 16) >> 16)
RESIZE_KERNEL(widen_f16, Shorts, Floats, floats_from_f16(BITS(x)))
RESIZE_KERNEL(widen_bf16, Shorts, Bits, BITS(x) << 16)
RESIZE_KERNEL(narrow_8, Bits, Octets, __builtin_convertvector(SHORTS(x), Octets))
RESIZE_KERNEL(narrow_16, Bits, Shorts, SHORTS(x))
RESIZE_KERNEL(narrow_f16, Floats, Shorts, SHORTS(f16_from_floats(x)))
RESIZE_KERNEL(narrow_bf16, Floats, Shorts, SHORTS(bf16_from_floats(x)))

VECTOR_LOOP float fold_row(const LooseFloat *x, int count, float identity, Floats (*combine)(Floats, Floats)) {
  Floats even = splat(identity), odd = even;
  int at = 0;
  for (; at + 2 * LANES <= count; at += 2 * LANES) {
    even = combine(even, load(x + at));
    odd = combine(odd, load(x + at + LANES));
  }
  for (; at < count; at += LANES) {
    int part = MIN(LANES, count - at);
    even = combine(even, choose(first_lanes(part), load_part(x + at, part), splat(identity)));
  }
  return fold_lanes(combine(even, odd), combine);
}

KERNEL float row_sum(const LooseFloat *x, int count) { return fold_row(x, count, 0, plus); }
KERNEL float row_maximum(const LooseFloat *x, int count) { return fold_row(x, count, -INFINITY, larger); }
KERNEL float row_minimum(const LooseFloat *x, int count) { return fold_row(x, count, INFINITY, smaller); }

KERNEL float row_peak(const LooseFloat *x, int count) { return fold_row(x, count, -INFINITY, if_greater); }

KERNEL float row_exponentiate(float *x, int count, float shift) {
  Floats sum = splat(0);
  for (int at = 0; at < count; at += LANES) {
    Floats weights = exponential(load(x + at) - shift);
    if (count - at < LANES) weights = (Floats)(first_lanes(count - at) & (Ints)weights);
    store(x + at, weights);
    sum += weights;
  }
  return fold_lanes(sum, plus);
}

VECTOR_LOOP void transpose_square(CpuTile to, const char *from, ptrdiff_t pitch, bool whole) {
  Floats lines[LANES], mixed[LANES];
  UNROLL for (int i = 0; i < LANES; i++) {
    const char *line = from + (whole || i < to.columns ? i : 0) * pitch;
    lines[i] = whole ? load(line) : load_part(line, to.rows);
  }
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    UNROLL for (ptrdiff_t i = 0; i < LANES / 2; i++)
        interleave(lines[i], lines[i + LANES / 2], &mixed[2 * i], &mixed[2 * i + 1]);
    UNROLL for (int i = 0; i < LANES; i++) lines[i] = mixed[i];
  }
  UNROLL for (int i = 0; i < LANES; i++) {
    if (whole)
      store(to.data + i * to.pitch, lines[i]);
    else if (i < to.rows)
      store_part(to.data + i * to.pitch, lines[i], to.columns);
  }
}

KERNEL void transpose(const CpuTile *result, const char *source, ptrdiff_t pitch) {
  for (ptrdiff_t column = 0; column < result->columns; column += LANES) {
    for (ptrdiff_t row = 0; row < result->rows; row += LANES) {
      CpuTile square = {result->data + row * result->pitch + column * 4, result->pitch,
                        (int)MIN(LANES, result->rows - row), (int)MIN(LANES, result->columns - column)};
      const char *from = source + column * pitch + row * 4;
      if (square.rows == LANES && square.columns == LANES)
        transpose_square(square, from, pitch, true);
      else
        transpose_square(square, from, pitch, false);
    }
  }
}

#endif
