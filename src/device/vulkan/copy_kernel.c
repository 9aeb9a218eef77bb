// A kernel that copies bytes. Vulkan's own copies need a VkBuffer, and the application hands over only addresses.
#include "device/vulkan/device.h"
#include "kir/builder.h"

enum { THREADS = 128, MOST_GROUPS = 1024, MOST_BYTES = 1 << 30, COPY_VECTOR_BYTES = 16 };

typedef struct CopyKernelBuild {
  const VulkanDevice *device;
  VulkanPipeline pipeline;
} CopyKernelBuild;

static void copy_range(KirBuilder *k, Val first, Val end, Val step, int bytes) {
  Val index = k_for(k, first, end, step), words = k_load(k, (KirAddress){1, index, bytes, 0}, bytes, 0);
  k_store(k, (KirAddress){0, index, bytes, 0}, bytes, (Val[]){words, words + 1, words + 2, words + 3}, 0);
  k_end(k);
}

// The parameters are the number of whole vectors, the number of bytes, and the number of threads in the grid.
static void create(Arena *scratch, void *context) {
  CopyKernelBuild *build = context;
  KirBuilder *k = kir_begin(scratch, &build->device->base.target, "copy", THREADS);
  for (int i = 0; i < 2; i++) LIST_PUSH(scratch, &kir_kernel(k)->buffers, (KirBuffer){.is_written = !i});
  Val vectors = k_param(k, KIR_I32);
  Val bytes = k_param(k, KIR_I32);
  Val threads = k_param(k, KIR_I32), thread = k_add(k, k_times(k, k_group(k, 0), THREADS), k_thread(k));
  copy_range(k, thread, vectors, threads, COPY_VECTOR_BYTES);
  copy_range(k, k_add(k, k_times(k, vectors, COPY_VECTOR_BYTES), thread), bytes, threads, 1);
  build->pipeline = vulkan_pipeline_create(build->device, kir_finish(k));
}

void vulkan_copy_kernel_run(VulkanQueue *queue, uint64_t to, uint64_t from, size_t bytes) {
  const VulkanDevice *device = queue->device;
  if (!queue->copy_kernel.handle) {
    CopyKernelBuild build = {.device = device};
    with_scratch_arena(create, &build);
    queue->copy_kernel = build.pipeline;
  }
  bool is_aligned = (to | from) % COPY_VECTOR_BYTES == 0;
  if ((to | from) % 4 && device->base.target.lacks_narrow_storage)
    fail(ERROR_UNSUPPORTED,
         "without narrow storage, the application's memory can be copied only from multiples of 4 bytes");
  device->driver.vkCmdBindPipeline(queue->copies, VULKAN_PIPELINE_BIND_POINT_COMPUTE, queue->copy_kernel.handle);
  for (uint32_t size; bytes; bytes -= size, to += size, from += size) {
    size = (uint32_t)MIN(bytes, MOST_BYTES);
    uint32_t groups = (uint32_t)MIN(ceil_div(size, (int64_t)THREADS * COPY_VECTOR_BYTES), MOST_GROUPS);
    uint32_t words[] = {
        (uint32_t)to,     to >> 32, (uint32_t)from, from >> 32, is_aligned ? size / COPY_VECTOR_BYTES : 0, size,
        groups * THREADS, 0};
    device->driver.vkCmdPushConstants(queue->copies, device->layout, VULKAN_SHADER_STAGE_COMPUTE_BIT, 0, sizeof words,
                                      words);
    device->driver.vkCmdDispatch(queue->copies, groups, 1, 1);
  }
}
