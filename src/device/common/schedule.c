// Walks basic blocks in the order in which they run.
#include "device/common/schedule.h"

void basic_blocks_add(Arena *arena, BasicBlocks *blocks, const LoopRegion *region) {
  int index = blocks->count ? blocks->items[blocks->count - 1].end : 0;
  if (!index || blocks->items[blocks->count - 1].region != region)
    LIST_PUSH(arena, blocks, (BasicBlock){.first = index, .end = index, .region = region});
  blocks->items[blocks->count - 1].end++;
}

typedef struct ScheduleWalk {
  const Schedule *schedule;
  void (*run)(void *context, int block);
  void *context;
  void (*flush)(void *context); // enqueues what `run` has held back; may be NULL
  bool (*holds)(void *context, const LoopRegion *region);
} ScheduleWalk;

int64_t schedule_most_trips(const Schedule *schedule, const LoopRegion *region) {
  return region->is_conditional && dim_is(region->trips, ENDLESS_TRIPS) ? INT64_MAX
                                                                        : dim_evaluate(region->trips, schedule->sizes);
}

const LoopRegion *schedule_inner_region(const Schedule *schedule, const LoopRegion *outer, int block, int *end) {
  const LoopRegion *inner = schedule->blocks.items[block].region;
  while (inner->outer != outer) inner = inner->outer;
  while (block < schedule->blocks.count && region_contains(inner, schedule->blocks.items[block].region)) block++;
  *end = block;
  return inner;
}

static void pause_before(const ScheduleWalk *walk, const BasicBlock *block) {
  const Pauses *pauses = walk->schedule->pauses;
  if (block->first_pause < block->end_pause && walk->flush) walk->flush(walk->context);
  for (int i = block->first_pause; i < block->end_pause; i++) pauses->call(pauses->context, i);
}

// Runs one trip of the region that starts at `block`.
static void run_trip(const ScheduleWalk *walk, const LoopRegion *region, int block) {
  const BasicBlocks *blocks = &walk->schedule->blocks;
  while (block < blocks->count && region_contains(region, blocks->items[block].region)) {
    if (!region) pause_before(walk, &blocks->items[block]);
    if (blocks->items[block].region == region) {
      walk->run(walk->context, block++);
      continue;
    }
    int first = block;
    const LoopRegion *inner = schedule_inner_region(walk->schedule, region, first, &block);
    int64_t trips = schedule_most_trips(walk->schedule, inner);
    while (trips-- > 0 && (!inner->is_conditional || walk->holds(walk->context, inner))) {
      progress_report(walk->schedule->progress, "loop", 0, 0);
      run_trip(walk, inner, first);
    }
  }
}

void schedule_run_testing(const Schedule *schedule, void (*run)(void *context, int block),
                          bool (*holds)(void *context, const LoopRegion *region), void *context) {
  run_trip(&(ScheduleWalk){schedule, run, context, NULL, holds}, NULL, 0);
}

void schedule_run(const Schedule *schedule, void (*run)(void *context, int block), void *context) {
  schedule_run_testing(schedule, run, NULL, context);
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

// The device is not to wait after a pause, since the host must stay ahead of the copies that pauses enqueue.
static void flush_batch(void *context) {
  BlockBatch *batch = context;
  if (batch->count) run_batch(batch);
  batch->is_first = true;
}

static void add_to_batch(void *context, int block) {
  BlockBatch *batch = context;
  if (batch->count == BLOCKS_PER_BATCH) run_batch(batch);
  batch->blocks[batch->count++] = block;
}

void schedule_run_in_batches(const Schedule *schedule,
                             void (*run)(void *context, const int *blocks, int count, bool is_first), void *context) {
  BlockBatch batch = {.run = run, .context = context, .is_first = true};
  run_trip(&(ScheduleWalk){schedule, add_to_batch, &batch, flush_batch, NULL}, NULL, 0);
  run_batch(&batch);
}
