// A thread's accumulators in the register layout of mma.sync and wgmma, and their way to the epilogue.
//
// Of each 16x8 fragment, a lane holds two adjacent columns in two rows that are 8 apart. The loaders permute the
// columns of B so that the pairs of run / 2 fragments become `run` adjacent columns of the output. The epilogue thus
// gets whole vectors without a shuffle. For a run of 4:
//
//     lane of the quad     0     1     2     3
//     fragment 0          0 1   4 5   8 9   12 13      columns of the output
//     fragment 1          2 3   6 7  10 11  14 15
//
// Where the operands have swapped sides, each fragment is transposed. `fragments_m` then counts blocks of columns, and
// `fragments_n` groups of 8 rows.
#ifndef TERCEL_KERNELS_GEMM_EPILOGUE_ACCUMULATORS_H
#define TERCEL_KERNELS_GEMM_EPILOGUE_ACCUMULATORS_H

#include "kernels/gemm/epilogue/epilogue.h"

// A row of the output, and its mask.
typedef struct AccumulatorRow {
  Val at, inside;
} AccumulatorRow;

// They are loaded and merged when they are first asked for.
typedef struct RowMoments {
  Point *rows;
  const Val *loaded;
  bool is_merged;
} RowMoments;

typedef struct Accumulators {
  const GemmProblem *problem;
  Epilogue epilogue;
  Var first;
  int fragments_m, fragments_n;
  int pitch; // the rows from one fragment to the next along M
  int run;   // the adjacent columns that a thread holds
  bool is_swapped;
  int chunk;                  // the values that are reduced and finished together
  TileOrigin origin;          // of the thread's first value, with the column counted in the epilogue's vectors
  const AccumulatorRow *rows; // two for each fragment along M where they are not evenly spaced, or else NULL
  RowMoments *moments;        // of a folded norm, or else NULL
} Accumulators;

// The column of B that belongs in this row of a stage. A run of 2 leaves the order as it is.
Val permuted_column(KirBuilder *k, Val row, int run);

// The longest run for a loader that permutes B, with which the warps of sliced-K still finish whole chunks.
int accumulators_longest_run(const GemmProblem *problem, const TileConfig *config);

Accumulators accumulators_create(const GemmProblem *problem, int fragments_m, int fragments_n, int pitch, int run);
// Clears the accumulators for a new tile. `row` and `column` place the warp in the tile.
void accumulators_start(Accumulators *acc, const TileOrigin *tile, Val row, Val column);
// The first of a fragment's four variables.
static inline Var accumulators_fragment(const Accumulators *acc, int m, int n) {
  return acc->first + (m * acc->fragments_n + n) * 4;
}
static inline int accumulators_chunk_count(const Accumulators *acc) {
  return acc->fragments_m * acc->fragments_n * 4 / acc->chunk;
}
ValVector accumulators_chunk(const Accumulators *acc, int chunk);
// Where the loader could not permute B, makes runs of 8 by a 4x4 transpose within each quad of lanes.
void accumulators_transpose_quads(const Accumulators *acc);
bool accumulators_can_transpose_quads(const GemmProblem *problem); // and whether the epilogue can use such runs
void accumulators_transpose_pairs(Accumulators *acc);              // likewise runs of 4, within each pair of lanes
// Issues the epilogue's loads for these chunks, if they are few enough to wait in registers.
void accumulators_preload(const Accumulators *acc, Val first_chunk, int count, Preload which);
void accumulators_prefetch(const Accumulators *acc, Val first_chunk, int count); // only brings the large ones into L2
// Finds the moments of a folded norm, if that is still to do. A main loop may call this while its last wgmma run.
void accumulators_merge_moments(const Accumulators *acc);
// Runs the epilogue on consecutive chunks. Without `values`, it takes the thread's own accumulators from chunk 0 on.
void accumulators_finish(const Accumulators *acc, Val first_chunk, int count, const ValVector *values);
// The same for all of a tile on mma.sync, after any sliced-K and split-K. `warp_k` and `split` say which part of K this
// is.
void accumulators_reduce_and_finish(const Accumulators *acc, Val warp_k, Val split);

#endif
