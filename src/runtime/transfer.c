// Splits copies into contiguous transfers, and makes those that belong to no run on the session's own queue.
#include "runtime/transfer.h"

// The address of a row, where the axes before `axis` number the rows and the others lie within one.
static char *row_start(const Value *tensor, const TensorType *type, int axis, int64_t row) {
  int64_t offset = 0, stride = 1;
  for (int i = type->rank; i--;) {
    int64_t size = type->sizes[i];
    if (i < axis) {
      offset += row % size * stride;
      row /= size;
    }
    stride *= tensor->growth.capacity && i == tensor->growth.axis ? tensor->growth.capacity : size;
  }
  return (char *)tensor->data + (size_t)offset * element_size(tensor->type.element);
}

void transfers_between(const Value *to, const Value *from, void (*take)(void *context, Transfer transfer),
                       void *context) {
  TransferKind kind = to->device     ? (from->device ? TRANSFER_ON_DEVICE : TRANSFER_UPLOAD)
                      : from->device ? TRANSFER_DOWNLOAD
                                     : TRANSFER_ON_HOST;
  int axis = MAX(to->growth.axis, from->growth.axis);
  int64_t rows = from->count ? sizes_product(from->type.sizes, 0, axis) : 0;
  size_t bytes = rows ? tensor_bytes(&from->type) / (size_t)rows : 0;
  for (int64_t row = 0; row < rows; row++)
    take(context,
         (Transfer){kind, row_start(to, &from->type, axis, row), row_start(from, &from->type, axis, row), bytes});
}

void transfer_enqueue(const Device *device, Queue *queue, const Transfer *transfer) {
  Memory to = {transfer->to, 0}, from = {(void *)transfer->from, 0};
  switch (transfer->kind) {
  case TRANSFER_UPLOAD: device->ops->upload(queue, to, transfer->from, transfer->bytes); break;
  case TRANSFER_DOWNLOAD: device->ops->download(queue, transfer->to, from, transfer->bytes); break;
  case TRANSFER_ON_DEVICE: device->ops->copy(queue, to, from, transfer->bytes); break;
  case TRANSFER_ON_HOST: memmove(transfer->to, transfer->from, transfer->bytes); break;
  }
}

typedef struct CallersStream {
  Session *session;
  void *stream;
  struct CallersStream *next;
} CallersStream;

static void link_stream(void *context) {
  CallersStream *entry = context;
  entry->next = entry->session->callers_streams;
  entry->session->callers_streams = entry;
}

static void unlink_stream(void *context) {
  CallersStream *entry = context, **link = &entry->session->callers_streams;
  while (*link != entry) link = &(*link)->next;
  *link = entry->next;
}

static void forget_stream(void *entry) {
  with_lock(((CallersStream *)entry)->session->queue_lock, unlink_stream, entry);
}

void session_follow_stream(Session *session, Arena *owner, void *stream) {
  CallersStream *entry = arena_copy(owner, &(CallersStream){session, stream, NULL}, sizeof *entry);
  with_lock(session->queue_lock, link_stream, entry);
  arena_defer(owner, forget_stream, entry);
}

static void wait_for_streams(void *context) {
  Session *session = context;
  Device *device = session->device;
  for (CallersStream *entry = session->callers_streams; entry && device->ops->synchronize; entry = entry->next)
    device->ops->synchronize(device, entry->stream);
}

typedef struct SharedCopy {
  Session *session;
  const Value *to, *from;
} SharedCopy;

static void enqueue_shared(void *context, Transfer transfer) {
  const Session *session = context;
  transfer_enqueue(session->device, session->queue, &transfer);
}

static void enqueue_copy(void *context) {
  const SharedCopy *copy = context;
  transfers_between(copy->to, copy->from, enqueue_shared, copy->session);
}

static void wait_for_copy(void *context) {
  const Session *session = ((const SharedCopy *)context)->session;
  session->device->ops->wait(session->queue);
}

// After a failure the caller may free its memory, so no part of the copy can stay in the queue.
static void copy_and_wait(void *context) {
  Error error, ignored;
  if (!try_call(enqueue_copy, context, &error)) {
    try_call(wait_for_copy, context, &ignored);
    rethrow(&error);
  }
  wait_for_copy(context);
}

void session_copy(Session *session, const Value *to, const Value *from) {
  session_require_own(session);
  Session *owners[] = {from->device, to->device == from->device ? NULL : to->device};
  for (int i = 0; i < COUNT_OF(owners); i++) {
    if (!owners[i]) continue;
    session_require_own(owners[i]);
    with_lock(owners[i]->queue_lock, wait_for_streams, owners[i]);
  }
  with_lock(session->queue_lock, copy_and_wait, &(SharedCopy){session, to, from});
}
