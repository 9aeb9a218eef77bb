// An in-order queue on a WGPUQueue: submissions, uploads, downloads through a readback buffer, and waiting.
#include "device/webgpu/device.h"

enum {
  WORD = 4,
  LEAST_READBACK_BYTES = 1 << 16,
  MOST_READBACK_BYTES = 64 << 20,
  MOST_STAGED_BYTES = 128 << 20, // an implementation keeps a copy of each upload until the queue has taken it
  SPIN_NANOSECONDS = 20000000,   // a sleeping thread wakes tens of microseconds late
};

static void forget_downloads(WebgpuQueue *queue) {
  for (int i = queue->downloads_submitted; i < queue->downloads.count; i++)
    if (queue->downloads.items[i].block) webgpu_block_drop(queue->gpu, queue->downloads.items[i].block);
  queue->downloads.count = queue->downloads_submitted = 0;
  queue->readback_used = 0;
}

static void tear_down_queue(void *context) {
  WebgpuQueue *queue = context;
  forget_downloads(queue);
  webgpu_copy_kernel_destroy(queue);
  webgpu_buffer_destroy(queue->gpu, &queue->readback);
}

static void set_up_queue(Arena *arena, void *object, void *context) {
  WebgpuQueue *queue = object;
  queue->device = context;
  queue->gpu = queue->device->gpu;
  queue->arena = arena;
  arena_defer(arena, tear_down_queue, queue);
}

Queue *webgpu_queue_create(Device *device, void *user_stream) {
  if (user_stream) fail(ERROR_ARGUMENT, "option stream is for CUDA; a WebGPU device has one queue");
  return object_create(sizeof(WebgpuQueue), set_up_queue, device);
}

void webgpu_queue_destroy(Queue *queue) { arena_destroy(((WebgpuQueue *)queue)->arena); }

void webgpu_queue_set_style(Queue *queue, QueueStyle style) { ((WebgpuQueue *)queue)->wait = style.wait; }

typedef struct Encoding {
  WebgpuGpu *gpu;
  WebgpuEncode encode;
  void *context;
  Handle encoder, commands;
} Encoding;

static void encode_unscoped(void *context) {
  Encoding *encoding = context;
  const WebgpuGpu *gpu = encoding->gpu;
  encoding->encoder = gpu->driver->wgpuDeviceCreateCommandEncoder(gpu->connection.device, NULL);
  encoding->encode(encoding->context, encoding->encoder);
  encoding->commands = gpu->driver->wgpuCommandEncoderFinish(encoding->encoder, NULL);
}

static void encode_scoped(void *context) {
  webgpu_in_error_scope(((Encoding *)context)->gpu, encode_unscoped, context);
}

// wgpu-native aborts when it is given an invalid command buffer.
Handle webgpu_encode(WebgpuGpu *gpu, WebgpuEncode encode, void *context) {
  Encoding encoding = {gpu, encode, context, NULL, NULL};
  Error error;
  bool succeeded = try_call(encode_scoped, &encoding, &error);
  WEBGPU_RELEASE(gpu, CommandEncoder, encoding.encoder);
  if (succeeded) return encoding.commands;
  WEBGPU_RELEASE(gpu, CommandBuffer, encoding.commands);
  rethrow(&error);
}

void webgpu_encode_pass(const WebgpuGpu *gpu, Handle encoder, const WebgpuPipeline *pipeline, Handle group,
                        uint32_t groups) {
  const WebgpuDriver *driver = gpu->driver;
  Handle pass = driver->wgpuCommandEncoderBeginComputePass(encoder, &(WebgpuComputePassDescriptor){0});
  driver->wgpuComputePassEncoderSetPipeline(pass, pipeline->handle);
  driver->wgpuComputePassEncoderSetBindGroup(pass, 0, group, 0, NULL);
  driver->wgpuComputePassEncoderDispatchWorkgroups(pass, groups, 1, 1);
  driver->wgpuComputePassEncoderEnd(pass);
  driver->wgpuComputePassEncoderRelease(pass);
}

typedef struct Submission {
  WebgpuQueue *queue;
  Handle commands;
} Submission;

