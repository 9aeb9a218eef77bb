// Binds a variant to sizes and memory, and replays its recording.
#include <string.h>

#include "runtime/station.h"
#include "weights/store.h"

enum { RUNS_OF_A_HOT_SHAPE = 16 };

static int kernel_count(const Context *context, const Variant *variant) {
  const KernelInfo *kernels;
  return variant->program ? context->device->ops->kernels(variant->program, &kernels) : 0;
}

static void prepare_use(const Context *context, Use *use) {
  if (use->layout) return;
  if (!use->arena) use->arena = arena_create();
  use->instances = NEW(use->arena, Instance, MAX_INSTANCES);
  use->microseconds = NEW(use->arena, double, kernel_count(context, use->variant));
  use->sample = NEW(use->arena, double, kernel_count(context, use->variant));
  use->layout = layout_create(use->arena, use->variant->plan);
}

// Sizes that grow do not come back, so one recording follows them.
static Instance *spare_instance(Use *use) {
  const Variant *variant = use->variant;
  if (variant->plan->sizes_change_each_run && use->instance_count) return use->instances;
  if (use->instance_count < MAX_INSTANCES) {
    Instance *instance = &use->instances[use->instance_count];
    instance->sizes = NEW(use->arena, int64_t, variant->size_count);
    instance->buffers = arena_copy(use->arena, variant->weights, (size_t)variant->plan->buffers.count * sizeof(Memory));
    use->instance_count++;
    return instance;
  }
  Instance *oldest = use->instances;
  for (Instance *instance = use->instances; instance < use->instances + MAX_INSTANCES; instance++)
    if (instance->last_use < oldest->last_use) oldest = instance;
  return oldest;
}

static Instance *find_instance(const Context *context, Use *use) {
  size_t size_bytes = (size_t)use->variant->size_count * sizeof(int64_t);
  for (Instance *instance = use->instances; instance < use->instances + use->instance_count; instance++)
    if (!size_bytes || !memcmp(instance->sizes, context->sizes, size_bytes)) return instance;
  Instance *instance = spare_instance(use);
  if (size_bytes) memcpy(instance->sizes, context->sizes, size_bytes);
  instance->block_version = 0;
  bool may_get_hot = context->session->settings.specialize == SPECIALIZE_LAZY && !use->variant->is_specialized &&
                     !use->variant->plan->sizes_change_each_run;
  instance->runs_until_hot = may_get_hot && use->variant->program ? RUNS_OF_A_HOT_SHAPE : 0;
  return instance;
}

static void grow_block(Context *context, size_t bytes) {
  Device *device = context->session->device;
  context_wait(context);
  if (context->block) device->ops->release(device, context->block);
  context->block = NULL;
  context->block_bytes = 0;
  context->block_version++;
  context_require_room(context, bytes);
  weights_require_room(context->session->weights, 0, bytes);
  context->block = device->ops->allocate(device, bytes);
  context->block_bytes = bytes;
  context->counters.allocations++;
}

// An instance keeps its offsets when the layout changes for other sizes: they still serve its own.
static void place_temporaries(Context *context, const Use *use, Instance *instance) {
  if (instance->block_version == context->block_version) return;
  instance->is_bound = false;
  layout_fit(use->layout, instance->sizes);
  if (use->layout->bytes > context->block_bytes &&
      (!weights_leave_room(context->session->weights, use->layout->bytes) ||
       !context_may_take(context, use->layout->bytes - context->block_bytes)))
    layout_fit_tightly(use->layout, instance->sizes);
  if (use->layout->bytes > context->block_bytes) grow_block(context, use->layout->bytes);
  layout_bind(use->layout, context->block, instance->buffers);
  instance->block_version = context->block_version;
}

static void bind_buffer(Instance *instance, int buffer, const Value *tensor) {
  if (instance->buffers[buffer].block == tensor->data) return;
  instance->buffers[buffer] = value_memory(tensor);
  instance->is_bound = false;
}

