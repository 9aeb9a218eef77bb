// Enqueues a context's transfers and launches, and waits for them.
#include "runtime/context/context.h"

void run_queue_open(Context *context, void *stream) {
  const DeviceOps *ops = context->device->ops;
  RunQueue *queue = &context->queue;
  queue->is_callers = stream != NULL;
  queue->handle = ops->queue_create(context->session->device, stream);
  if (stream) session_follow_stream(context->session, context->arena, stream);
  QueueStyle style = {(WaitStyle)MAX(context->settings.wait - 1, WAIT_AUTO), context->settings.replay == REPLAY_OFF};
  if (ops->queue_set_style) ops->queue_set_style(queue->handle, style);
}

Queue *run_queue_for_weights(Context *context) {
  RunQueue *queue = &context->queue;
  if (!queue->for_weights)
    queue->for_weights = context->device->ops->streaming->copy_queue_create(context->session->device);
  return queue->for_weights;
}

void run_queue_close(Context *context) {
  if (context->queue.for_weights) context->device->ops->queue_destroy(context->queue.for_weights);
  if (context->queue.handle) context->device->ops->queue_destroy(context->queue.handle);
}

void run_queue_enqueue(Context *context, const Transfer *transfer) {
  context->queue.is_busy = true;
  transfer_enqueue(context->device, context->queue.handle, transfer);
}

static void take_transfer(void *argument, Transfer transfer) {
  Context *context = argument;
  if (!transfer.bytes) return;
  if (transfer.kind == TRANSFER_ON_HOST && session_is_on_host(context->session))
    transfer.kind = TRANSFER_ON_DEVICE; // so that it keeps its place in the queue
  trace_add_transfer(context, transfer);
  run_queue_enqueue(context, &transfer);
}

void run_queue_copy(Context *context, Value *to, const Value *from) {
  if (from->type.element != DT_STRING) {
    transfers_between(to, from, take_transfer, context);
    return;
  }
  trace_invalidate(context);
  value_copy_elements(to, 0, from, 0, from->count);
}

void run_queue_launch(Context *context, Recording *recording, double *microseconds) {
  context->queue.is_busy = true;
  context->counters.replays += context->settings.replay != REPLAY_OFF;
  if (microseconds)
    context->device->ops->profile(recording, microseconds);
  else
    context->device->ops->replay(recording);
}

void run_queue_end_run(Context *context) { context->queue.is_busy |= context->queue.is_callers; }

void run_queue_wait(Context *context) {
  if (!context->queue.is_busy) return;
  context->queue.is_busy = false;
  const Step *faulty = context->device->ops->wait(context->queue.handle);
  if (context->queue.for_weights) context->device->ops->wait(context->queue.for_weights); // a run may stop midway
  if (faulty) fail(ERROR_ARGUMENT, "node '%s': an index is out of range", faulty->origin ? faulty->origin : "?");
}
