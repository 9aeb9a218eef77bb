// A VkPhysicalDevice's capabilities, and the Target that is derived from them.
#ifndef TERCEL_DEVICE_VULKAN_CARD_H
#define TERCEL_DEVICE_VULKAN_CARD_H

#include "base/json_writer.h"
#include "device/device.h"
#include "device/vulkan/driver.h"
#include "emit/spirv/spirv.h"

// The extensions that Tercel uses, by their bits in a set.
typedef enum VulkanExtension {
  HAS_SIZE_CONTROL = 1, // part of Vulkan 1.3
  HAS_KHR = 2,
  HAS_NV2 = 4,
  HAS_BFLOAT16 = 8,
  HAS_FLOAT8 = 16,
  HAS_PORTABILITY_SUBSET = 32,
  HAS_SM_BUILTINS = 64,
  HAS_MEMORY_BUDGET = 128,
  HAS_SHARED_VIEWS = 256,
  HAS_STATISTICS = 512,
} VulkanExtension;

enum { VULKAN_EXTENSION_COUNT = 10 };
extern const char *const VULKAN_EXTENSION_NAMES[VULKAN_EXTENSION_COUNT];

typedef struct VulkanFeatures {
  VulkanPhysicalDeviceFeatures2 v10;
  VulkanPhysicalDeviceVulkan11Features v11;
  VulkanPhysicalDeviceVulkan12Features v12;
  VulkanPhysicalDeviceSubgroupSizeControlFeatures sizes;
  VulkanPhysicalDeviceCooperativeMatrixFeaturesKHR khr;
  VulkanPhysicalDeviceCooperativeMatrix2FeaturesNV nv2;
  VulkanPhysicalDeviceShaderBfloat16FeaturesKHR bf16;
  VulkanPhysicalDeviceShaderFloat8FeaturesEXT float8;
  VulkanPhysicalDeviceWorkgroupMemoryExplicitLayoutFeaturesKHR views;
  VulkanPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics;
} VulkanFeatures;

// A cooperative matrix multiply-add that the device lists.
typedef struct CoopmatProperties {
  CoopmatShape sides;
  const char *types[4], *scope; // the types of A, B, C and the result
  bool saturates, is_flexible;  // flexible: any multiples of the sides
  int threads;                  // the workgroup size that a flexible one of workgroup scope needs
} CoopmatProperties;

typedef struct VulkanCard {
  Handle handle;
  unsigned extensions; // VulkanExtension
  VulkanFeatures features;
  VulkanPhysicalDeviceProperties properties;
  VulkanPhysicalDeviceDriverProperties driver;
  VulkanPhysicalDeviceSubgroupProperties subgroups;
  VulkanPhysicalDeviceSubgroupSizeControlProperties subgroup_sizes;
  VulkanPhysicalDeviceFloatControlsProperties floats;
  VulkanPhysicalDeviceShaderSMBuiltinsPropertiesNV units;
  VulkanPhysicalDeviceMaintenance3Properties allocations;
  VulkanPhysicalDeviceMaintenance4Properties buffers;
  VulkanPhysicalDeviceShaderIntegerDotProductProperties dot_products;
  VulkanPhysicalDeviceCooperativeMatrix2PropertiesNV nv2;
  VulkanPhysicalDeviceMemoryProperties memory;
  LIST(VulkanQueueFamilyProperties) families;
  LIST(CoopmatProperties) matrices;
} VulkanCard;

static inline bool vulkan_has_1_3(const VulkanCard *card) {
  return card->properties.apiVersion >= VULKAN_API_VERSION_1_3;
}

// Whether all of its heaps are the host's memory, of which the firmware may call only a small part local.
static inline bool vulkan_is_integrated(const VulkanCard *card) {
  return card->properties.deviceType == VULKAN_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
}

// Fails, saying what is missing, if Tercel cannot use it.
void vulkan_card_read(Arena *arena, const VulkanDriver *driver, Handle handle, VulkanCard *card);
// Clears the features and links those of the core and of these extensions.
void vulkan_features_link(VulkanFeatures *features, unsigned extensions);
void vulkan_card_describe(const VulkanCard *card, Device *device); // sets its name, driver and memory size
void vulkan_card_report(const VulkanCard *card, Json *json);       // its cooperative matrices

typedef struct VulkanChoices {
  Target target;
  SpirvOptions spirv;
  bool fixes_subgroup_size; // each pipeline must ask for it
  bool is_tier_forced;      // it may not give way
  bool is_driver_known;     // its cooperative matrices need no check
  bool reports_spills;      // among the statistics of its pipelines
  double submission_work;   // the most in one submission
} VulkanChoices;

// Applies the request's tier and limits.
VulkanChoices vulkan_choose(const VulkanCard *card, DeviceRequest request);
void vulkan_check_request(DeviceRequest request);
// Takes matrices of this form from the target, with those that depend on them, and logs the reason.
void vulkan_give_up_matrices(Target *target, KirCoopmat form, const char *reason);
void vulkan_give_up_fragments(Target *target, const char *reason);

#endif
