// Formats text into an arena, and compares words.
#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

// Returns the room that the piece needs. It was appended only if that is less than the room left.
static size_t try_append(Text *text, const char *format, va_list arguments) {
  size_t room = text->capacity - text->length;
  int length = vsnprintf(room ? text->chars + text->length : NULL, room, format, arguments);
  return length < 0 ? 0 : (size_t)length;
}

static bool commit_or_grow(Text *text, size_t length) {
  if (length < text->capacity - text->length) {
    text->length += length;
    return true;
  }
  size_t capacity = MAX(text->capacity * 2, text->length + length + 1);
  char *chars = NEW(text->arena, char, capacity);
  if (text->length) memcpy(chars, text->chars, text->length);
  text->chars = chars;
  text->capacity = capacity;
  return false;
}

void text_printf(Text *text, const char *format, ...) {
  size_t length;
  do {
    va_list arguments;
    va_start(arguments, format);
    length = try_append(text, format, arguments);
    va_end(arguments);
  } while (!commit_or_grow(text, length));
}

const char *text_string(const Text *text) { return text->chars ? text->chars : ""; }

char *arena_printf(Arena *arena, const char *format, ...) {
  Text text = {.arena = arena};
  size_t length;
  do {
    va_list arguments;
    va_start(arguments, format);
    length = try_append(&text, format, arguments);
    va_end(arguments);
  } while (!commit_or_grow(&text, length));
  return text.chars;
}
