// Reads AttributeProto and TypeProto.
#include <string.h>

#include "onnx/read/reader.h"

enum { MAX_ATTRIBUTES = 256 }; // of a node, where they are sought one by one

const OnnxAttribute *onnx_attribute(const OnnxNode *node, const char *name) {
  for (int i = 0; i < node->attribute_count; i++)
    if (!strcmp(node->attributes[i].name, name)) return &node->attributes[i];
  return NULL;
}

static Bytes element_type(Reader *reader, Bytes type, int container) {
  return proto_message(reader->scratch, proto_message(reader->scratch, type, container), TYPE_ELEMENT);
}

const OnnxType *read_type(Reader *reader, Bytes message) {
  OnnxType *type = NEW(reader->arena, OnnxType, 1);
  type->rank = -1;
  type->is_optional = proto_has(message, TYPE_OPTIONAL);
  if (type->is_optional) message = element_type(reader, message, TYPE_OPTIONAL);
  type->is_sequence = proto_has(message, TYPE_SEQUENCE);
  if (type->is_sequence) message = element_type(reader, message, TYPE_SEQUENCE);
  if (proto_has(message, TYPE_MAP)) {
    Bytes map = proto_message(reader->scratch, message, TYPE_MAP);
    type->key = proto_integer(map, MAP_KEY_TYPE, DT_NONE) == DT_STRING ? DT_STRING : DT_I64;
    message = proto_message(reader->scratch, map, MAP_VALUE_TYPE);
  }
  Bytes tensor = proto_message(reader->scratch, message, proto_has(message, TYPE_SPARSE) ? TYPE_SPARSE : TYPE_TENSOR);
  int64_t element = proto_integer(tensor, TYPE_ELEMENT, DT_NONE);
  type->element = element > DT_NONE && element < DT_COUNT ? (DType)element : DT_NONE;
  BytesList dims = proto_all(reader->scratch, proto_message(reader->scratch, tensor, TYPE_SHAPE), SHAPE_DIMS);
  if (proto_has(tensor, TYPE_SHAPE) && dims.count <= MAX_RANK) type->rank = dims.count;
  for (int axis = 0; axis < type->rank; axis++) {
    int64_t size = proto_integer(dims.items[axis], DIM_VALUE, -1);
    const char *symbol = proto_string(reader->arena, dims.items[axis], DIM_PARAMETER);
    type->sizes[axis] = MAX(size, -1);
    type->symbols[axis] = *symbol ? symbol : NULL;
  }
  return type;
}

// A writer may leave out a single value that is zero or empty, so its kind counts as well as its field.
static void read_attribute_values(Reader *reader, OnnxAttribute *attribute, Bytes message) {
  Arena *arena = reader->arena;
  attribute->count = 0;
  int64_t kind = proto_integer(message, ATTRIBUTE_KIND, 0);
  IntegerList ints = proto_integers(arena, message, ATTRIBUTE_INTS);
  if (kind == ATTRIBUTE_KIND_OF(ATTRIBUTE_INT) || (!kind && proto_has(message, ATTRIBUTE_INT)))
    LIST_PUSH(arena, &ints, proto_integer(message, ATTRIBUTE_INT, 0));
  BytesList strings = proto_all(arena, message, ATTRIBUTE_STRINGS);
  if (kind == ATTRIBUTE_KIND_OF(ATTRIBUTE_STRING) || (!kind && proto_has(message, ATTRIBUTE_STRING)))
    LIST_PUSH(arena, &strings, proto_bytes(message, ATTRIBUTE_STRING));
  bool is_float = kind == ATTRIBUTE_KIND_OF(ATTRIBUTE_FLOAT) || (!kind && proto_has(message, ATTRIBUTE_FLOAT));
  Bytes floats = proto_fixed(reader->scratch, message, is_float ? ATTRIBUTE_FLOAT : ATTRIBUTE_FLOATS);

  if (ints.count) {
    attribute->count = ints.count;
    attribute->ints = ints.items;
  } else if (strings.count) {
    for (int i = 0; i < strings.count; i++) strings.items[i] = bytes_terminated(arena, strings.items[i]);
    attribute->count = strings.count;
    attribute->strings = strings.items;
  } else if (floats.size >= sizeof(float)) {
    attribute->count = (int)MIN(floats.size / sizeof(float), INT32_MAX);
    attribute->floats = arena_copy(arena, floats.data, floats.size);
  } else if (is_float) {
    attribute->count = 1;
    attribute->floats = NEW(arena, float, 1);
  }
}

