// Implements the platform interface of driver.h in a browser. web/src/webgpu.js does the work; this file takes
// descriptors apart for it.
#include "device/webgpu/driver.h"

#ifdef __wasm__

#include <string.h>

#include "base/os/web.h"

// web/src/webgpu.js knows the layout of these three.
typedef struct Recipient {
  enum { TO_MAP, TO_SCOPE, TO_WORK } kind;
  OsFunction callback;
  void *first, *second;
} Recipient;

typedef struct Reply {
  Recipient to;
  uint32_t status, error_type;
  char message[2048];
} Reply;

typedef struct BrowserDeviceInfo {
  uint32_t float16, subgroups, threads, shared_bytes, groups, bindings, binding_bytes, buffer_bytes;
  uint32_t least_subgroup_size, has_timestamps, is_software, is_discrete;
  Handle queue;
} BrowserDeviceInfo;

#define IMPORT(name) WEB_IMPORT(webgpu, name)
IMPORT(describe) void js_describe(BrowserDeviceInfo *description, char *name, size_t name_bytes);
IMPORT(takeReply) void js_take_reply(Reply *reply); // suspends the program until there is one
IMPORT(addRef) void js_add_ref(Handle object);
IMPORT(release) void js_release(Handle object);
IMPORT(pushErrorScope) void js_push_error_scope(Handle device, uint32_t filter);
IMPORT(popErrorScope) void js_pop_error_scope(const Recipient *recipient);
IMPORT(createBuffer) Handle js_create_buffer(uint64_t size, uint32_t usage);
IMPORT(bufferSize) uint64_t js_buffer_size(Handle buffer);
IMPORT(bufferUsage) uint64_t js_buffer_usage(Handle buffer);
IMPORT(mapAsync) void js_map(Handle buffer, uint32_t mode, size_t offset, size_t size, const Recipient *recipient);
IMPORT(mappedRange) const void *js_mapped_range(Handle buffer, size_t offset, size_t size); // NULL for lack of memory
IMPORT(unmap) void js_unmap(Handle buffer);
IMPORT(destroy) void js_destroy(Handle buffer);
IMPORT(createShaderModule) Handle js_create_shader_module(const char *code, size_t size);
IMPORT(createPipeline) Handle js_create_pipeline(Handle module, const char *entry, size_t size);
IMPORT(bindGroupLayout) Handle js_bind_group_layout(Handle pipeline, uint32_t index);
IMPORT(addBinding) void js_add_binding(uint32_t binding, Handle buffer, uint64_t offset, uint64_t size);
IMPORT(createBindGroup) Handle js_create_bind_group(Handle layout); // of the bindings added since the last
IMPORT(createTimestamps) Handle js_create_timestamps(uint32_t count);
IMPORT(createEncoder) Handle js_create_encoder(Handle device, void *descriptor);
IMPORT(beginPass) Handle js_begin_pass(Handle encoder, Handle timestamps, uint32_t begin, uint32_t end);
IMPORT(copy) void js_copy(Handle encoder, Handle from, uint64_t from_offset, Handle to, uint64_t offset, uint64_t size);
IMPORT(resolve) void js_resolve(Handle encoder, Handle set, uint32_t first, uint32_t count, Handle to, uint64_t offset);
IMPORT(finish) Handle js_finish(Handle encoder, void *descriptor);
IMPORT(setPipeline) void js_set_pipeline(Handle pass, Handle pipeline);
IMPORT(setBindGroup) void js_set_bind_group(Handle pass, uint32_t index, Handle group, size_t, const uint32_t *);
IMPORT(dispatch) void js_dispatch(Handle pass, uint32_t x, uint32_t y, uint32_t z);
IMPORT(endPass) void js_end_pass(Handle pass);
IMPORT(write) void js_write(Handle queue, Handle buffer, uint64_t offset, const void *data, size_t size);
IMPORT(submit) void js_submit(Handle queue, size_t count, const Handle *commands);
IMPORT(workDone) void js_work_done(const Recipient *recipient);

#define RECIPIENT(kind, info) (&(Recipient){kind, (OsFunction)(info).callback, (info).userdata1, (info).userdata2})

static Handle create_buffer(Handle device, const WebgpuBufferDescriptor *buffer) {
  (void)device;
  return js_create_buffer(buffer->size, (uint32_t)buffer->usage);
}

static Handle create_shader_module(Handle device, const WebgpuShaderModuleDescriptor *module) {
  (void)device;
  const WebgpuShaderSourceWGSL *source = module->nextInChain;
  return js_create_shader_module(source->code.data, webgpu_text_length(source->code));
}

static Handle create_pipeline(Handle device, const WebgpuComputePipelineDescriptor *pipeline) {
  (void)device;
  WebgpuStringView entry = pipeline->compute.entryPoint;
  return js_create_pipeline(pipeline->compute.module, entry.data, webgpu_text_length(entry));
}

static Handle create_bind_group(Handle device, const WebgpuBindGroupDescriptor *group) {
  (void)device;
  for (const WebgpuBindGroupEntry *entry = group->entries; entry < group->entries + group->entryCount; entry++)
    js_add_binding(entry->binding, entry->buffer, entry->offset, entry->size);
  return js_create_bind_group(group->layout);
}

static Handle create_query_set(Handle device, const WebgpuQuerySetDescriptor *set) {
  (void)device;
  return js_create_timestamps(set->count);
}

