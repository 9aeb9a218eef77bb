// The WebGPU provider's internal interface. WebGPU has no device addresses, so each block of memory gets a synthetic
// one. A block is one WGPUBuffer, or several if it exceeds maxBufferSize.
#ifndef TERCEL_DEVICE_WEBGPU_DEVICE_H
#define TERCEL_DEVICE_WEBGPU_DEVICE_H

#include "device/common/launch.h"
#include "device/common/shared_devices.h"
#include "device/common/support.h"
#include "device/webgpu/driver.h"
#include "emit/wgsl/wgsl.h"

enum {
  WEBGPU_ALIGNMENT = 256, // of a binding's offset
  WEBGPU_MOST_BINDINGS = 64,
  WEBGPU_TENSOR_USAGE = WEBGPU_STORAGE | WEBGPU_COPY_FROM | WEBGPU_COPY_TO,
};

typedef struct WebgpuBlock {
  uintptr_t address;
  uint64_t bytes;        // as asked for
  uint64_t room;         // in all its buffers
  uint64_t buffer_bytes; // of each but the last
  uint64_t serial;       // unique for ever, whereas addresses and handles are reused
  int users, count;
  bool is_borrowed;
  Handle buffers[];
} WebgpuBlock;

typedef struct WebgpuFault {
  ErrorCode code; // 0 for none
  char message[1024];
} WebgpuFault;

// The WGPUDevice, with what all its sessions share.
typedef struct WebgpuGpu {
  SharedDevice sharing;
  WebgpuConnection connection; // its capabilities are capped by the option `limits`
  const WebgpuDriver *driver;
  Target target;
  double submission_work; // the most in one submission
  OsMutex *scope_lock;    // error scopes are the device's, not a thread's
  atomic_int open_scopes;
  WebgpuFault fault;
  atomic_uint faults; // reported so far
  OsMutex *memory_lock;
  LIST(WebgpuBlock *) blocks; // by address
  uint64_t serials;
  atomic_uint releases;
} WebgpuGpu;

typedef struct WebgpuDevice {
  Device base;
  Arena *arena;
  WebgpuGpu *gpu;
  int threads;
} WebgpuDevice;

#define WEBGPU_CREATE(gpu, What, ...)                                                                                  \
  (gpu)->driver->wgpuDeviceCreate##What((gpu)->connection.device, &(Webgpu##What##Descriptor){__VA_ARGS__})
