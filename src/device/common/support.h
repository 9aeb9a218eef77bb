// Helpers that the CUDA, Vulkan and WebGPU drivers share.
#ifndef TERCEL_DEVICE_COMMON_SUPPORT_H
#define TERCEL_DEVICE_COMMON_SUPPORT_H

#include "device/device.h"

// Returns an object that `set_up` has filled in, inside an arena of its own. On failure the arena is destroyed.
void *object_create(size_t bytes, void (*set_up)(Arena *arena, void *object, void *context), void *context);
// Whether a run on these buffers leaves its inputs as they were.
bool run_is_repeatable(const Plan *plan, const Memory *buffers);
// Device memory that a recording owns, such as its split-K scratch and counters.
typedef struct OwnBlock {
  Memory memory;
  size_t bytes;
} OwnBlock;

// Returns whether the block had to be replaced by a larger one.
bool own_block_reserve(Device *device, OwnBlock *own, int64_t needed);

typedef struct LimitRule {
  const char *name;
  int least, most;
} LimitRule;

// Reads the option `limits`, which may be NULL, into the values of those that it names.
void limits_parse(const char *text, const LimitRule *rules, int count, int *values);
double median_of(double *values, int count); // sorts them

#endif
