// Weights that the caller gives by name, when a session opens or while it lives.
#ifndef TERCEL_RUNTIME_SUPPLY_H
#define TERCEL_RUNTIME_SUPPLY_H

#include "runtime/session.h"

// Puts the weights that the options give into the model, and fails if any is then missing.
void session_supply_weights(Session *session, const tercel_options *options);
// Checks all the values before it changes any. No run may be in progress.
void session_replace_weights(Session *session, size_t count, const char *const *names, Value *const *values);

#endif
