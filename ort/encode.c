// Writes a graph of ONNX Runtime as a serialised ModelProto.
#include "encode.h"

enum { MODEL_IR_VERSION = 1, MODEL_GRAPH = 7, MODEL_OPSET = 8, OPSET_DOMAIN = 1, OPSET_VERSION = 2 };
enum { GRAPH_NODE = 1, GRAPH_NAME = 2, GRAPH_INITIALIZER = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12 };
enum { NODE_INPUT = 1, NODE_OUTPUT = 2, NODE_NAME = 3, NODE_OP = 4, NODE_ATTRIBUTE = 5, NODE_DOMAIN = 7 };
enum { TENSOR_DIMS = 1, TENSOR_TYPE = 2, TENSOR_STRINGS = 6, TENSOR_NAME = 8, TENSOR_RAW = 9 };
enum { VALUE_NAME = 1, VALUE_TYPE = 2, TYPE_TENSOR = 1, TYPE_SEQUENCE = 4, TYPE_OPTIONAL = 9 };
enum { TYPE_ELEMENT = 1, TYPE_SHAPE = 2, SHAPE_DIM = 1, DIM_VALUE = 1, DIM_SYMBOL = 2 };
enum { ATTRIBUTE_NAME = 1, ATTRIBUTE_KIND = 20 };
// An attribute's field; the number of its kind is one less.
enum { FIELD_FLOAT = 2, FIELD_INT, FIELD_STRING, FIELD_TENSOR, FIELD_GRAPH, FIELD_FLOATS, FIELD_INTS, FIELD_STRINGS };
enum { WIRE_VARINT = 0, WIRE_BYTES = 2, WIRE_FIXED32 = 5 };
enum { TENSOR_EXTERNAL = 13, TENSOR_LOCATION = 14, LOCATION_EXTERNAL = 1, ENTRY_KEY = 1, ENTRY_VALUE = 2 };
enum { LENGTH_BYTES = 5, MOST_INLINE_BYTES = 1024 };

typedef struct Writer {
  Task *task;
  const Provider *provider;
  tercel_options *options;
  uint8_t *data;
  size_t size, capacity;
} Writer;

static void append(Writer *writer, const void *data, size_t size) {
  if (writer->task->status || !size) return;
  if (size > writer->capacity - writer->size) {
    size_t capacity = writer->size + writer->size / 2 + size;
    uint8_t *grown = writer->size < SIZE_MAX / 4 && size < SIZE_MAX / 4 ? realloc(writer->data, capacity) : NULL;
    if (!grown) {
      task_fail(writer->task, ORT_FAIL, "out of memory");
      return;
    }
    writer->data = grown;
    writer->capacity = capacity;
  }
  memcpy(writer->data + writer->size, data, size);
  writer->size += size;
}

static void put_varint(Writer *writer, uint64_t number) {
  for (; number > 127; number >>= 7) append(writer, &(uint8_t){(uint8_t)(number | 128)}, 1);
  append(writer, &(uint8_t){(uint8_t)number}, 1);
}

static void put_tag(Writer *writer, int field, int wire) { put_varint(writer, (uint64_t)(field << 3 | wire)); }

static void put_integer(Writer *writer, int field, int64_t number) {
  put_tag(writer, field, WIRE_VARINT);
  put_varint(writer, (uint64_t)number);
}

static void put_bytes(Writer *writer, int field, Bytes bytes) {
  put_tag(writer, field, WIRE_BYTES);
  put_varint(writer, bytes.size);
  append(writer, bytes.data, bytes.size);
}

static void put_text(Writer *writer, int field, const char *text) {
  put_bytes(writer, field, (Bytes){(char *)text, strlen(text)});
}

// A message's length is padded to a fixed width, so that it can be filled in at the message's end.
static size_t begin_message(Writer *writer, int field) {
  put_tag(writer, field, WIRE_BYTES);
  append(writer, (uint8_t[LENGTH_BYTES]){0}, LENGTH_BYTES);
  return writer->size;
}

static void end_message(Writer *writer, size_t start) {
  uint64_t length = writer->size - start;
  if (length >> 7 * LENGTH_BYTES) task_fail(writer->task, ORT_NOT_IMPLEMENTED, "the graph exceeds 32 GiB");
  for (int i = 0; !writer->task->status && i < LENGTH_BYTES; i++, length >>= 7)
    writer->data[start - LENGTH_BYTES + i] = (uint8_t)((length & 127) | (i + 1 < LENGTH_BYTES ? 128 : 0));
}

