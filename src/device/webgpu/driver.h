// The part of webgpu.h that the device calls, declared here so that building needs no SDK, and the interface behind
// which implementations differ. WebgpuX stands for WGPUX, and the fields named `unused` for those that Tercel leaves
// cleared.
#ifndef TERCEL_DEVICE_WEBGPU_DRIVER_H
#define TERCEL_DEVICE_WEBGPU_DRIVER_H

#include <stdatomic.h>
#include <string.h>

#include "base/os/os.h"

typedef void *Handle;

// clang-format off
// In tests, each is compared with the header's constant of the second name.
#define WEBGPU_CONSTANTS(X)                                                                                            \
  X(MAP_READ, BufferUsage_MapRead, 1) X(COPY_FROM, BufferUsage_CopySrc, 4) X(COPY_TO, BufferUsage_CopyDst, 8)          \
  X(UNIFORM, BufferUsage_Uniform, 0x40) X(STORAGE, BufferUsage_Storage, 0x80)                                          \
  X(QUERY_RESOLVE, BufferUsage_QueryResolve, 0x200) X(MODE_READ, MapMode_Read, 1)                                      \
  X(SOURCE_WGSL, SType_ShaderSourceWGSL, 2) X(TIMESTAMP, QueryType_Timestamp, 2)                                       \
  X(SPONTANEOUS, CallbackMode_AllowSpontaneous, 3)                                                                     \
  X(FILTER_VALIDATION, ErrorFilter_Validation, 1) X(FILTER_MEMORY, ErrorFilter_OutOfMemory, 2)                         \
  X(NO_ERROR, ErrorType_NoError, 1) X(OUT_OF_MEMORY, ErrorType_OutOfMemory, 3)                                         \
  X(MAPPED, MapAsyncStatus_Success, 1) X(POPPED, PopErrorScopeStatus_Success, 1)                                       \
  X(WORK_DONE, QueueWorkDoneStatus_Success, 1)
#define WEBGPU_DECLARE_CONSTANT(name, theirs, value) WEBGPU_##name = (value),
enum { WEBGPU_CONSTANTS(WEBGPU_DECLARE_CONSTANT) };

typedef struct WebgpuStringView { const char *data; size_t length; } WebgpuStringView;
typedef struct WebgpuChainedStruct { const void *next; uint32_t sType; } WebgpuChainedStruct;
typedef struct WebgpuFuture { uint64_t id; } WebgpuFuture; // never read
typedef struct WebgpuBufferDescriptor {
  const void *nextInChain; WebgpuStringView label; uint64_t usage, size; uint32_t mappedAtCreation;
} WebgpuBufferDescriptor;
typedef struct WebgpuShaderSourceWGSL { WebgpuChainedStruct chain; WebgpuStringView code; } WebgpuShaderSourceWGSL;
typedef struct WebgpuShaderModuleDescriptor {
  const void *nextInChain; WebgpuStringView label;
} WebgpuShaderModuleDescriptor;
typedef struct WebgpuProgrammableStageDescriptor {
  const void *nextInChain; Handle module; WebgpuStringView entryPoint; size_t unused[2];
} WebgpuProgrammableStageDescriptor;
// The layout is always NULL, which means "auto".
typedef struct WebgpuComputePipelineDescriptor {
  const void *nextInChain; WebgpuStringView label; Handle layout; WebgpuProgrammableStageDescriptor compute;
} WebgpuComputePipelineDescriptor;
typedef struct WebgpuBindGroupEntry {
  const void *nextInChain; uint32_t binding; Handle buffer; uint64_t offset, size; Handle unused[2];
} WebgpuBindGroupEntry;
typedef struct WebgpuBindGroupDescriptor {
  const void *nextInChain; WebgpuStringView label; Handle layout; size_t entryCount; const WebgpuBindGroupEntry *entries;
} WebgpuBindGroupDescriptor;
typedef struct WebgpuQuerySetDescriptor {
  const void *nextInChain; WebgpuStringView label; uint32_t type, count;
} WebgpuQuerySetDescriptor;
typedef struct WebgpuComputePassTimestampWrites {
  Handle querySet; uint32_t beginningOfPassWriteIndex, endOfPassWriteIndex;
} WebgpuComputePassTimestampWrites;
typedef struct WebgpuComputePassDescriptor {
  const void *nextInChain; WebgpuStringView label; const WebgpuComputePassTimestampWrites *timestampWrites;
} WebgpuComputePassDescriptor;

