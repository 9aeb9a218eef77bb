// Resize and Upsample, one axis at a time.
#include <math.h>

#include "onnx/ops/quantized.h"
#include "onnx/ops/sampling.h"

typedef enum Transform {
  HALF_PIXEL,
  HALF_PIXEL_SYMMETRIC,
  PYTORCH_HALF_PIXEL,
  ALIGN_CORNERS,
  ASYMMETRIC,
  TF_HALF_PIXEL_FOR_NN,
  TF_CROP_AND_RESIZE,
} Transform;

typedef enum Rounding { PREFER_FLOOR, PREFER_CEIL, ROUND_DOWN, ROUND_UP } Rounding;
typedef enum AspectPolicy { STRETCH, NOT_LARGER, NOT_SMALLER } AspectPolicy;

enum { MAX_UNROLLED_TAPS = 4, MAX_SCALE_DENOMINATOR = 256 };

typedef struct ResizedAxis {
  int axis;
  Dim from, to;
  double scale;               // 0 where it is to / from
  Dim numerator, denominator; // the scale, where it is a ratio of sizes or of small numbers; otherwise both 0
  Node *crop_start, *crop_end;
} ResizedAxis;

typedef struct Resize {
  Graph *graph;
  DType type; // of coordinates
  Filter filter;
  Transform transform;
  Rounding rounding;
  bool is_before_opset_11, antialias, exclude_outside;
  double cubic_slope, extrapolation;
  int axis_count;
  ResizedAxis axes[MAX_RANK];
} Resize;

static Node *real_of(const Resize *resize, Dim dim) { return dim_as(resize->graph, dim, resize->type); }

static Node *scale_of(const Resize *resize, const ResizedAxis *axis) {
  if (axis->scale) return g_number(resize->graph, resize->type, axis->scale);
  Node *to = real_of(resize, axis->to);
  return g_div(to, real_of(resize, axis->from));
}

// Spreads the positions evenly from 0 to `span`.
static Node *spread(const Resize *resize, const ResizedAxis *axis, Node *position, Node *span) {
  Node *steps = real_of(resize, dim_plus(axis->to, -1));
  return g_div(g_mul(position, span), steps);
}

static Node *cropped_coordinates(const Resize *resize, const ResizedAxis *axis, Node *position) {
  Node *last = real_of(resize, dim_plus(axis->from, -1));
  Node *start = g_mul(axis->crop_start, last), *span = g_mul(g_sub(axis->crop_end, axis->crop_start), last);
  if (dim_decide_le(dim_const(2), axis->to)) return g_add(start, spread(resize, axis, position, span));
  return g_broadcast(g_add(start, g_with_number(MAP_MUL, span, 0.5)), position->shape);
}

// Where each element of the result lies in the source: a vector.
static Node *source_coordinates(const Resize *resize, const ResizedAxis *axis) {
  Node *position = g_cast(positions(resize->graph, axis->to, 0, 1), resize->type), *scale = scale_of(resize, axis);
  Transform transform = resize->transform;
  if (transform == TF_CROP_AND_RESIZE) return cropped_coordinates(resize, axis, position);
  if (transform == ASYMMETRIC) return g_div(position, scale);
  if ((transform == ALIGN_CORNERS || transform == PYTORCH_HALF_PIXEL) && dim_decide_le(axis->to, dim_const(1)))
    return position;
  if (transform == ALIGN_CORNERS) return spread(resize, axis, position, real_of(resize, dim_plus(axis->from, -1)));
  Node *center = g_div(g_with_number(MAP_ADD, position, 0.5), scale);
  if (transform == TF_HALF_PIXEL_FOR_NN) return center;
  if (transform == HALF_PIXEL_SYMMETRIC) {
    Node *covered = g_div(real_of(resize, axis->to), scale);
    center = g_add(center, g_with_number(MAP_MUL, g_sub(real_of(resize, axis->from), covered), 0.5));
  }
  return g_with_number(MAP_SUB, center, 0.5);
}

// Whether growing by a whole number only repeats elements.
static bool repeats_elements(const Resize *resize) {
  Transform transform = resize->transform;
  if (resize->filter != FILTER_NEAREST || transform == ALIGN_CORNERS) return false;
  bool is_centered = transform != ASYMMETRIC && transform != TF_HALF_PIXEL_FOR_NN;
  return is_centered ? resize->rounding <= PREFER_CEIL : resize->rounding == ROUND_DOWN;
}

