// Writes one operator as an ONNX model.
#include <stdlib.h>
#include <string.h>

#include "bench/operator.h"

enum { IR_VERSION = 11, OPSET = 23, ATTRIBUTE_IS_INT = 2, ATTRIBUTE_IS_INTS = 7, WIRE_NUMBER = 0, WIRE_BYTES = 2 };

// The numbers of the fields in onnx.proto.
enum { MODEL_IR_VERSION = 1, MODEL_GRAPH = 7, MODEL_OPSET = 8, OPSET_VERSION = 2 };
enum { GRAPH_NODE = 1, GRAPH_INITIALIZER = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12 };
enum { NODE_INPUT = 1, NODE_OUTPUT = 2, NODE_OP = 4, NODE_ATTRIBUTE = 5 };
enum { ATTRIBUTE_NAME = 1, ATTRIBUTE_INT = 3, ATTRIBUTE_INTS = 8, ATTRIBUTE_TYPE = 20 };
enum { TENSOR_DIMS = 1, TENSOR_TYPE = 2, TENSOR_NAME = 8, TENSOR_RAW_DATA = 9 };
enum { PORT_NAME = 1, PORT_TYPE = 2, TYPE_TENSOR = 1, TYPE_ELEMENT = 1, TYPE_SHAPE = 2, SHAPE_DIM = 1, DIM_VALUE = 1 };

typedef struct Message {
  uint8_t *data;
  size_t size;
} Message;

static void put_raw(Message *message, const void *bytes, size_t size) {
  if (!size) return;
  message->data = reallocate(message->data, message->size + size, 1);
  memcpy(message->data + message->size, bytes, size);
  message->size += size;
}

static void put_varint(Message *message, uint64_t number) {
  for (; number >= 0x80; number >>= 7) put_raw(message, &(uint8_t){(uint8_t)(number | 0x80)}, 1);
  put_raw(message, &(uint8_t){(uint8_t)number}, 1);
}

static void put_number(Message *message, unsigned field, int64_t number) {
  put_varint(message, field << 3 | WIRE_NUMBER);
  put_varint(message, (uint64_t)number);
}

static void put_bytes(Message *message, unsigned field, const void *bytes, size_t size) {
  put_varint(message, field << 3 | WIRE_BYTES);
  put_varint(message, size);
  put_raw(message, bytes, size);
}

static void put_text(Message *message, unsigned field, const char *text) {
  put_bytes(message, field, text, strlen(text));
}

// Frees the part.
static void put_part(Message *message, unsigned field, Message part) {
  put_bytes(message, field, part.data, part.size);
  free(part.data);
}

static Message holding_number(unsigned field, int64_t number) {
  Message message = {0};
  put_number(&message, field, number);
  return message;
}

static Message port_of(const char *name, tercel_type type, Shape shape) {
  Message dims = {0}, tensor = holding_number(TYPE_ELEMENT, type), any = {0}, port = {0};
  for (int axis = 0; axis < shape.rank; axis++)
    put_part(&dims, SHAPE_DIM, holding_number(DIM_VALUE, shape.sizes[axis]));
  put_part(&tensor, TYPE_SHAPE, dims);
  put_part(&any, TYPE_TENSOR, tensor);
  put_text(&port, PORT_NAME, name);
  put_part(&port, PORT_TYPE, any);
  return port;
}

static Message tensor_of(const Operand *operand) {
  Message tensor = holding_number(TENSOR_TYPE, tercel_value_type(operand->value));
  for (int axis = 0; axis < operand->shape.rank; axis++) put_number(&tensor, TENSOR_DIMS, operand->shape.sizes[axis]);
  put_text(&tensor, TENSOR_NAME, operand->name);
  put_bytes(&tensor, TENSOR_RAW_DATA, tercel_value_data(operand->value), tercel_value_bytes(operand->value));
  return tensor;
}

static Message attribute_of(Attribute attribute) {
  Message message = holding_number(ATTRIBUTE_TYPE, attribute.count ? ATTRIBUTE_IS_INTS : ATTRIBUTE_IS_INT);
  put_text(&message, ATTRIBUTE_NAME, attribute.name);
  if (!attribute.count) put_number(&message, ATTRIBUTE_INT, attribute.number);
  for (int i = 0; i < attribute.count; i++) put_number(&message, ATTRIBUTE_INTS, attribute.number);
  return message;
}

uint8_t *problem_model(const Problem *problem, tercel_type type, size_t *size) {
  Message node = {0}, graph = {0}, model = holding_number(MODEL_IR_VERSION, IR_VERSION);
  for (int i = 0; i < MAX_OPERANDS && problem->operands[i].name; i++) {
    const Operand *operand = &problem->operands[i];
    put_text(&node, NODE_INPUT, operand->name);
    if (operand->is_constant)
      put_part(&graph, GRAPH_INITIALIZER, tensor_of(operand));
    else
      put_part(&graph, GRAPH_INPUT, port_of(operand->name, tercel_value_type(operand->value), operand->shape));
  }
  put_text(&node, NODE_OUTPUT, "y");
  put_text(&node, NODE_OP, problem->op);
  for (size_t i = 0; i < COUNT_OF(problem->attributes) && problem->attributes[i].name; i++)
    put_part(&node, NODE_ATTRIBUTE, attribute_of(problem->attributes[i]));
  put_part(&graph, GRAPH_NODE, node);
  put_part(&graph, GRAPH_OUTPUT, port_of("y", type, problem->result));
  put_part(&model, MODEL_OPSET, holding_number(OPSET_VERSION, OPSET));
  put_part(&model, MODEL_GRAPH, graph);
  *size = model.size;
  return model.data;
}
