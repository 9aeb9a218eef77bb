// Short transforms are matmuls. Long ones split into shorter ones, or become convolutions if they are prime.
#include "onnx/ops/fourier.h"

#include <math.h>

#include "onnx/ops/parts.h"

enum { MAX_DENSE_LENGTH = 512 };

// Exact at the quarter turns, so that a real signal's first and middle bins come out real.
static double cosine_of_turn(int64_t part, int64_t whole) {
  return 4 * part % whole == 0 && 2 * part % whole != 0 ? 0 : cos(FULL_TURN * (double)part / (double)whole);
}

// exp(2 pi i exponent / order) for each exponent, or its conjugate unless `inverse`.
static Complex roots_of_unity(Node *exponents, int64_t order, DType type, bool inverse) {
  Graph *graph = exponents->graph;
  double *cosines = NEW(graph->arena, double, order), *sines = NEW(graph->arena, double, order);
  for (int64_t i = 0; i < order; i++) {
    cosines[i] = cosine_of_turn(i, order);
    sines[i] = cosine_of_turn(4 * i + (inverse ? -order : order), 4 * order);
  }
  Node *indices = g_with_number(MAP_REM, exponents, (double)order);
  Node *real = take(constant_of_reals(graph, type, SHAPE(dim_const(order)), cosines), 0, indices);
  return (Complex){real, take(constant_of_reals(graph, type, SHAPE(dim_const(order)), sines), 0, indices)};
}

static Node *times_table(Graph *graph, int64_t rows, int64_t columns) {
  Node *row = positions(graph, dim_const(rows), 0, 2);
  return g_mul(row, positions(graph, dim_const(columns), 1, 2));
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

static Complex resized(Complex x, int64_t length) {
  int axis = x.real->shape.rank - 1;
  Node *real = with_length(x.real, axis, dim_const(length));
  return (Complex){real, with_length(x.imaginary, axis, dim_const(length))};
}

// The Cooley-Tukey FFT, on [batch, rows * columns].
static Complex transform_by_factors(Complex x, int64_t rows, int64_t columns, bool inverse) {
  Shape shape = x.real->shape;
  x = reshaped(x, SHAPE(shape.dims[0], dim_const(rows), dim_const(columns)));
  x = transposed(fourier_transform(transposed(x), rows, inverse));
  Node *exponents = times_table(x.real->graph, rows, columns);
  x = multiply(g_mul, x, roots_of_unity(exponents, rows * columns, x.real->type, inverse));
  return reshaped(transposed(fourier_transform(x, columns, inverse)), shape);
}

// Bluestein's algorithm: a circular convolution with a chirp, over a power of two.
static Complex transform_by_chirp(Complex x, int64_t length, bool inverse) {
  Graph *graph = x.real->graph;
  int64_t padded = 1;
  while (padded < 2 * length) padded *= 2;
  Node *ahead = positions(graph, dim_const(padded), 0, 1);
  Node *distance = g_binary(MAP_MIN, ahead, g_sub(number_like(ahead, (double)padded), ahead));
  Node *squares = g_mul(distance, distance);
  Complex chirp = resized(roots_of_unity(squares, 2 * length, x.real->type, inverse), length);
  Complex filter = fourier_transform(roots_of_unity(squares, 2 * length, x.real->type, !inverse), padded, false);
  Complex spectrum = fourier_transform(resized(multiply(g_mul, x, chirp), padded), padded, false);
  Complex y = multiply(g_mul, fourier_transform(multiply(g_mul, spectrum, filter), length, true), chirp);
  y.real = g_with_number(MAP_DIV, y.real, (double)padded);
  y.imaginary = g_with_number(MAP_DIV, y.imaginary, (double)padded);
  return y;
}

Complex fourier_transform(Complex x, int64_t bins, bool inverse) {
  Shape shape = x.real->shape;
  int64_t length = shape.dims[shape.rank - 1].constant;
  if (length <= MAX_DENSE_LENGTH) {
    Node *exponents = times_table(x.real->graph, length, bins);
    return multiply(g_matmul, x, roots_of_unity(exponents, length, x.real->type, inverse));
  }
  int64_t factor = (int64_t)sqrt((double)length);
  while (length % factor) factor--;
  x = reshaped(x, SHAPE(shape_product(&shape, 0, shape.rank - 1), dim_const(length)));
  x = factor > 1 ? transform_by_factors(x, factor, length / factor, inverse) : transform_by_chirp(x, length, inverse);
  return resized(reshaped(x, shape), bins);
}
