// Takes the trace of a traversal, and replays it.
#include "runtime/context/context.h"

void trace_begin(Context *context) {
  ReplayTrace *trace = &context->trace;
  trace->is_valid = true;
  trace->transfers.count = 0;
  trace->instance = NULL;
}

void trace_add_transfer(Context *context, Transfer transfer) {
  if (context->trace.is_valid) LIST_PUSH(context->arena, &context->trace.transfers, transfer);
}

void trace_add_launch(Context *context, const CacheEntry *entry, unsigned version, ShapeInstance *instance) {
  ReplayTrace *trace = &context->trace;
  trace->transfers_before_launch = trace->transfers.count;
  trace->instance = instance;
  trace->entry = entry;
  trace->version = version;
}

// A growing value has another length in each run.
void trace_end(Context *context) { context->trace.is_valid &= context->trace.instance && !context->growth.is_present; }

void trace_invalidate(Context *context) { context->trace.is_valid = false; }

// The run that makes a shape hot must traverse the graph, and so must the first after a new variant has appeared.
static bool is_current(const ReplayTrace *trace) {
  return trace->is_valid && atomic_load_explicit(&trace->entry->version, memory_order_relaxed) == trace->version &&
         trace->instance->runs_until_hot != 1;
}

bool trace_replay(Context *context) {
  const ReplayTrace *trace = &context->trace;
  if (!is_current(trace) || !context_weights_are_current(context)) return false;
  int next = 0;
  while (next < trace->transfers_before_launch) run_queue_enqueue(context, &trace->transfers.items[next++]);
  run_queue_launch(context, trace->instance->recording, NULL);
  while (next < trace->transfers.count) run_queue_enqueue(context, &trace->transfers.items[next++]);
  shape_instance_count_run(trace->instance);
  return true;
}
