// Lowers ONNX nodes to primitives, a segment at a time.
//
// Most models are one segment. A segment ends before a node that must run on the host, or whose lowering needs the
// contents of a tensor that the segment itself computes from data (the condition of an If, a shape from NonZero). The
// next segment gets that tensor as an input, reads it back, and is guarded on what it saw. On a GPU a count from data
// ends no segment until a node must know it, or until the work on padding would cost more than reading it back.
#ifndef TERCEL_ONNX_LOWER_SEGMENT_H
#define TERCEL_ONNX_LOWER_SEGMENT_H

#include "onnx/lower/padding.h"
#include "onnx/read/model.h"
#include "target/target.h"

// Whether an input of the model is bound to the same tensor as an output, and whether that is a growing one.
typedef enum Sharing { NOT_SHARED, SHARED_DENSE, SHARED_GROWING } Sharing;

// A value that exists when the segment starts.
typedef struct LiveValue {
  bool is_tensor; // otherwise a sequence or an absent optional, which only host steps take
  DType type;
  int rank;
  int64_t sizes[MAX_RANK];
  // Per axis: NULL fixes the size; "" makes it symbolic; equal names with equal sizes share one symbol.
  const char *symbols[MAX_RANK];
  Sharing sharing;
} LiveValue;

typedef struct SegmentRequest {
  const OnnxModel *model;
  const OnnxGraph *source;
  int first_node;
  void *context;
  // False if the value does not exist at run time: lowering then takes it from an initialiser or a constant node.
  bool (*describe)(void *context, int value, LiveValue *live);
  // The contents on the host, valid until lowering ends.
  const void *(*read)(void *context, int value);
  const Target *target; // or NULL; says what may stay on the device
} SegmentRequest;

// A tensor that the segment uses, in any way. The variant fits a run in which each has this type and rank, the
// constant sizes and any fixed contents, and in which the sizes taken from all of them agree and pass the guards.
typedef struct SegmentInput {
  int value;
  DType type;
  Shape shape;        // each a constant or one size symbol
  int port;           // in graph->inputs; -1 if no kernel reads it
  const void *fixed;  // the contents that it was compiled for, or NULL
  const Dim *symbols; // or, of a small integer tensor, each element as a constant or the size symbol that it sets
} SegmentInput;

// One for each of graph->outputs: the values that later nodes or the graph's outputs need.
typedef struct SegmentOutput {
  int value;
  DType type; // as ONNX has it; the node holds the bytes of the types that graphs lack
  Shape shape;
  // Differs from the shape only where that has sizes from data. The node is then a vector of this many elements, and
  // the dense tensor lies at its start.
  Shape bounds;
} SegmentOutput;

typedef struct Segment {
  Graph *graph;
  int end_node; // equal to first_node if that node must run on the host
  LIST(SegmentInput) inputs;
  LIST(SegmentOutput) outputs;
  CountRules rules;
  // The slots of the sizes from data that the outputs or the rules have. If there are any, the graph's last output is
  // an extra one: their values as int64.
  LIST(int) counted_slots;
  int awaited_value; // whose contents the next segment needs, or -1
} Segment;

// Failures name the node and its operator.
Segment *segment_lower(Arena *arena, const SegmentRequest *request);

// Appends a line (node, operator, domain, opset) for each node that has no row in the operator table or that its row
// refuses, with the reasons, in subgraphs too. Returns their number.
int onnx_list_unsupported(const OnnxModel *model, Text *lines);

typedef struct NodeFilter {
  bool (*takes)(const void *context, const OnnxNode *node);
  const void *context;
} NodeFilter;

// Only a node without a row can be excused.
int onnx_list_unsupported_except(const OnnxModel *model, NodeFilter excused, Text *lines);

#endif
