// The entry point of the provider that runs a GPU target's kernels in the checking interpreter. Only builds with
// TERCEL_INTERPRETER have it.
#ifndef TERCEL_DEVICE_INTERPRETER_PROVIDER_H
#define TERCEL_DEVICE_INTERPRETER_PROVIDER_H

#include "device/device.h"

Device *interpreter_open(DeviceRequest request);

#endif
