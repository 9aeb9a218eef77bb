// The drafts of base/os/files.h on POSIX systems.
#ifndef _WIN32
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#endif

#include "base/os/files.h"

#ifndef _WIN32

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/xattr.h>
#endif

#include "base/text.h"

enum { MAX_LINKS = 40, LONGEST_STEM = 200, COPY_BYTES = 1 << 16 };

struct OsDraft {
  Arena *arena;
  const char *path, *target, *temporary; // the target is the path with its links followed
  int file;                              // the temporary one
  int stream;                            // open while the draft is copied to it
  bool exists, is_output, is_for_stream;
};

static _Noreturn void cannot_write(const OsDraft *draft) {
  fail(ERROR_FILE, "cannot write %s: %s", draft->path, strerror(errno));
}

static void discard(void *context) {
  const OsDraft *draft = context;
  if (draft->file >= 0) close(draft->file);
  if (draft->stream >= 0) close(draft->stream);
  if (draft->exists) unlink(draft->temporary);
}

static OsDraft *new_draft(Arena *arena, const char *path) {
  OsDraft *draft = NEW(arena, OsDraft, 1);
  *draft = (OsDraft){.arena = arena, .path = path, .target = path, .file = -1, .stream = -1};
  arena_defer(arena, discard, draft);
  return draft;
}

static int folder_length(const char *path) { return strrchr(path, '/') ? (int)(strrchr(path, '/') - path) + 1 : 0; }

static void open_temporary(OsDraft *draft, const char *stem, mode_t mode) {
  while (draft->file < 0) {
    draft->temporary = arena_printf(draft->arena, "%.*s.%ld%lld.tmp", folder_length(stem) + LONGEST_STEM, stem,
                                    (long)getpid(), (long long)os_now_ns());
    draft->file = open(draft->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (draft->file < 0 && errno != EEXIST)
      fail(ERROR_FILE, "cannot write %s: no file can be made in %.*s.: %s", draft->path, folder_length(stem), stem,
           strerror(errno));
  }
  draft->exists = true;
}

OsDraft *os_draft_create(Arena *arena, const char *path) {
  OsDraft *draft = new_draft(arena, path);
  open_temporary(draft, path, 0666);
  return draft;
}

// The descriptor that a path such as /dev/fd/1 names, or -1. Whatever it leads to must be written through it: a new
// file in its place would not reach whoever holds it, and opening it again would lose the position.
static int descriptor_named(const char *path) {
  const char *name = path + folder_length(path);
  if (strncmp(path, "/dev/fd/", 8) != 0 && strncmp(path, "/proc/self/fd/", 14) != 0) return -1;
  return *name && !name[strspn(name, "0123456789")] ? (int)MIN(strtol(name, NULL, 10), INT_MAX) : -1;
}

// Unlike realpath, this also follows a link to a file that does not exist yet.
static const char *follow_links(Arena *arena, const char *path) {
  char link[PATH_MAX];
  for (int count = 0; count < MAX_LINKS && descriptor_named(path) < 0; count++) {
    ssize_t length = readlink(path, link, sizeof link);
    if (length <= 0) break;
    path = arena_printf(arena, "%.*s%.*s", *link == '/' ? 0 : folder_length(path), path, (int)length, link);
  }
  return path;
}

static void copy_access_list(const OsDraft *draft) {
#ifdef __linux__
  static const char NAME[] = "system.posix_acl_access";
  void *list = NEW(draft->arena, char, XATTR_SIZE_MAX);
  ssize_t size = getxattr(draft->target, NAME, list, XATTR_SIZE_MAX);
  if (size < 0) fremovexattr(draft->file, NAME); // one that the folder handed down
  if (size >= 0 && fsetxattr(draft->file, NAME, list, (size_t)size, 0)) cannot_write(draft);
#else
  (void)draft;
#endif
}

// Only root may keep the owner. If the group cannot be kept either, the new one gets no more than everybody has.
static void copy_permissions(const OsDraft *draft, const struct stat *old) {
  mode_t mode = old->st_mode & 0777;
  if (fchown(draft->file, old->st_uid, old->st_gid) && fchown(draft->file, (uid_t)-1, old->st_gid))
    mode &= 0707 | mode << 3;
  copy_access_list(draft);
  fchmod(draft->file, mode); // fails on file systems that have no permissions
}

OsDraft *os_draft_for_output(Arena *arena, const char *path) {
  OsDraft *draft = new_draft(arena, path);
  draft->is_output = true;
  struct stat old;
  bool replaces = !stat(path, &old);
  if (!replaces && (errno != ENOENT || !*path)) cannot_write(draft);
  if (replaces && S_ISDIR(old.st_mode)) fail(ERROR_FILE, "cannot write %s: it is a folder", path);
  draft->target = follow_links(arena, path);
  draft->is_for_stream = replaces && (!S_ISREG(old.st_mode) || descriptor_named(draft->target) >= 0);
  if (draft->is_for_stream) {
    const char *folder = os_environment("TMPDIR");
    open_temporary(draft, arena_printf(arena, "%s/tercel", folder && *folder ? folder : "/tmp"), 0600);
    return draft;
  }
  if (replaces && faccessat(AT_FDCWD, path, W_OK, AT_EACCESS)) cannot_write(draft);
  open_temporary(draft, draft->target, replaces ? 0600 : 0666);
  if (replaces) copy_permissions(draft, &old);
  return draft;
}

static void write_all(const OsDraft *draft, int file, Bytes bytes) {
  for (size_t done = 0; done < bytes.size;) {
    ssize_t written = write(file, bytes.data + done, MIN(bytes.size - done, 1 << 30));
    if (written < 0 && errno != EINTR) cannot_write(draft);
    done += (size_t)MAX(written, 0);
  }
}

void os_draft_write(OsDraft *draft, uint64_t offset, Bytes bytes) {
  if (lseek(draft->file, (off_t)offset, SEEK_SET) < 0) cannot_write(draft);
  write_all(draft, draft->file, bytes);
}

const char *os_draft_close(OsDraft *draft) {
  int file = draft->file;
  draft->file = -1;
  if (file >= 0 && close(file)) cannot_write(draft);
  return draft->temporary;
}

// The temporary file is removed first, as a pipe whose reader has gone ends the process.
static void copy_to_stream(OsDraft *draft) {
  draft->file = open(os_draft_close(draft), O_RDONLY | O_CLOEXEC);
  if (draft->file < 0) cannot_write(draft);
  draft->exists = unlink(draft->temporary) != 0;
  int named = descriptor_named(draft->target);
  draft->stream = named >= 0 ? fcntl(named, F_DUPFD_CLOEXEC, 0) : open(draft->path, O_WRONLY | O_NOCTTY | O_CLOEXEC);
  if (draft->stream < 0) cannot_write(draft);
  uint8_t *block = NEW(draft->arena, uint8_t, COPY_BYTES);
  for (ssize_t size; (size = read(draft->file, block, COPY_BYTES));) {
    if (size < 0) cannot_write(draft);
    write_all(draft, draft->stream, (Bytes){block, (size_t)size});
  }
}

void os_draft_commit(OsDraft *draft) {
  if (draft->is_for_stream) {
    copy_to_stream(draft);
    return;
  }
  // Without this, a power cut could leave the name on a file whose contents never reached the disk.
  if (draft->is_output && draft->file >= 0 && fsync(draft->file) && errno != EINVAL) cannot_write(draft);
  if (rename(os_draft_close(draft), draft->target)) cannot_write(draft);
  draft->exists = false;
}

#endif
