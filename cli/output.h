// What the command prints and writes. Names from models and paths go through here, so that they stay text.
#ifndef TERCEL_CLI_OUTPUT_H
#define TERCEL_CLI_OUTPUT_H

#include "support.h"

// As printf, but control characters are escaped. Only a line feed that ends the format stays.
void print(const char *format, ...) PRINTF_LIKE(1);
// Text of several lines, and a line feed. Lines after the first are indented, so none can pass for one of its own.
void print_lines(FILE *stream, const char *text);

// A file's contents, gathered so that it can be written whole. Start with (Buffer){0}.
typedef struct FileBuffer {
  char *data;
  size_t size, capacity;
} FileBuffer;

void buffer_printf(FileBuffer *buffer, const char *format, ...) PRINTF_LIKE(2);
void buffer_json(FileBuffer *buffer, const char *text); // quoted and escaped
void buffer_html(FileBuffer *buffer, const char *text, tercel_escape_form form);
Failure buffer_save(FileBuffer *buffer, const char *path); // and releases it

Failure write_file(const char *path, ByteSpan head, ByteSpan body); // see tercel_write_file

#endif
