// Edits the main graph of a model that has been read. The lists become the graph at the end.
#ifndef TERCEL_GENERATE_GRAPH_EDIT_H
#define TERCEL_GENERATE_GRAPH_EDIT_H

#include "onnx/read/model.h"

typedef struct GraphEdit {
  Arena *arena; // the model's
  OnnxModel *model;
  LIST(OnnxNode) nodes;
  LIST(int) inputs, outputs;
} GraphEdit;

// It starts with the graph's nodes, and no inputs or outputs.
GraphEdit edit_begin(Arena *arena, OnnxModel *model);
void edit_finish(Arena *scratch, GraphEdit *edit);

static inline OnnxValue *edit_value(const GraphEdit *edit, int value) { return &edit->model->values.items[value]; }
int edit_add_value(GraphEdit *edit, const char *name);
int edit_add_input(GraphEdit *edit, const char *name);
// A node of Tercel's own domain, with copies of the given one's lists. The second adds it to the graph.
OnnxNode edit_internal_node(const GraphEdit *edit, OnnxNode node);
void edit_add_node(GraphEdit *edit, OnnxNode node);
OnnxAttribute edit_integer_attribute(const GraphEdit *edit, const char *name, int64_t value);
int edit_reader_count(const GraphEdit *edit, int value);

#endif
