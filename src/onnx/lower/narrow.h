// Float8, 6-bit, 4-bit and 2-bit elements, which graphs hold as bytes.
#ifndef TERCEL_ONNX_LOWER_NARROW_H
#define TERCEL_ONNX_LOWER_NARROW_H

#include "onnx/lower/lower.h"

static inline bool dtype_is_narrow(DType type) { return type >= DT_F8E4M3FN && type < DT_COUNT; }
static inline bool dtype_is_packed(DType type) { return dtype_is_narrow(type) && dtype_bits(type) < 8; }
// The shape of the node that holds a tensor.
Shape storage_shape(DType type, Shape shape);

// Reads the last axis as a stream of `from`-bit fields, lowest bits first, and cuts that into `count` fields of `to`
// bits. They are uint32, or uint64 if either width needs it.
Node *regroup_bits(Node *fields, int from, int to, Dim count);

// One element for each of the tensor's: the bits of a narrow one as DT_U8, and any other type as it is. Operators that
// only move elements work on these.
Node *tensor_codes(Tensor tensor);
Tensor tensor_from_codes(Node *codes, DType type);

// The values: float32 for narrow floats, int8 or uint8 for narrow integers, and any other type as it is.
Node *tensor_decode(Tensor tensor);
// Casts to any type. Narrow floats round to the nearest, ties to even (float8e8m0 rounds up), and `saturate` holds
// float8 within its finite range. Narrow integers keep the low bits.
Tensor tensor_encode(Node *values, DType type, bool saturate);

typedef enum ExponentRounding { ROUND_UP, ROUND_DOWN, ROUND_NEAREST } ExponentRounding;
Tensor tensor_encode_exponent(Node *values, ExponentRounding rounding, bool saturate); // to float8e8m0

#endif
