// Type infos. Tercel's types nest in one order, optional, sequence, map, tensor, so an info is a set of those layers
// around a tensor, and the info of a layer is the same object under another type.
#include "capi.h"

enum { LAYER_OPTIONAL = 1, LAYER_SEQUENCE = 2, LAYER_MAP = 4 };

struct OrtTensorTypeAndShapeInfo {
  tercel_type type;
  bool has_shape;
  size_t rank;
  int64_t *sizes;
  char **symbols; // NULL where a size has no name
};

struct OrtTypeInfo {
  OrtTensorTypeAndShapeInfo tensor; // first, so that one function releases both
  int layers;
  tercel_type key_type;
};

static void clear_shape(OrtTensorTypeAndShapeInfo *tensor) {
  for (size_t axis = 0; axis < tensor->rank; axis++) free(tensor->symbols[axis]);
  free(tensor->sizes), free(tensor->symbols);
  *tensor = (OrtTensorTypeAndShapeInfo){.type = tensor->type};
}

// `sizes` may be NULL.
static void set_shape(Task *task, OrtTensorTypeAndShapeInfo *tensor, size_t rank, const int64_t *sizes) {
  clear_shape(tensor);
  tensor->sizes = task_allocate(task, rank, sizeof *tensor->sizes);
  tensor->symbols = task_allocate(task, rank, sizeof *tensor->symbols);
  if (task->status) return;
  tensor->has_shape = true, tensor->rank = rank;
  if (sizes) memcpy(tensor->sizes, sizes, rank * sizeof *sizes);
}

void ort_ReleaseTensorTypeAndShapeInfo(OrtTensorTypeAndShapeInfo *tensor) {
  if (tensor) clear_shape(tensor);
  free(tensor);
}

void ort_ReleaseTypeInfo(OrtTypeInfo *info) { ort_ReleaseTensorTypeAndShapeInfo((OrtTensorTypeAndShapeInfo *)info); }
void ort_ReleaseMapTypeInfo(OrtMapTypeInfo *info) { ort_ReleaseTypeInfo((OrtTypeInfo *)info); }
void ort_ReleaseSequenceTypeInfo(OrtSequenceTypeInfo *info) { ort_ReleaseTypeInfo((OrtTypeInfo *)info); }

static OrtTypeInfo *create(Task *task, int layers, tercel_type key_type, tercel_type type) {
  OrtTypeInfo *info = task_allocate(task, 1, sizeof *info);
  if (info) *info = (OrtTypeInfo){{.type = type}, layers, key_type};
  return info;
}

static OrtTypeInfo *unless_failed(const Task *task, OrtTypeInfo *info) {
  if (!task->status) return info;
  ort_ReleaseTypeInfo(info);
  return NULL;
}

OrtTypeInfo *type_of_port(Task *task, const tercel_port *port, const OrtKeyValuePairs *sizes) {
  int layers = (tercel_port_is_optional(port) ? LAYER_OPTIONAL : 0) | (tercel_port_key_type(port) ? LAYER_MAP : 0) |
               (tercel_port_kind(port) == TERCEL_SEQUENCE ? LAYER_SEQUENCE : 0);
  OrtTypeInfo *info = create(task, layers, tercel_port_key_type(port), tercel_port_type(port));
  if (info && tercel_port_rank(port) >= 0) set_shape(task, &info->tensor, (size_t)tercel_port_rank(port), NULL);
  for (int axis = 0; info && (size_t)axis < info->tensor.rank; axis++) {
    const char *symbol = tercel_port_symbol(port, axis), *size = symbol ? ort_GetKeyValue(sizes, symbol) : NULL;
    info->tensor.sizes[axis] = size ? strtoll(size, NULL, 10) : tercel_port_size(port, axis);
    if (symbol && !size) info->tensor.symbols[axis] = text_copy(task, symbol);
  }
  return unless_failed(task, info);
}

API(GetTypeInfo, const OrtValue *outer, OrtTypeInfo **out) {
  Task task = NEW_TASK;
  const tercel_value *value = outer->value;
  tercel_kind kind = tercel_value_kind(value);
  const tercel_value *item = kind == TERCEL_SEQUENCE ? tercel_value_item(value, 0) : value;
  const tercel_value *keys = item && tercel_value_kind(item) == TERCEL_MAP ? tercel_value_item(item, 0) : NULL;
  int layers = (kind == TERCEL_SEQUENCE ? LAYER_SEQUENCE : 0) | (keys ? LAYER_MAP : 0);
  OrtTypeInfo *info = kind == TERCEL_ABSENT
                          ? NULL
                          : create(&task, layers, keys ? tercel_value_type(keys) : 0, tercel_value_type(value));
  if (info && !layers) set_shape(&task, &info->tensor, (size_t)tercel_value_rank(value), tercel_value_shape(value));
  *out = unless_failed(&task, info);
  return task_finish(&task);
}

API(GetValueType, const OrtValue *value, ONNXType *out) {
  tercel_kind kind = tercel_value_kind(value->value);
  *out = kind == TERCEL_SEQUENCE ? ONNX_TYPE_SEQUENCE : kind == TERCEL_MAP ? ONNX_TYPE_MAP : ONNX_TYPE_TENSOR;
  return NULL;
}

API(GetTensorElementTypeAndShapeDataReference, const OrtValue *value, ONNXTensorElementDataType *type,
    const int64_t **shape, size_t *rank) {
  *type = (ONNXTensorElementDataType)tercel_value_type(value->value);
  *rank = (size_t)tercel_value_rank(value->value);
  *shape = *rank ? tercel_value_shape(value->value) : NULL;
  return tercel_value_kind(value->value) == TERCEL_TENSOR ? NULL : status_invalid("the value is not a tensor");
}

