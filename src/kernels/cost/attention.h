// How attention on mma.sync divides its work among groups and subgroups.
#ifndef TERCEL_KERNELS_COST_ATTENTION_H
#define TERCEL_KERNELS_COST_ATTENTION_H

#include "kernels/attention/warp_tile.h"

enum { MAX_KEY_GROUPS = 8, LONG_BLOCKS = 4, MAX_HELD_DEPTH = 256 };

typedef struct AttentionTiling {
  int rows, keys;             // as in WarpTile
  int query_parts, key_parts; // a group has a subgroup for each pair of them
  int key_groups;             // groups that share a block of queries, taking turns with blocks of keys
  int stages;                 // 1 if one block holds all keys
  bool holds_queries;         // in registers, so that their place in shared memory serves as the last stage
  int stage_bytes, query_tile, shared_bytes; // the stages start at shared byte 0
} AttentionTiling;

// One spare piece a row keeps the rows of a fragment on different banks.
static inline int attention_pitch(int elements) { return elements * 2 + VECTOR_BYTES; }

AttentionTiling attention_tiling_choose(const AttentionKernel *kernel);

#endif
