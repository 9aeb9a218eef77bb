// RoiAlign. How many samples a bin has depends on data, so the reader puts a node in front that finds the most, and
// appends that as an input.
#include <math.h>

#include "onnx/ops/parts.h"
#include "onnx/ops/sampling.h"

// Work is laid out as [regions, channels, bin y, bin x, sample y, sample x].
enum { BIN_AXIS = 2, SAMPLE_AXIS = 4, WORK_RANK = 6, SAMPLE_AXES = 3 << SAMPLE_AXIS };

// The bins along one axis of the image.
typedef struct Bins {
  Node *start, *size, *sample_count;
} Bins;

static Node *counting(const Node *like, Dim count, int axis) {
  return g_cast(positions(like->graph, count, axis, WORK_RANK), like->type);
}

static Dim bin_count(const Op *op, int axis) {
  int64_t count = attr_int(op, axis ? "output_width" : "output_height", 1);
  REQUIRE(count > 0, "the output's height and width must be positive");
  return dim_const(count);
}

static Node *scaled_corner(const Op *op, Node *regions, int column) {
  return g_with_number(MAP_MUL, along_axis(pick(widened(regions), 1, column), 0, WORK_RANK),
                       attr_float(op, "spatial_scale", 1));
}

static Bins aligned_bins(const Op *op, Node *regions, int axis) {
  bool is_centered = has_attribute(op, "coordinate_transformation_mode")
                         ? attr_choice(op, "coordinate_transformation_mode")
                         : op->opset >= 16;
  double shift = is_centered ? 0.5 : 0, ratio = (double)attr_int(op, "sampling_ratio", 0);
  Node *start = g_with_number(MAP_SUB, scaled_corner(op, regions, 1 - axis), shift);
  Node *extent = g_sub(g_with_number(MAP_SUB, scaled_corner(op, regions, 3 - axis), shift), start);
  if (!is_centered) extent = g_with_number(MAP_MAX, extent, 1);
  Bins bins = {.size = g_with_number(MAP_DIV, extent, (double)bin_count(op, axis).constant)};
  bins.start = g_add(start, g_mul(counting(start, bin_count(op, axis), BIN_AXIS + axis), bins.size));
  bins.sample_count = ratio > 0 ? number_like(start, ratio) : g_unary(MAP_CEIL, bins.size);
  return bins;
}

static void lower_sample_count(Op *op) {
  Node *most = g_number(op->graph, DT_I32, 1);
  for (int axis = 0; axis < 2; axis++) {
    Node *counts = g_cast(aligned_bins(op, in_ranked(op, 0, 2), axis).sample_count, DT_I32);
    most = g_binary(MAP_MAX, most, g_reduce(MAP_MAX, flattened(counts), 1));
  }
  out(op, 0, most);
}

static Node *both(Node *a, Node *b) { return g_binary(MAP_AND, a, b); }

static void lower_roi_align(Op *op) {
  Node *x = in_ranked(op, 0, 4), *regions = g_cast(in_ranked(op, 1, 2), sampling_type(x));
  bool takes_max = attr_choice(op, "mode");
  Dim most = in_dim(op, 3);
  Sampling sampling = {.source = x,
                       .shape =
                           SHAPE(node_dim(regions, 0), node_dim(x, 1), bin_count(op, 0), bin_count(op, 1), most, most),
                       .at = graph_axes(op->graph, 4),
                       .indices = {along_axis(in(op, 2), 0, WORK_RANK)},
                       .rank = 2,
                       .filter = FILTER_LINEAR,
                       .border = BORDER_REPEAT,
                       .combine = takes_max ? MAP_MAX : MAP_ADD};
  Node *is_used = g_number(op->graph, DT_BOOL, 1), *is_near = is_used, *count = number_like(regions, 1);
  for (int axis = 0; axis < 2; axis++) {
    Bins bins = aligned_bins(op, regions, axis);
    Node *number = counting(regions, most, SAMPLE_AXIS + axis);
    Node *at = g_add(bins.start, g_div(g_mul(g_with_number(MAP_ADD, number, 0.5), bins.size), bins.sample_count));
    Node *size = dim_as(op->graph, node_dim(x, 2 + axis), at->type), *last = g_with_number(MAP_SUB, size, 1);
    is_used = both(is_used, g_binary(MAP_LT, number, bins.sample_count));
    is_near = both(is_near, g_binary(MAP_LE, number_like(at, -1), at));
    is_near = both(is_near, g_binary(MAP_LE, at, size));
    count = g_mul(count, g_with_number(MAP_MAX, bins.sample_count, 1));
    sampling.coordinates[axis] = g_binary(MAP_MIN, g_with_number(MAP_MAX, at, 0), last);
  }
  Node *zero = number_like(regions, 0), *lowest = number_like(regions, -INFINITY);
  Node *values = g_select(is_used, g_select(is_near, sample(sampling), zero), takes_max ? lowest : zero);
  Node *y = g_reduce(sampling.combine, values, SAMPLE_AXES);
  y = takes_max ? g_select(g_narrow(is_used, ~(unsigned)SAMPLE_AXES), y, zero) : g_div(y, count);
  out(op, 0, g_cast(drop_axes(y, SAMPLE_AXES), x->type));
}

#define BINS                                                                                                           \
  "coordinate_transformation_mode=output_half_pixel|half_pixel output_height output_width sampling_ratio "             \
  "spatial_scale"

const Operator region_operators[] = {
    {"RoiAlign", "", 10, 22, lower_roi_align, 0, "X rois batch_indices -> Y : mode=avg|max " BINS},
    {"CountSamples", INTERNAL_DOMAIN, 1, 1, lower_sample_count, 0, "rois -> count : ~mode " BINS},
    {0},
};
