// Recognises a decoder-only language model by the conventions of onnxruntime-genai's builder and of Optimum, whose
// files onnx-community publishes.
#ifndef TERCEL_GENERATE_DECODER_H
#define TERCEL_GENERATE_DECODER_H

#include "onnx/ops/generation.h"
#include "runtime/value.h"

typedef enum CacheKind {
  CACHE_SHARED,       // a KV cache with spare capacity, in which each sequence has its own length (GroupQueryAttention)
  CACHE_CONCATENATED, // a KV cache whose present is a Concat of its past and the new tokens, which the step replaces
  CACHE_GROWING, // a KV cache that gets longer in any other way, such as inside an If, and is bound as a growing value
  CACHE_STATE,   // recurrent or convolution state, whose size is fixed
} CacheKind;

// A pair of an input and an output that carries a sequence from step to step.
typedef struct DecoderCache {
  CacheKind kind;
  int past, present; // the model's values
  TensorType type;   // for one sequence of one token
  int batch_axis;
  int length_axis; // of a KV cache
  int64_t window;  // of a cache that holds only recent tokens, which must be at least that long; otherwise 0
} DecoderCache;

typedef struct DecoderInput {
  int value;
  StepInputRole role;
} DecoderInput;

typedef struct Decoder {
  LIST(DecoderInput) inputs;
  LIST(DecoderCache) caches;
  int logits;
  int64_t vocabulary;
  int64_t position_limit; // the rows of its rotary tables; 0 if the file does not tell
  // With LongRoPE, a mask wider than this selects other rotary tables, for all of the sequence; otherwise 0.
  int64_t short_context;
  bool pads_left;              // a KV cache has no spare capacity: the shorter rows of a batch start with padding
  bool has_state;              // a sequence cannot be cut back to a prefix
  bool can_batch;              // sequences of different lengths can share a run
  const DecoderCache *growing; // the first such cache, or NULL
} Decoder;

// Fails with ERROR_UNSUPPORTED, and says what does not fit the conventions. The model is not changed.
Decoder decoder_recognize(Arena *arena, const OnnxModel *model);
// The shape of an input for one sequence with so many cached and new tokens.
TensorType decoder_input_type(const OnnxModel *model, DecoderInput input, int64_t past, int64_t tokens);
TensorType decoder_cache_type(const DecoderCache *cache, int64_t length);

#endif
