// The elementary functions that the map operations lack, to within a few units in the last place.
#ifndef TERCEL_ONNX_LOWER_FUNCTIONS_H
#define TERCEL_ONNX_LOWER_FUNCTIONS_H

#include "graph/graph.h"

// They take float32 or float64.
Node *log_one_plus(Node *x);
Node *exp_minus_one(Node *x);
Node *tangent(Node *x);
Node *arc_sine(Node *x);
Node *arc_cosine(Node *x);
Node *arc_tangent(Node *x);
Node *hyperbolic_sine(Node *x);
Node *hyperbolic_cosine(Node *x);
Node *arc_sinh(Node *x);
Node *arc_cosh(Node *x);
Node *arc_tanh(Node *x);

#endif
