// Reads the attributes of a sliding window and places it over an input.
#include "onnx/lower/window.h"

enum { MAX_WINDOW_SETTING = 1 << 30 };

static void read_setting(const Op *op, const char *name, int count, int64_t least, int64_t *values) {
  Ints given = attr_ints(op, name);
  REQUIRE(!given.count || given.count == count, "attribute '%s' must have %d elements, but has %d", name, count,
          given.count);
  for (int i = 0; i < count; i++) {
    values[i] = given.count ? given.at[i] : MAX(least, 0);
    REQUIRE(values[i] >= least && values[i] <= MAX_WINDOW_SETTING, "attribute '%s' cannot hold %lld", name,
            (long long)values[i]);
  }
}

SlidingWindow window_attributes(const Op *op, int rank, const Node *weights) {
  REQUIRE(rank >= 1 && rank <= MAX_RANK - 2, "the input must have a batch, channels and at least one more axis");
  REQUIRE(!weights || weights->shape.rank == rank + 2, "the weights must have the rank of the input, %d", rank + 2);
  REQUIRE(weights || attr_ints(op, "kernel_shape").count, "attribute 'kernel_shape' is missing");
  SlidingWindow window = {.rank = rank, .auto_pad = (AutoPad)attr_choice(op, "auto_pad")};
  int64_t pads[2 * MAX_RANK];
  read_setting(op, "kernel_shape", rank, 1, window.size);
  read_setting(op, "strides", rank, 1, window.stride);
  read_setting(op, "dilations", rank, 1, window.dilation);
  read_setting(op, "pads", 2 * rank, 0, pads);
  for (int i = 0; i < rank; i++) {
    if (weights) window.size[i] = dim_specialize(node_dim(weights, i + 2));
    REQUIRE(window.size[i] >= 1 && window.size[i] <= MAX_WINDOW_SETTING, "the window cannot have size %lld",
            (long long)window.size[i]);
    if (window.auto_pad != PAD_EXPLICIT) continue;
    window.before[i] = dim_const(pads[i]);
    window.after[i] = dim_const(pads[rank + i]);
  }
  return window;
}

void window_share_padding(SlidingWindow *window, int axis, Dim total) {
  total = dim_max(total, dim_const(0));
  Dim half = dim_div(total, dim_const(2));
  window->before[axis] = window->auto_pad == PAD_SAME_UPPER ? half : dim_sub(total, half);
  window->after[axis] = dim_sub(total, window->before[axis]);
}

static Dim explicit_output(const SlidingWindow *window, int axis, Dim size, bool rounds_up) {
  Dim stride = dim_const(window->stride[axis]), end_of_data = dim_add(size, window->before[axis]);
  Dim room = dim_plus(dim_add(end_of_data, window->after[axis]), -window_span(window, axis));
  Dim last = rounds_up ? dim_ceil_div(room, stride) : dim_div(room, stride);
  // An empty axis may give an empty result, but data must not vanish unnoticed.
  bool fits =
      dim_decide_le(dim_const(0), last) || (dim_decide_eq(size, dim_const(0)) && dim_decide_eq(last, dim_const(-1)));
  REQUIRE(fits, "a window of %lld does not fit in a size of %lld", (long long)window_span(window, axis),
          (long long)dim_hint(size));
  bool starts_past_data = rounds_up && dim_decide_le(end_of_data, dim_mul(last, stride));
  return dim_plus(last, !starts_past_data);
}

SlidingWindow window_over(const Op *op, const Shape *input, const Node *weights) {
  SlidingWindow window = window_attributes(op, input->rank - 2, weights);
  bool rounds_up = attr_int(op, "ceil_mode", 0) && window.auto_pad == PAD_EXPLICIT;
  for (int i = 0; i < window.rank; i++) {
    Dim size = input->dims[i + 2];
    if (!window_keeps_size(&window)) {
      window.output[i] = explicit_output(&window, i, size, rounds_up);
      continue;
    }
    window.output[i] = dim_ceil_div(size, dim_const(window.stride[i]));
    Dim reach = dim_plus(dim_times(dim_plus(window.output[i], -1), window.stride[i]), window_span(&window, i));
    window_share_padding(&window, i, dim_sub(reach, size));
  }
  return window;
}
