// RoiAlign and MaxRoiPool. How many samples a bin has depends on data, so the reader puts a node in front that finds
// the most, and appends that as an input. RoiAlign on CUDA does without it: a primitive there loops over the samples.
#include <math.h>

#include "onnx/ops/parts.h"
#include "onnx/ops/sampling.h"

// Work is laid out as [regions, channels, bin y, bin x, sample y, sample x].
enum { BIN_AXIS = 2, SAMPLE_AXIS = 4, WORK_RANK = 6, SAMPLE_AXES = 3 << SAMPLE_AXIS };

// The bins along one axis of the image.
typedef struct Bins {
  Node *corner, *start, *size, *sample_count;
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
  Bins bins = {.corner = start, .size = g_with_number(MAP_DIV, extent, (double)bin_count(op, axis).constant)};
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

static Node *pooled_boxes(Op *op, Node *x, Node *regions, bool takes_max) {
  Node *fields[BOX_FIELDS];
  for (int axis = 0; axis < 2; axis++) {
    Bins bins = aligned_bins(op, regions, axis);
    fields[BOX_START + axis] = bins.corner;
    fields[BOX_BIN_SIZE + axis] = bins.size;
    fields[BOX_SAMPLES + axis] = bins.sample_count;
  }
  fields[BOX_IMAGE] = g_cast(in(op, 2), DT_F32);
  for (int i = 0; i < BOX_FIELDS; i++) fields[i] = g_broadcast(flattened(fields[i]), SHAPE(node_dim(regions, 0)));
  Node *y = g_box_pool(takes_max ? MAP_MAX : MAP_ADD, g_move_axis(x, 1, 3), stack(fields, BOX_FIELDS, 1),
                       bin_count(op, 0), bin_count(op, 1));
  return g_cast(g_move_axis(y, 3, 1), x->type);
}

static bool has_elements(const Node *x) {
  for (int axis = 0; axis < x->shape.rank; axis++)
    if (!dim_decide_le_or(dim_const(1), node_dim(x, axis), true)) return false;
  return true;
}

static void lower_roi_align(Op *op) {
  Node *x = in_ranked(op, 0, 4), *regions = g_cast(in_ranked(op, 1, 2), sampling_type(x));
  bool takes_max = attr_choice(op, "mode");
  if (has_device_control(op) && dtype_is_float(x->type) && regions->type == DT_F32 && has_elements(x) &&
      has_elements(regions) && attr_int(op, "sampling_ratio", 0) <= BOX_DENSE_SAMPLES) {
    in(op, 3);
    out(op, 0, pooled_boxes(op, x, regions, takes_max));
    return;
  }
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

// Column `column` of the regions in whole cells, with halves rounded away from zero.
static Node *rounded_corner(const Op *op, Node *regions, int column) {
  Node *edge = scaled_corner(op, regions, column);
  Node *magnitude = g_unary(MAP_FLOOR, g_with_number(MAP_ADD, g_unary(MAP_ABS, edge), 0.5));
  Node *negated = g_unary(MAP_NEG, magnitude);
  return g_select(g_with_number(MAP_LT, edge, 0), negated, magnitude);
}

// The cells of MaxRoiPool's bins along one axis, which may lie outside the image.
typedef struct CellRange {
  Node *start, *end;
} CellRange;

static CellRange cells_of_bins(Op *op, Node *regions, int axis) {
  Ints bins = attr_ints(op, "pooled_shape");
  REQUIRE(bins.count == 2 && bins.at[axis] > 0, "attribute 'pooled_shape' must have 2 positive elements");
  REQUIRE(dim_decide_eq(node_dim(regions, 1), dim_const(5)), "a region must have 5 elements");
  Node *first = rounded_corner(op, regions, 2 - axis), *span = g_sub(rounded_corner(op, regions, 4 - axis), first);
  Node *width =
      g_with_number(MAP_DIV, g_with_number(MAP_MAX, g_with_number(MAP_ADD, span, 1), 1), (double)bins.at[axis]);
  Node *bin = counting(first, dim_const(bins.at[axis]), BIN_AXIS + axis);
  Node *start = g_add(first, g_unary(MAP_FLOOR, g_mul(bin, width)));
  return (CellRange){start, g_add(first, g_unary(MAP_CEIL, g_mul(g_with_number(MAP_ADD, bin, 1), width)))};
}

static void lower_cell_count(Op *op) {
  Node *most = g_number(op->graph, DT_I32, 1);
  for (int axis = 0; axis < 2; axis++) {
    CellRange cells = cells_of_bins(op, in_ranked(op, 0, 2), axis);
    most = g_binary(MAP_MAX, most, g_reduce(MAP_MAX, flattened(g_cast(g_sub(cells.end, cells.start), DT_I32)), 1));
  }
  out(op, 0, most);
}

// A bin with fewer cells than the most reads its last one again.
static void lower_max_roi_pool(Op *op) {
  Node *x = in_ranked(op, 0, 4), *regions = in_ranked(op, 1, 2), *has_cells = g_number(op->graph, DT_BOOL, 1);
  Sampling sampling = {.source = x,
                       .shape = {WORK_RANK, {node_dim(regions, 0), node_dim(x, 1)}},
                       .at = graph_axes(op->graph, 4),
                       .rank = 2};
  for (int axis = 0; axis < 2; axis++) {
    CellRange cells = cells_of_bins(op, regions, axis);
    Dim size = node_dim(x, 2 + axis), most = dim_min(in_dim(op, 2), size);
    Node *start = g_with_number(MAP_MAX, cells.start, 0);
    Node *end = g_binary(MAP_MIN, cells.end, dim_as(op->graph, size, start->type));
    has_cells = both(has_cells, g_binary(MAP_LT, start, end));
    Node *cell = g_add(start, counting(start, most, SAMPLE_AXIS + axis));
    sampling.indices[2 + axis] =
        nearest_within(g_cast(g_binary(MAP_MIN, cell, g_with_number(MAP_SUB, end, 1)), DT_I32), size);
    sampling.shape.dims[BIN_AXIS + axis] = node_dim(start, BIN_AXIS + axis);
    sampling.shape.dims[SAMPLE_AXIS + axis] = most;
  }
  sampling.indices[0] = along_axis(g_cast(pick(regions, 1, 0), DT_I64), 0, WORK_RANK);
  Node *peaks = g_reduce(MAP_MAX, gather_pixels(&sampling), SAMPLE_AXES);
  out(op, 0, drop_axes(g_select(has_cells, peaks, number_like(peaks, 0)), SAMPLE_AXES));
}

#define BINS                                                                                                           \
  "coordinate_transformation_mode=output_half_pixel|half_pixel output_height output_width sampling_ratio "             \
  "spatial_scale"

const Operator region_operators[] = {
    {"RoiAlign", "", 10, 22, lower_roi_align, 0, "X rois batch_indices -> Y : mode=avg|max " BINS},
    {"CountSamples", INTERNAL_DOMAIN, 1, 1, lower_sample_count, 0, "rois -> count : ~mode " BINS},
    {"MaxRoiPool", "", 1, 22, lower_max_roi_pool, 0, "X rois -> Y : pooled_shape spatial_scale"},
    {"CountCells", INTERNAL_DOMAIN, 1, 1, lower_cell_count, 0, "rois -> count : pooled_shape spatial_scale"},
    {0},
};
