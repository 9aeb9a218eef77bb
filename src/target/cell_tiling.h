// How a fused recurrent cell divides its units among threads. The packing of its weights and its kernel both follow it.
#ifndef TERCEL_TARGET_CELL_TILING_H
#define TERCEL_TARGET_CELL_TILING_H

#include "shape/dim.h"
#include "target/target.h"

// A CPU's weights are [direction, group, k, gate, unit], where a group is one vector of units. Quantised ones have
// four adjacent k in each word.
// A GPU's are [direction, group, chunk, gate, unit, slice, CELL_CHUNK]: thread (unit, slice) of a group holds, of each
// chunk of `slices * CELL_CHUNK` values of k, the CELL_CHUNK adjacent ones of its slice.
typedef struct CellTiling {
  int groups; // on a GPU, the size of the cluster or team; 0 if the cell is too large for either
  int units;  // in each group
  int slices, chunks;
  int rows;     // of the batch, that the groups take together
  bool is_team; // they exchange the hidden state through global memory
} CellTiling;

enum { CELL_CHUNK = 4, CELL_CLUSTER_SLICES = 8, CELL_MAX_ROWS = 16 };

typedef struct CellSizes {
  int gates, directions;
  int64_t units;
  Dim batch;
} CellSizes;

// The result is right for any batch, and records its preferences.
CellTiling cell_tiling(const Target *target, CellSizes sizes);

#endif
