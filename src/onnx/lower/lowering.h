// The state of one segment's lowering, shared by the files behind lower.h.
#ifndef TERCEL_ONNX_LOWER_LOWERING_H
#define TERCEL_ONNX_LOWER_LOWERING_H

#include "onnx/lower/known.h"
#include "onnx/lower/lower.h"
#include "onnx/lower/padding.h"
#include "onnx/lower/segment.h"

typedef struct Sequence Sequence; // of onnx/ops/sequence.h

typedef struct Lowering {
  Arena *arena;
  const SegmentRequest *request;
  Segment *segment;
  Table tensors;   // by value
  Table sequences; // by value: those that exist only while lowering
  Table symbols;   // Dim, by name and size
  KnownValues known;
  Padding padding;
  const LoopRegion *region; // of the loop body that is being lowered
  bool is_ending;           // the failure under way is no error: it ends the segment
  int awaited_value;        // whose contents the next segment needs, or -1
} Lowering;

Tensor lowering_tensor(Lowering *lowering, int value);
void lowering_define(Lowering *lowering, int value, Tensor tensor);
void lowering_redefine(Lowering *lowering, int value, Tensor tensor);   // of a value that has a tensor
const Sequence *lowering_sequence(const Lowering *lowering, int value); // or NULL
void lowering_define_sequence(Lowering *lowering, int value, const Sequence *sequence);
// Lowers all nodes of a subgraph into the segment, or ends the segment.
void lowering_inline(Lowering *lowering, const OnnxGraph *graph);
// Calls a lowering that keeps input `index` on the device. If that fails, the segment ends to read the input back.
void lowering_attempt(Op *op, int index, void (*lower)(Op *op));
// Ends the segment before the node of the source graph that is being lowered.
_Noreturn void lowering_end(Lowering *lowering, int awaited_value);
Tensor tensor_of_initializer(Graph *graph, const OnnxTensor *initializer);

#endif
