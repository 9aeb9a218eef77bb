// Starts and ends runs. A run either replays the trace of the last one or traverses the graph, one segment or host
// operator at a time.
#ifndef TERCEL_RUNTIME_CONTEXT_RUN_H
#define TERCEL_RUNTIME_CONTEXT_RUN_H

#include "runtime/session.h"

typedef struct RunState {
  bool is_pending; // it has been started and not yet waited for
  bool is_profiling;
  int64_t traversal; // counts the runs that traversed the graph
  int64_t steps;     // segments and host operators so far in this traversal
} RunState;

// RUN_CHAINED only queues the run, behind others that may be in flight. All that is bound must be on the device, and
// the caller waits for the queue itself and sets the lengths of growing values.
typedef enum RunPhase { RUN_START, RUN_WAIT, RUN_WHOLE, RUN_CHAINED } RunPhase;

// Returns false, with `error` filled in, on failure; the context is then ready for another run. Starting a run first
// waits for the one before it.
bool run_try(Context *context, RunPhase phase, Error *error);
void run_advance(Context *context, RunPhase phase);       // the same, but it fails
void run_profile(Context *context);                       // a whole run that times each kernel
void run_forget(Context *context);                        // waits for the last run, and releases its values and outputs
void run_nodes(Context *context, const OnnxGraph *graph); // within a traversal: the main graph or a subgraph

#endif
