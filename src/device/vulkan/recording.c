// Records each basic block of a program as a reusable command buffer. A pipeline barrier is inserted only where a
// dispatch has a memory hazard with one since the last barrier.
#include <string.h>

#include "device/vulkan/device.h"

enum { PROFILE_ROUNDS = 9, MOST_OPEN_RANGES = 512 };

typedef struct AccessRange {
  uint64_t first, end;
  bool is_written;
} AccessRange;

typedef struct VulkanRecording {
  VulkanDevice *device;
  VulkanQueue *queue;
  const VulkanProgram *program;
  Arena *arena;
  int count; // of launches
  BoundLaunch *launches;
  bool *follows_barrier;
  Schedule schedule;
  Handle *commands; // by block
  uint64_t done_at;
  VulkanStatus *status;
  OwnBlock scratch, counters, sizes, spilled;
  int64_t *shared_sizes;
  Memory *buffers;          // as last bound
  LIST(AccessRange) ranges; // of the launches since the last barrier
  LIST(uint32_t) words;     // the arguments of one dispatch
  LIST(uint32_t) overflow;  // the arguments of all dispatches that do not fit in push constants
} VulkanRecording;

static void create_commands(const VulkanRecording *recording, Handle *commands) {
  for (int i = 0; i < recording->schedule.blocks.count; i++) commands[i] = vulkan_commands_create(recording->queue);
}

static void free_commands(const VulkanRecording *recording, const Handle *commands) {
  const VulkanDevice *device = recording->device;
  for (int i = 0; commands && i < recording->schedule.blocks.count && commands[i]; i++)
    device->driver.vkFreeCommandBuffers(device->handle, recording->queue->pool, 1, &commands[i]);
}

static void tear_down_recording(void *context) {
  VulkanRecording *recording = context;
  VulkanDevice *device = recording->device;
  vulkan_drain(recording->queue);
  if (recording->status) recording->status->program = NULL;
  free_commands(recording, recording->commands);
  const OwnBlock *blocks[] = {&recording->scratch, &recording->counters, &recording->sizes, &recording->spilled};
  for (int i = 0; i < COUNT_OF(blocks); i++) vulkan_release(&device->base, blocks[i]->memory.block);
}

// Returns whether the block is new.
static bool reserve(VulkanRecording *recording, OwnBlock *own, int64_t needed) {
  if (own->bytes && (uint64_t)needed > own->bytes)
    vulkan_wait_timeline(recording->queue, vulkan_submit(recording->queue, NULL));
  return own_block_reserve(&recording->device->base, own, needed);
}

static LaunchMemory prepare_memory(VulkanRecording *recording, Binding binding) {
  const KernelSet *set = recording->program->set;
  OwnBlock *counters = &recording->counters, *sizes = &recording->sizes;
  size_t size_bytes = (size_t)set->sizes.count * sizeof(int64_t);
  memcpy(recording->buffers, binding.buffers, (size_t)recording->program->plan->buffers.count * sizeof(Memory));
  bool is_new = reserve(recording, sizes, (int64_t)size_bytes);
  if (launch_sizes_bind(set, binding.sizes, recording->shared_sizes) || is_new)
    vulkan_upload((Queue *)recording->queue, sizes->memory, recording->shared_sizes, size_bytes);
  reserve(recording, &recording->scratch, dim_evaluate(set->scratch_bytes, binding.sizes));
  if (reserve(recording, counters, dim_evaluate(set->counter_bytes, binding.sizes)))
    vulkan_clear(recording->queue, counters->memory, counters->bytes);
  return (LaunchMemory){.status = recording->status->memory,
                        .scratch = recording->scratch.memory,
                        .counters = counters->memory,
                        .sizes = sizes->memory};
}

