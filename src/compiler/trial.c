// Queues, memory and recordings that last as long as an arena.
#include "compiler/trial.h"

#include "base/table.h"

enum { PATTERN_WORDS = 1 << 18 };

// Holds one of the three, or none if making it failed.
typedef struct TrialResource {
  Device *device;
  Queue *queue;
  void *block;
  Recording *recording;
} TrialResource;

static void release(void *context) {
  const TrialResource *resource = context;
  const DeviceOps *ops = resource->device->ops;
  if (resource->recording) ops->recording_destroy(resource->recording);
  if (resource->block) ops->release(resource->device, resource->block);
  if (resource->queue) ops->queue_destroy(resource->queue);
}

static TrialResource *add_resource(Arena *arena, Device *device) {
  TrialResource *resource = NEW(arena, TrialResource, 1);
  resource->device = device;
  arena_defer(arena, release, resource);
  return resource;
}

TrialQueue trial_queue_create(Arena *arena, Device *device) {
  TrialResource *resource = add_resource(arena, device);
  resource->queue = device->ops->queue_create(device, NULL);
  return (TrialQueue){arena, device, resource->queue};
}

void *trial_allocate(TrialQueue trials, size_t bytes, TrialContents contents) {
  TrialResource *resource = add_resource(trials.arena, trials.device);
  resource->block = trials.device->ops->allocate(trials.device, MAX(bytes, 1));
  if (contents == TRIAL_UNDEFINED) return resource->block;
  size_t count = MIN(bytes / sizeof(uint16_t) + 1, PATTERN_WORDS), chunk = count * sizeof(uint16_t);
  uint16_t *words = NEW(trials.arena, uint16_t, count);
  for (uint32_t i = 0; contents == TRIAL_NOISE && i < count; i++)
    words[i] = (uint16_t)((hash_bytes(0, &i, sizeof i) & 0x8737) | 0x3000);
  for (size_t at = 0; at < bytes; at += chunk)
    trials.device->ops->upload(trials.queue, (Memory){resource->block, at}, words, MIN(chunk, bytes - at));
  return resource->block;
}

Recording *trial_record(TrialQueue trials, const Program *program, Binding binding) {
  TrialResource *resource = add_resource(trials.arena, trials.device);
  return resource->recording = trials.device->ops->record(trials.queue, program, binding);
}
