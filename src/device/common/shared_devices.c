#include "device/common/shared_devices.h"

#include "device/common/support.h"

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
  void (*set_up)(Arena *arena, void *object, void *context);
  void *context;
} Opening;

static void open_shared(Arena *arena, void *object, void *context) {
  const Opening *opening = context;
  ((SharedDevice *)object)->arena = arena;
  opening->set_up(arena, object, opening->context);
}

static void *join_or_open(Digest key, size_t bytes, Opening opening) {
  SharedDevice *shared = join(key, NULL);
  if (shared) return shared;
  SharedDevice *fresh = object_create(bytes, open_shared, &opening);
  shared = join(key, fresh);
  if (shared != fresh) arena_destroy(fresh->arena); // another thread was faster
  return shared;
}

void *sharing_join(const char *provider, DeviceRequest request, size_t bytes,
                   void (*set_up)(Arena *arena, void *object, void *request)) {
  return join_or_open(key_of(provider, request), bytes, (Opening){set_up, &request});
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

// What is shared for each library or driver's object.
typedef struct Companion {
  SharedDevice sharing;
  void *value;
} Companion;

typedef struct Maker {
  void *(*create)(Arena *arena, void *context);
  void *context;
} Maker;

static void set_up_companion(Arena *arena, void *object, void *context) {
  const Maker *maker = context;
  ((Companion *)object)->value = maker->create(arena, maker->context);
}

static Companion *join_companion(const char *kind, const void *handle, Maker maker) {
  const uint64_t numbers[] = {os_fork_count(), (uintptr_t)handle};
  Digest key = add_text(digest_add((Digest){{0}}, numbers, sizeof numbers), kind);
  return join_or_open(key, sizeof(Companion), (Opening){set_up_companion, &maker});
}

void *sharing_instance(void *library, void *(*create)(Arena *arena, void *context), void *context) {
  return join_companion("instance", library, (Maker){create, context})->value;
}

static void *create_mutex(Arena *arena, void *unused) {
  (void)unused;
  return os_mutex_create(arena);
}

static void leave_slot(void *slot) {
  Companion *companion = *(Companion **)slot;
  if (companion) sharing_leave(&companion->sharing);
}

OsMutex *sharing_mutex(Arena *arena, void *handle) {
  Companion **slot = NEW(arena, Companion *, 1);
  arena_defer(arena, leave_slot, (void *)slot);
  *slot = join_companion("mutex", handle, (Maker){create_mutex, NULL});
  return (*slot)->value;
}
