// A GEMM has one batch axis, into which a tensor's batch and head axes are flattened. A tensor map can only step at a
// constant stride, so it needs them apart again.
#ifndef TERCEL_KERNELS_GEMM_LOADER_BATCH_AXES_H
#define TERCEL_KERNELS_GEMM_LOADER_BATCH_AXES_H

#include "kernels/gemm/gemm.h"

enum { MAX_BATCH_AXES = 2 };

// The axes along which the matrix moves, fastest first. It has none if the whole batch shares it.
typedef struct BatchAxes {
  int count;
  Dim sizes[MAX_BATCH_AXES], strides[MAX_BATCH_AXES];
  Dim coordinates[MAX_BATCH_AXES]; // in terms of the batch index, for gemm_batch_offset
  Dim offset;
} BatchAxes;

// Fails unless the matrix's offset is linear in at most two such axes, with positive strides.
bool batch_axes_find(const GemmProblem *problem, const Matrix *matrix, BatchAxes *axes);

#endif
