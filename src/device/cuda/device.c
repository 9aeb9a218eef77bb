// Opens an NVIDIA card, and allocates its memory.
#include "device/cuda/device.h"

#include <stdio.h>

#include "device/cuda/provider.h"
#include "target/nvidia.h"

enum { TMA_DRIVER_VERSION = 12010, DEFAULT_SHARED_BYTES = 48 << 10 };

static _Thread_local CudaEnum callers_capture_mode;

CudaResult cuda_try_enter(const CudaDevice *device) {
  CudaResult result = device->driver.cuCtxPushCurrent(device->context);
  if (result) return result;
  callers_capture_mode = CUDA_CAPTURE_RELAXED;
  device->driver.cuThreadExchangeStreamCaptureMode(&callers_capture_mode);
  return 0;
}

void cuda_enter(const CudaDevice *device) {
  cuda_check(&device->driver, cuda_try_enter(device), "cuCtxPushCurrent", NULL);
}

CudaResult cuda_leave(const CudaDevice *device, CudaResult result) {
  CudaContext ours;
  device->driver.cuThreadExchangeStreamCaptureMode(&callers_capture_mode);
  device->driver.cuCtxPopCurrent(&ours);
  return result;
}

static void close_device(Device *device) { arena_destroy(((CudaDevice *)device)->arena); }

// Each block is one cuMemAlloc. The driver already pools small ones, and compute-sanitizer then knows their bounds.
static void *allocate(Device *base, size_t bytes) {
  const CudaDevice *device = (CudaDevice *)base;
  CudaAddress address = 0;
  CudaResult result = CUDA_TRY(device, cuMemAlloc, &address, MAX(bytes, 1));
  if (result == CUDA_OUT_OF_MEMORY)
    fail(ERROR_MEMORY, "out of GPU memory: cannot allocate %zu bytes on %s", bytes, base->name);
  cuda_check(&device->driver, result, "cuMemAlloc", NULL);
  return cuda_pointer(address);
}

static void release(Device *device, void *block) {
  CUDA_RELEASE((CudaDevice *)device, cuMemFree, cuda_address((Memory){block, 0}));
}

static void *allocate_pinned(Device *device, size_t bytes) {
  void *memory = NULL;
  CUDA_CALL((CudaDevice *)device, cuMemHostAlloc, &memory, bytes, 0);
  return memory;
}

static void release_pinned(Device *device, void *memory) { CUDA_RELEASE((CudaDevice *)device, cuMemFreeHost, memory); }

static void pin(Device *device, void *memory, size_t bytes) {
  CUDA_CALL((CudaDevice *)device, cuMemHostRegister, memory, bytes, 0);
}

static void unpin(Device *device, void *memory) { CUDA_RELEASE((CudaDevice *)device, cuMemHostUnregister, memory); }

static void synchronize(Device *base, void *stream) {
  const CudaDevice *device = (CudaDevice *)base;
  if (stream)
    CUDA_CALL(device, cuStreamSynchronize, stream);
  else
    CUDA_CALL(device, cuCtxSynchronize, );
}

static const DeviceOps CUDA_OPS = {
    .streaming = &CUDA_STREAMING,
    .close = close_device,
    .allocate = allocate,
    .release = release,
    .allocate_pinned = allocate_pinned,
    .release_pinned = release_pinned,
    .pin = pin,
    .unpin = unpin,
    .queue_create = cuda_queue_create,
    .queue_destroy = cuda_queue_destroy,
    .upload = cuda_upload,
    .download = cuda_download,
    .copy = cuda_copy,
    .wait = cuda_wait,
    .wait_for_previous = cuda_wait_for_previous,
    .compile = cuda_compile,
    .kernels = cuda_kernels,
    .record = cuda_record,
    .rebind = cuda_rebind,
    .replay = cuda_replay,
    .profile = cuda_profile,
    .recording_destroy = cuda_recording_destroy,
    .synchronize = synchronize,
    .queue_set_style = cuda_queue_set_style,
    .kernel_span = cuda_kernel_span,
};

// For calls that need no context.
#define ASK(driver, function, ...) cuda_check(driver, (driver)->function(__VA_ARGS__), #function, NULL)

static int attribute(const CudaDevice *device, CudaEnum which) {
  int value = 0;
  ASK(&device->driver, cuDeviceGetAttribute, &value, which, device->card);
  return value;
}

