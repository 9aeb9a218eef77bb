// A product of one row is so brief that the step which makes the row, a norm or a gate, costs nearly as much again.
// Where it can, the product takes that step over as its prologue, which each of its groups repeats.
#include "plan/planner.h"

// The row's length, and the weights beyond which repeating the prologue costs more than a launch.
enum { LONGEST_ROW = 8192, MOST_WEIGHTS = 1 << 24 };

static bool makes_one_row(const Step *step) {
  const Body *body = &step->body;
  if (step->kind != STEP_MAP || step->origin || body->stores.count != 1 || body->stores.items[0].once_per_row)
    return false;
  if (body->row_axes && !(body->row_axes >> (body->axis_count - 1) & 1U)) return false;
  for (int axis = 0; axis < body->axis_count && body->row_axes; axis++)
    if (!(body->row_axes >> axis & 1U) && !dim_decide_eq(body->axes[axis].extent, dim_const(1))) return false;
  return true;
}

static bool can_take_over(const Step *product, const Step *maker, const int *uses) {
  if (product->kind != STEP_MATMUL || product->gemm.b.buffer->kind != BUFFER_WEIGHT) return false;
  const Buffer *row = product->gemm.a.buffer;
  const Axis *axes = product->body.axes;
  Dim depth = product->gemm.k;
  if (row->kind != BUFFER_TEMPORARY || uses[row->id] != 2 || !dtype_is_float(row->type)) return false;
  if (!dim_is_const(depth) || depth.constant > LONGEST_ROW || dim_hint(row->count) != depth.constant) return false;
  if (dim_hint(axes[2].extent) > MOST_WEIGHTS / depth.constant || dim_hint(axes[0].extent) != 1 ||
      dim_hint(axes[1].extent) != 1)
    return false;
  return maker->body.stores.count && maker->body.stores.items[0].buffer == row && makes_one_row(maker) &&
         dim_decide_eq(row->count, depth) && dim_decide_eq(axes[1].extent, dim_const(1));
}

void steps_attach_prologues(Planner *planner) {
  Plan *plan = planner->plan;
  int *uses = count_buffer_uses(planner), kept = 0;
  for (int i = 0; i < plan->steps.count; i++) {
    Step *step = plan->steps.items[i];
    if (kept && can_take_over(step, plan->steps.items[kept - 1], uses)) {
      step->prologue = plan->steps.items[--kept];
      step_add_origins(plan, step, step->prologue);
    }
    plan->steps.items[kept++] = step;
  }
  plan->steps.count = kept;
}