// Notes the memory that a launch uses, and returns whether it conflicts with that of the launches before.
static bool note_ranges(VulkanRecording *recording, const BoundLaunch *launch, const int64_t *sizes) {
  int earlier = recording->ranges.count;
  bool conflicts = earlier > MOST_OPEN_RANGES;
  for (int slot = 0; slot < launch->kernel->buffers.count; slot++) {
    KirBuffer use = launch->kernel->buffers.items[slot];
    int id = launch->launch->buffers.items[slot];
    if (use.is_constant || id == LAUNCH_STATUS) continue;
    const Buffer *buffer = id < 0 ? NULL : recording->program->plan->buffers.items[id];
    AccessRange range = {.first = vulkan_address(launch->buffers[slot]), .is_written = use.is_written};
    range.end = range.first + (uint64_t)(buffer ? dim_evaluate(buffer->count, sizes) * dtype_size(buffer->type) : 1);
    for (const AccessRange *other = recording->ranges.items; other < recording->ranges.items + earlier; other++)
      conflicts |= (range.is_written || other->is_written) && range.first < other->end && other->first < range.end;
    LIST_PUSH(recording->arena, &recording->ranges, range);
  }
  if (!conflicts) return false;
  recording->ranges.count -= earlier;
  memmove(recording->ranges.items, recording->ranges.items + earlier,
          (size_t)recording->ranges.count * sizeof(AccessRange));
  return true;
}

// Returns whether the commands must change.
static bool bind_launches(VulkanRecording *recording, Binding binding) {
  LaunchMemory own = prepare_memory(recording, binding);
  launch_schedule_bind(&recording->schedule, recording->program->plan, binding);
  bool has_changed = false;
  recording->ranges.count = 0;
  for (int i = 0; i < recording->count; i++) {
    has_changed |= launch_bind(&recording->launches[i], binding, &own);
    bool conflicts = note_ranges(recording, &recording->launches[i], binding.sizes);
    has_changed |= conflicts != recording->follows_barrier[i];
    recording->follows_barrier[i] = conflicts;
  }
  return has_changed;
}

static void add_argument(VulkanRecording *recording, uint64_t value, bool is_wide) {
  LIST_PUSH(recording->arena, &recording->words, (uint32_t)value);
  if (is_wide) LIST_PUSH(recording->arena, &recording->words, (uint32_t)(value >> 32));
}

static void push_arguments(VulkanRecording *recording, Handle commands, const BoundLaunch *launch,
                           int64_t first_group) {
  const VulkanDevice *device = recording->device;
  const VulkanPipeline *pipeline = &recording->program->pipelines[launch->launch->kernel];
  const KirKernel *kernel = launch->kernel;
  recording->words.count = 0;
  for (int i = 0; i < kernel->buffers.count; i++) add_argument(recording, vulkan_address(launch->buffers[i]), true);
  for (int i = 0; i < kernel->params.count; i++)
    add_argument(recording, (uint64_t)launch->params[i], kernel->params.items[i] == KIR_I64);
  if (device->base.target.max_groups) add_argument(recording, (uint64_t)first_group, false);
  CHECK(recording->words.count == pipeline->words);
  if (pipeline->pushed < pipeline->words) {
    uint64_t rest = vulkan_address(recording->spilled.memory) + 4 * (uint64_t)recording->overflow.count;
    for (int i = pipeline->pushed; i < pipeline->words; i++)
      LIST_PUSH(recording->arena, &recording->overflow, recording->words.items[i]);
    recording->words.count = pipeline->pushed;
    add_argument(recording, rest, true);
  }
  if (recording->words.count)
    device->driver.vkCmdPushConstants(commands, device->layout, VULKAN_SHADER_STAGE_COMPUTE_BIT, 0,
                                      4 * (uint32_t)recording->words.count, recording->words.items);
}

static int64_t most_groups(const VulkanDevice *device) {
  return device->base.target.max_groups ? device->base.target.max_groups : INT32_MAX;
}

static void record_launch(VulkanRecording *recording, Handle commands, const BoundLaunch *launch) {
  const VulkanDevice *device = recording->device;
  device->driver.vkCmdBindPipeline(commands, VULKAN_PIPELINE_BIND_POINT_COMPUTE,
                                   recording->program->pipelines[launch->launch->kernel].handle);
  for (int64_t first = 0; first < launch->grid[0]; first += most_groups(device)) {
    push_arguments(recording, commands, launch, first);
    device->driver.vkCmdDispatch(commands, (uint32_t)MIN(launch->grid[0] - first, most_groups(device)),
                                 (uint32_t)launch->grid[1], (uint32_t)launch->grid[2]);
  }
}

