// Interpolation filters, and gathers at fractional coordinates.
#include "onnx/ops/sampling.h"

enum { MAX_SAMPLED_RANK = 4 };

static Node *times_plus(Node *a, Node *b, double c) { return g_with_number(MAP_ADD, g_mul(a, b), c); }

Node *filter_weight(Filter filter, Node *distance, double cubic_slope) {
  Node *d = g_with_number(MAP_MIN, g_unary(MAP_ABS, distance), filter_radius(filter));
  Node *to_one = g_sub(number_like(d, 1), d);
  if (filter != FILTER_CUBIC) return to_one;
  // Keys' kernel, factored so that its zeros are exact.
  Node *slope = times_plus(d, number_like(d, -(cubic_slope + 2)), 1);
  Node *inner = g_mul(to_one, times_plus(slope, d, 1));
  Node *to_two = g_with_number(MAP_SUB, d, 2);
  Node *outer = g_mul(to_one, g_with_number(MAP_MUL, g_mul(to_two, to_two), -cubic_slope));
  return g_select(g_with_number(MAP_LE, d, 1), inner, outer);
}

static Node *last_index(const Node *index, Dim size) { return dim_as(index->graph, dim_plus(size, -1), index->type); }

Node *nearest_within(Node *index, Dim size) {
  Node *last = last_index(index, size);
  return g_binary(MAP_MIN, g_with_number(MAP_MAX, index, 0), last);
}

Node *is_within(Node *index, Dim size) { return g_binary(MAP_EQ, index, nearest_within(index, size)); }

static Node *mirrored(Node *index, Dim size, Border border) {
  int repeated = border == BORDER_MIRROR_EDGE;
  Node *period = dim_as(index->graph, dim_times(dim_plus(size, repeated - 1), 2), index->type);
  Node *forward = g_binary(MAP_MAX, index, g_sub(number_like(index, -repeated), index));
  Node *phase = g_binary(MAP_REM, forward, period);
  return g_binary(MAP_MIN, phase, g_sub(g_with_number(MAP_SUB, period, repeated), phase));
}

// It names the channels last, so that the planner may choose to read a copy in which those of a pixel are adjacent.
Node *gather_pixels(const Sampling *sampling) {
  int last = sampling->source->shape.rank - 1, channels = last - sampling->rank;
  Node *pixels = g_move_axis(sampling->source, channels, last);
  if (!node_is_view(pixels, VIEW_TRANSPOSE))
    return g_gather(sampling->source, sampling->shape, sampling->at, sampling->indices);
  Shape at = sampling->at;
  Node *indices[MAX_RANK];
  for (int axis = 0; axis <= last; axis++) {
    int from = axis < channels ? axis : axis < last ? axis + 1 : channels;
    at.dims[axis] = sampling->at.dims[from];
    indices[axis] = sampling->indices[from];
  }
  return g_gather(pixels, sampling->shape, at, indices);
}

static Node *sample_from_axis(Sampling *sampling, int sampled);

static Node *read_tap(Sampling *sampling, int sampled, Node *position) {
  int axis = sampling->source->shape.rank - sampling->rank + sampled;
  Dim size = node_dim(sampling->source, axis);
  Node *index = g_cast(position, DT_I32);
  if (sampling->border >= BORDER_MIRROR_EDGE) index = mirrored(index, size, sampling->border);
  sampling->indices[axis] = nearest_within(index, size);
  Node *value = sample_from_axis(sampling, sampled + 1);
  if (sampling->border != BORDER_ZEROS) return value;
  Node *zero = number_like(value, 0);
  return g_select(is_within(index, size), value, zero);
}

static Node *sample_from_axis(Sampling *sampling, int sampled) {
  if (sampled == sampling->rank) return g_cast(gather_pixels(sampling), sampling_type(sampling->source));
  Node *coordinate = sampling->coordinates[sampled];
  if (sampling->filter == FILTER_NEAREST) return read_tap(sampling, sampled, g_unary(MAP_ROUND, coordinate));
  int radius = filter_radius(sampling->filter);
  Node *below = g_unary(MAP_FLOOR, coordinate), *result = NULL;
  for (int step = 1 - radius; step <= radius; step++) {
    Node *position = g_with_number(MAP_ADD, below, step);
    Node *weight = filter_weight(sampling->filter, g_sub(position, coordinate), USUAL_CUBIC_SLOPE);
    Node *term = g_mul(read_tap(sampling, sampled, position), weight);
    result = result ? g_binary(sampling->combine, result, term) : term;
  }
  return result;
}

Node *sample(Sampling sampling) {
  if (sampling.rank > MAX_SAMPLED_RANK)
    fail(ERROR_UNSUPPORTED, "interpolation over %d axes is not supported", sampling.rank);
  return sample_from_axis(&sampling, 0);
}
