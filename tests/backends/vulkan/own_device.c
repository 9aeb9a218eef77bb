// An application with a Vulkan device of its own, whose buffers Tercel reads and writes in place. Two sessions on
// Tercel's device then hand a value from one to the other.
// Usage: own-device MODEL [TIER]. The model computes y = -x for 8 floats. With a tier, the device gets its features.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tercel.h>
#include <vulkan/vulkan_core.h>

enum { COUNT = 8 };
static const int64_t SHAPE[] = {COUNT};

typedef struct Gpu {
  VkInstance instance;
  VkPhysicalDevice card;
  VkDevice device;
  VkQueue queue;
  VkBuffer buffer;
  VkDeviceMemory memory;
  float *mapped;
  VkDeviceAddress address;
} Gpu;

#define EXPECT(condition) ((condition) ? (void)0 : stop(__LINE__, #condition))
#define VULKAN(call) EXPECT((call) == VK_SUCCESS)
#define TERCEL(call) succeed(__LINE__, call)

static void stop(int line, const char *reason) {
  fprintf(stderr, "line %d: %s\n", line, reason);
  exit(1);
}

static void succeed(int line, const tercel_error *error) {
  if (error) stop(line, tercel_error_message(error));
}

// Enables no more than docs/vulkan.md asks for.
static void create_device(Gpu *gpu, const char *tier) {
  static const char *const EXTENSIONS[] = {"VK_KHR_cooperative_matrix", "VK_NV_cooperative_matrix2"};
  VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_3};
  VkInstanceCreateInfo instance = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
  VULKAN(vkCreateInstance(&instance, NULL, &gpu->instance));
  EXPECT(vkEnumeratePhysicalDevices(gpu->instance, &(uint32_t){1}, &gpu->card) >= VK_SUCCESS);
  VkBool32 has_khr = tier != NULL, has_nv2 = tier && !strcmp(tier, "nv2");
  VkPhysicalDeviceCooperativeMatrix2FeaturesNV nv2 = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_2_FEATURES_NV, NULL, 1, 1, 1, 1, 1, 1, 1};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR khr = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR,
                                                      has_nv2 ? &nv2 : NULL, .cooperativeMatrix = VK_TRUE};
  VkPhysicalDeviceVulkan13Features v13 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES, &khr,
                                          .subgroupSizeControl = VK_TRUE};
  VkPhysicalDeviceVulkan11Features v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &v13,
                                          .storageBuffer16BitAccess = VK_TRUE};
  VkPhysicalDeviceVulkan12Features features = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                               has_khr ? &v11 : NULL,
                                               .bufferDeviceAddress = VK_TRUE,
                                               .vulkanMemoryModel = VK_TRUE,
                                               .timelineSemaphore = VK_TRUE,
                                               .shaderFloat16 = has_khr,
                                               .storageBuffer8BitAccess = has_khr};
  VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueCount = 1,
                                   .pQueuePriorities = &(float){1}};
  VkDeviceCreateInfo device = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               &features,
                               .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue,
                               .enabledExtensionCount = has_khr + has_nv2,
                               .ppEnabledExtensionNames = EXTENSIONS,
                               .pEnabledFeatures = &(VkPhysicalDeviceFeatures){.shaderInt64 = has_khr}};
  VULKAN(vkCreateDevice(gpu->card, &device, NULL, &gpu->device));
  vkGetDeviceQueue(gpu->device, 0, 0, &gpu->queue);
}

static uint32_t memory_type_for_host(const Gpu *gpu, uint32_t allowed) {
  const VkFlags wanted = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  VkPhysicalDeviceMemoryProperties memory;
  vkGetPhysicalDeviceMemoryProperties(gpu->card, &memory);
  uint32_t type = 0;
  while (!(allowed >> type & 1) || (memory.memoryTypes[type].propertyFlags & wanted) != wanted)
    EXPECT(++type < memory.memoryTypeCount);
  return type;
}

static void create_buffer(Gpu *gpu) {
  VkBufferCreateInfo buffer = {VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = sizeof(float[2 * COUNT]),
                               .usage = VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
  VULKAN(vkCreateBuffer(gpu->device, &buffer, NULL, &gpu->buffer));
  VkMemoryRequirements needs;
  vkGetBufferMemoryRequirements(gpu->device, gpu->buffer, &needs);
  VkMemoryAllocateFlagsInfo flags = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                     .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  VkMemoryAllocateInfo memory = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size,
                                 memory_type_for_host(gpu, needs.memoryTypeBits)};
  VULKAN(vkAllocateMemory(gpu->device, &memory, NULL, &gpu->memory));
  VULKAN(vkBindBufferMemory(gpu->device, gpu->buffer, gpu->memory, 0));
  VULKAN(vkMapMemory(gpu->device, gpu->memory, 0, VK_WHOLE_SIZE, 0, (void **)&gpu->mapped));
  VkBufferDeviceAddressInfo address = {VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, .buffer = gpu->buffer};
  gpu->address = vkGetBufferDeviceAddress(gpu->device, &address);
}