static int64_t overflow_bytes(const VulkanRecording *recording) {
  int64_t words = 0;
  for (const BoundLaunch *launch = recording->launches; launch < recording->launches + recording->count; launch++) {
    const VulkanPipeline *pipeline = &recording->program->pipelines[launch->launch->kernel];
    words += (pipeline->words - pipeline->pushed) * ceil_div(launch->grid[0], most_groups(recording->device));
  }
  return 4 * words;
}

// With `clocks`, kernels run one at a time, with a timestamp before each and after the last. That of launch i has the
// number i + `index`.
static void record_block(VulkanRecording *recording, int index, Handle commands, Handle clocks) {
  const VulkanDevice *device = recording->device;
  BasicBlock block = recording->schedule.blocks.items[index];
  vulkan_commands_begin(device, commands, VULKAN_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT);
  if (clocks)
    device->driver.vkCmdResetQueryPool(commands, clocks, (uint32_t)(block.first + index),
                                       (uint32_t)(block.end - block.first + 1));
  for (int i = block.first; i <= block.end; i++) {
    if (clocks)
      device->driver.vkCmdWriteTimestamp(commands, VULKAN_PIPELINE_STAGE_COMPUTE_SHADER_BIT, clocks,
                                         (uint32_t)(i + index));
    if (i == block.end) break;
    if (i > block.first && (recording->follows_barrier[i] || clocks)) vulkan_kernel_barrier(device, commands);
    record_launch(recording, commands, &recording->launches[i]);
  }
  vulkan_commands_end(device, commands);
}

static void record(VulkanRecording *recording, const Handle *commands, Handle clocks) {
  vulkan_wait_timeline(recording->queue, recording->done_at);
  reserve(recording, &recording->spilled, overflow_bytes(recording));
  recording->overflow.count = 0;
  for (int i = 0; i < recording->schedule.blocks.count; i++) record_block(recording, i, commands[i], clocks);
  vulkan_upload((Queue *)recording->queue, recording->spilled.memory, recording->overflow.items,
                4 * (size_t)recording->overflow.count);
}

typedef struct VulkanRecordArgs {
  VulkanQueue *queue;
  const VulkanProgram *program;
  Binding binding;
} VulkanRecordArgs;

static void set_up_recording(Arena *arena, void *object, void *context) {
  const VulkanRecordArgs *call = context;
  const KernelSet *set = call->program->set;
  VulkanRecording *recording = object;
  *recording =
      (VulkanRecording){.device = call->queue->device,
                        .queue = call->queue,
                        .program = call->program,
                        .arena = arena,
                        .count = set->launches.count,
                        .launches = launches_create(arena, set),
                        .schedule = launch_schedule_create(arena, call->program->plan, set, call->binding.pauses),
                        .follows_barrier = NEW(arena, bool, set->launches.count),
                        .shared_sizes = NEW(arena, int64_t, set->sizes.count),
                        .buffers = NEW(arena, Memory, call->program->plan->buffers.count)};
  arena_defer(arena, tear_down_recording, recording);
  recording->status = vulkan_status_acquire(call->queue, call->program);
  recording->commands = NEW(arena, Handle, recording->schedule.blocks.count);
  create_commands(recording, recording->commands);
  bind_launches(recording, call->binding);
  record(recording, recording->commands, NULL);
}

Recording *vulkan_record(Queue *queue, const Program *program, Binding binding) {
  VulkanRecordArgs call = {(VulkanQueue *)queue, (const VulkanProgram *)program, binding};
  return object_create(sizeof(VulkanRecording), set_up_recording, &call);
}

void vulkan_recording_destroy(Recording *recording) { arena_destroy(((VulkanRecording *)recording)->arena); }

void vulkan_rebind(Recording *handle, Binding binding) {
  VulkanRecording *recording = (VulkanRecording *)handle;
  if (bind_launches(recording, binding)) record(recording, recording->commands, NULL);
}

