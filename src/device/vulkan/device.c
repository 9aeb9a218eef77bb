// Opens a Vulkan device, or adopts the application's.
#include "device/vulkan/device.h"

#include "device/vulkan/provider.h"

static void close_device(Device *device) { arena_destroy(((VulkanDevice *)device)->arena); }

static void report_device(const Device *device, Json *json) {
  vulkan_card_report(&((const VulkanDevice *)device)->card, json);
}

static const DeviceOps VULKAN_OPS = {
    .streaming = &VULKAN_STREAMING,
    .close = close_device,
    .allocate = vulkan_allocate,
    .release = vulkan_release,
    .queue_create = vulkan_queue_create,
    .queue_destroy = vulkan_queue_destroy,
    .queue_set_style = vulkan_queue_set_style,
    .upload = vulkan_upload,
    .download = vulkan_download,
    .copy = vulkan_copy,
    .wait = vulkan_wait,
    .compile = vulkan_compile,
    .kernels = vulkan_kernels,
    .record = vulkan_record,
    .rebind = vulkan_rebind,
    .replay = vulkan_replay,
    .profile = vulkan_profile,
    .recording_destroy = vulkan_recording_destroy,
    .report = report_device,
};

static bool computes(const VulkanCard *card, uint64_t family) {
  return family < (uint64_t)card->families.count && card->families.items[family].queueFlags & VULKAN_QUEUE_COMPUTE_BIT;
}

// A submission to NVIDIA's graphics queue takes three times as long to come back as one to its compute queue.
static uint32_t choose_family(const VulkanCard *card) {
  int chosen = -1;
  for (int family = 0; family < card->families.count; family++) {
    if (!computes(card, (uint64_t)family)) continue;
    const VulkanQueueFamilyProperties *offer = &card->families.items[family];
    if (!(offer->queueFlags & VULKAN_QUEUE_GRAPHICS_BIT) && offer->timestampValidBits) return (uint32_t)family;
    if (chosen < 0) chosen = family;
  }
  if (chosen < 0) fail(ERROR_DEVICE, "Vulkan device %s has no compute queue", card->properties.deviceName);
  return (uint32_t)chosen;
}

static unsigned choose_extensions(const VulkanDevice *device) {
  const Target *target = &device->base.target;
  // The portability subset must be enabled where it is offered.
  unsigned set = device->card.extensions & (HAS_PORTABILITY_SUBSET | HAS_MEMORY_BUDGET);
  if (target->subgroup_size > 1) set |= HAS_SIZE_CONTROL;
  if (target->subgroup_coopmat.m) set |= HAS_KHR;
  if (target->workgroup_coopmat[0].m) set |= HAS_NV2;
  if (target->bf16_coopmat.m) set |= HAS_BFLOAT16;
  if (target->e4m3_coopmat.m || target->e5m2_coopmat.m) set |= HAS_FLOAT8;
  if (device->choices.spirv.has_shared_views) set |= HAS_SHARED_VIEWS;
  if (device->choices.reports_spills) set |= HAS_STATISTICS;
  return set;
}

// Only what the target uses, so that the validation layers notice a kernel that oversteps it.
static void choose_features(const VulkanDevice *device, unsigned extensions, VulkanFeatures *on) {
  const Target *target = &device->base.target;
  vulkan_features_link(on, extensions);
  on->v10.features.shaderInt64 = !target->lacks_int64;
  on->v10.features.shaderFloat64 = !target->lacks_float64;
  on->v11.storageBuffer16BitAccess = on->v12.storageBuffer8BitAccess = !target->lacks_narrow_storage;
  on->v12.shaderFloat16 = !target->lacks_float16;
  on->v12.shaderInt8 = target->int8_coopmat.m > 0;
  on->v12.timelineSemaphore = on->v12.bufferDeviceAddress = on->v12.vulkanMemoryModel = true;
  on->sizes.subgroupSizeControl = device->choices.fixes_subgroup_size;
  on->sizes.computeFullSubgroups = device->choices.spirv.lacks_1_6;
  on->khr.cooperativeMatrix = on->views.workgroupMemoryExplicitLayout = on->statistics.pipelineExecutableInfo = true;
  on->bf16.shaderBFloat16Type = on->bf16.shaderBFloat16CooperativeMatrix = true;
  on->float8.shaderFloat8 = on->float8.shaderFloat8CooperativeMatrix = true;
  void *after_nv2 = on->nv2.pNext;
  on->nv2 = device->card.features.nv2;
  on->nv2.pNext = after_nv2;
}

static void destroy_handle(void *context) {
  const VulkanDevice *device = context;
  device->driver.vkDestroyDevice(device->handle, NULL);
}

