// Replaces PagedAttention with GroupQueryAttention, and the inputs that describe a paged batch with ids and a mask.
#include "generate/paged_decoder.h"

#include <string.h>

#include "generate/graph_edit.h"
#include "onnx/ops/generation.h"

enum { PAST = 3, PAGED_COSINES = 8, PAGED_SINK = 11, PAGED_NORMS, PAGED_OUTPUTS = 3 };

typedef struct Unpaging {
  GraphEdit edit;
  int ids; // [batch, tokens]
  int lengths[LENGTHS_COUNT];
} Unpaging;

static bool is_paged_attention(const OnnxNode *node) {
  const OnnxAttribute *is_causal = onnx_attribute(node, "is_causal");
  return !strcmp(node->op, "PagedAttention") && node->input_count > PAST + 1 && node->output_count == PAGED_OUTPUTS &&
         node->outputs[0] >= 0 && (!is_causal || (is_causal->ints && is_causal->count == 1 && is_causal->ints[0]));
}

static int input_of(const OnnxNode *node, int index) { return index < node->input_count ? node->inputs[index] : -1; }

static void set_type(GraphEdit *edit, int value, OnnxType type) {
  edit_value(edit, value)->type = arena_copy(edit->arena, &type, sizeof type);
}

static int add_derived_value(GraphEdit *edit, int source, const char *ending) {
  return edit_add_value(edit, arena_printf(edit->arena, "%s.%s", edit_value(edit, source)->name, ending));
}

static void join_sequences(GraphEdit *edit, int batched, int joined, int axis) {
  OnnxAttribute attribute = edit_integer_attribute(edit, "axis", axis);
  edit_add_node(edit, (OnnxNode){.op = "JoinSequences",
                                 .input_count = 1,
                                 .inputs = &batched,
                                 .output_count = 1,
                                 .outputs = &joined,
                                 .attribute_count = 1,
                                 .attributes = &attribute});
}

static int split_sequences(Unpaging *u, int joined) {
  if (joined < 0) return joined;
  int batched = add_derived_value(&u->edit, joined, "by_sequences");
  edit_add_node(&u->edit, (OnnxNode){.op = "SplitSequences",
                                     .input_count = 2,
                                     .inputs = (int[]){joined, u->ids},
                                     .output_count = 1,
                                     .outputs = &batched});
  return batched;
}

// From [blocks, block size, heads, head size] to [batch, heads, tokens, head size].
static void retype_cache(GraphEdit *edit, int value) {
  const OnnxType *pool = value < 0 ? NULL : edit_value(edit, value)->type;
  if (pool && pool->rank == 4)
    set_type(edit, value,
             (OnnxType){.element = pool->element, .rank = 4, .sizes = {-1, pool->sizes[2], -1, pool->sizes[3]}});
}

static bool is_shared_attribute(const char *name) {
  static const char *const SHARED[] = {"do_rotary", "kv_num_heads", "local_window_size",  "num_heads",
                                       "scale",     "softcap",      "rotary_interleaved", "qk_norm_epsilon"};
  for (int i = 0; i < COUNT_OF(SHARED); i++)
    if (!strcmp(name, SHARED[i])) return true;
  return false;
}

static void replace_attention(Unpaging *u, int number) {
  GraphEdit *edit = &u->edit;
  OnnxNode node = edit->nodes.items[number];
  int heads[PAST],
      outputs[] = {add_derived_value(edit, node.outputs[0], "by_sequences"), node.outputs[1], node.outputs[2]};
  for (int i = 0; i < PAST; i++) heads[i] = split_sequences(u, node.inputs[i]);
  join_sequences(edit, outputs[0], node.outputs[0], 0);
  // clang-format off
  int inputs[] = {heads[0], heads[1], heads[2], node.inputs[PAST], node.inputs[PAST + 1],
                  u->lengths[LENGTHS_LAST_KEYS], u->lengths[LENGTHS_TOTAL],
                  input_of(&node, PAGED_COSINES), input_of(&node, PAGED_COSINES + 1), -1, -1,
                  input_of(&node, PAGED_SINK), -1, -1, input_of(&node, PAGED_NORMS), input_of(&node, PAGED_NORMS + 1)};
  // clang-format on
  for (int i = 0; i < 2; i++) {
    retype_cache(edit, node.inputs[PAST + i]);
    retype_cache(edit, node.outputs[1 + i]);
  }
  OnnxAttribute *attributes = NEW(edit->arena, OnnxAttribute, node.attribute_count);
  int count = 0;
  for (int i = 0; i < node.attribute_count; i++)
    if (is_shared_attribute(node.attributes[i].name)) attributes[count++] = node.attributes[i];
  node.op = "GroupQueryAttention";
  node.input_count = COUNT_OF(inputs);
  node.inputs = arena_copy(edit->arena, inputs, sizeof inputs);
  node.outputs = arena_copy(edit->arena, outputs, sizeof outputs);
  node.attribute_count = count;
  node.attributes = attributes;
  edit->nodes.items[number] = node;
}

