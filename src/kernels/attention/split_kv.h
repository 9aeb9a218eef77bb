// Split-KV (Flash-Decoding) for the portable generators and for decoding. Where the tiles are too few to fill the GPU,
// several workgroups take every n-th key block of a tile. Each writes its unnormalised outputs and its statistics to
// scratch memory, and the last to arrive merges them in a fixed order:
//
//   scratch[tile][split][row] = | O: value_dim floats | max | sum | 2 unused |
//
// For this, and for the final store, consecutive threads share a row and take its vectors in turn.
#ifndef TERCEL_KERNELS_ATTENTION_SPLIT_KV_H
#define TERCEL_KERNELS_ATTENTION_SPLIT_KV_H

#include "kernels/attention/attention.h"

enum { FLOAT4 = 4, MAX_THREAD_OUTPUTS = 64 };
enum { LONG_KEYS = 512 }; // up to so many keys are never split

typedef struct SplitKv {
  const AttentionKernel *a;
  int splits;
  int row_threads;   // that share a row
  Val row, row_lane; // the thread's row of the tile, and its place among those threads
  Point query;       // of that row
} SplitKv;

// A thread's vectors of one row of O, not yet normalised.
typedef struct PartialRow {
  RowStats stats;
  Val outputs[MAX_THREAD_OUTPUTS];
} PartialRow;

// Whether a few queries meet a KV cache that may grow to any length.
bool attention_is_decoding(const AttentionKernel *a);
// Follows attention_begin_tiled. Chooses the number of splits, and lays them along axis 1 of the grid.
SplitKv split_kv_create(const AttentionKernel *a);
SplitKv split_kv_with_splits(const AttentionKernel *a, int splits); // the same with a number of the caller's
static inline int split_kv_row_floats(const AttentionKernel *a) { return a->value_dim + FLOAT4; }
Val split_kv_index(const SplitKv *split); // this workgroup's split

// A thread's i-th vector in a row of any length; how many it has in a row of O; and the mask for those.
Val split_kv_vector(const SplitKv *split, int i);
int split_kv_output_vectors(const SplitKv *split);
Val split_kv_has_output(const SplitKv *split, int i);
// Normalises and stores a row that is complete.
void split_kv_store_row(const SplitKv *split, const PartialRow *row);

// Where this workgroup writes a float of its partial result.
KirAddress split_kv_address(const SplitKv *split, Val row, Val column);
void split_kv_write_partial(const SplitKv *split, const PartialRow *row);
// Merges `count` partial rows in shared memory, which start at `byte` and are `stride` bytes apart.
PartialRow split_kv_merge_shared(const SplitKv *split, Val byte, int count, int stride);
// Every workgroup calls this after writing. The last to arrive merges the splits and stores the tile.
void split_kv_merge(const SplitKv *split);

#endif
