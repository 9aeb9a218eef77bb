// Dequantisation by the magic-number trick of FasterTransformer and Marlin: the bits of an integer are placed in the
// fraction of a power of two, which is then subtracted together with the zero point. It needs no conversion
// instruction.
#include "kernels/primitives/dequant.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/core/element.h"
#include "kernels/primitives/fragments.h"
#include "kir/ops.h"
#include "narrow_float.h"

enum { F16_BIAS = 15, F16_FRACTION = 10, BF16_FRACTION = 7, FLOAT_FRACTION = 23, FLOAT_BIAS = 127 };

Val block_scale_index(KirBuilder *k, const Quantization *quant, Val column, Val k_index) {
  Val index = k_times(k, k_over(k, column, GPU_SCALE_PANEL), quant->block_count * GPU_SCALE_PANEL);
  index = k_add(k, index, k_modulo(k, column, GPU_SCALE_PANEL));
  if (quant->block_count > 1)
    index = k_add(k, index, k_times(k, k_over(k, k_index, quant->block_size), GPU_SCALE_PANEL));
  return index;
}

BlockScale block_scale_load(Gen *gen, const Quantization *quant, Val column, int columns, Val k_index, Val mask) {
  KirBuilder *k = gen->k;
  Val index = block_scale_index(k, quant, column, k_index);
  DType type = quant->scales->type;
  BlockScale scale = {.scales = elements_load(k, type, gen_element(gen, quant->scales, index), columns, mask)};
  if (quant->zero_points)
    scale.zeros = elements_load(k, type, gen_element(gen, quant->zero_points, index), columns, mask);
  return scale;
}

static Val and_or(KirBuilder *k, Val word, int64_t kept, Val added) {
  return kir_emit(k, KIR_AND_OR, KIR_I32, 1, OPERANDS(word, k_int(k, kept), added), NO_ATTRIBUTES);
}

static Val doubled_half(KirBuilder *k, Val word, int position) {
  return kir_emit(k, KIR_PERMUTE_BYTES, KIR_I32, 1, OPERANDS(word, word),
                  ATTRIBUTES(.selector = position ? 0x3232 : 0x1010));
}

// A bfloat16 has only 7 bits of fraction, so it takes only narrow values, at its lowest bits, and small zero points.
bool dequantizes_in_pairs(const Target *target, const Quantization *quant) {
  if (quant->scales->type == DT_F16) return kir_target_has(target, KIR_NEEDS_HALF_ARITHMETIC);
  return quant->scales->type == DT_BF16 && !quant->format && target->has_bf16 && quant->bits < BF16_FRACTION &&
         abs(quant->zero_point) <= 1 << BF16_FRACTION;
}

// Two narrow floats as float16, divided by quant_scale_factor. With their bits moved to a half's places, only the bias
// of the exponent differs.
static Val decode_pair(KirBuilder *k, DType format, Val word, int pair) {
  enum { SIGN = 0x8000, TOP_EXPONENT_BIT = 0x4000, LOWEST_E4M3_BIT = 0x80 };
  int bits = dtype_bits(format), place = F16_FRACTION - narrow_float_format((int)format).mantissa;
  Val top = k_with(k, KIR_SHL, word, 16 - bits - quant_shift(bits, 2 * pair));
  Val magnitude = k_with(k, KIR_AND, k_with(k, KIR_USHR, top, 16 - bits - place),
                         (int64_t)(((1 << (bits - 1)) - 1) << place) * BOTH_HALVES);
  if (format == DT_F8E4M3FN) // only the code of NaN carries into that bit, and it stays NaN
    magnitude = and_or(k, k_plus(k, magnitude, (int64_t)LOWEST_E4M3_BIT * BOTH_HALVES),
                       (int64_t)TOP_EXPONENT_BIT * BOTH_HALVES, magnitude);
  Val halves = and_or(k, top, (int32_t)(SIGN * (uint32_t)BOTH_HALVES), magnitude);
  double factor = ldexp(1, F16_BIAS - narrow_float_format((int)format).bias) / quant_scale_factor(format, DT_F16);
  return factor == 1 ? halves : fma_halves(k, DT_F16, halves, halves_of(k, DT_F16, factor), halves_of(k, DT_F16, -0.0));
}

static Val dequantize_pair(KirBuilder *k, const Quantization *quant, Val word, BlockScale scale, int pair) {
  DType type = quant->scales->type;
  if (quant->format)
    return fma_halves(k, type, decode_pair(k, quant->format, word, pair), doubled_half(k, scale.scales, scale.position),
                      halves_of(k, type, -0.0));
  int shift = quant_shift(quant->bits, 2 * pair), place = type == DT_F16 ? shift % 8 : 0;
  int64_t fields = (int64_t)(((1 << quant->bits) - 1) << place) * BOTH_HALVES;
  double base = ldexp(1, (type == DT_F16 ? F16_FRACTION : BF16_FRACTION) - place);
  Val biased = and_or(k, k_with(k, KIR_USHR, word, shift - place), fields, halves_of(k, type, base));
  Val quantized = fma_halves(k, type, biased, halves_of(k, type, 1), halves_of(k, type, -base - quant->zero_point));
  if (scale.zeros)
    quantized = fma_halves(k, type, doubled_half(k, scale.zeros, scale.position), halves_of(k, type, -1), quantized);
  return fma_halves(k, type, quantized, doubled_half(k, scale.scales, scale.position), halves_of(k, type, -0.0));
}

Val dequantize_float(KirBuilder *k, const Quantization *quant, Val word, BlockScale scale, int position) {
  DType type = quant->scales->type;
  int shift = quant_shift(quant->bits, position), place = shift % 16, exponent = FLOAT_FRACTION - place;
  if (quant->format) {
    Val code = k_with(k, KIR_AND, k_with(k, KIR_USHR, word, shift), (1 << quant->bits) - 1);
    Val factor = k_real(k, KIR_F32, 1.0 / quant_scale_factor(quant->format, type));
    factor = k_mul(k, element_unpack(k, type, scale.scales, scale.position), factor);
    return k_mul(k, code_decode(k, quant->format, code), factor);
  }
  Val biased = and_or(k, k_with(k, KIR_USHR, word, shift - place), ((1 << quant->bits) - 1) << place,
                      k_int(k, (FLOAT_BIAS + exponent) << FLOAT_FRACTION));
  Val quantized =
      k_sub(k, k_convert(k, KIR_BITCAST, KIR_F32, biased), k_real(k, KIR_F32, ldexp(1, exponent) + quant->zero_point));
  if (scale.zeros) quantized = k_sub(k, quantized, element_unpack(k, type, scale.zeros, scale.position));
  return k_mul(k, quantized, element_unpack(k, type, scale.scales, scale.position));
}

Val dequantize_operand(KirBuilder *k, const Quantization *quant, Val word, BlockScale scale, int number) {
  DType type = quant->scales->type;
  if (dequantizes_in_pairs(kir_target(k), quant)) return dequantize_pair(k, quant, word, scale, number);
  if (type == DT_F32) return k_convert(k, KIR_BITCAST, KIR_I32, dequantize_float(k, quant, word, scale, number));
  return k_pack_halves(k, type, dequantize_float(k, quant, word, scale, 2 * number),
                       dequantize_float(k, quant, word, scale, 2 * number + 1));
}

void dequantize_word(KirBuilder *k, const Quantization *quant, Val word, BlockScale scale, int count, Val *words) {
  for (int i = 0; i < count * dtype_size(quant->scales->type) / 4; i++)
    words[i] = dequantize_operand(k, quant, word, scale, i);
}
