// Every call to the operating system: posix.c and windows.c. Paths are UTF-8.
#ifndef TERCEL_BASE_OS_OS_H
#define TERCEL_BASE_OS_OS_H

#include "base/arena.h"
#include "platform.h"

typedef struct Bytes {
  const uint8_t *data;
  size_t size;
} Bytes;

// At most `size` bytes from `offset` on, which lies within them.
static inline Bytes bytes_piece(Bytes bytes, size_t offset, size_t size) {
  return (Bytes){bytes.data + offset, MIN(size, bytes.size - offset)};
}

// A file that is open for reading until it is closed or its arena is destroyed. Failures name the path and the reason.
typedef struct OsFile OsFile;
OsFile *os_file_open(Arena *arena, const char *path, size_t *size);
// Gives the bytes that the file had when it was opened, or fails. Any thread may call it.
void os_file_read(const OsFile *file, size_t offset, void *to, size_t size);
bool os_file_is_trusted(const OsFile *file); // it belongs to this user or to the administrator
void os_file_close(OsFile *file);
// A file without a name on a disk, for up to `size` bytes that would otherwise take memory. NULL if there can be none.
OsFile *os_spill_create(Arena *arena, size_t size);
bool os_spill_write(const OsFile *spill, size_t offset, Bytes bytes);

// Addresses that take no memory, and may not be touched, until they are committed. NULL on a system without pages.
void *os_reserve(Arena *arena, size_t size);
void os_commit(Bytes reserved);
void os_discard(Bytes unused);           // the whole pages among them may stop taking memory, and lose their contents
void os_prefer_huge_pages(Bytes memory); // for those that lie wholly within it, where the system has them

const char *os_environment(const char *name); // NULL if unset
int os_processor_count(void);                 // those that this process may use
void os_yield(void);
unsigned os_fork_count(void); // differs in a process that is forked after a call

// These live until their arena is destroyed.
typedef struct OsMutex OsMutex;
typedef struct OsCondition OsCondition;
OsMutex *os_mutex_create(Arena *arena);
void os_lock(OsMutex *mutex);
void os_unlock(OsMutex *mutex);
// Runs `body` with the lock held, and releases the lock also on failure.
void with_lock(OsMutex *lock, void (*body)(void *context), void *context);
OsCondition *os_condition_create(Arena *arena);
void os_wait(OsCondition *condition, OsMutex *mutex);
void os_wait_at_most(OsCondition *condition, OsMutex *mutex, int64_t nanoseconds);
void os_wake_all(OsCondition *condition);

// Returns NULL where no thread can be had: the caller then does the work itself. `body` must not fail.
typedef struct OsThread OsThread;
OsThread *os_thread_start(Arena *arena, void (*body)(void *context), void *context);
void os_thread_join(OsThread *thread);
// The same for a body that allocates nothing, and needs locks only to wait for a condition. A browser has no others.
#ifdef __wasm__
OsThread *os_worker_start(Arena *arena, void (*body)(void *context), void *context);
#else
#define os_worker_start os_thread_start
#endif

#endif