// Callbacks only note their result and count down, so they may come at any time and on any thread.
#define WEBGPU_CALLBACK_INFO(Name, ...)                                                                                \
  typedef struct Name {                                                                                                \
    const void *nextInChain; uint32_t mode; void (*callback)(__VA_ARGS__, void *, void *); void *userdata1, *userdata2;\
  } Name
WEBGPU_CALLBACK_INFO(WebgpuBufferMapCallbackInfo, uint32_t status, WebgpuStringView message);
WEBGPU_CALLBACK_INFO(WebgpuPopErrorScopeCallbackInfo, uint32_t status, uint32_t type, WebgpuStringView message);
WEBGPU_CALLBACK_INFO(WebgpuQueueWorkDoneCallbackInfo, uint32_t status);
// clang-format on

// Descriptors given as `void *` are always NULL, and there are no dynamic offsets.
#define WEBGPU_FUNCTIONS(X)                                                                                            \
  X(wgpuDeviceCreateBuffer, Handle, Handle, const WebgpuBufferDescriptor *)                                            \
  X(wgpuDeviceCreateShaderModule, Handle, Handle, const WebgpuShaderModuleDescriptor *)                                \
  X(wgpuDeviceCreateComputePipeline, Handle, Handle, const WebgpuComputePipelineDescriptor *)                          \
  X(wgpuDeviceCreateBindGroup, Handle, Handle, const WebgpuBindGroupDescriptor *)                                      \
  X(wgpuDeviceCreateQuerySet, Handle, Handle, const WebgpuQuerySetDescriptor *)                                        \
  X(wgpuDeviceCreateCommandEncoder, Handle, Handle, void *)                                                            \
  X(wgpuDevicePushErrorScope, void, Handle, uint32_t)                                                                  \
  X(wgpuDevicePopErrorScope, WebgpuFuture, Handle, WebgpuPopErrorScopeCallbackInfo)                                    \
  X(wgpuComputePipelineGetBindGroupLayout, Handle, Handle, uint32_t)                                                   \
  X(wgpuBufferGetSize, uint64_t, Handle)                                                                               \
  X(wgpuBufferGetUsage, uint64_t, Handle)                                                                              \
  X(wgpuBufferMapAsync, WebgpuFuture, Handle, uint64_t, size_t, size_t, WebgpuBufferMapCallbackInfo)                   \
  X(wgpuBufferGetConstMappedRange, const void *, Handle, size_t, size_t)                                               \
  X(wgpuBufferUnmap, void, Handle)                                                                                     \
  X(wgpuBufferDestroy, void, Handle)                                                                                   \
  X(wgpuBufferAddRef, void, Handle)                                                                                    \
  X(wgpuCommandEncoderBeginComputePass, Handle, Handle, const WebgpuComputePassDescriptor *)                           \
  X(wgpuCommandEncoderCopyBufferToBuffer, void, Handle, Handle, uint64_t, Handle, uint64_t, uint64_t)                  \
  X(wgpuCommandEncoderResolveQuerySet, void, Handle, Handle, uint32_t, uint32_t, Handle, uint64_t)                     \
  X(wgpuCommandEncoderFinish, Handle, Handle, void *)                                                                  \
  X(wgpuComputePassEncoderSetPipeline, void, Handle, Handle)                                                           \
  X(wgpuComputePassEncoderSetBindGroup, void, Handle, uint32_t, Handle, size_t, const uint32_t *)                      \
  X(wgpuComputePassEncoderDispatchWorkgroups, void, Handle, uint32_t, uint32_t, uint32_t)                              \
  X(wgpuComputePassEncoderEnd, void, Handle)                                                                           \
  X(wgpuQueueWriteBuffer, void, Handle, Handle, uint64_t, const void *, size_t)                                        \
  X(wgpuQueueSubmit, void, Handle, size_t, const Handle *)                                                             \
  X(wgpuQueueOnSubmittedWorkDone, WebgpuFuture, Handle, WebgpuQueueWorkDoneCallbackInfo)                               \
  X(wgpuBufferRelease, void, Handle)                                                                                   \
  X(wgpuShaderModuleRelease, void, Handle)                                                                             \
  X(wgpuComputePipelineRelease, void, Handle)                                                                          \
  X(wgpuBindGroupLayoutRelease, void, Handle)                                                                          \
  X(wgpuBindGroupRelease, void, Handle)                                                                                \
  X(wgpuQuerySetRelease, void, Handle)                                                                                 \
  X(wgpuCommandEncoderRelease, void, Handle)                                                                           \
  X(wgpuComputePassEncoderRelease, void, Handle)                                                                       \
  X(wgpuCommandBufferRelease, void, Handle)

