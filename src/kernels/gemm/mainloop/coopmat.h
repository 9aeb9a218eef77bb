// What the cooperative-matrix main loops share with their configurations and cost models.
#ifndef TERCEL_KERNELS_GEMM_MAINLOOP_COOPMAT_H
#define TERCEL_KERNELS_GEMM_MAINLOOP_COOPMAT_H

#include "kernels/gemm/loader/copy.h"
#include "kernels/gemm/loader/halo.h"
#include "kernels/primitives/coopmat.h"

enum { COOPMAT_NV2_STEP_K = 32 };

int coopmat_khr_threads(const GemmProblem *problem, const TileConfig *config);
int coopmat_khr_shared_bytes(const TileConfig *config);
int coopmat_khr_lookahead(const GemmProblem *problem, const TileConfig *config); // k-tiles whose loads may be in flight
void coopmat_khr_generate(const GemmProblem *problem);
void coopmat_halo_generate(const GemmProblem *problem);

int coopmat_nv2_unrolling(const GemmProblem *problem, const TileConfig *config); // the steps in straight-line code

// Whether the driver has matrices of workgroup scope for a workgroup of this many subgroups.
static inline bool has_workgroup_scope(const GemmProblem *problem, int subgroups) {
  return problem->gen->target->workgroup_coopmat[subgroups > 4].m;
}

#endif
