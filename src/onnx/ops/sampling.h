// Reads a tensor between its elements.
#ifndef TERCEL_ONNX_OPS_SAMPLING_H
#define TERCEL_ONNX_OPS_SAMPLING_H

#include "onnx/lower/compose.h"

typedef enum Filter { FILTER_NEAREST, FILTER_LINEAR, FILTER_CUBIC } Filter;
// What lies beyond the ends. A mirror stands on the outer edges of the end elements, or on their centres.
typedef enum Border { BORDER_ZEROS, BORDER_REPEAT, BORDER_MIRROR_EDGE, BORDER_MIRROR_CENTER } Border;

#define USUAL_CUBIC_SLOPE (-0.75)

// The type in which the coordinates and weighted sums for a tensor are computed.
static inline DType sampling_type(const Node *x) { return x->type == DT_F64 ? DT_F64 : DT_F32; }
// The filter is zero from this distance on.
static inline int filter_radius(Filter filter) { return filter == FILTER_CUBIC ? 2 : 1; }
Node *filter_weight(Filter filter, Node *distance, double cubic_slope);

Node *is_within(Node *index, Dim size);
Node *nearest_within(Node *index, Dim size);

// A gather whose last `rank` coordinates are fractional.
typedef struct Sampling {
  Node *source;
  Shape shape, at; // as in g_gather, and so are the indices
  Node *indices[MAX_RANK];
  int rank;
  Node *coordinates[MAX_RANK]; // of the sampling type
  Filter filter;
  Border border;
  MapOp combine; // of the weighted elements
} Sampling;

Node *gather_pixels(const Sampling *sampling); // at its indices alone, which every sampled axis has
Node *sample(Sampling sampling);               // of the sampling type

#endif
