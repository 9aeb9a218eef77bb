// Element-wise kernels on 32-bit lanes.
#ifndef TERCEL_DEVICE_CPU_SIMD_MAP_H
#define TERCEL_DEVICE_CPU_SIMD_MAP_H

#include "device/cpu/simd/math.h"

typedef struct LaneFunction {
  Floats (*apply)(const Floats *operands);
  int arity;
  int first_size, result_size; // bytes in an element; the other operands have 4
  int ways;                    // vectors at a time, so that long chains of dependent instructions overlap
  bool is_pair;                // the second operand has the size of the first
  int constant_count;          // of 32 bits, which one more operand holds. They follow the operands' lanes.
} LaneFunction;

enum { MAX_CONSTANTS = 11, MAX_ARGUMENTS = MAX_MAP_OPERANDS + MAX_CONSTANTS };

#ifdef SMALL_CODE
enum { MAX_WAYS = 1, ANY_WIDTHS = 0 };
#else
enum { MAX_WAYS = 4, ANY_WIDTHS = 0 };
#endif

VECTOR_LOOP int operand_size(LaneFunction function, int operand) {
  return operand > function.is_pair ? 4 : function.first_size;
}

VECTOR_LOOP Floats splat_sized(const char *from, int size) {
  uint32_t bits = 0;
  memcpy(&bits, from, (size_t)size);
  return (Floats)((Bits){0} + bits);
}

VECTOR_LOOP void spread_constants(Floats *lanes, const TileOperand *operands, LaneFunction function) {
  UNROLL for (int i = 0; i < function.constant_count; i++) lanes[function.arity + i] =
      splat_sized(operands[function.arity].data + (ptrdiff_t)4 * i, 4);
}

VECTOR_LOOP void map_short_rows(CpuTile result, const TileOperand *operands, LaneFunction function) {
  Floats lanes[MAX_ARGUMENTS];
  spread_constants(lanes, operands, function);
  for (int row = 0; row < result.rows; row++, result.data += result.pitch) {
    Floats part = {0};
    UNROLL for (int i = 0; i < function.arity; i++) {
      const char *from = operands[i].data + row * operands[i].pitch;
      int size = operand_size(function, i);
      if (!operands[i].wide)
        lanes[i] = splat_sized(from, size);
      else if (size == 4)
        lanes[i] = load_part(from, result.columns);
      else
        lanes[i] = load_sized(memcpy(&part, from, (size_t)size * (size_t)result.columns), size);
    }
    if (function.result_size == 4) {
      store_part(result.data, function.apply(lanes), result.columns);
    } else {
      store_sized(&part, function.apply(lanes), function.result_size);
      memcpy(result.data, &part, (size_t)function.result_size * (size_t)result.columns);
    }
  }
}

// One row of each operand. One that is not wide is read from a vector of its own, with every offset masked to 0.
typedef struct RowOperands {
  const char *from[MAX_MAP_OPERANDS];
  ptrdiff_t masks[MAX_MAP_OPERANDS];
  Floats same[MAX_ARGUMENTS];
} RowOperands;

VECTOR_LOOP Floats map_vector(const RowOperands *row, ptrdiff_t at, unsigned wide, LaneFunction function) {
  Floats lanes[MAX_ARGUMENTS];
  UNROLL for (int i = function.arity; i < function.arity + function.constant_count; i++) lanes[i] = row->same[i];
  UNROLL for (int i = 0; i < function.arity; i++) {
    int size = operand_size(function, i);
    if (wide == ANY_WIDTHS)
      lanes[i] = load_sized(row->from[i] + (at * size & row->masks[i]), size);
    else
      lanes[i] = wide >> i & 1U ? load_sized(row->from[i] + at * size, size) : row->same[i];
  }
  return function.apply(lanes);
}

// Bit i of `wide` stands for operands[i].wide. The last vector of a row overlaps the one before it, and is computed
// first because the result may replace an operand.
VECTOR_LOOP void map_rows(CpuTile result, const TileOperand *operands, unsigned wide, LaneFunction function) {
  TileOperand in[MAX_MAP_OPERANDS];
  Floats spread[MAX_MAP_OPERANDS];
  UNROLL for (int i = 0; i < function.arity; i++) set_operand(&in[i], operands[i]);
  ptrdiff_t last = result.columns - LANES, size = function.result_size;
  RowOperands row;
  spread_constants(row.same, operands, function);
  for (bool is_first = true; result.rows > 0; result.rows--, result.data += result.pitch, is_first = false) {
    UNROLL for (int i = 0; i < function.arity; i++) {
      bool is_spread = wide == ANY_WIDTHS && !in[i].wide;
      row.from[i] = is_spread ? (const char *)&spread[i] : in[i].data;
      row.masks[i] = in[i].wide ? -1 : 0;
      row.same[i] = splat_sized(in[i].data, operand_size(function, i));
      in[i].data += in[i].pitch;
      if (is_spread && (is_first || in[i].pitch)) store_sized(&spread[i], row.same[i], operand_size(function, i));
    }
    Floats end = map_vector(&row, last, wide, function), ways[MAX_WAYS];
    ptrdiff_t at = 0;
    for (; function.ways > 1 && at + (ptrdiff_t)(function.ways - 1) * LANES < last;
         at += (ptrdiff_t)function.ways * LANES) {
      UNROLL for (ptrdiff_t i = 0; i < function.ways; i++) ways[i] = map_vector(&row, at + i * LANES, wide, function);
      UNROLL for (ptrdiff_t i = 0; i < function.ways; i++)
          store_sized(result.data + (at + i * LANES) * size, ways[i], (int)size);
    }
    for (; at < last; at += LANES)
      store_sized(result.data + at * size, map_vector(&row, at, wide, function), (int)size);
    store_sized(result.data + last * size, end, (int)size);
  }
}

