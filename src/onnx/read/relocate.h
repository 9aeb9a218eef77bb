// Finds the tensors in an encoded model: to read all but their data, or to encode it again with that in other places.
#ifndef TERCEL_ONNX_READ_RELOCATE_H
#define TERCEL_ONNX_READ_RELOCATE_H

#include "onnx/read/model.h"

// Keeps all of the file but the data of its large tensors.
void onnx_keep_structure(const OnnxFile *file);

// Returns the location of the tensor's data as external data, or NULL to have it inside the model. `is_weight` says
// that it is an initialiser of the main graph.
typedef const char *(*TensorPlacer)(void *context, const OnnxTensor *tensor, bool is_weight);

// `model` was read from `file`, and supplies the weights. With `is_weightless`, the learned ones are placed as missing.
Bytes onnx_relocate(Arena *arena, const OnnxFile *file, const OnnxModel *model, bool is_weightless, TensorPlacer place,
                    void *context);

#endif
