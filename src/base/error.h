// Errors unwind to the nearest try_call. Whatever is alive at that moment belongs to an arena or to an object whose
// teardown copes with partial set-up, so nothing leaks. Never fail while holding a lock.
#ifndef TERCEL_BASE_ERROR_H
#define TERCEL_BASE_ERROR_H

#include <stdbool.h>

#if defined(__GNUC__) && !defined(_WIN32)
#define PRINTF_LIKE(position, first) __attribute__((format(printf, position, first)))
#elif defined(__GNUC__)
#define PRINTF_LIKE(position, first) __attribute__((format(gnu_printf, position, first)))
#else
#define PRINTF_LIKE(position, first)
#endif

// The values are those of tercel_code.
typedef enum ErrorCode {
  ERROR_ARGUMENT = 1,
  ERROR_FILE = 2,
  ERROR_MODEL = 3,
  ERROR_UNSUPPORTED = 4,
  ERROR_DEVICE = 5,
  ERROR_MEMORY = 6,
  ERROR_INTERNAL = 7,
  ERROR_CANCELLED = 8,
} ErrorCode;

typedef struct Error {
  ErrorCode code;
  char message[8192];
} Error;

// Returns false, with `error` filled in, if `body` fails.
bool try_call(void (*body)(void *context), void *context, Error *error);

_Noreturn void fail(ErrorCode code, const char *format, ...) PRINTF_LIKE(2, 3);
_Noreturn void rethrow(const Error *error);

#define REQUIRE_ARGUMENT(pointer, name) ((pointer) ? (void)0 : fail(ERROR_ARGUMENT, "%s is NULL", name))

// States an invariant of Tercel's own. Bad input deserves a message instead.
#ifdef __wasm__ // the conditions' text would be a hundredth of the download
#define CHECK(condition) ((condition) ? (void)0 : fail_check(__FILE_NAME__, __LINE__))
_Noreturn void fail_check(const char *file, int line);
#else
#define CHECK(condition)                                                                                               \
  ((condition) ? (void)0 : fail(ERROR_INTERNAL, "internal error in %s: expected %s", __func__, #condition))
#endif

#endif
