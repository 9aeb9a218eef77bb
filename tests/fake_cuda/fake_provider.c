// Stands in for ONNX Runtime's CUDA provider. It takes each Relu, and queues a copy on the session's stream, which the
// stand-in driver delays until something waits for it. Its devices and memory come from a second factory of the plugin.
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <stdlib.h>

#include "fake.h"

#define NAME "QueueingExecutionProvider"
#define MUST(call)                                                                                                     \
  if (call) abort()
#pragma GCC diagnostic ignored "-Wunused-parameter"

enum { MOST_NODES = 16 };

static const OrtApi *api;
static void *plugin;

typedef struct Stream {
  OrtSyncStreamImpl base;
  CudaStream handle;
} Stream;

static void enter_context(void) {
  CudaContext context;
  MUST(cuDevicePrimaryCtxRetain(&context, 0) || cuCtxPushCurrent_v2(context));
}

static void release_stream(OrtSyncStreamImpl *stream) { free(stream); }
static void *handle_of(OrtSyncStreamImpl *stream) { return ((Stream *)stream)->handle; }
static OrtStatus *end_run(OrtSyncStreamImpl *stream) { return NULL; }

static OrtStatus *flush(OrtSyncStreamImpl *stream) {
  enter_context();
  MUST(cuStreamSynchronize(handle_of(stream)));
  return NULL;
}

// Notifications wait for nothing, so the plugin's copies must order themselves.
static void keep_notification(OrtSyncNotificationImpl *notification) {}
static OrtStatus *pass(OrtSyncNotificationImpl *notification) { return NULL; }

// The real provider crashes if it is asked to make a stream wait and is given none.
static OrtStatus *pass_on_device(OrtSyncNotificationImpl *notification, OrtSyncStream *stream) {
  MUST(!stream);
  return NULL;
}

static OrtStatus *create_notification(OrtSyncStreamImpl *stream, OrtSyncNotificationImpl **notification) {
  static OrtSyncNotificationImpl idle = {ORT_API_VERSION, keep_notification, pass, pass_on_device, pass};
  *notification = &idle;
  return NULL;
}

static OrtStatus *create_stream(OrtEpFactory *factory, const OrtMemoryDevice *device, const OrtKeyValuePairs *options,
                                OrtSyncStreamImpl **result) {
  Stream *stream = malloc(sizeof *stream);
  MUST(!stream);
  stream->base = (OrtSyncStreamImpl){ORT_API_VERSION, release_stream, handle_of, create_notification, flush, end_run};
  enter_context();
  MUST(cuStreamCreate(&stream->handle, CUDA_STREAM_NON_BLOCKING));
  *result = &stream->base;
  return NULL;
}

static OrtStatus *queue_copy(OrtNodeComputeInfo *info, void *state, OrtKernelContext *call) {
  const OrtValue *input;
  OrtValue *output;
  ONNXTensorElementDataType type;
  const int64_t *shape;
  const void *from;
  void *to, *stream;
  size_t rank, bytes;
  MUST(api->KernelContext_GetInput(call, 0, &input) || api->GetTensorData(input, &from) ||
       api->GetTensorSizeInBytes(input, &bytes) ||
       api->GetTensorElementTypeAndShapeDataReference(input, &type, &shape, &rank) ||
       api->KernelContext_GetOutput(call, 0, shape, rank, &output) || api->GetTensorMutableData(output, &to) ||
       api->KernelContext_GetGPUComputeStream(call, &stream));
  enter_context();
  MUST(cuMemcpyDtoDAsync_v2((uintptr_t)to, (uintptr_t)from, bytes, stream));
  return NULL;
}

static OrtStatus *create_state(OrtNodeComputeInfo *info, OrtNodeComputeContext *context, void **state) { return NULL; }
static void release_state(OrtNodeComputeInfo *info, void *state) {}
static void release_computes(OrtEp *ep, OrtNodeComputeInfo **computes, size_t count) {}

static OrtStatus *compile(OrtEp *ep, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                          OrtNodeComputeInfo **computes, OrtNode **context_nodes) {
  static OrtNodeComputeInfo copier = {ORT_API_VERSION, create_state, queue_copy, release_state};
  for (size_t i = 0; i < count; i++) computes[i] = &copier;
  return NULL;
}

static OrtStatus *claim(OrtEp *ep, const OrtGraph *graph, OrtEpGraphSupportInfo *claims) {
  const OrtNode *nodes[MOST_NODES];
  const char *op;
  size_t count;
  MUST(api->Graph_GetNumNodes(graph, &count) || count > MOST_NODES || api->Graph_GetNodes(graph, nodes, count));
  for (size_t i = 0; i < count; i++) {
    MUST(api->Node_GetOperatorType(nodes[i], &op));
    if (!strcmp(op, "Relu")) MUST(api->GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(claims, &nodes[i], 1, NULL));
  }
  return NULL;
}

static const char *provider_name(const OrtEp *ep) { return NAME; }
static const char *factory_name(const OrtEpFactory *factory) { return NAME; }
static bool is_stream_aware(const OrtEpFactory *factory) { return true; }
static void release_provider(OrtEpFactory *factory, OrtEp *ep) {}

static OrtStatus *create_provider(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *metadata, size_t count,
                                  const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **ep) {
  static OrtEp provider = {ORT_API_VERSION, provider_name, claim, compile, .ReleaseNodeComputeInfos = release_computes};
  *ep = &provider;
  return NULL;
}

FAKE_EXPORT OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *runtime, const OrtLogger *logger,
                                         OrtEpFactory **factories, size_t room, size_t *count) {
  api = runtime->GetApi(ORT_API_VERSION);
  plugin = dlopen(PLUGIN_PATH, RTLD_NOW);
  MUST(!plugin || ((CreateEpApiFactoriesFn)dlsym(plugin, __func__))(name, runtime, logger, factories, room, count));
  OrtEpFactory *factory = factories[0];
  factory->GetName = factory_name;
  factory->CreateEp = create_provider;
  factory->ReleaseEp = release_provider;
  factory->IsStreamAware = is_stream_aware;
  factory->CreateSyncStreamForDevice = create_stream;
  return NULL;
}

FAKE_EXPORT OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) {
  return ((ReleaseEpApiFactoryFn)dlsym(plugin, __func__))(factory);
}
