// What only native.c calls: the rest of webgpu.h as wgpu-native 27 has it, and that library's own wgpu.h.
#ifndef TERCEL_DEVICE_WEBGPU_NATIVE_H
#define TERCEL_DEVICE_WEBGPU_NATIVE_H

#include "device/webgpu/driver.h"

// clang-format off
#define WEBGPU_NATIVE_CONSTANTS(X)                                                                                     \
  X(ADAPTER_DISCRETE, AdapterType_DiscreteGPU, 1) X(ADAPTER_CPU, AdapterType_CPU, 3)                                   \
  X(FEATURE_TIMESTAMPS, FeatureName_TimestampQuery, 3) X(FEATURE_FLOAT16, FeatureName_ShaderF16, 0xA)                  \
  X(FEATURE_SUBGROUPS, NativeFeature_Subgroup, 0x30021) X(INSTANCE_EXTRAS, SType_InstanceExtras, 0x30006)              \
  X(PRIMARY_BACKENDS, InstanceBackend_Primary, 0x2D) X(DISCARD_LABELS, InstanceFlag_DiscardHalLabels, 4)
enum { WEBGPU_NATIVE_CONSTANTS(WEBGPU_DECLARE_CONSTANT) };

typedef struct WebgpuInstanceExtras {
  WebgpuChainedStruct chain; uint64_t backends, flags; uint32_t unused[3]; WebgpuStringView unused_path;
  uint32_t unused_models[2]; const void *unused_budgets[2];
} WebgpuInstanceExtras;
typedef struct WebgpuInstanceDescriptor { const void *nextInChain; size_t unused[3]; } WebgpuInstanceDescriptor;
typedef struct WebgpuAdapterInfo {
  void *nextInChain; WebgpuStringView vendor, architecture, device, description;
  uint32_t backendType, adapterType, vendorID, deviceID;
} WebgpuAdapterInfo;
// Here `unused` fields have all bits set, which asks for the default.
typedef struct WebgpuLimits {
  void *nextInChain; uint32_t unused[11], maxStorageBuffersPerShaderStage, unused_counts[2];
  uint64_t unused_size, maxStorageBufferBindingSize; uint32_t unused_alignments[3]; uint64_t maxBufferSize;
  uint32_t unused_vertices[5], maxComputeWorkgroupStorageSize, maxComputeInvocationsPerWorkgroup,
      maxComputeWorkgroupSizeX, unused_sides[2], maxComputeWorkgroupsPerDimension;
} WebgpuLimits;
WEBGPU_CALLBACK_INFO(WebgpuRequestDeviceCallbackInfo, uint32_t status, Handle device, WebgpuStringView message);
WEBGPU_CALLBACK_INFO(WebgpuDeviceLostCallbackInfo, const Handle *device, uint32_t reason, WebgpuStringView message);
typedef struct WebgpuUncapturedErrorCallbackInfo {
  const void *nextInChain; void (*callback)(const Handle *, uint32_t, WebgpuStringView, void *, void *); void *unused[2];
} WebgpuUncapturedErrorCallbackInfo;
typedef struct WebgpuDeviceDescriptor {
  const void *nextInChain; WebgpuStringView label; size_t requiredFeatureCount; const uint32_t *requiredFeatures;
  const WebgpuLimits *requiredLimits; size_t unused[3]; WebgpuDeviceLostCallbackInfo deviceLostCallbackInfo;
  WebgpuUncapturedErrorCallbackInfo uncapturedErrorCallbackInfo;
} WebgpuDeviceDescriptor;
// clang-format on

#define WEBGPU_NATIVE_FUNCTIONS(X)                                                                                     \
  X(wgpuGetVersion, uint32_t, void)                                                                                    \
  X(wgpuCreateInstance, Handle, const WebgpuInstanceDescriptor *)                                                      \
  X(wgpuInstanceEnumerateAdapters, size_t, Handle, void *, Handle *)                                                   \
  X(wgpuInstanceRelease, void, Handle)                                                                                 \
  X(wgpuAdapterGetInfo, uint32_t, Handle, WebgpuAdapterInfo *)                                                         \
  X(wgpuAdapterInfoFreeMembers, void, WebgpuAdapterInfo)                                                               \
  X(wgpuAdapterGetLimits, uint32_t, Handle, WebgpuLimits *)                                                            \
  X(wgpuAdapterHasFeature, uint32_t, Handle, uint32_t)                                                                 \
  X(wgpuAdapterRequestDevice, WebgpuFuture, Handle, const WebgpuDeviceDescriptor *, WebgpuRequestDeviceCallbackInfo)   \
  X(wgpuAdapterRelease, void, Handle)                                                                                  \
  X(wgpuDeviceGetLimits, uint32_t, Handle, WebgpuLimits *)                                                             \
  X(wgpuDeviceHasFeature, uint32_t, Handle, uint32_t)                                                                  \
  X(wgpuDeviceGetQueue, Handle, Handle)                                                                                \
  X(wgpuDevicePoll, uint32_t, Handle, uint32_t, const uint64_t *)                                                      \
  X(wgpuDeviceAddRef, void, Handle)                                                                                    \
  X(wgpuDeviceRelease, void, Handle)                                                                                   \
  X(wgpuQueueGetTimestampPeriod, float, Handle)                                                                        \
  X(wgpuQueueRelease, void, Handle)

#endif
