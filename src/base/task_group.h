// Threads for one job of long tasks that may fail. Unlike a pool's, they never spin, and end with the job.
#ifndef TERCEL_BASE_TASK_GROUP_H
#define TERCEL_BASE_TASK_GROUP_H

#include "base/arena.h"

typedef struct Crew Crew;
// `worker` is 0 on the caller's thread, and below `threads` on the others.
typedef void (*CrewTask)(void *context, int64_t index, int worker);

// Starts `threads` - 1 threads, which take the tasks in order. Destroying the arena stops them after their present
// tasks.
Crew *crew_start(Arena *arena, int threads, int64_t task_count, CrewTask task, void *context);
// Joins in, and waits for the others. Fails as the first task that failed.
void crew_finish(Crew *crew);
// Both at once. `threads` 0 takes every processor.
void crew_run(int threads, int64_t task_count, CrewTask task, void *context);

#endif
