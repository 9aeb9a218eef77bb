// Keeps sizes that come from data on the device. Lowering treats such a size as a symbol, and this file then rebuilds
// each node that depends on one at its upper bound. The elements beyond the true size, the padding, hold anything, so
// they are masked wherever they could reach a true element or report a bad index.
#ifndef TERCEL_ONNX_LOWER_PADDING_H
#define TERCEL_ONNX_LOWER_PADDING_H

#include "graph/graph.h"

typedef struct DataSize {
  Dim size, bound;
  const Node *source;
  Node *count; // the source as a padded int64 of rank 0
} DataSize;

typedef struct Padding {
  Graph *graph;
  LIST(DataSize) sizes;
  int first_id; // no earlier node depends on a size from data
  Table padded; // by node
  double work;  // of the padded nodes at their bounds, in operations on elements
} Padding;

// The symbol for the value of a one-element integer node, which lies in [0, bound].
Dim padding_add_size(Padding *padding, Node *count, Dim bound, const char *name);
Shape padding_bounds(const Padding *padding, const Shape *shape);
// Fails if the node has no padded form, or a very large one.
Node *padding_apply(Padding *padding, Node *node);
// A vector as long as the padded node, which starts with the true elements in their order.
Node *padding_pack(Padding *padding, Node *node);

#endif
