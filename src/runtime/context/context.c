// Creates and destroys a context's parts.
#include "runtime/context/context.h"

void context_trim(Context *context) {
  run_forget(context);
  slots_trim(context);
  outputs_trim(context);
  dispatch_trim(context);
  memory_reset_workspace(context);
}

// Each part copes with not having been created.
static void destroy_context(void *argument) {
  Context *context = argument;
  context_trim(context);
  dispatch_release_variants(context);
  bindings_release(context);
  run_queue_close(context);
  session_release(context->session);
}

static RunSettings merged_settings(RunSettings defaults, RunSettings own) {
  if (own.replay) defaults.replay = own.replay;
  if (own.wait) defaults.wait = own.wait;
  if (own.memory_limit) defaults.memory_limit = own.memory_limit;
  return defaults;
}

Context *context_create(Arena *arena, Session *session, const tercel_options *options) {
  session_require_own(session);
  void *stream = options ? options->stream : NULL;
  if (stream && session_is_on_host(session)) fail(ERROR_ARGUMENT, "option stream: the cpu provider has no streams");
  Context *context = NEW(arena, Context, 1);
  *context = (Context){.arena = arena, .session = session_retain(session), .device = session->device};
  arena_defer(arena, destroy_context, context);
  context->settings = merged_settings(session->run_defaults, options ? options->run : (RunSettings){0});
  context->outputs_on_device = options && options->outputs_on_device;
  context->absent = value_create_absent(arena);
  memory_reset_workspace(context);
  bindings_replace(context, bindings_create(arena, session));
  outputs_create(context);
  growth_create(context);
  slots_create(context);
  run_queue_open(context, stream);
  return context;
}
