// Reads ONNX Runtime's graphs. Lists live in the task's scratch memory, and are empty once it has failed.
#ifndef TERCEL_ORT_GRAPH_H
#define TERCEL_ORT_GRAPH_H

#include "task.h"

typedef struct Nodes {
  const OrtNode **items;
  size_t count;
} Nodes;

typedef struct Values {
  const OrtValueInfo **items; // NULL where a node leaves one out
  size_t count;
} Values;

typedef struct Attributes {
  const OrtOpAttr **items;
  size_t count;
} Attributes;

typedef struct Subgraphs {
  const OrtGraph **items;
  const char **names;
  size_t count;
} Subgraphs;

typedef struct Bytes {
  void *data;
  size_t size;
} Bytes;

typedef struct NodeNames {
  const char *name, *op, *domain;
} NodeNames;

typedef struct Opsets {
  const char **domains;
  int64_t *versions;
  size_t count;
} Opsets;

Opsets graph_opsets(Task *task, const OrtGraph *graph);
Nodes graph_nodes(Task *task, const OrtGraph *graph); // in topological order
Values graph_inputs(Task *task, const OrtGraph *graph);
Values graph_outputs(Task *task, const OrtGraph *graph);
Values graph_initializers(Task *task, const OrtGraph *graph);

NodeNames node_names(Task *task, const OrtNode *node);
Values node_inputs(Task *task, const OrtNode *node);
Values node_captures(Task *task, const OrtNode *node); // what its subgraphs take from outside
Values node_outputs(Task *task, const OrtNode *node);
Values nodes_uses(Task *task, Nodes nodes); // their inputs and captures, with repeats and without NULLs
Attributes node_attributes(Task *task, const OrtNode *node);
Subgraphs node_subgraphs(Task *task, const OrtNode *node);

Bytes attribute_read(Task *task, const OrtOpAttr *attribute, OrtOpAttrType type); // a NUL follows the data
const char *value_name(Task *task, const OrtValueInfo *value);                    // "" for NULL
const OrtTypeInfo *value_type(Task *task, const OrtValueInfo *value);             // NULL if unknown
bool value_is_constant(Task *task, const OrtValueInfo *value);
const char *value_fixed_sizes(Task *task, const OrtValueInfo *value); // such as "1x128"; NULL if any is open

// An OrtValue that holds a tensor.
typedef struct TensorView {
  ONNXTensorElementDataType type;
  const int64_t *shape;
  size_t rank, count;
  void *data; // NULL for strings
} TensorView;

TensorView tensor_view(Task *task, const OrtValue *value);
Bytes tensor_string(Task *task, const OrtValue *value, size_t index);

#endif
