// Memory that is freed all at once, and lists that grow inside it. An arena serves one thread at a time.
#ifndef TERCEL_BASE_ARENA_H
#define TERCEL_BASE_ARENA_H

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

// The only calls that reach the C heap. Blocks are 64-byte aligned and not cleared; a lack of memory fails.
void *heap_allocate(size_t bytes);
void heap_free(void *block);

typedef struct Arena Arena;

Arena *arena_create(void);
void arena_destroy(Arena *arena);                                // accepts NULL
void *arena_allocate(Arena *arena, uint64_t count, size_t size); // cleared, 16-byte aligned
void *arena_copy(Arena *arena, const void *source, size_t bytes);
size_t arena_bytes(const Arena *arena); // that it has taken from the heap
// Calls release(resource) when the arena is destroyed, newest first, or at once if this call itself fails.
void arena_defer(Arena *arena, void (*release)(void *resource), void *resource);
// Runs `body` with an arena that is destroyed afterwards, also on failure.
void with_scratch_arena(void (*body)(Arena *scratch, void *context), void *context);
// The same, but like try_call it returns false, with `error` filled in, in place of failing.
bool try_with_scratch_arena(void (*body)(Arena *scratch, void *context), void *context, Error *error);

#define NEW(arena, Type, count) ((Type *)arena_allocate(arena, (uint64_t)(count), sizeof(Type)))
#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// A cleared LIST is empty. Pushing may move the items, and the pushed value must not itself push to the list.
#define LIST(Type)                                                                                                     \
  struct {                                                                                                             \
    Type *items;                                                                                                       \
    int count, capacity;                                                                                               \
  }
#define LIST_PUSH(arena, list, ...)                                                                                    \
  do {                                                                                                                 \
    (list)->items = list_reserve(arena, (list)->items, (list)->count, &(list)->capacity, sizeof *(list)->items);       \
    (list)->items[(list)->count] = (__VA_ARGS__);                                                                      \
    (list)->count++;                                                                                                   \
  } while (0)

void *list_reserve(Arena *arena, void *items, int count, int *capacity, size_t size);

static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

#endif
