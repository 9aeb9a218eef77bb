// A VkPhysicalDevice's capabilities, and the Target that is derived from them.
#ifndef TERCEL_DEVICE_VULKAN_CARD_H
#define TERCEL_DEVICE_VULKAN_CARD_H

#include "base/json_writer.h"
#include "device/device.h"
#include "device/vulkan/driver.h"
#include "emit/spirv/spirv.h"

typedef struct VulkanFeatures {
  VulkanPhysicalDeviceFeatures2 v10;
  VulkanPhysicalDeviceVulkan11Features v11;
  VulkanPhysicalDeviceVulkan12Features v12;
  VulkanPhysicalDeviceVulkan13Features v13;
  VulkanPhysicalDeviceCooperativeMatrixFeaturesKHR khr;
  VulkanPhysicalDeviceCooperativeMatrix2FeaturesNV nv2;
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
  VulkanFeatures features;
  VulkanPhysicalDeviceProperties properties;
  VulkanPhysicalDeviceDriverProperties driver;
  VulkanPhysicalDeviceSubgroupProperties subgroups;
  VulkanPhysicalDeviceSubgroupSizeControlProperties subgroup_sizes;
  VulkanPhysicalDeviceFloatControlsProperties floats;
  VulkanPhysicalDeviceShaderSMBuiltinsPropertiesNV units;
  VulkanPhysicalDeviceMemoryProperties memory;
  LIST(VulkanQueueFamilyProperties) families;
  LIST(CoopmatProperties) matrices;
  bool has_memory_budget;
} VulkanCard;

#define VULKAN_KHR_MATRICES "VK_KHR_cooperative_matrix"
#define VULKAN_NV2_MATRICES "VK_NV_cooperative_matrix2"

// Fails, saying what is missing, if Tercel cannot use it.
void vulkan_card_read(Arena *arena, const VulkanDriver *driver, Handle handle, VulkanCard *card);
// Clears the features and links them, those of Vulkan 1.3 and the extensions only if they are wanted.
void vulkan_features_link(VulkanFeatures *features, bool has_1_3, bool has_khr, bool has_nv2);
void vulkan_card_describe(const VulkanCard *card, Device *device); // sets its name, driver and memory size
void vulkan_card_report(const VulkanCard *card, Json *json);       // its cooperative matrices

typedef struct VulkanChoices {
  Target target;
  SpirvOptions spirv;
  bool fixes_subgroup_size; // each pipeline must ask for it
} VulkanChoices;

// Applies the request's tier and limits.
VulkanChoices vulkan_choose(const VulkanCard *card, DeviceRequest request);
void vulkan_check_request(DeviceRequest request);

#endif
