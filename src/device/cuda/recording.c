// Records each basic block of a program as a CUDA graph of kernel nodes; a program without loops is one graph. When
// sizes or buffers change, the nodes' parameters are updated in the instantiated graphs.
#include <string.h>

#include "device/cuda/device.h"

enum { PROFILE_ROUNDS = 9, HEAD_START_REPLAYS = 2 };

typedef struct BlockGraph {
  CudaGraph graph;
  CudaExecutable executable; // NULL where kernels are launched singly
} BlockGraph;

typedef struct CudaRecording {
  CudaDevice *device;
  CudaQueue *queue;
  const CudaProgram *program;
  Arena *arena;
  int count; // of launches
  BoundLaunch *launches;
  CudaNode *nodes;
  Schedule schedule;
  BlockGraph *graphs; // by block
  CudaStatus *status;
  OwnBlock scratch, counters, clocks, sizes;
  uint32_t *host_clocks;
  // These hold the values of the last binding.
  Memory *buffers;
  LaunchMemory own;
  int64_t *shared_sizes;
  // The arguments of one launch at a time; the driver copies them.
  CudaTensorMap *maps;
  CudaAddress *addresses;
  void **arguments;
} CudaRecording;

static void tear_down_recording(void *context) {
  CudaRecording *recording = context;
  CudaDevice *device = recording->device;
  if (recording->status) cuda_status_release(recording->queue, recording->status);
  for (int i = 0; recording->graphs && i < recording->schedule.blocks.count; i++) {
    CUDA_RELEASE(device, cuGraphExecDestroy, recording->graphs[i].executable);
    CUDA_RELEASE(device, cuGraphDestroy, recording->graphs[i].graph);
  }
  device->base.ops->release(&device->base, recording->scratch.memory.block);
  device->base.ops->release(&device->base, recording->counters.memory.block);
  device->base.ops->release(&device->base, recording->clocks.memory.block);
  device->base.ops->release(&device->base, recording->sizes.memory.block);
  heap_free(recording->maps);
}

// Returns whether the block is new. It at least doubles, since each new address has to be patched in.
static bool reserve(CudaRecording *recording, OwnBlock *own, int64_t needed) {
  if (own->bytes && (uint64_t)needed > own->bytes)
    CUDA_CALL(recording->device, cuStreamSynchronize, recording->queue->stream);
  return own_block_reserve(&recording->device->base, own, needed);
}

static void upload_sizes(CudaRecording *recording, const int64_t *sizes) {
  const KernelSet *set = recording->program->set;
  size_t bytes = (size_t)set->sizes.count * sizeof(int64_t);
  bool is_new = reserve(recording, &recording->sizes, (int64_t)bytes);
  if (launch_sizes_bind(set, sizes, recording->shared_sizes) || is_new)
    cuda_upload((Queue *)recording->queue, recording->sizes.memory, recording->shared_sizes, bytes);
}

// Returns whether any address differs from the last binding.
static bool prepare_memory(CudaRecording *recording, Binding binding) {
  const KernelSet *set = recording->program->set;
  OwnBlock *counters = &recording->counters;
  launch_schedule_bind(&recording->schedule, recording->program->plan, binding);
  upload_sizes(recording, binding.sizes);
  reserve(recording, &recording->scratch, dim_evaluate(set->scratch_bytes, binding.sizes));
  reserve(recording, &recording->clocks, 4 * ((int64_t)recording->count + 1));
  if (reserve(recording, counters, dim_evaluate(set->counter_bytes, binding.sizes)))
    CUDA_CALL(recording->device, cuMemsetD8Async, cuda_address(counters->memory), 0, counters->bytes,
              recording->queue->stream);
  LaunchMemory own = {recording->status->memory, recording->scratch.memory, counters->memory, recording->clocks.memory,
                      recording->sizes.memory};
  size_t bytes = (size_t)recording->program->plan->buffers.count * sizeof(Memory);
  if (!memcmp(&own, &recording->own, sizeof own) && !memcmp(recording->buffers, binding.buffers, bytes)) return false;
  recording->own = own;
  memcpy(recording->buffers, binding.buffers, bytes);
  return true;
}

