// Sequences that are made and used up within one segment, such as the list to which a scripted loop appends. They exist
// only while lowering, as tensors that hold their items. If one is needed beyond that, host steps make it.
#ifndef TERCEL_ONNX_OPS_SEQUENCE_H
#define TERCEL_ONNX_OPS_SEQUENCE_H

#include "onnx/lower/lowering.h"

struct Sequence {
  const Sequence *earlier; // NULL at the start, which has no items
  Node *items;             // the last ones, which have one shape, along axis 0
  bool is_unknown;         // of the start: it stands for what a loop's earlier trips have left
};

const Sequence *sequence_start(Op *op, bool is_unknown);
const Sequence *sequence_extended(Op *op, const Sequence *earlier, Node *items);
// The items that follow `start`, along axis 0. Leaves the node to the host if they differ in shape, or are none.
Node *sequence_items_since(Op *op, const Sequence *sequence, const Sequence *start);

#endif