static void submit_unscoped(void *context) {
  WebgpuQueue *queue = ((const Submission *)context)->queue;
  Handle commands = ((const Submission *)context)->commands;
  queue->gpu->driver->wgpuQueueSubmit(queue->gpu->connection.queue, commands ? 1 : 0, &commands);
  WEBGPU_RELEASE(queue->gpu, CommandBuffer, commands);
  queue->is_busy = true;
  queue->has_writes = false;
}

// A browser finds only now that a buffer is destroyed or mapped.
void webgpu_submit(WebgpuQueue *queue, Handle commands) {
  if (webgpu_is_lost(queue->gpu)) {
    WEBGPU_RELEASE(queue->gpu, CommandBuffer, commands);
    webgpu_fail_for_loss(queue->gpu, "");
  }
  webgpu_in_error_scope(queue->gpu, submit_unscoped, &(Submission){queue, commands});
}

static uint64_t covering_bytes(WebgpuSpan span) { return webgpu_covering_words(span).bytes; }

static void encode_downloads(void *context, Handle encoder) {
  const WebgpuQueue *queue = context;
  for (int i = queue->downloads_submitted; i < queue->downloads.count; i++) {
    const WebgpuDownload *download = &queue->downloads.items[i];
    queue->gpu->driver->wgpuCommandEncoderCopyBufferToBuffer(
        encoder, download->from.buffer, download->from.offset / WORD * WORD, queue->readback.handle, download->at,
        covering_bytes(download->from));
  }
}

void webgpu_flush_downloads(WebgpuQueue *queue) {
  if (queue->downloads_submitted == queue->downloads.count) return;
  // Until something has been copied into it, the buffer may still be replaced.
  if (!queue->downloads_submitted)
    webgpu_buffer_reserve(queue->gpu, &queue->readback,
                          MAX(MAX(queue->readback_used, queue->readback_wanted), LEAST_READBACK_BYTES),
                          WEBGPU_MAP_READ | WEBGPU_COPY_TO);
  webgpu_submit(queue, webgpu_encode(queue->gpu, encode_downloads, queue));
  for (; queue->downloads_submitted < queue->downloads.count; queue->downloads_submitted++) {
    WebgpuBlock *block = queue->downloads.items[queue->downloads_submitted].block;
    if (block) webgpu_block_drop(queue->gpu, block);
  }
}

void webgpu_read(WebgpuQueue *queue, void *to, WebgpuBlock *block, WebgpuSpan from) {
  uint64_t most = (uint64_t)MIN(queue->gpu->connection.capabilities.buffer_bytes, MOST_READBACK_BYTES);
  while (from.bytes) {
    uint64_t room = queue->downloads_submitted ? MIN(queue->readback.bytes, most) : most;
    if (queue->readback_used >= room) {
      queue->readback_wanted = MIN(2 * room, most); // so that the next run waits only once
      webgpu_finish(queue);
      continue;
    }
    WebgpuDownload download = {to, block, from, queue->readback_used};
    download.from.bytes = MIN(from.bytes, room - queue->readback_used - from.offset % WORD);
    LIST_PUSH(queue->arena, &queue->downloads, download);
    if (block) webgpu_block_hold(queue->gpu, block);
    queue->readback_used += covering_bytes(download.from);
    to = (char *)to + download.from.bytes;
    from.offset += download.from.bytes;
    from.bytes -= download.from.bytes;
  }
}

void webgpu_download(Queue *handle, void *to, Memory from, size_t bytes) {
  WebgpuQueue *queue = (WebgpuQueue *)handle;
  if (!bytes) return;
  WebgpuPlace place = webgpu_locate(queue->gpu, from);
  for (size_t done = 0; done < bytes;) {
    WebgpuSpan span = webgpu_span(place, done, bytes - done);
    webgpu_read(queue, (char *)to + done, place.block, span);
    done += (size_t)span.bytes;
  }
}

typedef struct Writing {
  const WebgpuGpu *gpu;
  Handle buffer;
  uint64_t offset;
  const char *from;
  size_t bytes;
} Writing;

