// Writes a graph of ONNX Runtime as a serialised ModelProto.
#include "encode.h"

#include "onnx_fields.h"
#include "proto_writer.h"

enum { MOST_INLINE_BYTES = 1024 };

typedef struct GraphEncoder {
  ProtoWriter proto;
  Task *task;
  const ExecutionProvider *provider;
  tercel_options *options;
} GraphEncoder;

static void put_bytes(GraphEncoder *writer, int field, Bytes bytes) {
  if (!writer->task->status) proto_put_bytes(&writer->proto, field, bytes.data, bytes.size);
}

static Bytes finish(GraphEncoder *writer) {
  if (writer->proto.has_failed) task_fail(writer->task, ORT_FAIL, "out of memory, or the graph exceeds 32 GiB");
  return (Bytes){writer->proto.data, writer->proto.size};
}

static void put_data(GraphEncoder *writer, int field, Bytes data) {
  if (field != GRAPH_INITIALIZERS || data.size <= MOST_INLINE_BYTES) {
    put_bytes(writer, TENSOR_RAW, data);
    return;
  }
  const char *location = task_text(writer->task, "%llu", (unsigned long long)writer->proto.size);
  (void)TERCEL_CALL(writer->task, tercel_options_add_file(writer->options, location, data.data, data.size));
  size_t entry = proto_begin(&writer->proto, TENSOR_EXTERNAL);
  proto_put_string(&writer->proto, ENTRY_KEY, "location");
  proto_put_string(&writer->proto, ENTRY_VALUE, location);
  proto_end(&writer->proto, entry);
  proto_put_integer(&writer->proto, TENSOR_LOCATION, LOCATION_EXTERNAL);
}

static void put_tensor(GraphEncoder *writer, int field, const char *name, const OrtValue *value) {
  Task *task = writer->task;
  TensorView tensor = tensor_view(task, value);
  size_t start = proto_begin(&writer->proto, field), size = 0;
  for (size_t axis = 0; axis < tensor.rank; axis++) proto_put_integer(&writer->proto, TENSOR_DIMS, tensor.shape[axis]);
  proto_put_integer(&writer->proto, TENSOR_TYPE, tensor.type);
  proto_put_string(&writer->proto, TENSOR_NAME, name);
  if (tensor.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING)
    for (size_t i = 0; i < tensor.count; i++) put_bytes(writer, TENSOR_STRINGS, tensor_string(task, value, i));
  else if (ORT_CALL(task, GetTensorSizeInBytes(value, &size)))
    put_data(writer, field, (Bytes){tensor.data, size});
  proto_end(&writer->proto, start);
}

static void put_shape(GraphEncoder *writer, const OrtTensorTypeAndShapeInfo *info, bool has_sizes) {
  Task *task = writer->task;
  size_t rank = 0;
  if (!ORT_CALL(task, GetDimensionsCount(info, &rank)) || !task->api->TensorTypeAndShape_HasShape(info)) return;
  int64_t *sizes = task_scratch(task, rank, sizeof *sizes);
  const char **symbols = task_scratch(task, rank, sizeof *symbols);
  if (!ORT_CALL(task, GetDimensions(info, sizes, rank)) || !ORT_CALL(task, GetSymbolicDimensions(info, symbols, rank)))
    return;
  size_t shape = proto_begin(&writer->proto, TYPE_SHAPE);
  for (size_t axis = 0; axis < rank; axis++) {
    size_t dim = proto_begin(&writer->proto, SHAPE_DIMS);
    if (has_sizes && sizes[axis] >= 0)
      proto_put_integer(&writer->proto, DIM_VALUE, sizes[axis]);
    else if (has_sizes && symbols[axis] && *symbols[axis])
      proto_put_string(&writer->proto, DIM_PARAMETER, symbols[axis]);
    proto_end(&writer->proto, dim);
  }
  proto_end(&writer->proto, shape);
}

static void put_tensor_type(GraphEncoder *writer, const OrtTypeInfo *type, bool has_sizes) {
  const OrtTensorTypeAndShapeInfo *info = NULL;
  ONNXTensorElementDataType element = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  (void)ORT_CALL(writer->task, CastTypeInfoToTensorInfo(type, &info));
  (void)ORT_CALL(writer->task, GetTensorElementType(info, &element));
  size_t start = proto_begin(&writer->proto, TYPE_TENSOR);
  proto_put_integer(&writer->proto, TYPE_ELEMENT, element);
  put_shape(writer, info, has_sizes);
  proto_end(&writer->proto, start);
}