API(GetTensorTypeAndShape, const OrtValue *value, OrtTensorTypeAndShapeInfo **out) {
  if (tercel_value_kind(value->value) != TERCEL_TENSOR) return status_invalid("the value is not a tensor");
  OrtTypeInfo *info = NULL;
  OrtStatus *status = ort_GetTypeInfo(value, &info);
  *out = (OrtTensorTypeAndShapeInfo *)info;
  return status;
}

static int outer_layer(const OrtTypeInfo *info) { return info->layers & -info->layers; }
static const void *as_layer(const OrtTypeInfo *info, int layer) { return outer_layer(info) == layer ? info : NULL; }

API(GetOnnxTypeFromTypeInfo, const OrtTypeInfo *info, ONNXType *out) {
  static const ONNXType KINDS[] = {ONNX_TYPE_TENSOR, [LAYER_OPTIONAL] = ONNX_TYPE_OPTIONAL,
                                   [LAYER_SEQUENCE] = ONNX_TYPE_SEQUENCE, [LAYER_MAP] = ONNX_TYPE_MAP};
  return *out = KINDS[outer_layer(info)], NULL;
}

API(CastTypeInfoToTensorInfo, const OrtTypeInfo *info, const OrtTensorTypeAndShapeInfo **out) {
  return *out = as_layer(info, 0), NULL;
}
API(CastTypeInfoToMapTypeInfo, const OrtTypeInfo *info, const OrtMapTypeInfo **out) {
  return *out = as_layer(info, LAYER_MAP), NULL;
}
API(CastTypeInfoToSequenceTypeInfo, const OrtTypeInfo *info, const OrtSequenceTypeInfo **out) {
  return *out = as_layer(info, LAYER_SEQUENCE), NULL;
}
API(CastTypeInfoToOptionalTypeInfo, const OrtTypeInfo *info, const OrtOptionalTypeInfo **out) {
  return *out = as_layer(info, LAYER_OPTIONAL), NULL;
}

static OrtStatus *copy_inner(const void *layer, OrtTypeInfo **out) {
  const OrtTypeInfo *from = layer;
  Task task = NEW_TASK;
  OrtTypeInfo *info = create(&task, from->layers - outer_layer(from), from->key_type, from->tensor.type);
  if (info && from->tensor.has_shape) set_shape(&task, &info->tensor, from->tensor.rank, from->tensor.sizes);
  for (size_t axis = 0; info && axis < info->tensor.rank; axis++)
    if (from->tensor.symbols[axis]) info->tensor.symbols[axis] = text_copy(&task, from->tensor.symbols[axis]);
  *out = unless_failed(&task, info);
  return task_finish(&task);
}

API(GetMapValueType, const OrtMapTypeInfo *info, OrtTypeInfo **out) { return copy_inner(info, out); }
API(GetSequenceElementType, const OrtSequenceTypeInfo *info, OrtTypeInfo **out) { return copy_inner(info, out); }
API(GetOptionalContainedTypeInfo, const OrtOptionalTypeInfo *info, OrtTypeInfo **out) { return copy_inner(info, out); }

API(GetMapKeyType, const OrtMapTypeInfo *info, ONNXTensorElementDataType *out) {
  return *out = (ONNXTensorElementDataType)((const OrtTypeInfo *)info)->key_type, NULL;
}

API(CreateTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo **out) {
  Task task = NEW_TASK;
  *out = (OrtTensorTypeAndShapeInfo *)create(&task, 0, 0, TERCEL_FLOAT32);
  return task_finish(&task);
}

API(SetDimensions, OrtTensorTypeAndShapeInfo *tensor, const int64_t *sizes, size_t rank) {
  Task task = NEW_TASK;
  set_shape(&task, tensor, rank, sizes);
  return task_finish(&task);
}

API(SetTensorElementType, OrtTensorTypeAndShapeInfo *tensor, ONNXTensorElementDataType type) {
  return tensor->type = (tercel_type)type, NULL;
}
API(GetTensorElementType, const OrtTensorTypeAndShapeInfo *tensor, ONNXTensorElementDataType *out) {
  return *out = (ONNXTensorElementDataType)tensor->type, NULL;
}
API(GetDimensionsCount, const OrtTensorTypeAndShapeInfo *tensor, size_t *out) { return *out = tensor->rank, NULL; }
bool ort_TensorTypeAndShape_HasShape(const OrtTensorTypeAndShapeInfo *tensor) { return tensor->has_shape; }

API(GetDimensions, const OrtTensorTypeAndShapeInfo *tensor, int64_t *sizes, size_t room) {
  for (size_t axis = 0; axis < room && axis < tensor->rank; axis++) sizes[axis] = tensor->sizes[axis];
  return NULL;
}

API(GetSymbolicDimensions, const OrtTensorTypeAndShapeInfo *tensor, const char *symbols[], size_t room) {
  for (size_t axis = 0; axis < room && axis < tensor->rank; axis++)
    symbols[axis] = tensor->symbols[axis] ? tensor->symbols[axis] : "";
  return NULL;
}

// An open size gives (size_t)-1.
API(GetTensorShapeElementCount, const OrtTensorTypeAndShapeInfo *tensor, size_t *out) {
  *out = 1;
  for (size_t axis = 0; axis < tensor->rank; axis++) {
    if (tensor->sizes[axis] < 0) return *out = SIZE_MAX, NULL;
    if (__builtin_mul_overflow(*out, (size_t)tensor->sizes[axis], out))
      return status_invalid("the shape has too many elements");
  }
  return NULL;
}
