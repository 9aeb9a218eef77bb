// The calls to the operating system that the library and the command share: the clock and shared libraries.
#ifndef TERCEL_UTIL_PLATFORM_H
#define TERCEL_UTIL_PLATFORM_H

#include <stddef.h>
#include <stdint.h>

int64_t os_now_ns(void); // monotonic

// `name` is UTF-8. Returns NULL and writes the reason if the library cannot be opened. It is never unloaded.
void *os_open_library(const char *name, char *reason, size_t reason_size);
typedef void (*OsFunction)(void);
OsFunction os_find_function(void *library, const char *name); // NULL if the library lacks it

#ifdef _WIN32
// Opens a library from the folder of one that is loaded, or returns NULL. Both names are UTF-8.
void *os_open_library_beside(const char *loaded, const char *name);
// Writes the system's message for a result of GetLastError, as UTF-8.
void os_describe_error(unsigned long code, char *reason, size_t size);
#endif

#endif
