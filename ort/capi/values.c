// OrtValue: tensors, sequences and maps. strings.c has the functions for tensors of strings.
#include <limits.h>

#include "capi.h"

OrtValue *value_adopt(Task *task, tercel_value *host) {
  OrtValue *value = task_allocate(task, 1, sizeof *value);
  OrtAllocator *allocator = allocator_for(task, NULL);
  if (value)
    *value = (OrtValue){1, host, *allocator->Info(allocator), NULL, NULL};
  else
    tercel_value_release(host);
  return value;
}

OrtValue *value_retain(const OrtValue *value) {
  ((OrtValue *)value)->references++;
  return (OrtValue *)value;
}

void ort_ReleaseValue(OrtValue *value) {
  if (!value || --value->references) return;
  tercel_value_release(value->value);
  if (value->allocator && value->data) value->allocator->Free(value->allocator, value->data);
  free(value);
}

static bool is_tensor(const OrtValue *value) { return tercel_value_kind(value->value) == TERCEL_TENSOR; }
bool value_is_numeric(const OrtValue *value) {
  return is_tensor(value) && tercel_value_type(value->value) != TERCEL_STRING;
}
static int clamp_rank(size_t rank) { return rank < INT_MAX ? (int)rank : INT_MAX; }

static OrtValue *wrap(Task *task, const OrtMemoryInfo *memory, void *data, tercel_type type, size_t rank,
                      const int64_t *shape) {
  tercel_session *owner = memory_owner(task, memory);
  tercel_value *wrapped = NULL;
  (void)TERCEL_CALL(task, tercel_value_wrap(owner, type, clamp_rank(rank), shape, data, &wrapped));
  OrtValue *value = value_adopt(task, wrapped);
  if (value) value->memory = *memory, value->data = data;
  return value;
}

// A wrapper touches no memory, so one around any address checks a type and a shape, and tells their size.
static size_t tensor_bytes(Task *task, tercel_type type, size_t rank, const int64_t *shape) {
  static max_align_t anywhere;
  tercel_value *probe = NULL;
  size_t bytes = TERCEL_CALL(task, tercel_value_wrap(NULL, type, clamp_rank(rank), shape, &anywhere, &probe))
                     ? tercel_value_bytes(probe)
                     : 0;
  tercel_value_release(probe);
  return bytes;
}

OrtValue *value_create_tensor(Task *task, OrtAllocator *allocator, tercel_type type, size_t rank,
                              const int64_t *shape) {
  if (type == TERCEL_STRING) {
    tercel_value *strings = NULL;
    (void)TERCEL_CALL(task, tercel_value_create(NULL, type, clamp_rank(rank), shape, &strings));
    return value_adopt(task, strings);
  }
  void *data = allocator_take(task, allocator, tensor_bytes(task, type, rank, shape));
  OrtValue *value = task->status ? NULL : wrap(task, allocator->Info(allocator), data, type, rank, shape);
  if (value)
    value->allocator = allocator;
  else if (data)
    allocator->Free(allocator, data);
  return value;
}

API(CreateTensorAsOrtValue, OrtAllocator *allocator, const int64_t *shape, size_t rank, ONNXTensorElementDataType type,
    OrtValue **out) {
  Task task = NEW_TASK;
  *out = value_create_tensor(&task, allocator, (tercel_type)type, rank, shape);
  return task_finish(&task);
}

API(CreateTensorWithDataAsOrtValue, const OrtMemoryInfo *memory, void *data, size_t size, const int64_t *shape,
    size_t rank, ONNXTensorElementDataType type, OrtValue **out) {
  Task task = NEW_TASK;
  size_t needed = tensor_bytes(&task, (tercel_type)type, rank, shape);
  if (size < needed)
    task_fail(&task, ORT_INVALID_ARGUMENT, "the tensor needs %zu bytes, but its buffer has %zu", needed, size);
  *out = wrap(&task, memory, data, (tercel_type)type, rank, shape);
  return task_finish(&task);
}

API(CreateTensorWithDataAndDeleterAsOrtValue, OrtAllocator *deleter, void *data, size_t size, const int64_t *shape,
    size_t rank, ONNXTensorElementDataType type, OrtValue **out) {
  OrtStatus *status = ort_CreateTensorWithDataAsOrtValue(deleter->Info(deleter), data, size, shape, rank, type, out);
  if (*out) (*out)->allocator = deleter;
  return status;
}

API(IsTensor, const OrtValue *value, int *out) { return *out = is_tensor(value), NULL; }
API(HasValue, const OrtValue *value, int *out) { return *out = tercel_value_kind(value->value) != TERCEL_ABSENT, NULL; }
API(GetTensorMemoryInfo, const OrtValue *value, const OrtMemoryInfo **out) { return *out = &value->memory, NULL; }
API(GetTensorMutableData, OrtValue *value, void **out) { return ort_GetTensorData(value, (const void **)out); }

