// A CUDA stream, with its pinned staging memory and its status words.
#include <string.h>

#include "device/cuda/device.h"

enum {
  STAGE_BYTES = 4 << 20,
  UPLOAD_CHUNK_BYTES = 256 << 10, // DMA transfers one chunk while the host stages the next
  LEAST_DIRECT_BYTES = 256 << 10, // less is staged sooner than a direct upload can be waited for
  SHARED_COPY_BYTES = 1 << 20,    // one thread copies several times more slowly than DMA
  SHARED_CHUNK_BYTES = 2 << 20,
  USUAL_COPIERS = 4,
  MAX_COPIERS = 8, // of twice as many processors
  PIECE_ALIGNMENT = 256,
  STATUS_BYTES = 16,
  STATUSES_A_PAGE = 256,
};

static void tear_down_queue(void *context) {
  CudaQueue *queue = context;
  const CudaDevice *device = queue->device;
  CUDA_RELEASE(device, cuStreamSynchronize, queue->stream);
  for (int i = 0; i < COUNT_OF(queue->stages); i++) {
    CUDA_RELEASE(device, cuMemFreeHost, queue->stages[i].memory);
    CUDA_RELEASE(device, cuEventDestroy, queue->stages[i].is_done);
  }
  for (int i = 0; i < queue->status_pages.count; i++) CUDA_RELEASE(device, cuMemFreeHost, queue->status_pages.items[i]);
  CUDA_RELEASE(device, cuEventDestroy, queue->wake_event);
  CUDA_RELEASE(device, cuEventDestroy, queue->lead_event);
  if (queue->owns_stream) CUDA_RELEASE(device, cuStreamDestroy, queue->stream);
}

static void set_up_queue(Arena *arena, void *object, void *context) {
  CudaQueue *queue = object;
  *queue = *(const CudaQueue *)context;
  queue->arena = arena;
  arena_defer(arena, tear_down_queue, queue);
  if (queue->owns_stream) CUDA_CALL(queue->device, cuStreamCreate, &queue->stream, CUDA_STREAM_NON_BLOCKING);
}

Queue *cuda_queue_create(Device *device, void *user_stream) {
  CudaQueue queue = {.device = (CudaDevice *)device, .stream = user_stream, .owns_stream = !user_stream};
  return object_create(sizeof queue, set_up_queue, &queue);
}

void cuda_queue_destroy(Queue *queue) { arena_destroy(((CudaQueue *)queue)->arena); }

void cuda_queue_set_style(Queue *handle, QueueStyle style) {
  CudaQueue *queue = (CudaQueue *)handle;
  if (style.wait == WAIT_SLEEP)
    CUDA_CALL(queue->device, cuEventCreate, &queue->wake_event, CUDA_EVENT_UNTIMED | CUDA_EVENT_SLEEPS);
  queue->style = style;
}

// This may fail, so it comes before the copy is enqueued.
static void prepare_copiers(CudaQueue *queue, size_t bytes) {
  if (queue->copiers || bytes < SHARED_COPY_BYTES) return;
  int threads = queue->device->threads > 0 ? queue->device->threads : os_processor_count();
  queue->copiers = pool_create(queue->arena, MIN(threads, MIN(MAX(threads / 2, USUAL_COPIERS), MAX_COPIERS)));
}

static void copy_on_host(const CudaQueue *queue, void *to, const void *from, size_t bytes) {
  if (bytes < SHARED_COPY_BYTES)
    memcpy(to, from, bytes);
  else
    pool_copy(queue->copiers, to, from, bytes);
}

static void empty_stage(const CudaQueue *queue, CudaStaging *stage, bool deliver) {
  for (int i = 0; deliver && i < stage->downloads.count; i++) {
    const CudaDownload *download = &stage->downloads.items[i];
    copy_on_host(queue, download->to, download->staged, download->bytes);
  }
  stage->downloads.count = 0;
  stage->used = 0;
}

static void switch_stage(CudaQueue *queue) {
  CudaStaging *full = &queue->stages[queue->stage], *next = &queue->stages[!queue->stage];
  if (!full->is_done) CUDA_CALL(queue->device, cuEventCreate, &full->is_done, CUDA_EVENT_UNTIMED);
  CUDA_CALL(queue->device, cuEventRecord, full->is_done, queue->stream);
  if (next->used) CUDA_CALL(queue->device, cuEventSynchronize, next->is_done);
  empty_stage(queue, next, true);
  queue->stage = !queue->stage;
}

