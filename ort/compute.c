// Runs a fused node: ONNX Runtime's tensors are bound in place, and each concurrent run takes a context of its own.
#include "provider.h"
#include "runners.h"

typedef struct Compute {
  OrtNodeComputeInfo base;
  const OrtApi *api;
  tercel_session *session;
  const ExecutionProvider *provider;
  size_t input_count, output_count;
  Pool runners;
} Compute;

typedef struct Runner {
  PoolItem item;
  const Compute *compute;
  tercel_context *context;
  Task *task;
  OrtKernelContext *call;
  bool has_stream;        // the session has another provider that queues work on this GPU
  tercel_value *values[]; // the inputs, then the outputs; kept, because a run on the same values is only a replay
} Runner;

static bool wraps(const tercel_value *value, const TensorView *tensor) {
  return value_has_form(value, (tercel_type)tensor->type, tensor->rank, tensor->shape) &&
         tercel_value_data(value) == tensor->data;
}

static tercel_value *copy_strings(Task *task, const OrtValue *source, const TensorView *tensor) {
  tercel_value *value = NULL;
  (void)TERCEL_CALL(task, tercel_value_create(NULL, TERCEL_STRING, (int)tensor->rank, tensor->shape, &value));
  for (size_t i = 0; i < tensor->count; i++) {
    Bytes text = tensor_string(task, source, i);
    (void)TERCEL_CALL(task, tercel_value_set_string(value, i, text.data, text.size));
  }
  return value;
}

// Makes *kept wrap the tensor's memory. Returns true if that took a new value.
static bool follow(const Runner *runner, tercel_value **kept, const OrtValue *source) {
  Task *task = runner->task;
  TensorView tensor = tensor_view(task, source);
  bool has_strings = tensor.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING;
  if (task->status || (!has_strings && wraps(*kept, &tensor))) return false;
  tercel_value_release(*kept);
  *kept = has_strings ? copy_strings(task, source, &tensor) : NULL;
  if (has_strings) return true;
  const OrtEpApi *ep = task->api->GetEpApi();
  const OrtMemoryDevice *memory = ep->Value_GetMemoryDevice(source);
  const EpDevice *device = runner->compute->provider->device;
  bool is_on_host = memory_is_on_host(task->api, memory);
  if (!is_on_host && (!device->memory_info || ep->MemoryDevice_GetDeviceId(memory) != (uint32_t)atoi(device->index)))
    task_fail(task, ORT_INVALID_ARGUMENT, "a tensor is on GPU %u, but the provider was appended for %s device %s",
              ep->MemoryDevice_GetDeviceId(memory), device->provider, device->index);
  return TERCEL_CALL(task, tercel_value_wrap(is_on_host ? NULL : runner->compute->session, (tercel_type)tensor.type,
                                             (int)tensor.rank, tensor.shape, tensor.data, kept));
}

static tercel_value *allocate_output(void *user, size_t index, tercel_type type, int rank, const int64_t *shape) {
  Runner *runner = user;
  tercel_value **kept = &runner->values[runner->compute->input_count + index];
  OrtValue *output = NULL;
  if (type == TERCEL_STRING) return NULL;
  if (ORT_CALL(runner->task, KernelContext_GetOutput(runner->call, index, shape, (size_t)rank, &output)))
    follow(runner, kept, output);
  return runner->task->status ? NULL : *kept;
}

static void deliver_strings(const Runner *runner, size_t index, const tercel_value *value) {
  OrtValue *output = NULL;
  size_t rank = (size_t)tercel_value_rank(value), size = 0;
  (void)ORT_CALL(runner->task, KernelContext_GetOutput(runner->call, index, tercel_value_shape(value), rank, &output));
  const char *text;
  for (size_t i = 0; (text = tercel_value_string(value, i, &size)); i++) {
    char *place = NULL;
    if (ORT_CALL(runner->task, GetResizedStringTensorElementBuffer(output, i, size, &place))) memcpy(place, text, size);
  }
}

// ONNX Runtime orders all nodes of a GPU on one stream, with no wait on the host. Earlier nodes may still be writing
// this part's inputs, or reading the memory of its outputs. Later ones find the part finished.
static void wait_for_earlier_nodes(const Runner *runner) {
  void *stream = NULL;
  if (!runner->compute->provider->device->memory_info) return;
  (void)ORT_CALL(runner->task, KernelContext_GetGPUComputeStream(runner->call, &stream));
  if (stream || runner->has_stream)
    (void)TERCEL_CALL(runner->task,
                      tercel_session_synchronize(runner->compute->session, stream ? stream : TERCEL_DEFAULT_STREAM));
}

// The handle of CUDA's default stream is NULL too, so only its resources tell that stream from none.
static bool has_stream(Task *task, const OrtKernelContext *call) {
  enum { RESOURCE_VERSION = 1, CUBLAS_HANDLE = 10002 };
  void *resource = NULL;
  if (!task->status && !ORT_CALL(task, KernelContext_GetResource(call, RESOURCE_VERSION, CUBLAS_HANDLE, &resource)))
    task_clear_failure(task);
  return resource != NULL;
}

