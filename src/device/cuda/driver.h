// The part of the CUDA driver's interface that Tercel calls, declared here so that building needs no toolkit.
#ifndef TERCEL_DEVICE_CUDA_DRIVER_H
#define TERCEL_DEVICE_CUDA_DRIVER_H

#include <stddef.h>
#include <stdint.h>

typedef unsigned CudaResult, CudaEnum;
typedef unsigned long long CudaAddress;
typedef struct CUctx_st *CudaContext;
typedef struct CUstream_st *CudaStream;
typedef struct CUevent_st *CudaEvent;
typedef struct CUlinkState_st *CudaLinker;
typedef struct CUmod_st *CudaModule;
typedef struct CUfunc_st *CudaFunction;
typedef struct CUgraph_st *CudaGraph;
typedef struct CUgraphNode_st *CudaNode;
typedef struct CUgraphExec_st *CudaExecutable;

typedef struct CudaKernelCall {
  CudaFunction function;
  unsigned grid[3], group[3], shared_bytes;
  void **arguments, **extra;
  void *library_kernel, *context; // drivers before CUDA 12 do not read these
} CudaKernelCall;

typedef struct CudaLaunchAttribute {
  CudaEnum id, padding;
  int value, unused[15];
} CudaLaunchAttribute;

typedef struct CudaLaunchConfig {
  unsigned grid[3], group[3], shared_bytes;
  CudaStream stream;
  CudaLaunchAttribute *attributes;
  unsigned attribute_count;
} CudaLaunchConfig;

typedef struct CudaEdge {
  unsigned char from_port, to_port, type, reserved[5];
} CudaEdge;

typedef struct CudaConditionalNode {
  CudaEnum node_type, reserved[3];
  uint64_t handle;
  CudaEnum type, body_count;
  CudaGraph *bodies; // the driver sets it
  CudaContext context;
  long long unused[26];
} CudaConditionalNode;

typedef union CudaNodeAttribute {
  int is_cooperative;
  uint64_t unused[8];
} CudaNodeAttribute;

typedef struct CudaTensorMap {
  uint64_t opaque[16]; // aligned to 64 bytes
} CudaTensorMap;

