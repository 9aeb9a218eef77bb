// Walks basic blocks in the order in which they run.
#include "device/common/schedule.h"

void basic_blocks_add(Arena *arena, BasicBlocks *blocks, const LoopRegion *region) {
  int index = blocks->count ? blocks->items[blocks->count - 1].end : 0;
  if (!index || blocks->items[blocks->count - 1].region != region)
    LIST_PUSH(arena, blocks, (BasicBlock){index, index, region});
  blocks->items[blocks->count - 1].end++;
}

typedef struct ScheduleWalk {
  const Schedule *schedule;
  void (*run)(void *context, int block);
  void *context;
} ScheduleWalk;

// Runs one trip of the region that starts at `block`, and returns the block after it.
static int run_trip(const ScheduleWalk *walk, const LoopRegion *region, int block) {
  const BasicBlocks *blocks = &walk->schedule->blocks;
  while (block < blocks->count && region_contains(region, blocks->items[block].region)) {
    const LoopRegion *inner = blocks->items[block].region;
    if (inner == region) {
      walk->run(walk->context, block++);
      continue;
    }
    while (inner->outer != region) inner = inner->outer;
    int first = block;
    int64_t trips = dim_evaluate(inner->trips, walk->schedule->sizes);
    do {
      progress_report(walk->schedule->progress, "loop", 0, 0);
      block = run_trip(walk, inner, first);
    } while (--trips > 0);
  }
  return block;
}

void schedule_run(const Schedule *schedule, void (*run)(void *context, int block), void *context) {
  run_trip(&(ScheduleWalk){schedule, run, context}, NULL, 0);
}

typedef struct BlockBatch {
  void (*run)(void *context, const int *blocks, int count, bool is_first);
  void *context;
  bool is_first;
  int count, blocks[BLOCKS_PER_BATCH];
} BlockBatch;

static void run_batch(BlockBatch *batch) {
  batch->run(batch->context, batch->blocks, batch->count, batch->is_first);
  batch->is_first = false;
  batch->count = 0;
}

static void add_to_batch(void *context, int block) {
  BlockBatch *batch = context;
  if (batch->count == BLOCKS_PER_BATCH) run_batch(batch);
  batch->blocks[batch->count++] = block;
}

void schedule_run_in_batches(const Schedule *schedule,
                             void (*run)(void *context, const int *blocks, int count, bool is_first), void *context) {
  BlockBatch batch = {.run = run, .context = context, .is_first = true};
  schedule_run(schedule, add_to_batch, &batch);
  run_batch(&batch);
}
