// A device holds memory and runs plans. It knows no operator. Any thread may call it; a queue, with its recordings,
// serves one thread at a time. Functions fail with ERROR_DEVICE or ERROR_MEMORY, but those that free never fail.
#ifndef TERCEL_DEVICE_DEVICE_H
#define TERCEL_DEVICE_DEVICE_H

#include <string.h>

#include "base/checksum.h"
#include "plan/memory_plan.h"

struct Json;

typedef struct Device Device;
typedef struct Queue Queue;         // work in order: a stream
typedef struct Program Program;     // a plan's compiled kernels; immutable and shared
typedef struct Recording Recording; // a program bound to sizes and memory

// Places between launches at which a replay calls back, with all earlier launches enqueued and no later one.
typedef struct Pauses {
  int count;
  const int *steps; // before these, in ascending order; each starts a launch, or a loop that lies in no other
  void (*call)(void *context, int pause);
  void *context;
} Pauses;

typedef struct Binding {
  const int64_t *sizes;  // for dim_evaluate
  const Memory *buffers; // one for each of plan->buffers
  Progress progress;     // a replay tells it of each trip of a loop, and fails if it cancels
  const Pauses *pauses;  // or NULL; only for a device that streams, and the same for all of a recording's life
} Binding;

typedef struct KernelInfo {
  int step;
  const char *name; // the generator and its choices: "matmul_wgmma_128x256"
  const char *code; // the text given to the driver, or NULL
  int shared_bytes;
  bool uses_tensor_cores;
  bool should_give_way;        // it spills registers, and its generator has another kernel for the step
  const struct KernelSet *set; // these two are NULL on the CPU
  const struct Launch *launch;
} KernelInfo;

typedef enum WaitStyle { WAIT_AUTO, WAIT_SPIN, WAIT_SLEEP } WaitStyle;

typedef struct QueueStyle {
  WaitStyle wait;
  bool launches_singly; // a replay launches the kernels one by one
} QueueStyle;

// Page-locked memory of the host, which kernels can read at `block`.
typedef struct HostBlock {
  void *block;
  char *mapped; // NULL if the device holds no data
} HostBlock;

// What a device needs to stream weights.
typedef struct StreamingOps {
  HostBlock (*allocate_host)(Device *device, size_t bytes);
  void (*release_host)(Device *device, void *block);
  Queue *(*copy_queue_create)(Device *device); // its copies run beside the kernels of other queues
  void (*fetch)(Queue *queue, Memory to, Memory from, size_t bytes); // from a host block, without waiting
  void (*follow)(Queue *queue, Queue *leader); // its later work waits for all that the leader has been given so far
  int64_t (*free_bytes)(Device *device);       // may be NULL; negative if unknown; never fails
} StreamingOps;

typedef struct DeviceOps {
  void (*close)(Device *device);
  void *(*allocate)(Device *device, size_t bytes); // aligned to 256 bytes on a GPU, 64 on the CPU
  void (*release)(Device *device, void *block);

  Queue *(*queue_create)(Device *device, void *user_stream); // NULL makes a stream of its own
  void (*queue_destroy)(Queue *queue);
  // In queue order. `upload` is done with its source on return; `download` has filled its result after `wait`.
  void (*upload)(Queue *queue, Memory to, const void *from, size_t bytes);
  void (*download)(Queue *queue, void *to, Memory from, size_t bytes);
  void (*copy)(Queue *queue, Memory to, Memory from, size_t bytes);
  // Returns the step that met an index out of range since the last wait, or NULL.
  const Step *(*wait)(Queue *queue);

  // The program lives in the plan's arena. Compiling may add guards.
  Program *(*compile)(Device *device, Plan *plan);
  int (*kernels)(const Program *program, const KernelInfo **kernels); // returns the count

  Recording *(*record)(Queue *queue, const Program *program, Binding binding);
  void (*rebind)(Recording *recording, Binding binding); // other sizes or memory; cheap when little differs
  void (*replay)(Recording *recording);                  // may return before the work is done
  // Runs it, waits, and gives each kernel's time.
  void (*profile)(Recording *recording, double *microseconds);
  void (*recording_destroy)(Recording *recording);

  // These may be NULL.
  const StreamingOps *streaming;
  // Page-locked host memory, which uploads and downloads need not stage.
  void *(*allocate_pinned)(Device *device, size_t bytes);
  void (*release_pinned)(Device *device, void *memory);
  void (*pin)(Device *device, void *memory, size_t bytes); // the same for memory that exists already
  void (*unpin)(Device *device, void *memory);
  void (*synchronize)(Device *device, void *stream); // waits for anyone's work on that stream, or on all if it is NULL
  void (*queue_set_style)(Queue *queue, QueueStyle style); // before its first use
  // Ends a batch of work, and waits for the batch that the last call ended, with its downloads. A device that has this
  // can replay and rebind a recording while its last replay is in flight.
  void (*wait_for_previous)(Queue *queue);
  // From the start of the last replay's first kernel to that of its last, in microseconds. The queue must be idle.
  double (*kernel_span)(Recording *recording);
  // Where applications know memory by handles and not by addresses: a block for theirs, to be released, and the
  // reverse.
  void *(*adopt)(Device *device, void *handle, size_t bytes);
  void *(*handle_of)(Device *device, void *block);
  // Writes the provider's own members of this device's object in the report of devices.
  void (*report)(const Device *device, struct Json *json);
} DeviceOps;

struct Device {
  const DeviceOps *ops;
  const char *provider; // "cpu", "cuda"
  char name[128], driver[64];
  int64_t memory_bytes;
  PeakRates peak;           // of this very card, whatever the target; cleared if they are unknown
  const void *memory_space; // devices of one provider and number share memory only if this is equal too
  bool is_adopted;          // the application's own, which it may use between its calls: nothing may then touch it
  Target target;
  struct BinaryCache *binaries; // compiled kernels and tuning; the session sets it, and it may be NULL
};

// A device that the application has made, for Tercel to adopt. Its provider reads the handles that it needs.
typedef struct ExternalDevice {
  const char *provider; // NULL if there is none, and then the rest is cleared too
  void *instance, *adapter, *device, *queue;
  uint64_t queue_family;
} ExternalDevice;

typedef struct DeviceRequest {
  int index;
  int threads;        // 0 takes every processor
  const char *target; // "sm_86", or NULL for the device's own
  const char *limits; // on Vulkan and WebGPU: "subgroups=0,threads=256", or NULL
  ExternalDevice external;
} DeviceRequest;

// For cached binaries that hold only on this card, with this driver and target.
static inline Digest device_cache_key(const Device *device, const void *subject, size_t size) {
  Digest key = digest_add((Digest){{0}}, device->name, strlen(device->name));
  key = digest_add(key, device->driver, strlen(device->driver));
  return digest_add(digest_add(key, device->target.name, strlen(device->target.name)), subject, size);
}

#endif
