// The order in which a program's steps or launches run: as basic blocks, of which those in a loop are repeated.
//
// A loop keeps its counter in device memory, so every trip runs the same launches with the same arguments. A device
// records each block once, and a new trip count changes nothing in them.
#ifndef TERCEL_DEVICE_COMMON_SCHEDULE_H
#define TERCEL_DEVICE_COMMON_SCHEDULE_H

#include "device/device.h"

// Consecutive steps or launches of one region.
typedef struct BasicBlock {
  int first, end;
  const LoopRegion *region;
  int first_pause, end_pause; // those that come before it
} BasicBlock;

typedef LIST(BasicBlock) BasicBlocks;

// Appends the next step or launch.
void basic_blocks_add(Arena *arena, BasicBlocks *blocks, const LoopRegion *region);

typedef struct Schedule {
  BasicBlocks blocks;
  int64_t *sizes;    // for the trip counts
  Progress progress; // is told of each trip, and may cancel the run
  const Pauses *pauses;
} Schedule;

// Calls `run` with the index of each block, as often as it runs. The schedule must have no conditional region.
void schedule_run(const Schedule *schedule, void (*run)(void *context, int block), void *context);
// The same for any schedule. `holds` gives a region's condition, once the blocks so far have run.
void schedule_run_testing(const Schedule *schedule, void (*run)(void *context, int block),
                          bool (*holds)(void *context, const LoopRegion *region), void *context);
int64_t schedule_most_trips(const Schedule *schedule, const LoopRegion *region); // INT64_MAX for an endless loop
// The region directly inside `outer` that holds the block, and the block after that region's last.
const LoopRegion *schedule_inner_region(const Schedule *schedule, const LoopRegion *outer, int block, int *end);

enum { BLOCKS_PER_BATCH = 64 };

// The same, for devices on which a submission is dear. To bound its queue, the device should wait for the batch before
// unless this one is the first.
void schedule_run_in_batches(const Schedule *schedule,
                             void (*run)(void *context, const int *blocks, int count, bool is_first), void *context);

#endif
