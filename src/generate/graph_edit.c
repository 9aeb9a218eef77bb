// Adds values and nodes to a model's main graph, and puts it in order again.
#include "generate/graph_edit.h"

#include "onnx/lower/operators.h"
#include "onnx/read/dataflow.h"

GraphEdit edit_begin(Arena *arena, OnnxModel *model) {
  GraphEdit edit = {.arena = arena, .model = model};
  for (int n = 0; n < model->graph->node_count; n++) LIST_PUSH(arena, &edit.nodes, model->graph->nodes[n]);
  return edit;
}

int edit_add_value(GraphEdit *edit, const char *name) {
  LIST_PUSH(edit->arena, &edit->model->values, (OnnxValue){.name = name, .graph = edit->model->graph});
  return edit->model->values.count - 1;
}

int edit_add_input(GraphEdit *edit, const char *name) {
  int value = edit_add_value(edit, name);
  LIST_PUSH(edit->arena, &edit->inputs, value);
  return value;
}

OnnxNode edit_internal_node(const GraphEdit *edit, OnnxNode node) {
  node.name = edit_value(edit, node.outputs[0])->name;
  node.domain = INTERNAL_DOMAIN;
  node.opset = 1;
  node.inputs = arena_copy(edit->arena, node.inputs, (size_t)node.input_count * sizeof(int));
  node.outputs = arena_copy(edit->arena, node.outputs, (size_t)node.output_count * sizeof(int));
  node.attributes = arena_copy(edit->arena, node.attributes, (size_t)node.attribute_count * sizeof(OnnxAttribute));
  return node;
}

void edit_add_node(GraphEdit *edit, OnnxNode node) {
  LIST_PUSH(edit->arena, &edit->nodes, edit_internal_node(edit, node));
}

OnnxAttribute edit_integer_attribute(const GraphEdit *edit, const char *name, int64_t value) {
  return (OnnxAttribute){.name = name, .count = 1, .ints = arena_copy(edit->arena, &value, sizeof value)};
}

int edit_reader_count(const GraphEdit *edit, int value) {
  int count = 0;
  for (const OnnxNode *node = edit->nodes.items; node < edit->nodes.items + edit->nodes.count; node++) {
    for (int i = 0; i < node->input_count; i++) count += node->inputs[i] == value;
    for (const OnnxAttribute *branch = node->attributes; branch < node->attributes + node->attribute_count; branch++)
      for (int i = 0; branch->graph && i < branch->graph->capture_count; i++)
        count += branch->graph->captures[i] == value;
  }
  return count;
}

void edit_finish(Arena *scratch, GraphEdit *edit) {
  OnnxModel *model = edit->model;
  OnnxGraph *graph = arena_copy(edit->arena, model->graph, sizeof *graph);
  graph->nodes = edit->nodes.items;
  graph->node_count = edit->nodes.count;
  graph->inputs = edit->inputs.items;
  graph->input_count = edit->inputs.count;
  graph->outputs = edit->outputs.items;
  graph->output_count = edit->outputs.count;
  for (OnnxValue *value = model->values.items; value < model->values.items + model->values.count; value++) {
    if (value->graph != model->graph) continue;
    value->graph = graph;
    value->producer = value->last_use = -1;
  }
  model->graph = graph;
  dataflow_order(edit->arena, scratch, model, graph);
  dataflow_find_repeatable(scratch, model);
}
