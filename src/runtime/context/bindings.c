// Binds the caller's values to ports, and asks the caller's allocator for outputs.
#include "runtime/context/context.h"

Bindings bindings_create(Arena *arena, const Session *session) {
  Bindings bindings = {.inputs = NEW(arena, Value *, session->inputs.count)};
  bindings.outputs = NEW(arena, Value *, session->outputs.count);
  bindings.sources = NEW(arena, OutputSource, session->outputs.count);
  return bindings;
}

void bindings_replace(Context *context, Bindings bindings) {
  run_forget(context);
  context->bindings = bindings;
  growth_unpair(context);
}

void bindings_release(Context *context) {
  values_release(context->bindings.inputs, context->session->inputs.count);
  values_release(context->bindings.outputs, context->session->outputs.count);
}

static void check_device(const Context *context, const char *name, const Value *value) {
  for (int64_t i = 0; value->kind == TERCEL_SEQUENCE && i < value->count; i++)
    check_device(context, name, value_items(value)[i]);
  if (value->device && !sessions_share_memory(value->device, context->session))
    fail(ERROR_ARGUMENT, "the value for '%s' is on %s device %d, but the session is on %s device %d", name,
         value->device->device->provider, value->device->settings.device, context->device->provider,
         context->session->settings.device);
}

// A run in progress holds its own references, so the old value may go.
static void bind(Context *context, Value **place, Value *value) {
  if (*place == value) return;
  trace_invalidate(context);
  if (context->growth.is_paired &&
      (bindings_overlap_output(context, *place) || bindings_overlap_output(context, value)))
    growth_unpair(context);
  value_assign(place, value);
}

void bindings_set_input(Context *context, const char *name, Value *value) {
  const Ports *ports = &context->session->inputs;
  const Port *port = ports_find(ports, "input", name);
  if (value) {
    port_check_input(port, value);
    check_device(context, port->name, value);
  }
  bind(context, &context->bindings.inputs[port - ports->items], value);
}

static void bind_output(Context *context, int port, Value *value) {
  const char *name = context->session->outputs.items[port].name;
  if (value && value->kind != TERCEL_TENSOR)
    fail(ERROR_ARGUMENT, "only a tensor can be bound to output '%s', not %s", name, value_text(value).chars);
  if (value) check_device(context, name, value);
  if (context->bindings.outputs[port] != value) growth_unpair(context);
  bind(context, &context->bindings.outputs[port], value);
  context->bindings.sources[port] = OUTPUT_BOUND;
}

void bindings_set_output(Context *context, const char *name, Value *value) {
  const Ports *ports = &context->session->outputs;
  bind_output(context, (int)(ports_find(ports, "output", name) - ports->items), value);
}

void bindings_set_allocator(Context *context, tercel_allocator allocate, void *state) {
  bindings_renew(context, false);
  bindings_drop_earlier(context);
  context->bindings.allocate = allocate;
  context->bindings.allocator_state = state;
}

void bindings_check_output(const Context *context, int port, const Value *result) {
  const char *name = context->session->outputs.items[port].name;
  const Value *bound = context->bindings.outputs[port];
  AppendLayout growth = bound->growth;
  TensorType type = bound->type;
  if (growth.capacity) type.sizes[growth.axis] = result->type.sizes[growth.axis];
  if (result->kind != TERCEL_TENSOR || !tensor_type_same(&type, &result->type))
    fail(ERROR_ARGUMENT, "output '%s' is %s, but the value bound to it is %s", name, value_text(result).chars,
         value_text(bound).chars);
  if (growth.capacity && type.sizes[growth.axis] > growth.capacity)
    fail(ERROR_ARGUMENT, "output '%s' is %s, but the value bound to it has a capacity of %lld on axis %d", name,
         value_text(result).chars, (long long)growth.capacity, growth.axis);
}

Value *bindings_output(Context *context, int port, const TensorType *type) {
  Value **bound = &context->bindings.outputs[port];
  OutputSource *source = &context->bindings.sources[port];
  if (!context->bindings.allocate || *source == OUTPUT_ALLOCATED_NOW || (*bound && *source == OUTPUT_BOUND))
    return *bound;
  if (session_is_on_host(context->session)) memory_require_room(context, tensor_bytes(type));
  Value *given = context->bindings.allocate(context->bindings.allocator_state, (size_t)port, (tercel_type)type->element,
                                            type->rank, type->sizes);
  if (given != *bound) bind_output(context, port, given);
  *source = OUTPUT_ALLOCATED_NOW;
  if (given && given->device) memory_require_room(context, 0);
  return given;
}

void bindings_renew(Context *context, bool has_same_shapes) {
  for (int port = 0; port < context->session->outputs.count; port++)
    if (context->bindings.sources[port] == OUTPUT_ALLOCATED_NOW)
      context->bindings.sources[port] = OUTPUT_ALLOCATED_EARLIER;
  for (int port = 0; has_same_shapes && port < context->session->outputs.count; port++)
    bindings_output(context, port, &context->outputs.values[port]->type);
}

void bindings_drop_earlier(Context *context) {
  for (int port = 0; port < context->session->outputs.count; port++)
    if (context->bindings.sources[port] == OUTPUT_ALLOCATED_EARLIER) bind_output(context, port, NULL);
}

bool bindings_overlap_output(const Context *context, const Value *value) {
  for (int i = 0; i < context->session->outputs.count; i++)
    if (context->bindings.outputs[i] && values_overlap(context->bindings.outputs[i], value)) return true;
  return false;
}
