// Stands in for the parts of src/ that the WebAssembly build leaves out.
#include "device/cuda/provider.h"
#include "device/dry/provider.h"
#include "device/vulkan/provider.h"
#include "engine/disk_cache.h"

static _Noreturn void absent(const char *what) { fail(ERROR_DEVICE, "the build for browsers has no %s", what); }

Device *cuda_open(DeviceRequest request) { (void)request, absent("CUDA"); }
Device *vulkan_open(DeviceRequest request) { (void)request, absent("Vulkan"); }
Device *dry_open(DeviceRequest request) { (void)request, absent("provider dry"); }
int cuda_device_count(void) { return 0; }
int vulkan_device_count(void) { return 0; }

// A browser keeps compiled shaders by itself.
DiskCache *disk_cache_open(Arena *arena, const char *folder, int64_t limit_bytes) {
  (void)arena, (void)folder, (void)limit_bytes;
  return NULL;
}

Bytes disk_cache_get(DiskCache *cache, Arena *arena, Digest key) {
  (void)cache, (void)arena, (void)key;
  return (Bytes){0};
}

void disk_cache_put(DiskCache *cache, Digest key, Bytes bytes) { (void)cache, (void)key, (void)bytes; }
