// The entry points of the provider for GPUs through Vulkan 1.2 or later.
#ifndef TERCEL_DEVICE_VULKAN_PROVIDER_H
#define TERCEL_DEVICE_VULKAN_PROVIDER_H

#include "device/device.h"

Device *vulkan_open(DeviceRequest request); // fails, saying what is missing, if there is no such device
int vulkan_device_count(void);              // 0 if the driver cannot be used

#endif
