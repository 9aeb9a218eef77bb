// Short transforms are matmuls. Long ones split into shorter ones, or become convolutions if their length is prime or
// open. An open length thus needs one variant for all short transforms, and one for each power of two above.
#include "onnx/ops/fourier.h"

#include <math.h>

#include "onnx/ops/parts.h"

enum { MAX_DENSE_LENGTH = 512 };

// Exact at the quarter turns, so that a real signal's first and middle bins come out real.
static double cosine_of_turn(int64_t part, int64_t whole) {
  return 4 * part % whole == 0 && 2 * part % whole != 0 ? 0 : cos(FULL_TURN * (double)part / (double)whole);
}

// As a sine of an angle within a quarter turn, which the integers give exactly.
Node *cosines_of_turns(Node *parts, Dim whole, DType type) {
  Node *turn = g_dim(parts->graph, whole), *part = g_binary(MAP_REM, parts, turn);
  Node *rest = g_sub(turn, g_with_number(MAP_MUL, g_binary(MAP_MIN, part, g_sub(turn, part)), 4));
  return g_unary(MAP_SIN, g_with_number(MAP_MUL, g_div(g_cast(rest, type), g_cast(turn, type)), FULL_TURN / 4));
}

// cos(2 pi (4 i + quarters * order) / (4 order)) for each i below the order. Only an open order is left to the run.
static Node *cosine_table(Graph *graph, Dim order, int quarters, DType type) {
  if (!dim_is_const(order)) {
    Dim parts = dim_add(dim_times(graph_axis(graph, 0), 4), dim_times(order, quarters));
    return cosines_of_turns(g_iota(graph, SHAPE(order), parts), dim_times(order, 4), type);
  }
  double *cosines = NEW(graph->arena, double, order.constant);
  for (int64_t i = 0; i < order.constant; i++)
    cosines[i] = cosine_of_turn(4 * i + quarters * order.constant, 4 * order.constant);
  return constant_of_reals(graph, type, SHAPE(order), cosines);
}

// exp(2 pi i exponent / order) for each exponent, or its conjugate unless `inverse`.
static Complex roots_of_unity(Node *exponents, Dim order, DType type, bool inverse) {
  Graph *graph = exponents->graph;
  Node *indices = g_binary(MAP_REM, exponents, g_dim(graph, order));
  Node *real = take(cosine_table(graph, order, 0, type), 0, indices);
  return (Complex){real, take(cosine_table(graph, order, inverse ? 3 : 1, type), 0, indices)};
}

static Node *times_table(Graph *graph, Dim rows, Dim columns) {
  Node *row = positions(graph, rows, 0, 2);
  return g_mul(row, positions(graph, columns, 1, 2));
}

static Complex multiply(Node *(*times)(Node *, Node *), Complex a, Complex b) {
  Node *real = times(a.real, b.real), *imaginary = times(a.real, b.imaginary);
  if (!a.imaginary) return (Complex){real, imaginary};
  real = g_sub(real, times(a.imaginary, b.imaginary));
  return (Complex){real, g_add(imaginary, times(a.imaginary, b.real))};
}

static Complex reshaped(Complex x, Shape shape) {
  Node *real = g_reshape(x.real, shape);
  return (Complex){real, x.imaginary ? g_reshape(x.imaginary, shape) : NULL};
}

static Complex transposed(Complex x) {
  Node *real = swap_last_axes(x.real);
  return (Complex){real, x.imaginary ? swap_last_axes(x.imaginary) : NULL};
}

static Complex resized(Complex x, Dim length) {
  int axis = x.real->shape.rank - 1;
  Node *real = with_length(x.real, axis, length);
  return (Complex){real, with_length(x.imaginary, axis, length)};
}

// The Cooley-Tukey FFT, on [batch, rows * columns].
static Complex transform_by_factors(Complex x, Dim rows, Dim columns, bool inverse) {
  Shape shape = x.real->shape;
  x = reshaped(x, SHAPE(shape.dims[0], rows, columns));
  x = transposed(fourier_transform(transposed(x), rows, inverse));
  Node *exponents = times_table(x.real->graph, rows, columns);
  x = multiply(g_mul, x, roots_of_unity(exponents, dim_mul(rows, columns), x.real->type, inverse));
  return reshaped(transposed(fourier_transform(x, columns, inverse)), shape);
}

// Bluestein's algorithm: a circular convolution with a chirp, over a power of two.
static Complex transform_by_chirp(Complex x, Dim length, bool inverse) {
  Graph *graph = x.real->graph;
  Dim padded = dim_const(MAX_DENSE_LENGTH), order = dim_times(length, 2);
  while (dim_decide_lt(padded, order)) padded = dim_times(padded, 2);
  Node *ahead = positions(graph, padded, 0, 1);
  Node *distance = g_binary(MAP_MIN, ahead, g_sub(g_dim(graph, padded), ahead));
  Node *squares = g_mul(distance, distance);
  Complex chirp = resized(roots_of_unity(squares, order, x.real->type, inverse), length);
  Complex filter = fourier_transform(roots_of_unity(squares, order, x.real->type, !inverse), padded, false);
  Complex spectrum = fourier_transform(resized(multiply(g_mul, x, chirp), padded), padded, false);
  Complex y = multiply(g_mul, fourier_transform(multiply(g_mul, spectrum, filter), length, true), chirp);
  y.real = g_with_number(MAP_DIV, y.real, (double)padded.constant);
  y.imaginary = g_with_number(MAP_DIV, y.imaginary, (double)padded.constant);
  return y;
}

Complex fourier_transform(Complex x, Dim bins, bool inverse) {
  Shape shape = x.real->shape;
  Dim length = shape.dims[shape.rank - 1];
  if (dim_decide_le(length, dim_const(MAX_DENSE_LENGTH))) {
    Node *exponents = times_table(x.real->graph, length, bins);
    return multiply(g_matmul, x, roots_of_unity(exponents, length, x.real->type, inverse));
  }
  int64_t factor = dim_is_const(length) ? (int64_t)sqrt((double)length.constant) : 1;
  while (length.constant % factor) factor--;
  x = reshaped(x, SHAPE(shape_product(&shape, 0, shape.rank - 1), length));
  x = factor > 1 ? transform_by_factors(x, dim_const(factor), dim_const(length.constant / factor), inverse)
                 : transform_by_chirp(x, length, inverse);
  return resized(reshaped(x, shape), bins);
}