static const CudaKernel *kernel_of(const CudaRecording *recording, int launch) {
  return &recording->program->kernels[recording->launches[launch].launch->kernel];
}

// The result is valid until the next call.
static CudaKernelCall prepare_call(CudaRecording *recording, int index) {
  const BoundLaunch *launch = &recording->launches[index];
  const KirKernel *kernel = launch->kernel;
  void **argument = recording->arguments;
  for (int i = 0; i < kernel->maps.count; i++) {
    cuda_encode_map(recording->device, &recording->maps[i], launch, i);
    *argument++ = &recording->maps[i];
  }
  for (int i = 0; i < kernel->buffers.count; i++) {
    recording->addresses[i] = cuda_address(launch->buffers[i]);
    *argument++ = &recording->addresses[i];
  }
  // CUDA's hosts are little-endian, so a 32-bit param is the start of its 64-bit number.
  for (int i = 0; i < kernel->params.count; i++) *argument++ = &launch->params[i];
  return (CudaKernelCall){.function = kernel_of(recording, index)->function,
                          .grid = {(unsigned)launch->grid[0], (unsigned)launch->grid[1], (unsigned)launch->grid[2]},
                          .group = {(unsigned)kernel->threads, 1, 1},
                          .shared_bytes = (unsigned)kernel->shared_bytes,
                          .arguments = recording->arguments};
}

static void check_launch(const CudaRecording *recording, int index, CudaResult result) {
  const BoundLaunch *launch = &recording->launches[index];
  if (result)
    cuda_check(&recording->device->driver, result,
               arena_printf(recording->arena, "launching kernel %s as %lld x %lld x %lld groups", launch->kernel->name,
                            (long long)launch->grid[0], (long long)launch->grid[1], (long long)launch->grid[2]),
               NULL);
}

static void add_node(CudaRecording *recording, CudaGraph graph, int index, bool is_first) {
  const CudaDevice *device = recording->device;
  CudaNode *node = &recording->nodes[index];
  CudaKernelCall call = prepare_call(recording, index);
  bool starts_early = !is_first && kernel_of(recording, index)->waits && device->driver.cuGraphAddDependencies;
  const CudaNode *after = !is_first && !starts_early ? node - 1 : NULL;
  check_launch(recording, index, CUDA_TRY(device, cuGraphAddKernelNode, node, graph, after, after != NULL, &call));
  if (!starts_early) return;
  CudaEdge edge = {.from_port = CUDA_PORT_PROGRAMMATIC, .type = CUDA_EDGE_PROGRAMMATIC};
  CUDA_CALL(device, cuGraphAddDependencies, graph, node - 1, node, &edge, 1);
}

static void record_block(CudaRecording *recording, BasicBlock block, BlockGraph *recorded) {
  const CudaDevice *device = recording->device;
  CUDA_CALL(device, cuGraphCreate, &recorded->graph, 0);
  for (int i = block.first; i < block.end; i++) add_node(recording, recorded->graph, i, i == block.first);
  CUDA_CALL(device, cuGraphInstantiateWithFlags, &recorded->executable, recorded->graph, 0);
  CUDA_CALL(device, cuGraphUpload, recorded->executable, recording->queue->stream);
}

static void allocate_tables(CudaRecording *recording, const Pauses *pauses) {
  const KernelSet *set = recording->program->set;
  int maps = 0, arguments = 0;
  for (int i = 0; i < set->kernels.count; i++) {
    const KirKernel *kernel = set->kernels.items[i];
    maps = MAX(maps, kernel->maps.count);
    arguments = MAX(arguments, kernel->maps.count + kernel->buffers.count + kernel->params.count);
  }
  recording->maps = heap_allocate((size_t)maps * sizeof(CudaTensorMap));
  recording->addresses = NEW(recording->arena, CudaAddress, arguments);
  recording->arguments = NEW(recording->arena, void *, arguments);
  recording->launches = launches_create(recording->arena, set);
  recording->schedule = launch_schedule_create(recording->arena, recording->program->plan, set, pauses);
  recording->graphs = NEW(recording->arena, BlockGraph, recording->schedule.blocks.count);
  recording->shared_sizes = NEW(recording->arena, int64_t, set->sizes.count);
  recording->host_clocks = NEW(recording->arena, uint32_t, recording->count);
  recording->nodes = NEW(recording->arena, CudaNode, recording->count);
  recording->buffers = NEW(recording->arena, Memory, recording->program->plan->buffers.count);
}