static void bind_inputs(Context *context, const Variant *variant, Instance *instance) {
  for (int i = 0; i < variant->segment->inputs.count; i++) {
    const SegmentInput *input = &variant->segment->inputs.items[i];
    if (input->port < 0) continue;
    bool grows = slot_growth(context, input->value).layout.capacity;
    const Value *tensor = grows ? context->slots[input->value].value : slot_on_device(context, input->value);
    bind_buffer(instance, variant->input_buffers[input->port], tensor);
  }
}

static void bind_outputs(Context *context, const Variant *variant, Instance *instance) {
  for (int i = 0; i < variant->segment->outputs.count; i++) {
    const SegmentOutput *output = &variant->segment->outputs.items[i];
    TensorType type = {output->type, output->shape.rank, {0}};
    for (int axis = 0; axis < type.rank; axis++) {
      type.sizes[axis] = dim_evaluate(output->shape.dims[axis], instance->sizes);
      CHECK(type.sizes[axis] >= 0);
    }
    bool extends = variant->plan->buffers.items[variant->output_buffers[i]]->alias;
    Value *tensor = (extends ? growth_extend : context_direct_output)(context, output->value, &type);
    if (!tensor) tensor = slot_result(context, output->value, true, &type);
    slot_set(context, output->value, tensor, variant->output_symbols[i]);
    bind_buffer(instance, variant->output_buffers[i], tensor);
  }
}

typedef struct Rebinding {
  const DeviceOps *ops;
  Recording *recording;
  Binding binding;
} Rebinding;

static void rebind(void *context) {
  const Rebinding *rebinding = context;
  rebinding->ops->rebind(rebinding->recording, rebinding->binding);
}

static void update_recording(Context *context, const Program *program, Instance *instance) {
  const DeviceOps *ops = context->device->ops;
  Binding binding = {instance->sizes, instance->buffers};
  Error error;
  if (!instance->recording) {
    instance->recording = ops->record(context->queue, program, binding);
    context->counters.recordings++;
  } else if (try_call(rebind, &(Rebinding){ops, instance->recording, binding}, &error)) {
    context->counters.rebinds++;
  } else {
    ops->recording_destroy(instance->recording); // it may be half updated
    instance->recording = NULL;
    rethrow(&error);
  }
  instance->is_bound = true;
}

static void profile(Context *context, Use *use, Recording *recording) {
  context->device->ops->profile(recording, use->sample);
  for (int i = kernel_count(context, use->variant); i--;)
    use->microseconds[i] = (use->calls > 1 ? use->microseconds[i] : 0) + use->sample[i];
}

static void note_on_tape(Context *context, const Station *station, Instance *instance) {
  Tape *tape = &context->tape;
  tape->transfers_before = tape->transfers.count;
  tape->recording = instance->recording;
  tape->site_version = &station->site->version;
  tape->version = station->version;
  tape->runs_until_hot = instance->runs_until_hot ? &instance->runs_until_hot : NULL;
}

void launch_segment(Context *context, Station *station, Use *use) {
  const Variant *variant = use->variant;
  prepare_use(context, use);
  Instance *instance = use->latest = find_instance(context, use);
  instance->last_use = ++use->clock;
  if (instance->runs_until_hot && !--instance->runs_until_hot && !station_specialize(context, station, use))
    instance->runs_until_hot = RUNS_OF_A_HOT_SHAPE;
  place_temporaries(context, use, instance);
  bind_inputs(context, variant, instance);
  bind_outputs(context, variant, instance);
  if (!variant->program) return;
  if (!instance->is_bound) update_recording(context, variant->program, instance);
  note_on_tape(context, station, instance);
  context->is_busy = true;
  context->counters.replays += context->settings.replay != REPLAY_OFF;
  if (context->is_profiling)
    profile(context, use, instance->recording);
  else
    context->device->ops->replay(instance->recording);
}
