// Matmul weights that data selects from a constant table, as a mixture of experts does. In the graph they are a plain
// gather, which is their fallback. The planner recognises it, and has the GEMM read the table in place.
#ifndef TERCEL_GRAPH_INDEXED_WEIGHTS_H
#define TERCEL_GRAPH_INDEXED_WEIGHTS_H

#include "graph/graph.h"

// Turns integer indices [batch] into int32 ones in [0, count). The run reports an index that is out of range.
Node *g_checked_indices(Node *indices, Dim count);
// The matrices [batch, K, N] that the result of g_checked_indices selects from the constant table [count, K, N].
Node *g_indexed_weights(Node *table, Node *indices);
// The checked indices if the node is such a selection, whose table is then its first input. Otherwise NULL.
Node *indexed_weights_indices(Node *weights);

#endif
