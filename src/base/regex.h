// Regular expressions in RE2's syntax, without flags and Unicode classes. Matching takes linear time.
#ifndef TERCEL_BASE_REGEX_H
#define TERCEL_BASE_REGEX_H

#include "base/os/os.h"

typedef struct Regex Regex;

Regex *regex_compile(Arena *arena, Bytes pattern);
bool regex_matches(Regex *regex, Bytes text); // the whole of it
// Finds the first match from `*start` on, and the longest of those that start there. It tries each start in turn.
bool regex_search(Regex *regex, Bytes text, size_t *start, size_t *end);

#endif
