// Constants for the graphs of tests.
#ifndef TERCEL_TESTS_GRAPH_CONSTANT_H
#define TERCEL_TESTS_GRAPH_CONSTANT_H

#include "graph/build.h"

// A constant that is identified by the address of its data, which must outlive the graph.
static inline Node *constant_at(Graph *graph, DType type, Shape shape, const void *data) {
  return g_named_constant(graph, type, shape, data, (uintptr_t)data);
}

#endif
