// Lets ONNX Runtime keep tensors on Tercel's devices.
#ifndef TERCEL_ORT_MEMORY_H
#define TERCEL_ORT_MEMORY_H

#include "devices.h"

OrtAllocator *allocator_create(Task *task, EpDevice *device, bool is_pinned); // on the host, and page-locked
void allocator_release(OrtAllocator *base);

// The session that a transfer serves. It is zero for the transfer that serves tensors outside sessions.
typedef struct Client {
  const EpDevice *device;
  void *stream; // the user's, or NULL
} Client;

// Waits for other providers' work first, and for the copy. `has_stream` says that the caller runs on their stream.
void copy_tensor(Task *task, EpDevices *devices, Client client, const OrtValue *source, OrtValue *target,
                 bool has_stream);

OrtDataTransferImpl *transfer_create(Task *task, EpDevices *devices, Client client); // it releases itself

#endif
