// Memory infos and allocators. CUDA memory comes from the plugin's caching allocator, one for each device.
#include <stdio.h>

#include "capi.h"
#include "memory.h"

enum { ALIGNMENT = 64 };
static const char CPU[] = "Cpu", CUDA[] = "Cuda", PINNED[] = "CudaPinned";

bool memory_is_cuda(const OrtMemoryInfo *info) { return info && info->name == CUDA; }

API(CreateMemoryInfo, const char *name, OrtAllocatorType allocator, int id, OrtMemType use, OrtMemoryInfo **out) {
  Task task = NEW_TASK;
  const char *known = !strcmp(name, CPU) ? CPU : !strcmp(name, CUDA) ? CUDA : !strcmp(name, PINNED) ? PINNED : NULL;
  if (!known)
    task_fail(&task, ORT_INVALID_ARGUMENT, "memory named %s is not supported: use Cpu, Cuda or CudaPinned", name);
  if (known == CUDA && (id < 0 || id >= MAX_DEVICES))
    task_fail(&task, ORT_INVALID_ARGUMENT, "there is no CUDA device %d", id);
  *out = task_allocate(&task, 1, sizeof **out);
  if (*out) **out = (OrtMemoryInfo){known, allocator, id, use};
  return task_finish(&task);
}

API(CreateCpuMemoryInfo, OrtAllocatorType allocator, OrtMemType use, OrtMemoryInfo **out) {
  return ort_CreateMemoryInfo(CPU, allocator, 0, use, out);
}

API(CreateMemoryInfo_V2, const char *name, OrtMemoryInfoDeviceType type, uint32_t vendor, int32_t id,
    OrtDeviceMemoryType kind, size_t alignment, OrtAllocatorType allocator, OrtMemoryInfo **out) {
  if (alignment > ALIGNMENT) return status_invalid("an alignment above 64 bytes is not supported");
  if (type == OrtMemoryInfoDeviceType_CPU)
    name = CPU;
  else if (vendor == NVIDIA_VENDOR)
    name = kind == OrtDeviceMemoryType_HOST_ACCESSIBLE ? PINNED : CUDA;
  return ort_CreateMemoryInfo(name, allocator, id, OrtMemTypeDefault, out);
}

void ort_ReleaseMemoryInfo(OrtMemoryInfo *info) { free(info); }

API(CompareMemoryInfo, const OrtMemoryInfo *a, const OrtMemoryInfo *b, int *out) {
  *out = a->name == b->name && a->allocator == b->allocator && a->id == b->id && a->use == b->use ? 0 : -1;
  return NULL;
}

API(MemoryInfoGetName, const OrtMemoryInfo *info, const char **out) { return *out = info->name, NULL; }
API(MemoryInfoGetId, const OrtMemoryInfo *info, int *out) { return *out = info->id, NULL; }
API(MemoryInfoGetMemType, const OrtMemoryInfo *info, OrtMemType *out) { return *out = info->use, NULL; }
API(MemoryInfoGetType, const OrtMemoryInfo *info, OrtAllocatorType *out) { return *out = info->allocator, NULL; }
uint32_t ort_MemoryInfoGetVendorId(const OrtMemoryInfo *info) { return info->name == CPU ? 0 : NVIDIA_VENDOR; }

void ort_MemoryInfoGetDeviceType(const OrtMemoryInfo *info, OrtMemoryInfoDeviceType *out) {
  *out = memory_is_cuda(info) ? OrtMemoryInfoDeviceType_GPU : OrtMemoryInfoDeviceType_CPU;
}

OrtDeviceMemoryType ort_MemoryInfoGetDeviceMemType(const OrtMemoryInfo *info) {
  return info->name == PINNED ? OrtDeviceMemoryType_HOST_ACCESSIBLE : OrtDeviceMemoryType_DEFAULT;
}

// The byte before a block holds its distance from what malloc gave.
static void *host_allocate(OrtAllocator *allocator, size_t size) {
  (void)allocator;
  uint8_t *block = size && size <= SIZE_MAX - ALIGNMENT ? malloc(size + ALIGNMENT) : NULL;
  if (!block) return NULL;
  uint8_t distance = (uint8_t)(ALIGNMENT - (uintptr_t)block % ALIGNMENT);
  block[distance - 1] = distance;
  return block + distance;
}

static void host_free(OrtAllocator *allocator, void *address) {
  (void)allocator;
  if (address) free((uint8_t *)address - ((uint8_t *)address)[-1]);
}

static const OrtMemoryInfo *host_describe(const OrtAllocator *allocator) {
  static const OrtMemoryInfo INFO = {CPU, OrtDeviceAllocator, 0, OrtMemTypeDefault};
  (void)allocator;
  return &INFO;
}

static OrtAllocator host = {ORT_API_VERSION, host_allocate, host_free, host_describe, .Reserve = host_allocate};

