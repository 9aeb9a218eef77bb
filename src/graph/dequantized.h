// Recognises float tensors that are dequantised from integers or floats of 8 bits or fewer.
#ifndef TERCEL_GRAPH_DEQUANTIZED_H
#define TERCEL_GRAPH_DEQUANTIZED_H

#include "graph/graph.h"

// (values - zero_point) * scale. All three have the tensor's shape; the zero point and scale are float32.
typedef struct Dequantized {
  Node *values, *zero_point, *scale;
  // DT_NONE if the values are int8 or uint8. Otherwise the narrow float that they are, whose zero point is 0. Float4
  // values are uint8 codes, and the others have their own type.
  DType format;
} Dequantized;

bool dequantized_match(Node *node, Dequantized *parts);
// The float32 values of float4 codes, which are uint8 below 16.
Node *float4_values(Node *codes);

// Bounds on an 8-bit tensor's elements, which are narrower than its type's where it was unpacked from fewer bits.
typedef struct QuantRange {
  int low, high;
} QuantRange;

QuantRange quant_range(const Node *values);

// Whether the node provably stays the same along an axis, within each aligned block of this length.
bool node_is_blockwise(const Node *node, int axis, Dim block);

#endif
