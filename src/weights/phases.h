// Divides a plan whose weights stream into phases. While one phase's kernels run, the next one's weights are copied
// into a window of the workspace, whose two ends take turns:
//
//   copies   | 0 -> low  | 1 -> high | 2 -> low  | 3 -> high |
//   kernels              | 0 |       | 1 |       | 2 |       | 3 |
#ifndef TERCEL_WEIGHTS_PHASES_H
#define TERCEL_WEIGHTS_PHASES_H

#include "plan/plan.h"

enum { WEIGHT_ALIGNMENT = 256 };

typedef struct Phase {
  int first_step;
  LIST(int) reads;  // the buffers that it reads in the window
  LIST(int) copies; // those of them that the phase before has not left there
  bool is_early;    // its copies may run beside the phase before, whose weights they leave alone
} Phase;

typedef struct Phases {
  LIST(Phase) list;
  bool *is_copied;   // by buffer
  uint64_t *offsets; // by buffer: a weight has one place in the window, however often it comes
  uint64_t window;   // no larger than it takes for every copy to be early
} Phases;

uint64_t weight_room(const Buffer *buffer); // its bytes, with the padding after them
// By buffer: the weights of which a run reads only a small part, such as embedding tables and the experts of a decoding
// step. Kernels read these in the host's memory, which moves less than copying them would.
bool *weights_read_sparsely(Arena *arena, const Plan *plan);
// The most that one launch, or one loop, reads of the buffers that `is_copied` marks.
uint64_t phases_least_window(Arena *scratch, const Plan *plan, const bool *is_copied);
// A phase stops growing at `phase_bytes`. `most_window` is at least the least window. Where a step reads two weights
// that earlier steps have put into the same place, one loses its mark and is read in the host's memory.
Phases phases_divide(Arena *arena, const Plan *plan, const bool *is_copied, uint64_t phase_bytes, uint64_t most_window);

#endif
