// An ONNX file, read into plain structures. Large tensors stay in the file until they are needed.
// Immutable once read.
#ifndef TERCEL_ONNX_READ_MODEL_H
#define TERCEL_ONNX_READ_MODEL_H

#include "base/dtype.h"
#include "base/lazy_file.h"
#include "base/table.h"
#include "shape/shape.h"

typedef struct OnnxGraph OnnxGraph;

typedef struct OnnxTensor {
  const char *name;
  DType type;
  int rank;
  int64_t sizes[MAX_RANK], count;
  Bytes data;           // in the layout of raw_data, perhaps unaligned
  const Bytes *strings; // of a string tensor
  LazyFile *file;       // of the data, which must be read through it. That of a small tensor or an attribute is kept.
  const void *origin;   // the message that declares it
  bool is_supplied;     // by the caller, in place of what that message holds
  unsigned number;      // tells its data from the model's others, alike in every process; 0 if it is known by contents
  // What only the weights of an engine have:
  bool is_missing;
  DType narrowed_to; // the half type in which the data holds a float32 tensor; or DT_NONE
  uint64_t checksum; // of the data; 0 if unknown
} OnnxTensor;

// What the file declares. Binding for graph inputs; a hint elsewhere.
typedef struct OnnxType {
  bool is_sequence, is_optional;
  DType key;               // of a map, or of the maps in a sequence, whose values the rest describes; otherwise DT_NONE
  DType element;           // DT_NONE if not declared
  int rank;                // -1 if not declared
  int64_t sizes[MAX_RANK]; // -1 where symbolic
  const char *symbols[MAX_RANK]; // NULL where unnamed
} OnnxType;

static inline const char *onnx_kind_name(const OnnxType *type) {
  return type->is_sequence ? "sequence" : type->key ? "map" : "tensor";
}

// Values are numbered across the whole model, so a subgraph names an outer value by the same number.
typedef struct OnnxValue {
  const char *name;
  const OnnxType *type;          // or NULL
  const OnnxTensor *initializer; // or NULL; Constant nodes become initialisers
  const char *weight_name;       // under which the caller can replace the initialiser; or NULL
  bool is_main_initializer;      // a dense one of the main graph
  bool is_learned;               // it may come from training, so a weightless engine leaves it out
  const OnnxGraph *graph;
  int producer; // the node in that graph, or -1
  int last_use; // the last node of that graph to use it, through subgraphs too; node_count for an output; or -1
  // Follows from constants and sizes alone and no host step takes it, so a run may never hold it: each segment that
  // needs it lowers its producer again. That counts as a use of the producer's inputs.
  bool is_repeatable;
} OnnxValue;

typedef struct OnnxAttribute {
  const char *name;
  int count; // 1 for a single value
  const int64_t *ints;
  const float *floats;
  const Bytes *strings; // each followed by a NUL
  const OnnxTensor *tensor;
  const OnnxGraph *graph;
  const OnnxType *type;
  const void *origin; // its message
} OnnxAttribute;

typedef struct OnnxNode {
  const char *name;        // never empty: made up from the first output where the file has none
  const char *op, *domain; // the default domain is ""
  int opset;               // 0 if the model does not import the domain
  bool has_hidden_input;   // the last input is one that the reader has added
  bool is_unchecked;       // as its file is
  int input_count, output_count, attribute_count;
  const int *inputs, *outputs; // -1 where left out
  const OnnxAttribute *attributes;
} OnnxNode;

struct OnnxGraph {
  const char *name;
  int node_count, input_count, output_count, capture_count;
  const OnnxNode *nodes; // in an order that runs, with the model's own functions inlined
  const int *inputs, *outputs;
  const int *captures; // the outer values that it or its subgraphs use
  const int *draw;     // the value that its random nodes draw from, which its first node makes; or NULL
};

typedef struct OnnxProperty {
  const char *key, *value;
} OnnxProperty;

typedef LIST(const char *) PathList;

typedef struct OnnxModel {
  const char *producer, *domain, *description, *graph_description;
  int64_t ir_version, version;
  LIST(OnnxProperty) metadata;
  LIST(OnnxValue) values;
  const OnnxGraph *graph;
  Table weights; // by `weight_name`: an int, the value
  unsigned last_tensor_number;
  PathList sources; // the files that hold it and its weights, which no output may replace
} OnnxModel;

typedef struct NamedBytes {
  const char *name;
  Bytes bytes;
} NamedBytes;

// An encoded model, and where its external data is sought. All of it outlives the model.
typedef struct OnnxFile {
  const char *path; // in whose folder external data is sought; or NULL
  Bytes bytes;
  LazyFile *lazy;          // of the bytes
  const NamedBytes *files; // in memory, by location; these come before the folder
  int file_count;
  Table replaced; // by name: weights that the caller gives, so that their external data is not sought
  // The first engines were written without a check of their nodes. They may hold what no schema defines, or the wrong
  // opset, and must open all the same.
  bool is_unchecked;
  // Or this sets the data of each external tensor.
  void (*find_tensor)(const void *context, const char *location, OnnxTensor *tensor);
  const void *context;
} OnnxFile;

OnnxFile onnx_open_file(Arena *arena, const char *path);
OnnxModel *onnx_read(Arena *arena, const OnnxFile *file);
// A NodeProto outside any model. Its values are all number 0, and attributes that hold graphs or tensors are left
// empty.
OnnxNode onnx_read_lone_node(Arena *arena, Bytes node_proto, int64_t opset);
OnnxTensor onnx_read_tensor(Arena *arena, Bytes tensor_proto);

uint64_t onnx_initializer_bytes(const OnnxModel *model);
const OnnxValue *onnx_weight(const OnnxModel *model, const char *name);      // NULL if absent
const OnnxAttribute *onnx_attribute(const OnnxNode *node, const char *name); // NULL if absent

#endif
