// The thread pool. A job waits only for the workers that joined it, so a sleeping or descheduled one costs nothing.
#include "base/pool.h"

#include <stdatomic.h>
#include <string.h>

#include "base/os/os.h"

enum { MAX_THREADS = 1024, SPIN_NS = 200000, SPINS_PER_YIELD = 64, CACHE_LINE = 64, COPY_TASK_BYTES = 1 << 18 };

// Each worker starts on a share of its own, so that like jobs find their data in the same core's cache.
typedef union TaskRange {
  struct {
    _Atomic int64_t next;
    int64_t end;
  };
  char line[CACHE_LINE];
} TaskRange;

typedef struct PoolWorker {
  Pool *pool;
  int number;
  OsThread *thread;
} PoolWorker;

struct Pool {
  int thread_count;
  PoolWorker *workers;
  TaskRange *shares;
  OsMutex *mutex;
  OsCondition *wake;
  void (*task)(void *context, int64_t index, int worker);
  void *context;
  atomic_uint epoch; // odd while a job may be joined
  atomic_int joined, sleeping;
  atomic_bool taken, closing;
};

static void relax(unsigned spins) {
  if (spins % SPINS_PER_YIELD == 0) os_yield();
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#endif
}

static void take_tasks(Pool *pool, int worker) {
  for (int i = 0; i < pool->thread_count; i++) {
    TaskRange *share = &pool->shares[(worker + i) % pool->thread_count];
    while (atomic_load_explicit(&share->next, memory_order_relaxed) < share->end) {
      int64_t index = atomic_fetch_add_explicit(&share->next, 1, memory_order_relaxed);
      if (index < share->end) pool->task(pool->context, index, worker);
    }
  }
}

static void await_change(Pool *pool, unsigned seen) {
  int64_t deadline = os_now_ns() + SPIN_NS;
  for (unsigned spins = 1; atomic_load(&pool->epoch) == seen; spins++) {
    relax(spins);
    if (spins % SPINS_PER_YIELD || os_now_ns() < deadline) continue;
    os_lock(pool->mutex);
    atomic_fetch_add(&pool->sleeping, 1);
    while (atomic_load(&pool->epoch) == seen) os_wait(pool->wake, pool->mutex);
    atomic_fetch_sub(&pool->sleeping, 1);
    os_unlock(pool->mutex);
  }
}

static void work(void *context) {
  PoolWorker *worker = context;
  Pool *pool = worker->pool;
  for (;;) {
    unsigned epoch = atomic_load(&pool->epoch);
    if (atomic_load(&pool->closing)) return;
    if (epoch % 2) {
      atomic_fetch_add(&pool->joined, 1);
      if (atomic_load(&pool->epoch) == epoch) take_tasks(pool, worker->number);
      atomic_fetch_sub(&pool->joined, 1);
    }
    await_change(pool, epoch);
  }
}

static void announce(Pool *pool) {
  atomic_fetch_add(&pool->epoch, 1);
  if (!atomic_load(&pool->sleeping)) return;
  os_lock(pool->mutex);
  os_wake_all(pool->wake);
  os_unlock(pool->mutex);
}

static void pool_close(void *resource) {
  Pool *pool = resource;
  atomic_store(&pool->closing, true);
  announce(pool);
  for (int i = 1; i < pool->thread_count; i++) os_thread_join(pool->workers[i].thread);
}

static void start_workers(Arena *arena, Pool *pool, int threads) {
  while (pool->thread_count < threads) {
    PoolWorker *worker = &pool->workers[pool->thread_count];
    *worker = (PoolWorker){.pool = pool, .number = pool->thread_count};
    worker->thread = os_worker_start(arena, work, worker);
    if (!worker->thread) return;
    pool->thread_count++;
  }
}

Pool *pool_create(Arena *arena, int threads) {
  if (threads <= 0) threads = os_processor_count();
  threads = MAX(1, MIN(threads, MAX_THREADS));
  Pool *pool = NEW(arena, Pool, 1);
  pool->thread_count = 1;
  pool->workers = NEW(arena, PoolWorker, threads);
  pool->shares = NEW(arena, TaskRange, threads);
  pool->mutex = os_mutex_create(arena);
  pool->wake = os_condition_create(arena);
  arena_defer(arena, pool_close, pool);
  start_workers(arena, pool, threads);
  return pool;
}

int pool_thread_count(const Pool *pool) { return pool->thread_count; }

void pool_run(Pool *pool, int64_t task_count, void (*task)(void *context, int64_t index, int worker), void *context) {
  if (task_count <= 1 || pool->thread_count == 1 || atomic_exchange(&pool->taken, true)) {
    for (int64_t i = 0; i < task_count; i++) task(context, i, 0);
    return;
  }
  pool->task = task;
  pool->context = context;
  int64_t each = ceil_div(task_count, pool->thread_count);
  for (int i = 0; i < pool->thread_count; i++) {
    atomic_store_explicit(&pool->shares[i].next, each * i, memory_order_relaxed);
    pool->shares[i].end = MIN(task_count, each * (i + 1));
  }
  announce(pool);
  take_tasks(pool, 0);
  atomic_fetch_add(&pool->epoch, 1);
  for (unsigned spins = 1; atomic_load(&pool->joined); spins++) relax(spins);
  atomic_store(&pool->taken, false);
}

typedef struct SharedCopy {
  char *to;
  const char *from;
  size_t bytes;
} SharedCopy;

static void copy_piece(void *context, int64_t index, int worker) {
  (void)worker;
  const SharedCopy *copy = context;
  size_t start = (size_t)index * COPY_TASK_BYTES;
  memcpy(copy->to + start, copy->from + start, MIN(COPY_TASK_BYTES, copy->bytes - start));
}

void pool_copy(Pool *pool, void *to, const void *from, size_t bytes) {
  pool_run(pool, ceil_div((int64_t)bytes, COPY_TASK_BYTES), copy_piece, &(SharedCopy){to, from, bytes});
}
