// Records each basic block of a program as a CUDA graph of kernel nodes. A program without loops is one graph, and so
// is one with conditional nodes. When sizes or buffers change, the nodes' parameters are updated in the instantiated
// graphs. That must end before the first kernel starts, so where most nodes change, the next run launches its kernels
// singly instead, and only a second run with the same binding updates the graph. Likewise the first graph for open
// sizes is made only after a run's launches, while the GPU works on them.
#include <limits.h>
#include <string.h>

#include "device/cuda/conditions.h"

enum { PROFILE_ROUNDS = 9, HEAD_START_REPLAYS = 2, LANE_ALIGNMENT = 256, MOST_UNROLLED_NODES = 64 };
enum { LEAST_DEFERRED_NODES = 16 }; // fewer are updated at once

typedef struct BlockGraph {
  CudaGraph graph;
  CudaExecutable executable;      // NULL where kernels are launched singly
  struct UnrolledGraph *unrolled; // or NULL
} BlockGraph;

// Several trips of a short loop as one graph, within which each kernel may start while the one before it ends.
typedef struct UnrolledGraph {
  CudaGraph graph;
  CudaExecutable executable;
  CudaNode *nodes; // by trip, and then by launch of the block
  int trips;
  int64_t next_trip; // of the whole loop, during a replay
} UnrolledGraph;

typedef struct CudaRecording {
  CudaDevice *device;
  CudaQueue *queue;
  const CudaProgram *program;
  Arena *arena;
  int count; // of launches
  BoundLaunch *launches;
  CudaNode *nodes;
  bool *is_stale; // by launch: its node holds an earlier binding
  int stale_count;
  bool needs_new_graph; // it has none yet, or some launch has changed to an alternative
  bool skips_graph;     // in the next replay
  int *step_launches;   // by step: the launch that starts with it
  bool has_lanes;
  Schedule schedule;
  BlockGraph *graphs; // by block
  CudaConditions conditions;
  bool is_one_graph; // with conditional nodes; it is the first of `graphs`
  CudaStatus *status;
  OwnBlock scratch, counters, clocks, sizes;
  uint32_t *host_clocks;
  // These hold the values of the last binding.
  Memory *buffers;
  LaunchMemory own[MAX_LANES];
  int64_t *shared_sizes;
  // The arguments of one launch at a time; the driver copies them.
  CudaTensorMap *maps;
  CudaAddress *addresses;
  void **arguments;
} CudaRecording;

static void destroy_graphs(void *context) {
  const CudaRecording *recording = context;
  for (int i = 0; recording->graphs && i < recording->schedule.blocks.count; i++) {
    CUDA_RELEASE(recording->device, cuGraphExecDestroy, recording->graphs[i].executable);
    CUDA_RELEASE(recording->device, cuGraphDestroy, recording->graphs[i].graph);
    const UnrolledGraph *unrolled = recording->graphs[i].unrolled;
    if (!unrolled) continue;
    CUDA_RELEASE(recording->device, cuGraphExecDestroy, unrolled->executable);
    CUDA_RELEASE(recording->device, cuGraphDestroy, unrolled->graph);
  }
}

