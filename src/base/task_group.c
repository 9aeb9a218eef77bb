// Runs a task group's threads, and carries the first failure back to the caller.
#include "base/task_group.h"

#include <stdatomic.h>

#include "base/os/os.h"

typedef struct TaskThread {
  TaskGroup *group;
  int number;
  OsThread *thread;
} TaskThread;

struct TaskGroup {
  TaskFunction task;
  void *context;
  int64_t task_count;
  atomic_size_t next;
  atomic_bool has_stopped;
  Error error; // the first
  int size;
  TaskThread *members;
};

static void take_tasks(void *context) {
  const TaskThread *member = context;
  TaskGroup *group = member->group;
  while (!atomic_load(&group->has_stopped)) {
    int64_t index = (int64_t)atomic_fetch_add(&group->next, 1);
    if (index >= group->task_count) return;
    group->task(group->context, index, member->number);
  }
}

static void work(void *context) {
  TaskThread *member = context;
  Error error;
  if (!try_call(take_tasks, member, &error) && !atomic_exchange(&member->group->has_stopped, true))
    member->group->error = error;
}

static void join(TaskGroup *group) {
  for (; group->size > 1; group->size--)
    if (group->members[group->size - 1].thread) os_thread_join(group->members[group->size - 1].thread);
}

static void stop(void *context) {
  TaskGroup *group = context;
  atomic_store(&group->has_stopped, true);
  join(group);
}

TaskGroup *task_group_start(Arena *arena, int threads, int64_t task_count, TaskFunction task, void *context) {
  TaskGroup *group = NEW(arena, TaskGroup, 1);
  group->task = task;
  group->context = context;
  group->task_count = task_count;
  group->size = MAX(threads, 1);
  group->members = NEW(arena, TaskThread, group->size);
  arena_defer(arena, stop, group);
  for (int i = 0; i < group->size; i++) {
    group->members[i] = (TaskThread){group, i, NULL};
    if (i) group->members[i].thread = os_thread_start(arena, work, &group->members[i]);
  }
  return group;
}

void task_group_finish(TaskGroup *group) {
  work(group->members);
  join(group);
  if (atomic_load(&group->has_stopped)) rethrow(&group->error);
}

typedef struct TaskGroupCall {
  int threads;
  int64_t task_count;
  TaskFunction task;
  void *context;
} TaskGroupCall;

static void run_job(Arena *scratch, void *context) {
  const TaskGroupCall *job = context;
  task_group_finish(task_group_start(scratch, job->threads, job->task_count, job->task, job->context));
}

void task_group_run(int threads, int64_t task_count, TaskFunction task, void *context) {
  if (task_count <= 1) threads = 1;
  if (!threads) threads = os_processor_count();
  with_scratch_arena(run_job, &(TaskGroupCall){(int)MIN(threads, task_count), task_count, task, context});
}
