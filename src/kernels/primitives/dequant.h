// Turns the words of packed weights into operands, in registers.
#ifndef TERCEL_KERNELS_PRIMITIVES_DEQUANT_H
#define TERCEL_KERNELS_PRIMITIVES_DEQUANT_H

#include "kernels/core/gen.h"

// What one block of one column is unpacked with: elements of the operand type, as loaded.
typedef struct BlockScale {
  Val scales, zeros; // the latter is no value where the packing has one zero for all
  int position;      // among those loaded
} BlockScale;

// Of the block that holds row `depth`, in the packing's tables.
Val block_scale_index(KirBuilder *k, const Quantization *quant, Val column, Val depth);
// Loads those of one column, or of two that start at an even one, for the block that holds row `depth`.
BlockScale block_scale_load(Gen *gen, const Quantization *quant, Val column, int columns, Val depth, Val mask);
// The word of the operand type that has this number among those that a packed word makes.
Val dequantize_operand(KirBuilder *k, const Quantization *quant, Val word, BlockScale scale, int number);
// Writes the first `count` weights of a word as words of the operand type.
void dequantize_word(KirBuilder *k, const Quantization *quant, Val word, BlockScale scale, int count, Val *words);

#endif
