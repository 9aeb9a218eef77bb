// Binds a variant to sizes and memory, and replays its recording.
#include <string.h>

#include "runtime/context/context.h"

enum { RUNS_OF_A_HOT_SHAPE = 16 };
enum { MOST_PREFETCHED_BYTES = 256 << 10 }; // more takes longer to copy than a second wait does

static int kernel_count(const Context *context, const Variant *variant) {
  const KernelInfo *kernels;
  return variant->program ? context->device->ops->kernels(variant->program, &kernels) : 0;
}

void bound_variant_unbind(const Context *context, BoundVariant *bound) {
  for (int i = 0; i < bound->instance_count; i++) {
    ShapeInstance *instance = &bound->instances[i];
    if (instance->recording) context->device->ops->recording_destroy(instance->recording);
    instance->recording = NULL;
    instance->workspace_version = 0;
  }
  arena_destroy(bound->weights.arena);
  bound->weights = (BoundWeights){0};
}

void bound_variant_clear(const Context *context, BoundVariant *bound) {
  bound_variant_unbind(context, bound);
  arena_destroy(bound->arena);
  *bound = (BoundVariant){.variant = bound->variant};
}

void bound_variant_count_call(const Context *context, BoundVariant *bound) {
  bound->calls = bound->traversal == context->run.traversal ? bound->calls + 1 : 1;
  bound->traversal = context->run.traversal;
}

static void prepare_first_launch(const Context *context, BoundVariant *bound) {
  if (bound->memory_plan) return;
  if (!bound->arena) bound->arena = arena_create();
  bound->instances = NEW(bound->arena, ShapeInstance, MAX_INSTANCES);
  bound->microseconds = NEW(bound->arena, double, kernel_count(context, bound->variant));
  bound->sample = NEW(bound->arena, double, kernel_count(context, bound->variant));
  bound->memory_plan = memory_plan_create(bound->arena, bound->variant->plan);
}

// Sizes that change with each run do not recur, so one recording is rebound to follow them.
static ShapeInstance *spare_instance(BoundVariant *bound) {
  const Variant *variant = bound->variant;
  if (variant->plan->sizes_change_each_run && bound->instance_count) return bound->instances;
  if (bound->instance_count < MAX_INSTANCES) {
    ShapeInstance *instance = &bound->instances[bound->instance_count];
    instance->sizes = NEW(bound->arena, int64_t, variant->size_count);
    instance->buffers = NEW(bound->arena, Memory, variant->plan->buffers.count);
    bound->instance_count++;
    return instance;
  }
  ShapeInstance *oldest = bound->instances;
  for (ShapeInstance *instance = bound->instances; instance < bound->instances + MAX_INSTANCES; instance++)
    if (instance->last_use < oldest->last_use) oldest = instance;
  return oldest;
}

static ShapeInstance *find_instance(const Context *context, BoundVariant *bound) {
  size_t size_bytes = (size_t)bound->variant->size_count * sizeof(int64_t);
  for (ShapeInstance *instance = bound->instances; instance < bound->instances + bound->instance_count; instance++)
    if (!size_bytes || !memcmp(instance->sizes, context->dispatch.sizes, size_bytes)) return instance;
  ShapeInstance *instance = spare_instance(bound);
  if (size_bytes) memcpy(instance->sizes, context->dispatch.sizes, size_bytes);
  instance->workspace_version = 0;
  bool may_get_hot = context->session->settings.specialize == SPECIALIZE_LAZY && !bound->variant->is_specialized &&
                     !bound->variant->plan->sizes_change_each_run;
  instance->runs_until_hot = may_get_hot && bound->variant->program ? RUNS_OF_A_HOT_SHAPE : 0;
  return instance;
}

// An instance keeps its offsets when the layout changes for other sizes: they still serve its own.
static void place_temporaries(Context *context, BoundVariant *bound, ShapeInstance *instance) {
  context_follow_evictions(context);
  if (instance->workspace_version == context->memory.version) return;
  instance->is_bound = false;
  memory_plan_fit(bound->memory_plan, instance->sizes);
  size_t bytes = bound->memory_plan->bytes + (size_t)bound->weights.window_bytes,
         held = context->memory.workspace_bytes;
  if (bytes > held &&
      (!residency_has_room(bound->variant->weights->residency, bytes, held) || !memory_may_take(context, bytes - held)))
    memory_plan_fit_tightly(bound->memory_plan, instance->sizes);
  bound_weights_make_room(context, bound);
  bound_weights_bind(context, &bound->weights, instance->buffers);
  memory_plan_bind(bound->memory_plan, context->memory.workspace, instance->buffers);
  instance->workspace_version = context->memory.version;
}

static void bind_buffer(ShapeInstance *instance, int buffer, const Value *tensor) {
  if (instance->buffers[buffer].block == tensor->data) return;
  instance->buffers[buffer] = value_memory(tensor);
  instance->is_bound = false;
}

static void bind_inputs(Context *context, const Variant *variant, ShapeInstance *instance) {
  for (int i = 0; i < variant->segment->inputs.count; i++) {
    const SegmentInput *input = &variant->segment->inputs.items[i];
    if (input->port < 0) continue;
    bool grows = slot_growth(context, input->value).layout.capacity;
    const Value *tensor = grows ? context->slots.items[input->value].value : slot_on_device(context, input->value);
    bind_buffer(instance, variant->input_buffers[input->port], tensor);
  }
}

