// Copies of tensors between the host and devices.
#ifndef TERCEL_RUNTIME_TRANSFER_H
#define TERCEL_RUNTIME_TRANSFER_H

#include "runtime/session.h"

typedef enum TransferKind { TRANSFER_ON_HOST, TRANSFER_UPLOAD, TRANSFER_DOWNLOAD, TRANSFER_ON_DEVICE } TransferKind;

typedef struct Transfer {
  TransferKind kind;
  void *to;
  const void *from;
  size_t bytes;
} Transfer;

// Copies between tensors of one type and shape: in one transfer, or in one for each row where either grows.
void transfers_between(const Value *to, const Value *from, void (*take)(void *context, Transfer transfer),
                       void *context);
void transfer_enqueue(const Device *device, Queue *queue, const Transfer *transfer);
void session_copy(Session *session, const Value *to, const Value *from); // outside any run; it waits

// Copies of the session's values wait for the work on this stream, until the owner is destroyed.
void session_follow_stream(Session *session, Arena *owner, void *stream);

#endif
