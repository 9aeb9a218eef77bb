// WebGPU copies only whole words, and only between two buffers. Other copies pass through two scratch buffers:
// the words around both ends go there, a kernel moves the bytes, and the result's words go back.
#include "device/webgpu/device.h"
#include "kir/builder.h"

enum { WORD = 4, THREADS = 128, MOST_ROOM = 1 << 20 };

// Its params are the first byte of the result, that of the source, and the count.
static void create_kernel(Arena *scratch, void *context) {
  static const WgslRange RANGES[] = {{0, 0, .is_writable = true}, {.buffer = 1, .binding = 1}};
  WebgpuQueue *queue = context;
  WebgpuCopyKernel *copy_kernel = &queue->copy_kernel;
  WEBGPU_RELEASE(queue->gpu, BindGroup, copy_kernel->group);
  KirBuilder *k = kir_begin(scratch, &queue->gpu->target, "copy", THREADS);
  for (int i = 0; i < 2; i++) LIST_PUSH(scratch, &kir_kernel(k)->buffers, (KirBuffer){.is_written = !i});
  Val to = k_param(k, KIR_I32);
  Val from = k_param(k, KIR_I32);
  Val count = k_param(k, KIR_I32), byte = k_add(k, k_times(k, k_group(k, 0), THREADS), k_thread(k));
  Val inside = k_binary(k, KIR_LT, byte, count);
  Val value = k_load(k, (KirAddress){1, k_add(k, from, byte), 1, 0}, 1, inside);
  k_store(k, (KirAddress){0, k_add(k, to, byte), 1, 0}, 1, &value, inside);
  webgpu_pipeline_create(queue->gpu, kir_finish(k), (WebgpuForm){.layout = {RANGES, 2}}, &copy_kernel->pipeline);
  const WebgpuBuffer *buffers[] = {&copy_kernel->result, &copy_kernel->source, &copy_kernel->arguments};
  WebgpuBindGroupEntry entries[COUNT_OF(buffers)];
  for (uint32_t i = 0; i < COUNT_OF(buffers); i++)
    entries[i] = (WebgpuBindGroupEntry){.binding = i, .buffer = buffers[i]->handle, .size = buffers[i]->bytes};
  copy_kernel->group =
      WEBGPU_CREATE(queue->gpu, BindGroup, .layout = copy_kernel->pipeline.layout, COUNT_OF(entries), entries);
}

static void create_in_scratch(void *queue) { with_scratch_arena(create_kernel, queue); }

typedef struct UnalignedCopy {
  WebgpuQueue *queue;
  WebgpuSpan to, from; // `from` has no buffer if the source has been written already
  bool needs_kernel;
} UnalignedCopy;

// Shortens the copy to what the scratch buffers hold.
static void prepare(UnalignedCopy *move) {
  WebgpuGpu *gpu = move->queue->gpu;
  WebgpuCopyKernel *copy_kernel = &move->queue->copy_kernel;
  uint64_t room = (uint64_t)MIN(gpu->connection.capabilities.binding_bytes, MOST_ROOM);
  move->to.bytes = move->from.bytes = MIN(move->to.bytes, room - WORD);
  move->needs_kernel = (move->to.offset | move->from.offset | move->to.bytes) % WORD;
  webgpu_buffer_reserve(gpu, &copy_kernel->source, room, WEBGPU_TENSOR_USAGE);
  if (!move->needs_kernel) return;
  webgpu_buffer_reserve(gpu, &copy_kernel->result, room, WEBGPU_TENSOR_USAGE);
  webgpu_buffer_reserve(gpu, &copy_kernel->arguments, 1, WEBGPU_UNIFORM | WEBGPU_COPY_TO);
  if (!copy_kernel->has_kernel) {
    webgpu_in_error_scope(gpu, create_in_scratch, move->queue);
    webgpu_await_error_scopes(gpu);
    copy_kernel->has_kernel = true;
  }
  const uint32_t arguments[] = {move->to.offset % WORD, move->from.offset % WORD, (uint32_t)move->to.bytes};
  webgpu_write(move->queue, copy_kernel->arguments.handle, 0, arguments, sizeof arguments);
}

static void encode_move(void *context, Handle encoder) {
  const UnalignedCopy *move = context;
  const WebgpuDriver *driver = move->queue->gpu->driver;
  const WebgpuCopyKernel *copy_kernel = &move->queue->copy_kernel;
  WebgpuSpan to = webgpu_covering_words(move->to), from = webgpu_covering_words(move->from);
  if (from.buffer)
    driver->wgpuCommandEncoderCopyBufferToBuffer(encoder, from.buffer, from.offset, copy_kernel->source.handle, 0,
                                                 from.bytes);
  if (move->needs_kernel) {
    driver->wgpuCommandEncoderCopyBufferToBuffer(encoder, to.buffer, to.offset, copy_kernel->result.handle, 0,
                                                 to.bytes);
    webgpu_encode_pass(move->queue->gpu, encoder, &copy_kernel->pipeline, copy_kernel->group,
                       (uint32_t)ceil_div((int64_t)move->to.bytes, THREADS));
  }
  Handle moved = move->needs_kernel ? copy_kernel->result.handle : copy_kernel->source.handle;
  driver->wgpuCommandEncoderCopyBufferToBuffer(encoder, moved, 0, to.buffer, to.offset, to.bytes);
}

uint64_t webgpu_copy_kernel_copy(WebgpuQueue *queue, WebgpuSpan to, WebgpuSpan from) {
  UnalignedCopy move = {queue, to, from, false};
  prepare(&move);
  webgpu_submit(queue, webgpu_encode(queue->gpu, encode_move, &move));
  return move.to.bytes;
}

uint64_t webgpu_copy_kernel_upload(WebgpuQueue *queue, WebgpuSpan to, const void *from) {
  UnalignedCopy move = {.queue = queue, .to = to};
  prepare(&move);
  webgpu_write(queue, queue->copy_kernel.source.handle, 0, from, (size_t)move.to.bytes);
  webgpu_submit(queue, webgpu_encode(queue->gpu, encode_move, &move));
  return move.to.bytes;
}

void webgpu_copy_kernel_destroy(WebgpuQueue *queue) {
  WebgpuCopyKernel *copy_kernel = &queue->copy_kernel;
  WEBGPU_RELEASE(queue->gpu, BindGroup, copy_kernel->group);
  webgpu_pipeline_destroy(queue->gpu, &copy_kernel->pipeline);
  WebgpuBuffer *buffers[] = {&copy_kernel->source, &copy_kernel->result, &copy_kernel->arguments};
  for (int i = 0; i < COUNT_OF(buffers); i++) webgpu_buffer_destroy(queue->gpu, buffers[i]);
}