static TensorType output_type(DType element, const Shape *shape, const int64_t *sizes) {
  TensorType type = {element, shape->rank, {0}};
  for (int axis = 0; axis < type.rank; axis++) {
    type.sizes[axis] = dim_evaluate(shape->dims[axis], sizes);
    CHECK(type.sizes[axis] >= 0);
  }
  return type;
}

static Value *counts_of(Context *context, const Segment *segment, bool on_device) {
  return slot_counts(context, segment->outputs.items[0].value, on_device, segment->counted_slots.count);
}

static void bind_outputs(Context *context, const Variant *variant, ShapeInstance *instance) {
  for (int i = 0; i < variant->segment->outputs.count; i++) {
    const SegmentOutput *output = &variant->segment->outputs.items[i];
    TensorType type = output_type(output->type, &output->bounds, instance->sizes);
    bool extends = variant->plan->buffers.items[variant->output_buffers[i]]->alias;
    Value *tensor = shape_has_data(&output->shape)
                        ? NULL
                        : (extends ? growth_extend : outputs_destination)(context, output->value, &type);
    if (!tensor) tensor = slot_result(context, output->value, true, &type);
    slot_set(context, output->value, tensor, variant->output_symbols[i]);
    bind_buffer(instance, variant->output_buffers[i], tensor);
  }
  if (variant->segment->counted_slots.count)
    bind_buffer(instance, variant->output_buffers[variant->segment->outputs.count],
                counts_of(context, variant->segment, true));
}

// Gives the outputs their sizes from data. What the host is about to read comes back with the counts, in one wait.
static void read_counts(Context *context, const Segment *segment) {
  const SegmentOutput *outputs = segment->outputs.items, *end = outputs + segment->outputs.count;
  trace_invalidate(context);
  Value *counts = counts_of(context, segment, false);
  run_queue_copy(context, counts, counts_of(context, segment, true));
  for (const SegmentOutput *output = outputs; output < end; output++)
    if (context->slots.items[output->value].value->bytes <= MOST_PREFETCHED_BYTES &&
        (output->value == segment->awaited_value || outputs_go_to_host(context, output->value)))
      slot_prefetch(context, output->value);
  run_queue_wait(context);
  for (int i = 0; i < segment->counted_slots.count; i++)
    context->dispatch.sizes[segment->counted_slots.items[i]] = ((const int64_t *)counts->data)[i];
  for (int i = 0; i < segment->rules.count; i++)
    if (dim_evaluate(segment->rules.items[i].slack, context->dispatch.sizes) < 0)
      fail(ERROR_MODEL, "%s", segment->rules.items[i].message);
  for (const SegmentOutput *output = outputs; output < end; output++) {
    if (!shape_has_data(&output->shape)) continue;
    TensorType type = output_type(output->type, &output->shape, context->dispatch.sizes);
    slot_shrink(context, output->value, &type);
  }
}

typedef struct RebindCall {
  const DeviceOps *ops;
  Recording *recording;
  Binding binding;
} RebindCall;

static void rebind(void *context) {
  const RebindCall *rebinding = context;
  rebinding->ops->rebind(rebinding->recording, rebinding->binding);
}

static void update_recording(Context *context, const BoundVariant *bound, ShapeInstance *instance) {
  const DeviceOps *ops = context->device->ops;
  Binding binding = {instance->sizes, instance->buffers, run_progress(context),
                     bound->weights.stream ? &bound->weights.stream->pauses : NULL};
  Error error;
  if (!instance->recording) {
    instance->recording = ops->record(context->queue.handle, bound->variant->program, binding);
    context->counters.recordings++;
  } else if (try_call(rebind, &(RebindCall){ops, instance->recording, binding}, &error)) {
    context->counters.rebinds++;
  } else {
    ops->recording_destroy(instance->recording); // it may be half updated
    instance->recording = NULL;
    rethrow(&error);
  }
  instance->is_bound = true;
}

static void add_kernel_times(const Context *context, BoundVariant *bound) {
  for (int i = kernel_count(context, bound->variant); i--;)
    bound->microseconds[i] = (bound->calls > 1 ? bound->microseconds[i] : 0) + bound->sample[i];
}

void launch_segment(Context *context, DispatchEntry *entry, BoundVariant *bound) {
  const Variant *variant = bound->variant;
  prepare_first_launch(context, bound);
  ShapeInstance *instance = bound->latest = find_instance(context, bound);
  instance->last_use = ++bound->clock;
  if (shape_instance_count_run(instance) && !dispatch_specialize(context, entry, bound))
    instance->runs_until_hot = RUNS_OF_A_HOT_SHAPE;
  place_temporaries(context, bound, instance);
  bind_inputs(context, variant, instance);
  bind_outputs(context, variant, instance);
  if (!variant->program) return;
  if (!instance->is_bound) update_recording(context, bound, instance);
  trace_add_launch(context, entry->shared, entry->version, instance);
  run_queue_launch(context, instance->recording, context->run.is_profiling ? bound->sample : NULL);
  if (context->run.is_profiling) add_kernel_times(context, bound);
  if (variant->segment->counted_slots.count) read_counts(context, variant->segment);
}
