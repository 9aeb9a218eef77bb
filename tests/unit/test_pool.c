// The thread pool runs each task once, also with several callers and after its workers have gone to sleep.
#include <stdatomic.h>

#include "base/os/os.h"
#include "base/pool.h"
#include "unit.h"

enum { THREADS = 4, TASKS = 101, ROUNDS = 300 };

typedef struct Caller {
  Pool *pool;
  int runs[TASKS];
  atomic_bool busy[THREADS], shared_a_worker;
} Caller;

static void count_run(void *context, int64_t index, int worker) {
  Caller *caller = context;
  if (atomic_exchange(&caller->busy[worker], true)) atomic_store(&caller->shared_a_worker, true);
  caller->runs[index]++;
  atomic_store(&caller->busy[worker], false);
}

static void run_rounds(void *context) {
  Caller *caller = context;
  for (int round = 0; round < ROUNDS; round++) pool_run(caller->pool, TASKS, count_run, caller);
}

static void each_task_runs_once(Arena *arena) {
  for (int threads = 1; threads <= THREADS; threads++) {
    Caller *callers = NEW(arena, Caller, 2);
    callers[0].pool = callers[1].pool = pool_create(arena, threads);
    OsThread *other = os_thread_start(arena, run_rounds, &callers[1]);
    EXPECT(other);
    run_rounds(&callers[0]);
    os_thread_join(other);
    for (int i = 0; i < 2 * TASKS; i++) EXPECT(callers[i % 2].runs[i / 2] == ROUNDS);
    EXPECT(!callers[0].shared_a_worker && !callers[1].shared_a_worker);
  }
}

typedef struct Meeting {
  atomic_int arrived, met;
} Meeting;

static void wait_for_the_other(void *context, int64_t index, int worker) {
  (void)index, (void)worker;
  Meeting *meeting = context;
  atomic_fetch_add(&meeting->arrived, 1);
  for (int64_t deadline = os_now_ns() + 10000000000; meeting->arrived < 2 && os_now_ns() < deadline;) os_yield();
  atomic_fetch_add(&meeting->met, meeting->arrived == 2);
}

static void sleeping_workers_wake(Arena *arena) {
  Pool *pool = pool_create(arena, 2);
  for (int64_t until = os_now_ns() + 20000000; os_now_ns() < until;) os_yield();
  Meeting meeting = {0};
  pool_run(pool, 2, wait_for_the_other, &meeting);
  EXPECT(meeting.met == 2);
}

UNIT_MAIN(TEST(each_task_runs_once), TEST(sleeping_workers_wake))