static void create_handle(VulkanDevice *device) {
  unsigned extensions = choose_extensions(device);
  VulkanFeatures features;
  choose_features(device, extensions, &features);
  if (vulkan_has_1_3(&device->card)) extensions &= ~(unsigned)HAS_SIZE_CONTROL;
  const char *names[VULKAN_EXTENSION_COUNT];
  uint32_t count = 0;
  for (int i = 0; i < VULKAN_EXTENSION_COUNT; i++)
    if (extensions >> i & 1) names[count++] = VULKAN_EXTENSION_NAMES[i];
  device->family = choose_family(&device->card);
  float priorities[] = {1, 1};
  VulkanDeviceQueueCreateInfo queue = VULKAN_NEW(
      DeviceQueueCreateInfo, .queueFamilyIndex = device->family,
      .queueCount = MIN(device->card.families.items[device->family].queueCount, 2), .pQueuePriorities = priorities);
  VulkanDeviceCreateInfo info =
      VULKAN_NEW(DeviceCreateInfo, .pNext = &features.v10, .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue,
                 .enabledExtensionCount = count, .ppEnabledExtensionNames = names);
  vulkan_check(device->driver.vkCreateDevice(device->card.handle, &info, NULL, &device->handle), "vkCreateDevice");
  arena_defer(device->arena, destroy_handle, device);
  device->driver.vkGetDeviceQueue(device->handle, device->family, 0, &device->queue);
  if (queue.queueCount > 1) device->driver.vkGetDeviceQueue(device->handle, device->family, 1, &device->copy_queue);
}

static void adopt_handle(VulkanDevice *device, ExternalDevice given) {
  if (!computes(&device->card, given.queue_family))
    fail(ERROR_ARGUMENT, "queue family %llu of %s does not compute", (unsigned long long)given.queue_family,
         device->base.name);
  device->base.is_adopted = true;
  device->handle = given.device;
  device->queue = given.queue;
  device->family = (uint32_t)given.queue_family;
}

static Handle find_card(const VulkanDevice *device, const DeviceRequest *request) {
  if (request->external.device) return request->external.adapter;
  int count = 0;
  const Handle *cards = vulkan_list_devices(device->arena, &device->driver, &count);
  if (request->index < 0 || request->index >= count)
    fail(ERROR_DEVICE, "there is no Vulkan device %d: the loader sees %d", request->index, count);
  return cards[request->index];
}

static void tear_down_shared(void *context) {
  const VulkanDevice *device = context;
  VULKAN_DESTROY(device, vkDestroyPipelineLayout, device->layout);
}

static void set_up_shared(Arena *arena, void *object, void *context) {
  const DeviceRequest *request = context;
  VulkanShared *shared = object;
  VulkanDevice *device = &shared->prototype;
  *device = (VulkanDevice){.base = {.ops = &VULKAN_OPS, .provider = "vulkan"}, .arena = arena, .shared = shared};
  vulkan_driver_open(&device->driver, request->external.instance);
  vulkan_card_read(arena, &device->driver, find_card(device, request), &device->card);
  vulkan_card_describe(&device->card, &device->base);
  device->choices = vulkan_choose(&device->card, *request);
  device->base.target = device->choices.target;
  if (request->external.device)
    adopt_handle(device, request->external);
  else
    create_handle(device);
  device->queue_lock = sharing_mutex(arena, device->queue);
  device->base.memory_space = device->handle;
  arena_defer(arena, tear_down_shared, device);
  VulkanPushConstantRange range = {VULKAN_SHADER_STAGE_COMPUTE_BIT, 0, 4 * (uint32_t)device->choices.spirv.push_words};
  VULKAN_CALL(device, vkCreatePipelineLayout,
              &VULKAN_NEW(PipelineLayoutCreateInfo, .pushConstantRangeCount = 1, .pPushConstantRanges = &range), NULL,
              &device->layout);
  vulkan_check_matrices(device);
}

static void tear_down(void *context) {
  VulkanDevice *device = context;
  vulkan_release_slabs(device);
  if (device->shared) sharing_leave(&device->shared->sharing);
}

static void set_up_device(Arena *arena, void *object, void *context) {
  const DeviceRequest *request = context;
  VulkanDevice *device = object;
  *device = (VulkanDevice){0};
  arena_defer(arena, tear_down, device);
  const VulkanShared *shared = sharing_join("vulkan", *request, sizeof(VulkanShared), set_up_shared);
  *device = shared->prototype;
  device->arena = arena;
  device->threads = request->threads;
  device->memory_lock = os_mutex_create(arena);
}

Device *vulkan_open(DeviceRequest request) {
  vulkan_check_request(request); // a mistyped option is an error with or without a driver
  return object_create(sizeof(VulkanDevice), set_up_device, &request);
}

static void count_in_scratch(Arena *scratch, void *count) {
  VulkanDriver *driver = NEW(scratch, VulkanDriver, 1);
  vulkan_driver_open(driver, NULL);
  vulkan_list_devices(scratch, driver, count);
}

static void count_devices(void *count) { with_scratch_arena(count_in_scratch, count); }

int vulkan_device_count(void) {
  int count = 0;
  Error error;
  return try_call(count_devices, &count, &error) ? count : 0;
}
