// Recognises float tensors that are dequantised from 8-bit or narrower integers.
#ifndef TERCEL_GRAPH_DEQUANTIZED_H
#define TERCEL_GRAPH_DEQUANTIZED_H

#include "graph/graph.h"

// (values - zero_point) * scale. All three have the tensor's shape; values are int8 or uint8, and the others float32.
typedef struct Dequantized {
  Node *values, *zero_point, *scale;
} Dequantized;

bool dequantized_match(Node *node, Dequantized *parts);

// Bounds on an 8-bit tensor's elements, which are narrower than its type's where it was unpacked from fewer bits.
typedef struct QuantRange {
  int low, high;
} QuantRange;

QuantRange quant_range(const Node *values);

// Whether the node provably stays the same along an axis, within each aligned block of this length.
bool node_is_blockwise(const Node *node, int axis, Dim block);

#endif
