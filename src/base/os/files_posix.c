// The calls of base/os/files.h on POSIX systems, but for the drafts.
#ifndef _WIN32
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#endif

#include "base/os/files.h"

#ifndef _WIN32

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/text.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define CACHE_IN_HOME "Library/Caches"
#else
#define CACHE_IN_HOME ".cache"
#endif

static void close_folder(void *folder) { closedir(folder); }
static int64_t nanoseconds(struct timespec time) { return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec; }

OsFileList os_list_files(Arena *arena, const char *folder) {
  OsFileList files = {0};
  DIR *listing = opendir(folder);
  if (!listing) return files;
  arena_defer(arena, close_folder, listing);
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  for (const struct dirent *entry; (entry = readdir(listing));) {
    struct stat status;
    if (fstatat(dirfd(listing), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) || !S_ISREG(status.st_mode)) continue;
    const char *name = arena_printf(arena, "%s", entry->d_name);
    LIST_PUSH(arena, &files, (OsFileInfo){name, status.st_size, nanoseconds(now) - nanoseconds(status.st_mtim)});
  }
  return files;
}

void os_make_folders(Arena *scratch, const char *path) {
  for (size_t end = 1; path[end - 1]; end++)
    if (path[end] == '/' || !path[end]) mkdir(arena_printf(scratch, "%.*s", (int)end, path), 0700);
}

void os_remove_file(Arena *scratch, const char *path) {
  (void)scratch;
  unlink(path);
}

void os_touch_file(Arena *scratch, const char *path) {
  (void)scratch;
  utimensat(AT_FDCWD, path, NULL, 0);
}

const char *os_real_path(Arena *arena, const char *path) {
  char real[PATH_MAX];
  if (!realpath(path, real)) fail(ERROR_FILE, "cannot read %s: %s", path, strerror(errno));
  return arena_printf(arena, "%s", real);
}

bool os_is_same_file(Arena *scratch, const char *first, const char *second) {
  (void)scratch;
  struct stat a, b;
  return !stat(first, &a) && !stat(second, &b) && S_ISREG(a.st_mode) && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

const char *os_cache_folder(Arena *arena) {
  const char *chosen = os_environment("XDG_CACHE_HOME"), *home = os_environment("HOME");
  if (chosen && *chosen == '/') return arena_printf(arena, "%s", chosen);
  return home && *home ? arena_printf(arena, "%s/" CACHE_IN_HOME, home) : NULL;
}

#endif
