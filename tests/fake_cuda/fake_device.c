// The stand-in driver's bookkeeping, devices, memory and streams.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fake.h"

enum { ALIGNMENT = 256, MAX_FUNCTIONS = 64 };

typedef struct Object {
  Kind kind;
  char *start;
  size_t bytes;
  struct Object *next;
  bool is_borrowed; // registered memory
} Object;

typedef struct Copy {
  void *to;
  const void *from;
  size_t bytes;
  struct Copy *next;
} Copy;

struct CUstream_st {
  Copy *first, *last;
  long enqueued, done;
};

struct CUevent_st {
  CudaStream stream;
  long enqueued; // in that stream before it
};

#define HOPPER                                                                                                         \
  { .version = 13000, .device_count = 1, .architecture = 90 }
FakeCuda fake = HOPPER;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Object *objects;
static int context_users;
static _Thread_local int context_depth;
static _Thread_local CudaEnum capture_mode;
static struct {
  const char *symbol;
  long calls;
} counts[MAX_FUNCTIONS];

// For programs that do not know of the stand-in, such as the tercel command.
__attribute__((constructor)) static void read_environment(void) {
  const char *architecture = getenv("FAKE_CUDA_ARCHITECTURE");
  if (architecture) fake.architecture = atoi(architecture);
  fake.rejected_text = getenv("FAKE_CUDA_REJECTS");
  const char *version = getenv("FAKE_CUDA_VERSION");
  if (version) fake.version = atoi(version);
  const char *foreign_bytes = getenv("FAKE_CUDA_FOREIGN_BYTES");
  if (foreign_bytes) fake.foreign_bytes = strtoul(foreign_bytes, NULL, 10);
}

static long *count_of(const char *symbol) {
  int i = 0;
  while (counts[i].symbol && strcmp(counts[i].symbol, symbol) != 0) i++;
  if (!counts[i].symbol) counts[i].symbol = symbol;
  return &counts[i].calls;
}

FakeCuda *fake_cuda_reset(void) {
  int live_objects = fake.live_objects;
  memset(counts, 0, sizeof counts);
  fake = (FakeCuda)HOPPER;
  fake.live_objects = live_objects;
  return &fake;
}

long fake_cuda_calls(const char *symbol) {
  pthread_mutex_lock(&lock);
  long calls = *count_of(symbol);
  pthread_mutex_unlock(&lock);
  return calls;
}

int fake_cuda_all_calls(void) { return (int)fake.calls; }
int fake_cuda_context_depth(void) { return context_depth; }
unsigned fake_cuda_capture_mode(void) { return capture_mode; }

CudaResult fake_misuse(const char *function, const char *need) {
  if (!*fake.misuse) snprintf(fake.misuse, sizeof fake.misuse, "%s needs %s", function, need);
  return INVALID_VALUE;
}

CudaResult fake_enter(const char *function, CallKind kind) {
  pthread_mutex_lock(&lock);
  ++*count_of(function);
  if (kind != WITHOUT_CONTEXT && !context_depth) return fake_misuse(function, "a current context");
  if (kind == FALLIBLE && fake.is_capturing && capture_mode != CUDA_CAPTURE_RELAXED)
    return fake_misuse(function, "the relaxed capture mode");
  if (kind == TEARDOWN || ++fake.calls != fake.failing_call) return 0;
  fake.failed_function = function;
  return UNKNOWN_ERROR;
}

void fake_leave(const CudaResult *entry) {
  (void)entry;
  pthread_mutex_unlock(&lock);
}

static void add_object(Kind kind, void *start, size_t bytes, bool is_borrowed) {
  Object *object = malloc(sizeof *object);
  if (!object || !start) abort();
  *object = (Object){kind, start, bytes, objects, is_borrowed};
  objects = object;
  fake.live_objects++;
}

void *fake_create(Kind kind, size_t bytes) {
  char *start = aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 1) * ALIGNMENT);
  add_object(kind, start, bytes, false);
  return memset(start, 0, bytes);
}

CudaResult fake_destroy(Kind kind, void *start, const char *function) {
  Object **link = &objects;
  while (*link && ((*link)->kind != kind || (*link)->start != start)) link = &(*link)->next;
  Object *object = *link;
  if (!object) return fake_misuse(function, "a live object");
  *link = object->next;
  if (!object->is_borrowed) free(object->start);
  free(object);
  fake.live_objects--;
  return 0;
}

