#include "device/common/watchdog.h"

#include "device/common/work.h"

// An operation outside a GEMM comes with indices and memory traffic.
enum { SLOWNESS_OF_MAPS = 16 };

static double step_work(const Step *step, const int64_t *sizes) {
  double flops = step_flops(step, sizes);
  if (step->kind == STEP_MATMUL || step->kind == STEP_CONV || step->kind == STEP_ATTENTION) return flops;
  bool has_body = step->kind == STEP_MAP || step->kind == STEP_SCATTER;
  return SLOWNESS_OF_MAPS * (flops + (has_body ? body_points(&step->body, sizes) : 0));
}

LaunchShare launch_share(const BoundLaunch *launch, const Plan *plan, const int64_t *sizes, double most_work) {
  Step *const *steps = plan->steps.items + launch->launch->step;
  double work = 0;
  for (int i = 0; i <= steps[0]->bundled_steps; i++) work += step_work(steps[i], sizes);
  LaunchShare share = {work / (double)MAX(launch->grid[0], 1), plan->target.max_groups};
  if (!(work > most_work)) return share;
  // Fewer groups than SMs would take no less time.
  int64_t fewest = ceil_div(plan->target.sm_count, MAX(launch->grid[1] * launch->grid[2], 1));
  share.most_groups = MIN(share.most_groups, MAX((int64_t)(most_work / share.group_work), fewest));
  return share;
}
