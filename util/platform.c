// The clock and shared libraries, on Windows and on POSIX systems.
#ifndef _WIN32
#define _GNU_SOURCE
#endif

#include "platform.h"

#include <stdio.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>

void os_describe_error(unsigned long code, char *reason, size_t size) {
  DWORD flags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
  wchar_t wide[256];
  DWORD length = FormatMessageW(flags, NULL, code, 0, wide, ARRAYSIZE(wide), NULL);
  while (length && (wide[length - 1] == L' ' || wide[length - 1] == L'.')) wide[--length] = 0;
  if (!length || !WideCharToMultiByte(CP_UTF8, 0, wide, -1, reason, (int)size, NULL, NULL))
    snprintf(reason, size, "Windows error %lu", code);
}

void *os_open_library(const char *name, char *reason, size_t reason_size) {
  wchar_t wide[1024];
  HMODULE library = NULL;
  if (MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, name, -1, wide, ARRAYSIZE(wide)))
    library = LoadLibraryExW(wide, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS); // never the current folder
  if (!library) {
    char cause[512];
    os_describe_error(GetLastError(), cause, sizeof cause);
    snprintf(reason, reason_size, "%s: %s", name, cause);
  }
  return library;
}

void *os_open_library_beside(const char *loaded, const char *name) {
  wchar_t path[1024];
  if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, loaded, -1, path, ARRAYSIZE(path))) return NULL;
  HMODULE neighbour = GetModuleHandleW(path);
  DWORD length = neighbour ? GetModuleFileNameW(neighbour, path, ARRAYSIZE(path)) : 0;
  if (length >= ARRAYSIZE(path)) return NULL;
  while (length && path[length - 1] != L'\\') length--;
  int room = (int)(ARRAYSIZE(path) - length);
  if (!length || !MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, name, -1, path + length, room)) return NULL;
  return LoadLibraryExW(path, NULL, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}

OsFunction os_find_function(void *library, const char *name) { return (OsFunction)GetProcAddress(library, name); }

int64_t os_now_ns(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  return ticks.QuadPart / rate.QuadPart * 1000000000 + ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

#else
#include <dlfcn.h>
#include <time.h>

void *os_open_library(const char *name, char *reason, size_t reason_size) {
  void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  if (!library) snprintf(reason, reason_size, "%s", dlerror());
  return library;
}

OsFunction os_find_function(void *library, const char *name) {
  void *address = dlsym(library, name);
  OsFunction function;
  memcpy(&function, &address, sizeof function);
  return function;
}

int64_t os_now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

#endif
