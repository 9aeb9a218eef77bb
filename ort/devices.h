// Tercel's devices, as the plugin offers them to ONNX Runtime.
#ifndef TERCEL_ORT_DEVICES_H
#define TERCEL_ORT_DEVICES_H

#include "task.h"

enum { MAX_DEVICES = 32, NVIDIA_VENDOR = 0x10de };

typedef struct Device {
  char provider[32], index[16], name[128];
  bool is_cpu;
  bool has_addresses; // its memory goes by CUDA's pointers, so ONNX Runtime's tensors can lie in it
  OrtHardwareDevice *hardware;
  OrtMemoryInfo *memory_info;       // NULL if tensors are exchanged in host memory
  _Atomic(tercel_session *) holder; // of tensors that belong to no model; opened at first use
  atomic_int sharers;               // sessions in which another provider queues work on Tercel's memory
} Device;

typedef struct Devices {
  Device items[MAX_DEVICES]; // the best first
  size_t count;
} Devices;

void devices_find(Task *task, Devices *devices);
void devices_release(const OrtApi *api, Devices *devices);
bool memory_is_on_host(const OrtApi *api, const OrtMemoryDevice *memory);
Device *devices_with_memory(const OrtApi *api, Devices *devices, const OrtMemoryDevice *memory); // or NULL

tercel_options *device_options(Task *task, const Device *device); // for the caller to release
tercel_session *device_holder(Task *task, Device *device);
// Each keeps `sharers` in step with a flag of the caller's, and may be repeated.
void device_share(Device *device, atomic_bool *is_sharing);
void device_unshare(Device *device, atomic_bool *is_sharing);

#endif