// How many copies of each element make up the result, or 0 if it is not made of copies.
static int64_t repetitions(const Resize *resize, const ResizedAxis *axis) {
  int64_t from = dim_hint(axis->from), to = dim_hint(axis->to), ratio = to / from;
  if (resize->transform == TF_CROP_AND_RESIZE || to % from || (axis->scale && axis->scale != (double)ratio)) return 0;
  // Between a fixed size and an open one a whole ratio is chance, and its guard would admit one size only.
  bool is_chance = dim_is_const(axis->from) != dim_is_const(axis->to);
  if (ratio > 1 && (is_chance || !repeats_elements(resize))) return 0;
  return dim_decide_eq(axis->to, dim_times(axis->from, ratio)) ? ratio : 0;
}

// Element i of the result lies at (slope * i + offset) / divisor in the source.
typedef struct ExactCoordinates {
  Dim slope, offset, divisor;
} ExactCoordinates;

// The divisor is 0 where the coordinates have no such form.
static ExactCoordinates exact_coordinates(const Resize *resize, const ResizedAxis *axis) {
  Transform transform = resize->transform;
  Dim zero = dim_const(0), up = axis->numerator, down = axis->denominator;
  if ((transform == ALIGN_CORNERS || transform == PYTORCH_HALF_PIXEL) && dim_decide_le(axis->to, dim_const(1)))
    return (ExactCoordinates){zero, zero, dim_const(1)};
  if (transform == ALIGN_CORNERS) return (ExactCoordinates){dim_plus(axis->from, -1), zero, dim_plus(axis->to, -1)};
  if (transform == TF_CROP_AND_RESIZE) return (ExactCoordinates){zero, zero, zero};
  if (transform == ASYMMETRIC) return (ExactCoordinates){down, zero, up};
  Dim offset = transform == TF_HALF_PIXEL_FOR_NN ? down : dim_sub(down, up);
  if (transform == HALF_PIXEL_SYMMETRIC)
    offset = dim_add(offset, dim_sub(dim_mul(axis->from, up), dim_mul(axis->to, down)));
  return (ExactCoordinates){dim_times(down, 2), offset, dim_times(up, 2)};
}

// In integers, because a float may fall on either side of a tie.
static Node *round_exactly(Graph *graph, ExactCoordinates at, Dim count, Rounding rounding) {
  Dim slope = dim_times(at.slope, 2), offset = dim_times(at.offset, 2), divisor = dim_times(at.divisor, 2);
  if (rounding != ROUND_DOWN)
    offset = dim_plus(dim_add(offset, rounding == ROUND_UP ? divisor : at.divisor), rounding == PREFER_CEIL ? 0 : -1);
  Dim reach = dim_add(dim_add(dim_mul(slope, count), offset), divisor);
  DType type = dim_decide_le(reach, dim_const(INT32_MAX)) ? DT_I32 : DT_I64;
  Node *steps = g_mul(g_cast(positions(graph, count, 0, 1), type), dim_as(graph, slope, type));
  // Division cuts toward zero, which differs from rounding down only before the first element.
  return g_div(g_add(steps, dim_as(graph, offset, type)), dim_as(graph, divisor, type));
}

static Node *nearest_indices(const Resize *resize, const ResizedAxis *axis) {
  Rounding rounding = resize->is_before_opset_11 && axis->scale < 1 ? ROUND_UP : resize->rounding;
  ExactCoordinates exact = exact_coordinates(resize, axis);
  if (!dim_is(exact.divisor, 0)) return round_exactly(resize->graph, exact, axis->to, rounding);
  Node *coordinates = source_coordinates(resize, axis);
  if (rounding <= PREFER_CEIL) coordinates = g_with_number(MAP_ADD, coordinates, rounding == PREFER_CEIL ? 0.5 : -0.5);
  Node *rounded = g_unary(rounding == PREFER_FLOOR || rounding == ROUND_UP ? MAP_CEIL : MAP_FLOOR, coordinates);
  return g_cast(rounded, DT_I32);
}

