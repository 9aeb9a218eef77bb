// The entry points of the CPU provider.
#ifndef TERCEL_DEVICE_CPU_DEVICE_H
#define TERCEL_DEVICE_CPU_DEVICE_H

#include "device/cpu/simd/simd.h"
#include "device/device.h"

Device *cpu_open(DeviceRequest request); // chooses the widest microkernels that the processor runs
// The sets that this processor has, from the best on, and then NULL.
const Simd *cpu_instruction_set(int rank);
Device *cpu_open_with(const Simd *simd, int threads);

#endif
