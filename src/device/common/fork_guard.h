// Keeps a forked child away from graphics drivers that its parent has started and that cannot serve it. Vulkan and
// WebGPU share this state, because wgpu-native runs on the same Vulkan drivers.
#ifndef TERCEL_DEVICE_COMMON_FORK_GUARD_H
#define TERCEL_DEVICE_COMMON_FORK_GUARD_H

#include <stdint.h>

#include "base/error.h"

enum { VENDOR_AMD = 0x1002, VENDOR_APPLE = 0x106B, VENDOR_INTEL = 0x8086, VENDOR_NVIDIA = 0x10DE }; // PCI vendor IDs

// Call it for each device that a driver lists: by then that driver has started in this process.
void fork_guard_note_vendor(uint32_t vendor);
// Call it before the first call into the loader. It fails if an ancestor started a driver that is known not to survive
// a fork. `api` names the provider in the message.
void fork_guard_check(const char *api);
// Passes on an error from opening a device. If an ancestor started any driver, it adds the fork as the likely cause.
_Noreturn void fork_guard_rethrow(const Error *error);

#endif
