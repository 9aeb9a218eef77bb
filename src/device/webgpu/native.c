// Implements the platform interface of driver.h on wgpu-native, which is loaded at run time.
#include "device/webgpu/native.h"

#include <stdio.h>
#include <string.h>

#include "device/common/fork_guard.h"
#include "device/common/shared_devices.h"

#if defined(_WIN32)
static const char LIBRARY[] = "wgpu_native.dll";
#elif defined(__APPLE__)
static const char LIBRARY[] = "libwgpu_native.dylib";
#else
static const char LIBRARY[] = "libwgpu_native.so";
#endif

enum { VERSION = 27 };

typedef struct Native {
  WebgpuDriver driver;
  WEBGPU_NATIVE_FUNCTIONS(WEBGPU_DECLARE_FUNCTION)
  void *library;
  Handle *adapters, device, queue, probe;
  int adapter_count;
  char refusal[512];
} Native;

static void release_all(void *context) {
  const Native *native = context;
  if (native->probe) native->driver.wgpuBufferRelease(native->probe);
  if (native->queue) native->wgpuQueueRelease(native->queue);
  if (native->device) native->wgpuDeviceRelease(native->device);
  for (int i = 0; i < native->adapter_count; i++) native->wgpuAdapterRelease(native->adapters[i]);
}

static Native *open_library(Arena *arena) {
#define WEBGPU_LIST_STANDARD(name, ...) {#name, offsetof(Native, driver.name)},
#define WEBGPU_LIST_NATIVE(name, ...) {#name, offsetof(Native, name)},
  static const struct {
    const char *name;
    size_t offset;
  } FUNCTIONS[] = {WEBGPU_FUNCTIONS(WEBGPU_LIST_STANDARD) WEBGPU_NATIVE_FUNCTIONS(WEBGPU_LIST_NATIVE)};
  const char *path = os_environment("TERCEL_WGPU_LIBRARY");
  if (!path || !*path) path = LIBRARY;
  char reason[256];
  void *library = os_open_library(path, reason, sizeof reason);
  if (!library) fail(ERROR_DEVICE, "wgpu-native was not found (TERCEL_WGPU_LIBRARY may name it): %s", reason);
  Native *native = NEW(arena, Native, 1);
  native->library = library;
  for (int i = 0; i < COUNT_OF(FUNCTIONS); i++) {
    OsFunction function = os_find_function(library, FUNCTIONS[i].name);
    if (!function) fail(ERROR_DEVICE, "Tercel needs wgpu-native %d, and %s lacks %s", VERSION, path, FUNCTIONS[i].name);
    memcpy((char *)native + FUNCTIONS[i].offset, (const void *)&function, sizeof function);
  }
  // Structures differ between major versions. Some packagers' builds give none.
  uint32_t major = native->wgpuGetVersion() >> 24;
  if (major && major != VERSION) fail(ERROR_DEVICE, "Tercel needs wgpu-native %d, and %s is %u", VERSION, path, major);
  arena_defer(arena, release_all, native);
  return native;
}

static int least_subgroup_size(uint32_t vendor) {
  return vendor == VENDOR_NVIDIA || vendor == VENDOR_AMD || vendor == VENDOR_APPLE ? 32
         : vendor == VENDOR_INTEL                                                  ? 8
                                                                                   : 4;
}

static void describe_adapter(const Native *native, Handle adapter, WebgpuConnection *connection) {
  WebgpuAdapterInfo info = {0};
  native->wgpuAdapterGetInfo(adapter, &info);
  webgpu_copy_text(connection->name, sizeof connection->name, info.device);
  webgpu_copy_text(connection->driver_name, sizeof connection->driver_name, info.description);
  connection->kind = info.adapterType == WEBGPU_ADAPTER_DISCRETE ? WEBGPU_DISCRETE
                     : info.adapterType == WEBGPU_ADAPTER_CPU    ? WEBGPU_SOFTWARE
                                                                 : WEBGPU_INTEGRATED;
  connection->least_subgroup_size = least_subgroup_size(info.vendorID);
  fork_guard_note_vendor(info.vendorID);
  native->wgpuAdapterInfoFreeMembers(info);
}

static int rank_of(const Native *native, Handle adapter) {
  WebgpuConnection description;
  describe_adapter(native, adapter, &description);
  return description.kind == WEBGPU_DISCRETE ? 0 : description.kind == WEBGPU_INTEGRATED ? 1 : 2;
}

