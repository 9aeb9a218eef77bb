// Results that cost time to make, under keys: taken from the session's engine or from the cache, and kept in the cache.
// A key must cover all that decides its bytes. Any thread may call these, and they accept NULL, which holds nothing.
#ifndef TERCEL_ENGINE_PARTS_H
#define TERCEL_ENGINE_PARTS_H

#include "engine/cache.h"
#include "engine/writer.h"

typedef struct Parts Parts;

// Where the parts of one kind came from.
typedef struct PartCounts {
  int64_t from_engine, from_cache, made;
} PartCounts;

// `engine` and `cache` may be NULL. With `collects`, the parts that are used are held for parts_write.
//
// Unless `trusts_engine`, a kernel is taken from the engine only if the cache holds the same bytes, since checksums can
// be forged. Its other parts, which are not code, are taken if parts_vouch has noted the engine in this cache.
Parts *parts_create(Arena *arena, const Engine *engine, bool trusts_engine, Cache *cache, bool collects);
const Engine *parts_engine(const Parts *parts); // if its packed weights and tuning may be used; or NULL

// `kind` is SECTION_KERNEL or SECTION_TUNING. The bytes last as long as `arena`; their data is NULL if there are none.
Bytes parts_get(Parts *parts, Arena *arena, SectionKind kind, Digest key);
void parts_put(Parts *parts, SectionKind kind, Digest key, Bytes bytes); // without bytes, it only counts
bool parts_engine_holds(const Parts *parts, SectionKind kind, Digest key);
void parts_pause_collecting(Parts *parts, bool is_paused); // for trials, whose kernels no engine needs

PartCounts parts_counts(const Parts *parts, SectionKind kind);
void parts_write(const Parts *parts, EngineWriter *writer);
void parts_vouch(const Parts *parts, const EngineWriter *finished);

#endif
