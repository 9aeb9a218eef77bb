// Prologue fusion. A GEMV is so brief that the step which makes its one row, such as a norm or a gate, costs nearly as
// much again. That step then becomes the GEMV's prologue, which each workgroup repeats into shared memory.
//
// This is a fusion like any other: the step's kernel must run the prologue, and every target family has one that does.
#include "plan/planner.h"

// The largest K, and the count of weights beyond which repeating the prologue costs more than a launch. A persistent
// GEMV runs it only once on each SM, and so takes more.
enum { MAX_K = 8192, MAX_WEIGHTS = 1 << 24 };

// Whether the step is a map, or a reduction along its last axis, that one workgroup can run as a single row.
static bool makes_one_row(const Step *step) {
  const Body *body = &step->body;
  if (step->kind != STEP_MAP || step->origin || body->stores.count != 1 || body->stores.items[0].once_per_row)
    return false;
  if (body->row_axes && !(body->row_axes >> (body->axis_count - 1) & 1U)) return false;
  for (int axis = 0; axis < body->axis_count && body->row_axes; axis++)
    if (!(body->row_axes >> axis & 1U) && !dim_decide_eq(body->axes[axis].extent, dim_const(1))) return false;
  return true;
}

static bool can_fuse(const Plan *plan, const Step *matmul, const Step *producer, const int *uses) {
  if (matmul->kind != STEP_MATMUL || matmul->gemm.b.buffer->kind != BUFFER_WEIGHT) return false;
  if (!dim_is(matmul->gemm.b.row_stride, 1) || producer->region != matmul->region) return false;
  if (!matmul->gemm.b.quant.bits && plan->kernel_options.avoids_gemv) return false;
  const Buffer *row = matmul->gemm.a.buffer;
  const Axis *axes = matmul->body.axes;
  Dim k = matmul->gemm.k;
  if (row->kind != BUFFER_TEMPORARY || uses[row->id] != 2 || !dtype_is_float(row->type)) return false;
  if (!dim_is_const(k) || k.constant > MAX_K || dim_hint(row->count) != k.constant) return false;
  if (dim_hint(axes[0].extent) != 1 || dim_hint(axes[1].extent) != 1) return false;
  int64_t most = MAX(MAX_WEIGHTS, target_persistent_gemv_weights(&plan->target, matmul->gemm.b.quant.bits));
  if (dim_hint(axes[2].extent) > most / k.constant) return false;
  return producer->body.stores.count && producer->body.stores.items[0].buffer == row && makes_one_row(producer) &&
         dim_decide_eq(row->count, k) && dim_decide_eq(axes[1].extent, dim_const(1));
}

void steps_attach_prologues(Planner *planner) {
  Plan *plan = planner->plan;
  int *uses = count_buffer_uses(planner), kept = 0;
  for (int i = 0; i < plan->steps.count; i++) {
    Step *step = plan->steps.items[i];
    if (kept && can_fuse(plan, step, plan->steps.items[kept - 1], uses)) {
      step->prologue = plan->steps.items[--kept];
      step_add_origins(plan, step, step->prologue);
    }
    plan->steps.items[kept++] = step;
  }
  plan->steps.count = kept;
}
