// Puts the nodes of a step around a decoder's own.
#include "generate/step_model.h"

#include <string.h>

#include "onnx/lower/operators.h"
#include "onnx/read/dataflow.h"

typedef struct StepRewrite {
  Arena *arena;
  OnnxModel *model;
  const Decoder *decoder;
  const int64_t *digit_bits;
  LIST(OnnxNode) nodes;
  LIST(int) inputs, outputs;
} StepRewrite;

static OnnxValue *value_of(const StepRewrite *step, int value) { return &step->model->values.items[value]; }

static int add_value(StepRewrite *step, const char *name) {
  LIST_PUSH(step->arena, &step->model->values, (OnnxValue){.name = name, .graph = step->model->graph});
  return step->model->values.count - 1;
}

static int add_input(StepRewrite *step, const char *name) {
  int value = add_value(step, name);
  LIST_PUSH(step->arena, &step->inputs, value);
  return value;
}

// Copies the node's lists.
static OnnxNode internal_node(const StepRewrite *step, OnnxNode node) {
  node.name = value_of(step, node.outputs[0])->name;
  node.domain = INTERNAL_DOMAIN;
  node.opset = 1;
  node.inputs = arena_copy(step->arena, node.inputs, (size_t)node.input_count * sizeof(int));
  node.outputs = arena_copy(step->arena, node.outputs, (size_t)node.output_count * sizeof(int));
  node.attributes = arena_copy(step->arena, node.attributes, (size_t)node.attribute_count * sizeof(OnnxAttribute));
  return node;
}

static void add_node(StepRewrite *step, OnnxNode node) {
  LIST_PUSH(step->arena, &step->nodes, internal_node(step, node));
}

static OnnxAttribute integer_attribute(const StepRewrite *step, const char *name, int64_t value) {
  return (OnnxAttribute){.name = name, .count = 1, .ints = arena_copy(step->arena, &value, sizeof value)};
}

static void compute_input(StepRewrite *step, DecoderInput input) {
  const OnnxType *type = value_of(step, input.value)->type;
  const DecoderCache *growing = step->decoder->growing;
  const int *shared = step->inputs.items;
  OnnxAttribute attributes[] = {
      integer_attribute(step, "role", input.role), integer_attribute(step, "to", type->element),
      integer_attribute(step, "rank", type->rank), integer_attribute(step, "pads_left", step->decoder->pads_left),
      integer_attribute(step, "axis", growing ? growing->length_axis : 0)};
  value_of(step, input.value)->initializer = NULL;
  add_node(step, (OnnxNode){.op = "StepInput",
                            .input_count = growing ? 4 : 3,
                            .inputs = (int[]){shared[0], shared[1], shared[2], growing ? growing->past : -1},
                            .output_count = 1,
                            .outputs = &input.value,
                            .attribute_count = COUNT_OF(attributes),
                            .attributes = attributes});
}

static bool is_one_of(const OnnxNode *node, const char *const *names) {
  while (*names && strcmp(node->op, *names) != 0) names++;
  return *names;
}

static int reader_count(const StepRewrite *step, int value) {
  int count = 0;
  for (const OnnxNode *node = step->nodes.items; node < step->nodes.items + step->nodes.count; node++)
    for (int i = 0; i < node->input_count; i++) count += node->inputs[i] == value;
  return count;
}

// The one operand of an element-wise node that is not a constant; or -1.
static int varying_operand(const StepRewrite *step, const OnnxNode *node) {
  static const char *const ELEMENTWISE[] = {"Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh", "Where", NULL};
  int operand = -1;
  for (int i = 0; is_one_of(node, ELEMENTWISE) && i < node->input_count; i++) {
    if (node->inputs[i] < 0 || value_of(step, node->inputs[i])->initializer) continue;
    if (operand >= 0) return -1;
    operand = node->inputs[i];
  }
  return operand;
}

// Follows the logits back through bias, scaling and soft-capping to the product of the language-model head. Returns
// NULL if the head is spelt in another way.
static OnnxNode *find_head(const StepRewrite *step) {
  static const char *const PRODUCTS[] = {
      "MatMul", "MatMulNBits", "MatMulBnb4", "MatMulBlockQuantizedFp4Weight", "MatMulBlockQuantizedFp8Weight", NULL};
  for (int value = step->decoder->logits; value >= 0 && value_of(step, value)->producer >= 0;) {
    if (reader_count(step, value) != (value != step->decoder->logits)) return NULL;
    OnnxNode *node = &step->nodes.items[value_of(step, value)->producer];
    if (is_one_of(node, PRODUCTS) && node->input_count && node->inputs[0] >= 0) return node;
    value = varying_operand(step, node);
  }
  return NULL;
}

// Prefill then computes the logits of the last position alone.
static void prune_head(StepRewrite *step) {
  OnnxNode *head = find_head(step);
  if (!head) return;
  int *inputs = arena_copy(step->arena, head->inputs, (size_t)head->input_count * sizeof *inputs), hidden = inputs[0];
  inputs[0] = add_value(step, "tercel.last_position");
  head->inputs = inputs;
  add_node(step,
           (OnnxNode){.op = "LastPosition", .input_count = 1, .inputs = &hidden, .output_count = 1, .outputs = inputs});
}

