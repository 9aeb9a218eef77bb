#include "device/sharing.h"

#include "device/support.h"

// Held for a few instructions at a time.
static atomic_flag list_lock = ATOMIC_FLAG_INIT;
static SharedDevice *open_devices;

static void lock_list(void) {
  while (atomic_flag_test_and_set(&list_lock)) os_yield();
}

static void unlock_list(void) { atomic_flag_clear(&list_lock); }

static Digest add_text(Digest key, const char *text) {
  return digest_add(key, text ? text : "", text ? strlen(text) + 1 : 1);
}

// A forked process cannot use its parent's devices.
static Digest key_of(const char *provider, DeviceRequest request) {
  const uint64_t numbers[] = {(uint64_t)request.index,         os_fork_count(),       (uintptr_t)request.vulkan.device,
                              (uintptr_t)request.vulkan.queue, request.vulkan.family, (uintptr_t)request.webgpu};
  Digest key = add_text(digest_add((Digest){{0}}, numbers, sizeof numbers), provider);
  return add_text(add_text(key, request.target), request.limits);
}

// Joins the open device of that key, or else lists `fresh`, which may be NULL.
static SharedDevice *join(Digest key, SharedDevice *fresh) {
  lock_list();
  SharedDevice *shared = open_devices;
  while (shared && (shared->is_lost || memcmp(&shared->key, &key, sizeof key) != 0)) shared = shared->next;
  if (!shared && fresh) {
    fresh->key = key;
    fresh->next = open_devices;
    shared = open_devices = fresh;
  }
  if (shared) shared->users++;
  unlock_list();
  return shared;
}

typedef struct Opening {
  DeviceRequest request;
  void (*set_up)(Arena *arena, void *object, void *request);
} Opening;

static void open_device(Arena *arena, void *object, void *context) {
  Opening *opening = context;
  ((SharedDevice *)object)->arena = arena;
  opening->set_up(arena, object, &opening->request);
}

void *sharing_join(const char *provider, DeviceRequest request, size_t bytes,
                   void (*set_up)(Arena *arena, void *object, void *request)) {
  Digest key = key_of(provider, request);
  SharedDevice *shared = join(key, NULL);
  if (shared) return shared;
  SharedDevice *fresh = object_create(bytes, open_device, &(Opening){request, set_up});
  shared = join(key, fresh);
  if (shared != fresh) arena_destroy(fresh->arena); // another thread was faster
  return shared;
}

void sharing_leave(SharedDevice *shared) {
  lock_list();
  bool is_last = --shared->users == 0;
  SharedDevice **link = &open_devices;
  while (*link && *link != shared) link = &(*link)->next;
  if (is_last) *link = shared->next;
  unlock_list();
  if (is_last) arena_destroy(shared->arena);
}