bool fake_holds(Kind kind, const void *start, size_t bytes) {
  for (const Object *object = objects; object; object = object->next) {
    uintptr_t offset = (uintptr_t)start - (uintptr_t)object->start;
    if (object->kind == kind && offset <= object->bytes && bytes <= object->bytes - offset) return true;
  }
  return false;
}

CudaResult cuInit(unsigned flags) {
  ENTER(WITHOUT_CONTEXT);
  NEED(!flags);
  return fake.device_count ? 0 : CUDA_NO_DEVICE;
}

CudaResult cuDriverGetVersion(int *version) {
  ENTER(WITHOUT_CONTEXT);
  *version = fake.version;
  return 0;
}

CudaResult cuGetErrorName(CudaResult result, const char **name) {
  *name = result == INVALID_PTX ? "CUDA_ERROR_INVALID_PTX" : "CUDA_ERROR_UNKNOWN";
  return 0;
}

CudaResult cuGetErrorString(CudaResult result, const char **meaning) {
  *meaning = result == INVALID_VALUE ? fake.misuse : "the stand-in was told to fail";
  return 0;
}

CudaResult cuDeviceGetCount(int *count) {
  ENTER(WITHOUT_CONTEXT);
  *count = fake.device_count;
  return 0;
}

CudaResult cuDeviceGet(int *card, int index) {
  ENTER(WITHOUT_CONTEXT);
  NEED(index >= 0 && index < fake.device_count);
  *card = index;
  return 0;
}

CudaResult cuDeviceGetName(char *name, int size, int card) {
  ENTER(WITHOUT_CONTEXT);
  snprintf(name, (size_t)size, "Stand-in card %d", card);
  return 0;
}

CudaResult cuDeviceGetAttribute(int *value, CudaEnum attribute, int card) {
  ENTER(WITHOUT_CONTEXT);
  NEED(card < fake.device_count);
  int shared_kilobytes = fake.architecture == 90 ? 227 : fake.architecture == 80 ? 163 : 99;
  switch (attribute) {
  case CUDA_UNITS: *value = 100; break;
  case CUDA_IS_INTEGRATED: *value = fake.is_integrated; break;
  case CUDA_MEMORY_KILOHERTZ: *value = 2500000; break;
  case CUDA_MEMORY_BUS_BITS: *value = 4096; break;
  case CUDA_CACHE_BYTES: *value = 32 << 20; break;
  case CUDA_UNIT_THREADS: *value = fake.architecture == 90 ? 2048 : 1536; break;
  case CUDA_MAJOR: *value = fake.architecture / 10; break;
  case CUDA_MINOR: *value = fake.architecture % 10; break;
  case CUDA_UNIT_SHARED_BYTES: *value = (shared_kilobytes + 1) << 10; break;
  case CUDA_GROUP_SHARED_BYTES: *value = shared_kilobytes << 10; break;
  default: return fake_misuse(__func__, "a known attribute");
  }
  return 0;
}

CudaResult cuDeviceTotalMem_v2(size_t *bytes, int card) {
  ENTER(WITHOUT_CONTEXT);
  NEED(card < fake.device_count);
  *bytes = 1 << 30;
  return 0;
}

CudaResult cuDevicePrimaryCtxRetain(CudaContext *context, int card) {
  ENTER(WITHOUT_CONTEXT);
  NEED(card < fake.device_count);
  context_users++;
  fake.live_objects++;
  *context = (CudaContext)&context_users;
  return 0;
}

CudaResult cuDevicePrimaryCtxRelease_v2(int card) {
  pthread_mutex_lock(&lock);
  CudaResult result = card < fake.device_count && context_users-- ? 0 : fake_misuse(__func__, "a retained context");
  fake.live_objects--;
  pthread_mutex_unlock(&lock);
  return result;
}

CudaResult cuCtxPushCurrent_v2(CudaContext context) {
  NEED(context == (CudaContext)&context_users && context_users);
  context_depth++;
  return 0;
}

CudaResult cuThreadExchangeStreamCaptureMode(CudaEnum *mode) {
  CudaEnum before = capture_mode;
  capture_mode = *mode;
  *mode = before;
  return 0;
}

CudaResult cuCtxPopCurrent_v2(CudaContext *context) {
  ENTER(TEARDOWN);
  context_depth--;
  *context = (CudaContext)&context_users;
  return 0;
}

