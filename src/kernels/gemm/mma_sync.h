// The staged main loop: every thread both copies slabs and multiplies them.
#ifndef TERCEL_KERNELS_GEMM_MMA_SYNC_H
#define TERCEL_KERNELS_GEMM_MMA_SYNC_H

#include "kernels/gemm/mma_sync_quant.h"

enum { MAX_THREAD_ROWS = 16 };

// One row of an operand that this thread copies a piece of, in every slab.
typedef struct SourceRow {
  Val index, mask;
  Val y, x; // of a conv: the window's corner; of `b`: x is the column
} SourceRow;

// Packed weights that wait in registers, to be unpacked into one piece of a slab.
typedef struct PackedPiece {
  Val shared_byte, words;
  BlockScale scale;
} PackedPiece;

typedef struct Loader {
  const GemmProblem *problem;
  AsyncCopies copies;
  int row_step; // rows that the group copies at once
  Val piece, shared_byte;
  int row_bytes; // in shared memory
  SourceRow a[MAX_THREAD_ROWS], b[MAX_THREAD_ROWS];
  LIST(PackedPiece) packed;
  bool may_overrun; // slabs may reach past K
  bool unpacks;     // on the way into shared memory
  TileOrigin tile;
  int run; // as in Sums
} Loader;

Loader loader_create(const GemmProblem *problem, const TileOrigin *tile, int threads, int run);
// Each adds the copies of one slab to the stage that starts at this shared byte.
void loader_copy_a(Loader *loader, Val k_tile, Val stage);
void loader_copy_b(Loader *loader, Val k_tile, Val stage);
void loader_commit(Loader *loader);

#endif
