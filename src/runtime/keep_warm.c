// The thread behind the option keep_warm.
#include "runtime/keep_warm.h"

enum { COPIED_BYTES = 1 << 20 };

typedef struct Warmer {
  Session *session;
  int64_t period_ns;
  Queue *queue;
  void *block;
  OsMutex *lock;
  OsCondition *wake;
  bool is_closing;
  OsThread *thread;
} Warmer;

static void stir(void *context) {
  const Warmer *warmer = context;
  if (atomic_exchange_explicit(&warmer->session->has_run, false, memory_order_relaxed)) return;
  const DeviceOps *ops = warmer->session->device->ops;
  ops->copy(warmer->queue, (Memory){warmer->block, COPIED_BYTES}, (Memory){warmer->block, 0}, COPIED_BYTES);
  ops->wait(warmer->queue);
}

// A device that fails will tell the next run.
static void keep_warm(void *context) {
  Warmer *warmer = context;
  Error ignored;
  os_lock(warmer->lock);
  while (!warmer->is_closing && try_call(stir, warmer, &ignored))
    os_wait_at_most(warmer->wake, warmer->lock, warmer->period_ns);
  os_unlock(warmer->lock);
}

static void stop(void *context) {
  Warmer *warmer = context;
  Device *device = warmer->session->device;
  os_lock(warmer->lock);
  warmer->is_closing = true;
  os_wake_all(warmer->wake);
  os_unlock(warmer->lock);
  if (warmer->thread) os_thread_join(warmer->thread);
  if (warmer->queue) device->ops->queue_destroy(warmer->queue);
  if (warmer->block) device->ops->release(device, warmer->block);
}

void warmer_start(Session *session, int64_t period_ns) {
  if (!period_ns || session_is_on_host(session)) return;
  Device *device = session->device;
  if (device->is_adopted)
    fail(ERROR_ARGUMENT, "option keep_warm does not go with option %s: its thread would use the application's queue",
         device->provider);
  Warmer *warmer = NEW(session->arena, Warmer, 1);
  *warmer = (Warmer){.session = session, .period_ns = period_ns, .lock = os_mutex_create(session->arena)};
  warmer->wake = os_condition_create(session->arena);
  arena_defer(session->arena, stop, warmer);
  warmer->queue = device->ops->queue_create(device, NULL);
  warmer->block = device->ops->allocate(device, (size_t)2 * COPIED_BYTES);
  warmer->thread = os_thread_start(session->arena, keep_warm, warmer);
  if (!warmer->thread) fail(ERROR_MEMORY, "option keep_warm: cannot start a thread");
}
