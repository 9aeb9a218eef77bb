// Messages, memory and files for the command.
#include "support.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "system.h"

static void *required(void *memory) {
  if (memory) return memory;
  fputs("tercel: out of memory\n", stderr);
  exit(EXIT_FAILURE);
}

void *allocate(size_t count, size_t size) { return required(calloc(count ? count : 1, size)); }

void *reallocate(void *memory, size_t count, size_t size) {
  return required(count < SIZE_MAX / size ? realloc(memory, (count ? count : 1) * size) : NULL);
}

char *append_list(char *text, const char *format, va_list list) {
  va_list again;
  va_copy(again, list);
  int length = vsnprintf(NULL, 0, format, again);
  va_end(again);
  size_t start = text ? strlen(text) : 0, room = (length > 0 ? (size_t)length : 0) + 1;
  text = reallocate(text, start + room, 1);
  vsnprintf(text + start, room, format, list);
  return text;
}

char *text_of(const char *format, ...) {
  va_list list;
  va_start(list, format);
  char *text = append_list(NULL, format, list);
  va_end(list);
  return text;
}

void append(char **text, const char *format, ...) {
  va_list list;
  va_start(list, format);
  *text = append_list(*text, format, list);
  va_end(list);
}

char *escaped(const char *text, tercel_escape_form form) {
  size_t size = tercel_escape(text, form, NULL, 0) + 1;
  char *result = allocate(size, 1);
  tercel_escape(text, form, result, size);
  return result;
}

Failure checked(tercel_error *error) {
  if (!error) return NULL;
  Failure failure = text_of("%s", tercel_error_message(error));
  tercel_error_release(error);
  return failure;
}

Failure about(const char *subject, Failure failure) {
  if (!failure) return NULL;
  Failure longer = text_of("%s: %s", subject, failure);
  free(failure);
  return longer;
}

Failure read_file(const char *path, uint8_t **contents, size_t *size) {
  FILE *file = system_open(path);
  if (!file) return text_of("cannot read %s: %s", path, strerror(errno));
  uint8_t *data = NULL;
  size_t length = 0, capacity = 0;
  while (length == capacity) {
    capacity = capacity > SIZE_MAX / 4 ? SIZE_MAX : capacity * 2 + 4096;
    data = reallocate(data, capacity, 1);
    length += fread(data + length, 1, capacity - length, file);
  }
  Failure failure = ferror(file) ? text_of("cannot read %s: %s", path, strerror(errno)) : NULL;
  fclose(file);
  if (failure) {
    free(data);
    return failure;
  }
  data[length] = 0;
  *contents = data;
  *size = length;
  return NULL;
}

uint64_t little_endian(const uint8_t *bytes, int count) {
  uint64_t value = 0;
  for (int i = count - 1; i >= 0; i--) value = value << 8 | bytes[i];
  return value;
}

size_t utf8_put(uint32_t code, char bytes[4]) {
  size_t count = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
  for (size_t i = count - 1; i > 0; i--, code >>= 6) bytes[i] = (char)(0x80 | (code & 0x3F));
  bytes[0] = (char)(count == 1 ? code : 0xF00U >> count | code);
  return count;
}

double random_fraction(uint64_t *seed) {
  *seed = *seed * 6364136223846793005U + 1442695040888963407U;
  return (double)(*seed >> 11) * 0x1p-53;
}

static const char BLANKS[] = " \t\r\n";

const char *after_blanks(const char *text) { return text + strspn(text, BLANKS); }

char *trimmed(const char *start, const char *end) {
  while (start < end && strchr(BLANKS, *start)) start++;
  while (start < end && strchr(BLANKS, end[-1])) end--;
  return text_of("%.*s", (int)(end - start), start);
}

bool starts_with(const char *text, const char *prefix) { return strncmp(text, prefix, strlen(prefix)) == 0; }

bool ends_with(const char *text, const char *suffix) {
  size_t length = strlen(text), tail = strlen(suffix);
  return length >= tail && strcmp(text + length - tail, suffix) == 0;
}
