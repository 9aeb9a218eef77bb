// The thread behind the option keep_warm.
#include "runtime/keep_warm.h"

enum { COPIED_BYTES = 1 << 20 };

typedef struct KeepWarm {
  Session *session;
  int64_t period_ns;
  Queue *queue;
  void *block;
  OsMutex *lock;
  OsCondition *wake;
  bool is_closing;
  OsThread *thread;
} KeepWarm;

static void touch_device(void *context) {
  const KeepWarm *state = context;
  if (atomic_exchange_explicit(&state->session->has_run, false, memory_order_relaxed)) return;
  const DeviceOps *ops = state->session->device->ops;
  ops->copy(state->queue, (Memory){state->block, COPIED_BYTES}, (Memory){state->block, 0}, COPIED_BYTES);
  ops->wait(state->queue);
}

// The thread ends silently if the device fails, since the next run will report that.
static void keep_warm(void *context) {
  KeepWarm *state = context;
  Error ignored;
  os_lock(state->lock);
  while (!state->is_closing && try_call(touch_device, state, &ignored))
    os_wait_at_most(state->wake, state->lock, state->period_ns);
  os_unlock(state->lock);
}

static void stop(void *context) {
  KeepWarm *state = context;
  Device *device = state->session->device;
  os_lock(state->lock);
  state->is_closing = true;
  os_wake_all(state->wake);
  os_unlock(state->lock);
  if (state->thread) os_thread_join(state->thread);
  if (state->queue) device->ops->queue_destroy(state->queue);
  if (state->block) device->ops->release(device, state->block);
}

void keep_warm_start(Session *session, int64_t period_ns) {
  if (!period_ns || session_is_on_host(session)) return;
  Device *device = session->device;
  if (device->is_adopted)
    fail(ERROR_ARGUMENT, "option keep_warm does not go with option %s: its thread would use the application's queue",
         device->provider);
  KeepWarm *state = NEW(session->arena, KeepWarm, 1);
  *state = (KeepWarm){.session = session, .period_ns = period_ns, .lock = os_mutex_create(session->arena)};
  state->wake = os_condition_create(session->arena);
  arena_defer(session->arena, stop, state);
  state->queue = device->ops->queue_create(device, NULL);
  state->block = device->ops->allocate(device, (size_t)2 * COPIED_BYTES);
  state->thread = os_thread_start(session->arena, keep_warm, state);
  if (!state->thread) fail(ERROR_MEMORY, "option keep_warm: cannot start a thread");
}
