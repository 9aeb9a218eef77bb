// The calls of base/os/os.h in WebAssembly, with one thread and the files that the page gives.
#include "base/os/files.h"

#ifdef __wasm__

#include <string.h>

#include "base/os/web.h"
#include "base/text.h"

WEB_IMPORT(os, fileSize) double web_file_size(const char *path); // negative if there is no such file
WEB_IMPORT(os, readFile) void web_read_file(const char *path, void *to);
WEB_IMPORT(os, now) double web_milliseconds(void);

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

bool os_file_is_trusted(const OsFile *file) { return file != NULL; }
void os_file_close(OsFile *file) { (void)file; }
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

OsMutex *os_mutex_create(Arena *arena) { return arena_allocate(arena, 1, 1); }
void os_lock(OsMutex *mutex) { (void)mutex; }
void os_unlock(OsMutex *mutex) { (void)mutex; }
OsCondition *os_condition_create(Arena *arena) { return arena_allocate(arena, 1, 1); }
void os_wake_all(OsCondition *condition) { (void)condition; }

void os_wait(OsCondition *condition, OsMutex *mutex) { (void)condition, (void)mutex; }

void os_wait_at_most(OsCondition *condition, OsMutex *mutex, int64_t nanoseconds) {
  (void)condition, (void)mutex, (void)nanoseconds;
}

OsThread *os_thread_start(Arena *arena, void (*body)(void *context), void *context) {
  (void)arena, (void)body, (void)context;
  return NULL;
}

void os_thread_join(OsThread *thread) { (void)thread; }

#endif
