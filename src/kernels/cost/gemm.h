// The cost models of the GEMM generators. Each gives the expected time of a configuration in nanoseconds.
#ifndef TERCEL_KERNELS_COST_GEMM_H
#define TERCEL_KERNELS_COST_GEMM_H

#include "kernels/gemm/gemm.h"

double multistage_cost(const GemmProblem *problem, const TileConfig *config); // of mma.sync, FMA and wgmma
double wgmma_quant_cost(const GemmProblem *problem, const TileConfig *config);
double conv_halo_cost(const GemmProblem *problem, const TileConfig *config);
double conv_direct_cost(const GemmProblem *problem, const TileConfig *config);
double coopmat_khr_cost(const GemmProblem *problem, const TileConfig *config);
double coopmat_halo_cost(const GemmProblem *problem, const TileConfig *config);
double coopmat_nv2_cost(const GemmProblem *problem, const TileConfig *config);
double fragment_loop_cost(const GemmProblem *problem, const TileConfig *config);

#endif
