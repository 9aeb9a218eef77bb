// Passes the progress of a run to the caller's callbacks, and checks for cancellation.
#include "runtime/context/context.h"

enum { INTERVAL_NS = 50000000 };

// The first interval of a run is quiet too, so short runs never call the listener.
static bool interval_has_passed(Context *context) {
  int64_t now = os_now_ns();
  bool is_same_run = context->progress.quiet_run == context->counters.runs;
  if (is_same_run && now < context->progress.quiet_until_ns) return false;
  context->progress.quiet_run = context->counters.runs;
  context->progress.quiet_until_ns = now + INTERVAL_NS;
  return is_same_run;
}

static int relay(void *user, const char *stage, int64_t done, int64_t total) {
  Context *context = user;
  run_check_cancelled(context);
  if (total) progress_report(context->progress.warm_up, stage, done, total); // not each pass of a loop
  Progress listener = context->progress.listener;
  return listener.report && interval_has_passed(context) && listener.report(listener.user, stage, done, total);
}

Progress run_progress(Context *context) { return (Progress){relay, context}; }

void run_progress_set_listener(Context *context, Progress listener) { context->progress.listener = listener; }
void run_progress_set_warm_up(Context *context, Progress warm_up) { context->progress.warm_up = warm_up; }

void run_set_cancelled(Context *context, bool is_cancelled) {
  atomic_store_explicit(&context->progress.is_cancelled, is_cancelled, memory_order_relaxed);
}

void run_check_cancelled(Context *context) {
  if (atomic_load_explicit(&context->progress.is_cancelled, memory_order_relaxed))
    fail(ERROR_CANCELLED, "the run is cancelled");
}
