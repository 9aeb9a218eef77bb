// Looks compiled kernels and tuning results up, counts where they came from, and collects them for an engine.
#include "engine/binary_cache.h"

#include <stdlib.h>
#include <string.h>

#include "engine/writer.h"

enum { KIND_COUNT = SECTION_TUNING - FIRST_DEVICE_SECTION + 1 };

typedef struct CachedBinary {
  SectionKind kind;
  Digest key;
  Bytes bytes;
} CachedBinary;

struct BinaryCache {
  const Engine *engine;
  DiskCache *cache;
  bool trusts_engine, is_vouched_for, collects;
  OsMutex *lock; // guards what follows
  bool is_paused;
  CacheCounts counts[KIND_COUNT];
  Arena *arena;
  Table held; // by scoped key
  LIST(CachedBinary *) list;
};

static void destroy_arena(void *arena) { arena_destroy(arena); }

// The key that marks an engine as written by this user. The section table holds every checksum, so it covers the file.
static Digest voucher_key(const Section *sections, int count) {
  return digest_add(section_key("voucher"), sections, (size_t)count * sizeof *sections);
}

void binary_cache_vouch(const BinaryCache *binaries, const EngineWriter *finished) {
  disk_cache_put(binaries->cache, voucher_key(finished->sections.items, finished->sections.count),
                 (Bytes){(const uint8_t *)"", 1});
}

const Engine *binary_cache_engine(const BinaryCache *binaries) {
  return binaries && binaries->is_vouched_for ? binaries->engine : NULL;
}

BinaryCache *binary_cache_create(Arena *arena, const Engine *engine, bool trusts_engine, DiskCache *cache,
                                 bool collects) {
  BinaryCache *binaries = NEW(arena, BinaryCache, 1);
  *binaries = (BinaryCache){.engine = engine, .cache = cache, .collects = collects, .lock = os_mutex_create(arena)};
  binaries->trusts_engine = trusts_engine;
  binaries->is_vouched_for =
      trusts_engine ||
      (engine && disk_cache_get(cache, arena, voucher_key(engine->sections, engine->section_count)).data);
  binaries->arena = arena_create();
  arena_defer(arena, destroy_arena, binaries->arena);
  return binaries;
}

static Digest scoped_key(const CachedBinary *entry) {
  return digest_add(entry->key, &(uint32_t){entry->kind}, sizeof(uint32_t));
}

typedef struct CacheEvent {
  BinaryCache *binaries;
  CachedBinary entry;
  int64_t *count;
} CacheEvent;

static void record_event(void *context) {
  const CacheEvent *event = context;
  BinaryCache *binaries = event->binaries;
  Bytes bytes = event->entry.bytes;
  ++*event->count;
  if (!binaries->collects || binaries->is_paused || !bytes.data) return;
  Digest key = scoped_key(&event->entry);
  CachedBinary *entry = table_get(&binaries->held, &key, sizeof key);
  if (!entry) {
    entry = arena_copy(binaries->arena, &event->entry, sizeof *entry);
    LIST_PUSH(binaries->arena, &binaries->list, entry);
    table_put(binaries->arena, &binaries->held, &key, sizeof key, entry);
  }
  entry->bytes = (Bytes){arena_copy(binaries->arena, bytes.data, bytes.size), bytes.size};
}

Bytes binary_cache_get(BinaryCache *binaries, Arena *arena, SectionKind kind, Digest key) {
  CachedBinary entry = {kind, key, {0}};
  if (!binaries) return entry.bytes;
  const Section *section = engine_find(binaries->engine, kind, key);
  Bytes offered = {0};
  if (section && engine_is_sound(binaries->engine, section)) offered = engine_contents(binaries->engine, section);
  bool is_trusted = kind == SECTION_KERNEL ? binaries->trusts_engine : binaries->is_vouched_for;
  entry.bytes = offered.data && is_trusted ? offered : disk_cache_get(binaries->cache, arena, scoped_key(&entry));
  bool is_in_engine = offered.data && entry.bytes.data && offered.size == entry.bytes.size &&
                      !memcmp(offered.data, entry.bytes.data, offered.size);
  CacheCounts *counts = &binaries->counts[kind - FIRST_DEVICE_SECTION];
  if (entry.bytes.data)
    with_lock(binaries->lock, record_event,
              &(CacheEvent){binaries, entry, is_in_engine ? &counts->from_engine : &counts->from_cache});
  return entry.bytes;
}

void binary_cache_put(BinaryCache *binaries, SectionKind kind, Digest key, Bytes bytes) {
  if (!binaries) return;
  CachedBinary entry = {kind, key, bytes};
  if (bytes.data) disk_cache_put(binaries->cache, scoped_key(&entry), bytes);
  with_lock(binaries->lock, record_event,
            &(CacheEvent){binaries, entry, &binaries->counts[kind - FIRST_DEVICE_SECTION].made});
}

bool binary_cache_engine_holds(const BinaryCache *binaries, SectionKind kind, Digest key) {
  return engine_find(binary_cache_engine(binaries), kind, key);
}

void binary_cache_pause_collecting(BinaryCache *binaries, bool is_paused) {
  if (!binaries) return;
  os_lock(binaries->lock);
  binaries->is_paused = is_paused;
  os_unlock(binaries->lock);
}

CacheCounts binary_cache_counts(const BinaryCache *binaries, SectionKind kind) {
  os_lock(binaries->lock);
  CacheCounts counts = binaries->counts[kind - FIRST_DEVICE_SECTION];
  os_unlock(binaries->lock);
  return counts;
}

static int by_key(const void *a, const void *b) {
  return memcmp(&(*(CachedBinary *const *)a)->key, &(*(CachedBinary *const *)b)->key, sizeof(Digest));
}

// Threads add entries in any order, and the same model should give the same file.
void binary_cache_write(const BinaryCache *binaries, EngineWriter *writer) {
  size_t count = (size_t)binaries->list.count;
  CachedBinary **sorted = arena_copy(writer->arena, binaries->list.items, count * sizeof(CachedBinary *));
  qsort(sorted, count, sizeof(CachedBinary *), by_key);
  for (size_t i = 0; i < count; i++) writer_add(writer, sorted[i]->kind, sorted[i]->key, sorted[i]->bytes);
}
