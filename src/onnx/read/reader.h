// What the files that read a ModelProto share.
#ifndef TERCEL_ONNX_READ_READER_H
#define TERCEL_ONNX_READ_READER_H

#include "onnx/read/protobuf.h"
#include "onnx/read/tensor_proto.h"

typedef struct Reader {
  Arena *arena, *scratch;
  TensorSource tensors;
  OnnxModel *model;
  Bytes bytes;
  Table opsets;    // int: the version, by domain
  Table functions; // Bytes, by function_key
  int node_count;
  size_t inlined_bytes;
} Reader;

typedef LIST(OnnxNode) OnnxNodeList;

// The names of one graph, or of one call of a function.
typedef struct NameScope {
  const struct NameScope *outer; // NULL in a function, which sees its own names only
  Table names;                   // int: the value, or -1 for an argument that is left out
  OnnxGraph *graph;
  OnnxNodeList *nodes;
  Table opsets;         // a function's own
  const OnnxNode *call; // which has the attributes that references name
  int depth;
} NameScope;

static inline OnnxValue *value_at(Reader *reader, int value) { return &reader->model->values.items[value]; }

static inline const OnnxTensor *kept(Reader *reader, OnnxTensor tensor) {
  return arena_copy(reader->arena, &tensor, sizeof tensor);
}

// model.c
int new_value(Reader *reader, const NameScope *scope, const char *name);
void add_unary_node(Reader *reader, NameScope *scope, OnnxNode node, int input, int output);
const OnnxGraph *read_graph(Reader *reader, const NameScope *outer, Bytes message);

// attributes.c
const OnnxType *read_type(Reader *reader, Bytes message);
// Adds those that the node lacks. A reference to an attribute that the call leaves out adds nothing.
void add_attributes(Reader *reader, const NameScope *scope, OnnxNode *node, BytesList messages);
const OnnxTensor *constant_tensor(Reader *reader, const OnnxNode *node); // of a Constant node

// hidden_inputs.c
void add_hidden_inputs(Reader *reader, NameScope *scope, OnnxNode *node);

#endif
