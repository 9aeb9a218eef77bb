// Stands between Tercel and the real wgpu-native. It fails the call that is due, or destroys the device there, and
// counts objects. A call that fails is really made, with a bad argument, so that its result is truly invalid.
#ifndef TERCEL_TESTS_FAULTY_WGPU_H
#define TERCEL_TESTS_FAULTY_WGPU_H

#include "../../unit/rigs/sweep_rig.h"
#include "device/webgpu/native.h"

static struct {
  WEBGPU_FUNCTIONS(WEBGPU_DECLARE_FUNCTION)
  WEBGPU_NATIVE_FUNCTIONS(WEBGPU_DECLARE_FUNCTION)
  void (*wgpuDeviceDestroy)(Handle device);
} real;

typedef struct Victim {
  Handle device; // the one that was last used
  bool is_doomed, is_lost;
} Victim;

static Victim victim;
static int instances;

static struct {
  uint32_t filters[8];
  int depth;
  atomic_bool lacks_memory; // the next answer is to say so
  atomic_int faults;
} scopes;

static const WebgpuStringView NO_MEMORY = {"Not enough memory left.", SIZE_MAX};
enum { STATUS_ERROR = 3, TYPE_VALIDATION = 2 };

static Handle made(Handle object) {
  live_blocks += object != NULL;
  return object;
}

static void meet_loss(void) {
  if (!victim.is_doomed || victim.is_lost || !victim.device || !is_due(FAULT_DRIVER)) return;
  real.wgpuDeviceDestroy(victim.device);
  victim.is_lost = true;
}

static bool fails(void) {
  meet_loss();
  return !victim.is_doomed && is_due(FAULT_DRIVER);
}

// For a call that reports to the error scopes. Without one, the application's device would abort.
static bool fails_in_scope(void) {
  if (!scopes.depth) abort();
  if (!fails()) return false;
  scopes.faults++;
  return scopes.lacks_memory = true;
}

static void push_scope(Handle device, uint32_t filter) {
  victim.device = device;
  scopes.filters[scopes.depth++] = filter;
  real.wgpuDevicePushErrorScope(device, filter);
}

// The standard has a type of error for a lack of memory, and wgpu-native only words. They take turns.
static void answer_scope(uint32_t status, uint32_t type, WebgpuStringView message, void *asker, void *unused) {
  (void)unused;
  const WebgpuPopErrorScopeCallbackInfo *info = asker;
  bool is_for_memory = scopes.filters[--scopes.depth] == WEBGPU_FILTER_MEMORY;
  if ((!is_for_memory || scopes.faults % 2) && atomic_exchange(&scopes.lacks_memory, false)) {
    type = is_for_memory ? WEBGPU_OUT_OF_MEMORY : TYPE_VALIDATION;
    message = is_for_memory ? (WebgpuStringView){0} : NO_MEMORY;
  }
  info->callback(status, type, message, info->userdata1, info->userdata2);
}

static WebgpuFuture pop_scope(Handle device, WebgpuPopErrorScopeCallbackInfo info) {
  return real.wgpuDevicePopErrorScope(device,
                                      (WebgpuPopErrorScopeCallbackInfo){NULL, info.mode, answer_scope, &info, NULL});
}

#define CREATOR(What, spoiling)                                                                                        \
  static Handle create_##What(Handle device, const Webgpu##What##Descriptor *descriptor) {                             \
    Webgpu##What##Descriptor copy = *descriptor;                                                                       \
    if (fails_in_scope()) spoiling;                                                                                    \
    return made(real.wgpuDeviceCreate##What(device, &copy));                                                           \
  }
static const WebgpuShaderSourceWGSL NONSENSE = {{NULL, WEBGPU_SOURCE_WGSL}, {"?", 1}};
CREATOR(Buffer, copy.usage = 0)
CREATOR(ShaderModule, copy.nextInChain = &NONSENSE)
CREATOR(ComputePipeline, copy.compute.entryPoint.length = 1)
CREATOR(BindGroup, copy.entryCount = 0)
CREATOR(QuerySet, copy.count = 1 << 20)

static Handle get_layout(Handle pipeline, uint32_t index) {
  return made(real.wgpuComputePipelineGetBindGroupLayout(pipeline, fails_in_scope() ? 3 : index));
}

static Handle create_encoder(Handle device, void *descriptor) {
  meet_loss();
  return made(real.wgpuDeviceCreateCommandEncoder(device, descriptor));
}

static Handle begin_pass(Handle encoder, const WebgpuComputePassDescriptor *descriptor) {
  meet_loss();
  return made(real.wgpuCommandEncoderBeginComputePass(encoder, descriptor));
}

// Whatever goes wrong in an encoder is reported here.
static Handle finish(Handle encoder, void *descriptor) {
  if (fails_in_scope()) {
    Handle pass = real.wgpuCommandEncoderBeginComputePass(encoder, &(WebgpuComputePassDescriptor){0});
    real.wgpuComputePassEncoderDispatchWorkgroups(pass, 1, 1, 1); // it has no pipeline
    real.wgpuComputePassEncoderEnd(pass);
    real.wgpuComputePassEncoderRelease(pass);
  }
  return made(real.wgpuCommandEncoderFinish(encoder, descriptor));
}

