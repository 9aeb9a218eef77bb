// What weight streaming needs of CUDA: mapped page-locked memory, and events between two streams.
#include "device/cuda/device.h"

// With unified addressing, which every 64-bit driver has, kernels reach mapped memory at the host's own address.
static HostBlock allocate_host(Device *base, size_t bytes) {
  const CudaDevice *device = (CudaDevice *)base;
  void *memory = NULL;
  CudaResult result = CUDA_TRY(device, cuMemHostAlloc, &memory, bytes, CUDA_HOST_MAPPED);
  if (result == CUDA_OUT_OF_MEMORY)
    fail(ERROR_MEMORY, "out of memory: cannot page-lock %zu more bytes for the weights that do not fit %s", bytes,
         base->name);
  cuda_check(&device->driver, result, "cuMemHostAlloc", NULL);
  return (HostBlock){memory, memory};
}

static void release_host(Device *device, void *block) { device->ops->release_pinned(device, block); }

static Queue *copy_queue_create(Device *device) { return cuda_queue_create(device, NULL); }

static void fetch(Queue *handle, Memory to, Memory from, size_t bytes) {
  const CudaQueue *queue = (CudaQueue *)handle;
  if (bytes)
    CUDA_CALL(queue->device, cuMemcpyHtoDAsync, cuda_address(to), (char *)from.block + from.offset, bytes,
              queue->stream);
}

static void follow(Queue *handle, Queue *leading) {
  CudaQueue *queue = (CudaQueue *)handle, *leader = (CudaQueue *)leading;
  if (!leader->lead_event) CUDA_CALL(leader->device, cuEventCreate, &leader->lead_event, CUDA_EVENT_UNTIMED);
  CUDA_CALL(leader->device, cuEventRecord, leader->lead_event, leader->stream);
  CUDA_CALL(queue->device, cuStreamWaitEvent, queue->stream, leader->lead_event, 0);
}

// An integrated GPU counts the system's file cache as taken, and would gain nothing by streaming.
static int64_t free_bytes(Device *base) {
  const CudaDevice *device = (CudaDevice *)base;
  size_t vacant = 0, total = 0;
  if (device->is_integrated || cuda_try_enter(device)) return -1;
  return cuda_leave(device, device->driver.cuMemGetInfo(&vacant, &total)) ? -1 : (int64_t)vacant;
}

const StreamingOps CUDA_STREAMING = {allocate_host, release_host, copy_queue_create, fetch, follow, free_bytes};
