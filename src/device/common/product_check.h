// A short check of a GPU's newer instructions: one matmul of small whole numbers, through the whole compiler.
#ifndef TERCEL_DEVICE_COMMON_PRODUCT_CHECK_H
#define TERCEL_DEVICE_COMMON_PRODUCT_CHECK_H

#include "device/device.h"

typedef struct ProductCheck {
  DType element, scale; // float16 or float8 without a scale, or a block-scaled format
  bool needs_tma;       // the kernel is the best of those that load by TMA, and not the best of all
} ProductCheck;

// Fails with ERROR_DEVICE if the product is wrong. `compile` stands for the device's own.
void product_check_run(Device *device, ProductCheck check, Program *(*compile)(Device *device, Plan *plan));

#endif
