// What the reader works out once a graph's nodes are read: their order, and how long each value is needed.
#ifndef TERCEL_ONNX_READ_DATAFLOW_H
#define TERCEL_ONNX_READ_DATAFLOW_H

#include "onnx/read/model.h"

// Sorts the nodes, moving as few as it can, and sets the graph's captures and its values' producers and last uses.
// Its subgraphs must have been through this already.
void dataflow_order(Arena *arena, Arena *scratch, OnnxModel *model, OnnxGraph *graph);
// Sets is_repeatable throughout the model, and keeps what those values are made from alive as long as they are.
void dataflow_find_repeatable(Arena *scratch, OnnxModel *model);

#endif
