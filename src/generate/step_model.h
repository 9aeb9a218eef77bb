// Rewrites a decoder into a model that runs a whole step: it reads the newest tokens from a history on the device, and
// appends the one that it samples. onnx/ops/generation.h describes its inputs. The caches keep their names.
#ifndef TERCEL_GENERATE_STEP_MODEL_H
#define TERCEL_GENERATE_STEP_MODEL_H

#include "generate/decoder.h"

#define STEP_HISTORY "tercel.history"
#define STEP_ROWS "tercel.rows"
#define STEP_EXTENT "tercel.extent"
#define STEP_TOKENS "tercel.tokens"           // an output: int32 [batch, 1]
#define STEP_NEW_HISTORY "tercel.new_history" // an output

// `digit_bits` is how many bits of a threshold the sampler settles in one pass over the vocabulary. It is read whenever
// a step is compiled, so it may be set once the device is known.
void step_model_rewrite(Arena *arena, OnnxModel *model, const Decoder *decoder, const int64_t *digit_bits);

#endif
