// The cost model of the halo convolution. The constants are a least-squares
// fit to convs of 22 shapes on a Hopper card.
#include <math.h>

#include "kernels/cost/gemm.h"
#include "kernels/gemm/mainloop/conv_halo.h"

double conv_halo_cost(const GemmProblem *problem, const TileConfig *t) {
  Halo halo = halo_of(problem, t);
  const Target *target = problem->gen->target;
  int height = problem->step->gemm.window_height, width = problem->step->gemm.window_width;
  double groups = (double)dim_hint(problem->batch), threads = t->warps_m * WARP_SIZE;
  for (int i = 0; i < COUNT_OF(halo.tiles); i++) groups *= (double)dim_hint(halo.tiles[i]);
  int by_memory = target->sm_shared_bytes / (t->stages * halo.stage_bytes + target->reserved_shared_bytes);
  double resident = MAX(MIN(by_memory, floor(target->sm_registers / (t->tile_m * t->tile_n + 70 * threads))), 1);
  double rounds = ceil(groups / target->sm_count), together = MIN(resident, rounds);

  double products = MAX(1, 4 / (t->warps_m * together)) * halo.taps * t->tile_m * t->tile_n / 128;
  double reads = width * (t->tile_m + t->warps_m * ((height - 1) * FRAGMENT_ROWS + height * t->tile_n)) / 16.0;
  double copying = halo.stage_bytes * (t->conv_halo.k_steps == 1 ? 0.0213 : 0.0169);
  double chunk = tiling_overlap(t->conv_halo.k_steps * (0.81 * products + 1.51 * reads), copying, 629 / together);
  double turns = rounds + (rounds < resident ? 0.14 * groups / (rounds * target->sm_count) : 0);
  return 283 + turns * (double)halo.channel_tiles.constant * chunk + rounds * 964 / together;
}
