// Targets by name, for compiling without the device.
#ifndef TERCEL_TARGET_NAMED_H
#define TERCEL_TARGET_NAMED_H

#include "target/target.h"

// A typical NVIDIA card, such as sm_86, or an imagined Vulkan device with a tier and a subgroup size, such as khr_64. A
// tier alone has subgroups of 32.
Target target_named(const char *name);

#endif
