// The compiler's pipeline for one segment: lower, rewrite, plan, compile, prepare the weights.
#include "base/log.h"
#include "compiler/variant.h"

#include <string.h>

#include "compiler/autotune.h"
#include "passes/passes.h"
#include "weights/store.h"

KnownValue *compile_inputs_add(CompileInputs *inputs, int value) {
  KnownValue *known = NEW(inputs->arena, KnownValue, 1);
  table_put(inputs->arena, &inputs->known, &value, sizeof value, known);
  return known;
}

void known_value_set_tensor(KnownValue *known, DType type, int rank, const int64_t sizes[MAX_RANK]) {
  known->live = (LiveValue){.is_tensor = true, .type = type, .rank = rank};
  memcpy(known->live.sizes, sizes, sizeof known->live.sizes);
}

KnownValue *compile_inputs_find(CompileInputs *inputs, int value) {
  if (inputs->look_up && !table_get(&inputs->known, &value, sizeof value)) inputs->look_up(inputs, value);
  return table_get(&inputs->known, &value, sizeof value);
}

typedef struct Compilation {
  const Compiler *compiler;
  CompileInputs *inputs;
  Variant *variant;
  Table described;
  Plan *plan;
  bool awaits_tuning;
  Table fetched; // the values that can be read without a wait
  int unfetched; // the one at which lowering stopped, or -1
} Compilation;

// Code that may wait for the GPU grows by a third in a browser, where it must save its stack. Lowering is the largest
// part of the library, so there it stops in place of waiting, and starts again once the value has been fetched.
#ifdef __wasm__
static const bool LOWERING_MAY_WAIT = false;
#else
static const bool LOWERING_MAY_WAIT = true;
#endif

static bool describe(void *context, int value, LiveValue *live) {
  Compilation *compilation = context;
  const KnownValue *known = compile_inputs_find(compilation->inputs, value);
  if (known) *live = known->live;
  if (known && known->growth.into) live->sharing = known->growth.layout.capacity ? SHARED_GROWING : SHARED_DENSE;
  if (table_get(&compilation->described, &value, sizeof value)) return known;
  table_put(compilation->inputs->arena, &compilation->described, &value, sizeof value, compilation);
  Variant *variant = compilation->variant;
  if (known)
    LIST_PUSH(variant->arena, &variant->guards, (InputGuard){value, true, live->is_tensor, live->type, known->growth});
  else if (compilation->compiler->is_input[value])
    LIST_PUSH(variant->arena, &variant->guards, (InputGuard){.value = value}); // its default was taken
  return known;
}

static const void *read_contents(void *context, int value) {
  Compilation *compilation = context;
  CompileInputs *inputs = compilation->inputs;
  const KnownValue *known = compile_inputs_find(inputs, value);
  if (known && known->contents) return known->contents;
  bool may_read = LOWERING_MAY_WAIT || compilation->compiler->device->target.is_cpu ||
                  table_get(&compilation->fetched, &value, sizeof value);
  if (inputs->read && may_read) return inputs->read(inputs->context, value);
  if (inputs->read) compilation->unfetched = value;
  inputs->lacked_contents = !inputs->read;
  fail(ERROR_INTERNAL, "the contents of a value are known only in a run");
}

static void attempt_lowering(void *context) {
  Compilation *compilation = context;
  SegmentRequest request = {.model = compilation->compiler->model,
                            .source = compilation->inputs->graph,
                            .first_node = compilation->inputs->first_node,
                            .context = compilation,
                            .describe = describe,
                            .read = read_contents,
                            .target = &compilation->compiler->device->target};
  compilation->unfetched = -1;
  compilation->variant->segment = segment_lower(compilation->variant->arena, &request);
}

