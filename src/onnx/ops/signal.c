// DFT, STFT, the cosine windows and MelWeightMatrix.
#include <math.h>

#include "onnx/lower/narrow.h"
#include "onnx/ops/fourier.h"
#include "onnx/ops/parts.h"

typedef enum WindowKind { WINDOW_HANN, WINDOW_HAMMING, WINDOW_BLACKMAN } WindowKind;

static int64_t checked_length(const char *what, int64_t length, int64_t least) {
  REQUIRE(length >= least && length <= MAX_FOURIER_LENGTH, "%s must lie between %lld and %d, but is %lld", what,
          (long long)least, MAX_FOURIER_LENGTH, (long long)length);
  return length;
}

static Dim checked_size(const char *what, Dim size, int64_t least) {
  checked_length(what, dim_hint(size), least);
  dim_decide_le(dim_const(least), size);
  dim_decide_le(size, dim_const(MAX_FOURIER_LENGTH));
  return size;
}

static Complex split_complex(Node *x) {
  int last = x->shape.rank - 1;
  int64_t parts = dim_specialize(node_dim(x, last));
  REQUIRE(parts == 1 || parts == 2, "the last axis of the signal must have the size 1 or 2, not %lld",
          (long long)parts);
  Node *real = pick(x, last, 0);
  return (Complex){real, parts == 2 ? pick(x, last, 1) : NULL};
}

static Node *join_complex(Complex x) { return stack((Node *[]){x.real, x.imaginary}, 2, x.real->shape.rank); }

static Node *with_exact_length(Node *x, int axis, Dim length) {
  x = with_length(x, axis, length);
  Shape shape = x->shape;
  shape.dims[axis] = length;
  return g_reshape(x, shape);
}

// How often each bin of a one-sided spectrum stands in the whole one: [length, 1].
static Node *bin_multiplicities(Graph *graph, DType type, Dim length) {
  Node *twice = g_with_number(MAP_MUL, positions(graph, length, 0, 2), 2), *end = g_dim(graph, length);
  Node *has_mirror = g_binary(MAP_AND, g_binary(MAP_LT, number_like(twice, 0), twice), g_binary(MAP_LT, twice, end));
  return g_add(g_cast(g_binary(MAP_LE, twice, end), type), g_cast(has_mirror, type));
}

static void lower_dft(Op *op) {
  Node *x = widened(in(op, 0));
  int rank = x->shape.rank, axis = checked_axis(op->opset < 20 ? attr_int(op, "axis", 1) : in_int(op, 2, -2), rank);
  REQUIRE(axis < rank - 1, "the last axis holds the real and imaginary parts, and cannot be transformed");
  bool inverse = attr_int(op, "inverse", 0), one_sided = attr_int(op, "onesided", 0), is_to_real = inverse && one_sided;
  Dim implied = is_to_real ? dim_times(dim_plus(node_dim(x, axis), -1), 2) : node_dim(x, axis);
  Dim length = checked_size("the length", has_input(op, 1) ? in_dim(op, 1) : implied, 1);
  Dim bins = one_sided && !inverse ? dim_plus(dim_div(length, dim_const(2)), 1) : length;

  x = with_exact_length(g_move_axis(x, axis, rank - 2), rank - 2, length);
  if (is_to_real) x = g_mul(x, bin_multiplicities(op->graph, x->type, length));
  Complex spectrum = fourier_transform(split_complex(x), bins, inverse);
  Node *y = is_to_real ? insert_axis(spectrum.real, rank - 1) : join_complex(spectrum);
  if (inverse) y = g_div(y, dim_as(op->graph, length, y->type));
  out(op, 0, g_cast(g_move_axis(y, rank - 2, axis), in(op, 0)->type));
}

static void lower_stft(Op *op) {
  Node *signal = widened(in(op, 0)), *window = has_input(op, 2) ? widened(in_ranked(op, 2, 1)) : NULL;
  if (signal->shape.rank == 2) signal = insert_axis(signal, 2);
  REQUIRE(signal->shape.rank == 3, "the signal must have rank 3, but has the shape %s",
          shape_string(op->arena, &signal->shape));
  int64_t step = checked_length("frame_step", dim_specialize(in_dim(op, 1)), 1);
  Dim samples = node_dim(signal, 1), given = has_input(op, 3) ? in_dim(op, 3) : window ? node_dim(window, 0) : samples;
  int64_t length = checked_length("frame_length", dim_specialize(given), 1);
  REQUIRE(dim_decide_le(dim_const(length), samples), "the signal has %lld samples, fewer than a frame's %lld",
          (long long)dim_hint(samples), (long long)length);

  Dim frame_count = dim_plus(dim_div(dim_plus(samples, -length), dim_const(step)), 1);
  Shape axes = graph_axes(op->graph, 4);
  Node *frames = g_view(signal, SHAPE(node_dim(signal, 0), frame_count, dim_const(length), node_dim(signal, 2)),
                        SHAPE(axes.dims[0], dim_add(dim_times(axes.dims[1], step), axes.dims[2]), axes.dims[3]));
  if (window) frames = g_mul(frames, g_reshape(window, SHAPE(dim_const(length), dim_const(1))));
  int64_t bins = attr_int(op, "onesided", 1) ? length / 2 + 1 : length;
  out(op, 0, g_cast(join_complex(fourier_transform(split_complex(frames), dim_const(bins), false)), in(op, 0)->type));
}

