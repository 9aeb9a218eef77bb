// Prepares a context for given shapes by running it on zeros, with the caller's bindings set aside.
#include <string.h>

#include "runtime/context/context.h"

static Value *zeros(Arena *scratch, const Port *port, int rank, const int64_t *sizes) {
  TensorType type = tensor_type(port->declared.element, rank, sizes);
  Value *value = value_create(scratch, NULL, &type, 0);
  if (type.element != DT_STRING) memset(value->data, 0, value->bytes);
  port_check_input(port, value);
  return value;
}

// Inputs that `options` gives a shape, or that have no bound value, become zeros.
static Value **warm_up_inputs(Arena *scratch, const Context *context, const tercel_options *options) {
  const Ports *ports = &context->session->inputs;
  Value **inputs = arena_copy(scratch, context->bindings.inputs, (size_t)ports->count * sizeof(Value *));
  for (int i = 0; options && i < options->shapes.count; i++) {
    const FixedShape *shape = &options->shapes.items[i];
    const Port *port = ports_find(ports, "input", shape->input);
    inputs[port - ports->items] = zeros(scratch, port, shape->rank, shape->sizes);
  }
  for (int i = 0; i < ports->count; i++) {
    const Port *port = &ports->items[i];
    if (inputs[i] || port->has_default || port->declared.is_optional) continue;
    if (!port_is_fixed_tensor(port))
      fail(ERROR_ARGUMENT, "to warm up, input '%s' needs a bound value or an entry in the option shapes", port->name);
    inputs[i] = zeros(scratch, port, port->required.rank, port->required.sizes);
  }
  return inputs;
}

typedef struct SavedBindings {
  Context *context;
  Bindings bindings;
} SavedBindings;

static void restore(void *argument) {
  const SavedBindings *saved = argument;
  bindings_replace(saved->context, saved->bindings);
  run_progress_set_warm_up(saved->context, (Progress){0});
}

void context_warm_up(Arena *scratch, Context *context, const tercel_options *options) {
  run_advance(context, RUN_WAIT);
  Bindings temporary = bindings_create(scratch, context->session);
  temporary.inputs = warm_up_inputs(scratch, context, options);
  arena_defer(scratch, restore,
              arena_copy(scratch, &(SavedBindings){context, context->bindings}, sizeof(SavedBindings)));
  bindings_set_allocator(context, NULL, NULL); // so that the saved bindings hold nothing that the allocator gave
  bindings_replace(context, temporary);
  Progress progress = options ? options->progress : (Progress){0};
  run_progress_set_warm_up(context, progress);
  progress_report(progress, "warm-up", 0, 1);
  run_advance(context, RUN_WHOLE);
  // The run may have asked for a variant that suits these shapes better, which needs its memory and recording too.
  variant_cache_settle(context->session->variants);
  if (dispatch_is_stale(context)) run_advance(context, RUN_WHOLE);
  progress_report(progress, "warm-up", 1, 1);
}
