// Lists Tercel's devices from its own report, since ONNX Runtime often finds no GPU in a container.
#include "devices.h"

#include <stdio.h>

// A cursor over the library's JSON, which is trusted to be well formed.
static const char *json_start(const char *at) { return at + strspn(at, " \n,:"); }

static const char *json_end(const char *at) {
  if (*at == '"') {
    for (at++; *at != '"'; at++) at += *at == '\\';
    return at + 1;
  }
  if (*at != '{' && *at != '[') return at + strcspn(at, " \n,]}");
  for (at = json_start(at + 1); *at != '}' && *at != ']';) at = json_start(json_end(at));
  return at + 1;
}

#define JSON_EACH(item, list)                                                                                          \
  for (const char *item = json_start((list) + 1); *item != ']' && *item != '}'; item = json_start(json_end(item)))

static const char *json_member(const char *object, const char *key) {
  size_t length = strlen(key);
  JSON_EACH (name, object) {
    const char *value = json_start(json_end(name));
    if (!strncmp(name + 1, key, length) && name[length + 1] == '"') return value;
    name = value;
  }
  return "[]";
}

static void json_copy(char *text, size_t size, const char *value) {
  int quote = *value == '"';
  snprintf(text, size, "%.*s", (int)(json_end(value) - value) - 2 * quote, value + quote);
}

static void add_device(Task *task, EpDevice *device, const char *provider, const char *entry) {
  json_copy(device->provider, sizeof device->provider, json_member(provider, "name"));
  json_copy(device->index, sizeof device->index, json_member(entry, "index"));
  json_copy(device->name, sizeof device->name, json_member(entry, "name"));
  device->is_cpu = !strcmp(device->provider, "cpu");
  device->has_cuda_pointers = !strncmp(json_member(entry, "target"), "\"sm_", 4);
  int index = atoi(device->index);
  OrtHardwareDeviceType type = device->is_cpu ? OrtHardwareDeviceType_CPU : OrtHardwareDeviceType_GPU;
  (void)ORT_CALL(task,
                 GetEpApi()->CreateHardwareDevice(type, device->has_cuda_pointers ? NVIDIA_VENDOR : 0, (uint32_t)index,
                                                  device->has_cuda_pointers ? "NVIDIA" : "", NULL, &device->hardware));
  // The name and the vendor are those of ONNX Runtime's CUDA provider, so programs written for it find this memory.
  if (device->has_cuda_pointers)
    (void)ORT_CALL(task, CreateMemoryInfo_V2("Cuda", OrtMemoryInfoDeviceType_GPU, NVIDIA_VENDOR, index,
                                             OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator, &device->memory_info));
}

static void add_devices(Task *task, EpDevices *devices, const char *report, bool emulated) {
  JSON_EACH (provider, json_member(json_start(report), "providers")) {
    JSON_EACH (entry, json_member(provider, "devices")) {
      if (devices->count < MAX_DEVICES && (*json_member(entry, "software") == 't') == emulated)
        add_device(task, &devices->items[devices->count++], provider, entry);
    }
  }
}

// The best comes first, and an emulated GPU is worse than the CPU.
void devices_find(Task *task, EpDevices *devices) {
  char *report = NULL;
  if (!TERCEL_CALL(task, tercel_report_devices(&report))) return;
  add_devices(task, devices, report, false);
  add_devices(task, devices, report, true);
  tercel_report_release(report);
}

void devices_release(const OrtApi *api, EpDevices *devices) {
  for (EpDevice *device = devices->items; device < devices->items + devices->count; device++) {
    tercel_session_release(device->tensor_session);
    if (device->memory_info) api->ReleaseMemoryInfo(device->memory_info);
    if (device->hardware) api->GetEpApi()->ReleaseHardwareDevice(device->hardware);
  }
}

// ONNX Runtime counts pinned memory as the GPU's.
bool memory_is_on_host(const OrtApi *api, const OrtMemoryDevice *memory) {
  const OrtEpApi *ep = api->GetEpApi();
  return ep->MemoryDevice_GetDeviceType(memory) == OrtMemoryInfoDeviceType_CPU ||
         ep->MemoryDevice_GetMemoryType(memory) == OrtDeviceMemoryType_HOST_ACCESSIBLE;
}

EpDevice *devices_with_memory(const OrtApi *api, EpDevices *devices, const OrtMemoryDevice *memory) {
  const OrtEpApi *ep = api->GetEpApi();
  if (memory_is_on_host(api, memory) || ep->MemoryDevice_GetDeviceType(memory) != OrtMemoryInfoDeviceType_GPU ||
      ep->MemoryDevice_GetVendorId(memory) != NVIDIA_VENDOR)
    return NULL;
  for (EpDevice *device = devices->items; device < devices->items + devices->count; device++)
    if (device->memory_info && (uint32_t)atoi(device->index) == ep->MemoryDevice_GetDeviceId(memory)) return device;
  return NULL;
}

tercel_options *device_options(Task *task, const EpDevice *device) {
  tercel_options *options = NULL;
  (void)TERCEL_CALL(task, tercel_options_create(&options));
  (void)TERCEL_CALL(task, tercel_options_set(options, "provider", device->provider));
  (void)TERCEL_CALL(task, tercel_options_set(options, "device", device->index));
  return options;
}

tercel_session *device_tensor_session(Task *task, EpDevice *device) {
  static const char EMPTY_MODEL[] = "\x08\x0a\x3a\x00\x42\x02\x10\x15"; // IR 10, a graph with no node, opset 21
  if (device->tensor_session) return device->tensor_session;
  tercel_session *opened = NULL, *none = NULL;
  tercel_options *options = device_options(task, device);
  if (TERCEL_CALL(task, tercel_session_open_memory(EMPTY_MODEL, sizeof EMPTY_MODEL - 1, options, &opened)) &&
      !atomic_compare_exchange_strong(&device->tensor_session, &none, opened))
    tercel_session_release(opened);
  tercel_options_release(options);
  return device->tensor_session;
}

void device_share(EpDevice *device, atomic_bool *is_sharing) {
  if (*is_sharing) return;
  device->sharers++; // before the flag, so that no thread finds the flag set and the count zero
  if (atomic_exchange(is_sharing, true)) device->sharers--;
}

void device_unshare(EpDevice *device, atomic_bool *is_sharing) {
  if (atomic_exchange(is_sharing, false)) device->sharers--;
}
