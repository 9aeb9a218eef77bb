// The interpreter as a device: host memory, a GPU target's kernels, and the checks that span the launches of a run.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/os/os.h"
#include "device/common/launch.h"
#include "device/common/support.h"
#include "device/interpreter/interpreter.h"
#include "device/interpreter/provider.h"
#include "kir/legalize.h"

enum { BLOCK_ALIGNMENT = 256, OWN_REGIONS = -LAUNCH_SIZES };

typedef struct Interpreter {
  Device device;
  uint64_t seed;
} Interpreter;

struct Queue {
  uint64_t seed; // changes with each run
  const Step *bad_step;
};

struct Program {
  const Plan *plan;
  const KernelSet *set;
  const Routine **routines; // by kernel
  KernelInfo *infos;        // by launch
};

struct Recording {
  Arena *arena;
  Queue *queue;
  const Program *program;
  Schedule schedule;
  Memory *buffers;
  BoundLaunch *launches;
};

typedef struct InterpreterRun {
  Arena *arena;
  Recording *recording;
  double *microseconds; // or NULL
  Region *regions;      // by buffer, with the LAUNCH_* ones before the first
  int launch;
  uint32_t launches_done; // with each trip of a loop counted
} InterpreterRun;

static uint8_t *address_of(Memory memory) { return memory.block ? (uint8_t *)memory.block + memory.offset : NULL; }

static void close_device(Device *device) { heap_free(device); }

// The address that the heap gave is kept just before the block.
static void *allocate(Device *device, size_t bytes) {
  (void)device;
  if (bytes > SIZE_MAX / 2) fail(ERROR_MEMORY, "out of device memory: cannot allocate %zu bytes", bytes);
  size_t padded = (size_t)round_up((int64_t)bytes, BLOCK_ALIGNMENT);
  uint8_t *raw = heap_allocate(padded + BLOCK_ALIGNMENT);
  uint8_t *block = raw + BLOCK_ALIGNMENT - (uintptr_t)raw % BLOCK_ALIGNMENT;
  memcpy(block - sizeof raw, (const void *)&raw, sizeof raw);
  return memset(block, POISON_BYTE, padded);
}

static void release(Device *device, void *block) {
  (void)device;
  if (block) heap_free(((void **)block)[-1]);
}

static Queue *queue_create(Device *device, void *user_stream) {
  if (user_stream) fail(ERROR_ARGUMENT, "the interpreter has no streams");
  Queue *queue = heap_allocate(sizeof *queue);
  *queue = (Queue){.seed = ((Interpreter *)device)->seed};
  return queue;
}

static void queue_destroy(Queue *queue) { heap_free(queue); }

static void upload(Queue *queue, Memory to, const void *from, size_t bytes) {
  (void)queue;
  if (bytes) memmove(address_of(to), from, bytes);
}

static void download(Queue *queue, void *to, Memory from, size_t bytes) {
  upload(queue, (Memory){to, 0}, address_of(from), bytes);
}

static void copy(Queue *queue, Memory to, Memory from, size_t bytes) { upload(queue, to, address_of(from), bytes); }

// Work is done at once here. Having this call makes a generator schedule its steps as it does on CUDA.
static void wait_for_previous(Queue *queue) { (void)queue; }

static const Step *wait_for_queue(Queue *queue) {
  const Step *step = queue->bad_step;
  queue->bad_step = NULL;
  return step;
}

static Program *compile(Device *device, Plan *plan) {
  (void)device;
  const KernelSet *set = kernels_generate(plan);
  Program *program = NEW(plan->arena, Program, 1);
  *program = (Program){plan, set, NEW(plan->arena, const Routine *, set->kernels.count),
                       NEW(plan->arena, KernelInfo, set->launches.count)};
  const char **dumps = NEW(plan->arena, const char *, set->kernels.count);
  for (int i = 0; i < set->kernels.count; i++) {
    const KirKernel *kernel = set->kernels.items[i];
    if (plan->target.is_portable) kernel = kir_legalize(plan->arena, kernel, &plan->target);
    program->routines[i] = routine_prepare(plan->arena, kernel, &plan->target);
    Text text = {.arena = plan->arena};
    kir_dump(&text, kernel);
    dumps[i] = text_string(&text);
  }
  for (int i = 0; i < set->launches.count; i++)
    program->infos[i] = launch_info(set, i, dumps[set->launches.items[i].kernel]);
  return program;
}