// An input whose last axis holds all tokens gives way to one of the same name, with axes for the batch and its tokens.
static int add_batched_input(GraphEdit *edit, int joined) {
  OnnxType type = *edit_value(edit, joined)->type;
  int batched = edit_add_input(edit, edit_value(edit, joined)->name), axis = type.rank++ - 1;
  type.sizes[axis] = type.sizes[axis + 1] = -1;
  type.symbols[axis] = type.symbols[axis + 1] = NULL;
  set_type(edit, batched, type);
  edit_value(edit, joined)->name = arena_printf(edit->arena, "%s.joined", edit_value(edit, joined)->name);
  join_sequences(edit, batched, joined, axis);
  return batched;
}

// The graph's input of that name, if it is a tensor of rank 1 up to `most_axes`; or -1.
static int find_input(const OnnxModel *model, const char *name, int most_axes) {
  for (int i = 0; i < model->graph->input_count; i++) {
    const OnnxValue *value = &model->values.items[model->graph->inputs[i]];
    bool has_axes = value->type && !value->type->is_sequence && value->type->rank > 0 && value->type->rank <= most_axes;
    if (has_axes && !value->initializer && !strcmp(value->name, name)) return model->graph->inputs[i];
  }
  return -1;
}

static void unpage(Arena *scratch, void *context) {
  static const char *const LENGTH_NAMES[] = {"tercel.last_keys", "tercel.total", "cumulative_sequence_lengths",
                                             "past_sequence_lengths", "logits_indices"};
  Unpaging *u = context;
  GraphEdit *edit = &u->edit;
  const OnnxGraph *graph = edit->model->graph;
  int ids = find_input(edit->model, "input_ids", 1), positions = find_input(edit->model, "position_ids", 2);
  u->ids = add_batched_input(edit, ids);
  if (positions >= 0) add_batched_input(edit, positions);
  int mask = edit_add_input(edit, "attention_mask");
  set_type(edit, mask, (OnnxType){.element = DT_I32, .rank = 2, .sizes = {-1, -1}});
  for (int i = 0; i < LENGTHS_COUNT; i++) {
    u->lengths[i] = find_input(edit->model, LENGTH_NAMES[i], 1);
    if (u->lengths[i] < 0) u->lengths[i] = edit_add_value(edit, LENGTH_NAMES[i]);
  }
  edit_add_node(edit, (OnnxNode){.op = "SequenceLengths",
                                 .input_count = 2,
                                 .inputs = (int[]){u->ids, mask},
                                 .output_count = LENGTHS_COUNT,
                                 .outputs = u->lengths});
  for (int n = 0; n < graph->node_count; n++)
    if (is_paged_attention(&graph->nodes[n])) replace_attention(u, n);
  // A block table that anything else still reads stays an input, for which the model is then refused.
  for (const int *input = graph->inputs; input < graph->inputs + graph->input_count; input++) {
    bool is_computed = *input == ids || *input == positions;
    for (int i = 0; i < LENGTHS_COUNT; i++) is_computed |= *input == u->lengths[i];
    if (!is_computed && edit_reader_count(edit, *input)) LIST_PUSH(edit->arena, &edit->inputs, *input);
  }
  for (int i = 0; i < graph->output_count; i++) LIST_PUSH(edit->arena, &edit->outputs, graph->outputs[i]);
  edit_finish(scratch, edit);
}

void paged_decoder_unpage(Arena *arena, OnnxModel *model) {
  bool is_paged = false;
  for (int n = 0; n < model->graph->node_count; n++) is_paged |= is_paged_attention(&model->graph->nodes[n]);
  if (is_paged && find_input(model, "input_ids", 1) >= 0)
    with_scratch_arena(unpage, &(Unpaging){.edit = edit_begin(arena, model)});
}
