// Takes tensors apart and puts them together, for the operator families.
#ifndef TERCEL_ONNX_OPS_PARTS_H
#define TERCEL_ONNX_OPS_PARTS_H

#include "onnx/lower/compose.h"

Node *pick(Node *x, int axis, int64_t position);                    // without that axis
Node *equal_part(Node *x, int axis, int part, int part_count);      // fails unless the parts are whole
Node *stack(Node *const *parts, int count, int axis);               // along a new axis
Node *repeat_elements(Node *x, int axis, int64_t times, Dim count); // a, a, b, b, ..., cut to `count`
Node *with_length(Node *x, int axis, Dim count);                    // cut, or padded with zeros
Node *laid_end_to_end(Node *parts, int axis);                       // those along axis 0, joined along their own `axis`
Node *swap_last_axes(Node *x);                                      // a vector stays as it is
Node *plus_optional(Node *x, Node *addend);                         // the addend may be NULL
Node *constant_of_reals(Graph *graph, DType type, Shape shape, const double *values);

#endif
