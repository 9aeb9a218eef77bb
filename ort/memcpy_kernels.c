// MemcpyToHost and MemcpyFromHost, which ONNX Runtime puts between nodes on the GPU and nodes on the host, and gives to
// the first GPU provider of the session. It has kernels of its own for a provider that lacks them, but runs those
// without a stream, and its CUDA provider crashes when it is asked to make them wait.
#include "memory.h"
#include "provider.h"

typedef struct MemcpyKernel {
  OrtKernelImpl base;
  const ExecutionProvider *provider;
} MemcpyKernel;

static OrtStatus *ORT_API_CALL run_memcpy(OrtKernelImpl *base, OrtKernelContext *call) {
  const ExecutionProvider *provider = ((const MemcpyKernel *)base)->provider;
  Task task = {.api = provider->api};
  const OrtValue *source = NULL;
  OrtValue *target = NULL;
  void *stream = NULL;
  (void)ORT_CALL(&task, KernelContext_GetInput(call, 0, &source));
  TensorView view = tensor_view(&task, source);
  (void)ORT_CALL(&task, KernelContext_GetOutput(call, 0, view.shape, view.rank, &target));
  (void)ORT_CALL(&task, KernelContext_GetGPUComputeStream(call, &stream));
  Client client = {provider->device, options_stream(provider)};
  if (!task.status) copy_tensor(&task, provider->devices, client, source, target, stream != NULL);
  return task_finish(&task);
}

static void ORT_API_CALL release_memcpy(OrtKernelImpl *kernel) { free(kernel); }

static OrtStatus *ORT_API_CALL create_memcpy(void *state, const OrtKernelInfo *info, OrtKernelImpl **result) {
  (void)info;
  const ExecutionProvider *provider = state;
  Task task = {.api = provider->api};
  MemcpyKernel *kernel = task_allocate(&task, 1, sizeof *kernel);
  if (kernel) *kernel = (MemcpyKernel){{ORT_API_VERSION, .Compute = run_memcpy, .Release = release_memcpy}, provider};
  *result = (OrtKernelImpl *)kernel;
  return task_finish(&task);
}

static void add_memcpy(Task *task, ExecutionProvider *provider, bool is_to_host) {
  const OrtDataType *types[ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4];
  size_t count = 0;
  for (ONNXTensorElementDataType type = 1; type <= ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4; type++) {
    if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING || task->status) continue;
    // A build of ONNX Runtime may lack a type.
    if (ORT_CALL(task, GetEpApi()->GetTensorDataType(type, &types[count]))) count++;
    task_clear_failure(task);
  }
  OrtKernelDefBuilder *builder = NULL;
  OrtKernelDef *definition = NULL;
  (void)ORT_CALL(task, GetEpApi()->CreateKernelDefBuilder(&builder));
  (void)ORT_CALL(task,
                 GetEpApi()->KernelDefBuilder_SetOperatorType(builder, is_to_host ? "MemcpyToHost" : "MemcpyFromHost"));
  (void)ORT_CALL(task, GetEpApi()->KernelDefBuilder_SetDomain(builder, ""));
  (void)ORT_CALL(task, GetEpApi()->KernelDefBuilder_SetSinceVersion(builder, 1, 1));
  (void)ORT_CALL(task, GetEpApi()->KernelDefBuilder_SetExecutionProvider(builder, PROVIDER_NAME));
  (void)ORT_CALL(task, GetEpApi()->KernelDefBuilder_AddTypeConstraint(builder, "T", types, count));
  if (is_to_host)
    (void)ORT_CALL(task, GetEpApi()->KernelDefBuilder_SetOutputMemType(builder, 0, OrtMemTypeCPUOutput));
  else
    (void)ORT_CALL(task, GetEpApi()->KernelDefBuilder_SetInputMemType(builder, 0, OrtMemTypeCPUInput));
  (void)ORT_CALL(task, GetEpApi()->KernelDefBuilder_Build(builder, &definition));
  (void)ORT_CALL(task, GetEpApi()->KernelRegistry_AddKernel(provider->kernels, definition, create_memcpy, provider));
  task->api->GetEpApi()->ReleaseKernelDef(definition);
  task->api->GetEpApi()->ReleaseKernelDefBuilder(builder);
}

void memcpy_kernels_register(Task *task, ExecutionProvider *provider) {
  (void)ORT_CALL(task, GetEpApi()->CreateKernelRegistry(&provider->kernels));
  add_memcpy(task, provider, true);
  add_memcpy(task, provider, false);
}
