#include "base/task_group.h"

#include <stdatomic.h>

#include "base/os/os.h"

typedef struct Member {
  Crew *crew;
  int number;
  OsThread *thread;
} Member;

struct Crew {
  CrewTask task;
  void *context;
  int64_t task_count;
  atomic_size_t next;
  atomic_bool has_stopped;
  Error error; // the first
  int size;
  Member *members;
};

static void take_tasks(void *context) {
  const Member *member = context;
  Crew *crew = member->crew;
  while (!atomic_load(&crew->has_stopped)) {
    int64_t index = (int64_t)atomic_fetch_add(&crew->next, 1);
    if (index >= crew->task_count) return;
    crew->task(crew->context, index, member->number);
  }
}

static void work(void *context) {
  Member *member = context;
  Error error;
  if (!try_call(take_tasks, member, &error) && !atomic_exchange(&member->crew->has_stopped, true))
    member->crew->error = error;
}

static void join(Crew *crew) {
  for (; crew->size > 1; crew->size--)
    if (crew->members[crew->size - 1].thread) os_thread_join(crew->members[crew->size - 1].thread);
}

static void stop(void *context) {
  Crew *crew = context;
  atomic_store(&crew->has_stopped, true);
  join(crew);
}

Crew *crew_start(Arena *arena, int threads, int64_t task_count, CrewTask task, void *context) {
  Crew *crew = NEW(arena, Crew, 1);
  crew->task = task;
  crew->context = context;
  crew->task_count = task_count;
  crew->size = MAX(threads, 1);
  crew->members = NEW(arena, Member, crew->size);
  arena_defer(arena, stop, crew);
  for (int i = 0; i < crew->size; i++) {
    crew->members[i] = (Member){crew, i, NULL};
    if (i) crew->members[i].thread = os_thread_start(arena, work, &crew->members[i]);
  }
  return crew;
}

void crew_finish(Crew *crew) {
  work(crew->members);
  join(crew);
  if (atomic_load(&crew->has_stopped)) rethrow(&crew->error);
}

typedef struct Job {
  int threads;
  int64_t task_count;
  CrewTask task;
  void *context;
} Job;

static void run_job(Arena *scratch, void *context) {
  const Job *job = context;
  crew_finish(crew_start(scratch, job->threads, job->task_count, job->task, job->context));
}

void crew_run(int threads, int64_t task_count, CrewTask task, void *context) {
  if (task_count <= 1) threads = 1;
  if (!threads) threads = os_processor_count();
  with_scratch_arena(run_job, &(Job){(int)MIN(threads, task_count), task_count, task, context});
}
