// Each entry is a file named after its key: a digest of the key and the contents, and then the contents.
#include "engine/disk_cache.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/os/files.h"
#include "base/text.h"

#define SUFFIX ".tercel-part"
enum { KEY_DIGITS = 32, TRIMS_PER_LIMIT = 8 };
static const int64_t ABANDONED_NS = (int64_t)600 * 1000000000;

struct DiskCache {
  const char *folder;
  int64_t limit_bytes;
  atomic_size_t untrimmed_bytes;
};

typedef struct CacheAccess {
  DiskCache *cache;
  Digest key;
  Bytes bytes;
  Arena *arena; // for what is read
} CacheAccess;

static void attempt(void (*body)(Arena *scratch, void *access), CacheAccess *access) {
  Error ignored;
  try_with_scratch_arena(body, access, &ignored);
}

// The folder may hold anything else, which is left alone.
static bool is_ours(const char *name) {
  return strspn(name, "0123456789abcdef") == KEY_DIGITS && !strncmp(name + KEY_DIGITS, SUFFIX, strlen(SUFFIX));
}

static int by_age(const void *a, const void *b) {
  int64_t first = ((const OsFileInfo *)a)->age_ns, second = ((const OsFileInfo *)b)->age_ns;
  return (first > second) - (first < second);
}

static void remove_stalest(Arena *scratch, void *context) {
  const DiskCache *cache = ((const CacheAccess *)context)->cache;
  OsFileList files = os_list_files(scratch, cache->folder);
  if (files.count) qsort(files.items, (size_t)files.count, sizeof *files.items, by_age);
  int64_t bytes = 0;
  for (int i = 0; i < files.count; i++) {
    const OsFileInfo *file = &files.items[i];
    if (!is_ours(file->name)) continue;
    bool is_abandoned = strlen(file->name) > KEY_DIGITS + strlen(SUFFIX) && file->age_ns > ABANDONED_NS;
    bytes += is_abandoned ? 0 : file->bytes;
    if (is_abandoned || bytes > cache->limit_bytes)
      os_remove_file(scratch, arena_printf(scratch, "%s/%s", cache->folder, file->name));
  }
}

static void trim(void *context) {
  DiskCache *cache = context;
  if (atomic_exchange(&cache->untrimmed_bytes, 0)) attempt(remove_stalest, &(CacheAccess){.cache = cache});
}

DiskCache *disk_cache_open(Arena *arena, const char *folder, int64_t limit_bytes) {
  if (!folder) folder = os_environment("TERCEL_CACHE_DIR");
  if (!folder || !*folder) {
    const char *parent = os_cache_folder(arena);
    folder = parent ? arena_printf(arena, "%s/tercel", parent) : "off";
  }
  if (same_word(folder, "off")) return NULL;
  DiskCache *cache = NEW(arena, DiskCache, 1);
  cache->folder = arena_printf(arena, "%s", folder);
  cache->limit_bytes = limit_bytes;
  arena_defer(arena, trim, cache);
  return cache;
}

static const char *entry_path(Arena *scratch, const CacheAccess *access) {
  return arena_printf(scratch, "%s/%016llx%016llx" SUFFIX, access->cache->folder,
                      (unsigned long long)access->key.words[0], (unsigned long long)access->key.words[1]);
}

static void read_entry(Arena *scratch, void *context) {
  CacheAccess *access = context;
  const char *path = entry_path(scratch, access);
  size_t size;
  const OsFile *entry = os_file_open(scratch, path, &size);
  if (size < sizeof(Digest) || !os_file_is_trusted(entry)) return; // another user's entry may hold any code
  Bytes file = {NEW(scratch, uint8_t, size), size};
  os_file_read(entry, 0, (void *)file.data, size);
  Bytes contents = bytes_piece(file, sizeof(Digest), SIZE_MAX);
  Digest seal = digest_add(access->key, contents.data, contents.size);
  if (memcmp(&seal, file.data, sizeof seal) != 0) return;
  access->bytes = (Bytes){arena_copy(access->arena, contents.data, contents.size), contents.size};
  os_touch_file(scratch, path);
}

Bytes disk_cache_get(DiskCache *cache, Arena *arena, Digest key) {
  CacheAccess access = {.cache = cache, .key = key, .arena = arena};
  if (cache) attempt(read_entry, &access);
  return access.bytes;
}

static void write_entry(Arena *scratch, void *context) {
  const CacheAccess *access = context;
  Digest seal = digest_add(access->key, access->bytes.data, access->bytes.size);
  os_make_folders(scratch, access->cache->folder);
  OsDraft *draft = os_draft_create(scratch, entry_path(scratch, access));
  os_draft_write(draft, 0, (Bytes){(const uint8_t *)&seal, sizeof seal});
  os_draft_write(draft, sizeof seal, access->bytes);
  os_draft_commit(draft);
}

void disk_cache_put(DiskCache *cache, Digest key, Bytes bytes) {
  if (!cache) return;
  attempt(write_entry, &(CacheAccess){cache, key, bytes, NULL});
  size_t added = sizeof(Digest) + bytes.size;
  size_t untrimmed = atomic_fetch_add(&cache->untrimmed_bytes, added) + added;
  if ((int64_t)untrimmed > cache->limit_bytes / TRIMS_PER_LIMIT) trim(cache);
}