API(IsSparseTensor, const OrtValue *value, int *out) {
  (void)value;
  return *out = 0, NULL;
}

static OrtStatus *require_numeric(const OrtValue *value) {
  return value_is_numeric(value) ? NULL : status_invalid("the value is not a tensor of numbers");
}

API(GetTensorData, const OrtValue *value, const void **out) {
  *out = tercel_value_data(value->value);
  return require_numeric(value);
}

API(GetTensorSizeInBytes, const OrtValue *value, size_t *out) {
  *out = tercel_value_bytes(value->value);
  return require_numeric(value);
}

API(TensorAt, OrtValue *value, const int64_t *location, size_t rank, void **out) {
  if (!value_is_numeric(value)) return require_numeric(value);
  if (rank != (size_t)tercel_value_rank(value->value)) return status_invalid("the location's rank is not the tensor's");
  const int64_t *shape = tercel_value_shape(value->value);
  size_t index = 0, count = 1, bytes = tercel_value_bytes(value->value);
  for (size_t axis = 0; axis < rank; axis++) {
    if (location[axis] < 0 || location[axis] >= shape[axis])
      return status_invalid("the location is outside the tensor");
    index = index * (size_t)shape[axis] + (size_t)location[axis];
    count *= (size_t)shape[axis];
  }
  if (bytes % count) return status_invalid("elements of less than a byte have no address");
  *out = (char *)tercel_value_data(value->value) + index * (bytes / count);
  return NULL;
}

API(CopyTensors, const OrtEnv *env, const OrtValue *const *from, OrtValue *const *to, OrtSyncStream *stream,
    size_t count) {
  (void)env, (void)stream;
  Task task = NEW_TASK;
  for (size_t i = 0; i < count; i++) (void)TERCEL_CALL(&task, tercel_value_copy(to[i]->value, from[i]->value));
  return task_finish(&task);
}

// A tensor or a map on the host, which shares nothing with `from`.
static tercel_value *copy_item(Task *task, const tercel_value *from) {
  tercel_value *copy = NULL;
  if (tercel_value_kind(from) == TERCEL_MAP)
    (void)TERCEL_CALL(task, tercel_value_create_map(tercel_value_item(from, 0), tercel_value_item(from, 1), &copy));
  else if (TERCEL_CALL(task, tercel_value_create(NULL, tercel_value_type(from), tercel_value_rank(from),
                                                 tercel_value_shape(from), &copy)))
    (void)TERCEL_CALL(task, tercel_value_copy(copy, from));
  return copy;
}

API(GetValueCount, const OrtValue *value, size_t *out) {
  tercel_kind kind = tercel_value_kind(value->value);
  if (kind != TERCEL_MAP && kind != TERCEL_SEQUENCE) return status_invalid("the value is not a sequence or a map");
  *out = kind == TERCEL_MAP ? 2 : (size_t)tercel_value_shape(value->value)[0];
  return NULL;
}

API(GetValue, const OrtValue *value, int index, OrtAllocator *allocator, OrtValue **out) {
  const tercel_value *item = tercel_value_item(value->value, (size_t)index);
  if (!item) return status_invalid("the value has no item of that index");
  Task task = NEW_TASK;
  if (tercel_value_kind(item) == TERCEL_MAP) {
    *out = value_adopt(&task, copy_item(&task, item));
    return task_finish(&task);
  }
  *out = value_create_tensor(&task, allocator, tercel_value_type(item), (size_t)tercel_value_rank(item),
                             tercel_value_shape(item));
  if (*out && !TERCEL_CALL(&task, tercel_value_copy((*out)->value, item))) ort_ReleaseValue(*out), *out = NULL;
  return task_finish(&task);
}

API(CreateValue, const OrtValue *const *parts, size_t count, ONNXType kind, OrtValue **out) {
  if (kind == ONNX_TYPE_MAP ? count != 2 : kind != ONNX_TYPE_SEQUENCE || !count)
    return status_invalid("a value is made of keys and values for a map, or of at least one item for a sequence");
  Task task = NEW_TASK;
  tercel_value *made = NULL, **items = kind == ONNX_TYPE_MAP ? NULL : task_scratch(&task, count, sizeof *items);
  for (size_t i = 0; items && i < count; i++) items[i] = copy_item(&task, parts[i]->value);
  (void)TERCEL_CALL(&task, items ? tercel_value_create_sequence(tercel_value_type(items[0]), count, items, &made)
                                 : tercel_value_create_map(parts[0]->value, parts[1]->value, &made));
  for (size_t i = 0; items && i < count; i++) tercel_value_release(items[i]);
  *out = value_adopt(&task, made);
  return task_finish(&task);
}
