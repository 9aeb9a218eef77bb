// Gathers the kernels of one instruction set, named SIMD_NAME, into its table.
#ifndef TERCEL_DEVICE_CPU_SIMD_TABLE_H
#define TERCEL_DEVICE_CPU_SIMD_TABLE_H

#include "device/cpu/simd/bytes.h"
#include "device/cpu/simd/cell.h"
#include "device/cpu/simd/chains.h"
#include "device/cpu/simd/depthwise.h"
#include "device/cpu/simd/doubles.h"
#include "device/cpu/simd/float8.h"
#include "device/cpu/simd/idioms.h"
#include "device/cpu/simd/quantized.h"
#include "device/cpu/simd/rows.h"
#include "device/cpu/simd/short_sums.h"
#include "device/cpu/simd/wide.h"
#include "device/cpu/simd/window.h"
#include "device/cpu/simd/winograd.h"

static const CastKernel CASTS[] = {{DT_F32, DT_I32, float_to_integer},
                                   {DT_F32, DT_I64, float_to_long},
                                   {DT_F32, DT_U32, float_to_unsigned},
                                   {DT_F64, DT_U64, double_to_unsigned_long},
                                   {DT_F32, DT_F64, float_to_double},
                                   {DT_F64, DT_F32, double_to_float},
                                   {DT_F64, DT_I64, double_to_long},
                                   {DT_I32, DT_F32, integer_to_float},
                                   {DT_I32, DT_F64, integer_to_double},
                                   {DT_I32, DT_I64, integer_to_long},
                                   {DT_I32, DT_U32, copy_words},
                                   {DT_U32, DT_I32, copy_words},
                                   {DT_U32, DT_F32, unsigned_to_float},
                                   {DT_I64, DT_F32, long_to_float},
                                   {DT_I64, DT_F64, long_to_double},
                                   {DT_I64, DT_I32, long_to_integer},
                                   {DT_I64, DT_U32, long_to_integer},
                                   {DT_F8E4M3FN, DT_F32, e4m3_to_float},
                                   {DT_F8E5M2, DT_F32, e5m2_to_float},
                                   {DT_F8E8M0, DT_F32, e8m0_to_float},
                                   {DT_F32, DT_F8E4M3FN, float_to_e4m3},
                                   {DT_F32, DT_F8E5M2, float_to_e5m2},
                                   {DT_F64, DT_I32, double_to_integer},
                                   {DT_U32, DT_I64, unsigned_to_long},
                                   {0}};