static void write_unscoped(void *context) {
  const Writing *w = context;
  Handle queue = w->gpu->connection.queue;
  size_t whole = w->bytes / WORD * WORD;
  if (whole) w->gpu->driver->wgpuQueueWriteBuffer(queue, w->buffer, w->offset, w->from, whole);
  if (whole == w->bytes) return;
  char last[WORD] = {0};
  memcpy(last, w->from + whole, w->bytes - whole);
  w->gpu->driver->wgpuQueueWriteBuffer(queue, w->buffer, w->offset + whole, last, WORD);
}

void webgpu_write(WebgpuQueue *queue, Handle buffer, uint64_t offset, const void *from, size_t bytes) {
  webgpu_flush_downloads(queue);
  queue->is_busy = queue->has_writes = true;
  webgpu_in_error_scope(queue->gpu, write_unscoped, &(Writing){queue->gpu, buffer, offset, from, bytes});
}

// Whether the rest of the last word belongs to no tensor.
static bool ends_block(WebgpuPlace place, uint64_t bytes) { return place.offset + bytes == place.block->bytes; }

void webgpu_upload(Queue *handle, Memory to, const void *from, size_t bytes) {
  WebgpuQueue *queue = (WebgpuQueue *)handle;
  if (!bytes) return;
  WebgpuPlace place = webgpu_locate(queue->gpu, to);
  for (size_t done = 0; done < bytes;) {
    if (queue->uploaded >= MOST_STAGED_BYTES) webgpu_finish(queue);
    WebgpuSpan span = webgpu_span(place, done, MIN(bytes - done, MOST_STAGED_BYTES));
    if (span.bytes > WORD && !ends_block(place, done + span.bytes)) span.bytes -= (span.offset + span.bytes) % WORD;
    if (span.offset % WORD || (span.bytes % WORD && !ends_block(place, done + span.bytes)))
      span.bytes = webgpu_copy_kernel_upload(queue, span, (const char *)from + done);
    else
      webgpu_write(queue, span.buffer, span.offset, (const char *)from + done, (size_t)span.bytes);
    done += (size_t)span.bytes;
    queue->uploaded += span.bytes;
  }
}

typedef struct BufferCopy {
  const WebgpuGpu *gpu;
  WebgpuSpan to, from;
} BufferCopy;

static void encode_copy(void *context, Handle encoder) {
  const BufferCopy *copy = context;
  copy->gpu->driver->wgpuCommandEncoderCopyBufferToBuffer(encoder, copy->from.buffer, copy->from.offset,
                                                          copy->to.buffer, copy->to.offset, covering_bytes(copy->to));
}

void webgpu_copy(Queue *handle, Memory to, Memory from, size_t bytes) {
  WebgpuQueue *queue = (WebgpuQueue *)handle;
  if (!bytes || (char *)to.block + to.offset == (char *)from.block + from.offset) return;
  WebgpuPlace result = webgpu_locate(queue->gpu, to), source = webgpu_locate(queue->gpu, from);
  webgpu_flush_downloads(queue);
  for (size_t done = 0; done < bytes;) {
    BufferCopy copy = {queue->gpu, .from = webgpu_span(source, done, bytes - done)};
    copy.to = webgpu_span(result, done, copy.from.bytes);
    bool is_whole = copy.to.bytes % WORD == 0 || ends_block(result, done + copy.to.bytes);
    if (copy.to.serial == copy.from.serial || (copy.to.offset | copy.from.offset) % WORD || !is_whole)
      copy.to.bytes = webgpu_copy_kernel_copy(queue, copy.to, copy.from);
    else
      webgpu_submit(queue, webgpu_encode(queue->gpu, encode_copy, &copy));
    done += (size_t)copy.to.bytes;
  }
}

static void note_end(WebgpuQueue *queue, bool succeeded, WebgpuStringView message) {
  if (!succeeded && !atomic_exchange(&queue->has_failed, true))
    webgpu_copy_text(queue->reason, sizeof queue->reason, message);
  queue->pending--;
}

static void note_mapping(uint32_t status, WebgpuStringView message, void *queue, void *unused) {
  (void)unused;
  ((WebgpuQueue *)queue)->is_mapped = status == WEBGPU_MAPPED;
  note_end(queue, status == WEBGPU_MAPPED, message);
}

static void note_work_done(uint32_t status, void *queue, void *unused) {
  (void)unused;
  note_end(queue, status == WEBGPU_WORK_DONE, (WebgpuStringView){0});
}

