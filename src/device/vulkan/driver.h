// The part of Vulkan's interface that Tercel calls, declared here so that building needs no SDK. Handles are pointers,
// as on 64-bit hosts. VulkanX stands for VkX, and the fields named `unused` for those that Tercel leaves cleared.
#ifndef TERCEL_DEVICE_VULKAN_DRIVER_H
#define TERCEL_DEVICE_VULKAN_DRIVER_H

#include "base/os/os.h"

typedef void *Handle;
typedef int32_t VulkanResult;

// clang-format off
enum {
  VULKAN_TIMEOUT = 2, VULKAN_ERROR_OUT_OF_HOST_MEMORY = -1, VULKAN_ERROR_OUT_OF_DEVICE_MEMORY = -2,
  VULKAN_ERROR_INITIALIZATION_FAILED = -3, VULKAN_ERROR_DEVICE_LOST = -4, VULKAN_ERROR_INCOMPATIBLE_DRIVER = -9,
  VULKAN_API_VERSION_1_2 = 0x402000, VULKAN_API_VERSION_1_3 = 0x403000,
  VULKAN_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU = 1, VULKAN_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU = 2,
  VULKAN_PHYSICAL_DEVICE_TYPE_CPU = 4, VULKAN_QUEUE_GRAPHICS_BIT = 1, VULKAN_QUEUE_COMPUTE_BIT = 2,
  VULKAN_SHADER_STAGE_COMPUTE_BIT = 0x20, VULKAN_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR = 1,
  VULKAN_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT = 2,
  VULKAN_DRIVER_ID_AMD_PROPRIETARY = 1, VULKAN_DRIVER_ID_AMD_OPEN_SOURCE = 2, VULKAN_DRIVER_ID_NVIDIA_PROPRIETARY = 4,
  VULKAN_DRIVER_ID_INTEL_PROPRIETARY_WINDOWS = 5, VULKAN_DRIVER_ID_INTEL_OPEN_SOURCE_MESA = 6,
  VULKAN_DRIVER_ID_MESA_RADV = 3, VULKAN_DRIVER_ID_MESA_LLVMPIPE = 13,
  VULKAN_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR = 0x40,
  VULKAN_SUBGROUP_FEATURE_SHUFFLE_BIT = 0x10, VULKAN_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL = 1,
  VULKAN_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE = 2, VULKAN_SCOPE_WORKGROUP_KHR = 2, VULKAN_SCOPE_SUBGROUP_KHR = 3,
  VULKAN_COMPONENT_TYPE_FLOAT16_KHR = 0, VULKAN_COMPONENT_TYPE_FLOAT32_KHR = 1,
  VULKAN_COMPONENT_TYPE_BFLOAT16_KHR = 1000141000, VULKAN_COMPONENT_TYPE_FLOAT8_E4M3_EXT = 1000491002,
  VULKAN_COMPONENT_TYPE_FLOAT8_E5M2_EXT = 1000491003,
  VULKAN_MEMORY_PROPERTY_DEVICE_LOCAL_BIT = 1, VULKAN_MEMORY_PROPERTY_HOST_VISIBLE_BIT = 2,
  VULKAN_MEMORY_PROPERTY_HOST_COHERENT_BIT = 4, VULKAN_MEMORY_PROPERTY_HOST_CACHED_BIT = 8,
  VULKAN_MEMORY_HEAP_DEVICE_LOCAL_BIT = 1, VULKAN_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT = 2,
  VULKAN_BUFFER_USAGE_TRANSFER_SRC_BIT = 1, VULKAN_BUFFER_USAGE_TRANSFER_DST_BIT = 2,
  VULKAN_BUFFER_USAGE_STORAGE_BUFFER_BIT = 0x20, VULKAN_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT = 0x20000,
  VULKAN_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT = 2, VULKAN_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT = 1,
  VULKAN_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT = 4, VULKAN_SEMAPHORE_TYPE_TIMELINE = 1,
  VULKAN_PIPELINE_BIND_POINT_COMPUTE = 1, VULKAN_PIPELINE_STAGE_COMPUTE_SHADER_BIT = 0x800,
  VULKAN_PIPELINE_STAGE_TRANSFER_BIT = 0x1000, VULKAN_PIPELINE_STAGE_HOST_BIT = 0x4000,
  VULKAN_ACCESS_SHADER_READ_BIT = 0x20, VULKAN_ACCESS_SHADER_WRITE_BIT = 0x40, VULKAN_ACCESS_TRANSFER_READ_BIT = 0x800,
  VULKAN_ACCESS_TRANSFER_WRITE_BIT = 0x1000, VULKAN_ACCESS_HOST_READ_BIT = 0x2000, VULKAN_QUERY_TYPE_TIMESTAMP = 2,
  VULKAN_QUERY_RESULT_64_BIT = 1, VULKAN_QUERY_RESULT_WAIT_BIT = 2,
};