static OnnxAttribute read_attribute(Reader *reader, const NameScope *scope, Bytes message) {
  OnnxAttribute attribute = {
      .name = proto_string(reader->arena, message, ATTRIBUTE_NAME), .count = 1, .origin = message.data};
  if (!reader->model) { // a lone node's tensors and graphs may refer to what is not there
    read_attribute_values(reader, &attribute, message);
  } else if (proto_has(message, ATTRIBUTE_TENSOR)) {
    attribute.tensor =
        kept(reader, read_tensor(&reader->tensors, proto_message(reader->arena, message, ATTRIBUTE_TENSOR)));
  } else if (proto_has(message, ATTRIBUTE_SPARSE)) {
    attribute.tensor =
        kept(reader, read_sparse_tensor(&reader->tensors, proto_message(reader->arena, message, ATTRIBUTE_SPARSE)));
  } else if (proto_has(message, ATTRIBUTE_GRAPH)) {
    attribute.graph = read_graph(reader, scope, proto_message(reader->arena, message, ATTRIBUTE_GRAPH));
  } else if (proto_has(message, ATTRIBUTE_TYPE)) {
    attribute.type = read_type(reader, proto_message(reader->arena, message, ATTRIBUTE_TYPE));
  } else {
    read_attribute_values(reader, &attribute, message);
  }
  return attribute;
}

void add_attributes(Reader *reader, const NameScope *scope, OnnxNode *node, BytesList messages) {
  if (messages.count > MAX_ATTRIBUTES)
    fail(ERROR_UNSUPPORTED, "node '%s' has more than %d attributes", node->name, MAX_ATTRIBUTES);
  OnnxAttribute *attributes = NEW(reader->arena, OnnxAttribute, node->attribute_count + messages.count);
  for (int i = 0; i < node->attribute_count; i++) attributes[i] = node->attributes[i];
  node->attributes = attributes;
  for (int i = 0; i < messages.count; i++) {
    OnnxAttribute attribute = read_attribute(reader, scope, messages.items[i]);
    const char *name = attribute.name,
               *reference = proto_string(reader->scratch, messages.items[i], ATTRIBUTE_REFERENCE);
    const OnnxAttribute *given = &attribute;
    if (*reference) given = scope->call ? onnx_attribute(scope->call, reference) : NULL;
    if (!given || onnx_attribute(node, name)) continue;
    attributes[node->attribute_count] = *given;
    attributes[node->attribute_count++].name = name;
  }
}

const OnnxTensor *constant_tensor(Reader *reader, const OnnxNode *node) {
  if (node->attribute_count != 1 || node->output_count != 1 || node->outputs[0] < 0)
    fail(ERROR_MODEL, "node '%s' (Constant) needs one attribute and one output", node->name);
  const OnnxAttribute *value = node->attributes;
  if (value->tensor) return value->tensor;
  OnnxTensor tensor = {.name = node->name, .sizes = {value->count}, .count = value->count, .strings = value->strings};
  if (!strncmp(value->name, "value_int", 9) && (value->ints || !value->count)) {
    tensor.type = DT_I64;
    tensor.data = (Bytes){(const uint8_t *)value->ints, (size_t)value->count * sizeof(int64_t)};
  } else if (!strncmp(value->name, "value_float", 11) && (value->floats || !value->count)) {
    tensor.type = DT_F32;
    tensor.data = (Bytes){(const uint8_t *)value->floats, (size_t)value->count * sizeof(float)};
  } else if (!strncmp(value->name, "value_string", 12) && (value->strings || !value->count)) {
    tensor.type = DT_STRING;
  } else {
    fail(ERROR_MODEL, "node '%s' (Constant) has no value in its attribute '%s'", node->name, value->name);
  }
  tensor.origin = value->origin;
  tensor.rank = value->name[strlen(value->name) - 1] == 's' || value->count != 1;
  return kept(reader, tensor);
}
