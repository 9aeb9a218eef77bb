// What the files of Windows calls share.
#ifndef TERCEL_BASE_OS_WINDOWS_H
#define TERCEL_BASE_OS_WINDOWS_H

#include "base/arena.h"
#include "platform.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

const wchar_t *widen_path(Arena *arena, const char *path);
#endif

#endif