static void tear_down_recording(void *context) {
  CudaRecording *recording = context;
  CudaDevice *device = recording->device;
  if (recording->status) cuda_status_release(recording->queue, recording->status);
  destroy_graphs(recording);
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

// Each lane has its own part of the scratch memory and of the counters.
static Memory part_for_lane(const CudaRecording *recording, const OwnBlock *own, int lane) {
  size_t part = own->bytes / (size_t)(recording->program->plan->side_lanes + 1) / LANE_ALIGNMENT * LANE_ALIGNMENT;
  return (Memory){own->memory.block, own->memory.offset + (size_t)lane * part};
}

// Returns whether any address differs from the last binding.
static bool prepare_memory(CudaRecording *recording, Binding binding) {
  const KernelSet *set = recording->program->set;
  OwnBlock *counters = &recording->counters;
  int lanes = recording->program->plan->side_lanes + 1;
  launch_schedule_bind(&recording->schedule, recording->program->plan, binding);
  upload_sizes(recording, binding.sizes);
  reserve(recording, &recording->scratch,
          lanes * round_up(dim_evaluate(set->scratch_bytes, binding.sizes), LANE_ALIGNMENT));
  reserve(recording, &recording->clocks, 4 * ((int64_t)recording->count + 1));
  if (reserve(recording, counters, lanes * round_up(dim_evaluate(set->counter_bytes, binding.sizes), LANE_ALIGNMENT)))
    CUDA_CALL(recording->device, cuMemsetD8Async, cuda_address(counters->memory), 0, counters->bytes,
              recording->queue->stream);
  LaunchMemory own[MAX_LANES] = {0};
  for (int lane = 0; lane < lanes; lane++)
    own[lane] =
        (LaunchMemory){recording->status->memory, part_for_lane(recording, &recording->scratch, lane),
                       part_for_lane(recording, counters, lane), recording->clocks.memory, recording->sizes.memory};
  size_t bytes = (size_t)recording->program->plan->buffers.count * sizeof(Memory);
  if (!memcmp(own, recording->own, sizeof own) && !memcmp(recording->buffers, binding.buffers, bytes)) return false;
  memcpy(recording->own, own, sizeof own);
  memcpy(recording->buffers, binding.buffers, bytes);
  return true;
}

static const Step *step_of(const CudaRecording *recording, int launch) {
  return recording->program->plan->steps.items[recording->launches[launch].launch->step];
}

static bool bind_launch(CudaRecording *recording, int launch, Binding binding) {
  return launch_bind(&recording->launches[launch], binding, &recording->own[step_of(recording, launch)->lane]);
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

// Such a kernel is launched cooperatively: it starts only when all its groups can run at once.
static bool has_teams(const CudaRecording *recording, int launch) {
  return recording->launches[launch].kernel->team_size;
}

static bool may_start_early(const CudaRecording *recording, int launch) {
  return kernel_of(recording, launch)->waits && recording->device->driver.cuGraphAddDependencies &&
         !has_teams(recording, launch);
}

// The kernel starts when the `finished` nodes have ended, and when `overlapped`, which may be NULL, lets it.
static CudaNode add_kernel(CudaRecording *recording, CudaGraph graph, int index, const CudaNode *finished, size_t count,
                           const CudaNode *overlapped) {
  const CudaDevice *device = recording->device;
  CudaKernelCall call = prepare_call(recording, index);
  CudaNode node = NULL;
  check_launch(recording, index,
               CUDA_TRY(device, cuGraphAddKernelNode, &node, graph, count ? finished : NULL, count, &call));
  if (has_teams(recording, index))
    CUDA_CALL(device, cuGraphKernelNodeSetAttribute, node, CUDA_NODE_IS_COOPERATIVE, &(CudaNodeAttribute){1});
  CudaEdge edge = {.from_port = CUDA_PORT_PROGRAMMATIC, .type = CUDA_EDGE_PROGRAMMATIC};
  if (overlapped) CUDA_CALL(device, cuGraphAddDependencies, graph, overlapped, &node, &edge, 1);
  return node;
}

// A node follows the launch before it, or those that its step names if there are lanes. It may start early only
// behind one of its own lane. `first` starts its block, which follows `after` unless that is NULL.
static void add_node(CudaRecording *recording, CudaGraph graph, int index, int first, CudaNode after) {
  const Step *step = step_of(recording, index);
  bool starts_early = may_start_early(recording, index);
  CudaNode finished[MAX_LANES], *overlapped = NULL;
  size_t finished_count = 0;
  if (index == first && after) finished[finished_count++] = after;
  for (int lane = 0; lane < (recording->has_lanes ? MAX_LANES : 1); lane++) {
    int earlier = index - 1;
    if (recording->has_lanes) earlier = step->waits[lane] < 0 ? -1 : recording->step_launches[step->waits[lane]];
    if (earlier < first) continue;
    if (starts_early && (!recording->has_lanes || lane == step->lane))
      overlapped = &recording->nodes[earlier];
    else
      finished[finished_count++] = recording->nodes[earlier];
  }
  recording->nodes[index] = add_kernel(recording, graph, index, finished, finished_count, overlapped);
}

static CudaNode add_block(void *context, CudaGraph graph, CudaNode after, int index) {
  CudaRecording *recording = context;
  BasicBlock block = recording->schedule.blocks.items[index];
  for (int i = block.first; i < block.end; i++) add_node(recording, graph, i, block.first, after);
  return recording->nodes[block.end - 1];
}

static void instantiate(const CudaRecording *recording, CudaGraph graph, CudaExecutable *executable) {
  CUDA_CALL(recording->device, cuGraphInstantiateWithFlags, executable, graph, 0);
  CUDA_CALL(recording->device, cuGraphUpload, *executable, recording->queue->stream);
}

// Only a loop of one block with a constant trip count is unrolled, since a new length would have to patch every copy.
static void record_unrolled(CudaRecording *recording, int index) {
  const BasicBlock *block = &recording->schedule.blocks.items[index];
  const LoopRegion *region = block->region;
  if (!region || region->is_conditional || !dim_is_const(region->trips)) return;
  if ((index && region_contains(region, block[-1].region)) ||
      (index + 1 < recording->schedule.blocks.count && region_contains(region, block[1].region)))
    return;
  int length = block->end - block->first, trips = (int)MIN(MOST_UNROLLED_NODES / length, region->trips.constant);
  if (trips < 2) return;
  UnrolledGraph *unrolled = recording->graphs[index].unrolled = NEW(recording->arena, UnrolledGraph, 1);
  *unrolled = (UnrolledGraph){.nodes = NEW(recording->arena, CudaNode, trips * length), .trips = trips};
  CUDA_CALL(recording->device, cuGraphCreate, &unrolled->graph, 0);
  for (int i = 0; i < trips * length; i++) {
    int launch = block->first + i % length;
    const CudaNode *before = i ? &unrolled->nodes[i - 1] : NULL;
    bool overlaps = may_start_early(recording, launch);
    unrolled->nodes[i] =
        add_kernel(recording, unrolled->graph, launch, before, before && !overlaps, overlaps ? before : NULL);
  }
  instantiate(recording, unrolled->graph, &unrolled->executable);
}

static void record_graph(CudaRecording *recording, int block) {
  const CudaDevice *device = recording->device;
  BlockGraph *recorded = &recording->graphs[block];
  CUDA_CALL(device, cuGraphCreate, &recorded->graph, 0);
  if (recording->is_one_graph)
    cuda_conditions_record(&recording->conditions, recorded->graph);
  else
    add_block(recording, recorded->graph, NULL, block);
  instantiate(recording, recorded->graph, &recorded->executable);
  if (!recording->is_one_graph) record_unrolled(recording, block);
}

// The host must step in between the phases of weights that stream.
static void record_graphs(CudaRecording *recording) {
  const BasicBlocks *blocks = &recording->schedule.blocks;
  recording->is_one_graph = recording->program->loop_test.function;
  for (int i = 0; i < blocks->count; i++)
    recording->is_one_graph &= blocks->items[i].first_pause == blocks->items[i].end_pause;
  for (int i = 0; i < (recording->is_one_graph ? 1 : blocks->count); i++) record_graph(recording, i);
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
  recording->is_stale = NEW(recording->arena, bool, recording->count);
  recording->step_launches = NEW(recording->arena, int, recording->program->plan->steps.count);
  for (int i = 0; i < recording->count; i++) recording->step_launches[set->launches.items[i].step] = i;
  recording->buffers = NEW(recording->arena, Memory, recording->program->plan->buffers.count);
}

typedef struct CudaRecordArgs {
  CudaQueue *queue;
  const CudaProgram *program;
  Binding binding;
} CudaRecordArgs;

// Whether single launches can stand in for the graph, and so many of its nodes are at stake that they should.
static bool is_worth_skipping_graph(const CudaRecording *recording, int nodes) {
  const BasicBlocks *blocks = &recording->schedule.blocks;
  return nodes >= MAX(LEAST_DEFERRED_NODES, recording->count * 3 / 4) && blocks->count == 1 &&
         !blocks->items[0].region && !recording->program->loop_test.function;
}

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
  int following = 0;
  for (int i = 0; i < recording->count; i++) {
    bind_launch(recording, i, call->binding);
    following += recording->launches[i].follows_sizes;
  }
  recording->has_lanes = call->program->plan->side_lanes > 0;
  recording->conditions = (CudaConditions){.arena = arena,
                                           .queue = call->queue,
                                           .program = call->program,
                                           .schedule = &recording->schedule,
                                           .buffers = recording->buffers,
                                           .status = recording->status,
                                           .add_block = add_block,
                                           .context = recording};
  if (call->queue->style.launches_singly) return;
  recording->skips_graph = recording->needs_new_graph = is_worth_skipping_graph(recording, following);
  if (!recording->skips_graph) record_graphs(recording);
}

Recording *cuda_record(Queue *queue, const Program *program, Binding binding) {
  CudaRecordArgs call = {(CudaQueue *)queue, (const CudaProgram *)program, binding};
  return object_create(sizeof(CudaRecording), set_up_recording, &call);
}

void cuda_recording_destroy(Recording *recording) { arena_destroy(((CudaRecording *)recording)->arena); }

// A node's cluster size cannot be updated, and a new graph takes little longer than an update of most nodes.
static void record_again(CudaRecording *recording) {
  destroy_graphs(recording);
  memset(recording->graphs, 0, (size_t)recording->schedule.blocks.count * sizeof *recording->graphs);
  record_graphs(recording);
  memset(recording->is_stale, 0, (size_t)recording->count * sizeof *recording->is_stale);
  recording->stale_count = 0;
  recording->needs_new_graph = false;
}

static void update_nodes(CudaRecording *recording) {
  recording->skips_graph = false;
  if (recording->needs_new_graph) record_again(recording);
  for (int i = 0, block = 0; i < recording->count && recording->stale_count; i++) {
    block += i == recording->schedule.blocks.items[block].end;
    if (!recording->is_stale[i]) continue;
    CudaExecutable executable = recording->graphs[recording->is_one_graph ? 0 : block].executable;
    CudaKernelCall call = prepare_call(recording, i);
    check_launch(recording, i,
                 CUDA_TRY(recording->device, cuGraphExecKernelNodeSetParams, executable, recording->nodes[i], &call));
    const UnrolledGraph *unrolled = recording->graphs[block].unrolled;
    BasicBlock body = recording->schedule.blocks.items[block];
    for (int trip = 0; unrolled && trip < unrolled->trips; trip++)
      CUDA_CALL(recording->device, cuGraphExecKernelNodeSetParams, unrolled->executable,
                unrolled->nodes[trip * (body.end - body.first) + i - body.first], &call);
    recording->is_stale[i] = false;
    recording->stale_count--;
  }
}

void cuda_rebind(Recording *handle, Binding binding) {
  CudaRecording *recording = (CudaRecording *)handle;
  bool has_moved = prepare_memory(recording, binding);
  int changed = 0;
  bool has_switched = false;
  for (int i = 0; i < recording->count; i++) {
    const Launch *before = recording->launches[i].launch;
    if (!(has_moved || recording->launches[i].follows_sizes) || !bind_launch(recording, i, binding)) continue;
    if (recording->queue->style.launches_singly) continue;
    changed++;
    has_switched |= recording->launches[i].launch != before;
    recording->stale_count += !recording->is_stale[i];
    recording->is_stale[i] = true;
  }
  recording->needs_new_graph |= has_switched;
  recording->skips_graph = is_worth_skipping_graph(recording, has_switched ? INT_MAX : changed);
  if (!recording->skips_graph) update_nodes(recording);
  if (recording->is_one_graph) cuda_conditions_rebind(&recording->conditions, recording->graphs[0].executable);
}

static void launch_early(const CudaRecording *recording, int index, const CudaKernelCall *call) {
  CudaLaunchAttribute early = {.id = CUDA_LAUNCH_STARTS_EARLY, .value = true};
  CudaLaunchConfig config = {.shared_bytes = call->shared_bytes,
                             .stream = recording->queue->stream,
                             .attributes = &early,
                             .attribute_count = 1};
  memcpy(config.grid, call->grid, sizeof config.grid);
  memcpy(config.group, call->group, sizeof config.group);
  check_launch(recording, index,
               CUDA_TRY(recording->device, cuLaunchKernelEx, &config, call->function, call->arguments, NULL));
}

static void launch_singly(CudaRecording *recording, BasicBlock block) {
  for (int i = block.first; i < block.end; i++) {
    CudaKernelCall call = prepare_call(recording, i);
    if (recording->skips_graph && i > block.first && may_start_early(recording, i) &&
        recording->device->driver.cuLaunchKernelEx) {
      launch_early(recording, i, &call);
      continue;
    }
#define CALL                                                                                                           \
  call.function, call.grid[0], call.grid[1], call.grid[2], call.group[0], 1, 1, call.shared_bytes,                     \
      recording->queue->stream, call.arguments
    check_launch(recording, i,
                 has_teams(recording, i) ? CUDA_TRY(recording->device, cuLaunchCooperativeKernel, CALL)
                                         : CUDA_TRY(recording->device, cuLaunchKernel, CALL, NULL));
#undef CALL
  }
}

// The driver blocks a launch while its queue is full, so the host stays near enough to the GPU to heed a cancellation.
static void launch_block(void *context, int block) {
  CudaRecording *recording = context;
  UnrolledGraph *unrolled = recording->graphs[block].unrolled;
  if (unrolled) {
    int64_t trips = recording->schedule.blocks.items[block].region->trips.constant, trip = unrolled->next_trip;
    unrolled->next_trip = (trip + 1) % trips;
    if (trip < trips - trips % unrolled->trips) {
      if (trip % unrolled->trips == 0)
        CUDA_CALL(recording->device, cuGraphLaunch, unrolled->executable, recording->queue->stream);
      return;
    }
  }
  if (recording->graphs[block].executable && !recording->skips_graph)
    CUDA_CALL(recording->device, cuGraphLaunch, recording->graphs[block].executable, recording->queue->stream);
  else
    launch_singly(recording, recording->schedule.blocks.items[block]);
}

static bool condition_holds(void *context, const LoopRegion *region) {
  return cuda_condition_holds(&((CudaRecording *)context)->conditions, region);
}

void cuda_replay(Recording *handle) {
  CudaRecording *recording = (CudaRecording *)handle;
  if (!recording->skips_graph) update_nodes(recording);
  cuda_status_watch(recording->queue, recording->status);
  for (int i = 0; i < recording->schedule.blocks.count; i++) // the last replay may have been cancelled midway
    if (recording->graphs[i].unrolled) recording->graphs[i].unrolled->next_trip = 0;
  if (recording->is_one_graph)
    cuda_conditions_launch(&recording->conditions, recording->graphs[0].executable);
  else
    schedule_run_testing(&recording->schedule, launch_block, condition_holds, recording);
  if (recording->needs_new_graph && !recording->graphs[0].executable) record_again(recording);
  recording->skips_graph = false;
}

static void read_clocks(const CudaRecording *recording) {
  Queue *queue = (Queue *)recording->queue;
  cuda_download(queue, recording->host_clocks, (Memory){recording->clocks.memory.block, sizeof(uint32_t)},
                (size_t)recording->count * sizeof(uint32_t));
  cuda_wait(queue);
  // A kernel of a branch that was not taken has left no clock, or an old one. It counts as taking no time.
  uint32_t *clocks = recording->host_clocks;
  for (int i = 1; plan_has_conditions(recording->program->plan) && i < recording->count; i++)
    if (clocks[i] - clocks[i - 1] > clocks[recording->count - 1] - clocks[i - 1]) clocks[i] = clocks[i - 1];
}

double cuda_kernel_span(Recording *handle) {
  const CudaRecording *recording = (CudaRecording *)handle;
  read_clocks(recording);
  int32_t earliest = 0, latest = 0;
  for (int i = 1; i < recording->count; i++) {
    int32_t start = (int32_t)(recording->host_clocks[i] - recording->host_clocks[0]);
    earliest = MIN(earliest, start);
    latest = MAX(latest, start);
  }
  return ((double)latest - earliest) / 1000;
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

// Kernels that overlap have no times of their own, so a profile replays the same launches as a chain.
static CudaRecording *as_chain(Arena *scratch, CudaRecording *recording) {
  if (!recording->has_lanes || recording->queue->style.launches_singly) return recording;
  CudaRecording *chain = arena_copy(scratch, recording, sizeof *recording);
  chain->has_lanes = false;
  chain->arena = scratch;
  chain->nodes = NEW(scratch, CudaNode, chain->count);
  chain->graphs = NEW(scratch, BlockGraph, chain->schedule.blocks.count);
  arena_defer(scratch, destroy_graphs, chain);
  record_graphs(chain);
  return chain;
}

// A kernel's time runs from when its inputs were ready to when its outputs were. The last gets what is left of the
// replay.
static void profile(Arena *scratch, void *context) {
  CudaProfiler *profiler = context;
  update_nodes(profiler->recording);
  CudaRecording *recording = profiler->recording = as_chain(scratch, profiler->recording);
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
