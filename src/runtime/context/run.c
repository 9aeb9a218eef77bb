// The life of a run: its start, the traversal of the graph, the wait for its end, and the clean-up after a failure.
#include "runtime/context/context.h"
#include "runtime/host_ops/host.h"

// Returns the node at which to go on. All that a traversal must remember is that node and the slots.
static int run_step(Context *context, const OnnxGraph *graph, int node) {
  run_check_cancelled(context);
  DispatchEntry *entry = dispatch_entry(context, graph, node);
  BoundVariant *bound = dispatch_choose(context, entry);
  bound_variant_count_call(context, bound);
  const Variant *variant = bound->variant;
  if (context->run.steps++ || variant->is_host_step) trace_invalidate(context);
  if (variant->is_host_step) {
    host_step_run(context, &graph->nodes[node], &entry->shared->alone, &entry->memo);
    return node + 1;
  }
  launch_segment(context, entry, bound);
  return variant->segment->end_node;
}

void run_nodes(Context *context, const OnnxGraph *graph) {
  for (int node = 0; node < graph->node_count;) node = run_step(context, graph, node);
}

static void enter_inputs(Context *context) {
  const Ports *ports = &context->session->inputs;
  for (int i = 0; i < ports->count; i++) {
    const Port *port = &ports->items[i];
    Value *value = context->bindings.inputs[i];
    if (!value && port->has_default) continue;
    if (!value && !port->declared.is_optional) fail(ERROR_ARGUMENT, "input '%s' is missing", port->name);
    slot_set(context, port->value, value ? value : context->absent, port->symbols);
  }
}

static void traverse(Context *context) {
  outputs_clear(context);
  bindings_drop_earlier(context);
  slots_unwind(context, 0);
  context->run.traversal++;
  context->run.steps = 0;
  trace_begin(context);
  outputs_set_encoded(context, false);
  growth_begin(context);
  enter_inputs(context);
  run_nodes(context, context->session->model->graph);
  outputs_deliver(context);
  trace_end(context);
}

static void finish_run(void *argument) {
  Context *context = argument;
  REQUIRE_ARGUMENT(context, "the context");
  session_require_own(context->session);
  if (!context->run.is_pending) return;
  context->run.is_pending = false;
  run_queue_wait(context);
  growth_commit(context);
  outputs_set_ready(context, true);
}

static void start_run(void *argument) {
  Context *context = argument;
  finish_run(context);
  run_check_cancelled(context);
  context->counters.runs++;
  atomic_bool *has_run = &context->session->has_run;
  if (!atomic_load_explicit(has_run, memory_order_relaxed)) atomic_store_explicit(has_run, true, memory_order_relaxed);
  outputs_set_ready(context, false);
  if (context->bindings.allocate) bindings_renew(context, context->trace.is_valid);
  if (!trace_replay(context)) traverse(context);
  run_queue_end_run(context);
  context->run.is_pending = true;
}

static void whole_run(void *context) {
  start_run(context);
  finish_run(context);
}

static void chain_run(void *argument) {
  Context *context = argument;
  context->run.is_pending = false;
  start_run(context);
}

static void wait_for_queue(void *context) { run_queue_wait(context); }

void run_forget(Context *context) {
  Error ignored;
  try_call(wait_for_queue, context, &ignored);
  context->run.is_pending = false;
  trace_invalidate(context);
  slots_unwind(context, 0);
  outputs_clear(context);
}

bool run_try(Context *context, RunPhase phase, Error *error) {
  static void (*const PHASES[])(void *context) = {
      [RUN_START] = start_run, [RUN_WAIT] = finish_run, [RUN_WHOLE] = whole_run, [RUN_CHAINED] = chain_run};
  if (try_call(PHASES[phase], context, error)) return true;
  if (!context || session_is_inherited(context->session)) return false;
  if (error->code == ERROR_MEMORY)
    context_trim(context); // or the sizes that failed would stay reserved
  else
    run_forget(context);
  return false;
}

void run_advance(Context *context, RunPhase phase) {
  Error error;
  if (!run_try(context, phase, &error)) rethrow(&error);
}

void run_profile(Context *context) {
  trace_invalidate(context);
  context->run.is_profiling = true;
  Error error;
  bool succeeded = run_try(context, RUN_WHOLE, &error);
  context->run.is_profiling = false;
  if (!succeeded) rethrow(&error);
}