static int kernels(const Program *program, const KernelInfo **infos) {
  *infos = program->infos;
  return program->set->launches.count;
}

static void rebind(Recording *recording, Binding binding) {
  const Plan *plan = recording->program->plan;
  launch_schedule_bind(&recording->schedule, plan, binding);
  for (int i = 0; i < plan->buffers.count; i++) recording->buffers[i] = binding.buffers[i];
}

static void recording_destroy(Recording *recording) {
  if (recording) arena_destroy(recording->arena);
  heap_free(recording);
}

static void fill_recording(void *context) {
  Recording *recording = context;
  const Plan *plan = recording->program->plan;
  recording->arena = arena_create();
  recording->schedule =
      launch_schedule_create(recording->arena, plan, recording->program->set, recording->schedule.pauses);
  recording->buffers = NEW(recording->arena, Memory, plan->buffers.count);
  recording->launches = launches_create(recording->arena, recording->program->set);
}

static Recording *record(Queue *queue, const Program *program, Binding binding) {
  Recording *recording = heap_allocate(sizeof *recording);
  *recording = (Recording){.queue = queue, .program = program, .schedule.pauses = binding.pauses};
  Error error;
  if (!try_call(fill_recording, recording, &error)) {
    recording_destroy(recording);
    rethrow(&error);
  }
  rebind(recording, binding);
  return recording;
}

static Region own_region(Arena *arena, const char *name, int64_t bytes) {
  return (Region){.name = name, .data = NEW(arena, uint8_t, round_up(bytes, 4)), .bytes = bytes, .cell_shift = 1};
}

static void create_regions(InterpreterRun *run) {
  static const char *const KINDS[] = {"input", "output", "weight", "temporary"};
  const Recording *recording = run->recording;
  const Plan *plan = recording->program->plan;
  const KernelSet *set = recording->program->set;
  run->regions = NEW(run->arena, Region, OWN_REGIONS + plan->buffers.count) + OWN_REGIONS;
  run->regions[LAUNCH_STATUS] = own_region(run->arena, "the status word", 4);
  run->regions[LAUNCH_CLOCKS] = own_region(run->arena, "the clocks", 4 * ((int64_t)set->launches.count + 1));
  run->regions[LAUNCH_SIZES] = own_region(run->arena, "the sizes", 8 * (int64_t)set->sizes.count);
  run->regions[LAUNCH_SIZES].is_read_only = true;
  launch_sizes_bind(set, recording->schedule.sizes, (int64_t *)run->regions[LAUNCH_SIZES].data);
  run->regions[LAUNCH_SCRATCH] =
      own_region(run->arena, "the scratch", dim_evaluate(set->scratch_bytes, recording->schedule.sizes));
  run->regions[LAUNCH_COUNTERS] =
      own_region(run->arena, "the counters", dim_evaluate(set->counter_bytes, recording->schedule.sizes));
  for (int i = 0; i < plan->buffers.count; i++) {
    const Buffer *buffer = plan->buffers.items[i];
    int size = dtype_size(buffer->type);
    run->regions[i] = (Region){
        .name = arena_printf(run->arena, "buffer %d (%s, %s)", i, KINDS[buffer->kind], dtype_name(buffer->type)),
        .data = address_of(recording->buffers[i]),
        .bytes = dim_evaluate(buffer->count, recording->schedule.sizes) * size,
        .is_read_only = buffer->kind == BUFFER_INPUT || buffer->kind == BUFFER_WEIGHT,
        .is_unwritten = buffer->kind == BUFFER_TEMPORARY,
        .cell_shift = MIN(size / 2, 2),
    };
  }
}

static void forget_writes(Region *region) {
  heap_free(region->writes);
  region->writes = NULL;
  region->is_unwritten = true;
}

static void forget_all_writes(void *context) {
  InterpreterRun *run = context;
  for (int i = -OWN_REGIONS; i < run->recording->program->plan->buffers.count; i++) forget_writes(&run->regions[i]);
}

static void track(Region *region) {
  forget_writes(region);
  int64_t cells = region_cell_count(region);
  if ((uint64_t)cells > SIZE_MAX / sizeof(GlobalWrite))
    fail(ERROR_MEMORY, "%s is too large to interpret", region->name);
  region_track(region, heap_allocate((size_t)cells * sizeof(GlobalWrite)));
}

