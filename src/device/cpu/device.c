// The CPU as a device. All work is done before the call that asks for it returns.
#include "device/cpu/device.h"

#include <stdio.h>
#include <string.h>

#include "base/os/os.h"
#include "device/common/schedule.h"
#include "device/cpu/run.h"

typedef struct Cpu {
  Device device;
  Arena *arena;
  const Simd *simd;
  Pool *pool;
} Cpu;

struct Queue {
  Cpu *cpu;
  char *scratch;
  size_t scratch_bytes; // for each worker: the most that any recording has needed
  const Step *failed;
};

struct Program {
  const Plan *plan;
  CpuKernel *kernels;
  KernelInfo *infos;
  BasicBlocks blocks;
};

struct Recording {
  Queue *queue;
  const Program *program;
  Progress progress;
  int size_count;
  char **buffers; // these follow the sizes
  int64_t sizes[];
};

static void cpu_close(Device *device) { arena_destroy(((Cpu *)device)->arena); }

static void *cpu_allocate(Device *device, size_t bytes) {
  (void)device;
  void *block = heap_allocate(bytes);
  os_prefer_huge_pages((Bytes){block, bytes}); // prefetching stops at the end of a page
  return block;
}

static void cpu_release(Device *device, void *block) {
  (void)device;
  heap_free(block);
}

static Queue *cpu_queue_create(Device *device, void *user_stream) {
  if (user_stream) fail(ERROR_ARGUMENT, "the cpu provider cannot run on a stream");
  Queue *queue = heap_allocate(sizeof *queue);
  *queue = (Queue){.cpu = (Cpu *)device};
  return queue;
}

static void cpu_queue_destroy(Queue *queue) {
  if (queue) heap_free(queue->scratch);
  heap_free(queue);
}

static char *address_of(Memory memory) { return memory.block ? (char *)memory.block + memory.offset : NULL; }

static void copy_bytes(const Queue *queue, void *to, const void *from, size_t bytes) {
  if (to != from) pool_copy(queue->cpu->pool, to, from, bytes);
}

static void cpu_upload(Queue *queue, Memory to, const void *from, size_t bytes) {
  copy_bytes(queue, address_of(to), from, bytes);
}

static void cpu_download(Queue *queue, void *to, Memory from, size_t bytes) {
  copy_bytes(queue, to, address_of(from), bytes);
}

static void cpu_copy(Queue *queue, Memory to, Memory from, size_t bytes) {
  copy_bytes(queue, address_of(to), address_of(from), bytes);
}

static const Step *cpu_wait(Queue *queue) {
  const Step *failed = queue->failed;
  queue->failed = NULL;
  return failed;
}

static CpuKernel compile_step(const Plan *plan, const Simd *simd, const Step *step) {
  switch (step->kind) {
  case STEP_MATMUL:
  case STEP_CONV: return cpu_compile_gemm(plan, simd, step);
  case STEP_ATTENTION: return cpu_compile_attention(plan->arena, simd, step);
  case STEP_RECURRENT: return cpu_compile_cell(step);
  case STEP_FOREST: return cpu_compile_forest(step);
  case STEP_SCAN:
  case STEP_SORT: return cpu_compile_rowwise(step);
  default: return cpu_compile_map(plan, simd, step);
  }
}

static Program *cpu_compile(Device *device, Plan *plan) {
  Program *program = NEW(plan->arena, Program, 1);
  *program = (Program){
      plan, NEW(plan->arena, CpuKernel, plan->steps.count), NEW(plan->arena, KernelInfo, plan->steps.count), {0}};
  for (int i = 0; i < plan->steps.count; i++) {
    if (i % STEPS_PER_REPORT == 0) progress_report(plan->progress, "generating", i, plan->steps.count);
    program->kernels[i] = compile_step(plan, ((Cpu *)device)->simd, plan->steps.items[i]);
    program->infos[i] = (KernelInfo){.step = i, .name = program->kernels[i].name};
    basic_blocks_add(plan->arena, &program->blocks, plan->steps.items[i]->region);
  }
  return program;
}

