// Reads files, and finds memory or room on a disk for them, on POSIX systems: see base/os/os.h.
#ifndef _WIN32
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#endif

#include "base/os/os.h"

#if !defined(_WIN32) && !defined(__wasm__)

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/vfs.h>
#endif

#include "base/text.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

// An open descriptor keeps a file readable after it is renamed, replaced or deleted. But a model may have a file for
// each tensor, and a process often has only 1,024 descriptors, so further files are opened anew for each read.
enum { MAX_HELD_DESCRIPTORS = 256 };
static atomic_int held_descriptors;

static const char HAS_CHANGED[] =
    "it has been written to since it was opened, and its old contents are needed: open it again";

struct OsFile {
  const char *path, *real_path;
  int descriptor; // or -1
  bool is_spill;
  struct stat status;
};

static int open_for_reading(const char *path) {
  return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // opening a pipe would otherwise wait for a writer
}

void os_file_close(OsFile *file) {
  if (file->descriptor < 0) return;
  close(file->descriptor);
  file->descriptor = -1;
  atomic_fetch_sub(&held_descriptors, 1);
}

static void close_file(void *file) { os_file_close(file); }

static const char *reason_to_refuse(OsFile *file) {
  if (file->descriptor < 0 || fstat(file->descriptor, &file->status)) return strerror(errno);
  if (S_ISDIR(file->status.st_mode)) return "it is a folder";
  if (!S_ISREG(file->status.st_mode)) return "it is not a regular file";
  return (uint64_t)file->status.st_size > SIZE_MAX / 2 ? "it is too large for this address space" : NULL;
}

OsFile *os_file_open(Arena *arena, const char *path, size_t *size) {
  OsFile *file = NEW(arena, OsFile, 1);
  *file = (OsFile){.path = arena_printf(arena, "%s", path), .descriptor = -1};
  arena_defer(arena, close_file, file);
  file->descriptor = open_for_reading(path);
  bool is_one_too_many = file->descriptor >= 0 && atomic_fetch_add(&held_descriptors, 1) >= MAX_HELD_DESCRIPTORS;
  const char *reason = reason_to_refuse(file);
  if (reason) fail(ERROR_FILE, "cannot read %s: %s", path, reason);
  char *real_path = realpath(path, NULL); // a file that has no name, such as a memfd, can only be held
  if (real_path) arena_defer(arena, free, real_path);
  file->real_path = real_path;
  if (is_one_too_many && real_path) os_file_close(file);
  *size = (size_t)file->status.st_size;
  return file;
}

bool os_file_is_trusted(const OsFile *file) { return file->status.st_uid == geteuid() || !file->status.st_uid; }

