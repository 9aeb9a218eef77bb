// The CUDA provider's internal interface: its device, programs (modules), queues (streams) and recordings (CUDA
// graphs).
#ifndef TERCEL_DEVICE_CUDA_DEVICE_H
#define TERCEL_DEVICE_CUDA_DEVICE_H

#include "base/os/os.h"
#include "base/pool.h"
#include "device/common/launch.h"
#include "device/common/support.h"
#include "device/cuda/driver.h"
#include "target/nvidia.h"

typedef struct LoadedKernel LoadedKernel;

typedef struct CudaDevice {
  Device base;
  Arena *arena;
  CudaDriver driver;
  int card, threads;
  int architecture;   // the card's own, whatever the target
  bool is_integrated; // it shares the host's memory
  bool is_target_forced;
  _Atomic unsigned checked_tiers; // a bit for each NvidiaTier
  CudaContext context;
  OsMutex *lock;         // guards the list and its counts of users
  LoadedKernel *kernels; // those that some program uses
} CudaDevice;

// The primary context is current only during a call, so that the caller's own is never disturbed, not even by a
// failure. So is the relaxed capture mode: in the default mode, an allocation or a wait is refused while any thread of
// the application captures a CUDA graph, and spoils that capture.
CudaResult cuda_try_enter(const CudaDevice *device);
void cuda_enter(const CudaDevice *device);
CudaResult cuda_leave(const CudaDevice *device, CudaResult result); // returns `result`
#define CUDA_TRY(device, function, ...) (cuda_enter(device), cuda_leave(device, (device)->driver.function(__VA_ARGS__)))
#define CUDA_CALL(device, function, ...)                                                                               \
  cuda_check(&(device)->driver, CUDA_TRY(device, function, __VA_ARGS__), #function, NULL)
// For teardown: never fails, and does nothing without a handle.
#define CUDA_RELEASE(device, function, handle)                                                                         \
  ((handle) && !cuda_try_enter(device) ? (void)cuda_leave(device, (device)->driver.function(handle)) : (void)0)

static inline CudaAddress cuda_address(Memory memory) { return (CudaAddress)(uintptr_t)memory.block + memory.offset; }
static inline void *cuda_pointer(CudaAddress address) {
  return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
}

// ---- Programs ----

typedef struct CudaKernel {
  LoadedKernel *loaded;
  CudaFunction function;
  bool waits; // it executes griddepcontrol.wait, so programmatic dependent launch (PDL) may start it early
} CudaKernel;

typedef struct CudaProgram {
  CudaDevice *device;
  const Plan *plan;
  const KernelSet *set;
  CudaKernel *kernels;  // parallel to set->kernels
  KernelInfo *infos;    // parallel to set->launches
  CudaKernel loop_test; // of conditions.c; its function is NULL unless the program is to have conditional nodes
} CudaProgram;

// Makes a binary with the driver's PTX compiler. Its data is NULL if there is no such library, or if that fails.
Bytes cuda_assemble(Arena *arena, const CudaDevice *device, const Text *ptx);

Program *cuda_compile(Device *device, Plan *plan);
Program *cuda_compile_unchecked(Device *device, Plan *plan);
// These may lower the device's target. The second then fails.
void cuda_kernel_was_refused(CudaDevice *device, const KirKernel *kernel, const char *reason);
void cuda_check_tiers(CudaDevice *device, const KernelSet *set);
int cuda_kernels(const Program *handle, const KernelInfo **kernels);

// ---- Queues ----

// A recording's status word, which a kernel sets when it meets an index out of range. It lies in mapped pinned memory,
// so the host reads it without a copy.
typedef struct CudaStatus {
  volatile uint32_t *word; // conditions.c uses the next two
  Memory memory;
  const CudaProgram *program;
  bool is_pending;         // its recording has been replayed since the last wait
  struct CudaStatus *next; // in the queue's pending or free list
} CudaStatus;

typedef struct CudaDownload {
  void *to;
  const void *staged;
  size_t bytes;
} CudaDownload;

// Copies are double-buffered in pinned memory: the host fills or empties one buffer while DMA uses the other.
typedef struct CudaStaging {
  char *memory;
  size_t used;
  CudaEvent is_done;
  LIST(CudaDownload) downloads;
} CudaStaging;

typedef struct CudaQueue {
  CudaDevice *device;
  Arena *arena;
  CudaStream stream;
  bool owns_stream;
  QueueStyle style;
  CudaEvent wake_event; // wakes a thread that sleeps until the stream is done
  CudaEvent lead_event; // marks the work that another stream is to wait for
  CudaStaging stages[2];
  int stage;
  Pool *copiers; // made for the first large copy
  LIST(void *) status_pages;
  CudaStatus *pending, *free_statuses; // the latest first
} CudaQueue;

Queue *cuda_queue_create(Device *device, void *user_stream);
void cuda_queue_destroy(Queue *queue);
void cuda_queue_set_style(Queue *handle, QueueStyle style);
void cuda_upload(Queue *handle, Memory to, const void *from, size_t bytes);
void cuda_download(Queue *handle, void *to, Memory from, size_t bytes);
void cuda_copy(Queue *handle, Memory to, Memory from, size_t bytes);
const Step *cuda_wait(Queue *handle);
void cuda_wait_for_previous(Queue *handle);

extern const StreamingOps CUDA_STREAMING;

CudaStatus *cuda_status_acquire(CudaQueue *queue, const CudaProgram *program);
void cuda_status_watch(CudaQueue *queue, CudaStatus *status);   // the next wait reads it
void cuda_status_release(CudaQueue *queue, CudaStatus *status); // first waits for the work that may write it

// ---- Recordings ----

Recording *cuda_record(Queue *queue, const Program *program, Binding binding);
void cuda_rebind(Recording *handle, Binding binding);
void cuda_replay(Recording *handle);
void cuda_profile(Recording *recording, double *microseconds);
double cuda_kernel_span(Recording *handle);
void cuda_recording_destroy(Recording *recording);

void cuda_encode_map(const CudaDevice *device, CudaTensorMap *encoded, const BoundLaunch *launch, int map);

#endif