#define WEBGPU_RELEASE(gpu, What, object)                                                                              \
  ((object) ? (gpu)->driver->wgpu##What##Release(object) : (void)0, (object) = NULL)

typedef struct WebgpuOptions {
  WebgpuCapabilities capabilities;
  int units, submission; // 0 if not given
  bool trusts_software;  // its subgroups need no check
} WebgpuOptions;

WebgpuOptions webgpu_read_request(DeviceRequest request); // fails on a mistyped option
Target webgpu_choose_target(WebgpuConnection *connection, WebgpuOptions requested);
// Takes subgroups from the target if consecutive threads are not their lanes, which WebGPU does not promise.
void webgpu_check_subgroups(WebgpuGpu *gpu);

// ---- Errors ----

// Runs `body` inside error scopes, and fails if they caught an error. In a browser the scopes resolve asynchronously,
// so a later call fails instead: await them before keeping what `body` created. These calls do not nest.
void webgpu_in_error_scope(WebgpuGpu *gpu, void (*body)(void *context), void *context);
// The same for long work, during which other threads may use the device. It awaits the answers.
void webgpu_in_unlocked_error_scope(WebgpuGpu *gpu, void (*body)(void *context), void *context);
void webgpu_await_error_scopes(WebgpuGpu *gpu); // waits for every answer, and fails likewise
bool webgpu_is_lost(WebgpuGpu *gpu);
_Noreturn void webgpu_fail_for_loss(WebgpuGpu *gpu, const char *reason);

// ---- Memory ----

// A run of bytes within one buffer.
typedef struct WebgpuSpan {
  Handle buffer;
  uint64_t serial; // tells buffers apart
  uint64_t offset, bytes;
  uint64_t room; // the buffer's size
} WebgpuSpan;

static inline WebgpuSpan webgpu_covering_words(WebgpuSpan span) {
  span.bytes = (span.offset % 4 + span.bytes + 3) / 4 * 4;
  span.offset -= span.offset % 4;
  return span;
}

typedef struct WebgpuPlace {
  WebgpuBlock *block;
  uint64_t offset;
} WebgpuPlace;

// A buffer that is not a block, for the device's own use.
typedef struct WebgpuBuffer {
  Handle handle;
  uint64_t bytes;
} WebgpuBuffer;

// Returns whether the buffer had to be replaced by a larger one, which is cleared.
bool webgpu_buffer_reserve(WebgpuGpu *gpu, WebgpuBuffer *buffer, uint64_t bytes, uint64_t usage);
void webgpu_buffer_destroy(const WebgpuGpu *gpu, WebgpuBuffer *buffer);

void *webgpu_allocate(Device *device, size_t bytes);
void webgpu_release(Device *device, void *block);
void *webgpu_adopt(Device *device, void *buffer, size_t bytes);
void *webgpu_handle_of(Device *device, void *block);
WebgpuPlace webgpu_locate(WebgpuGpu *gpu, Memory memory);
void webgpu_block_hold(WebgpuGpu *gpu, WebgpuBlock *block);
void webgpu_block_drop(WebgpuGpu *gpu, WebgpuBlock *block);
// The first of these bytes, as far as one buffer holds them.
WebgpuSpan webgpu_span(WebgpuPlace place, uint64_t skip, uint64_t bytes);

// ---- Programs ----

typedef struct WebgpuPipeline {
  Handle handle, layout;
  int argument_words;
} WebgpuPipeline;

// All that a kernel's text depends on besides the kernel.
typedef struct WebgpuForm {
  WgslLayout layout;
  bool starts_late; // the dispatch is not the first of its grid, and has the first group's number as its last param
} WebgpuForm;

typedef struct WebgpuProgram {
  WebgpuDevice *device;
  const Plan *plan;
  const KernelSet *set;
  KernelInfo *infos; // parallel to set->launches
  bool **is_touched; // by kernel, then by buffer
  bool reports_indices;
  OsMutex *lock; // guards the members below, which grow as recordings need other binding layouts
  Arena *arena;
  Table by_form;
  LIST(struct WebgpuEntry *) entries;
} WebgpuProgram;

// Call it inside an error scope. After a failure too, the pipeline must be destroyed.
void webgpu_pipeline_create(const WebgpuGpu *gpu, const KirKernel *kernel, WebgpuForm form, WebgpuPipeline *pipeline);
void webgpu_pipeline_destroy(const WebgpuGpu *gpu, WebgpuPipeline *pipeline);
Program *webgpu_compile(Device *device, Plan *plan);
int webgpu_kernels(const Program *handle, const KernelInfo **kernels);
const WebgpuPipeline *webgpu_program_pipeline(WebgpuProgram *program, int kernel, WebgpuForm form);

// ---- Queues ----

typedef struct WebgpuRecording WebgpuRecording;

typedef struct WebgpuDownload {
  void *to;
  WebgpuBlock *block; // held until the copy is submitted
  WebgpuSpan from;
  uint64_t at; // where its first word lands in the readback buffer
} WebgpuDownload;

// Makes the copies that WebGPU refuses: within one buffer, and of parts of words.
typedef struct WebgpuCopyKernel {
  WebgpuBuffer source, result, arguments;
  WebgpuPipeline pipeline;
  Handle group;
  bool has_kernel; // a failure leaves invalid objects, not null ones
} WebgpuCopyKernel;

typedef struct WebgpuQueue {
  WebgpuDevice *device;
  WebgpuGpu *gpu;
  Arena *arena;
  WaitStyle wait;
  bool is_busy, has_writes; // since the last wait, and since the last submission
  uint64_t uploaded;        // since the last wait
  atomic_int pending;       // callbacks, which set the next three
  atomic_bool has_failed;
  bool is_mapped;
  char reason[256];
  WebgpuBuffer readback;
  uint64_t readback_used, readback_wanted;
  LIST(WebgpuDownload) downloads;
  int downloads_submitted;
  LIST(WebgpuRecording *) replayed; // since the last wait
  WebgpuCopyKernel copy_kernel;
} WebgpuQueue;

Queue *webgpu_queue_create(Device *device, void *user_stream);
void webgpu_queue_destroy(Queue *queue);
void webgpu_queue_set_style(Queue *queue, QueueStyle style);
void webgpu_upload(Queue *handle, Memory to, const void *from, size_t bytes);
void webgpu_download(Queue *handle, void *to, Memory from, size_t bytes);
void webgpu_copy(Queue *handle, Memory to, Memory from, size_t bytes);
const Step *webgpu_wait(Queue *handle);

typedef void (*WebgpuEncode)(void *context, Handle encoder);
Handle webgpu_encode(WebgpuGpu *gpu, WebgpuEncode encode, void *context); // returns a valid command buffer
void webgpu_submit(WebgpuQueue *queue, Handle commands);                  // and releases it
void webgpu_flush_downloads(WebgpuQueue *queue);                          // before anything else is submitted
// A compute pass of one dispatch.
void webgpu_encode_pass(const WebgpuGpu *gpu, Handle encoder, const WebgpuPipeline *pipeline, Handle group,
                        uint32_t groups);
// Fills up the last word with zeros.
void webgpu_write(WebgpuQueue *queue, Handle buffer, uint64_t offset, const void *from, size_t bytes);
void webgpu_read(WebgpuQueue *queue, void *to, WebgpuBlock *block, WebgpuSpan from); // the block may be NULL
void webgpu_finish(WebgpuQueue *queue); // waits and delivers the downloads, but leaves the status words to the wait

// Each moves the first of these bytes, and returns how many.
uint64_t webgpu_copy_kernel_copy(WebgpuQueue *queue, WebgpuSpan to, WebgpuSpan from);
uint64_t webgpu_copy_kernel_upload(WebgpuQueue *queue, WebgpuSpan to, const void *from);
void webgpu_copy_kernel_destroy(WebgpuQueue *queue);

// ---- Recordings ----

Recording *webgpu_record(Queue *queue, const Program *program, Binding binding);
void webgpu_rebind(Recording *handle, Binding binding);
void webgpu_replay(Recording *handle);
void webgpu_profile(Recording *handle, double *microseconds);
void webgpu_recording_destroy(Recording *handle);

// The three parts of a wait, for each recording that has been replayed.
void webgpu_recording_fetch_status(WebgpuRecording *recording);
void webgpu_recording_encode_ahead(WebgpuRecording *recording);
const Step *webgpu_recording_take_status(WebgpuRecording *recording);
void webgpu_recording_forget_status(WebgpuRecording *recording); // in place of that, if the wait has failed

#endif
