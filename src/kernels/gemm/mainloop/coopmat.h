// What the cooperative-matrix main loops share with their configurations and cost models.
#ifndef TERCEL_KERNELS_GEMM_MAINLOOP_COOPMAT_H
#define TERCEL_KERNELS_GEMM_MAINLOOP_COOPMAT_H

#include "kernels/gemm/loader/copy_split.h"
#include "kernels/gemm/loader/halo.h"
#include "kernels/primitives/coopmat.h"

enum { COOPMAT_NV2_STEP_K = 32 };

// Whether the epilogue counts on the register layout of mma.sync, to reduce blocks or to apply a folded norm.
static inline bool gemm_needs_fragments(const GemmProblem *problem) {
  return problem->step->gemm.block.rows || problem->step->gemm.norm.blocks;
}

// A recurrent cell needs runs of four columns, which small tiles of fragments lack.
static inline bool coopmat_khr_uses_fragments(const GemmProblem *problem) {
  return target_has_half_fragments(problem->gen->target, problem->type) && gemm_columns_per_point(problem->step) <= 2;
}

int coopmat_khr_threads(const GemmProblem *problem, const TileConfig *config);
int coopmat_khr_shared_bytes(const GemmProblem *problem, const TileConfig *config);
int coopmat_khr_lookahead(const GemmProblem *problem, const TileConfig *config); // k-tiles whose loads may be in flight
void coopmat_khr_generate(const GemmProblem *problem);
void coopmat_halo_generate(const GemmProblem *problem);

int coopmat_nv2_unrolling(const GemmProblem *problem, const TileConfig *config); // the steps in straight-line code

// Whether the driver has matrices of workgroup scope for a workgroup of this many subgroups.
static inline bool has_workgroup_scope(const GemmProblem *problem, int subgroups) {
  return problem->gen->target->workgroup_coopmat[subgroups > 4].m;
}

#endif
