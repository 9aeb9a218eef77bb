// Exact arithmetic between an integer tensor and a real attribute. It needs no float64, which some devices lack.
#ifndef TERCEL_ONNX_OPS_INTEGERS_H
#define TERCEL_ONNX_OPS_INTEGERS_H

#include "onnx/lower/compose.h"

Node *integer_is_above(Node *x, double bound);
Node *integer_is_below(Node *x, double bound);
// The sum as a cast would give it: cut toward zero, and saturated at 32 or 64 bits. The addend must not be NaN.
Node *integer_plus_real(Node *x, double addend);

#endif