// Tracking poisons, but an output that extends an input starts with its elements.
static void track_output(InterpreterRun *run, const Buffer *buffer) {
  Region *region = &run->regions[buffer->id];
  const void *contents = buffer->alias ? arena_copy(run->arena, region->data, (size_t)region->bytes) : NULL;
  track(region);
  if (!contents) return;
  memcpy(region->data, contents, (size_t)region->bytes);
  region->is_unwritten = false;
}

// Temporaries share memory, so each is poisoned when its life starts, and reading it is a fault once that is over.
static void begin_step(InterpreterRun *run, int step) {
  const Plan *plan = run->recording->program->plan;
  for (int i = 0; i < plan->buffers.count; i++) {
    const Buffer *buffer = plan->buffers.items[i];
    if (buffer->kind != BUFFER_TEMPORARY) continue;
    if (step < buffer->first_step || step > buffer->last_step)
      forget_writes(&run->regions[i]);
    else if (!run->regions[i].writes)
      track(&run->regions[i]);
  }
  forget_writes(&run->regions[LAUNCH_SCRATCH]);
}

static Region *use_region(InterpreterRun *run, int buffer) {
  Region *region = &run->regions[buffer];
  if (buffer == LAUNCH_SCRATCH && !region->writes) track(region);
  if (buffer >= 0 && !region->is_read_only && !region->writes)
    fail(ERROR_DEVICE, "%s is used outside the steps in which it is alive", region->name);
  return region;
}

static TensorView view_of(Region *region, const BoundMap *map) {
  TensorView view = {.region = region, .offset_bytes = address_of(map->memory) - region->data};
  memcpy(view.sizes, map->sizes, sizeof view.sizes);
  memcpy(view.stride_bytes, map->stride_bytes, sizeof view.stride_bytes);
  memcpy(view.lower_corner, map->lower_corner, sizeof view.lower_corner);
  memcpy(view.upper_corner, map->upper_corner, sizeof view.upper_corner);
  memcpy(view.traversal_stride, map->traversal_stride, sizeof view.traversal_stride);
  return view;
}

static void run_launch(Arena *scratch, void *context) {
  InterpreterRun *run = context;
  const Recording *recording = run->recording;
  BoundLaunch *bound = &recording->launches[run->launch];
  const Region *counters = &run->regions[LAUNCH_COUNTERS];
  LaunchMemory own = {{run->regions[LAUNCH_STATUS].data, 0},
                      {run->regions[LAUNCH_SCRATCH].data, 0},
                      {counters->data, 0},
                      {run->regions[LAUNCH_CLOCKS].data, 0},
                      {run->regions[LAUNCH_SIZES].data, 0}};
  launch_bind(bound, (Binding){.sizes = recording->schedule.sizes, .buffers = recording->buffers}, &own);
  const Launch *launch = bound->launch;
  Region **buffers = NEW(scratch, Region *, launch->buffers.count);
  for (int i = 0; i < launch->buffers.count; i++) buffers[i] = use_region(run, launch->buffers.items[i]);
  TensorView *views = NEW(scratch, TensorView, launch->maps.count);
  for (int i = 0; i < launch->maps.count; i++)
    views[i] = view_of(use_region(run, launch->maps.items[i].buffer), &bound->maps[i]);
  interpret(&(Dispatch){.routine = recording->program->routines[launch->kernel],
                        .grid = {bound->grid[0], bound->grid[1], bound->grid[2]},
                        .views = views,
                        .buffers = buffers,
                        .params = bound->params,
                        .number = ++run->launches_done,
                        .seed = recording->queue->seed});
  for (int64_t byte = 0; byte < counters->bytes; byte++)
    if (counters->data[byte])
      fail(ERROR_DEVICE, "kernel %s does not leave counter %lld zero", bound->kernel->name, (long long)byte / 4);
}

static void run_block(void *context, int index) {
  InterpreterRun *run = context;
  const Program *program = run->recording->program;
  const BasicBlock *block = &run->recording->schedule.blocks.items[index];
  for (run->launch = block->first; run->launch < block->end; run->launch++) {
    int step = program->infos[run->launch].step;
    if (!run->launch || step != program->infos[run->launch - 1].step) begin_step(run, step);
    int64_t start = os_now_ns();
    Error error;
    if (!try_with_scratch_arena(run_launch, run, &error))
      fail(error.code, "step %d (%s): %s", step, step_kind_name(program->plan->steps.items[step]->kind), error.message);
    if (run->microseconds) run->microseconds[run->launch] += (double)(os_now_ns() - start) / 1000;
  }
}

