#include "device/common/work.h"

#include <math.h>

double body_points(const Body *body, const int64_t *sizes) {
  double points = 1;
  for (int axis = 0; axis < body->axis_count; axis++) points *= (double)dim_evaluate(body->axes[axis].extent, sizes);
  return points;
}

double step_flops(const Step *step, const int64_t *sizes) {
  if (step->kind == STEP_RECURRENT)
    return 2.0 * (double)dim_evaluate(step->cell.inputs[CELL_GATES]->count, sizes) * step->cell.size;
  if (step_is_rowwise(step)) {
    double length = (double)dim_evaluate(step->rowwise.length, sizes);
    return (double)dim_evaluate(step->rowwise.rows, sizes) * length *
           (step->kind == STEP_SORT ? 1 + log2((double)dim_evaluate(step->rowwise.count, sizes)) : 1);
  }
  const Body *body = &step->body;
  double points = body_points(body, sizes);
  if (step->kind == STEP_MATMUL || step->kind == STEP_CONV)
    return 2 * points * gemm_columns_per_point(step) * (double)dim_evaluate(step->gemm.k, sizes);
  if (step->kind == STEP_ATTENTION) {
    double width = (double)dim_evaluate(body->axes[body->axis_count - 1].extent, sizes);
    double scores = points / width * (double)dim_evaluate(step->attention.keys, sizes);
    return 2 * scores * ((double)dim_evaluate(step->attention.head_dim, sizes) + width);
  }
  int operations = 0;
  for (int i = 0; i < body->exprs.count; i++)
    operations += body->exprs.items[i]->kind == EXPR_MAP || body->exprs.items[i]->kind == EXPR_REDUCE;
  return points * operations;
}