static void put_type(GraphEncoder *writer, int field, const OrtTypeInfo *type, bool has_sizes) {
  Task *task = writer->task;
  enum ONNXType kind = ONNX_TYPE_UNKNOWN;
  const OrtSequenceTypeInfo *sequence = NULL;
  const OrtOptionalTypeInfo *optional = NULL;
  OrtTypeInfo *inner = NULL;
  if (!type || !ORT_CALL(task, GetOnnxTypeFromTypeInfo(type, &kind))) return;
  size_t start = proto_begin(&writer->proto, field);
  if (kind == ONNX_TYPE_TENSOR) put_tensor_type(writer, type, has_sizes);
  if (kind == ONNX_TYPE_SEQUENCE && ORT_CALL(task, CastTypeInfoToSequenceTypeInfo(type, &sequence)))
    (void)ORT_CALL(task, GetSequenceElementType(sequence, &inner));
  if (kind == ONNX_TYPE_OPTIONAL && ORT_CALL(task, CastTypeInfoToOptionalTypeInfo(type, &optional)))
    (void)ORT_CALL(task, GetOptionalContainedTypeInfo(optional, &inner));
  if (inner) {
    size_t wrapper = proto_begin(&writer->proto, sequence ? TYPE_SEQUENCE : TYPE_OPTIONAL);
    put_type(writer, TYPE_ELEMENT, inner, has_sizes);
    proto_end(&writer->proto, wrapper);
    task->api->ReleaseTypeInfo(inner);
  }
  proto_end(&writer->proto, start);
}

// ONNX Runtime checks the sizes of the model's inputs alone. Those that it reports for a part's other ports may come
// from stale value_info, so they are left open.
static void put_ports(GraphEncoder *writer, int field, Values ports, bool is_border) {
  for (size_t i = 0; i < ports.count; i++) {
    size_t start = proto_begin(&writer->proto, field);
    proto_put_string(&writer->proto, INFO_NAME, value_name(writer->task, ports.items[i]));
    bool has_sizes = !is_border || provider_is_model_input(writer->task, writer->provider, ports.items[i]);
    put_type(writer, INFO_TYPE, value_type(writer->task, ports.items[i]), has_sizes);
    proto_end(&writer->proto, start);
  }
}

static int field_of(OrtOpAttrType type) {
  switch (type) {
  case ORT_OP_ATTR_INT: return ATTRIBUTE_INT;
  case ORT_OP_ATTR_INTS: return ATTRIBUTE_INTS;
  case ORT_OP_ATTR_FLOAT: return ATTRIBUTE_FLOAT;
  case ORT_OP_ATTR_FLOATS: return ATTRIBUTE_FLOATS;
  case ORT_OP_ATTR_STRING: return ATTRIBUTE_STRING;
  case ORT_OP_ATTR_STRINGS: return ATTRIBUTE_STRINGS;
  case ORT_OP_ATTR_TENSOR: return ATTRIBUTE_TENSOR;
  default: return ATTRIBUTE_GRAPH;
  }
}

static void put_items(GraphEncoder *writer, int field, Bytes bytes) {
  const char *end = (const char *)bytes.data + bytes.size;
  if (field == ATTRIBUTE_STRING) put_bytes(writer, field, bytes);
  if (field == ATTRIBUTE_STRINGS)
    for (const char *text = bytes.data; text < end; text += strlen(text) + 1)
      proto_put_string(&writer->proto, field, text);
  if (field == ATTRIBUTE_INT || field == ATTRIBUTE_INTS)
    for (const int64_t *number = bytes.data; (const char *)number < end; number++)
      proto_put_integer(&writer->proto, field, *number);
  if (field == ATTRIBUTE_FLOAT || field == ATTRIBUTE_FLOATS)
    for (const float *number = bytes.data; (const char *)number < end; number++)
      proto_put_float(&writer->proto, field, *number);
}

static size_t begin_attribute(GraphEncoder *writer, const char *name, int field) {
  size_t start = proto_begin(&writer->proto, NODE_ATTRIBUTES);
  proto_put_string(&writer->proto, ATTRIBUTE_NAME, name);
  proto_put_integer(&writer->proto, ATTRIBUTE_KIND, ATTRIBUTE_KIND_OF(field));
  return start;
}

static void put_attribute(GraphEncoder *writer, const OrtOpAttr *attribute) {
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
    put_tensor(writer, ATTRIBUTE_TENSOR, "", tensor);
    task->api->ReleaseValue(tensor);
  }
  proto_end(&writer->proto, start);
}

