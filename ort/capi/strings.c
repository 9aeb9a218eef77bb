// Tensors of strings. As in ONNX Runtime, what is read from them has no final NUL.
#include "capi.h"

static size_t count_strings(Task *task, const OrtValue *value) {
  if (tercel_value_kind(value->value) != TERCEL_TENSOR || value_is_numeric(value))
    task_fail(task, ORT_INVALID_ARGUMENT, "the value is not a tensor of strings");
  size_t count = !task->status;
  for (int axis = 0; count && axis < tercel_value_rank(value->value); axis++)
    count *= (size_t)tercel_value_shape(value->value)[axis];
  return count;
}

static const char *string_at(Task *task, const OrtValue *value, size_t index, size_t *size) {
  *size = 0;
  if (index >= count_strings(task, value)) task_fail(task, ORT_INVALID_ARGUMENT, "the tensor has no string %zu", index);
  return task->status ? NULL : tercel_value_string(value->value, index, size);
}

// Returns the string's size.
static size_t read_string(Task *task, const OrtValue *value, size_t index, char *buffer, size_t room) {
  size_t size;
  const char *text = string_at(task, value, index, &size);
  if (size > room) task_fail(task, ORT_FAIL, "the buffer is too small for string %zu", index);
  if (task->status) return 0;
  if (size) memcpy(buffer, text, size);
  return size;
}

API(FillStringTensor, OrtValue *value, const char *const *texts, size_t count) {
  Task task = NEW_TASK;
  size_t own = count_strings(&task, value);
  if (count != own) task_fail(&task, ORT_INVALID_ARGUMENT, "%zu strings were given for a tensor of %zu", count, own);
  for (size_t i = 0; i < count; i++)
    (void)TERCEL_CALL(&task, tercel_value_set_string(value->value, i, texts[i], strlen(texts[i])));
  return task_finish(&task);
}

API(FillStringTensorElement, OrtValue *value, const char *text, size_t index) {
  Task task = NEW_TASK;
  (void)TERCEL_CALL(&task, tercel_value_set_string(value->value, index, text, strlen(text)));
  return task_finish(&task);
}

API(GetResizedStringTensorElementBuffer, OrtValue *value, size_t index, size_t size, char **out) {
  Task task = NEW_TASK;
  const char *zeros = task_scratch(&task, size, 1);
  (void)TERCEL_CALL(&task, tercel_value_set_string(value->value, index, zeros, size));
  *out = (char *)string_at(&task, value, index, &size);
  return task_finish(&task);
}

API(GetStringTensorElementLength, const OrtValue *value, size_t index, size_t *out) {
  Task task = NEW_TASK;
  string_at(&task, value, index, out);
  return task_finish(&task);
}

API(GetStringTensorElement, const OrtValue *value, size_t room, size_t index, void *buffer) {
  Task task = NEW_TASK;
  read_string(&task, value, index, buffer, room);
  return task_finish(&task);
}

API(GetStringTensorDataLength, const OrtValue *value, size_t *out) {
  Task task = NEW_TASK;
  *out = 0;
  for (size_t i = 0, count = count_strings(&task, value), size; i < count; i++, *out += size)
    string_at(&task, value, i, &size);
  return task_finish(&task);
}

API(GetStringTensorContent, const OrtValue *value, void *buffer, size_t room, size_t *offsets, size_t count) {
  Task task = NEW_TASK;
  if (count != count_strings(&task, value)) task_fail(&task, ORT_FAIL, "there must be one offset for each string");
  for (size_t i = 0, used = 0; !task.status && i < count; i++) {
    offsets[i] = used;
    used += read_string(&task, value, i, (char *)buffer + used, room - used);
  }
  return task_finish(&task);
}
