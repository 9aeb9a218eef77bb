// A folder of byte strings under keys, bounded in size, that threads and processes share. Whatever goes wrong with it
// costs time only: no call fails, but for lack of memory.
#ifndef TERCEL_ENGINE_DISK_CACHE_H
#define TERCEL_ENGINE_DISK_CACHE_H

#include "base/checksum.h"

typedef struct DiskCache DiskCache;

// `folder` NULL takes TERCEL_CACHE_DIR, or else the user's. Returns NULL, which the calls below accept, for "off".
DiskCache *disk_cache_open(Arena *arena, const char *folder, int64_t limit_bytes);
Bytes disk_cache_get(DiskCache *cache, Arena *arena, Digest key); // its data is NULL if there is no sound entry
void disk_cache_put(DiskCache *cache, Digest key, Bytes bytes);

#endif