static int cpu_kernels(const Program *program, const KernelInfo **kernels) {
  *kernels = program->infos;
  return program->plan->steps.count;
}

static void reserve_scratch(Queue *queue, const Program *program, const int64_t *sizes) {
  size_t workers = (size_t)pool_thread_count(queue->cpu->pool), needed = 0;
  for (int i = 0; i < program->plan->steps.count; i++) {
    const CpuKernel *kernel = &program->kernels[i];
    int64_t items = dim_evaluate(kernel->scratch_items, sizes);
    if ((uint64_t)items > SIZE_MAX / 2 / SCRATCH_ITEM_BYTES / workers)
      fail(ERROR_MEMORY, "out of host memory: a %s of %lld elements is too long", kernel->name, (long long)items);
    needed = MAX(needed, kernel->scratch_bytes + (size_t)round_up(items * SCRATCH_ITEM_BYTES, 64));
  }
  if (needed <= queue->scratch_bytes) return;
  char *scratch = heap_allocate(needed * workers);
  heap_free(queue->scratch);
  queue->scratch = scratch;
  queue->scratch_bytes = needed;
}

static void cpu_rebind(Recording *recording, Binding binding) {
  reserve_scratch(recording->queue, recording->program, binding.sizes);
  recording->progress = binding.progress;
  for (int i = 0; i < recording->size_count; i++) recording->sizes[i] = binding.sizes[i];
  for (int i = 0; i < recording->program->plan->buffers.count; i++)
    recording->buffers[i] = address_of(binding.buffers[i]);
}

static Recording *cpu_record(Queue *queue, const Program *program, Binding binding) {
  reserve_scratch(queue, program, binding.sizes); // now nothing can fail once the recording exists
  int size_count = dim_pool_size_count(program->plan->dims);
  Recording *recording = heap_allocate(sizeof *recording + (size_t)size_count * sizeof(int64_t) +
                                       (size_t)program->plan->buffers.count * sizeof(char *));
  *recording = (Recording){queue, program, {0}, size_count, (char **)(recording->sizes + size_count)};
  cpu_rebind(recording, binding);
  return recording;
}

typedef struct CpuReplay {
  const Recording *recording;
  const CpuRun *run;
  double *microseconds; // or NULL
} CpuReplay;

static void run_block(void *context, int block) {
  const CpuReplay *replay = context;
  const Program *program = replay->recording->program;
  Queue *queue = replay->recording->queue;
  for (int i = program->blocks.items[block].first; i < program->blocks.items[block].end; i++) {
    const CpuKernel *kernel = &program->kernels[i];
    int64_t start = replay->microseconds ? os_now_ns() : 0;
    kernel->run(kernel, replay->run);
    if (replay->microseconds) replay->microseconds[i] += (double)(os_now_ns() - start) / 1e3;
    if (!queue->failed && atomic_load(replay->run->bad_index)) queue->failed = kernel->step;
  }
}

static void cpu_profile(Recording *recording, double *microseconds) {
  Queue *queue = recording->queue;
  atomic_bool bad_index = false;
  CpuRun run = {.simd = queue->cpu->simd,
                .pool = queue->cpu->pool,
                .sizes = recording->sizes,
                .buffers = recording->buffers,
                .scratch = queue->scratch,
                .scratch_bytes = queue->scratch_bytes,
                .bad_index = &bad_index};
  const Program *program = recording->program;
  for (int i = 0; microseconds && i < program->plan->steps.count; i++) microseconds[i] = 0;
  Schedule schedule = {program->blocks, recording->sizes, recording->progress, NULL};
  schedule_run(&schedule, run_block, &(CpuReplay){recording, &run, microseconds});
}

