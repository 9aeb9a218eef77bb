// OrtIoBinding: lists of names and values, which RunWithBinding hands to an ordinary run.
#include "capi.h"

// In the order of binding. Each array has room for every input or output of the model.
typedef struct Bound {
  size_t count;
  const char **names;
  OrtValue **values;
  OrtMemoryInfo *places; // with a name only where each run allocates the output
} Bound;

struct OrtIoBinding {
  OrtSession *session;
  Bound inputs, outputs;
};

static void clear(Bound *bound) {
  for (size_t i = 0; i < bound->count; i++) free((char *)bound->names[i]), ort_ReleaseValue(bound->values[i]);
  bound->count = 0;
}

void ort_ClearBoundInputs(OrtIoBinding *binding) { clear(&binding->inputs); }
void ort_ClearBoundOutputs(OrtIoBinding *binding) { clear(&binding->outputs); }

static void release(Bound *bound) {
  clear(bound);
  free(bound->names), free(bound->values), free(bound->places);
}

void ort_ReleaseIoBinding(OrtIoBinding *binding) {
  if (!binding) return;
  release(&binding->inputs), release(&binding->outputs);
  ort_ReleaseSession(binding->session);
  free(binding);
}

static void reserve(Task *task, Bound *bound, size_t room) {
  bound->names = task_allocate(task, room, sizeof *bound->names);
  bound->values = task_allocate(task, room, sizeof *bound->values);
  bound->places = task_allocate(task, room, sizeof *bound->places);
}

API(CreateIoBinding, OrtSession *session, OrtIoBinding **out) {
  Task task = NEW_TASK;
  const Instance *instance = session_instance(&task, session);
  OrtIoBinding *binding = *out = task_allocate(&task, 1, sizeof *binding);
  if (!instance || !binding) return task_finish(&task);
  binding->session = session, session->references++;
  reserve(&task, &binding->inputs, instance->input_count);
  reserve(&task, &binding->outputs, instance->output_count);
  if (task.status) ort_ReleaseIoBinding(binding), *out = NULL;
  return task_finish(&task);
}

static OrtStatus *bind_port(OrtIoBinding *binding, Bound *bound, const char *name, const OrtValue *value,
                            const OrtMemoryInfo *place) {
  Task task = NEW_TASK;
  const Instance *instance = session_instance(&task, binding->session);
  if (!value && !place) task_fail(&task, ORT_INVALID_ARGUMENT, "a null value cannot be bound");
  if (instance) run_find_port(&task, instance, bound == &binding->inputs, name, bound->count);
  if (task.status) return task_finish(&task);
  size_t index = 0;
  while (index < bound->count && strcmp(bound->names[index], name) != 0) index++;
  if (index == bound->count) {
    bound->names[index] = text_copy(&task, name);
    if (task.status) return task_finish(&task);
    bound->values[bound->count++] = NULL;
  }
  OrtValue *former = bound->values[index];
  bound->values[index] = value ? value_retain(value) : NULL;
  bound->places[index] = place ? *place : (OrtMemoryInfo){0};
  ort_ReleaseValue(former);
  return task_finish(&task);
}

API(BindInput, OrtIoBinding *binding, const char *name, const OrtValue *value) {
  return bind_port(binding, &binding->inputs, name, value, NULL);
}
API(BindOutput, OrtIoBinding *binding, const char *name, const OrtValue *value) {
  return bind_port(binding, &binding->outputs, name, value, NULL);
}
API(BindOutputToDevice, OrtIoBinding *binding, const char *name, const OrtMemoryInfo *place) {
  return bind_port(binding, &binding->outputs, name, NULL, place);
}

API(RunWithBinding, OrtSession *session, const OrtRunOptions *options, const OrtIoBinding *binding) {
  const Bound *inputs = &binding->inputs, *outputs = &binding->outputs;
  for (size_t i = 0; i < outputs->count; i++)
    if (outputs->places[i].name) ort_ReleaseValue(outputs->values[i]), outputs->values[i] = NULL;
  Task task = NEW_TASK;
  run_session(&task, session, options,
              &(RunPorts){inputs->count, outputs->count, inputs->names, outputs->names,
                          (const OrtValue *const *)inputs->values, outputs->values, outputs->places});
  return task_finish(&task);
}

API(GetBoundOutputNames, const OrtIoBinding *binding, OrtAllocator *allocator, char **buffer, size_t **lengths,
    size_t *count) {
  Task task = NEW_TASK;
  const Bound *outputs = &binding->outputs;
  size_t total = 0;
  for (size_t i = 0; i < outputs->count; i++) total += strlen(outputs->names[i]);
  char *text = *buffer = allocator_take(&task, allocator, total);
  *lengths = allocator_take(&task, allocator, outputs->count * sizeof **lengths);
  *count = text && *lengths ? outputs->count : 0;
  if (text && !*lengths) allocator->Free(allocator, text), *buffer = NULL;
  for (size_t i = 0; i < *count; i++) {
    (*lengths)[i] = strlen(outputs->names[i]);
    memcpy(text, outputs->names[i], (*lengths)[i]);
    text += (*lengths)[i];
  }
  return task_finish(&task);
}

API(GetBoundOutputValues, const OrtIoBinding *binding, OrtAllocator *allocator, OrtValue ***out, size_t *count) {
  Task task = NEW_TASK;
  const Bound *outputs = &binding->outputs;
  for (size_t i = 0; i < outputs->count; i++)
    if (!outputs->values[i])
      task_fail(&task, ORT_FAIL, "output %s has no value before a run has succeeded", outputs->names[i]);
  *out = allocator_take(&task, allocator, outputs->count * sizeof **out);
  *count = *out ? outputs->count : 0;
  for (size_t i = 0; i < *count; i++) (*out)[i] = value_retain(outputs->values[i]);
  return task_finish(&task);
}

API(SynchronizeBoundInputs, OrtIoBinding *binding) {
  Task task = NEW_TASK;
  const Instance *instance = session_instance(&task, binding->session);
  if (instance) (void)TERCEL_CALL(&task, tercel_session_synchronize(instance->session, NULL));
  return task_finish(&task);
}

API(SynchronizeBoundOutputs, OrtIoBinding *binding) { return ort_SynchronizeBoundInputs(binding); }
