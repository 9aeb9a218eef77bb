// Cuts a model short, to show what its inner nodes compute.
#include "onnx/read/prefix.h"

static bool crosses_the_cut(const OnnxModel *model, int value) {
  const OnnxGraph *graph = model->graph;
  if (value < 0 || (graph->draw && value == *graph->draw)) return false;
  return model->values.items[value].last_use >= graph->node_count && !model->values.items[value].is_repeatable;
}

OnnxModel *onnx_prefix(Arena *arena, OnnxModel *whole, int node_count) {
  if (node_count >= whole->graph->node_count) return whole;
  OnnxModel *model = arena_copy(arena, whole, sizeof *whole);
  OnnxGraph *graph = arena_copy(arena, whole->graph, sizeof *graph);
  model->graph = graph;
  graph->node_count = node_count;
  model->values.items = arena_copy(arena, whole->values.items, (size_t)whole->values.count * sizeof(OnnxValue));
  for (OnnxValue *value = model->values.items; value < model->values.items + model->values.count; value++) {
    if (value->graph != whole->graph) continue;
    value->graph = graph;
    value->last_use = MIN(value->last_use, node_count);
  }
  LIST(int) outputs = {0};
  for (const OnnxNode *node = graph->nodes; node < graph->nodes + node_count; node++)
    for (int i = 0; i < node->output_count; i++)
      if (crosses_the_cut(model, node->outputs[i])) LIST_PUSH(arena, &outputs, node->outputs[i]);
  graph->outputs = outputs.items;
  graph->output_count = outputs.count;
  return model;
}
