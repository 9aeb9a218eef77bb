// The device's side of a generator: it holds the caches and the history of each slot, and queues steps on them.
#ifndef TERCEL_GENERATE_RUNNER_H
#define TERCEL_GENERATE_RUNNER_H

#include "generate/capacity.h"

// One run of the step model, on adjacent slots.
typedef struct StepBatch {
  int first_slot, row_count;
  int64_t token_count;
  bool is_long; // its sequences are longer than the decoder's short context
  int column_count;
  int32_t *rows;   // row_count by column_count: see StepColumn
  int32_t *tokens; // gets the token sampled in each row
} StepBatch;

typedef struct StepRunner {
  Session *session;
  Context *context;
  Decoder decoder;
  Capacity capacity;
  int64_t digit_bits;
  Value **caches; // for each of the decoder's, with all slots
  Value *history, *rows, *extent, *tokens, *zeros;
  // The views of the caches that are bound.
  Arena *view_arena;
  Value **views;
  int first_viewed, viewed_count;
} StepRunner;

void runner_open(Arena *arena, StepRunner *runner, const char *path, const tercel_options *options);
// The position in a history that no sequence uses, for the tokens that nobody wants.
static inline int32_t runner_spare_position(const StepRunner *runner) { return (int32_t)runner->capacity.positions; }

// These only queue their work.
void runner_write_history(StepRunner *runner, int slot, const int32_t *tokens, int64_t count);
void runner_clear_state(StepRunner *runner, int slot);
void runner_launch(StepRunner *runner, const StepBatch *batch);

// If this holds, a step may be launched while one other is in flight, and the launch waits for that other.
bool runner_overlaps_steps(const StepRunner *runner);
void runner_wait(StepRunner *runner);    // for all steps; their tokens have then arrived
void runner_recover(StepRunner *runner); // after a failure

#endif
