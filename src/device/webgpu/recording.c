// Binds a program to sizes and memory, replays it, and reads its status word.
#include "device/webgpu/recording.h"

static void release_commands(WebgpuRecording *r) {
  WEBGPU_RELEASE(r->gpu, CommandBuffer, r->ahead);
  for (int i = 0; i < r->dispatches.count; i++) WEBGPU_RELEASE(r->gpu, BindGroup, r->dispatches.items[i].group);
}

static void tear_down_recording(void *context) {
  WebgpuRecording *r = context;
  WebgpuQueue *queue = r->queue;
  int kept = 0;
  for (int i = 0; i < queue->replayed.count; i++)
    if (queue->replayed.items[i] != r) queue->replayed.items[kept++] = queue->replayed.items[i];
  queue->replayed.count = kept;
  release_commands(r);
  webgpu_buffer_destroy(r->gpu, &r->arguments);
  webgpu_buffer_destroy(r->gpu, &r->spilled);
  void *blocks[] = {r->status.memory.block, r->scratch.memory.block, r->size_block.memory.block};
  for (int i = 0; i < COUNT_OF(blocks); i++) webgpu_release(&queue->device->base, blocks[i]);
}

// Returns whether any tensor is in another block than before, be it at the same address.
static bool locate_buffers(WebgpuRecording *r) {
  const Plan *plan = r->program->plan;
  bool has_moved = false;
  r->releases = r->gpu->releases;
  for (int i = 0; i < plan->buffers.count; i++) {
    bool is_empty = dim_evaluate(plan->buffers.items[i]->count, r->schedule.sizes) <= 0;
    r->places[i] = is_empty ? (WebgpuPlace){0} : webgpu_locate(r->gpu, r->buffers[i]);
    uint64_t serial = is_empty ? 0 : r->places[i].block->serial;
    has_moved |= serial != r->serials[i];
    r->serials[i] = serial;
  }
  return has_moved;
}

void webgpu_rebind(Recording *handle, Binding binding) {
  WebgpuRecording *r = (WebgpuRecording *)handle;
  const Plan *plan = r->program->plan;
  const KernelSet *set = r->program->set;
  Device *device = &r->queue->device->base;
  launch_schedule_bind(&r->schedule, plan, binding);
  memcpy(r->buffers, binding.buffers, (size_t)plan->buffers.count * sizeof(Memory));
  size_t size_bytes = (size_t)set->sizes.count * sizeof(int64_t);
  bool is_new = own_block_reserve(device, &r->size_block, (int64_t)size_bytes);
  if (launch_sizes_bind(set, binding.sizes, r->shared_sizes) || is_new)
    webgpu_upload((Queue *)r->queue, r->size_block.memory, r->shared_sizes, size_bytes);
  own_block_reserve(device, &r->scratch, dim_evaluate(set->scratch_bytes, binding.sizes));
  own_block_reserve(device, &r->status, r->program->reports_indices ? sizeof r->status_word : 0);
  LaunchMemory own = {.status = r->status.memory, .scratch = r->scratch.memory, .sizes = r->size_block.memory};
  for (int i = 0; i < set->launches.count; i++) launch_bind(&r->launches[i], binding, &own);
  locate_buffers(r);
  r->is_stale = true;
  webgpu_dispatches_update(r);
  r->is_stale = false;
}

typedef struct WebgpuRecordArgs {
  WebgpuQueue *queue;
  WebgpuProgram *program;
  Binding binding;
} WebgpuRecordArgs;

static void set_up_recording(Arena *arena, void *object, void *context) {
  const WebgpuRecordArgs *call = context;
  const Plan *plan = call->program->plan;
  WebgpuRecording *r = object;
  *r = (WebgpuRecording){.gpu = call->queue->gpu,
                         .queue = call->queue,
                         .program = call->program,
                         .arena = arena,
                         .faults = call->queue->gpu->faults,
                         .launches = launches_create(arena, call->program->set),
                         .schedule = launch_schedule_create(arena, plan, call->program->set, NULL),
                         .shared_sizes = NEW(arena, int64_t, call->program->set->sizes.count),
                         .buffers = NEW(arena, Memory, plan->buffers.count),
                         .places = NEW(arena, WebgpuPlace, plan->buffers.count),
                         .serials = NEW(arena, uint64_t, plan->buffers.count)};
  r->block_starts = NEW(arena, int, r->schedule.blocks.count + 1);
  arena_defer(arena, tear_down_recording, r);
  webgpu_rebind((Recording *)r, call->binding);
}

