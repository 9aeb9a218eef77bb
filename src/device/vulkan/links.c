// Decides which waves of launches are linked, and which have a barrier between them.
#include "device/vulkan/links.h"

// In operations: a few milliseconds of a group at most, and a few microseconds of a large card.
static const double MOST_GROUP_WORK = 2e8, MOST_EARLY_WORK = 1.1e9;

typedef struct Wave {
  int first, end;
  int64_t groups;
  bool can_wait, can_signal;
} Wave;

static int64_t group_count(const BoundLaunch *launch) {
  return (int64_t)launch->grid[0] * launch->grid[1] * launch->grid[2];
}

// Its successor polls for as long as it runs, and must not run out of patience.
static bool is_brief(const LinkedBlock *block, int index) {
  const BoundLaunch *launch = &block->launches[index];
  StepKind kind = block->program->plan->steps.items[launch->launch->step]->kind;
  if (kind == STEP_RECURRENT || kind == STEP_SCAN || kind == STEP_SORT) return false;
  return block->shares[index].group_work <= MOST_GROUP_WORK * (double)(launch->grid[1] * launch->grid[2]);
}

// Groups that start early crowd onto the SMs that fall free first, which slows a kernel that is bound by arithmetic.
static bool can_start_early(const LinkedBlock *block, int index) {
  const BoundLaunch *launch = &block->launches[index];
  return !step_has_tiles(block->program->plan->steps.items[launch->launch->step]) ||
         block->shares[index].group_work * (double)launch->grid[0] <= MOST_EARLY_WORK;
}

// Each group pays for a link, so a barrier is cheaper for those that take several turns on the SMs.
static Wave wave_at(const LinkedBlock *block, int first) {
  const Target *target = &block->program->plan->target;
  Wave wave = {first, first, .can_wait = true, .can_signal = true};
  int64_t threads = 0;
  bool can_link = true;
  for (; wave.end < block->count && (wave.end == first || !block->orders[wave.end].starts_wave); wave.end++) {
    const BoundLaunch *launch = &block->launches[wave.end];
    wave.groups += group_count(launch);
    threads += group_count(launch) * launch->kernel->threads;
    wave.can_wait &= can_start_early(block, wave.end);
    wave.can_signal &= is_brief(block, wave.end);
    can_link &= block->program->pipelines[launch->launch->kernel].can_link;
  }
  can_link &= wave.groups > 0 && threads <= (int64_t)target->sm_count * target->sm_threads;
  wave.can_wait &= can_link;
  wave.can_signal &= can_link;
  return wave;
}

// A kernel may trust the whole numbers that others have made, such as counts and places, and what it writes into a
// cache outlasts the run. Any other is safe with any data, and its results are replaced when the run is repeated.
static bool needs_true_inputs(const VulkanProgram *program, const Launch *launch) {
  const Step *step = program->plan->steps.items[launch->step];
  const KirKernel *kernel = program->set->kernels.items[launch->kernel];
  for (int slot = 0; slot < kernel->buffers.count; slot++) {
    if (launch->buffers.items[slot] < 0) continue;
    const Buffer *buffer = program->plan->buffers.items[launch->buffers.items[slot]];
    bool is_made = buffer->kind == BUFFER_TEMPORARY || buffer->kind == BUFFER_OUTPUT;
    if (is_made && !dtype_is_float(buffer->type) && dtype_size(buffer->type) > 1) return true;
    if (kernel->buffers.items[slot].is_written && buffer_base(buffer)->kind == BUFFER_INPUT) return true;
  }
  return step->kind != STEP_MAP && !step_has_tiles(step);
}

bool links_can_stop(const VulkanProgram *program) {
  for (int i = 0; i < program->set->launches.count; i++) {
    const Launch *launch = &program->set->launches.items[i];
    if (!program->pipelines[launch->kernel].can_link && needs_true_inputs(program, launch)) return false;
  }
  return true;
}

int64_t links_choose(const LinkedBlock *block, LinkUse use) {
  LaunchOrder *orders = block->orders;
  uint32_t links = 0;
  int count = block->count, clearer = 0;
  while (clearer < count - 1 && !group_count(&block->launches[clearer])) clearer++;
  Wave before = {0};
  bool uses_counters = false;
  for (int first = 0; first < count; first = before.end) {
    Wave wave = wave_at(block, first);
    bool is_linked = use == LINK_WAVES && before.first > clearer && before.can_signal && wave.can_wait;
    links += is_linked;
    for (int i = before.first; i < before.end; i++) orders[i].signals = is_linked;
    bool may_be_stale = use == LINK_WAVES && (links || block->may_follow_links);
    for (int i = first; i < wave.end; i++) {
      orders[i] = (LaunchOrder){.starts_wave = orders[i].starts_wave,
                                .follows_barrier = i && (use == SEPARATE_LAUNCHES || (i == first && !is_linked)),
                                .wave = links,
                                .awaited = is_linked ? (uint32_t)before.groups : 0};
      orders[i].heeds_stall =
          is_linked || (may_be_stale && needs_true_inputs(block->program, block->launches[i].launch));
      uses_counters |= orders[i].heeds_stall;
    }
    before = wave;
  }
  uint32_t counters = (links + 1) * LINK_COPIES;
  if (links) orders[clearer].cleared = counters;
  return uses_counters ? (int64_t)(1 + counters) * LINK_COUNTER_BYTES : 0;
}