// An extension with dot products has a table of its own, which differs only in the fields that are given last.
// clang-format off
#define KERNEL_TABLE(table_name, ...) { \
    .name = (table_name), \
    .lanes = LANES, \
    .panel = PANEL, \
    .floats = { \
        [MAP_NEG] = float_neg, [MAP_ABS] = float_abs, [MAP_FLOOR] = float_floor, [MAP_CEIL] = float_ceil, \
        [MAP_ROUND] = float_round, [MAP_SQRT] = float_sqrt, [MAP_EXP] = float_exp, [MAP_LOG] = float_log, \
        [MAP_TANH] = float_tanh, [MAP_ERF] = float_erf, [MAP_SIGMOID] = float_sigmoid, [MAP_ADD] = float_add, \
        [MAP_SUB] = float_sub, [MAP_MUL] = float_mul, [MAP_DIV] = float_div, [MAP_MIN] = float_min, \
        [MAP_MAX] = float_max, [MAP_EQ] = float_eq, [MAP_LT] = float_lt, [MAP_LE] = float_le, \
        [MAP_SIN] = float_sin, [MAP_COS] = float_cos, [MAP_SELECT] = any_select}, \
    .doubles = { \
        [MAP_NEG] = double_neg, [MAP_ABS] = double_abs, [MAP_ADD] = double_add, [MAP_SUB] = double_sub, \
        [MAP_MUL] = double_mul, [MAP_DIV] = double_div, [MAP_MIN] = double_min, [MAP_MAX] = double_max, \
        [MAP_EQ] = double_eq, [MAP_LT] = double_lt, [MAP_LE] = double_le, [MAP_SELECT] = long_select, \
        [MAP_FLOOR] = double_floor, [MAP_CEIL] = double_ceil, [MAP_ROUND] = double_round, [MAP_SQRT] = double_sqrt, \
        [MAP_EXP] = double_exp, [MAP_LOG] = double_log, [MAP_TANH] = double_tanh, [MAP_SIGMOID] = double_sigmoid, \
        [MAP_SIN] = double_sin, [MAP_COS] = double_cos}, \
    .bytes = { \
        [MAP_ADD] = byte_add, [MAP_SUB] = byte_sub, [MAP_AND] = byte_and, [MAP_OR] = byte_or, [MAP_XOR] = byte_xor, \
        [MAP_EQ] = byte_eq, [MAP_LT] = u8_lt, [MAP_MIN] = u8_min, [MAP_MAX] = u8_max, [MAP_MUL] = byte_mul, \
        [MAP_LE] = u8_le, [MAP_SELECT] = byte_select}, \
    .signed_bytes = {[MAP_LT] = i8_lt, [MAP_LE] = i8_le, [MAP_MIN] = i8_min, [MAP_MAX] = i8_max}, \
    .round_to_odd = double_to_odd_float, \
    .longs = { \
        [MAP_NEG] = long_neg, [MAP_NOT] = long_not, [MAP_ABS] = long_abs, [MAP_ADD] = long_add, [MAP_SUB] = long_sub, \
        [MAP_MUL] = long_mul, [MAP_DIV] = long_div, [MAP_REM] = long_rem, [MAP_MIN] = long_min, [MAP_MAX] = long_max, \
        [MAP_AND] = long_and, [MAP_OR] = long_or, [MAP_XOR] = long_xor, [MAP_SHL] = long_shl, [MAP_SHR] = long_shr, \
        [MAP_EQ] = long_eq, [MAP_LT] = long_lt, [MAP_LE] = long_le, [MAP_SELECT] = long_select}, \
    .integers = { \
        [MAP_ABS] = integer_abs, [MAP_DIV] = integer_div, [MAP_REM] = integer_rem, \
        [MAP_NEG] = integer_neg, [MAP_NOT] = integer_not, [MAP_ADD] = integer_add, [MAP_SUB] = integer_sub, \
        [MAP_MUL] = integer_mul, [MAP_MIN] = integer_min, [MAP_MAX] = integer_max, [MAP_AND] = integer_and, \
        [MAP_OR] = integer_or, [MAP_XOR] = integer_xor, [MAP_SHL] = integer_shl, [MAP_SHR] = integer_shr, \
        [MAP_EQ] = integer_eq, [MAP_LT] = integer_lt, [MAP_LE] = integer_le, [MAP_SELECT] = any_select}, \
    .widen = { \
        [DT_BOOL] = widen_bool, [DT_U8] = widen_u8, [DT_I8] = widen_i8, [DT_U16] = widen_u16, [DT_I16] = widen_i16, \
        [DT_F16] = widen_f16, [DT_BF16] = widen_bf16, \
        [DT_F8E4M3FN] = widen_u8, [DT_F8E5M2] = widen_u8, [DT_F8E8M0] = widen_u8}, \
    .narrow = { \
        [DT_BOOL] = narrow_8, [DT_U8] = narrow_8, [DT_I8] = narrow_8, [DT_U16] = narrow_16, [DT_I16] = narrow_16, \
        [DT_F16] = narrow_f16, [DT_BF16] = narrow_bf16, \
        [DT_F8E4M3FN] = narrow_8, [DT_F8E5M2] = narrow_8, [DT_F8E8M0] = narrow_8}, \
    .unsigned_shr = unsigned_shr, \
    .casts = CASTS, \
    .copy = copy_words, \
    .chains = CHAINS, \
    .idioms = { \
        biased_gelu, biased_swish, biased_hard_swish, leaky_relu, quantize_floats, requantize_sums, add_levels, multiply_levels, \
        look_up_bytes, where_extreme}, \
    .carry = row_carry, \
    .copy_positions = copy_positions, \
    .take_stepped = take_stepped, \
    .quantize_u8 = quantize_u8, \
    .quantize_i8 = quantize_i8, \
    .sum = row_sum, \
    .row_folds = ROW_FOLDS, \
    .search = { \
        [DT_F32] = search_floats, [DT_F64] = search_doubles, [DT_I32] = search_integers, [DT_I64] = search_longs, \
        [DT_U8] = search_u8s, [DT_I8] = search_i8s}, \
    .peak = row_peak, \
    .exponentiate = row_exponentiate, \
    .transpose = transpose, \
    .masks_bytes = MASKS_BYTES, \
    .interleave_planes = interleave_planes, \
    .multiply[GEMM_F32] = multiply_floats, \
    .multiply[GEMM_F64] = multiply_doubles, \
    .depthwise = depthwise, \
    .winograd_pixels = transform_pixels, \
    .winograd_weights = transform_weights, \
    .winograd_sums = transform_sums, \
    .fold_taps = fold_taps, \
    .multiply_narrow = multiply_narrow, \
    .dots = dots, \
    .round_cell_state = round_cell_state, \
    .cell_step = cell_step, \
    .unpack = unpack, \
    .half_gemv = half_gemv, \
    .quant_gemv = quant_gemv, \
    __VA_ARGS__ \
}
// clang-format on

#ifdef BYTE_PAIR_PRODUCTS
static const Simd KERNELS =
    KERNEL_TABLE(SIMD_NAME, .multiply[GEMM_U8_I8] = multiply_bytes, .quantize_rows = quantize_rows,
                 .multiply_nibbles = multiply_nibble_pairs, .choose_runs = choose_runs, .split_rows = split_rows,
                 .multiply_short_rows = multiply_short_rows);
#else
static const Simd KERNELS = KERNEL_TABLE(SIMD_NAME, .multiply[GEMM_U8_I8] = multiply_bytes);
#endif

#endif
