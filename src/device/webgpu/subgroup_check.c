// A short check that each thread finds its neighbours in the lanes where the kernels look for them.
#include "base/log.h"
#include "device/webgpu/device.h"
#include "kir/builder.h"

enum { THREADS = 128 };

typedef struct SubgroupCheck {
  WebgpuDevice device;
  WebgpuQueue *queue;
  WebgpuBuffer result;
  WebgpuPipeline pipeline;
  Handle group;
  const KirKernel *kernel;
} SubgroupCheck;

// Each thread stores the sum of the numbers of the threads that it reads.
static const KirKernel *build_kernel(Arena *arena, const Target *target) {
  KirBuilder *k = kir_begin(arena, target, "subgroup_check", THREADS);
  LIST_PUSH(arena, &kir_kernel(k)->buffers, (KirBuffer){.is_written = true});
  Val sum = k_int(k, 0);
  for (int mask = 1; mask < target->subgroup_size; mask *= 2) sum = k_add(k, sum, k_shuffle_xor(k, k_thread(k), mask));
  k_store(k, (KirAddress){0, k_thread(k), 4, 0}, 4, &sum, 0);
  return kir_finish(k);
}

static void create_pipeline(void *context) {
  static const WgslRange RANGE = {0, 0, .is_writable = true};
  SubgroupCheck *check = context;
  WebgpuGpu *gpu = check->device.gpu;
  webgpu_pipeline_create(gpu, check->kernel, (WebgpuForm){.layout = {&RANGE, 1}}, &check->pipeline);
  WebgpuBindGroupEntry entry = {.binding = 0, .buffer = check->result.handle, .size = check->result.bytes};
  check->group = WEBGPU_CREATE(gpu, BindGroup, .layout = check->pipeline.layout, 1, &entry);
}

static void encode(void *context, Handle encoder) {
  const SubgroupCheck *check = context;
  webgpu_encode_pass(check->device.gpu, encoder, &check->pipeline, check->group, 1);
}

static void tear_down(void *context) {
  SubgroupCheck *check = context;
  WebgpuGpu *gpu = check->device.gpu;
  if (check->queue) webgpu_queue_destroy((Queue *)check->queue);
  WEBGPU_RELEASE(gpu, BindGroup, check->group);
  webgpu_pipeline_destroy(gpu, &check->pipeline);
  webgpu_buffer_destroy(gpu, &check->result);
}

static void run_check(Arena *scratch, void *context) {
  SubgroupCheck *check = NEW(scratch, SubgroupCheck, 1);
  uint32_t *sums = NEW(scratch, uint32_t, THREADS);
  WebgpuGpu *gpu = check->device.gpu = context;
  arena_defer(scratch, tear_down, check);
  check->queue = (WebgpuQueue *)webgpu_queue_create(&check->device.base, NULL);
  check->kernel = build_kernel(scratch, &gpu->target);
  webgpu_buffer_reserve(gpu, &check->result, THREADS * sizeof *sums, WEBGPU_TENSOR_USAGE);
  webgpu_in_unlocked_error_scope(gpu, create_pipeline, check);
  webgpu_submit(check->queue, webgpu_encode(gpu, encode, check));
  webgpu_read(check->queue, sums, NULL, (WebgpuSpan){.buffer = check->result.handle, .bytes = THREADS * sizeof *sums});
  webgpu_finish(check->queue);
  for (uint32_t thread = 0; thread < THREADS; thread++) {
    for (uint32_t mask = 1; mask < (uint32_t)gpu->target.subgroup_size; mask *= 2) sums[thread] -= thread ^ mask;
    if (sums[thread]) fail(ERROR_DEVICE, "their lanes are not consecutive threads");
  }
}

static void try_check(void *gpu) { with_scratch_arena(run_check, gpu); }

void webgpu_check_subgroups(WebgpuGpu *gpu) {
  Error error;
  if (try_call(try_check, gpu, &error)) return;
  if (error.code != ERROR_DEVICE || gpu->sharing.is_lost) rethrow(&error);
  gpu->target.subgroup_size = 1;
  log_message(TERCEL_LOG_WARNING, "WebGPU goes on without subgroups: %s", error.message);
}
