// Records each basic block of a program as reusable command buffers: one, unless it would run for too long. A pipeline
// barrier or a link is inserted only where a dispatch has a memory hazard with one since the last.
#include <string.h>

#include "base/log.h"
#include "device/vulkan/device.h"
#include "device/vulkan/links.h"

enum { PROFILE_ROUNDS = 9, MOST_OPEN_RANGES = 512 };

typedef struct AccessRange {
  uint64_t first, end;
  bool is_written;
} AccessRange;

typedef struct Piece {
  Handle commands;
  double work;
} Piece;

typedef struct CommandList {
  Arena *arena;
  LIST(Piece) pieces; // those past `count` are spare
  int count;
  int *block_starts; // the first piece of each basic block, and then `count`
} CommandList;

typedef struct VulkanRecording {
  VulkanDevice *device;
  VulkanQueue *queue;
  const VulkanProgram *program;
  Arena *arena;
  int count; // of launches
  BoundLaunch *launches;
  LaunchShare *shares;
  LaunchOrder *orders;
  Schedule schedule;
  CommandList commands;
  bool is_stale; // a profile has replaced their spilled arguments
  bool has_links, has_pauses;
  uint32_t status_before; // the last replay
  uint64_t done_at;
  VulkanStatus *status;
  OwnBlock scratch, counters, sizes, spilled, links;
  int64_t *shared_sizes;
  Memory *buffers;          // as last bound
  LIST(AccessRange) ranges; // of the launches since the last barrier
  LIST(uint32_t) words;     // the arguments of one dispatch
  LIST(uint32_t) overflow;  // the arguments of all dispatches that do not fit in push constants
} VulkanRecording;

static CommandList command_list(Arena *arena, const VulkanRecording *recording) {
  return (CommandList){arena, .block_starts = NEW(arena, int, recording->schedule.blocks.count + 1)};
}

static void free_commands(const VulkanRecording *recording, const CommandList *list) {
  const VulkanDevice *device = recording->device;
  for (int i = 0; i < list->pieces.count; i++)
    device->driver.vkFreeCommandBuffers(device->handle, recording->queue->pool, 1, &list->pieces.items[i].commands);
}

static void settle(void *queue) { vulkan_settle(queue); }

static void tear_down_recording(void *context) {
  VulkanRecording *recording = context;
  VulkanDevice *device = recording->device;
  Error ignored;
  if (recording->queue->unsettled == context) try_call(settle, recording->queue, &ignored);
  vulkan_drain(recording->queue);
  if (recording->status) recording->status->program = NULL;
  free_commands(recording, &recording->commands);
  const OwnBlock *blocks[] = {&recording->scratch, &recording->counters, &recording->sizes, &recording->spilled,
                              &recording->links};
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
    has_changed |= conflicts != recording->orders[i].starts_wave;
    recording->orders[i].starts_wave = conflicts;
  }
  return has_changed;
}

static void add_argument(VulkanRecording *recording, uint64_t value, bool is_wide) {
  LIST_PUSH(recording->arena, &recording->words, (uint32_t)value);
  if (is_wide) LIST_PUSH(recording->arena, &recording->words, (uint32_t)(value >> 32));
}

