// The cost model of the wgmma main loop for quantised weights. Each k-tile takes the smooth maximum of its load time
// and of the time to dequantise and multiply its blocks of 64 columns.
#include "kernels/cost/gemm.h"
#include "kernels/cost/model.h"
#include "kernels/gemm/loader/tma_quant.h"

double wgmma_quant_cost(const GemmProblem *problem, const TileConfig *config) {
  const WgmmaQuantCosts *c = &cost_parameters(problem->gen)->wgmma_quant;
  int occupancy = config->wgmma_quant.occupancy;
  double groups = (double)config_tile_count(problem, config) * config->split_k;
  double sms = sms_for_clusters(problem->gen->target, config->split_k, c->cluster_sm_share);
  double groups_per_sm = ceil(groups / sms), resident = MIN(occupancy, groups_per_sm);

  // Dequantising hides behind the wgmma of many rows, and its latency behind other warpgroups and blocks.
  double blocks = (double)config->tile_n / WGMMA_M;
  double stalls = (c->warpgroup_stall_ns / config->warps_n + c->block_stall_ns / blocks) / resident;
  double multiply = blocks * hypot(c->wgmma_row_ns * config->tile_m, c->dequant_ns + stalls);
  double b_bytes = (double)weight_stage_bytes(problem, config->tile_n) / weight_tile_k_tiles(problem);
  double load = (config->tile_m * K_TILE_BYTES + b_bytes) / c->tma_bytes_per_ns;
  double k_tiles = (double)weight_tile_count(problem, config) * weight_tile_k_tiles(problem);

  double area = (double)config->tile_m * config->tile_n;
  double epilogue =
      c->epilogue_element_ns * area / config->split_k + (config->split_k > 1 ? c->split_k_element_ns * area : 0);
  double main_loops = groups_per_sm;
  if (occupancy > groups_per_sm)
    main_loops += c->pdl_crowding * groups / sms;
  else if (occupancy > 1)
    main_loops += c->pdl_imbalance_tiles;
  double waves = config->wgmma.is_persistent ? 1 : ceil(groups_per_sm / occupancy);
  return main_loops * k_tiles * overlapped(multiply, load, 0) + groups_per_sm * epilogue + (waves - 1) * c->wave_ns;
}
