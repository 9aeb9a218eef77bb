// WGPUBuffers, and the synthetic addresses by which the runtime refers to them.
#include "device/webgpu/device.h"

enum { FIRST_ADDRESS = 1 << 12, WIDEST_ACCESS = 16, MOST_BUFFERS = 1 << 16 };

static WebgpuGpu *gpu_of(Device *device) { return ((WebgpuDevice *)device)->gpu; }

typedef struct BufferCreation {
  WebgpuGpu *gpu;
  uint64_t bytes, usage;
  Handle handle;
} BufferCreation;

static void create_unscoped(void *context) {
  BufferCreation *creation = context;
  creation->handle = WEBGPU_CREATE(creation->gpu, Buffer, .usage = creation->usage, .size = creation->bytes);
}

static void create_scoped(void *context) {
  WebgpuGpu *gpu = ((BufferCreation *)context)->gpu;
  webgpu_in_error_scope(gpu, create_unscoped, context);
  webgpu_await_error_scopes(gpu);
}

static Handle create_buffer(WebgpuGpu *gpu, uint64_t bytes, uint64_t usage) {
  BufferCreation creation = {gpu, bytes, usage, NULL};
  Error error;
  if (try_call(create_scoped, &creation, &error)) return creation.handle;
  WEBGPU_RELEASE(gpu, Buffer, creation.handle);
  rethrow(&error);
}

// Work that has been submitted keeps the memory for as long as it needs it.
void webgpu_buffer_destroy(const WebgpuGpu *gpu, WebgpuBuffer *buffer) {
  if (buffer->handle) gpu->driver->wgpuBufferDestroy(buffer->handle);
  WEBGPU_RELEASE(gpu, Buffer, buffer->handle);
  buffer->bytes = 0;
}

bool webgpu_buffer_reserve(WebgpuGpu *gpu, WebgpuBuffer *buffer, uint64_t bytes, uint64_t usage) {
  if (bytes <= buffer->bytes) return false;
  uint64_t ample = MIN(2 * buffer->bytes, (uint64_t)gpu->connection.capabilities.buffer_bytes);
  bytes = (uint64_t)round_up((int64_t)MAX(bytes, ample), WEBGPU_ALIGNMENT);
  webgpu_buffer_destroy(gpu, buffer);
  *buffer = (WebgpuBuffer){create_buffer(gpu, bytes, usage), bytes};
  return true;
}

static void destroy_block(const WebgpuGpu *gpu, WebgpuBlock *block) {
  for (int i = 0; i < block->count; i++) {
    if (block->is_borrowed)
      WEBGPU_RELEASE(gpu, Buffer, block->buffers[i]);
    else
      webgpu_buffer_destroy(gpu, &(WebgpuBuffer){block->buffers[i], 0});
  }
  heap_free(block);
}

