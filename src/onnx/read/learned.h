// Says which of a model's constants are weights, and what they are called.
#ifndef TERCEL_ONNX_READ_LEARNED_H
#define TERCEL_ONNX_READ_LEARNED_H

#include "onnx/read/model.h"

enum { MOST_SETTINGS = 8 }; // an attribute with no more floats, one for each axis or channel, holds no weights

// Fills in `weight_name` and `is_learned`, and adds to the model's weights those beyond the main graph's initialisers.
void onnx_find_weights(Arena *arena, Arena *scratch, OnnxModel *model);

bool onnx_looks_learned(const OnnxTensor *tensor); // for one that is no value of the model

// Some operators, such as those of classical machine learning, have their weights as attributes. Those can be neither
// left out nor replaced. Returns words that name the first, or NULL.
const char *onnx_learned_attribute(Arena *arena, const OnnxGraph *graph);

#endif
