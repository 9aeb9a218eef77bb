// Tells the caller how far long work has come, and lets it cancel. Only the thread that the caller is on may report.
#ifndef TERCEL_BASE_PROGRESS_H
#define TERCEL_BASE_PROGRESS_H

#include <stdint.h>

#include "base/error.h"

enum { STEPS_PER_REPORT = 32 }; // of quick work, since a report may wait for an interpreter's lock

typedef struct Progress {
  int (*report)(void *user, const char *stage, int64_t done, int64_t total); // or NULL
  void *user;
} Progress;

// Fails with ERROR_CANCELLED if the caller wants that.
static inline void progress_report(Progress progress, const char *stage, int64_t done, int64_t total) {
  if (progress.report && progress.report(progress.user, stage, done, total)) fail(ERROR_CANCELLED, "cancelled");
}

#endif
