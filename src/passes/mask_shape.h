// Proves that an attention mask is uniform, or a causal triangle: one value up to a diagonal and another beyond it.
#ifndef TERCEL_PASSES_MASK_SHAPE_H
#define TERCEL_PASSES_MASK_SHAPE_H

#include "graph/graph.h"

typedef enum MaskKind { MASK_UNKNOWN, MASK_UNIFORM, MASK_TRIANGLE } MaskKind;

typedef struct MaskShape {
  MaskKind kind;
  Dim offset;
  Scalar lower, upper; // where column <= row + offset, and elsewhere; a uniform mask has its value in both
} MaskShape;

// Rows and columns are the last two axes.
MaskShape mask_shape(const Node *mask);

#endif
