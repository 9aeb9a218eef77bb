// Run and its options. Each concurrent run takes a runner: a context with the bindings and outputs of its last run,
// which are used again where they fit, because a run on the same values is only a replay.
#include "capi.h"
#include "platform.h"

typedef struct Slot {
  const OrtValue *given; // by the caller, for this run
  bool is_bound, is_wanted;
  tercel_value *wrapper; // bound in place of a tensor of numbers, so that it outlives the caller's OrtValue
  const OrtMemoryInfo *place;
  OrtValue *made; // the latest output that was allocated here
} Slot;

typedef struct Runner {
  PoolItem item;
  struct Runner *next_watched;
  const Instance *instance;
  tercel_context *context;
  Task *task;
  Slot slots[]; // the inputs, then the outputs
} Runner;

struct OrtRunOptions {
  atomic_bool lock;
  bool terminates;
  Runner *watched; // the runs in progress
  int verbosity, severity;
  char *tag;
  OrtKeyValuePairs config;
};

static void watch(OrtRunOptions *options, Runner *runner, bool starts) {
  if (!options) return;
  spin_lock(&options->lock);
  Runner **link = &options->watched;
  while (*link && *link != runner) link = &(*link)->next_watched;
  *link = starts ? runner : runner->next_watched;
  runner->next_watched = NULL;
  tercel_context_set_cancelled(runner->context, starts && options->terminates);
  spin_unlock(&options->lock);
}

static const char *port_name(const Instance *instance, bool is_input, size_t index) {
  return tercel_port_name((is_input ? tercel_session_declared_input : tercel_session_output)(instance->session, index));
}

size_t run_find_port(Task *task, const Instance *instance, bool is_input, const char *name, size_t guess) {
  size_t count = is_input ? instance->input_count : instance->output_count;
  for (size_t i = 0; name && i < count; i++)
    if (!strcmp(name, port_name(instance, is_input, (guess + i) % count))) return (guess + i) % count;
  task_fail(task, ORT_INVALID_ARGUMENT, "the model has no %s named %s", is_input ? "input" : "output",
            name ? name : "(null)");
  return 0;
}

static void update_binding(Runner *runner, Slot *slot, bool is_input, size_t index) {
  tercel_value *value = slot->given ? slot->given->value : NULL;
  if (!value && !slot->is_bound) return;
  bool is_numeric = value && value_is_numeric(slot->given);
  if (is_numeric &&
      value_has_form(slot->wrapper, tercel_value_type(value), (size_t)tercel_value_rank(value),
                     tercel_value_shape(value)) &&
      tercel_value_data(slot->wrapper) == tercel_value_data(value))
    return;
  tercel_value_release(slot->wrapper);
  slot->wrapper = NULL;
  if (is_numeric) {
    tercel_session *owner = memory_owner(runner->task, &slot->given->memory);
    (void)TERCEL_CALL(runner->task,
                      tercel_value_wrap(owner, tercel_value_type(value), tercel_value_rank(value),
                                        tercel_value_shape(value), tercel_value_data(value), &slot->wrapper));
    value = slot->wrapper;
  }
  slot->is_bound = value != NULL;
  (void)TERCEL_CALL(runner->task, (is_input ? tercel_context_set_input : tercel_context_set_output)(
                                      runner->context, port_name(runner->instance, is_input, index), value));
}

static tercel_value *allocate_output(void *user, size_t index, tercel_type type, int rank, const int64_t *shape) {
  Runner *runner = user;
  Slot *slot = &runner->slots[runner->instance->input_count + index];
  OrtAllocator *allocator = allocator_for(runner->task, runner->instance->is_on_cuda ? slot->place : NULL);
  OrtValue *last = slot->made;
  bool is_needed = slot->is_wanted && type != TERCEL_STRING;
  if (is_needed && last && last->references == 1 && last->allocator == allocator &&
      value_has_form(last->value, type, (size_t)rank, shape))
    return last->value;
  ort_ReleaseValue(last);
  slot->made = is_needed ? value_create_tensor(runner->task, allocator, type, (size_t)rank, shape) : NULL;
  return slot->made ? slot->made->value : NULL;
}

static void runner_release(Runner *runner) {
  tercel_context_release(runner->context);
  for (size_t i = 0; i < runner->instance->input_count + runner->instance->output_count; i++) {
    tercel_value_release(runner->slots[i].wrapper);
    ort_ReleaseValue(runner->slots[i].made);
  }
  free(runner);
}

void run_release_runners(Instance *instance) {
  for (Runner *runner; (runner = pool_take(&instance->runners));) runner_release(runner);
}

static Runner *take_runner(Task *task, Instance *instance) {
  Runner *runner = pool_take(&instance->runners);
  if (runner) return runner;
  runner = task_allocate(task, 1, sizeof *runner + (instance->input_count + instance->output_count) * sizeof(Slot));
  if (!runner) return NULL;
  runner->instance = instance;
  if (TERCEL_CALL(task, tercel_context_create(instance->session, instance->context_options, &runner->context)))
    tercel_context_set_allocator(runner->context, allocate_output, runner);
  return runner;
}

