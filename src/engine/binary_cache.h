// Compiled kernels and tuning results, by key. They are looked up in the session's engine and then in the disk cache,
// and new ones go to the disk cache. A key must cover all that decides its bytes. Any thread may call these functions,
// and those that look up or add accept NULL for a cache that holds nothing.
#ifndef TERCEL_ENGINE_BINARY_CACHE_H
#define TERCEL_ENGINE_BINARY_CACHE_H

#include "engine/disk_cache.h"
#include "engine/format.h"

typedef struct BinaryCache BinaryCache;
struct Engine;
struct EngineWriter;

// Where the entries of one kind came from.
typedef struct CacheCounts {
  int64_t from_engine, from_cache, made;
} CacheCounts;

// `engine` and `cache` may be NULL. With `collects`, the entries that are used are held for binary_cache_write.
//
// Unless `trusts_engine`, a kernel is taken from the engine only if the disk cache holds the same bytes, since
// checksums can be forged. The engine's tuning and packed weights, which are not code, are taken if binary_cache_vouch
// has recorded that engine in this disk cache.
BinaryCache *binary_cache_create(Arena *arena, const struct Engine *engine, bool trusts_engine, DiskCache *cache,
                                 bool collects);
// Returns the engine if its packed weights and tuning may be used, and otherwise NULL.
const struct Engine *binary_cache_engine(const BinaryCache *binaries);

// `kind` is SECTION_KERNEL or SECTION_TUNING. The bytes last as long as `arena`; their data is NULL on a miss.
Bytes binary_cache_get(BinaryCache *binaries, Arena *arena, SectionKind kind, Digest key);
// Without bytes, it only counts the entry as made.
void binary_cache_put(BinaryCache *binaries, SectionKind kind, Digest key, Bytes bytes);
bool binary_cache_engine_holds(const BinaryCache *binaries, SectionKind kind, Digest key);
// The autotuner pauses collection, since no engine needs the kernels of its trials.
void binary_cache_pause_collecting(BinaryCache *binaries, bool is_paused);

CacheCounts binary_cache_counts(const BinaryCache *binaries, SectionKind kind);
void binary_cache_write(const BinaryCache *binaries, struct EngineWriter *writer);
// Records in the disk cache that this user wrote the engine.
void binary_cache_vouch(const BinaryCache *binaries, const struct EngineWriter *finished);

#endif
