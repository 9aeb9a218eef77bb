// Makes nodes. Builders check types and shapes, failing with ERROR_MODEL and the shapes at fault. They simplify as they
// go (views of views, arithmetic on literals), so the node that comes back may be of another primitive.
//
// An empty result is always a literal, and so is a reduce or matmul over nothing: no other node has an empty input.
#ifndef TERCEL_GRAPH_BUILD_H
#define TERCEL_GRAPH_BUILD_H

#include "graph/graph.h"

Node *g_input(Graph *graph, DType type, Shape shape); // joins graph->inputs
// `data` must outlive the graph. The constant is identified by `name` and not by its address, so that fingerprints are
// the same in every process. Name 0 makes a copy.
Node *g_named_constant(Graph *graph, DType type, Shape shape, const void *data, uint64_t name);
Node *g_constant_copy(Graph *graph, DType type, Shape shape, const void *data); // identified by its contents
Node *g_literal(Graph *graph, DType type, Shape shape, Scalar value);
Node *g_number(Graph *graph, DType type, double value); // rank 0
Node *g_iota(Graph *graph, Shape shape, Dim value);     // in terms of graph_axis and sizes
Node *g_dim(Graph *graph, Dim value);                   // int64, rank 0

// Operands broadcast as in numpy.
Node *g_unary(MapOp op, Node *x);
Node *g_binary(MapOp op, Node *a, Node *b);
Node *g_with_number(MapOp op, Node *a, double b);
Node *g_select(Node *condition, Node *if_true, Node *if_false);
Node *g_cast(Node *x, DType type);
Node *g_bitcast(Node *x, DType type);
static inline Node *g_add(Node *a, Node *b) { return g_binary(MAP_ADD, a, b); }
static inline Node *g_sub(Node *a, Node *b) { return g_binary(MAP_SUB, a, b); }
static inline Node *g_mul(Node *a, Node *b) { return g_binary(MAP_MUL, a, b); }
static inline Node *g_div(Node *a, Node *b) { return g_binary(MAP_DIV, a, b); }

Node *g_reshape(Node *x, Shape shape);
Node *g_transpose(Node *x, const int *order);
Node *g_move_axis(Node *x, int from, int to);
Node *g_view(Node *x, Shape shape, Shape at);
Node *g_padded_view(Node *x, Shape shape, Shape at, Node *fill); // a NULL fill is zero, in g_pad too
Node *g_broadcast(Node *x, Shape shape);
Node *g_narrow(Node *x, unsigned axes); // keeps these axes whole, and the first element along each other one
Node *g_slice(Node *x, int axis, Dim start, Dim count, int64_t step);
Node *g_pad(Node *x, int axis, Dim before, Dim after, Node *fill);
Node *g_concat(Node *const *parts, int count, int axis);
// indices[axis] is NULL where at.dims[axis] applies, else an integer tensor that broadcasts to the shape (of updates).
Node *g_gather(Node *source, Shape shape, Shape at, Node *const *indices);
Node *g_scatter(Node *target, Node *updates, Shape at, Node *const *indices, MapOp combine);

Node *g_reduce(MapOp op, Node *x, unsigned axes);
Node *g_scan(MapOp op, Node *x); // inclusive, along the last axis
Node *g_scan_by(ScanRule rule, Node *x);
Node *g_partial_sort(Node *x, SortRule rule, Dim count); // only the first `count` positions of each row
static inline Node *g_sort_runs(Node *x, SortRule rule) { return g_partial_sort(x, rule, node_dim(x, -1)); }
static inline Node *g_sort(Node *x, bool descending) { return g_sort_runs(x, (SortRule){descending, 1}); }
Scalar sort_last_value(DType type, bool descending); // a stable sort leaves padding of this value at the end
Node *g_suppress(SuppressRule rule, Node *const inputs[SUPPRESS_INPUTS], Dim most);
Node *g_box_pool(MapOp op, Node *images, Node *boxes, Dim height, Dim width);
Node *g_softmax(Node *x, int axis);

Node *g_batched_matmul(Node *a, Node *b);
Node *g_matmul(Node *a, Node *b); // as in numpy; an unbatched `b` turns the batch of `a` into rows
Node *g_block_scaled_matmul(Node *a, Node *b, BlockScaling blocks); // it has no decomposition
Node *g_conv(Node *x, Node *w, ConvWindow window, const Dim *output_sizes);
// From the phases of an upsampling conv, y[N, steps..., groups, phases..., O], to [N, steps * phases..., groups * O].
Node *g_interleave_phases(Node *y, int rank);
Node *g_attention(Node *q, Node *k, Node *v, Node *bias, AttentionRule rule); // the bias broadcasts, or is NULL
Node *g_attention_of(AttentionInputs inputs, AttentionRule rule);

Node *g_rebuild(const Node *node, Node *const *inputs); // the same primitive on other inputs
// A matmul, conv, attention or recurrent cell in simpler primitives: its fallback and its test oracle.
Node *g_decompose(const Node *node);

#endif