typedef struct VulkanExtensionProperties { char extensionName[256]; uint32_t specVersion; } VulkanExtensionProperties;
typedef struct VulkanQueueFamilyProperties {
  uint32_t queueFlags, queueCount, timestampValidBits, unused[3];
} VulkanQueueFamilyProperties;
typedef struct VulkanMemoryType { uint32_t propertyFlags, heapIndex; } VulkanMemoryType;
typedef struct VulkanMemoryHeap { uint64_t size; uint32_t flags; } VulkanMemoryHeap;
typedef struct VulkanPhysicalDeviceMemoryProperties {
  uint32_t memoryTypeCount; VulkanMemoryType memoryTypes[32]; uint32_t memoryHeapCount; VulkanMemoryHeap memoryHeaps[16];
} VulkanPhysicalDeviceMemoryProperties;
typedef struct VulkanPhysicalDeviceLimits {
  uint64_t unused0[4]; uint32_t maxPushConstantsSize, unused1[45], maxComputeSharedMemorySize,
  maxComputeWorkGroupCount[3], maxComputeWorkGroupInvocations, maxComputeWorkGroupSize[3], unused2[44];
  float timestampPeriod; uint32_t unused3[19];
} VulkanPhysicalDeviceLimits;
typedef struct VulkanPhysicalDeviceProperties {
  uint32_t apiVersion, driverVersion, vendorID, deviceID, deviceType; char deviceName[256];
  uint8_t pipelineCacheUUID[16]; VulkanPhysicalDeviceLimits limits; uint32_t unused[5];
} VulkanPhysicalDeviceProperties;
typedef struct VulkanPhysicalDeviceFeatures {
  uint32_t unused0[39], shaderFloat64, shaderInt64, unused1[14];
} VulkanPhysicalDeviceFeatures;
typedef struct VulkanMemoryRequirements { uint64_t size, alignment; uint32_t memoryTypeBits; } VulkanMemoryRequirements;
typedef struct VulkanPushConstantRange { uint32_t stageFlags, offset, size; } VulkanPushConstantRange;
typedef struct VulkanBufferCopy { uint64_t srcOffset, dstOffset, size; } VulkanBufferCopy;

