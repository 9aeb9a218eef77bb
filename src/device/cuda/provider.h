// The entry points of the provider for NVIDIA GPUs through the CUDA driver API.
#ifndef TERCEL_DEVICE_CUDA_PROVIDER_H
#define TERCEL_DEVICE_CUDA_PROVIDER_H

#include "device/device.h"

Device *cuda_open(DeviceRequest request); // fails, saying what is missing, if there is no such device
int cuda_device_count(void);              // 0 if the driver cannot be used

#endif
