// The process's open GPUs, which equal requests share until the last user closes. Making a driver's device takes far
// longer than opening a small model.
#ifndef TERCEL_DEVICE_COMMON_SHARED_DEVICES_H
#define TERCEL_DEVICE_COMMON_SHARED_DEVICES_H

#include <stdatomic.h>

#include "base/os/os.h"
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

// The process's one instance of a library, which `create` makes on first use, and again after a fork. It is never
// destroyed: the Vulkan loader unloads the drivers with the last instance, and some can be loaded only so many times.
void *sharing_instance(void *library, void *(*create)(Arena *arena, void *context), void *context);

// The one mutex for a driver's object, whichever sessions use it. It lasts at least as long as the arena.
OsMutex *sharing_mutex(Arena *arena, void *handle);

#endif