// In the order of LinkWord.
static void add_link(VulkanRecording *recording, const LaunchOrder *order) {
  add_argument(recording, vulkan_address(recording->links.memory), true);
  add_argument(recording, vulkan_address(recording->status->memory) + 4 * (uint64_t)STATUS_STALLED, true);
  add_argument(recording, 1 + order->wave * LINK_COPIES, false);
  add_argument(recording, order->awaited + order->heeds_stall, false);
  add_argument(recording, order->signals, false);
  add_argument(recording, order->cleared, false);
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
  add_argument(recording, (uint64_t)first_group, false);
  if (device->choices.spirv.has_links) add_link(recording, &recording->orders[launch - recording->launches]);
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

static Piece *begin_piece(const VulkanRecording *recording, CommandList *list) {
  if (list->count == list->pieces.count)
    LIST_PUSH(list->arena, &list->pieces, (Piece){vulkan_commands_create(recording->queue), 0});
  Piece *piece = &list->pieces.items[list->count++];
  piece->work = 0;
  vulkan_commands_begin(recording->device, piece->commands, VULKAN_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT);
  return piece;
}

// Returns the piece in which the launch ends.
static Piece *record_launch(VulkanRecording *recording, CommandList *list, Piece *piece, int index) {
  const VulkanDevice *device = recording->device;
  const BoundLaunch *launch = &recording->launches[index];
  LaunchShare share = recording->shares[index];
  for (int64_t first = 0; first < launch->grid[0]; first += share.most_groups) {
    int64_t groups = MIN(launch->grid[0] - first, share.most_groups);
    double filled = piece->work;
    if (submission_overflows(&filled, (double)groups * share.group_work, device->choices.submission_work)) {
      vulkan_commands_end(device, piece->commands);
      piece = begin_piece(recording, list);
    }
    piece->work = filled;
    device->driver.vkCmdBindPipeline(piece->commands, VULKAN_PIPELINE_BIND_POINT_COMPUTE,
                                     recording->program->pipelines[launch->launch->kernel].handle);
    push_arguments(recording, piece->commands, launch, first);
    device->driver.vkCmdDispatch(piece->commands, (uint32_t)groups, (uint32_t)launch->grid[1],
                                 (uint32_t)launch->grid[2]);
  }
  return piece;
}

// Returns the bytes of the arguments that do not fit in push constants.
static int64_t share_out_launches(VulkanRecording *recording) {
  int64_t words = 0;
  for (int i = 0; i < recording->count; i++) {
    const BoundLaunch *launch = &recording->launches[i];
    const VulkanPipeline *pipeline = &recording->program->pipelines[launch->launch->kernel];
    recording->shares[i] = launch_share(launch, recording->program->plan, recording->schedule.sizes,
                                        recording->device->choices.submission_work);
    words += (pipeline->words - pipeline->pushed) * ceil_div(launch->grid[0], recording->shares[i].most_groups);
  }
  return 4 * words;
}

// With `clocks`, kernels run one at a time, with a timestamp before each and after the last. That of launch i has the
// number i + `index`.
static void record_block(VulkanRecording *recording, int index, CommandList *list, Handle clocks) {
  const VulkanDevice *device = recording->device;
  BasicBlock block = recording->schedule.blocks.items[index];
  Piece *piece = begin_piece(recording, list);
  if (clocks)
    device->driver.vkCmdResetQueryPool(piece->commands, clocks, (uint32_t)(block.first + index),
                                       (uint32_t)(block.end - block.first + 1));
  for (int i = block.first; i <= block.end; i++) {
    if (clocks)
      device->driver.vkCmdWriteTimestamp(piece->commands, VULKAN_PIPELINE_STAGE_COMPUTE_SHADER_BIT, clocks,
                                         (uint32_t)(i + index));
    if (i == block.end) break;
    if (recording->orders[i].follows_barrier) vulkan_kernel_barrier(device, piece->commands);
    piece = record_launch(recording, list, piece, i);
  }
  vulkan_commands_end(device, piece->commands);
  list->block_starts[index + 1] = list->count;
}

// Only a run that can be repeated after a stall.
static bool may_link(const VulkanRecording *recording) {
  const VulkanDevice *device = recording->device;
  return device->choices.spirv.has_links && !device->shared->has_stalled && !recording->has_pauses &&
         run_is_repeatable(recording->program->plan, recording->buffers) && links_can_stop(recording->program);
}

// Returns the bytes of the links' counters, which all blocks share.
static int64_t order_launches(VulkanRecording *recording, bool runs_one_at_a_time) {
  LinkUse use = runs_one_at_a_time ? SEPARATE_LAUNCHES : may_link(recording) ? LINK_WAVES : SEPARATE_WAVES;
  int64_t bytes = 0;
  for (int i = 0; i < recording->schedule.blocks.count; i++) {
    int first = recording->schedule.blocks.items[i].first;
    LinkedBlock block = {
        recording->program,          recording->schedule.blocks.items[i].end - first,
        recording->launches + first, recording->shares + first,
        recording->orders + first,   .may_follow_links = i > 0 || recording->schedule.blocks.items[i].region};
    int64_t needed = links_choose(&block, use);
    bytes = MAX(bytes, needed);
  }
  return bytes;
}

static void record(VulkanRecording *recording, CommandList *list, Handle clocks) {
  vulkan_wait_timeline(recording->queue, recording->done_at);
  reserve(recording, &recording->spilled, share_out_launches(recording));
  int64_t link_bytes = order_launches(recording, clocks != NULL);
  recording->has_links = link_bytes > 0;
  if (reserve(recording, &recording->links, link_bytes))
    vulkan_clear(recording->queue, recording->links.memory, recording->links.bytes);
  recording->overflow.count = list->count = 0;
  for (int i = 0; i < recording->schedule.blocks.count; i++) record_block(recording, i, list, clocks);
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
                        .has_pauses = call->binding.pauses,
                        .launches = launches_create(arena, set),
                        .schedule = launch_schedule_create(arena, call->program->plan, set, call->binding.pauses),
                        .shares = NEW(arena, LaunchShare, set->launches.count),
                        .orders = NEW(arena, LaunchOrder, set->launches.count),
                        .shared_sizes = NEW(arena, int64_t, set->sizes.count),
                        .buffers = NEW(arena, Memory, call->program->plan->buffers.count)};
  arena_defer(arena, tear_down_recording, recording);
  recording->status = vulkan_status_acquire(call->queue, call->program);
  recording->commands = command_list(arena, recording);
  bind_launches(recording, call->binding);
  record(recording, &recording->commands, NULL);
}