// The indices and weights have a row for each tap.
static Node *weighted_sum(Node *x, int axis, Node *indices, Node *weights) {
  int64_t taps = node_dim(indices, 0).constant;
  if (taps > MAX_UNROLLED_TAPS) {
    for (int i = axis + 1; i < x->shape.rank; i++) weights = insert_axis(weights, 2);
    return drop_axes(g_reduce(MAP_ADD, g_mul(take(x, axis, indices), weights), 1U << axis), 1U << axis);
  }
  Node *sum = number_like(x, 0);
  for (int tap = 0; tap < taps; tap++) {
    Node *values = take(x, axis, pick(indices, 0, tap));
    sum = g_add(sum, g_mul(values, along_axis(pick(weights, 0, tap), axis, x->shape.rank)));
  }
  return sum;
}

// Below 1 where the filter is widened against aliasing.
static double filter_narrowing(const Resize *resize, const ResizedAxis *axis) {
  if (!resize->antialias || dim_decide_le(axis->from, axis->to)) return 1;
  return axis->scale ? axis->scale : (double)dim_specialize(axis->to) / (double)dim_specialize(axis->from);
}

static Node *interpolate(const Resize *resize, const ResizedAxis *axis, Node *x, Node *coordinates) {
  double narrowing = filter_narrowing(resize, axis);
  int64_t radius = (int64_t)ceil(filter_radius(resize->filter) / narrowing);
  Node *steps = g_with_number(MAP_ADD, positions(resize->graph, dim_const(2 * radius), 0, 2), (double)(1 - radius));
  Node *below = g_unary(MAP_FLOOR, coordinates), *taps = g_add(below, g_cast(steps, resize->type));
  Node *distance = g_with_number(MAP_MUL, g_sub(taps, coordinates), narrowing), *indices = g_cast(taps, DT_I32);
  Node *weights = filter_weight(resize->filter, distance, resize->cubic_slope), *zero = number_like(weights, 0);
  if (resize->exclude_outside) weights = g_select(is_within(indices, axis->from), weights, zero);
  if (resize->exclude_outside || narrowing < 1) weights = g_div(weights, g_reduce(MAP_ADD, weights, 1));
  return weighted_sum(g_cast(x, resize->type), axis->axis, nearest_within(indices, axis->from), weights);
}

static Node *resize_axis(const Resize *resize, const ResizedAxis *axis, Node *x) {
  if (dim_decide_eq(axis->to, dim_const(0))) return g_slice(x, axis->axis, axis->to, dim_const(0), 1);
  REQUIRE(dim_hint(axis->from) > 0, "axis %d is empty, so it cannot be resized", axis->axis);
  if (dim_is(axis->from, 1))
    return g_broadcast(x, shape_spliced(&x->shape, axis->axis, axis->axis + 1, SHAPE(axis->to)));
  int64_t copies = repetitions(resize, axis);
  if (copies) return repeat_elements(x, axis->axis, copies, axis->to);
  if (resize->filter != FILTER_NEAREST) return interpolate(resize, axis, x, source_coordinates(resize, axis));
  return take(x, axis->axis, nearest_within(nearest_indices(resize, axis), axis->from));
}

static Node *extrapolate(const Resize *resize, Node *y) {
  Node *fill = number_like(y, resize->extrapolation);
  for (int i = 0; i < resize->axis_count; i++) {
    const ResizedAxis *axis = &resize->axes[i];
    Node *is_inside = is_within(source_coordinates(resize, axis), axis->from);
    y = g_select(along_axis(is_inside, axis->axis, y->shape.rank), y, fill);
  }
  return y;
}

static Node *run_resize(const Resize *resize, Node *x) {
  Node *y = x;
  for (int i = resize->axis_count - 1; i >= 0; i--) y = resize_axis(resize, &resize->axes[i], y);
  if (resize->transform == TF_CROP_AND_RESIZE) y = extrapolate(resize, y);
  if (y->type == x->type || dtype_is_float(x->type)) return g_cast(y, x->type);
  return saturated(g_unary(MAP_ROUND, y), x->type).node;
}

