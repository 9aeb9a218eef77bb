// Messages, memory and files for the command.
#ifndef TERCEL_CLI_SUPPORT_H
#define TERCEL_CLI_SUPPORT_H

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>

#include "tercel.h"

#ifdef __MINGW32__
#define PRINTF_LIKE(index) __attribute__((format(gnu_printf, index, (index) + 1)))
#elif defined(__GNUC__)
#define PRINTF_LIKE(index) __attribute__((format(printf, index, (index) + 1)))
#else
#define PRINTF_LIKE(index)
#endif

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

// NULL on success, or else why not, as text that the caller frees.
typedef char *Failure;

#define TRY(call)                                                                                                      \
  do {                                                                                                                 \
    Failure failure_ = (call);                                                                                         \
    if (failure_) return failure_;                                                                                     \
  } while (0)

typedef struct ByteSpan {
  const uint8_t *data;
  size_t size;
} ByteSpan;

// These end the process when memory runs out. `allocate` gives zeros.
void *allocate(size_t count, size_t size);
void *reallocate(void *memory, size_t count, size_t size);
char *text_of(const char *format, ...) PRINTF_LIKE(1);
void append(char **text, const char *format, ...) PRINTF_LIKE(2); // `*text` may be NULL
char *append_list(char *text, const char *format, va_list list);
char *escaped(const char *text, tercel_escape_form form);

Failure checked(tercel_error *error);                // releases the error
Failure about(const char *subject, Failure failure); // puts "subject: " before a failure

// The contents are followed by a NUL. The caller frees them.
Failure read_file(const char *path, uint8_t **contents, size_t *size);
uint64_t little_endian(const uint8_t *bytes, int count);
size_t utf8_put(uint32_t code, char bytes[4]); // returns their number
double random_fraction(uint64_t *seed);        // from 0 to just below 1
const char *after_blanks(const char *text);
char *trimmed(const char *start, const char *end); // a copy without the blanks at either end
bool starts_with(const char *text, const char *prefix);
bool ends_with(const char *text, const char *suffix);

#endif
