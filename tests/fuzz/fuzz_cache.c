// Entries of the kernel cache: whatever the file holds, a reader gets what was sealed under its key, or nothing.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/lazy_file.h"
#include "engine/disk_cache.h"
#include "exercise.h"

#define FOLDER "fuzzed-cache"
#define ENTRY FOLDER "/00000000000000010000000000000002.tercel-part"
static const Digest KEY = {{1, 2}};

static bool is_same(Bytes a, Bytes b) { return a.size == b.size && !memcmp(a.data, b.data, a.size); }

// The fuzzer learns seals from the comparisons that it sees, so some of its files are sealed rightly.
static void overwrite_and_read(DiskCache *cache, Arena *arena, const char *mode, Bytes input) {
  FILE *stream = fopen(ENTRY, mode);
  if (!stream || fwrite(input.data, 1, input.size, stream) != input.size || fclose(stream)) abort();
  Bytes file = read_whole_file(arena, ENTRY), contents = bytes_piece(file, MIN(file.size, sizeof(Digest)), SIZE_MAX);
  Digest seal = digest_add(KEY, contents.data, contents.size);
  bool is_sealed = is_same(bytes_piece(file, 0, sizeof seal), (Bytes){(const uint8_t *)&seal, sizeof seal});
  Bytes found = disk_cache_get(cache, arena, KEY);
  if (is_sealed != (found.data != NULL) || (is_sealed && !is_same(found, contents))) abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  Arena *arena = arena_create();
  DiskCache *cache = disk_cache_open(arena, FOLDER, INT32_MAX);
  Bytes input = {data, size};
  disk_cache_put(cache, KEY, input);
  Bytes found = disk_cache_get(cache, arena, KEY);
  if (!found.data || !is_same(found, input)) abort();
  overwrite_and_read(cache, arena, "r+b", input); // the input now stands where the seal does
  overwrite_and_read(cache, arena, "wb", input);
  arena_destroy(arena);
  return 0;
}
