// The calls of base/os/files.h on Windows.
#include "base/os/files.h"

#ifdef _WIN32

#include <stdlib.h>
#include <string.h>

#include "base/os/windows.h"
#include "base/text.h"

enum { LONGEST_PATH = 32768, COPY_BYTES = 1 << 16 };
static const DWORD SHARE_ALL = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

struct OsDraft {
  Arena *arena;
  const char *path, *temporary;
  const wchar_t *wide_target, *wide_temporary; // the target is the path with its links followed
  HANDLE file;
  HANDLE existing; // what the path named before; it stays open only if it is a pipe or a device
  bool exists, is_output;
};

static _Noreturn void cannot_write(const OsDraft *draft) {
  char reason[512];
  os_describe_error(GetLastError(), reason, sizeof reason);
  fail(ERROR_FILE, "cannot write %s: %s", draft->path, reason);
}

static void discard(void *context) {
  const OsDraft *draft = context;
  if (draft->file != INVALID_HANDLE_VALUE) CloseHandle(draft->file);
  if (draft->existing != INVALID_HANDLE_VALUE) CloseHandle(draft->existing);
  if (draft->exists) DeleteFileW(draft->wide_temporary);
}

static const char *narrow_path(Arena *arena, const wchar_t *wide) {
  int size = WideCharToMultiByte(CP_UTF8, 0, wide, -1, NULL, 0, NULL, NULL);
  char *path = NEW(arena, char, size + 1);
  WideCharToMultiByte(CP_UTF8, 0, wide, -1, path, size, NULL, NULL);
  return path;
}

static OsDraft *new_draft(Arena *arena, const char *path) {
  OsDraft *draft = NEW(arena, OsDraft, 1);
  *draft = (OsDraft){.arena = arena, .path = path, .wide_target = widen_path(arena, path)};
  draft->file = draft->existing = INVALID_HANDLE_VALUE;
  arena_defer(arena, discard, draft);
  return draft;
}

static void open_temporary(OsDraft *draft, const char *stem, void *permissions) {
  SECURITY_ATTRIBUTES security = {sizeof security, permissions, FALSE};
  while (draft->file == INVALID_HANDLE_VALUE) {
    draft->temporary =
        arena_printf(draft->arena, "%s.%lu%lld.tmp", stem, GetCurrentProcessId(), (long long)os_now_ns());
    draft->wide_temporary = widen_path(draft->arena, draft->temporary);
    draft->file = CreateFileW(draft->wide_temporary, GENERIC_READ | GENERIC_WRITE, 0, &security, CREATE_NEW,
                              FILE_ATTRIBUTE_NORMAL, NULL);
    if (draft->file == INVALID_HANDLE_VALUE && GetLastError() != ERROR_FILE_EXISTS) cannot_write(draft);
  }
  draft->exists = true;
}

OsDraft *os_draft_create(Arena *arena, const char *path) {
  OsDraft *draft = new_draft(arena, path);
  open_temporary(draft, path, NULL);
  return draft;
}

// NULL where the file is new, or its file system has no permissions.
static void *permissions_of(Arena *arena, const wchar_t *path) {
  DWORD size = 0;
  GetFileSecurityW(path, DACL_SECURITY_INFORMATION, NULL, 0, &size);
  void *permissions = NEW(arena, char, size);
  return size && GetFileSecurityW(path, DACL_SECURITY_INFORMATION, permissions, size, &size) ? permissions : NULL;
}

OsDraft *os_draft_for_output(Arena *arena, const char *path) {
  OsDraft *draft = new_draft(arena, path);
  draft->is_output = true;
  wchar_t *found = NEW(arena, wchar_t, LONGEST_PATH);
  draft->existing = CreateFileW(draft->wide_target, GENERIC_WRITE, SHARE_ALL, NULL, OPEN_EXISTING, 0, NULL);
  if (draft->existing == INVALID_HANDLE_VALUE) {
    if (GetLastError() != ERROR_FILE_NOT_FOUND) cannot_write(draft);
    open_temporary(draft, path, NULL);
  } else if (GetFileType(draft->existing) != FILE_TYPE_DISK) {
    if (!GetTempPathW(LONGEST_PATH, found)) cannot_write(draft);
    open_temporary(draft, arena_printf(arena, "%stercel", narrow_path(arena, found)), NULL);
  } else {
    DWORD length = GetFinalPathNameByHandleW(draft->existing, found, LONGEST_PATH, VOLUME_NAME_DOS);
    if (length && length < LONGEST_PATH) draft->wide_target = found;
    CloseHandle(draft->existing);
    draft->existing = INVALID_HANDLE_VALUE;
    open_temporary(draft, narrow_path(arena, draft->wide_target), permissions_of(arena, draft->wide_target));
  }
  return draft;
}

static void write_all(const OsDraft *draft, HANDLE file, Bytes bytes) {
  for (size_t done = 0; done < bytes.size;) {
    DWORD written = 0;
    if (!WriteFile(file, bytes.data + done, (DWORD)MIN(bytes.size - done, 1 << 30), &written, NULL))
      cannot_write(draft);
    done += written;
  }
}

static void seek(const OsDraft *draft, uint64_t offset) {
  if (!SetFilePointerEx(draft->file, (LARGE_INTEGER){.QuadPart = (LONGLONG)offset}, NULL, FILE_BEGIN))
    cannot_write(draft);
}

