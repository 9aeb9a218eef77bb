// The process's open GPUs, which equal requests share until the last user closes. Making a driver's device takes far
// longer than opening a small model.
#ifndef TERCEL_DEVICE_SHARING_H
#define TERCEL_DEVICE_SHARING_H

#include <stdatomic.h>

#include "device/device.h"

// The first member of what is shared.
typedef struct SharedDevice {
  Arena *arena;
  Digest key;
  atomic_bool is_lost; // new users must not be given it
  int users;
  struct SharedDevice *next;
} SharedDevice;

// Adds a user to the provider's device for this request. If there is none, one is made as by object_create, and
// `set_up` gets the request. It must leave the first member alone.
void *sharing_join(const char *provider, DeviceRequest request, size_t bytes,
                   void (*set_up)(Arena *arena, void *object, void *request));
void sharing_leave(SharedDevice *shared);

#endif
