// Generates tokens for requests that join and leave a batch. tercel.h describes the behaviour.
#ifndef TERCEL_GENERATE_GENERATOR_H
#define TERCEL_GENERATE_GENERATOR_H

#include "generate/request.h"
#include "generate/runner.h"

// The caches of one sequence. They outlast its request, so that a later prompt with the same prefix can use them.
typedef struct SequenceSlot {
  Request *request; // or NULL
  int32_t *tokens;  // the host's copy of the history, which lacks the tokens in flight
  int64_t known;    // tokens in the device's history once the queued steps have run
  int64_t cached;   // how many of those the caches then hold
  bool is_long;     // the caches were computed for a sequence longer than the decoder's short context
  int in_flight;    // steps that sample a token for it
} SequenceSlot;

typedef struct tercel_generator {
  Arena *arena;
  StepRunner runner;
  int64_t prefill_chunk;
  SequenceSlot *slots;
  Request *waiting, **waiting_end; // in order of arrival
  int64_t request_count, last_id;
  StepBatch flights[2]; // a ring of the steps that have been launched and not read back
  int oldest_flight, flight_count;
  int64_t prefilled;  // tokens since the last decoding step
  int last_decoded;   // the slot whose turn it was, where slots cannot run as a batch
  tercel_token *made; // by the last call of generator_step
  int made_count;
} Generator;

Generator *generator_open(Arena *arena, const char *path, const tercel_options *options);
int64_t generator_submit(Generator *generator, const tercel_request *given); // returns its id
void generator_cancel(Generator *generator, int64_t id);
void generator_step(Generator *generator); // a failure ends every request

#endif
