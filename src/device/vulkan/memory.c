// A first-fit suballocator. Drivers limit the number of VkDeviceMemory objects, so blocks are cut from large slabs.
#include "device/vulkan/device.h"

enum { ALIGNMENT = 256, FIRST_SLAB_BYTES = 4 << 20, LARGEST_SLAB_BYTES = 64 << 20 };

typedef struct Suballocation {
  uint64_t offset, bytes;
  struct Suballocation *next;
} Suballocation;

struct VulkanSlab {
  VulkanBuffer buffer;
  Suballocation *suballocations; // the ranges in use, by ascending offset
  VulkanSlab *next;
};

enum {
  LOCAL = VULKAN_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
  MAPPABLE = VULKAN_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VULKAN_MEMORY_PROPERTY_HOST_COHERENT_BIT,
  CACHED = VULKAN_MEMORY_PROPERTY_HOST_CACHED_BIT, // the flags above it need features
};

// Tries each heap that suits, the better ones first. A discrete GPU would crawl with tensors in the host's memory.
static Handle allocate_memory(const VulkanDevice *device, VulkanMemoryRequirements needs, bool on_host) {
  const VulkanPhysicalDeviceMemoryProperties *memory = &device->card.memory;
  bool is_discrete = device->card.properties.deviceType == VULKAN_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  const uint32_t wishes[] = {on_host ? MAPPABLE | CACHED : LOCAL, on_host ? MAPPABLE : is_discrete ? LOCAL : 0};
  VulkanMemoryAllocateFlagsInfo flags =
      VULKAN_NEW(MemoryAllocateFlagsInfo, .flags = VULKAN_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT);
  VulkanMemoryAllocateInfo info = VULKAN_NEW(MemoryAllocateInfo, .pNext = &flags, .allocationSize = needs.size);
  VulkanResult result = VULKAN_ERROR_OUT_OF_DEVICE_MEMORY;
  Handle handle = NULL;
  uint32_t tried_heaps = 0;
  for (int i = 0; i < COUNT_OF(wishes); i++) {
    for (uint32_t n = 0; n < memory->memoryTypeCount && result == VULKAN_ERROR_OUT_OF_DEVICE_MEMORY; n++) {
      VulkanMemoryType type = memory->memoryTypes[n];
      if (!(needs.memoryTypeBits >> n & 1) || (type.propertyFlags & wishes[i]) != wishes[i] ||
          type.propertyFlags >= 2 * CACHED || tried_heaps >> type.heapIndex & 1 ||
          needs.size > memory->memoryHeaps[type.heapIndex].size)
        continue;
      tried_heaps |= 1U << type.heapIndex;
      info.memoryTypeIndex = n;
      result = device->driver.vkAllocateMemory(device->handle, &info, NULL, &handle);
    }
  }
  vulkan_check(result, "vkAllocateMemory");
  return handle;
}