typedef struct VulkanReplay {
  VulkanRecording *recording;
  const Handle *commands;
} VulkanReplay;

static void submit_blocks(void *context, const int *blocks, int count, bool is_first) {
  const VulkanReplay *replay = context;
  VulkanRecording *recording = replay->recording;
  Handle commands[BLOCKS_PER_BATCH];
  for (int i = 0; i < count; i++) commands[i] = replay->commands[blocks[i]];
  uint64_t batch_before = recording->done_at;
  recording->done_at = vulkan_submit_all(recording->queue, commands, count);
  if (!is_first) vulkan_wait_timeline(recording->queue, batch_before);
}

static void run(VulkanRecording *recording, const Handle *commands) {
  vulkan_status_watch(recording->queue, recording->status);
  schedule_run_in_batches(&recording->schedule, submit_blocks, &(VulkanReplay){recording, commands});
}

void vulkan_replay(Recording *handle) { run((VulkanRecording *)handle, ((VulkanRecording *)handle)->commands); }

typedef struct VulkanProfiler {
  VulkanRecording *recording;
  double *microseconds;
  Handle *commands, clocks;
} VulkanProfiler;

static void tear_down_profiler(void *context) {
  const VulkanProfiler *profiler = context;
  const VulkanDevice *device = profiler->recording->device;
  vulkan_drain(profiler->recording->queue);
  free_commands(profiler->recording, profiler->commands);
  VULKAN_DESTROY(device, vkDestroyQueryPool, profiler->clocks);
}

static void profile(Arena *scratch, void *context) {
  VulkanProfiler *profiler = context;
  VulkanRecording *recording = profiler->recording;
  const VulkanDevice *device = recording->device;
  uint32_t bits = device->card.families.items[device->family].timestampValidBits, count = (uint32_t)recording->count;
  if (!bits) fail(ERROR_DEVICE, "the queue of %s has no timestamps", device->base.name);
  int rounds = run_is_repeatable(recording->program->plan, recording->buffers) ? PROFILE_ROUNDS : 1;
  double(*times)[PROFILE_ROUNDS] = arena_allocate(scratch, count, sizeof *times);
  const BasicBlocks *blocks = &recording->schedule.blocks;
  uint32_t stamps = count + (uint32_t)blocks->count;
  uint64_t *ticks = NEW(scratch, uint64_t, stamps);
  profiler->commands = NEW(scratch, Handle, blocks->count);
  arena_defer(scratch, tear_down_profiler, profiler);
  create_commands(recording, profiler->commands);
  VULKAN_CALL(device, vkCreateQueryPool,
              &VULKAN_NEW(QueryPoolCreateInfo, .queryType = VULKAN_QUERY_TYPE_TIMESTAMP, .queryCount = stamps), NULL,
              &profiler->clocks);
  record(recording, profiler->commands, profiler->clocks);
  for (int round = 0; round < rounds; round++) {
    run(recording, profiler->commands);
    vulkan_wait_timeline(recording->queue, recording->done_at);
    VULKAN_CALL(device, vkGetQueryPoolResults, profiler->clocks, 0, stamps, stamps * sizeof *ticks, ticks,
                sizeof *ticks, VULKAN_QUERY_RESULT_64_BIT | VULKAN_QUERY_RESULT_WAIT_BIT);
    // A loop's last trip stands for all.
    for (int block = 0; block < blocks->count; block++)
      for (int i = blocks->items[block].first; i < blocks->items[block].end; i++)
        times[i][round] = (double)((ticks[i + block + 1] - ticks[i + block]) & UINT64_MAX >> (64 - bits)) *
                          device->card.properties.limits.timestampPeriod / 1000 *
                          region_repeats(blocks->items[block].region, recording->schedule.sizes);
  }
  for (uint32_t i = 0; i < count; i++) profiler->microseconds[i] = median_of(times[i], rounds);
}

void vulkan_profile(Recording *recording, double *microseconds) {
  with_scratch_arena(profile, &(VulkanProfiler){(VulkanRecording *)recording, microseconds, NULL, NULL});
}