static void cpu_replay(Recording *recording) { cpu_profile(recording, NULL); }
static void cpu_recording_destroy(Recording *recording) { heap_free(recording); }

static const DeviceOps CPU_OPS = {
    .close = cpu_close,
    .allocate = cpu_allocate,
    .release = cpu_release,
    .queue_create = cpu_queue_create,
    .queue_destroy = cpu_queue_destroy,
    .upload = cpu_upload,
    .download = cpu_download,
    .copy = cpu_copy,
    .wait = cpu_wait,
    .compile = cpu_compile,
    .kernels = cpu_kernels,
    .record = cpu_record,
    .rebind = cpu_rebind,
    .replay = cpu_replay,
    .profile = cpu_profile,
    .recording_destroy = cpu_recording_destroy,
};

const Simd *cpu_instruction_set(int rank) {
  static const Simd *(*const BEST_FIRST[])(void) = {
#if defined(__aarch64__) && defined(__linux__)
    simd_i8mm,
    simd_fhm,
    simd_dotprod,
#endif

    simd_amx_fp16,
    simd_amx,
    simd_avx512_bf16,
    simd_avx512_vnni,
    simd_avx512,
    simd_avx_vnni,
    simd_avx2,
    simd_portable
  };
  for (int i = 0; i < COUNT_OF(BEST_FIRST); i++) {
    const Simd *simd = BEST_FIRST[i]();
    if (simd && rank-- == 0) return simd;
  }
  return NULL;
}

static const Simd *choose_simd(void) {
  const char *wanted = os_environment("TERCEL_CPU_ISA");
  char offered[128] = "";
  for (int i = 0; cpu_instruction_set(i); i++) {
    const Simd *simd = cpu_instruction_set(i);
    if (!wanted || !*wanted || strcmp(wanted, simd->name) == 0) return simd;
    size_t used = strlen(offered);
    snprintf(offered + used, sizeof offered - used, "%s%s", i ? ", " : "", simd->name);
  }
  fail(ERROR_DEVICE, "TERCEL_CPU_ISA is '%s', but this processor offers only %s", wanted, offered);
}

typedef struct CpuOpening {
  Arena *arena;
  const Simd *simd;
  int threads;
  Cpu *cpu;
} CpuOpening;

static void create_cpu(void *context) {
  CpuOpening *opening = context;
  Cpu *cpu = opening->cpu = NEW(opening->arena, Cpu, 1);
  *cpu = (Cpu){.arena = opening->arena, .simd = opening->simd, .pool = pool_create(opening->arena, opening->threads)};
  Target target = {.name = "cpu",
                   .is_cpu = true,
                   .vector_lanes = cpu->simd->lanes,
                   .weight_panel = cpu->simd->panel,
                   .has_bf16_dot = cpu->simd->multiply[GEMM_BF16],
                   .has_f16_dot = cpu->simd->multiply[GEMM_F16],
                   .has_tile_registers = cpu->simd->gather_rows};
  cpu->device = (Device){.ops = &CPU_OPS, .provider = "cpu", .target = target};
  int threads = pool_thread_count(cpu->pool);
  snprintf(cpu->device.name, sizeof cpu->device.name, "CPU, %d thread%s", threads, threads == 1 ? "" : "s");
  snprintf(cpu->device.driver, sizeof cpu->device.driver, "%s", cpu->simd->name);
}

Device *cpu_open_with(const Simd *simd, int threads) {
  CpuOpening opening = {.simd = simd, .threads = threads, .arena = arena_create()};
  Error error;
  if (try_call(create_cpu, &opening, &error)) return &opening.cpu->device;
  arena_destroy(opening.arena);
  rethrow(&error);
}

Device *cpu_open(DeviceRequest request) {
  if (request.index != 0) fail(ERROR_DEVICE, "there is no cpu device %d: the only one is 0", request.index);
  return cpu_open_with(choose_simd(), request.threads);
}