static void fetch_and_lower(Compilation *compilation) {
  CompileInputs *inputs = compilation->inputs;
  for (Error error; !try_call(attempt_lowering, compilation, &error);) {
    if (compilation->unfetched < 0) rethrow(&error);
    inputs->read(inputs->context, compilation->unfetched);
    table_put(inputs->arena, &compilation->fetched, &compilation->unfetched, sizeof(int), compilation);
  }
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

// Whether the node may hand the value's own memory on under another number, as a host operator can.
static bool may_pass_on(const OnnxNode *node, int value) {
  for (int i = 0; i < node->input_count; i++)
    if (node->inputs[i] == value && strcmp(node->op, "Shape") != 0) return true;
  for (int i = 0; i < node->attribute_count; i++) {
    const OnnxGraph *body = node->attributes[i].graph;
    for (int k = 0; body && k < body->capture_count; k++)
      if (body->captures[k] == value) return true;
  }
  return false;
}

// Whether nothing outside the segment needs the elements of this input of the model.
static bool may_overwrite(const Compilation *compilation, int value) {
  const Variant *variant = compilation->variant;
  for (int n = 0; n < variant->first_node; n++)
    if (may_pass_on(&variant->graph->nodes[n], value)) return false;
  return compilation->compiler->model->values.items[value].last_use < variant->segment->end_node;
}

// Tells the planner which inputs have spare capacity, and which outputs are bound to the memory of an input.
static void note_shared_inputs(const Compilation *compilation) {
  const Segment *segment = compilation->variant->segment;
  Graph *graph = segment->graph;
  for (int i = 0; i < segment->inputs.count; i++) {
    const SegmentInput *input = &segment->inputs.items[i];
    SlotGrowth growth = compile_inputs_find(compilation->inputs, input->value)->growth;
    if (input->port < 0 || (!growth.layout.capacity && !growth.into)) continue;
    int output = segment->outputs.count - 1;
    while (output >= 0 && segment->outputs.items[output].value != growth.into - 1) output--;
    bool appends = output >= 0 && growth.layout.capacity && graph->outputs.items[output]->prim == PRIM_CONCAT;
    if (!appends && !may_overwrite(compilation, input->value)) output = -1;
    LIST_PUSH(graph->arena, &graph->appendable, (AppendableInput){input->port, growth.layout, output});
  }
}

// A decode loop is never specialised, so a variant made for a prompt or a batch must not also serve one token or one
// sequence, which have much faster kernels.
static void guard_against_single_tokens(const Segment *segment, CompileInputs *inputs) {
  for (int i = 0; i < segment->inputs.count; i++) {
    const SegmentInput *input = &segment->inputs.items[i];
    AppendLayout layout = compile_inputs_find(inputs, input->value)->growth.layout;
    for (int axis = 0; axis < input->shape.rank; axis++)
      if (!layout.capacity || axis != layout.axis) dim_decide_le(dim_const(2), input->shape.dims[axis]);
  }
}

// No estimate of registers holds for every kernel: the assembler has spilled with 32 accumulators in a thread. So its
// own verdict counts, and a step whose kernel spills takes its next one. If all of those spill, it returns to the
// first.
static Program *compile_without_spills(Device *device, Plan *plan) {
  enum { MOST_FALLBACKS = 12 };
  int *spills = NEW(plan->arena, int, plan->steps.count);
  plan->spills = spills;
  for (int attempt = 0;; attempt++) {
    Program *program = device->ops->compile(device, plan);
    const KernelInfo *kernels;
    bool is_settled = true;
    for (int i = 0, count = device->ops->kernels(program, &kernels); i < count; i++) {
      if (!kernels[i].should_give_way || spills[kernels[i].step] != attempt) continue;
      log_message(TERCEL_LOG_INFO, "kernel %s spills registers, and gives way to another", kernels[i].name);
      spills[kernels[i].step] = attempt < MOST_FALLBACKS ? attempt + 1 : 0;
      is_settled = false;
    }
    if (is_settled) return program;
  }
}

static void compile_program(void *context) {
  const Compilation *compilation = context;
  Device *device = compilation->compiler->device;
  if (compilation->plan->steps.count && !compilation->awaits_tuning)
    compilation->variant->program = compile_without_spills(device, compilation->plan);
}

// The program is compiled while the weights are prepared, unless tuning needs them first.
static void prepare_for_device(Compilation *compilation) {
  const Compiler *compiler = compilation->compiler;
  Plan *plan = compilation->plan;
  int milliseconds = compiler->tune_ms;
  compilation->awaits_tuning =
      (milliseconds || compiler->has_engine) && tuning_recall(compiler->device, plan, milliseconds);
  // A GPU's kernels may be generated again, and some generators read nodes.
  Graph *spent = compiler->device->target.is_cpu ? compilation->variant->segment->graph : NULL;
  compilation->variant->weights =
      weights_acquire(compiler->weights, plan, spent, compilation->inputs->is_optional, compile_program, compilation);
  if (!compilation->awaits_tuning) return;
  tuning_search(compiler->device, plan, compilation->variant->weights, milliseconds);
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

Variant *variant_compile(Arena *arena, const Compiler *compiler, CompileInputs *inputs) {
  Variant *variant = NEW(arena, Variant, 1);
  *variant = (Variant){.references = 1, .arena = arena, .graph = inputs->graph, .first_node = inputs->first_node};
  Compilation compilation = {.compiler = compiler, .inputs = inputs, .variant = variant};
  progress_report(inputs->progress, "planning", 0, 3);
  fetch_and_lower(&compilation);
  variant->is_host_step = variant->segment->end_node == variant->first_node;
  if (variant->is_host_step) return variant;

  Device *device = compiler->device;

  Graph *graph = variant->segment->graph;
  note_shared_inputs(&compilation);
  if (compiler->specialize == SPECIALIZE_LAZY && !inputs->grows) dim_pool_take_preferences(graph->dims);
  progress_report(inputs->progress, "planning", 1, 3);
  Precision precision =
      compiler->precision == PRECISION_TF32 && graph->avoids_tf32 ? PRECISION_FP32 : compiler->precision;
  passes_run(graph, &device->target, precision, compiler->fuses);
  progress_report(inputs->progress, "planning", 2, 3);
  KernelOptions options = kernel_options_with_environment(compiler->kernels);
  // The first variant must be ready soon, so only one that is compiled in the background gets alternatives.
  options.expects_many_sizes = inputs->is_optional;
  Plan *plan = plan_create(graph, &device->target, precision, compiler->fuses, options);
  variant->plan = compilation.plan = plan;
  plan->progress = inputs->progress;
  if (plan->sizes_change_each_run) guard_against_single_tokens(variant->segment, inputs);
  progress_report(plan->progress, "planning", 3, 3);
  weights_note_inspections(compiler->weights, graph);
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
