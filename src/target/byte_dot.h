// How the CPU's integer GEMM reads its operands.
#ifndef TERCEL_TARGET_BYTE_DOT_H
#define TERCEL_TARGET_BYTE_DOT_H

// It multiplies uint8 by int8 a 32-bit word at a time, and each word holds this many adjacent k. So K is a multiple of
// it, and both operands are contiguous along K, with offsets and strides that are multiples of it too.
enum { DOT_BYTES = 4 };

#endif
