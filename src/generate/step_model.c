// Puts the nodes of a step around a decoder's own.
#include "generate/step_model.h"

#include <string.h>

#include "generate/graph_edit.h"

typedef struct StepRewrite {
  GraphEdit edit;
  const Decoder *decoder;
  const int64_t *digit_bits;
} StepRewrite;

static void compute_input(StepRewrite *step, DecoderInput input) {
  const OnnxType *type = edit_value(&step->edit, input.value)->type;
  const DecoderCache *growing = step->decoder->growing;
  const int *shared = step->edit.inputs.items;
  OnnxAttribute attributes[] = {edit_integer_attribute(&step->edit, "role", input.role),
                                edit_integer_attribute(&step->edit, "to", type->element),
                                edit_integer_attribute(&step->edit, "rank", type->rank),
                                edit_integer_attribute(&step->edit, "pads_left", step->decoder->pads_left),
                                edit_integer_attribute(&step->edit, "axis", growing ? growing->length_axis : 0)};
  edit_value(&step->edit, input.value)->initializer = NULL;
  edit_add_node(&step->edit,
                (OnnxNode){.op = "StepInput",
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

// The one operand of an element-wise node that is not a constant; or -1.
static int varying_operand(const StepRewrite *step, const OnnxNode *node) {
  static const char *const ELEMENTWISE[] = {"Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh", "Where", NULL};
  int operand = -1;
  for (int i = 0; is_one_of(node, ELEMENTWISE) && i < node->input_count; i++) {
    if (node->inputs[i] < 0 || edit_value(&step->edit, node->inputs[i])->initializer) continue;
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
  for (int value = step->decoder->logits; value >= 0 && edit_value(&step->edit, value)->producer >= 0;) {
    if (edit_reader_count(&step->edit, value) != (value != step->decoder->logits)) return NULL;
    OnnxNode *node = &step->edit.nodes.items[edit_value(&step->edit, value)->producer];
    if (is_one_of(node, PRODUCTS) && node->input_count && node->inputs[0] >= 0) return node;
    value = varying_operand(step, node);
  }
  return NULL;
}

// Prefill then computes the logits of the last position alone.
static void prune_head(StepRewrite *step) {
  OnnxNode *head = find_head(step);
  if (!head) return;
  const int *shared = step->edit.inputs.items;
  int *inputs = arena_copy(step->edit.arena, head->inputs, (size_t)head->input_count * sizeof *inputs),
      hidden = inputs[0];
  inputs[0] = edit_add_value(&step->edit, "tercel.last_position");
  head->inputs = inputs;
  edit_add_node(&step->edit, (OnnxNode){.op = "LastPosition",
                                        .input_count = 2,
                                        .inputs = (int[]){hidden, shared[1]},
                                        .output_count = 1,
                                        .outputs = inputs});
}

static void add_sampler(StepRewrite *step) {
  const int *shared = step->edit.inputs.items;
  int outputs[2];
  outputs[0] = edit_add_value(&step->edit, STEP_TOKENS);
  outputs[1] = edit_add_value(&step->edit, STEP_NEW_HISTORY);
  for (int i = 0; i < COUNT_OF(outputs); i++) LIST_PUSH(step->edit.arena, &step->edit.outputs, outputs[i]);
  edit_add_node(&step->edit,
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
      arena_copy(step->edit.arena, attention->attributes, (size_t)attention->attribute_count * sizeof *slides);
  attributes[slides - attention->attributes] = edit_integer_attribute(&step->edit, slides->name, 0);
  attention->attributes = attributes;
}

// A cache that the decoder concatenates is updated in place instead. New ports hold it at its full capacity, under the
// old names, and the decoder sees views of it.
static void add_cache(StepRewrite *step, const DecoderCache *cache) {
  int past = cache->past, present = cache->present;
  if (cache->kind == CACHE_SHARED)
    keep_whole_cache(step, &step->edit.nodes.items[edit_value(&step->edit, present)->producer]);
  if (cache->kind == CACHE_CONCATENATED) {
    past = edit_add_value(&step->edit, edit_value(&step->edit, cache->past)->name);
    present = edit_add_value(&step->edit, edit_value(&step->edit, cache->present)->name);
    const int *shared = step->edit.inputs.items;
    OnnxNode *concat = &step->edit.nodes.items[edit_value(&step->edit, cache->present)->producer];
    OnnxAttribute axis = edit_integer_attribute(&step->edit, "axis", cache->length_axis);
    OnnxNode node = {.op = "AppendToCache",
                     .input_count = 5,
                     .inputs = (int[]){shared[0], shared[1], shared[2], past, concat->inputs[1]},
                     .output_count = 2,
                     .outputs = (int[]){cache->present, present},
                     .attribute_count = 1,
                     .attributes = &axis};
    *concat = edit_internal_node(&step->edit, node);
    node.op = "PastOfCache";
    node.input_count = 4;
    node.output_count = 1;
    node.outputs = &cache->past;
    edit_add_node(&step->edit, node);
  }
  LIST_PUSH(step->edit.arena, &step->edit.inputs, past);
  LIST_PUSH(step->edit.arena, &step->edit.outputs, present);
}

static void rewrite(Arena *scratch, void *context) {
  StepRewrite *step = context;
  const Decoder *decoder = step->decoder;
  edit_add_input(&step->edit, STEP_HISTORY);
  edit_add_input(&step->edit, STEP_ROWS);
  edit_add_input(&step->edit, STEP_EXTENT);
  prune_head(step);
  for (int i = 0; i < decoder->inputs.count; i++) compute_input(step, decoder->inputs.items[i]);
  add_sampler(step);
  for (int i = 0; i < decoder->caches.count; i++) add_cache(step, &decoder->caches.items[i]);
  edit_finish(scratch, &step->edit);
}

void step_model_rewrite(Arena *arena, OnnxModel *model, const Decoder *decoder, const int64_t *digit_bits) {
  with_scratch_arena(rewrite,
                     &(StepRewrite){.edit = edit_begin(arena, model), .decoder = decoder, .digit_bits = digit_bits});
}
