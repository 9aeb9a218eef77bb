// The public calls on sessions and their ports.
#include "api/api.h"
#include "compiler/variant_cache.h"
#include "runtime/supply.h"

static void open_session(Arena *arena, void *context, void *result) {
  static const tercel_options DEFAULTS;
  SessionSource *source = context;
  if (!source->options) source->options = &DEFAULTS;
  *(Session **)result = session_open(arena, source);
}

tercel_error *tercel_session_open(const char *path, const tercel_options *options, tercel_session **session) {
  if (session) *session = NULL;
  return api_create(open_session, &(SessionSource){.path = path, .options = options}, session);
}

tercel_error *tercel_session_open_memory(const void *bytes, size_t size, const tercel_options *options,
                                         tercel_session **session) {
  if (session) *session = NULL;
  return api_create(open_session, &(SessionSource){.bytes = {bytes, size}, .from_memory = true, .options = options},
                    session);
}

void tercel_session_release(tercel_session *session) { session_release(session); }

void tercel_session_settle(tercel_session *session) {
  if (!session_is_inherited(session)) variant_cache_settle(session->variants);
}

const char *tercel_session_provider(const tercel_session *session) { return session->device->provider; }

const tercel_port *tercel_session_input(const tercel_session *session, size_t index) {
  return index < (size_t)session->needed_inputs.count ? session->needed_inputs.items[index] : NULL;
}

const tercel_port *tercel_session_declared_input(const tercel_session *session, size_t index) {
  return index < (size_t)session->inputs.count ? &session->inputs.items[index] : NULL;
}

const tercel_port *tercel_session_output(const tercel_session *session, size_t index) {
  return index < (size_t)session->outputs.count ? &session->outputs.items[index] : NULL;
}

typedef struct SetWeightsArguments {
  Session *session;
  size_t count;
  const char *const *names;
  Value *const *values;
} SetWeightsArguments;

static void set_weights(void *context) {
  const SetWeightsArguments *call = context;
  REQUIRE_ARGUMENT(call->session, "the session");
  if (call->count) REQUIRE_ARGUMENT(call->names && call->values, "the list of names or values");
  session_replace_weights(call->session, call->count, call->names, call->values);
}

tercel_error *tercel_session_set_weights(tercel_session *session, size_t count, const char *const *names,
                                         tercel_value *const *values) {
  return api_call(set_weights, &(SetWeightsArguments){session, count, names, values});
}

typedef struct SynchronizeArguments {
  Session *session;
  void *stream;
} SynchronizeArguments;

static void synchronize(void *context) {
  const SynchronizeArguments *request = context;
  REQUIRE_ARGUMENT(request->session, "the session");
  session_require_own(request->session);
  Device *device = request->session->device;
  if (device->ops->synchronize) device->ops->synchronize(device, request->stream);
}

tercel_error *tercel_session_synchronize(tercel_session *session, void *stream) {
  return api_call(synchronize, &(SynchronizeArguments){session, stream});
}

static bool has_axis(const Port *port, int axis) { return axis >= 0 && axis < port->declared.rank; }

const char *tercel_port_name(const tercel_port *port) { return port->name; }

tercel_type tercel_port_type(const tercel_port *port) { return (tercel_type)port->declared.element; }

int tercel_port_rank(const tercel_port *port) { return port->declared.rank; }

int tercel_port_is_optional(const tercel_port *port) { return port->declared.is_optional; }

int tercel_port_has_default(const tercel_port *port) { return port->has_default; }

int64_t tercel_port_size(const tercel_port *port, int axis) {
  return has_axis(port, axis) ? port->declared.sizes[axis] : -1;
}

const char *tercel_port_symbol(const tercel_port *port, int axis) {
  return has_axis(port, axis) ? port->declared.symbols[axis] : NULL;
}

tercel_kind tercel_port_kind(const tercel_port *port) { return port_kind(port); }
tercel_type tercel_port_key_type(const tercel_port *port) { return (tercel_type)port->declared.key; }