void vulkan_buffer_create(const VulkanDevice *device, uint64_t bytes, bool on_host, VulkanBuffer *buffer) {
  uint32_t usage = VULKAN_BUFFER_USAGE_TRANSFER_SRC_BIT | VULKAN_BUFFER_USAGE_TRANSFER_DST_BIT |
                   VULKAN_BUFFER_USAGE_STORAGE_BUFFER_BIT | VULKAN_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
  vulkan_buffer_destroy(device, buffer);
  VULKAN_CALL(device, vkCreateBuffer, &VULKAN_NEW(BufferCreateInfo, .size = bytes, .usage = usage), NULL,
              &buffer->handle);
  VulkanMemoryRequirements needs;
  device->driver.vkGetBufferMemoryRequirements(device->handle, buffer->handle, &needs);
  buffer->memory = allocate_memory(device, needs, on_host);
  VULKAN_CALL(device, vkBindBufferMemory, buffer->handle, buffer->memory, 0);
  void *mapped = NULL;
  if (on_host) VULKAN_CALL(device, vkMapMemory, buffer->memory, 0, bytes, 0, &mapped);
  uint64_t address = device->driver.vkGetBufferDeviceAddress(
      device->handle, &VULKAN_NEW(BufferDeviceAddressInfo, .buffer = buffer->handle));
  buffer->start.block = (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
  buffer->mapped = mapped;
  buffer->bytes = bytes;
}

void vulkan_buffer_destroy(const VulkanDevice *device, VulkanBuffer *buffer) {
  VULKAN_DESTROY(device, vkDestroyBuffer, buffer->handle);
  VULKAN_DESTROY(device, vkFreeMemory, buffer->memory);
  *buffer = (VulkanBuffer){0};
}

static void destroy_slab(const VulkanDevice *device, VulkanSlab *slab) {
  if (!slab) return;
  vulkan_buffer_destroy(device, &slab->buffer);
  heap_free(slab);
}

// Takes the first gap that is wide enough. Returns the block, or NULL.
static void *carve(VulkanSlab *slab, Suballocation *suballocation) {
  uint64_t address = vulkan_address(slab->buffer.start), start = (0 - address) % ALIGNMENT;
  Suballocation **link = &slab->suballocations;
  for (; *link && (*link)->offset - start < suballocation->bytes; link = &(*link)->next)
    start = (*link)->offset + (*link)->bytes;
  if (start + suballocation->bytes > slab->buffer.bytes) return NULL;
  *suballocation = (Suballocation){start, suballocation->bytes, *link};
  *link = suballocation;
  return (char *)slab->buffer.start.block + start;
}

typedef struct NewSlab {
  const VulkanDevice *device;
  uint64_t bytes;
  bool on_host;
  VulkanSlab *slab;
} NewSlab;

static void create_slab(void *context) {
  NewSlab *wanted = context;
  wanted->slab = heap_allocate(sizeof(VulkanSlab));
  *wanted->slab = (VulkanSlab){0};
  vulkan_buffer_create(wanted->device, wanted->bytes, wanted->on_host, &wanted->slab->buffer);
}

static _Noreturn void fail_for_memory(const VulkanDevice *device, size_t bytes) {
  unsigned long long most = MIN(device->card.allocations.maxMemoryAllocationSize, device->card.buffers.maxBufferSize);
  if (bytes > most - ALIGNMENT && bytes < (uint64_t)device->base.memory_bytes)
    fail(ERROR_MEMORY, "out of GPU memory: cannot allocate %zu bytes at once on %s, whose driver allows %llu", bytes,
         device->base.name, most);
  fail(ERROR_MEMORY, "out of GPU memory: cannot allocate %zu bytes on %s", bytes, device->base.name);
}

static Suballocation *suballocation_create(size_t bytes) {
  Suballocation *suballocation = heap_allocate(sizeof *suballocation);
  suballocation->bytes = (uint64_t)round_up((int64_t)MAX(bytes, 1), ALIGNMENT);
  return suballocation;
}

static HostBlock carve_from_new_slab(VulkanDevice *device, NewSlab wanted, Suballocation *suballocation, size_t bytes) {
  Error error;
  if (!try_call(create_slab, &wanted, &error)) {
    destroy_slab(device, wanted.slab);
    heap_free(suballocation);
    if (error.code == ERROR_MEMORY && wanted.on_host)
      fail(ERROR_MEMORY, "out of memory: the host has no %zu more bytes for the weights that do not fit %s", bytes,
           device->base.name);
    if (error.code == ERROR_MEMORY) fail_for_memory(device, bytes);
    rethrow(&error);
  }
  HostBlock block = {carve(wanted.slab, suballocation), NULL};
  if (wanted.on_host) block.mapped = wanted.slab->buffer.mapped + suballocation->offset;
  os_lock(device->memory_lock);
  wanted.slab->next = device->slabs;
  device->slabs = wanted.slab;
  os_unlock(device->memory_lock);
  return block;
}

void *vulkan_allocate(Device *base, size_t bytes) {
  VulkanDevice *device = (VulkanDevice *)base;
  // Some drivers give more than their maxMemoryAllocationSize, so that is worth a try.
  if (bytes > MIN((uint64_t)base->memory_bytes, device->card.buffers.maxBufferSize) - 2 * (uint64_t)ALIGNMENT)
    fail_for_memory(device, bytes);
  Suballocation *suballocation = suballocation_create(bytes);
  void *block = NULL;
  uint64_t held = 0;
  os_lock(device->memory_lock);
  for (VulkanSlab *slab = device->slabs; slab && !block; slab = slab->next) {
    if (slab->buffer.mapped) continue;
    block = carve(slab, suballocation);
    held += slab->buffer.bytes;
  }
  os_unlock(device->memory_lock);
  if (block) return block;
  uint64_t slab_bytes = MAX(suballocation->bytes + ALIGNMENT, MIN(MAX(held, FIRST_SLAB_BYTES), LARGEST_SLAB_BYTES));
  return carve_from_new_slab(device, (NewSlab){device, slab_bytes, false, NULL}, suballocation, bytes).block;
}

// Such blocks are few and large, so each has a slab of its own.
HostBlock vulkan_allocate_host(Device *base, size_t bytes) {
  VulkanDevice *device = (VulkanDevice *)base;
  Suballocation *suballocation = suballocation_create(bytes);
  return carve_from_new_slab(device, (NewSlab){device, suballocation->bytes + ALIGNMENT, true, NULL}, suballocation,
                             bytes);
}

static VulkanSlab **find_slab(VulkanDevice *device, uint64_t address) {
  VulkanSlab **link = &device->slabs;
  while (*link && address - vulkan_address((*link)->buffer.start) >= (*link)->buffer.bytes) link = &(*link)->next;
  return link;
}

void vulkan_release(Device *base, void *block) {
  if (!block) return;
  VulkanDevice *device = (VulkanDevice *)base;
  uint64_t address = vulkan_address((Memory){block, 0});
  os_lock(device->memory_lock);
  VulkanSlab **slab_link = find_slab(device, address), *slab = *slab_link;
  Suballocation **link = &slab->suballocations;
  while ((*link)->offset != address - vulkan_address(slab->buffer.start)) link = &(*link)->next;
  Suballocation *suballocation = *link;
  *link = suballocation->next;
  bool is_spare = !slab->suballocations && (slab->buffer.bytes > FIRST_SLAB_BYTES || slab->buffer.mapped);
  if (is_spare) *slab_link = slab->next;
  os_unlock(device->memory_lock);
  heap_free(suballocation);
  if (is_spare) destroy_slab(device, slab);
}

void vulkan_release_slabs(VulkanDevice *device) {
  while (device->slabs) {
    VulkanSlab *slab = device->slabs;
    device->slabs = slab->next;
    destroy_slab(device, slab);
  }
}

VulkanBufferOffset vulkan_locate(VulkanDevice *device, Memory memory) {
  VulkanBufferOffset place = {.address = vulkan_address(memory)};
  os_lock(device->memory_lock);
  const VulkanSlab *slab = *find_slab(device, place.address);
  if (slab)
    place =
        (VulkanBufferOffset){slab->buffer.handle, place.address - vulkan_address(slab->buffer.start), place.address};
  os_unlock(device->memory_lock);
  return place;
}