// Our name, the value, and NVIDIA's name.
#define CUDA_CONSTANTS(X)                                                                                              \
  X(CUDA_OUT_OF_MEMORY, 2, CUDA_ERROR_OUT_OF_MEMORY)                                                                   \
  X(CUDA_NO_DEVICE, 100, CUDA_ERROR_NO_DEVICE)                                                                         \
  X(CUDA_INVALID_PTX, 218, CUDA_ERROR_INVALID_PTX)                                                                     \
  X(CUDA_UNSUPPORTED_PTX, 222, CUDA_ERROR_UNSUPPORTED_PTX_VERSION)                                                     \
  X(CUDA_NOT_READY, 600, CUDA_ERROR_NOT_READY)                                                                         \
  X(CUDA_UNITS, 16, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)                                                          \
  X(CUDA_IS_INTEGRATED, 18, CU_DEVICE_ATTRIBUTE_INTEGRATED)                                                            \
  X(CUDA_MEMORY_KILOHERTZ, 36, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)                                                  \
  X(CUDA_MEMORY_BUS_BITS, 37, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)                                             \
  X(CUDA_CACHE_BYTES, 38, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)                                                           \
  X(CUDA_UNIT_THREADS, 39, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)                                         \
  X(CUDA_MAJOR, 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)                                                      \
  X(CUDA_MINOR, 76, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)                                                      \
  X(CUDA_UNIT_SHARED_BYTES, 81, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)                              \
  X(CUDA_GROUP_SHARED_BYTES, 97, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)                                \
  X(CUDA_POINTER_MEMORY_TYPE, 2, CU_POINTER_ATTRIBUTE_MEMORY_TYPE)                                                     \
  X(CUDA_MEMORY_PINNED, 1, CU_MEMORYTYPE_HOST)                                                                         \
  X(CUDA_HOST_MAPPED, 2, CU_MEMHOSTALLOC_DEVICEMAP)                                                                    \
  X(CUDA_STREAM_NON_BLOCKING, 1, CU_STREAM_NON_BLOCKING)                                                               \
  X(CUDA_CAPTURE_RELAXED, 2, CU_STREAM_CAPTURE_MODE_RELAXED)                                                           \
  X(CUDA_EVENT_UNTIMED, 2, CU_EVENT_DISABLE_TIMING)                                                                    \
  X(CUDA_EVENT_SLEEPS, 1, CU_EVENT_BLOCKING_SYNC)                                                                      \
  X(CUDA_INPUT_PTX, 1, CU_JIT_INPUT_PTX)                                                                               \
  X(CUDA_ERROR_LOG, 5, CU_JIT_ERROR_LOG_BUFFER)                                                                        \
  X(CUDA_ERROR_LOG_BYTES, 6, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)                                                       \
  X(CUDA_NODE_IS_COOPERATIVE, 2, CU_KERNEL_NODE_ATTRIBUTE_COOPERATIVE)                                                 \
  X(CUDA_FUNCTION_LOCAL_BYTES, 3, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)                                                  \
  X(CUDA_FUNCTION_SHARED_BYTES, 8, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)                                    \
  X(CUDA_FUNCTION_CARVEOUT, 9, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT)                                     \
  X(CUDA_LAUNCH_STARTS_EARLY, 6, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)                                \
  X(CUDA_PORT_PROGRAMMATIC, 1, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC)                                                 \
  X(CUDA_EDGE_PROGRAMMATIC, 1, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)                                                  \
  X(CUDA_NODE_CONDITIONAL, 13, CU_GRAPH_NODE_TYPE_CONDITIONAL)                                                         \
  X(CUDA_CONDITION_IF, 0, CU_GRAPH_COND_TYPE_IF)                                                                       \
  X(CUDA_CONDITION_WHILE, 1, CU_GRAPH_COND_TYPE_WHILE)                                                                 \
  X(CUDA_MAP_8_BITS, 0, CU_TENSOR_MAP_DATA_TYPE_UINT8)                                                                 \
  X(CUDA_MAP_16_BITS, 1, CU_TENSOR_MAP_DATA_TYPE_UINT16)                                                               \
  X(CUDA_MAP_32_BITS, 2, CU_TENSOR_MAP_DATA_TYPE_UINT32)                                                               \
  X(CUDA_MAP_64_BITS, 4, CU_TENSOR_MAP_DATA_TYPE_UINT64)                                                               \
  X(CUDA_MAP_TF32, 11, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32)                                                               \
  X(CUDA_MAP_NO_INTERLEAVE, 0, CU_TENSOR_MAP_INTERLEAVE_NONE)                                                          \
  X(CUDA_MAP_NO_SWIZZLE, 0, CU_TENSOR_MAP_SWIZZLE_NONE)                                                                \
  X(CUDA_MAP_SWIZZLE_32, 1, CU_TENSOR_MAP_SWIZZLE_32B)                                                                 \
  X(CUDA_MAP_SWIZZLE_64, 2, CU_TENSOR_MAP_SWIZZLE_64B)                                                                 \
  X(CUDA_MAP_SWIZZLE_128, 3, CU_TENSOR_MAP_SWIZZLE_128B)                                                               \
  X(CUDA_MAP_PROMOTE_128, 2, CU_TENSOR_MAP_L2_PROMOTION_L2_128B)                                                       \
  X(CUDA_MAP_FILL_ZEROS, 0, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)

#define CUDA_DECLARE_CONSTANT(name, value, original) name = (value),
enum { CUDA_CONSTANTS(CUDA_DECLARE_CONSTANT) };

typedef enum CudaNeed {
  CUDA_REQUIRED,
  CUDA_OPTIONAL,
  CUDA_OR_OLDER, // where the suffixed symbol is missing, the plain one takes the same call
} CudaNeed;

