// Arithmetic on linearly quantised tensors. Scales and zero points broadcast, and a zero point may be NULL.
#ifndef TERCEL_ONNX_OPS_QUANTIZED_H
#define TERCEL_ONNX_OPS_QUANTIZED_H

#include "onnx/ops/parts.h"

Tensor saturated(Node *whole_numbers, DType type);        // from floats to any integer type
Node *dequantize(Node *x, Node *scale, Node *zero_point); // float32
// `x` is float32, and already divided by the scale.
Tensor round_to_quantized(Node *x, Node *zero_point, DType type);

// Weights that are packed into bytes.
DType unsigned_weight_type(int64_t bits);
Node *unpack_weights(Node *bytes, DType type); // the elements of this type that the bytes hold, along the last axis
Node *middle_level(Graph *graph, DType type);  // the default zero point
Node *from_prepacked(Node *codes, Shape shape, int bits, bool is_interleaved);

typedef struct Quantized {
  Node *value, *scale, *zero_point;
} Quantized;

Quantized quantize_by_range(Node *x); // to uint8, as DynamicQuantizeLinear
// The inputs with these numbers, or -1 for none. A scale or zero point with one element becomes a scalar. The scale is
// float32.
Quantized in_quantized(Op *op, int value, int scale, int zero_point);
// The scale and zero point are inputs `scale` and `scale + 1`.
void out_quantized(Op *op, Node *real, int scale, DType type);

// Of 8-bit matrices, with a vector of parameters standing for the rows of `a` or the columns of `b`. The result is
// float32: the exact sums plus the int32 bias, if any, times the scales.
Node *quantized_matmul(Quantized a, Quantized b, Node *bias);

#endif
