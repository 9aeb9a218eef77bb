// Kernels that do the work of two others in one pass over a tile, with the same roundings. One may be the first half of
// another, so that a whole dequantisation, or a GEMM's scale and bias, becomes a single instruction.
#ifndef TERCEL_DEVICE_CPU_SIMD_CHAINS_H
#define TERCEL_DEVICE_CPU_SIMD_CHAINS_H

#include "device/cpu/simd/map.h"

// Each row has the chain's name, its two kernels with their numbers of operands, whether the second one commutes, and
// the sizes of an element of the first operand and of the result.
// clang-format off
#define EACH_CHAIN(ROW) \
  ROW(mul_add, float_mul, 2, float_add, 2, true, 4, 4) \
  ROW(mul_mul, float_mul, 2, float_mul, 2, true, 4, 4) \
  ROW(add_add, float_add, 2, float_add, 2, true, 4, 4) \
  ROW(add_mul, float_add, 2, float_mul, 2, true, 4, 4) \
  ROW(add_mul_mul, add_mul, 3, float_mul, 2, true, 4, 4) \
  ROW(add_max, float_add, 2, float_max, 2, false, 4, 4) \
  ROW(add_max_min, add_max, 3, float_min, 2, false, 4, 4) \
  ROW(add_add_max, add_add, 3, float_max, 2, false, 4, 4) \
  ROW(sub_mul, float_sub, 2, float_mul, 2, true, 4, 4) \
  ROW(sub_mul_mul, sub_mul, 3, float_mul, 2, true, 4, 4) \
  ROW(max_min, float_max, 2, float_min, 2, false, 4, 4) \
  ROW(max_max, float_max, 2, float_max, 2, false, 4, 4) \
  ROW(lt_select, float_lt, 2, any_select, 3, false, 4, 4) \
  ROW(eq_select, float_eq, 2, any_select, 3, false, 4, 4) \
  ROW(sums_mul, integer_to_float, 1, float_mul, 2, true, 4, 4) \
  ROW(sums_mul_add, sums_mul, 2, float_add, 2, true, 4, 4) \
  ROW(centered, integer_sub, 2, integer_to_float, 1, false, 4, 4) \
  ROW(centered_mul, centered, 2, float_mul, 2, true, 4, 4) \
  ROW(centered_mul_add, centered_mul, 3, float_add, 2, true, 4, 4) \
  ROW(u8_real, widen_u8, 1, integer_to_float, 1, false, 1, 4) \
  ROW(u8_mul, u8_real, 1, float_mul, 2, true, 1, 4) \
  ROW(u8_sub, u8_real, 1, float_sub, 2, false, 1, 4) \
  ROW(u8_sub_mul, u8_sub, 2, float_mul, 2, true, 1, 4) \
  ROW(u8_mul_add, u8_mul, 2, float_add, 2, true, 1, 4) \
  ROW(u8_sub_mul_add, u8_sub_mul, 3, float_add, 2, true, 1, 4) \
  ROW(i8_real, widen_i8, 1, integer_to_float, 1, false, 1, 4) \
  ROW(i8_mul, i8_real, 1, float_mul, 2, true, 1, 4) \
  ROW(i8_sub, i8_real, 1, float_sub, 2, false, 1, 4) \
  ROW(i8_sub_mul, i8_sub, 2, float_mul, 2, true, 1, 4) \
  ROW(bool_real, widen_bool, 1, integer_to_float, 1, false, 1, 4) \
  ROW(eq_xor, float_eq, 2, integer_xor, 2, true, 4, 4) \
  ROW(eq_xor_bool, eq_xor, 3, narrow_8, 1, false, 4, 1)
// clang-format on

VECTOR_LOOP Floats chained(const Floats *operands, Floats (*first)(const Floats *), int first_arity,
                           Floats (*second)(const Floats *), int second_arity) {
  Floats next[MAX_MAP_OPERANDS] = {first(operands)};
  UNROLL for (int i = 1; i < second_arity; i++) next[i] = operands[first_arity + i - 1];
  return second(next);
}

#define CHAIN_KERNEL(name, first, first_arity, second, second_arity, commutes, first_size, result_size)                \
  SIZED_KERNEL(name, (first_arity) + (second_arity)-1, first_size, result_size, 1, Floats,                             \
               chained(x, first##_lanes, first_arity, second##_lanes, second_arity))
#define CHAIN_ROW(name, first, first_arity, second, second_arity, commutes, ...) {first, second, name, commutes},

EACH_CHAIN(CHAIN_KERNEL)

static const KernelChain CHAINS[] = {EACH_CHAIN(CHAIN_ROW){0}};

#endif
