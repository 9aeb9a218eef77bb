// The compiler's pipeline for one segment: lower, rewrite, plan, compile, prepare the weights.
#include "compiler/variant.h"

#include <string.h>

#include "compiler/autotune.h"
#include "passes/passes.h"
#include "weights/store.h"

KnownValue *situation_add(Situation *situation, int value, const TensorType *type) {
  KnownValue *known = NEW(situation->arena, KnownValue, 1);
  if (type) {
    known->live = (LiveValue){.is_tensor = true, .type = type->element, .rank = type->rank};
    memcpy(known->live.sizes, type->sizes, sizeof type->sizes);
  }
  table_put(situation->arena, &situation->known, &value, sizeof value, known);
  return known;
}

KnownValue *situation_find(Situation *situation, int value) {
  if (situation->look_up && !table_get(&situation->known, &value, sizeof value)) situation->look_up(situation, value);
  return table_get(&situation->known, &value, sizeof value);
}

typedef struct Compilation {
  Session *session;
  Situation *situation;
  Variant *variant;
  Table described;
  Plan *plan;
  bool awaits_tuning;
} Compilation;

static bool is_model_input(const Session *session, int value) {
  const char *name = session->model->values.items[value].name;
  const Port *port = table_get(&session->inputs.by_name, name, strlen(name));
  return port && port->value == value;
}

static bool describe(void *context, int value, LiveValue *live) {
  Compilation *compilation = context;
  const KnownValue *known = situation_find(compilation->situation, value);
  if (known) *live = known->live;
  if (table_get(&compilation->described, &value, sizeof value)) return known;
  table_put(compilation->situation->arena, &compilation->described, &value, sizeof value, compilation);
  Variant *variant = compilation->variant;
  if (known)
    LIST_PUSH(variant->arena, &variant->premises, (Premise){value, true, live->is_tensor, live->type, known->growth});
  else if (is_model_input(compilation->session, value))
    LIST_PUSH(variant->arena, &variant->premises, (Premise){.value = value}); // its default was taken
  return known;
}

static const void *read_contents(void *context, int value) {
  Situation *situation = ((Compilation *)context)->situation;
  const KnownValue *known = situation_find(situation, value);
  if (known && known->contents) return known->contents;
  if (situation->read) return situation->read(situation->context, value);
  situation->lacked_contents = true;
  fail(ERROR_INTERNAL, "the contents of a value are known only in a run");
}

static void survey_inputs(Variant *variant) {
  variant->is_specialized = true;
  for (int i = 0; i < variant->segment->inputs.count; i++) {
    const SegmentInput *input = &variant->segment->inputs.items[i];
    variant->reads_contents |= input->fixed || input->symbols;
    for (int axis = 0; axis < input->shape.rank; axis++)
      variant->is_specialized &= dim_is_const(input->shape.dims[axis]);
  }
}

static void note_growing_inputs(const Segment *segment, Situation *situation) {
  for (int i = 0; i < segment->inputs.count; i++) {
    const SegmentInput *input = &segment->inputs.items[i];
    SlotGrowth growth = situation_find(situation, input->value)->growth;
    if (input->port < 0 || !growth.layout.capacity) continue;
    int output = segment->outputs.count - 1;
    while (output >= 0 && segment->outputs.items[output].value != growth.into - 1) output--;
    LIST_PUSH(segment->graph->arena, &segment->graph->appendable,
              (AppendableInput){input->port, growth.layout, output});
  }
}

static void compile_program(void *context) {
  const Compilation *compilation = context;
  Device *device = compilation->session->device;
  if (compilation->plan->steps.count && !compilation->awaits_tuning)
    compilation->variant->program = device->ops->compile(device, compilation->plan);
}

// The program is compiled while the weights are prepared, unless tuning needs them first.
static void prepare_for_device(Compilation *compilation) {
  const Session *session = compilation->session;
  Plan *plan = compilation->plan;
  int milliseconds = session->settings.tune_ms;
  compilation->awaits_tuning =
      (milliseconds || session->file.engine) && tuning_recall(session->device, plan, milliseconds);
  compilation->variant->weights = weights_acquire(session->weights, plan, compile_program, compilation);
  if (!compilation->awaits_tuning) return;
  tuning_search(session->device, plan, compilation->variant->weights, milliseconds);
  compilation->awaits_tuning = false;
  compile_program(compilation);
}

static void find_buffers(Variant *variant) {
  const Plan *plan = variant->plan;
  const Graph *graph = variant->segment->graph;
  variant->input_buffers = NEW(variant->arena, int, graph->inputs.count);
  variant->output_buffers = NEW(variant->arena, int, graph->outputs.count);
  for (int i = 0; i < plan->buffers.count; i++) {
    const Buffer *buffer = plan->buffers.items[i];
    if (buffer->kind == BUFFER_INPUT) variant->input_buffers[buffer->port] = i;
    if (buffer->kind == BUFFER_OUTPUT) variant->output_buffers[buffer->port] = i;
  }
}

Variant *variant_compile(Arena *arena, Session *session, Situation *situation) {
  Variant *variant = NEW(arena, Variant, 1);
  *variant = (Variant){.references = 1, .arena = arena, .graph = situation->graph, .first_node = situation->first_node};
  Compilation compilation = {session, situation, variant, {0}, NULL, false};
  SegmentRequest request = {.model = session->model,
                            .source = situation->graph,
                            .first_node = situation->first_node,
                            .context = &compilation,
                            .describe = describe,
                            .read = read_contents};
  progress_report(situation->progress, "planning", 0, 3);
  variant->segment = segment_lower(arena, &request);
  variant->is_host_step = variant->segment->end_node == variant->first_node;
  if (variant->is_host_step) return variant;

  Device *device = session->device;
  const Settings *settings = &session->settings;
  Graph *graph = variant->segment->graph;
  note_growing_inputs(variant->segment, situation);
  progress_report(situation->progress, "planning", 1, 3);
  passes_run(graph, &device->target, settings->precision, !settings->unfused);
  progress_report(situation->progress, "planning", 2, 3);
  Plan *plan = plan_create(graph, &device->target, settings->precision, !settings->unfused);
  variant->plan = compilation.plan = plan;
  plan->progress = situation->progress;
  progress_report(plan->progress, "planning", 3, 3);
  weights_note_inspections(session->weights, graph);
  prepare_for_device(&compilation);
  find_buffers(variant);
  survey_inputs(variant);
  variant->size_count = dim_pool_size_count(plan->dims);
  return variant;
}

Variant *variant_retain(Variant *variant) {
  atomic_fetch_add_explicit(&variant->references, 1, memory_order_relaxed);
  return variant;
}

void variant_release(Variant *variant) {
  if (atomic_fetch_sub_explicit(&variant->references, 1, memory_order_acq_rel) == 1) arena_destroy(variant->arena);
}