static void put_data(Writer *writer, int field, Bytes data) {
  if (field != GRAPH_INITIALIZER || data.size <= MOST_INLINE_BYTES) {
    put_bytes(writer, TENSOR_RAW, data);
    return;
  }
  const char *location = task_text(writer->task, "%llu", (unsigned long long)writer->size);
  (void)TERCEL_CALL(writer->task, tercel_options_add_file(writer->options, location, data.data, data.size));
  size_t entry = begin_message(writer, TENSOR_EXTERNAL);
  put_text(writer, ENTRY_KEY, "location");
  put_text(writer, ENTRY_VALUE, location);
  end_message(writer, entry);
  put_integer(writer, TENSOR_LOCATION, LOCATION_EXTERNAL);
}

static void put_tensor(Writer *writer, int field, const char *name, const OrtValue *value) {
  Task *task = writer->task;
  Tensor tensor = tensor_view(task, value);
  size_t start = begin_message(writer, field), size = 0;
  for (size_t axis = 0; axis < tensor.rank; axis++) put_integer(writer, TENSOR_DIMS, tensor.shape[axis]);
  put_integer(writer, TENSOR_TYPE, tensor.type);
  put_text(writer, TENSOR_NAME, name);
  if (tensor.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING)
    for (size_t i = 0; i < tensor.count; i++) put_bytes(writer, TENSOR_STRINGS, tensor_string(task, value, i));
  else if (ORT_CALL(task, GetTensorSizeInBytes(value, &size)))
    put_data(writer, field, (Bytes){tensor.data, size});
  end_message(writer, start);
}

static void put_shape(Writer *writer, const OrtTensorTypeAndShapeInfo *info, bool has_sizes) {
  Task *task = writer->task;
  size_t rank = 0;
  if (!ORT_CALL(task, GetDimensionsCount(info, &rank)) || !task->api->TensorTypeAndShape_HasShape(info)) return;
  int64_t *sizes = task_scratch(task, rank, sizeof *sizes);
  const char **symbols = task_scratch(task, rank, sizeof *symbols);
  if (!ORT_CALL(task, GetDimensions(info, sizes, rank)) || !ORT_CALL(task, GetSymbolicDimensions(info, symbols, rank)))
    return;
  size_t shape = begin_message(writer, TYPE_SHAPE);
  for (size_t axis = 0; axis < rank; axis++) {
    size_t dim = begin_message(writer, SHAPE_DIM);
    if (has_sizes && sizes[axis] >= 0)
      put_integer(writer, DIM_VALUE, sizes[axis]);
    else if (has_sizes && symbols[axis] && *symbols[axis])
      put_text(writer, DIM_SYMBOL, symbols[axis]);
    end_message(writer, dim);
  }
  end_message(writer, shape);
}

static void put_tensor_type(Writer *writer, const OrtTypeInfo *type, bool has_sizes) {
  const OrtTensorTypeAndShapeInfo *info = NULL;
  ONNXTensorElementDataType element = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  (void)ORT_CALL(writer->task, CastTypeInfoToTensorInfo(type, &info));
  (void)ORT_CALL(writer->task, GetTensorElementType(info, &element));
  size_t start = begin_message(writer, TYPE_TENSOR);
  put_integer(writer, TYPE_ELEMENT, element);
  put_shape(writer, info, has_sizes);
  end_message(writer, start);
}

static void put_type(Writer *writer, int field, const OrtTypeInfo *type, bool has_sizes) {
  Task *task = writer->task;
  enum ONNXType kind = ONNX_TYPE_UNKNOWN;
  const OrtSequenceTypeInfo *sequence = NULL;
  const OrtOptionalTypeInfo *optional = NULL;
  OrtTypeInfo *inner = NULL;
  if (!type || !ORT_CALL(task, GetOnnxTypeFromTypeInfo(type, &kind))) return;
  size_t start = begin_message(writer, field);
  if (kind == ONNX_TYPE_TENSOR) put_tensor_type(writer, type, has_sizes);
  if (kind == ONNX_TYPE_SEQUENCE && ORT_CALL(task, CastTypeInfoToSequenceTypeInfo(type, &sequence)))
    (void)ORT_CALL(task, GetSequenceElementType(sequence, &inner));
  if (kind == ONNX_TYPE_OPTIONAL && ORT_CALL(task, CastTypeInfoToOptionalTypeInfo(type, &optional)))
    (void)ORT_CALL(task, GetOptionalContainedTypeInfo(optional, &inner));
  if (inner) {
    size_t wrapper = begin_message(writer, sequence ? TYPE_SEQUENCE : TYPE_OPTIONAL);
    put_type(writer, TYPE_ELEMENT, inner, has_sizes);
    end_message(writer, wrapper);
    task->api->ReleaseTypeInfo(inner);
  }
  end_message(writer, start);
}

