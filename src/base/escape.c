// Replaces control characters and bad UTF-8 with escape sequences.
#include "base/escape.h"

#include <stdio.h>
#include <string.h>

#include "base/utf8.h"

enum { LONGEST_ESCAPE = 6, REPLACEMENT_CHARACTER = 0xFFFD };

// The C0 and C1 controls, Unicode's line separators, and the characters that reorder the rest of a line.
static bool is_control(int32_t code) {
  return code < ' ' || (code >= 0x7F && code <= 0x9F) || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

// Takes one character, and returns the length of what stands for it.
static size_t escape_character(Bytes *rest, EscapeForm form, char piece[LONGEST_ESCAPE + 1]) {
  const uint8_t *start = rest->data;
  int32_t code = utf8_take(rest);
  if (code == '\n' && form != ESCAPE_LINES) return (size_t)sprintf(piece, "\\n");
  if (form == ESCAPE_JSON && (code == '"' || code == '\\')) return (size_t)sprintf(piece, "\\%c", (char)code);
  if (code == '\n' || !is_control(code)) {
    memcpy(piece, start, (size_t)(rest->data - start));
    return (size_t)(rest->data - start);
  }
  if (form != ESCAPE_JSON && code < 0x80) return (size_t)sprintf(piece, "\\x%02x", *start);
  return (size_t)sprintf(piece, "\\u%04x", (uint16_t)(code == UTF8_INVALID ? REPLACEMENT_CHARACTER : code));
}

size_t escape_text(const char *text, EscapeForm form, char *buffer, size_t size) {
  size_t length = 0, written = 0;
  for (Bytes rest = {(const uint8_t *)text, strlen(text)}; rest.size;) {
    char piece[LONGEST_ESCAPE + 1];
    size_t count = escape_character(&rest, form, piece);
    length += count;
    if (length >= size) continue;
    memcpy(buffer + written, piece, count);
    written = length;
  }
  if (size) buffer[written] = 0;
  return length;
}

const char *arena_escape(Arena *arena, const char *text, EscapeForm form) {
  size_t length = escape_text(text, form, NULL, 0);
  if (length == strlen(text)) return text;
  char *escaped = NEW(arena, char, length + 1);
  escape_text(text, form, escaped, length + 1);
  return escaped;
}
