// Text that grows inside an arena. Start one with (Text){.arena = arena}.
#ifndef TERCEL_BASE_TEXT_H
#define TERCEL_BASE_TEXT_H

#include "base/arena.h"

typedef struct Text {
  Arena *arena;
  char *chars;
  size_t length, capacity;
} Text;

// Floats follow the locale here: keep them out of kernels and JSON.
void text_printf(Text *text, const char *format, ...) PRINTF_LIKE(2, 3);
const char *text_string(const Text *text);
char *arena_printf(Arena *arena, const char *format, ...) PRINTF_LIKE(2, 3);

// Ignores the case of ASCII letters, whatever the locale.
static inline bool same_word(const char *text, const char *lower) {
  for (; *text; text++, lower++)
    if ((*text >= 'A' && *text <= 'Z' ? *text - 'A' + 'a' : *text) != *lower) return false;
  return !*lower;
}

#endif