static Resize read_resize(Op *op, const Node *x, bool is_before_opset_11) {
  int mode = attr_choice(op, "mode");
  Resize resize = {.graph = op->graph,
                   .type = sampling_type(x),
                   .filter = mode > FILTER_CUBIC ? FILTER_LINEAR : (Filter)mode,
                   .transform = ASYMMETRIC,
                   .rounding = ROUND_DOWN,
                   .is_before_opset_11 = is_before_opset_11,
                   .cubic_slope = USUAL_CUBIC_SLOPE};
  Ints axes = {0};
  if (!is_before_opset_11) {
    axes = attr_ints(op, "axes");
    resize.antialias = attr_int(op, "antialias", 0);
    resize.exclude_outside = attr_int(op, "exclude_outside", 0);
    resize.cubic_slope = attr_float(op, "cubic_coeff_a", USUAL_CUBIC_SLOPE);
    resize.extrapolation = attr_float(op, "extrapolation_value", 0);
    resize.transform = (Transform)attr_choice(op, "coordinate_transformation_mode");
    resize.rounding = (Rounding)attr_choice(op, "nearest_mode");
  }
  resize.axis_count = axes.count ? axes.count : x->shape.rank;
  unsigned seen = 0;
  for (int i = 0; i < resize.axis_count; i++) {
    int axis = axes.count ? checked_axis(axes.at[i], x->shape.rank) : i;
    REQUIRE(!(seen >> axis & 1), "attribute 'axes' names axis %d twice", axis);
    seen |= 1U << axis;
    resize.axes[i] = (ResizedAxis){.axis = axis, .from = node_dim(x, axis)};
  }
  return resize;
}

// floor(size * scale) as float32 gives it, in which 10 times 0.7 is 7. Returns false if that must be worked out for
// each size.
static bool scale_open_size(Dim size, float scale, Dim *result) {
  enum { MANTISSA_BITS = 24, LARGEST_DENOMINATOR = 1000, LARGEST_PRODUCT = 1 << 21 };
  // A scale that stands for a small fraction, and is not too far below it, gives what that fraction gives.
  for (int down = 1; down <= LARGEST_DENOMINATOR; down++) {
    double exact = (double)scale * down, up = round(exact);
    if (exact - up > ldexp(up, -MANTISSA_BITS) || up - exact > ldexp(up, -MANTISSA_BITS - 1)) continue;
    if (!dim_decide_le(size, dim_const(LARGEST_PRODUCT / (int64_t)up))) break;
    *result = dim_div(dim_times(size, (int64_t)up), dim_const(down));
    return true;
  }
  // Otherwise rounding adds half a unit in the last place, which is the same between two powers of two.
  int exponent;
  int64_t mantissa = (int64_t)ldexp(frexpf(scale, &exponent), MANTISSA_BITS), half_ulp = 1;
  if (exponent < -MANTISSA_BITS || exponent >= MANTISSA_BITS) return false;
  int64_t unit = (int64_t)1 << (MANTISSA_BITS - exponent);
  Dim product = dim_times(size, mantissa);
  if (!dim_decide_le(dim_const(2), size) ||
      !dim_decide_lt(dim_div(product, dim_const(unit)), dim_const(LARGEST_PRODUCT)))
    return false;
  while (dim_decide_le(dim_const(half_ulp << (MANTISSA_BITS + 1)), product)) half_ulp *= 2;
  *result = dim_div(dim_plus(product, half_ulp), dim_const(unit));
  return true;
}

static void set_scale(ResizedAxis *axis, double scale) {
  REQUIRE(scale > 0 && scale <= INT32_MAX, "the scale %g is out of range", scale);
  axis->scale = scale;
  for (int denominator = 1; denominator <= MAX_SCALE_DENOMINATOR; denominator *= 2) {
    if (scale * denominator != floor(scale * denominator)) continue;
    axis->numerator = dim_const((int64_t)(scale * denominator));
    axis->denominator = dim_const(denominator);
    axis->to = dim_div(dim_mul(axis->from, axis->numerator), axis->denominator);
    return;
  }
  if (!dim_is_const(axis->from) && scale_open_size(axis->from, (float)scale, &axis->to)) return;
  float product = (float)dim_specialize(axis->from) * (float)scale;
  REQUIRE(product < 0x1p62f, "the scale %g is out of range", scale);
  axis->to = dim_const((int64_t)product);
}

