// Writes files and looks after folders: os_files_posix.c, os_draft_posix.c and os_files_windows.c. Paths are UTF-8.
#ifndef TERCEL_BASE_OS_FILES_H
#define TERCEL_BASE_OS_FILES_H

#include "base/os/os.h"

// A file that is written under a temporary name, which is the path, a dot, some digits and ".tmp". It is removed with
// the arena unless it has been committed. Failures name the path and the system's reason.
typedef struct OsDraft OsDraft;
OsDraft *os_draft_create(Arena *arena, const char *path); // replaces whatever has that name, and follows no link
// For a path that the user chose. Links are followed, and a file that is replaced hands on its permissions. For a pipe,
// a device or an open descriptor such as /dev/stdout, the draft lies in the temporary folder, and committing copies it.
OsDraft *os_draft_for_output(Arena *arena, const char *path);
void os_draft_write(OsDraft *draft, uint64_t offset, Bytes bytes);
const char *os_draft_close(OsDraft *draft); // returns the temporary name
void os_draft_commit(OsDraft *draft);       // closes it, and puts it in the path's place in one step

typedef struct OsFileInfo {
  const char *name;
  int64_t bytes, age_ns; // since it was written or touched
} OsFileInfo;
typedef LIST(OsFileInfo) OsFileList;

// These do what they can, and do not say what they could not.
OsFileList os_list_files(Arena *arena, const char *folder);
void os_make_folders(Arena *scratch, const char *path);
void os_remove_file(Arena *scratch, const char *path);
void os_touch_file(Arena *scratch, const char *path);

// The absolute path of what exists, with every link followed. Fails as os_file_open does.
const char *os_real_path(Arena *arena, const char *path);
bool os_is_same_file(Arena *scratch, const char *first, const char *second); // one regular file, by any two names
const char *os_cache_folder(Arena *arena);                                   // the user's, or NULL

#endif
