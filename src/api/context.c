// The public calls on contexts, and those that a user's operator makes during a run.
#include "runtime/context/context.h"
#include "api/api.h"
#include "runtime/host_ops/user.h"

typedef struct ContextArguments {
  Session *session;
  Context *context;
  const tercel_options *options;
  const char *name;
  Value *value;
} ContextArguments;

static void create(Arena *arena, void *argument, void *result) {
  const ContextArguments *call = argument;
  REQUIRE_ARGUMENT(call->session, "the session");
  *(Context **)result = context_create(arena, call->session, call->options);
}

tercel_error *tercel_context_create(tercel_session *session, const tercel_options *options, tercel_context **context) {
  if (context) *context = NULL;
  return api_create(create, &(ContextArguments){.session = session, .options = options}, context);
}

void tercel_context_release(tercel_context *context) {
  if (context && !session_is_inherited(context->session)) arena_destroy(context->arena);
}

void tercel_context_trim(tercel_context *context) {
  if (!context || session_is_inherited(context->session)) return;
  context_trim(context);
  dispatch_release_variants(context);
  variant_cache_trim(context->session->variants);
}

static void set_input(void *argument) {
  const ContextArguments *call = argument;
  REQUIRE_ARGUMENT(call->context, "the context");
  bindings_set_input(call->context, call->name, call->value);
}

tercel_error *tercel_context_set_input(tercel_context *context, const char *name, tercel_value *value) {
  return api_call(set_input, &(ContextArguments){.context = context, .name = name, .value = value});
}

static void set_output(void *argument) {
  const ContextArguments *call = argument;
  REQUIRE_ARGUMENT(call->context, "the context");
  bindings_set_output(call->context, call->name, call->value);
}

tercel_error *tercel_context_set_output(tercel_context *context, const char *name, tercel_value *value) {
  return api_call(set_output, &(ContextArguments){.context = context, .name = name, .value = value});
}

void tercel_context_set_allocator(tercel_context *context, tercel_allocator allocate, void *user) {
  bindings_set_allocator(context, allocate, user);
}

static tercel_error *advance(Context *context, RunPhase phase) {
  Error error;
  return run_try(context, phase, &error) ? NULL : api_error(&error);
}

tercel_error *tercel_context_run(tercel_context *context) { return advance(context, RUN_WHOLE); }
tercel_error *tercel_context_start(tercel_context *context) { return advance(context, RUN_START); }
tercel_error *tercel_context_wait(tercel_context *context) { return advance(context, RUN_WAIT); }

static void warm_up(Arena *scratch, void *argument) {
  const ContextArguments *call = argument;
  REQUIRE_ARGUMENT(call->context, "the context");
  context_warm_up(scratch, call->context, call->options);
}

tercel_error *tercel_context_warm_up(tercel_context *context, const tercel_options *options) {
  return api_call_with_scratch(warm_up, &(ContextArguments){.context = context, .options = options});
}

void tercel_context_set_cancelled(tercel_context *context, int is_cancelled) {
  if (context) run_set_cancelled(context, is_cancelled);
}

void tercel_context_set_progress(tercel_context *context, tercel_progress report, void *user) {
  if (context) run_progress_set_listener(context, (Progress){report, user});
}

const tercel_value *tercel_context_output(const tercel_context *context, size_t index) {
  return outputs_get(context, index);
}
tercel_value *tercel_context_take_output(tercel_context *context, size_t index) { return outputs_take(context, index); }

const tercel_value *tercel_call_input(const tercel_call *call, size_t index) {
  return index < (size_t)call->node->input_count ? call->inputs[index] : NULL;
}

const tercel_value *tercel_call_attribute(const tercel_call *call, const char *name) {
  const OnnxAttribute *attribute = onnx_attribute(call->node, name);
  return attribute ? call->attributes[attribute - call->node->attributes] : NULL;
}

void tercel_call_set_output(tercel_call *call, size_t index, tercel_value *value) {
  if (index < (size_t)call->node->output_count) value_assign(&call->outputs[index], value);
}
