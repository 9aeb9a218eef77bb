// The allocators and the transfers. Tercel's runs and transfers wait for their work, so they need no stream
// ordering. But when Tercel is listed first these also serve ONNX Runtime's CUDA provider, whose kernels may still be
// queued when their tensors are freed or copied. The plugin has no streams of its own, so any stream belongs to another
// provider.
#include "memory.h"

#include "graph.h"

enum { IDLE_REQUESTS = 256 }; // a cached block that stays unused for this many requests is freed

typedef struct CachedBlock {
  struct CachedBlock *next;
  tercel_value *value;
  void *address;
  size_t size;
  bool is_used;
  uint64_t freed_at;
  const OrtSyncStream *stream; // of its last user; NULL if that is unknown
} CachedBlock;

typedef struct Allocator {
  OrtAllocator base;
  const OrtApi *api;
  EpDevice *device;
  bool is_pinned;
  atomic_bool lock, is_sharing;
  CachedBlock *blocks;
  uint64_t requests;
} Allocator;

static void release_blocks(CachedBlock *block) {
  for (CachedBlock *next; block; block = next) {
    next = block->next;
    tercel_value_release(block->value);
    free(block);
  }
}

static bool wait_for_sharers(const Allocator *allocator) {
  Task task = {.api = allocator->api};
  if (allocator->device->sharers)
    (void)TERCEL_CALL(&task, tercel_session_synchronize(allocator->device->tensor_session, NULL));
  return !task_clear_failure(&task);
}

static void release_idle(Allocator *allocator, uint64_t least_age) {
  CachedBlock *idle = NULL;
  spin_lock(&allocator->lock);
  for (CachedBlock **link = &allocator->blocks, *block; (block = *link);) {
    if (block->is_used || allocator->requests - block->freed_at < least_age) {
      link = &block->next;
      continue;
    }
    *link = block->next;
    block->next = idle;
    idle = block;
  }
  spin_unlock(&allocator->lock);
  if (idle) wait_for_sharers(allocator);
  release_blocks(idle);
}

// The same requests get the same addresses, so a recorded run needs no update.
static CachedBlock *reuse_block(Allocator *allocator, size_t size) {
  CachedBlock *best = NULL;
  spin_lock(&allocator->lock);
  allocator->requests++;
  for (CachedBlock *block = allocator->blocks; block; block = block->next)
    if (!block->is_used && block->size >= size && block->size / 2 <= size && (!best || block->size <= best->size))
      best = block;
  if (best) best->is_used = true;
  spin_unlock(&allocator->lock);
  return best;
}

static CachedBlock *add_block(Allocator *allocator, size_t size) {
  Task task = {.api = allocator->api};
  tercel_session *tensor_session = device_tensor_session(&task, allocator->device);
  CachedBlock *block = task_allocate(&task, 1, sizeof *block);
  (void)TERCEL_CALL(&task, (allocator->is_pinned ? tercel_value_create_pinned : tercel_value_create)(
                               tensor_session, TERCEL_UINT8, 1, &(int64_t){(int64_t)size}, &block->value));
  if (task_clear_failure(&task)) {
    free(block);
    return NULL;
  }
  spin_lock(&allocator->lock);
  *block = (CachedBlock){allocator->blocks, block->value, tercel_value_data(block->value), size, .is_used = true};
  allocator->blocks = block;
  spin_unlock(&allocator->lock);
  return block;
}

static CachedBlock *find_block(Allocator *allocator, size_t size, const OrtSyncStream *stream) {
  CachedBlock *block = reuse_block(allocator, size);
  // A stream's new work follows its old, so only a block that changes streams needs a wait.
  if (block) return (stream && block->stream == stream) || wait_for_sharers(allocator) ? block : NULL;
  release_idle(allocator, IDLE_REQUESTS);
  block = add_block(allocator, size);
  if (block) return block;
  release_idle(allocator, 0);
  return add_block(allocator, size);
}

static void *ORT_API_CALL allocate_on_stream(OrtAllocator *base, size_t size, OrtSyncStream *stream) {
  Allocator *allocator = (Allocator *)base;
  if (stream) device_share(allocator->device, &allocator->is_sharing);
  CachedBlock *block = size ? find_block(allocator, size, stream) : NULL;
  if (!block) return NULL;
  block->stream = stream;
  return block->address;
}

static void *ORT_API_CALL allocate(OrtAllocator *base, size_t size) { return allocate_on_stream(base, size, NULL); }

static void ORT_API_CALL take_back(OrtAllocator *base, void *address) {
  Allocator *allocator = (Allocator *)base;
  spin_lock(&allocator->lock);
  CachedBlock *block = allocator->blocks;
  while (block && block->address != address) block = block->next;
  if (block) {
    block->is_used = false;
    block->freed_at = allocator->requests;
  }
  spin_unlock(&allocator->lock);
}