void os_draft_write(OsDraft *draft, uint64_t offset, Bytes bytes) {
  seek(draft, offset);
  write_all(draft, draft->file, bytes);
}

const char *os_draft_close(OsDraft *draft) {
  HANDLE file = draft->file;
  draft->file = INVALID_HANDLE_VALUE;
  if (file != INVALID_HANDLE_VALUE && !CloseHandle(file)) cannot_write(draft);
  return draft->temporary;
}

static void copy_to_stream(OsDraft *draft) {
  uint8_t *block = NEW(draft->arena, uint8_t, COPY_BYTES);
  seek(draft, 0);
  for (DWORD size = 1; size;) {
    if (!ReadFile(draft->file, block, COPY_BYTES, &size, NULL)) cannot_write(draft);
    write_all(draft, draft->existing, (Bytes){block, size});
  }
}

void os_draft_commit(OsDraft *draft) {
  if (draft->existing != INVALID_HANDLE_VALUE) {
    copy_to_stream(draft);
    return;
  }
  if (draft->is_output && draft->file != INVALID_HANDLE_VALUE && !FlushFileBuffers(draft->file)) cannot_write(draft);
  os_draft_close(draft);
  if (!MoveFileExW(draft->wide_temporary, draft->wide_target, MOVEFILE_REPLACE_EXISTING)) cannot_write(draft);
  draft->exists = false;
}

static int64_t joined(DWORD high, DWORD low) { return (int64_t)((uint64_t)high << 32 | low); }
static int64_t ticks(FILETIME time) { return joined(time.dwHighDateTime, time.dwLowDateTime); }
static void close_search(void *search) { FindClose(search); }

OsFileList os_list_files(Arena *arena, const char *folder) {
  OsFileList files = {0};
  WIN32_FIND_DATAW found;
  HANDLE search = FindFirstFileW(widen_path(arena, arena_printf(arena, "%s/*", folder)), &found);
  if (search == INVALID_HANDLE_VALUE) return files;
  arena_defer(arena, close_search, search);
  FILETIME now;
  GetSystemTimeAsFileTime(&now);
  do {
    OsFileInfo file = {narrow_path(arena, found.cFileName), joined(found.nFileSizeHigh, found.nFileSizeLow),
                       MIN(ticks(now) - ticks(found.ftLastWriteTime), INT64_MAX / 100) * 100};
    if (!(found.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY)) LIST_PUSH(arena, &files, file);
  } while (FindNextFileW(search, &found));
  return files;
}

void os_make_folders(Arena *scratch, const char *path) {
  for (size_t end = 1; path[end - 1]; end++)
    if (path[end] == '/' || path[end] == '\\' || !path[end])
      CreateDirectoryW(widen_path(scratch, arena_printf(scratch, "%.*s", (int)end, path)), NULL);
}

void os_remove_file(Arena *scratch, const char *path) { DeleteFileW(widen_path(scratch, path)); }

void os_touch_file(Arena *scratch, const char *path) {
  HANDLE file = CreateFileW(widen_path(scratch, path), FILE_WRITE_ATTRIBUTES, SHARE_ALL, NULL, OPEN_EXISTING, 0, NULL);
  if (file == INVALID_HANDLE_VALUE) return;
  FILETIME now;
  GetSystemTimeAsFileTime(&now);
  SetFileTime(file, NULL, NULL, &now);
  CloseHandle(file);
}

const char *os_real_path(Arena *arena, const char *path) {
  wchar_t *real = NEW(arena, wchar_t, LONGEST_PATH);
  HANDLE file =
      CreateFileW(widen_path(arena, path), 0, SHARE_ALL, NULL, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, NULL);
  // Not every volume has a drive letter.
  DWORD length = file == INVALID_HANDLE_VALUE ? 0 : GetFinalPathNameByHandleW(file, real, LONGEST_PATH, VOLUME_NAME_NT);
  char reason[512];
  if (!length) os_describe_error(GetLastError(), reason, sizeof reason);
  if (file != INVALID_HANDLE_VALUE) CloseHandle(file);
  if (!length || length >= LONGEST_PATH) fail(ERROR_FILE, "cannot read %s: %s", path, length ? "too long" : reason);
  return narrow_path(arena, real);
}

// A pipe is not opened, as that would use up its connection.
static bool identify(Arena *scratch, const char *path, BY_HANDLE_FILE_INFORMATION *info) {
  if (!strncmp(path, "\\\\.\\pipe\\", 9)) return false;
  HANDLE file = CreateFileW(widen_path(scratch, path), 0, SHARE_ALL, NULL, OPEN_EXISTING, 0, NULL);
  if (file == INVALID_HANDLE_VALUE) return false;
  bool is_known = GetFileType(file) == FILE_TYPE_DISK && GetFileInformationByHandle(file, info);
  CloseHandle(file);
  return is_known;
}

bool os_is_same_file(Arena *scratch, const char *first, const char *second) {
  BY_HANDLE_FILE_INFORMATION a, b;
  return identify(scratch, first, &a) && identify(scratch, second, &b) &&
         a.dwVolumeSerialNumber == b.dwVolumeSerialNumber &&
         joined(a.nFileIndexHigh, a.nFileIndexLow) == joined(b.nFileIndexHigh, b.nFileIndexLow);
}

const char *os_cache_folder(Arena *arena) {
  const wchar_t *folder = _wgetenv(L"LOCALAPPDATA");
  return folder && *folder ? narrow_path(arena, folder) : NULL;
}

#endif
