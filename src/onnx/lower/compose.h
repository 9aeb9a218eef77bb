// Combinations of primitives that several operator families use.
#ifndef TERCEL_ONNX_LOWER_COMPOSE_H
#define TERCEL_ONNX_LOWER_COMPOSE_H

#include "onnx/lower/lower.h"

static inline unsigned axes_from(int first, int rank) { return (1u << rank) - (1u << first); }
static inline Node *number_like(const Node *x, double value) { return g_number(x->graph, x->type, value); }
static inline Node *reciprocal(Node *x) { return g_div(number_like(x, 1), x); }
static inline Node *logical_not(Node *x) { return g_unary(MAP_NOT, x); }
static inline Node *is_nan(Node *x) { return logical_not(g_binary(MAP_EQ, x, x)); }
static inline Node *clamp(Node *x, double low, double high) {
  return g_with_number(MAP_MIN, g_with_number(MAP_MAX, x, low), high);
}
// Halves as float32, and other types as they are.
static inline Node *widened(Node *x) { return dtype_is_half(x->type) ? g_cast(x, DT_F32) : x; }

unsigned axis_set(Ints axes, int rank); // one bit an axis; negative ones count from the end
Shape shape_spliced(const Shape *shape, int first, int end, Shape middle); // with `middle` in place of those axes
void require_indices_within(const Node *x, int axis, const Node *indices); // along every other axis

Node *dim_as(Graph *graph, Dim value, DType type);            // rank 0
Node *positions(Graph *graph, Dim count, int axis, int rank); // int64 0, 1, ... along `axis`; other sizes are 1
Node *along_axis(Node *vector, int axis, int rank);           // reshaped so that it broadcasts along `axis`
Node *insert_axis(Node *x, int axis);                         // of size 1
Node *drop_axes(Node *x, unsigned axes);                      // of size 1
Node *with_trailing_axes(Node *x, int rank);                  // of size 1, up to that rank
Node *flattened(Node *x);                                     // to rank 1
Node *clamped_index(Node *index, Dim size);         // within [0, size), in a way that spares a gather its check
Node *take(Node *x, int axis, Node *indices);       // as Gather
Node *take_along(Node *x, int axis, Node *indices); // as GatherElements
Node *is_extreme(Node *x, Node *extreme);           // equal to it, or NaN
Node *arg_extreme(const Op *owner, MapOp op, Node *x, int axis, bool prefer_last); // the axis stays, with size 1

Node *mean(Node *x, unsigned axes); // of integers: exact, and cut toward zero
Node *p_norm(const Op *owner, Node *x, unsigned axes,
             double order); // float32 for halves; overflows only where the norm does
// log(sum(exp(x))) for an x whose greatest element along the axes is 0. It stays accurate where the others are tiny.
Node *log_sum_exp_of_shifted(Node *x, unsigned axes);
Node *log_softmax(Node *x, int axis);
Node *softplus(Node *x);
Node *gelu(Node *x, bool by_tanh);
// The activation with this operator name, or NULL if there is none. It has ONNX's defaults for the parameters that
// are not given: alpha then beta (or gamma), or Clip's bounds.
Node *activate(const char *name, Node *x, Reals parameters);

typedef struct Normalized {
  Node *value, *mean, *inverse_deviation;
} Normalized;

// Layer normalisation, or root-mean-square normalisation (which has no mean) unless `centered`. The statistics of
// halves are float32.
Normalized normalize(Node *x, unsigned axes, double epsilon, bool centered);
Node *scale_and_shift(Node *x, Node *scale, Node *shift); // either may be NULL; they are cast to the type of `x`

// Conv with this node's attributes, on ONNX's channels-first tensors. The bias may be NULL.
Node *convolve(Op *op, Node *x, Node *w, Node *bias);
// With this node's attributes. `counts_overhang` divides by the whole window even where ceil_mode takes it past the
// pads.
Node *average_pool(Op *op, Node *x, bool counts_overhang);
Node *gemm(Op *op); // with this node's attributes and inputs

#endif
