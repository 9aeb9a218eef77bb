// The geometry that convolutions and pools share.
#ifndef TERCEL_ONNX_LOWER_WINDOW_H
#define TERCEL_ONNX_LOWER_WINDOW_H

#include "onnx/lower/lower.h"

// For signatures. The values of auto_pad are in the order of AutoPad.
#define WINDOW_ATTRIBUTES "auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID dilations kernel_shape pads strides"

typedef enum AutoPad { PAD_EXPLICIT, PAD_SAME_UPPER, PAD_SAME_LOWER, PAD_VALID } AutoPad;

// Each array has an entry for each spatial axis.
typedef struct SlidingWindow {
  int rank;
  AutoPad auto_pad;
  int64_t size[MAX_RANK], stride[MAX_RANK], dilation[MAX_RANK];
  Dim before[MAX_RANK], after[MAX_RANK], output[MAX_RANK];
} SlidingWindow;

// Reads strides, dilations, pads and auto_pad. The size is that of weights[O, C, window...], or kernel_shape if
// `weights` is NULL.
SlidingWindow window_attributes(const Op *op, int rank, const Node *weights);
// Also sets the outputs, and the pads that auto_pad asks for, over an input [N, C, space...].
SlidingWindow window_over(const Op *op, const Shape *input, const Node *weights);
// Splits padding between the two ends of an axis as auto_pad says.
void window_share_padding(SlidingWindow *window, int axis, Dim total);
static inline bool window_keeps_size(const SlidingWindow *window) {
  return window->auto_pad == PAD_SAME_UPPER || window->auto_pad == PAD_SAME_LOWER;
}
static inline int64_t window_span(const SlidingWindow *window, int axis) {
  return (window->size[axis] - 1) * window->dilation[axis] + 1;
}

#endif
