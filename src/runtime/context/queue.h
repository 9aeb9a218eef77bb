// A context's device queue (a stream, on CUDA), and whether it may still hold work.
#ifndef TERCEL_RUNTIME_CONTEXT_QUEUE_H
#define TERCEL_RUNTIME_CONTEXT_QUEUE_H

#include "runtime/transfer.h"

typedef struct RunQueue {
  Queue *handle;
  Queue *for_weights; // copies streamed weights; NULL until some stream
  bool is_busy;       // it may hold work
  bool is_callers;    // it is the caller's stream, for which a run waits even if it adds no work
} RunQueue;

void run_queue_open(Context *context, void *stream); // `stream` is the caller's, or NULL
Queue *run_queue_for_weights(Context *context);
void run_queue_close(Context *context);
void run_queue_enqueue(Context *context, const Transfer *transfer); // without adding it to the trace
// Copies a tensor, and adds that to the trace. The data has arrived only after run_queue_wait.
void run_queue_copy(Context *context, Value *to, const Value *from);
// Replays a recording. With `microseconds`, it waits and gives each kernel's time.
void run_queue_launch(Context *context, Recording *recording, double *microseconds);
void run_queue_end_run(Context *context); // after the run's last work has been enqueued
void run_queue_wait(Context *context);    // fails if a kernel met an index out of range

#endif
