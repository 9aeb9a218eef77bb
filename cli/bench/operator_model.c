// Writes one operator as an ONNX model.
#include "bench/operator.h"
#include "onnx_fields.h"
#include "proto_writer.h"

enum { IR_VERSION = 11, OPSET = 23 };

static void put_port(ProtoWriter *writer, int field, const char *name, tercel_type type, Shape shape) {
  size_t info = proto_begin(writer, field);
  proto_put_string(writer, INFO_NAME, name);
  size_t any_type = proto_begin(writer, INFO_TYPE), tensor_type = proto_begin(writer, TYPE_TENSOR);
  proto_put_integer(writer, TYPE_ELEMENT, type);
  size_t dims = proto_begin(writer, TYPE_SHAPE);
  for (int axis = 0; axis < shape.rank; axis++) {
    size_t dim = proto_begin(writer, SHAPE_DIMS);
    proto_put_integer(writer, DIM_VALUE, shape.sizes[axis]);
    proto_end(writer, dim);
  }
  proto_end(writer, dims);
  proto_end(writer, tensor_type);
  proto_end(writer, any_type);
  proto_end(writer, info);
}

static void put_initializer(ProtoWriter *writer, const BenchOperand *operand) {
  size_t tensor = proto_begin(writer, GRAPH_INITIALIZERS);
  proto_put_integer(writer, TENSOR_TYPE, tercel_value_type(operand->value));
  for (int axis = 0; axis < operand->shape.rank; axis++)
    proto_put_integer(writer, TENSOR_DIMS, operand->shape.sizes[axis]);
  proto_put_string(writer, TENSOR_NAME, operand->name);
  proto_put_bytes(writer, TENSOR_RAW, tercel_value_data(operand->value), tercel_value_bytes(operand->value));
  proto_end(writer, tensor);
}

static void put_attribute(ProtoWriter *writer, Attribute attribute) {
  int field = attribute.text ? ATTRIBUTE_STRING : attribute.count ? ATTRIBUTE_INTS : ATTRIBUTE_INT;
  size_t start = proto_begin(writer, NODE_ATTRIBUTES);
  proto_put_string(writer, ATTRIBUTE_NAME, attribute.name);
  proto_put_integer(writer, ATTRIBUTE_KIND, ATTRIBUTE_KIND_OF(field));
  if (attribute.text) proto_put_string(writer, field, attribute.text);
  if (field == ATTRIBUTE_INT) proto_put_integer(writer, field, attribute.number);
  for (int i = 0; i < attribute.count; i++) proto_put_integer(writer, field, attribute.number);
  proto_end(writer, start);
}

static void put_names(ProtoWriter *writer, int field, const char *const *names, size_t most) {
  for (size_t i = 0; i < most && names[i]; i++) proto_put_string(writer, field, names[i]);
}

static void put_earlier_node(ProtoWriter *writer, const EarlierNode *earlier) {
  size_t node = proto_begin(writer, GRAPH_NODES);
  put_names(writer, NODE_INPUTS, earlier->inputs, COUNT_OF(earlier->inputs));
  put_names(writer, NODE_OUTPUTS, earlier->outputs, COUNT_OF(earlier->outputs));
  proto_put_string(writer, NODE_OP, earlier->op);
  if (earlier->domain) proto_put_string(writer, NODE_DOMAIN, earlier->domain);
  if (earlier->attribute.name) put_attribute(writer, earlier->attribute);
  proto_end(writer, node);
}

static void put_graph(ProtoWriter *writer, const Problem *problem, tercel_type type) {
  const BenchOperand *end = problem->operands;
  while (end < problem->operands + MAX_OPERANDS && end->name) end++;
  size_t graph = proto_begin(writer, MODEL_GRAPH);
  for (const EarlierNode *earlier = problem->earlier; earlier && earlier->op; earlier++)
    put_earlier_node(writer, earlier);
  size_t node = proto_begin(writer, GRAPH_NODES);
  put_names(writer, NODE_INPUTS, problem->inputs, MAX_OPERANDS);
  for (const BenchOperand *operand = problem->operands; operand < end && !problem->inputs[0]; operand++)
    proto_put_string(writer, NODE_INPUTS, operand->name);
  proto_put_string(writer, NODE_OUTPUTS, "y");
  if (problem->second_output) proto_put_string(writer, NODE_OUTPUTS, problem->second_output);
  for (const BenchOperand *operand = problem->operands; operand < end; operand++)
    if (operand->output) proto_put_string(writer, NODE_OUTPUTS, operand->output);
  proto_put_string(writer, NODE_OP, problem->op);
  if (problem->domain) proto_put_string(writer, NODE_DOMAIN, problem->domain);
  for (size_t i = 0; i < COUNT_OF(problem->attributes) && problem->attributes[i].name; i++)
    put_attribute(writer, problem->attributes[i]);
  proto_end(writer, node);
  for (const BenchOperand *operand = problem->operands; operand < end; operand++) {
    if (operand->is_constant)
      put_initializer(writer, operand);
    else
      put_port(writer, GRAPH_INPUTS, operand->name, tercel_value_type(operand->value), operand->shape);
  }
  put_port(writer, GRAPH_OUTPUTS, "y", problem->result_integer ? problem->result_integer : type, problem->result);
  for (const BenchOperand *operand = problem->operands; operand < end; operand++)
    if (operand->output) put_port(writer, GRAPH_OUTPUTS, operand->output, type, operand->shape);
  proto_end(writer, graph);
}

static void put_opset(ProtoWriter *writer, const char *domain, int version) {
  size_t opset = proto_begin(writer, MODEL_OPSETS);
  proto_put_string(writer, OPSET_DOMAIN, domain);
  proto_put_integer(writer, OPSET_VERSION, version);
  proto_end(writer, opset);
}

Failure problem_model(const Problem *problem, tercel_type type, uint8_t **model, size_t *size) {
  ProtoWriter writer = {0};
  proto_put_integer(&writer, MODEL_IR_VERSION, IR_VERSION);
  put_opset(&writer, "", OPSET);
  if (problem->domain) put_opset(&writer, problem->domain, 1);
  if (problem->earlier) put_opset(&writer, problem->earlier->domain, 1);
  put_graph(&writer, problem, type);
  *model = writer.data;
  *size = writer.size;
  return writer.has_failed ? text_of("the operator's weights are too large for a model in memory") : NULL;
}
