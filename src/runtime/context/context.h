// An execution context: the state of one run at a time, and what it keeps so that the next run is faster.
//
// A context is made of parts. Any file may read a part, but only the file that is named beside it changes it.
#ifndef TERCEL_RUNTIME_CONTEXT_CONTEXT_H
#define TERCEL_RUNTIME_CONTEXT_CONTEXT_H

#include "runtime/context/bindings.h"
#include "runtime/context/dispatch.h"
#include "runtime/context/growth.h"
#include "runtime/context/memory.h"
#include "runtime/context/outputs.h"
#include "runtime/context/progress.h"
#include "runtime/context/queue.h"
#include "runtime/context/run.h"
#include "runtime/context/slots.h"
#include "runtime/context/trace.h"

// Statistics for reports. Each part counts its own events.
typedef struct RunCounters {
  int64_t runs, replays, recordings, rebinds, allocations;
} RunCounters;

struct tercel_context {
  // These are fixed when the context is created.
  Arena *arena;
  Session *session;
  const Device *device;
  RunSettings settings;
  bool outputs_on_device;
  Value *absent; // the value of every optional that is not given

  RunState run;             // run.c
  ReplayTrace trace;        // trace.c
  RunQueue queue;           // queue.c
  RunProgress progress;     // progress.c
  Bindings bindings;        // bindings.c
  ValueSlots slots;         // slots.c
  RunOutputs outputs;       // outputs.c
  GrowthState growth;       // growth.c
  DispatchTable dispatch;   // dispatch.c, and launch.c for each bound variant
  ContextMemory memory;     // memory.c
  unsigned weights_version; // weights.c
  RunCounters counters;
};

// The context lives in `arena`, and holds a reference to the session. `options` may be NULL.
Context *context_create(Arena *arena, Session *session, const tercel_options *options);
// Ends the last run, and frees the memory that only makes later runs faster.
void context_trim(Context *context);
// Runs once on zeros of the shapes in `options`, which may be NULL, so that those are compiled and recorded. The
// caller's bindings come back when `scratch` is destroyed.
void context_warm_up(Arena *scratch, Context *context, const tercel_options *options);

#endif
