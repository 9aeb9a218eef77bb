// Converts between float32 and the codes of narrow floats. code_to_float and float8_from_float define the results.
#include <math.h>

#include "kernels/core/element.h"
#include "narrow_float.h"

enum { F32_MANTISSA = 23, F32_BIAS = 127, F32_INFINITY = 0x7f800000, F32_NAN = 0x7fc00000 };

static Val bits_of(KirBuilder *k, Val x) { return k_convert(k, KIR_BITCAST, KIR_I32, x); }
static Val float_of(KirBuilder *k, Val bits) { return k_convert(k, KIR_BITCAST, KIR_F32, bits); }

static Val replaced(KirBuilder *k, Val x, Val where, int value) { return k_select(k, where, k_int(k, value), x); }

static Val decode_exponent(KirBuilder *k, Val code) {
  Val bits = k_with(k, KIR_MAX, k_with(k, KIR_SHL, code, F32_MANTISSA), 1 << (F32_MANTISSA - 1));
  return float_of(k, replaced(k, bits, k_with(k, KIR_EQ, code, UINT8_MAX), F32_NAN));
}

// No step has a subnormal float32, which a device might flush to zero.
Val code_decode(KirBuilder *k, DType type, Val code) {
  if (type == DT_F8E8M0) return decode_exponent(k, code);
  NarrowFloat format = narrow_float_format((int)type);
  Val magnitude = k_with(k, KIR_AND, code, format.sign - 1);
  Val normal = k_plus(k, k_with(k, KIR_SHL, magnitude, F32_MANTISSA - format.mantissa),
                      (F32_BIAS - format.bias) << F32_MANTISSA);
  Val step = k_real(k, KIR_F32, ldexp(1, 1 - format.bias - format.mantissa));
  Val subnormal = bits_of(k, k_mul(k, k_convert(k, KIR_CONVERT, KIR_F32, magnitude), step));
  Val bits = k_select(k, k_with(k, KIR_LT, magnitude, 1 << format.mantissa), subnormal, normal);
  if (format.nan_code != NO_CODE)
    bits = k_select(k, k_with(k, KIR_LE, magnitude, format.largest_code), bits, k_int(k, F32_NAN));
  if (format.infinity_code != NO_CODE)
    bits = replaced(k, bits, k_with(k, KIR_EQ, magnitude, format.infinity_code), F32_INFINITY);
  Val sign = k_with(k, KIR_SHL, k_with(k, KIR_AND, code, format.sign), 32 - dtype_bits(type));
  return float_of(k, k_binary(k, KIR_OR, bits, sign));
}

Val float8_encode(KirBuilder *k, DType type, Val x) {
  if (target_has_float8(kir_target(k))) {
    Val pair = kir_emit(k, KIR_PACK_BYTES, KIR_I32, 1, OPERANDS(x, x, k_int(k, 0)), ATTRIBUTES(.packed.type = type));
    return k_with(k, KIR_AND, pair, UINT8_MAX);
  }
  NarrowFloat format = narrow_float_format((int)type);
  int dropped = F32_MANTISSA - format.mantissa, smallest_normal = (F32_BIAS + 1 - format.bias) << F32_MANTISSA;
  int base = smallest_normal + (dropped << F32_MANTISSA); // floats near it have the spacing of the subnormals
  Val magnitude = k_with(k, KIR_AND, bits_of(k, x), INT32_MAX);
  Val subnormal = k_plus(k, bits_of(k, k_add(k, float_of(k, magnitude), float_of(k, k_int(k, base)))), -base);
  Val is_odd = k_with(k, KIR_AND, k_with(k, KIR_USHR, magnitude, dropped), 1);
  Val rounded = k_plus(k, magnitude, (1 << (dropped - 1)) - 1 - smallest_normal + (1 << F32_MANTISSA));
  Val normal = k_with(k, KIR_MIN, k_with(k, KIR_USHR, k_add(k, rounded, is_odd), dropped), format.largest_code);
  Val code = k_select(k, k_with(k, KIR_LT, magnitude, smallest_normal), subnormal, normal);
  code = k_binary(k, KIR_OR, code, k_with(k, KIR_AND, k_with(k, KIR_USHR, bits_of(k, x), 24), format.sign));
  return k_select(k, k_with(k, KIR_LE, magnitude, F32_INFINITY), code, k_int(k, INT8_MAX));
}
