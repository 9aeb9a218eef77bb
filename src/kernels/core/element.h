// Elements of the graph's types in registers: how they are loaded, stored and operated on.
// Halves are held as KIR_F32, and narrow integers as KIR_I32, extended as their type says. Float8 is held as its code.
#ifndef TERCEL_KERNELS_CORE_ELEMENT_H
#define TERCEL_KERNELS_CORE_ELEMENT_H

#include "graph/map_op.h"
#include "kir/builder.h"

#define LOG2_E 1.4426950408889634

enum { MAX_VECTOR_WIDTH = 8 };

KirType register_type(DType type);
Val element_literal(KirBuilder *k, DType type, Scalar value);

// `count` adjacent elements fill 1, 2, 4, 8 or 16 bytes. elements_load returns the raw words for element_unpack.
Val elements_load(KirBuilder *k, DType type, KirAddress address, int count, Val mask);
Val element_unpack(KirBuilder *k, DType type, Val words, int position);
// The element at position + shift in two vectors of `count` elements and at least a word, where shift < count.
Val element_unpack_shifted(KirBuilder *k, DType type, Val low, Val high, int count, Val shift, int position);
Val element_load(KirBuilder *k, DType type, KirAddress address, Val mask);
void elements_store(KirBuilder *k, DType type, KirAddress address, int count, const Val *values, Val mask);
// The type in which a register's value passes through shared memory unchanged.
DType register_dtype(DType type);

Val code_decode(KirBuilder *k, DType type, Val code); // of a float of 8 bits or fewer
Val float8_encode(KirBuilder *k, DType type, Val x);

// With `relaxed`, float32 results may use fast approximations that are only as accurate as a half needs.
Val element_apply(KirBuilder *k, MapOp op, DType type, DType operand_type, const Val *operands, bool relaxed);
Val element_combine(KirBuilder *k, MapOp op, DType type, Val a, Val b);
// erf(scale * x) under fast maths.
Val element_relaxed_erf(KirBuilder *k, Val x, double scale);

#endif
