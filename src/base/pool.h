// Threads that share out numbered tasks. They spin for a moment after a job and then sleep.
#ifndef TERCEL_BASE_POOL_H
#define TERCEL_BASE_POOL_H

#include "base/arena.h"

typedef struct Pool Pool;

// `threads` counts the caller; 0 takes every processor. The pool lives until the arena is destroyed.
Pool *pool_create(Arena *arena, int threads);
// Fewer than were asked for where the system has no more threads to give.
int pool_thread_count(const Pool *pool);

// Calls `task` for each index in [0, task_count) and returns when all are done. A task must not fail.
// `worker` is below pool_thread_count, and no two tasks of one call run at once with the same `worker`.
// Any thread may call this: while the pool serves one caller, the others work alone.
void pool_run(Pool *pool, int64_t task_count, void (*task)(void *context, int64_t index, int worker), void *context);
// memcpy, in pieces.
void pool_copy(Pool *pool, void *to, const void *from, size_t bytes);

#endif