// OpenGL is left out.
static void *create_instance(Arena *arena, void *context) {
  const Native *native = context;
  WebgpuInstanceExtras extras = {
      .chain.sType = WEBGPU_INSTANCE_EXTRAS, .backends = WEBGPU_PRIMARY_BACKENDS, .flags = WEBGPU_DISCARD_LABELS};
  Handle instance = native->wgpuCreateInstance(&(WebgpuInstanceDescriptor){.nextInChain = &extras});
  if (!instance) fail(ERROR_DEVICE, "wgpu-native could not make an instance");
  arena_defer(arena, native->wgpuInstanceRelease, instance);
  return instance;
}

// Real GPUs come first.
static void list_adapters(Arena *arena, Native *native) {
  fork_guard_check("WebGPU");
  Handle instance = sharing_instance(native->library, create_instance, native);
  size_t count = native->wgpuInstanceEnumerateAdapters(instance, NULL, NULL);
  if (!count) fail(ERROR_DEVICE, "wgpu-native found no adapter");
  Handle *adapters = native->adapters = NEW(arena, Handle, 2 * count); // it fills in as many as it then finds
  native->adapter_count = (int)native->wgpuInstanceEnumerateAdapters(instance, NULL, adapters);
  for (int i = 0; i < native->adapter_count; i++) {
    Handle adapter = adapters[i];
    int place = i, rank = rank_of(native, adapter);
    for (; place && rank < rank_of(native, adapters[place - 1]); place--) adapters[place] = adapters[place - 1];
    adapters[place] = adapter;
  }
}

static int64_t lesser(uint64_t offered, int64_t wanted) { return (int64_t)MIN(offered, (uint64_t)wanted); }

static WebgpuCapabilities capabilities_within(const WebgpuLimits *limits, WebgpuCapabilities wanted) {
  uint32_t threads = MIN(limits->maxComputeInvocationsPerWorkgroup, limits->maxComputeWorkgroupSizeX);
  return (WebgpuCapabilities){.threads = lesser(threads, wanted.threads),
                              .shared_bytes = lesser(limits->maxComputeWorkgroupStorageSize, wanted.shared_bytes),
                              .groups = lesser(limits->maxComputeWorkgroupsPerDimension, wanted.groups),
                              .bindings = lesser(limits->maxStorageBuffersPerShaderStage, wanted.bindings),
                              .binding_bytes = lesser(limits->maxStorageBufferBindingSize, wanted.binding_bytes),
                              .buffer_bytes = lesser(limits->maxBufferSize, wanted.buffer_bytes)};
}

// Asking for no more than is wanted lets the library catch a kernel that oversteps it.
static WebgpuLimits limits_to_ask(const Native *native, Handle adapter, WebgpuCapabilities wanted) {
  WebgpuLimits limits = {0};
  native->wgpuAdapterGetLimits(adapter, &limits);
  wanted.groups = MAX(wanted.groups, UINT16_MAX); // it limits the other two axes as well
  WebgpuCapabilities capabilities = capabilities_within(&limits, wanted);
  memset(&limits, 0xFF, sizeof limits);
  limits.nextInChain = NULL;
  limits.maxComputeInvocationsPerWorkgroup = limits.maxComputeWorkgroupSizeX = (uint32_t)capabilities.threads;
  limits.maxComputeWorkgroupStorageSize = (uint32_t)capabilities.shared_bytes;
  limits.maxComputeWorkgroupsPerDimension = (uint32_t)capabilities.groups;
  limits.maxStorageBuffersPerShaderStage = (uint32_t)capabilities.bindings;
  limits.maxStorageBufferBindingSize = (uint64_t)capabilities.binding_bytes;
  limits.maxBufferSize = (uint64_t)capabilities.buffer_bytes;
  return limits;
}

static void take_device(uint32_t status, Handle device, WebgpuStringView message, void *context, void *unused) {
  (void)status, (void)unused;
  Native *native = context;
  native->device = device;
  webgpu_copy_text(native->refusal, sizeof native->refusal, message);
}

// The library's own handlers abort. Error scopes catch all that matters.
static void ignore_event(const Handle *device, uint32_t kind, WebgpuStringView message, void *first, void *second) {
  (void)device, (void)kind, (void)message, (void)first, (void)second;
}

static void note_answer(uint32_t status, uint32_t type, WebgpuStringView message, void *answer, void *unused) {
  (void)status, (void)message, (void)unused;
  *(uint32_t *)answer = type;
}

static uint32_t pop_answer(const Native *native) {
  uint32_t answer = 0;
  native->driver.wgpuDevicePopErrorScope(
      native->device, (WebgpuPopErrorScopeCallbackInfo){NULL, WEBGPU_SPONTANEOUS, note_answer, &answer, NULL});
  return answer;
}