typedef struct CudaMemory {
  EpDevice device;
  OrtMemoryInfo info, pinned_info;
  OrtAllocator *allocator, *pinned_allocator;
} CudaMemory;

static CudaMemory *cuda_memory(Task *task, int id) {
  static CudaMemory memories[MAX_DEVICES];
  static atomic_bool lock;
  CudaMemory *memory = &memories[id];
  spin_lock(&lock);
  if (!memory->allocator) {
    memory->info = (OrtMemoryInfo){CUDA, OrtDeviceAllocator, id, OrtMemTypeDefault};
    memory->device.memory_info = &memory->info;
    snprintf(memory->device.provider, sizeof memory->device.provider, "cuda");
    snprintf(memory->device.index, sizeof memory->device.index, "%d", id);
    memory->pinned_info = (OrtMemoryInfo){PINNED, OrtDeviceAllocator, id, OrtMemTypeCPUOutput};
    memory->device.pinned_info = &memory->pinned_info;
    if (!memory->pinned_allocator) memory->pinned_allocator = allocator_create(task, &memory->device, true);
    memory->allocator = allocator_create(task, &memory->device, false);
  }
  spin_unlock(&lock);
  return memory;
}

tercel_session *memory_owner(Task *task, const OrtMemoryInfo *info) {
  return memory_is_cuda(info) ? device_tensor_session(task, &cuda_memory(task, info->id)->device) : NULL;
}

// Without that card, ordinary host memory serves as well.
static OrtAllocator *pinned_allocator(int id) {
  if (id < 0 || id >= MAX_DEVICES) return &host;
  Task task = NEW_TASK;
  CudaMemory *memory = cuda_memory(&task, id);
  device_tensor_session(&task, &memory->device);
  return task_clear_failure(&task) ? &host : memory->pinned_allocator;
}

OrtAllocator *allocator_for(Task *task, const OrtMemoryInfo *info) {
  if (info && info->name == PINNED) return pinned_allocator(info->id);
  return !memory_is_cuda(info) ? &host : memory_owner(task, info) ? cuda_memory(task, info->id)->allocator : NULL;
}

void *allocator_take(Task *task, OrtAllocator *allocator, size_t size) {
  void *memory = size && !task->status ? allocator->Alloc(allocator, size) : NULL;
  if (size && !memory) task_fail(task, ORT_FAIL, "the allocator cannot give %zu bytes", size);
  return memory;
}

OrtStatus *allocator_give_text(OrtAllocator *allocator, const char *text, char **out) {
  Task task = NEW_TASK;
  *out = allocator_take(&task, allocator, strlen(text) + 1);
  if (*out) memcpy(*out, text, strlen(text) + 1);
  return task_finish(&task);
}

API(GetAllocatorWithDefaultOptions, OrtAllocator **out) { return *out = &host, NULL; }
API(AllocatorFree, OrtAllocator *allocator, void *address) { return allocator->Free(allocator, address), NULL; }
API(AllocatorGetInfo, const OrtAllocator *allocator, const OrtMemoryInfo **out) {
  return *out = allocator->Info(allocator), NULL;
}

API(AllocatorAlloc, OrtAllocator *allocator, size_t size, void **out) {
  Task task = NEW_TASK;
  *out = allocator_take(&task, allocator, size);
  return task_finish(&task);
}

API(GetSharedAllocator, OrtEnv *env, const OrtMemoryInfo *info, OrtAllocator **out) {
  (void)env;
  return ort_CreateAllocator(NULL, info, out);
}

API(CreateAllocator, const OrtSession *session, const OrtMemoryInfo *info, OrtAllocator **out) {
  (void)session;
  Task task = NEW_TASK;
  *out = allocator_for(&task, info);
  return task_finish(&task);
}

// Tercel plans its own memory, so arenas and shared weight containers are mere tokens.
static char token;

API(CreateArenaCfg, size_t limit, int strategy, int first_chunk, int dead_bytes, OrtArenaCfg **out) {
  (void)limit, (void)strategy, (void)first_chunk, (void)dead_bytes;
  return *out = (OrtArenaCfg *)&token, NULL;
}

API(CreateArenaCfgV2, const char *const *keys, const size_t *values, size_t count, OrtArenaCfg **out) {
  (void)keys, (void)values, (void)count;
  return *out = (OrtArenaCfg *)&token, NULL;
}

API(CreatePrepackedWeightsContainer, OrtPrepackedWeightsContainer **out) {
  return *out = (OrtPrepackedWeightsContainer *)&token, NULL;
}

NO_EFFECT(ReleaseAllocator);
NO_EFFECT(ReleaseArenaCfg);
NO_EFFECT(ReleasePrepackedWeightsContainer);
NO_EFFECT(CreateAndRegisterAllocator);
NO_EFFECT(CreateAndRegisterAllocatorV2);
NO_EFFECT(UnregisterAllocator);
