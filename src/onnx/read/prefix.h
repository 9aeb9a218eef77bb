// Cuts a model short, to show what its inner nodes compute.
#ifndef TERCEL_ONNX_READ_PREFIX_H
#define TERCEL_ONNX_READ_PREFIX_H

#include "onnx/read/model.h"

// The first nodes of the main graph, or the model itself if it has no more. The outputs are what those nodes hand to
// the rest, without the values that follow from constants and sizes alone.
OnnxModel *onnx_prefix(Arena *arena, OnnxModel *whole, int node_count);

#endif
