// The public calls on contexts: binding, and the start and end of a run.
#include "runtime/context.h"

#include "runtime/station.h"

static void wait_for_queue(void *context) { context_wait(context); }

static void drain(Context *context) {
  Error ignored;
  try_call(wait_for_queue, context, &ignored);
  context->is_pending = false;
}

static void release_all(Value **values, int count) {
  for (int i = 0; values && i < count; i++) value_assign(&values[i], NULL);
}

// Frees the memory that only makes later runs faster.
static void trim(Context *context) {
  Device *device = context->session->device;
  slots_trim(context);
  release_all(context->output_copies, context->session->outputs.count);
  for (int i = 0; i < context->stations.count; i++) {
    Station *station = context->stations.items[i];
    for (int k = 0; k < station->use_count; k++) use_clear(context, &station->uses[k]);
  }
  if (context->block) device->ops->release(device, context->block);
  context->block = NULL;
  context->block_bytes = 0;
  context->block_version++;
}

void context_forget_run(Context *context) {
  drain(context);
  context->tape.is_valid = false;
  slots_unwind(context, 0);
  outputs_clear(context);
}

static void destroy_context(void *argument) {
  Context *context = argument;
  Session *session = context->session;
  context_forget_run(context);
  trim(context);
  stations_destroy(context);
  release_all(context->bound_inputs, session->inputs.count);
  release_all(context->bound_outputs, session->outputs.count);
  if (context->queue) context->device->ops->queue_destroy(context->queue);
  session_release(session);
}

typedef struct Creation {
  Session *session;
  const tercel_options *options;
} Creation;

static void take_settings(Context *context, const tercel_options *options) {
  RunSettings *settings = &context->settings, own = options ? options->run : (RunSettings){0};
  *settings = context->session->run_defaults;
  if (own.replay) settings->replay = own.replay;
  if (own.wait) settings->wait = own.wait;
  if (own.memory_limit) settings->memory_limit = own.memory_limit;
  context->outputs_on_device = options && options->outputs_on_device;
  QueueStyle style = {(WaitStyle)MAX(settings->wait - 1, WAIT_AUTO), settings->replay == REPLAY_OFF};
  if (context->device->ops->queue_set_style) context->device->ops->queue_set_style(context->queue, style);
}

static void create_context(Arena *arena, void *argument, void *result) {
  const Creation *creation = argument;
  Session *session = creation->session;
  REQUIRE_ARGUMENT(session, "the session");
  session_require_own(session);
  void *stream = creation->options ? creation->options->stream : NULL;
  if (stream && session_is_on_host(session)) fail(ERROR_ARGUMENT, "option stream: the cpu provider has no streams");
  Context *context = NEW(arena, Context, 1);
  *context = (Context){.arena = arena, .session = session_retain(session), .device = session->device};
  context->block_version = 1;
  arena_defer(arena, destroy_context, context);
  context->bound_inputs = NEW(arena, Value *, session->inputs.count);
  context->bound_outputs = NEW(arena, Value *, session->outputs.count);
  context->answers = NEW(arena, Answer, session->outputs.count);
  context->outputs = NEW(arena, Value *, session->outputs.count);
  context->output_copies = NEW(arena, Value *, session->outputs.count);
  context->lengths = NEW(arena, int64_t, session->outputs.count);
  context->slots = NEW(arena, Slot, session->model->values.count);
  for (int i = session->outputs.count; i--;) context->slots[session->outputs.items[i].value].output = i + 1;
  context->absent = value_create_absent(arena);
  context->has_callers_stream = stream != NULL;
  context->queue = session->device->ops->queue_create(session->device, stream);
  if (stream) session_follow_stream(session, arena, stream);
  take_settings(context, creation->options);
  *(Context **)result = context;
}

tercel_error *tercel_context_create(tercel_session *session, const tercel_options *options, tercel_context **context) {
  if (context) *context = NULL;
  return api_create(create_context, &(Creation){session, options}, context);
}

void tercel_context_release(tercel_context *context) {
  if (context && !session_is_inherited(context->session)) arena_destroy(context->arena);
}

void tercel_context_trim(tercel_context *context) {
  if (!context || session_is_inherited(context->session)) return;
  context_forget_run(context);
  trim(context);
}

typedef struct Assignment {
  Context *context;
  const char *name;
  Value *value;
} Assignment;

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
  context->tape.is_valid = false;
  context->is_paired =
      context->is_paired && !overlaps_an_output(context, *place) && !overlaps_an_output(context, value);
  value_assign(place, value);
}

static void bind_input(void *argument) {
  const Assignment *set = argument;
  Context *context = set->context;
  REQUIRE_ARGUMENT(context, "the context");
  const Ports *ports = &context->session->inputs;
  const Port *port = ports_find(ports, "input", set->name);
  if (set->value) {
    port_check_input(port, set->value);
    check_device(context, port->name, set->value);
  }
  bind(context, &context->bound_inputs[port - ports->items], set->value);
}

void context_bind_output(Context *context, int port, Value *value) {
  const char *name = context->session->outputs.items[port].name;
  if (value && value->kind != TERCEL_TENSOR)
    fail(ERROR_ARGUMENT, "only a tensor can be bound to output '%s', not %s", name, value_text(value).chars);
  if (value) check_device(context, name, value);
  context->is_paired &= context->bound_outputs[port] == value;
  bind(context, &context->bound_outputs[port], value);
  context->answers[port] = ANSWER_NONE;
}

