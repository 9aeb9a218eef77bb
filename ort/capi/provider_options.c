// The functions that append a provider to session options. Each only records a name and options as text.
#include <inttypes.h>
#include <stdio.h>

#include "capi.h"

static void set_all(Task *task, OrtKeyValuePairs *pairs, const char *const *keys, const char *const *values,
                    size_t count) {
  for (size_t i = 0; i < count; i++) pairs_set(task, pairs, keys[i], values[i]);
}

static void set_number(Task *task, OrtKeyValuePairs *pairs, const char *key, uint64_t number) {
  pairs_set(task, pairs, key, task_text(task, "%" PRIu64, number));
}

API(SessionOptionsAppendExecutionProvider, OrtSessionOptions *options, const char *name, const char *const *keys,
    const char *const *values, size_t count) {
  if (options->provider_count == MAX_PROVIDERS) return status_invalid("a session takes at most 16 providers");
  Task task = NEW_TASK;
  ProviderRequest *request = &options->providers[options->provider_count];
  snprintf(request->name, sizeof request->name, "%s", name);
  set_all(&task, &request->options, keys, values, count);
  if (task.status)
    pairs_clear(&request->options);
  else
    options->provider_count++;
  return task_finish(&task);
}

static OrtStatus *append(OrtSessionOptions *options, const char *name, const void *own) {
  const OrtKeyValuePairs *pairs = own;
  return ort_SessionOptionsAppendExecutionProvider(options, name, (const char *const *)pairs->keys,
                                                   (const char *const *)pairs->values, pairs->count);
}

// For the older structures of options, of which one more member matters.
static OrtStatus *append_device(OrtSessionOptions *options, const char *name, int device, bool has_stream,
                                const void *stream, const char *key, uint64_t number) {
  Task task = NEW_TASK;
  OrtKeyValuePairs pairs = {0};
  pairs_set(&task, &pairs, "device_id", task_text(&task, "%d", device));
  if (has_stream) set_number(&task, &pairs, "user_compute_stream", (uintptr_t)stream);
  if (key) set_number(&task, &pairs, key, number);
  if (!task.status) task.status = append(options, name, &pairs);
  pairs_clear(&pairs);
  return task_finish(&task);
}

// No device is listed to choose among, so a policy that prefers speed takes Tercel's own first choice.
API(SessionOptionsSetEpSelectionPolicy, OrtSessionOptions *options, OrtExecutionProviderDevicePolicy policy) {
  bool wants_gpu = policy == OrtExecutionProviderDevicePolicy_PREFER_GPU ||
                   policy == OrtExecutionProviderDevicePolicy_MAX_PERFORMANCE;
  return wants_gpu ? ort_SessionOptionsAppendExecutionProvider(options, "Tercel", NULL, NULL, 0) : NULL;
}

EXPORTED OrtStatus *OrtSessionOptionsAppendExecutionProvider_CPU(OrtSessionOptions *options, int uses_arena);
OrtStatus *OrtSessionOptionsAppendExecutionProvider_CPU(OrtSessionOptions *options, int uses_arena) {
  (void)uses_arena; // the CPU ends every list, wherever it is appended
  (void)options;
  return NULL;
}

EXPORTED OrtStatus *OrtSessionOptionsAppendExecutionProvider_CUDA(OrtSessionOptions *options, int device) {
  return append_device(options, "CUDA", device, false, NULL, NULL, 0);
}

EXPORTED OrtStatus *OrtSessionOptionsAppendExecutionProvider_Tensorrt(OrtSessionOptions *options, int device) {
  return append_device(options, "Tensorrt", device, false, NULL, NULL, 0);
}

API(SessionOptionsAppendExecutionProvider_CUDA, OrtSessionOptions *options, const OrtCUDAProviderOptions *cuda) {
  return append_device(options, "CUDA", cuda->device_id, cuda->has_user_compute_stream, cuda->user_compute_stream,
                       "gpu_mem_limit", cuda->gpu_mem_limit);
}

API(SessionOptionsAppendExecutionProvider_TensorRT, OrtSessionOptions *options, const OrtTensorRTProviderOptions *own) {
  return append_device(options, "Tensorrt", own->device_id, own->has_user_compute_stream, own->user_compute_stream,
                       "trt_fp16_enable", own->trt_fp16_enable != 0);
}

