// Orders the copies of streamed weights and the kernels that read them, on two queues.
#include "weights/streaming.h"

WeightLayout *weight_layout_create(Arena *arena, const PlanWeights *weights) {
  const Plan *plan = weights->plan;
  WeightLayout *layout = NEW(arena, WeightLayout, 1);
  *layout = (WeightLayout){.plan = plan, .homes = NEW(arena, WeightHome, plan->buffers.count)};
  for (int i = 0; i < plan->buffers.count; i++) {
    if (weights->places[i]) layout->homes[i] = residency_hold(arena, weights->places[i]);
    layout->has_host_weights |= layout->homes[i].is_on_host;
  }
  return layout;
}

bool weight_layout_divide(Arena *arena, WeightLayout *layout, const PlanWeights *weights, WindowSize size) {
  if (!layout->has_host_weights) return true;
  const Plan *plan = layout->plan;
  bool *is_copied = NEW(arena, bool, plan->buffers.count);
  for (int i = 0; i < plan->buffers.count; i++) is_copied[i] = layout->homes[i].is_on_host && !weights->is_sparse[i];
  if (phases_least_window(arena, plan, is_copied) > size.most_bytes) return false;
  layout->phases = phases_divide(arena, plan, is_copied, size.phase_bytes, size.most_bytes);
  return true;
}

static Memory in_window(const WeightLayout *layout, Memory window, int buffer) {
  return (Memory){window.block, window.offset + (size_t)layout->phases.offsets[buffer]};
}

void weight_layout_bind(const WeightLayout *layout, Memory window, Memory *buffers) {
  for (int i = 0; i < layout->plan->buffers.count; i++) {
    if (layout->plan->buffers.items[i]->kind != BUFFER_WEIGHT) continue;
    bool is_copied = layout->phases.list.count && layout->phases.is_copied[i];
    buffers[i] = is_copied ? in_window(layout, window, i) : layout->homes[i].memory;
  }
}

static void copy_phase(const WeightStream *stream, const Phase *phase) {
  const WeightLayout *layout = stream->layout;
  for (int i = 0; i < phase->copies.count; i++) {
    int id = phase->copies.items[i];
    stream->ops->fetch(stream->copies, in_window(layout, stream->window, id), layout->homes[id].memory,
                       buffer_bytes(layout->plan->buffers.items[id], NULL));
  }
}

// Pause 0 comes before the first step, and pause n + 1 before phase n. All earlier kernels have then been enqueued, and
// they are all that the copies of this phase or of an early next one must wait for.
static void before_phase(void *context, int pause) {
  const WeightStream *stream = context;
  const Phase *phases = stream->layout->phases.list.items, *phase = pause ? &phases[pause - 1] : NULL;
  stream->ops->follow(stream->copies, stream->kernels);
  if (phase && !phase->is_early) copy_phase(stream, phase);
  if (phase) stream->ops->follow(stream->kernels, stream->copies);
  if (pause < stream->layout->phases.list.count && phases[pause].is_early) copy_phase(stream, &phases[pause]);
}

WeightStream *weight_stream_create(Arena *arena, const WeightLayout *layout, const Device *device, Queue *kernels,
                                   Queue *copies) {
  int count = layout->phases.list.count, *steps = NEW(arena, int, count + 1);
  for (int i = 0; i < count; i++) steps[i + 1] = layout->phases.list.items[i].first_step;
  WeightStream *stream = NEW(arena, WeightStream, 1);
  *stream =
      (WeightStream){{count + 1, steps, before_phase, stream}, layout, device->ops->streaming, kernels, copies, {0}};
  return stream;
}
