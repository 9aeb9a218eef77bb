// What the GEMV kernels share. They serve a matmul of up to 16 rows by weights, which is bound by reading those once.
//
// A warp owns 16 columns of the output, and shares out K with `warps_k - 1` others. On tensor cores the operands swap
// sides: the weights are the A operand of mma, and the rows of the input are its B. In one step along K, a warp takes
//
//                      16-byte vector of K:    0       1       2       3
//     columns 0 and 1                        lane 0  lane 1  lane 2  lane 3
//     columns 2 and 3                        lane 4  lane 5  lane 6  lane 7
//     ...
//
// The order of K within a step is free, as long as the input is read in the same order. The warps' partial sums are
// added in shared memory, in a fixed order.
#ifndef TERCEL_KERNELS_GEMM_MAINLOOP_GEMV_TILE_H
#define TERCEL_KERNELS_GEMM_MAINLOOP_GEMV_TILE_H

#include "kernels/gemm/epilogue/epilogue.h"
#include "kernels/primitives/dequant.h"

enum { GEMV_WARP_COLUMNS = 16, GEMV_QUAD = 4, GEMV_MAX_WARPS = 16, GEMV_VECTOR_WORDS = VECTOR_BYTES / 4 };
enum { GEMV_MAX_PARTS = 6 };

// A thread's share of one step is a few aligned runs of memory: a vector of each of its two columns, then for each
// block of quantised weights their scales and any zero points.
typedef struct GemvPart {
  KirAddress address;
  int bytes;
} GemvPart;

// The words of those parts, once they are in registers.
typedef struct GemvStep {
  Val words[GEMV_MAX_PARTS][GEMV_VECTOR_WORDS];
} GemvStep;

typedef struct Gemv {
  const GemmProblem *problem;
  Gen *gen;
  KirBuilder *k;
  const Matrix *a, *b;
  const Quantization *quant; // or NULL
  bool uses_mma;
  int rows;
  int vector_k, part_count;
  int64_t steps; // for the whole of K
  // The kernel chooses these before gemv_begin. In each iteration, a warp takes `stage_count` adjacent steps.
  int warps_k, warps_n, stage_count;
  int64_t iterations;

  TileOrigin tile;                            // the workgroup's present one
  Val warp_k, warp_n, quad_lane, column_pair; // the last two are lane % 4 and lane / 4, as drawn above
  Val first_k;                                // of the thread's vector in the first stage
  int stage_k;                                // from there to its vector in the next
  Var acc;
  int a_byte, a_pitch; // of a copy of A in shared memory, if the pitch is not 0
} Gemv;

// The most rows for which a GEMV may take the problem, or 0.
int gemv_row_limit(const GemmProblem *problem);
Gemv gemv_create(const GemmProblem *problem); // an open M gets a guard
void gemv_begin(Gemv *g, const char *family, Dim workgroups);
static inline int gemv_threads(const Gemv *g) { return g->warps_k * g->warps_n * WARP_SIZE; }
static inline int gemv_tile_columns(const Gemv *g) { return g->warps_n * GEMV_WARP_COLUMNS; }
static inline int gemv_iteration_k(const Gemv *g) { return g->stage_count * g->warps_k * GEMV_QUAD * g->vector_k; }
static inline int gemv_table_count(const Gemv *g) { return !g->quant ? 0 : g->quant->zero_points ? 2 : 1; }
int gemv_part_bytes(const Gemv *g, int part);

KirAddress gemv_weights_at(const Gemv *g, Val column, Val k_index);
KirAddress gemv_input_at(const Gemv *g, Val row, Val k_index); // in global memory, or the prologue's result
// Locates the thread's parts of a step in the tile that starts at `column`. Returns the mask for loading them.
Val gemv_locate_step(const Gemv *g, Val column, Val iteration, int stage, GemvPart *parts);
void gemv_clear(const Gemv *g); // the accumulators
void gemv_multiply(const Gemv *g, const GemvStep *step, Val iteration, int stage);

// Issues the loads of the present tile's epilogue.
void gemv_preload(const Gemv *g, const Epilogue *epilogue, Preload which);
int gemv_partials_bytes(const Gemv *g);
// Adds the warps' sums through so many bytes of shared memory, and runs the epilogue. It holds one barrier.
void gemv_finish(const Gemv *g, const Epilogue *epilogue, Val partials_byte);

#endif