static bool condition_holds(void *context, const LoopRegion *region) {
  InterpreterRun *run = context;
  return *use_region(run, plan_loop_control(run->recording->program->plan, region)->condition->id)->data;
}

static void check_outputs(const InterpreterRun *run) {
  const Plan *plan = run->recording->program->plan;
  for (int i = 0; i < plan->buffers.count; i++) {
    const Buffer *buffer = plan->buffers.items[i];
    int64_t byte = buffer->kind == BUFFER_OUTPUT && !buffer->alias ? region_first_unwritten_byte(&run->regions[i]) : -1;
    if (byte >= 0)
      fail(ERROR_DEVICE, "no kernel has written element %lld of %s", (long long)byte / dtype_size(buffer->type),
           run->regions[i].name);
  }
}

static void read_status(const InterpreterRun *run) {
  const Program *program = run->recording->program;
  int32_t status;
  memcpy(&status, run->regions[LAUNCH_STATUS].data, sizeof status);
  if (status < 0 || status > program->set->launches.count) fail(ERROR_DEVICE, "the status word names no launch");
  if (status) run->recording->queue->bad_step = program->plan->steps.items[program->infos[status - 1].step];
}

static void run_program(Arena *arena, void *context) {
  InterpreterRun *run = context;
  const Plan *plan = run->recording->program->plan;
  run->arena = arena;
  create_regions(run);
  arena_defer(arena, forget_all_writes, run);
  for (int i = 0; i < plan->buffers.count; i++)
    if (plan->buffers.items[i]->kind == BUFFER_OUTPUT) track_output(run, plan->buffers.items[i]);
  run->recording->queue->seed++;
  for (int i = 0; run->microseconds && i < run->recording->program->set->launches.count; i++) run->microseconds[i] = 0;
  schedule_run_testing(&run->recording->schedule, run_block, condition_holds, run);
  check_outputs(run);
  read_status(run);
}

static void profile(Recording *recording, double *microseconds) {
  with_scratch_arena(run_program, &(InterpreterRun){.recording = recording, .microseconds = microseconds});
}

static void replay(Recording *recording) { profile(recording, NULL); }

static HostBlock allocate_host(Device *device, size_t bytes) {
  void *block = allocate(device, bytes);
  return (HostBlock){block, block};
}

static Queue *copy_queue_create(Device *device) { return queue_create(device, NULL); }

// A copy is done at once, which is the earliest that a GPU could do it, so one that comes too soon spoils the result.
static void follow(Queue *queue, Queue *leader) { (void)queue, (void)leader; }

static const StreamingOps STREAMING = {allocate_host, release, copy_queue_create, copy, follow, NULL};

static const DeviceOps OPS = {
    .streaming = &STREAMING,
    .close = close_device,
    .allocate = allocate,
    .release = release,
    .queue_create = queue_create,
    .queue_destroy = queue_destroy,
    .upload = upload,
    .download = download,
    .copy = copy,
    .wait = wait_for_queue,
    .wait_for_previous = wait_for_previous,
    .compile = compile,
    .kernels = kernels,
    .record = record,
    .rebind = rebind,
    .replay = replay,
    .profile = profile,
    .recording_destroy = recording_destroy,
};

Device *interpreter_open(DeviceRequest request) {
  if (request.index) fail(ERROR_DEVICE, "there is no interpreter device %d: the only one is 0", request.index);
  Target target = target_named(request.target ? request.target : "sm_86");
  limits_parse(request.limits, &(LimitRule){"units", 1, 1024}, 1, &target.sm_count);
  const char *seed = os_environment("TERCEL_INTERPRETER_SEED");
  Interpreter *interpreter = heap_allocate(sizeof *interpreter);
  *interpreter = (Interpreter){.device = {.ops = &OPS, .provider = "interpreter", .driver = "none", .target = target},
                               .seed = seed ? strtoull(seed, NULL, 10) : 0};
  (void)snprintf(interpreter->device.name, sizeof interpreter->device.name, "interpreter of %s", target.name);
  return &interpreter->device;
}
