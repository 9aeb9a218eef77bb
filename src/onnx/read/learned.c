#include "onnx/read/learned.h"

#include <string.h>

#include "base/text.h"
#include "onnx/lower/operators.h"

enum { LARGE_BYTES = 256 };

static bool is_large(const OnnxTensor *tensor) { return tensor->count * dtype_bits(tensor->type) / 8 >= LARGE_BYTES; }

// Small tensors of the other types are shapes, axes, indices and switches, which belong to the graph.
static bool may_be_learned(const OnnxTensor *tensor) {
  if (tensor->type == DT_STRING || !tensor->count) return false;
  return is_large(tensor) || (tensor->type != DT_I64 && tensor->type != DT_I32 && tensor->type != DT_BOOL);
}

bool onnx_looks_learned(const OnnxTensor *tensor) { return may_be_learned(tensor) && tensor->count > 1; }

// The scales and the region of a resizing are floats, but say only what shape the result has.
static void unmark_geometry(OnnxModel *model, const OnnxGraph *graph) {
  for (const OnnxNode *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
    bool resizes = !*node->domain && (!strcmp(node->op, "Resize") || !strcmp(node->op, "Upsample"));
    for (int i = 1; resizes && i < node->input_count; i++) {
      OnnxValue *value = node->inputs[i] < 0 ? NULL : &model->values.items[node->inputs[i]];
      if (value && value->is_learned) value->is_learned = is_large(value->initializer);
    }
    for (int i = 0; i < node->attribute_count; i++)
      if (node->attributes[i].graph) unmark_geometry(model, node->attributes[i].graph);
  }
}

// Subgraphs and calls of functions may repeat a name. The second is then called "name#2".
static const char *unused_name(Arena *arena, Arena *scratch, const OnnxModel *model, Table *repeats, const char *name) {
  if (!onnx_weight(model, name)) return name;
  int *count = table_get(repeats, name, strlen(name));
  if (!count) table_put(scratch, repeats, name, strlen(name), count = NEW(scratch, int, 1));
  for (;;) {
    const char *numbered = arena_printf(arena, "%s#%d", name, ++*count + 1);
    if (!onnx_weight(model, numbered)) return numbered;
  }
}

void onnx_find_weights(Arena *arena, Arena *scratch, OnnxModel *model) {
  Table repeats = {0};
  for (int i = 0; i < model->values.count; i++) {
    OnnxValue *value = &model->values.items[i];
    const OnnxTensor *tensor = value->initializer;
    if (!tensor) continue;
    if (value->is_main_initializer) {
      value->weight_name = value->name;
      value->is_learned = may_be_learned(tensor) && tensor->rank;
    } else if (may_be_learned(tensor) || tensor->is_missing) {
      value->weight_name = unused_name(arena, scratch, model, &repeats, value->name);
      value->is_learned = onnx_looks_learned(tensor);
      table_put(arena, &model->weights, value->weight_name, strlen(value->weight_name),
                arena_copy(arena, &i, sizeof i));
    }
  }
  unmark_geometry(model, model->graph);
}

static bool holds_weights(const OnnxNode *node, const OnnxAttribute *attribute) {
  if (attribute->tensor) return onnx_looks_learned(attribute->tensor);
  bool is_classical = !strcmp(node->domain, ML_DOMAIN);
  if (attribute->floats) return attribute->count > (is_classical ? 1 : MOST_SETTINGS);
  return is_classical && attribute->ints && (size_t)attribute->count * sizeof(int64_t) >= LARGE_BYTES;
}

const char *onnx_learned_attribute(Arena *arena, const OnnxGraph *graph) {
  for (const OnnxNode *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
    for (int i = 0; i < node->attribute_count; i++) {
      const OnnxAttribute *attribute = &node->attributes[i];
      if (holds_weights(node, attribute))
        return arena_printf(arena, "the attribute '%s' of node '%s' (%s)", attribute->name, node->name, node->op);
      const char *inner = attribute->graph ? onnx_learned_attribute(arena, attribute->graph) : NULL;
      if (inner) return inner;
    }
  return NULL;
}
