// The operating system calls of base/os/os.h on Windows.
#include "base/os/os.h"

#ifdef _WIN32

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/os/windows.h"

enum { THREAD_STACK_BYTES = 8 << 20 }; // the compiler keeps shapes on the stack

// MinGW's own sine and cosine use the x87's instructions, which are wrong for large angles. These are the system's.
#if defined(__MINGW64__) && defined(__x86_64__) && !defined(_UCRT)
extern double (*__imp_sin)(double), (*__imp_cos)(double);
double sin(double angle) { return __imp_sin(angle); }
double cos(double angle) { return __imp_cos(angle); }
float sinf(float angle) { return (float)__imp_sin(angle); }
float cosf(float angle) { return (float)__imp_cos(angle); }
#endif

const wchar_t *widen_path(Arena *arena, const char *path) {
  int length = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, NULL, 0);
  if (!length) fail(ERROR_FILE, "cannot use %s: the path is not UTF-8", path);
  wchar_t *wide = NEW(arena, wchar_t, length);
  MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length);
  return wide;
}

struct OsFile {
  const char *path;
  HANDLE handle;
};

static _Noreturn void cannot_read(const OsFile *file) {
  char reason[512];
  os_describe_error(GetLastError(), reason, sizeof reason);
  fail(ERROR_FILE, "cannot read %s: %s", file->path, reason);
}

void os_file_close(OsFile *file) {
  if (file->handle != INVALID_HANDLE_VALUE) CloseHandle(file->handle);
  file->handle = INVALID_HANDLE_VALUE;
}

static void close_file(void *file) { os_file_close(file); }

// Without FILE_SHARE_WRITE, nobody can write to the file while it is open.
OsFile *os_file_open(Arena *arena, const char *path, size_t *size) {
  OsFile *file = NEW(arena, OsFile, 1);
  *file = (OsFile){arena_copy(arena, path, strlen(path) + 1), INVALID_HANDLE_VALUE};
  arena_defer(arena, close_file, file);
  file->handle = CreateFileW(widen_path(arena, path), GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL,
                             OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, NULL);
  LARGE_INTEGER length;
  if (file->handle == INVALID_HANDLE_VALUE || !GetFileSizeEx(file->handle, &length)) cannot_read(file);
  if ((uint64_t)length.QuadPart > SIZE_MAX / 2)
    fail(ERROR_FILE, "cannot read %s: it is too large for this address space", path);
  *size = (size_t)length.QuadPart;
  return file;
}

void os_file_read(const OsFile *file, size_t offset, void *to, size_t size) {
  for (size_t done = 0; done < size;) {
    uint64_t at = (uint64_t)offset + done;
    OVERLAPPED place = {.Offset = (DWORD)at, .OffsetHigh = (DWORD)(at >> 32)};
    DWORD count = 0;
    if (!ReadFile(file->handle, (char *)to + done, (DWORD)MIN(size - done, 1 << 30), &count, &place) || !count)
      cannot_read(file);
    done += count;
  }
}

OsFile *os_spill_create(Arena *arena, size_t size) { return (void)arena, (void)size, NULL; }
bool os_spill_write(const OsFile *spill, size_t offset, Bytes bytes) {
  return (void)spill, (void)offset, (void)bytes, false;
}

// Who may write to a folder is up to its access list, which under a user's profile admits no other user.
bool os_file_is_trusted(const OsFile *file) { return file != NULL; }

static void release_addresses(void *data) { VirtualFree(data, 0, MEM_RELEASE); }

void *os_reserve(Arena *arena, size_t size) {
  void *data = VirtualAlloc(NULL, size, MEM_RESERVE, PAGE_NOACCESS);
  if (!data) fail(ERROR_MEMORY, "cannot reserve %zu bytes of addresses: Windows error %lu", size, GetLastError());
  arena_defer(arena, release_addresses, data);
  return data;
}

void os_prefer_huge_pages(Bytes memory) { (void)memory; }

void os_discard(Bytes unused) { (void)unused; } // the heap returns large blocks by itself

void os_commit(Bytes reserved) {
  if (!VirtualAlloc((void *)reserved.data, reserved.size, MEM_COMMIT, PAGE_READWRITE))
    fail(ERROR_MEMORY, "out of memory: cannot have %zu bytes: Windows error %lu", reserved.size, GetLastError());
}

const char *os_environment(const char *name) { return getenv(name); }

int os_processor_count(void) {
  DWORD_PTR allowed = 0, present = 0;
  int count = 0;
  if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present))
    for (; allowed; allowed &= allowed - 1) count++;
  return count ? count : MAX((int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS), 1);
}

void os_yield(void) { SwitchToThread(); }
unsigned os_fork_count(void) { return 0; }

struct OsMutex {
  SRWLOCK handle;
};

OsMutex *os_mutex_create(Arena *arena) {
  OsMutex *mutex = NEW(arena, OsMutex, 1);
  InitializeSRWLock(&mutex->handle);
  return mutex;
}

void os_lock(OsMutex *mutex) { AcquireSRWLockExclusive(&mutex->handle); }
void os_unlock(OsMutex *mutex) { ReleaseSRWLockExclusive(&mutex->handle); }

struct OsCondition {
  CONDITION_VARIABLE handle;
};

OsCondition *os_condition_create(Arena *arena) {
  OsCondition *condition = NEW(arena, OsCondition, 1);
  InitializeConditionVariable(&condition->handle);
  return condition;
}

void os_wait(OsCondition *condition, OsMutex *mutex) {
  SleepConditionVariableSRW(&condition->handle, &mutex->handle, INFINITE, 0);
}

void os_wait_at_most(OsCondition *condition, OsMutex *mutex, int64_t nanoseconds) {
  SleepConditionVariableSRW(&condition->handle, &mutex->handle, (DWORD)ceil_div(nanoseconds, 1000000), 0);
}

void os_wake_all(OsCondition *condition) { WakeAllConditionVariable(&condition->handle); }

struct OsThread {
  HANDLE handle;
  void (*body)(void *context);
  void *context;
};

static DWORD WINAPI enter_thread(void *argument) {
  const OsThread *thread = argument;
  thread->body(thread->context);
  return 0;
}

OsThread *os_thread_start(Arena *arena, void (*body)(void *context), void *context) {
  OsThread *thread = NEW(arena, OsThread, 1);
  thread->body = body;
  thread->context = context;
  thread->handle =
      CreateThread(NULL, THREAD_STACK_BYTES, enter_thread, thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  return thread->handle ? thread : NULL;
}

void os_thread_join(OsThread *thread) {
  WaitForSingleObject(thread->handle, INFINITE);
  CloseHandle(thread->handle);
}

#endif
