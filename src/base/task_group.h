// Threads for one job of long tasks that may fail. Unlike a pool's, they never spin, and end with the job.
#ifndef TERCEL_BASE_TASK_GROUP_H
#define TERCEL_BASE_TASK_GROUP_H

#include "base/arena.h"

typedef struct TaskGroup TaskGroup;
// `worker` is 0 on the caller's thread, and below `threads` on the others.
typedef void (*TaskFunction)(void *context, int64_t index, int worker);

// Starts `threads` - 1 threads, which take the tasks in order. Destroying the arena stops them after their present
// tasks.
TaskGroup *task_group_start(Arena *arena, int threads, int64_t task_count, TaskFunction task, void *context);
// Joins in, and waits for the others. Fails as the first task that failed.
void task_group_finish(TaskGroup *group);
// Both at once. `threads` 0 takes every processor.
void task_group_run(int threads, int64_t task_count, TaskFunction task, void *context);

#endif