// A write of nothing takes no memory.
static void write_buffer(Handle queue, Handle buffer, uint64_t offset, const void *data, size_t size) {
  if (!size) meet_loss();
  real.wgpuQueueWriteBuffer(queue, buffer, size && fails_in_scope() ? 1 : offset, data, size);
}

// wgpu-native aborts if the device is lost just before this, so the loss comes just after.
static int submissions;

static void submit(Handle queue, size_t count, const Handle *commands) {
  submissions++;
  if (victim.is_doomed || !fails_in_scope()) real.wgpuQueueSubmit(queue, count, commands);
  meet_loss();
}

static WebgpuFuture map(Handle buffer, uint64_t mode, size_t offset, size_t size, WebgpuBufferMapCallbackInfo info) {
  return real.wgpuBufferMapAsync(buffer, mode, fails_in_scope() ? 1 : offset, size, info);
}

static const void *mapped_range(Handle buffer, size_t offset, size_t size) {
  return fails() ? NULL : real.wgpuBufferGetConstMappedRange(buffer, offset, size);
}

static WebgpuFuture work_done(Handle queue, WebgpuQueueWorkDoneCallbackInfo info) {
  if (!fails()) return real.wgpuQueueOnSubmittedWorkDone(queue, info);
  info.callback(STATUS_ERROR, info.userdata1, info.userdata2);
  return (WebgpuFuture){0};
}

static uint32_t poll(Handle device, uint32_t waits, const uint64_t *submission) {
  meet_loss();
  return real.wgpuDevicePoll(device, waits, submission);
}

static Handle create_instance(const WebgpuInstanceDescriptor *descriptor) {
  if (fails()) return NULL;
  instances++;
  return made(real.wgpuCreateInstance(descriptor));
}

static size_t list_adapters(Handle instance, void *options, Handle *adapters) {
  victim.device = NULL;
  size_t count = fails() ? 0 : real.wgpuInstanceEnumerateAdapters(instance, options, adapters);
  if (adapters) live_blocks += (long)count;
  return count;
}

static WebgpuFuture request_device(Handle adapter, const WebgpuDeviceDescriptor *descriptor,
                                   WebgpuRequestDeviceCallbackInfo info) {
  if (fails()) {
    info.callback(STATUS_ERROR, NULL, NO_MEMORY, info.userdata1, info.userdata2);
    return (WebgpuFuture){0};
  }
  live_blocks++;
  return real.wgpuAdapterRequestDevice(adapter, descriptor, info);
}

static Handle get_queue(Handle device) { return made(real.wgpuDeviceGetQueue(device)); }

// clang-format off
#define KINDS(X)                                                                                                       \
  X(Instance) X(Adapter) X(Device) X(Queue) X(Buffer) X(ShaderModule) X(ComputePipeline) X(BindGroupLayout)            \
  X(BindGroup) X(QuerySet) X(CommandEncoder) X(ComputePassEncoder) X(CommandBuffer)
#define RELAYS(X)                                                                                                      \
  X(wgpuDevicePushErrorScope, push_scope) X(wgpuDevicePopErrorScope, pop_scope)                                        \
  X(wgpuDeviceCreateBuffer, create_Buffer) X(wgpuDeviceCreateShaderModule, create_ShaderModule)                        \
  X(wgpuDeviceCreateComputePipeline, create_ComputePipeline) X(wgpuDeviceCreateBindGroup, create_BindGroup)            \
  X(wgpuDeviceCreateQuerySet, create_QuerySet) X(wgpuComputePipelineGetBindGroupLayout, get_layout)                    \
  X(wgpuDeviceCreateCommandEncoder, create_encoder) X(wgpuCommandEncoderBeginComputePass, begin_pass)                  \
  X(wgpuCommandEncoderFinish, finish) X(wgpuQueueWriteBuffer, write_buffer) X(wgpuQueueSubmit, submit)                 \
  X(wgpuBufferMapAsync, map) X(wgpuBufferGetConstMappedRange, mapped_range) X(wgpuQueueOnSubmittedWorkDone, work_done) \
  X(wgpuDevicePoll, poll) X(wgpuCreateInstance, create_instance) X(wgpuInstanceEnumerateAdapters, list_adapters)       \
  X(wgpuAdapterRequestDevice, request_device) X(wgpuDeviceGetQueue, get_queue)
// clang-format on

#define DEFINE_RELEASE(What)                                                                                           \
  static void release_##What(Handle object) {                                                                          \
    live_blocks--;                                                                                                     \
    real.wgpu##What##Release(object);                                                                                  \
  }
KINDS(DEFINE_RELEASE)

OsFunction __real_os_find_function(void *library, const char *name);

OsFunction __wrap_os_find_function(void *library, const char *name) {
  OsFunction found = __real_os_find_function(library, name);
  real.wgpuDeviceDestroy = (void (*)(Handle))__real_os_find_function(library, "wgpuDeviceDestroy");
#define KEEP(function, Result, ...)                                                                                    \
  if (!strcmp(name, #function)) real.function = (Result(*)(__VA_ARGS__))found;
  WEBGPU_FUNCTIONS(KEEP)
  WEBGPU_NATIVE_FUNCTIONS(KEEP)
#define REPLACE(function, relay)                                                                                       \
  if (!strcmp(name, #function)) return (OsFunction)(relay);
#define REPLACE_RELEASE(What) REPLACE(wgpu##What##Release, release_##What)
  RELAYS(REPLACE)
  KINDS(REPLACE_RELEASE)
  return found;
}

#endif
