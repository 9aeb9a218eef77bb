// Keeps sizes that come from data on the device. Lowering treats such a size as a symbol, and this file then rebuilds
// each node that depends on one at its upper bound. The elements beyond the true size, the padding, hold anything, so
// they are masked wherever they could reach a true element or report a bad index.
#ifndef TERCEL_ONNX_LOWER_PADDING_H
#define TERCEL_ONNX_LOWER_PADDING_H

#include "graph/graph.h"

typedef struct DataSize {
  Dim size, bound;
  const Node *source;
  Node *count;    // the source as a padded int64 of rank 0
  bool is_capped; // the model keeps only so many, as a detector does of its proposals, and so it is mostly at its bound
} DataSize;

// What a node needs of the counts in order to be valid. The host tests it when they come back.
typedef struct CountRule {
  Dim slack; // must not be negative
  const char *message;
} CountRule;

typedef LIST(CountRule) CountRules;

typedef struct Padding {
  Graph *graph;
  LIST(DataSize) sizes;
  int first_id;       // no earlier node depends on a size from data
  Table padded;       // by node
  double work;        // of the padded nodes at their bounds, in operations on elements
  double capped_work; // likewise, of those whose sizes are all capped
  CountRules rules;
} Padding;

// The symbol for the value of a one-element integer node, which lies in [0, bound]. `is_cap` says that the model cuts
// it off there.
Dim padding_add_size(Padding *padding, Node *count, Dim bound, bool is_cap, const char *name);
// Has a run fail unless `count` is positive or `needed` is 0. The message names the node that is being lowered.
void padding_require_some(Padding *padding, Dim count, Dim needed, const char *problem);
Shape padding_bounds(const Padding *padding, const Shape *shape);
// Fails if the node has no padded form, or a very large one.
Node *padding_apply(Padding *padding, Node *node);
// A vector as long as the padded node, which starts with the true elements in their order.
Node *padding_pack(Padding *padding, Node *node);

#endif