// ONNX Runtime checks the sizes of the model's inputs alone. Those that it reports for a part's other ports may come
// from stale value_info, so they are left open.
static void put_ports(Writer *writer, int field, Values ports, bool is_border) {
  for (size_t i = 0; i < ports.count; i++) {
    size_t start = begin_message(writer, field);
    put_text(writer, VALUE_NAME, value_name(writer->task, ports.items[i]));
    bool has_sizes = !is_border || provider_is_model_input(writer->task, writer->provider, ports.items[i]);
    put_type(writer, VALUE_TYPE, value_type(writer->task, ports.items[i]), has_sizes);
    end_message(writer, start);
  }
}

static int field_of(OrtOpAttrType type) {
  switch (type) {
  case ORT_OP_ATTR_INT: return FIELD_INT;
  case ORT_OP_ATTR_INTS: return FIELD_INTS;
  case ORT_OP_ATTR_FLOAT: return FIELD_FLOAT;
  case ORT_OP_ATTR_FLOATS: return FIELD_FLOATS;
  case ORT_OP_ATTR_STRING: return FIELD_STRING;
  case ORT_OP_ATTR_STRINGS: return FIELD_STRINGS;
  case ORT_OP_ATTR_TENSOR: return FIELD_TENSOR;
  default: return FIELD_GRAPH;
  }
}

static void put_items(Writer *writer, int field, Bytes bytes) {
  const char *end = (const char *)bytes.data + bytes.size;
  if (field == FIELD_STRING) put_bytes(writer, field, bytes);
  if (field == FIELD_STRINGS)
    for (const char *text = bytes.data; text < end; text += strlen(text) + 1) put_text(writer, field, text);
  if (field == FIELD_INT || field == FIELD_INTS)
    for (const int64_t *number = bytes.data; (const char *)number < end; number++) put_integer(writer, field, *number);
  if (field == FIELD_FLOAT || field == FIELD_FLOATS)
    for (const char *number = bytes.data; number < end; number += sizeof(float)) {
      put_tag(writer, field, WIRE_FIXED32);
      append(writer, number, sizeof(float));
    }
}

static size_t begin_attribute(Writer *writer, const char *name, int field) {
  size_t start = begin_message(writer, NODE_ATTRIBUTE);
  put_text(writer, ATTRIBUTE_NAME, name);
  put_integer(writer, ATTRIBUTE_KIND, field - 1);
  return start;
}

static void put_attribute(Writer *writer, const OrtOpAttr *attribute) {
  Task *task = writer->task;
  OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED;
  const char *name = "";
  OrtValue *tensor = NULL;
  (void)ORT_CALL(task, OpAttr_GetName(attribute, &name));
  if (!ORT_CALL(task, OpAttr_GetType(attribute, &type)) || type == ORT_OP_ATTR_GRAPH) return;
  size_t start = begin_attribute(writer, name, field_of(type));
  if (type != ORT_OP_ATTR_TENSOR) {
    put_items(writer, field_of(type), attribute_read(task, attribute, type));
  } else if (ORT_CALL(task, OpAttr_GetTensorAttributeAsOrtValue(attribute, &tensor))) {
    put_tensor(writer, FIELD_TENSOR, "", tensor);
    task->api->ReleaseValue(tensor);
  }
  end_message(writer, start);
}

static void put_names(Writer *writer, int field, Values values) {
  for (size_t i = 0; i < values.count; i++) put_text(writer, field, value_name(writer->task, values.items[i]));
}

static void put_graph(Writer *writer, int field, const OrtGraph *graph, Values inputs, Values outputs);

static void put_node_fields(Writer *writer, const OrtNode *node) {
  Task *task = writer->task;
  NodeNames names = node_names(task, node);
  put_names(writer, NODE_INPUT, node_inputs(task, node));
  put_names(writer, NODE_OUTPUT, node_outputs(task, node));
  put_text(writer, NODE_NAME, names.name);
  put_text(writer, NODE_OP, names.op);
  put_text(writer, NODE_DOMAIN, names.domain);
  Attributes attributes = node_attributes(task, node);
  for (size_t i = 0; i < attributes.count; i++) put_attribute(writer, attributes.items[i]);
}

