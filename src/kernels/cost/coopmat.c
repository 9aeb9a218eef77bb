// What a tiling on cooperative matrices is expected to cost, in nanoseconds.
//
// The constants are a least-squares fit to kernel times inside real models on Hopper cards, per multiprocessor.
#include <math.h>

#include "kernels/cost/gemm.h"
#include "kernels/gemm/mainloop/coopmat.h"

enum { OTHER_REGISTERS = 72, BUSY_SUBGROUPS = 4 };

static double turns_of_a_unit(const GemmProblem *problem, const TileConfig *t) {
  return ceil((double)(config_tile_count(problem, t) * t->split_k) / problem->gen->target->sm_count);
}

static double epilogue_loads(const Body *body) {
  int loads = 0;
  for (int i = 0; i < body->exprs.count; i++)
    loads += body->exprs.items[i]->kind == EXPR_LOAD && body->exprs.items[i]->buffer->kind != BUFFER_WEIGHT;
  return loads;
}

static double resident_groups(const GemmProblem *problem, const TileConfig *t, double registers) {
  double by_registers = problem->gen->target->sm_registers /
                        (MIN(registers, problem->gen->target->max_thread_registers) * coopmat_khr_threads(problem, t));
  return MAX(1, floor(MIN(by_registers, (double)problem->gen->target->sm_shared_bytes / coopmat_khr_shared_bytes(t))));
}

static double k_tile_time(const GemmProblem *problem, const TileConfig *t, double subgroups) {
  int down = t->coopmat.workgroup_warps ? 2 : t->warps_m,
      across = t->coopmat.workgroup_warps ? t->coopmat.workgroup_warps / 2 : t->warps_n;
  double products = t->tile_m * t->tile_n * problem->tile_k / 2160.0 * MAX(1, BUSY_SUBGROUPS / subgroups);
  double shared = (t->tile_m * (across + 1) + t->tile_n * (down + 1)) * K_TILE_BYTES / 215.0;
  return tiling_overlap(products, shared, (t->tile_m + t->tile_n) * K_TILE_BYTES / 148.0);
}

// The work of a unit's groups adds up, while the waiting of those that are resident together overlaps.
double coopmat_khr_cost(const GemmProblem *problem, const TileConfig *t) {
  const Body *body = &problem->step->body;
  double threads = coopmat_khr_threads(problem, t), area = t->tile_m * t->tile_n, turns = turns_of_a_unit(problem, t);
  double rounds = (double)ceil_div(dim_hint(gemm_k_tiles(problem, t)), (int64_t)t->split_k * t->stages);
  double loads = t->stages * (t->tile_m + t->tile_n) * K_TILE_VECTORS / threads;
  double ahead = (double)coopmat_khr_lookahead(problem, t) / t->stages;
  double registers = area * t->warps_k / threads + 4 * loads * MIN(ahead, rounds) + OTHER_REGISTERS;
  double resident = resident_groups(problem, t, registers);
  double subgroups = MIN(turns, resident) * threads / problem->gen->target->subgroup_size;
  double work = rounds * t->stages * k_tile_time(problem, t, subgroups) +
                area * (body->exprs.count / 95.0 + (t->warps_k + epilogue_loads(body)) / 21);
  double waiting =
      rounds * (15 * loads + 25) + ceil(rounds / ahead) * 47 + area * (body->exprs.count + 3 * t->warps_k) / threads;
  double meeting = t->split_k > 1 ? 1180 + t->split_k * area / 9 : 0;
  return (turns * work + ceil(turns / resident) * waiting + meeting) * (t->coopmat.workgroup_warps ? 1.04 : 1);
}

// The driver's pipeline drains at the end of each unrolled pass.
double coopmat_nv2_cost(const GemmProblem *problem, const TileConfig *t) {
  const Body *body = &problem->step->body;
  int threads = t->coopmat.workgroup_warps * WARP_SIZE, depth = t->stages * COOPMAT_NV2_STEP_K;
  double area = t->tile_m * t->tile_n, turns = turns_of_a_unit(problem, t);
  double steps = (double)ceil_div(dim_hint(problem->k), depth);
  double step = depth * (area / 1700 + (t->tile_m + t->tile_n) / 82.0) * (gemm_quant_bits(problem) ? 1.2 : 1);
  double work = steps * step + area * (body->exprs.count + 4 + 8 * epilogue_loads(body)) / 47;
  double resident = (area / threads >= 128 ? 256.0 : 512.0) / threads;
  double draining = ceil(turns / resident) * ceil(steps / coopmat_nv2_unrolling(problem, t)) * 1650;
  bool is_clipped = !dim_proves_multiple(problem->m, t->tile_m) || !dim_proves_multiple(problem->n, t->tile_n) ||
                    !dim_proves_multiple(problem->k, depth);
  return (turns * work + draining) * (is_clipped ? 1.33 : 1);
}
