// Opens the Vulkan loader at run time.
#include "device/vulkan/driver.h"

#include <string.h>

#include "device/common/fork_guard.h"
#include "device/common/shared_devices.h"

#if defined(_WIN32)
static const char LOADER[] = "vulkan-1.dll";
#elif defined(__APPLE__)
static const char LOADER[] = "libvulkan.1.dylib";
#else
static const char LOADER[] = "libvulkan.so.1";
#endif

typedef OsFunction (*FindFunction)(Handle instance, const char *name);

void vulkan_check(VulkanResult result, const char *action) {
  switch (result) {
  case VULKAN_ERROR_OUT_OF_HOST_MEMORY: fail(ERROR_MEMORY, "out of memory in %s", action);
  case VULKAN_ERROR_OUT_OF_DEVICE_MEMORY: fail(ERROR_MEMORY, "out of GPU memory in %s", action);
  case VULKAN_ERROR_DEVICE_LOST: fail(ERROR_DEVICE, "%s failed: the Vulkan device is lost; open a new session", action);
  case VULKAN_ERROR_INCOMPATIBLE_DRIVER: fail(ERROR_DEVICE, "the Vulkan loader found no driver");
  default:
    if (result < 0) fail(ERROR_DEVICE, "%s failed with Vulkan error %d", action, (int)result);
  }
}

typedef struct LoaderInstance {
  FindFunction find;
  Handle handle;
} LoaderInstance;

// This runs only when two threads have created an instance at once, for the one that is not kept.
static void destroy_instance(void *context) {
  const LoaderInstance *instance = context;
  ((void (*)(Handle, void *))instance->find(instance->handle, "vkDestroyInstance"))(instance->handle, NULL);
}

// The loader hides drivers that do not conform, such as MoltenVK, from an instance without this extension.
static const char *const PORTABILITY = "VK_KHR_portability_enumeration";

static bool offers_portability(Arena *arena, FindFunction find) {
  typedef VulkanResult (*List)(const char *, uint32_t *, VulkanExtensionProperties *);
  List list = (List)find(NULL, "vkEnumerateInstanceExtensionProperties");
  uint32_t count = 0;
  if (!list || list(NULL, &count, NULL) < 0) return false;
  VulkanExtensionProperties *all = NEW(arena, VulkanExtensionProperties, count);
  return list(NULL, &count, all) >= 0 && vulkan_has_extension((VulkanExtensions){count, all}, PORTABILITY);
}

bool vulkan_has_extension(VulkanExtensions list, const char *name) {
  for (uint32_t i = 0; i < list.count; i++)
    if (!strcmp(list.all[i].extensionName, name)) return true;
  return false;
}

static void *create_instance(Arena *arena, void *find) {
  LoaderInstance *instance = NEW(arena, LoaderInstance, 1);
  instance->find = *(FindFunction *)find;
  VulkanResult (*create)(const VulkanInstanceCreateInfo *, void *, Handle *) =
      (VulkanResult(*)(const VulkanInstanceCreateInfo *, void *, Handle *))instance->find(NULL, "vkCreateInstance");
  if (!create) fail(ERROR_DEVICE, "%s lacks vkCreateInstance", LOADER);
  VulkanApplicationInfo application =
      VULKAN_NEW(ApplicationInfo, .pEngineName = "Tercel", .apiVersion = VULKAN_API_VERSION_1_3);
  VulkanInstanceCreateInfo info =
      VULKAN_NEW(InstanceCreateInfo, .pApplicationInfo = &application, .ppEnabledExtensionNames = &PORTABILITY,
                 .enabledExtensionCount = offers_portability(arena, instance->find));
  if (info.enabledExtensionCount) info.flags = VULKAN_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
  vulkan_check(create(&info, NULL, &instance->handle), "vkCreateInstance");
  arena_defer(arena, destroy_instance, instance);
  return instance->handle;
}

void vulkan_driver_open(VulkanDriver *driver, Handle instance) {
#define VULKAN_LIST_FUNCTION(name, ...) {#name, offsetof(VulkanDriver, name)},
  static const struct {
    const char *name;
    size_t offset;
  } FUNCTIONS[] = {VULKAN_FUNCTIONS(VULKAN_LIST_FUNCTION)};
  if (sizeof(Handle) < sizeof(uint64_t)) fail(ERROR_DEVICE, "the Vulkan provider needs a 64-bit process");
  if (!instance) fork_guard_check("Vulkan");
  char reason[256];
  void *library = os_open_library(LOADER, reason, sizeof reason);
  if (!library) fail(ERROR_DEVICE, "no Vulkan loader was found: %s", reason);
  FindFunction find = (FindFunction)os_find_function(library, "vkGetInstanceProcAddr");
  if (!find) fail(ERROR_DEVICE, "%s lacks vkGetInstanceProcAddr", LOADER);
  driver->instance = instance ? instance : sharing_instance(library, create_instance, (void *)&find);
  const char *missing = NULL;
  for (int i = 0; i < COUNT_OF(FUNCTIONS); i++) {
    OsFunction function = find(driver->instance, FUNCTIONS[i].name);
    memcpy((char *)driver + FUNCTIONS[i].offset, (const void *)&function, sizeof function);
    if (!function && !strstr(FUNCTIONS[i].name, "KHR") && !strstr(FUNCTIONS[i].name, "NV")) missing = FUNCTIONS[i].name;
  }
  if (missing) fail(ERROR_DEVICE, "Tercel needs Vulkan 1.2, and the loader lacks %s", missing);
}

static VulkanPhysicalDeviceProperties properties_of(const VulkanDriver *driver, Handle card) {
  VulkanPhysicalDeviceProperties properties;
  driver->vkGetPhysicalDeviceProperties(card, &properties);
  return properties;
}

static int rank_of(const VulkanDriver *driver, Handle card) {
  switch (properties_of(driver, card).deviceType) {
  case VULKAN_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: return 0;
  case VULKAN_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: return 1;
  case VULKAN_PHYSICAL_DEVICE_TYPE_CPU: return 3;
  default: return 2;
  }
}

Handle *vulkan_list_devices(Arena *arena, const VulkanDriver *driver, int *count) {
  uint32_t found = 0;
  VulkanResult result = driver->vkEnumeratePhysicalDevices(driver->instance, &found, NULL);
  if (result != VULKAN_ERROR_INITIALIZATION_FAILED) vulkan_check(result, "vkEnumeratePhysicalDevices");
  if (!found) fail(ERROR_DEVICE, "no Vulkan driver has a device");
  Handle *cards = NEW(arena, Handle, found);
  vulkan_check(driver->vkEnumeratePhysicalDevices(driver->instance, &found, cards), "vkEnumeratePhysicalDevices");
  *count = (int)found;
  for (int i = 0; i < *count; i++) {
    fork_guard_note_vendor(properties_of(driver, cards[i]).vendorID);
    for (int j = i; j && rank_of(driver, cards[j]) < rank_of(driver, cards[j - 1]); j--) {
      Handle better = cards[j];
      cards[j] = cards[j - 1];
      cards[j - 1] = better;
    }
  }
  return cards;
}
