// Keeps a GPU from its idle states by giving it a little work whenever a period has passed without a run.
#ifndef TERCEL_RUNTIME_KEEP_WARM_H
#define TERCEL_RUNTIME_KEEP_WARM_H

#include "runtime/session.h"

void keep_warm_start(Session *session, int64_t period_ns); // it ends with the session

#endif
