// Splits float32 operands on their way from the copy loader's registers into shared memory, for cooperative matrices.
// A row of a k-tile then holds, for each SPLIT_BLOCK of k, one part after the other, as split weights do. With those,
// A is split into two halves, and the units of its rows follow the k-tile. Otherwise both operands get three bfloat16.
#ifndef TERCEL_KERNELS_GEMM_LOADER_COPY_SPLIT_H
#define TERCEL_KERNELS_GEMM_LOADER_COPY_SPLIT_H

#include "kernels/gemm/loader/copy.h"

// A k-tile in shared memory, with padded rows. Operands other than float32 have one part.
typedef struct PaddedTile {
  DType type; // of the parts
  int parts;
  int pitch, units, vectors; // in vectors: of a row, where the units start, and of the whole
} PaddedTile;

PaddedTile padded_tile_of(const GemmProblem *problem, const TileConfig *config);
// Replaces the loader's held copies, which must be one operand's from the first stage on, by what is to be stored.
void copy_loader_split(CopyLoader *loader, bool is_b);

#endif
