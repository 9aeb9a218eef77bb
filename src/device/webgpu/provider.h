// The entry points of the provider for GPUs through WebGPU, in a browser or on wgpu-native.
#ifndef TERCEL_DEVICE_WEBGPU_PROVIDER_H
#define TERCEL_DEVICE_WEBGPU_PROVIDER_H

#include "device/device.h"

Device *webgpu_open(DeviceRequest request); // fails, saying what is missing, if there is no such device
int webgpu_device_count(void);              // 0 if the driver cannot be used

#endif
