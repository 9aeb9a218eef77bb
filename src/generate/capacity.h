// Decides how many sequences a generator holds, and how long each may be.
#ifndef TERCEL_GENERATE_CAPACITY_H
#define TERCEL_GENERATE_CAPACITY_H

#include "generate/decoder.h"
#include "runtime/session.h"

typedef struct Capacity {
  int slots;              // each holds the caches of one sequence
  int64_t context_length; // the most tokens of a sequence
  int64_t positions;      // of a KV cache: the context length rounded up
  bool can_batch;         // adjacent slots can run as one batch
} Capacity;

// Fails with the numbers if the weights and one sequence cannot fit the device.
Capacity capacity_choose(const Session *session, const Decoder *decoder, GeneratorSettings settings);
size_t capacity_slot_bytes(const Capacity *capacity, const DecoderCache *cache); // from one slot to the next

#endif
