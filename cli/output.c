// What the command prints and writes.
#include "output.h"

#include <stdlib.h>
#include <string.h>

void print(const char *format, ...) {
  va_list list;
  va_start(list, format);
  char *text = append_list(NULL, format, list);
  va_end(list);
  bool ends_line = ends_with(format, "\n");
  text[strlen(text) - ends_line] = 0;
  char *safe = escaped(text, TERCEL_ESCAPE_LINE);
  printf("%s%s", safe, ends_line ? "\n" : "");
  free(safe);
  free(text);
}

void print_lines(FILE *stream, const char *text) {
  char *safe = escaped(text, TERCEL_ESCAPE_LINES);
  for (const char *line = safe; *line;) {
    size_t length = strcspn(line, "\n");
    fprintf(stream, "%s%.*s\n", line == safe ? "" : "  ", (int)length, line);
    line += length + (line[length] != 0);
  }
  free(safe);
}

void buffer_printf(FileBuffer *buffer, const char *format, ...) {
  va_list list;
  va_start(list, format);
  char *text = append_list(NULL, format, list);
  va_end(list);
  size_t size = strlen(text);
  if (buffer->size + size >= buffer->capacity) {
    buffer->capacity = 2 * (buffer->size + size) + 1;
    buffer->data = reallocate(buffer->data, buffer->capacity, 1);
  }
  memcpy(buffer->data + buffer->size, text, size + 1);
  buffer->size += size;
  free(text);
}

void buffer_json(FileBuffer *buffer, const char *text) {
  char *inside = escaped(text, TERCEL_ESCAPE_JSON);
  buffer_printf(buffer, "\"%s\"", inside);
  free(inside);
}

Failure buffer_save(FileBuffer *buffer, const char *path) {
  Failure failure = write_file(path, (ByteSpan){(const uint8_t *)buffer->data, buffer->size}, (ByteSpan){0});
  free(buffer->data);
  *buffer = (FileBuffer){0};
  return failure;
}

Failure write_file(const char *path, ByteSpan head, ByteSpan body) {
  fflush(stdout); // the path may lead there
  return checked(tercel_write_file(path, 2, (const void *[]){head.data, body.data}, (size_t[]){head.size, body.size}));
}

void buffer_html(FileBuffer *buffer, const char *text, tercel_escape_form form) {
  char *safe = escaped(text, form);
  for (const char *at = safe; *at; at++) buffer_printf(buffer, strchr("<>&'\"", *at) ? "&#%d;" : "%c", *at);
  free(safe);
}
