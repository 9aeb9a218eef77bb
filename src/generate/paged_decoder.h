// Turns a decoder that onnxruntime-genai's builder has exported for paged attention into one of the usual kind.
//
// Such a file leaves it to its caller to deal out the blocks of a pool. A generator has a slot for each sequence
// instead, in which GroupQueryAttention finds the keys without a table. The rest of the model keeps its sequences end
// to end, which costs nothing, as those of one step all have the same number of new tokens.
#ifndef TERCEL_GENERATE_PAGED_DECODER_H
#define TERCEL_GENERATE_PAGED_DECODER_H

#include "onnx/read/model.h"

// Leaves any other model as it is.
void paged_decoder_unpage(Arena *arena, OnnxModel *model);

#endif