static void create_probe(Native *native) {
  native->driver.wgpuDevicePushErrorScope(native->device, WEBGPU_FILTER_VALIDATION);
  native->probe = native->driver.wgpuDeviceCreateBuffer(native->device,
                                                        &(WebgpuBufferDescriptor){.usage = WEBGPU_COPY_TO, .size = 4});
  if (pop_answer(native) != WEBGPU_NO_ERROR) fail(ERROR_DEVICE, "the WebGPU device is lost or out of memory");
}

// wgpu-native reports a lost device only by refusing calls, so this probes it with an empty write.
static bool is_lost(void *own) {
  const Native *native = own;
  native->driver.wgpuDevicePushErrorScope(native->device, WEBGPU_FILTER_VALIDATION);
  native->driver.wgpuQueueWriteBuffer(native->queue, native->probe, 0, "", 0);
  return pop_answer(native) != WEBGPU_NO_ERROR;
}

// wgpu-native answers the request before it returns.
static void create_device(Native *native, Handle adapter, WebgpuCapabilities wanted) {
  const uint32_t requested[] = {WEBGPU_FEATURE_TIMESTAMPS, wanted.float16 ? WEBGPU_FEATURE_FLOAT16 : 0,
                                wanted.subgroups ? WEBGPU_FEATURE_SUBGROUPS : 0};
  uint32_t features[COUNT_OF(requested)];
  WebgpuLimits limits = limits_to_ask(native, adapter, wanted);
  WebgpuDeviceDescriptor descriptor = {.requiredFeatures = features,
                                       .requiredLimits = &limits,
                                       .deviceLostCallbackInfo = {.mode = WEBGPU_SPONTANEOUS, .callback = ignore_event},
                                       .uncapturedErrorCallbackInfo = {.callback = ignore_event}};
  for (int i = 0; i < COUNT_OF(requested); i++)
    if (requested[i] && native->wgpuAdapterHasFeature(adapter, requested[i]))
      features[descriptor.requiredFeatureCount++] = requested[i];
  native->wgpuAdapterRequestDevice(
      adapter, &descriptor, (WebgpuRequestDeviceCallbackInfo){NULL, WEBGPU_SPONTANEOUS, take_device, native, NULL});
  if (!native->device) fail(ERROR_DEVICE, "wgpu-native could not make a device: %s", native->refusal);
}

void webgpu_connect(Arena *arena, int adapter, Handle device, WebgpuCapabilities wanted, WebgpuConnection *connection) {
  Native *native = open_library(arena);
  connection->is_lost = is_lost;
  if (device) {
    native->wgpuDeviceAddRef(native->device = device);
    // The library cannot name a device's adapter.
    snprintf(connection->name, sizeof connection->name, "the application's WebGPU device");
    connection->least_subgroup_size = least_subgroup_size(0);
  } else {
    list_adapters(arena, native);
    if (adapter < 0 || adapter >= native->adapter_count)
      fail(ERROR_DEVICE, "there is no WebGPU device %d: wgpu-native sees %d", adapter, native->adapter_count);
    describe_adapter(native, native->adapters[adapter], connection);
    create_device(native, native->adapters[adapter], wanted);
  }
  device = connection->device = native->device;
  connection->queue = native->queue = native->wgpuDeviceGetQueue(device);
  connection->driver = native->driver;
  connection->own = native;
  create_probe(native);
  WebgpuLimits limits = {0};
  native->wgpuDeviceGetLimits(device, &limits);
  connection->capabilities = capabilities_within(&limits, wanted);
  connection->capabilities.float16 = native->wgpuDeviceHasFeature(device, WEBGPU_FEATURE_FLOAT16);
  connection->capabilities.subgroups = native->wgpuDeviceHasFeature(device, WEBGPU_FEATURE_SUBGROUPS);
  if (native->wgpuDeviceHasFeature(device, WEBGPU_FEATURE_TIMESTAMPS))
    connection->tick_nanoseconds = native->wgpuQueueGetTimestampPeriod(native->queue);
}

// Another thread's poll may be the one that runs the callbacks.
void webgpu_block(const WebgpuConnection *connection, const atomic_int *pending, int64_t spin_until_ns) {
  const Native *native = connection->own;
  while (*pending) {
    bool sleeps = os_now_ns() >= spin_until_ns;
    native->wgpuDevicePoll(connection->device, sleeps, NULL);
    if (sleeps && *pending) os_yield();
  }
}

static void count_in_scratch(Arena *scratch, void *count) {
  Native *native = open_library(scratch);
  list_adapters(scratch, native);
  *(int *)count = native->adapter_count;
}

static void count_adapters(void *count) { with_scratch_arena(count_in_scratch, count); }

int webgpu_adapter_count(void) {
  int count = 0;
  Error error;
  return try_call(count_adapters, &count, &error) ? count : 0;
}
