// A process-wide list of reference-counted driver objects, keyed by a digest of what was asked for.
#include "device/common/shared_devices.h"

#include "base/spin_lock.h"
#include "device/common/fork_guard.h"
#include "device/common/support.h"

static SpinLock list_lock;
static SharedDevice *open_devices;

static Digest add_text(Digest key, const char *text) {
  return digest_add(key, text ? text : "", text ? strlen(text) + 1 : 1);
}

// A forked process cannot use its parent's devices.
static Digest key_of(const char *provider, DeviceRequest request) {
  const uint64_t numbers[] = {(uint64_t)request.index, os_fork_count(), (uintptr_t)request.external.device,
                              (uintptr_t)request.external.queue, request.external.queue_family};
  Digest key = add_text(digest_add((Digest){{0}}, numbers, sizeof numbers), provider);
  return add_text(add_text(key, request.target), request.limits);
}

// Joins the open device of that key, or else lists `fresh`, which may be NULL.
static SharedDevice *join(Digest key, SharedDevice *fresh) {
  spin_lock(&list_lock);
  SharedDevice *shared = open_devices;
  while (shared && (shared->is_lost || memcmp(&shared->key, &key, sizeof key) != 0)) shared = shared->next;
  if (!shared && fresh) {
    fresh->key = key;
    fresh->next = open_devices;
    shared = open_devices = fresh;
  }
  if (shared) shared->users++;
  spin_unlock(&list_lock);
  return shared;
}

typedef struct SharedSetUp {
  void (*set_up)(Arena *arena, void *object, void *context);
  void *context;
} SharedSetUp;

static void open_shared(Arena *arena, void *object, void *context) {
  const SharedSetUp *how = context;
  ((SharedDevice *)object)->arena = arena;
  how->set_up(arena, object, how->context);
}

static void *join_or_open(Digest key, size_t bytes, SharedSetUp how) {
  SharedDevice *shared = join(key, NULL);
  if (shared) return shared;
  SharedDevice *fresh = object_create(bytes, open_shared, &how);
  shared = join(key, fresh);
  if (shared != fresh) arena_destroy(fresh->arena); // another thread was faster
  return shared;
}

typedef struct DeviceJoin {
  Digest key;
  size_t bytes;
  SharedSetUp how;
  void *shared;
} DeviceJoin;

static void join_device(void *context) {
  DeviceJoin *call = context;
  call->shared = join_or_open(call->key, call->bytes, call->how);
}

void *sharing_join(const char *provider, DeviceRequest request, size_t bytes,
                   void (*set_up)(Arena *arena, void *object, void *request)) {
  DeviceJoin call = {key_of(provider, request), bytes, {set_up, &request}, NULL};
  Error error;
  if (!try_call(join_device, &call, &error)) fork_guard_rethrow(&error);
  return call.shared;
}

void sharing_leave(SharedDevice *shared) {
  spin_lock(&list_lock);
  bool is_last = --shared->users == 0;
  SharedDevice **link = &open_devices;
  while (*link && *link != shared) link = &(*link)->next;
  if (is_last) *link = shared->next;
  spin_unlock(&list_lock);
  if (is_last) arena_destroy(shared->arena);
}

// What is shared for each library or driver's object.
typedef struct SharedObject {
  SharedDevice sharing;
  void *value;
} SharedObject;

typedef struct ObjectFactory {
  void *(*create)(Arena *arena, void *context);
  void *context;
} ObjectFactory;

static void set_up_object(Arena *arena, void *object, void *context) {
  const ObjectFactory *factory = context;
  ((SharedObject *)object)->value = factory->create(arena, factory->context);
}

static SharedObject *join_object(const char *kind, const void *handle, ObjectFactory factory) {
  const uint64_t numbers[] = {os_fork_count(), (uintptr_t)handle};
  Digest key = add_text(digest_add((Digest){{0}}, numbers, sizeof numbers), kind);
  return join_or_open(key, sizeof(SharedObject), (SharedSetUp){set_up_object, &factory});
}

void *sharing_instance(void *library, void *(*create)(Arena *arena, void *context), void *context) {
  return join_object("instance", library, (ObjectFactory){create, context})->value;
}

static void *create_mutex(Arena *arena, void *unused) {
  (void)unused;
  return os_mutex_create(arena);
}

static void leave_slot(void *slot) {
  SharedObject *object = *(SharedObject **)slot;
  if (object) sharing_leave(&object->sharing);
}

OsMutex *sharing_mutex(Arena *arena, void *handle) {
  SharedObject **slot = NEW(arena, SharedObject *, 1);
  arena_defer(arena, leave_slot, (void *)slot);
  *slot = join_object("mutex", handle, (ObjectFactory){create_mutex, NULL});
  return (*slot)->value;
}