static bool same_time(struct timespec a, struct timespec b) { return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec; }
static bool same_inode(const struct stat *a, const struct stat *b) {
  return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

// A writer may put the time of modification back, as `cp -p` does, but not the time of the last change of status. That
// one also moves when the file is linked, renamed or given other permissions, which leave the contents alone.
static bool is_unchanged(const OsFile *file, int descriptor) {
  const struct stat *then = &file->status;
  struct stat now, named;
  if (fstat(descriptor, &now) || !same_inode(&now, then)) return false;
  if (now.st_size != then->st_size || !same_time(now.st_mtim, then->st_mtim)) return false;
  return same_time(now.st_ctim, then->st_ctim) || now.st_nlink != then->st_nlink || now.st_mode != then->st_mode ||
         now.st_uid != then->st_uid || now.st_gid != then->st_gid ||
         (file->real_path && (stat(file->real_path, &named) || !same_inode(&named, then)));
}

// A write moves the file's times before it changes its bytes, so it is enough to look after reading.
static const char *read_unchanged(const OsFile *file, int descriptor, size_t offset, char *to, size_t size) {
  for (size_t done = 0; done < size;) {
    ssize_t count = pread(descriptor, to + done, MIN(size - done, 1 << 30), (off_t)(offset + done));
    if (count < 0 && errno != EINTR) return strerror(errno);
    if (!count) return HAS_CHANGED;
    done += (size_t)MAX(count, 0);
  }
  return file->is_spill || is_unchanged(file, descriptor) ? NULL : HAS_CHANGED;
}

void os_file_read(const OsFile *file, size_t offset, void *to, size_t size) {
  int descriptor = file->descriptor < 0 ? open_for_reading(file->real_path) : file->descriptor;
  const char *reason = descriptor < 0 ? strerror(errno) : read_unchanged(file, descriptor, offset, to, size);
  if (descriptor >= 0 && descriptor != file->descriptor) close(descriptor);
  if (reason) fail(ERROR_FILE, "cannot read %s: %s", file->path, reason);
}

#ifdef __linux__
// A file system in memory would only hide the bytes, and a write beyond the process's limit would raise a signal.
static bool has_room_on_disk(const char *folder, size_t size) {
  enum { TMPFS = 0x01021994, LEFT_FREE = 1 << 30 };
  struct statfs system;
  struct rlimit limit;
  return !statfs(folder, &system) && system.f_type != TMPFS &&
         (uint64_t)system.f_bavail * (uint64_t)system.f_bsize > (uint64_t)size + LEFT_FREE &&
         !getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur >= size;
}

OsFile *os_spill_create(Arena *arena, size_t size) {
  const char *folder = os_environment("TMPDIR");
  if (!folder || !*folder) folder = "/var/tmp";
  if (held_descriptors >= MAX_HELD_DESCRIPTORS / 2 || !has_room_on_disk(folder, size)) return NULL;
  OsFile *file = NEW(arena, OsFile, 1);
  *file = (OsFile){.path = arena_printf(arena, "%s/tercelXXXXXX", folder), .descriptor = -1, .is_spill = true};
  arena_defer(arena, close_file, file);
  file->descriptor = mkostemp((char *)file->path, O_CLOEXEC);
  if (file->descriptor < 0) return NULL;
  atomic_fetch_add(&held_descriptors, 1);
  unlink(file->path);
  return file;
}
#else
OsFile *os_spill_create(Arena *arena, size_t size) { return (void)arena, (void)size, NULL; }
#endif

bool os_spill_write(const OsFile *spill, size_t offset, Bytes bytes) {
  return pwrite(spill->descriptor, bytes.data, bytes.size, (off_t)offset) == (ssize_t)bytes.size;
}

static void unmap(void *resource) {
  const Bytes *range = resource;
  munmap((void *)range->data, range->size);
}

void os_prefer_huge_pages(Bytes memory) {
#ifdef MADV_HUGEPAGE
  enum { HUGE_PAGE = 1 << 21 };
  size_t before = -(uintptr_t)memory.data % HUGE_PAGE;
  if (memory.size >= before + HUGE_PAGE)
    madvise((void *)(memory.data + before), (memory.size - before) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#else
  (void)memory;
#endif
}

void *os_reserve(Arena *arena, size_t size) {
  Bytes *range = NEW(arena, Bytes, 1);
  void *data = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) fail(ERROR_MEMORY, "cannot reserve %zu bytes of addresses: %s", size, strerror(errno));
  *range = (Bytes){data, size};
  arena_defer(arena, unmap, range);
  os_prefer_huge_pages((Bytes){data, size}); // page faults would otherwise take longer than the reading
  return data;
}

void os_discard(Bytes unused) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE), before = -(uintptr_t)unused.data % page;
  if (unused.size > before)
    madvise((void *)(unused.data + before), (unused.size - before) / page * page, MADV_DONTNEED);
}

void os_commit(Bytes reserved) {
  size_t before = (uintptr_t)reserved.data % (size_t)sysconf(_SC_PAGESIZE);
  if (mprotect((void *)(reserved.data - before), before + reserved.size, PROT_READ | PROT_WRITE))
    fail(ERROR_MEMORY, "out of memory: cannot have %zu bytes: %s", reserved.size, strerror(errno));
}

#endif