static void set_scales(Resize *resize, Reals scales) {
  REQUIRE(scales.count == resize->axis_count, "there are %d scales for %d axes", scales.count, resize->axis_count);
  for (int i = 0; i < scales.count; i++) set_scale(&resize->axes[i], scales.at[i]);
}

static void keep_aspect_ratio(Resize *resize, AspectPolicy policy) {
  double scale = policy == NOT_LARGER ? INFINITY : 0;
  ResizedAxis leader = resize->axes[0];
  for (int i = 0; i < resize->axis_count; i++) {
    double ratio = (double)dim_specialize(resize->axes[i].to) / (double)dim_specialize(resize->axes[i].from);
    scale = policy == NOT_LARGER ? fmin(scale, ratio) : fmax(scale, ratio);
    if (scale == ratio) leader = resize->axes[i];
  }
  for (int i = 0; i < resize->axis_count; i++) {
    double size = scale * (double)dim_specialize(resize->axes[i].from) + 0.5;
    REQUIRE(size < 0x1p62, "the aspect ratio cannot be kept at the scale %g", scale);
    resize->axes[i].scale = scale;
    resize->axes[i].numerator = leader.to;
    resize->axes[i].denominator = leader.from;
    resize->axes[i].to = dim_const((int64_t)size);
  }
}

static void set_sizes(Op *op, Resize *resize, Shape sizes) {
  REQUIRE(sizes.rank == resize->axis_count, "there are %d sizes for %d axes", sizes.rank, resize->axis_count);
  for (int i = 0; i < sizes.rank; i++) {
    resize->axes[i].to = resize->axes[i].numerator = sizes.dims[i];
    resize->axes[i].denominator = resize->axes[i].from;
  }
  AspectPolicy policy = (AspectPolicy)attr_choice(op, "keep_aspect_ratio_policy");
  if (policy != STRETCH) keep_aspect_ratio(resize, policy);
}

static void set_crop(Resize *resize, Node *region) {
  region = g_reshape(g_cast(region, resize->type), SHAPE(dim_const(2 * (int64_t)resize->axis_count)));
  for (int i = 0; i < resize->axis_count; i++) {
    resize->axes[i].crop_start = pick(region, 0, i);
    resize->axes[i].crop_end = pick(region, 0, resize->axis_count + i);
  }
}

static bool has_elements(Op *op, int index) {
  return has_input(op, index) && !dim_is(shape_count(&in(op, index)->shape), 0);
}

static void lower_upsample(Op *op) {
  Node *x = in(op, 0);
  Resize resize = read_resize(op, x, true);
  double image_scales[] = {1, 1, attr_float(op, "height_scale", 1), attr_float(op, "width_scale", 1)};
  if (has_attribute(op, "height_scale"))
    set_scales(&resize, (Reals){COUNT_OF(image_scales), image_scales});
  else
    set_scales(&resize, has_input(op, 1) ? in_reals(op, 1) : attr_floats(op, "scales"));
  out(op, 0, run_resize(&resize, x));
}

static void lower_resize(Op *op) {
  Node *x = in(op, 0);
  Resize resize = read_resize(op, x, false);
  REQUIRE(has_elements(op, 2) != has_elements(op, 3), "exactly one of the inputs 'scales' and 'sizes' is needed");
  if (has_elements(op, 2))
    set_scales(&resize, in_reals(op, 2));
  else
    set_sizes(op, &resize, in_shape(op, 3));
  if (resize.transform == TF_CROP_AND_RESIZE) set_crop(&resize, in(op, 1));
  out(op, 0, run_resize(&resize, x));
}

#define MODES "mode=nearest|linear|cubic|bilinear"
#define UPSAMPLE "X scales -> Y : " MODES " scales height_scale width_scale"

const Operator resize_operators[] = {
    {"Resize", "", 10, 10, lower_upsample, 0, UPSAMPLE},
    {"Resize", "", 11, 19, lower_resize, 0,
     "X ~roi scales sizes -> Y : " MODES " antialias axes cubic_coeff_a exclude_outside extrapolation_value "
     "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|"
     "asymmetric|tf_half_pixel_for_nn|tf_crop_and_resize "
     "nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil "
     "~keep_aspect_ratio_policy=stretch|not_larger|not_smaller"},
    {"Upsample", "", 1, 10, lower_upsample, 0, UPSAMPLE},
    {0},
};