static void out_table(Op *op, Shape shape, const double *values) {
  DType type = attr_type(op, "output_datatype", DT_F32);
  REQUIRE(!dtype_is_narrow(type) && type != DT_STRING, "the output cannot be of type %s", dtype_name(type));
  out(op, 0, constant_of_reals(op->graph, type, shape, values));
}

// A window whose size is left to the run.
static Node *open_window(const Op *op, Dim size, const double *a, DType type) {
  Dim period = attr_int(op, "periodic", 1) ? size : dim_max(dim_plus(size, -1), dim_const(1));
  Node *places = positions(op->graph, size, 0, 1), *window = g_number(op->graph, type, a[0]);
  for (int i = 1; i <= 2 && a[i] != 0; i++) {
    Node *wave = cosines_of_turns(g_with_number(MAP_MUL, places, i), period, type);
    window = g_add(window, g_with_number(MAP_MUL, wave, i == 1 ? -a[i] : a[i]));
  }
  return g_broadcast(window, SHAPE(size));
}

static void lower_window(Op *op) {
  static const double COEFFICIENTS[][3] = {[WINDOW_HANN] = {0.5, 0.5, 0},
                                           [WINDOW_HAMMING] = {25.0 / 46, 21.0 / 46, 0},
                                           [WINDOW_BLACKMAN] = {0.42, 0.5, 0.08}};
  const double *a = COEFFICIENTS[op->variant];
  double given[3] = {0};
  if (op->variant == WINDOW_HAMMING && op->opset >= 29) {
    given[0] = attr_float(op, "alpha", 0.54F);
    given[1] = attr_float(op, "beta", 0.46F);
    a = given;
  }
  Dim count = checked_size("the size", in_dim(op, 0), 0);
  DType type = attr_type(op, "output_datatype", DT_F32);
  if (!dim_is_const(count) && dtype_is_float(type) && !dtype_is_narrow(type)) {
    out(op, 0, g_cast(open_window(op, count, a, dtype_widened(type)), type));
    return;
  }
  int64_t size = dim_specialize(count);
  double period = (double)(attr_int(op, "periodic", 1) ? size : size - 1), *values = NEW(op->arena, double, size);
  for (int64_t i = 0; i < size; i++) {
    double angle = i ? FULL_TURN * (double)i / period : 0;
    values[i] = a[0] - a[1] * cos(angle) + a[2] * cos(2 * angle);
  }
  out_table(op, SHAPE(dim_const(size)), values);
}

static double mel_of_hertz(double hertz) { return 2595 * log10(1 + hertz / 700); }
static double hertz_of_mel(double mel) { return 700 * (pow(10, mel / 2595) - 1); }

// Rises from corners[0] to 1 at corners[1], and falls to corners[2].
static double triangle(const double *corners, double bin) {
  if (bin == corners[1]) return 1;
  double foot = corners[bin < corners[1] ? 0 : 2];
  return bin > corners[0] && bin < corners[2] ? (bin - foot) / (corners[1] - foot) : 0;
}

static void lower_mel_weight_matrix(Op *op) {
  int64_t bands = checked_length("num_mel_bins", in_int(op, 0, -1), 0);
  int64_t length = checked_length("dft_length", in_int(op, 1, -1), 0), bins = length / 2 + 1;
  double rate = in_real(op, 2, 0), low = in_real(op, 3, -1), high = in_real(op, 4, -1);
  REQUIRE(rate > 0 && low >= 0 && high >= low, "%g to %g Hz is no band of a signal sampled at %g Hz", low, high, rate);
  double *corners = NEW(op->arena, double, bands + 2);
  double step = (mel_of_hertz(high) - mel_of_hertz(low)) / (double)(bands + 2);
  for (int64_t i = 0; i < bands + 2; i++)
    corners[i] = floor((double)(length + 1) * hertz_of_mel(mel_of_hertz(low) + step * (double)i) / rate);
  double *weights = arena_allocate(op->arena, (uint64_t)bins, (size_t)bands * sizeof(double));
  for (int64_t i = 0; i < bins * bands; i++) {
    int64_t bin = i / bands;
    weights[i] = triangle(&corners[i % bands], (double)bin);
  }
  out_table(op, SHAPE(dim_const(bins), dim_const(bands)), weights);
}

const Operator signal_operators[] = {
    {"BlackmanWindow", "", 17, 17, lower_window, WINDOW_BLACKMAN, "size -> output : output_datatype periodic"},
    {"DFT", "", 17, 20, lower_dft, 0, "input dft_length axis@20.. -> output : axis@..19 inverse onesided"},
    {"HammingWindow", "", 17, 29, lower_window, WINDOW_HAMMING,
     "size -> output : alpha@29.. beta@29.. output_datatype periodic"},
    {"HannWindow", "", 17, 17, lower_window, WINDOW_HANN, "size -> output : output_datatype periodic"},
    {"MelWeightMatrix", "", 17, 17, lower_mel_weight_matrix, 0,
     "num_mel_bins dft_length sample_rate lower_edge_hertz upper_edge_hertz -> output : output_datatype"},
    {"STFT", "", 17, 17, lower_stft, 0, "signal frame_step window frame_length -> output : onesided"},
    {0},
};
