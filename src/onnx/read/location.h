// Keeps the files that a model names inside its folder.
#ifndef TERCEL_ONNX_READ_LOCATION_H
#define TERCEL_ONNX_READ_LOCATION_H

#include "base/arena.h"

// The path of what the model at this path calls `location`. Fails with ERROR_FILE if that is missing, and with
// ERROR_MODEL if it lies outside.
const char *location_path(Arena *scratch, const char *model, const char *location);
const char *location_beside(Arena *arena, const char *model, const char *location); // the same path, unchecked
bool location_is_same(const char *first, const char *second);                       // "./w.bin" is "w.bin"

#endif
