// Queries a VkPhysicalDevice's features, limits and cooperative matrix shapes.
#include "device/vulkan/card.h"

#include <stdio.h>
#include <string.h>

#include "device/common/fork_guard.h"

typedef struct Extensions {
  uint32_t count;
  VulkanExtensionProperties *all;
} Extensions;

static Extensions read_extensions(Arena *arena, const VulkanDriver *driver, Handle card) {
  Extensions list = {0};
  vulkan_check(driver->vkEnumerateDeviceExtensionProperties(card, NULL, &list.count, NULL), "listing extensions");
  list.all = NEW(arena, VulkanExtensionProperties, list.count);
  vulkan_check(driver->vkEnumerateDeviceExtensionProperties(card, NULL, &list.count, list.all), "listing extensions");
  return list;
}

static bool has_extension(Extensions list, const char *name) {
  for (uint32_t i = 0; i < list.count; i++)
    if (!strcmp(list.all[i].extensionName, name)) return true;
  return false;
}

void vulkan_features_link(VulkanFeatures *f, bool has_1_3, bool has_khr, bool has_nv2) {
  *f = (VulkanFeatures){VULKAN_NEW(PhysicalDeviceFeatures2, .pNext = &f->v11),
                        VULKAN_NEW(PhysicalDeviceVulkan11Features, .pNext = &f->v12),
                        VULKAN_NEW(PhysicalDeviceVulkan12Features, .pNext = has_1_3 ? &f->v13 : NULL),
                        VULKAN_NEW(PhysicalDeviceVulkan13Features, .pNext = has_khr ? &f->khr : NULL),
                        VULKAN_NEW(PhysicalDeviceCooperativeMatrixFeaturesKHR, .pNext = has_nv2 ? &f->nv2 : NULL),
                        VULKAN_NEW(PhysicalDeviceCooperativeMatrix2FeaturesNV, .pNext = NULL)};
}

static void read_properties(const VulkanDriver *driver, VulkanCard *card, bool has_1_3, bool reports_sm_count) {
  card->units = VULKAN_NEW(PhysicalDeviceShaderSMBuiltinsPropertiesNV, .pNext = NULL);
  void *next = reports_sm_count ? &card->units : NULL;
  card->subgroup_sizes = VULKAN_NEW(PhysicalDeviceSubgroupSizeControlProperties, .pNext = next);
  card->subgroups = VULKAN_NEW(PhysicalDeviceSubgroupProperties, .pNext = has_1_3 ? &card->subgroup_sizes : next);
  card->floats = VULKAN_NEW(PhysicalDeviceFloatControlsProperties, .pNext = &card->subgroups);
  card->driver = VULKAN_NEW(PhysicalDeviceDriverProperties, .pNext = &card->floats);
  driver->vkGetPhysicalDeviceProperties2(card->handle, &VULKAN_NEW(PhysicalDeviceProperties2, .pNext = &card->driver));
  driver->vkGetPhysicalDeviceMemoryProperties(card->handle, &card->memory);
}

static const char *component_name(uint32_t type) {
  static const char *const CORE[] = {"float16", "float32", "float64", "int8",   "int16", "int32",
                                     "int64",   "uint8",   "uint16",  "uint32", "uint64"};
  switch (type) {
  case VULKAN_COMPONENT_TYPE_BFLOAT16_KHR: return "bfloat16";
  case VULKAN_COMPONENT_TYPE_FLOAT8_E4M3_EXT: return "float8_e4m3";
  case VULKAN_COMPONENT_TYPE_FLOAT8_E5M2_EXT: return "float8_e5m2";
  default: return type < COUNT_OF(CORE) ? CORE[type] : "unknown";
  }
}

static CoopmatProperties matrix_form(const uint32_t sides[3], const uint32_t types[4], uint32_t scope) {
  CoopmatProperties form = {.sides = {(int)sides[0], (int)sides[1], (int)sides[2]}};
  for (int i = 0; i < COUNT_OF(form.types); i++) form.types[i] = component_name(types[i]);
  form.scope = scope == VULKAN_SCOPE_SUBGROUP_KHR    ? "subgroup"
               : scope == VULKAN_SCOPE_WORKGROUP_KHR ? "workgroup"
                                                     : "other";
  return form;
}

static void read_fixed_matrices(Arena *arena, const VulkanDriver *driver, VulkanCard *card) {
  uint32_t count = 0;
  vulkan_check(driver->vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR(card->handle, &count, NULL),
               "listing matrices");
  VulkanCooperativeMatrixPropertiesKHR *all = NEW(arena, VulkanCooperativeMatrixPropertiesKHR, count);
  for (uint32_t i = 0; i < count; i++) all[i].sType = VulkanTypeOfCooperativeMatrixPropertiesKHR;
  vulkan_check(driver->vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR(card->handle, &count, all),
               "listing matrices");
  for (const VulkanCooperativeMatrixPropertiesKHR *m = all; m < all + count; m++) {
    CoopmatProperties form = matrix_form((uint32_t[]){m->MSize, m->NSize, m->KSize},
                                         (uint32_t[]){m->AType, m->BType, m->CType, m->ResultType}, m->scope);
    form.saturates = m->saturatingAccumulation;
    LIST_PUSH(arena, &card->matrices, form);
  }
}

