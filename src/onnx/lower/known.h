// Partial evaluation: finds the contents of small tensors at compile time, as numbers or in terms of symbolic sizes.
#ifndef TERCEL_ONNX_LOWER_KNOWN_H
#define TERCEL_ONNX_LOWER_KNOWN_H

#include "graph/graph.h"

enum { MAX_KNOWN_COUNT = 64 };

// An element is `number` if `size` is a constant, and otherwise size / divisor. Only floats have a divisor above 1.
typedef struct Known {
  Scalar number;
  Dim size;
  int64_t divisor;
} Known;

typedef struct KnownValues {
  Arena *arena;
  Table facts; // by node
  void *context;
  const Known *(*read_input)(void *context, const Node *input, int64_t count);
} KnownValues;

Known known_of_dim(Dim dim);
// These specialise a symbolic element, with a guard, where they must.
Scalar known_number(Known element, DType type);
Dim known_dim(Known element, DType type);

// All elements of a small tensor, or NULL unless they follow from constants, sizes and the inputs read so far.
const Known *known_peek(KnownValues *values, Node *node);
// May also read inputs and specialise sizes. NULL if a kernel must compute the contents first. Then nothing has been
// read.
const Known *known_force(KnownValues *values, Node *node, int *count);
// The literal, constant or iota that equals a small known tensor, or else the node.
Node *known_fold(KnownValues *values, Node *node);

#endif
