// What the main loops of fragment_loops.c share with their cost model.
#ifndef TERCEL_KERNELS_GEMM_MAINLOOP_FRAGMENT_LOOPS_H
#define TERCEL_KERNELS_GEMM_MAINLOOP_FRAGMENT_LOOPS_H

#include "kernels/gemm/loader/copy.h"
#include "kernels/gemm/loader/halo.h"

enum { SLAB_BYTES = 64 }; // of K: the four vectors that a quad of lanes loads from one column of B

int fragment_loop_shared_bytes(const GemmProblem *problem, const TileConfig *config);

#endif