static void put_names(GraphEncoder *writer, int field, Values values) {
  for (size_t i = 0; i < values.count; i++)
    proto_put_string(&writer->proto, field, value_name(writer->task, values.items[i]));
}

static void put_graph(GraphEncoder *writer, int field, const OrtGraph *graph, Values inputs, Values outputs);

static void put_node_fields(GraphEncoder *writer, const OrtNode *node) {
  Task *task = writer->task;
  NodeNames names = node_names(task, node);
  put_names(writer, NODE_INPUTS, node_inputs(task, node));
  put_names(writer, NODE_OUTPUTS, node_outputs(task, node));
  proto_put_string(&writer->proto, NODE_NAME, names.name);
  proto_put_string(&writer->proto, NODE_OP, names.op);
  proto_put_string(&writer->proto, NODE_DOMAIN, names.domain);
  Attributes attributes = node_attributes(task, node);
  for (size_t i = 0; i < attributes.count; i++) put_attribute(writer, attributes.items[i]);
}

static void put_node(GraphEncoder *writer, const OrtNode *node) {
  Task *task = writer->task;
  size_t start = proto_begin(&writer->proto, GRAPH_NODES);
  put_node_fields(writer, node);
  Subgraphs subgraphs = node_subgraphs(task, node);
  for (size_t i = 0; i < subgraphs.count; i++) {
    const OrtGraph *graph = subgraphs.items[i];
    size_t attribute = begin_attribute(writer, subgraphs.names[i], ATTRIBUTE_GRAPH);
    put_graph(writer, ATTRIBUTE_GRAPH, graph, graph_inputs(task, graph), graph_outputs(task, graph));
    proto_end(&writer->proto, attribute);
  }
  proto_end(&writer->proto, start);
}

static void put_initializer(GraphEncoder *writer, const OrtValueInfo *info) {
  const OrtValue *value = NULL;
  if (ORT_CALL(writer->task, ValueInfo_GetInitializerValue(info, &value)) && value)
    put_tensor(writer, GRAPH_INITIALIZERS, value_name(writer->task, info), value);
}

static void put_own_initializers(GraphEncoder *writer, const OrtGraph *graph) {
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
static void put_constants(GraphEncoder *writer, Nodes nodes) {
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

static void put_graph(GraphEncoder *writer, int field, const OrtGraph *graph, Values inputs, Values outputs) {
  const char *name = "";
  (void)ORT_CALL(writer->task, Graph_GetName(graph, &name));
  size_t start = proto_begin(&writer->proto, field);
  Nodes nodes = graph_nodes(writer->task, graph);
  for (size_t i = 0; i < nodes.count; i++) put_node(writer, nodes.items[i]);
  proto_put_string(&writer->proto, GRAPH_NAME, name);
  if (field == MODEL_GRAPH)
    put_constants(writer, nodes);
  else
    put_own_initializers(writer, graph);
  put_ports(writer, GRAPH_INPUTS, inputs, field == MODEL_GRAPH);
  put_ports(writer, GRAPH_OUTPUTS, outputs, field == MODEL_GRAPH);
  proto_end(&writer->proto, start);
}

static void put_opsets(GraphEncoder *writer, const OrtGraph *graph) {
  Opsets opsets = graph_opsets(writer->task, graph);
  for (size_t i = 0; i < opsets.count; i++) {
    size_t start = proto_begin(&writer->proto, MODEL_OPSETS);
    proto_put_string(&writer->proto, OPSET_DOMAIN, opsets.domains[i]);
    proto_put_integer(&writer->proto, OPSET_VERSION, opsets.versions[i]);
    proto_end(&writer->proto, start);
  }
}

Bytes encode_node(Task *task, const OrtNode *node) {
  GraphEncoder writer = {.task = task};
  put_node_fields(&writer, node);
  return finish(&writer);
}

Bytes encode_model(Task *task, const ExecutionProvider *provider, const OrtGraph *graph, const OrtNode *fused,
                   tercel_options *options) {
  GraphEncoder writer = {.task = task, .provider = provider, .options = options};
  int64_t version = 0;
  (void)ORT_CALL(task, Graph_GetOnnxIRVersion(graph, &version));
  proto_put_integer(&writer.proto, MODEL_IR_VERSION, version);
  put_opsets(&writer, graph);
  put_graph(&writer, MODEL_GRAPH, graph, node_inputs(task, fused), node_outputs(task, fused));
  return finish(&writer);
}
