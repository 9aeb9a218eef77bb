// The plugin's two exports, and the factory through which ONNX Runtime sees Tercel's devices.
#include "memory.h"
#include "provider.h"

#ifdef _WIN32
#define PLUGIN_EXPORT __declspec(dllexport)
#else
#define PLUGIN_EXPORT __attribute__((visibility("default")))
#endif

enum { FIRST_TO_MIX_MEMORIES = 27, FIRST_TO_HANDLE_SUBGRAPHS = 28 }; // releases of ONNX Runtime

// ONNX Runtime asks the factory for a session's transfer just after its provider, and does not say whose it is.
static _Thread_local Client last_client;

typedef struct Factory {
  OrtEpFactory base;
  const OrtApi *api;
  int release; // ONNX Runtime's minor version
  EpDevices devices;
} Factory;

#define CONSTANT(Type, name, value)                                                                                    \
  static Type ORT_API_CALL name(const OrtEpFactory *factory) {                                                         \
    (void)factory;                                                                                                     \
    return value;                                                                                                      \
  }

CONSTANT(const char *, get_name, PROVIDER_NAME)
CONSTANT(const char *, get_vendor, "Tercel")
CONSTANT(uint32_t, get_vendor_id, 0)
CONSTANT(const char *, get_version, tercel_version())
CONSTANT(bool, is_stream_aware, false)

static OrtEpDevice *offer_device(Task *task, Factory *factory, const EpDevice *device) {
  const OrtApi *api = task->api;
  OrtEpDevice *offer = NULL;
  OrtKeyValuePairs *metadata = NULL;
  api->CreateKeyValuePairs(&metadata);
  api->AddKeyValuePair(metadata, "provider", device->provider);
  api->AddKeyValuePair(metadata, "device", device->index);
  api->AddKeyValuePair(metadata, "name", device->name);
  (void)ORT_CALL(task, GetEpApi()->CreateEpDevice(&factory->base, device->hardware, metadata, NULL, &offer));
  if (device->memory_info) (void)ORT_CALL(task, GetEpApi()->EpDevice_AddAllocatorInfo(offer, device->memory_info));
  if (device->pinned_info) (void)ORT_CALL(task, GetEpApi()->EpDevice_AddAllocatorInfo(offer, device->pinned_info));
  api->ReleaseKeyValuePairs(metadata);
  return offer;
}

static OrtStatus *ORT_API_CALL get_devices(OrtEpFactory *base, const OrtHardwareDevice *const *found,
                                           size_t found_count, OrtEpDevice **offers, size_t room, size_t *count) {
  (void)found, (void)found_count;
  Factory *factory = (Factory *)base;
  Task task = {.api = factory->api};
  *count = 0;
  // Older releases fail when they pick devices with different memories for one provider, as PREFER_GPU does.
  const EpDevice *best = factory->devices.items;
  bool offers_only_cuda = best->memory_info && factory->release < FIRST_TO_MIX_MEMORIES;
  for (const EpDevice *device = best; device < best + factory->devices.count && *count < room; device++) {
    if (offers_only_cuda && !device->memory_info) continue;
    offers[*count] = offer_device(&task, factory, device);
    *count += offers[*count] != NULL;
  }
  return task_finish(&task);
}

// Of several devices the best is used, unless the first has memory: ONNX Runtime then puts the tensors there.
static EpDevice *choose_device(EpDevices *devices, const OrtHardwareDevice *const *chosen, size_t count) {
  EpDevice *best = NULL;
  for (size_t k = 0; k < count; k++)
    for (EpDevice *device = devices->items; device < devices->items + devices->count; device++) {
      if (device->hardware != chosen[k]) continue;
      if (!k && device->memory_info) return device;
      if (!best || device < best) best = device;
    }
  return best;
}