static tercel_session *open_with(const char *model, const char *key, const char *value, const char *tier) {
  tercel_options *options = NULL;
  tercel_session *session = NULL;
  TERCEL(tercel_options_create(&options));
  TERCEL(tercel_options_set(options, key, value));
  if (tier) {
    TERCEL(tercel_options_set(options, "target", tier));
    TERCEL(tercel_options_set(options, "limits", "int64=1,float16=1,narrow=1,subgroups=1"));
    TERCEL(tercel_options_set(options, "precision", "fp16"));
  }
  TERCEL(tercel_session_open(model, options, &session));
  tercel_options_release(options);
  return session;
}

static tercel_value *wrap(tercel_session *session, uintptr_t address) {
  tercel_value *value = NULL;
  TERCEL(tercel_value_wrap(session, TERCEL_FLOAT32, 1, SHAPE, (void *)address, &value));
  return value;
}

static void negate(tercel_session *session, tercel_value *x, tercel_value *y) {
  tercel_context *context = NULL;
  TERCEL(tercel_context_create(session, NULL, &context));
  TERCEL(tercel_context_set_input(context, "x", x));
  TERCEL(tercel_context_set_output(context, "y", y));
  TERCEL(tercel_context_run(context));
  tercel_context_release(context);
}

static void use_own_buffers(const Gpu *gpu, tercel_session *session) {
  float numbers[COUNT];
  tercel_value *x = wrap(session, gpu->address), *y = wrap(session, gpu->address + sizeof numbers);
  tercel_value *host = wrap(NULL, (uintptr_t)numbers);
  for (int i = 0; i < COUNT; i++) gpu->mapped[i] = (float)i + 1;
  negate(session, x, y);
  for (int i = 0; i < COUNT; i++) EXPECT(gpu->mapped[COUNT + i] == -i - 1);
  TERCEL(tercel_value_copy(host, y));
  TERCEL(tercel_value_copy(x, host));
  for (int i = 0; i < COUNT; i++) EXPECT(numbers[i] == -i - 1 && gpu->mapped[i] == -i - 1);
  tercel_value_release(x);
  tercel_value_release(y);
  tercel_value_release(host);
}

static void share_a_value(const char *model, tercel_session *stranger) {
  float numbers[COUNT], results[COUNT] = {0};
  for (int i = 0; i < COUNT; i++) numbers[i] = (float)i + 1;
  tercel_session *first = open_with(model, "provider", "vulkan", NULL),
                 *second = open_with(model, "provider", "vulkan", NULL);
  tercel_value *x = wrap(NULL, (uintptr_t)numbers), *y = wrap(NULL, (uintptr_t)results), *between = NULL;
  TERCEL(tercel_value_create(first, TERCEL_FLOAT32, 1, SHAPE, &between));
  negate(first, x, between);
  negate(second, between, y);
  for (int i = 0; i < COUNT; i++) EXPECT(results[i] == i + 1);

  tercel_context *context = NULL;
  TERCEL(tercel_context_create(stranger, NULL, &context));
  tercel_error *refusal = tercel_context_set_input(context, "x", between);
  EXPECT(refusal); // its address means nothing on another VkDevice
  tercel_error_release(refusal);
  tercel_context_release(context);

  tercel_value_release(between);
  tercel_session_release(first);
  negate(second, x, y);
  for (int i = 0; i < COUNT; i++) EXPECT(results[i] == -i - 1);
  tercel_value_release(x);
  tercel_value_release(y);
  tercel_session_release(second);
}

int main(int count, char **words) {
  EXPECT(count == 2 || count == 3);
  Gpu gpu;
  create_device(&gpu, words[2]);
  create_buffer(&gpu);
  char handles[128];
  snprintf(handles, sizeof handles, "%" PRIuPTR ",%" PRIuPTR ",%" PRIuPTR ",%" PRIuPTR ",0", (uintptr_t)gpu.instance,
           (uintptr_t)gpu.card, (uintptr_t)gpu.device, (uintptr_t)gpu.queue);
  tercel_session *session = open_with(words[1], "vulkan", handles, words[2]);
  use_own_buffers(&gpu, session);
  share_a_value(words[1], session);
  tercel_session_release(session);
  // The validation layers now report whatever Tercel has left behind.
  vkDestroyBuffer(gpu.device, gpu.buffer, NULL);
  vkFreeMemory(gpu.device, gpu.memory, NULL);
  vkDestroyDevice(gpu.device, NULL);
  vkDestroyInstance(gpu.instance, NULL);
  return 0;
}
