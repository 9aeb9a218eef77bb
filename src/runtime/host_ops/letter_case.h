// Changes the case of UTF-8 text by Unicode's simple mappings, which give one letter for each.
#ifndef TERCEL_RUNTIME_HOST_OPS_LETTER_CASE_H
#define TERCEL_RUNTIME_HOST_OPS_LETTER_CASE_H

#include "base/arena.h"
#include "base/os/os.h"

Bytes change_case(Arena *arena, Bytes text, bool to_upper); // bytes that are not UTF-8 stay as they are

#endif