static Target choose_target(const CudaDevice *device, const char *forced) {
  NvidiaCard card = {.architecture = device->architecture,
                     .sm_count = attribute(device, CUDA_UNITS),
                     .group_shared_bytes = attribute(device, CUDA_GROUP_SHARED_BYTES),
                     .sm_shared_bytes = attribute(device, CUDA_UNIT_SHARED_BYTES),
                     .sm_threads = attribute(device, CUDA_UNIT_THREADS),
                     .l2_bytes = attribute(device, CUDA_CACHE_BYTES)};
  card.group_shared_bytes = MAX(card.group_shared_bytes, DEFAULT_SHARED_BYTES);
  Target target = nvidia_target_of_card(&card, forced);
  const CudaDriver *driver = &device->driver;
  bool has_maps = driver->cuTensorMapEncodeTiled && driver->cuTensorMapEncodeIm2col;
  if (!target.has_tma || (has_maps && driver->version >= TMA_DRIVER_VERSION)) return target;
  if (forced) fail(ERROR_DEVICE, "target %s needs an NVIDIA driver with CUDA 12.1 or newer", target.name);
  return nvidia_target_of_card(&card, "sm_80");
}

// CUDA 11.0 has PTX 7.0, and the two count up together, except that CUDA 12.6 brought no new PTX.
static int newest_ptx_version(int driver_version) {
  int major = driver_version / 1000, minor = driver_version % 1000 / 10;
  return 10 * (major - 4) + minor - (major == 12 && minor >= 6);
}

// The family's rates for each SM, and the card's own memory, which moves data on both edges of its clock.
static PeakRates peak_rates(const CudaDevice *device) {
  Target own = choose_target(device, NULL);
  PeakRates peak = own.family->peak;
  double scale = (double)own.sm_count / peak.sm_count;
  double bytes_per_edge = attribute(device, CUDA_MEMORY_BUS_BITS) / 8.0;
  return (PeakRates){device->base.name, own.sm_count, 2e-6 * attribute(device, CUDA_MEMORY_KILOHERTZ) * bytes_per_edge,
                     peak.tensor_tflops * scale, peak.fma_tflops * scale};
}

static void describe(CudaDevice *device, const char *forced_target) {
  const CudaDriver *driver = &device->driver;
  Device *base = &device->base;
  size_t bytes = 0;
  ASK(driver, cuDeviceGetName, base->name, (int)sizeof base->name - 1, device->card);
  ASK(driver, cuDeviceTotalMem, &bytes, device->card);
  base->memory_bytes = (int64_t)bytes;
  snprintf(base->driver, sizeof base->driver, "CUDA %d.%d", driver->version / 1000, driver->version % 1000 / 10);
  device->architecture = 10 * attribute(device, CUDA_MAJOR) + attribute(device, CUDA_MINOR);
  device->is_integrated = attribute(device, CUDA_IS_INTEGRATED);
  device->is_target_forced = forced_target;
  base->target = choose_target(device, forced_target);
  base->target.ptx_version = newest_ptx_version(driver->version);
  base->peak = peak_rates(device);
}

static void release_context(void *context) {
  const CudaDevice *device = context;
  device->driver.cuDevicePrimaryCtxRelease(device->card);
}

static void set_up_device(Arena *arena, void *object, void *context) {
  const DeviceRequest *request = context;
  CudaDevice *device = object;
  *device = (CudaDevice){.base = {.ops = &CUDA_OPS, .provider = "cuda"}, .arena = arena, .threads = request->threads};
  const CudaDriver *driver = &device->driver;
  cuda_driver_open(&device->driver);
  int count = 0;
  ASK(driver, cuDeviceGetCount, &count);
  if (request->index < 0 || request->index >= count)
    fail(ERROR_DEVICE, "there is no CUDA device %d: the NVIDIA driver sees %d", request->index, count);
  ASK(driver, cuDeviceGet, &device->card, request->index);
  describe(device, request->target);
  device->lock = os_mutex_create(arena);
  ASK(driver, cuDevicePrimaryCtxRetain, &device->context, device->card);
  arena_defer(arena, release_context, device);
}

Device *cuda_open(DeviceRequest request) {
  if (request.target) nvidia_target_named(request.target); // a mistyped name is an error with or without a driver
  return object_create(sizeof(CudaDevice), set_up_device, &request);
}

static void count_devices(void *count) {
  CudaDriver driver = {0};
  cuda_driver_open(&driver);
  ASK(&driver, cuDeviceGetCount, count);
}

int cuda_device_count(void) {
  int count = 0;
  Error error;
  return try_call(count_devices, &count, &error) ? count : 0;
}