static void run_copies(CudaStream stream, long count) {
  for (; stream->done < count; stream->done++) {
    Copy *copy = stream->first;
    memmove(copy->to, copy->from, copy->bytes);
    stream->first = copy->next;
    free(copy);
  }
}

static void run_all_copies(void) {
  for (Object *object = objects; object; object = object->next)
    if (object->kind == STREAM) run_copies((CudaStream)object->start, ((CudaStream)object->start)->enqueued);
}

CudaResult cuCtxSynchronize(void) {
  ENTER(FALLIBLE);
  run_all_copies();
  return 0;
}

// As in the real driver, freeing memory waits for the whole device.
static CudaResult free_memory(Kind kind, void *start, const char *function) {
  run_all_copies();
  return fake_destroy(kind, start, function);
}

CudaResult cuMemAlloc_v2(CudaAddress *address, size_t bytes) {
  ENTER(FALLIBLE);
  NEED(bytes);
  if (bytes > 1 << 30) return CUDA_OUT_OF_MEMORY;
  *address = (uintptr_t)fake_create(DEVICE_MEMORY, bytes);
  return 0;
}

CudaResult cuMemGetInfo_v2(size_t *vacant, size_t *total) {
  ENTER(TEARDOWN);
  size_t taken = fake.foreign_bytes;
  for (const Object *object = objects; object; object = object->next)
    taken += object->kind == DEVICE_MEMORY ? object->bytes : 0;
  *total = 1 << 30;
  *vacant = taken < *total ? *total - taken : 0;
  return 0;
}

CudaResult cuMemFree_v2(CudaAddress address) {
  ENTER(TEARDOWN);
  return free_memory(DEVICE_MEMORY, fake_pointer(address), __func__);
}

CudaResult cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
  ENTER(FALLIBLE);
  *memory = fake_create(flags & CUDA_HOST_MAPPED ? MAPPED_MEMORY : PINNED_MEMORY, bytes);
  return 0;
}

CudaResult cuMemHostRegister_v2(void *memory, size_t bytes, unsigned flags) {
  ENTER(FALLIBLE);
  NEED(bytes && !flags && !fake_holds(PINNED_MEMORY, memory, 1));
  add_object(PINNED_MEMORY, memory, bytes, true);
  return 0;
}

CudaResult cuMemHostUnregister(void *memory) {
  ENTER(TEARDOWN);
  return free_memory(PINNED_MEMORY, memory, __func__);
}

CudaResult cuMemHostGetDevicePointer_v2(CudaAddress *address, void *memory, unsigned flags) {
  ENTER(FALLIBLE);
  NEED(fake_holds(MAPPED_MEMORY, memory, 1) && !flags);
  *address = (uintptr_t)memory;
  return 0;
}

CudaResult cuPointerGetAttributes(unsigned count, CudaEnum *attributes, void **results, CudaAddress address) {
  ENTER(FALLIBLE);
  NEED(count == 1 && *attributes == CUDA_POINTER_MEMORY_TYPE);
  *(CudaEnum *)*results = fake_holds(PINNED_MEMORY, fake_pointer(address), 1) ? CUDA_MEMORY_PINNED : 0;
  return 0;
}

CudaResult cuMemFreeHost(void *memory) {
  ENTER(TEARDOWN);
  return free_memory(fake_holds(MAPPED_MEMORY, memory, 1) ? MAPPED_MEMORY : PINNED_MEMORY, memory, __func__);
}

static CudaResult enqueue(CudaStream stream, Kind to_kind, Kind from_kind, Copy request) {
  NEED(fake_holds(STREAM, stream, 1));
  NEED(fake_holds(to_kind, request.to, request.bytes) && fake_holds(from_kind, request.from, request.bytes));
  Copy *copy = malloc(sizeof *copy);
  if (!copy) abort();
  *copy = request;
  *(stream->first ? &stream->last->next : &stream->first) = copy;
  stream->last = copy;
  stream->enqueued++;
  return 0;
}

CudaResult cuMemcpyHtoDAsync_v2(CudaAddress to, const void *from, size_t bytes, CudaStream stream) {
  ENTER(FALLIBLE);
  Kind kind = fake_holds(MAPPED_MEMORY, from, 1) ? MAPPED_MEMORY : PINNED_MEMORY;
  return enqueue(stream, DEVICE_MEMORY, kind, (Copy){fake_pointer(to), from, bytes, NULL});
}

