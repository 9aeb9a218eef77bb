// The cost model of GEMMs and convolutions on mma.sync, on cards that have cp.async and no TMA.
#ifndef TERCEL_KERNELS_COST_MMA_SYNC_H
#define TERCEL_KERNELS_COST_MMA_SYNC_H

#include "kernels/gemm/loader/halo.h"

// Elsewhere these kernels compete with those on TMA, and are priced on their scale.
bool mma_sync_model_applies(const GemmProblem *problem);
double mma_sync_gemm_cost(const GemmProblem *problem, const TileConfig *config);
// With split weights: the groups on an SM that the model counts on, and that the kernel is compiled for.
int mma_sync_split_occupancy(const GemmProblem *problem, const TileConfig *config);
double mma_sync_halo_cost(const GemmProblem *problem, const TileConfig *config);

#endif
