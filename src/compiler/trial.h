// Device resources for timing kernels away from the user's tensors. Each is released when its arena is destroyed.
#ifndef TERCEL_COMPILER_TRIAL_H
#define TERCEL_COMPILER_TRIAL_H

#include "device/device.h"

typedef struct TrialQueue {
  Arena *arena;
  Device *device;
  Queue *queue;
} TrialQueue;

typedef enum TrialContents {
  TRIAL_UNDEFINED,
  TRIAL_ZEROS,
  // Values that are small and finite in every float type. Zeros would draw less power than real data, and so favour
  // some tile configurations.
  TRIAL_NOISE,
} TrialContents;

TrialQueue trial_queue_create(Arena *arena, Device *device);
void *trial_allocate(TrialQueue trials, size_t bytes, TrialContents contents);
Recording *trial_record(TrialQueue trials, const Program *program, Binding binding);

#endif
