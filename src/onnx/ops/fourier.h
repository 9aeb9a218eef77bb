// The discrete Fourier transform in primitives.
#ifndef TERCEL_ONNX_OPS_FOURIER_H
#define TERCEL_ONNX_OPS_FOURIER_H

#include "graph/build.h"

#define FULL_TURN 6.283185307179586

enum { MAX_FOURIER_LENGTH = 1 << 26 };

typedef struct Complex {
  Node *real, *imaginary; // the latter is NULL in a real signal
} Complex;

// cos(2 pi part / whole) for each of the int64 `parts`, none of which is negative.
Node *cosines_of_turns(Node *parts, Dim whole, DType type);
// The first `bins` results of transforming the last axis. Neither direction scales.
Complex fourier_transform(Complex x, Dim bins, bool inverse);

#endif