static void run(Runner *runner) {
  Task *task = runner->task;
  const Compute *compute = runner->compute;
  wait_for_earlier_nodes(runner);
  for (size_t i = 0; i < compute->input_count; i++) {
    const OrtValue *input = NULL;
    if (ORT_CALL(task, KernelContext_GetInput(runner->call, i, &input)) && follow(runner, &runner->values[i], input)) {
      const char *name = tercel_port_name(tercel_session_input(compute->session, i));
      (void)TERCEL_CALL(task, tercel_context_set_input(runner->context, name, runner->values[i]));
    }
  }
  (void)TERCEL_CALL(task, tercel_context_run(runner->context));
  for (size_t i = 0; !task->status && i < compute->output_count; i++) {
    const tercel_value *output = tercel_context_output(runner->context, i);
    if (tercel_value_type(output) == TERCEL_STRING) deliver_strings(runner, i, output);
  }
}

static void runner_release(Runner *runner) {
  const Compute *compute = runner->compute;
  tercel_context_release(runner->context);
  for (size_t i = 0; i < compute->input_count + compute->output_count; i++) tercel_value_release(runner->values[i]);
  free(runner);
}

static Runner *take_runner(Task *task, Compute *compute, const OrtKernelContext *call) {
  Runner *runner = pool_take(&compute->runners);
  if (runner) return runner;
  size_t count = compute->input_count + compute->output_count;
  runner = task_allocate(task, 1, sizeof *runner + count * sizeof *runner->values);
  if (!runner) return NULL;
  runner->compute = compute;
  runner->has_stream = has_stream(task, call);
  if (TERCEL_CALL(task, tercel_context_create(compute->session, compute->provider->context_options, &runner->context)))
    tercel_context_set_allocator(runner->context, allocate_output, runner);
  return runner;
}

static OrtStatus *ORT_API_CALL compute_once(OrtNodeComputeInfo *base, void *state, OrtKernelContext *call) {
  (void)state;
  Compute *compute = (Compute *)base;
  Task task = {.api = compute->api};
  Runner *runner = take_runner(&task, compute, call);
  if (!runner) return task_finish(&task);
  runner->task = &task;
  runner->call = call;
  run(runner);
  if (task.status) { // its kept values may no longer be the bound ones
    runner_release(runner);
    return task_finish(&task);
  }
  pool_give(&compute->runners, &runner->item);
  return task_finish(&task);
}

static OrtStatus *ORT_API_CALL create_state(OrtNodeComputeInfo *base, OrtNodeComputeContext *context, void **state) {
  (void)context;
  *state = base;
  return NULL;
}

static void ORT_API_CALL release_state(OrtNodeComputeInfo *base, void *state) { (void)base, (void)state; }

// An EPContext node may have been paired with another model's engine.
static size_t count_ports(Task *task, const tercel_session *session, Values values,
                          const tercel_port *(*port_at)(const tercel_session *, size_t)) {
  size_t count = 0;
  while (count < values.count && port_at(session, count) &&
         !strcmp(tercel_port_name(port_at(session, count)), value_name(task, values.items[count])))
    count++;
  if (count < values.count || port_at(session, count))
    task_fail(task, ORT_INVALID_GRAPH, "the engine's inputs and outputs are not those of its node");
  return count;
}

// Says what was compiled, and what came from an engine or the cache.
static void log_loading(Task *task, const ExecutionProvider *provider, tercel_session *session) {
  OrtLoggingLevel level = ORT_LOGGING_LEVEL_WARNING;
  if (!ORT_CALL(task, Logger_GetLoggingSeverityLevel(provider->logger, &level)) || level > ORT_LOGGING_LEVEL_INFO)
    return;
  tercel_context *context = NULL;
  char *report = NULL;
  (void)TERCEL_CALL(task, tercel_context_create(session, NULL, &context));
  if (TERCEL_CALL(task, tercel_report_context(context, "loading", &report)))
    task_log(task, provider->logger, ORT_LOGGING_LEVEL_INFO, task_text(task, "loading: %s", report));
  tercel_report_release(report);
  tercel_context_release(context);
}

OrtNodeComputeInfo *compute_create(Task *task, const ExecutionProvider *provider, tercel_session *session,
                                   const OrtNode *fused) {
  size_t inputs = session ? count_ports(task, session, node_inputs(task, fused), tercel_session_input) : 0;
  size_t outputs = session ? count_ports(task, session, node_outputs(task, fused), tercel_session_output) : 0;
  log_loading(task, provider, session);
  Compute *compute = task_allocate(task, 1, sizeof *compute);
  if (!compute) {
    tercel_session_release(session);
    return NULL;
  }
  *compute = (Compute){{ORT_API_VERSION, create_state, compute_once, release_state},
                       task->api,
                       session,
                       provider,
                       inputs,
                       outputs,
                       .runners.idle = NULL};
  return &compute->base;
}

void compute_release(OrtNodeComputeInfo *base) {
  Compute *compute = (Compute *)base;
  if (!compute) return;
  for (Runner *runner; (runner = pool_take(&compute->runners));) runner_release(runner);
  tercel_session_release(compute->session);
  free(compute);
}