typedef struct CudaRecordArgs {
  CudaQueue *queue;
  const CudaProgram *program;
  Binding binding;
} CudaRecordArgs;

static void set_up_recording(Arena *arena, void *object, void *context) {
  const CudaRecordArgs *call = context;
  CudaDevice *device = call->queue->device;
  CudaRecording *recording = object;
  *recording = (CudaRecording){.device = device,
                               .queue = call->queue,
                               .program = call->program,
                               .arena = arena,
                               .count = call->program->set->launches.count};
  arena_defer(arena, tear_down_recording, recording);
  allocate_tables(recording, call->binding.pauses);
  recording->status = cuda_status_acquire(call->queue, call->program);
  prepare_memory(recording, call->binding);
  for (int i = 0; i < recording->count; i++) launch_bind(&recording->launches[i], call->binding, &recording->own);
  if (call->queue->style.launches_singly) return;
  for (int i = 0; i < recording->schedule.blocks.count; i++)
    record_block(recording, recording->schedule.blocks.items[i], &recording->graphs[i]);
}

Recording *cuda_record(Queue *queue, const Program *program, Binding binding) {
  CudaRecordArgs call = {(CudaQueue *)queue, (const CudaProgram *)program, binding};
  return object_create(sizeof(CudaRecording), set_up_recording, &call);
}

void cuda_recording_destroy(Recording *recording) { arena_destroy(((CudaRecording *)recording)->arena); }

void cuda_rebind(Recording *handle, Binding binding) {
  CudaRecording *recording = (CudaRecording *)handle;
  bool has_moved = prepare_memory(recording, binding);
  for (int i = 0, block = 0; i < recording->count; i++) {
    BoundLaunch *launch = &recording->launches[i];
    block += i == recording->schedule.blocks.items[block].end;
    CudaExecutable executable = recording->graphs[block].executable;
    if (!(has_moved || launch->follows_sizes) || !launch_bind(launch, binding, &recording->own)) continue;
    if (!executable) continue;
    CudaKernelCall call = prepare_call(recording, i);
    check_launch(recording, i,
                 CUDA_TRY(recording->device, cuGraphExecKernelNodeSetParams, executable, recording->nodes[i], &call));
  }
}

static void launch_singly(CudaRecording *recording, BasicBlock block) {
  for (int i = block.first; i < block.end; i++) {
    CudaKernelCall call = prepare_call(recording, i);
    check_launch(recording, i,
                 CUDA_TRY(recording->device, cuLaunchKernel, call.function, call.grid[0], call.grid[1], call.grid[2],
                          call.group[0], 1, 1, call.shared_bytes, recording->queue->stream, call.arguments, NULL));
  }
}

// The driver blocks a launch while its queue is full, so the host stays near enough to the GPU to heed a cancellation.
static void launch_block(void *context, int block) {
  CudaRecording *recording = context;
  if (recording->graphs[block].executable)
    CUDA_CALL(recording->device, cuGraphLaunch, recording->graphs[block].executable, recording->queue->stream);
  else
    launch_singly(recording, recording->schedule.blocks.items[block]);
}

void cuda_replay(Recording *handle) {
  CudaRecording *recording = (CudaRecording *)handle;
  cuda_status_watch(recording->queue, recording->status);
  schedule_run(&recording->schedule, launch_block, recording);
}

static void read_clocks(const CudaRecording *recording) {
  Queue *queue = (Queue *)recording->queue;
  cuda_download(queue, recording->host_clocks, (Memory){recording->clocks.memory.block, sizeof(uint32_t)},
                (size_t)recording->count * sizeof(uint32_t));
  cuda_wait(queue);
}

