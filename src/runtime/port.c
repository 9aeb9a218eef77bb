// Describes ports and checks values against them.
#include "runtime/port.h"

#include <stdio.h>
#include <string.h>

enum { NAMES_IN_A_MESSAGE = 16 };

static void name_open_axes(Port *port) {
  const OnnxType *type = &port->required;
  for (int axis = 0; axis < MAX_RANK; axis++) {
    bool is_declared = axis < type->rank;
    const char *symbol = is_declared && type->symbols[axis] ? type->symbols[axis] : "";
    port->symbols[axis] = is_declared && type->sizes[axis] >= 0 ? NULL : symbol;
  }
}

Ports ports_create(Arena *arena, const OnnxModel *model, const int *values, int count) {
  Ports ports = {count, NEW(arena, Port, count), {0}};
  for (int i = 0; i < count; i++) {
    const OnnxValue *value = &model->values.items[values[i]];
    Port *port = &ports.items[i];
    *port = (Port){.name = value->name, .value = values[i], .has_default = value->initializer};
    port->declared = port->required = value->type ? *value->type : (OnnxType){.rank = -1};
    name_open_axes(port);
    if (!table_get(&ports.by_name, port->name, strlen(port->name)))
      table_put(arena, &ports.by_name, port->name, strlen(port->name), port);
  }
  return ports;
}

Port *ports_find(const Ports *ports, const char *role, const char *name) {
  REQUIRE_ARGUMENT(name, "the name");
  Port *port = table_get(&ports->by_name, name, strlen(name));
  if (port) return port;
  char names[NAMES_IN_A_MESSAGE * 128] = "none";
  size_t length = 0;
  for (int i = 0, listed = 0; i < ports->count && listed <= NAMES_IN_A_MESSAGE; i++) {
    if (ports->items[i].has_default) continue;
    const char *next = listed++ < NAMES_IN_A_MESSAGE ? ports->items[i].name : "...";
    length += (size_t)snprintf(names + length, sizeof names - length, "%s%.100s", length ? ", " : "", next);
  }
  fail(ERROR_ARGUMENT, "the model has no %s '%s'; its %ss are: %s", role, name, role, names);
}

static TypeText required_shape_text(const OnnxType *type) {
  TypeText text = {""};
  size_t length = 0;
  for (int axis = 0; axis < type->rank; axis++) {
    char *at = text.chars + length;
    const char *comma = axis ? "," : "", *symbol = type->symbols[axis] ? type->symbols[axis] : "?";
    size_t room = sizeof text.chars - length;
    length += (size_t)(type->sizes[axis] >= 0 ? snprintf(at, room, "%s%lld", comma, (long long)type->sizes[axis])
                                              : snprintf(at, room, "%s%.20s", comma, symbol));
  }
  return text;
}

static void check_shape(const Port *port, const char *subject, const TensorType *given) {
  const OnnxType *type = &port->required;
  if (type->rank < 0) return;
  if (given->rank != type->rank)
    fail(ERROR_ARGUMENT, "%s '%s' must have rank %d, as in [%s], but is %s", subject, port->name, type->rank,
         required_shape_text(type).chars, tensor_type_text(given).chars);
  for (int axis = 0; axis < type->rank; axis++) {
    if (type->sizes[axis] < 0 || type->sizes[axis] == given->sizes[axis]) continue;
    bool is_declared = port->declared.rank >= 0 && port->declared.sizes[axis] >= 0;
    fail(ERROR_ARGUMENT, "%s '%s' must have size %lld on axis %d, as in the shape [%s] that %s fixes, but is %s",
         subject, port->name, (long long)type->sizes[axis], axis, required_shape_text(type).chars,
         is_declared ? "the model" : "the option shapes", tensor_type_text(given).chars);
  }
}

void port_fix_shape(Port *port, const FixedShape *shape) {
  if (port_kind(port) != TERCEL_TENSOR)
    fail(ERROR_ARGUMENT, "option shapes: input '%s' is a sequence or a map", port->name);
  TensorType given = {port->declared.element, shape->rank, {0}};
  memcpy(given.sizes, shape->sizes, sizeof given.sizes);
  port->required = port->declared;
  check_shape(port, "option shapes: input", &given);
  port->required.rank = shape->rank;
  memcpy(port->required.sizes, shape->sizes, sizeof shape->sizes);
  name_open_axes(port);
}

bool port_is_fixed_tensor(const Port *port) {
  const OnnxType *type = &port->required;
  if (port_kind(port) != TERCEL_TENSOR || type->is_optional || type->element == DT_NONE || type->rank < 0) return false;
  for (int axis = 0; axis < type->rank; axis++)
    if (type->sizes[axis] < 0) return false;
  return true;
}

void port_check_input(const Port *port, const Value *value) {
  const OnnxType *type = &port->required;
  if (value->kind == TERCEL_ABSENT && type->is_optional) return;
  if (value->kind != port_kind(port))
    fail(ERROR_ARGUMENT, "input '%s' must be a %s, but is %s", port->name, onnx_kind_name(type),
         value_text(value).chars);
  if (type->element != DT_NONE && value->type.element != type->element)
    fail(ERROR_ARGUMENT, "input '%s' must have the type %s, but is %s", port->name, dtype_name(type->element),
         value_text(value).chars);
  // As in ONNX Runtime, an input without axes takes any shape: programs pass [1], and files write [] for "unknown".
  if (value->kind == TERCEL_TENSOR && type->rank) check_shape(port, "input", &value->type);
}

tercel_kind port_kind(const Port *port) {
  return port->declared.is_sequence ? TERCEL_SEQUENCE : port->declared.key ? TERCEL_MAP : TERCEL_TENSOR;
}
