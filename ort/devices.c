// Lists the devices that Tercel itself finds, since ONNX Runtime often finds no GPU in a container.
#include "devices.h"

#include <stdio.h>

static void add_device(Task *task, EpDevice *device, const tercel_device *listed) {
  int index = listed->index;
  snprintf(device->provider, sizeof device->provider, "%s", listed->provider);
  snprintf(device->index, sizeof device->index, "%d", index);
  snprintf(device->name, sizeof device->name, "%s", listed->name);
  device->is_cpu = !strcmp(listed->provider, "cpu");
  device->has_cuda_pointers = !strncmp(listed->target, "sm_", 3);
  OrtHardwareDeviceType type = device->is_cpu ? OrtHardwareDeviceType_CPU : OrtHardwareDeviceType_GPU;
  (void)ORT_CALL(task,
                 GetEpApi()->CreateHardwareDevice(type, device->has_cuda_pointers ? NVIDIA_VENDOR : 0, (uint32_t)index,
                                                  device->has_cuda_pointers ? "NVIDIA" : "", NULL, &device->hardware));
  // The name and the vendor are those of ONNX Runtime's CUDA provider, so programs written for it find this memory.
  if (!device->has_cuda_pointers) return;
  (void)ORT_CALL(task, CreateMemoryInfo_V2("Cuda", OrtMemoryInfoDeviceType_GPU, NVIDIA_VENDOR, index,
                                           OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator, &device->memory_info));
  (void)ORT_CALL(task,
                 CreateMemoryInfo_V2("CudaPinned", OrtMemoryInfoDeviceType_GPU, NVIDIA_VENDOR, index,
                                     OrtDeviceMemoryType_HOST_ACCESSIBLE, 0, OrtDeviceAllocator, &device->pinned_info));
}

void devices_find(Task *task, EpDevices *devices) {
  tercel_devices *list = NULL;
  if (!TERCEL_CALL(task, tercel_devices_list(&list))) return;
  for (const tercel_device *listed;
       devices->count < MAX_DEVICES && (listed = tercel_devices_item(list, devices->count));)
    add_device(task, &devices->items[devices->count++], listed);
  tercel_devices_release(list);
}

void devices_release(const OrtApi *api, EpDevices *devices) {
  for (EpDevice *device = devices->items; device < devices->items + devices->count; device++) {
    tercel_session_release(device->tensor_session);
    if (device->memory_info) api->ReleaseMemoryInfo(device->memory_info);
    if (device->pinned_info) api->ReleaseMemoryInfo(device->pinned_info);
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
  return memory_is_on_host(api, memory) ? NULL : devices_owning(api, devices, memory);
}

EpDevice *devices_owning(const OrtApi *api, EpDevices *devices, const OrtMemoryDevice *memory) {
  const OrtEpApi *ep = api->GetEpApi();
  if (ep->MemoryDevice_GetDeviceType(memory) != OrtMemoryInfoDeviceType_GPU ||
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
