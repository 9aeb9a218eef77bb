// Compiling takes far longer than timing, so every processor compiles the kernels of a workload of its own, and the
// threads take turns on the GPU.
//
// A kernel is timed as it would run inside a model: between other kernels of one recording, with its activations in
// L2 and its weights in device memory. The plan therefore holds a kernel that flushes L2, and four copies of the
// operation that share their activations but not their weights. The two copies in the middle are the ones that count.
// On Vulkan so does the first, which waits for its code, as most kernels of a model do there.
#include "measure.h"

#include <stdio.h>

#include "base/os/os.h"
#include "base/task_group.h"
#include "compiler/trial.h"
#include "workload.h"

enum { BUFFER_ALIGNMENT = 256 };

// Memory that every workload reuses, since allocating and filling would take longer than timing.
typedef struct SharedBlock {
  void *block;
  size_t bytes;
} SharedBlock;

typedef struct Measurer {
  Lines workloads;
  int64_t deadline_ns, flush_bytes;
  OsMutex *lock; // of what follows, and of stdout
  TrialQueue trials;
  SharedBlock activations, cold_data, results;
} Measurer;

typedef struct Measurement {
  Measurer *measurer;
  const char *line;
  Workload workload;
  int count;
  const char *keys[MAX_SAMPLED_TILES];
  const Program *programs[MAX_SAMPLED_TILES];
} Measurement;

void print_sample(const char *workload, const char *key, double nanoseconds) {
  printf("%s\t%s\t%.0f\n", workload, key, nanoseconds);
}

// All activations start at one address, so the first copy brings them into L2 for the others.
static Binding bind_shared_memory(Measurer *measurer, const Plan *plan) {
  Memory *buffers = NEW(plan->arena, Memory, plan->buffers.count);
  SharedBlock *blocks[] = {&measurer->activations, &measurer->cold_data, &measurer->results};
  for (int b = 0; b < COUNT_OF(blocks); b++) {
    size_t end = 0;
    LIST(Memory *) placed = {0};
    for (int i = 0; i < plan->buffers.count; i++) {
      const Buffer *buffer = plan->buffers.items[i];
      bool is_input = buffer->kind == BUFFER_INPUT, is_flush = is_input && measurer->flush_bytes && buffer->port == 0;
      const SharedBlock *home = is_flush || buffer->kind == BUFFER_WEIGHT ? &measurer->cold_data
                                : is_input                                ? &measurer->activations
                                                                          : &measurer->results;
      if (home != blocks[b]) continue;
      buffers[i].offset = home == &measurer->activations ? 0 : end;
      end = MAX(end, buffers[i].offset + (size_t)round_up((int64_t)buffer_bytes(buffer, NULL), BUFFER_ALIGNMENT));
      LIST_PUSH(plan->arena, &placed, &buffers[i]);
    }
    if (end > blocks[b]->bytes) {
      size_t bytes = MAX(end, 2 * blocks[b]->bytes);
      *blocks[b] = (SharedBlock){trial_allocate(measurer->trials, bytes, TRIAL_NOISE), bytes};
    }
    for (int i = 0; i < placed.count; i++) placed.items[i]->block = blocks[b]->block;
  }
  return (Binding){.buffers = buffers};
}

static void time_programs(Arena *scratch, void *context) {
  const Measurement *m = context;
  TrialQueue trials = m->measurer->trials;
  trials.arena = scratch;
  Binding binding = bind_shared_memory(m->measurer, m->workload.plan);
  for (int i = 0; i < m->count; i++) {
    const KernelInfo *kernels;
    int launches = trials.device->ops->kernels(m->programs[i], &kernels);
    double *microseconds = NEW(scratch, double, launches), sum = 0;
    trials.device->ops->profile(trial_record(trials, m->programs[i], binding), microseconds);
    int first = trials.device->target.is_portable ? 0 : 1;
    for (int j = 0; j < launches; j++)
      for (int copy = first; copy <= 2; copy++) sum += kernels[j].step == m->workload.steps[copy] ? microseconds[j] : 0;
    print_sample(m->line, m->keys[i], 1000 * sum / (3 - first));
  }
  fflush(stdout);
}

static void time_with_lock(void *measurement) { with_scratch_arena(time_programs, measurement); }

static void compile_and_time(Arena *arena, void *context) {
  Measurement *m = context;
  Measurer *measurer = m->measurer;
  Device *device = measurer->trials.device;
  m->workload = workload_create(arena, &device->target, m->line, MAX_COPIES, measurer->flush_bytes);
  int ranks[MAX_SAMPLED_TILES], wanted = workload_sample_ranks(&m->workload, m->line, ranks);
  for (; m->count < wanted && os_now_ns() < measurer->deadline_ns; m->count++) {
    Plan *plan = arena_copy(arena, m->workload.plan, sizeof *plan);
    plan->kernel_options.tile_rank = ranks[m->count];
    m->keys[m->count] = m->workload.ranking.key(arena, m->workload.ranking.search, ranks[m->count]);
    m->programs[m->count] = device->ops->compile(device, plan);
  }
  if (m->count > 1) with_lock(measurer->lock, time_with_lock, m);
}

static void measure(void *measurement) { with_scratch_arena(compile_and_time, measurement); }

static void measure_task(void *context, int64_t index, int worker) {
  (void)worker;
  Measurer *measurer = context;
  Measurement measurement = {measurer, .line = measurer->workloads.items[index]};
  Error error;
  if (os_now_ns() < measurer->deadline_ns && !try_call(measure, &measurement, &error))
    fprintf(stderr, "%s: %s\n", measurement.line, error.message);
}

void measure_workloads(Arena *arena, Device *device, Lines workloads, int64_t deadline_ns, int64_t flush_bytes) {
  Measurer measurer = {workloads, deadline_ns, flush_bytes, os_mutex_create(arena),
                       .trials = trial_queue_create(arena, device)};
  task_group_run(0, workloads.count, measure_task, &measurer);
}
