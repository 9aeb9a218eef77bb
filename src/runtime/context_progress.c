// Lets the caller hear of a long run, and end it.
#include "runtime/context.h"

enum { INTERVAL_NS = 50000000 };

// The first interval of a run is quiet too, so short runs never call the listener.
static bool is_time_to_tell(Context *context) {
  int64_t now = os_now_ns();
  bool is_same_run = context->quiet_walk == context->walk;
  if (is_same_run && now < context->quiet_until_ns) return false;
  context->quiet_walk = context->walk;
  context->quiet_until_ns = now + INTERVAL_NS;
  return is_same_run;
}

static int relay(void *user, const char *stage, int64_t done, int64_t total) {
  Context *context = user;
  context_heed_cancellation(context);
  if (total) progress_report(context->progress, stage, done, total); // not each pass of a loop
  Progress listener = context->listener;
  return listener.report && is_time_to_tell(context) && listener.report(listener.user, stage, done, total);
}

Progress context_progress(Context *context) { return (Progress){relay, context}; }

void tercel_context_set_progress(tercel_context *context, tercel_progress report, void *user) {
  if (context) context->listener = (Progress){report, user};
}