// The opaque options of the CUDA and TensorRT providers are both OrtKeyValuePairs.
static OrtStatus *update(void *own, const char *const *keys, const char *const *values, size_t count) {
  Task task = NEW_TASK;
  set_all(&task, own, keys, values, count);
  return task_finish(&task);
}

static OrtStatus *update_pointer(void *own, const char *key, const void *pointer) {
  Task task = NEW_TASK;
  set_number(&task, own, key, (uintptr_t)pointer);
  return task_finish(&task);
}

static OrtStatus *read_pointer(const void *own, const char *key, void **out) {
  *out = (void *)(uintptr_t)strtoull(pairs_text(own, key), NULL, 0); // NOLINT(performance-no-int-to-ptr)
  return NULL;
}

static OrtStatus *describe(const void *own, OrtAllocator *allocator, char **out) {
  Task task = NEW_TASK;
  const OrtKeyValuePairs *pairs = own;
  const char *text = "";
  for (size_t i = 0; i < pairs->count; i++)
    text = task_text(&task, "%s%s%s=%s", text, i ? ";" : "", pairs->keys[i], pairs->values[i]);
  if (!task.status) task.status = allocator_give_text(allocator, text, out);
  return task_finish(&task);
}

API(CreateCUDAProviderOptions, OrtCUDAProviderOptionsV2 **out) {
  Task task = NEW_TASK;
  *out = task_allocate(&task, 1, sizeof(OrtKeyValuePairs));
  return task_finish(&task);
}

void ort_ReleaseCUDAProviderOptions(OrtCUDAProviderOptionsV2 *own) {
  ort_ReleaseKeyValuePairs((OrtKeyValuePairs *)own);
}
API(UpdateCUDAProviderOptions, OrtCUDAProviderOptionsV2 *own, const char *const *keys, const char *const *values,
    size_t count) {
  return update(own, keys, values, count);
}
API(UpdateCUDAProviderOptionsWithValue, OrtCUDAProviderOptionsV2 *own, const char *key, void *value) {
  return update_pointer(own, key, value);
}
API(GetCUDAProviderOptionsByName, const OrtCUDAProviderOptionsV2 *own, const char *key, void **out) {
  return read_pointer(own, key, out);
}
API(GetCUDAProviderOptionsAsString, const OrtCUDAProviderOptionsV2 *own, OrtAllocator *allocator, char **out) {
  return describe(own, allocator, out);
}
API(SessionOptionsAppendExecutionProvider_CUDA_V2, OrtSessionOptions *options, const OrtCUDAProviderOptionsV2 *own) {
  return append(options, "CUDA", own);
}

API(CreateTensorRTProviderOptions, OrtTensorRTProviderOptionsV2 **out) {
  Task task = NEW_TASK;
  *out = task_allocate(&task, 1, sizeof(OrtKeyValuePairs));
  return task_finish(&task);
}

void ort_ReleaseTensorRTProviderOptions(OrtTensorRTProviderOptionsV2 *own) {
  ort_ReleaseKeyValuePairs((OrtKeyValuePairs *)own);
}
API(UpdateTensorRTProviderOptions, OrtTensorRTProviderOptionsV2 *own, const char *const *keys,
    const char *const *values, size_t count) {
  return update(own, keys, values, count);
}
API(UpdateTensorRTProviderOptionsWithValue, OrtTensorRTProviderOptionsV2 *own, const char *key, void *value) {
  return update_pointer(own, key, value);
}
API(GetTensorRTProviderOptionsByName, const OrtTensorRTProviderOptionsV2 *own, const char *key, void **out) {
  return read_pointer(own, key, out);
}
API(GetTensorRTProviderOptionsAsString, const OrtTensorRTProviderOptionsV2 *own, OrtAllocator *allocator, char **out) {
  return describe(own, allocator, out);
}
API(SessionOptionsAppendExecutionProvider_TensorRT_V2, OrtSessionOptions *options,
    const OrtTensorRTProviderOptionsV2 *own) {
  return append(options, "Tensorrt", own);
}