static OrtStatus *ORT_API_CALL create_provider(OrtEpFactory *base, const OrtHardwareDevice *const *chosen,
                                               const OrtKeyValuePairs *const *metadata, size_t count,
                                               const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **ep) {
  (void)metadata;
  Factory *factory = (Factory *)base;
  Task task = {.api = factory->api};
  EpDevice *device = choose_device(&factory->devices, chosen, count);
  if (!device) task_fail(&task, ORT_INVALID_ARGUMENT, "the chosen device is not one that the plugin offered");
  ExecutionProvider *provider = provider_create(&task, &factory->devices, device, options, logger);
  if (provider) provider->handles_subgraphs = factory->release >= FIRST_TO_HANDLE_SUBGRAPHS;
  last_client = provider ? (Client){device, options_stream(provider)} : (Client){0};
  *ep = (OrtEp *)provider;
  return task_finish(&task);
}

static void ORT_API_CALL release_provider(OrtEpFactory *base, OrtEp *ep) {
  (void)base;
  last_client = (Client){0};
  if (ep) provider_release((ExecutionProvider *)ep);
}

static OrtStatus *ORT_API_CALL create_allocator(OrtEpFactory *base, const OrtMemoryInfo *info,
                                                const OrtKeyValuePairs *options, OrtAllocator **allocator) {
  (void)options;
  Factory *factory = (Factory *)base;
  Task task = {.api = factory->api};
  const OrtMemoryDevice *memory = info ? task.api->GetEpApi()->MemoryInfo_GetMemoryDevice(info) : NULL;
  EpDevice *device = memory ? devices_owning(task.api, &factory->devices, memory) : NULL;
  *allocator = device ? allocator_create(&task, device, memory_is_on_host(task.api, memory)) : NULL;
  return task_finish(&task);
}

static void ORT_API_CALL release_allocator(OrtEpFactory *base, OrtAllocator *allocator) {
  (void)base;
  allocator_release(allocator);
}

static OrtStatus *ORT_API_CALL create_transfer(OrtEpFactory *base, OrtDataTransferImpl **transfer) {
  Factory *factory = (Factory *)base;
  Task task = {.api = factory->api};
  *transfer = transfer_create(&task, &factory->devices, last_client);
  last_client = (Client){0};
  return task_finish(&task);
}

PLUGIN_EXPORT OrtStatus *ReleaseEpFactory(OrtEpFactory *base) {
  Factory *factory = (Factory *)base;
  if (factory) devices_release(factory->api, &factory->devices);
  free(factory);
  return NULL;
}

PLUGIN_EXPORT OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *runtime, const OrtLogger *logger,
                                           OrtEpFactory **factories, size_t room, size_t *count) {
  (void)name, (void)logger;
  Task task = {.api = runtime->GetApi(ORT_API_VERSION)};
  *count = 0;
  if (!task.api) {
    task.api = runtime->GetApi(1);
    task_fail(&task, ORT_FAIL, "the plugin needs ONNX Runtime 1.%d or later, not %s", ORT_API_VERSION,
              runtime->GetVersionString());
  }
  Factory *factory = room ? task_allocate(&task, 1, sizeof *factory) : NULL;
  if (!factory) return task_finish(&task);
  factory->api = task.api;
  factory->release = atoi(runtime->GetVersionString() + strlen("1."));
  factory->base = (OrtEpFactory){.ort_version_supported = ORT_API_VERSION,
                                 .GetName = get_name,
                                 .GetVendor = get_vendor,
                                 .GetSupportedDevices = get_devices,
                                 .CreateEp = create_provider,
                                 .ReleaseEp = release_provider,
                                 .GetVendorId = get_vendor_id,
                                 .GetVersion = get_version,
                                 .CreateAllocator = create_allocator,
                                 .ReleaseAllocator = release_allocator,
                                 .CreateDataTransfer = create_transfer,
                                 .IsStreamAware = is_stream_aware};
  devices_find(&task, &factory->devices);
  if (task_finish(&task)) {
    ReleaseEpFactory(&factory->base);
    return task.status;
  }
  factories[(*count)++] = &factory->base;
  return NULL;
}