static void read_flexible_matrices(Arena *arena, const VulkanDriver *driver, VulkanCard *card) {
  typedef VulkanCooperativeMatrixFlexibleDimensionsPropertiesNV Flexible;
  VulkanResult (*list)(Handle, uint32_t *, Flexible *) =
      driver->vkGetPhysicalDeviceCooperativeMatrixFlexibleDimensionsPropertiesNV;
  uint32_t count = 0;
  vulkan_check(list(card->handle, &count, NULL), "listing flexible matrices");
  Flexible *all = NEW(arena, Flexible, count);
  for (uint32_t i = 0; i < count; i++) all[i].sType = VulkanTypeOfCooperativeMatrixFlexibleDimensionsPropertiesNV;
  vulkan_check(list(card->handle, &count, all), "listing flexible matrices");
  for (const Flexible *m = all; m < all + count; m++) {
    CoopmatProperties form = matrix_form((uint32_t[]){m->MGranularity, m->NGranularity, m->KGranularity},
                                         (uint32_t[]){m->AType, m->BType, m->CType, m->ResultType}, m->scope);
    form.saturates = m->saturatingAccumulation;
    form.is_flexible = true;
    form.threads = (int)m->workgroupInvocations;
    LIST_PUSH(arena, &card->matrices, form);
  }
}

static void require(const VulkanCard *card, bool condition, const char *what) {
  if (!condition) fail(ERROR_DEVICE, "Vulkan device %s lacks %s", card->properties.deviceName, what);
}

void vulkan_card_read(Arena *arena, const VulkanDriver *driver, Handle handle, VulkanCard *card) {
  card->handle = handle;
  driver->vkGetPhysicalDeviceProperties(handle, &card->properties);
  fork_guard_note_vendor(card->properties.vendorID); // the application's own device is never listed
  require(card, card->properties.apiVersion >= VULKAN_API_VERSION_1_2, "Vulkan 1.2");
  Extensions extensions = read_extensions(arena, driver, handle);
  bool has_1_3 = card->properties.apiVersion >= VULKAN_API_VERSION_1_3;
  bool has_khr =
      has_extension(extensions, VULKAN_KHR_MATRICES) && driver->vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR;
  bool has_nv2 = has_extension(extensions, VULKAN_NV2_MATRICES) &&
                 driver->vkGetPhysicalDeviceCooperativeMatrixFlexibleDimensionsPropertiesNV;
  card->has_memory_budget = has_extension(extensions, "VK_EXT_memory_budget");
  vulkan_features_link(&card->features, has_1_3, has_khr, has_nv2);
  driver->vkGetPhysicalDeviceFeatures2(handle, &card->features.v10);
  require(card, card->features.v12.bufferDeviceAddress, "bufferDeviceAddress");
  require(card, card->features.v12.vulkanMemoryModel, "vulkanMemoryModel");
  read_properties(driver, card, has_1_3, has_extension(extensions, "VK_NV_shader_sm_builtins"));
  if (card->features.khr.cooperativeMatrix) read_fixed_matrices(arena, driver, card);
  if (card->features.nv2.cooperativeMatrixFlexibleDimensions) read_flexible_matrices(arena, driver, card);

  uint32_t count = 0;
  driver->vkGetPhysicalDeviceQueueFamilyProperties(handle, &count, NULL);
  card->families.items = NEW(arena, VulkanQueueFamilyProperties, count);
  driver->vkGetPhysicalDeviceQueueFamilyProperties(handle, &count, card->families.items);
  card->families.count = card->families.capacity = (int)count;
}

static void write_matrices(Json *json, const VulkanCard *card) {
  static const char *const TYPES[] = {"a", "b", "c", "result"};
  json_open(json, "matrices", '[');
  for (int i = 0; i < card->matrices.count; i++) {
    const CoopmatProperties *form = &card->matrices.items[i];
    json_open(json, NULL, '{');
    json_integer(json, "m", form->sides.m);
    json_integer(json, "n", form->sides.n);
    json_integer(json, "k", form->sides.k);
    for (int type = 0; type < COUNT_OF(TYPES); type++) json_string(json, TYPES[type], form->types[type]);
    json_string(json, "scope", form->scope);
    json_string(json, "sides", form->is_flexible ? "multiples" : "exact");
    json_string(json, "sums", form->saturates ? "saturating" : "plain");
    json_integer(json, "threads", form->threads);
    json_close(json, '}');
  }
  json_close(json, ']');
}

void vulkan_card_report(const VulkanCard *card, Json *json) {
  const VulkanPhysicalDeviceCooperativeMatrix2FeaturesNV *nv2 = &card->features.nv2;
  const struct {
    uint32_t is_present;
    const char *name;
  } features[] = {{nv2->cooperativeMatrixWorkgroupScope, "workgroup scope"},
                  {nv2->cooperativeMatrixFlexibleDimensions, "flexible dimensions"},
                  {nv2->cooperativeMatrixReductions, "reductions"},
                  {nv2->cooperativeMatrixConversions, "conversions"},
                  {nv2->cooperativeMatrixPerElementOperations, "per-element operations"},
                  {nv2->cooperativeMatrixTensorAddressing, "tensor addressing"},
                  {nv2->cooperativeMatrixBlockLoads, "block loads"}};
  write_matrices(json, card);
  json_open(json, "nv2_features", '[');
  for (int i = 0; i < COUNT_OF(features); i++) {
    if (!features[i].is_present) continue;
    json_open(json, NULL, '{');
    json_string(json, "name", features[i].name);
    json_close(json, '}');
  }
  json_close(json, ']');
}

void vulkan_card_describe(const VulkanCard *card, Device *device) {
  snprintf(device->name, sizeof device->name, "%.127s", card->properties.deviceName);
  snprintf(device->driver, sizeof device->driver, "%.20s %.42s", card->driver.driverName, card->driver.driverInfo);
  for (uint32_t i = 0; i < card->memory.memoryHeapCount; i++)
    if (card->memory.memoryHeaps[i].flags & VULKAN_MEMORY_HEAP_DEVICE_LOCAL_BIT)
      device->memory_bytes = MAX(device->memory_bytes, (int64_t)card->memory.memoryHeaps[i].size);
}
