// The Vulkan provider's internal interface. A block of memory is identified by its buffer device address.
#ifndef TERCEL_DEVICE_VULKAN_DEVICE_H
#define TERCEL_DEVICE_VULKAN_DEVICE_H

#include "device/common/launch.h"
#include "device/common/shared_devices.h"
#include "device/common/support.h"
#include "device/vulkan/card.h"

typedef struct VulkanSlab VulkanSlab;
typedef struct VulkanShared VulkanShared;

typedef struct VulkanDevice {
  Device base;
  Arena *arena;
  VulkanDriver driver;
  VulkanCard card;
  VulkanChoices choices;
  int threads;
  uint32_t family;
  Handle handle, queue, layout;
  Handle copy_queue; // a second one of the family, for streamed weights; NULL if there is none
  OsMutex *queue_lock, *memory_lock;
  VulkanSlab *slabs;
  VulkanShared *shared;
} VulkanDevice;

// The VkDevice, which equal requests share until the last user closes.
struct VulkanShared {
  SharedDevice sharing;
  VulkanDevice prototype;  // each user has a copy, with memory of its own
  atomic_bool has_stalled; // a link has waited in vain, so there are no more
};

// For functions whose first argument is the device.
#define VULKAN_CALL(device, function, ...)                                                                             \
  vulkan_check((device)->driver.function((device)->handle, __VA_ARGS__), #function)
#define VULKAN_DESTROY(device, function, object)                                                                       \
  ((object) ? (device)->driver.function((device)->handle, object, NULL) : (void)0)

static inline uint64_t vulkan_address(Memory memory) { return (uint64_t)(uintptr_t)memory.block + memory.offset; }

// ---- Memory ----

// A buffer with an allocation of its own.
typedef struct VulkanBuffer {
  Handle handle, memory;
  uint64_t bytes;
  Memory start;
  char *mapped; // if it is on the host
} VulkanBuffer;

// After a failure too, the buffer must be destroyed.
void vulkan_buffer_create(const VulkanDevice *device, uint64_t bytes, bool on_host, VulkanBuffer *buffer);
void vulkan_buffer_destroy(const VulkanDevice *device, VulkanBuffer *buffer);
void *vulkan_allocate(Device *base, size_t bytes);
HostBlock vulkan_allocate_host(Device *base, size_t bytes);
void vulkan_release(Device *base, void *block);
void vulkan_release_slabs(VulkanDevice *device);

typedef struct VulkanBufferOffset {
  Handle buffer; // NULL in the application's memory
  uint64_t offset, address;
} VulkanBufferOffset;

VulkanBufferOffset vulkan_locate(VulkanDevice *device, Memory memory);

// ---- Programs ----

typedef struct VulkanPipeline {
  Handle handle;
  int words, pushed; // 32-bit words of arguments: in all, and in push constants
  bool can_link;
  int spilled_registers;
} VulkanPipeline;

// 0 if the driver does not tell.
int vulkan_spilled_registers(Arena *scratch, const VulkanDevice *device, Handle pipeline);

typedef struct VulkanProgram {
  VulkanDevice *device;
  const Plan *plan;
  const KernelSet *set;
  VulkanPipeline *pipelines; // parallel to set->kernels
  KernelInfo *infos;         // parallel to set->launches
} VulkanProgram;

VulkanPipeline vulkan_pipeline_create(const VulkanDevice *device, const KirKernel *kernel);
// Multiplies once with each kind of cooperative matrices, and takes those that fail from the target.
void vulkan_check_matrices(VulkanDevice *device);
Program *vulkan_compile(Device *device, Plan *plan);
int vulkan_kernels(const Program *handle, const KernelInfo **kernels);

// ---- Queues ----

typedef struct VulkanDownload {
  void *to;
  size_t offset, bytes;
  Memory from;
} VulkanDownload;

// A host-visible staging buffer and the command buffers that copy through it. A queue alternates between two.
typedef struct VulkanStaging {
  VulkanBuffer buffer;
  size_t used;
  uint64_t done_at;
  LIST(VulkanDownload) downloads;
  LIST(Handle) commands;
  int commands_used;
} VulkanStaging;

enum { STATUS_STALLED = 1 }; // the word after the status, which a link sets if it waits in vain

// A recording's status word, in host memory.
typedef struct VulkanStatus {
  volatile uint32_t *word;
  Memory memory;
  const VulkanProgram *program; // NULL while it is free
  bool is_pending;              // its recording has been replayed since the last wait
} VulkanStatus;

typedef struct VulkanQueue {
  VulkanDevice *device;
  Arena *arena;
  Handle handle, pool, timeline;
  Handle awaited; // another queue's timeline, for which the next submission waits; or NULL
  uint64_t awaited_time;
  uint64_t submitted, finished; // values of the timeline semaphore
  Handle copies;                // the command buffer in which copies are being recorded, or NULL
  bool copies_wrote;            // to the device, since their last barrier
  VulkanStaging stages[2];
  int stage;
  WaitStyle wait;
  VulkanPipeline copy_kernel; // for the application's memory, which has an address but no VkBuffer
  LIST(VulkanBuffer) status_pages;
  LIST(VulkanStatus *) statuses, pending;
  Recording *unsettled;                     // or NULL: the last replay, if it has links and may yet have to be repeated
  LIST(VulkanDownload) unsettled_downloads; // those since then
} VulkanQueue;

Queue *vulkan_queue_create(Device *device, void *user_stream);
void vulkan_queue_destroy(Queue *queue);
void vulkan_queue_set_style(Queue *queue, QueueStyle style);
void vulkan_upload(Queue *handle, Memory to, const void *from, size_t bytes);
void vulkan_download(Queue *handle, void *to, Memory from, size_t bytes);
void vulkan_copy(Queue *handle, Memory to, Memory from, size_t bytes);
void vulkan_clear(VulkanQueue *queue, Memory memory, size_t bytes);
const Step *vulkan_wait(Queue *handle);

Handle vulkan_commands_create(const VulkanQueue *queue);
// What is recorded between these follows all earlier work, and the host can read what it writes.
void vulkan_commands_begin(const VulkanDevice *device, Handle commands, uint32_t usage);
void vulkan_commands_end(const VulkanDevice *device, Handle commands);
void vulkan_kernel_barrier(const VulkanDevice *device, Handle commands);
// Submits the pending copies, and then `commands` unless that is NULL. Returns the timeline value that signals their
// end.
uint64_t vulkan_submit(VulkanQueue *queue, Handle commands);
uint64_t vulkan_submit_all(VulkanQueue *queue, const Handle *commands, int count); // at most BLOCKS_PER_BATCH
void vulkan_wait_timeline(VulkanQueue *queue, uint64_t time);
// Makes sure that the last replay is right, and repeats it if not. This must precede whatever would change its inputs.
void vulkan_settle(VulkanQueue *queue);
void vulkan_drain(VulkanQueue *queue); // for teardown: submits, waits, and never fails

VulkanStatus *vulkan_status_acquire(VulkanQueue *queue, const VulkanProgram *program);
void vulkan_status_watch(VulkanQueue *queue, VulkanStatus *status); // the next wait reads it

void vulkan_copy_kernel_run(VulkanQueue *queue, uint64_t to, uint64_t from, size_t bytes); // records into the copies

extern const StreamingOps VULKAN_STREAMING;

// ---- Recordings ----

Recording *vulkan_record(Queue *queue, const Program *program, Binding binding);
void vulkan_rebind(Recording *handle, Binding binding);
void vulkan_replay(Recording *handle);
bool vulkan_repeat_if_stalled(Recording *handle); // its last replay must have ended
void vulkan_profile(Recording *handle, double *microseconds);
void vulkan_recording_destroy(Recording *recording);

#endif
