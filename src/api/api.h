// The border between the public interface, which returns errors, and the library, which unwinds.
#ifndef TERCEL_API_API_H
#define TERCEL_API_API_H

#include <tercel.h>

#include "base/arena.h"

struct tercel_error {
  Error error;
};

// Returns NULL, or the error with which `body` failed.
tercel_error *api_call(void (*body)(void *context), void *context);
tercel_error *api_call_with_scratch(void (*body)(Arena *scratch, void *context), void *context);
tercel_error *api_error(const Error *error);
void api_rethrow(tercel_error *error); // accepts NULL; releases the error
// Gives `build` a new arena for an object, and destroys the arena if it fails. `build` sets *result last.
tercel_error *api_create(void (*build)(Arena *arena, void *context, void *result), void *context, void *result);

// Fails if writing to this path would replace a file that the session was opened from.
void session_check_output(Arena *scratch, const tercel_session *session, const char *path);

#endif
