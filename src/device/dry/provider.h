// The entry point of the provider that compiles for any GPU target without a device, and runs nothing.
#ifndef TERCEL_DEVICE_DRY_PROVIDER_H
#define TERCEL_DEVICE_DRY_PROVIDER_H

#include "device/device.h"

// Takes the names of target_named, and "webgpu", which has WebGPU's default limits.
Device *dry_open(DeviceRequest request);

#endif
