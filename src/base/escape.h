// Keeps text from a model or a user from acting on the terminal or the JSON that it is written into.
#ifndef TERCEL_BASE_ESCAPE_H
#define TERCEL_BASE_ESCAPE_H

#include "base/arena.h"

// The values are those of tercel_escape_form.
typedef enum EscapeForm { ESCAPE_LINE, ESCAPE_LINES, ESCAPE_JSON } EscapeForm;

// As tercel_escape: writes the characters that fit and a NUL, and returns the length of the whole.
size_t escape_text(const char *text, EscapeForm form, char *buffer, size_t size);
const char *arena_escape(Arena *arena, const char *text, EscapeForm form); // the text itself, if it needs no escape

#endif
