// Opens the CPU with given kernels. cpu_open, in device/device.h, chooses them itself.
#ifndef TERCEL_DEVICE_CPU_DEVICE_H
#define TERCEL_DEVICE_CPU_DEVICE_H

#include "device/cpu/simd/simd.h"
#include "device/device.h"

Device *cpu_open_with(const Simd *simd, int threads);

#endif
