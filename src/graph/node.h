// Helpers shared by the node builders. Private to this folder.
#ifndef TERCEL_GRAPH_NODE_H
#define TERCEL_GRAPH_NODE_H

#include "graph/build.h"

// The graph's one node that equals the draft. A draft needs no id, origin or fingerprint, and its inputs are copied.
// A constant's draft does carry a fingerprint: the identity of its data.
Node *node_intern(const Node *draft);
DType find_exact_type(const Node *node);
const LoopRegion *find_region(const Node *node);

// Fails if a size is negative or the count overflows. A size from data never counts as empty.
bool is_empty_shape(const Graph *graph, const Shape *shape);
static inline bool node_is_empty(const Node *node) { return is_empty_shape(node->graph, &node->shape); }
static inline Node *zeros(Graph *graph, DType type, Shape shape) { return g_literal(graph, type, shape, (Scalar){0}); }
static inline const char *node_shape_string(const Node *node) { return shape_string(node->graph->arena, &node->shape); }

void require_axis(const Node *node, int axis);
void require_same_type(const char *what, const Node *a, const Node *b);
Shape broadcast_shapes(const Graph *graph, const Shape *a, const Shape *b);

// graph_axes, but 0 along axes of size 1: the one form that stored coordinates take.
Shape own_coordinates(const Graph *graph, const Shape *shape);
Shape coordinates_at(const Graph *graph, const Shape *at, const Shape *coordinates);
// The bounds of a coordinate over the shape. False unless it is linear in the axes.
bool find_extremes(const Graph *graph, Dim at, const Shape *shape, Dim *lowest, Dim *highest);
// Whether first <= at < end is proved all over the shape.
bool stays_within(const Graph *graph, Dim at, const Shape *shape, Dim first, Dim end);

#endif
