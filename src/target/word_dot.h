// How the CPU's GEMM reads operands that are narrower than float32.
#ifndef TERCEL_TARGET_WORD_DOT_H
#define TERCEL_TARGET_WORD_DOT_H

#include "base/dtype.h"

// It multiplies bytes and halves a 32-bit word at a time, and each word holds this many adjacent k. So K is a
// multiple of it, and both operands are contiguous along K, with offsets and strides that are multiples of it too.
static inline int word_length(DType operand) { return dtype_size(operand) < 4 ? 4 / dtype_size(operand) : 1; }

enum { LONGEST_WIDENED_HEAD = 1024 }; // attention widens keys and values that are halves, a block at a time

#endif
