// The copy loader: all threads of a workgroup copy k-tiles into shared memory, 16 bytes at a time, by cp.async or,
// where the target lacks it, through registers. A stage holds tile_m rows of A and then tile_n columns of B:
//
//     row r of the stage:  | thread 8r | thread 8r + 1 | ... | thread 8r + 7 |     and again every threads / 8 rows
//
// What lies outside an operand arrives as zeros.
#ifndef TERCEL_KERNELS_GEMM_LOADER_COPY_H
#define TERCEL_KERNELS_GEMM_LOADER_COPY_H

#include "kernels/gemm/gemm.h"
#include "kernels/primitives/dequant.h"
#include "kernels/primitives/fragments.h"

enum { MAX_THREAD_ROWS = 16, PADDED_K_TILE_BYTES = K_TILE_BYTES + VECTOR_BYTES };

// How a stage avoids bank conflicts. Cooperative matrices cannot read swizzled rows, so theirs end in a spare vector.
typedef enum StageLayout { STAGE_SWIZZLED, STAGE_PADDED } StageLayout;

// A row of A or a column of B, of which this thread copies one vector in every k-tile.
typedef struct SourceRow {
  Val index, mask;
  ImagePosition corner; // of an image: where the window starts
  Val y, x;             // y is the place in the k-tile of an M-major A or N-major B, and x the column of B
} SourceRow;

// Quantised weights that wait in registers, to be dequantised into one vector of a stage.
typedef struct QuantVector {
  Val shared_byte, words;
  BlockScale scale;
} QuantVector;

// Parts of float32 operands, or their unit, that wait in registers.
typedef struct SplitCopy {
  Val shared_byte, condition;
  int count;
  Val words[2];
} SplitCopy;

typedef struct CopyLoader {
  const GemmProblem *problem;
  AsyncCopies copies;
  int row_step;            // the rows that the workgroup copies at once
  Val first_row;           // of this thread
  Val vector, shared_byte; // its place in a row, and in a stage
  int row_bytes;           // in shared memory
  SourceRow a[MAX_THREAD_ROWS], b[MAX_THREAD_ROWS];
  LIST(QuantVector) quantized;
  LIST(SplitCopy) split;
  bool may_overrun; // k-tiles may reach past K; a main loop that asks for more than there are sets it
  Val is_wanted;    // or no value; where it is false, a dense k-tile arrives as zeros and nothing is read
  bool dequantizes; // B is dequantised on its way into shared memory
  TileOrigin tile;
  int run;
} CopyLoader;

// `run` orders the columns of B, as permuted_column does.
CopyLoader copy_loader_create(const GemmProblem *problem, const TileOrigin *tile, int threads, int run,
                              StageLayout layout);
// Each issues the copies of one k-tile to the stage that starts at this shared byte.
void copy_loader_issue_a(CopyLoader *loader, Val k_tile, Val stage);
void copy_loader_issue_b(CopyLoader *loader, Val k_tile, Val stage);
// Closes a group of cp.async, or stores what waits in registers. async_copies_wait then waits for it.
void copy_loader_commit(CopyLoader *loader);

#endif
