// Reads ONNX Runtime's graphs and tensors.
#include "graph.h"

#define LIST_READER(List, name, Owner, owner, Count, Fill)                                                             \
  List name(Task *task, const Owner *owner) {                                                                          \
    List list = {0};                                                                                                   \
    if (!ORT_CALL(task, Count(owner, &list.count)) || !list.count) return (List){0};                                   \
    list.items = task_scratch(task, list.count, sizeof *list.items);                                                   \
    return ORT_CALL(task, Fill(owner, list.items, list.count)) ? list : (List){0};                                     \
  }

LIST_READER(Nodes, graph_nodes, OrtGraph, graph, Graph_GetNumNodes, Graph_GetNodes)
LIST_READER(Values, graph_inputs, OrtGraph, graph, Graph_GetNumInputs, Graph_GetInputs)
LIST_READER(Values, graph_outputs, OrtGraph, graph, Graph_GetNumOutputs, Graph_GetOutputs)
LIST_READER(Values, graph_initializers, OrtGraph, graph, Graph_GetNumInitializers, Graph_GetInitializers)
LIST_READER(Values, node_inputs, OrtNode, node, Node_GetNumInputs, Node_GetInputs)
LIST_READER(Values, node_captures, OrtNode, node, Node_GetNumImplicitInputs, Node_GetImplicitInputs)
LIST_READER(Values, node_outputs, OrtNode, node, Node_GetNumOutputs, Node_GetOutputs)
LIST_READER(Attributes, node_attributes, OrtNode, node, Node_GetNumAttributes, Node_GetAttributes)

Values nodes_uses(Task *task, Nodes nodes) {
  Values *lists = task_scratch(task, nodes.count, 2 * sizeof *lists), all = {0};
  size_t most = 0;
  for (size_t i = 0; lists && i < 2 * nodes.count; i++) {
    lists[i] = (i % 2 ? node_captures : node_inputs)(task, nodes.items[i / 2]);
    most += lists[i].count;
  }
  all.items = task_scratch(task, most, sizeof *all.items);
  for (size_t i = 0; all.items && i < 2 * nodes.count; i++)
    for (size_t k = 0; k < lists[i].count; k++)
      if (lists[i].items[k]) all.items[all.count++] = lists[i].items[k];
  return all;
}

Subgraphs node_subgraphs(Task *task, const OrtNode *node) {
  Subgraphs list = {0};
  if (!ORT_CALL(task, Node_GetNumSubgraphs(node, &list.count)) || !list.count) return (Subgraphs){0};
  list.items = task_scratch(task, list.count, sizeof *list.items);
  list.names = task_scratch(task, list.count, sizeof *list.names);
  return ORT_CALL(task, Node_GetSubgraphs(node, list.items, list.count, list.names)) ? list : (Subgraphs){0};
}

NodeNames node_names(Task *task, const OrtNode *node) {
  NodeNames names = {"", "", ""};
  (void)ORT_CALL(task, Node_GetName(node, &names.name));
  (void)ORT_CALL(task, Node_GetOperatorType(node, &names.op));
  (void)ORT_CALL(task, Node_GetDomain(node, &names.domain));
  return names;
}

Bytes attribute_read(Task *task, const OrtOpAttr *attribute, OrtOpAttrType type) {
  Bytes bytes = {0};
  if (task->status) return (Bytes){"", 0};
  if (!ORT_CALL(task, ReadOpAttr(attribute, type, NULL, 0, &bytes.size)))
    task_clear_failure(task); // this call only queries the size
  bytes.data = task_scratch(task, bytes.size + 1, 1);
  return ORT_CALL(task, ReadOpAttr(attribute, type, bytes.data, bytes.size, &bytes.size)) ? bytes : (Bytes){"", 0};
}

const char *value_name(Task *task, const OrtValueInfo *value) {
  const char *name = "";
  if (value) (void)ORT_CALL(task, GetValueInfoName(value, &name));
  return name;
}

const OrtTypeInfo *value_type(Task *task, const OrtValueInfo *value) {
  const OrtTypeInfo *type = NULL;
  if (!task->status && !ORT_CALL(task, GetValueInfoTypeInfo(value, &type))) task_clear_failure(task);
  return type;
}

bool value_is_constant(Task *task, const OrtValueInfo *value) {
  bool is_constant = false;
  return ORT_CALL(task, ValueInfo_IsConstantInitializer(value, &is_constant)) && is_constant;
}

const char *value_fixed_sizes(Task *task, const OrtValueInfo *value) {
  const OrtTypeInfo *type = value_type(task, value);
  const OrtTensorTypeAndShapeInfo *info = NULL;
  size_t rank = 0;
  if (!type || !ORT_CALL(task, CastTypeInfoToTensorInfo(type, &info)) || !info ||
      !task->api->TensorTypeAndShape_HasShape(info) || !ORT_CALL(task, GetDimensionsCount(info, &rank)))
    return NULL;
  int64_t *sizes = task_scratch(task, rank, sizeof *sizes);
  const char *text = ORT_CALL(task, GetDimensions(info, sizes, rank)) ? "" : NULL;
  for (size_t axis = 0; text && axis < rank; axis++)
    text = sizes[axis] < 0 ? NULL : task_text(task, "%s%s%lld", text, axis ? "x" : "", (long long)sizes[axis]);
  return text;
}

TensorView tensor_view(Task *task, const OrtValue *value) {
  TensorView tensor = {.count = 1};
  if (!ORT_CALL(task, GetTensorElementTypeAndShapeDataReference(value, &tensor.type, &tensor.shape, &tensor.rank)))
    return (TensorView){0};
  for (size_t axis = 0; axis < tensor.rank; axis++) tensor.count *= (size_t)tensor.shape[axis];
  if (tensor.type != ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING)
    (void)ORT_CALL(task, GetTensorData(value, (const void **)&tensor.data));
  return tensor;
}

Bytes tensor_string(Task *task, const OrtValue *value, size_t index) {
  Bytes text = {0};
  (void)ORT_CALL(task, GetStringTensorElementLength(value, index, &text.size));
  text.data = task_scratch(task, text.size, 1);
  return ORT_CALL(task, GetStringTensorElement(value, text.size, index, text.data)) ? text : (Bytes){0};
}

Opsets graph_opsets(Task *task, const OrtGraph *graph) {
  size_t count = 0;
  (void)ORT_CALL(task, Graph_GetNumOperatorSets(graph, &count));
  const char **domains = task_scratch(task, count, sizeof *domains);
  int64_t *versions = task_scratch(task, count, sizeof *versions);
  return ORT_CALL(task, Graph_GetOperatorSets(graph, domains, versions, count)) ? (Opsets){domains, versions, count}
                                                                                : (Opsets){0};
}
