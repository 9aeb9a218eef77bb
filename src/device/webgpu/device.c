// Opens a WebGPU device, or adopts the application's.
#include "device/webgpu/device.h"

#include "device/common/watchdog.h"
#include "device/webgpu/provider.h"

static void close_device(Device *device) { arena_destroy(((WebgpuDevice *)device)->arena); }

static const DeviceOps WEBGPU_OPS = {
    .close = close_device,
    .allocate = webgpu_allocate,
    .release = webgpu_release,
    .adopt = webgpu_adopt,
    .handle_of = webgpu_handle_of,
    .queue_create = webgpu_queue_create,
    .queue_destroy = webgpu_queue_destroy,
    .queue_set_style = webgpu_queue_set_style,
    .upload = webgpu_upload,
    .download = webgpu_download,
    .copy = webgpu_copy,
    .wait = webgpu_wait,
    .compile = webgpu_compile,
    .kernels = webgpu_kernels,
    .record = webgpu_record,
    .rebind = webgpu_rebind,
    .replay = webgpu_replay,
    .profile = webgpu_profile,
    .recording_destroy = webgpu_recording_destroy,
};

// No callback may outlive the GPU.
static void tear_down_gpu(void *context) {
  WebgpuGpu *gpu = context;
  if (gpu->open_scopes) webgpu_block(&gpu->connection, &gpu->open_scopes, 0);
}

static void set_up_gpu(Arena *arena, void *object, void *context) {
  const DeviceRequest *request = context;
  WebgpuGpu *gpu = object;
  WebgpuOptions requested = webgpu_read_request(*request);
  webgpu_connect(arena, request->index, request->external.device, requested.capabilities, &gpu->connection);
  arena_defer(arena, tear_down_gpu, gpu);
  gpu->driver = &gpu->connection.driver;
  gpu->target = webgpu_choose_target(&gpu->connection, requested);
  gpu->scope_lock = sharing_mutex(arena, gpu->connection.device);
  gpu->memory_lock = os_mutex_create(arena);
  gpu->submission_work = submission_work(requested.submission, gpu->connection.kind != WEBGPU_DISCRETE);
  if (gpu->target.subgroup_size > 1 && !(gpu->target.is_software && requested.trusts_software))
    webgpu_check_subgroups(gpu);
}

static void leave_gpu(void *gpu) { sharing_leave(gpu); }

static void set_up_device(Arena *arena, void *object, void *context) {
  const DeviceRequest *request = context;
  WebgpuDevice *device = object;
  WebgpuGpu *gpu = sharing_join("webgpu", *request, sizeof(WebgpuGpu), set_up_gpu);
  arena_defer(arena, leave_gpu, gpu);
  *device = (WebgpuDevice){{.ops = &WEBGPU_OPS, .provider = "webgpu", .memory_space = gpu, .target = gpu->target},
                           arena,
                           gpu,
                           request->threads};
  device->base.is_adopted = request->external.device != NULL;
  memcpy(device->base.name, gpu->connection.name, sizeof device->base.name);
  memcpy(device->base.driver, gpu->connection.driver_name, sizeof device->base.driver);
}

Device *webgpu_open(DeviceRequest request) { return object_create(sizeof(WebgpuDevice), set_up_device, &request); }

int webgpu_device_count(void) { return webgpu_adapter_count(); }