Recording *vulkan_record(Queue *queue, const Program *program, Binding binding) {
  VulkanRecordArgs call = {(VulkanQueue *)queue, (const VulkanProgram *)program, binding};
  return object_create(sizeof(VulkanRecording), set_up_recording, &call);
}

void vulkan_recording_destroy(Recording *recording) { arena_destroy(((VulkanRecording *)recording)->arena); }

void vulkan_rebind(Recording *handle, Binding binding) {
  VulkanRecording *recording = (VulkanRecording *)handle;
  vulkan_settle(recording->queue);
  if (bind_launches(recording, binding)) record(recording, &recording->commands, NULL);
}

typedef struct VulkanReplay {
  VulkanRecording *recording;
  const CommandList *list;
} VulkanReplay;

static void submit_blocks(void *context, const int *blocks, int count, bool is_first) {
  VulkanRecording *recording = ((VulkanReplay *)context)->recording;
  const CommandList *list = ((VulkanReplay *)context)->list;
  uint64_t batch_before = recording->done_at;
  Handle commands[BLOCKS_PER_BATCH];
  int held = 0;
  double work = 0;
  for (const int *block = blocks; block < blocks + count; block++) {
    for (int i = list->block_starts[*block]; i < list->block_starts[*block + 1]; i++) {
      const Piece *piece = &list->pieces.items[i];
      if (submission_overflows(&work, piece->work, recording->device->choices.submission_work) ||
          held == BLOCKS_PER_BATCH) {
        recording->done_at = vulkan_submit_all(recording->queue, commands, held);
        held = 0;
      }
      commands[held++] = piece->commands;
    }
  }
  recording->done_at = vulkan_submit_all(recording->queue, commands, held);
  if (!is_first) vulkan_wait_timeline(recording->queue, batch_before);
}

static void run(VulkanRecording *recording, const CommandList *list) {
  vulkan_status_watch(recording->queue, recording->status);
  schedule_run_in_batches(&recording->schedule, submit_blocks, &(VulkanReplay){recording, list});
}

void vulkan_replay(Recording *handle) {
  VulkanRecording *recording = (VulkanRecording *)handle;
  vulkan_settle(recording->queue);
  if (recording->is_stale || (recording->has_links && recording->device->shared->has_stalled))
    record(recording, &recording->commands, NULL);
  recording->is_stale = false;
  recording->status_before = *recording->status->word;
  if (recording->has_links) recording->queue->unsettled = handle;
  run(recording, &recording->commands);
}

// Groups that gave up have left their split-K counters uneven, and kernels that ran on stale data may have reported it.
bool vulkan_repeat_if_stalled(Recording *handle) {
  VulkanRecording *recording = (VulkanRecording *)handle;
  if (!recording->status->word[STATUS_STALLED]) return false;
  recording->device->shared->has_stalled = true;
  log_message(TERCEL_LOG_WARNING,
              "Vulkan repeats the run and goes on without links: a kernel waited in vain for an earlier one");
  recording->status->word[0] = recording->status_before;
  recording->status->word[STATUS_STALLED] = 0;
  if (recording->counters.bytes) vulkan_clear(recording->queue, recording->counters.memory, recording->counters.bytes);
  vulkan_replay(handle);
  return true;
}

typedef struct VulkanProfiler {
  VulkanRecording *recording;
  double *microseconds;
  CommandList commands;
  Handle clocks;
} VulkanProfiler;

static void tear_down_profiler(void *context) {
  const VulkanProfiler *profiler = context;
  const VulkanDevice *device = profiler->recording->device;
  vulkan_drain(profiler->recording->queue);
  free_commands(profiler->recording, &profiler->commands);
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
  profiler->commands = command_list(scratch, recording);
  arena_defer(scratch, tear_down_profiler, profiler);
  VULKAN_CALL(device, vkCreateQueryPool,
              &VULKAN_NEW(QueryPoolCreateInfo, .queryType = VULKAN_QUERY_TYPE_TIMESTAMP, .queryCount = stamps), NULL,
              &profiler->clocks);
  record(recording, &profiler->commands, profiler->clocks);
  for (int round = 0; round < rounds; round++) {
    run(recording, &profiler->commands);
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

void vulkan_profile(Recording *handle, double *microseconds) {
  VulkanRecording *recording = (VulkanRecording *)handle;
  vulkan_settle(recording->queue);
  recording->is_stale = true;
  with_scratch_arena(profile, &(VulkanProfiler){recording, microseconds, {0}, NULL});
}