static void map_readback(void *context) {
  WebgpuQueue *queue = context;
  queue->pending++;
  queue->gpu->driver->wgpuBufferMapAsync(
      queue->readback.handle, WEBGPU_MODE_READ, 0, (size_t)queue->readback_used,
      (WebgpuBufferMapCallbackInfo){NULL, WEBGPU_SPONTANEOUS, note_mapping, queue, NULL});
}

static void ask_for_end(void *context) {
  WebgpuQueue *queue = context;
  WebgpuGpu *gpu = queue->gpu;
  // mapAsync waits only for the work up to the last copy into its buffer.
  bool ends_with_download = queue->downloads_submitted < queue->downloads.count;
  webgpu_flush_downloads(queue);
  if (queue->has_writes) webgpu_submit(queue, NULL);
  if (queue->downloads.count) webgpu_in_error_scope(gpu, map_readback, queue);
  if (queue->is_busy && !ends_with_download) {
    queue->pending++;
    gpu->driver->wgpuQueueOnSubmittedWorkDone(
        gpu->connection.queue,
        (WebgpuQueueWorkDoneCallbackInfo){NULL, WEBGPU_SPONTANEOUS, note_work_done, queue, NULL});
  }
  for (int i = 0; i < queue->replayed.count; i++) webgpu_recording_encode_ahead(queue->replayed.items[i]);
}

static void deliver_downloads(void *context) {
  WebgpuQueue *queue = context;
  WebgpuGpu *gpu = queue->gpu;
  webgpu_await_error_scopes(gpu);
  if (queue->has_failed) webgpu_fail_for_loss(gpu, queue->reason);
  if (!queue->downloads.count) return;
  // A loss destroys the buffer although its mapping has succeeded, and wgpu-native would then abort.
  if (webgpu_is_lost(gpu)) webgpu_fail_for_loss(gpu, "");
  const char *mapped =
      gpu->driver->wgpuBufferGetConstMappedRange(queue->readback.handle, 0, (size_t)queue->readback_used);
  if (!mapped) fail(ERROR_MEMORY, "out of memory for the results of a run");
  for (const WebgpuDownload *d = queue->downloads.items; d < queue->downloads.items + queue->downloads.count; d++)
    memcpy(d->to, mapped + d->at + d->from.offset % WORD, (size_t)d->from.bytes);
}

// Whatever happens, no download outlives this: its destination may then be freed.
void webgpu_finish(WebgpuQueue *queue) {
  const WebgpuGpu *gpu = queue->gpu;
  Error error;
  bool succeeded = try_call(ask_for_end, queue, &error), sleeps = queue->wait == WAIT_SLEEP || gpu->target.is_software;
  int64_t spin_until = queue->wait == WAIT_SPIN ? INT64_MAX : sleeps ? 0 : os_now_ns() + SPIN_NANOSECONDS;
  if (queue->pending) webgpu_block(&gpu->connection, &queue->pending, spin_until);
  succeeded = succeeded && try_call(deliver_downloads, queue, &error);
  if (queue->is_mapped) gpu->driver->wgpuBufferUnmap(queue->readback.handle);
  forget_downloads(queue);
  queue->has_failed = queue->is_mapped = queue->is_busy = false;
  queue->uploaded = 0;
  if (!succeeded) rethrow(&error);
}

static void fetch_and_finish(void *context) {
  WebgpuQueue *queue = context;
  for (int i = 0; i < queue->replayed.count; i++) webgpu_recording_fetch_status(queue->replayed.items[i]);
  webgpu_finish(queue);
}

// Returns the step that reported an index out of range, from the earliest recording that has one.
const Step *webgpu_wait(Queue *handle) {
  WebgpuQueue *queue = (WebgpuQueue *)handle;
  Error error;
  if (!try_call(fetch_and_finish, queue, &error)) {
    forget_downloads(queue);
    while (queue->replayed.count) webgpu_recording_forget_status(queue->replayed.items[--queue->replayed.count]);
    rethrow(&error);
  }
  const Step *faulty = NULL;
  while (queue->replayed.count) {
    const Step *step = webgpu_recording_take_status(queue->replayed.items[--queue->replayed.count]);
    if (step) faulty = step;
  }
  return faulty;
}
