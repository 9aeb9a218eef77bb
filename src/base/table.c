// The hash table's lookup and growth.
#include "base/table.h"

#include <string.h>

typedef struct TableEntry {
  uint32_t hash, length;
  const void *key;
  void *value;
} TableEntry;

static uint64_t mix(uint64_t state) {
  state = (state ^ state >> 31) * 0x9e3779b97f4a7c15U;
  return (state ^ state >> 29) * 0xd6e8feb86659fd93U;
}

uint64_t hash_bytes(uint64_t seed, const void *bytes, size_t length) {
  uint64_t state = mix(seed + length + 1);
  size_t at = 0;
  for (uint64_t word; length - at >= sizeof word; at += sizeof word) {
    memcpy(&word, (const char *)bytes + at, sizeof word);
    state = mix(state ^ word);
  }
  uint64_t rest = 0;
  for (size_t i = at; i < length; i++) rest |= (uint64_t)((const uint8_t *)bytes)[i] << 8 * (i - at);
  if (at < length) state = mix(state ^ rest);
  return state ^ state >> 32;
}

static TableEntry *find(const Table *table, uint32_t hash, const void *key, size_t length) {
  for (size_t slot = (size_t)hash;; slot++) {
    TableEntry *entry = &table->entries[slot & (table->capacity - 1)];
    if (!entry->key) return entry;
    if (entry->hash == hash && entry->length == length && (!length || !memcmp(entry->key, key, length))) return entry;
  }
}

void *table_get(const Table *table, const void *key, size_t length) {
  return table->count ? find(table, (uint32_t)hash_bytes(0, key, length), key, length)->value : NULL;
}

static void grow(Arena *arena, Table *table) {
  Table grown = {.count = table->count, .capacity = MAX(table->capacity * 2, 16)};
  grown.entries = NEW(arena, TableEntry, grown.capacity);
  for (size_t slot = 0; slot < table->capacity; slot++) {
    TableEntry entry = table->entries[slot];
    if (entry.key) *find(&grown, entry.hash, entry.key, entry.length) = entry;
  }
  *table = grown;
}

void table_put(Arena *arena, Table *table, const void *key, size_t length, void *value) {
  if ((uint32_t)length != length) fail(ERROR_MEMORY, "a name or string of %zu bytes is too long", length);
  if (table->count * 4 >= table->capacity * 3) grow(arena, table);
  uint32_t hash = (uint32_t)hash_bytes(0, key, length);
  TableEntry *entry = find(table, hash, key, length);
  if (!entry->key) {
    *entry = (TableEntry){hash, (uint32_t)length, arena_copy(arena, key, length), NULL};
    table->count++;
  }
  entry->value = value;
}
