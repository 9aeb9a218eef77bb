// The fast path of a run. When a traversal launched a single segment, its trace holds the transfers and the recording
// that it enqueued. While the bindings stay the same, the next run enqueues them again and takes no decision.
#ifndef TERCEL_RUNTIME_CONTEXT_TRACE_H
#define TERCEL_RUNTIME_CONTEXT_TRACE_H

#include "runtime/context/launch.h"
#include "runtime/transfer.h"

typedef struct ReplayTrace {
  bool is_valid; // during a traversal: nothing so far forbids a replay
  LIST(Transfer) transfers;
  int transfers_before_launch;
  ShapeInstance *instance; // which holds the recording
  const CacheEntry *entry; // of the segment
  unsigned version;        // of that entry when the trace was taken
} ReplayTrace;

void trace_begin(Context *context);
void trace_add_transfer(Context *context, Transfer transfer);
void trace_add_launch(Context *context, const CacheEntry *entry, unsigned version, ShapeInstance *instance);
void trace_end(Context *context);
// Makes the next run traverse the graph. Call it when bindings or addresses change, and during a traversal when the
// host computes or decides anything that a replay would leave out.
void trace_invalidate(Context *context);
bool trace_replay(Context *context); // false, doing nothing, if this run must traverse the graph

#endif
