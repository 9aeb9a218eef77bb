// Arenas as chains of blocks, over the one pair of calls that reaches the C heap.
#include "base/arena.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/os/os.h"

// AddressSanitizer is told what is handed out, so that it sees overruns within a block too.
#ifdef TERCEL_SANITIZE
#include <sanitizer/asan_interface.h>
enum { GUARD_BYTES = 16 };
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)0)
enum { GUARD_BYTES = 0 };
#endif

enum { HEAP_ALIGNMENT = 64, ARENA_ALIGNMENT = 16 };
enum { FIRST_BLOCK_BYTES = 1 << 12, USUAL_BLOCK_BYTES = 1 << 20, LARGEST_BLOCK_BYTES = 1 << 24 };

typedef struct ArenaBlock {
  struct ArenaBlock *next;
  size_t bytes;
} ArenaBlock;

typedef struct Deferred {
  struct Deferred *next;
  void (*release)(void *resource);
  void *resource;
} Deferred;

struct Arena {
  ArenaBlock *blocks;
  char *cursor;
  size_t left, block_bytes, total_bytes;
  Deferred *deferred;
};

void *heap_allocate(size_t bytes) {
  unsigned char *raw = bytes <= SIZE_MAX / 2 ? malloc(bytes + HEAP_ALIGNMENT) : NULL;
  if (!raw) fail(ERROR_MEMORY, "out of host memory: cannot allocate %zu bytes", bytes);
  size_t shift = HEAP_ALIGNMENT - (uintptr_t)raw % HEAP_ALIGNMENT;
  raw[shift - 1] = (unsigned char)shift;
  ASAN_POISON_MEMORY_REGION(raw + shift + bytes, HEAP_ALIGNMENT - shift);
  return raw + shift;
}

void heap_free(void *block) {
  unsigned char *aligned = block;
  if (aligned) free(aligned - aligned[-1]);
}

Arena *arena_create(void) {
  Arena *arena = heap_allocate(sizeof *arena);
  *arena = (Arena){.block_bytes = FIRST_BLOCK_BYTES};
  return arena;
}

void arena_destroy(Arena *arena) {
  if (!arena) return;
  for (Deferred *entry = arena->deferred; entry; entry = entry->next) entry->release(entry->resource);
  for (ArenaBlock *block = arena->blocks, *next; block; block = next) {
    next = block->next;
    // A compilation's many small objects would stay resident as holes in the C heap, which tensors seldom fill.
    if (arena->block_bytes >= USUAL_BLOCK_BYTES && block->bytes >= USUAL_BLOCK_BYTES / 2)
      os_discard((Bytes){(uint8_t *)block + ARENA_ALIGNMENT, block->bytes});
    heap_free(block);
  }
  heap_free(arena);
}

static char *add_block(Arena *arena, size_t bytes) {
  ArenaBlock *block = heap_allocate(ARENA_ALIGNMENT + bytes);
  *block = (ArenaBlock){arena->blocks, bytes};
  arena->blocks = block;
  arena->total_bytes += bytes;
  return (char *)block + ARENA_ALIGNMENT;
}

void *arena_allocate(Arena *arena, uint64_t count, size_t size) {
  if (size && count > SIZE_MAX / 4 / size)
    fail(ERROR_MEMORY, "out of host memory: cannot allocate %llu items of %zu bytes", (unsigned long long)count, size);
  size_t used = (size_t)count * size;
  size_t bytes = (MAX(used, 1) + GUARD_BYTES + ARENA_ALIGNMENT - 1) / ARENA_ALIGNMENT * ARENA_ALIGNMENT;
  if (bytes > arena->left) {
    if (bytes > arena->block_bytes / 4) return memset(add_block(arena, used), 0, used);
    arena->cursor = add_block(arena, arena->block_bytes);
    arena->left = arena->block_bytes;
    ASAN_POISON_MEMORY_REGION(arena->cursor, arena->left);
    // The blocks of a large arena grow with it, so that it leaves holes in the heap that tensors fit into.
    size_t limit = MIN(MAX(arena->total_bytes / 4, USUAL_BLOCK_BYTES), LARGEST_BLOCK_BYTES);
    if (arena->block_bytes * 2 <= limit) arena->block_bytes *= 2;
  }
  char *memory = arena->cursor;
  arena->cursor += bytes;
  arena->left -= bytes;
  ASAN_UNPOISON_MEMORY_REGION(memory, used);
  return memset(memory, 0, used);
}

void *arena_copy(Arena *arena, const void *source, size_t bytes) {
  void *copy = arena_allocate(arena, bytes, 1);
  return bytes ? memcpy(copy, source, bytes) : copy;
}

size_t arena_bytes(const Arena *arena) { return arena->total_bytes; }

typedef struct DeferCall {
  Arena *arena;
  Deferred entry;
} DeferCall;

static void link_deferred(void *context) {
  DeferCall *call = context;
  call->arena->deferred = arena_copy(call->arena, &call->entry, sizeof call->entry);
}

void arena_defer(Arena *arena, void (*release)(void *resource), void *resource) {
  DeferCall call = {arena, {arena->deferred, release, resource}};
  Error error;
  if (try_call(link_deferred, &call, &error)) return;
  release(resource);
  rethrow(&error);
}

typedef struct ScratchCall {
  void (*body)(Arena *scratch, void *context);
  Arena *scratch;
  void *context;
} ScratchCall;

static void call_with_scratch(void *context) {
  ScratchCall *call = context;
  call->scratch = arena_create();
  call->body(call->scratch, call->context);
}

bool try_with_scratch_arena(void (*body)(Arena *scratch, void *context), void *context, Error *error) {
  ScratchCall call = {body, NULL, context};
  bool succeeded = try_call(call_with_scratch, &call, error);
  arena_destroy(call.scratch);
  return succeeded;
}

void with_scratch_arena(void (*body)(Arena *scratch, void *context), void *context) {
  Error error;
  if (!try_with_scratch_arena(body, context, &error)) rethrow(&error);
}

void *list_reserve(Arena *arena, void *items, int count, int *capacity, size_t size) {
  if (count < *capacity) return items;
  if (count > INT_MAX / 2) fail(ERROR_MEMORY, "a list has outgrown %d items", count);
  int grown_capacity = MAX(count * 2, 4);
  void *grown = arena_allocate(arena, (size_t)grown_capacity, size);
  if (count) memcpy(grown, items, (size_t)count * size);
  *capacity = grown_capacity;
  return grown;
}