CudaResult cuMemcpyDtoHAsync_v2(void *to, CudaAddress from, size_t bytes, CudaStream stream) {
  ENTER(FALLIBLE);
  return enqueue(stream, fake_holds(MAPPED_MEMORY, to, bytes) ? MAPPED_MEMORY : PINNED_MEMORY, DEVICE_MEMORY,
                 (Copy){to, fake_pointer(from), bytes, NULL});
}

CudaResult cuMemcpyDtoDAsync_v2(CudaAddress to, CudaAddress from, size_t bytes, CudaStream stream) {
  ENTER(FALLIBLE);
  return enqueue(stream, DEVICE_MEMORY, DEVICE_MEMORY, (Copy){fake_pointer(to), fake_pointer(from), bytes, NULL});
}

CudaResult cuMemsetD8Async(CudaAddress to, unsigned char value, size_t bytes, CudaStream stream) {
  ENTER(FALLIBLE);
  NEED(fake_holds(STREAM, stream, 1) && fake_holds(DEVICE_MEMORY, fake_pointer(to), bytes));
  memset(fake_pointer(to), value, bytes);
  return 0;
}

CudaResult cuStreamCreate(CudaStream *stream, unsigned flags) {
  ENTER(FALLIBLE);
  NEED(flags == CUDA_STREAM_NON_BLOCKING);
  *stream = fake_create(STREAM, sizeof **stream);
  return 0;
}

CudaResult cuStreamSynchronize(CudaStream stream) {
  ENTER(FALLIBLE);
  if ((uintptr_t)stream == 1) return 0; // the legacy default stream, which takes no work here
  NEED(fake_holds(STREAM, stream, 1));
  NEED(!fake.cancel_word || *fake.cancel_word);
  fake.cancel_word = NULL;
  run_copies(stream, stream->enqueued);
  return 0;
}

// Each call lets one copy through.
CudaResult cuStreamQuery(CudaStream stream) {
  ENTER(FALLIBLE);
  NEED(fake_holds(STREAM, stream, 1));
  if (fake.cancel_word && !*fake.cancel_word) return CUDA_NOT_READY;
  if (stream->done == stream->enqueued) return 0;
  run_copies(stream, stream->done + 1);
  return CUDA_NOT_READY;
}

CudaResult cuStreamDestroy_v2(CudaStream stream) {
  ENTER(TEARDOWN);
  return free_memory(STREAM, stream, __func__);
}

CudaResult cuEventCreate(CudaEvent *event, unsigned flags) {
  ENTER(FALLIBLE);
  NEED(!(flags & ~(unsigned)(CUDA_EVENT_UNTIMED | CUDA_EVENT_SLEEPS)));
  *event = fake_create(EVENT, sizeof **event);
  return 0;
}

CudaResult cuEventRecord(CudaEvent event, CudaStream stream) {
  ENTER(FALLIBLE);
  NEED(fake_holds(EVENT, event, 1) && fake_holds(STREAM, stream, 1));
  *event = (struct CUevent_st){stream, stream->enqueued};
  return 0;
}

CudaResult cuEventSynchronize(CudaEvent event) {
  ENTER(FALLIBLE);
  NEED(fake_holds(EVENT, event, 1) && event->stream);
  run_copies(event->stream, event->enqueued);
  return 0;
}

// The awaited work is done at once, which is soon enough for all that follows.
CudaResult cuStreamWaitEvent(CudaStream stream, CudaEvent event, unsigned flags) {
  ENTER(FALLIBLE);
  NEED(fake_holds(STREAM, stream, 1) && fake_holds(EVENT, event, 1) && event->stream && !flags);
  run_copies(event->stream, event->enqueued);
  return 0;
}

CudaResult cuEventElapsedTime_v2(float *milliseconds, CudaEvent start, CudaEvent end) {
  ENTER(FALLIBLE);
  NEED(fake_holds(EVENT, start, 1) && fake_holds(EVENT, end, 1) && start->stream && end->stream);
  *milliseconds = 0.125F;
  return 0;
}

CudaResult cuEventDestroy_v2(CudaEvent event) {
  ENTER(TEARDOWN);
  return fake_destroy(EVENT, event, __func__);
}
