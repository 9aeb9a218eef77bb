// Takes a model through compiling and running, with the guards that an application would set.
#include "exercise.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/checksum.h"
#include "tools/imagined.h"

enum { MAX_AXES = 32, OPEN_SIZE = 2, MOST_INPUT_BYTES = 1 << 20, RUN_NS = 200000000 };

bool accepted(tercel_error *error) {
  if (error && tercel_error_code(error) == TERCEL_ERROR_INTERNAL) {
    fprintf(stderr, "ERROR: %s\n", tercel_error_message(error));
    abort();
  }
  tercel_error_release(error);
  return !error;
}

void read_value(const tercel_value *value) {
  xxh64(0, (Bytes){tercel_value_bytes(value) ? tercel_value_data(value) : "", tercel_value_bytes(value)});
  const char *text;
  size_t size;
  for (size_t i = 0; (text = tercel_value_string(value, i, &size)); i++) xxh64(0, (Bytes){(const uint8_t *)text, size});
  for (size_t i = 0; tercel_value_item(value, i); i++) read_value(tercel_value_item(value, i));
}

// Integers count 1, 2, 0, ... so that they serve as sizes, axes and indices.
static void fill(tercel_value *value) {
  uint8_t *bytes = tercel_value_data(value);
  size_t size = tercel_value_bytes(value);
  tercel_type type = tercel_value_type(value);
  size_t step = type == TERCEL_INT64 ? 8 : type == TERCEL_INT32 ? 4 : 1;
  for (size_t i = 0; i < size; i++)
    bytes[i] = type == TERCEL_BOOL ? 1 : step == 1 ? 0x3f : i % step ? 0 : (uint8_t)((i / step + 1) % 3);
}

static bool bind_input(tercel_context *context, const tercel_port *port) {
  int64_t shape[MAX_AXES];
  int rank = MIN(MAX(tercel_port_rank(port), 0), MAX_AXES);
  for (int axis = 0; axis < rank; axis++)
    shape[axis] = tercel_port_size(port, axis) < 0 ? OPEN_SIZE : tercel_port_size(port, axis);
  tercel_value *tensor, *sequence = NULL;
  if (!accepted(tercel_value_create(NULL, tercel_port_type(port), rank, shape, &tensor))) return false;
  bool is_bound = tercel_value_bytes(tensor) <= MOST_INPUT_BYTES;
  if (is_bound) fill(tensor);
  if (tercel_port_kind(port) == TERCEL_SEQUENCE)
    accepted(tercel_value_create_sequence(tercel_port_type(port), 1, &tensor, &sequence));
  is_bound =
      is_bound && accepted(tercel_context_set_input(context, tercel_port_name(port), sequence ? sequence : tensor));
  tercel_value_release(sequence);
  tercel_value_release(tensor);
  return is_bound;
}

typedef struct Watch {
  tercel_context *context;
  OsMutex *lock;
  OsCondition *ended;
  bool has_ended;
} Watch;

static void cancel_when_late(void *argument) {
  Watch *watch = argument;
  os_lock(watch->lock);
  if (!watch->has_ended) os_wait_at_most(watch->ended, watch->lock, RUN_NS);
  tercel_context_set_cancelled(watch->context, !watch->has_ended);
  os_unlock(watch->lock);
}

static bool run_watched(tercel_context *context) {
  Arena *arena = arena_create();
  Watch watch = {context, os_mutex_create(arena), os_condition_create(arena), false};
  OsThread *thread = os_thread_start(arena, cancel_when_late, &watch);
  bool succeeded = accepted(tercel_context_run(context));
  os_lock(watch.lock);
  watch.has_ended = true;
  os_wake_all(watch.ended);
  os_unlock(watch.lock);
  if (thread) os_thread_join(thread);
  arena_destroy(arena);
  return succeeded;
}

static void run(tercel_session *session) {
  tercel_context *context;
  if (!accepted(tercel_context_create(session, NULL, &context))) return;
  bool is_ready = true;
  for (size_t i = 0; is_ready && tercel_session_input(session, i); i++)
    is_ready = bind_input(context, tercel_session_input(session, i));
  if (is_ready && run_watched(context))
    for (size_t i = 0; tercel_context_output(context, i); i++) read_value(tercel_context_output(context, i));
  char *report = NULL;
  accepted(tercel_report_context(context, "model", &report));
  tercel_report_release(report);
  tercel_context_release(context);
}

static void print_kernels(Plan *plan, const KernelSet *set) {
  for (int i = 0; i < set->kernels.count; i++) imagined_code(plan, set->kernels.items[i]);
}

// Without a target, for the CPU.
static tercel_session *open_for(const char *target, const char *precision, const uint8_t *data, size_t size) {
  const char *settings[][2] = {{"provider", "cpu"},    {"threads", "1"},        {"cache", "off"},
                               {"specialize", "off"},  {"device_parts", "off"}, {"memory_budget", "4M"},
                               {"memory_limit", "4M"}, {"target", target},      {"precision", precision}};
  tercel_options *options;
  if (!accepted(tercel_options_create(&options))) return NULL;
  for (int i = 0; i < COUNT_OF(settings); i++)
    if (settings[i][1] && !accepted(tercel_options_set(options, settings[i][0], settings[i][1]))) abort();
  if (target) imagine_device(options, print_kernels);
  tercel_session *session;
  accepted(tercel_session_open_memory(data, size, options, &session));
  tercel_options_release(options);
  return session;
}

void exercise_model(const uint8_t *data, size_t size) {
  static const char *const TARGETS[] = {"sm_75", "sm_86", "sm_90", "plain_8", "khr_32", "nv2_32", "webgpu"};
  tercel_session *session = open_for(NULL, NULL, data, size);
  if (!session) return;
  run(session);
  tercel_session_release(session);
  tercel_session_release(open_for(TARGETS[size % COUNT_OF(TARGETS)], size % 2 ? "fp16" : NULL, data, size));
}
