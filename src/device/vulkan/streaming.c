// What weight streaming needs of Vulkan: a second VkQueue where the device has one, and its free memory.
#include "device/vulkan/device.h"

// On one VkQueue the order is the same, but copies and kernels take turns.
static Queue *copy_queue_create(Device *base) {
  const VulkanDevice *device = (VulkanDevice *)base;
  VulkanQueue *queue = (VulkanQueue *)vulkan_queue_create(base, NULL);
  if (device->copy_queue) queue->handle = device->copy_queue;
  return (Queue *)queue;
}

static void follow(Queue *handle, Queue *leading) {
  VulkanQueue *queue = (VulkanQueue *)handle, *leader = (VulkanQueue *)leading;
  vulkan_submit(queue, NULL);
  vulkan_settle(leader);
  queue->awaited_time = vulkan_submit(leader, NULL);
  queue->awaited = leader->timeline;
}

// An integrated GPU would gain nothing by streaming.
static int64_t free_bytes(Device *base) {
  const VulkanDevice *device = (VulkanDevice *)base;
  if (!(device->card.extensions & HAS_MEMORY_BUDGET) ||
      device->card.properties.deviceType != VULKAN_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU)
    return -1;
  VulkanPhysicalDeviceMemoryBudgetPropertiesEXT heaps = VULKAN_NEW(PhysicalDeviceMemoryBudgetPropertiesEXT, );
  device->driver.vkGetPhysicalDeviceMemoryProperties2(device->card.handle,
                                                      &VULKAN_NEW(PhysicalDeviceMemoryProperties2, .pNext = &heaps));
  int64_t vacant = 0;
  for (uint32_t i = 0; i < device->card.memory.memoryHeapCount; i++)
    if (device->card.memory.memoryHeaps[i].flags & VULKAN_MEMORY_HEAP_DEVICE_LOCAL_BIT)
      vacant = MAX(vacant, (int64_t)heaps.heapBudget[i] - (int64_t)heaps.heapUsage[i]);
  return vacant;
}

const StreamingOps VULKAN_STREAMING = {vulkan_allocate_host, vulkan_release, copy_queue_create,
                                       vulkan_copy,          follow,         free_bytes};
