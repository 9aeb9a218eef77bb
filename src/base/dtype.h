// Element types. The values are ONNX's.
#ifndef TERCEL_BASE_DTYPE_H
#define TERCEL_BASE_DTYPE_H

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum DType {
  DT_NONE = 0,
  DT_F32 = 1,
  DT_U8 = 2,
  DT_I8 = 3,
  DT_U16 = 4,
  DT_I16 = 5,
  DT_I32 = 6,
  DT_I64 = 7,
  DT_BOOL = 9,
  DT_F16 = 10,
  DT_F64 = 11,
  DT_U32 = 12,
  DT_U64 = 13,
  DT_BF16 = 16,
  // Of the types below, a graph holds only those of dtype_is_coded. Lowering carries the narrow ones as DT_U8 bytes.
  DT_STRING = 8,
  DT_COMPLEX64 = 14,
  DT_COMPLEX128 = 15,
  DT_F8E4M3FN = 17,
  DT_F8E4M3FNUZ = 18,
  DT_F8E5M2 = 19,
  DT_F8E5M2FNUZ = 20,
  DT_U4 = 21,
  DT_I4 = 22,
  DT_F4E2M1 = 23,
  DT_F8E8M0 = 24,
  DT_U2 = 25,
  DT_I2 = 26,
  DT_F6E2M3 = 27,
  DT_F6E3M2 = 28,
  DT_COUNT = 29,
} DType;

const char *dtype_name(DType type); // numpy's: "float32"
int dtype_bits(DType type);         // 0 for strings and unknown values
static inline int dtype_size(DType type) { return dtype_bits(type) / 8; }
static inline bool dtype_is_half(DType type) { return type == DT_F16 || type == DT_BF16; }
static inline bool dtype_is_byte(DType type) { return type == DT_I8 || type == DT_U8; }
static inline bool dtype_is_float8(DType type) { return type == DT_F8E4M3FN || type == DT_F8E5M2; }
// Floats that are held as their codes, as if they were uint8. A graph can move and bitcast them, and cast them to
// float32. Float8 can also be cast from float32, and multiplied by a GEMM.
static inline bool dtype_is_coded(DType type) { return dtype_is_float8(type) || type == DT_F8E8M0; }
// The elements that share a scale of this type in the block-scaled formats: MXFP8 and MXFP4, or NVFP4.
static inline int scale_block_length(DType scale) { return scale == DT_F8E8M0 ? 32 : 16; }
static inline bool dtype_is_float(DType type) { return type == DT_F32 || type == DT_F64 || dtype_is_half(type); }
static inline bool dtype_is_signed(DType type) {
  return type == DT_I8 || type == DT_I16 || type == DT_I32 || type == DT_I64;
}

// Narrowing rounds to the nearest, ties to even.
float f16_to_float(uint16_t bits);
uint16_t f16_from_float(float value);
float bf16_to_float(uint16_t bits);
uint16_t bf16_from_float(float value);
float code_to_float(DType type, int code);          // of a float of 8 bits or fewer
uint8_t float8_from_float(DType type, float value); // saturates, and gives 0x7f for every NaN
void halves_from_floats(DType type, uint16_t *halves, const void *floats, size_t count); // `floats` may be unaligned

// One element of any graph type: floats in `real`; integers and booleans in `integer`, extended as their type says.
typedef union Scalar {
  double real;
  int64_t integer;
} Scalar;

Scalar scalar_load(DType type, const void *elements, int64_t index); // `elements` need not be aligned
void scalar_store(DType type, void *elements, int64_t index, Scalar value);

// An unsigned integer that orders as the value does. NaN comes last, and equals itself.
static inline uint64_t scalar_order_key(DType type, Scalar value) {
  uint64_t sign = UINT64_C(1) << 63, bits = (uint64_t)value.integer;
  if (!dtype_is_float(type)) return dtype_is_signed(type) ? bits ^ sign : bits;
  if (isnan(value.real)) return UINT64_MAX;
  return value.real < 0 ? ~bits : bits | sign;
}

#endif