// `indices` gets the place of each requested output among the model's.
static void bind_all(Runner *runner, const RunPorts *ports, size_t *indices) {
  Task *task = runner->task;
  const Instance *instance = runner->instance;
  Slot *inputs = runner->slots, *outputs = inputs + instance->input_count;
  for (Slot *slot = inputs; slot < outputs + instance->output_count; slot++)
    slot->given = NULL, slot->is_wanted = false, slot->place = NULL;
  for (size_t i = 0, index = 0; !task->status && i < ports->input_count; i++, index++) {
    index = run_find_port(task, instance, true, ports->input_names[i], index);
    if (!ports->inputs[i])
      task_fail(task, ORT_INVALID_ARGUMENT, "the value of input %s is null", ports->input_names[i]);
    if (!task->status) inputs[index].given = ports->inputs[i];
  }
  for (size_t i = 0; !task->status && i < ports->output_count; i++) {
    indices[i] = run_find_port(task, instance, false, ports->output_names[i], i ? indices[i - 1] + 1 : 0);
    if (task->status) return;
    Slot *slot = &outputs[indices[i]];
    if (slot->is_wanted && (slot->given || ports->outputs[i]))
      task_fail(task, ORT_INVALID_ARGUMENT, "output %s is named twice", ports->output_names[i]);
    slot->given = ports->outputs[i], slot->is_wanted = true, slot->place = ports->places ? &ports->places[i] : NULL;
  }
  for (size_t i = 0; i < instance->input_count; i++) update_binding(runner, &inputs[i], true, i);
  for (size_t i = 0; i < instance->output_count; i++) update_binding(runner, &outputs[i], false, i);
}

static void deliver(Runner *runner, const RunPorts *ports, const size_t *indices) {
  const Slot *outputs = runner->slots + runner->instance->input_count;
  for (size_t i = 0; i < ports->output_count; i++) {
    const Slot *slot = &outputs[indices[i]];
    if (slot->given) continue;
    bool is_allocated = slot->made && tercel_context_output(runner->context, indices[i]) == slot->made->value;
    tercel_value *taken = is_allocated ? NULL : tercel_context_take_output(runner->context, indices[i]);
    if (!is_allocated && !taken) task_fail(runner->task, ORT_FAIL, "out of memory");
    ports->outputs[i] = is_allocated ? value_retain(slot->made) : value_adopt(runner->task, taken);
  }
  for (size_t i = 0; runner->task->status && i < ports->output_count; i++)
    if (!outputs[indices[i]].given) ort_ReleaseValue(ports->outputs[i]), ports->outputs[i] = NULL;
}

void run_session(Task *task, const OrtSession *session, const OrtRunOptions *options, const RunPorts *ports) {
  int64_t start = session->profile ? os_now_ns() : 0;
  if (!ports->output_count) task_fail(task, ORT_INVALID_ARGUMENT, "a run must ask for at least one output");
  size_t *indices = task_scratch(task, ports->output_count, sizeof *indices);
  Instance *instance = indices ? session_instance(task, session) : NULL;
  Runner *runner = instance ? take_runner(task, instance) : NULL;
  if (!runner) return;
  runner->task = task;
  bind_all(runner, ports, indices);
  if (!task->status) {
    watch((OrtRunOptions *)options, runner, true);
    task_take_error(task, tercel_context_run(runner->context));
    watch((OrtRunOptions *)options, runner, false);
  }
  if (!task->status) deliver(runner, ports, indices);
  if (task->status)
    runner_release(runner); // its wrappers may no longer be the bound values
  else
    pool_give(&instance->runners, &runner->item);
  profile_add(session->profile, "model_run", start);
}

API(Run, OrtSession *session, const OrtRunOptions *options, const char *const *input_names,
    const OrtValue *const *inputs, size_t input_count, const char *const *output_names, size_t output_count,
    OrtValue **outputs) {
  Task task = NEW_TASK;
  run_session(&task, session, options,
              &(RunPorts){input_count, output_count, input_names, output_names, inputs, outputs, NULL});
  return task_finish(&task);
}

API(CreateRunOptions, OrtRunOptions **out) {
  Task task = NEW_TASK;
  *out = task_allocate(&task, 1, sizeof **out);
  if (*out) (*out)->severity = -1;
  return task_finish(&task);
}

void ort_ReleaseRunOptions(OrtRunOptions *options) {
  if (options) pairs_clear(&options->config), free(options->tag);
  free(options);
}

static OrtStatus *set_terminate(OrtRunOptions *options, bool terminates) {
  spin_lock(&options->lock);
  options->terminates = terminates;
  for (Runner *runner = options->watched; runner; runner = runner->next_watched)
    tercel_context_set_cancelled(runner->context, terminates);
  spin_unlock(&options->lock);
  return NULL;
}

API(RunOptionsSetTerminate, OrtRunOptions *options) { return set_terminate(options, true); }
API(RunOptionsUnsetTerminate, OrtRunOptions *options) { return set_terminate(options, false); }
API(RunOptionsSetRunLogVerbosityLevel, OrtRunOptions *options, int level) { return options->verbosity = level, NULL; }
API(RunOptionsSetRunLogSeverityLevel, OrtRunOptions *options, int level) { return options->severity = level, NULL; }
API(RunOptionsGetRunLogVerbosityLevel, const OrtRunOptions *options, int *out) {
  return *out = options->verbosity, NULL;
}
API(RunOptionsGetRunLogSeverityLevel, const OrtRunOptions *options, int *out) { return *out = options->severity, NULL; }
API(RunOptionsGetRunTag, const OrtRunOptions *options, const char **out) {
  return *out = options->tag ? options->tag : "", NULL;
}
const char *ort_GetRunConfigEntry(const OrtRunOptions *options, const char *key) {
  return ort_GetKeyValue(&options->config, key);
}

API(RunOptionsSetRunTag, OrtRunOptions *options, const char *tag) {
  Task task = NEW_TASK;
  char *copy = tag ? text_copy(&task, tag) : NULL;
  free(options->tag);
  options->tag = copy;
  return task_finish(&task);
}

API(AddRunConfigEntry, OrtRunOptions *options, const char *key, const char *value) {
  Task task = NEW_TASK;
  pairs_set(&task, &options->config, key, value);
  return task_finish(&task);
}
