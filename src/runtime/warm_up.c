// Prepares a context for given shapes by running it on zeros, with the caller's bindings set aside.
#include <string.h>

#include "runtime/context.h"

typedef struct WarmUp {
  Context *context;
  const tercel_options *options;
  Value **inputs, **outputs; // the caller's
  tercel_allocator allocate;
} WarmUp;

static void use_bindings(Context *context, Value **inputs, Value **outputs) {
  context_forget_run(context);
  context->bound_inputs = inputs;
  context->bound_outputs = outputs;
  context->is_paired = false;
}

static void restore(void *argument) {
  const WarmUp *warm_up = argument;
  use_bindings(warm_up->context, warm_up->inputs, warm_up->outputs);
  warm_up->context->progress = (Progress){0};
  warm_up->context->allocate = warm_up->allocate;
}

static Value *zeros(Arena *scratch, const Port *port, int rank, const int64_t *sizes) {
  TensorType type = tensor_type(port->declared.element, rank, sizes);
  Value *value = value_create(scratch, NULL, &type, 0);
  if (type.element != DT_STRING) memset(value->data, 0, value->bytes);
  port_check_input(port, value);
  return value;
}

static Value **stand_in_inputs(Arena *scratch, const WarmUp *warm_up) {
  const Ports *ports = &warm_up->context->session->inputs;
  Value **inputs = arena_copy(scratch, warm_up->inputs, (size_t)ports->count * sizeof(Value *));
  for (int i = 0; warm_up->options && i < warm_up->options->shapes.count; i++) {
    const FixedShape *shape = &warm_up->options->shapes.items[i];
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

static void run_on_stand_ins(Arena *scratch, void *argument) {
  WarmUp *warm_up = argument;
  Context *context = warm_up->context;
  REQUIRE_ARGUMENT(context, "the context");
  api_rethrow(tercel_context_wait(context));
  warm_up->inputs = context->bound_inputs;
  warm_up->outputs = context->bound_outputs;
  Value **inputs = stand_in_inputs(scratch, warm_up),
        **outputs = NEW(scratch, Value *, context->session->outputs.count);
  warm_up->allocate = context->allocate;
  arena_defer(scratch, restore, warm_up);
  tercel_context_set_allocator(context, NULL, context->allocator_state);
  use_bindings(context, inputs, outputs);
  if (warm_up->options) context->progress = warm_up->options->progress;
  progress_report(context->progress, "warm-up", 0, 1);
  api_rethrow(tercel_context_run(context));
  progress_report(context->progress, "warm-up", 1, 1);
}

static void run_in_scratch(void *warm_up) { with_scratch_arena(run_on_stand_ins, warm_up); }

tercel_error *tercel_context_warm_up(tercel_context *context, const tercel_options *options) {
  return api_call(run_in_scratch, &(WarmUp){.context = context, .options = options});
}
