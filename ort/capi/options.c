// OrtSessionOptions, but for its list of providers.
#include <inttypes.h>
#include <stdio.h>

#include "capi.h"
#include "paths.h"

API(CreateSessionOptions, OrtSessionOptions **out) {
  Task task = NEW_TASK;
  *out = task_allocate(&task, 1, sizeof **out);
  if (*out) (*out)->log.level = -1;
  return task_finish(&task);
}

void ort_ReleaseSessionOptions(OrtSessionOptions *options) {
  if (!options) return;
  pairs_clear(&options->config), pairs_clear(&options->sizes);
  for (size_t i = 0; i < options->provider_count; i++) pairs_clear(&options->providers[i].options);
  for (Attachment *attachment = options->attachments, *next; attachment; attachment = next) {
    next = attachment->next;
    ort_ReleaseValue(attachment->weight);
    free(attachment);
  }
  free(options->profile_prefix);
  free(options);
}

static void attach(Task *task, OrtSessionOptions *options, const char *name, const OrtValue *weight, const void *bytes,
                   size_t size) {
  Attachment *added = task_allocate(task, 1, sizeof *added + strlen(name) + 1);
  if (!added) return;
  *added = (Attachment){options->attachments, weight ? value_retain(weight) : NULL, bytes, size};
  memcpy(added->name, name, strlen(name) + 1);
  options->attachments = added;
}

API(CloneSessionOptions, const OrtSessionOptions *from, OrtSessionOptions **out) {
  Task task = NEW_TASK;
  OrtSessionOptions *copy = *out = task_allocate(&task, 1, sizeof *copy);
  if (!copy) return task_finish(&task);
  *copy = (OrtSessionOptions){.provider_count = from->provider_count,
                              .log = from->log,
                              .threads = from->threads,
                              .uses_global_threads = from->uses_global_threads,
                              .is_deterministic = from->is_deterministic};
  pairs_add_all(&task, &copy->config, &from->config);
  pairs_add_all(&task, &copy->sizes, &from->sizes);
  for (size_t i = 0; i < from->provider_count; i++) {
    memcpy(copy->providers[i].name, from->providers[i].name, sizeof from->providers[i].name);
    pairs_add_all(&task, &copy->providers[i].options, &from->providers[i].options);
  }
  for (const Attachment *item = from->attachments; item; item = item->next)
    attach(&task, copy, item->name, item->weight, item->bytes, item->size);
  if (from->profile_prefix) copy->profile_prefix = text_copy(&task, from->profile_prefix);
  if (task.status) ort_ReleaseSessionOptions(copy), *out = NULL;
  return task_finish(&task);
}

API(AddExternalInitializers, OrtSessionOptions *options, const char *const *names, const OrtValue *const *values,
    size_t count) {
  Task task = NEW_TASK;
  for (size_t i = 0; i < count; i++) attach(&task, options, names[i], values[i], NULL, 0);
  return task_finish(&task);
}

API(AddInitializer, OrtSessionOptions *options, const char *name, const OrtValue *value) {
  return ort_AddExternalInitializers(options, &name, &value, 1);
}

API(AddExternalInitializersFromFilesInMemory, OrtSessionOptions *options, const ORTCHAR_T *const *locations,
    char *const *buffers, const size_t *sizes, size_t count) {
  Task task = NEW_TASK;
  for (size_t i = 0; i < count; i++)
    attach(&task, options, path_from_native(&task, locations[i]), NULL, buffers[i], sizes[i]);
  return task_finish(&task);
}

API(AddFreeDimensionOverrideByName, OrtSessionOptions *options, const char *name, int64_t size) {
  Task task = NEW_TASK;
  pairs_set(&task, &options->sizes, name, task_text(&task, "%" PRId64, size));
  return task_finish(&task);
}

API(AddSessionConfigEntry, OrtSessionOptions *options, const char *key, const char *value) {
  Task task = NEW_TASK;
  pairs_set(&task, &options->config, key, value);
  return task_finish(&task);
}

API(HasSessionConfigEntry, const OrtSessionOptions *options, const char *key, int *out) {
  return *out = ort_GetKeyValue(&options->config, key) != NULL, NULL;
}

API(GetSessionConfigEntry, const OrtSessionOptions *options, const char *key, char *buffer, size_t *size) {
  const char *value = ort_GetKeyValue(&options->config, key);
  if (!value) return status_invalid("the session options have no entry with that key");
  size_t room = *size;
  *size = strlen(value) + 1;
  if (buffer && room < *size) return status_invalid("the buffer is too small for the entry");
  if (buffer) memcpy(buffer, value, *size);
  return NULL;
}

API(GetSessionOptionsConfigEntries, const OrtSessionOptions *options, OrtKeyValuePairs **out) {
  Task task = NEW_TASK;
  *out = task_allocate(&task, 1, sizeof **out);
  if (*out) pairs_add_all(&task, *out, &options->config);
  if (task.status) ort_ReleaseKeyValuePairs(*out), *out = NULL;
  return task_finish(&task);
}

API(EnableProfiling, OrtSessionOptions *options, const ORTCHAR_T *prefix) {
  Task task = NEW_TASK;
  free(options->profile_prefix);
  options->profile_prefix = text_copy(&task, path_from_native(&task, prefix));
  return task_finish(&task);
}

API(DisableProfiling, OrtSessionOptions *options) {
  free(options->profile_prefix);
  return options->profile_prefix = NULL, NULL;
}

API(SetSessionLogId, OrtSessionOptions *options, const char *id) {
  snprintf(options->log.id, sizeof options->log.id, "%s", id);
  return NULL;
}

API(SetUserLoggingFunction, OrtSessionOptions *options, OrtLoggingFunction function, void *user) {
  options->log.function = function, options->log.user = user;
  return NULL;
}

API(SetSessionLogSeverityLevel, OrtSessionOptions *options, int level) { return options->log.level = level, NULL; }
API(SetIntraOpNumThreads, OrtSessionOptions *options, int threads) { return options->threads = threads, NULL; }
API(DisablePerSessionThreads, OrtSessionOptions *options) { return options->uses_global_threads = true, NULL; }
API(SetDeterministicCompute, OrtSessionOptions *options, bool value) { return options->is_deterministic = value, NULL; }

NO_EFFECT(SetSessionExecutionMode);
NO_EFFECT(EnableMemPattern);
NO_EFFECT(DisableMemPattern);
NO_EFFECT(EnableCpuMemArena);
NO_EFFECT(DisableCpuMemArena);
NO_EFFECT(SetSessionLogVerbosityLevel);
NO_EFFECT(SetSessionGraphOptimizationLevel);
NO_EFFECT(SetInterOpNumThreads);
NO_EFFECT(AddFreeDimensionOverride);
