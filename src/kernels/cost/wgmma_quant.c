// The cost model of the wgmma main loop for quantised weights.
#include <math.h>

#include "kernels/cost/gemm.h"
#include "kernels/gemm/loader/tma_quant.h"

// The constants are fitted to kernel times inside decoders of three sizes, with 1 to 512 rows.
double wgmma_quant_cost(const GemmProblem *problem, const TileConfig *t) {
  int resident = t->wgmma_quant.occupancy;
  const Target *target = problem->gen->target;
  double groups = (double)config_tile_count(problem, t) * t->split_k;
  double units = t->split_k > 2 ? target->sm_count * 0.91 : target->sm_count, rounds = ceil(groups / units);
  double k_tiles = (double)weight_tile_count(problem, t) * weight_tile_k_tiles(problem),
         area = (double)t->tile_m * t->tile_n;
  double blocks = (double)t->tile_n / WGMMA_M, together = MIN(resident, rounds);
  // Unpacking hides behind the products of many rows, and its latency behind other warpgroups and blocks.
  double multiply = blocks * hypot(1.25 * t->tile_m, 50 + (26.0 / t->warps_n + 47 / blocks) / together);
  double copy =
      (t->tile_m * K_TILE_BYTES + (double)weight_stage_bytes(problem, t->tile_n) / weight_tile_k_tiles(problem)) / 153;
  double turns = rounds + (resident > rounds ? 0.3 * groups / units : resident > 1 ? 0.03 : 0);
  double finish = 0.06 * area / t->split_k + (t->split_k > 1 ? 0.25 * area : 0);
  double waves = t->wgmma.is_persistent ? 1 : ceil(rounds / resident);
  return turns * k_tiles * cbrt(pow(multiply, 3) + pow(copy, 3)) + rounds * finish + (waves - 1) * 1000;
}
