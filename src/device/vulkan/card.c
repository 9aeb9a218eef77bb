// Queries a VkPhysicalDevice's features, limits and cooperative matrix shapes.
#include "device/vulkan/card.h"

#include <stdio.h>

#include "device/common/fork_guard.h"

const char *const VULKAN_EXTENSION_NAMES[] = {"VK_EXT_subgroup_size_control",
                                              "VK_KHR_cooperative_matrix",
                                              "VK_NV_cooperative_matrix2",
                                              "VK_KHR_shader_bfloat16",
                                              "VK_EXT_shader_float8",
                                              "VK_KHR_portability_subset",
                                              "VK_NV_shader_sm_builtins",
                                              "VK_EXT_memory_budget",
                                              "VK_KHR_workgroup_memory_explicit_layout",
                                              "VK_KHR_pipeline_executable_properties"};

static unsigned read_extensions(Arena *arena, const VulkanDriver *driver, const VulkanCard *card) {
  VulkanExtensions list = {0};
  Handle handle = card->handle;
  vulkan_check(driver->vkEnumerateDeviceExtensionProperties(handle, NULL, &list.count, NULL), "listing extensions");
  list.all = NEW(arena, VulkanExtensionProperties, list.count);
  vulkan_check(driver->vkEnumerateDeviceExtensionProperties(handle, NULL, &list.count, list.all), "listing extensions");
  unsigned set = vulkan_has_1_3(card) ? HAS_SIZE_CONTROL : 0;
  for (int i = 0; i < VULKAN_EXTENSION_COUNT; i++)
    if (vulkan_has_extension(list, VULKAN_EXTENSION_NAMES[i])) set |= 1U << i;
  if (!driver->vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR) set &= ~(unsigned)HAS_KHR;
  if (!driver->vkGetPhysicalDeviceCooperativeMatrixFlexibleDimensionsPropertiesNV) set &= ~(unsigned)HAS_NV2;
  if (!driver->vkGetPipelineExecutableStatisticsKHR) set &= ~(unsigned)HAS_STATISTICS;
  return set;
}

// Clears a structure, and puts it at the front of the chain if it is wanted.
#define LINK(chain, member, Name, is_wanted)                                                                           \
  ((member) = VULKAN_NEW(Name, .pNext = (chain)), (chain) = (is_wanted) ? (void *)&(member) : (chain))

void vulkan_features_link(VulkanFeatures *f, unsigned extensions) {
  void *chain = NULL;
  LINK(chain, f->statistics, PhysicalDevicePipelineExecutablePropertiesFeaturesKHR, extensions & HAS_STATISTICS);
  LINK(chain, f->views, PhysicalDeviceWorkgroupMemoryExplicitLayoutFeaturesKHR, extensions & HAS_SHARED_VIEWS);
  LINK(chain, f->float8, PhysicalDeviceShaderFloat8FeaturesEXT, extensions & HAS_FLOAT8);
  LINK(chain, f->bf16, PhysicalDeviceShaderBfloat16FeaturesKHR, extensions & HAS_BFLOAT16);
  LINK(chain, f->nv2, PhysicalDeviceCooperativeMatrix2FeaturesNV, extensions & HAS_NV2);
  LINK(chain, f->khr, PhysicalDeviceCooperativeMatrixFeaturesKHR, extensions & HAS_KHR);
  LINK(chain, f->sizes, PhysicalDeviceSubgroupSizeControlFeatures, extensions & HAS_SIZE_CONTROL);
  LINK(chain, f->v12, PhysicalDeviceVulkan12Features, true);
  LINK(chain, f->v11, PhysicalDeviceVulkan11Features, true);
  f->v10 = VULKAN_NEW(PhysicalDeviceFeatures2, .pNext = chain);
}

static void read_properties(const VulkanDriver *driver, VulkanCard *card) {
  void *chain = NULL;
  LINK(chain, card->units, PhysicalDeviceShaderSMBuiltinsPropertiesNV, card->extensions & HAS_SM_BUILTINS);
  LINK(chain, card->nv2, PhysicalDeviceCooperativeMatrix2PropertiesNV, card->extensions & HAS_NV2);
  LINK(chain, card->subgroup_sizes, PhysicalDeviceSubgroupSizeControlProperties, card->extensions & HAS_SIZE_CONTROL);
  LINK(chain, card->dot_products, PhysicalDeviceShaderIntegerDotProductProperties, vulkan_has_1_3(card));
  LINK(chain, card->buffers, PhysicalDeviceMaintenance4Properties, vulkan_has_1_3(card));
  LINK(chain, card->allocations, PhysicalDeviceMaintenance3Properties, true);
  LINK(chain, card->subgroups, PhysicalDeviceSubgroupProperties, true);
  LINK(chain, card->floats, PhysicalDeviceFloatControlsProperties, true);
  LINK(chain, card->driver, PhysicalDeviceDriverProperties, true);
  card->buffers.maxBufferSize = UINT64_MAX;
  driver->vkGetPhysicalDeviceProperties2(card->handle, &VULKAN_NEW(PhysicalDeviceProperties2, .pNext = chain));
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
  card->extensions = read_extensions(arena, driver, card);
  vulkan_features_link(&card->features, card->extensions);
  driver->vkGetPhysicalDeviceFeatures2(handle, &card->features.v10);
  require(card, card->features.v12.bufferDeviceAddress, "bufferDeviceAddress");
  require(card, card->features.v12.vulkanMemoryModel, "vulkanMemoryModel");
  read_properties(driver, card);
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
  for (uint32_t i = 0; i < card->memory.memoryHeapCount; i++) {
    VulkanMemoryHeap heap = card->memory.memoryHeaps[i];
    if (vulkan_is_integrated(card))
      device->memory_bytes += (int64_t)heap.size;
    else if (heap.flags & VULKAN_MEMORY_HEAP_DEVICE_LOCAL_BIT)
      device->memory_bytes = MAX(device->memory_bytes, (int64_t)heap.size);
  }
}