static void add_sampler(StepRewrite *step) {
  const int *shared = step->inputs.items;
  int outputs[2];
  outputs[0] = add_value(step, STEP_TOKENS);
  outputs[1] = add_value(step, STEP_NEW_HISTORY);
  for (int i = 0; i < COUNT_OF(outputs); i++) LIST_PUSH(step->arena, &step->outputs, outputs[i]);
  add_node(step,
           (OnnxNode){.op = "SampleToken",
                      .input_count = 4,
                      .inputs = (int[]){shared[0], shared[1], shared[2], step->decoder->logits},
                      .output_count = COUNT_OF(outputs),
                      .outputs = outputs,
                      .attribute_count = 1,
                      .attributes = &(OnnxAttribute){.name = "digit_bits", .count = 1, .ints = step->digit_bits}});
}

// A window-sized cache is rewritten for each token, and cannot be cut back to a prefix. At its full length it is
// updated in place, and attention skips the keys before the window.
static void keep_whole_cache(const StepRewrite *step, OnnxNode *attention) {
  const OnnxAttribute *slides = onnx_attribute(attention, "sliding_window_cache");
  if (!slides) return;
  OnnxAttribute *attributes =
      arena_copy(step->arena, attention->attributes, (size_t)attention->attribute_count * sizeof *slides);
  attributes[slides - attention->attributes] = integer_attribute(step, slides->name, 0);
  attention->attributes = attributes;
}

// A cache that the decoder concatenates is updated in place instead. New ports hold it at its full capacity, under the
// old names, and the decoder sees views of it.
static void add_cache(StepRewrite *step, const DecoderCache *cache) {
  int past = cache->past, present = cache->present;
  if (cache->kind == CACHE_SHARED) keep_whole_cache(step, &step->nodes.items[value_of(step, present)->producer]);
  if (cache->kind == CACHE_CONCATENATED) {
    past = add_value(step, value_of(step, cache->past)->name);
    present = add_value(step, value_of(step, cache->present)->name);
    const int *shared = step->inputs.items;
    OnnxNode *concat = &step->nodes.items[value_of(step, cache->present)->producer];
    OnnxAttribute axis = integer_attribute(step, "axis", cache->length_axis);
    OnnxNode node = {.op = "AppendToCache",
                     .input_count = 5,
                     .inputs = (int[]){shared[0], shared[1], shared[2], past, concat->inputs[1]},
                     .output_count = 2,
                     .outputs = (int[]){cache->present, present},
                     .attribute_count = 1,
                     .attributes = &axis};
    *concat = internal_node(step, node);
    node.op = "PastOfCache";
    node.input_count = 4;
    node.output_count = 1;
    node.outputs = &cache->past;
    add_node(step, node);
  }
  LIST_PUSH(step->arena, &step->inputs, past);
  LIST_PUSH(step->arena, &step->outputs, present);
}

static void replace_graph(Arena *scratch, StepRewrite *step) {
  OnnxModel *model = step->model;
  OnnxGraph *graph = arena_copy(step->arena, model->graph, sizeof *graph);
  graph->nodes = step->nodes.items;
  graph->node_count = step->nodes.count;
  graph->inputs = step->inputs.items;
  graph->input_count = step->inputs.count;
  graph->outputs = step->outputs.items;
  graph->output_count = step->outputs.count;
  for (OnnxValue *value = model->values.items; value < model->values.items + model->values.count; value++) {
    if (value->graph != model->graph) continue;
    value->graph = graph;
    value->producer = value->last_use = -1;
  }
  model->graph = graph;
  dataflow_order(step->arena, scratch, model, graph);
  dataflow_find_repeatable(scratch, model);
}

static void rewrite(Arena *scratch, void *context) {
  StepRewrite *step = context;
  const Decoder *decoder = step->decoder;
  const OnnxGraph *graph = step->model->graph;
  for (int n = 0; n < graph->node_count; n++) LIST_PUSH(step->arena, &step->nodes, graph->nodes[n]);
  prune_head(step);
  add_input(step, STEP_HISTORY);
  add_input(step, STEP_ROWS);
  add_input(step, STEP_EXTENT);
  for (int i = 0; i < decoder->inputs.count; i++) compute_input(step, decoder->inputs.items[i]);
  add_sampler(step);
  for (int i = 0; i < decoder->caches.count; i++) add_cache(step, &decoder->caches.items[i]);
  replace_graph(scratch, step);
}

void step_model_rewrite(Arena *arena, OnnxModel *model, const Decoder *decoder, const int64_t *digit_bits) {
  with_scratch_arena(rewrite,
                     &(StepRewrite){.arena = arena, .model = model, .decoder = decoder, .digit_bits = digit_bits});
}
