// The provider's callbacks: it claims nodes, and opens a Tercel session for each claimed part.
#include "provider.h"

#include "encode.h"

static const char *ORT_API_CALL get_name(const OrtEp *base) {
  (void)base;
  return PROVIDER_NAME;
}

// A part's graph does not tell which of its inputs are the model's.
static void note_model_inputs(Task *task, ExecutionProvider *provider, const OrtGraph *graph) {
  const OrtNode *parent = NULL;
  if (!ORT_CALL(task, Graph_GetParentNode(graph, &parent)) || parent) return;
  Values inputs = graph_inputs(task, graph);
  for (size_t i = 0; i < inputs.count; i++) {
    task->api->AddKeyValuePair(provider->model_inputs, value_name(task, inputs.items[i]), "");
    provider->has_open_inputs |= !value_fixed_sizes(task, inputs.items[i]);
  }
}

bool provider_is_model_input(Task *task, const ExecutionProvider *provider, const OrtValueInfo *value) {
  return task->api->GetKeyValue(provider->model_inputs, value_name(task, value)) != NULL;
}

static OrtStatus *ORT_API_CALL get_capability(OrtEp *base, const OrtGraph *graph, OrtEpGraphSupportInfo *claims) {
  ExecutionProvider *provider = (ExecutionProvider *)base;
  Task task = {.api = provider->api};
  note_model_inputs(&task, provider, graph);
  claim_nodes(&task, provider, graph, claims);
  return task_finish(&task);
}

static tercel_session *open_part(Task *task, const ExecutionProvider *provider, const OrtGraph *graph,
                                 const OrtNode *fused, OrtNode **context_node) {
  tercel_session *session = NULL;
  tercel_options *options = options_for_session(task, provider, fused);
  Nodes nodes = graph_nodes(task, graph);
  bool is_compiled = nodes.count == 1 && ep_context_is_ours(task, nodes.items[0]);
  bool writes = context_node && !strcmp(config_text(provider, "ep.context_enable"), "1");
  if (is_compiled && writes) task_fail(task, ORT_INVALID_ARGUMENT, "the model is an EPContext model already");
  Bytes model = is_compiled ? (Bytes){0} : encode_model(task, provider, graph, fused, options);
  if (is_compiled)
    session = ep_context_open(task, provider, graph, nodes.items[0], options);
  else if (writes)
    session = ep_context_write(task, provider, graph, fused, model, options, context_node);
  else
    (void)TERCEL_CALL(task, tercel_session_open_memory(model.data, model.size, options, &session));
  free(model.data);
  tercel_options_release(options);
  return session;
}

static void ORT_API_CALL release_computes(OrtEp *base, OrtNodeComputeInfo **computes, size_t count) {
  (void)base;
  for (size_t i = 0; i < count; i++) {
    compute_release(computes[i]);
    computes[i] = NULL;
  }
}

static OrtStatus *ORT_API_CALL compile(OrtEp *base, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                                       OrtNodeComputeInfo **computes, OrtNode **context_nodes) {
  const ExecutionProvider *provider = (const ExecutionProvider *)base;
  for (size_t i = 0; i < count; i++) {
    Task task = {.api = provider->api};
    tercel_session *session = open_part(&task, provider, graphs[i], fused[i], context_nodes ? &context_nodes[i] : NULL);
    computes[i] = compute_create(&task, provider, session, fused[i]);
    if (task_finish(&task)) {
      release_computes(base, computes, i);
      return task.status;
    }
  }
  return NULL;
}

static OrtStatus *ORT_API_CALL get_kernels(OrtEp *base, const OrtKernelRegistry **kernels) {
  *kernels = ((ExecutionProvider *)base)->kernels;
  return NULL;
}

ExecutionProvider *provider_create(Task *task, EpDevices *devices, EpDevice *device, const OrtSessionOptions *options,
                                   const OrtLogger *logger) {
  ExecutionProvider *provider = task_allocate(task, 1, sizeof *provider);
  if (!provider) return NULL;
  OrtEp base = {ORT_API_VERSION,
                get_name,
                get_capability,
                compile,
                .ReleaseNodeComputeInfos = release_computes,
                .GetKernelRegistry = get_kernels};
  *provider = (ExecutionProvider){base, task->api, logger, devices, device, .config = NULL};
  if (device->memory_info) memcpy_kernels_register(task, provider);
  task->api->CreateKeyValuePairs(&provider->model_inputs);
  if (ORT_CALL(task, GetSessionOptionsConfigEntries(options, &provider->config))) {
    options_check(task, provider);
    provider->context_options = options_for_contexts(task, provider);
    // The session may then have an allocator other than Tercel's, which would not report another provider's streams.
    if (!strcmp(config_text(provider, "session.use_env_allocators"), "1")) device_share(device, &provider->is_sharing);
  }
  if (!task->status) return provider;
  provider_release(provider);
  return NULL;
}

void provider_release(ExecutionProvider *provider) {
  if (provider->config) provider->api->ReleaseKeyValuePairs(provider->config);
  provider->api->ReleaseKeyValuePairs(provider->model_inputs);
  provider->api->GetEpApi()->ReleaseKernelRegistry(provider->kernels);
  device_unshare(provider->device, &provider->is_sharing);
  tercel_options_release(provider->context_options);
  free(provider);
}