static const OrtMemoryInfo *ORT_API_CALL describe(const OrtAllocator *base) {
  const Allocator *allocator = (const Allocator *)base;
  return allocator->is_pinned ? allocator->device->pinned_info : allocator->device->memory_info;
}

OrtAllocator *allocator_create(Task *task, EpDevice *device, bool is_pinned) {
  Allocator *allocator = task_allocate(task, 1, sizeof *allocator);
  if (!allocator) return NULL;
  allocator->base = (OrtAllocator){
      ORT_API_VERSION, allocate, take_back, describe, .Reserve = allocate, .AllocOnStream = allocate_on_stream};
  allocator->api = task->api;
  allocator->device = device;
  allocator->is_pinned = is_pinned;
  return &allocator->base;
}

void allocator_release(OrtAllocator *base) {
  Allocator *allocator = (Allocator *)base;
  if (!allocator) return;
  release_blocks(allocator->blocks);
  device_unshare(allocator->device, &allocator->is_sharing);
  free(allocator);
}

typedef struct DataTransfer {
  OrtDataTransferImpl base;
  const OrtApi *api;
  EpDevices *devices;
  Client client;
} DataTransfer;

static bool ORT_API_CALL can_copy(const OrtDataTransferImpl *base, const OrtMemoryDevice *from,
                                  const OrtMemoryDevice *to) {
  const DataTransfer *transfer = (const DataTransfer *)base;
  const OrtMemoryDevice *ends[] = {from, to};
  int ours = 0, hosts = 0;
  for (int i = 0; i < 2; i++) {
    ours += devices_with_memory(transfer->api, transfer->devices, ends[i]) != NULL;
    hosts += memory_is_on_host(transfer->api, ends[i]);
  }
  return ours && ours + hosts == 2;
}

// Some releases give a transfer no stream, so the whole device is waited for if another provider may be at work on it.
static void wait_for_others(Task *task, Client client, EpDevice *device, bool has_stream) {
  bool is_shared = has_stream || device->sharers || (client.device && client.device != device);
  if (is_shared || client.stream)
    (void)TERCEL_CALL(task, tercel_session_synchronize(device->tensor_session, is_shared ? NULL : client.stream));
}

static tercel_value *take_bytes(Task *task, EpDevices *devices, Client client, const OrtValue *tensor,
                                bool has_stream) {
  const OrtMemoryDevice *memory = task->api->GetEpApi()->Value_GetMemoryDevice(tensor);
  EpDevice *device = devices_with_memory(task->api, devices, memory);
  tercel_session *tensor_session = device ? device_tensor_session(task, device) : NULL;
  if (tensor_session) wait_for_others(task, client, device, has_stream);
  TensorView view = tensor_view(task, tensor);
  size_t size = 0;
  tercel_value *value = NULL;
  (void)ORT_CALL(task, GetTensorSizeInBytes(tensor, &size));
  (void)TERCEL_CALL(task,
                    tercel_value_wrap(tensor_session, TERCEL_UINT8, 1, &(int64_t){(int64_t)size}, view.data, &value));
  return value;
}

void copy_tensor(Task *task, EpDevices *devices, Client client, const OrtValue *source, OrtValue *target,
                 bool has_stream) {
  tercel_value *from = take_bytes(task, devices, client, source, has_stream);
  tercel_value *to = take_bytes(task, devices, client, target, has_stream);
  (void)TERCEL_CALL(task, tercel_value_copy(to, from));
  tercel_value_release(from);
  tercel_value_release(to);
}

static OrtStatus *ORT_API_CALL copy_tensors(OrtDataTransferImpl *base, const OrtValue **sources, OrtValue **targets,
                                            OrtSyncStream **streams, size_t count) {
  DataTransfer *transfer = (DataTransfer *)base;
  Task task = {.api = transfer->api};
  for (size_t i = 0; i < count; i++)
    copy_tensor(&task, transfer->devices, transfer->client, sources[i], targets[i], streams && streams[i]);
  return task_finish(&task);
}

static void ORT_API_CALL release_transfer(OrtDataTransferImpl *transfer) { free(transfer); }

OrtDataTransferImpl *transfer_create(Task *task, EpDevices *devices, Client client) {
  DataTransfer *transfer = task_allocate(task, 1, sizeof *transfer);
  if (!transfer) return NULL;
  *transfer = (DataTransfer){{ORT_API_VERSION, release_transfer, can_copy, copy_tensors}, task->api, devices, client};
  return &transfer->base;
}
