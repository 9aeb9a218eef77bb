// Recovers a matrix's batch axes from its offset.
#include "kernels/gemm/loader/batch_axes.h"

// What the offset divides the batch index by, which is the size of the faster axis. Without a division it is the batch.
static Dim inner_size(const GemmProblem *problem, Dim offset) {
  for (int i = 0; !dim_is_const(offset) && i < offset.sum->count; i++) {
    const DimProduct *product = offset.sum->terms[i].product;
    for (int j = 0; j < product->count; j++)
      if (product->atoms[j]->kind == ATOM_DIV && dim_same(product->atoms[j]->a, problem->step->body.axes[0].variable))
        return product->atoms[j]->b;
  }
  return problem->batch;
}

// Takes the variable's term out of axes->offset.
static bool take_axis(BatchAxes *axes, Dim variable, Dim size, Dim coordinate) {
  Dim stride;
  if (!dim_split_linear(axes->offset, variable, &stride, &axes->offset)) return false;
  if (dim_is(stride, 0)) return true;
  axes->sizes[axes->count] = size;
  axes->strides[axes->count] = stride;
  axes->coordinates[axes->count++] = coordinate;
  return !dim_has_index(stride) && dim_low(stride) > 0;
}

bool batch_axes_find(const GemmProblem *problem, const Matrix *matrix, BatchAxes *axes) {
  Dim index = problem->step->body.axes[0].variable, inner = inner_size(problem, matrix->offset);
  *axes = (BatchAxes){.offset = matrix->offset};
  if (dim_same(inner, problem->batch)) return take_axis(axes, index, inner, index);
  Dim outer = dim_ceil_div(problem->batch, inner);
  Dim fast = dim_index(problem->gen->plan->dims, inner), slow = dim_index(problem->gen->plan->dims, outer);
  Dim flat = dim_add(dim_mul(slow, inner), fast);
  axes->offset = dim_substitute(matrix->offset, 1, &index, &flat);
  return take_axis(axes, fast, inner, dim_mod(index, inner)) && take_axis(axes, slow, outer, dim_div(index, inner));
}