// The number of blocks that start at or below the address.
static int count_up_to(const WebgpuGpu *gpu, uintptr_t address) {
  int low = 0, high = gpu->blocks.count;
  while (low < high) {
    int middle = (low + high) / 2;
    if (gpu->blocks.items[middle]->address <= address)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

typedef struct Listing {
  WebgpuGpu *gpu;
  WebgpuBlock *block;
} Listing;

// A gap follows each block, so that its end is no address in another.
static uint64_t extent_of(const WebgpuBlock *block) {
  return (uint64_t)round_up((int64_t)block->room + 1, WEBGPU_ALIGNMENT);
}

static void take_first_gap(void *context) {
  WebgpuGpu *gpu = ((Listing *)context)->gpu;
  WebgpuBlock *block = ((Listing *)context)->block;
  uint64_t address = FIRST_ADDRESS;
  int place = 0;
  for (; place < gpu->blocks.count && gpu->blocks.items[place]->address - address < extent_of(block); place++)
    address = gpu->blocks.items[place]->address + extent_of(gpu->blocks.items[place]);
  if (extent_of(block) > UINTPTR_MAX - address)
    fail(ERROR_MEMORY, "out of GPU memory: the tensors exceed the address space");
  LIST_PUSH(gpu->sharing.arena, &gpu->blocks, block);
  for (int i = gpu->blocks.count - 1; i > place; i--) gpu->blocks.items[i] = gpu->blocks.items[i - 1];
  gpu->blocks.items[place] = block;
  block->address = (uintptr_t)address;
  block->serial = gpu->serials + 1;
  gpu->serials += (uint64_t)block->count;
}

static void fill_and_list(void *context) {
  WebgpuGpu *gpu = ((Listing *)context)->gpu;
  WebgpuBlock *block = ((Listing *)context)->block;
  for (uint64_t at = 0; !block->is_borrowed && at < block->room; at += block->buffer_bytes) {
    Handle buffer = create_buffer(gpu, MIN(block->room - at, block->buffer_bytes), WEBGPU_TENSOR_USAGE);
    block->buffers[block->count++] = buffer;
  }
  with_lock(gpu->memory_lock, take_first_gap, context);
}

static void *address_of(const WebgpuBlock *block) {
  return (void *)block->address; // NOLINT(performance-no-int-to-ptr)
}

static void *add_block(WebgpuGpu *gpu, const WebgpuBlock *pattern, Handle borrowed) {
  size_t count = (size_t)ceil_div((int64_t)pattern->room, (int64_t)pattern->buffer_bytes);
  WebgpuBlock *block = heap_allocate(sizeof *block + count * sizeof(Handle));
  *block = *pattern;
  if (borrowed) gpu->driver->wgpuBufferAddRef(block->buffers[block->count++] = borrowed);
  Error error;
  if (try_call(fill_and_list, &(Listing){gpu, block}, &error)) return address_of(block);
  destroy_block(gpu, block);
  rethrow(&error);
}

void *webgpu_allocate(Device *device, size_t bytes) {
  WebgpuGpu *gpu = gpu_of(device);
  uint64_t most = (uint64_t)gpu->connection.capabilities.buffer_bytes;
  if (bytes / most >= MOST_BUFFERS)
    fail(ERROR_MEMORY, "out of GPU memory: cannot allocate %zu bytes on %s", bytes, device->name);
  uint64_t room = (uint64_t)round_up((int64_t)MAX(bytes, 1), WIDEST_ACCESS);
  return add_block(gpu, &(WebgpuBlock){.bytes = bytes, .room = room, .buffer_bytes = most, .users = 1}, NULL);
}

// A buffer has one address however often it is wrapped, so that the session sees tensors overlap.
void *webgpu_adopt(Device *device, void *buffer, size_t bytes) {
  WebgpuGpu *gpu = gpu_of(device);
  uint64_t room = gpu->driver->wgpuBufferGetSize(buffer) / 4 * 4;
  if (room < MAX(bytes, 1))
    fail(ERROR_ARGUMENT, "the tensor has %zu bytes, but the whole words of its WebGPU buffer only %llu", bytes,
         (unsigned long long)room);
  if (!(gpu->driver->wgpuBufferGetUsage(buffer) & WEBGPU_STORAGE))
    fail(ERROR_ARGUMENT, "a tensor's WebGPU buffer must have the usage STORAGE");
  WebgpuBlock *known = NULL;
  os_lock(gpu->memory_lock);
  for (int i = 0; i < gpu->blocks.count && !known; i++)
    if (gpu->blocks.items[i]->buffers[0] == buffer) known = gpu->blocks.items[i];
  if (known) known->users++;
  os_unlock(gpu->memory_lock);
  if (known) return address_of(known);
  return add_block(
      gpu, &(WebgpuBlock){.bytes = room, .room = room, .buffer_bytes = room, .users = 1, .is_borrowed = true}, buffer);
}

static WebgpuBlock *find_block(WebgpuGpu *gpu, uintptr_t address) {
  os_lock(gpu->memory_lock);
  int count = count_up_to(gpu, address);
  WebgpuBlock *block = count ? gpu->blocks.items[count - 1] : NULL;
  if (block && address - block->address >= block->room) block = NULL;
  os_unlock(gpu->memory_lock);
  return block;
}

void *webgpu_handle_of(Device *device, void *block) {
  const WebgpuBlock *found = find_block(gpu_of(device), (uintptr_t)block);
  return found && found->count == 1 ? found->buffers[0] : NULL;
}

WebgpuPlace webgpu_locate(WebgpuGpu *gpu, Memory memory) {
  uintptr_t address = (uintptr_t)memory.block + memory.offset;
  WebgpuBlock *block = find_block(gpu, address);
  CHECK(block);
  return (WebgpuPlace){block, address - block->address};
}

void webgpu_block_hold(WebgpuGpu *gpu, WebgpuBlock *block) {
  os_lock(gpu->memory_lock);
  block->users++;
  os_unlock(gpu->memory_lock);
}

void webgpu_block_drop(WebgpuGpu *gpu, WebgpuBlock *block) {
  os_lock(gpu->memory_lock);
  bool is_last = --block->users == 0;
  if (is_last) {
    for (int i = count_up_to(gpu, block->address); i < gpu->blocks.count; i++)
      gpu->blocks.items[i - 1] = gpu->blocks.items[i];
    gpu->blocks.count--;
    gpu->releases++;
  }
  os_unlock(gpu->memory_lock);
  if (is_last) destroy_block(gpu, block);
}

void webgpu_release(Device *device, void *block) {
  if (block) webgpu_block_drop(gpu_of(device), find_block(gpu_of(device), (uintptr_t)block));
}

WebgpuSpan webgpu_span(WebgpuPlace place, uint64_t skip, uint64_t bytes) {
  const WebgpuBlock *block = place.block;
  CHECK(place.offset + skip + bytes <= block->room);
  uint64_t number = (place.offset + skip) / block->buffer_bytes, start = number * block->buffer_bytes;
  uint64_t offset = place.offset + skip - start, room = MIN(block->room - start, block->buffer_bytes);
  return (WebgpuSpan){block->buffers[number], block->serial + number, offset, MIN(bytes, room - offset), room};
}
