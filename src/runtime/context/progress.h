// Lets the caller follow a long run, and cancel it.
#ifndef TERCEL_RUNTIME_CONTEXT_PROGRESS_H
#define TERCEL_RUNTIME_CONTEXT_PROGRESS_H

#include "runtime/session.h"

typedef struct RunProgress {
  atomic_bool is_cancelled;
  Progress warm_up;                  // the callback of a warm-up in progress
  Progress listener;                 // the caller's callback for long runs, which is called at intervals
  int64_t quiet_run, quiet_until_ns; // within that traversal, it is not called before this time
} RunProgress;

Progress run_progress(Context *context); // for long work in a run; it also fails once the run is cancelled
void run_progress_set_listener(Context *context, Progress listener);
void run_progress_set_warm_up(Context *context, Progress warm_up);
void run_set_cancelled(Context *context, bool is_cancelled); // any thread may call this
void run_check_cancelled(Context *context);                  // fails if it is

#endif