double cuda_kernel_span(Recording *handle) {
  const CudaRecording *recording = (CudaRecording *)handle;
  read_clocks(recording);
  return (recording->host_clocks[recording->count - 1] - recording->host_clocks[0]) / 1000.0;
}

typedef struct CudaProfiler {
  CudaRecording *recording;
  double *microseconds;
  CudaEvent start, end;
} CudaProfiler;

static void destroy_events(void *context) {
  const CudaProfiler *profiler = context;
  CUDA_RELEASE(profiler->recording->device, cuEventDestroy, profiler->start);
  CUDA_RELEASE(profiler->recording->device, cuEventDestroy, profiler->end);
}

// Returns the microseconds of one replay, and reads the clocks that its kernels left.
static double replay_between_events(const CudaProfiler *profiler) {
  CudaRecording *recording = profiler->recording;
  const CudaDevice *device = recording->device;
  CudaStream stream = recording->queue->stream;
  CUDA_CALL(device, cuEventRecord, profiler->start, stream);
  cuda_replay((Recording *)recording);
  CUDA_CALL(device, cuEventRecord, profiler->end, stream);
  read_clocks(recording);
  float milliseconds = 0;
  CUDA_CALL(device, cuEventElapsedTime, &milliseconds, profiler->start, profiler->end);
  return 1000.0 * milliseconds;
}

// A kernel in a loop leaves the clock of its last trip, so all earlier trips appear in the time of the kernel before
// the loop. This gives them back to the loop's kernels, in proportion.
static void share_out_trips(const Schedule *schedule, double *microseconds) {
  for (int before = schedule->blocks.count - 2; before >= 0; before--) {
    const BasicBlock *outer = &schedule->blocks.items[before], *last = outer + 1;
    const LoopRegion *region = last->region;
    if (region_contains(region, outer->region)) continue;
    while (last + 1 < schedule->blocks.items + schedule->blocks.count && region_contains(region, last[1].region))
      last++;
    double trip = 0, *earlier = &microseconds[outer->end - 1];
    for (int i = outer->end; i < last->end; i++) trip += microseconds[i];
    double moved = MIN(*earlier, trip * (double)(dim_evaluate(region->trips, schedule->sizes) - 1));
    *earlier -= moved;
    for (int i = outer->end; trip > 0 && i < last->end; i++) microseconds[i] *= 1 + moved / trip;
  }
}

// A kernel's time runs from when its inputs were ready to when its outputs were. The last gets what is left of the
// replay.
static void profile(Arena *scratch, void *context) {
  CudaProfiler *profiler = context;
  CudaRecording *recording = profiler->recording;
  int rounds = run_is_repeatable(recording->program->plan, recording->buffers) ? PROFILE_ROUNDS : 1,
      last = recording->count - 1;
  double(*times)[PROFILE_ROUNDS] = arena_allocate(scratch, (size_t)recording->count, sizeof *times);
  const uint32_t *clocks = recording->host_clocks;
  arena_defer(scratch, destroy_events, profiler);
  CUDA_CALL(recording->device, cuEventCreate, &profiler->start, 0);
  CUDA_CALL(recording->device, cuEventCreate, &profiler->end, 0);
  for (int round = 0; round < rounds && last >= 0; round++) {
    // Untimed replays keep the GPU busy while the timed one is enqueued, so its time includes no launch latency.
    for (int i = 0; rounds > 1 && i < HEAD_START_REPLAYS; i++) cuda_replay((Recording *)recording);
    double total = replay_between_events(profiler);
    for (int i = 0; i < last; i++) times[i][round] = (clocks[i + 1] - clocks[i]) / 1000.0;
    times[last][round] = MAX(total - (clocks[last] - clocks[0]) / 1000.0, 0);
  }
  for (int i = 0; i <= last; i++) profiler->microseconds[i] = median_of(times[i], rounds);
  share_out_trips(&recording->schedule, profiler->microseconds);
}

void cuda_profile(Recording *recording, double *microseconds) {
  with_scratch_arena(profile, &(CudaProfiler){(CudaRecording *)recording, microseconds, NULL, NULL});
}