// The function, the suffix of its symbol, the need, and its parameters.
#define CUDA_FUNCTIONS(X)                                                                                              \
  X(cuInit, , CUDA_REQUIRED, unsigned)                                                                                 \
  X(cuDriverGetVersion, , CUDA_REQUIRED, int *)                                                                        \
  X(cuGetErrorName, , CUDA_REQUIRED, CudaResult, const char **)                                                        \
  X(cuGetErrorString, , CUDA_REQUIRED, CudaResult, const char **)                                                      \
  X(cuDeviceGetCount, , CUDA_REQUIRED, int *)                                                                          \
  X(cuDeviceGet, , CUDA_REQUIRED, int *, int)                                                                          \
  X(cuDeviceGetName, , CUDA_REQUIRED, char *, int, int)                                                                \
  X(cuDeviceGetAttribute, , CUDA_REQUIRED, int *, CudaEnum, int)                                                       \
  X(cuDeviceTotalMem, _v2, CUDA_REQUIRED, size_t *, int)                                                               \
  X(cuDevicePrimaryCtxRetain, , CUDA_REQUIRED, CudaContext *, int)                                                     \
  X(cuDevicePrimaryCtxRelease, _v2, CUDA_REQUIRED, int)                                                                \
  X(cuCtxPushCurrent, _v2, CUDA_REQUIRED, CudaContext)                                                                 \
  X(cuCtxPopCurrent, _v2, CUDA_REQUIRED, CudaContext *)                                                                \
  X(cuCtxSynchronize, , CUDA_REQUIRED, void)                                                                           \
  X(cuThreadExchangeStreamCaptureMode, , CUDA_REQUIRED, CudaEnum *)                                                    \
  X(cuMemGetInfo, _v2, CUDA_REQUIRED, size_t *, size_t *)                                                              \
  X(cuMemAlloc, _v2, CUDA_REQUIRED, CudaAddress *, size_t)                                                             \
  X(cuMemFree, _v2, CUDA_REQUIRED, CudaAddress)                                                                        \
  X(cuMemHostAlloc, , CUDA_REQUIRED, void **, size_t, unsigned)                                                        \
  X(cuMemHostGetDevicePointer, _v2, CUDA_REQUIRED, CudaAddress *, void *, unsigned)                                    \
  X(cuMemFreeHost, , CUDA_REQUIRED, void *)                                                                            \
  X(cuMemHostRegister, _v2, CUDA_REQUIRED, void *, size_t, unsigned)                                                   \
  X(cuMemHostUnregister, , CUDA_REQUIRED, void *)                                                                      \
  X(cuPointerGetAttributes, , CUDA_REQUIRED, unsigned, CudaEnum *, void **, CudaAddress)                               \
  X(cuMemcpyHtoDAsync, _v2, CUDA_REQUIRED, CudaAddress, const void *, size_t, CudaStream)                              \
  X(cuMemcpyDtoHAsync, _v2, CUDA_REQUIRED, void *, CudaAddress, size_t, CudaStream)                                    \
  X(cuMemcpyDtoDAsync, _v2, CUDA_REQUIRED, CudaAddress, CudaAddress, size_t, CudaStream)                               \
  X(cuMemsetD8Async, , CUDA_REQUIRED, CudaAddress, unsigned char, size_t, CudaStream)                                  \
  X(cuStreamCreate, , CUDA_REQUIRED, CudaStream *, unsigned)                                                           \
  X(cuStreamSynchronize, , CUDA_REQUIRED, CudaStream)                                                                  \
  X(cuStreamQuery, , CUDA_REQUIRED, CudaStream)                                                                        \
  X(cuStreamWaitEvent, , CUDA_REQUIRED, CudaStream, CudaEvent, unsigned)                                               \
  X(cuStreamDestroy, _v2, CUDA_REQUIRED, CudaStream)                                                                   \
  X(cuEventCreate, , CUDA_REQUIRED, CudaEvent *, unsigned)                                                             \
  X(cuEventRecord, , CUDA_REQUIRED, CudaEvent, CudaStream)                                                             \
  X(cuEventSynchronize, , CUDA_REQUIRED, CudaEvent)                                                                    \
  X(cuEventElapsedTime, _v2, CUDA_OR_OLDER, float *, CudaEvent, CudaEvent)                                             \
  X(cuEventDestroy, _v2, CUDA_REQUIRED, CudaEvent)                                                                     \
  X(cuLinkCreate, _v2, CUDA_REQUIRED, unsigned, CudaEnum *, void **, CudaLinker *)                                     \
  X(cuLinkAddData, _v2, CUDA_REQUIRED, CudaLinker, CudaEnum, void *, size_t, const char *, unsigned, CudaEnum *,       \
    void **)                                                                                                           \
  X(cuLinkComplete, , CUDA_REQUIRED, CudaLinker, void **, size_t *)                                                    \
  X(cuLinkDestroy, , CUDA_REQUIRED, CudaLinker)                                                                        \
  X(cuModuleLoadDataEx, , CUDA_REQUIRED, CudaModule *, const void *, unsigned, CudaEnum *, void **)                    \
  X(cuModuleGetFunction, , CUDA_REQUIRED, CudaFunction *, CudaModule, const char *)                                    \
  X(cuModuleUnload, , CUDA_REQUIRED, CudaModule)                                                                       \
  X(cuFuncGetAttribute, , CUDA_REQUIRED, int *, CudaEnum, CudaFunction)                                                \
  X(cuFuncSetAttribute, , CUDA_REQUIRED, CudaFunction, CudaEnum, int)                                                  \
  X(cuLaunchKernel, , CUDA_REQUIRED, CudaFunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,         \
    unsigned, CudaStream, void **, void **)                                                                            \
  X(cuLaunchCooperativeKernel, , CUDA_REQUIRED, CudaFunction, unsigned, unsigned, unsigned, unsigned, unsigned,        \
    unsigned, unsigned, CudaStream, void **)                                                                           \
  X(cuGraphKernelNodeSetAttribute, , CUDA_REQUIRED, CudaNode, CudaEnum, const CudaNodeAttribute *)                     \
  X(cuLaunchKernelEx, , CUDA_OPTIONAL, const CudaLaunchConfig *, CudaFunction, void **, void **)                       \
  X(cuGraphCreate, , CUDA_REQUIRED, CudaGraph *, unsigned)                                                             \
  X(cuGraphAddKernelNode, _v2, CUDA_OR_OLDER, CudaNode *, CudaGraph, const CudaNode *, size_t, const CudaKernelCall *) \
  X(cuGraphAddDependencies, _v2, CUDA_OPTIONAL, CudaGraph, const CudaNode *, const CudaNode *, const CudaEdge *,       \
    size_t)                                                                                                            \
  X(cuGraphConditionalHandleCreate, , CUDA_OPTIONAL, uint64_t *, CudaGraph, CudaContext, unsigned, unsigned)           \
  X(cuGraphAddNode, _v2, CUDA_OPTIONAL, CudaNode *, CudaGraph, const CudaNode *, const CudaEdge *, size_t,             \
    CudaConditionalNode *)                                                                                             \
  X(cuGraphInstantiateWithFlags, , CUDA_REQUIRED, CudaExecutable *, CudaGraph, unsigned long long)                     \
  X(cuGraphExecKernelNodeSetParams, _v2, CUDA_OR_OLDER, CudaExecutable, CudaNode, const CudaKernelCall *)              \
  X(cuGraphUpload, , CUDA_REQUIRED, CudaExecutable, CudaStream)                                                        \
  X(cuGraphLaunch, , CUDA_REQUIRED, CudaExecutable, CudaStream)                                                        \
  X(cuGraphExecDestroy, , CUDA_REQUIRED, CudaExecutable)                                                               \
  X(cuGraphDestroy, , CUDA_REQUIRED, CudaGraph)                                                                        \
  X(cuTensorMapEncodeTiled, , CUDA_OPTIONAL, CudaTensorMap *, CudaEnum, uint32_t, void *, const uint64_t *,            \
    const uint64_t *, const uint32_t *, const uint32_t *, CudaEnum, CudaEnum, CudaEnum, CudaEnum)                      \
  X(cuTensorMapEncodeIm2col, , CUDA_OPTIONAL, CudaTensorMap *, CudaEnum, uint32_t, void *, const uint64_t *,           \
    const uint64_t *, const int *, const int *, uint32_t, uint32_t, const uint32_t *, CudaEnum, CudaEnum, CudaEnum,    \
    CudaEnum)

#define CUDA_DECLARE_FUNCTION(name, suffix, need, ...) CudaResult (*name)(__VA_ARGS__);
typedef struct CudaDriver {
  int version; // 12040 for CUDA 12.4
  CUDA_FUNCTIONS(CUDA_DECLARE_FUNCTION)
} CudaDriver;

// Loads and starts the driver. Fails, saying what is missing, unless it is new enough and has a device.
void cuda_driver_open(CudaDriver *driver);
// Fails unless the result is success, saying that `action` failed and why. `detail` may be NULL.
void cuda_check(const CudaDriver *driver, CudaResult result, const char *action, const char *detail);

#endif