void cuda_wait_for_previous(Queue *handle) { switch_stage((CudaQueue *)handle); }

// Returns space in the current staging buffer, and lowers *bytes to the size of that space.
static char *take_piece(CudaQueue *queue, size_t *bytes) {
  if (queue->stages[queue->stage].used == STAGE_BYTES) switch_stage(queue);
  CudaStaging *stage = &queue->stages[queue->stage];
  if (!stage->memory) {
    void *memory = NULL;
    CUDA_CALL(queue->device, cuMemHostAlloc, &memory, STAGE_BYTES, 0);
    stage->memory = memory;
  }
  char *piece = stage->memory + stage->used;
  *bytes = MIN(*bytes, STAGE_BYTES - stage->used);
  stage->used += (size_t)round_up((int64_t)*bytes, PIECE_ALIGNMENT);
  return piece;
}

// Whether DMA can reach the host memory itself, whoever has page-locked it.
static bool is_direct(const CudaQueue *queue, const void *host, size_t bytes) {
  if (bytes < LEAST_DIRECT_BYTES) return false;
  const char *ends[] = {host, (const char *)host + bytes - 1};
  for (int i = 0; i < COUNT_OF(ends); i++) {
    CudaEnum attribute = CUDA_POINTER_MEMORY_TYPE, type = 0;
    if (CUDA_TRY(queue->device, cuPointerGetAttributes, 1, &attribute, (void *[]){&type}, (uintptr_t)ends[i]) ||
        type != CUDA_MEMORY_PINNED)
      return false;
  }
  return true;
}

static void synchronize(void *context);

void cuda_upload(Queue *handle, Memory to, const void *from, size_t bytes) {
  CudaQueue *queue = (CudaQueue *)handle;
  // The source is the caller's again on return. Waiting for that on a caller's stream would also wait for their work.
  if (queue->owns_stream && is_direct(queue, from, bytes)) {
    CUDA_CALL(queue->device, cuMemcpyHtoDAsync, cuda_address(to), from, bytes, queue->stream);
    synchronize(queue);
    return;
  }
  prepare_copiers(queue, bytes);
  for (size_t done = 0, size; done < bytes; done += size) {
    size = bytes - done < SHARED_COPY_BYTES ? MIN(bytes - done, UPLOAD_CHUNK_BYTES)
                                            : MIN(bytes - done, SHARED_CHUNK_BYTES);
    char *piece = take_piece(queue, &size);
    copy_on_host(queue, piece, (const char *)from + done, size);
    CUDA_CALL(queue->device, cuMemcpyHtoDAsync, cuda_address(to) + done, piece, size, queue->stream);
  }
}

void cuda_download(Queue *handle, void *to, Memory from, size_t bytes) {
  CudaQueue *queue = (CudaQueue *)handle;
  if (is_direct(queue, to, bytes)) {
    CUDA_CALL(queue->device, cuMemcpyDtoHAsync, to, cuda_address(from), bytes, queue->stream);
    return;
  }
  prepare_copiers(queue, bytes);
  for (size_t done = 0, size; done < bytes; done += size) {
    size = bytes - done;
    char *piece = take_piece(queue, &size);
    CUDA_CALL(queue->device, cuMemcpyDtoHAsync, piece, cuda_address(from) + done, size, queue->stream);
    LIST_PUSH(queue->arena, &queue->stages[queue->stage].downloads, (CudaDownload){(char *)to + done, piece, size});
  }
}

void cuda_copy(Queue *handle, Memory to, Memory from, size_t bytes) {
  const CudaQueue *queue = (CudaQueue *)handle;
  if (bytes && cuda_address(to) != cuda_address(from))
    CUDA_CALL(queue->device, cuMemcpyDtoDAsync, cuda_address(to), cuda_address(from), bytes, queue->stream);
}

