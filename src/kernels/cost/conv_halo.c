// The cost model of the halo convolution. Each tile of channels takes the smooth maximum of its multiplication time,
// its load time and its exposed load latency.
#include "kernels/gemm/loader/halo.h"

#include "kernels/cost/gemm.h"
#include "kernels/cost/mma_sync.h"
#include "kernels/cost/model.h"

enum { OTHER_REGISTERS = 70 }; // of a thread, beside its accumulators

// Of one MMA step over all the filter's taps.
static double k_step_time(const GemmProblem *problem, const TileConfig *config, double resident) {
  const ConvHaloCosts *c = &cost_parameters(problem->gen)->conv_halo;
  const ConvAxis *axes = problem->step->gemm.image.axes;
  int height = axes[CONV_Y].taps, width = axes[CONV_X].taps;
  // Fewer resident warps than schedulers leave some tensor cores idle.
  double mmas = MAX(1, WARP_SCHEDULERS / (config->warps_m * resident)) * (height * width) * config->tile_m *
                config->tile_n / (FRAGMENT_ROWS * FRAGMENT_COLUMNS);
  // A warp loads a fragment of the input once for all the taps in a column of the filter.
  double fragments =
      width * (config->tile_m + config->warps_m * ((height - 1) * FRAGMENT_ROWS + height * config->tile_n)) / 16.0;
  return c->mma_ns * mmas + c->fragment_load_ns * fragments;
}

double conv_halo_cost(const GemmProblem *problem, const TileConfig *config) {
  if (mma_sync_model_applies(problem)) return mma_sync_halo_cost(problem, config);
  const Target *target = problem->gen->target;
  const ConvHaloCosts *c = &cost_parameters(problem->gen)->conv_halo;
  Halo halo = halo_of(problem, config);
  double groups = (double)dim_hint(problem->batch);
  for (int i = 0; i < COUNT_OF(halo.tiles); i++) groups *= (double)dim_hint(halo.tiles[i]);
  if (problem->assumed_tiles) groups = (double)problem->assumed_tiles;
  int registers = config->tile_m * config->tile_n + OTHER_REGISTERS * config->warps_m * WARP_SIZE;
  double occupancy = occupancy_of(target, config->stages * halo.stage_bytes, registers);
  double groups_per_sm = ceil(groups / target->sm_count), resident = MIN(occupancy, groups_per_sm);

  double load = halo.stage_bytes * (config->conv_halo.k_steps == 1 ? c->narrow_load_byte_ns : c->load_byte_ns);
  double channel_tile = overlapped(config->conv_halo.k_steps * k_step_time(problem, config, resident), load,
                                   c->load_latency_ns / resident);
  double main_loops = groups_per_sm;
  if (groups_per_sm < occupancy) main_loops += c->pdl_crowding * groups / (groups_per_sm * target->sm_count);
  return c->launch_ns + main_loops * (double)halo.channel_tiles.constant * channel_tile +
         groups_per_sm * c->tile_ns / resident;
}
