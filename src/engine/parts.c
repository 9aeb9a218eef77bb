#include "engine/parts.h"

#include <stdlib.h>
#include <string.h>

enum { KIND_COUNT = SECTION_TUNING - FIRST_DEVICE_SECTION + 1 };

typedef struct Part {
  SectionKind kind;
  Digest key;
  Bytes bytes;
} Part;

struct Parts {
  const Engine *engine;
  Cache *cache;
  bool trusts_engine, is_vouched_for, collects;
  OsMutex *lock; // guards what follows
  bool is_paused;
  PartCounts counts[KIND_COUNT];
  Arena *arena;
  Table held; // by scoped key
  LIST(Part *) list;
};

static void destroy_arena(void *arena) { arena_destroy(arena); }

// The table holds the checksum of every section.
static Digest voucher_key(const Section *sections, int count) {
  return digest_add(section_key("voucher"), sections, (size_t)count * sizeof *sections);
}

void parts_vouch(const Parts *parts, const EngineWriter *finished) {
  cache_put(parts->cache, voucher_key(finished->sections.items, finished->sections.count),
            (Bytes){(const uint8_t *)"", 1});
}

const Engine *parts_engine(const Parts *parts) { return parts && parts->is_vouched_for ? parts->engine : NULL; }

Parts *parts_create(Arena *arena, const Engine *engine, bool trusts_engine, Cache *cache, bool collects) {
  Parts *parts = NEW(arena, Parts, 1);
  *parts = (Parts){.engine = engine, .cache = cache, .collects = collects, .lock = os_mutex_create(arena)};
  parts->trusts_engine = trusts_engine;
  parts->is_vouched_for =
      trusts_engine || (engine && cache_get(cache, arena, voucher_key(engine->sections, engine->section_count)).data);
  parts->arena = arena_create();
  arena_defer(arena, destroy_arena, parts->arena);
  return parts;
}

static Digest scoped_key(const Part *part) { return digest_add(part->key, &(uint32_t){part->kind}, sizeof(uint32_t)); }

typedef struct Note {
  Parts *parts;
  Part part;
  int64_t *count;
} Note;

static void take_note(void *context) {
  const Note *note = context;
  Parts *parts = note->parts;
  Bytes bytes = note->part.bytes;
  ++*note->count;
  if (!parts->collects || parts->is_paused || !bytes.data) return;
  Digest key = scoped_key(&note->part);
  Part *part = table_get(&parts->held, &key, sizeof key);
  if (!part) {
    part = arena_copy(parts->arena, &note->part, sizeof *part);
    LIST_PUSH(parts->arena, &parts->list, part);
    table_put(parts->arena, &parts->held, &key, sizeof key, part);
  }
  part->bytes = (Bytes){arena_copy(parts->arena, bytes.data, bytes.size), bytes.size};
}

Bytes parts_get(Parts *parts, Arena *arena, SectionKind kind, Digest key) {
  Part part = {kind, key, {0}};
  if (!parts) return part.bytes;
  const Section *section = engine_find(parts->engine, kind, key);
  Bytes offered = {0};
  if (section && engine_is_sound(parts->engine, section)) offered = engine_contents(parts->engine, section);
  bool is_believed = kind == SECTION_KERNEL ? parts->trusts_engine : parts->is_vouched_for;
  part.bytes = offered.data && is_believed ? offered : cache_get(parts->cache, arena, scoped_key(&part));
  bool is_in_engine = offered.data && part.bytes.data && offered.size == part.bytes.size &&
                      !memcmp(offered.data, part.bytes.data, offered.size);
  PartCounts *counts = &parts->counts[kind - FIRST_DEVICE_SECTION];
  if (part.bytes.data)
    with_lock(parts->lock, take_note, &(Note){parts, part, is_in_engine ? &counts->from_engine : &counts->from_cache});
  return part.bytes;
}

void parts_put(Parts *parts, SectionKind kind, Digest key, Bytes bytes) {
  if (!parts) return;
  Part part = {kind, key, bytes};
  if (bytes.data) cache_put(parts->cache, scoped_key(&part), bytes);
  with_lock(parts->lock, take_note, &(Note){parts, part, &parts->counts[kind - FIRST_DEVICE_SECTION].made});
}

bool parts_engine_holds(const Parts *parts, SectionKind kind, Digest key) {
  return engine_find(parts_engine(parts), kind, key);
}

void parts_pause_collecting(Parts *parts, bool is_paused) {
  if (!parts) return;
  os_lock(parts->lock);
  parts->is_paused = is_paused;
  os_unlock(parts->lock);
}

PartCounts parts_counts(const Parts *parts, SectionKind kind) {
  os_lock(parts->lock);
  PartCounts counts = parts->counts[kind - FIRST_DEVICE_SECTION];
  os_unlock(parts->lock);
  return counts;
}

static int by_key(const void *a, const void *b) {
  return memcmp(&(*(Part *const *)a)->key, &(*(Part *const *)b)->key, sizeof(Digest));
}

// Threads add parts in any order, and the same model should give the same file.
void parts_write(const Parts *parts, EngineWriter *writer) {
  size_t count = (size_t)parts->list.count;
  Part **sorted = arena_copy(writer->arena, parts->list.items, count * sizeof(Part *));
  qsort(sorted, count, sizeof(Part *), by_key);
  for (size_t i = 0; i < count; i++) writer_add(writer, sorted[i]->kind, sorted[i]->key, sorted[i]->bytes);
}
