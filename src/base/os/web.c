// The calls of base/os/os.h in WebAssembly, with the files and the workers that the page gives.
#include "base/os/files.h"

#ifdef __wasm__

#include <stdatomic.h>
#include <string.h>

#include "base/os/web.h"
#include "base/text.h"

WEB_IMPORT(os, fileSize) double web_file_size(const char *path); // negative if there is no such file
WEB_IMPORT(os, readFile) void web_read_file(const char *path, void *to);
WEB_IMPORT(os, now) double web_milliseconds(void);
// In a worker: sleeps unless the count has changed since this call last returned there. Elsewhere it does nothing.
WEB_IMPORT(os, sleep) void web_sleep(atomic_int *count);

struct OsFile {
  const char *path;
  size_t size;
};

OsFile *os_file_open(Arena *arena, const char *path, size_t *size) {
  double bytes = web_file_size(path);
  if (bytes < 0) fail(ERROR_FILE, "cannot read %s: the option externalData has no such path", path);
  if (bytes > SIZE_MAX / 2)
    fail(ERROR_MEMORY, "cannot read %s: it has %.0f bytes, and WebAssembly takes files of under 2 GiB", path, bytes);
  *size = (size_t)bytes;
  return arena_copy(arena, &(OsFile){arena_printf(arena, "%s", path), *size}, sizeof(OsFile));
}

// Nothing can be reserved, so files are read whole.
void os_file_read(const OsFile *file, size_t offset, void *to, size_t size) {
  CHECK(!offset && size == file->size);
  web_read_file(file->path, to);
}

OsFile *os_spill_create(Arena *arena, size_t size) { return (void)arena, (void)size, NULL; }
bool os_spill_write(const OsFile *spill, size_t offset, Bytes bytes) {
  return (void)spill, (void)offset, (void)bytes, false;
}

bool os_file_is_trusted(const OsFile *file) { return file != NULL; }
void os_file_close(OsFile *file) { (void)file; }
void os_prefer_huge_pages(Bytes memory) { (void)memory; }

void os_discard(Bytes unused) { (void)unused; }
void os_commit(Bytes reserved) { (void)reserved; }

void *os_reserve(Arena *arena, size_t size) {
  (void)arena, (void)size;
  return NULL;
}

// There are no links, and "." is the root.
const char *os_real_path(Arena *arena, const char *path) {
  return arena_printf(arena, "/%s", strcmp(path, ".") ? path : "");
}

const char *os_environment(const char *name) {
  (void)name;
  return NULL;
}

int64_t os_now_ns(void) { return (int64_t)(web_milliseconds() * 1e6); }
int os_processor_count(void) { return 1; }
void os_yield(void) {}
unsigned os_fork_count(void) { return 0; }

// Only workers wait, and web_sleep misses no waking, so locks have nothing to guard. All conditions share one count.
static atomic_int wakings;

OsMutex *os_mutex_create(Arena *arena) { return arena_allocate(arena, 1, 1); }
void os_lock(OsMutex *mutex) { (void)mutex; }
void os_unlock(OsMutex *mutex) { (void)mutex; }
OsCondition *os_condition_create(Arena *arena) { return arena_allocate(arena, 1, 1); }

void os_wake_all(OsCondition *condition) {
  (void)condition;
  atomic_fetch_add(&wakings, 1);
  __builtin_wasm_memory_atomic_notify((int *)&wakings, UINT32_MAX);
}

void os_wait(OsCondition *condition, OsMutex *mutex) {
  (void)condition, (void)mutex;
  web_sleep(&wakings);
}

void os_wait_at_most(OsCondition *condition, OsMutex *mutex, int64_t nanoseconds) {
  (void)condition, (void)mutex, (void)nanoseconds;
}

// The C library is built for one thread, so no other may allocate.
OsThread *os_thread_start(Arena *arena, void (*body)(void *context), void *context) {
  (void)arena, (void)body, (void)context;
  return NULL;
}

enum { MAX_WORKERS = 63 }; // web/src/threads.js starts no more

struct OsThread {
  void (*body)(void *context);
  void *context;
  atomic_bool is_busy;
};

static OsThread workers[MAX_WORKERS];
static atomic_int worker_count;

WEB_IMPORT(os, ready) void web_worker_is_ready(void);

// What each worker of the page runs, until it is terminated.
void tercel_web_serve(void) {
  OsThread *self = &workers[atomic_fetch_add(&worker_count, 1)];
  web_worker_is_ready();
  for (;; atomic_store(&self->is_busy, false)) {
    while (!atomic_load(&self->is_busy)) web_sleep(&wakings);
    self->body(self->context);
  }
}

OsThread *os_worker_start(Arena *arena, void (*body)(void *context), void *context) {
  (void)arena;
  for (OsThread *worker = workers; worker < workers + worker_count; worker++) {
    if (atomic_load(&worker->is_busy)) continue;
    worker->body = body;
    worker->context = context;
    atomic_store(&worker->is_busy, true);
    os_wake_all(NULL);
    return worker;
  }
  return NULL;
}

// A page's own thread may not sleep.
void os_thread_join(OsThread *thread) {
  while (atomic_load(&thread->is_busy)) {
  }
}

#endif
