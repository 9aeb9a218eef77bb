// Merges KV splits whose results lie in the fragments of warp_tile.h, two of a thread's rows at a time.
#ifndef TERCEL_KERNELS_ATTENTION_WARP_MERGE_H
#define TERCEL_KERNELS_ATTENTION_WARP_MERGE_H

#include "kernels/attention/warp_tile.h"

enum { MAX_KV_SPLITS = 16 };

// The splits' partial results, in shared or global memory, as vectors of four floats. Each thread of a split has one
// vector for each fragment of O, and after those one of statistics: two maxima and two sums.
typedef struct Partials {
  KirAddress address;                        // of this thread's first vector
  int splits, split_stride, fragment_stride; // strides count vectors
  Val own;                                   // the split that this thread writes
} Partials;

static inline int partial_vectors(const WarpTile *tile) { return tile->a->value_dim / 8 + 1; } // of a thread

void warp_merge_write(const WarpTile *tile, int first_row, const Partials *to);
// The warps that share these queries divide the fragments of O among them, and this is number `warp` of `warps`. The
// merged result becomes a split in `onward`, or, where that is NULL, is normalised and stored.
void warp_merge(const WarpTile *tile, int first_row, Val warp, int warps, const Partials *from, const Partials *onward);
// Merges through global memory with the warps of other thread blocks that have the same `slot`, one of `slots`. The
// last of them to arrive stores the result. It needs no barrier of the thread block.
void warp_merge_across_blocks(const WarpTile *tile, Dim slots, Val slot, Val split, int splits);

#endif
