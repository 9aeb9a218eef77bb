// Finds room for a variant's weights, window and temporaries. The window lies at the end of the workspace.
#include "runtime/context/context.h"
#include "weights/store.h"

bool context_weights_are_current(const Context *context) {
  return context->weights_version == residency_version(weight_store_residency(context->session->weights));
}

void context_follow_evictions(Context *context) {
  if (context_weights_are_current(context)) return;
  run_queue_wait(context);
  context->weights_version = residency_version(weight_store_residency(context->session->weights));
  for (int i = 0; i < context->dispatch.entries.count; i++) {
    DispatchEntry *entry = context->dispatch.entries.items[i];
    for (int k = 0; k < entry->variant_count; k++) bound_variant_unbind(context, &entry->variants[k]);
  }
  trace_invalidate(context);
}

static void lay_out(Context *context, BoundVariant *bound) {
  bound_variant_unbind(context, bound);
  bound->weights.arena = arena_create();
  bound->weights.layout = weight_layout_create(bound->weights.arena, bound->variant->weights);
}

// False if another thread has evicted more meanwhile.
static bool divide(Context *context, BoundVariant *bound, WindowSize size) {
  lay_out(context, bound);
  BoundWeights *weights = &bound->weights;
  WeightLayout *layout = weights->layout;
  weights->layout = NULL;
  if (!weight_layout_divide(weights->arena, layout, bound->variant->weights, size)) return false;
  if (layout->phases.list.count)
    weights->stream = weight_stream_create(weights->arena, layout, context->device, context->queue.handle,
                                           run_queue_for_weights(context));
  weights->window_bytes = layout->phases.window;
  weights->layout = layout;
  return true;
}

void bound_weights_make_room(Context *context, BoundVariant *bound) {
  BoundWeights *weights = &bound->weights;
  size_t temporaries = bound->memory_plan->bytes;
  if (!weights->layout) {
    lay_out(context, bound);
    if (weights->layout->has_host_weights) weights->layout = NULL;
  }
  if (weights->layout && temporaries + weights->window_bytes <= context->memory.workspace_bytes) return;
  run_queue_wait(context);
  for (bool is_done = false; !is_done;) {
    WindowSize size = residency_make_room(bound->variant->weights, context->queue.handle, temporaries,
                                          context->memory.workspace_bytes);
    context_follow_evictions(context);
    is_done = (weights->layout && weights->window_bytes <= size.most_bytes) || divide(context, bound, size);
  }
  size_t bytes = temporaries + (size_t)weights->window_bytes;
  if (bytes > context->memory.workspace_bytes) memory_grow_workspace(context, bytes);
}

void bound_weights_bind(const Context *context, const BoundWeights *weights, Memory *buffers) {
  Memory window = {context->memory.workspace, context->memory.workspace_bytes - (size_t)weights->window_bytes};
  if (weights->stream) weights->stream->window = window;
  weight_layout_bind(weights->layout, window, buffers);
}
