// Tercel's devices, as the plugin offers them to ONNX Runtime.
#ifndef TERCEL_ORT_DEVICES_H
#define TERCEL_ORT_DEVICES_H

#include "task.h"

enum { MAX_DEVICES = 32, NVIDIA_VENDOR = 0x10de };

typedef struct EpDevice {
  char provider[32], index[16], name[128];
  bool is_cpu;
  bool has_cuda_pointers; // so ONNX Runtime's tensors can live in its memory
  OrtHardwareDevice *hardware;
  OrtMemoryInfo *memory_info;               // NULL if tensors are exchanged in host memory
  OrtMemoryInfo *pinned_info;               // of page-locked host memory; NULL likewise
  _Atomic(tercel_session *) tensor_session; // an empty model that owns allocations; opened at first use
  atomic_int sharers;                       // sessions in which another provider queues work on Tercel's memory
} EpDevice;

typedef struct EpDevices {
  EpDevice items[MAX_DEVICES]; // the best first
  size_t count;
} EpDevices;

void devices_find(Task *task, EpDevices *devices);
void devices_release(const OrtApi *api, EpDevices *devices);
bool memory_is_on_host(const OrtApi *api, const OrtMemoryDevice *memory);
EpDevice *devices_with_memory(const OrtApi *api, EpDevices *devices, const OrtMemoryDevice *memory); // or NULL
EpDevice *devices_owning(const OrtApi *api, EpDevices *devices, const OrtMemoryDevice *memory);      // page-locked too

tercel_options *device_options(Task *task, const EpDevice *device); // for the caller to release
tercel_session *device_tensor_session(Task *task, EpDevice *device);
// Each keeps `sharers` in step with a flag of the caller's, and may be repeated.
void device_share(EpDevice *device, atomic_bool *is_sharing);
void device_unshare(EpDevice *device, atomic_bool *is_sharing);

#endif