#define WEBGPU_DECLARE_FUNCTION(name, Result, ...) Result (*name)(__VA_ARGS__);
typedef struct WebgpuDriver {
  WEBGPU_FUNCTIONS(WEBGPU_DECLARE_FUNCTION)
} WebgpuDriver;

static inline size_t webgpu_text_length(WebgpuStringView text) {
  return !text.data ? 0 : text.length == SIZE_MAX ? strlen(text.data) : text.length;
}

static inline void webgpu_copy_text(char *to, size_t size, WebgpuStringView text) {
  size_t length = MIN(webgpu_text_length(text), size - 1);
  if (length) memcpy(to, text.data, length);
  to[length] = 0;
}

// ---- The platform interface: native.c implements it on wgpu-native, and browser.c in a browser. ----

// Switches are 0 or 1.
typedef struct WebgpuCapabilities {
  int64_t float16;       // shader-f16
  int64_t subgroups;     // the feature
  int64_t threads;       // the lesser of maxComputeInvocationsPerWorkgroup and maxComputeWorkgroupSizeX
  int64_t shared_bytes;  // maxComputeWorkgroupStorageSize
  int64_t groups;        // maxComputeWorkgroupsPerDimension
  int64_t bindings;      // maxStorageBuffersPerShaderStage
  int64_t binding_bytes; // maxStorageBufferBindingSize
  int64_t buffer_bytes;  // maxBufferSize
} WebgpuCapabilities;

typedef enum WebgpuKind { WEBGPU_INTEGRATED, WEBGPU_DISCRETE, WEBGPU_SOFTWARE } WebgpuKind;

typedef struct WebgpuConnection {
  WebgpuDriver driver;
  Handle device, queue;
  char name[128], driver_name[64];
  WebgpuKind kind;
  WebgpuCapabilities capabilities; // what the device has enabled
  int least_subgroup_size;         // 4 if nothing more is known
  bool declares_subgroups;         // its WGSL wants `enable subgroups`, as the standard says
  bool has_coarse_clock;           // the median of a short kernel's times would be 0
  double tick_nanoseconds;         // of timestamps; 0 without timestamp-query
  // Where submitting to a lost device would abort; otherwise NULL. It may use an error scope.
  bool (*is_lost)(void *own);
  void *own; // the implementation's
} WebgpuConnection;

int webgpu_adapter_count(void); // 0 if there is no implementation
// Takes the application's `device`, or else makes one on that adapter with timestamps and as much of `wanted` as it
// offers. The connection starts cleared, and lasts as long as the arena. Fails, saying what is missing.
void webgpu_connect(Arena *arena, int adapter, Handle device, WebgpuCapabilities wanted, WebgpuConnection *connection);
// The only call that blocks: until callbacks have brought *pending to 0. It may spin until that time. Never fails.
void webgpu_block(const WebgpuConnection *connection, const atomic_int *pending, int64_t spin_until_ns);

#endif