// Returns the step that reported an index out of range, from the earliest recording that has one.
static const Step *collect_statuses(CudaQueue *queue) {
  const Step *faulty = NULL;
  for (CudaStatus *status = queue->pending; status; status = status->next) {
    const CudaProgram *program = status->program;
    uint32_t number = *status->word;
    status->is_pending = false;
    if (!number) continue;
    *status->word = 0;
    if (number <= (uint32_t)program->set->launches.count)
      faulty = program->plan->steps.items[program->infos[number - 1].step];
  }
  queue->pending = NULL;
  return faulty;
}

// Returns whether the work has ended by the deadline.
static bool spin(const CudaQueue *queue, int64_t deadline_ns) {
  const CudaDevice *device = queue->device;
  CudaResult result = CUDA_NOT_READY;
  cuda_enter(device);
  while (result == CUDA_NOT_READY && os_now_ns() < deadline_ns) result = device->driver.cuStreamQuery(queue->stream);
  bool has_ended = result != CUDA_NOT_READY;
  cuda_check(&device->driver, cuda_leave(device, has_ended ? result : 0), "cuStreamQuery", NULL);
  return has_ended;
}

// The primary context's own flags for waiting belong to the whole process, so they are left alone.
static void synchronize(void *context) {
  enum { SPIN_NANOSECONDS = 20000000 };
  const CudaQueue *queue = context;
  switch (queue->style.wait) {
  case WAIT_AUTO:
    // On an integrated card the driver's own wait may sleep, and then wakes late.
    if (queue->device->is_integrated && spin(queue, os_now_ns() + SPIN_NANOSECONDS)) break;
    CUDA_CALL(queue->device, cuStreamSynchronize, queue->stream);
    break;
  case WAIT_SPIN: spin(queue, INT64_MAX); break;
  case WAIT_SLEEP:
    CUDA_CALL(queue->device, cuEventRecord, queue->wake_event, queue->stream);
    CUDA_CALL(queue->device, cuEventSynchronize, queue->wake_event);
  }
}

// Whatever happens, no download outlives the wait: its destination may then be freed.
const Step *cuda_wait(Queue *handle) {
  CudaQueue *queue = (CudaQueue *)handle;
  Error error;
  bool succeeded = try_call(synchronize, queue, &error);
  empty_stage(queue, &queue->stages[!queue->stage], succeeded);
  empty_stage(queue, &queue->stages[queue->stage], succeeded);
  if (!succeeded) rethrow(&error);
  return collect_statuses(queue);
}

static void add_status_page(CudaQueue *queue) {
  CudaStatus *statuses = NEW(queue->arena, CudaStatus, STATUSES_A_PAGE);
  LIST_PUSH(queue->arena, &queue->status_pages, NULL);
  void **page = &queue->status_pages.items[queue->status_pages.count - 1];
  CudaAddress address = 0;
  CUDA_CALL(queue->device, cuMemHostAlloc, page, (size_t)STATUSES_A_PAGE * STATUS_BYTES, CUDA_HOST_MAPPED);
  CUDA_CALL(queue->device, cuMemHostGetDevicePointer, &address, *page, 0);
  for (size_t i = STATUSES_A_PAGE; i--;) {
    statuses[i] = (CudaStatus){.word = (uint32_t *)((char *)*page + i * STATUS_BYTES),
                               .memory = {cuda_pointer(address), i * STATUS_BYTES},
                               .next = queue->free_statuses};
    queue->free_statuses = &statuses[i];
  }
}

CudaStatus *cuda_status_acquire(CudaQueue *queue, const CudaProgram *program) {
  if (!queue->free_statuses) add_status_page(queue);
  CudaStatus *status = queue->free_statuses;
  queue->free_statuses = status->next;
  status->program = program;
  *status->word = 0;
  return status;
}

void cuda_status_watch(CudaQueue *queue, CudaStatus *status) {
  if (status->is_pending) return;
  status->is_pending = true;
  status->next = queue->pending;
  queue->pending = status;
}

void cuda_status_release(CudaQueue *queue, CudaStatus *status) {
  if (status->is_pending) {
    CUDA_RELEASE(queue->device, cuStreamSynchronize, queue->stream);
    CudaStatus **link = &queue->pending;
    while (*link != status) link = &(*link)->next;
    *link = status->next;
    status->is_pending = false;
  }
  status->next = queue->free_statuses;
  queue->free_statuses = status;
}