static Handle begin_pass(Handle encoder, const WebgpuComputePassDescriptor *pass) {
  const WebgpuComputePassTimestampWrites *writes = pass ? pass->timestampWrites : NULL;
  if (!writes) return js_begin_pass(encoder, NULL, 0, 0);
  return js_begin_pass(encoder, writes->querySet, writes->beginningOfPassWriteIndex, writes->endOfPassWriteIndex);
}

static WebgpuFuture pop_error_scope(Handle device, WebgpuPopErrorScopeCallbackInfo info) {
  (void)device;
  js_pop_error_scope(RECIPIENT(TO_SCOPE, info));
  return (WebgpuFuture){0};
}

static WebgpuFuture map(Handle buffer, uint64_t mode, size_t offset, size_t size, WebgpuBufferMapCallbackInfo info) {
  js_map(buffer, (uint32_t)mode, offset, size, RECIPIENT(TO_MAP, info));
  return (WebgpuFuture){0};
}

static WebgpuFuture work_done(Handle queue, WebgpuQueueWorkDoneCallbackInfo info) {
  (void)queue;
  js_work_done(RECIPIENT(TO_WORK, info));
  return (WebgpuFuture){0};
}

static const WebgpuDriver DRIVER = {
    .wgpuDeviceCreateBuffer = create_buffer,
    .wgpuDeviceCreateShaderModule = create_shader_module,
    .wgpuDeviceCreateComputePipeline = create_pipeline,
    .wgpuDeviceCreateBindGroup = create_bind_group,
    .wgpuDeviceCreateQuerySet = create_query_set,
    .wgpuDeviceCreateCommandEncoder = js_create_encoder,
    .wgpuDevicePushErrorScope = js_push_error_scope,
    .wgpuDevicePopErrorScope = pop_error_scope,
    .wgpuComputePipelineGetBindGroupLayout = js_bind_group_layout,
    .wgpuBufferGetSize = js_buffer_size,
    .wgpuBufferGetUsage = js_buffer_usage,
    .wgpuBufferMapAsync = map,
    .wgpuBufferGetConstMappedRange = js_mapped_range,
    .wgpuBufferUnmap = js_unmap,
    .wgpuBufferDestroy = js_destroy,
    .wgpuBufferAddRef = js_add_ref,
    .wgpuCommandEncoderBeginComputePass = begin_pass,
    .wgpuCommandEncoderCopyBufferToBuffer = js_copy,
    .wgpuCommandEncoderResolveQuerySet = js_resolve,
    .wgpuCommandEncoderFinish = js_finish,
    .wgpuComputePassEncoderSetPipeline = js_set_pipeline,
    .wgpuComputePassEncoderSetBindGroup = js_set_bind_group,
    .wgpuComputePassEncoderDispatchWorkgroups = js_dispatch,
    .wgpuComputePassEncoderEnd = js_end_pass,
    .wgpuQueueWriteBuffer = js_write,
    .wgpuQueueSubmit = js_submit,
    .wgpuQueueOnSubmittedWorkDone = work_done,
    .wgpuBufferRelease = js_release,
    .wgpuShaderModuleRelease = js_release,
    .wgpuComputePipelineRelease = js_release,
    .wgpuBindGroupLayoutRelease = js_release,
    .wgpuBindGroupRelease = js_release,
    .wgpuQuerySetRelease = js_release,
    .wgpuCommandEncoderRelease = js_release,
    .wgpuComputePassEncoderRelease = js_release,
    .wgpuCommandBufferRelease = js_release,
};

int webgpu_adapter_count(void) { return 0; }

void webgpu_connect(Arena *arena, int adapter, Handle device, WebgpuCapabilities wanted, WebgpuConnection *connection) {
  (void)arena, (void)adapter, (void)wanted;
  if (!device) fail(ERROR_DEVICE, "in a browser, the webgpu provider needs the page's GPUDevice");
  BrowserDeviceInfo has;
  js_describe(&has, connection->name, sizeof connection->name);
  strcpy(connection->driver_name, "the browser's WebGPU");
  connection->driver = DRIVER;
  connection->device = device;
  connection->queue = has.queue;
  connection->kind = has.is_software ? WEBGPU_SOFTWARE : has.is_discrete ? WEBGPU_DISCRETE : WEBGPU_INTEGRATED;
  connection->capabilities = (WebgpuCapabilities){has.float16, has.subgroups, has.threads,       has.shared_bytes,
                                                  has.groups,  has.bindings,  has.binding_bytes, has.buffer_bytes};
  connection->least_subgroup_size = (int)has.least_subgroup_size;
  connection->declares_subgroups = connection->has_coarse_clock = true;
  connection->tick_nanoseconds = has.has_timestamps;
}

static void deliver(const Reply *reply) {
  const Recipient *to = &reply->to;
  WebgpuStringView message = {reply->message, strlen(reply->message)};
  switch (to->kind) {
  case TO_MAP:
    ((void (*)(uint32_t, WebgpuStringView, void *, void *))to->callback)(reply->status, message, to->first, to->second);
    break;
  case TO_SCOPE:
    ((void (*)(uint32_t, uint32_t, WebgpuStringView, void *, void *))to->callback)(reply->status, reply->error_type,
                                                                                   message, to->first, to->second);
    break;
  case TO_WORK: ((void (*)(uint32_t, void *, void *))to->callback)(reply->status, to->first, to->second); break;
  }
}

void webgpu_block(const WebgpuConnection *connection, const atomic_int *pending, int64_t spin_until_ns) {
  (void)connection, (void)spin_until_ns;
  for (Reply reply; atomic_load(pending);) {
    js_take_reply(&reply);
    deliver(&reply);
  }
}

#endif
