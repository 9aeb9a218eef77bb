// Our declarations of the driver's interface agree with the toolkit's cuda.h.
#include "device/cuda/driver.h"
#include "unit.h"

#include <cuda.h>

#define SPELLING(name) #name
#define SAME_PLACE(ours, our_field, theirs, their_field)                                                               \
  EXPECT(offsetof(ours, our_field) == offsetof(theirs, their_field))

static void constants_agree(Arena *arena) {
  (void)arena;
#define COMPARE_CONSTANT(name, value, original) EXPECT((int)(name) == (int)(original));
  CUDA_CONSTANTS(COMPARE_CONSTANT)
}

static void structures_agree(Arena *arena) {
  (void)arena;
  EXPECT(sizeof(CudaKernelCall) == sizeof(CUDA_KERNEL_NODE_PARAMS));
  SAME_PLACE(CudaKernelCall, grid, CUDA_KERNEL_NODE_PARAMS, gridDimX);
  SAME_PLACE(CudaKernelCall, group, CUDA_KERNEL_NODE_PARAMS, blockDimX);
  SAME_PLACE(CudaKernelCall, shared_bytes, CUDA_KERNEL_NODE_PARAMS, sharedMemBytes);
  SAME_PLACE(CudaKernelCall, arguments, CUDA_KERNEL_NODE_PARAMS, kernelParams);
  SAME_PLACE(CudaKernelCall, extra, CUDA_KERNEL_NODE_PARAMS, extra);
  EXPECT(sizeof(CudaLaunchAttribute) == sizeof(CUlaunchAttribute) &&
         sizeof(CudaLaunchConfig) == sizeof(CUlaunchConfig));
  SAME_PLACE(CudaLaunchAttribute, value, CUlaunchAttribute, value.programmaticStreamSerializationAllowed);
  SAME_PLACE(CudaLaunchConfig, shared_bytes, CUlaunchConfig, sharedMemBytes);
  SAME_PLACE(CudaLaunchConfig, stream, CUlaunchConfig, hStream);
  SAME_PLACE(CudaLaunchConfig, attribute_count, CUlaunchConfig, numAttrs);
  EXPECT(sizeof(CudaEdge) == sizeof(CUgraphEdgeData));
  SAME_PLACE(CudaEdge, from_port, CUgraphEdgeData, from_port);
  SAME_PLACE(CudaEdge, type, CUgraphEdgeData, type);
  EXPECT(sizeof(CudaConditionalNode) == sizeof(CUgraphNodeParams));
  SAME_PLACE(CudaConditionalNode, handle, CUgraphNodeParams, conditional.handle);
  SAME_PLACE(CudaConditionalNode, type, CUgraphNodeParams, conditional.type);
  SAME_PLACE(CudaConditionalNode, body_count, CUgraphNodeParams, conditional.size);
  SAME_PLACE(CudaConditionalNode, bodies, CUgraphNodeParams, conditional.phGraph_out);
  SAME_PLACE(CudaConditionalNode, context, CUgraphNodeParams, conditional.ctx);
  EXPECT(sizeof(CudaNodeAttribute) == sizeof(CUkernelNodeAttrValue));
  EXPECT(sizeof(CudaTensorMap) == sizeof(CUtensorMap));
}

#define CudaKernelCall CUDA_KERNEL_NODE_PARAMS
#define CudaConditionalNode CUgraphNodeParams
#define CudaNodeAttribute CUkernelNodeAttrValue
#define CudaLaunchConfig CUlaunchConfig
#define CudaEdge CUgraphEdgeData
#define CudaTensorMap CUtensorMap

// cuda.h defines each function's name as the symbol that it wants.
static void functions_agree(Arena *arena) {
  (void)arena;
#define COMPARE_FUNCTION(name, suffix, need, ...)                                                                      \
  EXPECT(!strcmp(SPELLING(name), #name #suffix));                                                                      \
  EXPECT(_Generic(&(name), CudaResult(*)(__VA_ARGS__) : true, default : false));
  CUDA_FUNCTIONS(COMPARE_FUNCTION)
}

UNIT_MAIN(TEST(constants_agree), TEST(structures_agree), TEST(functions_agree))
