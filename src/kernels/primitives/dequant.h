// Dequantises block-quantised weights into MMA operands, in registers.
#ifndef TERCEL_KERNELS_PRIMITIVES_DEQUANT_H
#define TERCEL_KERNELS_PRIMITIVES_DEQUANT_H

#include "kernels/core/gen.h"

// The scale and zero point of one block of one column, as raw words of the operand type.
typedef struct BlockScale {
  Val scales, zeros; // `zeros` is no value if all blocks share one zero point
  int position;      // of this column among the loaded elements
} BlockScale;

// The index, in the tables of scales and zero points, of the block that holds `k_index`.
Val block_scale_index(KirBuilder *k, const Quantization *quant, Val column, Val k_index);
// Loads that block's scales and zero points for one column, or for two that start at an even one.
BlockScale block_scale_load(Gen *gen, const Quantization *quant, Val column, int columns, Val k_index, Val mask);
// Returns word `number` of the operands that one quantised word expands to.
Val dequantize_operand(KirBuilder *k, const Quantization *quant, Val word, BlockScale scale, int number);
// Expands the first `count` weights of a quantised word into words of the operand type.
void dequantize_word(KirBuilder *k, const Quantization *quant, Val word, BlockScale scale, int count, Val *words);
// Whether those two have instructions for pairs of halves. If not, they round the results of the function below.
bool dequantizes_in_pairs(const Target *target, const Quantization *quant);
// One value of the word, as a float32.
Val dequantize_float(KirBuilder *k, const Quantization *quant, Val word, BlockScale scale, int position);

#endif
