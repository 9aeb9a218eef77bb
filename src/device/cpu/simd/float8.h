// Casts between float32 and the codes of float8. code_to_float and float8_from_float define their results.
#ifndef TERCEL_DEVICE_CPU_SIMD_FLOAT8_H
#define TERCEL_DEVICE_CPU_SIMD_FLOAT8_H

#include "device/cpu/simd/map.h"
#include "narrow_float.h"

VECTOR Floats with_bits(int32_t bits) { return (Floats)((Ints){0} + bits); }

VECTOR_LOOP Floats floats_from_float8(Ints codes, DType type) {
  NarrowFloat format = narrow_float_format((int)type);
  Ints size = codes & INT8_MAX;
  Floats normal = (Floats)((size << (23 - format.mantissa)) + ((127 - format.bias) << 23));
  Floats subnormal = __builtin_convertvector(size, Floats) * with_bits((128 - format.bias - format.mantissa) << 23);
  Floats x = choose(size < 1 << format.mantissa, subnormal, normal);
  x = choose(size > format.largest_code, choose(size == format.infinity_code, splat(INFINITY), splat(NAN)), x);
  return with_sign_of((Floats)((Bits)codes << 24), x);
}

VECTOR_LOOP Floats float8_from_floats(Floats x, DType type) {
  NarrowFloat format = narrow_float_format((int)type);
  int dropped = 23 - format.mantissa, smallest_normal = (128 - format.bias) << 23;
  Floats size = if_less(magnitude(x), with_bits((format.largest_code << dropped) + ((127 - format.bias) << 23)));
  Floats base = with_bits(smallest_normal + (dropped << 23)); // floats near it have the spacing of the subnormals
  Ints bits = (Ints)size, subnormal = (Ints)(size + base) - (Ints)base;
  Ints normal = (bits + ((1 << (dropped - 1)) - 1 - smallest_normal + (1 << 23)) + (bits >> dropped & 1)) >> dropped;
  Bits codes = (Bits)choose(bits < smallest_normal, (Floats)subnormal, (Floats)normal) | ((Bits)x >> 24 & 0x80);
  return choose(is_nan(x), with_bits(INT8_MAX), (Floats)codes);
}

VECTOR Floats floats_from_e8m0(Ints codes) {
  return choose(codes == UINT8_MAX, splat(NAN), choose(codes == 0, with_bits(1 << 22), (Floats)(codes << 23)));
}

LANE_KERNEL(e4m3_to_float, 1, Ints, floats_from_float8(x[0], DT_F8E4M3FN))
LANE_KERNEL(e5m2_to_float, 1, Ints, floats_from_float8(x[0], DT_F8E5M2))
LANE_KERNEL(e8m0_to_float, 1, Ints, floats_from_e8m0(x[0]))
LANE_KERNEL(float_to_e4m3, 1, Floats, float8_from_floats(x[0], DT_F8E4M3FN))
LANE_KERNEL(float_to_e5m2, 1, Floats, float8_from_floats(x[0], DT_F8E5M2))

#endif