#ifdef SMALL_CODE
VECTOR void copy_element(char *to, const char *from, int size) {
  size == 4 ? memcpy(to, from, 4) : size == 2 ? memcpy(to, from, 2) : memcpy(to, from, 1);
}

// Joins rows that are shorter than a vector into long ones, so that the kernel needs no code of its own for them.
static __attribute__((noinline)) void map_joined_rows(const CpuTile *result, const TileOperand *operands,
                                                      MapKernel kernel, const LaneFunction *function) {
  int arity = function->arity, result_size = function->result_size;
  enum { JOINED_ROWS = 32 };
  char joined[MAX_MAP_OPERANDS + 1][JOINED_ROWS * sizeof(Floats)] = {0};
  for (int first = 0; first < result->rows; first += JOINED_ROWS) {
    int rows = MIN(JOINED_ROWS, result->rows - first);
    TileOperand in[MAX_MAP_OPERANDS];
    if (function->constant_count) in[arity] = operands[arity];
    for (int i = 0; i < arity; i++) {
      int size = operand_size(*function, i);
      char *to = joined[i];
      in[i] = (TileOperand){.data = to, .wide = true};
      for (int row = first; row < first + rows; row++)
        for (int column = 0; column < result->columns; column++, to += size)
          copy_element(to, operands[i].data + row * operands[i].pitch + (operands[i].wide ? column * size : 0), size);
    }
    char *from = joined[arity];
    kernel(&(CpuTile){.data = from, .rows = 1, .columns = MAX(rows * result->columns, LANES)}, in);
    for (int row = first; row < first + rows; row++)
      for (int column = 0; column < result->columns; column++, from += result_size)
        copy_element(result->data + row * result->pitch + column * result_size, from, result_size);
  }
}

VECTOR_LOOP void map_lanes(const CpuTile *result, const TileOperand *operands, MapKernel kernel,
                           LaneFunction function) {
  if (result->columns < LANES)
    map_joined_rows(result, operands, kernel,
                    &(LaneFunction){NULL, function.arity, function.first_size, function.result_size, 1,
                                    function.is_pair, function.constant_count});
  else
    map_rows(*result, operands, function.arity == 1 ? 1 : ANY_WIDTHS, function);
}
#else
VECTOR_LOOP void map_lanes(const CpuTile *result, const TileOperand *operands, MapKernel kernel,
                           LaneFunction function) {
  (void)kernel;
  unsigned wide = 0, all = (1U << function.arity) - 1;
  for (int i = 0; i < function.arity; i++) wide |= (unsigned)operands[i].wide << i;
  if (result->columns < LANES)
    map_short_rows(*result, operands, function);
  else if (function.arity == 1 || wide == all)
    map_rows(*result, operands, all, function);
  else if (wide == 1)
    map_rows(*result, operands, 1, function);
  else
    map_rows(*result, operands, ANY_WIDTHS, function);
}
#endif

