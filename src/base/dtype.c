// The table of element types, and conversions of single elements.
#include "base/dtype.h"

#include <math.h>
#include <string.h>

#include "narrow_float.h"

static const struct {
  const char *name;
  int bits;
} TYPES[DT_COUNT] = {
    [DT_NONE] = {"undefined", 0},
    [DT_F32] = {"float32", 32},
    [DT_U8] = {"uint8", 8},
    [DT_I8] = {"int8", 8},
    [DT_U16] = {"uint16", 16},
    [DT_I16] = {"int16", 16},
    [DT_I32] = {"int32", 32},
    [DT_I64] = {"int64", 64},
    [DT_STRING] = {"string", 0},
    [DT_BOOL] = {"bool", 8},
    [DT_F16] = {"float16", 16},
    [DT_F64] = {"float64", 64},
    [DT_U32] = {"uint32", 32},
    [DT_U64] = {"uint64", 64},
    [DT_COMPLEX64] = {"complex64", 64},
    [DT_COMPLEX128] = {"complex128", 128},
    [DT_BF16] = {"bfloat16", 16},
    [DT_F8E4M3FN] = {"float8_e4m3fn", 8},
    [DT_F8E4M3FNUZ] = {"float8_e4m3fnuz", 8},
    [DT_F8E5M2] = {"float8_e5m2", 8},
    [DT_F8E5M2FNUZ] = {"float8_e5m2fnuz", 8},
    [DT_U4] = {"uint4", 4},
    [DT_I4] = {"int4", 4},
    [DT_F4E2M1] = {"float4_e2m1fn", 4},
    [DT_F8E8M0] = {"float8_e8m0fnu", 8},
    [DT_U2] = {"uint2", 2},
    [DT_I2] = {"int2", 2},
    [DT_F6E2M3] = {"float6_e2m3fn", 6},
    [DT_F6E3M2] = {"float6_e3m2fn", 6},
};

const char *dtype_name(DType type) { return (unsigned)type < DT_COUNT ? TYPES[type].name : "unknown"; }
int dtype_bits(DType type) { return (unsigned)type < DT_COUNT ? TYPES[type].bits : 0; }

typedef union FloatBits {
  float value;
  uint32_t bits;
} FloatBits;

float f16_to_float(uint16_t bits) {
  uint32_t exponent = bits >> 10 & 31U, fraction = bits & 1023U;
  FloatBits result = {.bits = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13};
  if (exponent == 0) result.value = (float)fraction * 0x1p-24F;
  result.bits |= (bits & 0x8000U) << 16;
  return result.value;
}

uint16_t f16_from_float(float value) {
  uint32_t sign = (FloatBits){value}.bits >> 16 & 0x8000U;
  FloatBits magnitude = {fabsf(value)};
  if (isnan(value)) return (uint16_t)(sign | 0x7e00U);
  if (magnitude.value >= 65520.0F) return (uint16_t)(sign | 0x7c00U);
  if (magnitude.value < 0x1p-14F) {
    // A float near one half has the spacing of subnormal halves, so the addition does the rounding.
    FloatBits shifted = {magnitude.value + 0.5F};
    return (uint16_t)(sign | (shifted.bits & 0x7ffU));
  }
  uint32_t rounded = magnitude.bits + 0xfffU + (magnitude.bits >> 13 & 1U);
  return (uint16_t)(sign | ((rounded >> 13) - (112U << 10)));
}

float bf16_to_float(uint16_t bits) { return (FloatBits){.bits = (uint32_t)bits << 16}.value; }

uint16_t bf16_from_float(float value) {
  uint32_t bits = (FloatBits){value}.bits;
  if (isnan(value)) return (uint16_t)(bits >> 16 | 0x40U);
  return (uint16_t)((bits + 0x7fffU + (bits >> 16 & 1U)) >> 16);
}

float code_to_float(DType type, int code) {
  if (type == DT_F8E8M0) return code == UINT8_MAX ? NAN : ldexpf(1, code - 127);
  NarrowFloat format = narrow_float_format((int)type);
  int magnitude = code & (format.sign - 1), exponent = magnitude >> format.mantissa;
  int steps = exponent ? magnitude - ((exponent - 1) << format.mantissa) : magnitude;
  float value = (float)steps *
                (FloatBits){.bits = (uint32_t)(127 + exponent + !exponent - format.bias - format.mantissa) << 23}.value;
  if (magnitude > format.largest_code) value = magnitude == format.infinity_code ? INFINITY : NAN;
  return code & format.sign ? -value : value;
}

uint8_t float8_from_float(DType type, float value) {
  if (isnan(value)) return INT8_MAX;
  NarrowFloat format = narrow_float_format((int)type);
  uint32_t dropped = 23U - (uint32_t)format.mantissa, smallest_normal = (128U - (uint32_t)format.bias) << 23;
  FloatBits magnitude = {fabsf(value)}, base = {.bits = smallest_normal + (dropped << 23)};
  // Floats near `base` have the spacing of the subnormals, so the addition does their rounding.
  uint32_t code = (FloatBits){magnitude.value + base.value}.bits - base.bits;
  if (magnitude.bits >= smallest_normal) {
    uint32_t rounded = magnitude.bits + (1U << (dropped - 1)) - 1 + (magnitude.bits >> dropped & 1U);
    code = (rounded - smallest_normal + (1U << 23)) >> dropped;
  }
  if (code > (uint32_t)format.largest_code) code = (uint32_t)format.largest_code;
  return (uint8_t)(code | ((FloatBits){value}.bits >> 24 & 0x80U));
}

void halves_from_floats(DType type, uint16_t *halves, const void *floats, size_t count) {
  for (size_t i = 0; i < count; i++) {
    float value;
    memcpy(&value, (const char *)floats + i * sizeof value, sizeof value);
    halves[i] = type == DT_F16 ? f16_from_float(value) : bf16_from_float(value);
  }
}

Scalar scalar_load(DType type, const void *elements, int64_t index) {
  int size = dtype_size(type), unused_bits = (64 - 8 * size) % 64;
  uint64_t bits = 0;
  memcpy(&bits, (const char *)elements + index * size, (size_t)size);
  switch (type) {
  case DT_F16: return (Scalar){.real = f16_to_float((uint16_t)bits)};
  case DT_BF16: return (Scalar){.real = bf16_to_float((uint16_t)bits)};
  case DT_F32: return (Scalar){.real = (FloatBits){.bits = (uint32_t)bits}.value};
  case DT_BOOL: return (Scalar){.integer = bits != 0};
  default:
    return (Scalar){.integer = dtype_is_signed(type) ? (int64_t)(bits << unused_bits) >> unused_bits : (int64_t)bits};
  }
}

void scalar_store(DType type, void *elements, int64_t index, Scalar value) {
  uint64_t bits = (uint64_t)value.integer;
  if (type == DT_F16) bits = f16_from_float((float)value.real);
  if (type == DT_BF16) bits = bf16_from_float((float)value.real);
  if (type == DT_F32) bits = (FloatBits){(float)value.real}.bits;
  int size = dtype_size(type);
  memcpy((char *)elements + index * size, &bits, (size_t)size);
}