// A structure that starts with its type and a link. VULKAN_NEW fills in the type.
#define VULKAN_STRUCT(Name, type, ...) \
  typedef struct Vulkan##Name { uint32_t sType; void *pNext; __VA_ARGS__; } Vulkan##Name; \
  enum { VulkanTypeOf##Name = (type) }
#define VULKAN_NEW(Name, ...) ((Vulkan##Name){.sType = VulkanTypeOf##Name, __VA_ARGS__})

VULKAN_STRUCT(ApplicationInfo, 0, const char *unused0; uint32_t unused1; const char *pEngineName;
              uint32_t engineVersion, apiVersion);
VULKAN_STRUCT(InstanceCreateInfo, 1, uint32_t flags; const VulkanApplicationInfo *pApplicationInfo; void *unused[2];
              uint32_t enabledExtensionCount; const char *const *ppEnabledExtensionNames);
VULKAN_STRUCT(DeviceQueueCreateInfo, 2, uint32_t flags, queueFamilyIndex, queueCount; const float *pQueuePriorities);
VULKAN_STRUCT(DeviceCreateInfo, 3, uint32_t flags, queueCreateInfoCount;
              const VulkanDeviceQueueCreateInfo *pQueueCreateInfos; void *unused[2]; uint32_t enabledExtensionCount;
              const char *const *ppEnabledExtensionNames; const void *pEnabledFeatures);
VULKAN_STRUCT(SubmitInfo, 4, uint32_t waitSemaphoreCount; const Handle *pWaitSemaphores;
              const uint32_t *pWaitDstStageMask; uint32_t commandBufferCount; const Handle *pCommandBuffers;
              uint32_t signalSemaphoreCount; const Handle *pSignalSemaphores);
VULKAN_STRUCT(MemoryAllocateInfo, 5, uint64_t allocationSize; uint32_t memoryTypeIndex);
VULKAN_STRUCT(SemaphoreCreateInfo, 9, uint32_t flags);
VULKAN_STRUCT(QueryPoolCreateInfo, 11, uint32_t flags, queryType, queryCount, unused);
VULKAN_STRUCT(BufferCreateInfo, 12, uint32_t flags; uint64_t size; uint32_t usage; uint32_t unused0[2]; void *unused1);
VULKAN_STRUCT(ShaderModuleCreateInfo, 16, uint32_t flags; size_t codeSize; const uint32_t *pCode);
VULKAN_STRUCT(PipelineCacheCreateInfo, 17, uint32_t flags; size_t initialDataSize; const void *pInitialData);
VULKAN_STRUCT(PipelineShaderStageCreateInfo, 18, uint32_t flags, stage; Handle module; const char *pName; void *unused);
VULKAN_STRUCT(ComputePipelineCreateInfo, 29, uint32_t flags; VulkanPipelineShaderStageCreateInfo stage; Handle layout;
              void *unused[2]);
VULKAN_STRUCT(PipelineLayoutCreateInfo, 30, uint32_t flags, unused0; void *unused1; uint32_t pushConstantRangeCount;
              const VulkanPushConstantRange *pPushConstantRanges);
VULKAN_STRUCT(CommandPoolCreateInfo, 39, uint32_t flags, queueFamilyIndex);
VULKAN_STRUCT(CommandBufferAllocateInfo, 40, Handle commandPool; uint32_t level, commandBufferCount);
VULKAN_STRUCT(CommandBufferBeginInfo, 42, uint32_t flags; void *unused);
VULKAN_STRUCT(MemoryBarrier, 46, uint32_t srcAccessMask, dstAccessMask);
VULKAN_STRUCT(MemoryAllocateFlagsInfo, 1000060000, uint32_t flags, deviceMask);
VULKAN_STRUCT(SemaphoreTypeCreateInfo, 1000207002, uint32_t semaphoreType; uint64_t initialValue);
VULKAN_STRUCT(TimelineSemaphoreSubmitInfo, 1000207003, uint32_t waitSemaphoreValueCount;
              const uint64_t *pWaitSemaphoreValues; uint32_t signalSemaphoreValueCount;
              const uint64_t *pSignalSemaphoreValues);
VULKAN_STRUCT(SemaphoreWaitInfo, 1000207004, uint32_t flags, semaphoreCount; const Handle *pSemaphores;
              const uint64_t *pValues);
VULKAN_STRUCT(PipelineShaderStageRequiredSubgroupSizeCreateInfo, 1000225001, uint32_t requiredSubgroupSize);
VULKAN_STRUCT(BufferDeviceAddressInfo, 1000244001, Handle buffer);
VULKAN_STRUCT(PipelineExecutableInfoKHR, 1000269003, Handle pipeline; uint32_t executableIndex);
VULKAN_STRUCT(PipelineExecutableStatisticKHR, 1000269004, char name[256], description[256]; uint32_t format;
              uint64_t value);

VULKAN_STRUCT(PhysicalDeviceFeatures2, 1000059000, VulkanPhysicalDeviceFeatures features);
VULKAN_STRUCT(PhysicalDeviceVulkan11Features, 49, uint32_t storageBuffer16BitAccess, unused[11]);
VULKAN_STRUCT(PhysicalDeviceVulkan12Features, 51, uint32_t unused0[2], storageBuffer8BitAccess, unused1[4],
              shaderFloat16, shaderInt8, unused2[28], timelineSemaphore, bufferDeviceAddress, unused3[2], vulkanMemoryModel,
              unused4[5]);
VULKAN_STRUCT(PhysicalDeviceSubgroupSizeControlFeatures, 1000225002, uint32_t subgroupSizeControl,
              computeFullSubgroups);
VULKAN_STRUCT(PhysicalDeviceShaderBfloat16FeaturesKHR, 1000141000, uint32_t shaderBFloat16Type, unused,
              shaderBFloat16CooperativeMatrix);
VULKAN_STRUCT(PhysicalDeviceWorkgroupMemoryExplicitLayoutFeaturesKHR, 1000336000,
              uint32_t workgroupMemoryExplicitLayout, unused[3]);
VULKAN_STRUCT(PhysicalDevicePipelineExecutablePropertiesFeaturesKHR, 1000269000, uint32_t pipelineExecutableInfo);
VULKAN_STRUCT(PhysicalDeviceShaderFloat8FeaturesEXT, 1000567000, uint32_t shaderFloat8, shaderFloat8CooperativeMatrix);
VULKAN_STRUCT(PhysicalDeviceCooperativeMatrixFeaturesKHR, 1000506000, uint32_t cooperativeMatrix, unused);
VULKAN_STRUCT(PhysicalDeviceCooperativeMatrix2FeaturesNV, 1000593000, uint32_t cooperativeMatrixWorkgroupScope,
              cooperativeMatrixFlexibleDimensions, cooperativeMatrixReductions, cooperativeMatrixConversions,
              cooperativeMatrixPerElementOperations, cooperativeMatrixTensorAddressing, cooperativeMatrixBlockLoads);

VULKAN_STRUCT(PhysicalDeviceProperties2, 1000059001, VulkanPhysicalDeviceProperties properties);
VULKAN_STRUCT(PhysicalDeviceMemoryProperties2, 1000059006, VulkanPhysicalDeviceMemoryProperties memoryProperties);
VULKAN_STRUCT(PhysicalDeviceMemoryBudgetPropertiesEXT, 1000237000, uint64_t heapBudget[16], heapUsage[16]);
VULKAN_STRUCT(PhysicalDeviceSubgroupProperties, 1000094000, uint32_t subgroupSize, supportedStages,
              supportedOperations, unused);
VULKAN_STRUCT(PhysicalDeviceShaderSMBuiltinsPropertiesNV, 1000154001, uint32_t shaderSMCount, shaderWarpsPerSM);
VULKAN_STRUCT(PhysicalDeviceDriverProperties, 1000196000, uint32_t driverID; char driverName[256], driverInfo[256];
              uint32_t unused);
VULKAN_STRUCT(PhysicalDeviceFloatControlsProperties, 1000197000, uint32_t denormBehaviorIndependence,
              roundingModeIndependence, shaderSignedZeroInfNanPreserveFloat16, shaderSignedZeroInfNanPreserveFloat32,
              shaderSignedZeroInfNanPreserveFloat64, shaderDenormPreserveFloat16, shaderDenormPreserveFloat32,
              shaderDenormPreserveFloat64, unused0[3], shaderRoundingModeRTEFloat16, shaderRoundingModeRTEFloat32,
              shaderRoundingModeRTEFloat64, unused1[3]);
VULKAN_STRUCT(PhysicalDeviceMaintenance3Properties, 1000168000, uint32_t unused; uint64_t maxMemoryAllocationSize);
VULKAN_STRUCT(PhysicalDeviceMaintenance4Properties, 1000413001, uint64_t maxBufferSize);
VULKAN_STRUCT(PhysicalDeviceShaderIntegerDotProductProperties, 1000280001, uint32_t unused0[5],
              integerDotProduct4x8BitPackedMixedSignednessAccelerated, unused1[24]);
VULKAN_STRUCT(PhysicalDeviceCooperativeMatrix2PropertiesNV, 1000593002,
              uint32_t cooperativeMatrixWorkgroupScopeMaxWorkgroupSize, cooperativeMatrixFlexibleDimensionsMaxDimension,
              cooperativeMatrixWorkgroupScopeReservedSharedMemory);
VULKAN_STRUCT(PhysicalDeviceSubgroupSizeControlProperties, 1000225000, uint32_t minSubgroupSize, maxSubgroupSize,
              maxComputeWorkgroupSubgroups, requiredSubgroupSizeStages);
VULKAN_STRUCT(CooperativeMatrixPropertiesKHR, 1000506001, uint32_t MSize, NSize, KSize, AType, BType, CType,
              ResultType, saturatingAccumulation, scope);
VULKAN_STRUCT(CooperativeMatrixFlexibleDimensionsPropertiesNV, 1000593001, uint32_t MGranularity, NGranularity,
              KGranularity, AType, BType, CType, ResultType, saturatingAccumulation, scope, workgroupInvocations);
// clang-format on

// The function, its result and its parameters. Those of extensions may be missing.
#define VULKAN_FUNCTIONS(X)                                                                                            \
  X(vkEnumeratePhysicalDevices, VulkanResult, Handle, uint32_t *, Handle *)                                            \
  X(vkEnumerateDeviceExtensionProperties, VulkanResult, Handle, const char *, uint32_t *, VulkanExtensionProperties *) \
  X(vkGetPhysicalDeviceProperties, void, Handle, VulkanPhysicalDeviceProperties *)                                     \
  X(vkGetPhysicalDeviceProperties2, void, Handle, VulkanPhysicalDeviceProperties2 *)                                   \
  X(vkGetPhysicalDeviceFeatures2, void, Handle, VulkanPhysicalDeviceFeatures2 *)                                       \
  X(vkGetPhysicalDeviceMemoryProperties, void, Handle, VulkanPhysicalDeviceMemoryProperties *)                         \
  X(vkGetPhysicalDeviceMemoryProperties2, void, Handle, VulkanPhysicalDeviceMemoryProperties2 *)                       \
  X(vkGetPhysicalDeviceQueueFamilyProperties, void, Handle, uint32_t *, VulkanQueueFamilyProperties *)                 \
  X(vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR, VulkanResult, Handle, uint32_t *,                               \
    VulkanCooperativeMatrixPropertiesKHR *)                                                                            \
  X(vkGetPhysicalDeviceCooperativeMatrixFlexibleDimensionsPropertiesNV, VulkanResult, Handle, uint32_t *,              \
    VulkanCooperativeMatrixFlexibleDimensionsPropertiesNV *)                                                           \
  X(vkCreateDevice, VulkanResult, Handle, const VulkanDeviceCreateInfo *, void *, Handle *)                            \
  X(vkDestroyDevice, void, Handle, void *)                                                                             \
  X(vkGetDeviceQueue, void, Handle, uint32_t, uint32_t, Handle *)                                                      \
  X(vkQueueSubmit, VulkanResult, Handle, uint32_t, const VulkanSubmitInfo *, Handle)                                   \
  X(vkCreateBuffer, VulkanResult, Handle, const VulkanBufferCreateInfo *, void *, Handle *)                            \
  X(vkDestroyBuffer, void, Handle, Handle, void *)                                                                     \
  X(vkGetBufferMemoryRequirements, void, Handle, Handle, VulkanMemoryRequirements *)                                   \
  X(vkGetBufferDeviceAddress, uint64_t, Handle, const VulkanBufferDeviceAddressInfo *)                                 \
  X(vkAllocateMemory, VulkanResult, Handle, const VulkanMemoryAllocateInfo *, void *, Handle *)                        \
  X(vkFreeMemory, void, Handle, Handle, void *)                                                                        \
  X(vkBindBufferMemory, VulkanResult, Handle, Handle, Handle, uint64_t)                                                \
  X(vkMapMemory, VulkanResult, Handle, Handle, uint64_t, uint64_t, uint32_t, void **)                                  \
  X(vkCreateSemaphore, VulkanResult, Handle, const VulkanSemaphoreCreateInfo *, void *, Handle *)                      \
  X(vkDestroySemaphore, void, Handle, Handle, void *)                                                                  \
  X(vkWaitSemaphores, VulkanResult, Handle, const VulkanSemaphoreWaitInfo *, uint64_t)                                 \
  X(vkCreateShaderModule, VulkanResult, Handle, const VulkanShaderModuleCreateInfo *, void *, Handle *)                \
  X(vkDestroyShaderModule, void, Handle, Handle, void *)                                                               \
  X(vkCreatePipelineLayout, VulkanResult, Handle, const VulkanPipelineLayoutCreateInfo *, void *, Handle *)            \
  X(vkDestroyPipelineLayout, void, Handle, Handle, void *)                                                             \
  X(vkCreatePipelineCache, VulkanResult, Handle, const VulkanPipelineCacheCreateInfo *, void *, Handle *)              \
  X(vkGetPipelineCacheData, VulkanResult, Handle, Handle, size_t *, void *)                                            \
  X(vkDestroyPipelineCache, void, Handle, Handle, void *)                                                              \
  X(vkCreateComputePipelines, VulkanResult, Handle, Handle, uint32_t, const VulkanComputePipelineCreateInfo *, void *, \
    Handle *)                                                                                                          \
  X(vkGetPipelineExecutableStatisticsKHR, VulkanResult, Handle, const VulkanPipelineExecutableInfoKHR *, uint32_t *,   \
    VulkanPipelineExecutableStatisticKHR *)                                                                            \
  X(vkDestroyPipeline, void, Handle, Handle, void *)                                                                   \
  X(vkCreateQueryPool, VulkanResult, Handle, const VulkanQueryPoolCreateInfo *, void *, Handle *)                      \
  X(vkDestroyQueryPool, void, Handle, Handle, void *)                                                                  \
  X(vkGetQueryPoolResults, VulkanResult, Handle, Handle, uint32_t, uint32_t, size_t, void *, uint64_t, uint32_t)       \
  X(vkCreateCommandPool, VulkanResult, Handle, const VulkanCommandPoolCreateInfo *, void *, Handle *)                  \
  X(vkDestroyCommandPool, void, Handle, Handle, void *)                                                                \
  X(vkAllocateCommandBuffers, VulkanResult, Handle, const VulkanCommandBufferAllocateInfo *, Handle *)                 \
  X(vkFreeCommandBuffers, void, Handle, Handle, uint32_t, const Handle *)                                              \
  X(vkBeginCommandBuffer, VulkanResult, Handle, const VulkanCommandBufferBeginInfo *)                                  \
  X(vkEndCommandBuffer, VulkanResult, Handle)                                                                          \
  X(vkCmdBindPipeline, void, Handle, uint32_t, Handle)                                                                 \
  X(vkCmdPushConstants, void, Handle, Handle, uint32_t, uint32_t, uint32_t, const void *)                              \
  X(vkCmdDispatch, void, Handle, uint32_t, uint32_t, uint32_t)                                                         \
  X(vkCmdPipelineBarrier, void, Handle, uint32_t, uint32_t, uint32_t, uint32_t, const VulkanMemoryBarrier *, uint32_t, \
    void *, uint32_t, void *)                                                                                          \
  X(vkCmdCopyBuffer, void, Handle, Handle, Handle, uint32_t, const VulkanBufferCopy *)                                 \
  X(vkCmdFillBuffer, void, Handle, Handle, uint64_t, uint64_t, uint32_t)                                               \
  X(vkCmdResetQueryPool, void, Handle, Handle, uint32_t, uint32_t)                                                     \
  X(vkCmdWriteTimestamp, void, Handle, uint32_t, Handle, uint32_t)

#define VULKAN_DECLARE_FUNCTION(name, Result, ...) Result (*name)(__VA_ARGS__);
typedef struct VulkanDriver {
  Handle instance;
  VULKAN_FUNCTIONS(VULKAN_DECLARE_FUNCTION)
} VulkanDriver;

typedef struct VulkanExtensions {
  uint32_t count;
  VulkanExtensionProperties *all;
} VulkanExtensions;

bool vulkan_has_extension(VulkanExtensions list, const char *name);
// Opens the Vulkan loader and resolves its functions. If `instance` is NULL, it uses Tercel's process-wide instance.
void vulkan_driver_open(VulkanDriver *driver, Handle instance);
// Real GPUs come first. Fails if there is no device.
Handle *vulkan_list_devices(Arena *arena, const VulkanDriver *driver, int *count);
void vulkan_check(VulkanResult result, const char *action); // fails if it is an error

#endif