static void bind_output(void *argument) {
  const Assignment *set = argument;
  REQUIRE_ARGUMENT(set->context, "the context");
  const Ports *ports = &set->context->session->outputs;
  context_bind_output(set->context, (int)(ports_find(ports, "output", set->name) - ports->items), set->value);
}

void tercel_context_set_allocator(tercel_context *context, tercel_allocator allocate, void *user) {
  outputs_renew(context, false);
  outputs_drop_earlier(context);
  context->allocate = allocate;
  context->allocator_state = user;
}

tercel_error *tercel_context_set_input(tercel_context *context, const char *name, tercel_value *value) {
  return api_call(bind_input, &(Assignment){context, name, value});
}

tercel_error *tercel_context_set_output(tercel_context *context, const char *name, tercel_value *value) {
  return api_call(bind_output, &(Assignment){context, name, value});
}

static void enter_inputs(Context *context) {
  const Ports *ports = &context->session->inputs;
  for (int i = 0; i < ports->count; i++) {
    const Port *port = &ports->items[i];
    Value *value = context->bound_inputs[i];
    if (!value && port->has_default) continue;
    if (!value && !port->declared.is_optional) fail(ERROR_ARGUMENT, "input '%s' is missing", port->name);
    slot_set(context, port->value, value ? value : context->absent, port->symbols);
  }
}

static void walk(Context *context) {
  Tape *tape = &context->tape;
  outputs_clear(context);
  outputs_drop_earlier(context);
  slots_unwind(context, 0);
  context->walk++;
  context->steps = 0;
  tape->is_valid = true;
  tape->transfers.count = 0;
  tape->recording = NULL;
  context->has_growth = context->has_stand_ins = false;
  growth_pair_bindings(context);
  enter_inputs(context);
  execute_nodes(context, context->session->model->graph);
  outputs_deliver(context);
  tape->is_valid &= tape->recording && !context->has_growth;
}

// The run that makes a shape hot walks the graph, and so does the first after a new variant has appeared.
static bool tape_serves(const Tape *tape) {
  return tape->is_valid && atomic_load_explicit(tape->site_version, memory_order_relaxed) == tape->version &&
         (!tape->runs_until_hot || *tape->runs_until_hot > 1);
}

static void play_tape(Context *context) {
  const Tape *tape = &context->tape;
  const Device *device = context->device;
  context->is_busy = true;
  int next = 0;
  while (next < tape->transfers_before) transfer_enqueue(device, context->queue, &tape->transfers.items[next++]);
  device->ops->replay(tape->recording);
  while (next < tape->transfers.count) transfer_enqueue(device, context->queue, &tape->transfers.items[next++]);
  context->counters.replays += context->settings.replay != REPLAY_OFF;
  if (tape->runs_until_hot) --*tape->runs_until_hot;
}

static void finish_run(void *argument) {
  Context *context = argument;
  REQUIRE_ARGUMENT(context, "the context");
  session_require_own(context->session);
  if (!context->is_pending) return;
  context->is_pending = false;
  context_wait(context);
  growth_commit(context);
  context->has_outputs = true;
}

static void start_run(void *argument) {
  Context *context = argument;
  finish_run(context);
  context_heed_cancellation(context);
  context->counters.runs++;
  atomic_bool *has_run = &context->session->has_run;
  if (!atomic_load_explicit(has_run, memory_order_relaxed)) atomic_store_explicit(has_run, true, memory_order_relaxed);
  context->has_outputs = false;
  if (context->allocate) outputs_renew(context, context->tape.is_valid);
  if (tape_serves(&context->tape))
    play_tape(context);
  else
    walk(context);
  context->is_busy |= context->has_callers_stream;
  context->is_pending = true;
}

static void whole_run(void *context) {
  start_run(context);
  finish_run(context);
}

static tercel_error *advance(Context *context, void (*body)(void *context)) {
  Error error;
  if (try_call(body, context, &error)) return NULL;
  if (!context || session_is_inherited(context->session)) return api_error(&error);
  context_forget_run(context);
  if (error.code == ERROR_MEMORY) trim(context); // or the sizes that failed would stay reserved
  return api_error(&error);
}

tercel_error *tercel_context_run(tercel_context *context) { return advance(context, whole_run); }
tercel_error *tercel_context_start(tercel_context *context) { return advance(context, start_run); }
tercel_error *tercel_context_wait(tercel_context *context) { return advance(context, finish_run); }

void tercel_context_set_cancelled(tercel_context *context, int is_cancelled) {
  if (context) atomic_store_explicit(&context->is_cancelled, is_cancelled, memory_order_relaxed);
}

tercel_error *context_profile(Context *context) {
  context->tape.is_valid = false;
  context->is_profiling = true;
  tercel_error *error = tercel_context_run(context);
  context->is_profiling = false;
  return error;
}

const tercel_value *tercel_context_output(const tercel_context *context, size_t index) {
  return context->has_outputs && index < (size_t)context->session->outputs.count ? context->outputs[index] : NULL;
}

tercel_value *tercel_context_take_output(tercel_context *context, size_t index) {
  if (!tercel_context_output(context, index)) return NULL;
  Value *output = context->outputs[index];
  if (output == context->bound_outputs[index]) return value_retain(output);
  context->tape.is_valid = false; // the next run must find other memory
  output->is_private = false;
  return value_retain(output);
}
