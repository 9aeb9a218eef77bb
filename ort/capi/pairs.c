// OrtKeyValuePairs, which also holds the entries of session, run and provider options.
#include "capi.h"

char *text_copy(Task *task, const char *text) {
  char *copy = task_allocate(task, strlen(text) + 1, 1);
  return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

static size_t find(const OrtKeyValuePairs *pairs, const char *key) {
  size_t index = 0;
  while (index < pairs->count && strcmp(pairs->keys[index], key) != 0) index++;
  return index;
}

static bool grow(char ***list, size_t count) {
  char **grown = realloc(*list, count * sizeof *grown);
  if (grown) *list = grown;
  return grown != NULL;
}

void pairs_set(Task *task, OrtKeyValuePairs *pairs, const char *key, const char *value) {
  if (!key || !value) {
    task_fail(task, ORT_INVALID_ARGUMENT, "an option's key or value is null");
    return;
  }
  if (!grow(&pairs->keys, pairs->count + 1) || !grow(&pairs->values, pairs->count + 1))
    task_fail(task, ORT_FAIL, "out of memory");
  char *own_key = text_copy(task, key), *own_value = text_copy(task, value);
  if (!own_key || !own_value) {
    free(own_key), free(own_value);
    return;
  }
  ort_RemoveKeyValuePair(pairs, own_key);
  pairs->keys[pairs->count] = own_key;
  pairs->values[pairs->count++] = own_value;
}

void pairs_add_all(Task *task, OrtKeyValuePairs *pairs, const OrtKeyValuePairs *from) {
  for (size_t i = 0; i < from->count; i++) pairs_set(task, pairs, from->keys[i], from->values[i]);
}

const char *pairs_text(const OrtKeyValuePairs *pairs, const char *key) {
  const char *value = ort_GetKeyValue(pairs, key);
  return value ? value : "";
}

void pairs_clear(OrtKeyValuePairs *pairs) {
  for (size_t i = 0; i < pairs->count; i++) free(pairs->keys[i]), free(pairs->values[i]);
  free(pairs->keys), free(pairs->values);
  *pairs = (OrtKeyValuePairs){0};
}

void ort_CreateKeyValuePairs(OrtKeyValuePairs **out) { *out = calloc(1, sizeof **out); }

void ort_AddKeyValuePair(OrtKeyValuePairs *pairs, const char *key, const char *value) {
  Task task = NEW_TASK;
  pairs_set(&task, pairs, key, value);
  task_clear_failure(&task);
}

const char *ort_GetKeyValue(const OrtKeyValuePairs *pairs, const char *key) {
  size_t index = find(pairs, key);
  return index < pairs->count ? pairs->values[index] : NULL;
}

void ort_GetKeyValuePairs(const OrtKeyValuePairs *pairs, const char *const **keys, const char *const **values,
                          size_t *count) {
  *keys = (const char *const *)pairs->keys;
  *values = (const char *const *)pairs->values;
  *count = pairs->count;
}

void ort_RemoveKeyValuePair(OrtKeyValuePairs *pairs, const char *key) {
  size_t index = find(pairs, key);
  if (index == pairs->count) return;
  free(pairs->keys[index]), free(pairs->values[index]);
  size_t rest = (--pairs->count - index) * sizeof *pairs->keys;
  memmove(pairs->keys + index, pairs->keys + index + 1, rest);
  memmove(pairs->values + index, pairs->values + index + 1, rest);
}

void ort_ReleaseKeyValuePairs(OrtKeyValuePairs *pairs) {
  if (pairs) pairs_clear(pairs);
  free(pairs);
}
