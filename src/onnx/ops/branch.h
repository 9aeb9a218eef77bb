// What If and Loop share when they run a subgraph only if a condition from data holds.
#ifndef TERCEL_ONNX_OPS_BRANCH_H
#define TERCEL_ONNX_OPS_BRANCH_H

#include "graph/loop.h"
#include "onnx/lower/lowering.h"

// Whether the value is the same in every run with these sizes.
bool is_fixed(Op *op, Node *value);
// Lowers a subgraph as the loop's body. With `may_be_skipped`, what the subgraph captures becomes a carried value, so
// that none of its work is hoisted to where it would always run.
void inline_body(Op *op, const OnnxGraph *graph, LoopBuilder *loop, bool may_be_skipped);
// The node of a tensor that a region may carry. Any other tensor ends the segment.
Node *plain_node(Op *op, Tensor tensor);
bool have_same_form(const Node *a, const Node *b); // type and shape

#endif