// `expression` is in terms of x[], which holds the operands as vectors of the type `Lanes`.
#define SIZED_KERNEL(name, arity, first_size, result_size, ways, Lanes, expression)                                    \
  VECTOR Floats name##_lanes(const Floats *operands) {                                                                 \
    Lanes x[MAX_MAP_OPERANDS];                                                                                         \
    UNROLL for (int i = 0; i < (arity); i++) x[i] = (Lanes)operands[i];                                                \
    return (Floats)(expression);                                                                                       \
  }                                                                                                                    \
  KERNEL void name(const CpuTile *result, const TileOperand *operands) {                                               \
    map_lanes(result, operands, name, (LaneFunction){name##_lanes, arity, first_size, result_size, ways, false, 0});   \
  }

#define LANE_KERNEL(name, arity, Lanes, expression) SIZED_KERNEL(name, arity, 4, 4, 1, Lanes, expression)
#define LONG_KERNEL(name, expression) SIZED_KERNEL(name, 1, 4, 4, MAX_WAYS, Floats, expression)
#define RESIZE_KERNEL(name, from, to, expression) SIZED_KERNEL(name, 1, from, to, 1, Bits, expression)

VECTOR Floats real(Ints x) { return __builtin_convertvector(x, Floats); }
VECTOR Ints signed_byte(Bits x) { return (Ints)(x << 24) >> 24; }

VECTOR Ints saturated_unsigned(Floats x) {
  Ints is_high = x >= 0x1p31F;
  return saturated_integers(choose(is_high, x - 0x1p31F, if_greater(x, splat(0)))) | (is_high & INT32_MIN);
}

LANE_KERNEL(float_neg, 1, Floats, -x[0])
LANE_KERNEL(float_abs, 1, Floats, magnitude(x[0]))
LANE_KERNEL(float_floor, 1, Floats, integer_below(x[0]))
LANE_KERNEL(float_ceil, 1, Floats, -integer_below(-x[0]))
LANE_KERNEL(float_round, 1, Floats, nearest_integer(x[0]))
LANE_KERNEL(float_sqrt, 1, Floats, square_root(x[0]))
LONG_KERNEL(float_exp, exponential(x[0]))
LONG_KERNEL(float_log, logarithm(x[0]))
LONG_KERNEL(float_tanh, hyperbolic_tangent(x[0]))
LONG_KERNEL(float_erf, error_function(x[0]))
LONG_KERNEL(float_sigmoid, sigmoid(x[0]))
LANE_KERNEL(float_sin, 1, Floats, sine_or_cosine(x[0], false))
LANE_KERNEL(float_cos, 1, Floats, sine_or_cosine(x[0], true))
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
LANE_KERNEL(float_to_unsigned, 1, Floats, saturated_unsigned(x[0]))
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
LANE_KERNEL(integer_to_float, 1, Ints, real(x[0]))

LANE_KERNEL(integer_abs, 1, Bits, (x[0] ^ (Bits)((Ints)x[0] >> 31)) + (x[0] >> 31))
LANE_KERNEL(unsigned_shr, 2, Bits, (x[0] >> (x[1] & 31U)) & (Bits)(x[1] < 32U))
LANE_KERNEL(unsigned_to_float, 1, Bits, real((Ints)(x[0] >> 16)) * 0x1p16F + real((Ints)(x[0] & 0xffffU)))
LANE_KERNEL(second_operand, 2, Bits, x[1])

// Unlike a kernel of one operand, it can spread a value over a row.
static void copy_words(const CpuTile *result, const TileOperand *operands) {
  TileOperand both[2];
  for (int i = 0; i < 2; i++) set_operand(&both[i], *operands);
  second_operand(result, both);
}

VECTOR_LOOP Ints quantized(const Floats *operands, float low) {
  Floats level = nearest_integer(operands[0] / operands[1]) + operands[2];
  Ints bounded = __builtin_convertvector(if_less(if_greater(level, splat(low)), splat(low + UINT8_MAX)), Ints);
  return low == 0 ? bounded : bounded & ~is_nan(level);
}

SIZED_KERNEL(quantize_u8, 3, 4, 1, 1, Floats, quantized(x, 0))
SIZED_KERNEL(quantize_i8, 3, 4, 1, 1, Floats, quantized(x, INT8_MIN))

RESIZE_KERNEL(widen_bool, 1, 4, (x[0] != 0) & 1)
RESIZE_KERNEL(widen_u8, 1, 4, x[0])
RESIZE_KERNEL(widen_i8, 1, 4, signed_byte(x[0]))
RESIZE_KERNEL(widen_u16, 2, 4, x[0])
RESIZE_KERNEL(widen_i16, 2, 4, (Ints)(x[0] << 16) >> 16)
#ifdef FLOATS_FROM_F16
RESIZE_KERNEL(widen_f16_lanes, 2, 4, floats_from_f16(x[0]))

// One instruction does this from memory, where a LaneFunction would first spread the halves over the lanes.
KERNEL void widen_f16(const CpuTile *result, const TileOperand *operands) {
  CpuTile to = *result;
  TileOperand from = operands[0];
  if (!from.wide || to.columns < LANES) {
    widen_f16_lanes(result, operands);
    return;
  }
  for (ptrdiff_t last = to.columns - LANES; to.rows > 0; to.rows--, to.data += to.pitch, from.data += from.pitch) {
    _Pragma("GCC unroll 2") for (ptrdiff_t at = 0; at < last; at += LANES)
        store(to.data + 4 * at, load_halves(from.data + 2 * at, DT_F16));
    store(to.data + 4 * last, load_halves(from.data + 2 * last, DT_F16));
  }
}
#else
RESIZE_KERNEL(widen_f16, 2, 4, floats_from_f16(x[0]))
#endif
RESIZE_KERNEL(widen_bf16, 2, 4, x[0] << 16)
RESIZE_KERNEL(narrow_8, 4, 1, x[0])
RESIZE_KERNEL(narrow_16, 4, 2, x[0])
RESIZE_KERNEL(narrow_f16, 4, 2, f16_from_floats((Floats)x[0]))
RESIZE_KERNEL(narrow_bf16, 4, 2, bf16_from_floats((Floats)x[0]))

#endif
