// Adds nodes that the file does not have: those that make a last input for some nodes, and those that finish an output.
#include <string.h>

#include "onnx/lower/operators.h"
#include "onnx/read/reader.h"

static void append_input(Reader *reader, OnnxNode *node, int value) {
  int *inputs = NEW(reader->arena, int, node->input_count + 1);
  for (int i = 0; i < node->input_count; i++) inputs[i] = node->inputs[i];
  inputs[node->input_count++] = value;
  node->inputs = inputs;
  node->has_hidden_input = true;
}

// Some operators have a size that depends on data. A node of its own counts first, and the count becomes a last input,
// so that a segment can end between the two.
static void add_count(Reader *reader, NameScope *scope, OnnxNode *node) {
  static const struct {
    const char *op, *counter;
    int input_count, counted;
  } COUNTED[] = {{"NonZero", "CountNonZero", 1, 0},
                 {"Compress", "CountNonZero", 2, 1},
                 {"RoiAlign", "CountSamples", 3, 1},
                 {"MaxRoiPool", "CountCells", 2, 1}};
  for (int i = 0; i < COUNT_OF(COUNTED); i++) {
    if (*node->domain || strcmp(node->op, COUNTED[i].op) != 0) continue;
    while (node->input_count > COUNTED[i].input_count && node->inputs[node->input_count - 1] < 0) node->input_count--;
    if (node->input_count > COUNTED[i].input_count) return; // its signature refuses it
    if (node->input_count < COUNTED[i].input_count)
      fail(ERROR_MODEL, "node '%s' (%s) needs %d inputs", node->name, node->op, COUNTED[i].input_count);
    int count = new_value(reader, scope, arena_printf(reader->arena, "%s/count", node->name));
    OnnxNode counter = *node;
    counter.op = COUNTED[i].counter;
    counter.domain = INTERNAL_DOMAIN;
    add_unary_node(reader, scope, counter, node->inputs[COUNTED[i].counted], count);
    append_input(reader, node, count);
  }
}

static bool may_drop_at_random(Reader *reader, const OnnxNode *node) {
  if (*node->domain || strcmp(node->op, "Dropout") != 0 || node->input_count < 3 || node->inputs[2] < 0) return false;
  const OnnxTensor *is_training = value_at(reader, node->inputs[2])->initializer;
  return !is_training || is_training->data.size != 1 || *is_training->data.data;
}

// A random node gets its graph's draw as a last input. The host step that makes it comes first, to split no segment.
static void add_draw(Reader *reader, NameScope *scope, OnnxNode *node) {
  OnnxNodeList *nodes = scope->nodes;
  if (!scope->graph->draw) {
    int draw = new_value(reader, scope, arena_printf(reader->arena, "%s/draw", node->name));
    OnnxNode maker = {.name = node->name, .op = "Draw", .domain = INTERNAL_DOMAIN, .opset = 1, .output_count = 1};
    maker.outputs = arena_copy(reader->arena, &draw, sizeof draw);
    LIST_PUSH(reader->scratch, nodes, maker);
    memmove(nodes->items + 1, nodes->items, (size_t)(nodes->count - 1) * sizeof maker);
    nodes->items[0] = maker;
    scope->graph->draw = maker.outputs;
  }
  append_input(reader, node, *scope->graph->draw);
}

// The node's output `index` passes through a host step that takes only this attribute of it, if any.
static void add_finisher(Reader *reader, NameScope *scope, OnnxNode *node, int index, const char *op,
                         const OnnxAttribute *attribute) {
  if (index >= node->output_count || node->outputs[index] < 0) return;
  int *outputs = arena_copy(reader->arena, node->outputs, (size_t)node->output_count * sizeof *outputs);
  outputs[index] = new_value(reader, scope, arena_printf(reader->arena, "%s/%s", node->name, op));
  OnnxNode finisher = {.name = node->name,
                       .op = op,
                       .domain = INTERNAL_DOMAIN,
                       .attributes = attribute,
                       .attribute_count = attribute != NULL};
  add_unary_node(reader, scope, finisher, outputs[index], node->outputs[index]);
  node->outputs = outputs;
}

// Classifiers run on the device, which has no strings, and no iteration for an SVM's probabilities.
static void finish_classifier(Reader *reader, NameScope *scope, OnnxNode *node) {
  if (strcmp(node->domain, ML_DOMAIN) != 0 || !strstr(node->op, "Classifier") || !operator_find(node)) return;
  const OnnxAttribute *labels = onnx_attribute(node, "classlabels_strings"), *slopes = onnx_attribute(node, "prob_a");
  if (labels && labels->count) add_finisher(reader, scope, node, 0, "ClassLabel", labels);
  if (slopes && slopes->count) add_finisher(reader, scope, node, 1, "CoupleProbabilities", NULL);
}

void add_hidden_inputs(Reader *reader, NameScope *scope, OnnxNode *node) {
  add_count(reader, scope, node);
  finish_classifier(reader, scope, node);
  if (operator_is_random(node) || may_drop_at_random(reader, node)) add_draw(reader, scope, node);
}