static void put_node(Writer *writer, const OrtNode *node) {
  Task *task = writer->task;
  size_t start = begin_message(writer, GRAPH_NODE);
  put_node_fields(writer, node);
  Subgraphs subgraphs = node_subgraphs(task, node);
  for (size_t i = 0; i < subgraphs.count; i++) {
    const OrtGraph *graph = subgraphs.items[i];
    size_t attribute = begin_attribute(writer, subgraphs.names[i], FIELD_GRAPH);
    put_graph(writer, FIELD_GRAPH, graph, graph_inputs(task, graph), graph_outputs(task, graph));
    end_message(writer, attribute);
  }
  end_message(writer, start);
}

static void put_initializer(Writer *writer, const OrtValueInfo *info) {
  const OrtValue *value = NULL;
  if (ORT_CALL(writer->task, ValueInfo_GetInitializerValue(info, &value)) && value)
    put_tensor(writer, GRAPH_INITIALIZER, value_name(writer->task, info), value);
}

static void put_own_initializers(Writer *writer, const OrtGraph *graph) {
  Values initializers = graph_initializers(writer->task, graph);
  for (size_t i = 0; i < initializers.count; i++) {
    bool is_outer = false;
    if (ORT_CALL(writer->task, ValueInfo_IsFromOuterScope(initializers.items[i], &is_outer)) && !is_outer)
      put_initializer(writer, initializers.items[i]);
  }
}

static int compare_addresses(const void *a, const void *b) {
  uintptr_t first = (uintptr_t) * (const OrtValueInfo *const *)a, second = (uintptr_t) * (const OrtValueInfo *const *)b;
  return (first > second) - (first < second);
}

// A part of a subgraph lists no outer initialiser, so constants are found through their uses. An initialiser that a
// run may override is passed as an input.
static void put_constants(Writer *writer, Nodes nodes) {
  Task *task = writer->task;
  Values uses = nodes_uses(task, nodes), sorted = {task_scratch(task, uses.count, sizeof *uses.items), uses.count};
  bool *is_written = task_scratch(task, uses.count, sizeof *is_written);
  if (!is_written) return;
  memcpy(sorted.items, uses.items, uses.count * sizeof *uses.items);
  qsort(sorted.items, sorted.count, sizeof *sorted.items, compare_addresses);
  for (const OrtValueInfo **use = uses.items; use < uses.items + uses.count; use++) {
    const OrtValueInfo **place = bsearch(use, sorted.items, sorted.count, sizeof *use, compare_addresses);
    if (!is_written[place - sorted.items] && value_is_constant(task, *use)) put_initializer(writer, *use);
    is_written[place - sorted.items] = true;
  }
}

static void put_graph(Writer *writer, int field, const OrtGraph *graph, Values inputs, Values outputs) {
  const char *name = "";
  (void)ORT_CALL(writer->task, Graph_GetName(graph, &name));
  size_t start = begin_message(writer, field);
  Nodes nodes = graph_nodes(writer->task, graph);
  for (size_t i = 0; i < nodes.count; i++) put_node(writer, nodes.items[i]);
  put_text(writer, GRAPH_NAME, name);
  if (field == MODEL_GRAPH)
    put_constants(writer, nodes);
  else
    put_own_initializers(writer, graph);
  put_ports(writer, GRAPH_INPUT, inputs, field == MODEL_GRAPH);
  put_ports(writer, GRAPH_OUTPUT, outputs, field == MODEL_GRAPH);
  end_message(writer, start);
}

static void put_opsets(Writer *writer, const OrtGraph *graph) {
  Opsets opsets = graph_opsets(writer->task, graph);
  for (size_t i = 0; i < opsets.count; i++) {
    size_t start = begin_message(writer, MODEL_OPSET);
    put_text(writer, OPSET_DOMAIN, opsets.domains[i]);
    put_integer(writer, OPSET_VERSION, opsets.versions[i]);
    end_message(writer, start);
  }
}

Bytes encode_node(Task *task, const OrtNode *node) {
  Writer writer = {.task = task};
  put_node_fields(&writer, node);
  return (Bytes){writer.data, writer.size};
}

Bytes encode_model(Task *task, const Provider *provider, const OrtGraph *graph, const OrtNode *fused,
                   tercel_options *options) {
  Writer writer = {.task = task, .provider = provider, .options = options};
  int64_t version = 0;
  (void)ORT_CALL(task, Graph_GetOnnxIRVersion(graph, &version));
  put_integer(&writer, MODEL_IR_VERSION, version);
  put_opsets(&writer, graph);
  put_graph(&writer, MODEL_GRAPH, graph, node_inputs(task, fused), node_outputs(task, fused));
  return (Bytes){writer.data, writer.size};
}