Recording *webgpu_record(Queue *queue, const Program *program, Binding binding) {
  WebgpuRecordArgs call = {(WebgpuQueue *)queue, (WebgpuProgram *)program, binding};
  return object_create(sizeof(WebgpuRecording), set_up_recording, &call);
}

void webgpu_recording_destroy(Recording *handle) { arena_destroy(((WebgpuRecording *)handle)->arena); }

// Bind groups are made too often to await their errors, so any error may have been about one of these.
static void heed_faults(WebgpuRecording *r) {
  unsigned faults = r->gpu->faults;
  if (r->faults == faults) return;
  r->faults = faults;
  release_commands(r);
  r->is_stale = true;
}

// The session knows memory by its address alone, which a new block may have taken over from a released one.
void webgpu_recording_start(WebgpuRecording *r) {
  WebgpuQueue *queue = r->queue;
  heed_faults(r);
  if (r->has_old_status) webgpu_upload((Queue *)queue, r->status.memory, &(uint32_t){0}, sizeof r->status_word);
  r->has_old_status = false;
  if (r->releases != r->gpu->releases) r->is_stale |= locate_buffers(r);
  if (r->is_stale) webgpu_dispatches_update(r);
  r->is_stale = false;
  r->is_steady = !r->has_new_commands;
  r->has_new_commands = false;
  int place = 0;
  while (place < queue->replayed.count && queue->replayed.items[place] != r) place++;
  if (place == queue->replayed.count) LIST_PUSH(queue->arena, &queue->replayed, r);
  webgpu_flush_downloads(queue);
}

static void encode_all(void *context, Handle encoder) {
  const WebgpuRecording *r = context;
  webgpu_dispatches_encode(r, encoder, 0, r->count, NULL);
}

typedef struct WebgpuBatch {
  const WebgpuRecording *recording;
  const int *block, *end; // those that are left
  int next;               // dispatch of the first of them
} WebgpuBatch;

// Takes as much from the batch as one submission may hold.
static void encode_blocks(void *context, Handle encoder) {
  WebgpuBatch *batch = context;
  const WebgpuRecording *r = batch->recording;
  for (double filled = 0; batch->block < batch->end;) {
    int first = batch->next, end = r->block_starts[*batch->block + 1];
    batch->next = webgpu_dispatches_fitting(r, first, end, &filled);
    webgpu_dispatches_encode(r, encoder, first, batch->next, NULL);
    if (batch->next < end) return;
    if (++batch->block < batch->end) batch->next = r->block_starts[*batch->block];
  }
}

// A wait is dear in a browser, so a long loop waits only once in many batches.
static void submit_blocks(void *context, const int *blocks, int count, bool is_first) {
  enum { BATCHES_PER_WAIT = 16 };
  WebgpuRecording *r = context;
  r->batches = is_first ? 1 : r->batches + 1;
  if (r->batches % BATCHES_PER_WAIT == 0) webgpu_finish(r->queue);
  Handle ahead = r->ahead;
  r->ahead = NULL;
  if (ahead) webgpu_submit(r->queue, ahead);
  for (WebgpuBatch batch = {r, blocks, blocks + count, count ? r->block_starts[*blocks] : 0};
       !ahead && batch.block < batch.end;)
    webgpu_submit(r->queue, webgpu_encode(r->gpu, encode_blocks, &batch));
}

void webgpu_replay(Recording *handle) {
  WebgpuRecording *r = (WebgpuRecording *)handle;
  webgpu_recording_start(r);
  schedule_run_in_batches(&r->schedule, submit_blocks, r);
}

// The next replay's commands are encoded now, while the GPU runs this one.
void webgpu_recording_encode_ahead(WebgpuRecording *r) {
  bool may_be_stale = r->is_stale || r->releases != r->gpu->releases;
  if (r->is_steady && !r->ahead && !may_be_stale && r->schedule.blocks.count == 1 &&
      webgpu_dispatches_fitting(r, 0, r->count, &(double){0}) == r->count)
    r->ahead = webgpu_encode(r->gpu, encode_all, r);
}

void webgpu_recording_fetch_status(WebgpuRecording *r) {
  if (r->status.bytes) webgpu_download((Queue *)r->queue, &r->status_word, r->status.memory, sizeof r->status_word);
}

void webgpu_recording_forget_status(WebgpuRecording *r) {
  r->status_word = 0;
  r->has_old_status = r->status.bytes > 0;
}

const Step *webgpu_recording_take_status(WebgpuRecording *r) {
  uint32_t number = r->status_word;
  if (!number) return NULL;
  webgpu_recording_forget_status(r);
  const WebgpuProgram *program = r->program;
  CHECK(number <= (uint32_t)program->set->launches.count);
  return program->plan->steps.items[program->infos[number - 1].step];
}
